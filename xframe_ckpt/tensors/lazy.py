"""The base of all lazy tensors: a shape, a dtype and two ways to get the values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from xframe_ckpt.base import SourceFile
from xframe_ckpt.tensors import dtypes, executor
from xframe_ckpt.tensors.backend import Backend
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Array, Shape


@dataclass(frozen=True, repr=False)
class LazyTensor:
    """A tensor whose values are read only when they are needed.

    Users see `shape`, `dtype`, `nbytes`, `numpy()` and `to()`. Two lazy tensors are equal when they are
    the same expression over the same bytes, which is how ties are known.
    """

    shape: Shape
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)

    def numpy(self) -> Array:
        """Read the values into a new array. bfloat16 and float8 come as ml_dtypes' types."""
        return self.bits().view(dtypes.to_numpy(self.dtype))

    def to(self, framework: str, device: str | None = None) -> Any:
        """Read the values into a new "torch", "paddle" or "numpy" tensor, by default on the CPU."""
        from xframe_ckpt.tensors.lookup import backend_named  # the look-up knows this class

        return backend_named(framework).from_host(self.bits(), self.dtype, device and str(device))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<lazy {self.dtype} {list(self.shape)}>"

    def bits(self) -> Array:
        self.check()
        out = np.empty(self.shape, dtypes.storage_dtype(self.dtype))
        executor.fill_arrays([(self, out)])
        return out

    def nodes(self) -> Iterator[LazyTensor]:
        """This expression and everything under it."""
        yield self
        for child in self.inputs:
            yield from child.nodes()

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return ()

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest where the bytes come from: the cheap order to read in."""
        return self.inputs[0].order if self.inputs else tuple(range(self.ndim))

    def check(self) -> None:
        """Raise now whatever reading would raise later."""
        for child in self.inputs:
            child.check()

    def file_extent(self) -> tuple[SourceFile, int] | None:
        """The file and offset at which the values already lie in C order, if they do."""
        return None

    def fill(self, box: Box, out: Array) -> None:
        """Write the bits of `box`, which is not empty, into `out`, which may have any strides."""
        raise NotImplementedError

    def compute(self, backend: Backend, device: str) -> Any:
        """The whole value, worked out with `backend` on `device`. May be a view of a live input."""
        return backend.from_host(self.bits(), self.dtype, device)
