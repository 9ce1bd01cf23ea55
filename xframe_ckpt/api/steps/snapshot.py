"""A copy of this rank's share of a step in host memory, so that training can go on while it is written."""

import numpy as np

from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.tensors import LAZY, Array, Box, LazyTensor, LiveTensor, blocks, dtypes, executor
from xframe_ckpt.tensors.destinations import ToArray
from xframe_ckpt.tensors.device_queue import DeviceQueue
from xframe_ckpt.tensors.sharded import Blocks

_ALIGNMENT = 64


class Snapshots:
    """Each reuses the last one's memory: fresh pages cost more than the copy, and pinning them far more."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)

    def take(self, checkpoint: Checkpoint) -> Checkpoint:
        tensors = list(dict.fromkeys(part for tensor in checkpoint.values() for _, part in _parts(tensor)))
        queues = {tensor: found[0] for tensor in tensors if (found := tensor.queues())}
        copies = dict(zip(tensors, self._arrays(tensors, next(iter(queues.values()), None))))
        direct = {tensor: queue for tensor, queue in queues.items() if isinstance(tensor, LiveTensor)}
        for tensor, queue in direct.items():
            with queue.selected():
                copies[tensor] = queue.download(tensor.tensor, copies[tensor])
        executor.execute([ToArray(t, blocks.whole(t.shape), out) for t, out in copies.items() if t not in direct])
        for queue in {queue.device: queue for queue in direct.values()}.values():
            with queue.selected():
                if event := queue.record():
                    event.synchronize()
        entries = {}
        for key, entry in checkpoint.entries.items():
            own = tuple((box, LAZY.from_host(copies[part], part.dtype)) for box, part in _parts(entry.tensor))
            entries[key] = entry.but(tensor=Blocks(entry.shape, entry.tensor.dtype, key, own))
        return checkpoint.with_entries(entries)

    def _arrays(self, tensors: list[LazyTensor], queue: DeviceQueue | None) -> list[Array]:
        starts = np.cumsum([0, *(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)])
        if self._memory.size < starts[-1]:
            self._memory = np.empty(0, np.uint8)  # so that the old and the new are never both held
            self._memory = queue.host_buffer(int(starts[-1])) if queue else np.empty(starts[-1], np.uint8)
        return [
            self._memory[start : start + tensor.nbytes].view(dtypes.storage_dtype(tensor.dtype)).reshape(tensor.shape)
            for start, tensor in zip(starts, tensors)
        ]


def _parts(tensor: LazyTensor) -> tuple[tuple[Box, LazyTensor], ...]:
    if isinstance(tensor, Blocks):
        return tensor.parts
    return ((blocks.whole(tensor.shape), tensor),) if tensor.nbytes else ()
