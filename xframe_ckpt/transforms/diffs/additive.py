"""Other tools' deltas, which say nothing about their base."""

import numpy as np

from xframe_ckpt.base.errors import DiffError
from xframe_ckpt.base.text import option, some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.tensors import dtypes, measures
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.shards import zero_extended


def summed(key: str, base: LazyTensor, delta: LazyTensor, *, grow: bool = False) -> LazyTensor:
    """`base + delta` in the base's dtype. Integers add exactly, and booleans are replaced."""
    if base.shape != delta.shape:
        grown = [axis for axis, sizes in enumerate(zip(base.shape, delta.shape)) if sizes[0] != sizes[1]]
        can_grow = base.ndim == delta.ndim and len(grown) == 1 and base.shape[grown[0]] < delta.shape[grown[0]]
        if not (grow and can_grow):
            advice = (
                f" If tokens were added, apply the diff with {option('grow', True, call='apply_diff')}."
                if can_grow
                else ""
            )
            raise DiffError(f"{key!r} is {list(base.shape)} in the base, but {list(delta.shape)} in the diff.{advice}")
        base = zero_extended(base, grown[0], delta.shape[grown[0]])
    kind = dtypes.kind(base.dtype)
    if kind != dtypes.kind(delta.dtype):  # some tools store every tensor as a float
        converted = LAZY.cast(delta, base.dtype)
        if (
            kind not in ("bool", "integer")
            or dtypes.kind(delta.dtype) in ("complex", "other")
            or measures.gap(delta, converted, 0).values
        ):
            raise DiffError(f"{key!r} is {base.dtype} in the base, so a diff of {delta.dtype} cannot be added to it.")
        delta = converted
    return delta if kind == "bool" else LAZY.add(base, delta)


def apply(base: Checkpoint, delta: Checkpoint, *, grow: bool) -> Checkpoint:
    if not any(key in base for key in delta):
        raise DiffError(f"The diff ({delta.label}) has no key in common with its base. It has {some(delta, 3)}.")
    sums = {key: summed(key, base[key], tensor, grow=grow) for key, tensor in delta.items() if key in base}
    changed = {key: base.entries[key].after("changed by a diff", tensor) for key, tensor in sums.items()}
    result = base.updated({**delta.entries, **changed})
    pairs = [(base[key], delta[key]) for key in sums if base[key].ndim == 2 and base[key].shape == delta[key].shape]
    if pairs and all(_resemble(*pair) for pair in pairs[:3]):
        return result.noting(f"{delta.label} is so like its base that it may be a whole model, and not a diff.")
    return result


def _resemble(a: LazyTensor, b: LazyTensor) -> bool:
    if {dtypes.kind(a.dtype), dtypes.kind(b.dtype)} != {"float"}:
        return False
    left, right = (LAZY.cast(LAZY.take(t, range(min(8, t.shape[0])), 0), "float64").numpy() for t in (a, b))
    return bool(2 * np.linalg.norm(left - right) < np.linalg.norm(right))
