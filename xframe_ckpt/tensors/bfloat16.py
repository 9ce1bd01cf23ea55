"""bfloat16 as the high half of a float32. ml_dtypes is no faster, and importing it takes as long as most jobs."""

import numpy as np

from xframe_ckpt.tensors.blocks import BAND_BYTES, scratch
from xframe_ckpt.tensors.dtypes import Array

_WORD = np.dtype(np.uint32)
# As words, because numpy 1 widens a 0-d array that meets a Python integer.
_ONE, _HALF_WIDTH, _UNDER_HALF, _HIGH_HALF = np.array([1, 16, 0x7FFF, 0xFFFF0000], _WORD)
_SIGN, _QUIET_NAN = 0x8000, 0x7FC0


def widen(out: Array, bits: Array) -> Array:
    """Fill the float32 `out`, and return it."""
    words = out.view(_WORD)
    np.copyto(words, bits)
    words <<= _HALF_WIDTH
    return out


def narrow(out: Array, values: Array) -> None:
    """Round float32 `values` to nearest even, into the uint16 `out`."""
    rounded = np.empty(values.shape, _WORD)
    _round(rounded, values.view(_WORD))
    rounded >>= _HALF_WIDTH
    np.copyto(out, rounded, casting="unsafe")
    if values.size and np.isnan(values.max()):  # whose low bits may have carried into an infinity or a zero
        np.copyto(out, np.where(np.signbit(values), _SIGN | _QUIET_NAN, _QUIET_NAN), "unsafe", np.isnan(values))


def combine(function: np.ufunc, a: Array, b: Array) -> None:
    """`a = function(a, b)` in float32, rounded once. Both are flat, and of an even length.

    Two values make a word, and each half is a float32 once the other is cleared, so nothing needs widening.
    A NaN that comes of such values has no low bits, so it survives the rounding.
    """
    step = BAND_BYTES // 4
    for start in range(0, a.size, step):
        ours, theirs = (side[start : start + step].view(_WORD) for side in (a, b))
        with scratch((2, ours.size), _WORD) as (low, high), scratch(ours.shape, _WORD) as exact:
            for result, clear, operand in ((low, np.left_shift, _HALF_WIDTH), (high, np.bitwise_and, _HIGH_HALF)):
                left, right = clear(ours, operand, out=exact), clear(theirs, operand, out=result)
                function(left.view(np.float32), right.view(np.float32), out=exact.view(np.float32))
                _round(result, exact)
            low >>= _HALF_WIDTH
            high &= _HIGH_HALF
            np.bitwise_or(low, high, out=ours)


def _round(out: Array, words: Array) -> None:
    """Leave the nearest even bfloat16 in the high half of `out`."""
    np.right_shift(words, _HALF_WIDTH, out=out)
    out &= _ONE
    out += _UNDER_HALF
    out += words
