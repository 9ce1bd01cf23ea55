"""Checking a checkpoint against a model. Nothing here changes the model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xframe_ckpt.base import Fix, MismatchError, folded_table, some
from xframe_ckpt.base.text import nearest
from xframe_ckpt.checkpoint import EXTRA_STATE, Change, Checkpoint, Entry, tree, unwrapped
from xframe_ckpt.checkpoint.axes import swapped
from xframe_ckpt.checkpoint.companions import (
    check_replaced_whole,
    is_opaque,
    layer_prefix,
    mark_quantized,
    quantization_settings,
    stated,
)
from xframe_ckpt.checkpoint.entry import QuantizedError
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.tensors import LAZY, LazyTensor, Unreadable, Unshaped, dtypes, measures, sums

_MOST_ROWS = 12


@dataclass(frozen=True)
class KeyMatch:
    source: Checkpoint
    target: Checkpoint
    values: Mapping[str, LazyTensor]  # by the target's keys, in its dtypes
    mismatched: Mapping[str, str]  # why each does not fit
    missing: Sequence[str]  # the mismatched ones too
    unexpected: Sequence[str]

    def _sizes(self, key: str) -> list[int] | None:
        """The source's shape, in a form that a transpose does not change."""
        return sorted(self.source[key].shape) if key in self.source else None

    def result(self) -> LoadResult:
        entries = {key: self.source.entries[key] for key in self.values}
        casts = {key: (entry.tensor.dtype, self.values[key].dtype) for key, entry in entries.items()}
        return LoadResult(
            list(self.missing),
            list(self.unexpected),
            loaded=self.values,
            mismatched=self.mismatched,
            casts={key: pair for key, pair in casts.items() if pair[0] != pair[1]},
            reasons={
                **{key: action for key, entry in entries.items() if (action := entry.action(key))},
                **self.mismatched,
            },
            notes=self.source.notes,
            transposed=[key for key, entry in entries.items() if Change.TRANSPOSED in entry.changes],
        )

    def check(self, *, keys: bool, shapes: bool, not_empty: bool, fixes: Iterable[Fix] = ()) -> None:
        """Raise one error for all that does not fit, if the keys, the shapes or an empty load are among the faults."""
        absent = [key for key in self.missing if key not in self.mismatched]
        has_other_keys, is_empty = bool(absent or self.unexpected), not_empty and not self.values
        lenient: dict[str, Any] = {"strict": False} if keys and has_other_keys else {}
        lenient |= {"on_mismatch": "skip"} if shapes and self.mismatched else {}
        if not (lenient or is_empty):
            return
        lines = [f"{self.source.label} does not fit {self.target.label}." + " Nothing would be loaded." * is_empty]
        tables: dict[str, Sequence[Sequence[str]]] = {
            "Mismatched": list(self.mismatched.items()),
            "Missing": [(k,) for k in absent],
            "Unexpected": [(k,) for k in self.unexpected],
        }
        for title, rows in tables.items():
            shown = folded_table(rows, indent="  ").split("\n")
            more = [f"  and {len(shown) - _MOST_ROWS:,} more"] * (len(shown) > _MOST_ROWS)
            lines += [f"{title} ({len(rows):,}):", *shown[:_MOST_ROWS], *more] if rows else []
        for key in absent[:3]:
            sizes = sorted(self.target[key].shape) if key in self.target else None
            if near := nearest(key, (other for other in self.unexpected if self._sizes(other) in (sizes, None))):
                lines.append(f"The key that is nearest to {key!r} is {near!r}.")
        offered = list(fixes)
        if absent and self.unexpected:
            offered += [
                Fix("rename the keys", {"rules": ...}, "load"),
                Fix("work out those rules", call="match"),
                Fix("take one part of the source", {"select": ...}),
            ]
        if any(
            swapped(self.source[key].shape) == self.target[key].shape != self.source[key].shape
            for key in self.mismatched
        ):
            offered.append(Fix("say that a weight is stored transposed", {"roles": ...}, "load"))
        if self.values:
            offered.append(Fix("load only what fits", lenient, "load" if "on_mismatch" in lenient else None))
        details = {"missing": absent, "unexpected": list(self.unexpected), "mismatched": dict(self.mismatched)}
        raise MismatchError("\n".join([*lines, *self.source.notes]), *offered, **details)


