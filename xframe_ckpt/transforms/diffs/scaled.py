"""Our own additive diffs, scaled, or several of them that were all made from one base."""

from collections.abc import Mapping
from dataclasses import replace

from xframe_ckpt.base import DiffError, some
from xframe_ckpt.checkpoint import IN_OUT, Checkpoint
from xframe_ckpt.tensors import measures
from xframe_ckpt.transforms.diffs import additive, recorded
from xframe_ckpt.transforms.lazy_ops import transposed


def added(
    current: Checkpoint, alone: Checkpoint, start: Checkpoint, diff: Checkpoint, totals: additive.Sums, scale: float
) -> Checkpoint:
    """`current` with the diff's changes too. `alone` is what the diff makes of `start`, its own base."""
    entries, whole, changes = dict(current.entries), [], recorded.changes_of(diff)
    leaders = _new_aliases(changes, recorded.ties_of(diff).get("tuned", []))
    for key, change in changes.items():
        if change.operation == "add" and key in current and current[key].shape == alone[key].shape:
            total = totals.add(key, current[key], diff[key], scale=scale, dtype=change.dtype)
            entries[key] = alone.entries[key].but(tensor=total)
        elif change.operation == "same" or key in leaders:
            continue
        elif current.get(key) == start.get(key):
            entries.pop(key, None)
            entries |= alone.only({key} & alone.keys()).entries
            whole.append(key)
        elif (key in current) != (key in alone) or (key in alone and not measures.same_bits(current[key], alone[key])):
            raise DiffError(
                f"{diff.label} and an earlier diff both change {key!r}, and one of them replaces or removes it, "
                "so they cannot be added together.",
                keys=[key],
            )
    for key, leader in leaders.items():
        tensor, entry = entries[leader].tensor, alone.entries[key]
        is_flipped = (entry.axes == IN_OUT) != (entries[leader].axes == IN_OUT) or entry.shape != alone[leader].shape
        entries[key] = entry.but(tensor=transposed(tensor) if is_flipped else tensor)
    notes = [f"The scale does not apply to {some(whole, 3)}, which the diff replaces or removes."]
    result = alone.with_entries({key: entries[key] for key in (*alone, *entries) if key in entries})
    if alone.config == start.config:  # the earlier diffs may have changed it
        result = replace(result, config=current.config)
    return result.noting(*current.notes[len(start.notes) :], *notes * (scale != 1 and bool(whole)))


def _new_aliases(changes: Mapping[str, recorded.TensorChange], ties: list[list[str]]) -> dict[str, str]:
    """The keys that the diff sets only because its base left them out, each with the key that it is tied to."""
    found: dict[str, str] = {}
    for group in ties:
        own = {key: changes[key] for key in group if key in changes}
        if leader := next((key for key, change in own.items() if change.operation in ("add", "same")), None):
            found |= {key: leader for key, change in own.items() if change.base is None}
    return found
