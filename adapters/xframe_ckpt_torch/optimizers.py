"""torch's optimizers, schedulers and random generators."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from typing import Any

import torch

from xframe_ckpt.adapter import Fill, Group, LazyTensor, OptimizerFacts, Slots, tree

_PARAMETERS = ("params", "param_names")


def _real(value: Any) -> Any:
    return tree.mapped(value, lambda node: node.to("torch") if isinstance(node, LazyTensor) else node)


def _slots_after_a_step(optimizer: Any, settings: Mapping[str, Any], shape: tuple[int, ...]) -> set[str]:
    parameter = torch.nn.Parameter(torch.ones(shape, device="cpu"))
    parameter.grad = torch.ones_like(parameter)
    trial = copy.copy(optimizer)
    trial.state = defaultdict(dict)
    trial.param_groups = [{**optimizer.defaults, **_real(settings), "params": [parameter]}]
    with suppress(Exception):  # it wants a closure, a sparse gradient or a GPU: then nothing is known
        trial.step()
        return set(trial.state[parameter])
    return set()


class TorchTraining:
    has_master_weights, saves_settings = False, True

    def is_optimizer(self, value: object) -> bool:
        return isinstance(value, torch.optim.Optimizer)

    def is_scheduler(self, value: object) -> bool:
        return isinstance(value, torch.optim.lr_scheduler.LRScheduler)

    def is_trainable(self, tensor: Any) -> bool | None:
        return bool(tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else None

    def facts(self, optimizer: Any) -> OptimizerFacts:
        is_adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
        kind = "adam" if is_adam else "sgd" if isinstance(optimizer, torch.optim.SGD) else None
        groups = [
            Group(group["params"], {name: value for name, value in group.items() if name not in _PARAMETERS})
            for group in optimizer.param_groups
        ]
        return OptimizerFacts(type(optimizer).__name__, kind, groups)

    def slots(self, optimizer: Any, parameter: Any) -> Slots:
        return dict(optimizer.state.get(parameter, {}))

    def takes_slots(self, optimizer: Any, settings: Mapping[str, Any], names: Set[str]) -> bool:
        """torch's classes do not list their slots, so a copy takes a step. Another's `step` might do anything."""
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
                return _real(value)
            tensor = torch.empty_like(parameter, requires_grad=False).detach()
            slots_to_fill.append((parameter, tensor, value))
            return tensor

        optimizer.state.clear()  # first, so that the old slots and the new are never both in memory
        groups = optimizer.state_dict()["param_groups"]
        index = {
            id(p): i
            for live, group in zip(optimizer.param_groups, groups)
            for p, i in zip(live["params"], group["params"])
        }
        new = {index[id(p)]: {name: tensor_for(p, name, value) for name, value in slots.items()} for p, slots in state}
        fill(slots_to_fill)
        groups = [{**group, **_real(saved)} for group, saved in zip(groups, settings or [{}] * len(groups))]
        optimizer.load_state_dict({"state": new, "param_groups": groups})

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
