"""From a quantized weight's stored tensors to one lazy tensor of its real values."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from xframe_ckpt.base import count, some
from xframe_ckpt.checkpoint import IN_OUT, Checkpoint, Entry, Kind
from xframe_ckpt.checkpoint.companions import QUANTIZATION, layer_prefix, quantization_settings, with_quantization
from xframe_ckpt.checkpoint.entry import Quantized, QuantizedError
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.tensors import LazyTensor, dtypes, sums
from xframe_ckpt.tensors.dequantized import Dequantized
from xframe_ckpt.transforms.lazy_ops import transposed
from xframe_ckpt.transforms.quantization.schemes import FORMS
from xframe_ckpt.transforms.quantization.weight import Layer, MalformedError, UnsupportedError, Weight, scalar
from xframe_ckpt.transforms.roles import families

# The scales of a layer's inputs and outputs. They go with its weight, and mean nothing once that is dequantized.
_ACTIVATIONS = (
    "input_scale input_scale_ub input_zero_point input_global_scale activation_scale output_scale k_scale v_scale"
)
_CACHE_SCALE = re.compile(r"attn\.(k|v|q|kv|prob)_scale\Z")


class Stored(NamedTuple):
    """What `encoding` needs to know of a `Dequantized`."""

    weight: Weight
    entries: Mapping[str, Entry]  # as they were read, by template
    is_transposed: bool  # the unquantized weight is [in, out]


def decoded(checkpoint: Checkpoint) -> Checkpoint:
    """With each weight that we can decode as one tensor, under its plain key. Any other is marked with the reason."""
    marked = {key: entry.quantized for key, entry in checkpoint.entries.items() if entry.quantized}
    if not marked:
        return checkpoint
    by_layer: dict[str, list[str]] = {}
    for key in marked:
        by_layer.setdefault(layer_prefix(key), []).append(key)
    entries, found = dict(checkpoint.entries), dict[str, tuple[str, Entry]]()
    settings, known = quantization_settings(checkpoint), families.recognise(checkpoint)
    for keys in by_layer.values():
        try:
            codes = [key for key in keys if marked[key].is_codes]
            layers = {key: _read(checkpoint, key, settings, len(codes) < len(keys)) for key in codes}
            used = {name for layer, _ in layers.values() for name in layer.used.values()}
            if unexpected := [key for key in keys if key not in used]:
                raise UnsupportedError(f"xframe_ckpt does not know what {some(unexpected)} is for")
        except UnsupportedError as error:
            facts: dict[str, Any] = {"obstacle": str(error), "is_damaged": isinstance(error, MalformedError)}
            entries |= {key: entries[key].but(quantized=marked[key]._replace(**facts)) for key in keys}
            continue
        for key, (layer, weight) in layers.items():
            is_conv1d = any((role := each.role(layer.key)) and role.form == "in_out" for each in known[:1])
            found[key] = layer.key, _entry(layer, weight, checkpoint.entries[key], is_conv1d)
        for key in used - layers.keys():
            del entries[key]
    entries = dict(found.get(key, (key, entry)) for key, entry in entries.items())
    if not found:
        return checkpoint.with_entries(entries)
    # A recipe may replace the config, and the settings must outlast that.
    sections = {**checkpoint.sections, QUANTIZATION: settings}
    result = checkpoint.with_entries(entries, is_decoded=True, sections=sections)
    weights = (each.weight for _, entry in found.values() for each in stored_in(entry.tensor))
    if not settings and (blocks := {each.values.block[-2:] for each in weights if each.has_blocks}):
        return result.noting(
            f"No config gives the quantization's block size, so it was taken to be {some(map(list, blocks))}, which "
            "fits the scales."
        )
    return result


def decoded_for(checkpoint: Checkpoint, rules: RuleList) -> Checkpoint:
    """Rules see a quantized weight as one tensor, unless one of them is about its scales or its packed codes."""
    result = decoded(checkpoint)
    if result.is_decoded and rules:
        before, after = (rules.rename_keys(keys).matched for keys in (checkpoint, result))
        if any(stored and not real for stored, real in zip(before, after)):
            return checkpoint
    return result


def _read(checkpoint: Checkpoint, name: str, settings: Mapping[str, Any], has_scales: bool) -> tuple[Layer, Weight]:
    method = method_of(settings)
    if settings.get("transform_config") or settings.get("sparsity_config"):
        raise UnsupportedError(
            "its config has a transform_config or a sparsity_config, which xframe_ckpt does not support"
        )
    for form in (form for form in FORMS if not method or method in form.methods):
        ending = form.codes.partition("}")[2]
        key = name.removesuffix(ending) + ("weight" if form.codes.startswith("{layer}") else "")
        if name.endswith(ending) and (key == name or key not in checkpoint):
            layer = Layer(checkpoint, key, settings, has_scales)
            if weight := form.read(layer):
                names = (f"{{layer}}{leaf}" for leaf in _ACTIVATIONS.split())
                more = {name: scalar(layer, name, weight.values.ndim) for name in names if layer.has(name)}
                return layer, replace(weight, parts={**weight.parts, **more})
    raise UnsupportedError(_unknown(method))


def method_of(settings: Mapping[str, Any]) -> str:
    """A live model's config may spell it as an enum does."""
    return str(getattr(method := settings.get("quant_method") or "", "value", method)).lower()


