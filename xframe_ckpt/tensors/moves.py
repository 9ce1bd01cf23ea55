"""Lazy expressions that move elements and leave their bits alone."""

import bisect
import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from xframe_ckpt.tensors import blocks, dtypes
from xframe_ckpt.tensors.arithmetic import Converted
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.transfers import Transfer
from xframe_ckpt.tensors.tuning import TUNING

_FEW_RUNS = 4


@dataclass(frozen=True, repr=False)
class Unary(LazyTensor):
    source: LazyTensor

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return (self.source,)


@dataclass(frozen=True, repr=False)
class Transparent(Unary):
    """Has the same values as its source. A subclass adds a label or a check."""

    def lower(self, box: Box, transfer: Transfer) -> int:
        return self.source.lower(box, transfer)


@dataclass(frozen=True, repr=False)
class _Move(Unary):
    def computed_as(self, dtype: str) -> LazyTensor | None:
        source = self.source.computed_as(dtype)
        return source and replace(self, dtype=dtype, source=source)

    def unrounded(self) -> LazyTensor | None:
        source = self.source.unrounded()
        return source and replace(self, dtype=source.dtype, source=source)


@dataclass(frozen=True, repr=False)
class Permuted(_Move):
    axes: Shape

    @property
    def order(self) -> Shape:
        return tuple(self.axes.index(axis) for axis in self.source.order)

    def lower(self, box: Box, transfer: Transfer) -> int:
        inner = tuple(box[axis] for axis in blocks.inverse_permutation(self.axes))
        return transfer.step("permute", (self.source.lower(inner, transfer),), self.axes)


@dataclass(frozen=True, repr=False)
class Reshaped(_Move):
    @cached_property
    def same_axes(self) -> dict[int, int] | None:
        return blocks.same_axes(self.source.shape, self.shape)

    @property
    def order(self) -> Shape:
        if (same := self.same_axes) is None:
            return tuple(range(self.ndim))
        units = (axis for axis, size in enumerate(self.shape) if size == 1)
        return (*units, *(same[axis] for axis in self.source.order if axis in same))

    def lower(self, box: Box, transfer: Transfer) -> int:
        source = self.source
        if (same := self.same_axes) is not None:
            inner = tuple(box[same[axis]] if axis in same else range(1) for axis in range(source.ndim))
            return transfer.step("reshape", (source.lower(inner, transfer),), blocks.extent(box))
        if blocks.extent(box) == self.shape:
            return transfer.step("reshape", (source.lower(blocks.whole(source.shape), transfer),), self.shape)
        # Read the source's rows that cover the rows of the box. Leading axes of size 1 have no rows to choose among.
        axis, source_axis = (next(at for at, size in enumerate(t.shape) if size > 1) for t in (self, source))
        row, source_row = math.prod(self.shape[axis + 1 :]), math.prod(source.shape[source_axis + 1 :])
        start, stop = box[axis].start * row, box[axis].stop * row
        rows = range(start // source_row, -(-stop // source_row))
        value = source.lower(blocks.with_axis(blocks.whole(source.shape), source_axis, rows), transfer)
        value, skipped = transfer.step("reshape", (value,), (len(rows) * source_row,)), rows.start * source_row
        value = transfer.step("take", (value,), range(start - skipped, stop - skipped), 0)
        value = transfer.step("reshape", (value,), (*blocks.extent(box)[: axis + 1], *self.shape[axis + 1 :]))
        for later in range(axis + 1, self.ndim):
            if len(box[later]) < self.shape[later]:
                value = transfer.step("take", (value,), box[later], later)
        return value


@dataclass(frozen=True, repr=False)
class Taken(_Move):
    indices: range | tuple[int, ...]
    axis: int

    @cached_property
    def _index_array(self) -> Array:
        return np.asarray(self.indices, np.intp)

    def lower(self, box: Box, transfer: Transfer) -> int:
        axis, wanted = self.axis, box[self.axis]
        if isinstance(self.indices, range):
            return self.source.lower(blocks.with_axis(box, axis, self.indices[wanted.start : wanted.stop]), transfer)
        indices = self._index_array[wanted.start : wanted.stop]
        edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
        cover = blocks.with_axis(box, axis, range(int(indices.min()), int(indices.max()) + 1))
        # Rows from all over a large tensor are read one run at a time.
        is_scattered = len(cover[axis]) > 2 * len(indices) and axis != self.order[-1]
        is_large = math.prod(blocks.extent(cover)) * dtypes.itemsize(self.dtype) > TUNING.band_bytes
        if len(edges) - 1 > _FEW_RUNS and not (is_scattered and is_large):
            return transfer.step("take", (self.source.lower(cover, transfer),), indices - cover[axis].start, axis)
        runs = (range(int(indices[start]), int(indices[stop - 1]) + 1) for start, stop in itertools.pairwise(edges))
        return _joined([self.source.lower(blocks.with_axis(box, axis, run), transfer) for run in runs], axis, transfer)


def _joined(parts: list[int], axis: int, transfer: Transfer) -> int:
    return transfer.step("concat", tuple(parts), axis) if len(parts) > 1 else parts[0]


@dataclass(frozen=True, repr=False)
class Joined(LazyTensor):
    parts: tuple[LazyTensor, ...]
    axis: int

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return self.parts

    @cached_property
    def _edges(self) -> list[int]:
        return [0, *itertools.accumulate(part.shape[self.axis] for part in self.parts)]

    def computed_as(self, dtype: str) -> LazyTensor | None:
        parts = tuple(itertools.takewhile(bool, (part.computed_as(dtype) for part in self.parts)))
        return replace(self, dtype=dtype, parts=tuple(filter(None, parts))) if len(parts) == len(self.parts) else None

    def unrounded(self) -> LazyTensor | None:
        exact = [part.unrounded() for part in self.parts]
        if not any(exact):
            return None
        parts = tuple(own or Converted(part.shape, "float32", (part,)) for own, part in zip(exact, self.parts))
        return replace(self, dtype="float32", parts=parts)

    def overlaps(self, wanted: range) -> list[tuple[LazyTensor, int, range]]:
        """The parts that hold some of `wanted`: each with its start and what it holds."""
        edges, found = self._edges, []
        for at in range(bisect.bisect_right(edges, wanted.start) - 1, bisect.bisect_left(edges, wanted.stop)):
            if held := range(max(edges[at], wanted.start), min(edges[at + 1], wanted.stop)):
                found.append((self.parts[at], edges[at], held))
        return found

    def lower(self, box: Box, transfer: Transfer) -> int:
        parts = [
            part.lower(blocks.with_axis(box, self.axis, range(held.start - start, held.stop - start)), transfer)
            for part, start, held in self.overlaps(box[self.axis])
        ]
        return _joined(parts, self.axis, transfer)


@dataclass(frozen=True, repr=False)
class Viewed(Unary):
    def lower(self, box: Box, transfer: Transfer) -> int:
        return transfer.step("view", (self.source.lower(box, transfer),), self.dtype, dtype=self.dtype)
