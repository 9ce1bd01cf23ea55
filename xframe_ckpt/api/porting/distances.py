"""Measuring how far two arrays of activations are apart."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from xframe_ckpt.tensors import Array

_SMALLEST_MASK = 1e4
_CERTAIN = 1e-2  # a probability as near to 0 or 1 as this hardly moves with its logit
_SMALLEST_PROBABILITY = 1e-20  # Paddle's softmax goes no lower than exp(-64)
_SAMPLE = 4096
_ACTIVATIONS: tuple[Callable[[Array], Array], ...] = (
    lambda x: np.maximum(x, 0),
    lambda x: np.clip(x, 0, 6),
    *(partial(lambda slope, x: np.maximum(x, slope * x), slope) for slope in (0.01, 0.02, 0.1, 0.2)),
    lambda x: x * np.clip(x + 3, 0, 6) / 6,
    lambda x: np.clip(x + 3, 0, 6) / 6,
    lambda x: 1 / (1 + np.exp(-x)),
    lambda x: x / (1 + np.exp(-x)),
    lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    lambda x: x * np.tanh(np.logaddexp(x, 0)),
    np.tanh,
)


def relative_error(a: Array | None, b: Array | None, *, any_order: bool = False) -> float:
    """The largest difference, over the largest value of `a`."""
    if a is None or b is None or not a.size:
        return 0.0
    if a.size != b.size:
        return math.inf
    a, b = (np.sort(each, axis=None) if any_order else each.reshape(-1) for each in (a, b))
    if not {a.dtype.kind, b.dtype.kind} & {"f", "c"} or "U" in (a.dtype.kind, b.dtype.kind):  # labels have no near miss
        return 0.0 if a.tolist() == b.tolist() else 1.0
    with np.errstate(all="ignore"):
        gap = np.where(a == b, 0, np.abs(a.astype(np.result_type(a, b, np.float32)) - b)).max()
        is_mask = (a == b) & (np.abs(a) >= _SMALLEST_MASK)  # would make any difference look small
        found = float(gap and gap / np.abs(a[np.isfinite(a) & ~is_mask]).max(initial=0))
    return math.inf if math.isnan(found) else found


def differ(a: Array | None, b: Array | None, tolerance: float) -> bool:
    """Inside a model, the same values may be laid out in another way."""
    return relative_error(a, b) > tolerance and relative_error(a, b, any_order=True) > tolerance


def one_is_activated(a: Array | None, b: Array | None, tolerance: float) -> bool:
    """Whether one is the other after an activation, which some layers hold."""
    if a is None or b is None or a.shape != b.shape:
        return False
    places = np.random.default_rng(0).integers(a.size, size=_SAMPLE)
    a, b = a.reshape(-1)[places], b.reshape(-1)[places]
    with np.errstate(all="ignore"):
        return any(relative_error(f(x), y) <= tolerance for f in _ACTIVATIONS for x, y in ((a, b), (b, a)))


def is_saturated(output: Array) -> bool:
    """Whether it could stay the same though the model is wrong: labels, confident probabilities or a constant."""
    if output.dtype.kind != "f":
        return output.dtype.kind != "c"
    is_certain = (output >= 0) & (output <= 1) & (np.minimum(output, 1 - output) < _CERTAIN)
    is_flat = output.size > 1 and (output == output.flat[0]).all()
    return bool(output.size and (is_flat or (is_certain.all() and (output.max() > 0.5 or output.max() < 1e-4))))


def log_error(a: Array, b: Array) -> float:
    """Small probabilities keep the digits that their difference has lost."""
    if a.dtype.kind != "f" or not is_saturated(a) or a.min() < 0:
        return 0.0
    ours, theirs = (np.log(np.maximum(each.astype(np.float64), _SMALLEST_PROBABILITY)) for each in (a, b))
    return relative_error(ours, theirs) if np.abs(ours).max() > 1 else 0.0
