"""Streams lazy tensors into files and arrays: block by block, from a few threads, through fixed buffers."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from xframe_ckpt.base.signals import interruptions_into
from xframe_ckpt.base.sink import Sink
from xframe_ckpt.tensors import blocks, dtypes
from xframe_ckpt.tensors.blocks import BAND_BYTES, Box
from xframe_ckpt.tensors.dtypes import Array

if TYPE_CHECKING:
    from xframe_ckpt.tensors.lazy import LazyTensor

Result = TypeVar("Result")
Task = tuple[Callable[[], object], int]  # the work, and how many bytes of progress it is

# Told (bytes just done, bytes just added to the job).
progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)

MOST_THREADS = 4  # beyond this, memory bandwidth and the file's lock leave nothing to gain
BLOCK_BYTES = 24 << 20  # each thread's output buffer
_SHORTEST_READ_BYTES = 4096

_worker = threading.local()


def run(tasks: Iterable[Task], total_bytes: int) -> None:
    """Run the tasks. On an error or Ctrl-C, no task is still running when this raises."""
    report = progress.get() or (lambda done, added: None)
    nested = getattr(_worker, "busy", False)
    queue, lock = iter(tasks), threading.Lock()
    failures: list[BaseException] = []

    def work() -> None:
        _worker.busy = True
        try:
            while not failures:
                with lock:
                    task = next(queue, None)
                if task is None:
                    break
                task[0]()
                if not nested:
                    report(task[1], 0)
        except BaseException as error:
            failures.append(error)
        finally:
            _worker.busy = nested

    if not nested:
        report(0, total_bytes)
    extra = 0 if nested or total_bytes <= BAND_BYTES else _thread_count() - 1
    helpers = [threading.Thread(target=work) for _ in range(extra)]
    with interruptions_into(failures) if helpers else nullcontext():  # or a helper could outlive its file
        for helper in helpers:
            helper.start()
        work()
        for helper in helpers:
            helper.join()
    if total_bytes > BAND_BYTES and not nested:
        blocks.release_scratch()
    if failures:
        raise failures[0]


def _thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_THREADS)


def each(calls: Sequence[tuple[Callable[[], Result], int]]) -> list[Result]:
    """The results of (call, bytes) pairs, run as tasks."""
    results: dict[int, Result] = {}

    def keep(index: int) -> None:
        results[index] = calls[index][0]()

    run(((partial(keep, index), size) for index, (_, size) in enumerate(calls)), sum(s for _, s in calls))
    return [results[index] for index in range(len(calls))]


def fill_arrays(pairs: Sequence[tuple[LazyTensor, Array]]) -> None:
    """Fill each array of the storage dtype with its tensor. What is dense in a file is read straight into place."""

    def tasks() -> Iterator[Task]:
        for tensor, out in pairs:
            box = blocks.whole(tensor.shape)
            for block in blocks.bands(box, tensor.order, BLOCK_BYTES // out.itemsize):
                part = blocks.part_of(out, box, block)
                yield partial(tensor.fill, block, part), part.nbytes

    run(tasks(), sum(tensor.nbytes for tensor, _ in pairs))


def write_tensors(placed: Sequence[tuple[LazyTensor, Box, Sink, int]]) -> None:
    """Write each box of a tensor whose bytes go, in C order, at that offset."""

    def size(tensor: LazyTensor, box: Box) -> int:
        return math.prod(blocks.extent(box)) * dtypes.itemsize(tensor.dtype)

    by_sink: dict[Sink, list[tuple[LazyTensor, Box, int]]] = {}
    for tensor, box, sink, offset in placed:
        by_sink.setdefault(sink, []).append((tensor, box, offset))

    def tasks(sink: Sink) -> Iterator[Task]:
        for tensor, box, offset in by_sink[sink]:
            for block in blocks.cut(box, _block_shape(tensor)):
                yield partial(_write_block, tensor, block, sink, offset), size(tensor, block)

    # A file takes one write at a time, so the files take turns.
    in_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(tasks, by_sink))))
    run(in_turns, sum(size(tensor, box) for tensor, box, _, _ in placed))


def _block_shape(tensor: LazyTensor) -> list[int]:
    """Whole rows of the output, unless that would read the source a few bytes at a time."""
    itemsize, axes = dtypes.itemsize(tensor.dtype), range(tensor.ndim)
    if not tensor.shape or tensor.order[-1] == axes[-1]:
        return blocks.band_shape(tensor.shape, axes, BAND_BYTES // itemsize)
    limit, along_source = BLOCK_BYTES // itemsize, tensor.order[-1]
    steps = blocks.band_shape(tensor.shape, axes, limit)
    shortest = min(tensor.shape[along_source], _SHORTEST_READ_BYTES // itemsize)
    if steps[along_source] < shortest:
        steps = blocks.band_shape(tensor.shape, [axis for axis in axes if axis != along_source], limit // shortest)
        steps[along_source] = shortest
    return steps


def _write_block(tensor: LazyTensor, block: Box, sink: Sink, offset: int) -> None:
    shape, strides = blocks.extent(block), blocks.dense_strides(tensor.shape)
    storage_dtype = dtypes.storage_dtype(tensor.dtype)
    skipped = sum(span.start * stride for span, stride in zip(block, strides)) * storage_dtype.itemsize
    outer, length = blocks.runs(shape, strides)
    run_bytes = length * storage_dtype.itemsize
    extent = None if outer else tensor.file_extent()
    if extent and sink.copy_from(extent[0], extent[1] + skipped, run_bytes, offset + skipped):
        return
    with blocks.scratch(shape, storage_dtype) as buffer:
        tensor.fill(block, buffer)
        memory = blocks.as_bytes(buffer)
        for index, start in enumerate(blocks.offsets(shape[:outer], strides)):
            data = memory[index * run_bytes : (index + 1) * run_bytes]
            sink.write(data, offset + skipped + start * storage_dtype.itemsize)


def stream(*tensors: LazyTensor) -> Iterator[list[Array]]:
    """The bits of tensors of one shape, side by side in C order. Each step reuses the last one's memory."""
    first = tensors[0]
    in_order = all(tensor.order[-1:] == tuple(range(first.ndim))[-1:] for tensor in tensors)
    widest = max(dtypes.itemsize(tensor.dtype) for tensor in tensors)
    limit = (BAND_BYTES if in_order else BLOCK_BYTES // len(tensors)) // widest
    for band in blocks.bands(blocks.whole(first.shape), range(first.ndim), limit):
        with ExitStack() as stack:
            shape = blocks.extent(band)
            arrays = [stack.enter_context(blocks.scratch(shape, dtypes.storage_dtype(t.dtype))) for t in tensors]
            for tensor, array in zip(tensors, arrays):
                tensor.fill(band, array)
            flat = [array.reshape(-1) for array in arrays]
            for start in range(0, flat[0].size, BAND_BYTES // widest):
                yield [array[start : start + BAND_BYTES // widest] for array in flat]
