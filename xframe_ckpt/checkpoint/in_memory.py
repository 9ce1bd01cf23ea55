"""Checkpoints from, and back to, dicts of live tensors."""

from collections.abc import Mapping
from typing import Any

from xframe_ckpt.base import about
from xframe_ckpt.checkpoint import tree
from xframe_ckpt.checkpoint.axes import LINEAR_AXES
from xframe_ckpt.checkpoint.entry import ROLE_LABEL, Entry
from xframe_ckpt.checkpoint.mapping import Checkpoint
from xframe_ckpt.tensors import LazyTensor, LiveTensor, as_lazy, devices, find_backend


def from_mapping(mapping: Mapping[Any, Any]) -> Checkpoint:
    """Copies nothing. The layout is the tensors' framework's, if they all have the same one."""
    if isinstance(mapping, Checkpoint):
        return mapping
    with about("Cannot read the dict"):
        skeleton, entries = tree.flatten(mapping, _as_entry)
    owners = {entry.tensor.backend.name if isinstance(entry.tensor, LiveTensor) else None for entry in entries.values()}
    layout = owners.pop() if len(owners) == 1 and owners <= LINEAR_AXES.keys() else None
    return Checkpoint(entries, skeleton, layout, "the dict")


def _as_entry(value: object) -> Entry | None:
    if find_backend(value) is None:
        return None
    name = getattr(value, "name", None)
    return Entry.labelled(as_lazy(value), getattr(value, ROLE_LABEL, None), name if isinstance(name, str) else None)


def realized(tensor: LazyTensor) -> Any:
    """A live tensor itself, or the value of an expression over live tensors: a new one on their device."""
    if isinstance(tensor, LiveTensor):
        return tensor.tensor
    held = next((node for node in tensor.nodes() if isinstance(node, LiveTensor)), None)
    if held is None:
        return tensor
    return held.backend.copy(devices.evaluate(tensor, held.backend, held.backend.device(held.tensor)))


def to_mapping(checkpoint: Checkpoint) -> Any:
    return tree.filled(checkpoint.skeleton, {key: realized(tensor) for key, tensor in checkpoint.items()})
