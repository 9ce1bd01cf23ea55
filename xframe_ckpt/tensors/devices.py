"""Running transfers on a device, as a pipeline.

Threads read files into pinned buffers, and write them from there. The caller's own thread makes every call to the
framework, so its current stream and its modes hold, and only one transfer's temporaries are on the device at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from xframe_ckpt.tensors import blocks, dtypes, kernels, threads
from xframe_ckpt.tensors.backend import Backend
from xframe_ckpt.tensors.device_queue import DeviceQueue, Event
from xframe_ckpt.tensors.dtypes import Array
from xframe_ckpt.tensors.transfers import Read, Step, Transfer
from xframe_ckpt.tensors.tuning import TUNING

if TYPE_CHECKING:
    from xframe_ckpt.tensors.lazy import LazyTensor

_ALIGNMENT = 256

_Stages = Generator["Future[Any] | Event | None", None, None]  # yields what must be complete before it goes on


class DeviceTask(NamedTuple):
    transfer: Transfer
    overflows: list[Any]  # counts are added to this
    destination: Any = None  # a live tensor on the device
    deliver: Callable[[Array], object] | None = None  # or else what a thread does with the result, once on the host


def evaluate(tensor: LazyTensor, backend: Backend, device: str) -> Any:
    """The whole value at once, by `backend`'s operations. May be a view of a live input."""
    if not math.prod(tensor.shape):
        return backend.from_host(tensor.bits(), tensor.dtype, device)
    transfer = Transfer(tensor, blocks.whole(tensor.shape), on_device=True)

    def fetch(read: Read) -> Any:
        if read.tensor.is_on(backend, device):
            return read.tensor.part_on(backend, read.box)
        read.tensor.check()
        return backend.from_blocks(blocks.extent(read.box), read.dtype, device, partial(_read_part, read))

    return _values(transfer, backend, {at: fetch(s) for at, s in enumerate(transfer.steps) if isinstance(s, Read)})[-1]


def _read_part(read: Read, part: blocks.Box, out: Array) -> None:
    read.tensor.read(tuple(span[inner.start : inner.stop] for span, inner in zip(read.box, part)), out)


def _values(transfer: Transfer, backend: Backend, reads: Mapping[int, Any]) -> list[Any]:
    values: list[Any] = []
    for at, step in enumerate(transfer.steps):
        if isinstance(step, Read):
            values.append(reads[at])
        else:
            inputs = [values[place] for place in step.inputs]
            operation = getattr(backend, step.operation, None) or partial(_COMPOSED[step.operation], backend)
            values.append(operation(*[inputs] if step.operation == "concat" else inputs, *step.arguments))
    return values


def _unpack(backend: Backend, words: Any, bits: int, order: kernels.FieldOrder) -> Any:
    shape, count = backend.shape(words), 8 * dtypes.itemsize(backend.dtype(words)) // bits
    words = backend.reshape(backend.cast(words, "int32"), (*shape, 1))
    fields = [(words >> int(place) * bits) % (1 << bits) for place in kernels.field_places(count, order)]
    joined = backend.concat([backend.cast(field, "uint8") for field in fields], len(shape))
    return backend.reshape(joined, (*shape[:-1], shape[-1] * count))


def _dequantize(backend: Backend, codes: Any, table: Any, scales: Any, zeros: Any, groups: kernels.Groups) -> Any:
    shape = backend.shape(codes)
    scales, zeros = (
        backend.take(grid, groups.of_columns(shape[-1]).tolist(), len(shape) - 1) for grid in (scales, zeros)
    )
    return (table[backend.cast(codes, "int32")] - zeros) * scales


# Steps that no backend has, made of the operators that all the frameworks' tensors share.
_COMPOSED: dict[str, Callable[..., Any]] = {"unpack": _unpack, "dequantize": _dequantize}


def run(queue: DeviceQueue, tasks: Iterable[DeviceTask], total_bytes: int) -> None:
    """When this returns or raises, no thread and no copy is still at work."""
    count = TUNING.threads()
    with threads.job(total_bytes, has_helpers=True) as job, ThreadPoolExecutor(count) as workers, queue.selected():
        pipeline = _Pipeline(queue, workers, job, min(TUNING.device_bytes, total_bytes))
        try:
            # Each thread has a buffer to fill while its last one is being copied.
            pipeline.run(iter(tasks), 2 * count + 2)
        finally:
            if event := queue.record():
                event.synchronize()


