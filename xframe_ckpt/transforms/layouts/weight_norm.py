"""Weight norm's magnitudes. torch keeps the direction's axes in them, and Paddle flattens them."""

import math
from collections.abc import Collection

from xframe_ckpt.base import LayoutError
from xframe_ckpt.checkpoint import KEEP, Checkpoint, Entry
from xframe_ckpt.checkpoint.companions import MAGNITUDES
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors import LAZY, Shape
from xframe_ckpt.transforms.target import Target


def follow_directions(table: Table, target: Target, before: Checkpoint, transposed: Collection[str]) -> list[str]:
    """Shape each magnitude for its direction, which may have been transposed since `before`. Returns notes."""
    notes = []
    for direction, magnitude in MAGNITUDES.items():
        for prefix in table.prefixes(magnitude):
            if (key := prefix + direction) in before and not table.entries[prefix + magnitude].transposed_by_rule:
                notes += _follow(table, target, prefix + magnitude, before.entries[key], transposed=key in transposed)
    return notes


def _follow(table: Table, target: Target, key: str, direction: Entry, *, transposed: bool) -> list[str]:
    entry, wanted = table.entries[key], target.entries.get(key)
    if wanted and not transposed and wanted.shape == entry.shape and entry.full_shape in (None, (), wanted.full_shape):
        return []
    full_shape = _full_shape(key, entry, direction, wanted, transposed)[:: -1 if transposed else 1]
    size = math.prod(full_shape)
    if wanted and size > 1:
        _check_axis(key, full_shape, wanted.full_shape or wanted.shape)
    if wanted and math.prod(wanted.shape) == size:
        shape = wanted.shape
    elif target.layout == "paddle":
        shape = (size,) if size > 1 or entry.shape else ()
    else:
        shape = full_shape
    table.put(key, {key: entry.after("reshaped", LAZY.reshape(entry.tensor, shape), full_shape=full_shape, axes=KEEP)})
    if transposed and not wanted and size > 1:
        return [f"The model that loads {key!r} must build that layer's weight norm with dim={full_shape.index(size)}."]
    return []


def _check_axis(key: str, shape: Shape, wanted: Shape) -> None:
    if shape != wanted and sorted(shape) == sorted(wanted):
        axis = shape.index(math.prod(shape))
        raise LayoutError(
            f"{key!r} holds norms for axis {axis} of the model's weight, but the model's weight norm is on another "
            f"axis. Build that layer with dim={axis}."
        )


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
            f"Cannot tell which axis of a square weight the norms in {key!r} are for. Load from the live Paddle "
            f"model, or add a Reshape rule: to {[1, size]} if its weight norm had dim=1, to {[size, 1]} if it had "
            "dim=0."
        )
    preferred = (wanted.full_shape or wanted.shape) if wanted else None
    return next((shape for shape in shapes if shape == preferred), shapes[0] if shapes else entry.shape)
