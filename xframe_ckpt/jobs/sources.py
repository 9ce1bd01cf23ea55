"""Opening any source as a Checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from xframe_ckpt.checkpoint import Checkpoint, in_memory
from xframe_ckpt.errors import SourceError
from xframe_ckpt.formats import distributed, folders, hub
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.models.adapter import find_adapter
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.text import did_you_mean

Source = Any  # a path, "hf://owner/name", a Checkpoint, a dict of tensors, a live model, or a chain of these


def open(source: Source) -> Checkpoint:
    """Look into a checkpoint without reading its tensors.

    `source` is a file or folder, "hf://owner/name", a dict of any framework's tensors, or a live model.
    """
    if isinstance(source, str) and source.startswith(hub.SCHEME):
        return replace(_open_path(hub.download(source)), label=source)
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source).expanduser())
    if find_adapter(source):
        return _open_model(source)
    if isinstance(source, Mapping):
        return in_memory.from_mapping(source)
    raise SourceError(f"A source is a path, a dict of tensors or a model, not a {type(source).__name__}.")


def _open_model(model: Any) -> Checkpoint:
    checkpoint = LiveModel(model).outer
    config: Any = getattr(model, "config", None)  # as transformers and PaddleNLP keep it
    return replace(checkpoint, config=config.to_dict()) if hasattr(config, "to_dict") else checkpoint


def _open_path(path: Path) -> Checkpoint:
    if os.path.isdir(path):
        distributed_save = distributed.read_folder(path, folders.file_names(path))
        return folders.read_folder(path) if distributed_save is None else distributed_save
    if not os.path.exists(path):
        raise _not_found(path)
    if path.name.endswith(folders.INDEX_SUFFIX):
        return folders.read_index(path)
    return folders.with_nearby_config(read_file(path), path.parent)


def _not_found(path: Path) -> SourceError:
    if os.path.islink(path):
        return SourceError(f"{path} is a link to a file that is gone.")
    if os.path.isdir(path.parent):
        return SourceError(f"{path} does not exist.{did_you_mean(path.name, folders.file_names(path.parent))}")
    on_hub = (
        f" For a model on Hugging Face, write {hub.SCHEME}{path}." if len(path.parts) == 2 and not path.anchor else ""
    )
    return SourceError(f"{path} does not exist.{on_hub}")
