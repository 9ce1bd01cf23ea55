"""Whether a port computes what the original does, and if not, where and why."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.porting.watching import Call, forward_pass
from xframe_ckpt.base import printable, table
from xframe_ckpt.base.errors import check_tolerance
from xframe_ckpt.tensors import Array

_FUSED = "a fused order: the two take Q, K and V (or gate and up) from different rows"
_ROTARY = "the rotary convention of Q and K (halves or pairs), or else the attention's mask or scale"
_SMALLEST_MASK = 1e4
_FUSED_NAME = re.compile(r"qkv|c_attn|in_proj|query_key_value|gate_up|up_gate", re.I)
_QUERY_NAME = re.compile(r"(^|\.)(q|wq|query|q_proj)$")


@dataclass(frozen=True)
class Verification:
    """`error` is the largest difference over the largest output. `layer` is the first model's name for the culprit."""

    ok: bool
    error: float
    layers_paired: int
    layer: str | None
    other_layer: str | None
    cause: str | None
    warnings: list[str]

    def __str__(self) -> str:
        verdict = "agree" if self.ok else "DIFFER"
        rows = [
            ("outputs", f"{verdict}, by {self.error:.2g} of the largest"),
            ("layers paired", str(self.layers_paired)),
        ]
        rows += [("first to part", f"{self.layer} / {self.other_layer or '?'}")] if self.layer else []
        rows += [("likely cause", self.cause)] if self.cause else []
        return "\n".join([table(rows), *map(printable, self.warnings)])


class _Pair(NamedTuple):
    """Layers with the same weights. One side has several if the other's is fused, and none if it has no counterpart."""

    a: Sequence[Call]
    b: Sequence[Call]


@public
def verify(model_a: Any, model_b: Any, *inputs: Any, tolerance: float = 1e-5) -> Verification:
    """Run both models on `inputs` (numpy's or either framework's tensors) and compare their outputs.

    Compare in float32: half precision differs by far more than any sensible tolerance.
    """
    check_tolerance(tolerance)
    first, second = forward_pass(model_a, inputs), forward_pass(model_b, inputs)
    pairs = _paired(first.calls, second.calls)
    outputs, warnings = _paired_outputs(first.outputs, second.outputs)
    warnings += _setting_warnings(pairs)
    if first.dropouts != second.dropouts:
        warnings.append(f"In training only: the dropout layers' rates are {first.dropouts} and {second.dropouts}.")
    paired = sum(bool(pair.b) for pair in pairs)
    if misshapen := [(a.shape, b.shape) for a, b in outputs if a.squeeze().shape != b.squeeze().shape]:
        cause = "the outputs' shapes are {} and {}".format(*map(list, misshapen[0]))
        return Verification(False, math.inf, paired, None, None, cause, warnings)
    error = max(_error(a, b) for a, b in outputs)
    if not paired:
        warnings.append("No layer has the same weights as one of the other model's, or one of them hides its layers.")
    if error <= tolerance:
        return Verification(True, error, paired, None, None, None, warnings)
    # Inner values are noisier than outputs, so look first for a clear break.
    culprit, cause = (
        _culprit(pairs, 10 * tolerance) or _culprit(pairs, tolerance) or (None, "the code after the last layer")
    )
    layer, counterpart = (side[0].name if side else None for side in culprit or ((), ()))
    return Verification(False, error, paired, layer, counterpart, cause, warnings)


def _paired_outputs(a: Mapping[str, Array], b: Mapping[str, Array]) -> tuple[list[tuple[Array, Array]], list[str]]:
    """By name where both have the same ones, and otherwise in order. Also gives warnings."""
    if a.keys() == b.keys():
        return [(a[path], b[path]) for path in a], []
    pairs = list(zip(a.values(), b.values()))
    if len(a) == len(b):
        return pairs, []
    return pairs[:1], [f"The models give {len(a)} and {len(b)} tensors, so only the first was compared."]


def _error(a: Array | None, b: Array | None, *, any_order: bool = False) -> float:
    if a is None or b is None or not a.size:
        return 0.0
    if a.size != b.size:
        return math.inf
    a, b = (np.sort(each, axis=None) if any_order else each.reshape(-1) for each in (a, b))
    with np.errstate(all="ignore"):
        gap = np.where(a == b, 0, np.abs(a.astype(np.result_type(a, b, np.float32)) - b)).max()
        is_mask = (a == b) & (np.abs(a) >= _SMALLEST_MASK)  # would make any difference look small
        error = float(gap and gap / np.abs(a[np.isfinite(a) & ~is_mask]).max(initial=0))
    return math.inf if math.isnan(error) else error


