"""Axes from the transformers, diffusers or timm class that a config.json names, for what our table does not know."""

import importlib.util
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol, cast

from xframe_ckpt.checkpoint import KEEP, LINEAR_AXES, OUT_IN, Checkpoint, Entry, Kind
from xframe_ckpt.checkpoint.axes import for_ndim
from xframe_ckpt.checkpoint.library import ModelClass
from xframe_ckpt.rules import heads
from xframe_ckpt.tensors import backend_named
from xframe_ckpt.transforms.roles.survey import needs_axes

_TRANSPOSED_IN_PADDLE = (OUT_IN, for_ndim(OUT_IN, 3))  # a Linear's weight, and a stack of them


class KnowsClasses(Protocol):
    """What torch's adapter can do beyond the other adapters."""

    def describe_class(self, config: Mapping[str, Any], keys: Iterable[str]) -> tuple[str, dict[str, Entry]] | None:
        """The class's name, and its tensors for those of these saved keys that it has. None if it is not installed."""

    def model_class(self, config: Mapping[str, Any]) -> ModelClass | None:
        """transformers' class with all its keys and ties. None if it is not installed."""


def _torch_adapter() -> KnowsClasses | None:
    return cast(KnowsClasses, backend_named("torch")) if importlib.util.find_spec("torch") else None


def model_class(checkpoint: Checkpoint) -> ModelClass | None:
    """The installed transformers class that the config names. Importing that library takes seconds."""
    if checkpoint.layout != "torch" or "model_type" not in checkpoint.config or not _is_plausible(checkpoint):
        return None
    adapter = _torch_adapter() if importlib.util.find_spec("transformers") else None
    return adapter.model_class(checkpoint.config) if adapter else None


def _is_plausible(checkpoint: Checkpoint) -> bool:
    """A config with more layers than there are tensors could take any time to build."""
    return (heads.number(checkpoint.config, ("num_hidden_layers", "num_layers", "n_layer")) or 0) <= len(checkpoint)


def with_class_axes(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint as it is, unless the class is installed and all of its matrices that are there fit."""
    if (
        not {"architectures", "model_type", "_class_name", "architecture"} & checkpoint.config.keys()
        or not _is_plausible(checkpoint)
        or not (adapter := _torch_adapter())
    ):
        return checkpoint
    matrices = (key for key, entry in checkpoint.entries.items() if len(entry.shape) == 2 or needs_axes(key, entry))
    name, own = adapter.describe_class(checkpoint.config, matrices) or ("", {})
    for layout in [checkpoint.layout] if checkpoint.layout else LINEAR_AXES:
        stored = {
            key: e.transposed() if layout == "paddle" and e.axes in _TRANSPOSED_IN_PADDLE else e
            for key, e in own.items()
        }
        if own and all(checkpoint[key].shape == entry.shape for key, entry in stored.items()):
            found = {}
            for key in own:
                entry = checkpoint.entries[key]
                if layout == "paddle" and own[key].is_linear and entry.round_trip.axes is None:
                    entry = replace(entry, round_trip=replace(entry.round_trip, axes=own[key].axes))
                found[key] = entry.with_axes(stored[key].axes or KEEP, Kind.CLASS, name) if entry.is_open else entry
            return checkpoint.updated(found, layout=layout)
    return checkpoint


def in_class_order(checkpoint: Checkpoint) -> Checkpoint:
    """safetensors sorts its keys, but torch's optimizer files go by the order of the model's parameters."""
    if checkpoint.layout != "torch" or not checkpoint.config or not (adapter := _torch_adapter()):
        return checkpoint
    _, own = adapter.describe_class(checkpoint.config, checkpoint) or ("", {})
    return (
        checkpoint.only(own)
        if own.keys() == checkpoint.keys() and not any(e.history for e in own.values())
        else checkpoint
    )
