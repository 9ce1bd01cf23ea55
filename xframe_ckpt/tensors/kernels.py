"""The loops that touch host memory: compiled where they can be, and in numpy otherwise. Both give the same bits.

Arrays are in their storage dtypes, and a dtype's name says what their bits mean.
"""

from typing import Literal, NamedTuple

import numpy as np

from xframe_ckpt.base import compiled
from xframe_ckpt.tensors import dtypes
from xframe_ckpt.tensors.blocks import slowest_first
from xframe_ckpt.tensors.dtypes import Array
from xframe_ckpt.tensors.tuning import TUNING

Operation = Literal["add", "subtract", "xor"]
FieldOrder = Literal["low first", "high first", "evens first"]  # of the fields in a word; the last two are for 4 bits

# The numbers that _kernels.c gives them.
_FLOATS = {"float32": 0, "float16": 1, "bfloat16": 2}
_OPERATIONS = {"cast": 0, "add": 1, "subtract": 2}
_FIELD_ORDERS = {"low first": (0, 1), "high first": (1, 0), "evens first": (0, 4, 1, 5, 2, 6, 3, 7)}


def copy(out: Array, source: Array) -> None:
    """`out[...] = source`, for arrays of one dtype that may run along different axes."""
    if compiled.kernels and out.size > TUNING.small_plane and out.itemsize <= 8:
        rows, columns = (slowest_first(array.shape, array.strides)[-1] for array in (source, out))
        is_dense = out.strides[columns] == source.strides[rows] == out.itemsize
        if rows != columns and is_dense and out.shape[rows] * out.shape[columns] > TUNING.small_plane:
            bits, others = f"u{out.itemsize}", [axis for axis in range(out.ndim) if axis not in (rows, columns)]
            out, source = (
                out.view(bits).transpose(*others, rows, columns),
                source.view(bits).transpose(*others, columns, rows),
            )
            for index in np.ndindex(out.shape[:-2]):
                compiled.kernels.transpose(out[index], source[index])
            return
    np.copyto(out, source)


def cast(out: Array, dtype: str, source: Array, source_dtype: str) -> int:
    """Convert the values of a C-contiguous array, as torch does. Returns how many finite ones were too large."""
    if compiled.kernels and dtype in _FLOATS and source_dtype in _FLOATS:
        return _compute("cast", out, dtype, source, source_dtype, source, source_dtype)
    with np.errstate(all="ignore"):
        values = _values(source, source_dtype)
        overflows = _count_overflows(values, dtype) if can_overflow(source_dtype, dtype) else 0
        if dtype == "float8_e4m3fn":  # it has no infinity: saturate, where ml_dtypes would give NaN
            values = np.clip(values, -dtypes.largest(dtype), dtypes.largest(dtype))
        if "float16" in (dtype, source_dtype) and values.dtype == np.float32:  # processors make a NaN quiet here
            values = np.where(np.isnan(values), (values.view(np.uint32) | np.uint32(1 << 22)).view(np.float32), values)
        np.copyto(out.view(dtypes.to_numpy(dtype)), values, casting="unsafe")
    return overflows


def can_overflow(source_dtype: str, dtype: str) -> bool:
    kinds = dtypes.kind(source_dtype), dtypes.kind(dtype)
    if "bool" in kinds or kinds[1] == "integer":
        return "bool" not in kinds
    is_integer = kinds[0] == "integer"
    return dtypes.largest(dtype) < (np.iinfo(source_dtype).max if is_integer else dtypes.largest(source_dtype))


def combine(operation: Operation, out: Array, a: Array, dtype: str, b: Array, b_dtype: str) -> None:
    """`out = a <operation> b`, in `a`'s dtype. All are C-contiguous, and `out` may be `a`."""
    if operation == "xor":
        out, a, b = (array.reshape(-1).view(np.uint8) for array in (out, a, b))
        if compiled.kernels:
            compiled.kernels.xor(out, a, b)
        else:
            np.bitwise_xor(a, b, out=out)
    elif compiled.kernels and dtype in _FLOATS and b_dtype in _FLOATS:
        _compute(operation, out, dtype, a, dtype, b, b_dtype)
    else:
        wide = dtypes.accumulator(dtype, b_dtype)
        with np.errstate(all="ignore"):
            result, right = _values(a, dtype).astype(wide), _values(b, b_dtype).astype(wide, copy=False)
            getattr(np, operation)(result, right, out=result)
        if wide == "float32":
            result[np.isnan(result)] = np.nan  # processors differ on a NaN's bits
        cast(out, dtype, result, wide)


