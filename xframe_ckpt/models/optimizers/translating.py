"""SGD's and Adam's slots in the other framework's terms. torch counts steps; Paddle keeps each beta to the step + 1."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from xframe_ckpt.base import CheckpointError, Fix, MismatchError
from xframe_ckpt.checkpoint.optimizer_state import POWERS
from xframe_ckpt.tensors import LAZY, Array, LazyTensor

_PADDLE_NAMES = {
    "momentum_buffer": "velocity",
    "exp_avg": "moment1",
    "exp_avg_sq": "moment2",
    "max_exp_avg_sq": "moment2_max",
}
_TORCH_NAMES = {paddle: torch for torch, paddle in _PADDLE_NAMES.items()}
_SMALLEST_POWER = 1e-37  # below this a float32 loses digits, and soon stops moving
_MOST_STEPS = 10_000_000


def number(value: Any) -> float:
    """A count or a rate from a checkpoint, which may have saved it as a tensor."""
    if isinstance(value, LazyTensor) and math.prod(value.shape) == 1:
        return float(LAZY.cast(value, "float64").numpy().item())
    try:
        return float(value)
    except (TypeError, ValueError):
        raise MismatchError(f"The checkpoint has {value!r:.80} where a number should be.") from None


@lru_cache(maxsize=8)
def _powers(beta: float) -> Array:
    """What Paddle holds after each step, rounded as it rounds them, for as long as they differ."""
    steps = min(_MOST_STEPS, np.log(_SMALLEST_POWER) / np.log(beta)) if 0 < beta < 1 else 1
    return np.multiply.accumulate(np.full(max(1, int(steps)), beta, np.float32))


def _step_of(power: float, beta: float) -> int | None:
    powers = _powers(beta)
    nearest = min(int(np.searchsorted(-powers, -np.float32(power * (1 + (1 - beta) / 2)))), len(powers) - 1)
    return nearest if power > 0 and abs(powers[nearest] / power - 1) < (1 - beta) / 4 else None


def _recovered_step(slots: Mapping[str, Any], betas: tuple[float, float]) -> int:
    moving = [
        (power, beta) for name, beta in zip(POWERS, betas) if (power := number(slots[name])) > 2 * _SMALLEST_POWER
    ]
    steps = {_step_of(power, beta) for power, beta in moving}
    step = steps.pop() if len(steps) == 1 else None
    if step is None and moving:
        raise CheckpointError(
            f"The saved run did not use the live optimizer's betas {betas}, so Adam's step count, which Paddle stores "
            "only as powers of the betas, cannot be recovered. Build the optimizer with the saved run's betas.",
            Fix("go on with the new betas instead, by giving the step count", {"optimizer_step": ...}),
        )
    if step is None:
        raise CheckpointError(
            "Paddle's Adam stores its step count only as powers of the betas, and those have underflowed to zero.",
            Fix("give the step count", {"optimizer_step": ...}),
        )
    return step


def adam_counters(framework: str, settings: Mapping[str, Any], step: int) -> dict[str, LazyTensor]:
    """The slots in which that framework's Adam says that it has taken `step` steps."""
    if framework == "torch":
        return {"step": LAZY.from_host(np.array(step, np.float32), "float32")}
    powers = (_powers(beta)[step] if step < len(_powers(beta)) else beta ** (step + 1) for beta in settings["betas"])
    return {name: LAZY.from_host(np.array([power], np.float32), "float32") for name, power in zip(POWERS, powers)}


def _to_torch(slots: Mapping[str, Any], settings: Mapping[str, Any], step: int | None) -> dict[str, Any]:
    found = {_TORCH_NAMES[name]: value for name, value in slots.items() if name in _TORCH_NAMES}
    if POWERS[0] in slots:
        count = _recovered_step(slots, tuple(settings["betas"])) if step is None else step
        found |= adam_counters("torch", settings, count)
    return found


def _to_paddle(slots: Mapping[str, Any], settings: Mapping[str, Any], _: int | None) -> dict[str, Any]:
    found = {_PADDLE_NAMES[name]: value for name, value in slots.items() if name in _PADDLE_NAMES and value is not None}
    if "exp_avg" in slots:
        found |= adam_counters("paddle", settings, int(number(slots["step"])))
    return found


# These are not in the adapters, because the framework that wrote a file need not be installed.
TRANSLATIONS = {"torch": _to_torch, "paddle": _to_paddle}
