"""What a load reports."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xframe_ckpt.base import count, printable, some, table


class _Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class LoadResult(_Keys):
    """The report of `xc.load`, `xc.set_state_dict` and `xc.load_diff_checkpoint`.

    It is a named tuple `(missing_keys, unexpected_keys)`, like the result of torch's `load_state_dict`, with more
    attributes.

    Attributes:
        ok: True if no key is missing, unexpected or unusable, so the model is ready to run.
        missing_keys: The model's keys that got no value, in the model's order.
        unexpected_keys: The source's keys that the model has no place for, in the source's order.
        loaded: The keys that got a value.
        transposed: The keys whose values were transposed on the way.
        mismatched: The keys that `on_mismatch="skip"` left out. They are in `missing_keys` too.
        casts: For each key that was cast, the source's dtype and the model's.
        reasons: For each key that was changed, was skipped or has a role, what was done to it, and why.
        unusable: For each key that the model cannot run with, the reason: its values overflowed in a cast, or it is
            still on the meta device.
        notes: Remarks and warnings, as sentences.
    """

    loaded: list[str]
    mismatched: list[str]
    casts: dict[str, tuple[str, str]]
    reasons: dict[str, str]
    notes: list[str]
    unusable: Mapping[str, str] = {}
    transposed: Sequence[str] = ()

    def __new__(
        cls,
        missing_keys: list[str],
        unexpected_keys: list[str],
        *,
        loaded: Iterable[str] = (),
        mismatched: Iterable[str] = (),
        casts: Mapping[str, tuple[str, str]] | None = None,
        reasons: Mapping[str, str] | None = None,
        notes: Iterable[str] = (),
        unusable: Mapping[str, str] | None = None,
        transposed: Iterable[str] = (),
    ) -> "LoadResult":
        self = super().__new__(cls, missing_keys, unexpected_keys)
        self.loaded, self.mismatched, self.notes = list(loaded), list(mismatched), list(notes)
        self.casts, self.reasons, self.unusable = dict(casts or {}), dict(reasons or {}), dict(unusable or {})
        self.transposed = list(transposed)
        return self

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> "LoadResult":  # type: ignore[override]
        return cls(*iterable)

    def _replace(self, **changes: Any) -> "LoadResult":
        return type(self)(**{**self._asdict(), **vars(self), **changes})

    __replace__ = _replace

    @property
    def ok(self) -> bool:
        """Whether all the keys fit and the model is ready to run."""
        return not (self.missing_keys or self.unexpected_keys or self.unusable)

    def __str__(self) -> str:
        transposed = f" ({len(self.transposed):,} transposed)" if self.transposed else ""
        rows = [("loaded", count(len(self.loaded), "tensor") + transposed)]
        rows += [
            ("cast", f"{count(n, 'tensor')} from {a} to {b}") for (a, b), n in Counter(self.casts.values()).items()
        ]
        mismatched = set(self.mismatched)
        lists = {
            "missing": [key for key in self.missing_keys if key not in mismatched],
            "unexpected": self.unexpected_keys,
            "mismatched, so skipped": self.mismatched,
            "unusable": list(self.unusable),
        }
        rows += [(name, some(keys)) for name, keys in lists.items() if keys]
        return "\n".join([table(rows), *map(printable, self.notes)])
