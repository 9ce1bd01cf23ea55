"""Where lazy tensors' values come from: a file, a live tensor, or nowhere."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from xframe_ckpt.base import SourceError, SourceFile
from xframe_ckpt.base.storage import Storage
from xframe_ckpt.tensors import blocks, dtypes, kernels
from xframe_ckpt.tensors.backend import Backend, Memory, TakesDLPack
from xframe_ckpt.tensors.blocks import BAND_BYTES, Box
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.lazy import LazyTensor

_LEAVE_OUT = "Save it as an ordinary tensor, or leave it out with a Drop rule."
_PAGE_BYTES = 4096  # the system reads whole pages, so skipping a smaller gap saves nothing


def _slowest_first(shape: Shape, strides: Shape) -> Shape:
    return tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] != 1, -abs(strides[axis]))))


@dataclass(frozen=True, repr=False)
class FileTensor(LazyTensor):
    """A strided view of a file's bytes."""

    storage: Storage
    offset: int  # in bytes
    strides: Shape  # in elements

    @classmethod
    def dense(cls, shape: Shape, dtype: str, storage: Storage, offset: int) -> "FileTensor":
        return cls(shape, dtype, storage, offset, blocks.dense_strides(shape))

    @property
    def order(self) -> Shape:
        return _slowest_first(self.shape, self.strides)

    def narrowed(self, box: Box) -> "FileTensor":
        skipped = sum(span.start * stride for span, stride in zip(box, self.strides))
        offset = self.offset + skipped * dtypes.itemsize(self.dtype)
        return FileTensor(blocks.extent(box), self.dtype, self.storage, offset, self.strides)

    def permuted(self, axes: Shape) -> "FileTensor":
        shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def check(self) -> None:
        self.storage.check()

    def file_extent(self) -> tuple[SourceFile, int] | None:
        if isinstance(self.storage, SourceFile) and blocks.is_dense(self.shape, self.strides):
            return self.storage, self.offset
        return None

    def compute(self, backend: Backend, device: str) -> Any:
        """The bytes go up as they lie in the file, and any transposing is the device's work."""
        self.check()
        as_stored = self.permuted(self.order)
        tensor = backend.from_blocks(as_stored.shape, self.dtype, device, as_stored.fill)
        return backend.permute(tensor, blocks.inverse_permutation(self.order))

    def fill(self, box: Box, out: Array) -> None:
        order = self.order
        view, out = self.narrowed(box).permuted(order), out.transpose(order)
        if out.flags.c_contiguous and blocks.is_dense(view.shape, view.strides):
            self.storage.read_into(blocks.as_bytes(out), view.offset)
            return
        outer, length = blocks.runs(view.shape, view.strides, _PAGE_BYTES // out.itemsize)
        wanted_share = min(1.0, math.prod(view.shape[outer:]) / length)
        box = blocks.whole(view.shape)
        for band in blocks.bands(box, range(out.ndim), int(BAND_BYTES // out.itemsize * wanted_share)):
            view.narrowed(band)._read_runs(blocks.part_of(out, box, band))

    def _read_runs(self, out: Array) -> None:
        outer, length = blocks.runs(self.shape, self.strides, _PAGE_BYTES // out.itemsize)
        run_bytes = length * out.itemsize
        with blocks.scratch((*self.shape[:outer], length), out.dtype) as staged:
            memory, read_into = blocks.as_bytes(staged), self.storage.read_into
            for index, start in enumerate(blocks.offsets(self.shape[:outer], self.strides)):
                read_into(memory[index * run_bytes : (index + 1) * run_bytes], self.offset + start * out.itemsize)
            strides = (*staged.strides[:outer], *(stride * out.itemsize for stride in self.strides[outer:]))
            kernels.copy(out, np.lib.stride_tricks.as_strided(staged, self.shape, strides))


@dataclass(frozen=True, repr=False)
class LiveTensor(LazyTensor):
    """A live tensor. It is read when the expression runs, not when it is built."""

    identity: Hashable
    backend: Backend = field(compare=False)
    tensor: Any = field(compare=False)

    @classmethod
    def of(cls, backend: Backend, tensor: Any) -> "LiveTensor":
        identity = backend.memory(tensor) or id(tensor)
        return cls(backend.shape(tensor), backend.dtype(tensor), identity, backend, tensor)

    @property
    def memory(self) -> Memory | None:
        return self.identity if isinstance(self.identity, Memory) else None

    @property
    def order(self) -> Shape:
        return super().order if self.memory is None else _slowest_first(self.shape, self.memory.strides)

    def check(self) -> None:
        if self.dtype not in dtypes.NAMES:
            raise SourceError(f"it is a {self.dtype} tensor, which xframe_ckpt cannot read. {_LEAVE_OUT}")
        if self.nbytes and self.backend.device(self.tensor) == "meta":
            raise SourceError(
                "it has no values yet: it is a meta, lazy or uninitialised tensor. Load or initialise it."
            )

    @cached_property
    def _host_view(self) -> Array | None:
        return self.backend.host_view(self.tensor)

    def fill(self, box: Box, out: Array) -> None:
        if self._host_view is not None:
            kernels.copy(out, blocks.part_of(self._host_view, blocks.whole(self.shape), box))
            return
        part = self.tensor
        for axis, span in enumerate(box):
            if len(span) != self.shape[axis]:
                part = self.backend.take(part, span, axis)
        kernels.copy(out, self.backend.to_host(part))

    def compute(self, backend: Backend, device: str) -> Any:
        if backend is self.backend and device == backend.device(self.tensor):
            return self.tensor
        if self.memory and device == self.memory.device != "cpu" and isinstance(backend, TakesDLPack):
            bits = self.backend.view(self.tensor, dtypes.same_width_integer(self.dtype))  # DLPack lacks some dtypes
            return backend.view(backend.from_dlpack(bits), self.dtype)
        return super().compute(backend, device)


@dataclass(frozen=True, repr=False)
class Constant(LazyTensor):
    """A tensor full of one whole number: zeros for padding, or a counter that a record remembers."""

    value: int = 0
    identity: object = field(default_factory=object)  # equal values are not a tie

    def fill(self, box: Box, out: Array) -> None:
        out[...] = self.value


@dataclass(frozen=True, repr=False)
class Unreadable(LazyTensor):
    """A tensor that can be named and skipped, but not read: a sparse or quantized one, for instance."""

    cause: str

    def check(self) -> None:
        raise SourceError(f"it is {self.cause}, which xframe_ckpt cannot read. {_LEAVE_OUT}")

    def fill(self, box: Box, out: Array) -> None:
        self.check()


@dataclass(frozen=True, repr=False)
class Unshaped(Unreadable):
    """A lazy module's parameter, which takes its shape from the first value that it is given."""

    identity: int
