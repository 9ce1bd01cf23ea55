"""Other tools' deltas, which say nothing about their base."""

from collections.abc import Iterable

import numpy as np

from xframe_ckpt.base import DiffError, Fix, LayoutError, some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.axes import swapped
from xframe_ckpt.checkpoint.companions import layer_prefix
from xframe_ckpt.tensors import LAZY, LazyTensor, dtypes, measures
from xframe_ckpt.tensors.shards import zero_extended
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.roles.unknown import looks_linear


def summed(key: str, base: LazyTensor, delta: LazyTensor, *, grow: bool = False) -> LazyTensor:
    """`base + delta` in the base's dtype. Integers add exactly, and booleans are replaced."""
    if base.shape != delta.shape:
        grown = [axis for axis, sizes in enumerate(zip(base.shape, delta.shape)) if sizes[0] != sizes[1]]
        can_grow = base.ndim == delta.ndim and len(grown) == 1 and base.shape[grown[0]] < delta.shape[grown[0]]
        if not (grow and can_grow):
            fixes = [Fix("extend the base with zeros, if tokens were added", {"grow": True}, "apply_diff")] * can_grow
            raise DiffError(f"{key!r} is {list(base.shape)} in the base, but {list(delta.shape)} in the diff.", *fixes)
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


def check_layout(base: Checkpoint, delta: Checkpoint) -> None:
    """A square delta adds either way round. Arrays in memory are taken to have been made for their base."""
    if delta.layout or not (base.layout and delta.files):
        return
    known = infer_roles(base).entries
    linear = [
        key for key in delta if key in base and (known[key].is_linear if known[key].axes else looks_linear(key, base))
    ]
    if linear and all(delta[key].shape == swapped(delta[key].shape) for key in linear):
        raise LayoutError(
            f"{delta.label} does not say its layout, and its square weights ({some(linear, 3)}) fit either way round.",
            Fix("write it again first, with the layout option saying which framework made it", call="convert"),
            keys=linear,
        )


def check_not_quantized(base: Checkpoint, keys: Iterable[str]) -> None:
    """A packed weight has another key than the weight that it stands for, so this goes by layer."""
    layers = {layer_prefix(key): entry.quantized for key, entry in base.entries.items() if entry.quantized}
    for key in keys:
        if (mark := layers.get(layer_prefix(key))) and (
            base.entries[key].quantized if key in base else key.endswith("weight")
        ):
            raise mark.error("added to")


def apply(base: Checkpoint, delta: Checkpoint, *, grow: bool) -> Checkpoint:
    check_not_quantized(base, delta)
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
    left, right = (
        LAZY.cast(LAZY.take(t, range(min(8, t.shape[0])), 0), "float32").numpy().astype(float) for t in (a, b)
    )
    return bool(2 * np.linalg.norm(left - right) < np.linalg.norm(right))
