"""Opening a file, a folder, a URL or a model on the Hub. It imports nothing of live models, so it starts quickly."""

import os
import re
from dataclasses import replace
from pathlib import Path

from xframe_ckpt.base import SourceError, did_you_mean
from xframe_ckpt.base.paths import Address, AnyPath, exists, is_dir, is_file, opening, parse
from xframe_ckpt.base.remote.path import RemotePath
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.companions import mark_quantized
from xframe_ckpt.checkpoint.keys import WEIGHT
from xframe_ckpt.formats import distributed, folders, hub, paddle_program, steps
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.formats.reading import read_json
from xframe_ckpt.tensors import Unreadable
from xframe_ckpt.transforms import trainers
from xframe_ckpt.transforms.casting import with_known_dtypes
from xframe_ckpt.transforms.diffs.lora.settings import CONFIG_NAMES
from xframe_ckpt.transforms.parallel import rank_folders
from xframe_ckpt.transforms.parallel.plans import ShardingPlan
from xframe_ckpt.transforms.trainers import accelerate, runs


def open_address(address: Address, plan: ShardingPlan, replicas: str) -> Checkpoint:
    if isinstance(address, str) and address.startswith(hub.SCHEME):
        return replace(open_address(hub.fetch(address, rank_folders.is_rank_file), plan, replicas), label=address)
    if isinstance(address, str) and re.match(r"https://(huggingface|hf)\.co/(?!.*/resolve/)", address):
        raise SourceError(f"That address is a web page. For a model on Hugging Face, write {hub.SCHEME}owner/name.")
    path = parse(address)
    with opening() as opened:
        checkpoint = _open_path(path, plan, replicas)
    if file := opened.replaced_file():
        raise SourceError(f"{file.path} was replaced while {path} was being opened. Try again.")
    folder = checkpoint.folder
    if isinstance(folder, RemotePath) and not checkpoint.config and str(folder / "config.json") in folder.store.refused:
        checkpoint = checkpoint.noting(f"The server refused {folder / 'config.json'}, so the model has no config.")
    return mark_special(with_known_dtypes(steps.as_whole(checkpoint)))


def mark_special(checkpoint: Checkpoint) -> Checkpoint:
    """Mark the tensors that are not the plain weights that they seem, so that no job takes them for those."""
    cause = "an empty placeholder (DeepSpeed's ZeRO 3 keeps the values in its optimizer files)"
    placeholders = {
        key: replace(entry, tensor=Unreadable(entry.shape, entry.tensor.dtype, cause))
        for key, entry in checkpoint.entries.items()
        if entry.shape == (0,) and WEIGHT.search(key)
    }
    return mark_quantized(checkpoint.updated(placeholders))


def _open_path(path: AnyPath, plan: ShardingPlan, replicas: str) -> Checkpoint:
    if is_dir(path):
        return _as_adapter(_open_folder(path, plan, replicas), path)
    path = _with_paddles_suffix(path)
    if not (is_file(path) if isinstance(path, RemotePath) else os.path.exists(path)):
        if isinstance(path, Path):
            raise _not_found(path)
        if not folders.file_names(path):
            raise SourceError(f"{path} does not exist, or you may not read it.")
        return _as_adapter(_open_folder(path, plan, replicas), path)  # a web server need not have pages for folders
    if path.name.endswith(folders.INDEX_SUFFIX):
        return _as_adapter(folders.read_index(path), path.parent)
    checkpoint = _as_adapter(folders.with_nearby_config(read_file(path), path.parent), path.parent)
    if path.name.endswith(".model-diff.pth"):
        checkpoint = replace(checkpoint, origin=replace(checkpoint.origin, is_diff=True))
    note = f"{path} is one rank's share. Its folder is the whole model."
    return checkpoint.noting(note) if rank_folders.is_share(checkpoint) else checkpoint


def _with_paddles_suffix(path: AnyPath) -> AnyPath:
    """Paddle names a checkpoint or an export by what its files start with, as in "output/best_accuracy"."""
    if exists(path):
        found = [path.with_suffix(".pdiparams")] if path.suffix in paddle_program.SUFFIXES else []
    else:
        found = [path.parent / f"{path.name}{suffix}" for suffix in (".pdparams", ".pdiparams")]
    return next(filter(is_file, found), path)


def _open_folder(folder: AnyPath, plan: ShardingPlan, replicas: str) -> Checkpoint:
    names = folders.file_names(folder)
    for read in trainers.READERS:
        if (found := read(folder, names, plan, replicas)) is not None:
            return found
    if (found := distributed.read_folder(folder, names)) is not None:
        return found
    if (found := rank_folders.read(folder, names, plan, replicas)) is not None:
        return found
    if step := runs.step_to_open(folder, names):
        return _open_path(step, plan, replicas).noting(f"Took the run's latest step, {step.name}.")
    checkpoint = folders.read_folder(folder).noting(*accelerate.notes(names), *runs.note_on_steps(folder))
    if (name := folders.adapter_beside_model(names)) is None:
        return checkpoint
    # The model may or may not have the adapter merged into it already.
    return replace(checkpoint, origin=replace(checkpoint.origin, adapter_beside=str(folder / name))).noting(
        f"{folder} also holds an adapter, {name}, which from_pretrained would apply. The folder stands for the model "
        "without it. To merge the adapter, give that file as a diff."
    )


def _as_adapter(checkpoint: Checkpoint, folder: AnyPath) -> Checkpoint:
    """A LoRA's weights, with the config that says how to scale them."""
    name = checkpoint.files[0].name if checkpoint.files else ""
    layout = "torch" if name.startswith("adapter_model.") else "paddle"
    config = folder / CONFIG_NAMES[layout]
    if layout == "paddle" and not (name.startswith(("lora_model_state", "peft_model")) and is_file(config)):
        return checkpoint
    origin = replace(checkpoint.origin, adapter_config=read_json(config))
    return replace(checkpoint, layout=layout, origin=origin, sections={})


def _not_found(path: Path) -> SourceError:
    if os.path.islink(path):
        return SourceError(f"{path} is a link to a file that is gone.")
    if is_dir(path.parent):
        return SourceError(f"{path} does not exist.{did_you_mean(path.name, folders.file_names(path.parent))}")
    on_hub = (
        f" For a model on Hugging Face, write {hub.SCHEME}{path}." if len(path.parts) == 2 and not path.anchor else ""
    )
    return SourceError(f"{path} does not exist.{on_hub}")
