"""The tensor protocol for torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xframe_ckpt.adapter import SHARDED_MESSAGE, Adapter, Array, CheckpointError, DeviceQueue, Memory, Shape, dtypes
from xframe_ckpt_torch.distributed import is_dtensor
from xframe_ckpt_torch.queues import CudaQueue


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether its values are simply the bytes at its address."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    special = wraps or tensor.is_quantized or tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor)
    return not (special or tensor.is_meta or tensor.is_conj() or tensor.is_neg())


def _values(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg()


def _integers(tensor: Tensor) -> Tensor:
    """Many kernels lack float8 and the wide unsigned types, but all have signed integers."""
    return _values(tensor).view(getattr(torch, dtypes.same_width_integer(_name(tensor))))


def _movable(tensor: Tensor) -> Tensor:
    return _integers(tensor) if _name(tensor).startswith(("float8", "uint")) else tensor.detach()


def _name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class TorchBackend(Adapter):
    name = layout = "torch"

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def shape(self, tensor: Tensor) -> Shape:
        return () if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)

    def dtype(self, tensor: Tensor) -> str:
        return _name(tensor) if tensor.layout == torch.strided else "sparse"

    def device(self, tensor: Tensor) -> str:
        return "meta" if torch.nn.parameter.is_lazy(tensor) else str(tensor.device)

    def memory(self, tensor: Tensor) -> Memory | None:
        if not _is_ordinary(tensor) or not tensor.numel():
            return None
        strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
        return Memory(str(tensor.device), tensor.data_ptr(), strides)

    def permute(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tensor.detach().permute(tuple(axes))

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        return tensor.detach().reshape(shape)

    def take(self, tensor: Tensor, indices: Sequence[int], axis: int) -> Tensor:
        if isinstance(indices, range) and indices.step == 1:
            return tensor.detach().narrow(axis, indices.start, len(indices))
        index = torch.tensor(np.asarray(indices, np.int64), device=tensor.device)
        return _movable(tensor).index_select(axis, index).view(tensor.dtype)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat([_movable(tensor) for tensor in tensors], axis).view(tensors[0].dtype).contiguous()

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        values = tensor.detach()
        if dtype == "float8_e4m3fn" and values.is_floating_point():  # older versions give NaN, not the limit
            values = values.float().clamp(-dtypes.largest(dtype), dtypes.largest(dtype))
        return values.to(getattr(torch, dtype))

    def view(self, tensor: Tensor, dtype: str) -> Tensor:
        return _values(tensor).view(getattr(torch, dtype))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._arithmetic(torch.add, a, b)

    def subtract(self, a: Tensor, b: Tensor) -> Tensor:
        return self._arithmetic(torch.sub, a, b)

    def _arithmetic(self, function: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
        wide = dtypes.accumulator(_name(a), _name(b))
        if dtypes.kind(wide) == "integer":
            return function(_integers(a), _integers(self.cast(b, wide))).view(a.dtype)
        if a.dtype == b.dtype and a.element_size() > 1:  # half-precision kernels widen and round once
            return function(a.detach(), b.detach())
        return self.cast(function(self.cast(a, wide), self.cast(b, wide)), _name(a))

    def xor(self, a: Tensor, b: Tensor) -> Tensor:
        left, right = (_values(x).reshape(-1).contiguous().unsqueeze(1).view(torch.uint8) for x in (a, b))
        return (left ^ right).view(a.dtype).reshape(a.shape) if a.numel() else a.detach()

    def copy(self, tensor: Tensor) -> Tensor:
        return _values(tensor).clone(memory_format=torch.contiguous_format)

    def copy_into(self, destination: Tensor, source: Tensor) -> None:
        with torch.inference_mode(destination.is_inference()), torch.no_grad():
            destination.copy_(source)

    def to_host(self, tensor: Tensor) -> Array:
        if is_dtensor(tensor):
            raise CheckpointError(SHARDED_MESSAGE)
        storage_dtype = dtypes.storage_dtype(self.dtype(tensor))
        host = _values(tensor).cpu()
        bits: Array = (host if host.is_complex() else _integers(host)).numpy()
        return bits.view(storage_dtype)

    def from_host(self, bits: Array, dtype: str, device: str | None = None) -> Tensor:
        if not hasattr(torch, dtype):
            raise CheckpointError(f"torch {torch.__version__} has no dtype {dtype}.")
        bits = np.require(bits, requirements=["C", "A", "W"])
        host = torch.from_numpy(bits if bits.dtype.kind == "c" else bits.view(dtypes.same_width_integer(dtype)))
        try:
            return host.view(getattr(torch, dtype)).to(device or "cpu")
        except (AssertionError, RuntimeError) as error:
            raise CheckpointError(f"torch cannot put a tensor on {device!r}: {error}") from error

    def queue(self, device: str) -> DeviceQueue | None:
        return None if device == "cpu" else (CudaQueue if device.startswith("cuda") else DeviceQueue)(self, device)

    def from_dlpack(self, tensor: Any) -> Tensor:
        return torch.from_dlpack(tensor)

    def host_view(self, tensor: Tensor) -> Any:
        usable = _is_ordinary(tensor) and tensor.device.type == "cpu" and _name(tensor) in dtypes.NAMES
        return self.to_host(tensor) if usable else None
