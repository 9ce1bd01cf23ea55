"""Running a transfer in host memory. Moves are views, and each array stays in the order in which it was read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xframe_ckpt.tensors import blocks, dtypes, kernels
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.scratch import Scratch
from xframe_ckpt.tensors.transfers import Read, Step, Transfer


def run(transfer: Transfer, out: Array) -> int:
    """Fill `out`, which may have any strides. Returns how many values a cast found too large."""
    if isinstance(last := transfer.steps[-1], Read):
        return last.tensor.read(last.box, out)
    with Scratch() as scratch:
        return _Operations(transfer, scratch).run(out)


def _order(array: Array) -> Shape:
    return blocks.slowest_first(array.shape, array.strides)


class _Operations:
    """A method for each operation that a step may name. It gets the step, its inputs and its arguments."""

    def __init__(self, transfer: Transfer, scratch: Scratch) -> None:
        self._steps, self._scratch, self._overflows = transfer.steps, scratch, 0

    def run(self, out: Array) -> int:
        self._out, values = out, list[Array]()
        for step in self._steps:
            if isinstance(step, Read):
                values.append(self._read(step))
            else:
                values.append(getattr(self, step.operation)(step, [values[at] for at in step.inputs], *step.arguments))
        if values[-1] is not out:
            kernels.copy(out, values[-1])
        return self._overflows

    def _read(self, read: Read) -> Array:
        if (array := read.tensor.in_host_memory(read.box)) is None:
            array = self._scratch.array(blocks.extent(read.box), dtypes.storage_dtype(read.dtype), read.tensor.order)
            self._overflows += read.tensor.read(read.box, array)
        return array

    def _result(self, step: Step, shape: Shape, order: Shape) -> Array:
        """Where a step puts its result: straight into the destination, if it is the last and the orders agree."""
        if step is self._steps[-1] and self._out.transpose(order).flags.c_contiguous:
            return self._out
        return self._scratch.array(shape, dtypes.storage_dtype(step.dtype), order)

    def _dense(self, array: Array, order: Sequence[int]) -> Array:
        """With its axes in `order`, and C-contiguous."""
        array = array.transpose(order)
        if array.flags.c_contiguous:
            return array
        kernels.copy(dense := self._scratch.array(array.shape, array.dtype), array)
        return dense

    def permute(self, step: Step, inputs: list[Array], axes: Shape) -> Array:
        return inputs[0].transpose(axes)

    def view(self, step: Step, inputs: list[Array], dtype: str) -> Array:
        return inputs[0].view(dtypes.storage_dtype(dtype))

    def reshape(self, step: Step, inputs: list[Array], shape: Shape) -> Array:
        is_view = blocks.same_axes(inputs[0].shape, shape) is not None
        return (inputs[0] if is_view else self._dense(inputs[0], range(inputs[0].ndim))).reshape(shape)

    def take(self, step: Step, inputs: list[Array], indices: Any, axis: int) -> Array:
        if isinstance(indices, range):
            return inputs[0][(*[slice(None)] * axis, slice(indices.start, indices.stop))]
        shape, order = inputs[0].shape, _order(inputs[0])
        result = self._result(step, (*shape[:axis], len(indices), *shape[axis + 1 :]), order)
        np.take(inputs[0].transpose(order), indices, order.index(axis), result.transpose(order), mode="clip")
        return result

    def concat(self, step: Step, inputs: list[Array], axis: int) -> Array:
        shape, start = inputs[0].shape, 0
        shape = (*shape[:axis], sum(part.shape[axis] for part in inputs), *shape[axis + 1 :])
        result = self._out if step is self._steps[-1] else self._result(step, shape, _order(inputs[0]))
        for part in inputs:
            kernels.copy(result[(*[slice(None)] * axis, slice(start, start := start + part.shape[axis]))], part)
        return result

    def _elementwise(self, step: Step, inputs: list[Array]) -> tuple[Array, Array, list[tuple[Array, str]]]:
        """The result, and then the same result and each input with its dtype, all dense in one order."""
        order = _order(inputs[0])
        result = self._result(step, inputs[0].shape, order)
        dense = [(self._dense(array, order), self._steps[at].dtype) for array, at in zip(inputs, step.inputs)]
        return result, result.transpose(order), dense

    def cast(self, step: Step, inputs: list[Array], dtype: str) -> Array:
        result, out, (source,) = self._elementwise(step, inputs)
        self._overflows += kernels.cast(out, dtype, *source)
        return result

    def add(self, step: Any, inputs: list[Array]) -> Array:
        result, out, (a, b) = self._elementwise(step, inputs)
        kernels.combine(step.operation, out, *a, *b)
        return result

    subtract = xor = add

    # No `Backend` has the rest.

    def mean(self, step: Step, inputs: list[Array]) -> Array:
        result, out, dense = self._elementwise(step, inputs)
        total = sum(array.view(dtypes.to_numpy(dtype)).astype(np.float64) for array, dtype in dense)
        kernels.cast(out, step.dtype, np.asarray(total / len(inputs)), "float64")
        return result

    def unpack(self, step: Step, inputs: list[Array], bits: int, order: kernels.FieldOrder) -> Array:
        words = self._dense(inputs[0], range(inputs[0].ndim))
        out = self._scratch.array((*words.shape[:-1], words.shape[-1] * words.itemsize * 8 // bits), np.dtype("uint8"))
        kernels.unpack(out, words, bits, order)
        return out

    def pack(self, step: Step, inputs: list[Array], bits: int, order: kernels.FieldOrder, count: int) -> Array:
        out = self._scratch.array((*inputs[0].shape[:-1], count), dtypes.storage_dtype(step.dtype))
        kernels.pack(out, inputs[0], bits, order)
        return out

    def dequantize(self, step: Step, inputs: list[Array], groups: kernels.Groups) -> Array:
        codes, table, scales, zeros = (self._dense(array, range(array.ndim)) for array in inputs)
        result = self._result(step, codes.shape, tuple(range(codes.ndim)))
        self._overflows += kernels.dequantize(result, step.dtype, codes, table, scales, zeros, groups)
        return result

    def multiply(self, step: Step, inputs: list[Array]) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(getattr(np, step.operation)(*inputs))

    divide = multiply

    def adjust(self, step: Step, inputs: list[Array], adjustment: str) -> Array:
        if adjustment == "byteswap":
            return inputs[0].byteswap()
        function = np.conjugate if adjustment == "conj" else np.negative
        return np.asarray(function(inputs[0].view(dtypes.to_numpy(step.dtype)))).view(inputs[0].dtype)

    def product(self, step: Step, inputs: list[Array], scale: float) -> Array:
        left, right = (self._dense(factor, (0, 1)) for factor in inputs)
        return np.asarray(left @ right * np.float32(scale))
