"""One forward pass of a model, with what went into and came out of each layer that has weights."""

import copy
import importlib.util
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from xframe_ckpt.api.sources import open_source
from xframe_ckpt.base import CheckpointError, SourceError, a_type
from xframe_ckpt.checkpoint import IN_OUT, Checkpoint, Entry, Format, parent, tree
from xframe_ckpt.formats import paddle_program
from xframe_ckpt.models.adapter import adapter_named, find_adapter
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.tensors import LAZY, Array, LazyTensor, as_lazy, dtypes, executor, find_backend

_DEEPEST_OUTPUT = 4
_OF_ATTENTION = ("heads", "batch_first")  # settings that hold for an attention layer's projections too


@dataclass(eq=False)
class Call:
    """A layer's first call. The input and the output are None where they could not be seen."""

    name: str
    weight: Entry
    settings: Mapping[str, Any]
    checksum: tuple[int, int]  # the same in any order of the values; a fused weight's is the sum of its parts'
    input: Array | None
    output: Array | None

    has_run: bool = True

    def matrix(self) -> Array:
        """The weight, as [out, in] if it is a linear one."""
        values = LAZY.cast(self.weight.tensor, "float32").numpy()
        return values.T if self.weight.axes == IN_OUT else values


@dataclass
class Pass:
    calls: list[Call]  # in the order in which they ended, and then those that did not run
    outputs: dict[str, Array]  # by their paths in what the model returned
    dropouts: list[float] | None = None
    shows_weights: bool = True


def _checksum(entry: Entry) -> tuple[int, int]:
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
    elif isinstance(value, float | int | str):
        yield path, np.array(value)
    elif path.count("/") < _DEEPEST_OUTPUT:
        is_record = is_dataclass(value) and not isinstance(value, Mapping)
        for name, child in (
            [(f.name, getattr(value, f.name)) for f in fields(value)] if is_record else tree.children(value)
        ):
            yield from _outputs(child, f"{path}/{name}")


def forward_pass(side: Any, inputs: Sequence[Any]) -> Pass:
    """Of a model, a Paddle inference export's path or any callable."""
    if find_adapter(side):
        return _of_model(side, inputs)
    if isinstance(side, str | os.PathLike):
        has_suffix = os.path.isfile(f"{side}.pdiparams")  # which comes before a .pdparams here
        return _of_export(open_source(f"{side}.pdiparams" if has_suffix else side), inputs)
    if not callable(side):
        raise CheckpointError(f"verify takes a model, a callable or an inference export's path, not {a_type(side)}.")
    return Pass(
        [], _run(getattr(side, "__name__", "the callable"), partial(side, *copy.deepcopy(inputs))), shows_weights=False
    )


def _run(label: str, forward: Callable[[], Any]) -> dict[str, Array]:
    try:
        outputs = dict(_outputs(forward(), ""))
    except Exception as error:  # the model's own code
        raise CheckpointError(f"The forward pass of {label} failed: {type(error).__name__}: {error}") from error
    if not outputs:
        raise CheckpointError(f"The forward pass of {label} gave no tensor to compare.")
    return outputs


def _for_model(value: Any, weights: Checkpoint) -> LazyTensor:
    """numpy makes float64 unless it is told not to, and few models take that."""
    floats = Counter(tensor.dtype for tensor in weights.values() if dtypes.kind(tensor.dtype) == "float")
    tensor = as_lazy(value)
    return LAZY.cast(tensor, floats.most_common(1)[0][0]) if tensor.dtype == "float64" and floats else tensor


def _weights(checkpoint: Checkpoint) -> dict[str, Entry]:
    """One tensor that stands for each layer, by the layer's prefix."""
    found: dict[str, Entry] = {}
    for key, entry in checkpoint.entries.items():
        prefix = key[: key.rfind(".") + 1].removesuffix("parametrizations.weight.")
        is_weight = key.endswith(("weight", ".scale"))
        if dtypes.kind(entry.tensor.dtype) == "float" and (prefix not in found or is_weight):
            found[prefix] = entry
    return found


def _of_export(export: Checkpoint, inputs: Sequence[Any]) -> Pass:
    """The predictor shows no layer's values, but the weights can still be paired."""
    program = paddle_program.path_beside(export.files[0]) if export.origin.format is Format.PADDLE_INFERENCE else None
    if program is None:
        raise SourceError(
            f"{export.label} holds only weights. verify needs an export with its program, "
            "or a model (package.module:factory, on the command line)."
        )
    if not isinstance(program, Path):
        raise SourceError(f"Paddle's predictor runs only local files. Download {export.label} first.")
    if importlib.util.find_spec("paddle") is None or (probe := adapter_named("paddle").probe) is None:
        raise CheckpointError(f"Running {export.label} needs Paddle: pip install paddlepaddle")
    arrays = [_for_model(value, export).numpy() for value in inputs]
    outputs = _run(export.label, partial(probe.run_export, str(program), str(export.files[0]), arrays))
    keys = (layer.get("weight") or next(iter(layer.values())) for layer in export.origin.unnamed_layers)
    weights = {key: export.entries[key] for key in keys} or {p[:-1]: entry for p, entry in _weights(export).items()}
    floats = {name: entry for name, entry in weights.items() if dtypes.kind(entry.tensor.dtype) == "float"}
    return Pass([Call(name, entry, {}, _checksum(entry), None, None) for name, entry in floats.items()], outputs)


def _of_model(model: Any, inputs: Sequence[Any]) -> Pass:
    """In eval mode and without gradients. The model is left as it was."""
    live = LiveModel(model)
    adapter, layers, weights = live.adapter, dict(live.adapter.layers(model)), _weights(live.parameters)
    if (probe := adapter.probe) is None:
        raise adapter.lacks("run a model")
    calls: dict[str, Call] = {}

    def seen(prefix: str, layer: Any, arguments: Any, output: Any, has_run: bool = True) -> None:
        if prefix in calls:
            return
        around = probe.settings(layers.get(parent(prefix[:-1]), layer))
        settings = {name: around[name] for name in _OF_ATTENTION if name in around} | dict(probe.settings(layer))
        values = _first_tensor(arguments), _first_tensor(output)
        calls[prefix] = Call(
            prefix[:-1] or "(the model)", weights[prefix], settings, _checksum(weights[prefix]), *values, has_run
        )
        if "heads" in settings and (last := f"{prefix}out_proj.") in weights:  # torch uses it without calling it
            seen(last, layers[last], None, output, has_run)

    device = next((adapter.device(member.tensor) for member in live.members.values()), "cpu")
    arguments = tree.mapped(
        list(inputs),
        lambda value: _for_model(value, live.parameters).to(adapter.name, device) if find_backend(value) else value,
    )
    with ExitStack() as stack:
        for layer in layers.values():
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = False
        watched = {p: probe.watch(layers[p], partial(seen, p)) for p in weights if p in layers}
        for handle in filter(None, watched.values()):
            stack.callback(handle.remove)
        stack.enter_context(probe.no_grad())
        outputs = _run(live.parameters.label, partial(layers[""], *arguments))
    used = {tensor for key, tensor in live.parameters.items() if parent(key) in calls}
    for prefix in (prefix for prefix in watched if weights[prefix].tensor not in used):
        seen(prefix, layers[prefix], None, None, has_run=not watched[prefix])  # a scripted layer takes no hook
    rates = (probe.settings(layer).get("dropout") for layer in layers.values())
    return Pass(list(calls.values()), outputs, sorted({rate for rate in rates if rate}))
