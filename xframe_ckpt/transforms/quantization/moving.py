"""Making an expression's moves with a weight's stored parts instead of its real values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xframe_ckpt.tensors import LAZY, Array, Constant, LazyTensor, Shape, measures
from xframe_ckpt.tensors.dequantized import Dequantized
from xframe_ckpt.tensors.moves import Joined, Permuted, Reshaped, Taken, Transparent
from xframe_ckpt.transforms.quantization.decoding import Stored
from xframe_ckpt.transforms.quantization.weight import ALL, Part, UnsupportedError


class Spread(NamedTuple):
    """A part over a weight that has been moved. For each of the weight's axes, `places` has its index in `tensor`."""

    tensor: LazyTensor
    places: tuple[Array | None, ...]
    block: tuple[int | None, ...]  # what the scheme needs

    @classmethod
    def of(cls, part: Part, shape: Shape) -> "Spread":
        places = (None if size is None else np.arange(n) // (size or n) for size, n in zip(part.block, shape))
        return cls(part.tensor, tuple(places), part.block)

    def taken(self, indices: Sequence[int], axis: int) -> "Spread":
        places = list(self.places)
        places[axis] = None if (old := places[axis]) is None else old[np.asarray(indices, np.intp)]
        return self._replace(places=tuple(places))

    def permuted(self, axes: Sequence[int]) -> "Spread":
        places, block = (tuple(each[axis] for axis in axes) for each in (self.places, self.block))
        return Spread(LAZY.permute(self.tensor, axes), places, block)  # type: ignore[arg-type]

    def with_ndim(self, ndim: int) -> "Spread":
        """As a stack of one, or as the one expert that is left of a stack."""
        if ndim > len(self.places):
            return Spread(LAZY.stack([self.tensor], 0), (np.zeros(1, int), *self.places), (1, *self.block))
        first = 0 if self.places[0] is None else int(self.places[0][0])
        return Spread(LAZY.select(self.tensor, first, 0), self.places[1:], self.block[1:])

    def sampled(self, axis: int, starts: Array) -> "Spread":
        """With one index for each run of the weight's, given by where the runs start."""
        old = self.places[axis]
        if old is None:
            return self
        runs = np.searchsorted(starts, np.arange(len(old)), "right") - 1
        tensor = LAZY.take(self.tensor, _compact(old[starts]), axis)
        return self._replace(tensor=tensor, places=(*self.places[:axis], runs, *self.places[axis + 1 :]))

    def largest_block(self, axis: int) -> int:
        """That divides the scheme's own, and within which it has one value. ALL if it has one for the whole axis."""
        places, size = self.places[axis], self.block[axis]
        if places is None or size == 1:
            return size or ALL
        edges = np.flatnonzero(np.diff(places)) + 1
        odd = (int(edge) for edge in edges if not size or edge % size)
        for edge in odd:  # each rank has its own copy of what it shares with others
            before, after = (LAZY.take(self.tensor, [int(places[at])], axis) for at in (edge - 1, edge))
            if (not size or edge % size) and not measures.same_bits(before, after):
                size = math.gcd(size or ALL, edge)
        return size or ALL

    def in_blocks(self, block: Sequence[int]) -> LazyTensor:
        spread = self
        for axis, (size, places) in enumerate(zip(block, self.places)):
            if places is not None:
                spread = spread.sampled(axis, np.arange(0, len(places), size or len(places)))
        return spread.tensor


def _compact(indices: Array) -> Sequence[int]:
    return range(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices.tolist()


def _joined(spreads: Sequence[Spread], axis: int) -> Spread:
    first = spreads[0]
    if any(each.block != first.block or each.tensor.dtype != first.tensor.dtype for each in spreads):
        raise UnsupportedError("its parts have different blocks")
    if first.places[axis] is None:
        if not all(measures.same_bits(each.tensor, first.tensor) for each in spreads):
            raise UnsupportedError("its parts have different groups")
        return first
    for other in range(len(first.places)):  # each gets just the indices that it uses, and on other axes the same ones
        edges = [np.diff(own, prepend=-1) != 0 for each in spreads if (own := each.places[other]) is not None]
        if edges:
            starts = edges if other == axis else [np.logical_or.reduce(edges)] * len(edges)
            spreads = [each.sampled(other, np.flatnonzero(at)) for each, at in zip(spreads, starts)]
    if len({(*each.tensor.shape[:axis], *each.tensor.shape[axis + 1 :]) for each in spreads}) > 1:
        raise UnsupportedError("its parts have different groups")
    offsets = np.cumsum([0, *(each.tensor.shape[axis] for each in spreads)])
    places = list(spreads[0].places)
    places[axis] = np.concatenate([each.places[axis] + offset for each, offset in zip(spreads, offsets)])
    return Spread(LAZY.concat([each.tensor for each in spreads], axis), tuple(places), first.block)


class Moved(NamedTuple):
    stored: Stored  # of the first weight that it is made from
    parts: dict[str, Spread]
    is_turned: bool = False


def moved(tensor: LazyTensor) -> Moved:
    if isinstance(tensor, Dequantized) and tensor.stored:
        parts = tensor.stored.weight.parts
        return Moved(tensor.stored, {name: Spread.of(part, tensor.shape) for name, part in parts.items()})
    if isinstance(tensor, Transparent):
        return moved(tensor.source)
    if isinstance(tensor, Joined):
        first, *_ = each = [moved(part) for part in tensor.parts]
        if len({(own.stored.weight.scheme, *own.parts, own.is_turned) for own in each}) > 1:
            raise UnsupportedError("its parts are not quantized alike")
        return first._replace(
            parts={name: _joined([own.parts[name] for own in each], tensor.axis) for name in first.parts}
        )
    if isinstance(tensor, Taken):
        inner = moved(tensor.source)
        return inner._replace(
            parts={name: part.taken(tensor.indices, tensor.axis) for name, part in inner.parts.items()}
        )
    if isinstance(tensor, Permuted) and tensor.axes == (*range(tensor.ndim - 2), tensor.ndim - 1, tensor.ndim - 2):
        return turned(moved(tensor.source))
    if (
        isinstance(tensor, Reshaped)
        and (1, *tensor.shape[-2:]) in (tensor.shape, tensor.source.shape)
        and tensor.shape[-2:] == tensor.source.shape[-2:]
    ):
        inner = moved(tensor.source)
        return inner._replace(parts={name: part.with_ndim(tensor.ndim) for name, part in inner.parts.items()})
    if isinstance(tensor, Constant):
        raise UnsupportedError("its size would have to be padded")
    raise UnsupportedError("it can only be cut, joined and reordered")


def turned(weight: Moved) -> Moved:
    ndim = len(next(iter(weight.parts.values())).places)
    axes = (*range(ndim - 2), ndim - 1, ndim - 2)
    return Moved(
        weight.stored, {name: part.permuted(axes) for name, part in weight.parts.items()}, not weight.is_turned
    )
