"""Whether a port computes what the original does, and if not, where and why."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.porting import causes, distances
from xframe_ckpt.api.porting.causes import Culprit, Pair
from xframe_ckpt.api.porting.watching import Pass, forward_pass
from xframe_ckpt.api.sources import open_source
from xframe_ckpt.base import CheckpointError, SourceError, printable, some, table
from xframe_ckpt.base.errors import check_tolerance
from xframe_ckpt.base.storage import check_not_url
from xframe_ckpt.tensors import Array, LazyTensor, as_lazy, find_backend

_IGNORES_INPUT = "The output hardly depends on the input, so it cannot show a difference in the early layers."
_CAUSE_UNKNOWN = "not known, because one side does not show its layers' values"
_INNER_FACTOR = 10  # values inside a model are noisier than its outputs, so they get this many times the tolerance


@dataclass(frozen=True)
class Verification:
    """The report of `xc.verify`.

    Attributes:
        ok: True if the outputs agree, and no difference between the layers shows a fault that the outputs hide.
        error: The largest difference between the outputs, divided by the first model's largest absolute output.
        layers_paired: How many of the first model's layers have the same weights as a layer of the second.
        layer: The first layer that differs, by its name in the first model, or None.
        other_layer: That layer's name in the second model, or None.
        cause: The likely cause of the difference, or None if `ok`.
        warnings: What the run could not check, and settings that differ between the models, as sentences.
    """

    ok: bool
    error: float
    layers_paired: int
    layer: str | None
    other_layer: str | None
    cause: str | None
    warnings: list[str]

    def __str__(self) -> str:
        rows = [
            ("models", "agree" if self.ok else "DIFFER"),
            ("outputs", f"differ by {self.error:.2g} of the largest value" if self.error else "identical"),
            ("layers paired", str(self.layers_paired)),
        ]
        if self.layer:
            is_renamed = self.other_layer not in (None, self.layer)
            other = f", which is {self.other_layer!r} in the second model" if is_renamed else ""
            rows.append(("first to differ", f"the layer {self.layer!r}{other}"))
        rows += [("likely cause", self.cause)] if self.cause else []
        return "\n".join([table(rows), *map(printable, self.warnings)])

    __repr__ = __str__  # so that a notebook shows the table


@public
def verify(model_a: Any, model_b: Any, *inputs: Any, tolerance: float = 1e-5) -> Verification:
    """Run two models on the same inputs, and find the first layer at which they differ.

    Use it to check a port, because weights that load cleanly may still compute something else. Layers are paired by the
    values of their weights, so their names need not match. Both models run in eval mode without gradients, and are left
    as they were. Use float32: half precision differs by far more than any useful tolerance.

    If the outputs agree, the first model may run once more on a changed input, to check that its output depends on the
    input.

    Args:
        model_a: The reference: a torch or Paddle model, the path of a Paddle inference export, or any callable. An
            export shows only its weights and outputs, and a callable only its outputs.
        model_b: The port, which may be of the same kinds.
        *inputs: The positional arguments of the forward pass. Each model gets numpy, torch and Paddle tensors as its
            own framework's, with float64 cast to its dtype. A callable gets them as they are. The path of an `.npy`
            file stands for its array, and that of an `.npz` file for its arrays in order.
        tolerance: The largest difference to allow between the outputs, as a fraction of the largest output.

    Returns:
        A `Verification`. A difference is not an error, so check its `ok`, and read its `warnings`.

    Raises:
        CheckpointError: A forward pass failed, or returned nothing to compare.

    Example:
        import numpy as np, paddle, torch

        original, port = torch.nn.Linear(4, 4), paddle.nn.Linear(4, 4)
        xc.load(port, original)
        print(xc.verify(original, port, np.random.rand(2, 4)))
    """
    check_tolerance(tolerance)
    given = [value for each in inputs for value in _read(each)]
    first, second = forward_pass(model_a, given), forward_pass(model_b, given)
    pairs = causes.paired(first.calls, second.calls) if second.shows_weights else []
    outputs, warnings = _paired_outputs(first.outputs, second.outputs)
    warnings += _about_settings(pairs, first, second)
    paired = sum(bool(pair.b) for pair in pairs)
    if misshapen := [(a.shape, b.shape) for a, b in outputs if a.squeeze().shape != b.squeeze().shape]:
        cause = "the outputs' shapes are {} and {}".format(*map(list, misshapen[0]))
        return Verification(False, math.inf, paired, None, None, cause, warnings)
    if not any(a.size for a, _ in outputs):
        raise CheckpointError("The outputs are empty, so there is nothing to compare.")
    error, culprit = (
        max(distances.relative_error(a, b) for a, b in outputs),
        causes.first_culprit(pairs, _INNER_FACTOR * tolerance),
    )
    agree = error <= tolerance and max(distances.log_error(a, b) for a, b in outputs) <= _INNER_FACTOR * tolerance
    is_saturated = any(distances.is_saturated(a) for a, _ in outputs)
    ignores_input = agree and _ignores_input(model_a, given, first, _INNER_FACTOR * tolerance)
    warnings += _about_coverage(pairs, first, second, is_saturated)
    warnings += [_IGNORES_INPUT] * (ignores_input and not is_saturated)
    if (changed := causes.with_other_values(pairs, second.calls)) and (agree or (culprit and not culprit.pair.b)):
        culprit = changed
    elif agree and not (
        culprit and (ignores_input or _is_hidden_fault(culprit, pairs, is_saturated, _INNER_FACTOR * tolerance))
    ):
        if culprit and culprit.pair.b:
            warnings.append(f"The outputs agree, but {culprit.pair.a[0].name} differs: {culprit.cause}.")
        return Verification(True, error, paired, None, None, None, warnings)
    if (culprit := culprit or causes.first_culprit(pairs, tolerance)) is None:
        cause = "the code after the last layer" if any(pair.has_inputs for pair in pairs) else _CAUSE_UNKNOWN
        return Verification(False, error, paired, None, None, cause, warnings)
    layer, counterpart = (side[0].name if side else None for side in culprit.pair)
    return Verification(False, error, paired, layer, counterpart, culprit.cause, warnings)


def _read(value: Any) -> list[Any]:
    """The arguments that one input stands for. Tensors in files become arrays, which any model or callable takes."""
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and value.endswith((".npy", ".npz")))
    if not is_path:
        return [value.numpy() if isinstance(value, LazyTensor) else value]
    if not os.fspath(value).endswith(".npy"):
        return [tensor.numpy() for tensor in open_source(value).values()]
    check_not_url(Path(value))
    try:
        return [np.load(value)]
    except (OSError, ValueError, EOFError) as error:
        raise SourceError(f"Cannot read {value} as an array: {error}") from None


def _ignores_input(model: Any, inputs: Sequence[Any], seen: Pass, tolerance: float) -> bool:
    """As an untrained network in eval mode often does. Only the first float input changes: others may be masks."""
    floats = (at for at, value in enumerate(inputs) if find_backend(value) and "float" in as_lazy(value).dtype)
    if (at := next(floats, None)) is None:
        return False
    with suppress(CheckpointError):
        other = forward_pass(model, [*inputs[:at], 0.5 - inputs[at], *inputs[at + 1 :]]).outputs
        return all(
            path in other and distances.relative_error(output, other[path]) <= tolerance
            for path, output in seen.outputs.items()
        )
    return False


def _is_hidden_fault(culprit: Culprit, pairs: Sequence[Pair], is_saturated: bool, tolerance: float) -> bool:
    """The outputs agree. A difference inside is harmless if later code makes up for it, as when a scale has moved."""
    last = next((pair for pair in reversed(pairs) if pair.has_inputs), None)
    is_made_up = last is not None and not (last.inputs_differ(tolerance) or last.outputs_differ(tolerance))
    is_builtin = culprit.is_within and culprit.pair.a[0].weight.layer is not None
    return culprit.cause == causes.TRANSPOSED or (not is_made_up and (is_saturated or is_builtin))


def _paired_outputs(a: Mapping[str, Array], b: Mapping[str, Array]) -> tuple[list[tuple[Array, Array]], list[str]]:
    """By name where both have the same ones, and otherwise in order. Also gives warnings."""
    if a.keys() == b.keys():
        return [(a[path], b[path]) for path in a], []
    pairs = list(zip(a.values(), b.values()))
    if len(a) == len(b):
        return pairs, []
    return pairs[:1], [f"One model has {len(a)} outputs and the other {len(b)}, so only the first was compared."]


def _about_settings(pairs: Sequence[Pair], first: Pass, second: Pass) -> Iterator[str]:
    places: dict[tuple[str, Any, Any], list[str]] = {}
    for pair in pairs:
        for name, values in pair.settings_that_differ().items():
            if name != "batch_first":  # the code around the layer may well make up for it
                places.setdefault((name, *values), []).append(pair.a[0].name)
    for (name, a, b), layers in places.items():
        start = "In training only: momentum, as torch counts it," if name == "momentum" else name
        yield f"{start} is {a} in the first model and {b} in the second, at {some(layers, 1)}."
    if None not in (first.dropouts, second.dropouts) and first.dropouts != second.dropouts:
        yield f"In training only: the dropout layers' rates are {first.dropouts} and {second.dropouts}."


def _about_coverage(pairs: Sequence[Pair], first: Pass, second: Pass, is_saturated: bool) -> Iterator[str]:
    """What this run could not have shown."""
    if not (first.shows_weights and second.shows_weights):
        yield "A callable hides its layers, so only the outputs were compared."
    else:
        used = {call for pair in pairs for call in pair.b}
        alone = [pair.a[0] for pair in pairs if not pair.b], [call for call in second.calls if call not in used]
        for which, calls in zip(("first", "second"), alone):
            if calls:
                yield f"The weights of {some((call.name for call in calls), 3)} are only in the {which} model."
        if used and not any(pair.has_inputs for pair in pairs):
            yield "One side hides its layers' values, so only the weights and the outputs were compared."
    calls = [pair.a[0] for pair in pairs if pair.b]
    if idle := [call.name for call in calls if not call.has_run]:
        yield f"{some(idle, 3)} did not run on this input, and so went untested."
    zeros = (call for call in calls if call.input is not None and call.input.dtype.kind == "f" and not call.input.any())
    if given_zeros := [call.name for call in zeros]:
        yield f"{some(given_zeros, 3)} got only zeros, which cannot show a wrong weight. Try a random input."
    if is_saturated:
        yield "An output is constant, a label or a nearly certain probability, which can hide a difference."
