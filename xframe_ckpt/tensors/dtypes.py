"""Dtypes by name. In host memory each travels in a *storage dtype*: a numpy dtype of the same width.

bfloat16 and float8 travel as integers, so that moving them needs no ml_dtypes, which is slow to import.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xframe_ckpt.base import CheckpointError, check_choice

Array = NDArray[Any]
Shape = tuple[int, ...]


class _DType(NamedTuple):
    kind: str
    storage_dtype: np.dtype[Any]
    largest: float = math.inf
    last_step: float = 0.0  # the gap between its two largest values


_DTYPES = {
    "bool": _DType("bool", np.dtype("bool")),
    **{
        f"{sign}int{bits}": _DType("integer", np.dtype(f"{sign}int{bits}"))
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
    "float8_e4m3fn": _DType("float", np.dtype("uint8"), 448.0, 32.0),
    "float8_e4m3fnuz": _DType("float", np.dtype("uint8"), 240.0, 16.0),
    "float8_e5m2": _DType("float", np.dtype("uint8"), 57344.0, 8192.0),
    "float8_e5m2fnuz": _DType("float", np.dtype("uint8"), 57344.0, 8192.0),
    "float8_e8m0fnu": _DType("float", np.dtype("uint8"), 2.0**127),
    "float16": _DType("float", np.dtype("float16"), 65504.0, 32.0),
    "bfloat16": _DType("float", np.dtype("uint16"), 3.3895313892515355e38, 2.0**120),
    "float32": _DType("float", np.dtype("float32"), 3.4028234663852886e38),
    "float64": _DType("float", np.dtype("float64")),
    "complex64": _DType("complex", np.dtype("complex64"), 3.4028234663852886e38),
    "complex128": _DType("complex", np.dtype("complex128")),
}
SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}

NAMES = tuple(_DTYPES)


def spelled(dtype: object) -> str:
    """Our name for a dtype that a user gave as a string, or as numpy's, torch's or Paddle's object."""
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        dtype = np.dtype(dtype)
    # Paddle prints its uint16 as bfloat16, so `name` is more reliable than `str`.
    name = str(getattr(dtype, "name", dtype)).lower().rpartition(".")[2]
    return SHORT_NAMES.get(name, name)


def parse(dtype: object) -> str:
    check_choice("dtype", spelled(dtype), NAMES)
    return spelled(dtype)


def kind(dtype: str) -> str:
    """One of "bool", "integer", "float", "complex", or "other" for what we can name but not read."""
    return _DTYPES[dtype].kind if dtype in _DTYPES else "other"


def _known(dtype: str) -> _DType:
    if dtype not in _DTYPES:
        raise CheckpointError(f"Tensors of dtype {dtype} are not supported. Leave them out with a Drop rule.")
    return _DTYPES[dtype]


def storage_dtype(dtype: str) -> np.dtype[Any]:
    return _known(dtype).storage_dtype


def itemsize(dtype: str) -> int:
    """0 for a dtype that we cannot read, so that such a tensor can still be listed."""
    return _DTYPES[dtype].storage_dtype.itemsize if dtype in _DTYPES else 0


def largest(dtype: str) -> float:
    return _known(dtype).largest


def overflows_above(dtype: str) -> float:
    """A value a little above the largest is only rounded, like any other."""
    known = _known(dtype)
    halfway = np.float32(known.largest + known.last_step / 2)
    return float(np.nextafter(halfway, np.float32(0))) if known.last_step else known.largest


def to_numpy(dtype: str) -> np.dtype[Any]:
    """The numpy dtype that gives the right values, from ml_dtypes where numpy has none."""
    if dtype == "bfloat16" or dtype.startswith("float8"):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, dtype)
        return np.dtype(scalar)
    return storage_dtype(dtype)


def accumulator(a: str, b: str) -> str:
    """The dtype in which to add `b` to `a`: at least float32 for floats, so that a sum is rounded once."""
    if "bool" in (a, b) or kind(a) != kind(b):
        raise CheckpointError(f"There is no arithmetic between {a} and {b} tensors.")
    if kind(a) == "integer":
        return a
    return max("float32" if kind(a) == "float" else "complex64", a, b, key=itemsize)


def same_width_integer(dtype: str) -> str:
    """The integer dtype that every backend has for these bits. complex128 takes two of them."""
    return f"int{8 * min(itemsize(dtype), 8)}"
