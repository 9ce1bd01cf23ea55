"""What the name of a part, or of a place in a file, says about whose state it is."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from xframe_ckpt.base import Fix, MismatchError
from xframe_ckpt.checkpoint import Checkpoint, unwrapped

Words = tuple[str, ...]

_AVERAGE = {"ema", "swa", "shadow", "averaged", "average", "avg"}
_NOT_AVERAGE = {"online", "non", "no", "without"}  # ema-pytorch keeps the raw weights under "ema.online_model"
# These say what kind of thing a part is, and not which one.
_GENERIC = re.compile(
    r"(state|dict|model|module|net|network|weight|param|opt|optim|optimi[sz]er|lr|sched|schedule|scheduler|scaler)s?|adamw?|sgd"
)
_DISTILLED = re.compile(r"((?:[^./]*/)*(?:(?:teacher|student)\w*|model_list\.\d+))[./]", re.I)
_GLUED = re.compile(r"(optimizer|optim|scheduler|network|net|model)")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?=EMA|SWA)|(?<=\d)(?=\D)|(?<=\D)(?=\d)")


class AmbiguousError(MismatchError):
    """Several places in a checkpoint could be the one that a part needs."""


class Meaning(NamedTuple):
    words: Words  # those that tell it from others of its kind: ("g",) for "netG", "opt_G" and "G_ema"
    is_average: bool


@lru_cache(maxsize=4096)
def meaning(name: str) -> Meaning:
    """
    >>> meaning("teacherEMA_state_dict/module."), meaning("model").words
    (Meaning(words=('teacher',), is_average=True), ())
    """
    words = []
    for word in re.findall(r"[^\W_]+", _WORD_BREAK.sub(" ", unwrapped(name)).lower()):
        while not _GENERIC.fullmatch(word) and (glued := _GLUED.match(word)):  # "netactor"
            word = word[glued.end() :]
        words += [] if _GENERIC.fullmatch(word) else [word]
    own = tuple(dict.fromkeys(word for word in words if word not in _AVERAGE))
    return Meaning(own, not _AVERAGE.isdisjoint(words) and _NOT_AVERAGE.isdisjoint(words))


def is_exactly(prefix: str, name: str) -> bool:
    """Whether one of the prefix's segments is the name, alone or as in "ema_state_dict"."""
    return bool(name) and bool(re.search(rf"(?<![^./]){re.escape(name)}(_state(_dict|s)?|_weights)?[./]", prefix, re.I))


def likeness(prefix: str, *names: Words) -> int:
    """How closely the prefix is named for one of `names`. Zero if it is not.

    >>> [likeness(prefix, ("en", "de")) for prefix in ("en_de/", "de_en/", "en/", "enc_dec/", "model/")]
    [4, 3, 2, 1, 0]
    """
    own = meaning(prefix).words

    def grade(words: Words) -> int:
        if not (own and words):
            return 4 * (own == words)
        is_short_for = len(own) == len(words) and all(
            a == b or (a.isalpha() and (a.startswith(b) or b.startswith(a))) for a, b in zip(own, words)
        )
        tests = (own == words, {*own} == {*words}, {*own} < {*words} or {*words} < {*own}, is_short_for, True)
        return 4 - tests.index(True)

    return max(map(grade, names), default=0)


def named(prefixes: Iterable[str], words: Words, name: str = "") -> list[str]:
    """Those that are named most closely for these words. The very name is the best of all."""
    grades = {prefix: likeness(prefix, words) for prefix in prefixes}
    alike = [prefix for prefix, grade in grades.items() if grade and grade == max(grades.values())]
    return [prefix for prefix in alike if is_exactly(prefix, name)] or alike


def unclaimed(
    prefixes: Iterable[str], name: str, other_parts: Collection[str], owners: Collection[Words] = ()
) -> list[str]:
    """Those that no other part's name fits better than this one's."""
    ours, theirs = (meaning(name).words, *owners), [meaning(rival).words for rival in other_parts]
    return [
        prefix
        for prefix in prefixes
        if is_exactly(prefix, name)
        or not (likeness(prefix, *theirs) > likeness(prefix, *ours) or any(is_exactly(prefix, r) for r in other_parts))
    ]


def belonging(
    prefixes: Collection[str],
    name: str,
    owners: Collection[Words],
    other_networks: Collection[Words],
    other_parts: Collection[str],
) -> tuple[list[str], bool]:
    """Which places could hold an average, an optimizer or a scheduler, and whether the names leave no doubt.

    `owners` has the words of its own networks' prefixes, and `other_networks` those of the rest in the file.
    `other_parts` are the names of the other parts of its kind.
    """
    words = meaning(name).words
    if words and (own := [p for p in named(prefixes, words, name) if meaning(p).words == words]):
        return own, True
    free = unclaimed(prefixes, name, other_parts, owners)
    foreign = [p for p in free if likeness(p, *other_networks) >= max(likeness(p, *owners), 1)]
    others = [p for p in free if p not in foreign]
    if own := list(dict.fromkeys(p for each in (words, *owners) for p in named(others, each, name))):
        return own, True
    if own := named(foreign, words):
        return own, False
    are_numbered = all(re.search(r"\d", each) for each in (name, *others))  # "ema_0.999" is not "ema_0.9999"
    return others, not (are_numbered or (words and other_networks))


def distilled_models(checkpoint: Checkpoint) -> list[str]:
    """The prefixes of the teachers and students in a distillation's checkpoint, if it is one."""
    found = dict.fromkeys(start[1] for key in checkpoint if (start := _DISTILLED.match(key)))
    return list(found) if len(found) > 1 else []


def ambiguous(source: Checkpoint, what: str, prefixes: Sequence[str], why: str = "") -> AmbiguousError:
    places = " and ".join(f"under {prefix!r}" if prefix else "at the top" for prefix in prefixes[:6])
    fixes = [Fix(f"take {prefix!r}" if prefix else "take the top level", {"select": prefix}) for prefix in prefixes[:6]]
    if students := [prefix for prefix in prefixes if re.search(r"(?<![^./])student[a-z_]*[./]", prefix, re.I)]:
        why += f" The student, which is the one that is usually deployed, is under {students[0]!r}."
    return AmbiguousError(
        f"Cannot tell where {what} is in {source.label}. It could be {places}.{why}", *fixes, places=list(prefixes)
    )
