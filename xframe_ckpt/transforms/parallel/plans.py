"""Parallel plans: which `ShardSpec` each key gets.

Strongest first: the user's plan, a live model's parallel layers, a file's record or the rule that fused it, a family.
A companion, such as a bias, follows its weight. Whatever none of these mentions is replicated.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from xframe_ckpt.base import Fix, LayoutError, MismatchError, RuleError, about, check_choice
from xframe_ckpt.base.toml_files import read_toml
from xframe_ckpt.checkpoint import KEEP, OUT_IN, REPLICATED, Checkpoint, ShardSpec, unwrapped
from xframe_ckpt.checkpoint.companions import companions
from xframe_ckpt.checkpoint.entry import CUT_KINDS
from xframe_ckpt.rules import heads as configs
from xframe_ckpt.rules.patterns import any_ending, check_all_match, first_match
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors.shards import axis_of, whole_number
from xframe_ckpt.transforms.roles import families

PlanSource = str | os.PathLike[str] | Mapping[str, Any] | None

_BY_HEAD = ("query", "kv", "qkv_concat", "qkv_per_head", "qkv_per_group")
_LLAMA_3_VOCABULARY = 128_000


@dataclass(frozen=True)
class ShardingPlan:
    """What the user has said."""

    cuts: Mapping[str, ShardSpec] = field(default_factory=dict)  # by pattern; the first that matches wins
    like: Checkpoint | None = None

    @classmethod
    def of(cls, source: PlanSource, like: Checkpoint | None = None) -> "ShardingPlan":
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            try:
                return cls.of(read_toml(path, ("cuts",))[0].get("cuts", {}), like)
            except MismatchError as error:
                raise RuleError(f"{path}: {error}") from None
        if not isinstance(source, Mapping | None):
            raise MismatchError("A plan maps key patterns to cuts, or is the path of a TOML file that does.")
        return cls({str(text): _stated(str(text), value) for text, value in (source or {}).items()}, like)


def _stated(text: str, value: Any) -> ShardSpec:
    fields = dict(value) if isinstance(value, Mapping) else {"cut": value}
    hint = "" if "cut" in fields else " (is the pattern in quotes?)"  # TOML nests a bare key at its dots
    for name in fields:
        check_choice(f"A field for {text!r}{hint}", name, ("cut", "dim", "heads", "kv_heads"), MismatchError)
    check_choice(f"The cut of {text!r}", fields.get("cut"), CUT_KINDS, MismatchError)
    numbers = {
        name: whole_number(name, number, None if name == "dim" else 1)
        for name, number in fields.items()
        if name != "cut"
    }
    return ShardSpec(fields["cut"], numbers.pop("dim", None), **numbers)


def with_cuts(checkpoint: Checkpoint, plan: ShardingPlan, *, is_shard: bool = False) -> Checkpoint:
    """The checkpoint with a cut, and its axis, on every entry. `is_shard` if it is one rank's and not the whole."""
    check_all_match("The plan's pattern", plan.cuts, checkpoint, MismatchError)
    from_family = _family_plan(checkpoint, is_shard)
    layers = {unwrapped(key): entry.cut for key, entry in plan.like.entries.items()} if plan.like else {}
    has_layers = any(layers.values())

    def found(key: str) -> ShardSpec | None:
        if stated := first_match(plan.cuts, key):
            return stated
        known = checkpoint.entries[key].cut or from_family(key)
        if not has_layers or unwrapped(key) not in layers:
            return known
        layer = layers[unwrapped(key)] or REPLICATED
        # A column layer does not know what is fused in it, or that it holds heads or words.
        says_more = known and known.kind not in ("row", "replicated", "column")
        return known if layer.kind == "column" and says_more else layer

    table, given, cuts = Table(checkpoint), dict[str, ShardSpec](), {}
    for key, entry in sorted(checkpoint.entries.items(), key=lambda item: -len(item[1].shape)):  # weights first
        with about(f"{key!r} of {checkpoint.label}"):
            cut = found(key)
            cuts[key] = (
                given[key]
                if key in given and (cut is None or cut.kind == "column")
                else _resolved(cut or REPLICATED, key, table)
            )
            if cut and len(entry.shape) == len(entry.axes if entry.is_linear and entry.axes else OUT_IN):
                given |= _for_companions(cuts[key], key, table)
    cuts |= {key: cut for key, cut in given.items() if found(key) is None}
    return checkpoint.with_entries({key: replace(entry, cut=cuts[key]) for key, entry in checkpoint.entries.items()})