class _Pipeline:
    def __init__(self, queue: DeviceQueue, workers: ThreadPoolExecutor, job: threads.Job, buffer_bytes: int) -> None:
        self._queue, self._workers, self._job, self._buffer_bytes = queue, workers, job, buffer_bytes
        self._free: list[Array] = []

    def run(self, tasks: Any, most_at_once: int) -> None:
        waiting: dict[_Stages, Any] = {}  # the oldest first
        while not self._job.failures:
            ready = [stages for stages, pending in waiting.items() if _is_complete(pending)]
            if not ready and len(waiting) < most_at_once and (task := next(tasks, None)):
                ready = [self._stages(task)]
            if not (ready or waiting):
                return
            for stages in ready:
                waiting.pop(stages, None)
                for pending in stages:  # up to the next thing that it must wait for
                    waiting[stages] = pending
                    break
            if not ready:
                _wait_for_one(list(waiting.values()))

    def _stages(self, task: DeviceTask) -> _Stages:
        transfer, backend, device = task.transfer, self._queue.backend, self._queue.device
        reads = {at: step for at, step in enumerate(transfer.steps) if isinstance(step, Read)}
        from_host = {at: read for at, read in reads.items() if not read.tensor.is_on(backend, device)}
        shape, dtype = blocks.extent(transfer.box), transfer.steps[-1].dtype
        nbytes = math.prod(shape) * dtypes.itemsize(dtype)
        buffer, parts = self._borrow([read.nbytes for read in from_host.values()] + [nbytes] * bool(task.deliver))
        arrays = {
            at: blocks.laid_out(part, blocks.extent(read.box), dtypes.storage_dtype(read.dtype), read.tensor.order)
            for (at, read), part in zip(from_host.items(), parts)
        }
        if arrays:
            yield (
                reading := self._workers.submit(
                    lambda: [reads[at].tensor.read(reads[at].box, arrays[at]) for at in arrays]
                )
            )
            task.overflows.extend(reading.result())
        out = blocks.laid_out(parts[-1], shape, dtypes.storage_dtype(dtype)) if task.deliver else None
        out = self._enqueue(task, reads, arrays, out)
        yield self._queue.record()
        if task.deliver and out is not None:
            yield (writing := self._workers.submit(task.deliver, out))
            writing.result()
        self._free.append(buffer)
        self._job.report(nbytes)

    def _borrow(self, sizes: list[int]) -> tuple[Array, list[Array]]:
        """A host buffer, and a part of it for each size."""
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + size + -size % _ALIGNMENT)
        buffer = self._free.pop() if self._free else None
        if buffer is None or buffer.size < starts[-1]:
            buffer = self._queue.host_buffer(max(self._buffer_bytes, 1 << max(starts[-1] - 1, 0).bit_length()))
        return buffer, [buffer[start : start + size] for start, size in zip(starts, sizes)]

    def _enqueue(
        self, task: DeviceTask, reads: Mapping[int, Read], arrays: Mapping[int, Array], out: Array | None
    ) -> Array | None:
        """The bytes go up as they lie in the file, and all the steps are the device's work."""
        transfer, queue, backend = task.transfer, self._queue, self._queue.backend
        if out is None and len(transfer.steps) == 1 and arrays and arrays[0].flags.c_contiguous:
            queue.upload_into(task.destination, transfer.box, arrays[0], reads[0].dtype)
            return None

        def fetch(at: int, read: Read) -> Any:
            if at not in arrays:
                return read.tensor.part_on(backend, read.box)
            uploaded = queue.upload(arrays[at].transpose(order := read.tensor.order), read.dtype)
            return backend.permute(uploaded, blocks.inverse_permutation(order))

        values = _values(transfer, backend, {at: fetch(at, read) for at, read in reads.items()})
        for step in transfer.steps:
            if isinstance(step, Step) and step.operation == "cast":
                source, dtype = values[step.inputs[0]], transfer.steps[step.inputs[0]].dtype
                if kernels.can_overflow(dtype, step.dtype):
                    wide = backend.cast(source, dtypes.accumulator(dtype, dtype))
                    task.overflows.append(queue.count_beyond(wide, dtypes.overflows_above(step.dtype)))
        if out is not None:
            return queue.download(values[-1], out)
        queue.store(task.destination, transfer.box, values[-1])
        return None


def _is_complete(pending: Future[Any] | Event | None) -> bool:
    return pending is None or (pending.done() if isinstance(pending, Future) else pending.query())


def _wait_for_one(pending: list[Any]) -> None:
    """A copy is quicker than a read or a write, and events complete in order."""
    if event := next((each for each in pending if not isinstance(each, Future)), None):
        event.synchronize()
    else:
        wait(pending, return_when=FIRST_COMPLETED)
