"""Checking a checkpoint against a model. Nothing here changes the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xframe_ckpt.base.errors import MismatchError
from xframe_ckpt.base.text import count, folded_table, nearest, option, some
from xframe_ckpt.checkpoint import Checkpoint, Entry, Was, tree
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.rules.wrappers import unwrapped
from xframe_ckpt.tensors import dtypes, measures
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.leaves import Unshaped
from xframe_ckpt.transforms.roles.names import EXTRA_STATE

_MOST_ROWS = 12


@dataclass
class Fit:
    source: Checkpoint
    target: Checkpoint
    values: dict[str, LazyTensor] = field(default_factory=dict)  # by the target's keys, in its dtypes
    misfits: dict[str, str] = field(default_factory=dict)  # why each does not fit
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def result(self) -> LoadResult:
        entries = {key: self.source.entries[key] for key in self.values}
        casts = {key: (entry.tensor.dtype, self.values[key].dtype) for key, entry in entries.items()}
        return LoadResult(
            list(self.missing),
            list(self.unexpected),
            loaded=self.values,
            mismatched=self.misfits,
            casts={key: pair for key, pair in casts.items() if pair[0] != pair[1]},
            reasons={key: fate for key, entry in entries.items() if (fate := entry.fate(key))} | self.misfits,
            notes=self.source.notes,
        )

    def check_misfits(self, advice: str = "") -> None:
        if self.misfits:
            rows = folded_table(self.misfits.items(), indent="  ").split("\n")
            raise MismatchError(
                f"{count(len(self.misfits), 'tensor')} of {self.source.label} cannot go into {self.target.label}:\n"
                + "\n".join([*_capped(rows), *self.source.notes, *filter(None, [advice])])
            )

    def check_keys(self, advice: str) -> None:
        missing = [key for key in self.missing if key not in self.misfits]
        if missing or self.unexpected:
            raise MismatchError(f"{self._key_report(missing)}\n{advice}, or allow this with {option('strict', False)}.")

    def check_not_empty(self) -> None:
        if not self.values:
            advice = f"Nothing would be loaded. Map the names with {option('rules')}, or {option('select')} a part."
            raise MismatchError(f"{self._key_report(self.missing)}\n{advice}")

    def _key_report(self, missing: list[str]) -> str:
        lines = [f"The keys of {self.source.label} are not those of {self.target.label}."]
        for title, keys in (("Missing", missing), ("Unexpected", self.unexpected)):
            if keys:
                lines += [
                    f"{title} ({len(keys):,}):",
                    *_capped(folded_table([[key] for key in keys], indent="  ").split("\n")),
                ]
        pairs = [(key, match) for key in missing[:3] if (match := nearest(key, self.unexpected))]
        return "\n".join(
            [*lines, *(f"The nearest to {key!r} is {match!r}." for key, match in pairs), *self.source.notes]
        )


def _capped(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_ROWS else [*lines[:_MOST_ROWS], f"  and {len(lines) - _MOST_ROWS:,} more"]


def fit(source: Checkpoint, target: Checkpoint) -> Fit:
    result = Fit(source, target)
    source, target = (side.only(key for key in side if EXTRA_STATE not in key) for side in (source, target))
    for key, wanted in target.entries.items():
        if key in source and (misfit := _misfit(source.entries[key], wanted)):
            result.misfits[key] = misfit
        elif key in source:
            result.values[key] = LAZY.cast(source[key], wanted.tensor.dtype)
    given = {target[key] for key in result.values}
    result.missing = [key for key in target if key in result.misfits or target[key] not in given]
    result.unexpected = [key for key in source if key not in target]
    offered, wanted_names = _extra_states(result.source), _extra_states(result.target)
    result.missing += [name for bare, name in wanted_names.items() if bare not in offered]
    result.unexpected += [name for bare, name in offered.items() if bare not in wanted_names]
    return result


def _extra_states(checkpoint: Checkpoint) -> dict[str, str]:
    """Each is one value to its layer, whatever is inside. By its name without wrappers."""
    names = [*(name for name, _ in tree.children(checkpoint.skeleton)), *checkpoint]
    found = (name for name in names if isinstance(name, str) and name.endswith(EXTRA_STATE))
    return {unwrapped(name): name for name in found}


def _misfit(entry: Entry, wanted: Entry) -> str | None:
    have, want = entry.tensor, wanted.tensor
    if have.shape != want.shape and not isinstance(want, Unshaped):
        turned = " once transposed" if Was.TRANSPOSED in entry.was else ""
        fits_turned = have.ndim == 2 and have.shape[::-1] == want.shape
        hint = " (is it stored the other way round? then give its role)" if fits_turned else ""
        return f"shape {list(have.shape)}{turned}, but the model has {list(want.shape)}{hint}"
    if not _castable(have, want.dtype):
        return f"dtype {have.dtype}, but the model has {want.dtype} (add a Cast rule if that is meant)"
    return None


def _castable(tensor: LazyTensor, dtype: str) -> bool:
    """Integers are never taken for floats: they may be quantized values, or another dtype's bits."""
    kinds = dtypes.kind(tensor.dtype), dtypes.kind(dtype)
    if kinds[0] in (kinds[1], "bool", "other"):  # "other" is refused with its cause when it is checked
        return True
    is_mask = kinds[0] != "complex" and kinds[1] in ("bool", "integer")
    return is_mask and not measures.gap(tensor, LAZY.cast(tensor, dtype), 0.0).values


def one_value_a_tensor(values: Mapping[str, LazyTensor], target: Checkpoint, label: str) -> dict[str, LazyTensor]:
    """The values without the repeats that tied keys bring, which must agree."""
    first: dict[LazyTensor, str] = {}
    for key, value in values.items():
        other = first.setdefault(target[key], key)
        if other != key and not measures.same_bits(values[other], value):
            raise MismatchError(
                f"{some([other, key])} are one tensor in {target.label}, but differ in {label}. "
                "Untie them in the model, or leave one out with a Drop rule."
            )
    return {key: values[key] for key in first.values()}
