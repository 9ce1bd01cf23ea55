"""Restoring schedulers, scalers and any other object with a state dict."""

import copy
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from xframe_ckpt.base import CheckpointError, LayoutError, MismatchError, a_type, some
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.models.adapter import training_of
from xframe_ckpt.models.optimizers.translating import number
from xframe_ckpt.models.parts import arrays
from xframe_ckpt.models.parts.plan import Outcome, PartPlan, Regrouping
from xframe_ckpt.tensors import LazyTensor, find_backend
from xframe_ckpt.tensors.lookup import framework_of

_GOOD_STEPS = ("_growth_tracker", "incr_count")  # a scaler's count, in torch and in Paddle
# The lists in which torch's and timm's schedulers keep one value for each parameter group.
_PER_GROUP = re.compile(r".*_(lrs?|momentums)|lr_lambdas|base_values|warmup_steps")


def has_state(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None))


def state_of(part: Any) -> Mapping[Any, Any]:
    """With the state of any object in its state dict, such as an inner scheduler, in that object's place."""
    state: Mapping[Any, Any] = tree.mapped(_own_state(part), lambda node: state_of(node) if has_state(node) else node)
    return state


def _load(part: Any, state: Mapping[Any, Any]) -> None:
    """The objects in its state dict stay, and take their own state."""

    def with_objects(own: Any, saved: Any) -> Any:
        if has_state(own):
            _load(own, saved)
            return own
        if not (isinstance(own, Mapping | list | tuple) and isinstance(saved, Mapping | list | tuple)):
            return saved
        held = dict(tree.children(own))
        return tree.rebuilt(saved, [(name, with_objects(held.get(name), node)) for name, node in tree.children(saved)])

    (getattr(part, "load_state_dict", None) or part.set_state_dict)(with_objects(_own_state(part), state))
    if (training := training_of(part)) and training.is_scheduler(part):
        training.after_load(part)


def _own_state(part: Any) -> Mapping[Any, Any]:
    state = part.state_dict()
    if not isinstance(state, Mapping):
        raise CheckpointError(f"The state_dict() of {a_type(part)} gives {a_type(state)}. Have it give a dict.")
    return state


def _scheduler_framework(state: Mapping[Any, Any]) -> str | None:
    if "last_lr" in state and "last_epoch" in state:
        return "paddle"
    # A whole checkpoint, or PaddleDetection's optimizer file, may have a "last_epoch" of its own.
    is_whole = any(isinstance(value, Mapping) for value in state.values()) and not {"base_lrs", "_last_lr"} & {*state}
    return "torch" if ("last_epoch" in state and not is_whole) or "_schedulers" in state else None


def _scaler_count(state: Mapping[Any, Any]) -> str | None:
    return next((name for name in _GOOD_STEPS if name in state and "scale" in state), None)


def recognizer(part: Any) -> Callable[[Mapping[Any, Any]], bool]:
    """Tells the state of such an object by its keys."""
    training, own = training_of(part), state_of(part)
    if training and training.is_scheduler(part):
        return lambda node: _scheduler_framework(node) is not None
    if _scaler_count(own):
        return lambda node: _scaler_count(node) is not None
    return lambda node: bool(own) and node.keys() == own.keys()


@dataclass(frozen=True)
class StateLoad(PartPlan):
    part: Any
    state: Mapping[Any, Any] | None  # None for a scheduler from the other framework, which only gets its position
    position: tuple[int, float | None] = (0, None)  # the epoch, and the learning rate that the file has for it
    notes: tuple[str, ...] = ()

    def attempt(self, undo: ExitStack) -> PartPlan:
        load = partial(_load, self.part)
        undo.callback(load, copy.deepcopy(state_of(self.part)))
        (epoch, theirs), training = self.position, training_of(self.part)
        try:
            if self.state is not None or training is None:
                load(self.state or {})
                return self
            rate = training.move_to(self.part, epoch, undo)
        except Exception as error:  # the object's own code
            raise MismatchError(f"{type(self.part).__name__} rejects its state in the file: {error}") from error
        note = (
            "The saved scheduler is of another framework, form or number of parameter groups, so only its position, "
            f"{epoch}, was carried over."
        )
        if theirs is not None and not math.isclose(rate, theirs, rel_tol=1e-5):
            note += f" The learning rate at that position is {rate:g}, and the file's was {theirs:g}."
        return replace(self, notes=(note,))

    def finish(self, overflowed: Sequence[str]) -> Outcome:
        return Outcome(self.notes)


