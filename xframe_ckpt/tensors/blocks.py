"""Cutting tensors into blocks that fit a buffer, and the buffers themselves."""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from xframe_ckpt.tensors.dtypes import Array, Shape

Box = tuple[range, ...]  # a block of a tensor: one range of indices for each axis

BAND_BYTES = 2 << 20  # the working set of one step, small enough to stay in the processor's cache


def whole(shape: Shape) -> Box:
    return tuple(range(size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple(len(span) for span in box)


def with_axis(box: Box, axis: int, span: range) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def part_of(array: Array, box: Box, part: Box) -> Array:
    """The view of `array`, which holds `box`, that holds `part`."""
    slices: list[Any] = [slice(inner.start - outer.start, inner.stop - outer.start) for outer, inner in zip(box, part)]
    return array[(*slices, ...)]


def inverse_permutation(axes: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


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
        steps[axis] = max(1, min(shape[axis], limit))
        limit //= max(1, shape[axis])
    return steps


def cut(box: Box, steps: Sequence[int]) -> Iterator[Box]:
    return itertools.product(
        *([span[at : at + step] for at in range(0, len(span), step)] for span, step in zip(box, steps))
    )


def bands(box: Box, order: Sequence[int], limit: int) -> Iterator[Box]:
    return cut(box, band_shape(extent(box), order, limit))


def runs(shape: Shape, strides: Shape, gap: int = 0) -> tuple[int, int]:
    """Group the last axes into runs of memory with no hole over `gap`: (axes left outside, run length)."""
    outer, length = len(shape), 1
    while outer and (shape[outer - 1] == 1 or strides[outer - 1] - length <= gap):
        outer -= 1
        length += (shape[outer] - 1) * strides[outer]
    return outer, length


def offsets(shape: Shape, strides: Shape) -> list[int]:
    found = [0]
    for size, stride in zip(shape, strides):
        found = [start + index * stride for start in found for index in range(size)]
    return found


def as_bytes(array: Array) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data


class _Pool(threading.local):
    def __init__(self) -> None:
        self.bands: list[Array] = []
        self.larger: list[Array] = []


_pool = _Pool()


@contextmanager
def scratch(shape: Shape, dtype: np.dtype[Any], order: Sequence[int] | None = None) -> Iterator[Array]:
    """An uninitialised array, laid out in `order`, in a buffer that this thread will use again.

    Fresh memory costs a page fault every 4 KiB, which is slower than the copy that fills it.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    free = _pool.bands if nbytes <= BAND_BYTES else _pool.larger
    buffer = free.pop() if free else None
    if buffer is None or buffer.size < nbytes:
        buffer = np.empty(max(BAND_BYTES, 1 << (nbytes - 1).bit_length()), np.uint8)
    flat = buffer[:nbytes].view(dtype)
    try:
        if order is None:
            yield flat.reshape(shape)
        else:
            yield flat.reshape([shape[axis] for axis in order]).transpose(inverse_permutation(order))
    finally:
        free.append(buffer)


def release_scratch() -> None:
    _pool.bands.clear()
    _pool.larger.clear()
