"""The protocol for numpy arrays, with ml_dtypes for bfloat16 and float8."""

from collections.abc import Sequence

import numpy as np

from xframe_ckpt.tensors import dtypes, kernels
from xframe_ckpt.tensors.backend import Memory, from_one_block
from xframe_ckpt.tensors.dtypes import Array, Shape


class NumpyBackend:
    name = "numpy"

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray) and value.dtype.name in dtypes.NAMES

    def shape(self, tensor: Array) -> Shape:
        return tuple(tensor.shape)

    def dtype(self, tensor: Array) -> str:
        return str(tensor.dtype.name)

    def device(self, tensor: Array) -> str:
        return "cpu"

    def memory(self, tensor: Array) -> Memory | None:
        return Memory("cpu", tensor.ctypes.data, tensor.strides) if tensor.size else None

    def permute(self, tensor: Array, axes: Sequence[int]) -> Array:
        return tensor.transpose(axes)

    def reshape(self, tensor: Array, shape: Shape) -> Array:
        return tensor.reshape(shape)

    def take(self, tensor: Array, indices: Sequence[int], axis: int) -> Array:
        if isinstance(indices, range) and indices.step == 1:
            return tensor[(*[slice(None)] * axis, slice(indices.start, indices.stop))]
        return np.take(tensor, np.asarray(indices, np.intp), axis)

    def concat(self, tensors: Sequence[Array], axis: int) -> Array:
        return np.concatenate(tensors, axis)

    def cast(self, tensor: Array, dtype: str) -> Array:
        out = np.empty(tensor.shape, dtypes.storage_dtype(dtype))
        kernels.cast(out, dtype, self._dense(tensor), self.dtype(tensor))
        return self.from_host(out, dtype)

    def view(self, tensor: Array, dtype: str) -> Array:
        return self.to_host(tensor).view(dtypes.to_numpy(dtype))

    def add(self, a: Array, b: Array) -> Array:
        return self._combine("add", a, b)

    def subtract(self, a: Array, b: Array) -> Array:
        return self._combine("subtract", a, b)

    def xor(self, a: Array, b: Array) -> Array:
        return self._combine("xor", a, b)

    def _combine(self, operation: kernels.Operation, a: Array, b: Array) -> Array:
        out = np.empty(a.shape, dtypes.storage_dtype(self.dtype(a)))
        kernels.combine(operation, out, self._dense(a), self.dtype(a), self._dense(b), self.dtype(b))
        return self.from_host(out, self.dtype(a))

    def _dense(self, tensor: Array) -> Array:
        return np.asarray(self.to_host(tensor), order="C")

    def copy(self, tensor: Array) -> Array:
        out = np.empty(tensor.shape, tensor.dtype)
        kernels.copy(out, tensor)
        return out

    def copy_into(self, destination: Array, source: Array) -> None:
        np.copyto(destination, source)

    def to_host(self, tensor: Array) -> Array:
        if not tensor.dtype.isnative:
            tensor = tensor.astype(tensor.dtype.newbyteorder("="))
        return np.asarray(tensor).view(dtypes.storage_dtype(self.dtype(tensor)))

    def from_host(self, bits: Array, dtype: str, device: str | None = None) -> Array:
        return bits.view(dtypes.to_numpy(dtype))

    from_blocks = from_one_block

    def host_view(self, tensor: Array) -> Array | None:
        return self.to_host(tensor) if tensor.flags.writeable and tensor.dtype.isnative else None


NUMPY = NumpyBackend()
