"""One forward pass of a model, with what went into and came out of each layer that has weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np

from xframe_ckpt.base import CheckpointError
from xframe_ckpt.checkpoint import IN_OUT, Entry, tree
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.tensors import LAZY, Array, as_lazy, dtypes, executor, find_backend

_DEEPEST_OUTPUT = 4


@dataclass(eq=False)
class Call:
    """A layer's first call."""

    name: str
    weight: Entry
    settings: Mapping[str, Any]
    mark: tuple[int, int]  # the same for any order of the weight's values, and the sum of its parts' marks
    input: Array | None
    output: Array | None

    def matrix(self) -> Array:
        """The weight, as [out, in] if it is a linear one."""
        values = LAZY.cast(self.weight.tensor, "float32").numpy()
        return values.T if self.weight.axes == IN_OUT else values


@dataclass
class Pass:
    calls: list[Call]
    outputs: dict[str, Array]  # by their paths in what the model returned
    dropouts: list[float]


def _mark(entry: Entry) -> tuple[int, int]:
    total = size = 0
    for (values,) in executor.stream(LAZY.cast(entry.tensor, "float32")):
        total, size = total + int(values.view(np.uint32).sum(dtype=np.uint64)), size + values.size
    return size, total


def _copy(tensor: Any) -> Array:
    """A later layer may overwrite the tensor itself."""
    lazy = as_lazy(tensor)
    return (LAZY.cast(lazy, "float32") if dtypes.itemsize(lazy.dtype) < 4 else lazy).numpy()


def _first_tensor(value: Any) -> Array | None:
    with suppress(RuntimeError, CheckpointError):  # a nested or sparse one says nothing here
        return next((_copy(node) for _, node in tree.walk(value, most_depth=3) if find_backend(node)), None)
    return None


def _outputs(value: Any, path: str) -> Iterator[tuple[str, Array]]:
    if find_backend(value):
        yield path, _copy(value)
    elif isinstance(value, float):
        yield path, np.array(value)
    elif path.count("/") < _DEEPEST_OUTPUT:
        is_record = is_dataclass(value) and not isinstance(value, Mapping)
        for name, child in (
            [(f.name, getattr(value, f.name)) for f in fields(value)] if is_record else tree.children(value)
        ):
            yield from _outputs(child, f"{path}/{name}")


def forward_pass(model: Any, inputs: Sequence[Any]) -> Pass:
    """In eval mode and without gradients. The model is left as it was."""
    live = LiveModel(model)
    adapter, layers = live.adapter, dict(live.adapter.layers(model))
    if (probe := adapter.probe) is None:
        raise adapter.lacks("run a model")
    weights: dict[str, Entry] = {}
    for key, entry in live.parameters.entries.items():
        prefix = key[: key.rfind(".") + 1].removesuffix("parametrizations.weight.")
        if dtypes.kind(entry.tensor.dtype) == "float" and (prefix not in weights or key.endswith("weight")):
            weights[prefix] = entry
    calls: dict[str, Call] = {}

    def seen(prefix: str, layer: Any, arguments: Any, output: Any) -> None:
        if prefix not in calls:
            settings, weight = probe.settings(layer), weights[prefix]
            calls[prefix] = Call(
                prefix[:-1] or "(the model)",
                weight,
                settings,
                _mark(weight),
                _first_tensor(arguments),
                _first_tensor(output),
            )

    device = next((adapter.device(member.tensor) for member in live.members.values()), "cpu")
    arguments = tree.mapped(
        list(inputs), lambda value: as_lazy(value).to(adapter.name, device) if find_backend(value) else value
    )
    with ExitStack() as stack:
        for layer in (model, *layers.values()):
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = False
        for prefix in weights.keys() & layers.keys():
            if handle := probe.watch(layers[prefix], partial(seen, prefix)):
                stack.callback(handle.remove)
        stack.enter_context(probe.no_grad())
        try:
            outputs = dict(_outputs(model(*arguments), ""))
        except Exception as error:  # the model's own code
            raise CheckpointError(
                f"The forward pass of {live.parameters.label} failed: {type(error).__name__}: {error}"
            ) from error
    if not outputs:
        raise CheckpointError(f"The forward pass of {live.parameters.label} gave no tensor to compare.")
    rates = (probe.settings(layer).get("dropout") for layer in layers.values())
    return Pass(list(calls.values()), outputs, sorted({rate for rate in rates if rate}))
