"""An optimizer's state as a file has it, with its slots put under the keys of their weights."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xframe_ckpt.base import Fix, MismatchError, SourceError
from xframe_ckpt.checkpoint import LINEAR_AXES, Checkpoint, unwrapped
from xframe_ckpt.checkpoint.optimizer_state import MARK, MASTER, PADDLE_SLOT, POWERS, VERSION, paddle_kind, torch_kind
from xframe_ckpt.tensors import LazyTensor, Shape

SCALAR_SLOTS = ("step", *POWERS)

_PADDLE_SLOT = re.compile(rf"(_fp32_master_\d+)?_{PADDLE_SLOT}")


class Part(NamedTuple):
    """One of the parameters that attached rules joined into a stored weight."""

    name: str  # the ending of its key that tells it from the others
    size: int
    scalars: Mapping[str, Any] | None  # None if it had no state


def scalars(slots: Mapping[str, Any]) -> dict[str, Any] | None:
    """The slots that are about a whole parameter, such as its step. None if it has no state."""
    found = {name: value for name, value in slots.items() if name in SCALAR_SLOTS or not getattr(value, "shape", ())}
    return found if slots else None


@dataclass(frozen=True)
class SavedOptimizer:
    framework: str
    name: str | None  # its class, where the file says
    kind: str | None
    slots: Mapping[str, Mapping[str, Any]]  # by the source's keys
    groups: Sequence[tuple[Mapping[str, Any], Sequence[str]]]  # settings and keys; Paddle's files have none
    matched_by: str
    has_state: bool  # even if none of it found a weight
    parts: Mapping[str, Sequence[Part]] = field(default_factory=dict)  # by the source's keys

    @property
    def description(self) -> str:
        names = sorted({slot for slots in self.slots.values() for slot in slots})
        return self.name or f"a {self.framework} optimizer whose state has {', '.join(names) or 'no tensors'}"


class Candidate(NamedTuple):
    """A source's weight that a live optimizer's group trains, or could."""

    key: str
    is_trainable: bool
    place: tuple[int, int]  # among the parts, and in its own


Groups = Sequence[Sequence[Candidate]]


def looks_like_one(node: Mapping[Any, Any]) -> bool:
    is_paddles = any(isinstance(key, str) and re.search(r"\.[wb]_\d+__?[a-z].*_\d+\Z", key) for key in node)
    return MARK in node or {"state", "param_groups"} <= node.keys() or "LR_Scheduler" in node or is_paddles


def is_torch_state_dict(node: Mapping[Any, Any]) -> bool:
    return "param_groups" in node


def read(
    node: Mapping[Any, Any], weights: Checkpoint, groups: Groups, orders: Callable[[], Mapping[str, Groups]]
) -> SavedOptimizer:
    """`weights` are the source's, and `groups` those that each of the live optimizer's groups is made from.

    `orders` gives the same groups in each order that a file without names may have them in.
    """
    if MARK not in node and not is_torch_state_dict(node):
        _require(isinstance(node.get("master_weights", {}), Mapping), "Paddle's")
        return _from_paddle(node, weights, groups)
    if MARK in node and node[MARK] != VERSION:
        raise SourceError(f"The optimizer's state is of version {node[MARK]!r}. Upgrade xframe_ckpt to read it.")
    slots, saved = (node.get(name) for name in (("slots", "groups") if MARK in node else ("state", "param_groups")))
    _require(
        isinstance(slots, Mapping)
        and all(isinstance(each, Mapping) for each in slots.values())
        and isinstance(saved, list | tuple)
        and bool(saved)
        and all(isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple) for group in saved),
        "xframe_ckpt's" if MARK in node else "torch's",
    )
    if MARK not in node:
        return _from_torch(node, weights, groups, orders)
    _require(
        node.get("framework") in LINEAR_AXES
        and all(isinstance(key, str) for group in node["groups"] for key in group["params"]),
        "xframe_ckpt's",
    )
    listed = [({name: v for name, v in group.items() if name != "params"}, group["params"]) for group in node["groups"]]
    return SavedOptimizer(
        node["framework"], node.get("class"), node.get("kind"), node["slots"], listed, "key", bool(slots), _parts(node)
    )


def _parts(node: Mapping[Any, Any]) -> dict[str, list[Part]]:
    try:
        found = {key: [Part(**part) for part in parts] for key, parts in node.get("parts", {}).items()}
    except (AttributeError, TypeError):
        found = None
    _require(
        found is not None and all(isinstance(p.scalars, Mapping | None) for parts in found.values() for p in parts),
        "xframe_ckpt's",
    )
    return found or {}


def _require(is_well_formed: bool, whose: str) -> None:
    if not is_well_formed:
        raise SourceError(
            f"The saved optimizer looks like {whose}, but lacks the dicts and lists that such a state has."
        )


def _from_paddle(node: Mapping[Any, Any], weights: Checkpoint, groups: Groups) -> SavedOptimizer:
    """Its keys hold the names that one process generated, and only the weights' file says whose they were."""
    preferred_last = [*weights, *(candidate.key for group in groups for candidate in group)]
    keys = {name: key for key in preferred_last if (name := weights.entries[key].name) and "_fp32_master_" not in name}
    slots: dict[str, dict[str, Any]] = {}
    for label, value in node.items():
        if not isinstance(value, LazyTensor):
            continue
        cuts = (at for at in range(len(label) - 1, 0, -1) if label[at] == "_" and label[:at] in keys)
        at = next((at for at in cuts if _PADDLE_SLOT.fullmatch(label, at)), None)
        found = _PADDLE_SLOT.fullmatch(label, at) if at else None
        if found is None:
            raise MismatchError(
                f"The optimizer's {label!r} is for no weight that was loaded. A .pdopt file uses the parameter names "
                "that one process generated, so it needs the .pdparams that paddle.save wrote from the same live "
                "model."
            )
        slots.setdefault(keys[label[:at]], {})[found["slot"]] = value
    for name, value in node.get("master_weights", {}).items():
        if name in keys:
            slots.setdefault(keys[name], {})[MASTER] = value
    return SavedOptimizer("paddle", None, paddle_kind(slots), slots, [], "the names in the weights' file", bool(slots))


