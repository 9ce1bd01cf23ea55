"""A tensor of which each process holds a block."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from xframe_ckpt.base import SourceError
from xframe_ckpt.tensors import blocks
from xframe_ckpt.tensors.arithmetic import Converted
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.moves import Joined, Permuted, Reshaped, Taken, Transparent
from xframe_ckpt.tensors.transfers import Transfer

SHARDED_MESSAGE = "A tensor is sharded across processes. Pass the model itself to xc.save, in every process."


@dataclass(frozen=True, repr=False)
class Sharded(LazyTensor):
    identity: Hashable
    box: Box = field(compare=False)  # this process's block
    local: LazyTensor = field(compare=False)
    is_owner: bool = field(compare=False)  # the first of the processes that hold this same block

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return (self.local,)

    def narrowed_to(self, box: Box) -> Box:
        """`box` within the local block."""
        if any(span.start < own.start or span.stop > own.stop for span, own in zip(box, self.box)):
            raise SourceError(SHARDED_MESSAGE)
        return tuple(range(span.start - own.start, span.stop - own.start) for span, own in zip(box, self.box))

    def lower(self, box: Box, transfer: Transfer) -> int:
        return self.local.lower(self.narrowed_to(box), transfer)


@dataclass(frozen=True, repr=False)
class Blocks(LazyTensor):
    """A tensor of which this process is to write these blocks, and others the rest."""

    identity: Hashable
    parts: tuple[tuple[Box, LazyTensor], ...] = field(compare=False)

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return tuple(part for _, part in self.parts)

    def lower(self, box: Box, transfer: Transfer) -> int:
        own, part = next(pair for pair in self.parts if all(span.start in each for span, each in zip(box, pair[0])))
        return Sharded(self.shape, self.dtype, None, own, part, True).lower(box, transfer)


def is_sharded(tensor: LazyTensor) -> bool:
    return any(isinstance(node, Sharded | Blocks) for node in tensor.nodes())


def block(tensor: LazyTensor, box: Box) -> LazyTensor:
    """A block of an expression that may have sharded tensors in it."""
    if isinstance(tensor, Sharded) and tensor.box == box:
        return tensor.local
    for axis, span in enumerate(box):
        if len(span) < tensor.shape[axis]:
            tensor = Taken(
                (*tensor.shape[:axis], len(span), *tensor.shape[axis + 1 :]), tensor.dtype, tensor, span, axis
            )
    return tensor


def owned_boxes(tensor: LazyTensor, leads: bool, *, replicas: bool = False) -> Iterator[Box]:
    """The blocks of an expression that this process writes. Whatever is not sharded goes to the one that `leads`.

    With `replicas`, also those that it holds a copy of.
    """

    def of(inner: LazyTensor) -> Iterator[Box]:
        return owned_boxes(inner, leads, replicas=replicas)

    if not is_sharded(tensor):
        yield from [blocks.whole(tensor.shape)] if leads else []
    elif isinstance(tensor, Blocks):
        yield from (box for box, _ in tensor.parts)
    elif isinstance(tensor, Sharded):
        yield from [tensor.box] if tensor.is_owner or replicas else []
    elif isinstance(tensor, Converted | Transparent):
        yield from of(tensor.inputs[0])
    elif isinstance(tensor, Permuted):
        yield from (tuple(box[axis] for axis in tensor.axes) for box in of(tensor.source))
    elif isinstance(tensor, Reshaped) and (same := blocks.same_axes(tensor.shape, tensor.source.shape)) is not None:
        for box in of(tensor.source):
            if all(box):
                yield tuple(box[same[axis]] if axis in same else range(1) for axis in range(tensor.ndim))
    elif isinstance(tensor, Joined):
        for part, start, _ in tensor.overlaps(range(tensor.shape[tensor.axis])):
            for box in of(part):
                span = box[tensor.axis]
                yield blocks.with_axis(box, tensor.axis, range(span.start + start, span.stop + start))
    elif isinstance(tensor, Taken):
        for box in of(tensor.source):
            places = [place for place, index in enumerate(tensor.indices) if index in box[tensor.axis]]
            edges = [at for at in range(len(places)) if not at or places[at] != places[at - 1] + 1]
            for start, stop in zip(edges, [*edges[1:], len(places)]):
                yield blocks.with_axis(box, tensor.axis, range(places[start], places[stop - 1] + 1))
    else:
        raise SourceError("A tensor that is sharded across processes cannot be reshaped. Save it first, then convert.")


def sharded_like(parameter: LazyTensor, local: LazyTensor) -> LazyTensor:
    """`local` as the block of a tensor that is sharded as `parameter` is, if it is."""
    if not isinstance(parameter, Sharded) or local.shape != parameter.local.shape:
        return local
    return replace(parameter, dtype=local.dtype, identity=local, local=local)
