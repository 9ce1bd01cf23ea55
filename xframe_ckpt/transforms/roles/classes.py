"""Roles from the transformers class that a config.json names."""

import importlib.util
from dataclasses import replace

from xframe_ckpt.checkpoint import KEEP, OUT_IN, Checkpoint, Entry
from xframe_ckpt.models.adapter import adapter_named
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.rules import heads


def with_class_roles(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint as it is, unless the class is installed and all of its matrices that are there fit."""
    layers = heads.number(checkpoint.config, ("num_hidden_layers", "num_layers", "n_layer")) or 0
    if (
        "architectures" not in checkpoint.config
        or layers > len(checkpoint)
        or importlib.util.find_spec("torch") is None
    ):
        return checkpoint
    probe = adapter_named("torch").probe
    model = probe.model_for(checkpoint.config)
    if model is None:
        return checkpoint
    live, prefix = LiveModel(model).inner.entries, f"{model.base_model_prefix}."
    own = {**live, **{saved: live[key] for saved, key in probe.saved_names(model).items() if key in live}}
    twins = {
        key: twin
        for key, tensor in checkpoint.items()
        if tensor.ndim == 2 and (twin := own.get(key) or own.get(prefix + key) or own.get(key.removeprefix(prefix)))
    }
    for layout in [checkpoint.layout] if checkpoint.layout else ["torch", "paddle"]:
        if twins and all(checkpoint[key].shape == _stored(twin, layout).shape for key, twin in twins.items()):
            reason = f"transformers' {type(model).__name__}"
            found = {
                key: replace(
                    entry,
                    role=_stored(twins[key], layout).role or KEEP,
                    reason=reason,
                    home={"role": twins[key].role} if layout == "paddle" and twins[key].is_linear else entry.home,
                )
                for key, entry in checkpoint.entries.items()
                if key in twins and entry.role is None and not entry.turned
            }
            return checkpoint.updated(found, layout=layout)
    return checkpoint


def _stored(twin: Entry, layout: str | None) -> Entry:
    return twin.transposed() if layout == "paddle" and twin.role == OUT_IN else twin
