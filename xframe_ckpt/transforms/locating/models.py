"""Choosing where each model is in a checkpoint, for `load`, `convert`, `restore`, chains, adapters and `match`."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from xframe_ckpt.base import Fix, MismatchError, some
from xframe_ckpt.checkpoint import EXTRA_STATE, Checkpoint
from xframe_ckpt.checkpoint.keys import container
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.tensors import Unshaped
from xframe_ckpt.transforms.library_keys import as_saved
from xframe_ckpt.transforms.locating import averages
from xframe_ckpt.transforms.locating.names import ambiguous, is_exactly, likeness, meaning, named, unclaimed
from xframe_ckpt.transforms.locating.places import Location, Place, Shapes, best, places, weight_containers

_USUAL_DICT = re.compile(r"((model|state_dict|model_state(_dict)?|module|net(work)?|weights|params)/)+")


@dataclass(frozen=True)
class Wanted:
    """A model that is to be found."""

    shapes: Shapes | None = None  # None if there is no model to ask, so that only the file's names can tell
    name: str = ""
    rules: RuleList = field(default_factory=RuleList)
    select: str | None = None
    is_partial: bool = False  # `shapes` has only some of the model's keys, as an adapter's do
    model: Checkpoint | None = None  # whose library may save it under other keys

    @classmethod
    def like(cls, model: Checkpoint | None, **options: Any) -> "Wanted":
        known = {key: None if isinstance(t, Unshaped) else t.shape for key, t in (model or {}).items()}
        return cls(None if model is None else known, model=model, **options)


def locate(source: Checkpoint, wanted: Wanted | None = None) -> Location:
    wanted = wanted or Wanted()
    return locate_all(source, [wanted])[wanted.name]


def locate_all(
    source: Checkpoint, models: Sequence[Wanted], context: Callable[[str], AbstractContextManager[object]] = nullcontext
) -> dict[str, Location]:
    """Each model's place, by name. `context(name)` is entered while that model is being looked for."""
    found: dict[str, Location] = {}
    for wanted in sorted(models, key=lambda model: meaning(model.name).is_average):  # an average needs its network
        with context(wanted.name):
            found[wanted.name] = location = _locate(source, wanted, models, found)
            for label, keys in source.links.items():
                if location.prefix and not any(key.startswith(location.scope) for key in keys):
                    raise MismatchError(
                        f"The model's weights are {location}, but {label} has none there. Give it the same keys as "
                        "its base, or pass only the weights of each, as xc.open(...).select(...)."
                    )
    return found


def _locate(source: Checkpoint, wanted: Wanted, models: Sequence[Wanted], taken: Mapping[str, Location]) -> Location:
    is_average = meaning(wanted.name).is_average
    if wanted.select is not None and not is_average:
        return Location(source.with_separator(wanted.select))
    if wanted.shapes is None:
        return _by_name(source, wanted)
    if not (wanted.rules or is_average or taken) and source.keys() == wanted.shapes.keys():
        return Location()
    found = places(source, wanted.shapes, wanted.rules, is_partial=wanted.is_partial)
    if wanted.model and wanted.model.libraries and _coverage(found, wanted.shapes) < 1:
        saved = {key: tensor.shape for key, tensor in as_saved(wanted.model).items()}
        if _coverage(as_files := places(source, saved, wanted.rules), saved) > _coverage(found, wanted.shapes):
            found, wanted = as_files, replace(wanted, shapes=saved)
    assert wanted.shapes is not None
    other_parts = [m.name for m in models if m.name != wanted.name and meaning(m.name).is_average == is_average]
    if is_average:
        networks = {
            m.name: taken[m.name]
            for m in models
            if m.name in taken and m.name not in other_parts and not wanted.shapes.keys().isdisjoint(m.shapes or ())
        }
        return averages.locate_average(
            source, wanted.name, wanted.select, wanted.shapes, found, networks, taken.values(), other_parts
        )
    averagers = [m.name for m in models if meaning(m.name).is_average]
    location = _network(source, wanted, found, other_parts, averagers)
    if any((location.prefix, location.model_prefix) == (other.prefix, other.model_prefix) for other in taken.values()):
        if not found:
            fix = Fix("rename the keys", {"rules": ...})
            raise MismatchError(f"{source.label} has none of this model's keys, such as {some(wanted.shapes, 2)}.", fix)
        raise MismatchError(
            f"The only weights that fit this model and are not an average, {location}, already go to another part.",
            *(Fix(f"take the average under {p!r}", {"select": p}) for p in found if meaning(p).is_average),
            Fix("use them for both", {"select": location.prefix}),
        )
    return location


