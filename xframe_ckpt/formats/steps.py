"""The state in a CheckpointManager's step that differs from rank to rank.

Tensors that differ among the ranks are under "xframe_ranks/RANK/". The record's section of that name has each rank's
own nesting and plain values, for the parts where they differ.
"""

from collections.abc import Collection
from dataclasses import replace

from xframe_ckpt.checkpoint import Checkpoint, Entry, tree
from xframe_ckpt.formats import values
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.tensors import Unreadable

SECTION = "xframe_ranks"
STATE, MARKER = "state.safetensors", "xframe_step.json"  # a step's two files


def rank_key(rank: int, key: str) -> str:
    return f"{SECTION}/{rank}/{key}"


def as_whole(step: Checkpoint) -> Checkpoint:
    """The state that is the same on all ranks. A tensor that differs among them is listed, but cannot be read."""
    if SECTION not in step.sections:
        return step
    entries = {key: entry for key, entry in step.entries.items() if not key.startswith(f"{SECTION}/")}
    for name in step.keys() - entries.keys():
        if (key := name.split("/", 2)[-1]) not in entries:
            cause = "different on each rank (only a CheckpointManager on as many ranks restores it)"
            entries[key] = Entry(Unreadable(step[name].shape, step[name].dtype, cause))
    order = (key for key in tree.slot_keys(step.skeleton) if key in entries)
    sections = {name: section for name, section in step.sections.items() if name != SECTION}
    return step.with_entries({key: entries[key] for key in order}, sections=sections)


def without_step_sections(part: Checkpoint) -> Checkpoint:
    """One part of a step has no use for the step's own sections, such as its random generators."""
    return replace(part, sections={name: own for name, own in part.sections.items() if not name.startswith("xframe_")})


def for_rank(step: Checkpoint, rank: int, size: int, by_key: Collection[str]) -> Checkpoint:
    """One rank's state. The parts named in `by_key` stay whole if they can, so that they may be sharded anew."""
    whole = as_whole(step)
    with parsing(step.label):
        if SECTION not in step.sections or step.sections[SECTION]["size"] != size:
            return whole
        can_be_whole = not any(isinstance(t, Unreadable) and k.partition("/")[0] in by_key for k, t in whole.items())
        skeleton = dict(whole.skeleton)
        for name, part in step.sections[SECTION]["parts"].items():
            if name in by_key and can_be_whole:
                continue
            skeleton.pop(name, None)
            if (view := part["of_rank"][rank]) is not None:
                skeleton[name] = values.from_json(part["views"][view])
        entries = {key: step.entries.get(rank_key(rank, key)) or whole.entries[key] for key in tree.slot_keys(skeleton)}
    return replace(whole, entries=entries, skeleton=skeleton)


def parts_of_ranks(step: Checkpoint) -> list[str]:
    """The names of the parts that can be restored only on the same number of ranks."""
    return [name for name in step.sections.get(SECTION, {}).get("parts", ()) if name not in step.skeleton]
