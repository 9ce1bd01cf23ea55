"""What the name of a part, or of a place in a file, says about whose state it is."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from xframe_ckpt.base import Fix, MismatchError
from xframe_ckpt.checkpoint import Checkpoint, unwrapped

Words = frozenset[str]

_AVERAGE = {"ema", "swa", "shadow", "averaged", "average", "avg"}
# These say what kind of thing a part is, and not which one.
_GENERIC = re.compile(
    r"(state|dict|model|module|net|network|weight|param|opt|optim|optimi[sz]er|lr|sched|schedule|scheduler|scaler)s?|adamw?|sgd"
)
_GLUED = re.compile(r"(optimizer|optim|scheduler|network|net|model)")


class AmbiguousError(MismatchError):
    """Several places in a checkpoint could be the one that a part needs."""


class Meaning(NamedTuple):
    words: Words  # those that tell it from others of its kind: {"g"} for "netG", "opt_G" and "G_ema"
    is_average: bool


@lru_cache(maxsize=4096)
def meaning(name: str) -> Meaning:
    """
    >>> meaning("teacherEMA_state_dict/module."), meaning("model").words
    (Meaning(words=frozenset({'teacher'}), is_average=True), frozenset())
    """
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?=EMA|SWA)", " ", unwrapped(name)).lower()
    words = []
    for word in re.findall(r"[^\W_]+", spaced):
        while not _GENERIC.fullmatch(word) and (glued := _GLUED.match(word)):  # "netactor"
            word = word[glued.end() :]
        words += [] if _GENERIC.fullmatch(word) else re.split(r"(?<=^ema)(?=\d)", word)
    # ema-pytorch keeps the raw weights beside their average, under "ema.online_model".
    return Meaning(frozenset(words) - _AVERAGE, not _AVERAGE.isdisjoint(words) and "online" not in words)


def is_exactly(prefix: str, name: str) -> bool:
    """Whether one of the prefix's segments is the name, alone or as in "ema_state_dict"."""
    return bool(name) and bool(re.search(rf"(?<![^./]){re.escape(name)}(_state(_dict|s)?|_weights)?[./]", prefix, re.I))


def named(prefixes: Iterable[str], words: Words, name: str = "") -> list[str]:
    """Those that have these words; failing that, some of them or more. The very name is the best of all."""
    found = {prefix: meaning(prefix).words for prefix in prefixes}
    same = [prefix for prefix, own in found.items() if own == words]
    alike = same or [prefix for prefix, own in found.items() if own and words and (own < words or words < own)]
    return [prefix for prefix in alike if is_exactly(prefix, name)] or alike


def belonging(
    prefixes: Collection[str],
    name: str,
    owners: Collection[Words],
    strangers: Collection[Words],
    rivals: Collection[str],
) -> tuple[list[str], bool]:
    """Which places could hold an average, an optimizer or a scheduler, and whether the names leave no doubt.

    `owners` are the words of the places where its own networks are, and `strangers` those of the file's other networks.
    `rivals` are the names of the other parts of its kind.
    """
    words = meaning(name).words
    if words and (own := [p for p in named(prefixes, words, name) if meaning(p).words == words]):
        return own, True
    claimed = {meaning(rival).words for rival in rivals} - {words, *owners}
    free = [
        prefix
        for prefix in prefixes
        if is_exactly(prefix, name)
        or not (meaning(prefix).words in claimed or any(is_exactly(prefix, rival) for rival in rivals))
    ]
    foreign = [
        p for p in free if any(other == meaning(p).words or (other and other < meaning(p).words) for other in strangers)
    ]
    own = [p for p in free if meaning(p).words in (words, *owners)]
    own = own or [p for each in (words, *owners) for p in named(free, each) if p not in foreign]
    exact = [p for p in own if is_exactly(p, name)]
    if own := exact if len({meaning(p).words for p in own}) == 1 and exact else list(dict.fromkeys(own)):
        return own, not any(p in foreign for p in own)
    return [p for p in free if p not in foreign], not (strangers and words)


def ambiguous(source: Checkpoint, what: str, prefixes: Sequence[str], why: str = "") -> AmbiguousError:
    places = " and ".join(f"under {prefix!r}" if prefix else "at the top" for prefix in prefixes[:6])
    fixes = [Fix(f"take {prefix!r}" if prefix else "take the top", {"select": prefix}) for prefix in prefixes[:6]]
    return AmbiguousError(
        f"Cannot tell where {what} is in {source.label}. It could be {places}.{why}", *fixes, places=list(prefixes)
    )
