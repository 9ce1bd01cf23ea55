"""Facts about lazy tensors' values, found by streaming them."""

from typing import NamedTuple

import numpy as np
import xxhash

from xframe_ckpt.tensors import blocks, dtypes
from xframe_ckpt.tensors.dtypes import Array
from xframe_ckpt.tensors.executor import stream
from xframe_ckpt.tensors.lazy import LazyTensor


class Gap(NamedTuple):
    """How two tensors differ."""

    values: int
    largest: float


def same_bits(a: LazyTensor, b: LazyTensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return a == b or all(np.array_equal(x.view(np.uint8), y.view(np.uint8)) for x, y in stream(a, b))


def gap(a: LazyTensor, b: LazyTensor, tolerance: float | None = None) -> Gap:
    """Compare tensors of one shape: by their bits, or by value if the dtypes differ or a tolerance is given."""
    values, largest = 0, 0.0
    for x, y in () if a == b else stream(a, b):
        if a.dtype == b.dtype:
            differs = x.view(np.uint8) != y.view(np.uint8)
            if not differs.any():
                continue
            differs = differs.reshape(x.size, -1).any(axis=1)
            x, y = x[differs], y[differs]
        left, right = _widened(x, a.dtype), _widened(y, b.dtype)
        with np.errstate(all="ignore"):
            equal = (left == right) | (np.isnan(left) & np.isnan(right))
            distance = np.where(equal, 0.0, np.nan_to_num(np.abs(left - right), nan=np.inf, posinf=np.inf))
        if dtypes.kind(a.dtype) == dtypes.kind(b.dtype) == "integer":  # a float64 cannot tell large ones apart
            distance = np.maximum(distance, x != y)
        by_bits = a.dtype == b.dtype and tolerance is None
        values += x.size if by_bits else int(np.count_nonzero(distance > (tolerance or 0.0)))
        largest = max(largest, float(distance.max()))
    return Gap(values, largest)


def _widened(bits: Array, dtype: str) -> Array:
    with np.errstate(invalid="ignore"):
        return bits.view(dtypes.to_numpy(dtype)).astype(complex if dtypes.kind(dtype) == "complex" else float)


def count_non_finite(tensor: LazyTensor) -> tuple[int, int]:
    """How many values are NaN, and how many infinite."""
    nans = infinities = 0
    for (bits,) in stream(tensor):
        if dtypes.kind(tensor.dtype) in ("float", "complex"):
            values = bits.view(dtypes.to_numpy(tensor.dtype))
            with np.errstate(invalid="ignore"):
                if not np.isfinite(values).all():
                    nans += int(np.count_nonzero(np.isnan(values)))
                    infinities += int(np.count_nonzero(np.isinf(values)))
    return nans, infinities


def fingerprint(tensor: LazyTensor) -> str:
    """XXH3-128 of the bytes in C order."""
    digest = xxhash.xxh3_128()
    for (bits,) in stream(tensor):
        digest.update(blocks.as_bytes(bits))
    return digest.hexdigest()
