"""Where lazy tensors' values come from: a file, a live tensor, or nowhere."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from xframe_ckpt.base import LocalFile, SourceError
from xframe_ckpt.base.storage import Storage
from xframe_ckpt.tensors import blocks, dtypes, kernels
from xframe_ckpt.tensors.backend import Backend, Memory, TakesDLPack
from xframe_ckpt.tensors.blocks import Box, slowest_first
from xframe_ckpt.tensors.device_queue import DeviceQueue
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.scratch import Scratch
from xframe_ckpt.tensors.transfers import Transfer
from xframe_ckpt.tensors.tuning import TUNING

_LEAVE_OUT = "Save it as an ordinary tensor, or leave it out with a Drop rule."


@dataclass(frozen=True, repr=False)
class _Leaf(LazyTensor):
    def lower(self, box: Box, transfer: Transfer) -> int:
        return transfer.read(self, box)

    def read(self, box: Box, out: Array) -> int:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class FileTensor(_Leaf):
    """A strided view of a file's bytes."""

    storage: Storage
    offset: int  # in bytes
    strides: Shape  # in elements

    @classmethod
    def dense(cls, shape: Shape, dtype: str, storage: Storage, offset: int) -> "FileTensor":
        return cls(shape, dtype, storage, offset, blocks.dense_strides(shape))

    @property
    def order(self) -> Shape:
        return slowest_first(self.shape, self.strides)

    def narrowed(self, box: Box) -> "FileTensor":
        skipped = sum(span.start * stride for span, stride in zip(box, self.strides))
        offset = self.offset + skipped * dtypes.itemsize(self.dtype)
        return FileTensor(blocks.extent(box), self.dtype, self.storage, offset, self.strides)

    def permuted(self, axes: Shape) -> "FileTensor":
        shape, strides = tuple([self.shape[axis] for axis in axes]), tuple([self.strides[axis] for axis in axes])
        return FileTensor(shape, self.dtype, self.storage, self.offset, strides)

    def check(self) -> None:
        self.storage.check()

    def file_extent(self) -> tuple[LocalFile, int] | None:
        if isinstance(self.storage, LocalFile) and blocks.is_dense(self.shape, self.strides):
            return self.storage, self.offset
        return None

    def read(self, box: Box, out: Array) -> int:
        if out.nbytes <= TUNING.gap_bytes and (whole := self._read_page()) is not None:
            out[...] = whole if out.shape == self.shape else blocks.part_of(whole, blocks.whole(self.shape), box)
            return 0
        order = self.order
        view, out = self.narrowed(box).permuted(order), out.transpose(order)
        outer, length = blocks.runs(view.shape, view.strides, TUNING.gap_bytes // out.itemsize)
        wanted = math.prod(view.shape[outer:])
        if out.flags.c_contiguous and blocks.is_dense(view.shape[outer:], view.strides[outer:]):
            view._read_runs(out, outer)
            return 0
        box, limit = blocks.whole(view.shape), TUNING.band_bytes // out.itemsize * min(wanted, length) // length
        for band in blocks.bands(box, range(out.ndim), limit):
            view.narrowed(band)._read_through_gaps(blocks.part_of(out, box, band))
        return 0

    def read_small(self) -> tuple[bytes | bytearray, int]:
        return super().read_small() if (whole := self._read_page()) is None else (whole.tobytes(), 0)

    def _read_page(self) -> Array | None:
        """The whole tensor in one read, if it reaches across no more than a page."""
        dtype, strides, span = _in_bytes(self.dtype, self.shape, self.strides)
        if span > TUNING.gap_bytes:
            return None
        self.storage.read_into(memoryview(page := bytearray(span)), self.offset)
        return np.ndarray(self.shape, dtype, page, 0, strides)

    def _read_runs(self, out: Array, outer: int) -> None:
        """One run of the file for each index of the `outer` first axes."""
        if not outer:
            self.storage.read_into(blocks.as_bytes(out), self.offset)
            return
        starts = blocks.offsets(self.offset, self.shape[:outer], [stride * out.itemsize for stride in self.strides])
        self.storage.read_ranges(blocks.as_bytes(out), starts.data)

    def _read_through_gaps(self, out: Array) -> None:
        outer, length = blocks.runs(self.shape, self.strides, TUNING.gap_bytes // out.itemsize)
        with Scratch() as scratch:
            self._read_runs(staged := scratch.array((*self.shape[:outer], length), out.dtype), outer)
            strides = (*staged.strides[:outer], *(stride * out.itemsize for stride in self.strides[outer:]))
            kernels.copy(out, np.ndarray(self.shape, out.dtype, staged, strides=strides))


def one_for_each_file(tensors: Iterable[LazyTensor]) -> Iterable[LazyTensor]:
    """The tensors that need a `check`. Checking one FileTensor checks its whole file, so the others are left out."""
    first: dict[int, LazyTensor] = {}
    for tensor in tensors:
        first.setdefault(id(tensor.storage if isinstance(tensor, FileTensor) else tensor), tensor)
    return first.values()


def check_files_unchanged(tensors: Iterable[LazyTensor]) -> None:
    """Call this after reading. A file that changed meanwhile may have given a mix of old and new values."""
    for leaf in one_for_each_file(node for each in tensors for node in each.nodes() if isinstance(node, FileTensor)):
        leaf.check()


@lru_cache(maxsize=1024)  # a model has few shapes, and many tensors of each
def _in_bytes(dtype: str, shape: Shape, strides: Shape) -> tuple[np.dtype[Any], Shape, int]:
    """A view's storage dtype, its strides in bytes, and how many bytes it reaches across."""
    itemsize, last = dtypes.itemsize(dtype), sum((size - 1) * stride for size, stride in zip(shape, strides))
    return dtypes.storage_dtype(dtype), tuple(stride * itemsize for stride in strides), (last + 1) * itemsize


@dataclass(frozen=True, repr=False)
class LiveTensor(_Leaf):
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
        return super().order if self.memory is None else slowest_first(self.shape, self.memory.strides)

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

    def queues(self) -> list[DeviceQueue]:
        make = getattr(self.backend, "queue", None)  # a backend need not have any
        return [queue] if make and self.memory and (queue := make(self.memory.device)) else []

    def in_host_memory(self, box: Box) -> Array | None:
        return None if self._host_view is None else blocks.part_of(self._host_view, blocks.whole(self.shape), box)

    def read(self, box: Box, out: Array) -> int:
        bits = self.in_host_memory(box)
        kernels.copy(out, self.backend.to_host(self.part_on(self.backend, box)) if bits is None else bits)
        return 0

    def is_on(self, backend: Backend, device: str) -> bool:
        if backend is self.backend:
            return device == backend.device(self.tensor)
        is_dense = self.memory and blocks.is_dense(
            self.shape, tuple(s // dtypes.itemsize(self.dtype) for s in self.memory.strides)
        )
        return (
            bool(is_dense) and device == self.backend.device(self.tensor) != "cpu" and isinstance(backend, TakesDLPack)
        )

    def part_on(self, backend: Any, box: Box) -> Any:
        part = self.tensor
        if backend is not self.backend:  # as integers, because DLPack lacks some dtypes
            part = backend.view(
                backend.from_dlpack(self.backend.view(part, dtypes.same_width_integer(self.dtype))), self.dtype
            )
        for axis, span in enumerate(box):
            if len(span) != self.shape[axis]:
                part = backend.take(part, span, axis)
        return part


@dataclass(frozen=True, repr=False)
class Constant(_Leaf):
    """A tensor full of one whole number: zeros for padding, or a counter that a record remembers."""

    value: int = 0
    identity: object = field(default_factory=object)  # equal values are not a tie

    def read(self, box: Box, out: Array) -> int:
        out[...] = self.value
        return 0


@dataclass(frozen=True, repr=False)
class Unreadable(_Leaf):
    """A tensor that can be named and skipped, but not read: a sparse or quantized one, for instance."""

    cause: str

    def check(self) -> None:
        raise SourceError(f"it is {self.cause}, which xframe_ckpt cannot read. {_LEAVE_OUT}")

    def read(self, box: Box, out: Array) -> int:
        self.check()
        return 0


@dataclass(frozen=True, repr=False)
class Unshaped(Unreadable):
    """A lazy module's parameter, which takes its shape from the first value that it is given."""

    identity: int
