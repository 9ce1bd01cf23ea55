"""Restoring schedulers, scalers and any other object with a state dict."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from xframe_ckpt.base.errors import CheckpointError, LayoutError, MismatchError
from xframe_ckpt.base.text import a_type, some
from xframe_ckpt.checkpoint import tree
from xframe_ckpt.models.adapter import framework_adapter
from xframe_ckpt.models.optimizers.translating import number
from xframe_ckpt.models.parts.kinds import state_of
from xframe_ckpt.tensors.lazy import LazyTensor

_GOOD_STEPS = ("_growth_tracker", "incr_count")  # a scaler's count, in torch and in Paddle


def _scheduler_framework(state: Mapping[Any, Any]) -> str | None:
    if "last_lr" in state and "last_epoch" in state:
        return "paddle"
    return "torch" if "last_epoch" in state or "_schedulers" in state else None


def _scaler_count(state: Mapping[Any, Any]) -> str | None:
    return next((name for name in _GOOD_STEPS if name in state and "scale" in state), None)


def recognizer(part: Any) -> Callable[[Mapping[Any, Any]], bool]:
    """Tells the state of such an object by its keys."""
    adapter, own = framework_adapter(part), state_of(part)
    if adapter and adapter.training.is_scheduler(part):
        return lambda node: _scheduler_framework(node) is not None
    if _scaler_count(own):
        return lambda node: _scaler_count(node) is not None
    return lambda node: bool(own) and node.keys() == own.keys()


class StateLoad:
    """Making one checks what can be checked. `run` can be undone; `finish` comes after the optimizers."""

    def __init__(self, part: Any, saved: Mapping[Any, Any], framework: str, *, strict: bool, crosses: bool) -> None:
        if crosses and any(isinstance(node, LazyTensor) and node.ndim == 2 for _, node in tree.walk(saved)):
            raise LayoutError(
                f"Nothing says whether the matrices of {a_type(part)} need transposing for {framework}. "
                "Give a model as this part, and copy from that."
            )
        self._part, self._adapter, self._own = part, framework_adapter(part), state_of(part)
        self.notes: list[str] = []
        self._state: Any = None
        self._saved = saved
        adapter = self._adapter
        if adapter and adapter.training.is_scheduler(part) and _scheduler_framework(saved) != adapter.name:
            if any("last_epoch" not in state or "num_bad_epochs" in state for state in (saved, self._own)):
                raise CheckpointError(
                    f"{type(part).__name__} has no position that could change frameworks. Leave it out."
                )
            if self._own["last_epoch"] > number(saved["last_epoch"]):
                raise MismatchError("It is past the file's position, and can only be stepped forward. Build a new one.")
            return
        theirs, ours = _scaler_count(saved), _scaler_count(self._own)
        if theirs and ours and theirs != ours:
            scale = number(saved["scale"])
            saved = {
                **self._own,
                ours: int(number(saved[theirs])),
                "scale": scale if ours == "_growth_tracker" else np.array([scale], "f"),
            }
        # Another version of the same class may keep more private bookkeeping, or torch's old `verbose` flag.
        needed = (name for name in self._own if name != "verbose" and not str(name).startswith("_"))
        absent = [name for name in needed if name not in saved]
        if absent and strict:
            raise MismatchError(f"Its state in the file lacks {some(absent)}. Is it of the same class?")
        self._state = {
            **self._own,
            **{name: _like(self._own.get(name), value, framework) for name, value in saved.items()},
        }

    def _load(self, state: Any) -> None:
        (getattr(self._part, "load_state_dict", None) or self._part.set_state_dict)(state)

    def run(self) -> Callable[[], None]:
        """Returns what undoes it."""
        before = copy.deepcopy(self._own)
        if self._state is not None:
            try:
                self._load(self._state)
            except Exception as error:  # the object's own loader
                self._load(before)
                raise MismatchError(f"{type(self._part).__name__} rejects its state in the file: {error}") from error
        return lambda: self._load(before)

    def finish(self) -> None:
        if self._state is not None or self._adapter is None:
            return
        epoch = int(number(self._saved["last_epoch"]))
        rate = self._adapter.training.move_to(self._part, epoch)
        theirs = number(self._saved.get("last_lr", self._saved.get("_last_lr", [rate])[0]))
        note = f"Only its position, {epoch}, changed frameworks."
        if not math.isclose(rate, theirs, rel_tol=1e-5):
            note += f" Its learning rate there is {rate:g}, and the file's {theirs:g}."
        self.notes.append(note)


def _like(own: Any, saved: Any, framework: str) -> Any:
    """`saved` with real tensors: numpy's where the object keeps numpy's, and otherwise its framework's."""

    def real(node: Any) -> Any:
        if not isinstance(node, LazyTensor):
            return node
        return node.numpy() if isinstance(own, np.ndarray) else node.to(framework)

    return tree.mapped(saved, real)
