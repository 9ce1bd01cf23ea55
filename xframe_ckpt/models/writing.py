"""Writing checked values into live tensors, in place."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from xframe_ckpt.base import MismatchError, some
from xframe_ckpt.base.signals import uninterrupted
from xframe_ckpt.models.adapter import Adapter
from xframe_ckpt.tensors import (
    LAZY,
    Array,
    LazyTensor,
    LiveTensor,
    Sharded,
    backend_of,
    blocks,
    devices,
    dtypes,
    executor,
    measures,
)
from xframe_ckpt.tensors.arithmetic import Combined, can_overflow
from xframe_ckpt.tensors.destinations import ToArray, ToDevice
from xframe_ckpt.tensors.leaves import check_files_unchanged
from xframe_ckpt.tensors.patched import has_frames

_Copy = tuple[LiveTensor, LazyTensor]  # a destination in this process's memory, and its new value


class Write(NamedTuple):
    tensor: Any  # a live one
    value: LazyTensor
    key: str = ""  # for errors

    @classmethod
    def into(cls, tensor: Any, current: LazyTensor, value: LazyTensor, key: str = "") -> "Write":
        """Of a tensor that is sharded as `current` is, only this process's block."""
        return cls(tensor, LAZY.block(value, current.box) if isinstance(current, Sharded) else value, key)


def write(writes: Sequence[Write]) -> list[bool]:
    """Says for each whether a cast met values that were too large.

    Ctrl-C takes effect afterwards: there is no old copy to go back to, and half a load is worse than either.
    """
    # A frame of a compact diff may turn out not to inflate, and that must show before anything changes.
    executor.each(measures.fingerprint, [write.value for write in writes if has_frames(write.value)])
    with uninterrupted():
        empty = [write for write in writes if _adapter(write.tensor).device(write.tensor) == "meta"]
        for tensor, value, _ in empty:
            if (adapter := _adapter(tensor)).device(tensor) == "meta":
                adapter.allocate(tensor, value.shape)
        check_overlaps(empty, "the checkpoint")  # which of these share memory shows only now
        copies = [(_destination(write), write.value) for write in writes]
        free, groups = _by_hazard([(own, value) for own, value in copies if value.nbytes and value != own])
        orders = {copy: order for copy in free if (order := _order(*copy))}
        overflows = dict(zip(orders, executor.execute(list(orders.values())).overflows))
        for group in (*groups, *([copy] for copy in free if copy not in orders)):
            staged = {copy: _on_host(copy[1]) for copy in group}
            for (own, value), (bits, count) in staged.items():
                backend, overflows[own, value] = own.backend, count
                backend.copy_into(own.tensor, backend.from_host(bits, own.dtype, backend.device(own.tensor)))
        for tensor, _, _ in writes:
            _adapter(tensor).mark_changed(tensor)
    check_files_unchanged(write.value for write in writes)
    return [bool(overflows.get(copy)) for copy in copies]


def _order(own: LiveTensor, value: LazyTensor) -> executor.Order | None:
    """None for a tensor that can only be written whole."""
    box = blocks.whole(value.shape)
    if queues := own.queues():
        return ToDevice(value, box, own.tensor, queues[0])
    return None if (view := own.backend.host_view(own.tensor)) is None else ToArray(value, box, view)


def _on_host(value: LazyTensor) -> tuple[Array, int]:
    value.check()
    bits = np.empty(value.shape, dtypes.storage_dtype(value.dtype))
    overflows = executor.fill(value, bits)
    check_files_unchanged([value])
    return bits, overflows


def native(adapter: Adapter, value: LazyTensor) -> Any:
    """`value` as a new tensor of the adapter's framework, on the device of any such tensor that it reads."""
    return native_with_overflows(adapter, value)[0]


