"""Other tools' deltas, which say nothing about their base."""

from collections.abc import Iterable

import numpy as np

from xframe_ckpt.base import DiffError, Fix, LayoutError, some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.axes import swapped
from xframe_ckpt.checkpoint.companions import layer_prefix
from xframe_ckpt.tensors import LAZY, LazyTensor, dtypes, measures, sums
from xframe_ckpt.tensors.shards import zero_extended
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.roles.unknown import looks_linear


class Sums:
    """Remembers each sum as it was before rounding, so that several diffs in a row are rounded only once."""

    def __init__(self) -> None:
        self._unrounded: dict[LazyTensor, LazyTensor] = {}

    def add(
        self,
        key: str,
        base: LazyTensor,
        delta: LazyTensor,
        *,
        scale: float = 1,
        grow: bool = False,
        dtype: str | None = None,
    ) -> LazyTensor:
        """`base + scale * delta`, by default in the base's dtype. Integers add exactly, and booleans are replaced."""
        so_far, kind = self._unrounded.get(base), dtypes.kind(base.dtype)
        if base.shape != delta.shape:
            axis = _grown_axis(key, base, delta, grow)
            base, so_far = (tensor and zero_extended(tensor, axis, delta.shape[axis]) for tensor in (base, so_far))  # type: ignore[assignment]
        delta = _of_one_kind(key, base, delta)
        if kind == "bool":
            return delta if scale else base
        if kind == "integer":
            base = LAZY.cast(base, dtype or base.dtype)
            return LAZY.add(base, delta if scale == 1 else LAZY.cast(sums.times(delta, scale), base.dtype))
        delta, dtype = sums.times(delta, scale), dtype or base.dtype
        total = LAZY.add(LAZY.cast(so_far or base, dtypes.accumulator((so_far or base).dtype, delta.dtype)), delta)
        is_one_step = not so_far and dtype == base.dtype  # which a live model can take in place
        # A delta in the base's dtype is the difference of two such models, so rounding its sum gives the tuned one.
        add = LAZY.add if delta.dtype == base.dtype else sums.plus
        result = add(base, delta) if is_one_step else sums.rounded(total, dtype)
        self._unrounded[result] = total
        return result


def _grown_axis(key: str, base: LazyTensor, delta: LazyTensor, grow: bool) -> int:
    grown = [axis for axis, sizes in enumerate(zip(base.shape, delta.shape)) if sizes[0] != sizes[1]]
    can_grow = base.ndim == delta.ndim and len(grown) == 1 and base.shape[grown[0]] < delta.shape[grown[0]]
    if not (grow and can_grow):
        fixes = [Fix("extend the base with zeros, if tokens were added", {"grow": True}, "apply_diff")] * can_grow
        raise DiffError(f"{key!r} is {list(base.shape)} in the base, but {list(delta.shape)} in the diff.", *fixes)
    return grown[0]


def _of_one_kind(key: str, base: LazyTensor, delta: LazyTensor) -> LazyTensor:
    """Some tools store every tensor as a float."""
    kind = dtypes.kind(base.dtype)
    if kind == dtypes.kind(delta.dtype):
        return delta
    converted = LAZY.cast(delta, base.dtype)
    if (
        kind not in ("bool", "integer")
        or dtypes.kind(delta.dtype) in ("complex", "other")
        or measures.gap(delta, converted, 0).values
    ):
        raise DiffError(f"{key!r} is {base.dtype} in the base, so a diff of {delta.dtype} cannot be added to it.")
    return converted


def check_layout(base: Checkpoint, delta: Checkpoint, *, trust_memory: bool = True) -> None:
    """A square delta would also add if it were transposed.

    With `trust_memory`, arrays in memory are taken to be in the base's layout, unless an earlier diff has changed that.
    """
    if delta.layout or not base.layout or (trust_memory and not (delta.files or base.converted_from)):
        return
    known = infer_roles(base).entries
    linear = [
        key for key in delta if key in base and (known[key].is_linear if known[key].axes else looks_linear(key, base))
    ]
    if linear and all(delta[key].shape == swapped(delta[key].shape) for key in linear):
        raise LayoutError(
            f"Cannot tell whether {delta.label} is in PyTorch's layout or Paddle's. Its weights ({some(linear, 3)}) "
            "are square, so they would fit whether or not they need transposing.",
            Fix("record its layout first, by writing it again with the layout option", call="convert"),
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


def apply(base: Checkpoint, delta: Checkpoint, totals: Sums, *, scale: float, grow: bool) -> Checkpoint:
    check_not_quantized(base, delta)
    if not any(key in base for key in delta):
        raise DiffError(f"The diff ({delta.label}) has no key in common with its base. It has {some(delta, 3)}.")
    added = {key: totals.add(key, base[key], own, scale=scale, grow=grow) for key, own in delta.items() if key in base}
    changed = {key: base.entries[key].after("changed by a diff", tensor) for key, tensor in added.items()}
    return base.updated({**delta.entries, **changed})


def whole_model_note(base: Checkpoint, delta: Checkpoint) -> list[str]:
    keys = [key for key in delta if key in base and base[key].ndim == 2 and base[key].shape == delta[key].shape]
    is_alike = bool(keys) and all(_resemble(base[key], delta[key]) for key in keys[:3])
    return [
        f"{delta.label} is so close to its base that it may be a whole model, and not a diff. It was added to the "
        "base all the same."
    ] * is_alike


def _resemble(a: LazyTensor, b: LazyTensor) -> bool:
    if {dtypes.kind(a.dtype), dtypes.kind(b.dtype)} != {"float"}:
        return False
    left, right = (
        LAZY.cast(LAZY.take(t, range(min(8, t.shape[0])), 0), "float32").numpy().astype(float) for t in (a, b)
    )
    return bool(2 * np.linalg.norm(left - right) < np.linalg.norm(right))
