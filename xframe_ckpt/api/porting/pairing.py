"""Pairing two models' layers by their shapes, their numbering and their names. Order is never evidence.

Layers whose names differ only in numbers form a *series*. Two series can pair if their numbers line up, but for
an offset, with equal shapes. Their names must agree too: being the last two of a shape is no evidence.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from xframe_ckpt.api.porting.vocabulary import contradict, leaf_word, plain_words, telling, words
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

    @property
    def counts_down(self) -> bool:
        return len(self.members) > 1 and list(self.members) == sorted(self.members, reverse=True)

    @classmethod
    def of_one(cls, name: str) -> "Series":
        return cls((name,), {(): name}, (), frozenset())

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


def _shapes(name: str, layers: Layers) -> object:
    return frozenset(
        (leaf_word(leaf), tuple(sorted(shape)) if len(shape) == 2 else shape) for leaf, shape in layers[name].items()
    )


def _outline(series: Series, layers: Layers) -> object:
    return frozenset((numbers, _shapes(name, layers)) for numbers, name in series.members.items())


def common_prefix(names: Iterable[str]) -> str:
    columns = zip(*(name.split(".")[:-1] for name in names))
    return "".join(f"{column[0]}." for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def stem(name: str) -> str:
    """Without its last number."""
    return name.rstrip("0123456789").removesuffix("_")


def _may_have_moved(ours: Layers, theirs: Layers) -> set[str]:
    """A last number is no name if the two sides count differently, as in "fc, fc1" and "fc1, fc2".

    A Sequential's positions do that too, once a layer without weights has been put in or taken out.
    """

    def by_stem(layers: Layers) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for name in layers:
            found.setdefault(stem(name), set()).add(name)
        return found

    a, b = by_stem(ours), by_stem(theirs)
    changed = (each for each in a.keys() & b.keys() if not (a[each] <= b[each] or b[each] <= a[each]))
    return {name for each in changed for name in a[each] & b[each]}


def with_same_names(ours: Layers, theirs: Layers) -> dict[str, str]:
    """The layers whose names differ only by a prefix, where no other name ends in the same way."""

    moved = _may_have_moved(ours, theirs)

    def ending(short: Layers, long: Layers) -> dict[str, str]:
        endings: dict[str, list[str]] = {}
        for name in long:
            for at in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
                endings.setdefault(name[at:], []).append(name)
        start = len(common_prefix(short))
        found = {name: endings.get(name) or endings.get(name[start:], []) for name in short}
        found = {name: [name] if name in long else others for name, others in found.items()}
        return {
            a: b[0]
            for a, b in found.items()
            if len(b) == 1 and a not in moved and _shapes(a, short) == _shapes(b[0], long)
        }

    pairs = {*ending(ours, theirs).items(), *((a, b) for b, a in ending(theirs, ours).items())}
    uses = Counter((side, name) for each in pairs for side, name in enumerate(each))
    return {a: b for a, b in sorted(pairs) if uses[0, a] == uses[1, b] == 1}


def pair(ours: Layers, theirs: Layers) -> tuple[list[tuple[Series, Series]], list[tuple[list[Series], list[Series]]]]:
    """The pairs, and the groups of alike series that nothing tells apart."""
    buckets: dict[object, tuple[list[Series], list[Series]]] = {}
    for side, layers in enumerate((ours, theirs)):
        for series in all_series(layers):
            buckets.setdefault(_outline(series, layers), ([], []))[side].append(series)
    pairs, doubts, moved = [], [], _may_have_moved(ours, theirs)
    everywhere = [plain_words(common_prefix(layers)) | _in_most(layers) for layers in (ours, theirs)]
    taken: tuple[set[str], set[str]] = (set(), set())
    for bucket in sorted(filter(all, buckets.values()), key=lambda bucket: -len(bucket[0][0].members)):
        left, right = (
            [series for series in side if used.isdisjoint(series.members.values())] for side, used in zip(bucket, taken)
        )
        if not (left and right):
            continue
        claimed = [*_by_names(left, right, everywhere, moved)]
        pairs += claimed
        doubts += [(left, right)] if left and right else []
        for side, rest in enumerate((left, right)):
            settled = [*(each[side] for each in claimed), *(rest if left and right else ())]
            taken[side].update(name for series in settled for name in series.members.values())
    return pairs, doubts


def _in_most(layers: Layers) -> set[str]:
    """The words of a first segment that nearly every layer has, such as the model's own name."""
    first, count = Counter(name.partition(".")[0] for name in layers).most_common(1)[0] if layers else ("", 0)
    return plain_words(first) if count > max(8, 0.8 * len(layers)) else set()


def _by_names(
    left: list[Series], right: list[Series], everywhere: Sequence[Set[str]], moved: Set[str]
) -> Iterator[tuple[Series, Series]]:
    """Takes out, one by one, the pairs in which each is strictly the other's nearest, and whose names agree."""
    common = [frozenset.intersection(*(series.words for series in side)) for side in (left, right)]
    has_rivals = [len(side) > 1 for side in (left, right)]

    def nearest(series: Series, others: Sequence[Series]) -> Series | None:
        shared = [-1 if contradict(series.words, b.words) else len(series.words & b.words - {"linear"}) for b in others]
        return others[shared.index(max(shared))] if shared.count(max(shared)) == 1 else None

    def agree(a: Series, b: Series) -> bool:
        if a.starts != b.starts and a.counts_down != b.counts_down:  # as in "up3, up2, up1" and "up0, up1, up2"
            return False
        if numbers_may_be_swapped(a, b):
            return False
        if a.members == b.members and any(has_rivals) and not moved.isdisjoint(a.members.values()):
            return False
        if a.members == b.members or (a.words and a.words == b.words and not any(has_rivals)):
            return True
        shared, ours, theirs = a.words & b.words, *(telling(s.words) - own for s, own in zip((a, b), everywhere))
        if contradict(a.words, b.words) or not (_numbers_agree(a, b) and shared):
            return False
        if any(has_rivals):  # what they share must be what sets them apart from those
            is_alike = a.words == b.words and a.example.rpartition(".")[2] == b.example.rpartition(".")[2]
            return is_alike or all(shared - {"linear"} - own for own, has in zip(common, has_rivals) if has)
        return not (ours - b.words and theirs - a.words)

    while found := next(
        ((a, b) for a in left if right and (b := nearest(a, right)) and nearest(b, left) is a and agree(a, b)), None
    ):
        left.remove(found[0])
        right.remove(found[1])
        yield found


def _numbers_agree(a: Series, b: Series) -> bool:
    """The numbers in "w1" and "wi_1" need not mean the same. Those in "bn1" and "1.normalization" do."""
    last = ["".join(part or "#" for part in series.parts if part != "").rpartition(".")[2] for series in (a, b)]
    return not any("#" in name and name != "#" for name in last) or bool(plain_words(last[0]) & plain_words(last[1]))


def numbers_may_be_swapped(a: Series, b: Series) -> bool:
    """As in "stage0.branch1" and "branch1.stage0": a word has the other number, and the counts allow either pairing."""

    def labels(series: Series) -> list[set[str]]:
        texts = "".join("\0" if part is None else part for part in series.parts).split("\0")[:-1]
        return [plain_words(text.rstrip(".").rpartition(".")[2]) for text in texts]

    ours, theirs, counts = labels(a), labels(b), [len(set(column)) for column in zip(*a.members)]
    return any(
        counts[i] == counts[j] and (ours[i] - theirs[i]) & (theirs[j] - ours[j])
        for i, j in itertools.permutations(range(len(counts)), 2)
    )
