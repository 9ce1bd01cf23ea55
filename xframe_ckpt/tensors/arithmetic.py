"""Lazy expressions that compute each element from the elements in the same place."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from xframe_ckpt.base import some
from xframe_ckpt.tensors import dtypes, kernels
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Shape
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.leaves import LiveTensor
from xframe_ckpt.tensors.transfers import Transfer


@dataclass(frozen=True, repr=False)
class Elementwise(LazyTensor):
    operands: tuple[LazyTensor, ...]

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return self.operands

    @property
    def order(self) -> Shape:
        # Memory can be read in any order, so a file's order wins.
        return min(self.operands, key=lambda operand: isinstance(operand, LiveTensor)).order

    def _step(self, box: Box, transfer: Transfer, operation: str, *arguments: Any, host_only: bool = False) -> int:
        if host_only and transfer.on_device:
            return transfer.read(self, box)
        inputs = tuple(operand.lower(box, transfer) for operand in self.operands)
        return transfer.step(operation, inputs, *arguments, dtype=self.dtype)


@dataclass(frozen=True, repr=False)
class Converted(Elementwise):
    def lower(self, box: Box, transfer: Transfer) -> int:
        # Devices count the values that do not fit only from one float to another.
        source = self.operands[0].dtype
        are_floats = dtypes.kind(self.dtype) == dtypes.kind(source) == "float"
        host_only = not are_floats and kernels.can_overflow(source, self.dtype)
        return self._step(box, transfer, "cast", self.dtype, host_only=host_only)


@dataclass(frozen=True, repr=False)
class Combined(Elementwise):
    operation: kernels.Operation

    def lower(self, box: Box, transfer: Transfer) -> int:
        return self._step(box, transfer, self.operation)


@dataclass(frozen=True, repr=False)
class Mean(Elementwise):
    def lower(self, box: Box, transfer: Transfer) -> int:
        return self._step(box, transfer, "mean", host_only=True)


@dataclass(frozen=True, repr=False)
class Adjusted(Elementwise):
    """What a file says must be done to its bytes to get the values."""

    adjustment: Literal["byteswap", "conj", "neg"]

    def lower(self, box: Box, transfer: Transfer) -> int:
        return self._step(box, transfer, "adjust", self.adjustment, host_only=True)


def can_overflow(tensor: LazyTensor) -> bool:
    """Whether the expression casts to a dtype with a smaller range."""
    casts = (node for node in tensor.nodes() if isinstance(node, Converted))
    return any(kernels.can_overflow(node.operands[0].dtype, node.dtype) for node in casts)


def overflow_note(keys: Collection[str]) -> list[str]:
    return [f"Some values were too large for the new dtype, and are lost: see {some(keys)}."] if keys else []