def field_places(count: int, order: FieldOrder) -> Array:
    """For each of the values in a row of words, the number of its field, counting from the lowest bits."""
    places, within = np.arange(count), np.array(_FIELD_ORDERS[order])
    return np.asarray(places - places % len(within) + within[places % len(within)])


def unpack(out: Array, words: Array, bits: int, order: FieldOrder) -> None:
    """Give each field of `bits` bits a byte of its own, along the last axis. Both are C-contiguous."""
    packed = words.view(np.uint8)
    if bits == 4 and compiled.kernels:
        compiled.kernels.unpack(out, packed, list(_FIELD_ORDERS).index(order))
        return
    first, shift = np.divmod(field_places(out.shape[-1], order) * bits, 8)
    fields = packed.take(first, -1) >> shift.astype(np.uint8)
    if 8 % bits:  # a field may go on in the next byte
        fields |= packed.take(first + 1, -1, mode="clip") << (7 - shift).astype(np.uint8) << 1
    np.bitwise_and(fields, (1 << bits) - 1, out=out)


def pack(out: Array, fields: Array, bits: int, order: FieldOrder) -> None:
    """The inverse of `unpack`. Any bits that are left over are zeros."""
    packed = out.view(np.uint8)
    spread = np.zeros((*fields.shape[:-1], -(-packed.shape[-1] * 8 // bits), bits), np.uint8)
    spread[..., field_places(fields.shape[-1], order), :] = fields[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    packed[...] = np.packbits(spread.reshape(*fields.shape[:-1], -1), -1, "little")[..., : packed.shape[-1]]


class Groups(NamedTuple):
    """Which of a row's scales each column has: `(skipped + column) // block`, unless `listed` says."""

    block: int = 1
    skipped: int = 0
    listed: Array | None = None

    def of_columns(self, count: int) -> Array:
        return (self.skipped + np.arange(count)) // self.block if self.listed is None else self.listed


def dequantize(out: Array, dtype: str, codes: Array, table: Array, scales: Array, zeros: Array, groups: Groups) -> int:
    """`(table[codes] - zeros) * scales` in float32, rounded once. Returns how many values were too large."""
    if compiled.kernels:
        grids = (np.require(grid, requirements=["C", "A"]) for grid in (table, scales, zeros))
        listed = b"" if groups.listed is None else groups.listed.astype(np.int32)
        sizes = codes.shape[-1], groups.block, groups.skipped
        limit = dtypes.overflows_above(dtype)
        return int(compiled.kernels.dequantize(out, _FLOATS[dtype], codes, *grids, listed, *sizes, limit))
    own = groups.of_columns(codes.shape[-1])
    with np.errstate(all="ignore"):
        return cast(out, dtype, (table[codes] - zeros.take(own, -1)) * scales.take(own, -1), "float32")


def _compute(operation: str, out: Array, dtype: str, a: Array, a_dtype: str, b: Array, b_dtype: str) -> int:
    arguments = out, _FLOATS[dtype], a, _FLOATS[a_dtype], b, _FLOATS[b_dtype]
    return int(compiled.kernels.compute(_OPERATIONS[operation], *arguments, dtypes.overflows_above(dtype)))


def _values(bits: Array, dtype: str) -> Array:
    """A narrow float becomes float32, which is exact, because the narrow types have no casts between them."""
    values = bits.view(dtypes.to_numpy(dtype))
    return values.astype(np.float32) if dtypes.kind(dtype) == "float" and bits.itemsize < 4 else values


def _count_overflows(values: Array, dtype: str) -> int:
    if values.dtype.kind == "c":
        parts = (values.real, values.imag) if dtypes.kind(dtype) == "complex" else (values.real,)
        return sum(_count_overflows(part, dtype) for part in parts)
    if dtypes.kind(dtype) != "integer":
        limit = dtypes.overflows_above(dtype)
        return int(np.count_nonzero(np.isfinite(values) & ((values > limit) | (values < -limit))))
    limits = np.iinfo(dtypes.storage_dtype(dtype))
    if values.dtype.kind == "f":  # no integer stands for a NaN or an infinity either
        return int(np.count_nonzero(~((np.trunc(values) >= float(limits.min)) & (values < float(limits.max + 1)))))
    if not values.size or (limits.min <= int(values.min()) and int(values.max()) <= limits.max):
        return 0
    return int(np.count_nonzero((values < limits.min) | (values > limits.max)))
