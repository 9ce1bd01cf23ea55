"""The names of a weight's axes. To change layout is to permute the source's axes into the target's order.

Users spell axes as a *role*, such as "linear_out_in".
"""

from typing import TypeVar

Item = TypeVar("Item")
Axes = tuple[str, ...]

OUT_IN: Axes = ("out", "in")
IN_OUT: Axes = ("in", "out")
EXPERT = "expert"  # the axis along which weights are stacked
KEEP: Axes = ("*",)  # every layout has the same order, as for an embedding, so the axes need no names

LINEAR_AXES = {"torch": OUT_IN, "paddle": IN_OUT}  # how each layout's own Linear stores its weight
ROLES = {"linear_out_in": OUT_IN, "linear_in_out": IN_OUT, "keep": KEEP, "no_transpose": KEEP}


def for_ndim(axes: Axes, ndim: int) -> Axes:
    """A Linear's axes, for a weight that may be a stack of them.

    >>> for_ndim(IN_OUT, 3)
    ('expert', 'in', 'out')
    """
    return (EXPERT, *axes) if ndim == 3 and len(axes) == 2 else axes


def unstacked(axes: Axes) -> Axes:
    return tuple(name for name in axes if name != EXPERT)


def role_of(axes: Axes) -> str:
    return next(role for role, known in ROLES.items() if known == unstacked(axes))


def swapped(items: tuple[Item, ...]) -> tuple[Item, ...]:
    """Axes or a shape after a transpose, which swaps the last two."""
    return (*items[:-2], *items[-2:][::-1])
