"""Cutting tensors into blocks that fit a buffer. A *band* is a block that is one unbroken run in the source's order."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from xframe_ckpt.tensors.dtypes import Array, Shape

Box = tuple[range, ...]  # a block of a tensor: one range of indices for each axis

_BAND_ALIGNMENT = 64  # in elements, so that a transposed band fills whole cache lines


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def extent(box: Box) -> Shape:
    return tuple(map(len, box))


def with_axis(box: Box, axis: int, span: range) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def part_of(array: Array, box: Box, part: Box) -> Array:
    """The view of `array`, which holds `box`, that holds `part`."""
    if part == box:
        return array
    slices: list[Any] = [slice(inner.start - outer.start, inner.stop - outer.start) for outer, inner in zip(box, part)]
    return array[(*slices, ...)]


def inverse_permutation(axes: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def same_axes(old: Shape, new: Shape) -> dict[int, int] | None:
    """Where each longer axis goes, if a reshape only adds or removes axes of size 1."""
    before, after = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    return dict(zip(before, after)) if [old[axis] for axis in before] == [new[axis] for axis in after] else None


def dense_strides(shape: Shape) -> Shape:
    """The strides of C order, in elements."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def is_dense(shape: Shape, strides: Shape) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense_strides(shape)))


def band_shape(shape: Shape, order: Sequence[int], limit: int) -> list[int]:
    """The largest block of at most `limit` elements that is unbroken in `order` (slowest axis first)."""
    steps = [1] * len(shape)
    for axis in reversed(order):
        steps[axis] = max(1, shape[axis] if shape[axis] <= limit else limit - limit % _BAND_ALIGNMENT or limit)
        limit //= max(1, shape[axis])
    return steps


def cut(box: Box, steps: Sequence[int]) -> Iterator[Box]:
    return itertools.product(
        *([span[at : at + step] for at in range(0, len(span), step)] for span, step in zip(box, steps))
    )


def bands(box: Box, order: Sequence[int], limit: int) -> Iterator[Box]:
    shape = extent(box)
    return iter([box]) if 0 < math.prod(shape) <= limit else cut(box, band_shape(shape, order, limit))


def runs(shape: Shape, strides: Shape, gap: int = 0) -> tuple[int, int]:
    """Group the last axes into runs of memory with no hole over `gap`: (axes left outside, run length)."""
    outer, length = len(shape), 1
    while outer and (shape[outer - 1] == 1 or strides[outer - 1] - length <= gap):
        outer -= 1
        length += (shape[outer] - 1) * strides[outer]
    return outer, length


def offsets(start: int, shape: Shape, strides: Sequence[int]) -> Array:
    found = np.array([start], np.int64)
    for size, stride in zip(shape, strides):
        found = np.add.outer(found, np.arange(size, dtype=np.int64) * stride).reshape(-1)
    return found


def as_bytes(array: Array) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def slowest_first(shape: Shape, strides: Shape) -> Shape:
    if len(shape) < 2:
        return (0,) * len(shape)
    return tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] != 1, -abs(strides[axis]))))


def laid_out(memory: Array, shape: Shape, dtype: np.dtype[Any], order: Sequence[int] | None = None) -> Array:
    """The bytes as an array whose axes, from the slowest to the fastest, are in `order`."""
    if order is None:
        return memory.view(dtype).reshape(shape)
    return memory.view(dtype).reshape([shape[axis] for axis in order]).transpose(inverse_permutation(order))