def native_with_overflows(adapter: Adapter, value: LazyTensor) -> tuple[Any, int]:
    own = next((node for node in value.nodes() if isinstance(node, LiveTensor) and node.backend is adapter), None)
    device = adapter.device(own.tensor) if own else "cpu"
    if own and not can_overflow(value):
        return adapter.copy(devices.evaluate(value, adapter, device)), 0
    bits, overflows = _on_host(value)
    return adapter.from_host(bits, value.dtype, device), overflows


def check_overlaps(writes: Sequence[Write], label: str) -> None:
    """Tensors that share memory, as a weight and its transposed view do, must be given the same values for it."""
    spans = sorted(
        ((_bounds(own), own, write.value) for write in writes if (own := _destination(write)).memory),
        key=lambda span: span[0],
    )
    groups: list[list[tuple[LiveTensor, LazyTensor]]] = []
    reach = ("", 0)
    for (device, start, stop), own, value in spans:
        if (device, start) >= reach:
            groups.append([])
        groups[-1].append((own, value))
        reach = max(reach, (device, stop))
    for group in groups:
        if len(set(group)) > 1 and not _can_hold_all(group):
            shared = {own for own, _ in group}
            keys = [write.key for write in writes if _destination(write) in shared]
            raise MismatchError(
                f"{some(keys)} share memory, but have different values in {label}. "
                "Untie them in the model, or leave one out with a Drop rule.",
                keys=keys,
            )


def _can_hold_all(group: Sequence[tuple[LiveTensor, LazyTensor]]) -> bool:
    """Rehearse the writes in a scratch copy of that memory, and see whether each survives the others."""
    start = min(_bounds(own)[1] for own, _ in group)
    scratch = np.empty(max(_bounds(own)[2] for own, _ in group) - start, np.uint8)
    views = [
        np.ndarray(own.shape, dtypes.storage_dtype(own.dtype), scratch, own.memory.address - start, own.memory.strides)
        for own, _ in group
        if own.memory
    ]
    for (_, value), view in zip(group, views):
        executor.fill(value, view)
    return all(measures.same_bits(value, LAZY.from_host(view, value.dtype)) for (_, value), view in zip(group, views))


def _adapter(tensor: Any) -> Adapter:
    return cast(Adapter, backend_of(tensor))


def _destination(write: Write) -> LiveTensor:
    adapter = _adapter(write.tensor)
    return LiveTensor.of(adapter, adapter.local(write.tensor))


def _bounds(held: LiveTensor) -> tuple[str, int, int]:
    assert held.memory is not None
    return held.memory.device, *held.memory.bounds(held.shape, dtypes.itemsize(held.dtype))


def _reads(value: LazyTensor, destination: LiveTensor) -> list[LiveTensor]:
    """The live tensors that `value` reads, but for the destination where it is only being added to."""
    if isinstance(value, Combined) and value.operands[0] == destination:
        value = value.operands[1]
    return [node for node in value.nodes() if isinstance(node, LiveTensor) and node.memory]


def _by_hazard(writes: Sequence[_Copy]) -> tuple[list[_Copy], list[list[_Copy]]]:
    """Set apart the groups of writes whose values read each other's destinations, as in a swap."""
    destinations = [own for own, _ in writes]
    spans = sorted((*_bounds(held), index) for index, held in enumerate(destinations) if held.memory)
    longest = max((stop - start for _, start, stop, _ in spans), default=0)
    groups: dict[int, list[int]] = {}
    for index, (destination, value) in enumerate(writes):
        for device, start, stop in map(_bounds, _reads(value, destination)):
            near = spans[bisect.bisect(spans, (device, start - longest)) : bisect.bisect(spans, (device, stop))]
            for other in (other for _, _, other_stop, other in near if other_stop > start):
                mine, theirs = groups.setdefault(index, [index]), groups.setdefault(other, [other])
                if mine is not theirs:
                    mine += theirs
                    groups.update(dict.fromkeys(theirs, mine))
    distinct = {id(group): group for group in groups.values()}.values()
    free = [write for index, write in enumerate(writes) if index not in groups]
    return free, [[writes[index] for index in group] for group in distinct]
