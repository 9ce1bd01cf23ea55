"""Repeating the cuts, joins and transposes of a decoded weight on its codes and scales."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xframe_ckpt.checkpoint.axes import swapped
from xframe_ckpt.tensors import LAZY, Array, Constant, LazyTensor, Shape, measures
from xframe_ckpt.tensors.dequantized import Dequantized
from xframe_ckpt.tensors.moves import Joined, Permuted, Reshaped, Taken, Transparent
from xframe_ckpt.transforms.quantization.decoding import Stored
from xframe_ckpt.transforms.quantization.weight import ALL, Part, UnsupportedError


class MovedPart(NamedTuple):
    """The codes, scales or zeros of a weight that has been cut, joined or reordered."""

    tensor: LazyTensor
    positions: tuple[Array | None, ...]  # for each index along each of the weight's axes, the index in `tensor`
    block: tuple[int | None, ...]  # what the scheme needs

    @classmethod
    def of(cls, part: Part, shape: Shape) -> "MovedPart":
        positions = (None if size is None else np.arange(n) // (size or n) for size, n in zip(part.block, shape))
        return cls(part.tensor, tuple(positions), part.block)

    def taken(self, indices: Sequence[int], axis: int) -> "MovedPart":
        positions = list(self.positions)
        positions[axis] = None if (old := positions[axis]) is None else old[np.asarray(indices, np.intp)]
        return self._replace(positions=tuple(positions))

    def permuted(self, axes: Sequence[int]) -> "MovedPart":
        positions, block = (tuple(each[axis] for axis in axes) for each in (self.positions, self.block))
        return MovedPart(LAZY.permute(self.tensor, axes), positions, block)  # type: ignore[arg-type]

    def with_ndim(self, ndim: int) -> "MovedPart":
        """As a stack of one, or as the one expert that is left of a stack."""
        if ndim > len(self.positions):
            return MovedPart(LAZY.stack([self.tensor], 0), (np.zeros(1, int), *self.positions), (1, *self.block))
        first = 0 if self.positions[0] is None else int(self.positions[0][0])
        return MovedPart(LAZY.select(self.tensor, first, 0), self.positions[1:], self.block[1:])

    def sampled(self, axis: int, starts: Array) -> "MovedPart":
        """Keeps one value for each run of the weight's indices along `axis`. `starts` are where the runs begin."""
        old = self.positions[axis]
        if old is None:
            return self
        runs = np.searchsorted(starts, np.arange(len(old)), "right") - 1
        tensor = LAZY.take(self.tensor, _as_range_if_consecutive(old[starts]), axis)
        return self._replace(tensor=tensor, positions=(*self.positions[:axis], runs, *self.positions[axis + 1 :]))

    def largest_block(self, axis: int) -> int:
        """The largest divisor of the scheme's block size within which the value is constant. ALL for the whole axis."""
        positions, size = self.positions[axis], self.block[axis]
        if positions is None or size == 1:
            return size or ALL
        edges = np.flatnonzero(np.diff(positions)) + 1
        odd = (int(edge) for edge in edges if not size or edge % size)
        for edge in odd:  # an edge does not count if the values on both sides are equal, as ranks' copies are
            before, after = (LAZY.take(self.tensor, [int(positions[at])], axis) for at in (edge - 1, edge))
            if (not size or edge % size) and not measures.same_bits(before, after):
                size = math.gcd(size or ALL, edge)
        return size or ALL

    def in_blocks(self, block: Sequence[int]) -> LazyTensor:
        part = self
        for axis, (size, positions) in enumerate(zip(block, self.positions)):
            if positions is not None:
                part = part.sampled(axis, np.arange(0, len(positions), size or len(positions)))
        return part.tensor


def _as_range_if_consecutive(indices: Array) -> Sequence[int]:
    """LAZY.take would find that out too, but slowly for a long list."""
    return range(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices.tolist()


def _joined(parts: Sequence[MovedPart], axis: int) -> MovedPart:
    first = parts[0]
    if any(each.block != first.block or each.tensor.dtype != first.tensor.dtype for each in parts):
        raise UnsupportedError("the weights to be joined have different block sizes or dtypes")
    if first.positions[axis] is None:
        if not all(measures.same_bits(each.tensor, first.tensor) for each in parts):
            raise UnsupportedError("the weights to be joined have different groups")
        return first
    # Each part keeps only the indices that it uses along `axis`. Along the other axes, all keep the same ones.
    for other in range(len(first.positions)):
        edges = [np.diff(own, prepend=-1) != 0 for each in parts if (own := each.positions[other]) is not None]
        if edges:
            starts = edges if other == axis else [np.logical_or.reduce(edges)] * len(edges)
            parts = [each.sampled(other, np.flatnonzero(at)) for each, at in zip(parts, starts)]
    if len({(*each.tensor.shape[:axis], *each.tensor.shape[axis + 1 :]) for each in parts}) > 1:
        raise UnsupportedError("the weights to be joined have different groups")
    offsets = np.cumsum([0, *(each.tensor.shape[axis] for each in parts)])
    positions = list(parts[0].positions)
    positions[axis] = np.concatenate([each.positions[axis] + offset for each, offset in zip(parts, offsets)])
    return MovedPart(LAZY.concat([each.tensor for each in parts], axis), tuple(positions), first.block)


class MovedWeight(NamedTuple):
    stored: Stored  # of the first weight that it is made from
    parts: dict[str, MovedPart]
    is_transposed: bool = False


def moved(tensor: LazyTensor) -> MovedWeight:
    if isinstance(tensor, Dequantized) and tensor.stored:
        parts = tensor.stored.weight.parts
        return MovedWeight(tensor.stored, {name: MovedPart.of(part, tensor.shape) for name, part in parts.items()})
    if isinstance(tensor, Transparent):
        return moved(tensor.source)
    if isinstance(tensor, Joined):
        first, *_ = each = [moved(part) for part in tensor.parts]
        if len({(own.stored.weight.scheme, *own.parts, own.is_transposed) for own in each}) > 1:
            raise UnsupportedError("the weights to be joined are not quantized alike")
        return first._replace(
            parts={name: _joined([own.parts[name] for own in each], tensor.axis) for name in first.parts}
        )
    if isinstance(tensor, Taken):
        inner = moved(tensor.source)
        return inner._replace(
            parts={name: part.taken(tensor.indices, tensor.axis) for name, part in inner.parts.items()}
        )
    if isinstance(tensor, Permuted) and tensor.axes == swapped(tuple(range(tensor.ndim))):
        return with_axes_swapped(moved(tensor.source))
    if (
        isinstance(tensor, Reshaped)
        and (1, *tensor.shape[-2:]) in (tensor.shape, tensor.source.shape)
        and tensor.shape[-2:] == tensor.source.shape[-2:]
    ):
        inner = moved(tensor.source)
        return inner._replace(parts={name: part.with_ndim(tensor.ndim) for name, part in inner.parts.items()})
    if isinstance(tensor, Constant):
        raise UnsupportedError("its size would have to be padded")
    raise UnsupportedError("a quantized weight can only be cut, joined and reordered")


def with_axes_swapped(weight: MovedWeight) -> MovedWeight:
    ndim = len(next(iter(weight.parts.values())).positions)
    axes = swapped(tuple(range(ndim)))
    return MovedWeight(
        weight.stored, {name: part.permuted(axes) for name, part in weight.parts.items()}, not weight.is_transposed
    )