def check_cuts_something(checkpoint: Checkpoint, call: str | None = None) -> None:
    if not any(entry.cut and entry.cut.axis is not None for entry in checkpoint.entries.values()):
        raise MismatchError(
            f"No known family says how {checkpoint.label} is cut across ranks. "
            f"A plan maps key patterns to {', '.join(CUT_KINDS)}.",
            Fix("say how", {"plan": ...}, call),
        )


def _for_companions(cut: ShardSpec, key: str, table: Table) -> dict[str, ShardSpec]:
    """Each is cut where it runs along the weight's cut axis, and is otherwise whole on every rank."""
    weight = table.entries[key]
    has_any = next(companions(key, table.entries, 0), None)
    out_axis = table.axis(weight, "out") if has_any and cut.axis is not None else 0
    return {
        other: replace(cut, axis=follows.index(cut.axis))
        if cut.axis is not None and cut.axis in follows
        else REPLICATED
        for other, follows in companions(key, table.entries, out_axis)
    }


def _resolved(cut: ShardSpec, key: str, table: Table) -> ShardSpec:
    entry = table.entries[key]
    if cut.kind == "replicated":
        return REPLICATED
    if cut.axis is not None:
        axis = axis_of(cut.axis, entry.shape)
    elif cut.kind == "vocabulary" and entry.axes in (None, KEEP):
        axis = 0
    else:
        axis = table.axis(entry, "in" if cut.kind == "row" else "out")
    known = configs.from_config(table.source.config, key)
    if cut.kind in _BY_HEAD and cut.heads in (None, known.heads):
        cut = replace(cut, heads=known.heads or cut.kv_heads, kv_heads=cut.kv_heads or known.kv_heads)
    return replace(cut, axis=axis)


def _family_plan(checkpoint: Checkpoint, is_shard: bool) -> Callable[[str], ShardSpec | None]:
    choices = []
    for family in families.recognise(checkpoint):
        lists = dict(family.data.get("parallel", {}))
        if not lists.pop("needs_config", False) or family.is_named_by(checkpoint.config):
            choices += [(any_ending(patterns), kind, family.widths(checkpoint)) for kind, patterns in lists.items()]

    def cut(key: str) -> ShardSpec | None:
        kind, widths = next(((kind, widths) for regex, kind, widths in choices if regex.search(key)), (None, None))
        if kind == "meta_embedding" and checkpoint[key].ndim == 2:
            # Llama 3 cuts it by word, and Llama 1 and 2 by width, in files with the same names.
            words, width = checkpoint[key].shape
            whole_widths = widths or {configs.width(checkpoint.config) or 0}
            by_word = width in whole_widths if is_shard else words >= _LLAMA_3_VOCABULARY
            return ShardSpec("vocabulary", 0) if by_word else ShardSpec("column", 1)
        if kind == "vocabulary" and checkpoint[key].ndim == 2 and checkpoint.entries[key].axes is None:
            raise LayoutError(
                "Its shape does not show which axis is the vocabulary, and Paddle's libraries store an output head "
                'either way round. If it is [width, words], its cut is {cut = "vocabulary", dim = 1}.',
                Fix("give its cut", {"plan": ...}, "open" if is_shard else None),
            )
        return ShardSpec("column", 1) if kind == "axis_1" else ShardSpec(kind) if kind in CUT_KINDS else None

    return cut
