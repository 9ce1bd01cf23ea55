"""Copies to and from a CUDA device that do not wait. Other accelerators get the base class, whose copies do."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from xframe_ckpt.adapter import Array, Box, DeviceQueue


class CudaQueue(DeviceQueue):
    def selected(self) -> AbstractContextManager[object]:
        guard: AbstractContextManager[object] = torch.cuda.device(self.device)
        return guard

    def host_buffer(self, size: int) -> Array:
        # torch keeps pinned memory once it is freed, so the next job gets these buffers again.
        buffer: Array = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        return buffer

    def upload(self, bits: Array, dtype: str) -> torch.Tensor:
        return self.backend.from_host(bits, dtype).to(self.device, non_blocking=True)

    def upload_into(self, destination: torch.Tensor, box: Box, bits: Array, dtype: str) -> None:
        with torch.inference_mode(destination.is_inference()), torch.no_grad():
            block = destination.detach()[tuple(slice(span.start, span.stop) for span in box)]
            block.copy_(self.backend.from_host(bits, dtype), non_blocking=True)

    def download(self, tensor: torch.Tensor, out: Array) -> Array:
        host = self.backend.from_host(out, self.backend.dtype(tensor))
        host.copy_(tensor.detach().contiguous(), non_blocking=True)
        return out

    def record(self) -> Any:
        return torch.cuda.current_stream(self.device).record_event()
