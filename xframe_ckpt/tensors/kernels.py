"""The loops that touch host memory. Arrays are in their storage dtypes; a dtype name says what their bits mean."""

from functools import cache
from typing import Literal

import numpy as np

from xframe_ckpt.tensors import bfloat16, dtypes
from xframe_ckpt.tensors.blocks import cut, part_of, scratch, whole
from xframe_ckpt.tensors.dtypes import Array

Operation = Literal["add", "subtract", "xor"]

_HALF_VALUES = 1 << 16
_TILE = 512
_ROW_PADDING_BYTES = 32
_SMALL_PLANE = 128 * 128


def copy(out: Array, source: Array) -> None:
    """`out[...] = source`, in tiles where the two run along different axes."""
    if out.size <= _SMALL_PLANE:
        np.copyto(out, source)
        return
    rows, columns = _fastest_axis(out), _fastest_axis(source)
    if rows == columns or out.shape[rows] * out.shape[columns] <= _SMALL_PLANE:
        np.copyto(out, source)
        return
    out, source = (np.moveaxis(array, (rows, columns), (-2, -1)) for array in (out, source))
    box = whole(out.shape)
    # Rows a power of two apart evict each other from the cache; the padded tile's rows do not.
    with scratch((_TILE, _TILE + _ROW_PADDING_BYTES // out.itemsize), out.dtype) as padded:
        for tile in cut(box, [1] * (out.ndim - 2) + [_TILE, _TILE]):
            staged = padded[: len(tile[-2]), : len(tile[-1])]
            np.copyto(staged, part_of(source, box, tile))
            np.copyto(part_of(out, box, tile), staged)


def _fastest_axis(array: Array) -> int:
    return min(range(array.ndim), key=lambda axis: (array.shape[axis] == 1, abs(array.strides[axis])))


def cast(out: Array, dtype: str, source: Array, source_dtype: str) -> int:
    """Convert the values, as torch does. Returns how many finite ones were too large for `dtype`."""
    if (source_dtype, dtype) == ("bfloat16", "float32"):
        bfloat16.widen(out, source)
        return 0
    if source_dtype in ("float16", "bfloat16") and dtypes.kind(dtype) == "float" and source.size > _HALF_VALUES:
        (table, in_range), bits = _cast_table(source_dtype, dtype), source.view(np.uint16)
        if (bits & 0x7FFF).max() < in_range:
            np.take(table, bits, out=out, mode="wrap")
            return 0
    overflows = 0
    with np.errstate(all="ignore"):
        # The narrow types have no casts between them.
        values = _values(source, source_dtype, widened=dtype != "float32")
        if values.size and dtypes.kind(source_dtype) == dtypes.kind(dtype):
            overflows = _count_overflows(values, source_dtype, dtype)
        if dtype == "float8_e4m3fn":  # it has no infinity: saturate, where ml_dtypes would give NaN
            values = np.clip(values, -dtypes.largest(dtype), dtypes.largest(dtype))
        if dtype == "bfloat16" and values.dtype == np.float32:
            bfloat16.narrow(out, values)
        else:
            np.copyto(out.view(dtypes.to_numpy(dtype)), values, casting="unsafe")
    return overflows


@cache
def _cast_table(source_dtype: str, dtype: str) -> tuple[Array, int]:
    """Every half-precision value's cast, and how many magnitudes fit. A look-up beats numpy's float16 loops."""
    every = np.arange(_HALF_VALUES, dtype=np.uint16).view(dtypes.storage_dtype(source_dtype))
    table = np.empty(_HALF_VALUES, dtypes.storage_dtype(dtype))
    cast(table, dtype, every, source_dtype)
    with np.errstate(invalid="ignore"):
        magnitudes = _values(every[: _HALF_VALUES // 2], source_dtype, widened=True)
        return table, int(np.count_nonzero(magnitudes <= dtypes.largest(dtype)))


def _values(bits: Array, dtype: str, *, widened: bool) -> Array:
    """bfloat16 always, and with `widened` any narrow float, as float32, which is exact."""
    if dtype == "bfloat16":
        return bfloat16.widen(np.empty(bits.shape, np.float32), bits)
    values = bits.view(dtypes.to_numpy(dtype))
    return values.astype(np.float32) if widened and dtypes.kind(dtype) == "float" and bits.itemsize < 4 else values


def _count_overflows(values: Array, source_dtype: str, dtype: str) -> int:
    if dtypes.kind(dtype) == "integer":
        limits = np.iinfo(dtypes.storage_dtype(dtype))
        if limits.min <= int(values.min()) and int(values.max()) <= limits.max:
            return 0
        return int(np.count_nonzero((values < limits.min) | (values > limits.max)))
    limit = dtypes.largest(dtype)
    if limit >= dtypes.largest(source_dtype) or (-limit <= values.min() and values.max() <= limit):
        return 0
    return int(np.count_nonzero(np.isfinite(values) & (np.abs(values) > limit)))


def combine(operation: Operation, a: Array, dtype: str, b: Array, b_dtype: str) -> None:
    """`a = a <operation> b`, in place. Both are C-contiguous."""
    a, b = a.reshape(-1), b.reshape(-1)
    if operation == "xor":
        np.bitwise_xor(a.view(np.uint8), b.view(np.uint8), out=a.view(np.uint8))
        return
    function = np.add if operation == "add" else np.subtract
    wide = dtypes.accumulator(dtype, b_dtype)
    with np.errstate(all="ignore"):
        if dtype == b_dtype == "bfloat16" and a.size % 2 == 0:
            bfloat16.combine(function, a, b)
        elif dtype == b_dtype == a.dtype.name:  # numpy's own loops widen and round once
            function(a, b, out=a)
        else:
            left, right = (_values(x, name, widened=False).astype(wide) for x, name in ((a, dtype), (b, b_dtype)))
            cast(a, dtype, function(left, right, out=left), wide)
