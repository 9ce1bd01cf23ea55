"""The lazy real values of a quantized weight, whatever its scheme."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from xframe_ckpt.tensors import blocks
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.kernels import Groups
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.transfers import Transfer


@dataclass(frozen=True, repr=False)
class Dequantized(LazyTensor):
    """`(table[codes] - zeros) * scales`. Each scale and zero is for a block of the codes; the last may be partial."""

    codes: LazyTensor  # uint8
    table: LazyTensor = field(compare=False)  # 256 float32 values
    scales: LazyTensor  # float32, like the zeros
    zeros: LazyTensor = field(compare=False)
    block: Shape
    groups: LazyTensor | None = None  # each column's scale, in place of the last axis's blocks
    stored: Any = field(default=None, compare=False)  # how it is stored, for as long as it may stay quantized

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return self.codes, self.scales, self.zeros, *filter(None, [self.groups])

    def computed_as(self, dtype: str) -> LazyTensor:
        return replace(self, dtype=dtype, stored=None)

    @cached_property
    def _listed(self) -> Array | None:
        return self.groups and self.groups.numpy().reshape(-1)  # type: ignore[return-value]

    def lower(self, box: Box, transfer: Transfer) -> int:
        grid = tuple(range(span.start // size, -(-span.stop // size)) for span, size in zip(box, self.block))
        groups = Groups(self.block[-1], box[-1].start % self.block[-1])
        if self._listed is not None:
            grid = blocks.with_axis(grid, self.ndim - 1, range(self.scales.shape[-1]))
            groups = Groups(listed=self._listed[box[-1].start : box[-1].stop])

        def for_each_row(tensor: LazyTensor) -> int:
            value = tensor.lower(grid, transfer)
            for axis, size in enumerate(self.block[:-1]):
                if len(grid[axis]) != len(box[axis]):
                    rows = np.arange(box[axis].start, box[axis].stop) // size - grid[axis].start
                    value = transfer.step("take", (value,), rows, axis)
            return value

        inputs = self.codes.lower(box, transfer), self.table.lower((range(256),), transfer)
        inputs += for_each_row(self.scales), for_each_row(self.zeros)  # type: ignore[assignment]
        value = transfer.step("dequantize", inputs, groups, dtype="float32" if transfer.on_device else self.dtype)
        return transfer.step("cast", (value,), self.dtype, dtype=self.dtype) if transfer.on_device else value


@dataclass(frozen=True, repr=False)
class Scaled(LazyTensor):
    """A float32 tensor times, or over, another that has size 1 on any axis on which the two differ."""

    values: LazyTensor
    factor: LazyTensor
    operation: Literal["multiply", "divide"] = "multiply"

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return self.values, self.factor

    def lower(self, box: Box, transfer: Transfer) -> int:
        if transfer.on_device:
            return transfer.read(self, box)
        own = tuple(span if size > 1 else range(1) for span, size in zip(box, self.factor.shape))
        return transfer.step(self.operation, (self.values.lower(box, transfer), self.factor.lower(own, transfer)))
