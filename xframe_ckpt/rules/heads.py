"""Head counts, from a model's config.json or params.json."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "encoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "n_kv_heads", "num_kv_heads")
_HEAD_SIZE = ("head_dim", "d_kv")
_WIDTH = ("hidden_size", "dim", "n_embd", "d_model")


class Heads(NamedTuple):
    heads: int | None
    kv_heads: int | None
    size: int | None


def number(config: Mapping[str, Any], names: tuple[str, ...]) -> int | None:
    """The first positive whole number under any of `names`, at the top or in the config's language model."""
    text = config.get("text_config")
    parts = (config, text) if isinstance(text, dict) else (config,)
    spelled = (str(part.get(name)) for part in parts for name in names)
    return next((int(float(text)) for text in spelled if re.fullmatch(r"[1-9][0-9]{0,8}(\.0)?", text)), None)


def width(config: Mapping[str, Any]) -> int | None:
    return number(config, _WIDTH)


def has_parts(config: Mapping[str, Any]) -> bool:
    return bool(_parts(config))


def _parts(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The towers, encoders and decoders that have head counts of their own, by a word that their keys hold."""
    parts: dict[str, Mapping[str, Any]] = {
        name.removesuffix("_config"): part
        for name, part in config.items()
        if isinstance(part, dict) and name != "text_config" and number(part, _HEADS)
    }
    for side in ("encoder", "decoder"):
        if heads := number(config, (f"{side}_attention_heads",)):
            parts[side] = {**config, "num_attention_heads": heads}
    return parts | ({"visual": parts["vision"]} if "vision" in parts else {})


def from_config(config: Mapping[str, Any], key: str = "") -> Heads:
    """For the part of the model that `key` is in; by default, its language model."""
    if key and (parts := _parts(config)):
        config = next((parts[word] for word in re.split(r"[./_]", key) if word in parts), config)
    heads, hidden = number(config, _HEADS), width(config)
    multi_query = config.get("multi_query") is True and not config.get("new_decoder_architecture")
    kv_heads = 1 if multi_query else number(config, _KV_HEADS) or heads
    return Heads(heads, kv_heads, number(config, _HEAD_SIZE) or (hidden // heads if heads and hidden else None))
