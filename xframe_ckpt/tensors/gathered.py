"""Reading whole tensors of a model that is sharded across processes, one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from xframe_ckpt.base import ProcessGroup, SourceError
from xframe_ckpt.tensors import blocks, dtypes
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Array
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.sharded import SHARDED_MESSAGE, Sharded
from xframe_ckpt.tensors.transfers import Transfer


class Gatherer:
    """Every process makes the same calls on it, in the same order."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self._numbers = group, dict[Sharded, int]()
        self._sources: list[Sharded] = []
        self.held: dict[int, Array] = {}

    def whole(self, tensor: LazyTensor) -> LazyTensor:
        """A tensor that can be read whole, while `holding` it."""
        if not isinstance(tensor, Sharded):
            return tensor
        if tensor not in self._numbers:
            self._numbers[tensor] = len(self._sources)
            self._sources.append(tensor)
        return Gathered(tensor.shape, tensor.dtype, self._numbers[tensor], self)

    @contextmanager
    def holding(self, tensor: LazyTensor) -> Iterator[None]:
        """Gather what `tensor` reads. Each process may give a tensor of its own, and helps with the others'."""
        wanted = self.group.gather(lambda: {node.number for node in tensor.nodes() if isinstance(node, Gathered)})
        try:
            for number in sorted(set().union(*wanted)):
                source = self._sources[number]
                whole = self.held[number] = np.empty(source.shape, dtypes.storage_dtype(source.dtype))
                for box, bits in filter(None, self.group.gather(partial(_own_block, source))):
                    blocks.part_of(whole, blocks.whole(source.shape), box)[...] = bits
            yield
        finally:
            self.held.clear()


def _own_block(source: Sharded) -> tuple[Box, Array] | None:
    return (source.box, source.local.bits()) if source.is_owner and all(source.box) else None


@dataclass(frozen=True, repr=False)
class Gathered(LazyTensor):
    number: int
    gatherer: Gatherer = field(compare=False)

    def lower(self, box: Box, transfer: Transfer) -> int:
        return transfer.read(self, box)

    def read(self, box: Box, out: Array) -> int:
        if (whole := self.gatherer.held.get(self.number)) is None:
            raise SourceError(SHARDED_MESSAGE)
        out[...] = blocks.part_of(whole, blocks.whole(self.shape), box)
        return 0
