"""Lazy expressions that compute each element from the elements in the same place."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from xframe_ckpt.base import some
from xframe_ckpt.tensors import blocks, dtypes, kernels
from xframe_ckpt.tensors.backend import Backend
from xframe_ckpt.tensors.blocks import BAND_BYTES, Box
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.leaves import LiveTensor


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

    def fill(self, box: Box, out: Array) -> None:
        order = self.order
        widest = max(dtypes.itemsize(tensor.dtype) for tensor in (self, *self.operands))
        for band in blocks.bands(box, order, BAND_BYTES // widest):
            with ExitStack() as stack:
                staged = []
                for operand in self.operands:
                    buffer = blocks.scratch(blocks.extent(band), dtypes.storage_dtype(operand.dtype), order)
                    array = stack.enter_context(buffer)
                    operand.fill(band, array)
                    staged.append(array.transpose(order))
                self.apply(blocks.part_of(out, box, band).transpose(order), staged)

    def apply(self, out: Array, operands: list[Array]) -> None:
        """Fill `out` from C-contiguous operands, which may be overwritten."""
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Converted(Elementwise):
    overflowed: set[bool] = field(default_factory=set, compare=False)  # filled as it runs, for the report

    def apply(self, out: Array, operands: list[Array]) -> None:
        with blocks.scratch(out.shape, out.dtype) as staged:
            result = out if out.flags.c_contiguous else staged
            if kernels.cast(result, self.dtype, operands[0], self.operands[0].dtype):
                self.overflowed.add(True)
            if result is staged:
                kernels.copy(out, staged)

    def compute(self, backend: Backend, device: str) -> Any:
        return backend.cast(self.operands[0].compute(backend, device), self.dtype)


@dataclass(frozen=True, repr=False)
class Combined(Elementwise):
    operation: kernels.Operation

    def apply(self, out: Array, operands: list[Array]) -> None:
        kernels.combine(self.operation, operands[0], self.dtype, operands[1], self.operands[1].dtype)
        kernels.copy(out, operands[0])

    def compute(self, backend: Backend, device: str) -> Any:
        return getattr(backend, self.operation)(*(x.compute(backend, device) for x in self.operands))


@dataclass(frozen=True, repr=False)
class Mean(Elementwise):
    def apply(self, out: Array, operands: list[Array]) -> None:
        total = sum(each.view(dtypes.to_numpy(self.dtype)).astype(np.float64) for each in operands)
        kernels.cast(out, self.dtype, np.asarray(total / len(operands)), "float64")


@dataclass(frozen=True, repr=False)
class Adjusted(Elementwise):
    """What a file says must be done to its bytes to get the values."""

    adjustment: Literal["byteswap", "conj", "neg"]

    def apply(self, out: Array, operands: list[Array]) -> None:
        if self.adjustment == "byteswap":
            operands[0].byteswap(inplace=True)
        else:
            values = operands[0].view(dtypes.to_numpy(self.dtype))
            (np.conjugate if self.adjustment == "conj" else np.negative)(values, out=values)
        kernels.copy(out, operands[0])


def can_overflow(tensor: LazyTensor) -> bool:
    """Whether the expression casts to a dtype with a smaller range."""
    casts = ((node.operands[0].dtype, node.dtype) for node in tensor.nodes() if isinstance(node, Converted))
    return any(dtypes.kind(new) == "integer" or dtypes.largest(new) < dtypes.largest(old) for old, new in casts)


def overflowed_keys(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Those in which a cast has met a value too large for its new dtype."""
    return [
        key for key, tensor in tensors.items() if any(isinstance(n, Converted) and n.overflowed for n in tensor.nodes())
    ]


def overflow_note(keys: Collection[str]) -> list[str]:
    return [f"Some values were too large for the new dtype, and are lost: see {some(keys)}."] if keys else []
