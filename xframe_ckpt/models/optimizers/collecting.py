"""Named parts as one checkpoint that belongs to no framework. Nothing is copied."""

from collections.abc import Mapping
from typing import Any

from xframe_ckpt.base.errors import CheckpointError
from xframe_ckpt.checkpoint import Checkpoint, in_memory, tree
from xframe_ckpt.models.adapter import Adapter
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.optimizers.saved import MARK, SCALAR_SLOTS, VERSION
from xframe_ckpt.models.parts.kinds import Parts, state_of
from xframe_ckpt.tensors import tracing
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.leaves import Constant, Held
from xframe_ckpt.tensors.sharded import Sharded, laid_out_like


def gathered(parts: Parts) -> Checkpoint:
    root = {name: _state(name, parts) for name in parts.all}
    checkpoint = in_memory.from_mapping(root)
    known = {
        f"{name}/{key}": entry for name, live in parts.models.items() for key, entry in live.as_source().entries.items()
    }
    layout = parts.adapters[0].name if len(parts.adapters) == 1 else None
    return checkpoint.with_entries(
        {key: known.get(key, entry) for key, entry in checkpoint.entries.items()}, layout=layout
    )


def _state(name: str, parts: Parts) -> Any:
    if name in parts.models:
        outer = parts.models[name].outer
        return tree.filled(outer.skeleton, outer)
    if name in parts.optimizers:
        return _optimizer(name, parts.all[name], parts.optimizers[name], parts.models)
    return state_of(parts.all[name]) if name in parts.others else parts.all[name]


def _is_live(tensor: LazyTensor) -> bool:
    return isinstance(tensor, Held | Sharded)


def _optimizer(name: str, optimizer: Any, adapter: Adapter, models: Mapping[str, LiveModel]) -> dict[str, Any]:
    """Slots go under the keys that their weights are stored by, and through the same attached rules."""
    facts = adapter.training.facts(optimizer)
    owned = {id(live.members[key].tensor): tensor for live in models.values() for key, tensor in live.inner.items()}
    stored: dict[LazyTensor, str] = {}  # the first key of each tie
    for part, live in models.items():
        for key, tensor in live.outer.items():
            stored.setdefault(tensor, f"{part}/{key}")
    users: dict[LazyTensor, list[LazyTensor]] = {}
    for tensor in stored:
        for origin in tracing.origins(tensor, _is_live):
            users.setdefault(origin, []).append(tensor)
    slots, groups = {}, []
    for group in facts.groups:
        if any(owned.get(id(parameter)) not in users for parameter in group.parameters):
            raise CheckpointError(f"{name!r} has a parameter that no model among the parts stores. Add its model.")
        weights = [owned[id(parameter)] for parameter in group.parameters]
        for parameter, weight in zip(group.parameters, weights):
            state = adapter.training.slots(optimizer, parameter).items()
            slots[weight] = {slot: _lazy(adapter, weight, value) for slot, value in state}
        keys = dict.fromkeys(stored[tensor] for weight in weights for tensor in users[weight])
        groups.append({**group.settings, "params": list(keys)})
    state_by_key = {key: found for tensor, key in stored.items() if (found := _stored_slots(tensor, slots))}
    scheduler = {} if facts.scheduler is None else {"LR_Scheduler": facts.scheduler.state_dict()}
    return {
        MARK: VERSION,
        "framework": adapter.name,
        "class": facts.name,
        "kind": facts.kind,
        "groups": groups,
        "slots": state_by_key,
        **scheduler,
    }


def _lazy(adapter: Adapter, weight: LazyTensor, value: Any) -> Any:
    return laid_out_like(weight, Held.of(adapter, adapter.local(value))) if adapter.owns(value) else value


def _stored_slots(tensor: LazyTensor, slots: Mapping[LazyTensor, Mapping[str, Any]]) -> dict[str, Any]:
    origins = [origin for origin in tracing.origins(tensor, _is_live) if slots.get(origin)]
    found = dict(slots[origins[0]]) if origins else {}
    for slot, value in found.items():
        if isinstance(value, LazyTensor) and slot not in SCALAR_SLOTS and value.shape == origins[0].shape:

            def replacement(node: LazyTensor, slot: str = slot, dtype: str = value.dtype) -> LazyTensor | None:
                return slots.get(node, {}).get(slot, Constant(node.shape, dtype)) if _is_live(node) else None

            found[slot] = tracing.retraced(tensor, replacement, value.dtype)
    return found
