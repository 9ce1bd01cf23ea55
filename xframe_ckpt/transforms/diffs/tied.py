"""Tied keys, of which a live model has all and a file often only one."""

from collections.abc import Collection, Mapping
from typing import Any

from xframe_ckpt.checkpoint import Checkpoint, Entry
from xframe_ckpt.tensors import LazyTensor


def groups(model: Checkpoint) -> list[list[str]]:
    keys: dict[LazyTensor, list[str]] = {}
    for key, tensor in model.items():
        keys.setdefault(tensor, []).append(key)
    return [group for group in keys.values() if len(group) > 1]


def labelled(model: Checkpoint) -> Checkpoint:
    """With a label on each tie, which lasts when one of its keys is transposed."""
    unlabelled = [group for group in groups(model) if not any(model.entries[key].tie for key in group)]
    return model.updated({key: model.entries[key].but(tie=group[0]) for group in unlabelled for key in group})


def between(base: Checkpoint, tuned: Checkpoint) -> dict[str, Any] | None:
    """What a diff records."""
    return {"base": before, "tuned": groups(tuned)} if (before := groups(base)) else None


def completed(base: Checkpoint, ties: Mapping[str, Any]) -> Checkpoint:
    """With the keys that the diff's base had, and that this one leaves out because they are tied."""
    added: dict[str, Entry] = {}
    for group in ties.get("base", ()):
        if stored := next((base.entries[key] for key in group if key in base), None):
            added |= {key: stored.but(axes=None, evidence=None, name=None) for key in group if key not in base}
    return base.updated(added) if added else base


def without(result: Checkpoint, added: Collection[str], ties: Mapping[str, Any]) -> Checkpoint:
    """Without the keys that `completed` added, unless the tuned model has untied them."""
    kept = (group for group in ties.get("tuned", ()) if any(key not in added for key in group))
    spare = {key for group in kept for key in group if key in added}
    return result.only(key for key in result if key not in spare) if spare else result
