"""Paddle's optimizers, schedulers and random generators.

`set_state_dict` goes by names that differ from one build of a model to the next, so slots are written in place.
"""

from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from typing import Any

import paddle
from paddle import optimizer as optimizers

from xframe_ckpt.adapter import MASTER, CheckpointError, Fill, Group, OptimizerFacts, OwnState, Slots


def _inner(optimizer: Any) -> Any:
    """Fleet wraps optimizers."""
    while "_inner_opt" in getattr(optimizer, "__dict__", ()):
        optimizer = optimizer._inner_opt
    return optimizer


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    groups = list(optimizer._param_groups)
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups}]


def _settings(optimizer: Any, group: Mapping[str, Any]) -> dict[str, Any]:
    def value(name: str, default: Any = None) -> Any:
        own = getattr(optimizer, "_default_dict", {}).get(name, getattr(optimizer, f"_{name}", default))
        return group.get(name, own)

    decay = (
        value("weight_decay")
        or group.get("regularization")
        or optimizer.regularization
        or value("regularization_coeff", 0.0)
    )
    settings = {
        "lr": optimizer.get_lr() * group.get("learning_rate", 1.0),
        "weight_decay": float(getattr(decay, "_coeff", decay)),
    }
    if isinstance(optimizer, optimizers.Adam | optimizers.AdamW):
        settings |= {"betas": (float(value("beta1")), float(value("beta2"))), "eps": float(value("epsilon"))}
        settings |= {
            "amsgrad": value("amsgrad", False),
            "decoupled_weight_decay": isinstance(optimizer, optimizers.AdamW),
        }
    elif isinstance(optimizer, optimizers.Momentum | optimizers.SGD):
        settings |= {"momentum": value("momentum", 0.0), "nesterov": value("use_nesterov", False), "dampening": 0}
    return {**settings, "maximize": False}


class PaddleTraining:
    has_master_weights, saves_settings = True, False

    def is_optimizer(self, value: object) -> bool:
        return isinstance(_inner(value), optimizers.Optimizer)

    def is_scheduler(self, value: object) -> bool:
        return isinstance(value, optimizers.lr.LRScheduler)

    def is_sharded(self, value: object) -> bool:
        inner = getattr(value, "__dict__", {}).get("_inner_opt")
        return inner is not None and ("Sharding" in type(value).__name__ or self.is_sharded(inner))

    def is_trainable(self, tensor: Any) -> bool | None:
        return not tensor.stop_gradient if isinstance(tensor, paddle.base.framework.EagerParamBase) else None

    def facts(self, optimizer: Any) -> OptimizerFacts:
        optimizer = _inner(optimizer)
        # As LBFGS and LookAhead do.
        if type(optimizer).state_dict is not optimizers.Optimizer.state_dict or "inner_optimizer" in vars(optimizer):
            raise CheckpointError(
                f"{type(optimizer).__name__} keeps state of its own, which xframe_ckpt cannot save or restore. "
                "Leave it out of the parts."
            )
        is_adam = isinstance(optimizer, optimizers.Adam | optimizers.AdamW)
        kind = "adam" if is_adam else "sgd" if isinstance(optimizer, optimizers.Momentum | optimizers.SGD) else None
        groups = [Group(group["params"], _settings(optimizer, group)) for group in _groups(optimizer)]
        scheduler = optimizer._learning_rate if self.is_scheduler(optimizer._learning_rate) else None
        return OptimizerFacts(type(optimizer).__name__, kind, groups, scheduler)

    def slots(self, optimizer: Any, parameter: Any) -> Slots:
        optimizer = _inner(optimizer)
        master = optimizer._master_weights.get(parameter.name)
        owner = parameter.name if master is None else master.name
        found = {slot: by_owner[owner] for slot, by_owner in optimizer._accumulators.items() if owner in by_owner}
        return found if master is None else {**found, MASTER: master}

    def takes_slots(self, optimizer: Any, settings: Mapping[str, Any], names: Set[str]) -> bool:
        kind = type(_inner(optimizer))
        return names <= {getattr(kind, name) for name in dir(kind) if name.endswith("_str")}

    def set_slots(
        self,
        optimizer: Any,
        state: Sequence[tuple[Any, Slots]],
        settings: Sequence[Mapping[str, Any]] | None,
        fill: Fill,
    ) -> None:
        optimizer, wanted = _inner(optimizer), {id(parameter) for parameter, _ in state}
        for table in ("_accumulators", "_accumulators_holder", "_master_weights", "_already_create_accumulator"):
            getattr(optimizer, table).clear()
        for table in vars(optimizer).values():  # with use_multi_tensor, it lists the slots again at its next step
            if isinstance(table, dict) and any(str(name).startswith("FP32_") for name in table):
                for lists in filter(None, table.values()):
                    lists[:] = [[] for _ in lists]
        optimizer.helper = paddle.base.layer_helper.LayerHelper(type(optimizer).__name__)
        block = paddle.base.framework.default_main_program().global_block()
        with paddle.no_grad():
            optimizer._create_accumulators(
                block, [p for group in _groups(optimizer) for p in group["params"] if id(p) in wanted]
            )
        live = ((parameter, slots, self.slots(optimizer, parameter)) for parameter, slots in state)
        fill([(parameter, own[name], slots[name]) for parameter, slots, own in live for name in own if name in slots])

    def set_own_state(self, optimizer: Any, state: OwnState) -> None:
        """`facts` refuses those that have any."""

    def after_load(self, scheduler: Any) -> None:
        if isinstance(scheduler, optimizers.lr.CosineAnnealingWarmRestarts) and "T_cur" not in scheduler.state_dict():
            position, period = scheduler.last_epoch, scheduler.T_0
            while scheduler.T_mult > 1 and position >= period:
                position, period = position - period, period * scheduler.T_mult
            scheduler.T_cur, scheduler.T_i = position % period, period

    def move_to(self, scheduler: Any, epoch: int, undo: ExitStack) -> float:
        for _ in range(epoch - scheduler.last_epoch):
            scheduler.step()
        return float(scheduler())

    def random_state(self) -> Any:
        devices = dict.fromkeys(["cpu", paddle.get_device().partition(":")[0]])
        states = {device: [state.__getstate__() for state in paddle.get_rng_state(device)] for device in devices}
        return {device: [(*numbers, bytes(engine)) for *numbers, engine in found] for device, found in states.items()}

    def set_random_state(self, state: Any) -> None:
        for device in {"cpu", paddle.get_device().partition(":")[0]} & state.keys():
            generators = paddle.get_rng_state(device)
            for index, (*numbers, engine) in enumerate(state[device][: len(generators)]):
                kind: Any = type(generators[index])
                generators[index] = kind.__new__(kind)
                generators[index].__setstate__((*numbers, list(engine)))
            current = paddle.get_device()  # Paddle 3.0's `set_rng_state` fails when it is given a device
            paddle.set_device(current if current.startswith(device) else device)
            try:
                paddle.set_rng_state(generators)
            finally:
                paddle.set_device(current)
