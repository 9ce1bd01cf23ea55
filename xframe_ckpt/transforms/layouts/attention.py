"""Built-in attention layers: torch packs Q, K and V into one weight, and Paddle keeps three Linears."""

from dataclasses import replace

from xframe_ckpt.checkpoint import IN_OUT, OUT_IN, Change, Entry, Kind, RoundTrip
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors import LAZY
from xframe_ckpt.tensors.shards import joined, share
from xframe_ckpt.transforms.target import Target

_LAYERS = ("attention", "cross_attention")
_SPELLINGS = ("in_proj_{}", "{part}_proj_{}", "{part}_proj.{}")  # packed; with kdim or vdim; Paddle's own
_PACKED, _APART, _LINEARS = _SPELLINGS


def _keys(prefix: str, spelling: str, leaf: str) -> list[str]:
    return list(dict.fromkeys(prefix + spelling.format(leaf, part=part) for part in "qkv"))


def rename_attention(table: Table, target: Target) -> None:
    for prefix in table.prefixes("out_proj.weight"):
        if _spelling(table, prefix, "weight"):
            _convert(table, target, _with_decoder_name(table, target, prefix))


def _spelling(table: Table, prefix: str, leaf: str) -> str | None:
    return next((form for form in _SPELLINGS if all(key in table.entries for key in _keys(prefix, form, leaf))), None)


def _members(table: Table, prefix: str) -> list[str]:
    names = [key for leaf in ("weight", "bias") for form in _SPELLINGS for key in _keys(prefix, form, leaf)]
    return [key for key in (*names, prefix + "out_proj.weight", prefix + "out_proj.bias") if key in table.entries]


def _with_decoder_name(table: Table, target: Target, prefix: str) -> str:
    """A decoder layer's second attention is `multihead_attn` in torch and `cross_attn` in Paddle."""
    for old, new, layout in (("multihead_attn.", "cross_attn.", "paddle"), ("cross_attn.", "multihead_attn.", "torch")):
        layer = prefix.removesuffix(old)
        if layer == prefix:
            continue
        known = table.entries[prefix + "out_proj.weight"].layer == "cross_attention" or (
            layout == "paddle"
            and layer + "norm3.weight" in table.entries
            and _spelling(table, prefix, "weight") == _PACKED
        )
        if target.has(f"{layer}{new}out_proj.weight", "cross_attention") or (
            known and target.wants_builtin(layout, table.source.layout)
        ):
            for key in _members(table, prefix):
                table.put(key, {layer + new + key[len(prefix) :]: replace(table.entries[key], layer="cross_attention")})
            return layer + new
    return prefix


def _convert(table: Table, target: Target, prefix: str) -> None:
    output = table.entries[prefix + "out_proj.weight"]
    have = _spelling(table, prefix, "weight")
    if target.wants_builtin("paddle", table.source.layout) and have != _LINEARS:
        if output.round_trip.packed or prefix + "bias_k" in table.entries:  # as in paddle.compat.nn and PaddleDetection
            for key in _members(table, prefix):
                entry = table.entries[key]
                table.entries[key] = replace(entry, round_trip=RoundTrip(entry.round_trip.axes or OUT_IN))
            wanted = {"weight": have, "bias": have}
        else:
            wanted = {"weight": _LINEARS, "bias": _LINEARS}
    elif target.wants_builtin("torch", table.source.layout) and (have != _LINEARS or output.layer in _LAYERS):
        table.entries[prefix + "out_proj.weight"] = replace(
            output, round_trip=replace(output.round_trip, packed=have != _LINEARS)
        )
        same = len({table.entries[key].shape for key in _keys(prefix, str(have), "weight")}) == 1
        wanted = {"weight": _PACKED if same else _APART, "bias": _PACKED}
    else:
        wanted = {
            leaf: next((form for form in _SPELLINGS if _is_builtin(target, _keys(prefix, form, leaf)[0])), None)
            for leaf in ("weight", "bias")
        }
    for leaf, spelling in wanted.items():
        old = _spelling(table, prefix, leaf)
        if old and spelling and old != spelling:
            _respell(table, _keys(prefix, old, leaf), _keys(prefix, spelling, leaf))
    if wanted["weight"] not in (None, have):
        for key in _members(table, prefix):
            if table.entries[key].layer not in _LAYERS:
                table.entries[key] = replace(table.entries[key], layer="attention")


def _is_builtin(target: Target, key: str) -> bool:
    return any(target.has(key, layer) for layer in _LAYERS)


def _respell(table: Table, old: list[str], new: list[str]) -> None:
    parts = [_with_default_role(table.entries[key], table) for key in old]
    if len(new) == len(old):
        table.put(old, dict(zip(new, parts)))
        return
    axis = table.axis(parts[0], "out")
    if unlike := [key for key, part in zip(old, parts) if table.axis(part, "out") != axis]:
        parts = [part.transposed() if key in unlike else part for key, part in zip(old, parts)]

    if len(old) == 1:
        spans = [share(parts[0].shape[axis], 3, index) for index in range(3)]
        pieces = [
            parts[0].after("split", LAZY.take(parts[0].tensor, span, axis), name=None, tie=None) for span in spans
        ]
    else:
        pieces = [
            parts[0].after("fused", joined([part.tensor for part in parts], axis), Change.FUSED, name=None, tie=None)
        ]
    table.put(old, dict(zip(new, pieces)))


def _with_default_role(entry: Entry, table: Table) -> Entry:
    """Paddle's MultiHeadAttention is made of Linears, so weights that torch's is about to get are [in, out]."""
    is_paddles = len(entry.shape) == 2 and entry.is_open and table.source.layout == "paddle"
    return entry.with_axes(IN_OUT, Kind.NAME) if is_paddles else entry
