"""Our own additive diffs, scaled, or several of them that were all made from one base."""

from dataclasses import replace

from xframe_ckpt.base import DiffError, some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.tensors import measures
from xframe_ckpt.transforms.diffs import additive, recorded, tied


def added(
    current: Checkpoint, alone: Checkpoint, start: Checkpoint, diff: Checkpoint, totals: additive.Sums, scale: float
) -> Checkpoint:
    """`current` with the diff's changes too. `alone` is what the diff makes of `start`, its own base."""
    entries, whole, leaders = dict(current.entries), [], recorded.new_aliases(diff)
    for key, change in recorded.changes_of(diff).items():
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
    entries |= {key: tied.following(alone.entries[key], entries[leader]) for key, leader in leaders.items()}
    notes = [f"The scale does not apply to {some(whole, 3)}, which the diff replaces or removes."]
    result = alone.with_entries({key: entries[key] for key in (*alone, *entries) if key in entries})
    if alone.config == start.config:  # the earlier diffs may have changed it
        result = replace(result, config=current.config)
    return result.noting(*current.notes[len(start.notes) :], *notes * (scale != 1 and bool(whole)))
