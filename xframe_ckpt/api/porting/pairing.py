"""Pairing two models' layers by their shapes, their numbering and their names. Order is never evidence.

Layers whose names differ only in numbers form a *series*. Two series can pair if their numbers line up, but for
an offset, with equal shapes. Where several could, names decide; where names cannot, nothing is decided.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from xframe_ckpt.api.porting.vocabulary import contradict, leaf_word, words
from xframe_ckpt.rules.patterns import escape
from xframe_ckpt.tensors import Shape

Layers = Mapping[str, Mapping[str, Shape]]  # by name: each tensor's shape by the last segment of its key

_NUMBER = re.compile(r"((?<!\d)(?:0|[1-9]\d{0,8})(?!\d))")
_CAPTURES = "nmkjihgfedcba"


@dataclass(frozen=True, eq=False)
class Series:
    parts: tuple[str | None, ...]  # of the name, with None for each number that varies
    members: Mapping[tuple[int, ...], str]  # by those numbers, counted from `starts`
    starts: tuple[int, ...]
    words: frozenset[str]

    @property
    def example(self) -> str:
        return next(iter(self.members.values()))

    def pattern(self, relative_to: "Series | None" = None) -> str:
        offsets = [start - base for start, base in zip(self.starts, (relative_to or self).starts)]
        captures = (f"{{{name}{offset:+}}}" if offset else f"{{{name}}}" for name, offset in zip(_CAPTURES, offsets))
        return "".join(next(captures) if part is None else escape(part) for part in self.parts)


def all_series(layers: Layers) -> Iterator[Series]:
    """Each way to hold a name's last numbers fixed and let the rest vary."""
    groups: dict[tuple[str | None, ...], list[list[str]]] = {}
    for name in layers:
        parts = _NUMBER.split(name)
        for free in range(min(len(parts) // 2, len(_CAPTURES)) + 1):
            outline = tuple(None if at % 2 and at < 2 * free else part for at, part in enumerate(parts))
            groups.setdefault(outline, []).append(parts)
    for names in {frozenset(map("".join, group)): group for group in groups.values()}.values():
        varying = [at for at in range(1, len(names[0]), 2) if len({parts[at] for parts in names}) > 1]
        starts = tuple(min(int(parts[at]) for parts in names) for at in varying)
        members = {
            tuple(int(parts[at]) - start for at, start in zip(varying, starts)): "".join(parts) for parts in names
        }
        shared = set.intersection(*(words(name, layers) for name in members.values()))
        yield Series(
            tuple(None if at in varying else part for at, part in enumerate(names[0])),
            members,
            starts,
            frozenset(shared),
        )


def _outline(series: Series, layers: Layers) -> object:
    def shapes(name: str) -> object:
        return frozenset(
            (leaf_word(leaf), tuple(sorted(shape)) if len(shape) == 2 else shape)
            for leaf, shape in layers[name].items()
        )

    return frozenset((numbers, shapes(name)) for numbers, name in series.members.items())


def pair(ours: Layers, theirs: Layers) -> tuple[list[tuple[Series, Series]], list[tuple[list[Series], list[Series]]]]:
    """The pairs, and the groups of alike series that nothing tells apart."""
    buckets: dict[object, tuple[list[Series], list[Series]]] = {}
    for side, layers in enumerate((ours, theirs)):
        for series in all_series(layers):
            buckets.setdefault(_outline(series, layers), ([], []))[side].append(series)
    pairs, doubts = [], []
    taken: tuple[set[str], set[str]] = (set(), set())
    for bucket in sorted(filter(all, buckets.values()), key=lambda bucket: -len(bucket[0][0].members)):
        left, right = (
            [series for series in side if used.isdisjoint(series.members.values())] for side, used in zip(bucket, taken)
        )
        if not (left and right):
            continue
        claimed = [*_by_names(left, right)]
        pairs += claimed
        doubts += [(left, right)] if left and right else []
        for side, rest in enumerate((left, right)):
            settled = [*(each[side] for each in claimed), *(rest if left and right else ())]
            taken[side].update(name for series in settled for name in series.members.values())
    return pairs, doubts


def _by_names(left: list[Series], right: list[Series]) -> Iterator[tuple[Series, Series]]:
    """Takes out, one by one, the pairs in which each is strictly the other's nearest."""

    def nearest(series: Series, others: Sequence[Series]) -> Series | None:
        shared = [len(series.words & other.words - {"linear"}) for other in others]  # fc, proj and dense say nothing
        return others[shared.index(max(shared))] if shared.count(max(shared)) == 1 else None

    while left and right:
        found = next(
            (
                (a, b)
                for a in left
                if (b := nearest(a, right)) and nearest(b, left) is a and not contradict(a.words, b.words)
            ),
            None,
        )
        if found is None:
            return
        left.remove(found[0])
        right.remove(found[1])
        yield found
