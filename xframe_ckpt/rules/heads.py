"""Head counts, from a model's config.json or params.json."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "attention_heads", "encoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "n_kv_heads", "num_kv_heads", "num_query_groups")
_LANGUAGE_MODEL = ("text_config", "llm_config", "language_config")
_HEAD_SIZE = ("head_dim", "d_kv", "kv_channels")
LINEAR_ATTENTION = "linear_attn"
_MOST_DEPTH = 2  # a tower inside one of a model's models
_WIDTH = ("hidden_size", "dim", "n_embd", "d_model")


class Heads(NamedTuple):
    heads: int | None
    kv_heads: int | None
    size: int | None


def number(config: Mapping[str, Any], names: tuple[str, ...]) -> int | None:
    """The first positive whole number under any of `names`, at the top or in the config's language model."""
    parts = [config, *(part for name in _LANGUAGE_MODEL if isinstance(part := config.get(name), dict))]
    spelled = (str(part.get(name)) for part in parts for name in names)
    return next((int(float(text)) for text in spelled if re.fullmatch(r"[1-9][0-9]{0,8}(\.0)?", text)), None)


def width(config: Mapping[str, Any]) -> int | None:
    return number(config, _WIDTH)


def has_parts(config: Mapping[str, Any]) -> bool:
    return bool(_parts(config).keys() - {LINEAR_ATTENTION})


def _parts(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The towers, encoders and decoders that have head counts of their own, by the words that their keys hold."""
    parts: dict[str, Mapping[str, Any]] = {
        name.removesuffix("_config"): part
        for name, part in config.items()
        if isinstance(part, dict) and name not in _LANGUAGE_MODEL and (part.get("model_type") or number(part, _HEADS))
    }
    if heads := number(config, ("linear_num_key_heads",)):  # each has one value head or several
        parts[LINEAR_ATTENTION] = {"num_attention_heads": heads}
    for side in ("encoder", "decoder"):
        if heads := number(config, (f"{side}_attention_heads", f"{side}_num_attention_heads")):
            kv_heads = number(config, (f"{side}_num_key_value_heads", *_KV_HEADS))
            shared = {name: value for name, value in config.items() if not name.startswith(("encoder", "decoder"))}
            parts.setdefault(side, {**shared, "num_attention_heads": heads, "num_key_value_heads": kv_heads})
    return parts | ({"visual": parts["vision"]} if "vision" in parts else {})


def from_config(config: Mapping[str, Any], key: str = "") -> Heads:
    """For the part of the model that `key` is in; by default, its language model."""
    words = re.sub(r"[./]", "_", f"_{key}_")
    for _ in range(_MOST_DEPTH if key else 0):
        parts = _parts(config)
        if name := min((name for name in parts if f"_{name}_" in words), key=words.index, default=None):
            config, words = parts[name], words.partition(f"_{name}")[2]
    heads, hidden = number(config, _HEADS), width(config)
    multi_query = config.get("multi_query") is True and not config.get("new_decoder_architecture")
    kv_heads = 1 if multi_query else number(config, _KV_HEADS) or heads
    return Heads(heads, kv_heads, number(config, _HEAD_SIZE) or (hidden // heads if heads and hidden else None))
