"""Pairing layers by their order, for `match(by_order=True)`. Shapes check each pair."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xframe_ckpt.api.porting.vocabulary import leaf_word
from xframe_ckpt.checkpoint import Checkpoint, Format
from xframe_ckpt.tensors import Array
from xframe_ckpt.transforms.layouts.builtin_layers import COUNTER

# Paddle numbers the layers of each class as they are built, as in "conv2d_7.w_0".
_GENERATED = re.compile(r"(?P<class>.+?)_(?P<number>\d{1,9})(?P<rest>\.\w+?)?(_deepcopy_\d+)*")
_USUAL_LEAVES = {"weight", "bias", "running_mean", "running_var"}
_BATCH_NORM = "batch norm"


class Layer(NamedTuple):
    keys: Mapping[str, str]  # by torch's name for each tensor
    kind: Hashable  # the weight's number of axes, unless it is a BatchNorm
    shape: Hashable

    @property
    def weight(self) -> str:
        return next(iter(self.keys.values())) if "weight" not in self.keys else self.keys["weight"]


def distinct_keys(checkpoint: Checkpoint) -> list[str]:
    """Without BatchNorm's counters, and with one key for tensors that are tied."""
    first = {tensor: key for key, tensor in reversed(list(checkpoint.items()))}
    return [key for key, tensor in checkpoint.items() if first[tensor] == key and not key.endswith(COUNTER)]


def layers_of(checkpoint: Checkpoint) -> list[Layer]:
    """In the state dict's order, or for an export, in the order in which they run."""
    groups = [{leaf_word(leaf): key for leaf, key in each.items()} for each in checkpoint.origin.unnamed_layers]
    if not groups:
        by_name: dict[str, dict[str, str]] = {}
        for key in distinct_keys(checkpoint):
            name, _, leaf = key.rpartition(".")
            name, leaf = (name, leaf_word(leaf)) if leaf_word(leaf) in _USUAL_LEAVES else (key, "weight")
            by_name.setdefault(key if leaf in by_name.get(name, ()) else name, {})[leaf] = key
        groups = list(by_name.values())
    layers = []
    for keys in groups:
        shape = checkpoint[Layer(keys, None, None).weight].shape
        kind = _BATCH_NORM if "running_mean" in keys else len(shape)
        layers.append(Layer(keys, kind, (kind, tuple(sorted(shape)) if len(shape) == 2 else shape)))
    return layers


def _as_copied(name: str) -> tuple[int, list[int]]:
    """A deep copy keeps its original's name, with a number that counts the process's copies."""
    numbers = list(map(int, re.findall(r"_deepcopy_(\d{1,9})", name)))
    return len(numbers), numbers


def has_order(checkpoint: Checkpoint) -> bool:
    """safetensors' own writer sorts the keys, and distributed folders keep no order at all."""
    sorting = (Format.SAFETENSORS, Format.TORCH_DISTRIBUTED, Format.PADDLE_DISTRIBUTED)
    return checkpoint.origin.has_record or checkpoint.origin.format not in sorting


def by_generated_names(export: Checkpoint, model: Checkpoint, *, any_start: bool) -> dict[str, str]:
    """An export's keys in a Paddle model that the same code built.

    Each class's numbers start from however many layers the process had built before. A start counts if it is the only
    one that fits, so a layer that the export left out leaves a gap, and moves no other.
    """

    def by_class(names: Iterable[tuple[str, str]]) -> dict[str, dict[tuple[int, str], list[str]]]:
        found: dict[str, dict[tuple[int, str], list[str]]] = {}
        for key, name in sorted(names, key=lambda pair: _as_copied(pair[1])):
            parts = _GENERATED.fullmatch(name)
            place = (int(parts["number"]), parts["rest"] or "") if parts else (0, "")
            found.setdefault(parts["class"] if parts else name.partition("_deepcopy_")[0], {}).setdefault(
                place, []
            ).append(key)
        return found

    ours = by_class((key, key) for key in export)
    theirs = by_class((key, name) for key in distinct_keys(model) if (name := model.entries[key].name))
    pairs: dict[str, str] = {}
    for name, own in ours.items():
        other = theirs.get(name, {})
        fitting = []
        for shift in {number - min(own)[0] for number, _ in other} if any_start else {0}:
            found = [(keys, other.get((number + shift, rest), [])) for (number, rest), keys in own.items()]
            if all([export[key].shape for key in a] == [model[key].shape for key in b] for a, b in found):
                fitting.append({key: other for a, b in found for key, other in zip(a, b)})
        pairs |= fitting[0] if len(fitting) == 1 else {}
    return pairs


