"""Stock layers' tensors that the two frameworks only name, count or flatten differently."""

import math
from dataclasses import replace
from typing import NamedTuple

from xframe_ckpt.checkpoint import KEEP, Entry
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors import dtypes
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.leaves import Constant
from xframe_ckpt.transforms.roles.names import parent
from xframe_ckpt.transforms.target import Aim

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
# torch has both of each pair: the second is what its older functions and Paddle write.
_PARAMETRIZED = [
    {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"},
    {
        "parametrizations.weight.original": "weight_orig",
        "parametrizations.weight.0._u": "weight_u",
        "parametrizations.weight.0._v": "weight_v",
    },
]


def respell_norms(table: Table, aim: Aim) -> None:
    _drop_counters(table, aim)
    batch_norms = {
        layout: {prefix for prefix in table.prefixes(mean) if prefix + variance in table.entries}
        for layout, mean, variance in (("paddle", "running_mean", "running_var"), ("torch", "_mean", "_variance"))
    }
    for torch_name, paddle_name, layer in _SPELLINGS:
        for old, new, layout in ((torch_name, paddle_name, "paddle"), (paddle_name, torch_name, "torch")):
            for prefix in table.prefixes(old):
                known = table.entries[prefix + old].layer == layer if layer else prefix in batch_norms[layout]
                asked = aim.has(prefix + new, layer) and not aim.has(prefix + old)
                if asked or (known and aim.wants_stock(layout, table.source.layout)):
                    table.rename(prefix + old, prefix + new)
    _add_counters(table, aim)


def _drop_counters(table: Table, aim: Aim) -> None:
    """Paddle has no batch counter. The running mean's record keeps it for the way back."""
    for prefix in table.prefixes("running_mean"):
        if aim.has(prefix + "_mean") or aim.wants_stock("paddle", table.source.layout):
            mean, counter = table.entries[prefix + "running_mean"], table.entries.get(prefix + COUNTER)
            if counter and (math.prod(counter.shape) != 1 or dtypes.kind(counter.tensor.dtype) == "other"):
                continue
            value = None if aim.is_model or not counter else int(LAZY.cast(counter.tensor, "int64").numpy().item())
            table.entries[prefix + "running_mean"] = replace(mean, home={"counter": value})
            if counter:
                table.put(prefix + COUNTER, {})


def _add_counters(table: Table, aim: Aim) -> None:
    for prefix in table.prefixes("running_mean"):
        value = table.entries[prefix + "running_mean"].home.get("counter", 0)
        by_default = value is not None and aim.wants_stock("torch", table.source.layout)
        variance, counter = prefix + "running_var", prefix + COUNTER
        if (by_default or aim.has(counter)) and variance in table.entries and counter not in table.entries:
            added = Entry(Constant((), "int64", value or 0), history=(f"added as {value or 0}",))
            table.put(variance, {variance: table.entries[variance], counter: added})


def respell_parametrized(table: Table, aim: Aim) -> None:
    for group in _PARAMETRIZED:
        for names in (group, {old: new for new, old in group.items()}):
            first_old, first_new = next(iter(names.items()))
            for prefix in table.prefixes(first_old):
                entry = table.entries[prefix + first_old]
                if names is group:
                    by_default = aim.wants_stock("paddle", table.source.layout)
                else:
                    by_default = aim.wants_stock("torch", table.source.layout) and entry.home.get("name") == first_new
                if by_default or aim.has(prefix + first_new):
                    table.entries[prefix + first_old] = replace(entry, home={"name": first_old})
                    for old, new in names.items():
                        if prefix + old in table.entries:
                            table.rename(prefix + old, prefix + new)


def reshape_flattened(table: Table, aim: Aim) -> None:
    """Paddle flattens a LayerNorm's axes, and gives a Bilinear's bias one more."""
    for key, entry in list(table.entries.items()):
        wanted = aim.entries.get(key)
        layer = entry.layer or (wanted.layer if wanted else None)
        if layer != "layer_norm" and (layer != "bilinear" or key != parent(key) + "bias"):
            continue
        size = math.prod(entry.shape)
        full_shape = (entry.full_shape or entry.shape) if layer == "layer_norm" else (size,)
        if wanted:
            known = len(full_shape) > 1 and full_shape != (wanted.full_shape or wanted.shape)
            shape = entry.shape if known or math.prod(wanted.shape) != size else wanted.shape
        elif aim.wants_stock("paddle", table.source.layout):
            shape = (size,) if layer == "layer_norm" else (1, size)
        else:
            shape = full_shape if aim.wants_stock("torch", table.source.layout) else entry.shape
        if shape != entry.shape:
            tensor = LAZY.reshape(entry.tensor, shape)
            table.put(key, {key: entry.after("reshaped", tensor, full_shape=full_shape, role=KEEP)})
