"""Pairing two forward passes' layers by their weights, and finding the first pair that differs, and why."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from xframe_ckpt.api.porting.distances import differ, one_is_activated, relative_error
from xframe_ckpt.api.porting.watching import Call

_FUSED = "a fused order: the two take Q, K and V (or gate and up) from different rows"
_ROTARY = "the rotary convention of Q and K (halves or pairs), or else the attention's mask or scale"
_ABSENT = "the other model has no layer with these weights: they were not loaded, or were rounded"
_OTHER_VALUES = "its weights have other values in the other model: they were not loaded, or were rounded"
TRANSPOSED = "a square weight that is transposed in one and not in the other"
_FUSED_NAME = re.compile(r"qkv|c_attn|in_proj|query_key_value|gate_up|up_gate", re.I)
_QUERY_NAME = re.compile(r"(^|\.)(q|wq|query|q_proj)$")


class Pair(NamedTuple):
    """Layers with the same weights. One side has several if the other's is fused, and none if it has no counterpart."""

    a: Sequence[Call]
    b: Sequence[Call]

    @property
    def has_inputs(self) -> bool:
        """A lookup's indices may be broadcast, so inputs of different sizes say nothing."""
        a, b = self.a[0].input, self.b[0].input if self.b else None
        return a is not None and b is not None and a.size == b.size

    def inputs_differ(self, tolerance: float) -> bool:
        return self.has_inputs and differ(self.a[0].input, self.b[0].input, tolerance)

    def outputs_differ(self, tolerance: float) -> bool:
        if not len(self.a) == len(self.b) == 1:
            return False
        if not self.has_inputs and self.a[0].input is not None and self.b[0].input is not None:
            return False  # one ran on a part of what the other did, such as the last token
        a, b = self.a[0].output, self.b[0].output
        return differ(a, b, tolerance) and not one_is_activated(a, b, tolerance)

    def settings_that_differ(self) -> dict[str, tuple[Any, Any]]:
        a, b = self.a[0].settings, self.b[0].settings if self.b else {}
        return {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}


class Culprit(NamedTuple):
    pair: Pair
    cause: str
    is_within: bool = False  # the layers themselves differ, and not the code around them


def paired(first: Sequence[Call], second: Sequence[Call]) -> list[Pair]:
    """In the first model's order. Layers with equal weights pair in the order of their calls."""
    free, pairs, index = list(second), [], 0
    while index < len(first):
        runs = _runs(first[index : index + 3], free)
        a, b = next(((a, b) for a, b in runs if _total(a) == _total(b)), (first[index : index + 1], []))
        pairs.append(Pair(a, b))
        free, index = [call for call in free if call not in b], index + len(a)
    return pairs


def _runs(ours: Sequence[Call], free: Sequence[Call]) -> Iterator[tuple[Sequence[Call], Sequence[Call]]]:
    yield from ((ours[:1], free[at : at + size]) for size in (1, 2, 3) for at in range(len(free) - size + 1))
    yield from ((ours[:size], [call]) for size in (2, 3) for call in free)


def _total(calls: Sequence[Call]) -> tuple[int, ...]:
    return calls[0].checksum if len(calls) == 1 else tuple(map(sum, zip(*(call.checksum for call in calls))))


def with_other_values(pairs: Sequence[Pair], second: Sequence[Call]) -> Culprit | None:
    """The first layer that both models have, with weights that no folded BatchNorm or moved scale explains."""
    used = {call for pair in pairs for call in pair.b}
    ours, theirs = [pair.a[0] for pair in pairs if not pair.b], [call for call in second if call not in used]
    if [sorted(call.weight.shape) for call in ours] != [sorted(call.weight.shape) for call in theirs]:
        return None
    for a, b in zip(ours, theirs):
        x, y = (np.sort(call.matrix(), axis=None).astype(np.float64) for call in (a, b))
        if a.has_run and not (x.any() and y.any() and relative_error(x / np.abs(x).max(), y / np.abs(y).max()) < 1e-5):
            return Culprit(Pair([a], [b]), _OTHER_VALUES, is_within=True)
    return None


def first_culprit(pairs: Sequence[Pair], tolerance: float) -> Culprit | None:
    for index, pair in enumerate(pairs):
        if not pair.a[0].has_run:
            continue
        if not pair.b:
            return Culprit(pair, _ABSENT)
        if pair.inputs_differ(tolerance):
            return _cause_before(pairs[:index], pair)
        is_unseen = len(pair.a) == len(pair.b) == 1 and (pair.a[0].output is None or pair.b[0].output is None)
        if pair.outputs_differ(tolerance) or (is_unseen and _is_transposed(pair)):
            return Culprit(pair, _cause_within(pair), is_within=True)
    return None


def _cause_before(earlier: Sequence[Pair], pair: Pair) -> Culprit:
    """The layer got other inputs, though all before it gave the same values, if perhaps in another order."""
    if cause := _of_attention(pair):
        return Culprit(pair, cause, is_within=True)
    for before in earlier[:-4:-1]:
        calls = (*before.a, *before.b)
        if len(calls) > 2 or any(_FUSED_NAME.search(call.name) for call in calls):
            return Culprit(before, _FUSED)
        if any(_QUERY_NAME.search(call.name) for call in calls):
            return Culprit(before, _ROTARY)
        if before.a[0].weight.layer != "linear" or not np.array_equal(before.a[0].input, earlier[-1].a[0].input):  # type: ignore[arg-type]
            break
    last = f" after {earlier[-1].a[0].name}" if earlier else ""
    return Culprit(pair, f"its input differs, so check the code before it{last}: an activation, mask, pooling or scale")


def _of_attention(pair: Pair) -> str | None:
    if not pair.a[0].name.endswith("out_proj") and pair.a[0].weight.layer != "recurrent":
        return None
    settings, (a, b) = pair.settings_that_differ(), (side[0].output for side in pair)
    if "heads" in settings:
        return "the number of attention heads: {} and {}".format(*settings["heads"])
    if "batch_first" in settings and a is not None and b is not None and a.shape == b.shape:
        return "batch_first: {} and {}, so one takes the batch for the sequence".format(*settings["batch_first"])
    return None


def _is_transposed(pair: Pair) -> bool:
    weights = [side[0].weight for side in pair]
    if any(len(weight.shape) != 2 or not weight.axes or len(set(weight.shape)) > 1 for weight in weights):
        return False
    ours, theirs = pair.a[0].matrix(), pair.b[0].matrix()
    return not np.array_equal(ours, theirs) and np.array_equal(ours, theirs.T)


def _cause_within(pair: Pair) -> str:
    ours, theirs, settings = pair.a[0].matrix(), pair.b[0].matrix(), pair.settings_that_differ()
    if ours.ndim == 2 and not np.array_equal(ours, theirs) and np.array_equal(ours, theirs.T):
        return TRANSPOSED
    if cause := _of_attention(pair):
        return cause
    if "epsilon" in settings:
        return "epsilon: {} and {}".format(*settings["epsilon"])
    if any(call.settings.get("padding_idx") is not None for call in (*pair.a, *pair.b)):
        return "padding_idx: Paddle gives zeros for that row, and torch what is stored in it"
    if ours.size == theirs.size and not np.array_equal(ours.reshape(-1), theirs.reshape(-1)):
        return "the same weights in another order"
    if not pair.has_inputs and "heads" in pair.a[0].settings:
        return "its bias, or the attention before it: a mask, or the order of Q, K and V"
    return "its other tensors (a bias, running statistics) or its settings (stride, padding, groups)"
