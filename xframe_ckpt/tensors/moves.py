"""Lazy expressions that move elements and leave their bits alone."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xframe_ckpt.tensors import blocks, dtypes, kernels
from xframe_ckpt.tensors.backend import Backend
from xframe_ckpt.tensors.blocks import BAND_BYTES, Box
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.lazy import LazyTensor

_FEW_RUNS = 4


@dataclass(frozen=True, repr=False)
class Unary(LazyTensor):
    source: LazyTensor

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return (self.source,)


@dataclass(frozen=True, repr=False)
class Transparent(Unary):
    """Has its source's values, and something to say about them."""

    def fill(self, box: Box, out: Array) -> None:
        self.source.fill(box, out)

    def compute(self, backend: Backend, device: str) -> Any:
        return self.source.compute(backend, device)


@dataclass(frozen=True, repr=False)
class Permuted(Unary):
    axes: Shape

    @property
    def order(self) -> Shape:
        return tuple(self.axes.index(axis) for axis in self.source.order)

    def fill(self, box: Box, out: Array) -> None:
        back = blocks.inverse_permutation(self.axes)
        self.source.fill(tuple(box[axis] for axis in back), out.transpose(back))

    def compute(self, backend: Backend, device: str) -> Any:
        return backend.permute(self.source.compute(backend, device), self.axes)


@dataclass(frozen=True, repr=False)
class Reshaped(Unary):
    @property
    def order(self) -> Shape:
        return tuple(range(self.ndim))

    def fill(self, box: Box, out: Array) -> None:
        if not self.shape or not self.source.shape:
            self.source.fill(blocks.whole(self.source.shape), out.reshape(self.source.shape))
            return
        # Read the source's rows that cover the rows of the box.
        row, source_row = math.prod(self.shape[1:]), math.prod(self.source.shape[1:])
        start, stop = box[0].start * row, box[0].stop * row
        rows = range(start // source_row, -(-stop // source_row))
        cover = blocks.with_axis(blocks.whole(self.source.shape), 0, rows)
        with blocks.scratch(blocks.extent(cover), out.dtype) as staged:
            self.source.fill(cover, staged)
            flat = staged.reshape(-1)[start - rows.start * source_row :][: stop - start]
            held = blocks.with_axis(blocks.whole(self.shape), 0, box[0])
            kernels.copy(out, blocks.part_of(flat.reshape(blocks.extent(held)), held, box))

    def compute(self, backend: Backend, device: str) -> Any:
        return backend.reshape(self.source.compute(backend, device), self.shape)


@dataclass(frozen=True, repr=False)
class Taken(Unary):
    indices: range | tuple[int, ...]
    axis: int

    @cached_property
    def _index_array(self) -> Array:
        return np.asarray(self.indices, np.intp)

    def fill(self, box: Box, out: Array) -> None:
        axis, wanted = self.axis, box[self.axis]
        if isinstance(self.indices, range):
            self.source.fill(blocks.with_axis(box, axis, self.indices[wanted.start : wanted.stop]), out)
            return
        indices = self._index_array[wanted.start : wanted.stop]
        edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
        cover = blocks.with_axis(box, axis, range(int(indices.min()), int(indices.max()) + 1))
        if len(edges) - 1 <= _FEW_RUNS:
            for start, stop in itertools.pairwise(edges):
                run = range(int(indices[start]), int(indices[stop - 1]) + 1)
                part = blocks.with_axis(box, axis, wanted[start:stop])
                self.source.fill(blocks.with_axis(box, axis, run), blocks.part_of(out, box, part))
        elif math.prod(blocks.extent(cover)) * out.itemsize <= BAND_BYTES:
            order = self.order
            with blocks.scratch(blocks.extent(cover), out.dtype, order) as staged:
                self.source.fill(cover, staged)
                picked = np.take(staged.transpose(order), indices - cover[axis].start, order.index(axis))
                kernels.copy(out.transpose(order), picked)
        else:
            slowest = next(candidate for candidate in self.order if len(box[candidate]) > 1)
            span = box[slowest]
            for half in (span[: len(span) // 2], span[len(span) // 2 :]):
                part = blocks.with_axis(box, slowest, half)
                self.fill(part, blocks.part_of(out, box, part))

    def compute(self, backend: Backend, device: str) -> Any:
        return backend.take(self.source.compute(backend, device), self.indices, self.axis)


@dataclass(frozen=True, repr=False)
class Joined(LazyTensor):
    parts: tuple[LazyTensor, ...]
    axis: int

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return self.parts

    def overlaps(self, wanted: range) -> list[tuple[LazyTensor, int, range]]:
        """The parts that hold some of `wanted`: each with its start and what it holds."""
        found, start = [], 0
        for part in self.parts:
            stop = start + part.shape[self.axis]
            if held := range(max(start, wanted.start), min(stop, wanted.stop)):
                found.append((part, start, held))
            start = stop
        return found

    def fill(self, box: Box, out: Array) -> None:
        for part, start, held in self.overlaps(box[self.axis]):
            inside = blocks.with_axis(box, self.axis, range(held.start - start, held.stop - start))
            part.fill(inside, blocks.part_of(out, box, blocks.with_axis(box, self.axis, held)))

    def compute(self, backend: Backend, device: str) -> Any:
        return backend.concat([part.compute(backend, device) for part in self.parts], self.axis)


@dataclass(frozen=True, repr=False)
class Viewed(Unary):
    def fill(self, box: Box, out: Array) -> None:
        self.source.fill(box, out.view(dtypes.storage_dtype(self.source.dtype)))

    def compute(self, backend: Backend, device: str) -> Any:
        return backend.view(self.source.compute(backend, device), self.dtype)
