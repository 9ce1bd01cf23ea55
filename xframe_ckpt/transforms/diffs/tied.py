"""Tied keys, of which a live model has all and a file often only one."""

from collections.abc import Collection, Mapping
from typing import Any

from xframe_ckpt.base import some
from xframe_ckpt.checkpoint import Checkpoint, Entry
from xframe_ckpt.tensors import LazyTensor, measures
from xframe_ckpt.transforms.lazy_ops import transposed


def keys_by_tensor(model: Checkpoint) -> dict[LazyTensor, list[str]]:
    keys: dict[LazyTensor, list[str]] = {}
    for key, tensor in model.items():
        keys.setdefault(tensor, []).append(key)
    return keys


def groups(model: Checkpoint) -> list[list[str]]:
    """The keys that are one tensor."""
    return [group for group in keys_by_tensor(model).values() if len(group) > 1]


def follower(tensor: LazyTensor, leader: LazyTensor, new: LazyTensor) -> LazyTensor | None:
    """What `tensor` becomes when `leader` becomes `new`. None if their values show that they are not tied."""
    if measures.same_bits(tensor, leader):
        return new
    is_paddles_head = leader.ndim == new.ndim == 2 and measures.same_bits(tensor, transposed(leader))
    return transposed(new) if is_paddles_head else None


def with_ties_kept(base: Checkpoint, result: Checkpoint, listed: Collection[str]) -> Checkpoint:
    """A diff may list only one of two tied keys, as a file that transformers saved does. The other changes with it."""
    changed = [key for key in listed if key in base and key in result and result[key] != base[key]]
    leaders: dict[object, str] = {mark: key for key in changed for mark in (base[key], base.entries[key].tie) if mark}
    followers = {}
    for key, entry in base.entries.items():
        if key in listed or (leader := leaders.get(entry.tensor, leaders.get(entry.tie))) is None:
            continue
        if (new := follower(entry.tensor, base[leader], result[leader])) is not None:
            change = entry.replaced if new is result[leader] else entry.after  # which refuses to move quantized values
            followers[key] = change(f"tied to {leader}", new)
    notes = [f"{some(followers, 3)} changed too, being tied to a tensor that changed."] if followers else []
    return result.updated(followers).noting(*notes)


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