def _paired(first: Sequence[Call], second: Sequence[Call]) -> list[_Pair]:
    """In the first model's order. Layers with equal weights pair in the order of their calls."""
    free, pairs, index = list(second), [], 0
    while index < len(first):
        runs = [
            (first[index : index + 1], free[at : at + size]) for size in (1, 2, 3) for at in range(len(free) - size + 1)
        ]
        runs += [(first[index : index + size], [call]) for size in (2, 3) for call in free]
        a, b = next(((a, b) for a, b in runs if _total(a) == _total(b)), (first[index : index + 1], []))
        pairs.append(_Pair(a, b))
        free, index = [call for call in free if call not in b], index + len(a)
    return pairs


def _total(calls: Sequence[Call]) -> tuple[int, ...]:
    return calls[0].mark if len(calls) == 1 else tuple(map(sum, zip(*(call.mark for call in calls))))


def _differences(pair: _Pair) -> dict[str, tuple[Any, Any]]:
    a, b = pair.a[0].settings, pair.b[0].settings if pair.b else {}
    return {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}


def _setting_warnings(pairs: Sequence[_Pair]) -> Iterator[str]:
    places: dict[tuple[str, Any, Any], list[str]] = {}
    for pair in pairs:
        for name, values in _differences(pair).items():
            places.setdefault((name, *values), []).append(pair.a[0].name)
    for (name, a, b), layers in places.items():
        start = "In training only: momentum, as torch counts it," if name == "momentum" else name
        yield f"{start} is {a} and {b} in {layers[0]}" + (f" and {len(layers) - 1} more." if layers[1:] else ".")


def _culprit(pairs: Sequence[_Pair], tolerance: float) -> tuple[_Pair, str] | None:
    for index, pair in enumerate(pairs):
        if not pair.b:
            return pair, "the other model has no layer with these weights: they were not loaded, or were rounded"
        a, b = pair.a[0], pair.b[0]
        # A lookup's indices may be broadcast, and activations may be laid out otherwise.
        comparable = a.input is not None and b.input is not None and a.input.size == b.input.size
        if comparable and min(_error(a.input, b.input), _error(a.input, b.input, any_order=True)) > tolerance:
            return _cause_before(pairs[:index], pair)
        is_single = len(pair.a) == len(pair.b) == 1 and (comparable or a.weight.layer != "embedding")
        if is_single and min(_error(a.output, b.output), _error(a.output, b.output, any_order=True)) > tolerance:
            return pair, _cause_within(pair)
    return None


def _cause_before(earlier: Sequence[_Pair], pair: _Pair) -> tuple[_Pair, str]:
    """The layer got other inputs, though all before it gave the same values, if perhaps in another order."""
    for before in earlier[:-4:-1]:
        calls = (*before.a, *before.b)
        if len(calls) > 2 or any(_FUSED_NAME.search(call.name) for call in calls):
            return before, _FUSED
        if any(_QUERY_NAME.search(call.name) for call in calls):
            return before, _ROTARY
        if before.a[0].weight.layer != "linear" or not np.array_equal(before.a[0].input, earlier[-1].a[0].input):  # type: ignore[arg-type]
            break
    last = f" after {earlier[-1].a[0].name}" if earlier else ""
    return pair, f"its input differs, so the code before it{last}: an activation, a mask, a pooling, a scale"


def _cause_within(pair: _Pair) -> str:
    ours, theirs, settings = pair.a[0].matrix(), pair.b[0].matrix(), _differences(pair)
    if ours.ndim == 2 and not np.array_equal(ours, theirs) and np.array_equal(ours, theirs.T):
        return "a square weight that is transposed in one and not in the other"
    if "epsilon" in settings:
        return "epsilon: {} and {}".format(*settings["epsilon"])
    if any(call.settings.get("padding_idx") is not None for call in (*pair.a, *pair.b)):
        return "padding_idx: Paddle gives zeros for that row, and torch what is stored in it"
    if ours.size == theirs.size and not np.array_equal(ours.reshape(-1), theirs.reshape(-1)):
        return "the same weights in another order"
    return "its other tensors (a bias, running statistics) or its settings (stride, padding, groups)"
