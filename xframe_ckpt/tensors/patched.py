"""A tensor after any number of changes. They are applied in a loop, so a chain of any length needs no recursion."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xframe_ckpt.base.errors import DamagedError
from xframe_ckpt.tensors import blocks, dtypes, frames, kernels
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.scratch import Scratch
from xframe_ckpt.tensors.transfers import Transfer
from xframe_ckpt.tensors.tuning import TUNING


class Operand(NamedTuple):
    """A change that works element by element."""

    tensor: LazyTensor
    operation: kernels.Operation

    def apply(self, values: Array, dtype: str, box: Box) -> None:
        with Scratch() as scratch:
            self.tensor.read(box, own := scratch.array(values.shape, dtypes.storage_dtype(self.tensor.dtype)))
            kernels.combine(self.operation, values, values, dtype, own, self.tensor.dtype)


@dataclass(frozen=True)
class Frames:
    """A compact diff of one tensor: a frame for each block of `block_shape`, in C order."""

    tensor: LazyTensor  # uint8
    lengths: tuple[int, ...]
    shape: Shape
    block_shape: Shape
    label: str

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate(self.lengths, initial=0))

    def frame(self, box: Box, most: int | None = None) -> bytearray:
        index = 0
        for span, size, step in zip(box, self.shape, self.block_shape):
            index = index * -(-size // step) + span.start // step
        span = range(self._starts[index], self._starts[index + 1])[:most]
        data = bytearray(len(span))
        if data:
            self.tensor.read((span,), np.frombuffer(data, np.uint8))
        return data

    def apply(self, values: Array, dtype: str, box: Box) -> None:
        try:
            frames.apply(values, self.frame(box), dtype)
        except DamagedError as error:
            raise DamagedError(f"{self.label} is damaged: {error}.") from None


@dataclass(frozen=True, repr=False, eq=False)
class Patched(LazyTensor):
    previous: LazyTensor
    change: Operand | Frames
    block_shape: Shape | None  # of its frames, if it has any: only whole blocks can be computed
    digest: int

    @classmethod
    def of(cls, previous: LazyTensor, change: Operand | Frames) -> Patched:
        block_shape = previous.block_shape if isinstance(previous, Patched) else None
        block_shape = change.block_shape if isinstance(change, Frames) else block_shape
        return cls(previous.shape, previous.dtype, previous, change, block_shape, hash((previous, change)))

    @cached_property
    def _unwound(self) -> tuple[LazyTensor, list[Operand | Frames]]:
        """Where the loop starts, and its changes in order."""
        base, changes = self.previous, [self.change]
        while isinstance(base, Patched) and base.block_shape in (None, self.block_shape):
            changes.append(base.change)
            base = base.previous
        return base, changes[::-1]

    def __hash__(self) -> int:
        return self.digest

    def __eq__(self, other: object) -> bool:
        own: object = self
        while own is not other and isinstance(own, Patched):
            if not (isinstance(other, Patched) and (own.digest, own.change) == (other.digest, other.change)):
                return False
            own, other = own.previous, other.previous
        return own is other or own == other

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        base, changes = self._unwound
        return base, *(change.tensor for change in changes)

    @property
    def order(self) -> Shape:
        return tuple(range(self.ndim))

    def lower(self, box: Box, transfer: Transfer) -> int:
        return transfer.read(self, box)

    def read(self, box: Box, out: Array) -> int:
        base, changes = self._unwound
        for block in self._blocks(box):
            shared = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, block))
            part = blocks.part_of(out, box, shared)
            with Scratch() as scratch:
                is_direct = shared == block and part.flags.c_contiguous
                values = part if is_direct else scratch.array(blocks.extent(block), out.dtype)
                base.read(block, values)
                for change in changes:
                    change.apply(values, self.dtype, block)
                if not is_direct:
                    kernels.copy(part, blocks.part_of(values, block, shared))
        return 0

    def _blocks(self, box: Box) -> Iterator[Box]:
        if self.block_shape is None or not math.prod(map(len, box)):
            return blocks.bands(box, self.order, TUNING.band_bytes // dtypes.itemsize(self.dtype))
        around = tuple(
            range(span.start - span.start % step, min(span.stop - span.stop % -step, size))
            for span, step, size in zip(box, self.block_shape, self.shape)
        )
        return blocks.cut(around, self.block_shape)


def has_frames(tensor: LazyTensor) -> bool:
    return any(isinstance(node, Patched) and node.block_shape is not None for node in tensor.nodes())