def regrouped(saved: Any, own: Any, groups: Regrouping) -> Any:
    """A scheduler's saved state, with each group's values where the live optimizer has that group."""
    if not (isinstance(saved, Mapping | list | tuple) and isinstance(own, Mapping | list | tuple)):
        return saved
    held = dict(tree.children(own))

    def moved(name: object, theirs: Any, ours: Any) -> Any:
        are_lists = isinstance(theirs, list) and isinstance(ours, list) and _PER_GROUP.fullmatch(str(name))
        if are_lists and (len(theirs), len(ours)) == (groups.saved_count, len(groups.sources)):
            return [value if at is None else theirs[at] for at, value in zip(groups.sources, ours)]
        return regrouped(theirs, ours, groups)

    return tree.rebuilt(saved, [(name, moved(name, node, held.get(name))) for name, node in tree.children(saved)])


def plan_state(
    part: Any, saved: Mapping[Any, Any], layout: str | None, source: Checkpoint, *, strict: bool
) -> StateLoad:
    if (
        layout
        and source.layout not in (None, layout)
        and any(isinstance(node, LazyTensor) and node.ndim == 2 for _, node in tree.walk(saved))
    ):
        raise LayoutError(
            f"Cannot tell whether the matrices in the state of {a_type(part)} need transposing for {layout}. Restore "
            "a model as this part, and copy its weights into your object."
        )
    own, training = state_of(part), training_of(part)
    if training and training.is_scheduler(part) and _is_from_other_scheduler(saved, own, part):
        return StateLoad(part, None, _position(part, own, saved))
    theirs, ours = _scaler_count(saved), _scaler_count(own)
    if theirs and ours and theirs != ours:
        scale = number(saved["scale"])
        saved = {
            **own,
            ours: int(number(saved[theirs])),
            "scale": scale if ours == "_growth_tracker" else np.array([scale], "f"),
        }
    # Another version of the same class may keep more private bookkeeping, or torch's old `verbose` flag.
    needed = (name for name in own if name != "verbose" and not str(name).startswith("_"))
    if strict and (absent := [name for name in needed if name not in saved]):
        raise MismatchError(
            f"The state in the file lacks {some(absent)}. Was it saved from the same class?", missing=absent
        )
    real = partial(_real, arrays.recorded(source), layout)
    return StateLoad(part, {**own, **{name: _like(own.get(name), value, real) for name, value in saved.items()}})


def _is_from_other_scheduler(saved: Mapping[Any, Any], own: Mapping[Any, Any], scheduler: Any) -> bool:
    """Whether the saved state is from the other framework, a trainer's own scheduler, or other parameter groups."""
    has_only_position = "last_epoch" in saved and saved.keys() <= {"last_epoch", "last_batch_iteration"}
    has_other_groups = "base_lrs" in own and len(saved.get("base_lrs", own["base_lrs"])) != len(own["base_lrs"])
    return _scheduler_framework(saved) != framework_of(scheduler) or has_only_position or has_other_groups


def _position(part: Any, own: Mapping[Any, Any], saved: Mapping[Any, Any]) -> tuple[int, float | None]:
    if any("last_epoch" not in state or "num_bad_epochs" in state for state in (saved, own)):
        raise CheckpointError(
            f"The saved scheduler is of another framework or form, and {type(part).__name__} has no position, such as "
            "last_epoch, that could be carried over. Leave it out of the parts."
        )
    epoch, rates = int(number(saved["last_epoch"])), saved.get("_last_lr") or [saved.get("last_lr")]
    if own["last_epoch"] > epoch:
        raise MismatchError(
            "The live scheduler is past the file's position, and can only be stepped forward. Build a new one."
        )
    return epoch, number(rates[0]) if isinstance(rates, list) and rates[0] is not None else None


def _like(own: Any, saved: Any, real: Callable[[Any, LazyTensor], Any]) -> Any:
    """`saved` with real tensors. `real` makes each, given what the object has in its place."""
    if isinstance(saved, tree.Placeholder):  # torch.save pickled an object, of which we have only the attributes
        saved = saved.attributes if isinstance(own, Mapping) else own
    if isinstance(own, Mapping) and isinstance(saved, Mapping) and "last_epoch" in own:  # a scheduler inside this one
        return {name: _like(node, saved.get(name, node), real) for name, node in own.items()}
    if isinstance(saved, Mapping | list | tuple):
        held = dict(tree.children(own))
        items = [
            (name, node if isinstance(node, tree.Placeholder) else _like(held.get(name), node, real))
            for name, node in tree.children(saved)
        ]
        return tree.rebuilt(saved, items)
    return real(own, saved) if isinstance(saved, LazyTensor) else saved


def _real(recorded: Mapping[LazyTensor, str], layout: str | None, own: Any, tensor: LazyTensor) -> Any:
    """A real tensor of the library that the object uses there. If it has none yet, a numpy array stays one."""
    was, backend = recorded.get(tensor, ""), find_backend(own)
    name = backend.name if backend else was if was == "numpy" else layout or (was if was in sys.modules else "numpy")
    return tensor.numpy() if name == "numpy" else tensor.to(name)
