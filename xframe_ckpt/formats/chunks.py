"""Putting a tensor together from the blocks that ranks saved."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.tensors import LAZY, Constant, LazyTensor, Shape, Unreadable


class Chunk(NamedTuple):
    offset: Shape
    tensor: LazyTensor


@dataclass(frozen=True, repr=False)
class Chunks(Unreadable):
    """The chunks of a sharded tensor that are in one rank's file."""

    chunks: tuple[Chunk, ...] = ()
    places: tuple[tuple[int, Shape], ...] = ()  # the rank and the offset of every chunk that is not empty


def assembled(key: str, chunks: Sequence[Chunk], shape: Shape | None = None) -> LazyTensor:
    """The chunks must cover the tensor exactly once. Without `shape`, it ends where they do."""
    dtype = chunks[0].tensor.dtype
    if any(
        len(offset) != tensor.ndim or (tensor.ndim, tensor.dtype) != (chunks[0].tensor.ndim, dtype)
        for offset, tensor in chunks
    ):
        raise ContentsError(f"it has shards of {key!r} with different dtypes or axes. They come from two saves.")
    ends = [[start + size for start, size in zip(offset, tensor.shape)] for offset, tensor in chunks]
    shape = tuple(map(max, zip(*ends))) if shape is None else shape
    if 0 in shape:
        return Constant(shape, dtype)
    filled = [chunk for chunk in chunks if 0 not in chunk.tensor.shape]
    tensor = _joined(filled, (0,) * len(shape)) if filled else None
    if tensor is None or tensor.shape != shape:
        held = sum(math.prod(chunk.tensor.shape) for chunk in filled)
        fault = "leave part of it out" if held < math.prod(shape) else "overlap"
        raise ContentsError(f"it has shards of {key!r}, of shape {list(shape)}, that {fault}. Save it again.")
    return tensor


def _joined(chunks: Sequence[Chunk], corner: Shape) -> LazyTensor | None:
    """Group the chunks into slabs along the first axis that separates them, and join those. None if that fails."""
    if len(chunks) == 1:
        return chunks[0].tensor if chunks[0].offset == corner else None
    for axis in range(len(corner)):
        slabs: list[list[Chunk]] = []
        reach = -1
        for chunk in sorted(chunks, key=lambda chunk: chunk.offset[axis]):
            if chunk.offset[axis] >= reach:
                slabs.append([])
            slabs[-1].append(chunk)
            reach = max(reach, chunk.offset[axis] + chunk.tensor.shape[axis])
        if len(slabs) > 1:
            return _joined_slabs(slabs, corner, axis)
    return None


def _joined_slabs(slabs: list[list[Chunk]], corner: Shape, axis: int) -> LazyTensor | None:
    parts, start = [], corner[axis]
    for slab in slabs:
        part = _joined(slab, (*corner[:axis], start, *corner[axis + 1 :]))
        if part is None:
            return None
        parts.append(part)
        start += part.shape[axis]
    sections = {(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}
    return LAZY.concat(parts, axis) if len(sections) == 1 else None
