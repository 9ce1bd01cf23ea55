"""Weighted sums of lazy tensors, kept in at least float32 until they are rounded."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from xframe_ckpt.tensors import dtypes
from xframe_ckpt.tensors.arithmetic import Combined, Converted
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dequantized import Scaled
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.transfers import Transfer


@dataclass(frozen=True, repr=False)
class _Rounded(Converted):
    def unrounded(self) -> LazyTensor:
        return self.operands[0]

    def lower(self, box: Box, transfer: Transfer) -> int:
        direct = self.operands[0].computed_as(self.dtype)
        return direct.lower(box, transfer) if direct else super().lower(box, transfer)


@dataclass(frozen=True, repr=False)
class _RoundedSum(Combined):
    def unrounded(self) -> LazyTensor:
        base, change = self.operands
        return LAZY.add(recast(base, "float32"), LAZY.cast(change, "float32"))


def rounded(exact: LazyTensor, dtype: str) -> LazyTensor:
    """A result in its default dtype. If the user asks for another, `recast` skips this rounding."""
    can_be_skipped = exact.dtype == "float32" and dtype in ("float16", "bfloat16")
    return _Rounded(exact.shape, dtype, (exact,)) if can_be_skipped else LAZY.cast(exact, dtype)


def plus(base: LazyTensor, change: LazyTensor) -> LazyTensor:
    """The sum in the base's dtype. `recast` can skip its rounding, which could erase a small change."""
    total = LAZY.add(base, change)
    if base.dtype not in ("float16", "bfloat16"):
        return total
    if isinstance(total, Combined):  # which a live model can take in place
        return _RoundedSum(total.shape, total.dtype, total.operands, total.operation)
    return rounded(LAZY.add(recast(base, "float32"), LAZY.cast(change, "float32")), base.dtype)


def recast(tensor: LazyTensor, dtype: str) -> LazyTensor:
    """The cast that a user or a model asks for. A sum is rounded only once, to `dtype`."""
    return tensor if dtype == tensor.dtype else LAZY.cast(tensor.unrounded() or tensor, dtype)


def widened(tensor: LazyTensor) -> LazyTensor:
    is_integer = dtypes.kind(tensor.dtype) == "integer"
    return LAZY.cast(tensor, "float64" if is_integer else dtypes.accumulator(tensor.dtype, tensor.dtype))


def times(tensor: LazyTensor, factor: float) -> LazyTensor:
    if factor == 1:
        return tensor
    wide = widened(tensor)
    return Scaled(wide.shape, wide.dtype, wide, _number(factor, wide.ndim, wide.dtype))


def over(tensor: LazyTensor, divisor: float) -> LazyTensor:
    wide = widened(tensor)
    return Scaled(wide.shape, wide.dtype, wide, _number(divisor, wide.ndim, wide.dtype), "divide")


@lru_cache(maxsize=1024)  # so that the sums of tied tensors are equal, and stay tied
def _number(value: float, ndim: int, dtype: str) -> LazyTensor:
    return LAZY.from_host(np.full((1,) * ndim, value, dtype), dtype)
