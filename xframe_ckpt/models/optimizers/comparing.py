"""Whether a file's optimizer is of the live one's kind, and how their settings differ."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from xframe_ckpt.base import CheckpointError, MismatchError, some
from xframe_ckpt.checkpoint.optimizer_state import MASTER, POWERS
from xframe_ckpt.models.optimizers.live import LiveOptimizer
from xframe_ckpt.models.optimizers.saved import SavedOptimizer
from xframe_ckpt.models.optimizers.translating import number
from xframe_ckpt.models.training_adapter import OptimizerFacts

Settings = Mapping[str, Any]

_SETTINGS = (
    "lr",
    "betas",
    "eps",
    "weight_decay",
    "decoupled_weight_decay",
    "momentum",
    "nesterov",
    "dampening",
    "maximize",
)
_ADAM_STATE = ({"step", "exp_avg", "exp_avg_sq"}, {"moment1", "moment2", *POWERS})  # in torch and in Paddle


def check_kind(saved: SavedOptimizer, optimizer: LiveOptimizer) -> None:
    live, adapter, changes_framework = optimizer.facts, optimizer.adapter, saved.framework != optimizer.adapter.name
    if changes_framework and None in (saved.kind, live.kind):
        odd = saved.description if live.kind else live.name
        raise CheckpointError(
            f"Only SGD, Adam and AdamW can change frameworks, and {odd} is none of them. "
            "Leave the optimizer out of the parts."
        )
    slots = {slot for state in saved.slots.values() for slot in state} - {MASTER}
    settings = saved.groups[0][0] if saved.groups else {}
    if adapter.name == saved.framework == "paddle":  # its files name only the slots, which its classes list
        same = live.kind is not None or saved.name in (None, live.name)
    else:
        same = _is_same_kind(saved, live, slots)
    if same and slots and not changes_framework and (live.kind is None or adapter.name == "paddle"):
        same = optimizer.training.takes_slots(optimizer.optimizer, settings, slots)
    if not same:
        raise MismatchError(
            f"The file has {saved.description}, and the live optimizer is {live.name}. Build the same optimizer, or "
            "leave it out of the parts."
        )
    for key, own in saved.slots.items() if saved.kind == "adam" else ():
        if own.keys() - {MASTER} and not any(own.keys() >= needed for needed in _ADAM_STATE):
            raise MismatchError(f"The file's Adam state for {key!r} is incomplete: it has only {some(own)}.")
    has_maximum = not slots.isdisjoint(("max_exp_avg_sq", "moment2_max"))
    if slots and live.kind == "adam" and has_maximum != bool(live.groups[0].settings.get("amsgrad")):
        raise MismatchError(
            f"The file's Adam had amsgrad={has_maximum}, and the live one does not. Build it with "
            f"amsgrad={has_maximum}."
        )


def _is_same_kind(saved: SavedOptimizer, live: OptimizerFacts, slots: set[str]) -> bool:
    if saved.kind != live.kind and (slots or saved.groups):
        return False
    if live.kind is not None or saved.name:
        return live.kind is not None or saved.name == live.name
    # torch's files name no class, so the names of the settings must tell. A later version may have more.
    theirs = {*(saved.groups[0][0] if saved.groups else ())} - {"initial_lr"}
    ours = {*live.groups[0].settings} - {"initial_lr"}
    return theirs <= ours or ours <= theirs


def differences(
    saved: Settings, own: Settings, firsts: tuple[Settings, Settings], live: OptimizerFacts
) -> Iterator[str]:
    """Between a group in the file and one of the live optimizer's, in words. `firsts` are each side's first group."""
    for name in _SETTINGS:
        old, new = _plain(saved.get(name)), _plain(own.get(name))
        if None in (old, new):
            continue
        if name == "lr" and (
            "initial_lr" in own or live.scheduler is not None
        ):  # the scheduler sets all but the ratios
            bases = [_plain(first.get("lr")) for first in firsts]
            if not all(bases):
                continue
            name, old, new = "the ratio of a group's lr to the first group's", old / bases[0], new / bases[1]
        if not _same(old, new):
            yield f"{name} is {old} in the file and {new} in the live optimizer"


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return number(value) if hasattr(value, "shape") else value


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return all(map(_same, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=1e-6)
    return bool(a == b)
