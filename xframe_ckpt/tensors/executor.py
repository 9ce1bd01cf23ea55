"""The one executor: it streams lazy tensors into files, arrays and devices, block by block, through fixed buffers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from xframe_ckpt.tensors import blocks, dtypes, threads
from xframe_ckpt.tensors.destinations import Buffers, ToArray, ToDevice, ToFile, host_tasks
from xframe_ckpt.tensors.device_queue import DeviceQueue
from xframe_ckpt.tensors.dtypes import Array
from xframe_ckpt.tensors.scratch import Scratch
from xframe_ckpt.tensors.threads import Task
from xframe_ckpt.tensors.transfers import lower
from xframe_ckpt.tensors.tuning import TUNING

if TYPE_CHECKING:
    from xframe_ckpt.tensors.lazy import LazyTensor

Result = TypeVar("Result")
Order = ToArray | ToDevice | ToFile  # a request to the executor: a block of a tensor, and where it goes


class Statistics(NamedTuple):
    overflows: list[int]  # for each order, how many values a cast found too large


def execute(orders: Sequence[Order]) -> Statistics:
    """An order runs on its destination's device, or else on that of a live input, or else on the host."""
    counts: list[list[Any]] = [[] for _ in orders]
    on_host: list[tuple[ToArray | ToFile, list[int]]] = []
    on_devices: dict[tuple[str, str], tuple[DeviceQueue, list[tuple[Order, list[Any]]]]] = {}
    for order, own, inputs in zip(orders, counts, wait_for_devices([order.tensor for order in orders])):
        if queue := order.queue if isinstance(order, ToDevice) else inputs:
            on_devices.setdefault((queue.backend.name, queue.device), (queue, []))[1].append((order, own))
        elif not isinstance(order, ToDevice):
            on_host.append((order, own))
    if on_host:
        total, writes_files = _total_bytes(order for order, _ in on_host), isinstance(on_host[0][0], ToFile)
        threads.run(_host_tasks(on_host), total, len(on_host), writes_files=writes_files)
    for queue, own_orders in on_devices.values():
        _run_on_device(queue, own_orders)
    return Statistics([sum(map(int, own)) if own else 0 for own in counts])


def _total_bytes(orders: Iterable[Order]) -> int:
    return sum(math.prod(map(len, order.box)) * dtypes.itemsize(order.tensor.dtype) for order in orders)


def wait_for_devices(tensors: Sequence[LazyTensor]) -> list[DeviceQueue | None]:
    """Wait for the work on the tensors' devices, because our threads do not use the caller's stream.

    Returns the queue of each tensor's first device, or None for a tensor on the host.
    """
    if threads.is_in_task():
        return [None] * len(tensors)
    found = [tensor.queues() for tensor in tensors]
    for queue in {(queue.backend.name, queue.device): queue for queues in found for queue in queues}.values():
        with queue.selected():
            if event := queue.record():
                event.synchronize()
    return [queues[0] if queues else None for queues in found]


def _host_tasks(orders: Sequence[tuple[ToArray | ToFile, list[int]]]) -> Iterator[Task]:
    buffers = Buffers()
    for _ in range(TUNING.remote_blocks_at_once if TUNING.reads_wait else TUNING.blocks_at_once):
        buffers.put(np.empty(0, np.uint8))  # each gets its memory when it is first needed
    by_file: dict[object, list[tuple[ToArray | ToFile, list[int]]]] = {}
    for pair in orders:
        by_file.setdefault(getattr(pair[0], "sink", None), []).append(pair)

    # A file takes one write at a time, so the files take turns, block by block.
    turns = [host_tasks(own, buffers) for own in by_file.values()]
    while turns:
        for turn in list(turns):
            if (tasks := next(turn, None)) is None:
                turns.remove(turn)
            yield from tasks or ()


def _run_on_device(queue: DeviceQueue, orders: Sequence[tuple[Order, list[Any]]]) -> None:
    from xframe_ckpt.tensors import devices  # its imports would slow every command's start

    def tasks() -> Iterator[devices.DeviceTask]:
        for order, overflows in orders:
            tensor, size = order.tensor, TUNING.device_bytes
            if isinstance(order, ToDevice):
                for transfer in lower(tensor, order.box, size, on_device=True):
                    yield devices.DeviceTask(transfer, overflows, destination=order.live)
                continue
            # A device reads in any order, so it makes blocks that the host can write in one run.
            for block in blocks.bands(order.box, range(tensor.ndim), size // dtypes.itemsize(tensor.dtype)):
                for transfer in lower(tensor, block, size, on_device=True):
                    yield devices.DeviceTask(transfer, overflows, deliver=partial(order.put, transfer.box))

    devices.run(queue, tasks(), _total_bytes(order for order, _ in orders))


def fill(tensor: LazyTensor, out: Array) -> int:
    """Fill an array of the storage dtype. Returns how many values a cast found too large."""
    return execute([ToArray(tensor, blocks.whole(tensor.shape), out)]).overflows[0]


def each(function: Callable[..., Result], *columns: Iterable[LazyTensor]) -> list[Result]:
    """Like `map`, on several threads, for a function that streams its tensors."""
    rows = list(zip(*columns))
    wait_for_devices(list(itertools.chain(*rows)))
    return threads.results([(partial(function, *row), row[0].nbytes) for row in rows])


def stream(*tensors: LazyTensor) -> Iterator[list[Array]]:
    """The bits of tensors of one shape, side by side in C order. Each step reuses the last one's memory."""
    wait_for_devices(tensors)
    first, band_bytes = tensors[0], TUNING.band_bytes
    in_order = all(tensor.order[-1:] == tuple(range(first.ndim))[-1:] for tensor in tensors)
    widest = max(dtypes.storage_dtype(tensor.dtype).itemsize for tensor in tensors)
    limit = (band_bytes if in_order else TUNING.block_bytes // len(tensors)) // widest
    for band in blocks.bands(blocks.whole(first.shape), range(first.ndim), limit):
        with Scratch() as scratch:
            arrays = [scratch.array(blocks.extent(band), dtypes.storage_dtype(tensor.dtype)) for tensor in tensors]
            for tensor, array in zip(tensors, arrays):
                tensor.read(band, array)
            flat = [array.reshape(-1) for array in arrays]
            for start in range(0, flat[0].size, band_bytes // widest):
                yield [array[start : start + band_bytes // widest] for array in flat]
