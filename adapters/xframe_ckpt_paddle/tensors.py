"""The tensor protocol for Paddle. Where Paddle lacks a kernel for a dtype, numpy does the work."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import paddle
from paddle import Tensor

from xframe_ckpt.adapter import SHARDED_MESSAGE, Adapter, Array, CheckpointError, DeviceQueue, Memory, Shape, dtypes
from xframe_ckpt_paddle.queues import CudaQueue, PaddleQueue, assign

Method = TypeVar("Method", bound=Callable[..., Any])

_ON_HOST = ("cpu", "gpu_pinned")
_WITHOUT_KERNELS = ("uint16", "uint32", "uint64")  # Paddle can hold these, and do next to nothing with them


class _NoKernelError(Exception):
    pass


def _name(tensor: Tensor) -> str:
    name = tensor.dtype.name.lower()  # not str(): that calls uint16 bfloat16
    return str(dtypes.SHORT_NAMES.get(name, name))


def _kernel_input(tensor: Tensor) -> Tensor:
    if _name(tensor) in _WITHOUT_KERNELS or 0 in tensor.shape:
        raise _NoKernelError
    # Paddle's kernels make a strided input contiguous in place, even through `detach`, so they get a new view.
    return tensor.detach() if tensor.is_contiguous() else tensor.detach().transpose(list(range(tensor.ndim)))


def _integers(tensor: Tensor) -> Tensor:
    return _kernel_input(tensor).view(dtypes.same_width_integer(_name(tensor)))


def _or_on_host(method: Method) -> Method:
    """Fall back on the base class, which has numpy do the work."""

    @wraps(method)
    def attempt(self: "PaddleBackend", *arguments: Any) -> Tensor:
        try:
            return method(self, *arguments)
        except (_NoKernelError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "kernel" not in str(error):
                raise
        return getattr(Adapter, method.__name__)(self, *arguments)

    return cast(Method, attempt)


class PaddleBackend(Adapter):
    name = layout = "paddle"

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def shape(self, tensor: Tensor) -> Shape:
        return tuple(tensor.shape)

    def dtype(self, tensor: Tensor) -> str:
        return "sparse" if tensor.is_sparse() else _name(tensor)

    def device(self, tensor: Tensor) -> str:
        if not tensor._is_initialized() and 0 not in tensor.shape:
            return "meta"
        return str(tensor.place).removeprefix("Place(").removesuffix(")").replace("gpu:", "cuda:")

    def memory(self, tensor: Tensor) -> Memory | None:
        if not tensor._is_initialized() or 0 in tensor.shape or not tensor.is_dense() or tensor.is_dist():
            return None
        strides = tuple(stride * tensor.element_size() for stride in tensor.strides)
        return Memory(self.device(tensor), tensor.data_ptr(), strides)

    @_or_on_host
    def permute(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return _kernel_input(tensor).transpose(list(axes)) if axes else tensor.detach()

    @_or_on_host
    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        return _kernel_input(tensor).reshape(list(shape))

    @_or_on_host
    def take(self, tensor: Tensor, indices: Sequence[int], axis: int) -> Tensor:
        if not len(indices):
            raise _NoKernelError
        if isinstance(indices, range) and indices.step == 1:
            return paddle.slice(_kernel_input(tensor), [axis], [indices.start], [indices.stop])
        index = paddle.to_tensor(np.asarray(indices, np.int64), place=tensor.place)
        return paddle.index_select(_kernel_input(tensor), index, axis)

    @_or_on_host
    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat([_kernel_input(tensor) for tensor in tensors], axis)

    @_or_on_host
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        # Paddle's casts to float8 turn NaN and infinity into numbers, and its "uint16" is bfloat16.
        if dtype != _name(tensor) and (dtype.startswith("float8") or dtype in _WITHOUT_KERNELS):
            raise _NoKernelError
        if dtype == "float16" != _name(tensor) and self.device(tensor) == "cpu":
            raise _NoKernelError  # Paddle 3.0 cuts off the bits that it should round
        return _kernel_input(tensor).astype(getattr(paddle, dtype))

    @_or_on_host
    def view(self, tensor: Tensor, dtype: str) -> Tensor:
        if dtype in _WITHOUT_KERNELS:
            raise _NoKernelError
        source = _kernel_input(tensor)
        if source.element_size() < dtypes.itemsize(dtype) and paddle.__version__.startswith("3.0."):
            raise _NoKernelError  # it would divide by zero, and end the process
        is_same_width = source.element_size() == dtypes.itemsize(dtype)
        return (source if is_same_width else source.contiguous()).view(getattr(paddle, dtype))

    @_or_on_host
    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._arithmetic(paddle.add, a, b)

    @_or_on_host
    def subtract(self, a: Tensor, b: Tensor) -> Tensor:
        return self._arithmetic(paddle.subtract, a, b)

    def _arithmetic(self, function: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
        wide = dtypes.accumulator(_name(a), _name(b))
        return self.cast(function(*(_kernel_input(self.cast(x, wide)) for x in (a, b))), _name(a))

    @_or_on_host
    def xor(self, a: Tensor, b: Tensor) -> Tensor:
        if _name(a) == "complex128":
            raise _NoKernelError
        return paddle.bitwise_xor(_integers(a), _integers(b)).view(a.dtype)

    @_or_on_host
    def copy(self, tensor: Tensor) -> Tensor:
        source = _kernel_input(tensor)
        if not source.is_contiguous():
            return source.contiguous().detach()
        return paddle.concat([source.reshape([-1])]).reshape(source.shape)  # `clone` can keep a view's whole buffer

    def copy_into(self, destination: Tensor, source: Tensor) -> None:
        if (view := self.host_view(destination)) is not None:
            np.copyto(view, self.to_host(source))
        elif 0 not in destination.shape:
            assign(destination, ..., source)

    def to_host(self, tensor: Tensor) -> Array:
        if tensor.is_dist():
            raise CheckpointError(SHARDED_MESSAGE)
        view = self.host_view(tensor)
        bits: Array = tensor.detach().numpy() if view is None else view
        return bits.view(dtypes.storage_dtype(self.dtype(tensor))).reshape(tensor.shape)

    def from_host(self, bits: Array, dtype: str, device: str | None = None) -> Tensor:
        if not hasattr(paddle, dtype):
            raise CheckpointError(f"Paddle {paddle.__version__} has no dtype {dtype}.")
        bits = np.require(bits, requirements=["C", "A", "W"])
        as_integers = dtype == "bfloat16" or dtype.startswith("float8")
        if dtype in _WITHOUT_KERNELS:
            tensor = paddle.from_dlpack(bits)
        else:  # a copy, because Paddle can deadlock when it frees memory that it took from numpy by DLPack
            tensor = paddle.to_tensor(
                bits.view(dtypes.same_width_integer(dtype)) if as_integers else bits, place=paddle.CPUPlace()
            )
            tensor = tensor.view(getattr(paddle, dtype)) if as_integers else tensor
        try:
            if device == "gpu_pinned":
                return tensor.pin_memory()
            return tensor if device in (None, "cpu") else tensor.to(str(device).replace("cuda", "gpu"))
        except (ValueError, RuntimeError) as error:
            raise CheckpointError(f"Paddle cannot put a tensor on {device!r}: {error}") from error

    def queue(self, device: str) -> DeviceQueue | None:
        return None if device in _ON_HOST else (CudaQueue if device.startswith("cuda") else PaddleQueue)(self, device)

    def from_dlpack(self, tensor: Any) -> Tensor:
        return paddle.from_dlpack(tensor)

    def host_view(self, tensor: Tensor) -> Array | None:
        memory = self.memory(tensor)
        if memory is None or memory.device not in _ON_HOST or _name(tensor) not in dtypes.NAMES:
            return None
        return np.asarray(_Exported(tensor.detach(), memory))


class _Exported:
    """numpy's array interface. Before Paddle 3.3, DLPack gives only a read-only array."""

    def __init__(self, tensor: Tensor, memory: Memory) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (memory.address, False),
            "shape": tuple(tensor.shape),
            "strides": memory.strides,
            "typestr": dtypes.storage_dtype(_name(tensor)).str,
        }
