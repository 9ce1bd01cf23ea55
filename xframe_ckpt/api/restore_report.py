"""What a restore reports."""

import reprlib
from dataclasses import dataclass, field
from typing import Any

from xframe_ckpt.base.text import count, printable, some, table
from xframe_ckpt.models.result import LoadResult


@dataclass
class RestoreReport:
    """By part: `origins` (where it was found), `results` (a model's `LoadResult`), `notes`, and `skipped` (why).

    `values` are the checkpoint's plain values: the epoch, the step, logs.
    """

    origins: dict[str, str] = field(default_factory=dict)
    results: dict[str, LoadResult] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    step: int | None = None  # from a CheckpointManager

    @property
    def ok(self) -> bool:
        return not self.skipped and all(result.ok for result in self.results.values())

    def __str__(self) -> str:
        rows = [(name, origin, _outcome(self.results.get(name))) for name, origin in self.origins.items()]
        rows += [(name, "", "left alone") for name in self.skipped]
        remarks = [*self.skipped.items(), *((name, note) for name, notes in self.notes.items() for note in notes)]
        remarks += [(name, reprlib.repr(value)) for name, value in list(self.values.items())[:10]]
        return "\n".join(
            [table(rows, ("part", "found", "")), *(printable(f"{name}: {text}") for name, text in remarks)]
        )


def _outcome(result: LoadResult | None) -> str:
    if result is None:
        return "restored"
    lists = {"missing": result.missing_keys, "unexpected": result.unexpected_keys}
    faults = (f"{word} {some(keys, 3)}" for word, keys in lists.items() if keys)
    return ", ".join([count(len(result.loaded), "tensor"), *faults])