def _coverage(found: Mapping[str, Place], shapes: Shapes) -> float:
    return max((place.names for place in found.values()), default=0) / (len(shapes) or 1)


def _network(
    source: Checkpoint,
    wanted: Wanted,
    found: Mapping[str, Place],
    other_parts: Collection[str],
    averagers: Collection[str],
) -> Location:
    """Prefers trained weights to averaged ones, and a prefix with the model's name to one that only fits."""
    name, words, size = wanted.name, meaning(wanted.name).words, len(wanted.shapes or ())
    what = repr(name) if name else "the model"
    averaged = [prefix for prefix in found if meaning(prefix).is_average]
    most = max((place.score for place in found.values()), default=None)
    raw = [
        p
        for p in found
        if p not in averaged
        and (found[p].score == most or 2 * found[p].shapes > size or meaning(p).words in (words, frozenset()))
    ]
    if not found:
        return _by_name(source, wanted)
    own_dicts = [
        p for p in weight_containers(source) if meaning(p) == (words, False) and p not in map(container, found)
    ]
    if words and not named(raw, words) and not own_dicts and not averagers and (own := named(averaged, words)):
        # Only an average has its name. Raw weights without any name could be its own too.
        if unnamed := named(unclaimed(raw, name, other_parts), ()):
            raise ambiguous(source, what, [*own, *unnamed])
        raw, averaged = [], own
    # A dict with the model's name holds its weights, even if their keys differ, so another network's must not be taken
    # instead.
    if own_dicts and (words or not raw) and not any(found[p].changed or meaning(p) == (words, False) for p in found):
        raise ambiguous(
            source,
            what,
            [*own_dicts, *best(found, raw or averaged)],
            f" The keys under {own_dicts[0]!r} are not the model's.",
        )
    fitting = best(found, raw or averaged)
    own = named(
        [
            p
            for p in unclaimed(raw or averaged, name, other_parts)
            if 2 * found[p].shapes > size or p in fitting or (words and p == container(p))
        ],
        words,
        name,
    )
    if any(found[p].changed and not found[p].location.rest for p in fitting) and not words:
        own = [p for p in own if p in fitting]  # the rules lead elsewhere
    if own and (words or is_exactly(own[0], name) or set(own) & set(fitting)):
        chosen = best(found, own)
    elif own:
        chosen = [*own, *fitting]
    else:
        # Names can rule out the places of other parts. The one that is left is still ambiguous if it is named for
        # something else.
        free = unclaimed(fitting, name, other_parts)
        chosen = free if len(free) == 1 and not (words and meaning(free[0]).words) else fitting
    if len(chosen) > 1:
        raise ambiguous(
            source,
            what,
            sorted(chosen, key=lambda p: next((at for at, key in enumerate(source) if key.startswith(p)), 0)),
        )
    notes = (
        []
        if raw
        else [f"The checkpoint has only averaged weights for this model, so those under {chosen[0]!r} were taken."]
    )
    if words and meaning(chosen[0]).words and not likeness(chosen[0], words):
        notes.append(
            f"No weights are saved under this part's name, so the only ones that fit, under {chosen[0]!r}, were taken."
        )
    if not name and (others := [p for p in found if p != chosen[0] and found[p].score >= found[chosen[0]].score]):
        notes.append(f"Ignored the weights under {some(others)}, which also fit the model.")
    return replace(found[chosen[0]].location, notes=tuple(notes))


def _by_name(source: Checkpoint, wanted: Wanted) -> Location:
    """The dict that has the model's name, or one such as "model" or "state_dict". The top, if there is none."""
    dicts = dict.fromkeys(container(key) for key in source if "/" in key and f"{EXTRA_STATE}/" not in key)
    usual = [p for p in dicts if _USUAL_DICT.fullmatch(p)]
    words = meaning(wanted.name).words
    found = (words and named([p for p in dicts if not meaning(p).is_average], words, wanted.name)) or usual
    found = [p for p in found if is_exactly(p, wanted.name)] or found
    has_weights = weight_containers(source) if found else []
    found = [p for p in found if p in has_weights] or found
    if found and wanted.rules:  # rules whose patterns include the prefix are meant for the whole checkpoint
        inner, whole = (wanted.rules.rename_keys(source.select(scope)) for scope in (found[0], ""))
        if whole.is_complete and sum(map(bool, whole.matched)) > sum(map(bool, inner.matched)):
            return Location()
    if found and (len(found) > 1 or "" in has_weights):
        raise ambiguous(
            source, repr(wanted.name) if wanted.name else "the model", [*found, *[""] * ("" in has_weights)]
        )
    return Location(found[0] if found else "")
