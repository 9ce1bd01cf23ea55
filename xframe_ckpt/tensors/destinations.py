"""Where a tensor's values can go: an array, a live tensor on a device, or a place in a file."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from queue import LifoQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from xframe_ckpt.base.sink import Sink
from xframe_ckpt.tensors import blocks, dtypes, host, kernels
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.device_queue import DeviceQueue
from xframe_ckpt.tensors.dtypes import Array
from xframe_ckpt.tensors.scratch import Scratch
from xframe_ckpt.tensors.threads import Task
from xframe_ckpt.tensors.transfers import Transfer, lower
from xframe_ckpt.tensors.tuning import TUNING

if TYPE_CHECKING:
    from xframe_ckpt.tensors.lazy import LazyTensor

Buffers = LifoQueue[Array]


@dataclass(slots=True)
class ToDevice:
    tensor: LazyTensor
    box: Box
    live: Any
    queue: DeviceQueue


@dataclass(slots=True)
class ToArray:
    tensor: LazyTensor
    box: Box
    out: Array  # of the storage dtype and the box's shape, with any strides

    def host_tasks(self, overflows: list[int], buffers: Buffers) -> Iterator[list[Task]]:
        for transfer in lower(self.tensor, self.box, TUNING.band_bytes):
            part = blocks.part_of(self.out, self.box, transfer.box)
            yield [(partial(_run, transfer, part, overflows), part.nbytes)]

    def put(self, block: Box, bits: Array) -> None:
        kernels.copy(blocks.part_of(self.out, self.box, block), bits)


def _run(transfer: Transfer, out: Array, overflows: list[int]) -> None:
    if count := host.run(transfer, out):
        overflows.append(count)


@dataclass(slots=True)
class ToFile:
    tensor: LazyTensor
    box: Box
    sink: Sink
    offset: int  # of the whole tensor, which is stored in C order

    def host_tasks(self, overflows: list[int], buffers: Buffers) -> Iterator[list[Task]]:
        """For each block of the file, the tasks that write it."""
        tensor, itemsize = self.tensor, dtypes.itemsize(self.tensor.dtype)
        for block in blocks.cut(self.box, _block_shape(tensor)):
            if (size := _size(block) * itemsize) <= TUNING.band_bytes:
                yield [(partial(self._write, block, overflows), size)]
            else:
                shared = _SharedBlock(self, block, buffers, overflows)
                yield [(partial(shared.fill, each), _size(each.box) * itemsize) for each in shared.transfers]

    def _write(self, block: Box, overflows: list[int]) -> None:
        tensor, shape = self.tensor, blocks.extent(block)
        if extent := tensor.file_extent():
            starts, length = self._runs(block)
            if len(starts) == 1 and self.sink.copy_from(
                extent[0], extent[1] + starts[0], length, self.offset + starts[0]
            ):
                return
        with Scratch() as scratch:
            bits = scratch.array(shape, dtypes.storage_dtype(tensor.dtype))
            for transfer in lower(tensor, block, TUNING.band_bytes):
                _run(transfer, blocks.part_of(bits, block, transfer.box), overflows)
            self.put(block, bits)

    def put(self, block: Box, bits: Array) -> None:
        memory, (starts, length) = blocks.as_bytes(bits), self._runs(block)
        for index, start in enumerate(starts):
            self.sink.write(memory[index * length : (index + 1) * length], self.offset + start)

    def _runs(self, block: Box) -> tuple[list[int], int]:
        """Where each unbroken run of the block starts within the tensor, and their length, in bytes."""
        shape, itemsize = blocks.extent(block), dtypes.itemsize(self.tensor.dtype)
        if shape == self.tensor.shape:
            return [0], math.prod(shape) * itemsize
        strides = blocks.dense_strides(self.tensor.shape)
        outer, length = blocks.runs(shape, strides)
        first = sum(span.start * stride for span, stride in zip(block, strides))
        starts = (blocks.offsets(first, shape[:outer], strides) * itemsize).tolist() if outer else [first * itemsize]
        return starts, length * itemsize


def host_tasks(orders: Iterable[tuple[ToArray | ToFile, list[int]]], buffers: Buffers) -> Iterator[list[Task]]:
    """The tasks for one file, or for arrays. Small tensors share a task, which writes neighbours in one call."""
    small: list[tuple[ToFile, list[int]]] = []
    total, most = 0, 0 if TUNING.reads_wait else TUNING.gap_bytes
    for order, overflows in orders:
        size = order.tensor.nbytes
        if isinstance(order, ToFile) and 0 < size <= most and blocks.extent(order.box) == order.tensor.shape:
            small.append((order, overflows))
            if (total := total + size) >= TUNING.band_bytes // 16:
                yield [(partial(_write_small, small), total)]
                small, total = [], 0
        else:
            yield from order.host_tasks(overflows, buffers)
    if small:
        yield [(partial(_write_small, small), total)]


def _write_small(orders: list[tuple[ToFile, list[int]]]) -> None:
    sink, start, gathered = orders[0][0].sink, 0, bytearray()
    for order, overflows in orders:
        if order.offset != start + len(gathered):
            sink.write(gathered, start)
            start, gathered = order.offset, bytearray()
        data, count = order.tensor.read_small()
        gathered += data
        if count:
            overflows.append(count)
    sink.write(gathered, start)


def _size(box: Box) -> int:
    return math.prod(map(len, box))


def _block_shape(tensor: LazyTensor) -> list[int]:
    """Whole rows of the output, unless that would read the source a few bytes at a time."""
    itemsize, axes = dtypes.itemsize(tensor.dtype), range(tensor.ndim)
    if not tensor.shape or tensor.order[-1] == axes[-1]:
        return blocks.band_shape(tensor.shape, axes, TUNING.band_bytes // itemsize)
    limit, along_source = TUNING.block_bytes // itemsize, tensor.order[-1]
    steps = blocks.band_shape(tensor.shape, axes, limit)
    shortest = min(tensor.shape[along_source], limit if TUNING.reads_wait else TUNING.shortest_read_bytes // itemsize)
    if steps[along_source] < shortest:
        steps = blocks.band_shape(tensor.shape, [axis for axis in axes if axis != along_source], limit // shortest)
        steps[along_source] = shortest
    return steps


def _aligned_bytes(size: int) -> Array:
    """They start on a cache line, so that the kernels can write whole lines."""
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


class _SharedBlock:
    """A transposed block, which is read in one order and written in another. The last thread to fill it writes it."""

    def __init__(self, file: ToFile, block: Box, buffers: Buffers, overflows: list[int]) -> None:
        self._file, self._block, self._buffers, self._overflows = file, block, buffers, overflows
        self.transfers = list(lower(file.tensor, block, TUNING.band_bytes))
        self._left, self._lock = len(self.transfers), threading.Lock()
        dtype, buffer = dtypes.storage_dtype(file.tensor.dtype), buffers.get()  # waits for an earlier block's
        self._buffer = buffer if buffer.size else _aligned_bytes(TUNING.block_bytes)
        self._bits = blocks.laid_out(self._buffer[: _size(block) * dtype.itemsize], blocks.extent(block), dtype)

    def fill(self, transfer: Transfer) -> None:
        try:
            _run(transfer, blocks.part_of(self._bits, self._block, transfer.box), self._overflows)
        finally:  # even then, or another thread might wait for the buffer for ever
            with self._lock:
                self._left -= 1
                is_last = not self._left
            if is_last:
                self._write()

    def _write(self) -> None:
        try:
            self._file.put(self._block, self._bits)
        finally:
            self._buffers.put(self._buffer)
