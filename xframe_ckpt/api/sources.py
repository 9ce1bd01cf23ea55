"""Opening any source as a Checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xframe_ckpt.api.paths import open_address
from xframe_ckpt.base.errors import SourceError, check_choice
from xframe_ckpt.base.text import a_type, option_name
from xframe_ckpt.checkpoint import Checkpoint, in_memory
from xframe_ckpt.models.adapter import find_adapter
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.optimizers.collecting import gathered
from xframe_ckpt.models.parts.kinds import Parts, has_state
from xframe_ckpt.transforms.diffs.chain import chain
from xframe_ckpt.transforms.parallel import ranks
from xframe_ckpt.transforms.parallel.plans import Plan, PlanSource
from xframe_ckpt.transforms.roles.inference import with_evidence

Source = Any  # a path, "hf://owner/name", a Checkpoint, a dict of tensors, a live model, or a chain of these


def open(source: Source, *, plan: PlanSource = None, replicas: str = "error") -> Checkpoint:
    """Look into a checkpoint without reading its tensors.

    `source` is a file or folder, "hf://owner/name", a dict of any framework's tensors, a live model, or a list of
    these: a base and the diffs on it. A folder of ranks is seen merged. `plan` says how they were cut, where no
    family does, and `replicas` what to do with copies that differ: "error", "first" or "mean".
    """
    return open_planned(source, Plan.of(plan), replicas)


def open_planned(source: Source, plan: Plan, replicas: str = "error") -> Checkpoint:
    check_choice(option_name("replicas"), replicas, ranks.REPLICAS)
    if isinstance(source, str | os.PathLike):
        return open_address(source, plan, replicas)
    if find_adapter(source):
        return _open_model(source)
    if isinstance(source, Checkpoint):
        return _as_origin(source)
    if isinstance(source, Mapping) and any(map(has_state, source.values())):
        return gathered(Parts(source))
    if isinstance(source, Mapping):
        return in_memory.from_mapping(source)
    if isinstance(source, list | tuple):
        return _as_origin(chain([open_planned(link, plan, replicas) for link in source]))
    raise SourceError(f"A source is a path, a dict of tensors or a model, not {a_type(source)}.")


def open_target(like: Source) -> Checkpoint:
    """A destination's keys, shapes and roles, and a live one's parallel layers."""
    return LiveModel(like).outer if find_adapter(like) else with_evidence(open(like))


def _as_origin(checkpoint: Checkpoint) -> Checkpoint:
    """A job's reports and refusals speak of the keys that it was given, not of those that they were once made from."""
    made = {key: replace(entry, sources=()) for key, entry in checkpoint.entries.items() if entry.sources}
    return checkpoint.updated(made) if made else checkpoint


def _open_model(model: Any) -> Checkpoint:
    checkpoint = LiveModel(model, whole=True).as_source()
    config: Any = getattr(model, "config", None)  # as transformers and PaddleNLP keep it
    return replace(checkpoint, config=config.to_dict()) if hasattr(config, "to_dict") else checkpoint
