"""A live optimizer's state under the keys of its weights, so that either framework can restore it."""

import math
from collections.abc import Mapping
from typing import Any

from xframe_ckpt.base import CheckpointError
from xframe_ckpt.checkpoint.optimizer_state import MARK, MASTER, VERSION
from xframe_ckpt.models.adapter import Adapter
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.optimizers import own_state
from xframe_ckpt.models.optimizers.live import LiveOptimizer
from xframe_ckpt.models.optimizers.saved import SCALAR_SLOTS, Part, scalars
from xframe_ckpt.tensors import LAZY, Constant, LazyTensor, LiveTensor, Sharded, as_lazy, tracing
from xframe_ckpt.tensors.sharded import sharded_like


def _is_live(tensor: LazyTensor) -> bool:
    return isinstance(tensor, LiveTensor | Sharded)


def optimizer_state(
    optimizer: LiveOptimizer, models: Mapping[str, LiveModel], lone: Mapping[str, Any]
) -> dict[str, Any]:
    """Each weight's state goes through the same attached rules as the weight. `lone` are the parts that are tensors."""
    facts, adapter = optimizer.facts, optimizer.adapter
    owned = {
        id(live.members[key].tensor): tensor for live in models.values() for key, tensor in live.parameters.items()
    }
    stored: dict[LazyTensor, str] = {}  # the first key of each tie
    for part, live in models.items():
        for key, tensor in live.state_dict_view.items():
            stored.setdefault(tensor, f"{part}/{key}")
    for part, value in lone.items():
        stored.setdefault(owned.setdefault(id(value), as_lazy(value)), part)
    users: dict[LazyTensor, list[LazyTensor]] = {}
    for tensor in stored:
        for origin in tracing.origins(tensor, _is_live):
            users.setdefault(origin, []).append(tensor)
    slots, groups = {}, []
    for group in facts.groups:
        if any(owned.get(id(parameter)) not in users for parameter in group.parameters):
            raise CheckpointError(
                "The optimizer has a parameter that no model among the parts stores. Add its model to the parts."
            )
        weights = [owned[id(parameter)] for parameter in group.parameters]
        for parameter, weight in zip(group.parameters, weights):
            state = optimizer.training.slots(optimizer.optimizer, parameter).items()
            slots[weight] = {slot: _lazy(adapter, weight, value) for slot, value in state}
        keys = dict.fromkeys(stored[tensor] for weight in weights for tensor in users[weight])
        groups.append({**group.settings, "params": list(keys)})
    state_by_key = {key: found for tensor, key in stored.items() if (found := _stored_slots(tensor, slots))}
    names = {tensor: key for live in models.values() for key, tensor in reversed(list(live.parameters.items()))}
    parts = {
        key: own for tensor, key in stored.items() if key in state_by_key and (own := _parts(tensor, names, slots))
    }
    scheduler = {} if facts.scheduler is None else {"LR_Scheduler": facts.scheduler.state_dict()}
    return {
        MARK: VERSION,
        "framework": adapter.name,
        "class": facts.name,
        "kind": facts.kind,
        "groups": groups,
        "slots": state_by_key,
        **({"parts": parts} if parts else {}),
        **scheduler,
        **own_state.to_save(optimizer),
    }


def _lazy(adapter: Adapter, weight: LazyTensor, value: Any) -> Any:
    return sharded_like(weight, LiveTensor.of(adapter, adapter.local(value))) if adapter.owns(value) else value


def _stored_slots(tensor: LazyTensor, slots: Mapping[LazyTensor, Mapping[str, Any]]) -> dict[str, Any]:
    origins = [origin for origin in tracing.origins(tensor, _is_live) if slots.get(origin)]
    found = dict(slots[origins[0]]) if origins else {}
    for slot, value in found.items():
        if isinstance(value, LazyTensor) and slot not in SCALAR_SLOTS and value.shape == origins[0].shape:

            def replacement(node: LazyTensor, slot: str = slot, dtype: str = value.dtype) -> LazyTensor | None:
                if not _is_live(node):
                    return None
                initial = LAZY.cast(node, dtype) if slot == MASTER else Constant(node.shape, dtype)
                found: LazyTensor = slots.get(node, {}).get(slot, initial)
                return found

            found[slot] = tracing.retraced(tensor, replacement, value.dtype)
    return found


def _parts(
    tensor: LazyTensor, names: Mapping[LazyTensor, str], slots: Mapping[LazyTensor, Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Joined parameters keep their own steps: an expert that gets no token is not stepped."""
    origins = [origin for origin in tracing.origins(tensor, _is_live) if origin in names]
    if len(origins) < 2:
        return []
    paths = [names[origin].split(".") for origin in origins]
    start = next((at for at, segments in enumerate(zip(*paths)) if len(set(segments)) > 1), 0)
    return [
        Part(".".join(path[start:]), math.prod(origin.shape), scalars(slots.get(origin, {})))._asdict()
        for origin, path in zip(origins, paths)
    ]
