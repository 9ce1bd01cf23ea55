"""Finding a model's weights inside a training checkpoint: under a wrapper's key, a prefix, or both."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from xframe_ckpt.base.errors import MismatchError
from xframe_ckpt.base.text import option, some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.rules.wrappers import unwrapped

MODEL_NAMES = (
    "model",
    "state_dict",
    "model_state_dict",
    "model_state",
    "module",
    "network",
    "net",
    "weights",
    "params",
)


class Place(NamedTuple):
    """Keys that start with `prefix` in the source start with `inside` in the model."""

    prefix: str
    inside: str = ""

    def take(self, source: Checkpoint) -> Checkpoint:
        for label, keys in source.links.items():
            if not any(key.startswith(self.prefix) for key in keys):
                raise MismatchError(
                    f"The weights are {self}, and {label} has none there. Give it as xc.open(...).select(...)."
                )
        part = source.select(self.prefix)
        if self.inside:
            part = part.with_entries({self.inside + key: entry for key, entry in part.entries.items()})
        return part.noting(*([f"Found the weights {self}."] if any(self) else []))

    def __str__(self) -> str:
        where = f"under {self.prefix!r}" if self.prefix else "at the top"
        return where + (f", without the model's {self.inside!r}" if self.inside else "")


class Score(NamedTuple):
    names: int  # how many of the model's keys are there
    shapes: int  # and how many of those have its shape, one way round or the other


def _starts(key: str) -> list[int]:
    """Where a model's key could begin in `key`: after any separator, but never before the last "/"."""
    first = key.rfind("/") + 1
    return [first, *(at + 1 for at in range(first, len(key)) if key[at] == ".")]


def scores(source: Checkpoint, target: Checkpoint) -> dict[Place, Score]:
    shapes = {unwrapped(key): sorted(tensor.shape) for key, tensor in target.items()}
    tops = {key.partition(".")[0] + "." for key in shapes if "." in key}
    names, fitting = Counter[Place](), Counter[Place]()
    for key, tensor in source.items():
        starts = _starts(key)
        # The longest prefix stands for those that differ from it only by wrappers.
        found = {unwrapped(key[start:]): Place(key[:start]) for start in reversed(starts)}
        bare = unwrapped(key[starts[0] :])
        found |= {top + bare: Place(key[: starts[0]], top) for top in tops if bare not in shapes and "." in bare}
        for name, place in found.items():
            if name in shapes:
                names[place] += 1
                fitting[place] += sorted(tensor.shape) == shapes[name]
    return {place: Score(count, fitting[place]) for place, count in names.items()}


def best(found: dict[Place, Score]) -> list[Place]:
    top = max(found.values(), default=None)
    return [place for place, score in found.items() if score == top]


def is_averaged(prefix: str) -> bool:
    """Whether a wrapper's key or a prefix is that of a moving average of the weights."""
    words = "".join(char if char.isalpha() else " " for char in prefix.lower()).split()
    return any(word in ("ema", "swa", "shadow", "averaged") for word in words)


def ambiguity(source: Checkpoint, what: str, places: Collection[Place], way: str) -> MismatchError:
    return MismatchError(f"{source.label} has equally good weights for {what} {' and '.join(map(str, places))}. {way}")


def for_model(source: Checkpoint, target: Checkpoint) -> Checkpoint:
    """The part of `source` whose keys are the model's. Most of its keys, or of the model's, must agree."""
    if source.keys() == target.keys():
        return source
    found = {
        place: score for place, score in scores(source, target).items() if is_convincing(source, target, place, score)
    }
    places = best(found)
    if not places or Place("") in places:
        return source
    raw = [place for place in places if not is_averaged(place.prefix)] or places
    if len(raw) > 1:
        raise ambiguity(source, target.label, raw, f"Choose with {option('select', raw[0].prefix)}.")
    others = [place.prefix for place in places if place != raw[0]]
    return raw[0].take(source).noting(*([f"Left the averaged weights under {some(others)}."] if others else []))


def is_convincing(source: Checkpoint, target: Checkpoint, place: Place, score: Score) -> bool:
    """A bare "weight" under some other layer's name is a coincidence, not a prefix."""
    if not place.inside and place.prefix[-1:] in ("", "/"):
        return True
    under = sum(key.startswith(place.prefix) for key in source)
    return score.shapes > 0 and 2 * score.names > (under if place.inside else len(target))


def without_wrapper(source: Checkpoint) -> Checkpoint:
    """With no model to ask: the part that a training checkpoint's usual names call the model."""
    wrappers = [name for name in MODEL_NAMES if any(key.startswith(f"{name}/") for key in source)]
    if len(wrappers) > 1:
        raise ambiguity(
            source, "a model", [Place(f"{name}/") for name in wrappers], f"Choose with {option('select', wrappers[0])}."
        )
    return without_wrapper(Place(f"{wrappers[0]}/").take(source)) if wrappers else source
