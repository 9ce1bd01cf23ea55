"""Working memory that each thread reuses. Fresh memory costs a page fault every 4 KiB, more than filling it does."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from xframe_ckpt.tensors.blocks import laid_out
from xframe_ckpt.tensors.dtypes import Array, Shape

_SMALL_BYTES = 32 << 10  # malloc reuses these by itself


class _Pool(threading.local):
    def __init__(self) -> None:
        self.free: dict[int, list[Array]] = {}  # by size, which is a power of two


_pool = _Pool()


class Scratch:
    """Lends uninitialised arrays until its `with` block ends."""

    def __enter__(self) -> "Scratch":
        self._lent: list[Array] = []
        return self

    def array(self, shape: Shape, dtype: np.dtype[Any], order: Sequence[int] | None = None) -> Array:
        """`order` lists its axes from the slowest to the fastest."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes <= _SMALL_BYTES:
            return laid_out(np.empty(nbytes, np.uint8), shape, dtype, order)
        size = 1 << (nbytes - 1).bit_length()
        free = _pool.free.get(size)
        self._lent.append(buffer := free.pop() if free else np.empty(size, np.uint8))
        return laid_out(buffer[:nbytes], shape, dtype, order)

    def __exit__(self, *error: object) -> None:
        for buffer in self._lent:
            _pool.free.setdefault(buffer.size, []).append(buffer)


def release() -> None:
    _pool.free.clear()
