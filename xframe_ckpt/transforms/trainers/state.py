"""What the trainers' readers share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from xframe_ckpt.base import SourceError, some
from xframe_ckpt.base.paths import AnyPath, exists, is_dir
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.formats import distributed, folders
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.tensors import LazyTensor
from xframe_ckpt.transforms.lazy_ops import constant

State = Mapping[str, Callable[[], Any]]  # each part, such as "optimizer", is read only if a restore needs it
Tensors = dict[str, LazyTensor]


def nested(checkpoint: Checkpoint) -> Any:
    """Its dicts and lists as they were saved, with lazy tensors."""
    return tree.filled(checkpoint.skeleton, checkpoint)


def contents(path: AnyPath) -> Any:
    return nested(read_file(path))


def read_distributed(folder: AnyPath) -> Checkpoint | None:
    """The distributed checkpoint of torch or Paddle in this folder, if there is one."""
    return distributed.read_folder(folder, folders.file_names(folder)) if is_dir(folder) else None


def with_state(weights: Checkpoint, state: State) -> Checkpoint:
    """Adds training state. A part that `weights` already has is kept."""
    return replace(weights, origin=replace(weights.origin, training_state={**state, **weights.origin.training_state}))


def from_torch_files(
    trainer: str, tensors: Mapping[str, LazyTensor], folder: AnyPath, files: Collection[AnyPath], state: State
) -> Checkpoint:
    if odd := [key for key, tensor in tensors.items() if not (isinstance(key, str) and isinstance(tensor, LazyTensor))]:
        raise SourceError(f"Cannot open {folder}: {some(odd)} should be a named tensor among its weights, but is not.")
    entries = {key: Entry.of(tensor) for key, tensor in tensors.items()}
    origin = Origin(Format.TORCH, trainer=trainer, training_state=state)
    return folders.with_companions(Checkpoint(entries, {}, "torch", str(folder), origin, tuple(files)), folder)


def check_present(folder: AnyPath, names: Collection[str], what: str) -> None:
    if absent := [name for name in names if not exists(folder / name)]:
        raise SourceError(f"{folder} is a checkpoint of {what}, but lacks {some(absent)}. Copy all of it.")


def step_slot(step: Any) -> Any:
    """torch's Adam keeps its count in a tensor, and the fused ones keep a number."""
    return step if isinstance(step, LazyTensor) else constant(np.array(step, np.float32))


def refuse_optimizer(problem: str) -> NoReturn:
    """As a part of a `State`, this stops only a restore that needs the optimizer."""
    raise SourceError(f"{problem} To restore everything else, leave the optimizer out of the parts.")


def for_restore(weights: Checkpoint, *, with_optimizer: bool) -> Checkpoint:
    """The weights, and each piece of their training state under its name."""
    taken = {name for name, _ in tree.children(weights.skeleton)} | weights.keys()
    wanted = (name for name in weights.origin.training_state if with_optimizer or not name.startswith("optimizer"))
    state = {name: weights.origin.training_state[name]() for name in wanted if name not in taken}
    return with_parts(weights, {name: value for name, value in state.items() if value is not None})


def with_parts(checkpoint: Checkpoint, parts: Mapping[str, Any]) -> Checkpoint:
    if not parts:
        return checkpoint
    skeleton, entries = tree.flatten(parts, lambda node: node if isinstance(node, Entry) else Entry.if_tensor(node))
    items = [*tree.children(checkpoint.skeleton), *skeleton.items()]
    return checkpoint.updated(entries, skeleton=tree.rebuilt(checkpoint.skeleton, items))