def pair(ours: Sequence[Layer], theirs: Sequence[Layer], known: Mapping[str, str]) -> list[tuple[Layer, Layer]]:
    """More pairs, between those whose keys are `known`."""
    taken = set(known.values())

    def marks(layers: Sequence[Layer], kind: Hashable, pairs: Mapping[str, str]) -> dict[int, Hashable]:
        """What a layer's counterpart must share with it."""
        return {at: pairs.get(each.weight, each.shape) for at, each in enumerate(layers) if each.kind == kind}

    found: dict[int, int] = {}
    is_shuffled = False
    kinds = dict.fromkeys(each.kind for each in ours)
    sides = {kind: (marks(ours, kind, known), marks(theirs, kind, {key: key for key in taken})) for kind in kinds}
    as_built = {kind: _as_built(left, ours, right) for kind, (left, right) in sides.items()}
    for kind, (left, right) in sides.items():
        rest = [{at: mark for at, mark in side.items() if mark not in taken} for side in (left, right)]
        if _same(*rest):  # those that names have paired may be in any order
            places = {mark: at for at, mark in right.items()}
            pairs = dict(
                sorted([*zip(*rest), *((at, places[m]) for at, m in left.items() if m in taken and m in places)])
            )
        else:
            pairs = _aligned(left, right)
        # An export has two orders, and either could be the model's, unless some kind of layer rules it out.
        if (built := as_built[kind]) and {} not in as_built.values():
            pairs = {a: b for a, b in pairs.items() if built[a] == b} if _same(left, right) else built
        is_shuffled |= kind in (3, 4, 5) and list(pairs.values()) != sorted(pairs.values())
        found |= pairs
    if is_shuffled:
        found = _norms_following(found, ours, theirs)
    free = ((ours[a], theirs[b]) for a, b in sorted(found.items()))
    return [(a, b) for a, b in free if a.weight not in known and b.weight not in taken]


def _same(left: Mapping[int, Hashable], right: Mapping[int, Hashable]) -> bool:
    return list(left.values()) == list(right.values())


def _as_built(
    left: Mapping[int, Hashable], layers: Sequence[Layer], right: Mapping[int, Hashable]
) -> dict[int, int] | None:
    """The pairs by the order of an export's generated numbers, if all of them fit. None if it has no such numbers."""
    names = {at: found for at in left if (found := _GENERATED.fullmatch(layers[at].weight))}
    if len(names) < len(left) or len({name["class"] for name in names.values()}) != 1:
        return None
    built = {at: left[at] for at in sorted(left, key=lambda at: (int(names[at]["number"]), _as_copied(names[at][0])))}
    return dict(sorted(zip(built, right))) if _same(built, right) else {}


def _aligned(left: Mapping[int, Hashable], right: Mapping[int, Hashable]) -> dict[int, int]:
    """The pairs that every longest common subsequence has, and those whose shape no other layer has."""
    if _same(left, right):
        return dict(zip(left, right))
    numbers = {mark: number for number, mark in enumerate({*left.values(), *right.values()})}
    a, b = (np.array([numbers[mark] for mark in side.values()], int) for side in (left, right))
    equal = a[:, None] == b
    before, after = _common_lengths(equal), _common_lengths(equal[::-1, ::-1])[::-1, ::-1]
    possible = equal & (before[:-1, :-1] + 1 + after[1:, 1:] == before[-1, -1])
    rivals = np.bincount(before[:-1, :-1][possible], minlength=before[-1, -1] + 1)
    alone = equal & (equal.sum(0) == 1) & (equal.sum(1, keepdims=True) == 1)
    rows, columns = list(left), list(right)
    return {rows[i]: columns[j] for i, j in np.argwhere(alone | (possible & (rivals[before[:-1, :-1]] == 1)))}


def _common_lengths(equal: Array) -> Array:
    """The length of the longest common subsequence of each two beginnings."""
    lengths = np.zeros((equal.shape[0] + 1, equal.shape[1] + 1), np.int32)
    for row, matches in enumerate(equal):
        lengths[row + 1, 1:] = np.maximum.accumulate(np.maximum(lengths[row, 1:], lengths[row, :-1] + matches))
    return lengths


def _norms_following(found: Mapping[int, int], ours: Sequence[Layer], theirs: Sequence[Layer]) -> dict[int, int]:
    """Where convolutions have changed places, so have their norms, though their own shapes may not show it."""
    kept = {a: b for a, b in found.items() if ours[a].kind not in (_BATCH_NORM, 1)}
    after = {a + 1: b + 1 for a, b in kept.items() if a + 1 < len(ours) and b + 1 < len(theirs)}
    return kept | {
        a: b for a, b in after.items() if ours[a].kind in (_BATCH_NORM, 1) and ours[a].shape == theirs[b].shape
    }
