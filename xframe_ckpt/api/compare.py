"""Comparing two sources, key by key."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.sources import Source, open_source
from xframe_ckpt.base import count, folded_table, printable, some
from xframe_ckpt.base.errors import check_tolerance
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.tensors import LAZY, LazyTensor, dtypes, executor, measures
from xframe_ckpt.tensors.leaves import check_files_unchanged
from xframe_ckpt.transforms.library_keys import comparable
from xframe_ckpt.transforms.quantization import decoding

_MOST_ROWS = 30
_REAL_VALUES = "Quantized weights were compared by their real values."


@dataclass(frozen=True)
class Comparison:
    """The report of `xc.compare`.

    Attributes:
        ok: True if both sources have the same keys, and no tensor differs.
        a: The name of the first source.
        b: The name of the second source.
        equal: The keys whose tensors are the same, or within the tolerance.
        different: For each key whose tensors differ, a description of how.
        only_in_a: The keys that only the first source has.
        only_in_b: The keys that only the second source has.
        notes: Remarks on the comparison, as sentences.
    """

    a: str
    b: str
    equal: list[str]
    different: dict[str, str]
    only_in_a: list[str]
    only_in_b: list[str]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not (self.different or self.only_in_a or self.only_in_b)

    def __str__(self) -> str:
        if self.ok:
            return "\n".join([f"The same: {count(len(self.equal), 'tensor')}.", *map(printable, self.notes)])
        alone = [
            (key, f"only in {label}")
            for label, keys in ((self.a, self.only_in_a), (self.b, self.only_in_b))
            for key in keys
        ]
        rows = folded_table([*alone, *self.different.items()]).split("\n")
        more = [f"and {len(rows) - _MOST_ROWS:,} more"] if len(rows) > _MOST_ROWS else []
        totals = f"{len(self.equal):,} the same, {len(self.different):,} different, {len(alone):,} on one side only."
        return "\n".join([*rows[:_MOST_ROWS], *more, totals, *map(printable, self.notes)])

    __repr__ = __str__  # so that a notebook shows the table


@public
def compare(a: Source, b: Source, *, tolerance: float | None = None) -> Comparison:
    """Check whether two sources hold the same tensors under the same keys.

    Tensors are compared as they are stored, so convert one source first if the two are for different frameworks. Values
    that are not tensors, such as an epoch, are not compared. Quantized weights are dequantized first, unless both sides
    store them in the same way. A live transformers model is compared with a file under the keys that `save_pretrained`
    would give it.

    Args:
        a: A file, a folder, a URL, `"hf://owner/name"`, a `Checkpoint`, a dict of tensors, a model, or a list of a base
            and its diffs.
        b: The source to compare it with.
        tolerance: The largest absolute difference to allow between two values. The dtypes may then differ too. By
            default the dtypes and every bit must be the same.

    Returns:
        A `Comparison`. A difference is not an error, so check its `ok`.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> a, b = {"bias": np.array([1.0, 2.0])}, {"bias": np.array([1.0, 2.25])}
        >>> xc.compare(a, b).different
        {'bias': '1 value off by up to 0.25'}
        >>> xc.compare(a, b, tolerance=0.5).ok
        True
    """
    if tolerance is not None:
        check_tolerance(tolerance)
    left, right, notes = _aligned(open_source(a), open_source(b))
    shared = [key for key in left if key in right]
    for side in (left, right):
        side.only(shared).check()
    found = executor.each(
        partial(_difference, tolerance=tolerance), left.only(shared).values(), right.only(shared).values()
    )
    check_files_unchanged(side[key] for side in (left, right) for key in shared)
    different = {key: difference for key, difference in zip(shared, found) if difference}
    equal = [key for key in shared if key not in different]
    alone = [key for key in left if key not in right], [key for key in right if key not in left]
    labels = (left.label, right.label) if left.label != right.label else ("the first", "the second")
    return Comparison(*labels, equal, different, *alone, [*notes, *_notes(left, right, bool(different), tolerance)])


def _aligned(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint, list[str]]:
    """Both under the same keys, and notes. A quantized weight's real values are rounded to the other side's dtype."""
    real = [decoding.decoded(side) for side in (a, b)]
    schemes = [decoding.quantized_keys(side) for side in real]
    shapes = [{key: entry.shape for key, entry in side.entries.items() if entry.quantized} for side in (a, b)]
    if not any(schemes) or (schemes[0] == schemes[1] and shapes[0] == shapes[1]):
        return *comparable(a, b), []
    left, right = comparable(*map(decoding.dequantized, real))

    def rounded(side: Checkpoint, other: Checkpoint, keys: Iterable[str]) -> Checkpoint:
        shared = (key for key in keys if key in side and key in other and dtypes.kind(other[key].dtype) == "float")
        return side.updated(
            {key: side.entries[key].but(tensor=LAZY.cast(side[key], other[key].dtype)) for key in shared}
        )

    return rounded(left, right, schemes[0]), rounded(right, left, schemes[1]), [_REAL_VALUES]


def _notes(left: Checkpoint, right: Checkpoint, differ: bool, tolerance: float | None) -> Iterator[str]:
    if tolerance:
        yield f"Values that differ by up to {tolerance:g} count as the same."
    if differ and left.layout and right.layout and left.layout != right.layout:
        yield f"One is in the {left.layout} layout and one in the {right.layout} layout. Convert one to compare them."
    others = right.extras
    if changed := [key for key, value in left.extras.items() if repr(others.get(key, value)) != repr(value)]:
        yield f"Only tensors count, but these other values differ: {some(changed)}."


def _difference(a: LazyTensor, b: LazyTensor, tolerance: float | None) -> str | None:
    if measures.same_bits(a, b):
        return None
    if a.ndim == b.ndim == 2 and measures.same_bits(a, LAZY.permute(b, (1, 0))):
        return "transposed"
    if a.shape != b.shape:
        return f"shapes {list(a.shape)} and {list(b.shape)}"
    gap = measures.gap(a, b, tolerance)
    values = f"{count(gap.values, 'value')} off by up to {gap.largest:.3g}" if gap.values else "the same values"
    if a.dtype != b.dtype and tolerance is None:
        return f"{a.dtype} and {b.dtype}, {values}"
    return values if gap.values else None
