"""Checkpoints from, and back to, dicts of live tensors."""

from collections.abc import Mapping
from typing import Any

from xframe_ckpt.base.errors import SourceError
from xframe_ckpt.checkpoint import tree
from xframe_ckpt.checkpoint.entry import LINEAR_ROLE, Entry
from xframe_ckpt.checkpoint.mapping import Checkpoint
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.leaves import Held
from xframe_ckpt.tensors.lookup import as_lazy, find_backend


def from_mapping(mapping: Mapping[Any, Any]) -> Checkpoint:
    """Copies nothing. The layout is the tensors' framework's, if they all have the same one."""
    if isinstance(mapping, Checkpoint):
        return mapping
    try:
        skeleton, entries = tree.flatten(mapping, _as_entry)
    except SourceError as error:
        raise SourceError(f"Cannot read the dict: {error}") from None
    owners = {entry.tensor.backend.name if isinstance(entry.tensor, Held) else None for entry in entries.values()}
    layout = owners.pop() if len(owners) == 1 and owners <= LINEAR_ROLE.keys() else None
    return Checkpoint(entries, skeleton, layout, "the dict")


def _as_entry(value: object) -> Entry | None:
    backend = find_backend(value)
    if backend is None:
        return None
    return Entry(as_lazy(value), name=getattr(value, "name", None) if backend.name == "paddle" else None)


def realized(tensor: LazyTensor) -> Any:
    """A live tensor itself, or the value of an expression over live tensors: a new one on their device."""
    if isinstance(tensor, Held):
        return tensor.tensor
    held = next((node for node in tensor.nodes() if isinstance(node, Held)), None)
    if held is None:
        return tensor
    return held.backend.copy(tensor.compute(held.backend, held.backend.device(held.tensor)))


def to_mapping(checkpoint: Checkpoint) -> Any:
    return tree.filled(checkpoint.skeleton, {key: realized(tensor) for key, tensor in checkpoint.items()})
