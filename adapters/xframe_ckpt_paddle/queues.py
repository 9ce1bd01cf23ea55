"""Paddle's accelerators. Copies to and from a CUDA device do not wait, and those of any other do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from xframe_ckpt.adapter import Array, Backend, Box, DeviceQueue, dtypes


def assign(destination: paddle.Tensor, index: Any, value: paddle.Tensor) -> None:
    """`set_value` would write a strided view in flat order, and item assignment has no kernel for float8."""
    with paddle.no_grad():
        if not destination.ndim:
            destination, value = destination.detach().unsqueeze(0), value.reshape([1])
        if destination.element_size() == 1:
            destination, value = destination.detach().view("int8"), value.contiguous().view("int8")
        destination[index] = value


class PaddleQueue(DeviceQueue):
    @contextmanager
    def selected(self) -> Iterator[None]:
        """Paddle runs a kernel on the current device, wherever its inputs are."""
        current = paddle.get_device()
        paddle.set_device(self.device.replace("cuda", "gpu"))
        try:
            yield
        finally:
            paddle.set_device(current)

    def store(self, destination: paddle.Tensor, box: Box, value: paddle.Tensor) -> None:
        assign(destination, tuple(slice(span.start, span.stop) for span in box) or ..., value)


class CudaQueue(PaddleQueue):
    def __init__(self, backend: Backend, device: str) -> None:
        super().__init__(backend, device)
        self._buffers: list[paddle.Tensor] = []

    def places(self) -> tuple[Any, Any]:
        """The pinned memory's, and the device's."""
        return paddle.CUDAPinnedPlace(), paddle.CUDAPlace(int(self.device.partition(":")[2]))

    def host_buffer(self, size: int) -> Array:
        pageable = self.backend.from_host(super().host_buffer(size), "uint8")
        self._buffers.append(pageable._copy_to(self.places()[0], True))
        return self.backend.to_host(self._buffers[-1])

    def upload(self, bits: Array, dtype: str) -> paddle.Tensor:
        offsets = ((buffer, bits.ctypes.data - buffer.data_ptr()) for buffer in self._buffers)
        buffer, start = next((buffer, start) for buffer, start in offsets if 0 <= start < buffer.shape[0])
        raw = buffer._slice(start, start + bits.nbytes)._copy_to(self.places()[1], False)
        if dtype != "complex128":  # by way of integers, for the dtypes that Paddle cannot view bytes as
            raw = self.backend.view(raw, dtypes.same_width_integer(dtype))
        return self.backend.reshape(self.backend.view(raw, dtype), bits.shape)

    def download(self, tensor: paddle.Tensor, out: Array) -> Array:
        # Paddle may give a tensor new memory when it copies into it, so this takes a buffer from Paddle's own pool.
        return self.backend.to_host(self.backend.copy(tensor)._copy_to(self.places()[0], False))

    def record(self) -> Any:
        return paddle.device.current_stream().record_event()
