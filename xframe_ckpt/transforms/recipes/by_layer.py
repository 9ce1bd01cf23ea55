"""Recipes that list every layer under both of its names, so that a key which they do not know is refused."""

import itertools
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from xframe_ckpt.base import RuleError, some, toml_files, warn
from xframe_ckpt.checkpoint import Checkpoint, Entry, RoundTrip, parent
from xframe_ckpt.rules.patterns import Pattern, pattern
from xframe_ckpt.rules.table import Edit, Table
from xframe_ckpt.tensors import LAZY, Constant
from xframe_ckpt.transforms.lazy_ops import is_all_zeros
from xframe_ckpt.transforms.recipes.configs import has_key

Data = Mapping[str, Any]
_CHOICES = re.compile(r"\((.*?)\)")


def to_theirs(data: Data, checkpoint: Checkpoint) -> Checkpoint:
    if not lists_layers(data):
        return checkpoint
    table = Table(checkpoint)
    _remove_zeros(data, table)
    _rename(data, table, [(pattern(ours), pattern(theirs)) for ours, theirs in pairs(data)])
    for prefix in table.prefixes("in_proj_weight"):  # otherwise it is split for Paddle's built-in attention
        if output := table.entries.get(key := prefix + "out_proj.weight"):
            table.update(key, output, round_trip=RoundTrip(packed=True))
    return _noted(table.checkpoint(), data["theirs"])


def to_ours(data: Data, checkpoint: Checkpoint) -> Checkpoint:
    if not lists_layers(data):
        return checkpoint
    for group in data["theirs"].get("left_out", ()):
        checkpoint = _without(checkpoint, group)
    table = Table(checkpoint)
    _rename(data, table, [(pattern(theirs), pattern(ours)) for ours, theirs in pairs(data)])
    _add_zeros(data, table)
    for layer in data["ours"].get("frozen_norms", ()):  # these have no num_batches_tracked
        for key, _ in table.find(f"{layer}._mean"):
            table.update(key, table.entries[key], round_trip=RoundTrip(counter=None))
    return _noted(table.checkpoint(), data["ours"])


def pairs(data: Data) -> Iterator[tuple[str, str]]:
    """Each layer's pattern on our side and on theirs. Choices in parentheses pair up in order.

    >>> list(pairs({"layers": {"stem.(conv|norm)": "conv1.(conv|bn)"}}))
    [('stem.conv', 'conv1.conv'), ('stem.norm', 'conv1.bn')]
    """
    for part in data.get("parts", ()):
        for ours, theirs in pairs(_part(part["file"])):
            yield part.get("ours", "") + ours, part.get("theirs", "") + theirs
    for ours, theirs in data.get("layers", {}).items():
        yield from zip(_spelled_out(ours), _spelled_out(theirs), strict=True)


def lists_layers(data: Data) -> bool:
    return "layers" in data or "parts" in data


@cache
def _part(name: str) -> Data:
    return toml_files.read_shipped(Path(__file__).with_name("data") / "parts" / f"{name}.toml")


def _spelled_out(text: str) -> Iterator[str]:
    return map("".join, itertools.product(*(piece.split("|") for piece in _CHOICES.split(text))))


def _rename(data: Data, table: Table, names: list[tuple[Pattern, Pattern]]) -> None:
    @cache
    def renamed(layer: str) -> str | None:
        return next((new.fill(found) for old, new in names if (found := old.match(layer)) is not None), None)

    layers = {key: parent(key).removesuffix(".") for key in table.entries}
    if unknown := [key for key, layer in layers.items() if renamed(layer) is None]:
        raise RuleError(
            f"{table.source.label} looks like {data['architecture']}, but the {data['recipe']} recipe does not know "
            f"{some(unknown, 3)}. `xframe-ckpt match` can work out rules for a model that differs.",
            keys=unknown,
        )
    table.apply(
        Edit((key,), ((f"{renamed(layer)}{key[len(layer) :]}", table.entries[key]),)) for key, layer in layers.items()
    )


def _without(checkpoint: Checkpoint, group: Data) -> Checkpoint:
    keys = [key for key in checkpoint if any(pattern(text).match(key) is not None for text in group["keys"])]
    if not keys or not all(has_key(checkpoint, text) for text in group.get("when", ())):
        return checkpoint
    note = f"Left out {some(keys, 3)}, because {group['why']}."
    return checkpoint.only(key for key in checkpoint if key not in keys).noting(note)


def _add_zeros(data: Data, table: Table) -> None:
    for layer in data["ours"].get("zero_biases", ()):
        if (weight := table.entries.get(key := f"{layer}.weight")) and f"{layer}.bias" not in table.entries:
            zeros = Entry(Constant(weight.shape[:1], weight.tensor.dtype), history=("added as zeros",))
            table.put(key, {key: weight, f"{layer}.bias": zeros})
    for key in data["ours"].get("padded", ()):
        if entry := table.entries.get(key):
            padded = LAZY.concat([entry.tensor, Constant((1, *entry.shape[1:]), entry.tensor.dtype)], 0)
            table.update(key, entry.after("padding row added", padded, name=None, tie=None))


def _remove_zeros(data: Data, table: Table) -> None:
    for layer in data["ours"].get("zero_biases", ()):
        if bias := table.entries.get(key := f"{layer}.bias"):
            if not is_all_zeros(bias.tensor):
                raise RuleError(
                    f"The other library's {data['architecture']} has no place for {key!r} of {table.source.label}. "
                    "That bias is not all zeros, so the model would compute other results without it.",
                    keys=[key],
                )
            table.put(key, {})
    for key in data["ours"].get("padded", ()):
        if entry := table.entries.get(key):
            rows = LAZY.take(entry.tensor, range(entry.shape[0] - 1), 0)
            table.update(key, entry.after("padding row removed", rows, name=None, tie=None))


def _noted(checkpoint: Checkpoint, side: Data) -> Checkpoint:
    notes, warnings = ([side[name]] if name in side else [] for name in ("note", "warning"))
    applies = all(has_key(checkpoint, text) for text in side.get("warning_when", ()))
    return checkpoint.noting(*notes, *warn(warnings * applies))