def _from_torch(
    node: Mapping[Any, Any], weights: Checkpoint, groups: Groups, orders: Callable[[], Mapping[str, Groups]]
) -> SavedOptimizer:
    # torch.distributed.checkpoint makes text of the state's indices, and its helpers put names in their place.
    state = {str(index): slots for index, slots in node["state"].items()}
    saved = [{**group, "params": list(map(str, group["params"]))} for group in node["param_groups"]]
    if not all(index.isdigit() for group in saved for index in group["params"]):
        saved = [{**group, "param_names": group["params"]} for group in saved]

    def shape_of(index: str) -> Shape | None:
        slots = {} if "history_size" in saved[0] else state.get(index, {})  # LBFGS's are for all weights at once
        shapes = (
            value.shape for slot, value in slots.items() if isinstance(value, LazyTensor) and slot not in SCALAR_SLOTS
        )
        return max(shapes, key=math.prod, default=None)

    keys, matched_by = _by_name(saved, groups), "name"
    if keys is None:
        keys, matched_by = _by_order(saved, orders(), weights, shape_of)
    listed = [
        (
            {name: value for name, value in group.items() if name not in ("params", "param_names")},
            [keys[index] for index in group["params"] if index in keys],
        )
        for group in saved
    ]

    found = {keys[index]: slots for index, slots in state.items() if index in keys}
    return SavedOptimizer("torch", None, torch_kind(saved[0]), found, listed, matched_by, any(state.values()))