def _unknown(method: str) -> str:
    return f"xframe_ckpt does not know {f'this form of the scheme {method!r}' if method else 'its scheme'}"


def _entry(layer: Layer, weight: Weight, codes: Entry, is_conv1d: bool) -> Entry:
    """A quantized Conv1D is a Linear, but its plain weight is [in, out]."""
    entries = {template: layer.checkpoint.entries[name] for template, name in layer.used.items()}
    is_transposed = weight.axes == IN_OUT or bool(weight.axes and is_conv1d)
    values = replace(weight.values, stored=Stored(weight, entries, is_transposed))
    sources = tuple(source for template, name in layer.used.items() for source in entries[template].sources or (name,))
    entry = codes.but(tensor=transposed(values) if is_transposed else values, quantized=None, name=None, tie=None)
    entry = entry.but(sources=sources)
    return (
        entry.with_axes(IN_OUT if is_transposed else weight.axes, Kind.LAYER, weight.scheme) if weight.axes else entry
    )


def stored_in(tensor: LazyTensor) -> list[Stored]:
    """The weights in an expression that are still quantized."""
    return [node.stored for node in tensor.nodes() if isinstance(node, Dequantized) and node.stored]


def quantized_keys(checkpoint: Checkpoint) -> dict[str, str]:
    """Those of a decoded checkpoint, each with its scheme."""
    items = checkpoint.items() if checkpoint.is_decoded else ()
    return {key: found[0].weight.scheme for key, tensor in items if (found := stored_in(tensor))}


def check_sound(checkpoint: Checkpoint) -> None:
    for entry in checkpoint.entries.values():
        if (mark := entry.quantized) and mark.is_damaged:
            raise QuantizedError(
                f"{mark.weight!r} of {checkpoint.label} is quantized, but {mark.obstacle}.", keys=[mark.weight]
            )


def dequantized(checkpoint: Checkpoint, keys: Collection[str] | None = None) -> Checkpoint:
    """A decoded checkpoint whose weights, or those in `keys`, are float32 and will not be stored quantized again."""
    schemes = {key: scheme for key, scheme in quantized_keys(checkpoint).items() if keys is None or key in keys}
    entries = {
        key: entry.replaced("dequantized", entry.tensor.computed_as("float32") or entry.tensor)
        if key in schemes
        else entry
        for key, entry in checkpoint.entries.items()
        if not (schemes and _CACHE_SCALE.search(key) and math.prod(entry.shape) == 1)
    }
    notes = [
        f"Dequantized {count(number, 'weight')} from {name}." for name, number in Counter(schemes.values()).items()
    ]
    result = checkpoint.with_entries(entries).noting(*notes)
    return without_settings(result) if keys is None and checkpoint.is_decoded else result


def without_settings(checkpoint: Checkpoint) -> Checkpoint:
    return replace(with_quantization(checkpoint, {}), is_decoded=False)


def check_all_decoded(checkpoint: Checkpoint, done: str) -> None:
    """A scheme that we do not know may have tensors that we do not even recognise as codes."""
    method = method_of(quantization_settings(checkpoint))
    marks = (entry.quantized for entry in checkpoint.entries.values())
    if mark := next(filter(None, marks), None):
        raise mark.error(done)
    if method and not any(method in form.methods for form in FORMS):
        raise Quantized(checkpoint.label, True, _unknown(method)).error(done)


def in_usual_dtype(checkpoint: Checkpoint) -> Checkpoint:
    """With its dequantized weights in the dtype that the config, or else the largest other tensor, has."""
    keys = {key for key, tensor in checkpoint.items() if any(isinstance(node, Dequantized) for node in tensor.nodes())}
    floats = (tensor for key, tensor in checkpoint.items() if key not in keys and dtypes.kind(tensor.dtype) == "float")
    largest = max(floats, key=lambda tensor: tensor.nbytes, default=None)
    stated = checkpoint.config.get("dtype"), checkpoint.config.get("torch_dtype"), largest and largest.dtype
    dtype = next((name for name in stated if name in ("float16", "bfloat16", "float32")), "float32")
    return checkpoint.updated(
        {key: checkpoint.entries[key].but(tensor=sums.rounded(checkpoint[key], dtype)) for key in keys}
    )
