"""What a PEFT adapter's adapter_config.json says."""

import re
from collections.abc import Mapping
from typing import Any

from xframe_ckpt.base import DiffError, SourceError
from xframe_ckpt.checkpoint import Checkpoint

_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "use_bdlora": "BD-LoRA",
    "layer_replication": "layer replication",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "trainable tokens",
}
# peft keeps gaining variants, so these two list what is known to be plain LoRA, and the rest is refused.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_PLAIN_FEATURES = re.compile(r"use_rslora|(runtime|megatron|eva|loftq|corda|astra|lora_ga)_config")
_FIELDS: dict[str, Any] = {
    "r": int,
    "lora_alpha": int | float,
    "rank_pattern": dict | None,
    "alpha_pattern": dict | None,
    "modules_to_save": list | None,
}
USE_PEFT = "Merge it with peft."


def config_of(adapter: Checkpoint) -> Mapping[str, Any]:
    """The adapter's config, if it is that of a plain LoRA and has the fields that merging needs."""
    config = adapter.origin.adapter_config or {}
    start = str(config.get("init_lora_weights")).lower()
    variants = [name for flag, name in _VARIANTS.items() if config.get(flag)]
    variants += [] if start in _PLAIN_STARTS else [f"{start} initialisation (it may change the base)"]
    variants += [str(config.get("peft_type"))] if config.get("peft_type") != "LORA" else []
    features = (name for name, value in config.items() if value and re.fullmatch(r"use_.*|.*_config", name))
    variants += [name for name in features if not _PLAIN_FEATURES.fullmatch(name)]
    if variants:
        raise DiffError(f"{adapter.label} uses {variants[0]}, which xframe_ckpt does not implement. {USE_PEFT}")
    for name, kind in _FIELDS.items():
        value = config.get(name)
        if not isinstance(value, kind) or (
            isinstance(value, dict) and not all(isinstance(n, int | float) for n in value.values())
        ):
            raise SourceError(f"The adapter_config.json of {adapter.label} has no usable {name}: it is {value!r:.80}.")
    return config


def is_a_copy(key: str, config: Mapping[str, Any]) -> bool:
    """peft trains a copy of each of its modules_to_save, which breaks a tie. Other whole tensors keep theirs."""
    names = () if config.get("ensure_weight_tying") else config.get("modules_to_save") or ()
    return any(f"{name}." in key for name in names)


def is_for_new_head(adapter: Checkpoint) -> bool:
    return (adapter.origin.adapter_config or {}).get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


def for_module(config: Mapping[str, Any], name: str, patterns: str, module: str) -> Any:
    try:
        matching = (
            value for text, value in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({text})", module)
        )
        return next(matching, config[name])
    except re.error as error:
        raise SourceError(f"Its {patterns} has a malformed pattern: {error}.") from error
