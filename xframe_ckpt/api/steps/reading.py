"""A manager's step, as one rank restores it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from xframe_ckpt.api.paths import mark_special
from xframe_ckpt.api.processes import running_group
from xframe_ckpt.base import Fix, MismatchError, ProcessGroup, SourceError, some
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.formats import steps
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.formats.reading import read_json
from xframe_ckpt.models.parts.kinds import ModelPart, OptimizerPart, Part


def step_of(source: Checkpoint) -> int | None:
    """Its number, if a manager wrote it."""
    if len(source.files) == 1 and source.files[0].name == steps.STATE:
        with suppress(SourceError):
            step = read_json(source.files[0].with_name(steps.MARKER)).get("step")
            return step if type(step) is int else None
    return None


def with_own_state(whole: Checkpoint, parts: Mapping[str, Part], group: ProcessGroup, *, strict: bool) -> Checkpoint:
    """For a step that was opened as any other source, and so has only what is the same on all ranks."""
    if step_of(whole) is None or steps.SECTION not in (step := read_file(whole.files[0])).sections:
        return whole
    return for_this_rank(step, parts, group, running_group() or group, strict=strict).noting(*whole.notes)


def for_this_rank(
    step: Checkpoint, parts: Mapping[str, Part], group: ProcessGroup, world: ProcessGroup, *, strict: bool
) -> Checkpoint:
    """With this rank's own state, and without the layers of other ranks' pipeline stages.

    `group` makes this call together. `world` only says which rank this is.
    """
    by_key = [name for name, part in parts.items() if isinstance(part, ModelPart | OptimizerPart)]
    source = mark_special(steps.for_rank(step, world.rank, world.size, by_key))
    models = {name: part.live.state_dict_view for name, part in parts.items() if isinstance(part, ModelPart)}
    keys = group.gather(lambda: {f"{name}/{key}" for name, model in models.items() for key in model})
    size = step.sections.get(steps.SECTION, {}).get("size")
    if strict and size != world.size and (lost := [name for name in steps.parts_of_ranks(step) if name in parts]):
        raise MismatchError(
            f"Each of {size} ranks saved its own {some(lost)}, and now there are {world.size}.",
            Fix("restore the other parts only", {"strict": False}),
        )
    others = set().union(*keys) - keys[group.rank]
    kept = source.only(key for key in source if key not in others)
    return replace(kept, skeleton=tree.fitted(kept.skeleton, kept)) if others else source
