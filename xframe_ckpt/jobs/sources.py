"""Opening any source as a Checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from xframe_ckpt.checkpoint import Checkpoint, in_memory
from xframe_ckpt.diffs import lora
from xframe_ckpt.diffs.chain import chain
from xframe_ckpt.errors import SourceError, check_choice
from xframe_ckpt.formats import distributed, folders, hub
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.formats.reading import read_json
from xframe_ckpt.layouts.evidence import with_evidence
from xframe_ckpt.models.adapter import find_adapter
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.parallel import rank_folders, ranks
from xframe_ckpt.parallel.plans import Plan, PlanSource
from xframe_ckpt.text import did_you_mean
from xframe_ckpt.training.gathering import gathered
from xframe_ckpt.training.parts import Parts, has_state

Source = Any  # a path, "hf://owner/name", a Checkpoint, a dict of tensors, a live model, or a chain of these


def open(source: Source, *, plan: PlanSource = None, replicas: str = "error") -> Checkpoint:
    """Look into a checkpoint without reading its tensors.

    `source` is a file or folder, "hf://owner/name", a dict of any framework's tensors, a live model, or a list of
    these: a base and the diffs on it. A folder of ranks is seen merged. `plan` says how they were cut, where no
    family does, and `replicas` what to do with copies that differ: "error", "first" or "mean".
    """
    return open_planned(source, Plan.of(plan), replicas)


def open_planned(source: Source, plan: Plan, replicas: str = "error") -> Checkpoint:
    check_choice("replicas", replicas, ranks.REPLICAS)
    if isinstance(source, str) and source.startswith(hub.SCHEME):
        return replace(_open_path(hub.download(source, rank_folders.is_rank_file), plan, replicas), label=source)
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source).expanduser(), plan, replicas)
    if find_adapter(source):
        return _open_model(source)
    if isinstance(source, Mapping) and any(map(has_state, source.values())):
        return gathered(Parts(source))
    if isinstance(source, Mapping):
        return in_memory.from_mapping(source)
    if isinstance(source, list | tuple):
        return chain([open_planned(link, plan, replicas) for link in source])
    raise SourceError(f"A source is a path, a dict of tensors or a model, not a {type(source).__name__}.")


def open_target(like: Source) -> Checkpoint:
    """A destination's keys, shapes and roles, and a live one's parallel layers."""
    return LiveModel(like).outer if find_adapter(like) else with_evidence(open(like))


def _open_model(model: Any) -> Checkpoint:
    checkpoint = LiveModel(model, whole=True).as_source()
    config: Any = getattr(model, "config", None)  # as transformers and PaddleNLP keep it
    return replace(checkpoint, config=config.to_dict()) if hasattr(config, "to_dict") else checkpoint


def _open_path(path: Path, plan: Plan, replicas: str) -> Checkpoint:
    if os.path.isdir(path):
        return _as_adapter(_open_folder(path, plan, replicas), path)
    if not os.path.exists(path):
        raise _not_found(path)
    if path.name.endswith(folders.INDEX_SUFFIX):
        return folders.read_index(path)
    return _as_adapter(folders.with_nearby_config(read_file(path), path.parent), path.parent)


def _open_folder(folder: Path, plan: Plan, replicas: str) -> Checkpoint:
    names = folders.file_names(folder)
    found = distributed.read_folder(folder, names)
    if found is None:
        found = rank_folders.read(folder, names, plan, replicas)
    return folders.read_folder(folder) if found is None else found


def _as_adapter(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """PEFT's weights, with the config that says how to scale them."""
    if not (checkpoint.files and checkpoint.files[0].name.startswith("adapter_model.")):
        return checkpoint
    return replace(checkpoint, layout="torch", sections={lora.SECTION: read_json(folder / lora.CONFIG_NAME)})


def _not_found(path: Path) -> SourceError:
    if os.path.islink(path):
        return SourceError(f"{path} is a link to a file that is gone.")
    if os.path.isdir(path.parent):
        return SourceError(f"{path} does not exist.{did_you_mean(path.name, folders.file_names(path.parent))}")
    on_hub = (
        f" For a model on Hugging Face, write {hub.SCHEME}{path}." if len(path.parts) == 2 and not path.anchor else ""
    )
    return SourceError(f"{path} does not exist.{on_hub}")
