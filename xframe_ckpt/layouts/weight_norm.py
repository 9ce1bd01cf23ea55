"""Weight norm's magnitudes. torch keeps the direction's axes in them, and Paddle flattens them."""

import math
from collections.abc import Mapping

from xframe_ckpt.checkpoint import KEEP, Entry
from xframe_ckpt.errors import LayoutError
from xframe_ckpt.layouts.aim import Aim
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors.dtypes import Shape
from xframe_ckpt.tensors.lazy_backend import LAZY

_PAIRS = {"weight_g": "weight_v", "parametrizations.weight.original0": "parametrizations.weight.original1"}


def follow_directions(table: Table, aim: Aim, before: Mapping[str, Entry]) -> list[str]:
    """Shape each magnitude for its direction, which was `before` and may now be transposed. Returns notes."""
    notes = []
    for magnitude, direction in _PAIRS.items():
        for prefix in table.prefixes(magnitude):
            key, entry = prefix + magnitude, table.entries[prefix + magnitude]
            if prefix + direction not in before or entry.turned:
                continue
            old, new, wanted = (before[prefix + direction], table.entries[prefix + direction], aim.entries.get(key))
            transposed = new.role != old.role and old.role is not None
            if (
                not transposed
                and wanted
                and (wanted.shape, wanted.full_shape) == (entry.shape, entry.full_shape or wanted.full_shape)
            ):
                continue
            full_shape = _full_shape(key, entry, old, wanted, transposed)[:: -1 if transposed else 1]
            size = math.prod(full_shape)
            if (
                wanted
                and size > 1
                and full_shape != (wanted.full_shape or wanted.shape)
                and sorted(full_shape) == sorted(wanted.full_shape or wanted.shape)
            ):
                raise LayoutError(
                    f"{key!r} holds norms for axis {full_shape.index(size)} of the model's weight, but the model's "
                    f"weight norm is on another axis. Build that layer with dim={full_shape.index(size)}."
                )
            flat = (size,) if size > 1 or len(entry.shape) else ()
            shape = (
                wanted.shape
                if wanted and math.prod(wanted.shape) == size
                else flat
                if aim.layout == "paddle"
                else full_shape
            )
            table.put(
                key, {key: entry.after("reshaped", LAZY.reshape(entry.tensor, shape), full_shape=full_shape, role=KEEP)}
            )
            if transposed and not wanted and size > 1:
                notes.append(f"{key!r} needs a weight norm built with dim={full_shape.index(size)}.")
    return notes


def _full_shape(key: str, entry: Entry, direction: Entry, wanted: Entry | None, transposed: bool) -> Shape:
    """The magnitudes' shape with the direction's axes kept."""
    size = math.prod(entry.shape)
    if entry.full_shape or len(entry.shape) != 1 or len(direction.shape) == 1:
        return entry.full_shape or entry.shape
    if size == 1 and 1 not in direction.shape:
        return ()
    shapes = [
        tuple(size if axis == kept else 1 for axis in range(len(direction.shape)))
        for kept, length in enumerate(direction.shape)
        if length == size
    ]
    if len(shapes) > 1 and transposed:
        raise LayoutError(
            f"{key!r} does not say which axis of a square weight it is for. Load from the live Paddle model, or add "
            f"a Reshape rule: to {[1, size]} if its weight norm had dim=1, to {[size, 1]} if it had dim=0."
        )
    preferred = (wanted.full_shape or wanted.shape) if wanted else None
    return next((shape for shape in shapes if shape == preferred), shapes[0] if shapes else entry.shape)
