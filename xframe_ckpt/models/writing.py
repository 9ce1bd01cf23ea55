"""Writing checked values into live tensors, in place."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

from xframe_ckpt.base.signals import uninterrupted
from xframe_ckpt.models.adapter import Adapter
from xframe_ckpt.tensors import dtypes, executor
from xframe_ckpt.tensors.arithmetic import Combined
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.leaves import Held
from xframe_ckpt.tensors.sharded import Sharded


class Write(NamedTuple):
    tensor: Any  # a live one
    value: LazyTensor

    @classmethod
    def into(cls, tensor: Any, current: LazyTensor, value: LazyTensor) -> "Write":
        """Of a tensor that is spread as `current` is, only this process's block."""
        return cls(tensor, LAZY.block(value, current.box) if isinstance(current, Sharded) else value)


def write(adapter: Adapter, writes: Sequence[Write]) -> None:
    """Ctrl-C takes effect afterwards: there is no old copy to go back to, and half a load is worse than either."""
    with uninterrupted():
        for tensor, value in writes:
            if adapter.device(tensor) == "meta":
                adapter.allocate(tensor, value.shape)
        changed, writes = writes, [Write(adapter.local(tensor), value) for tensor, value in writes]
        writes = [write for write in writes if write.value.nbytes and write.value != Held.of(adapter, write.tensor)]
        free, entangled = _by_hazard(adapter, writes)
        _write_free(adapter, free)
        for group in entangled:
            values = [adapter.copy(value.compute(adapter, adapter.device(tensor))) for tensor, value in group]
            for (tensor, _), value in zip(group, values):
                adapter.copy_into(tensor, value)
        for tensor, _ in changed:
            adapter.mark_changed(tensor)


def native(adapter: Adapter, value: LazyTensor) -> Any:
    """`value` as a new tensor of the adapter's framework, on the device of any such tensor that it reads."""
    own = next((node for node in value.nodes() if isinstance(node, Held) and node.backend is adapter), None)
    if own is None:
        return value.compute(adapter, "cpu")
    return adapter.copy(value.compute(adapter, adapter.device(own.tensor)))


def _write_free(adapter: Adapter, writes: Sequence[Write]) -> None:
    views = [adapter.host_view(tensor) for tensor, _ in writes]
    executor.fill_arrays([(write.value, view) for write, view in zip(writes, views) if view is not None])
    for (tensor, value), view in zip(writes, views):
        if view is None:
            adapter.copy_into(tensor, value.compute(adapter, adapter.device(tensor)))


def _bounds(held: Held) -> tuple[str, int, int]:
    assert held.memory is not None
    return held.memory.device, *held.memory.bounds(held.shape, dtypes.itemsize(held.dtype))


def _reads(value: LazyTensor, destination: Held) -> list[Held]:
    """The live tensors that `value` reads, but for the destination where it is only being added to."""
    if isinstance(value, Combined) and value.operands[0] == destination:
        value = value.operands[1]
    return [node for node in value.nodes() if isinstance(node, Held) and node.memory]


def _by_hazard(adapter: Adapter, writes: Sequence[Write]) -> tuple[list[Write], list[list[Write]]]:
    """Set apart the groups of writes whose values read each other's destinations, as in a swap."""
    destinations = [Held.of(adapter, write.tensor) for write in writes]
    spans = sorted((*_bounds(held), index) for index, held in enumerate(destinations) if held.memory)
    longest = max((stop - start for _, start, stop, _ in spans), default=0)
    groups: dict[int, list[int]] = {}
    for index, (write, destination) in enumerate(zip(writes, destinations)):
        for device, start, stop in map(_bounds, _reads(write.value, destination)):
            near = spans[bisect.bisect(spans, (device, start - longest)) : bisect.bisect(spans, (device, stop))]
            for other in (other for _, _, other_stop, other in near if other_stop > start):
                mine, theirs = groups.setdefault(index, [index]), groups.setdefault(other, [other])
                if mine is not theirs:
                    mine += theirs
                    groups.update(dict.fromkeys(theirs, mine))
    distinct = {id(group): group for group in groups.values()}.values()
    free = [write for index, write in enumerate(writes) if index not in groups]
    return free, [[writes[index] for index in group] for group in distinct]
