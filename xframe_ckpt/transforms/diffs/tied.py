"""Tied keys, of which a live model has all and a file often only one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from xframe_ckpt.base import some
from xframe_ckpt.checkpoint import IN_OUT, Checkpoint, Entry
from xframe_ckpt.tensors import LazyTensor, measures
from xframe_ckpt.transforms.lazy_ops import is_all_zeros, transposed
from xframe_ckpt.transforms.library_keys import as_saved
from xframe_ckpt.transforms.roles import families
from xframe_ckpt.transforms.roles.classes import model_class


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


def following(alias: Entry, leader: Entry) -> Entry:
    """`alias` with the values of the tensor that it is tied to."""
    is_flipped = (alias.axes == IN_OUT) != (leader.axes == IN_OUT) or alias.shape != leader.shape
    return alias.but(tensor=transposed(leader.tensor) if is_flipped else leader.tensor)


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


def between(base: Checkpoint, tuned: Checkpoint, *, with_aliases: bool) -> dict[str, Any] | None:
    """What a diff records. With the aliases, a scale can reach the tied keys that only the tuned model lists."""
    before, pairs = groups(base), aliases(base, tuned) if with_aliases else []
    return {"base": before, "tuned": groups(tuned) + pairs} if before or pairs else None


def aliases(base: Checkpoint, tuned: Checkpoint) -> list[list[str]]:
    """Each key that only `tuned` has, after a key of both that it is tied to."""
    marks = {mark: key for key, entry in tuned.entries.items() if key in base for mark in (entry.tensor, entry.tie)}
    new = {key: entry for key, entry in tuned.entries.items() if key not in base}
    leaders = {key: marks.get(entry.tensor) or marks.get(entry.tie or entry.tensor) for key, entry in new.items()}
    if not all(leaders.values()):
        leaders |= left_out(base, tuned)
    pairs = ([leader, key] for key, leader in leaders.items() if leader and leader in tuned)
    return [[leader, key] for leader, key in pairs if follower(tuned[key], tuned[leader], tuned[leader])]


def left_out(base: Checkpoint, other: Checkpoint) -> dict[str, str]:
    """The keys of `other` that the base's config ties to one of its own, each with that key."""
    if not base.config or other.keys() <= base.keys():
        return {}
    if found := model_class(replace(base, layout="torch")):
        known = groups(as_saved(found.model, base))
    elif (head := families.output_head(base)) and head.is_tied:
        known = [[head.embedding, *filter(head.is_head, other)]]
    else:
        return {}
    leaders = ((group, next((key for key in group if key in base), None)) for group in known)
    return {key: leader for group, leader in leaders if leader for key in group if key in other and key not in base}


def with_stored_names(source: Checkpoint, base: Checkpoint) -> Checkpoint:
    """A partial state dict may have a tied tensor only under a key that the base leaves out."""
    entries = dict(source.entries)
    for key, leader in left_out(base, source).items() if not base.keys() <= source.keys() else ():
        own, shape = entries[key], base[leader].shape
        own = own.transposed() if own.axes == IN_OUT or own.shape == shape[::-1] != shape else own
        is_doubtful = source.layout == "paddle" and not own.axes and len(shape) == 2 and shape == shape[::-1]
        if leader not in entries and own.shape == shape and not is_doubtful:
            entries[leader] = base.entries[leader].but(tensor=own.tensor, quantized=own.quantized)
            del entries[key]
    return source if entries.keys() == source.keys() else source.with_entries(entries, skeleton={})


def for_sum(base: Checkpoint, delta: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """A delta of two state dicts lists each key of a tie. One that the base leaves out is not a new tensor."""
    leaders = _tied_by_values(base, delta) | left_out(base, delta)
    repeated = {k for k, lead in leaders.items() if lead in delta and follower(delta[k], delta[lead], delta[lead])}
    apart = {}  # the tuned model has untied these
    for key in leaders.keys() - repeated:
        tensor, entry = base[leaders[key]], delta.entries[key]
        apart[key] = entry.but(tensor=transposed(tensor) if entry.axes == IN_OUT else tensor, tie=None)
    return base.updated(apart), delta.only(key for key in delta if key not in repeated) if repeated else delta


def _tied_by_values(base: Checkpoint, delta: Checkpoint) -> dict[str, str]:
    """For a base with no config. Zeros show nothing, since every frozen weight has them."""
    new = [key for key, tensor in delta.items() if key not in base and tensor.ndim == 2]
    head, found = families.output_head(base) if new else None, dict[str, str]()
    for key in new:
        alike = (k for k in delta if k in base and sorted(delta[k].shape) == sorted(delta[key].shape))
        for other in (k for k in alike if follower(delta[key], delta[k], delta[k])):
            is_head = head is not None and head.is_head(key) and other == head.embedding
            if is_head or not is_all_zeros(delta[key]):
                found.setdefault(key, other)
    return found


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
