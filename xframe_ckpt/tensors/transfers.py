"""Lowering an expression to transfers: plain data that says what to read, and what to do with it, for one block.

Each node's `lower` adds its own steps. `host` and `devices` run them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from xframe_ckpt.tensors import blocks, dtypes
from xframe_ckpt.tensors.blocks import Box

if TYPE_CHECKING:
    from xframe_ckpt.tensors.lazy import LazyTensor


class Read(NamedTuple):
    tensor: LazyTensor
    box: Box
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(map(len, self.box)) * dtypes.itemsize(self.dtype)


class Step(NamedTuple):
    operation: str  # a method of `Backend`, or else one that only the host has
    inputs: tuple[int, ...]  # the places of earlier reads and steps
    dtype: str  # the result's
    arguments: tuple[Any, ...]


class Transfer:
    """The last step's result is the values of `box`."""

    __slots__ = ("box", "on_device", "steps")

    def __init__(self, tensor: LazyTensor, box: Box, on_device: bool = False) -> None:
        self.box, self.on_device = box, on_device
        self.steps: list[Read | Step] = []
        tensor.lower(box, self)

    def read(self, tensor: LazyTensor, box: Box) -> int:
        self.steps.append(Read(tensor, box, tensor.dtype))
        return len(self.steps) - 1

    def step(self, operation: str, inputs: tuple[int, ...], *arguments: Any, dtype: str | None = None) -> int:
        self.steps.append(Step(operation, inputs, dtype or self.steps[inputs[0]].dtype, arguments))
        return len(self.steps) - 1

    @property
    def read_bytes(self) -> int:
        return sum(step.nbytes for step in self.steps if isinstance(step, Read))


def lower(tensor: LazyTensor, box: Box, most_bytes: int, *, on_device: bool = False) -> Iterator[Transfer]:
    """Transfers that cover `box` in the order in which its bytes are stored, and give up to `most_bytes` each."""
    order = tensor.order
    for band in blocks.bands(box, order, most_bytes // dtypes.storage_dtype(tensor.dtype).itemsize):
        yield from _halved(tensor, Transfer(tensor, band, on_device), 2 * most_bytes)


def _halved(tensor: LazyTensor, transfer: Transfer, most_read: int) -> Iterator[Transfer]:
    """Picking a few columns, or averaging many ranks, reads far more than it gives."""
    box = transfer.box
    if len(transfer.steps) > 1 and (size := transfer.read_bytes) > most_read:
        for axis in (axis for axis in tensor.order if len(box[axis]) > 1):
            middle = len(box[axis]) // 2
            spans = box[axis][:middle], box[axis][middle:]
            halves = [Transfer(tensor, blocks.with_axis(box, axis, span), transfer.on_device) for span in spans]
            if max(half.read_bytes for half in halves) < 0.8 * size:
                for half in halves:
                    yield from _halved(tensor, half, most_read)
                return
    yield transfer
