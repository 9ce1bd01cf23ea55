"""The rules that take one tensor at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from xframe_ckpt.base import RuleError
from xframe_ckpt.checkpoint import OUT_IN, Change, Entry, Evidence, Kind
from xframe_ckpt.rules.base import Entries, Rule, whole_numbers
from xframe_ckpt.rules.patterns import pattern
from xframe_ckpt.rules.stacking import UNKNOWN_STACK, may_be_stack
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors import LAZY, dtypes, sums
from xframe_ckpt.tensors.blocks import inverse_permutation
from xframe_ckpt.tensors.copies import require_identical
from xframe_ckpt.tensors.dequantized import Dequantized


@dataclass(frozen=True, repr=False)
class Rename(Rule):
    """Rename the keys that match a pattern.

    Args:
        old: The pattern of the keys to rename.
        new: The pattern of their new names.
        optional: If True, the rule may match no key.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> list(xc.Rules(xc.Rename("stages.{n}.*", "layer{n+1}.*")).apply({"stages.0.conv.bias": np.zeros(2)}))
        ['layer1.conv.bias']
    """

    old: str
    new: str

    INPUTS, OUTPUTS = ("old",), ("new",)

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        return entries

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        return replace(self, old=self.new, new=self.old)


@dataclass(frozen=True, repr=False)
class Drop(Rule):
    """Leave out the tensors that match a pattern. This rule has no inverse.

    Args:
        key: The pattern of the keys to leave out.
        optional: If True, the rule may match no key.
    """

    key: str

    OUTPUTS = ()

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        return ()

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        raise RuleError(f"{self!r} has no inverse, because the tensors that it drops are gone.")


@dataclass(frozen=True, repr=False)
class Transpose(Rule):
    """Transpose matrices, and optionally rename them.

    The layout conversion leaves these matrices alone, so they are never transposed twice.

    Args:
        key: The pattern of the keys. Each tensor that it matches must have two axes.
        to: The pattern of their new names. By default they keep their names.
        optional: If True, the rule may match no key.
    """

    key: str
    to: str | None = None

    OUTPUTS = ("to",)

    def __post_init__(self) -> None:
        self.normalize("to", self.key if self.to is None else self.to)
        super().__post_init__()

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().arguments().items() if name != "to" or value != self.key}

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        if len(entries[0].shape) != 2:
            raise RuleError(
                f"Its shape is {list(entries[0].shape)}, not a matrix's. Narrow the pattern, or use Permute."
            )
        return [entries[0].after_transpose_rule()]

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        return replace(self, key=str(self.to), to=self.key)


@dataclass(frozen=True, repr=False)
class Permute(Rule):
    """Reorder the axes of tensors, as `numpy.transpose` does.

    The layout conversion leaves alone a matrix or a stack of experts that this rule has transposed.

    Args:
        key: The pattern of the keys.
        axes: The old axes in their new order, such as `[0, 2, 3, 1]`. Negative numbers count from the end.
        optional: If True, the rule may match no key.
    """

    key: str
    axes: Sequence[int]

    def validate(self) -> None:
        axes = whole_numbers("axes", self.axes, -64)
        self.normalize("axes", tuple(axis + len(axes) if axis < 0 else axis for axis in axes))
        if sorted(self.axes) != list(range(len(axes))):
            raise RuleError(f"axes must name each axis once, not {list(axes)}.")

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        (entry,) = entries
        if len(entry.shape) != len(self.axes):
            raise RuleError(f"Its shape is {list(entry.shape)}, which does not have {len(self.axes)} axes.")
        if self.axes == (1, 0):
            return [entry.after_transpose_rule()]
        # The rule says how a stack is stored, whether or not its role is known.
        is_stack = len(entry.axes or ()) == 3 or (
            len(entry.shape) == 3 and not entry.axes and may_be_stack(keys[0], entry)
        )
        evidence = entry.evidence if entry.axes or not is_stack else UNKNOWN_STACK
        moved = entry.permuted(self.axes, transposed_by_rule=is_stack, changes=entry.changes | Change.PERMUTED)
        return [replace(moved, cut=None, evidence=evidence)]

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        return replace(self, axes=inverse_permutation(self.axes))


@dataclass(frozen=True, repr=False)
class Reshape(Rule):
    """Give tensors another shape, with the same elements in the same order.

    Args:
        key: The pattern of the keys.
        shape: The new shape. One size may be -1.
        from_shape: The shape that the tensors must have before. The rule's inverse needs it, or else `like`.
        optional: If True, the rule may match no key.
    """

    key: str
    shape: Sequence[int]
    from_shape: Sequence[int] | None = field(default=None, kw_only=True)

    def validate(self) -> None:
        self.normalize("shape", whole_numbers("shape", self.shape, -1))
        if self.from_shape is not None:
            self.normalize("from_shape", whole_numbers("from_shape", self.from_shape, -1))

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        (entry,) = entries
        if self.from_shape is not None and _resolved(self.from_shape, entry) != entry.shape:
            raise RuleError(f"Its shape is {list(entry.shape)}, not {list(self.from_shape)}.")
        tensor = LAZY.reshape(entry.tensor, _resolved(self.shape, entry))
        if tensor.shape == entry.shape:
            return entries
        return [
            _axes_after_reshape(entry, tensor.shape).after("reshaped", tensor, full_shape=None, name=None, cut=None)
        ]

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        shape = seen[0].shape if seen and self.from_shape is None else self.from_shape
        if shape is None:
            raise self.lacks("from_shape")
        return replace(self, shape=shape, from_shape=self.shape)


def _axes_after_reshape(entry: Entry, shape: tuple[int, ...]) -> Entry:
    if len(shape) != 2 and len(entry.axes or ()) < 3:
        return entry  # a matrix's elements are still in the order of its axes, which the layout conversion checks
    if entry.is_linear:
        return entry.with_axes(None, Kind.RESHAPED)
    is_kernel = len(entry.shape) > 3 or (len(entry.shape) == 3 and (entry.layer == "conv" or entry.shape[2] == 1))
    if is_kernel and shape[0] == entry.shape[0]:
        return replace(entry, axes=OUT_IN, evidence=Evidence(Kind.KERNEL))
    return replace(entry, axes=None, evidence=None)


def _resolved(shape: Sequence[int], entry: Entry) -> tuple[int, ...]:
    size, known = math.prod(entry.shape), math.prod(length for length in shape if length != -1)
    resolved = tuple(size // (known or 1) if length == -1 else length for length in shape)
    if math.prod(resolved) != size or list(shape).count(-1) > 1:
        raise RuleError(f"Its shape {list(entry.shape)} cannot become {list(shape)}.")
    return resolved


@dataclass(frozen=True, repr=False)
class Cast(Rule):
    """Convert tensors to another dtype.

    A pattern with wildcards skips tensors of another kind, so casting `"*"` to a float dtype leaves integers alone.
    `xc.load` and the calls that write files warn of values that overflow; `Rules.apply` does not.

    Args:
        key: The pattern of the keys.
        dtype: The new dtype: a name such as `"float16"`, or a numpy, torch or Paddle dtype.
        from_dtype: The dtype that the tensors must have before. The rule's inverse needs it, or else `like`.
        optional: If True, the rule may match no key.
    """

    key: str
    dtype: Any
    from_dtype: Any = field(default=None, kw_only=True)

    def validate(self) -> None:
        self.normalize("dtype", dtypes.parse(self.dtype))
        if self.from_dtype is not None:
            self.normalize("from_dtype", dtypes.parse(self.from_dtype))

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries | None:
        (entry,) = entries
        dtype = entry.tensor.dtype
        if pattern(self.key).literal is None and dtypes.kind(dtype) != dtypes.kind(self.from_dtype or self.dtype):
            return None
        if self.from_dtype not in (None, dtype):
            raise RuleError(f"Its dtype is {dtype}, not {self.from_dtype}.")
        if dtypes.kind(dtype) == "complex" != dtypes.kind(self.dtype):
            raise RuleError(f"A cast from {dtype} to {self.dtype} would lose the imaginary part.")
        return [cast_entry(entry, self.dtype)]

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        dtype = self.from_dtype or (seen and seen[0].tensor.dtype)
        if not dtype:
            raise self.lacks("from_dtype")
        return replace(self, dtype=dtype, from_dtype=self.dtype)


def cast_entry(entry: Entry, dtype: str) -> Entry:
    is_quantized = any(isinstance(node, Dequantized) and node.stored for node in entry.tensor.nodes())
    if entry.tensor.dtype == dtype and not is_quantized:
        return entry
    cast = sums.recast(entry.tensor, dtype)
    return entry.after(f"cast to {dtype}", cast, Change.CAST)


@dataclass(frozen=True, repr=False)
class Tie(Rule):
    """Add a second key for a tensor, as for an output head that shares the embedding's weight.

    Args:
        key: The pattern of the existing key.
        alias: The pattern of the second key. If that key exists already, its tensor must be identical.
        optional: If True, the rule may match no key.
    """

    key: str
    alias: str

    INPUTS = ("key", "alias")
    OUTPUTS: ClassVar[tuple[str, ...]] = INPUTS

    def gather(self, keys: Sequence[str], table: Table) -> list[Entry]:
        return super().gather(keys if keys[1] in table.entries else keys[:1], table)

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        tensor = require_identical({repr(key): entry.tensor for key, entry in zip(keys, entries)})
        return [replace(entries[0], tensor=tensor), entries[0].replaced(f"tied to {keys[0]}", tensor, Change.TIED)]

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        return self if seen and len(seen) == 2 else Untie(self.key, self.alias, optional=self.optional)


@dataclass(frozen=True, repr=False)
class Untie(Tie):
    """The inverse of `Tie`: keep only `key`, after checking that `alias` is equal to it."""

    OUTPUTS = ("key",)

    def gather(self, keys: Sequence[str], table: Table) -> list[Entry]:
        return Rule.gather(self, [key for key in keys if key in table.entries], table)

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        names = (repr(keys[0]), "its alias")
        return [
            replace(entries[0], tensor=require_identical({name: entry.tensor for name, entry in zip(names, entries)}))
        ]

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        return Tie(self.key, self.alias, optional=self.optional)
