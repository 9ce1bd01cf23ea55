"""One frame of a compact diff: how a block of a tensor differs from its base, compressed.

A frame is one zstd frame. It holds the byte planes of the differences, or, if few values changed, first the planes of
the gaps between those values and then their differences. Its inflated size tells which. An empty frame changes nothing.
"""

from typing import Any

import numpy as np

from xframe_ckpt.base import compiled
from xframe_ckpt.base.errors import DamagedError
from xframe_ckpt.tensors import blocks, dtypes
from xframe_ckpt.tensors.dtypes import Array
from xframe_ckpt.tensors.scratch import Scratch

_GAP = np.dtype("<u4")
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}  # ml_dtypes knows, but is slow to import
_SPARSE_RATIO = 8  # gaps are stored when fewer than one value in this many changed
_OWN_BLOCK = 1024  # a group of this many values is worth a Huffman table of its own
# Differences have almost no repeats, and a match that is found by chance costs more than its bytes would.
_SETTINGS = {"min_match": 7, "hash_log": 6, "write_content_size": 1}


def _zstd() -> Any:
    import zstandard  # when it is first needed, since every command imports this module

    return zstandard


def encode(base: Array, tuned: Array, dtype: str) -> bytes:
    """The arrays are C-contiguous."""
    base, tuned, parts = _words(base), _words(tuned), list[Array]()
    is_changed = base != tuned
    if not (changed := np.count_nonzero(is_changed)):
        return b""
    if changed * _SPARSE_RATIO < base.size:
        places = np.flatnonzero(is_changed)
        base, tuned = base[places], tuned[places]
        parts += map(np.ascontiguousarray, _planes((np.diff(places, prepend=-1) - 1).astype(_GAP)))
    with Scratch() as scratch:
        planes = scratch.array((base.itemsize, base.size), np.dtype("u1"))
        counts = differences(planes, tuned, base, _mantissa_bits(dtype))
        edges = np.cumsum(counts)[counts >= _OWN_BLOCK]
        parts += [part for plane in planes for part in np.split(plane, edges)]
        zstandard = _zstd()
        settings = zstandard.ZstdCompressionParameters.from_level(1, **_SETTINGS)
        writer = zstandard.ZstdCompressor(compression_params=settings).compressobj(sum(map(len, parts)))
        done = [writer.compress(part.data) + writer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for part in parts]
        return b"".join([*done, writer.flush()])


def changed_count(frame: bytes | bytearray, count: int, width: int) -> int:
    """How many of a block's `count` values the frame has differences for, going by its header alone."""
    try:
        size: int = _zstd().frame_content_size(frame)
    except _zstd().ZstdError:
        raise DamagedError("a frame is not in zstd's format") from None
    if size == count * width:
        return count
    changed, rest = divmod(size, _GAP.itemsize + width)
    if rest or not 0 < changed * _SPARSE_RATIO < count:
        raise DamagedError(f"a frame inflates to a size that does not fit its {count * width:,} bytes")
    return changed


def apply(values: Array, frame: bytes | bytearray, dtype: str) -> None:
    """Turn the base's block, which is C-contiguous, into the tuned one."""
    if not frame:
        return
    words = _words(values)
    changed = changed_count(frame, words.size, words.itemsize)
    try:
        data = np.frombuffer(_zstd().ZstdDecompressor().decompress(frame), np.uint8)  # to its header's size at most
    except _zstd().ZstdError as error:
        raise DamagedError(f"a frame does not inflate ({error})") from None
    planes = data[-changed * words.itemsize :].reshape(-1, changed)
    if changed == words.size:
        add_differences(words, planes, _mantissa_bits(dtype))
        return
    gaps = _from_planes(data[: changed * _GAP.itemsize].reshape(-1, changed))
    places = np.cumsum(gaps, dtype=np.int64) + np.arange(changed)
    if places[-1] >= words.size:
        raise DamagedError("a frame changes values beyond its end")
    add_differences(picked := words[places], planes, _mantissa_bits(dtype))
    words[places] = picked


def differences(planes: Array, tuned: Array, base: Array, mantissa_bits: int) -> Array:
    """Fill `planes` with how many representable values apart each pair is. Returns the size of each group.

    A change of a given size is many steps among small values and few among large ones. So the differences are grouped
    by the base's exponent, and each group gets a code that suits it.
    """
    if compiled.kernels:
        counts = np.zeros(256, np.int64)
        with Scratch() as scratch:
            work = scratch.array(base.shape, base.dtype)
            compiled.kernels.differences(planes, work, tuned, base, base.itemsize, mantissa_bits, counts)
        return counts
    groups, steps = _groups(base, mantissa_bits), _ordered(tuned) - _ordered(base)
    planes[...] = _planes((steps << 1 ^ _sign_spread(steps))[_sort_order(groups)])  # the sign goes lowest
    return np.bincount(groups, minlength=256)


def add_differences(values: Array, planes: Array, mantissa_bits: int) -> None:
    """The inverse of `differences`, in place."""
    if compiled.kernels:
        with Scratch() as scratch:
            work = scratch.array(values.shape, values.dtype)
            compiled.kernels.add_differences(values, work, planes, values.itemsize, mantissa_bits)
        return
    codes = np.empty_like(values)
    codes[_sort_order(_groups(values, mantissa_bits))] = _from_planes(planes)
    values[...] = _ordered(_ordered(values) + (codes >> 1 ^ -(codes & 1)))


def _words(array: Array) -> Array:
    return np.frombuffer(blocks.as_bytes(array), f"<u{array.itemsize}")


def _mantissa_bits(dtype: str) -> int:
    """Anything but a float is all mantissa, and so makes one group."""
    if dtype.startswith("float8"):  # as in float8_e4m3fn
        return int(dtype.partition("m")[2][0])
    return _MANTISSA_BITS.get(dtype, 8 * dtypes.itemsize(dtype) - 1)


def _groups(words: Array, mantissa_bits: int) -> Array:
    return (words << 1 >> 1 >> mantissa_bits).astype(np.uint8)


def _sort_order(groups: Array) -> Array:
    """The indices by group, then by their remainder modulo 4, which lets the compiled loop work on four at once."""
    return np.argsort(
        groups.astype(np.uint16) * 4 + np.resize(np.arange(4, dtype=np.uint16), groups.size), kind="stable"
    )


def _sign_spread(words: Array) -> Array:
    return np.asarray(-(words >> 8 * words.itemsize - 1))


def _ordered(words: Array) -> Array:
    """A float's bits as an integer that has the float's order. It is its own inverse."""
    return np.asarray(words ^ _sign_spread(words) >> 1)


def _planes(words: Array) -> Array:
    return words.view(np.uint8).reshape(-1, words.itemsize).T


def _from_planes(planes: Array) -> Array:
    return np.ascontiguousarray(planes.T).view(f"<u{len(planes)}").reshape(-1)
