"""Model families: data files that say which keys are linear weights, and how they are cut across ranks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from xframe_ckpt.base import toml_files
from xframe_ckpt.checkpoint import IN_OUT, KEEP, LINEAR_AXES, OUT_IN, Axes, Checkpoint, Entry
from xframe_ckpt.rules.patterns import any_ending
from xframe_ckpt.tensors import Shape


@dataclass(frozen=True, eq=False)
class Family:
    """A pattern here matches the end of a key, so any prefix will do. docs/extending.md has the fields."""

    data: Mapping[str, Any]

    @property
    def name(self) -> str:
        return str(self.data["name"])

    @cached_property
    def _kinds(self) -> dict[str, re.Pattern[str]]:
        return {kind: any_ending(patterns) for kind, patterns in self.data["roles"].items()}

    def kind(self, key: str) -> str | None:
        return next((kind for kind, regex in self._kinds.items() if regex.search(key)), None)

    @property
    def is_always_in_out(self) -> bool:
        return bool(self.data.get("in_out"))

    def axes(self, kind: str, layout: str | None) -> Axes | None:
        """How this family stores that kind of matrix in that layout."""
        if kind == "keep":
            return KEEP
        return IN_OUT if self.is_always_in_out and kind != "heads" else LINEAR_AXES.get(layout or "")

    def widths(self, checkpoint: Checkpoint) -> set[int]:
        regex = any_ending(self.data.get("width", ()))
        return {tensor.shape[0] for key, tensor in checkpoint.items() if tensor.ndim == 1 and regex.search(key)}

    def is_named_by(self, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in self.data.get("model_types", ())


class FamilyMember(NamedTuple):
    """A matrix that a family knows."""

    family: Family
    kind: str
    measured: Axes | None  # what its shape says

    def axes(self, layout: str | None) -> Axes | None:
        if self.kind == "heads":  # Paddle's libraries store them either way
            return self.measured or (OUT_IN if layout == "torch" else None)
        return self.family.axes(self.kind, layout)


def members(checkpoint: Checkpoint, matrices: Mapping[str, Entry]) -> dict[str, FamilyMember]:
    found: dict[str, FamilyMember] = {}
    for family in recognise(checkpoint) if matrices else ():
        widths = family.widths(checkpoint)
        for key, entry in matrices.items():
            if key not in found and (kind := family.kind(key)):
                found[key] = FamilyMember(family, kind, _axes_by_width(kind, entry.shape, widths))
    return found


def _axes_by_width(kind: str, shape: Shape, widths: set[int]) -> Axes | None:
    """How a matrix is stored, if just one of its sides is the model's width."""
    if kind not in ("reads_width", "writes_width", "heads") or (shape[0] in widths) == (shape[1] in widths):
        return None
    return IN_OUT if (shape[0] in widths) == (kind != "writes_width") else OUT_IN


@cache
def shipped() -> list[Family]:
    return [Family(data) for data in toml_files.shipped(Path(__file__).with_name("family_data")).values()]


def recognise(checkpoint: Checkpoint) -> list[Family]:
    """The families that the config names or whose keys are there. A multimodal model has several."""
    keys = [key for key, entry in checkpoint.entries.items() if len(entry.shape) > 1]
    joined = "\n".join([*keys, ""])
    return [
        family
        for family in shipped()
        if family.is_named_by(checkpoint.config)
        or all(_has_ending(keys, joined, text) for text in family.data["signature"])
    ]


def _has_ending(keys: Sequence[str], joined: str, text: str) -> bool:
    literal = re.split(r"[*}]", text)[-1]  # rules most keys out, and most regexes need never be compiled
    candidates = [key for key in keys if key.endswith(literal)] if f"{literal}\n" in joined else []
    return bool(candidates) and any(map(any_ending([text]).search, candidates))


def word_embedding(checkpoint: Checkpoint) -> str | None:
    """The key of the table that a language model's output head may be tied to."""
    regex = any_ending(
        text for family in recognise(checkpoint) for text in family.data.get("parallel", {}).get("vocabulary", ())
    )
    kept = (key for family in recognise(checkpoint) for key in checkpoint if family.kind(key) == "keep")
    return next(filter(regex.search, kept), None)
