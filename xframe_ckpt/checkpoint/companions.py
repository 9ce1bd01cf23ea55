"""The tensors that belong with a weight: its bias, its weight norm's magnitude, and a quantized weight's scales.

Whatever cuts or reorders a weight does the same to its companions, or refuses.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from xframe_ckpt.checkpoint.entry import Entry, Quantized
from xframe_ckpt.checkpoint.keys import WEIGHT, parent
from xframe_ckpt.checkpoint.mapping import Checkpoint

# The key of weight norm's magnitude, by the key of its direction.
MAGNITUDES = {"weight_v": "weight_g", "parametrizations.weight.original1": "parametrizations.weight.original0"}

QUANTIZATION = "quantization_config"  # in a config, and among a record's sections
_CODES = re.compile(r"u?int(8|32)|float8.*|F[46].*")  # the dtypes in which quantized values are stored
_SCALE = re.compile(r"scal(e|ing)|zero|absmax|quant_(map|state)|\bSCB\b|g_idx|weight_(shape|format)")
_PACKED = re.compile(r"(qweight|weight_packed|quant_weight|proj_blocks)\Z")


class Companion(NamedTuple):
    key: str
    follows: tuple[int | None, ...]  # for each of its axes, the weight's axis that it runs along, if any


def bias_key(weight: str) -> str:
    """The key, or key pattern, of a weight's bias: "fc.bias", "in_proj_bias", or for "up_proj", "up_proj_bias"."""
    if not weight.endswith(".weight") and (found := WEIGHT.search(weight)):
        return weight[: found.start()] + "bias"
    return weight.removesuffix("weight") + "bias" if weight.endswith("weight") else weight + "_bias"


def companions(key: str, entries: Mapping[str, Entry], out_axis: int) -> Iterator[Companion]:
    """The bias and the magnitude of the weight `key`, where it has them."""
    weight = entries[key]
    if bias := entries.get(bias_key(key)):
        stack = range(len(weight.shape) - 2) if len(bias.shape) > 1 else ()
        yield Companion(bias_key(key), (*stack, out_axis))
    for direction, name in MAGNITUDES.items():
        if key.endswith(direction) and (magnitude := entries.get(other := key.removesuffix(direction) + name)):
            shape = magnitude.full_shape or magnitude.shape
            along = [axis if size > 1 else None for axis, size in enumerate(shape)]
            if len(shape) != len(weight.shape):  # Paddle's is flat, and does not say which axis it is for
                along = [out_axis if shape == (weight.shape[out_axis],) else None]
            elif len(magnitude.shape) == 1:
                along = [axis for axis in along if axis is not None]
            yield Companion(other, tuple(along))


def quantization_settings(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The `quantization_config`, from the file's xframe metadata or else from the model's config."""
    text = checkpoint.config.get("text_config")
    configs = checkpoint.config, text if isinstance(text, dict) else {}
    found = (checkpoint.sections.get(QUANTIZATION), *(config.get(QUANTIZATION) for config in configs))
    return next((settings for settings in found if isinstance(settings, dict) and settings), {})


def stated(settings: Mapping[str, Any], name: str) -> list[Any]:
    """A quantization setting's values. compressed-tensors has one for each group of layers."""
    groups = settings.get("config_groups")
    groups = groups.values() if isinstance(groups, dict) else ()
    parts = (group.get("weights") for group in groups if isinstance(group, dict))
    return [part[name] for part in (settings, *parts) if isinstance(part, dict) and part.get(name)]


def with_quantization(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """Set the `quantization_config`, or remove it if empty. The metadata gets it too: a single file has no config."""

    def changed(config: Mapping[str, Any], belongs_here: bool) -> dict[str, Any]:
        others = {name: value for name, value in config.items() if name != QUANTIZATION}
        return {**config, QUANTIZATION: settings} if settings and belongs_here else others

    config = changed(checkpoint.config, bool(checkpoint.config))
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = changed(text, QUANTIZATION in text)
    return replace(checkpoint, config=config, sections=changed(checkpoint.sections, True))


def is_opaque(key: str) -> bool:
    """bitsandbytes keeps some JSON in a tensor, whose length means nothing."""
    return ".quant_state." in key


def mark_quantized(checkpoint: Checkpoint) -> Checkpoint:
    """Mark each weight that is stored as codes, with the scales beside it, so that nothing changes one of them."""
    packed = {key.partition(".quant_state.")[0] for key in checkpoint if is_opaque(key)}  # in any dtype
    coded = set(filter(_CODES.fullmatch, {entry.tensor.dtype for entry in checkpoint.entries.values()}))
    codes = [k for k, e in checkpoint.entries.items() if k in packed or (e.tensor.dtype in coded and len(e.shape) > 1)]
    by_layer: dict[str, list[str]] = {}
    for key in checkpoint if codes else ():
        layer = layer_prefix(key)
        if _SCALE.search(key, len(layer)):
            by_layer.setdefault(layer, []).append(key)
    marked, has_settings = dict[str, Entry](), bool(quantization_settings(checkpoint))
    scaled_dtypes = {checkpoint[key].dtype for key in codes if layer_prefix(key) in by_layer}
    for key in codes:
        scales = by_layer.get(layer_prefix(key), [])
        is_weight = (
            re.search(r"weight|proj|blocks|W_q", key[len(layer_prefix(key)) :]) or "float8" in checkpoint[key].dtype
        )
        needs_scales = has_settings or _PACKED.search(key) or checkpoint[key].dtype in scaled_dtypes
        if is_weight and key not in scales and (scales or needs_scales):
            marked |= {
                name: replace(checkpoint.entries[name], quantized=Quantized(key, name == key))
                for name in (key, *scales)
            }
    return checkpoint.updated(marked) if marked else checkpoint


def layer_prefix(key: str) -> str:
    """bitsandbytes and quanto keep a weight's parts under its own key, as "fc.weight.absmax"."""
    return found[0] if (found := re.match(r"(.*[./])?(?=weight\.[^/]*\Z)", key, re.S)) else parent(key)


def check_replaced_whole(old: Checkpoint, new: Checkpoint) -> None:
    """New values for a quantized weight would be read with the old scales."""
    scales = {key: mark for key, entry in old.entries.items() if (mark := entry.quantized) and not mark.is_codes}
    for mark in {*scales.values()} - {scales[key] for key in scales if key in new}:
        if mark.weight in new and new[mark.weight].dtype != old.get(mark.weight, new[mark.weight]).dtype:
            raise mark._replace(obstacle="xframe_ckpt does not quantize").error("replaced by plain values")


def check_scales_kept(before: Checkpoint, after: Checkpoint) -> None:
    """Codes without their scales would pass for an ordinary weight."""
    had, has = ({entry.quantized for entry in side.entries.values()} for side in (before, after))
    for mark in filter(None, has):
        scales = mark._replace(is_codes=False)
        if mark.is_codes and scales in had and scales not in has:
            raise mark._replace(obstacle="its codes mean nothing alone").error("separated from its scales")
