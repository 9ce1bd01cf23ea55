"""The rule that turns weight norm's magnitude and direction into the plain weight."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from xframe_ckpt.base import RuleError
from xframe_ckpt.checkpoint import Entry, RoundTrip
from xframe_ckpt.rules.base import Entries, Match, Rule
from xframe_ckpt.rules.patterns import Captures, pattern
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors import Box, LazyTensor, blocks, dtypes, kernels
from xframe_ckpt.tensors.dtypes import Array
from xframe_ckpt.tensors.shards import whole_number
from xframe_ckpt.tensors.transfers import Transfer

_NAME = re.compile(r"(.*?)(\w+)\Z", re.S)
_BLOCK = 1 << 18  # elements read at a time to find the norms


@dataclass(frozen=True, repr=False)
class FoldWeightNorm(Rule):
    """Replace a weight norm's magnitude and direction with the plain weight that they compute.

    It reads `weight_g` and `weight_v`, or torch's `parametrizations.weight.original0` and `original1`. This rule has no
    inverse.

    Args:
        key: The pattern of the weight to make, such as `"*.weight"`.
        dim: The `dim` that the weight norm was built with, 0 or more. It is needed only if Paddle's flat magnitudes fit
            several axes.
        optional: If True, the rule may match no key.
    """

    key: str
    dim: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not (isinstance(self.key, str) and _NAME.fullmatch(self.key)):
            raise RuleError(f"FoldWeightNorm: key must end in the weight's name, as '*.weight' does, not {self.key!r}.")
        super().__post_init__()

    def validate(self) -> None:
        if self.dim is not None:  # to both frameworks -1 means no axis at all, so negative ones would mislead
            self.normalize("dim", whole_number("dim", self.dim, 0))

    @property
    def inputs(self) -> tuple[str, ...]:
        parametrized = _NAME.sub(r"\1parametrizations.\2.original", self.key, count=1)
        return f"{self.key}_g", f"{self.key}_v", f"{parametrized}0", f"{parametrized}1"

    def matches_at(self, captures: Captures, table: Table) -> Iterator[Match]:
        if pattern(f"{self.key}_orig").fill(captures) not in table.entries:  # spectral norm has a weight_v too
            yield from super().matches_at(captures, table)

    def gather(self, keys: Sequence[str], table: Table) -> list[Entry]:
        pair, *others = (pair for pair in (keys[:2], keys[2:]) if any(key in table.entries for key in pair))
        if others:
            raise RuleError(f"It is also there as {others[0][0]!r}. Drop one of the two.")
        prefix = keys[2].removesuffix("original0")
        if more := [key for key in table.entries if key.startswith(prefix) and key not in pair]:
            raise RuleError(f"The weight has another parametrization, {more[0]!r}, which cannot be folded.")
        return super().gather(pair, table)

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries:
        magnitude, direction = entries
        if magnitude.quantized or any(dtypes.kind(entry.tensor.dtype) != "float" for entry in entries):
            raise RuleError("Its magnitude and direction must both be plain floats.")
        if magnitude.transposed_by_rule != direction.transposed_by_rule:
            raise RuleError("An earlier rule transposed only one of its magnitude and direction. Fold first.")
        tensor = direction.tensor
        folded = Folded(tensor.shape, tensor.dtype, tensor, magnitude.tensor, self._axis(magnitude, direction))
        round_trip = RoundTrip(direction.round_trip.axes)
        return [direction.after("weight norm folded", folded, name=None, tie=None, round_trip=round_trip)]

    def _axis(self, magnitude: Entry, direction: Entry) -> int | None:
        """The axis with one magnitude for each slice, or None if there is one for the whole weight."""
        shape, lengths = magnitude.full_shape or magnitude.shape, direction.shape
        size = math.prod(shape)
        if size == 1:
            return None
        is_flat = len(shape) == 1
        axes = [
            axis
            for axis, length in enumerate(lengths)
            if length == size and self.dim in (None, axis)
            if is_flat or (len(shape) == len(lengths) and shape[axis] == size)
        ]
        if not axes:
            where = "no axis" if self.dim is None else f"another axis than dim={self.dim}"
            raise RuleError(f"Its magnitudes, {list(shape)}, are for {where} of the direction, {list(lengths)}.")
        if len(axes) > 1:
            raise RuleError(
                f"Its {size} magnitudes fit axes {axes[0]} and {axes[1]} of the direction, {list(lengths)}. "
                "Give the rule the dim that the weight norm was built with; Paddle's default is dim=0."
            )
        return axes[0]

    def reverse(self, seen: Entries | None, table: Table | None) -> Rule:
        raise RuleError(f"{self!r} has no inverse, because the weight does not show the direction's norm.")


@dataclass(frozen=True, repr=False)
class Folded(LazyTensor):
    """magnitude * direction / norm(direction), computed in float64 and rounded once."""

    direction: LazyTensor
    magnitude: LazyTensor
    axis: int | None

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return self.direction, self.magnitude

    def lower(self, box: Box, transfer: Transfer) -> int:
        return transfer.read(self, box)

    def unrounded(self) -> LazyTensor | None:
        return replace(self, dtype="float32") if self.dtype in ("float16", "bfloat16") else None

    def read(self, box: Box, out: Array) -> int:
        values = np.asarray(_values(self.direction, box) * self._factors[self._along(box)])
        bits = np.empty(values.shape, out.dtype)
        overflows = kernels.cast(bits, self.dtype, values, "float64")
        out[...] = bits
        return overflows

    def _along(self, box: Box) -> tuple[slice, ...]:
        return tuple(slice(s.start, s.stop) if axis == self.axis else slice(None) for axis, s in enumerate(box))

    @cached_property
    def _factors(self) -> Array:
        """Found once, in a pass of its own, because a block may hold only part of each slice."""
        others = tuple(axis for axis in range(self.ndim) if axis != self.axis)
        squares = np.zeros([1 if axis in others else length for axis, length in enumerate(self.shape)])
        for box in blocks.bands(blocks.whole(self.shape), self.order, _BLOCK):
            squares[self._along(box)] += np.square(_values(self.direction, box)).sum(others, keepdims=True)
        magnitudes = _values(self.magnitude, blocks.whole(self.magnitude.shape)).reshape(squares.shape)
        return np.asarray(magnitudes / np.sqrt(np.where(squares == 0, 1, squares)))  # zeros stay zeros, as in Paddle


def _values(tensor: LazyTensor, box: Box) -> Array:
    bits = np.empty(blocks.extent(box), dtypes.storage_dtype(tensor.dtype))
    tensor.read(box, bits)
    return bits.view(dtypes.to_numpy(tensor.dtype)).astype(np.float64)
