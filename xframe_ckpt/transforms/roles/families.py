"""Which architectures a checkpoint is of, by its config or by its keys, and so how it stores each matrix."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from xframe_ckpt.base import toml_files
from xframe_ckpt.checkpoint import IN_OUT, KEEP, LINEAR_AXES, OUT_IN, Axes, Checkpoint, Entry, Evidence, Kind
from xframe_ckpt.rules import heads
from xframe_ckpt.rules.patterns import any_ending
from xframe_ckpt.tensors import Shape
from xframe_ckpt.transforms.roles import table
from xframe_ckpt.transforms.roles.table import Architecture

_NORM = re.compile(r"(norm|(?<![a-z])ln(?![a-z]))[^.]*\.(weight|gamma)\Z", re.I)
_FIXED = {"keep": KEEP, "in_out": IN_OUT, "out_in": OUT_IN}


class Role(NamedTuple):
    """How an architecture stores a matrix, or a stack of them."""

    form: str  # "linear", "head" (which Paddle's libraries store in either orientation) or a name in _FIXED
    side: str = ""  # "reads" if its input is as wide as the model, and "writes" if its output is

    def axes(self, layout: str | None) -> Axes | None:
        return _FIXED.get(self.form) or LINEAR_AXES.get(layout or "")

    def measured(self, shape: Shape, widths: set[int]) -> Axes | None:
        """How a matrix is stored, if just one of its sides is the model's width."""
        first, second = (size in widths for size in shape[-2:])
        if not self.side or first == second:
            return None
        return IN_OUT if first == (self.side == "reads") else OUT_IN


class Family:
    """Architectures that are looked up together: a model's with its sub-models', or those that share some keys."""

    def __init__(self, name: str, architectures: Sequence[Architecture], *, is_named: bool = False) -> None:
        self.name, self.architectures = name, architectures
        self.is_named = is_named  # by the config, and not merely recognised by its keys
        self._known: dict[tuple[str, str], list[str]] = {}

    @property
    def evidence(self) -> Evidence:
        return Evidence(Kind.CLASS if self.is_named else Kind.FAMILY, self.name)

    def answers(self, section: str, key: str) -> list[str]:
        if (place := (section, table.folded(key))) not in self._known:
            self._known[place] = table.longest(self.architectures, *place)[1]
        return self._known[place]

    def role(self, key: str, ndim: int = 2) -> Role | None:
        found = self.answers("matrices" if ndim == 2 else "stacks", key)
        roles = [] if table.UNKNOWN in found else [Role(*text.split()) for text in found]
        if len(roles) < 2:
            return roles[0] if roles else None
        forms = {role.form for role in roles}
        return Role(forms.pop()) if len(forms) == 1 else Role("linear") if forms == {"linear", "head"} else None


class FamilyMember(NamedTuple):
    """A matrix, or a stack of them, that a family knows."""

    family: Family
    role: Role
    measured: Axes | None  # what its shape says

    def axes(self, layout: str | None, *, is_stack: bool = False) -> Axes | None:
        if is_stack:  # both frameworks' files have stacks in either orientation
            return self.measured or self.role.axes(layout)
        if self.role.form == "head":
            return self.measured or (OUT_IN if layout == "torch" else None)
        return self.role.axes(layout)


def widths(checkpoint: Checkpoint) -> set[int]:
    """The lengths of its norms' weights. The hidden size of each sub-model is among them."""
    vectors = ((key, entry.shape[0]) for key, entry in checkpoint.entries.items() if len(entry.shape) == 1)
    return {size for key, size in vectors if _NORM.search(key)} or set(filter(None, [heads.width(checkpoint.config)]))


def members(checkpoint: Checkpoint, weights: Mapping[str, Entry]) -> dict[str, FamilyMember]:
    found: dict[str, FamilyMember] = {}
    recognised = recognise(checkpoint) if weights else []
    sizes = widths(checkpoint) if recognised else set()
    for family in recognised:
        for key, entry in weights.items():
            if key not in found and (role := family.role(key, len(entry.shape))):
                found[key] = FamilyMember(family, role, role.measured(entry.shape, sizes))
    # A square stack is stored as the others are.
    stacks = {key: member for key, member in found.items() if len(weights[key].shape) == 3 and member.role.side}
    if len(shown := {member.measured for member in stacks.values()} - {None}) == 1:
        found |= {key: member._replace(measured=next(iter(shown))) for key, member in stacks.items()}
    return found


@cache
def _by_keys() -> dict[str, dict[str, Any]]:
    return toml_files.read_shipped(Path(__file__).with_name("families.toml"))


def recognise(checkpoint: Checkpoint) -> list[Family]:
    """What the config names, and then the families whose keys are there. A multimodal model may have several."""
    named = table.all_named_by(checkpoint.config)
    found = [Family(named[0].name, named, is_named=True)] if named else []
    keys = [key for key, entry in checkpoint.entries.items() if len(entry.shape) > 1]
    joined = "\n".join([*keys, ""])
    for name, data in _by_keys().items():
        is_there = "signature" in data and all(_has_ending(keys, joined, text) for text in data["signature"])
        if is_there or (data.get("is_for_paddle") and found and checkpoint.layout != "torch"):
            like = filter(None, map(table.architecture, data.get("like", ())))
            found.append(Family(name, [Architecture(name, data), *like]))
    return found


def names(checkpoint: Checkpoint) -> list[str]:
    found = recognise(checkpoint)
    by_keys = [family.name for family in found if "signature" in family.architectures[0].data]
    return by_keys or [family.name for family in found if family.is_named]


def _has_ending(keys: Sequence[str], joined: str, text: str) -> bool:
    literal = re.split(r"[*}]", text)[-1]  # rules most keys out, and most regexes need never be compiled
    candidates = [key for key in keys if key.endswith(literal)] if f"{literal}\n" in joined else []
    return bool(candidates) and any(map(any_ending([text]).search, candidates))


class OutputHead(NamedTuple):
    key: str
    embedding: str
    is_tied: bool

    def is_head(self, key: str) -> bool:
        """The checkpoint's keys may have a prefix that `self.key` lacks."""
        return f".{key}".endswith(f".{self.key}")


def output_head(checkpoint: Checkpoint) -> OutputHead | None:
    """A language model's head, which the file may lack, and the embedding that it may be tied to."""
    for architecture in (each for family in recognise(checkpoint) for each in family.architectures):
        for head, embedding in architecture.data.get("ties", {}).items():
            key = next((key for key in checkpoint if f".{key}".endswith(f".{embedding}")), None)
            if key:
                by_default = architecture.data.get("is_tied", False)
                is_own = architecture is table.named_by(checkpoint.config)
                return OutputHead(head, key, bool(checkpoint.config.get("tie_word_embeddings", by_default and is_own)))
    return None


def kept_in_float32(checkpoint: Checkpoint, dtype: str) -> set[str]:
    """The keys that its library would not cast to `dtype`, because the model needs their precision."""
    named = table.all_named_by(checkpoint.config) if dtype in ("float16", "bfloat16") else []
    modules = {name for each in named for name in each.data.get("float32_modules", ())}
    if not modules and not any("float32" in each.data for each in named):
        return set()
    family = Family("", named)
    by_ending = {key for key in checkpoint if {"always", dtype} & set(family.answers("float32", key))}
    return by_ending | {key for key in checkpoint if modules.intersection(key.rpartition("/")[2].split("."))}
