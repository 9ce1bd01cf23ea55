"""Built-in layers' tensors that the two frameworks only name, count or flatten differently."""

import math
from dataclasses import replace
from typing import NamedTuple

from xframe_ckpt.checkpoint import KEEP, Entry, RoundTrip, parent
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors import LAZY, Constant, dtypes
from xframe_ckpt.transforms.target import Target

COUNTER = "num_batches_tracked"


class _Spelling(NamedTuple):
    torch: str
    paddle: str
    layer: str | None = None  # the layer that must be known, where the name alone proves nothing


_SPELLINGS = [
    _Spelling("running_mean", "_mean"),
    _Spelling("running_var", "_variance"),
    _Spelling("weight", "scale", layer="instance_norm"),
    _Spelling("weight", "_weight", layer="prelu"),
]
# The keys of weight norm and spectral norm: those of torch's parametrizations, each with the one that Paddle and
# torch's older functions write.
_PARAMETRIZED = [
    {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"},
    {
        "parametrizations.weight.original": "weight_orig",
        "parametrizations.weight.0._u": "weight_u",
        "parametrizations.weight.0._v": "weight_v",
    },
]


def rename_norms(table: Table, target: Target) -> None:
    _drop_counters(table, target)
    batch_norms = {
        layout: {prefix for prefix in table.prefixes(mean) if prefix + variance in table.entries}
        for layout, mean, variance in (("paddle", "running_mean", "running_var"), ("torch", "_mean", "_variance"))
    }
    layers = {None, *(entry.layer for side in (table, target) for entry in side.entries.values())}
    for torch_name, paddle_name, layer in (spelling for spelling in _SPELLINGS if spelling.layer in layers):
        for old, new, layout in ((torch_name, paddle_name, "paddle"), (paddle_name, torch_name, "torch")):
            for prefix in table.prefixes(old):
                known = table.entries[prefix + old].layer == layer if layer else prefix in batch_norms[layout]
                asked = target.has(prefix + new, layer) and not target.has(prefix + old)
                if asked or (known and target.wants_builtin(layout, table.source.layout)):
                    table.rename(prefix + old, prefix + new)
    _add_counters(table, target)


def _drop_counters(table: Table, target: Target) -> None:
    """Paddle has no num_batches_tracked. Its value is kept with the running mean, and restored on the way back."""
    for prefix in table.prefixes("running_mean"):
        if target.has(prefix + "_mean") or target.wants_builtin("paddle", table.source.layout):
            mean, counter = table.entries[prefix + "running_mean"], table.entries.get(prefix + COUNTER)
            if counter and (math.prod(counter.shape) != 1 or dtypes.kind(counter.tensor.dtype) == "other"):
                continue
            value = None if target.is_live or not counter else int(LAZY.cast(counter.tensor, "int64").numpy().item())
            table.entries[prefix + "running_mean"] = replace(mean, round_trip=RoundTrip(counter=value))
            if counter:
                table.put(prefix + COUNTER, {})


def _add_counters(table: Table, target: Target) -> None:
    for prefix in table.prefixes("running_mean"):
        value = table.entries[prefix + "running_mean"].round_trip.counter
        by_default = value is not None and target.wants_builtin("torch", table.source.layout)
        variance, counter = prefix + "running_var", prefix + COUNTER
        if (by_default or target.has(counter)) and variance in table.entries and counter not in table.entries:
            added = Entry(Constant((), "int64", value or 0), history=(f"added as {value or 0}",))
            table.put(variance, {variance: table.entries[variance], counter: added})


def rename_parametrized(table: Table, target: Target) -> None:
    for group in _PARAMETRIZED:
        for names in (group, {old: new for new, old in group.items()}):
            first_old, first_new = next(iter(names.items()))
            for prefix in table.prefixes(first_old):
                entry = table.entries[prefix + first_old]
                if names is group:
                    by_default = target.wants_builtin("paddle", table.source.layout)
                else:
                    by_default = (
                        target.wants_builtin("torch", table.source.layout) and entry.round_trip.name == first_new
                    )
                if by_default or target.has(prefix + first_new):
                    table.entries[prefix + first_old] = replace(entry, round_trip=RoundTrip(name=first_old))
                    for old, new in names.items():
                        if prefix + old in table.entries:
                            table.rename(prefix + old, prefix + new)


def reshape_flattened(table: Table, target: Target) -> None:
    """Paddle flattens a LayerNorm's axes, and gives a Bilinear's bias one more."""
    for key, entry in list(table.entries.items()):
        wanted = target.entries.get(key)
        layer = entry.layer or (wanted.layer if wanted else None)
        if layer != "layer_norm" and (layer != "bilinear" or key != parent(key) + "bias"):
            continue
        size = math.prod(entry.shape)
        full_shape = (entry.full_shape or entry.shape) if layer == "layer_norm" else (size,)
        if wanted:
            known = len(full_shape) > 1 and full_shape != (wanted.full_shape or wanted.shape)
            shape = entry.shape if known or math.prod(wanted.shape) != size else wanted.shape
        elif target.wants_builtin("paddle", table.source.layout):
            shape = (size,) if layer == "layer_norm" else (1, size)
        else:
            shape = full_shape if target.wants_builtin("torch", table.source.layout) else entry.shape
        if shape != entry.shape:
            tensor = LAZY.reshape(entry.tensor, shape)
            table.put(key, {key: entry.after("reshaped", tensor, full_shape=full_shape, axes=KEEP)})
