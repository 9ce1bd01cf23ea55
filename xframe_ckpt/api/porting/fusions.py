"""Among the layers left unpaired: one that is several of the other model's, fused."""

from collections.abc import Iterator
from typing import NamedTuple

from xframe_ckpt.api.porting.pairing import Layers, Series, all_series

_PARTS = (("q", "k", "v"), ("k", "v"), ("gate", "up"))


class Fused(NamedTuple):
    whole: Series
    parts: list[Series]
    sizes: list[int]


def find(with_whole: Layers, with_parts: Layers) -> Iterator[Fused]:
    candidates, used = list(all_series(with_parts)), set[str]()
    done: set[str] = set()
    for whole in sorted(all_series(with_whole), key=lambda series: -len(series.members)):
        shape = with_whole[whole.example].get("weight", ())
        if len(shape) != 2 or not done.isdisjoint(whole.members.values()):
            continue
        alike = [
            s for s in candidates if s.members.keys() == whole.members.keys() and used.isdisjoint(s.members.values())
        ]
        options = [
            Fused(whole, parts, sizes) for parts in _siblings(alike) if (sizes := _sizes(shape, parts, with_parts))
        ]
        scores = [len(whole.words & option.parts[0].words) + len(option.parts) for option in options]
        if scores and scores.count(max(scores)) == 1:
            found = options[scores.index(max(scores))]
            done.update(whole.members.values())
            used.update(name for series in found.parts for name in series.members.values())
            yield found


def _siblings(series: list[Series]) -> Iterator[list[Series]]:
    for parent in dict.fromkeys(each.example.rpartition(".")[0] for each in series):
        family = [each for each in series if each.example.rpartition(".")[0] == parent]
        for names in _PARTS:
            found = [[each for each in family if name in each.words] for name in names]
            if all(len(matches) == 1 for matches in found):
                yield [matches[0] for matches in found]


def _sizes(shape: tuple[int, ...], parts: list[Series], layers: Layers) -> list[int] | None:
    shapes = [layers[part.example].get("weight", ()) for part in parts]
    for width, total in (shape, shape[::-1]):
        if all(len(each) == 2 and width in each for each in shapes):
            sizes = [sum(each) - width for each in shapes]
            if sum(sizes) == total:
                return sizes
    return None
