"""The places in a checkpoint where a model's keys are, once its rules have renamed them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from xframe_ckpt.checkpoint import EXTRA_STATE, Checkpoint, unwrapped
from xframe_ckpt.checkpoint.keys import WEIGHT, container
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.tensors import Shape

_DEEPEST_SCOPE = 3

Shapes = Mapping[str, Shape | None]  # a model's, by key; None where any shape will do


@dataclass(frozen=True)
class Location:
    scope: str = ""  # taken off the keys before the rules run
    rest: str = ""  # the rest of the prefix, taken off afterwards
    model_prefix: str = ""  # what the model's keys start with and the source's lack
    notes: tuple[str, ...] = ()
    network: str | None = None  # for a moving average, the prefix of its network's weights
    # For a moving average without keys of its own, which replaces some of the tensors at this place:
    average: str = ""  # its prefix
    listed: tuple[str, ...] = ()  # its tensors, if they are a bare list
    replaces: Mapping[str, str] = field(default_factory=dict)  # or else, its key for each key that it replaces

    @property
    def prefix(self) -> str:
        return self.scope + self.rest

    def __str__(self) -> str:
        if self.average:
            return f"{'as a list ' * bool(self.listed)}under {self.average!r}"
        where = f"under {self.prefix!r}" if self.prefix else "at the top"
        return where + (f", without the model's {self.model_prefix!r}" if self.model_prefix else "")


class Place(NamedTuple):
    location: Location
    names: int  # how many of the model's keys are there
    shapes: int  # how many of those have the model's shape, or its transpose
    changed: int  # how many of them the rules had to change, which shows that the rules are for this place
    rules: int = 0  # how many of the rules match a key near it

    @property
    def score(self) -> tuple[int, int]:
        return self.names, self.shapes


def places(source: Checkpoint, model: Shapes, rules: RuleList, *, is_partial: bool = False) -> dict[str, Place]:
    """By prefix. Rules may name keys with all of their prefix, with its last dotted part, or without it."""
    shapes = {unwrapped(key): shape and sorted(shape) for key, shape in model.items()}
    found = list(_matches({key: (key, 0) for key in source}, source, shapes, is_partial))
    if rules:
        dotted = {start for place, _ in found for start in _ancestors(place.location.prefix, "./")}
        by_scope: dict[str, list[str]] = {}
        for key in source:
            for scope in dict.fromkeys(
                [*_ancestors(key, "/")[: _DEEPEST_SCOPE + 1], *filter(dotted.__contains__, _ancestors(key, "./"))]
            ):
                by_scope.setdefault(scope, []).append(key[len(scope) :])
        found = []
        for scope, keys in by_scope.items():
            renamed = rules.rename_keys(keys)
            origins = {key: (scope + old, changes) for key, (old, changes) in renamed.origins.items()}
            near = [{container(scope + key) for key in matched} for matched in renamed.matched]
            for place, held_in in _matches(origins, source, shapes, is_partial) if renamed.is_complete else ():
                matching = sum(not held_in.isdisjoint(containers) for containers in near)
                found.append((place._replace(location=replace(place.location, scope=scope), rules=matching), held_in))
    elif found:
        found = [(p._replace(location=replace(p.location, scope=p.location.rest, rest="")), at) for p, at in found]
    ranked = sorted(
        (p for p, _ in found), key=lambda p: (p.score, p.rules, not p.location.model_prefix, len(p.location.scope))
    )
    return {place.location.prefix: place for place in ranked}  # the best way to read each prefix comes last


def _ancestors(key: str, separators: str) -> list[str]:
    return ["", *(key[: at + 1] for at, char in enumerate(key) if char in separators)]


def _matches(
    origins: Mapping[str, tuple[str, int]], source: Checkpoint, shapes: Mapping[str, Any], is_partial: bool
) -> Iterator[tuple[Place, set[str]]]:
    """Each place among these keys, with the source's containers that its tensors come from."""
    tops = {key.partition(".")[0] + "." for key in shapes if "." in key}
    hits: dict[tuple[str, str], list[tuple[str, str]]] = {}
    under = Counter[str]()
    for key in origins:
        start = container(key)
        prefixes = [start + inner for inner in _ancestors(key[len(start) :], ".")]
        under.update(prefixes)
        # The longest prefix stands for those that differ from it only by wrappers.
        readings = {unwrapped(key[len(prefix) :]): (prefix, "") for prefix in reversed(prefixes)}
        if (bare := unwrapped(key[len(start) :])) not in shapes and "." in bare:
            readings |= {top + bare: (start, top) for top in tops}
        for name, reading in readings.items():
            if name in shapes:
                hits.setdefault(reading, []).append((name, key))
    for (prefix, top), pairs in hits.items():
        shaped = sum(
            shapes[name] is None or sorted(source[origins[key][0]].shape) == list(shapes[name]) or origins[key][1] > 0
            for name, key in pairs
        )
        # A bare "weight" under some other layer's name is a coincidence, and not a prefix.
        needed = under[prefix] if top and not is_partial else len(shapes)
        if (not top and prefix == container(prefix)) or (shaped and 2 * len(pairs) > needed):
            place = Place(Location("", prefix, top), len(pairs), shaped, sum(origins[key][1] > 0 for _, key in pairs))
            yield place, {container(origins[key][0]) for _, key in pairs}


def best(found: Mapping[str, Place], prefixes: Collection[str]) -> list[str]:
    """The prefixes that fit best. In a draw, the top level wins if the rules moved keys there."""
    ranks = {p: (found[p].score, bool(found[p].changed) and not p) for p in prefixes}
    return [prefix for prefix, rank in ranks.items() if rank == max(ranks.values())]


def weight_containers(source: Checkpoint) -> list[str]:
    """The prefixes of the dicts that look like state dicts."""
    return list(dict.fromkeys(container(key) for key in source if WEIGHT.search(key) and EXTRA_STATE not in key))