def match_keys(source: Checkpoint, target: Checkpoint) -> KeyMatch:
    wanted = {key: entry for key, entry in target.entries.items() if EXTRA_STATE not in key}
    _check_quantized(source, target)
    source.only(
        key
        for key in wanted
        if isinstance(source.get(key), Unreadable) and not isinstance(source[key], Unshaped) and not source[key].nbytes
    ).check()
    mismatched = {
        key: why
        for key, e in wanted.items()
        if key in source and not is_opaque(key) and (why := _mismatch(source.entries[key], e))
    }
    values = {
        key: sums.recast(source[key], e.tensor.dtype)
        for key, e in wanted.items()
        if key in source and key not in mismatched
    }
    given = {target[key] for key in values}
    offered_extras, wanted_extras = _extra_states(source), _extra_states(target)
    missing = [key for key in wanted if key in mismatched or target[key] not in given]
    missing += [name for bare, name in wanted_extras.items() if bare not in offered_extras]
    unexpected = [key for key in source if key not in target and EXTRA_STATE not in key]
    unexpected += [name for bare, name in offered_extras.items() if bare not in wanted_extras]
    return KeyMatch(source, target, values, mismatched, missing, unexpected)


def _check_quantized(source: Checkpoint, target: Checkpoint) -> None:
    """A quantized weight loads only into a layer that is quantized in the same way, and that takes its scales."""
    check_replaced_whole(mark_quantized(target), source)
    ours, theirs = (_form(quantization_settings(side)) for side in (source, target))
    for name in ours.keys() & theirs.keys() if any(e.quantized for e in source.entries.values()) else ():
        if ours[name] != theirs[name]:
            raise QuantizedError(f"The {name} is {ours[name]} in {source.label}, but {theirs[name]} in {target.label}.")
    scales = {key: e.quantized.weight for key, e in source.entries.items() if e.quantized and not e.quantized.is_codes}
    scaled = {*scales.values()} - {scales[key] for key in scales if key in target}
    for key, entry in source.entries.items():
        if (mark := entry.quantized) and mark.is_codes:
            wanted = (
                target.get(key) or target.get(layer_prefix(key) + "weight") or target.get(key.removesuffix("_blocks"))
            )
            if wanted and (wanted.dtype != entry.tensor.dtype or mark.weight in scaled):
                raise mark.error(f"loaded into {target.label}, which does not hold it in that form")


def _form(settings: Mapping[str, Any]) -> dict[str, str]:
    """The settings that say how to read a quantized weight, and that its shapes may not show."""
    names = {"block size": ("weight_block_size", "block_structure"), "group size": ("group_size",)}
    names |= {"GPTQ version": ("checkpoint_format",)}
    found = {
        what: {json.dumps(v, default=str) for name in own for v in stated(settings, name)}
        for what, own in names.items()
    }
    return {what: " or ".join(sorted(values)) for what, values in found.items() if values}


def _extra_states(checkpoint: Checkpoint) -> dict[str, str]:
    """Each is one value to its layer, whatever is inside. By its name without wrappers."""
    names = [*(name for name, _ in tree.children(checkpoint.skeleton)), *checkpoint]
    found = (name for name in names if isinstance(name, str) and name.endswith(EXTRA_STATE))
    return {unwrapped(name): name for name in found}


def _mismatch(entry: Entry, wanted: Entry) -> str | None:
    have, want = entry.tensor, wanted.tensor
    if have.shape != want.shape and not isinstance(want, Unshaped):
        transposed = " once transposed" if Change.TRANSPOSED in entry.changes else ""
        return f"shape {list(have.shape)}{transposed}, but the model has {list(want.shape)}"
    if not is_castable(have, want.dtype):
        return f"dtype {have.dtype}, but the model has {want.dtype} (add a Cast rule if that is meant)"
    return None


def is_castable(tensor: LazyTensor, dtype: str) -> bool:
    """Integers are never taken for floats: they may be quantized values, or another dtype's bits."""
    kinds = dtypes.kind(tensor.dtype), dtypes.kind(dtype)
    if kinds[0] in (kinds[1], "bool", "other"):  # "other" is refused with its cause when it is checked
        return True
    is_mask = kinds[0] != "complex" and kinds[1] in ("bool", "integer")
    return is_mask and not measures.gap(tensor, LAZY.cast(tensor, dtype), 0.0).values


def without_tied_repeats(values: Mapping[str, LazyTensor], target: Checkpoint, label: str) -> dict[str, LazyTensor]:
    """The values without the repeats that tied keys bring, which must agree."""
    first: dict[LazyTensor, str] = {}
    for key, value in values.items():
        other = first.setdefault(target[key], key)
        if other != key and not measures.same_bits(values[other], value):
            raise MismatchError(
                f"{some([other, key])} are one tensor in {target.label}, but differ in {label}. Untie them in the "
                "model, or leave one out with a Drop rule.",
                keys=[other, key],
            )
    return {key: values[key] for key in first.values()}
