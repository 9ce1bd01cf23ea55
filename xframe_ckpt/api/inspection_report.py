"""What the `inspect` command reports, and how that is printed."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from xframe_ckpt.base import count, folded_table, printable, table
from xframe_ckpt.base.text import byte_size
from xframe_ckpt.checkpoint import parent

_MOST_VALUES, _MOST_ROWS = 20, 40
_NUMBERS = {2: "two", 3: "three"}
_ROLES = {
    "linear_out_in": "a linear weight stored as [out, in], as torch does",
    "linear_in_out": "a linear weight stored as [in, out], as Paddle does",
    "keep": "never transposed, because both frameworks store it alike, as they do an embedding",
    "unknown": "the file does not show whether it must be transposed, so convert may ask for its role",
    "quantized": "the codes or scales of a quantized weight",
    "unreadable": "listed in the file, but its values cannot be read",
}


@dataclass(frozen=True)
class Inspection:
    """The report of the `inspect` command.

    Attributes:
        ok: False if `--check` found a fault.
        source: The name of what was read.
        format: The file format, and the number of files if there are several.
        layout: `"torch"`, `"paddle"`, or null if the source does not say.
        families: The model families that were recognised, such as `"Llama"`.
        elements: The total number of values in the tensors.
        nbytes: Their total size in bytes.
        tensors: For each key, its `dtype`, `shape` and `role`, and the `reason` for that role.
        values: For each value that is not a tensor, its text, shortened.
        placeholders: The names of the pickled classes that were not loaded, because no code from a file is run.
        faults: For each key that `--check` found fault with, the fault. It is null without `--check`.
        quantized: For each quantized weight, its `scheme`, its real `shape` and `role`, and the `keys` that store it.
            If the scheme is null, `obstacle` says why it cannot be read.
        models: The names of the teachers and students, if the file is from a distillation.
        notes: Remarks as sentences, such as that the source is a diff, or one rank's share of a model.
    """

    source: str
    format: str
    layout: str | None
    families: list[str]
    elements: int
    nbytes: int
    tensors: dict[str, dict[str, Any]]
    values: dict[str, str]
    placeholders: list[str]
    faults: dict[str, str] | None
    every_key: bool = field(repr=False)
    quantized: dict[str, dict[str, Any]] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.faults

    def __str__(self) -> str:
        fold = not self.every_key
        weights = {stored: key for key, facts in self.quantized.items() for stored in facts["keys"]} if fold else {}
        shown = {weights.get(key, key): self.quantized.get(weights.get(key, ""), f) for key, f in self.tensors.items()}
        rows = [(key, f.get("scheme") or f["dtype"], f["shape"], f["role"] or "") for key, f in shown.items()]
        schemes = dict.fromkeys(facts["scheme"] or facts["obstacle"] for facts in self.quantized.values())
        sizes = count(len(self.tensors), "tensor"), count(self.elements, "element"), byte_size(self.nbytes)
        summary = {
            "source": self.source,
            "format": self.format,
            "layout": self.layout or "not known",
            "holds": self.models
            and f"{_NUMBERS.get(len(self.models), len(self.models))} models: {', '.join(self.models)}",
            "family": ", ".join(self.families),
            "quantized": "; ".join(list(schemes)[:5]),
            "size": ", ".join(sizes),
            "placeholders": self.placeholders and f"{', '.join(self.placeholders)} (pickled objects, not loaded)",
            "check": "" if self.faults is None else count(len(self.faults), "fault"),
        }
        values = list(self.values.items())
        more = [("...", f"{len(values) - _MOST_VALUES:,} more")] if fold and len(values) > _MOST_VALUES else []
        parts = [
            self._model_table() if fold and self.models else _tensor_table(rows, fold) if rows else "",
            table([*values[: _MOST_VALUES if fold else None], *more], ("not a tensor", "value")) if values else "",
            table(self.faults.items(), ("key", "fault")) if self.faults else "",
            "\n".join([table(row for row in summary.items() if row[1]), *map(printable, self.notes)]),
        ]
        return "\n\n".join(filter(None, parts))

    def _model_table(self) -> str:
        shapes = {
            name: [f["shape"] for key, f in self.tensors.items() if key.startswith((f"{name}.", f"{name}/"))]
            for name in self.models
        }
        rows = [(name, len(own), f"{sum(map(math.prod, own)):,}") for name, own in shapes.items()]
        return (
            table(rows, ("model", "tensors", "elements")) + "\n\nList one with --select NAME, or every key with --all."
        )


def _tensor_table(rows: Sequence[Sequence[Any]], fold: bool) -> str:
    header = ("key", "dtype", "shape", "role")
    text = (folded_table if fold else table)(rows, header)
    if fold and text.count("\n") > _MOST_ROWS:
        text = table(_grouped(rows), header)
    legend = [("*", "a layer's number; (xN) counts the tensors, and --all lists them")] * (text.count("\n") < len(rows))
    legend += [(role, meaning) for role, meaning in _ROLES.items() if any(row[3] == role for row in rows)]
    return f"{text}\n\n{table(legend)}" if legend else text


def _grouped(rows: Sequence[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    """Layers that differ only in their numbers, wherever those are in the name, and whatever their sizes."""
    groups: dict[tuple[Any, ...], list[Sequence[Any]]] = {}
    for key, dtype, shape, role in rows:
        pattern = re.sub(r"\d+(?![A-Za-z\d])", "*", parent(key)) + key[len(parent(key)) :]
        groups.setdefault((pattern, dtype, len(shape), role), []).append((key, dtype, shape, role))
    for (pattern, dtype, _, role), group in groups.items():
        sizes = (
            f"{min(axis)}..{max(axis)}" if len(set(axis)) > 1 else str(axis[0])
            for axis in zip(*(row[2] for row in group))
        )
        yield group[0] if len(group) == 1 else (f"{pattern} (x{len(group)})", dtype, f"[{', '.join(sizes)}]", role)
