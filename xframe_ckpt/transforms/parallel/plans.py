"""Parallel plans: which `ShardSpec` each key gets.

Strongest first: the user's plan, a live model's parallel layers, a file's record or the rule that fused it, our table.
A companion, such as a bias, follows its weight. Whatever none of these mentions has no cut, and stays whole.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from xframe_ckpt.base import Fix, MismatchError, RuleError, about, check_choice
from xframe_ckpt.base.toml_files import read_toml
from xframe_ckpt.checkpoint import KEEP, OUT_IN, REPLICATED, Checkpoint, ShardSpec, unwrapped
from xframe_ckpt.checkpoint.companions import companions
from xframe_ckpt.checkpoint.entry import CUT_KINDS
from xframe_ckpt.rules import heads as configs
from xframe_ckpt.rules.patterns import check_all_match, first_match
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors.shards import axis_of, whole_number
from xframe_ckpt.transforms.parallel.known_cuts import KnownCuts

SECTION = "rank"  # of a rank's record

PlanSource = str | os.PathLike[str] | Mapping[str, Any] | list[Any] | None  # a list of plans, the strongest first

_BY_HEAD = ("query", "kv", "qkv_concat", "qkv_per_head", "qkv_per_group")


@dataclass(frozen=True)
class ShardingPlan:
    """What the user has said."""

    cuts: Mapping[str, ShardSpec] = field(default_factory=dict)  # by pattern; the first that matches wins
    like: Checkpoint | None = None

    @property
    def has_parallel_layers(self) -> bool:
        return self.like is not None and any(entry.cut for entry in self.like.entries.values())

    @classmethod
    def of(cls, source: PlanSource, like: Checkpoint | None = None) -> "ShardingPlan":
        if isinstance(source, list) and all(isinstance(each, str | Mapping | None) for each in source):
            pairs = [pair for each in source for pair in cls.of(each).cuts.items()]
            return cls({text: next(cut for other, cut in pairs if other == text) for text, _ in pairs}, like)
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            try:
                return cls.of(read_toml(path, ("cuts",))[0].get("cuts", {}), like)
            except MismatchError as error:
                raise RuleError(f"{path}: {error}") from None
        if not isinstance(source, Mapping | None):
            raise MismatchError(
                "plan must be a dict from key patterns to cuts, or the path of a TOML file with a [cuts] table."
            )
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
    return ShardSpec(fields["cut"], numbers.get("dim"), numbers.get("heads"), numbers.get("kv_heads"))


def with_cuts(checkpoint: Checkpoint, plan: ShardingPlan, *, is_shard: bool = False) -> Checkpoint:
    """The checkpoint with each cut that is known, and its axis. `is_shard` if it is one rank's and not the whole."""
    stored = (key for entry in checkpoint.entries.values() for key in entry.sources) if checkpoint.is_decoded else ()
    check_all_match("The plan's pattern", plan.cuts, [*checkpoint, *stored], MismatchError)
    # A rank's record has every cut that was made, even if the table has since learnt more.
    from_table = None if is_shard and SECTION in checkpoint.sections else KnownCuts(checkpoint, is_shard)
    layers = {unwrapped(key): entry.cut for key, entry in plan.like.entries.items()} if plan.like else {}
    has_layers = plan.has_parallel_layers

    def found(key: str) -> ShardSpec | None:
        if stated := first_match(plan.cuts, key):
            return stated
        known = checkpoint.entries[key].cut or (from_table(key) if from_table else None)
        if not has_layers or unwrapped(key) not in layers:
            return known
        layer = layers[unwrapped(key)] or REPLICATED
        # A column-parallel layer does not know whether it holds fused parts, attention heads or a vocabulary.
        says_more = known and known.kind not in ("row", "replicated", "column")
        return known if layer.kind == "column" and says_more else layer

    table, given, own = Table(checkpoint), dict[str, ShardSpec](), dict[str, ShardSpec]()
    for key, entry in sorted(checkpoint.entries.items(), key=lambda item: -len(item[1].shape)):  # weights first
        with about(f"{key!r} of {checkpoint.label}"):
            if (cut := found(key)) is None or (key in given and cut.kind == "column"):
                continue
            own[key] = _resolved(cut, key, table)
            if len(entry.shape) == len(entry.axes if entry.is_linear and entry.axes else OUT_IN):
                given |= _for_companions(own[key], key, table)
    return checkpoint.updated({key: checkpoint.entries[key].but(cut=cut) for key, cut in (given | own).items()})


def check_cuts_something(checkpoint: Checkpoint, call: str | None = None) -> None:
    if not any(entry.cut and entry.cut.axis is not None for entry in checkpoint.entries.values()):
        raise MismatchError(
            f"Cannot tell how {checkpoint.label} is cut across ranks, because its architecture is not a known one. A "
            f"plan maps key patterns to one of {', '.join(CUT_KINDS)}.",
            Fix("say how each weight is cut", {"plan": ...}, call),
        )


def _for_companions(cut: ShardSpec, key: str, table: Table) -> dict[str, ShardSpec]:
    """The cuts of a weight's bias and magnitude. Each is cut if it runs along the cut axis, and is otherwise copied."""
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
    if cut.kind in _BY_HEAD and cut.heads in (None, (known := configs.from_config(table.source.config, key)).heads):
        cut = replace(cut, heads=known.heads or cut.kv_heads, kv_heads=cut.kv_heads or known.kv_heads)
    return replace(cut, axis=axis)
