"""The protocol for lazy tensors: each call builds an expression, as simple as it can be, and reads nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace

from xframe_ckpt.base import CheckpointError, MismatchError
from xframe_ckpt.tensors import blocks, dtypes, kernels
from xframe_ckpt.tensors.arithmetic import Combined, Converted, Elementwise
from xframe_ckpt.tensors.backend import Memory, from_one_block
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.leaves import FileTensor, LiveTensor
from xframe_ckpt.tensors.moves import Joined, Permuted, Reshaped, Taken, Viewed
from xframe_ckpt.tensors.numpy_backend import NUMPY
from xframe_ckpt.tensors.patched import Operand, Patched
from xframe_ckpt.tensors.sharded import Sharded

# Nested additions can run on a device, but each holds a buffer. Any beyond these run in a loop on the host.
_MOST_NESTED_STEPS = 4


def _depth(tensor: LazyTensor) -> int:
    if isinstance(tensor, Combined):
        return 1 + _depth(tensor.operands[0])
    return _MOST_NESTED_STEPS * isinstance(tensor, Patched)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _range_if_consecutive(indices: Sequence[int]) -> range | tuple[int, ...]:
    if isinstance(indices, range) and indices.step == 1:
        return indices
    listed = tuple(map(int, indices))
    run = range(listed[0], listed[0] + len(listed)) if listed else range(0)
    return run if listed == tuple(run) else listed


class LazyBackend:
    name = "lazy"

    def owns(self, value: object) -> bool:
        return isinstance(value, LazyTensor)

    def shape(self, tensor: LazyTensor) -> Shape:
        return tensor.shape

    def dtype(self, tensor: LazyTensor) -> str:
        return tensor.dtype

    def device(self, tensor: LazyTensor) -> str:
        return "cpu"

    def memory(self, tensor: LazyTensor) -> Memory | None:
        return None

    def permute(self, tensor: LazyTensor, axes: Sequence[int]) -> LazyTensor:
        axes = tuple(axes)
        if axes == tuple(range(tensor.ndim)):
            return tensor
        if isinstance(tensor, FileTensor):
            return tensor.permuted(axes)
        if isinstance(tensor, Permuted):
            return self.permute(tensor.source, [tensor.axes[axis] for axis in axes])
        return Permuted(tuple(tensor.shape[axis] for axis in axes), tensor.dtype, tensor, axes)

    def reshape(self, tensor: LazyTensor, shape: Shape) -> LazyTensor:
        shape = tuple(shape)
        if math.prod(shape) != math.prod(tensor.shape):
            raise CheckpointError(f"Cannot reshape {list(tensor.shape)} to {list(shape)}.")
        if shape == tensor.shape:
            return tensor
        if isinstance(tensor, FileTensor) and blocks.is_dense(tensor.shape, tensor.strides):
            return FileTensor.dense(shape, tensor.dtype, tensor.storage, tensor.offset)
        if isinstance(tensor, FileTensor) and (same := blocks.same_axes(shape, tensor.shape)) is not None:
            strides = tuple(tensor.strides[same[axis]] if axis in same else 0 for axis in range(len(shape)))
            return FileTensor(shape, tensor.dtype, tensor.storage, tensor.offset, strides)
        if isinstance(tensor, Reshaped):
            return self.reshape(tensor.source, shape)
        return Reshaped(shape, tensor.dtype, tensor)

    def take(self, tensor: LazyTensor, indices: Sequence[int], axis: int) -> LazyTensor:
        indices = _range_if_consecutive(indices)
        if indices == range(tensor.shape[axis]):
            return tensor
        if isinstance(tensor, Taken) and tensor.axis == axis:
            inner = tensor.indices
            if isinstance(indices, range):
                return self.take(tensor.source, inner[indices.start : indices.stop], axis)
            return self.take(tensor.source, [inner[index] for index in indices], axis)
        if isinstance(indices, range) and indices:
            if isinstance(tensor, FileTensor):
                return tensor.narrowed(blocks.with_axis(blocks.whole(tensor.shape), axis, indices))
            narrowed = _resized(tensor.shape, axis, len(indices))
            if isinstance(tensor, Elementwise):  # so that the slice reaches the file
                return replace(
                    tensor, shape=narrowed, operands=tuple(self.take(x, indices, axis) for x in tensor.operands)
                )
            if isinstance(tensor, Permuted):
                return self.permute(self.take(tensor.source, indices, tensor.axes[axis]), tensor.axes)
            if isinstance(tensor, Joined) and tensor.axis == axis:
                parts = [
                    self.take(part, range(held.start - start, held.stop - start), axis)
                    for part, start, held in tensor.overlaps(indices)
                ]
                return self.concat(parts, axis)
            if isinstance(tensor, Joined):
                return self.concat([self.take(part, indices, axis) for part in tensor.parts], tensor.axis)
        return Taken(_resized(tensor.shape, axis, len(indices)), tensor.dtype, tensor, indices, axis)

    def block(self, tensor: LazyTensor, box: Box) -> LazyTensor:
        """`take` on every axis."""
        if isinstance(tensor, Sharded):
            return self.block(tensor.local, tensor.narrowed_to(box))
        if isinstance(tensor, Elementwise):
            return replace(
                tensor, shape=blocks.extent(box), operands=tuple(self.block(x, box) for x in tensor.operands)
            )
        for axis, span in enumerate(box):
            tensor = self.take(tensor, span, axis)
        return tensor

    def concat(self, tensors: Sequence[LazyTensor], axis: int) -> LazyTensor:
        first = tensors[0]
        if len(tensors) == 1:
            return first
        if len({(t.dtype, t.ndim, _resized(t.shape, axis, 0)) for t in tensors}) > 1:  # numpy would convert their bits
            kinds = ", ".join(dict.fromkeys(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors))
            raise MismatchError(f"Cannot join tensors of different dtypes or shapes along axis {axis}: {kinds:.200}.")
        shape = _resized(first.shape, axis, sum(tensor.shape[axis] for tensor in tensors))
        return Joined(shape, first.dtype, tuple(tensors), axis)

    def stack(self, tensors: Sequence[LazyTensor], axis: int) -> LazyTensor:
        shape = (*tensors[0].shape[:axis], 1, *tensors[0].shape[axis:])
        return self.concat([self.reshape(tensor, shape) for tensor in tensors], axis)

    def select(self, tensor: LazyTensor, index: int, axis: int) -> LazyTensor:
        """One slice, without that axis."""
        return self.reshape(
            self.take(tensor, range(index, index + 1), axis), (*tensor.shape[:axis], *tensor.shape[axis + 1 :])
        )

    def cast(self, tensor: LazyTensor, dtype: str) -> LazyTensor:
        if tensor.dtype == "float32" and dtype in ("float16", "bfloat16") and (direct := tensor.computed_as(dtype)):
            return direct
        return tensor if dtype == tensor.dtype else Converted(tensor.shape, dtype, (tensor,))

    def view(self, tensor: LazyTensor, dtype: str) -> LazyTensor:
        if dtype == tensor.dtype:
            return tensor
        if isinstance(tensor, FileTensor):
            return replace(tensor, dtype=dtype)
        return Viewed(tensor.shape, dtype, tensor)

    def add(self, a: LazyTensor, b: LazyTensor) -> LazyTensor:
        return self._combine("add", a, b)

    def subtract(self, a: LazyTensor, b: LazyTensor) -> LazyTensor:
        return self._combine("subtract", a, b)

    def xor(self, a: LazyTensor, b: LazyTensor) -> LazyTensor:
        return self._combine("xor", a, b)

    def _combine(self, operation: kernels.Operation, a: LazyTensor, b: LazyTensor) -> LazyTensor:
        if operation != "xor":
            dtypes.accumulator(a.dtype, b.dtype)  # refuses now what could not run later
        if _depth(a) >= _MOST_NESTED_STEPS:
            return Patched.of(a, Operand(b, operation))
        return Combined(a.shape, a.dtype, (a, b), operation)

    def copy(self, tensor: LazyTensor) -> LazyTensor:
        return tensor

    def copy_into(self, destination: LazyTensor, source: LazyTensor) -> None:
        raise CheckpointError("A checkpoint's tensors are read-only. Save a changed copy instead.")

    def to_host(self, tensor: LazyTensor) -> Array:
        return tensor.bits()

    def from_host(self, bits: Array, dtype: str, device: str | None = None) -> LazyTensor:
        return self.view(LiveTensor.of(NUMPY, bits), dtype)

    from_blocks = from_one_block

    def host_view(self, tensor: LazyTensor) -> Array | None:
        return None


LAZY = LazyBackend()
