"""The rules that fuse, split or reorder along one axis. With dim="out", a weight's bias goes with it."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from xframe_ckpt.base import RuleError, check_choice
from xframe_ckpt.checkpoint import Change, Entry, ShardSpec
from xframe_ckpt.checkpoint.companions import bias_key
from xframe_ckpt.rules.base import NEW_TENSOR, Entries, Match, Rule, whole_numbers
from xframe_ckpt.rules.patterns import Captures, pattern
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors import LAZY, Constant, LazyTensor, fusion, orders
from xframe_ckpt.tensors.orders import Fusion, Order
from xframe_ckpt.tensors.shards import share, whole_number


@dataclass(frozen=True, repr=False)
class _AlongAxis(Rule):
    dim: int | str = field(default="out", kw_only=True)

    KIND = "fusion"

    def validate(self) -> None:
        if isinstance(self.dim, str):
            check_choice("dim", self.dim, ("out", "in"))
        else:
            self.normalize("dim", whole_number("dim", self.dim))
        for name in ("heads", "kv_heads", "tp_size"):
            if getattr(self, name, None) is not None:
                self.normalize(name, whole_number(name, getattr(self, name), 1))

    def matches_at(self, captures: Captures, table: Table) -> Iterator[Match]:
        yield from super().matches_at(captures, table)
        if self.dim == "out" and all(text.endswith("weight") for text in (*self.inputs, *self.outputs)):
            for_biases = self.with_patterns(bias_key)
            biases = [key for text in for_biases.inputs if (key := pattern(text).fill(captures)) in table.entries]
            if biases and not any(table.has_own_rule(self.KIND, bias) for bias in biases):
                yield from for_biases.matches_at(captures, table)

    def gather(self, keys: Sequence[str], table: Table) -> list[Entry]:
        """An absent bias among present ones is zeros."""
        known = next(table.entries[key] for key in keys if key in table.entries)
        entries = []
        for key in keys:
            weight = table.entries.get(key.removesuffix("bias") + "weight") if key.endswith("bias") else None
            if key not in table.entries and weight:
                size = weight.shape[table.axis(weight, "out")]
                entries.append(replace(known, tensor=Constant((size,), known.tensor.dtype)))
            else:
                entries += super().gather([key], table)
        return entries

    def sizes_of(self, entries: Entries, table: Table) -> tuple[int, ...]:
        return tuple(entry.shape[table.axis(entry, self.dim)] for entry in entries)

    def wanted_sizes(self, keys: Sequence[str], table: Table) -> tuple[int, ...] | None:
        """The sizes that the destination has for `keys`, if it has them all and knows their axes."""
        wanted = [table.target.get(key) for key in keys]
        known = [entry for entry in wanted if entry and (len(entry.shape) == 1 or entry.is_linear)]
        same_axes = isinstance(self.dim, str) or all(len(entry.shape) == 1 for entry in known)
        return self.sizes_of(known, table) if len(known) == len(keys) and same_axes else None

    def fuse(self, entries: Entries, how: Fusion, table: Table) -> Entries:
        axis = table.axis(entries[0], self.dim)
        if any(table.axis(entry, self.dim) != axis for entry in entries):
            raise RuleError("Its parts are not all stored the same way round. Transpose some of them first.")
        first = next((entry for entry in entries if entry.quantized), entries[0])
        return [_made(first, "fused", fusion.fused([entry.tensor for entry in entries], how, axis), Change.FUSED)]

    def split(self, entry: Entry, how: Fusion, table: Table) -> Entries:
        return [_made(entry, "split", part) for part in fusion.unfused(entry.tensor, how, table.axis(entry, self.dim))]


def _made(entry: Entry, done: str, tensor: LazyTensor, change: Change = Change.NONE) -> Entry:
    return entry.after(done, tensor, change, **NEW_TENSOR)


@dataclass(frozen=True, repr=False)
class _Parts(_AlongAxis):
    _: KW_ONLY
    sizes: Sequence[int] | str | None = None
    tp_size: int = 1

    def validate(self) -> None:
        super().validate()
        parts = max(self.inputs, self.outputs, key=len)
        if len(parts) < 2 or min(len(self.inputs), len(self.outputs)) != 1:
            raise RuleError(f"{self.SEVERAL} must be a list of two or more key patterns.")
        if self.sizes is not None and not (isinstance(self.sizes, str) and self.sizes == "equal"):
            self.normalize("sizes", whole_numbers('sizes, unless "equal",', self.sizes, 0))
            if len(self.sizes) != len(parts):
                raise RuleError(f"There are {len(parts)} parts, but {len(self.sizes)} sizes.")

    def stated_sizes(self, total: int, parts: int) -> tuple[int, ...] | None:
        if isinstance(self.sizes, str):
            return (len(share(total, parts, 0)),) * parts
        return None if self.sizes is None else tuple(self.sizes)

    def options(self, sizes: Any) -> dict[str, Any]:
        return {"dim": self.dim, "sizes": sizes, "tp_size": self.tp_size, "optional": self.optional}


@dataclass(frozen=True, repr=False)
class Fuse(_Parts):
    """Concatenate several tensors into one, such as an MLP's gate and up projections.

    Args:
        keys: A list of two or more patterns, in the order in which to join their tensors.
        to: The pattern of the fused key.
        dim: The axis: `"out"` or `"in"` for a weight's output or input axis in either layout, or a number. With
            `"out"`, a weight's bias is handled with it. A missing bias among others counts as zeros.
        sizes: The sizes that the parts must have along `dim`: a list, or `"equal"`. The rule's inverse needs them, or
            else `like`.
        tp_size: Interleave the parts for this many ranks, so that an even split of the result gives each rank its share
            of every part.
        optional: If True, the rule may match no key.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> state = {"mlp.gate.bias": np.array([1, 2]), "mlp.up.bias": np.array([3, 4])}
        >>> xc.Rules(xc.Fuse(["*.gate.bias", "*.up.bias"], "*.gate_up.bias")).apply(state)
        {'mlp.gate_up.bias': array([1, 2, 3, 4])}
    """

    keys: Sequence[str]
    to: str

    INPUTS, OUTPUTS, SEVERAL = ("keys",), ("to",), "keys"

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        sizes = self.sizes_of(entries, table)
        if self.stated_sizes(sum(sizes), len(sizes)) not in (None, sizes):
            raise RuleError(f"Its parts' sizes are {list(sizes)}, not the sizes that the rule states.")
        return self.fuse(entries, orders.interleaved(sizes, self.tp_size), table)

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        sizes = self.sizes or (seen and table and self.sizes_of(seen, table))
        if not sizes:
            raise self.lacks("sizes")
        return Split(self.to, self.keys, **self.options(sizes))


@dataclass(frozen=True, repr=False)
class Split(_Parts):
    """Split a tensor into several. This is the inverse of `Fuse`.

    Args:
        key: The pattern of the fused key.
        to: A list of two or more patterns, which name the parts in order.
        dim: The axis: `"out"` or `"in"` for a weight's output or input axis in either layout, or a number. With
            `"out"`, a weight's bias is handled with it.
        sizes: The parts' sizes along `dim`: a list, or `"equal"`. By default they come from the model that is being
            loaded, or from `like`. Equal parts are never assumed.
        tp_size: The number of ranks that the parts were interleaved for.
        optional: If True, the rule may match no key.
    """

    key: str
    to: Sequence[str]

    OUTPUTS, SEVERAL = ("to",), "to"

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        (total,) = self.sizes_of(entries, table)
        sizes = self.stated_sizes(total, len(keys)) or self.wanted_sizes(keys, table)
        if sizes is None:
            raise RuleError(f'Equal parts are never assumed. Give sizes that add up to {total}, or sizes="equal".')
        if sum(sizes) != total:
            raise RuleError(f"Its size is {total}, but the parts' sizes {list(sizes)} add up to {sum(sizes)}.")
        return self.split(entries[0], orders.interleaved(sizes, self.tp_size), table)

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        return Fuse(self.to, self.key, **self.options(self.sizes))


@dataclass(frozen=True, repr=False)
class _Attention(_AlongAxis):
    _: KW_ONLY
    order: Order
    heads: int | None = None
    kv_heads: int | None = None
    tp_size: int = 1

    def validate(self) -> None:
        super().validate()
        orders.check_order(self.order)
        if not isinstance(self.order, str):
            self.normalize("order", whole_numbers("order", self.order, 0))

    def counts(self, entries: Entries, table: Table) -> tuple[int | None, int | None]:
        known = table.heads(entries)
        if self.heads not in (None, known.heads):
            return self.heads, self.kv_heads
        return known.heads, self.kv_heads or known.kv_heads

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("order", "heads", "kv_heads", "tp_size", "dim", "optional")}


@dataclass(frozen=True, repr=False)
class FuseQKV(_Attention):
    """Fuse an attention layer's query, key and value projections, as `xc.fuse_qkv` does.

    Args:
        q: The pattern of the query weight's key.
        k: The pattern of the key weight's key.
        v: The pattern of the value weight's key.
        to: The pattern of the fused key.
        dim: The axis: `"out"` or `"in"` for a weight's output or input axis in either layout, or a number. With
            `"out"`, a weight's bias is handled with it. A missing bias among others counts as zeros.
        order: The order of the fused rows: `"concat"`, `"per_head"`, `"per_group"` or a list of indices. See
            `xc.fuse_qkv`.
        heads: The number of query heads. By default it comes from the source's config.
        kv_heads: The number of key and value heads. By default it comes from the config, if that agrees with `heads`.
            Otherwise it equals `heads`.
        tp_size: Arrange the rows so that an even split among this many ranks gives each its own heads.
        optional: If True, the rule may match no key.
    """

    q: str
    k: str
    v: str
    to: str

    INPUTS, OUTPUTS = ("q", "k", "v"), ("to",)

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        sizes, counts = self.sizes_of(entries, table), self.counts(entries, table)
        (fused,) = self.fuse(entries, orders.qkv(sizes, self.order, *counts, self.tp_size), table)
        if self.tp_size > 1 or not isinstance(self.order, str):
            return [fused]
        return [replace(fused, cut=ShardSpec(f"qkv_{self.order}", table.axis(fused, self.dim), *counts))]

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        options = self.options()
        if seen and table:
            options["heads"], options["kv_heads"] = self.counts(seen, table)
            if options["heads"] is None and self.order == "concat":
                sizes = self.sizes_of(seen, table)
                return Split(
                    self.to, self.inputs, dim=self.dim, sizes=sizes, tp_size=self.tp_size, optional=self.optional
                )
        return SplitQKV(self.to, self.q, self.k, self.v, **options)


@dataclass(frozen=True, repr=False)
class SplitQKV(_Attention):
    """Split a fused attention projection into query, key and value. This is the inverse of `FuseQKV`.

    Args:
        key: The pattern of the fused key.
        q: The pattern of the query weight's key.
        k: The pattern of the key weight's key.
        v: The pattern of the value weight's key.
        dim: The axis: `"out"` or `"in"` for a weight's output or input axis in either layout, or a number. With
            `"out"`, a weight's bias is handled with it.
        order: The order of the fused rows: `"concat"`, `"per_head"`, `"per_group"` or a list of indices. See
            `xc.fuse_qkv`.
        heads: The number of query heads. By default it comes from the source's config. For `"concat"`, the shapes of
            the model that is being loaded will do instead.
        kv_heads: The number of key and value heads. By default it comes from the config, if that agrees with `heads`.
            Otherwise it equals `heads`.
        tp_size: The number of ranks that the rows were arranged for.
        optional: If True, the rule may match no key.
    """

    key: str
    q: str
    k: str
    v: str

    OUTPUTS = ("q", "k", "v")

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        (total,), (heads, kv_heads) = self.sizes_of(entries, table), self.counts(entries, table)
        wanted = self.wanted_sizes(keys, table)
        if heads is None and wanted and sum(wanted) == total:
            return self.split(entries[0], orders.qkv(wanted, self.order, None, kv_heads, self.tp_size), table)
        return self.split(entries[0], orders.qkv_of_fused(total, self.order, heads, kv_heads, self.tp_size), table)

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        options = self.options()
        if seen and table:
            options["heads"], options["kv_heads"] = self.counts(seen, table)
        return FuseQKV(self.q, self.k, self.v, self.key, **options)


@dataclass(frozen=True, repr=False)
class Rotary(_AlongAxis):
    """Reorder the rows within each head of a query or key projection, for the other rotary embedding convention.

    Args:
        key: The pattern of the keys, such as `"*.q_proj.weight"`.
        dim: The axis: `"out"` or `"in"` for a weight's output or input axis in either layout, or a number. With
            `"out"`, a weight's bias is handled with it.
        heads: The number of heads in this tensor, so the number of KV heads for a key projection. By default it follows
            from the head size in the source's config.
        to: The order to produce: `"halves"` (Hugging Face's) or `"pairs"` (Meta's). The tensor is taken to be in the
            other order.
        optional: If True, the rule may match no key.
    """

    key: str
    _: KW_ONLY
    heads: int | None = None
    to: str

    KIND = "rotary"

    def validate(self) -> None:
        super().validate()
        check_choice("to", self.to, orders.ROTARY_ORDERS)

    def _check_bias_is_beside(self, weight: str, table: Table) -> None:
        """A bias that was renamed apart from its weight would keep its old order, and no shape would show that."""
        old = bias_key(table.sources(weight)[0])
        if (
            self.dim != "out"
            or not weight.endswith("weight")
            or bias_key(weight) in table.entries
            or old not in table.source
        ):
            return
        stray = next((key for key in table.entries if table.sources(key) == (old,)), None)
        if stray and not table.has_own_rule(self.KIND, stray):
            raise RuleError(
                f"Its bias is called {stray!r} by now, so it would not be reordered. "
                "Rename the two together, before this rule or after it."
            )

    def _heads(self, entry: Entry, table: Table, key: str) -> int:
        (size,), stated = self.sizes_of([entry], table), table.heads([entry])
        layer = key.rpartition(".")[0].rpartition(".")[2]
        counts = {"wq": stated.heads, "q_proj": stated.heads, "wk": stated.kv_heads, "k_proj": stated.kv_heads}
        count = counts.get(layer)
        head_size = stated.size or (size // count if count and not size % count else None)
        if self.heads is None and (not head_size or size % head_size):
            raise RuleError("No config.json or params.json gives a head size that fits it. Give the rule heads=.")
        return self.heads or size // (head_size or 1)

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        (entry,) = entries
        self._check_bias_is_beside(keys[0], table)
        axis = table.axis(entry, self.dim)
        rows = orders.rotary(entry.shape[axis], self._heads(entry, table, keys[0]), self.to)
        return [entry.after(f"rotary to {self.to}", LAZY.take(entry.tensor, rows, axis))]

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        heads = self._heads(seen[0], table, self.key) if seen and table else self.heads
        return replace(self, heads=heads, to="pairs" if self.to == "halves" else "halves")
