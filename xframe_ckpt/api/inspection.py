"""Describing a source, and checking its bytes."""

import math
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from xframe_ckpt.api.paths import open_address
from xframe_ckpt.base import CheckpointError, count, folded_table, table
from xframe_ckpt.base.text import byte_size
from xframe_ckpt.checkpoint import Checkpoint, parent, tree
from xframe_ckpt.checkpoint.axes import role_of
from xframe_ckpt.formats import hub
from xframe_ckpt.tensors import LazyTensor, Unreadable, executor, measures
from xframe_ckpt.transforms.casting import with_known_dtypes
from xframe_ckpt.transforms.locating.names import distilled_models
from xframe_ckpt.transforms.parallel.plans import ShardingPlan
from xframe_ckpt.transforms.quantization import decoding
from xframe_ckpt.transforms.roles import families
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.roles.survey import needs_axes

_MOST_VALUES, _MOST_ROWS = 20, 40
_NUMBERS = {2: "two", 3: "three"}
_ROLES = {
    "linear_out_in": "a linear weight stored as [out, in], as torch does",
    "linear_in_out": "a linear weight stored as [in, out], as Paddle does",
    "keep": "the same in both frameworks, as an embedding is",
    "unknown": "the file does not tell which way round it is; convert will ask",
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
            "placeholders": ", ".join(self.placeholders),
            "check": "" if self.faults is None else count(len(self.faults), "fault"),
        }
        values = list(self.values.items())
        more = [("...", f"{len(values) - _MOST_VALUES:,} more")] if fold and len(values) > _MOST_VALUES else []
        parts = [
            self._models() if fold and self.models else _tensor_table(rows, fold) if rows else "",
            table([*values[: _MOST_VALUES if fold else None], *more], ("value", "")) if values else "",
            table(self.faults.items(), ("fault", "")) if self.faults else "",
            table(row for row in summary.items() if row[1]),
        ]
        return "\n\n".join(filter(None, parts))

    def _models(self) -> str:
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
    legend = [("*", "any number; (xN) counts the tensors, and --all lists them")] * (text.count("\n") < len(rows))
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


def inspect(
    source: Checkpoint | str, *, select: str | None = None, check: bool = False, every_key: bool = False
) -> Inspection:
    with hub.only_headers(not check):
        opened = source if isinstance(source, Checkpoint) else open_address(source, ShardingPlan(), "error")
    checkpoint = with_known_dtypes(infer_roles(opened.select(select or "")))
    tensors = {}
    for key, entry in checkpoint.entries.items():
        role = (role_of(entry.axes) if entry.axes else "unknown") if needs_axes(key, entry) else None
        role = "unreadable" if isinstance(entry.tensor, Unreadable) else "quantized" if entry.quantized else role
        tensors[key] = {
            "dtype": entry.tensor.dtype,
            "shape": list(entry.shape),
            "role": role,
            "reason": entry.evidence and str(entry.evidence),
        }
    nodes = (node for _, node in tree.walk(checkpoint.skeleton))
    return Inspection(
        checkpoint.label,
        str(checkpoint.origin) + (f", {len(checkpoint.files)} files" if len(checkpoint.files) > 1 else ""),
        checkpoint.layout,
        families.names(checkpoint),
        sum(math.prod(tensor.shape) for tensor in checkpoint.values()),
        checkpoint.nbytes,
        tensors,
        {key: _brief(value) for key, value in checkpoint.extras.items()},
        sorted({node.name for node in nodes if isinstance(node, tree.Placeholder)}),
        _faults(checkpoint) if check else None,
        every_key,
        _quantized(checkpoint),
        distilled_models(checkpoint),
    )


def _quantized(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    if not any(entry.quantized for entry in checkpoint.entries.values()):
        return {}

    real = infer_roles(decoding.decoded(checkpoint))
    schemes, found = decoding.quantized_keys(real), dict[str, dict[str, Any]]()
    for key, entry in real.entries.items():
        if key in schemes:
            facts = {"shape": list(entry.shape), "role": role_of(entry.axes) if entry.axes else "unknown"}
            found[key] = {"scheme": schemes[key], **facts, "keys": list(entry.sources)}
        elif entry.quantized and entry.quantized.is_codes:
            found[key] = {"scheme": None, "obstacle": entry.quantized.obstacle, "keys": []}
    return found


def _brief(value: object) -> str:
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxother, brief.maxstring = 2, 80, 60
    return brief.repr(value)


def _faults(checkpoint: Checkpoint) -> dict[str, str]:
    readable = {key: tensor for key, tensor in checkpoint.items() if not isinstance(tensor, Unreadable)}
    found = executor.each(_fault, readable.values())
    faults = {key: fault for key, fault in zip(readable, found) if fault}
    return faults | {member: "fails its checksum" for check in checkpoint.checksums if (member := check())}


def _fault(tensor: LazyTensor) -> str | None:
    try:
        tensor.check()
        counts = zip(measures.count_non_finite(tensor), ("NaN", "Inf"))
    except CheckpointError as error:
        return str(error)
    return ", ".join(f"{number:,} {name}" for number, name in counts if number) or None