def _by_order(
    saved: Sequence[Any], orders: Mapping[str, Groups], weights: Checkpoint, shape_of: Callable[[Any], Any]
) -> tuple[dict[Any, str], str]:
    """The one reading that fits the saved shapes."""
    by_model = Fix("take the live model's order, as torch's own loader does", {"optimizer_order": "model"})
    if not orders:
        raise MismatchError(
            "The saved optimizer knows its weights only by their order, and safetensors files and distributed "
            "folders do not keep the order of the weights.",
            by_model,
        )
    for matched_by, match in (("order and shape", _by_position), ("shape", _by_shape)):
        readings = {
            name: keys for name, order in orders.items() if (keys := match(saved, order, weights, shape_of)) is not None
        }
        first, last = (list(readings.values())[at] if readings else {} for at in (0, -1))
        if (index := next((index for index in first if last.get(index) != first[index]), None)) is not None:
            raise MismatchError(
                "The saved optimizer knows its weights only by their order, and two orders fit. Its parameter "
                f"{index} is {first[index]!r} in the order of the file's keys, and {last.get(index)!r} in the live "
                "model's.",
                by_model,
                Fix("take the order of the file's keys", {"optimizer_order": "file"}),
                readings={name: list(keys.values()) for name, keys in readings.items()},
            )
        if readings:
            return first, matched_by
    raise MismatchError(
        f"The saved optimizer's groups of {[len(group['params']) for group in saved]} parameters do not line up with "
        f"the live optimizer's groups of {[len(group) for group in next(iter(orders.values()))]}, in number or in "
        "shape, and the file has no parameter names. Build the same groups, in the same order."
    )


def _can_be(slot: Sequence[int] | None, weight: Sequence[int]) -> bool:
    """A slot has its weight's shape, or like Adafactor's, that shape summed over some axes."""
    return slot is None or (len(slot) == len(weight) and all(size in (1, full) for size, full in zip(slot, weight)))


def _by_name(saved: Sequence[Any], groups: Groups) -> dict[Any, str] | None:
    if not all("param_names" in group for group in saved):
        return None
    endings: dict[str, list[str]] = {}
    for key in dict.fromkeys(candidate.key for group in groups for candidate in group):
        segments = re.split(r"[./]", unwrapped(key))
        for start in range(len(segments)):
            endings.setdefault(".".join(segments[start:]), []).append(key)
    named = {
        index: endings.get(unwrapped(name), [])
        for group in saved
        for index, name in zip(group["params"], group["param_names"])
    }
    # "0.weight" ends "block.0.weight" too, and then the key with nothing more is meant.
    keys = {index: min(found, key=len) for index, found in named.items() if found}
    return keys if keys and len(set(keys.values())) == len(keys) else None


def _by_position(
    saved: Sequence[Any], groups: Groups, weights: Checkpoint, shape_of: Callable[[Any], Any]
) -> dict[Any, str] | None:
    def fits(index: Any, key: str) -> bool:
        return _can_be(shape_of(index), weights[key].shape)

    keys: dict[Any, str] = {}
    for group, candidates in zip(saved, groups):
        choices = ([each.key for each in candidates], [each.key for each in candidates if each.is_trainable])
        choice = next(
            (c for c in choices if len(c) == len(group["params"]) and all(map(fits, group["params"], c))), None
        )
        if choice is None:
            return None
        keys.update(zip(group["params"], choice))
    return keys if len(saved) == len(groups) else None


def _by_shape(
    saved: Sequence[Any], groups: Groups, weights: Checkpoint, shape_of: Callable[[Any], Any]
) -> dict[Any, str] | None:
    """For groups that were formed differently. Order still tells, as long as no shape is in two groups."""
    live: dict[Any, list[tuple[int, str]]] = {}
    stored: dict[Any, list[tuple[int, Any]]] = {}
    for number, candidates in enumerate(groups):
        for key in (each.key for each in candidates if each.is_trainable):
            live.setdefault(weights[key].shape, []).append((number, key))
    for number, group in enumerate(saved):
        for index in (index for index in group["params"] if shape_of(index) is not None):
            stored.setdefault(shape_of(index), []).append((number, index))
    counts = [{shape: len(members) for shape, members in side.items()} for side in (live, stored)]
    keys = {index: key for shape in stored for (_, index), (_, key) in zip(stored[shape], live.get(shape, ()))}
    places = {each.key: each.place for candidates in groups for each in candidates}
    runs = ([places[keys[index]] for index in group["params"] if index in keys] for group in saved)
    is_scattered = any(len(dict(members)) > 1 for side in (live, stored) for members in side.values())
    has_equal_shapes = any(len(members) > 1 for members in stored.values())
    is_out_of_order = has_equal_shapes and any(run != sorted(run) for run in runs)
    return None if counts[0] != counts[1] or is_scattered or is_out_of_order else keys
