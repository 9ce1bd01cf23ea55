"""Weighted sums of lazy tensors, kept in at least float32 until they are rounded."""

from functools import lru_cache

import numpy as np

from xframe_ckpt.tensors import dtypes
from xframe_ckpt.tensors.dequantized import Scaled
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY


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
