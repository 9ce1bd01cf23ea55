"""All that the executor needs of an accelerator, besides the `Backend` operations."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from xframe_ckpt.tensors.backend import Backend
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Array


class Event(Protocol):
    """As torch's and Paddle's events are."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class DeviceQueue:
    """Work for one device, done in order, on the stream that is current in the thread that started the job.

    Only that thread calls it. These defaults wait for each copy, which is right on any device. A subclass may return
    before a copy is done, and then needs `record`: no host buffer is touched until the event after its copies.
    """

    def __init__(self, backend: Backend, device: str) -> None:
        self.backend, self.device = backend, device

    def selected(self) -> AbstractContextManager[object]:
        """Makes the device the current one."""
        return nullcontext()

    def host_buffer(self, size: int) -> Array:
        """Bytes that the device copies to and from quickly: pinned, where it has such memory."""
        return np.empty(size, np.uint8)

    def upload(self, bits: Array, dtype: str) -> Any:
        """A new tensor on the device, from a C-contiguous part of a host buffer."""
        return self.backend.from_host(bits, dtype, self.device)

    def upload_into(self, destination: Any, box: Box, bits: Array, dtype: str) -> None:
        self.store(destination, box, self.upload(bits, dtype))

    def store(self, destination: Any, box: Box, value: Any) -> None:
        """Overwrite a block of a live tensor. The default needs `take` to give views."""
        for axis, span in enumerate(box):
            destination = self.backend.take(destination, span, axis)
        self.backend.copy_into(destination, value)

    def download(self, tensor: Any, out: Array) -> Array:
        """The tensor's bits in C order: in `out`, which is a part of a host buffer, or in memory of the queue's own."""
        np.copyto(out, self.backend.to_host(tensor))
        return out

    def count_beyond(self, tensor: Any, largest: float) -> Any:
        """How many finite values of a float32 or float64 tensor are larger than that. `int` of it may wait."""
        sizes = abs(tensor)
        return ((sizes > largest) & (sizes < float("inf"))).sum()

    def record(self) -> Event | None:
        """An event that is complete once all the work so far is. None if no copy is ever left running."""
        return None
