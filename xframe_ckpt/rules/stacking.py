"""The rules that stack numbered tensors, such as a layer's experts, along a new axis, and take them apart again."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from xframe_ckpt.base import RuleError, about
from xframe_ckpt.checkpoint import KEEP, Axes, Entry, Evidence, Kind
from xframe_ckpt.checkpoint.axes import EXPERT, unstacked
from xframe_ckpt.checkpoint.companions import bias_key
from xframe_ckpt.rules.base import NEW_TENSOR, Entries, Match, Rule
from xframe_ckpt.rules.patterns import Captures, pattern
from xframe_ckpt.rules.table import Edit, Table
from xframe_ckpt.tensors import LAZY, dtypes
from xframe_ckpt.tensors.shards import axis_of, whole_number

_EXPERTS_KEY = re.compile(r"(?<![a-z])(experts?|moe)(?![a-z])(?!.*(conv|\.\d+\.))", re.I)
UNKNOWN_STACK = Evidence(Kind.CONTESTED, "nothing says how the stack that it comes from stores its matrices")
_UNKNOWN_PARTS = [  # by the axis that they were stacked along
    Evidence(Kind.CONTESTED, f"nothing says how the matrices that were stacked along axis {axis} are stored")
    for axis in range(3)
]


def may_be_stack(key: str, entry: Entry) -> bool:
    """Whether a tensor of three axes could be stacked linear weights. Any other is a kernel or a table."""
    could_be = key.endswith("weight") or dtypes.kind(entry.tensor.dtype) in ("float", "complex")
    is_named = could_be and entry.layer is None and 1 not in entry.shape and _EXPERTS_KEY.search(key)
    return len(entry.axes or ()) == 3 or bool(is_named) or (entry.axes is None and entry.evidence is not None)


def expert_axis(entry: Entry) -> int | None:
    """The axis that a stack's matrices lie along, which may be known even if their role is not."""
    if EXPERT in (entry.axes or ()):
        return (entry.axes or ()).index(EXPERT)
    if entry.evidence in _UNKNOWN_PARTS:
        return _UNKNOWN_PARTS.index(entry.evidence)
    return 0 if entry.axes is None and entry.known_by(Kind.STACK) else None


def stacked_along(axes: Axes, axis: int | None) -> Axes:
    """A role's axes, for a stack along `axis`. They stay as they are if that is None."""
    own = unstacked(axes)
    return axes if axis is None or axes == KEEP else (*own[:axis], EXPERT, *own[axis:])


