"""What an optimizer keeps for no parameter, such as a wrapper's counter. It stays with its class and its framework."""

from collections.abc import Mapping
from typing import Any

from xframe_ckpt.base import some, warn
from xframe_ckpt.checkpoint.optimizer_state import MARK
from xframe_ckpt.models.optimizers.live import LiveOptimizer
from xframe_ckpt.models.training_adapter import OwnState

KEY = "own_state"


def to_save(live: LiveOptimizer) -> dict[str, Any]:
    own = live.facts.own_state
    return {KEY: {"class": type(live.optimizer).__name__, **own._asdict()}} if any(own) else {}


def split(node: Mapping[Any, Any]) -> tuple[Mapping[Any, Any], OwnState]:
    """A saved optimizer without its own state, and that state."""
    if MARK in node:
        own = _mapping(node.get(KEY))
        return node, OwnState(*(_mapping(own.get(name)) for name in OwnState._fields))
    groups, state = node.get("param_groups"), node.get("state")
    if not (isinstance(groups, list | tuple) and isinstance(state, Mapping)):
        return node, OwnState()
    listed = (_mapping(group).get("params") for group in groups)
    indices = {str(index) for each in listed if isinstance(each, list | tuple) for index in each}
    shared = {name: value for name, value in state.items() if str(name) not in indices and not str(name).isdigit()}
    added = {name: value for name, value in node.items() if name not in ("state", "param_groups")}
    return {**node, "state": {name: state[name] for name in state if name not in shared}}, OwnState(added, shared)


def to_restore(live: LiveOptimizer, node: Mapping[Any, Any], saved: OwnState) -> tuple[OwnState, list[str]]:
    """What the live optimizer takes of it, and notes."""
    own, name = live.facts.own_state, type(live.optimizer).__name__
    if _mapping(node.get(KEY)).get("class") == name:
        return saved, []
    added = {key: value for key, value in saved.added.items() if key in own.added}
    shared = saved.shared if live.adapter.name == "torch" else {}
    absent = [key for key in own.added if key not in added]
    left = [key for key in (*saved.added, *saved.shared) if key not in added and key not in shared]
    notes = warn(
        [f"The file lacks {some(absent)} of {name}'s own state, so those keep their current values."] * bool(absent)
    )
    return OwnState(added, shared), [
        *notes,
        *[f"Ignored the file's {some(left)}, which {name} does not keep."] * bool(left),
    ]


def _mapping(node: object) -> Mapping[Any, Any]:
    return node if isinstance(node, Mapping) else {}
