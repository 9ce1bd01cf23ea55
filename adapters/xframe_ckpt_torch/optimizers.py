"""torch's optimizers, schedulers and random generators."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from typing import Any

import torch

from xframe_ckpt.adapter import CheckpointError, Fill, Group, LazyTensor, OptimizerFacts, OwnState, Slots, tree

_PARAMETERS = ("params", "param_names")


def _materialized(value: Any, device: str | None = None) -> Any:
    return tree.mapped(value, lambda node: node.to("torch", device) if isinstance(node, LazyTensor) else node)


def _slots_after_a_step(optimizer: Any, settings: Mapping[str, Any], shape: tuple[int, ...]) -> set[str]:
    parameter = torch.nn.Parameter(torch.ones(shape, device="cpu"))
    parameter.grad = torch.ones_like(parameter)
    trial = copy.copy(optimizer)
    trial.state = defaultdict(dict)
    trial.param_groups = [{**optimizer.defaults, **_materialized(settings), "params": [parameter]}]
    with suppress(Exception):  # it wants a closure, a sparse gradient or a GPU: then nothing is known
        trial.step()
        return set(trial.state[parameter])
    return set()


def _inner(optimizer: Any) -> Any:
    """The optimizer that holds the state: accelerate, Lightning, ZeroRedundancyOptimizer and others wrap it."""
    held = (each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer))
    if (inner := next((each for each in held if each is not optimizer), None)) is None:
        return optimizer
    if (own := getattr(optimizer, "state", None)) and own is not inner.state:
        raise CheckpointError(
            f"{type(optimizer).__name__} keeps state of its own around another optimizer's, which xframe_ckpt cannot "
            "save or restore. Leave it out of the parts."
        )
    return _inner(inner)


def _shared_state(optimizer: Any) -> dict[Any, Any]:
    """The entries of `optimizer.state` that belong to no one parameter."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)}


def _added_state(optimizer: Any) -> dict[Any, Any]:
    """The keys that a subclass, a wrapper or a hook adds to torch's state dict."""
    held = [each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer)]
    if any(map(TorchTraining().is_sharded, [optimizer, *held])):  # it has no state dict until the ranks gather one
        return {}
    has_hooks = getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    if type(optimizer).state_dict is torch.optim.Optimizer.state_dict and not has_hooks:
        return {}
    return {key: value for key, value in optimizer.state_dict().items() if key not in ("state", "param_groups")}