@dataclass(frozen=True, repr=False)
class _Stacking(Rule):
    key: str
    to: str
    dim: int = field(default=0, kw_only=True)

    OUTPUTS = ("to",)
    KIND = "stack"

    def sides(self) -> tuple[str, str]:
        """The patterns of the numbered tensors and of their stack."""
        raise NotImplementedError

    @property
    def _number(self) -> str:
        """The capture that counts the tensors."""
        numbered, stack = (pattern(text).names for text in self.sides())
        if len(extra := numbered - stack) != 1 or min(extra).startswith("*"):
            raise RuleError(
                f"{self.sides()[0]!r} must have exactly one capture that {self.sides()[1]!r} lacks, "
                'as in "experts.{e}.weight" and "experts.weight".'
            )
        return min(extra)

    def captures_of(self, text: str) -> set[str]:
        return pattern(text).names - {self._number} if all(isinstance(side, str) for side in self.sides()) else set()

    def validate(self) -> None:
        self.normalize("dim", whole_number("dim", self.dim))

    def matches(self, table: Table) -> Iterator[Match]:
        weights = list(self.own_matches(table))
        yield from weights
        if weights and self.dim == 0 and self.sides()[0].endswith("weight"):
            wanted = {tuple(sorted(match.captures.items())) for match in weights}
            for_biases = replace(self, key=bias_key(self.key), to=bias_key(self.to))
            for match in for_biases.own_matches(table, lambda key: not table.has_own_rule(self.KIND, key)):
                if tuple(sorted(match.captures.items())) in wanted:
                    yield match

    def own_matches(self, table: Table, is_free: Callable[[str], bool] = bool) -> Iterator[Match]:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Stack(_Stacking):
    """Stack numbered tensors, such as a layer's experts, along a new axis.

    Args:
        key: The pattern of the numbered keys. It has exactly one `{name}` that `to` lacks, which must count from 0 with
            no gap.
        to: The pattern of the stack's key.
        dim: The position of the new axis. With 0, the weights' biases are stacked too.
        optional: If True, the rule may match no key.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> experts = {f"experts.{e}.weight": np.zeros((4, 2)) for e in range(3)}
        >>> xc.Rules(xc.Stack("experts.{e}.weight", "experts.weight")).apply(experts)["experts.weight"].shape
        (3, 4, 2)
    """

    def sides(self) -> tuple[str, str]:
        return self.key, self.to

    def own_matches(self, table: Table, is_free: Callable[[str], bool] = bool) -> Iterator[Match]:
        groups: dict[tuple[tuple[str, str], ...], dict[str, str]] = {}
        number = self._number
        for key, captures in table.find(self.key):
            if captures[number].isdecimal() and is_free(key):
                others = tuple(item for item in captures.items() if item[0] != number)
                groups.setdefault(others, {})[captures[number]] = key
        for others, keys in groups.items():
            with about(f"{self!r} at {next(iter(keys.values()))!r}"):
                if absent := [str(index) for index in range(len(keys)) if str(index) not in keys]:
                    gap = pattern(self.key).fill({**dict(others), number: absent[0]})
                    raise RuleError(f"There is no {gap!r}. The numbers must count from 0 with no gap.")
                old = tuple(keys[str(index)] for index in range(len(keys)))
                seen = [table.entries[key] for key in old]
                new = pattern(self.to).fill(dict(others)), self._stacked(seen, old)
            yield Match(self, dict(others), seen, Edit(old, (new,)))

    def _stacked(self, entries: Entries, keys: Sequence[str]) -> Entry:
        first = next((entry for entry in entries if entry.quantized or entry.axes), entries[0])
        for key, entry in zip(keys, entries):
            if (entry.shape, entry.tensor.dtype) != (first.shape, first.tensor.dtype):
                raise RuleError(f"{key!r} is {entry.tensor}, and another of its parts is {first.tensor}.")
            if entry.axes not in (None, first.axes) or entry.transposed_by_rule != first.transposed_by_rule:
                raise RuleError("Its parts are not all stored the same way round. Transpose some of them first.")
        axis = axis_of(self.dim, (*first.shape, len(entries)))
        stack = first.after("stacked", LAZY.stack([entry.tensor for entry in entries], axis), **NEW_TENSOR)
        if first.is_linear and first.axes and len(first.shape) == 2:
            return stack.but(axes=stacked_along(first.axes, axis))
        if len(first.shape) == 2 and first.axes is None:
            return stack.but(evidence=Evidence(Kind.STACK) if first.is_open and not axis else _UNKNOWN_PARTS[axis])
        if first.is_linear:
            raise RuleError("Its parts are stacks already, and a stack of stacked linear weights is not supported.")
        return stack.with_axes(KEEP, Kind.STACK) if len(first.shape) == 1 else stack

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        return Unstack(self.to, self.key, dim=self.dim, optional=self.optional)


@dataclass(frozen=True, repr=False)
class Unstack(_Stacking):
    """Split a stack into numbered tensors. This is the inverse of `Stack`.

    Args:
        key: The pattern of the stack's key, such as `"experts.weight"`.
        to: The pattern of the numbered keys, such as `"experts.{e}.weight"`. It has exactly one `{name}` that `key`
            lacks.
        dim: The axis to split along. With 0, the stack's bias is split too.
        optional: If True, the rule may match no key.
    """

    def sides(self) -> tuple[str, str]:
        return self.to, self.key

    def _name(self, captures: Captures, index: int) -> str:
        return pattern(self.to).fill({**captures, self._number: str(index)})

    def own_matches(self, table: Table, is_free: Callable[[str], bool] = bool) -> Iterator[Match]:
        for key, captures in (found for found in table.find(self.key) if is_free(found[0])):
            stack = table.entries[key]
            with about(f"{self!r} at {key!r}"):
                axis = axis_of(self.dim, stack.shape)
                part = self._without_axis(stack, axis)
                new = tuple(
                    (self._name(captures, index), part.after("unstacked", LAZY.select(stack.tensor, index, axis)))
                    for index in range(stack.shape[axis])
                )
            yield Match(self, captures, [stack], Edit((key,), new))

    @staticmethod
    def _without_axis(stack: Entry, axis: int) -> Entry:
        """What is known of each part."""
        part, axes = stack.but(**NEW_TENSOR), stack.axes or ()
        if len(stack.shape) != 3:
            return part.but(axes=None, evidence=None)
        if axes == KEEP or axes[axis : axis + 1] == (EXPERT,):
            home: Axes | None = stack.round_trip.axes
            return part.but(axes=unstacked(axes), round_trip=replace(stack.round_trip, axes=home and unstacked(home)))
        return part.but(axes=None, evidence=None if stack.known_by(Kind.STACK) and not axis else UNKNOWN_STACK)

    def rename_keys(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """Only a tensor says how many parts it has, so this gives the first."""
        found = ((key, pattern(self.key).match(key)) for key in keys)
        return {key: [self._name(captures, 0)] for key, captures in found if captures is not None}

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        return Stack(self.to, self.key, dim=self.dim, optional=self.optional)