class TorchTraining:
    has_master_weights, saves_settings = False, True

    def is_optimizer(self, value: object) -> bool:
        return isinstance(value, torch.optim.Optimizer)

    def is_scheduler(self, value: object) -> bool:
        return isinstance(value, torch.optim.lr_scheduler.LRScheduler)

    def is_sharded(self, value: object) -> bool:
        return any(base.__name__ == "ZeroRedundancyOptimizer" for base in type(value).__mro__)

    def is_trainable(self, tensor: Any) -> bool | None:
        return bool(tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else None

    def facts(self, optimizer: Any) -> OptimizerFacts:
        inner = _inner(optimizer)
        is_adam = isinstance(inner, torch.optim.Adam | torch.optim.AdamW)
        kind = "adam" if is_adam else "sgd" if isinstance(inner, torch.optim.SGD) else None
        groups = [
            Group(group["params"], {name: value for name, value in group.items() if name not in _PARAMETERS})
            for group in optimizer.param_groups
        ]
        return OptimizerFacts(
            type(inner).__name__, kind, groups, own_state=OwnState(_added_state(optimizer), _shared_state(inner))
        )

    def slots(self, optimizer: Any, parameter: Any) -> Slots:
        return dict(_inner(optimizer).state.get(parameter, {}))

    def takes_slots(self, optimizer: Any, settings: Mapping[str, Any], names: Set[str]) -> bool:
        """torch's classes do not list their slots, so a copy takes a step. Other libraries' are not tried."""
        optimizer = _inner(optimizer)
        if not type(optimizer).__module__.startswith("torch.optim."):
            return True
        kept = [slots for shape in ((2, 2), (2,)) if (slots := _slots_after_a_step(optimizer, settings, shape))]
        return not kept or (names <= set().union(*kept) and any(slots <= names for slots in kept))

    def set_slots(
        self,
        optimizer: Any,
        state: Sequence[tuple[Any, Slots]],
        settings: Sequence[Mapping[str, Any]] | None,
        fill: Fill,
    ) -> None:
        slots_to_fill: list[tuple[Any, Any, LazyTensor]] = []

        def tensor_for(parameter: Any, name: str, value: Any) -> Any:
            if name == "step" or not isinstance(value, LazyTensor) or value.shape != tuple(parameter.shape):
                return _materialized(value, None if name == "step" else str(parameter.device))
            tensor = torch.empty_like(parameter, dtype=getattr(torch, value.dtype), requires_grad=False).detach()
            slots_to_fill.append((parameter, tensor, value))
            return tensor

        outer, optimizer = optimizer, _inner(optimizer)
        added, shared = _added_state(optimizer), _shared_state(optimizer)
        optimizer.state.clear()  # first, so that the old slots and the new are never both in memory
        optimizer.state.update(shared)
        groups = optimizer.state_dict()["param_groups"]
        index = {
            id(p): i
            for live, group in zip(optimizer.param_groups, groups)
            for p, i in zip(live["params"], group["params"])
        }
        state = [
            (p, {name: tensor_for(p, name, value) for name, value in own.items()}) for p, own in state if id(p) in index
        ]
        fill(slots_to_fill)
        shares_groups = outer.param_groups is optimizer.param_groups
        changes = list(map(_materialized, settings or [{}] * len(groups)))
        small = {index[id(p)]: {name: v for name, v in own.items() if not getattr(v, "ndim", 0)} for p, own in state}
        optimizer.load_state_dict(
            {
                **added,
                "state": {i: own for i, own in small.items() if own},
                "param_groups": list(map(dict.__or__, groups, changes)),
            }
        )
        optimizer.state.update(shared)
        for parameter, own in state:  # torch's loader would cast these to the parameter's dtype
            optimizer.state[parameter].update((name, value) for name, value in own.items() if name != "step")
        if shares_groups and outer.param_groups is not optimizer.param_groups:
            outer.param_groups = optimizer.param_groups
        for group, saved in zip(outer.param_groups, changes):
            group.update(saved)

    def set_own_state(self, optimizer: Any, state: OwnState) -> None:
        inner = _inner(optimizer)
        if state.added:
            shares_groups = optimizer.param_groups is inner.param_groups
            optimizer.load_state_dict({**optimizer.state_dict(), **_materialized(state.added)})
            if shares_groups and optimizer.param_groups is not inner.param_groups:
                optimizer.param_groups = inner.param_groups
        for key in _shared_state(inner):
            del inner.state[key]
        inner.state.update(_materialized(state.shared))

    def after_load(self, scheduler: Any) -> None:
        """torch's state dicts leave nothing out."""

    def move_to(self, scheduler: Any, epoch: int, undo: ExitStack) -> float:
        for group in scheduler.optimizer.param_groups:
            undo.callback(
                group.update, {name: copy.copy(value) for name, value in group.items() if name not in _PARAMETERS}
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it objects to steps that no optimizer step went before
            for _ in range(epoch - scheduler.last_epoch):  # most schedulers have no closed form
                scheduler.step()
        return float(scheduler.get_last_lr()[0])

    def random_state(self) -> Any:
        on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpu)]

    def set_random_state(self, state: Any) -> None:
        on_cpu, *on_gpu = (torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in state)
        torch.set_rng_state(on_cpu)
        if on_gpu and torch.cuda.is_available():
            torch.cuda.set_rng_state(on_gpu[0])
