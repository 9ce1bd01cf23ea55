"""What peft's adapter_config.json, or the lora_config.json of Paddle's libraries, says."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from xframe_ckpt.base import DiffError, SourceError
from xframe_ckpt.checkpoint import Checkpoint

CONFIG_NAMES = {"torch": "adapter_config.json", "paddle": "lora_config.json"}
USE_ITS_LIBRARY = "Merge it with the library that trained it."
NEW_HEADS = {  # by peft's task_type: how the name of transformers' class ends
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}

_VARIANTS = {
    "use_qalora": "QALoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "use_bdlora": "BD-LoRA",
    "layer_replication": "layer replication",
    "pissa": "PiSSA (pissa)",
    "loraga": "LoRA-GA (loraga)",
    "do_qat": "quantization-aware training (do_qat)",
    "enable_lora_list": "LoRA on parts of a fused layer (enable_lora_list)",
    "lora_use_mixer": "MoSLoRA (lora_use_mixer)",
    "nola": "NOLA (nola)",
    "lorapro": "LoRA-Pro (lorapro)",
}
# The libraries keep gaining variants, so these two list what is implemented, and the rest is refused.
_KNOWN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_KNOWN_FEATURES = re.compile(r"use_(rslora|dora|quick_lora)|(runtime|megatron|eva|loftq|corda|astra|lora_ga)_config")
_FIELDS: dict[str, Any] = {
    "r": int,
    "lora_alpha": int | float,
    "rank_pattern": dict | None,
    "alpha_pattern": dict | None,
    "modules_to_save": list | None,
    "target_parameters": list | None,
    "trainable_token_indices": list | dict | None,
}


class _Patterns:
    """peft's regular expressions for how a layer's name ends. There may be one for each layer, so names are indexed."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._items = list(values.items())
        self._names: dict[str, list[int]] = {}
        self._others: list[int] = []
        for at, text in enumerate(values):
            is_name = re.fullmatch(r"[\w.]+", text)
            (self._names.setdefault(_unmarked(text), []) if is_name else self._others).append(at)

    def first(self, name: str, default: Any) -> Any:
        starts = [0, *(at + 1 for at, char in enumerate(name) if char == ".")]
        named = (at for start in starts for at in self._names.get(_unmarked(name[start:]), ()))
        for text, value in (self._items[at] for at in sorted([*named, *self._others])):
            if re.fullmatch(rf"(.*\.)?({text})", name):
                return value
        return default


def _unmarked(name: str) -> str:
    """A pattern's dot also matches an underscore."""
    return name.replace("_", ".")


@dataclass(frozen=True)
class Settings:
    config: Mapping[str, Any]
    is_paddle: bool

    @classmethod
    def of(cls, adapter: Checkpoint) -> "Settings":
        """Refuses the variants that are not implemented, and a config that lacks what merging needs."""
        settings = cls(config := adapter.origin.adapter_config or {}, adapter.layout == "paddle")
        if variants := settings._variants():
            raise DiffError(
                f"{adapter.label} uses {variants[0]}, which xframe_ckpt does not implement. {USE_ITS_LIBRARY}"
            )
        for name, kind in _FIELDS.items():
            value = config.get(name)
            numbers = [*value.values()] if isinstance(value, dict) and name.endswith("pattern") else []
            numbers = [value] if name in ("r", "lora_alpha") else numbers
            if not isinstance(value, kind) or not all(isinstance(n, int | float) and abs(n) < 1e30 for n in numbers):
                file = CONFIG_NAMES[adapter.layout or "torch"]
                raise SourceError(f"The {file} of {adapter.label} has no usable {name}: it is {value!r:.80}.")
        return settings

    def _variants(self) -> list[str]:
        config, start = self.config, str(self.config.get("init_lora_weights")).lower()
        found = [name for flag, name in _VARIANTS.items() if config.get(flag)]
        found += [] if start in _KNOWN_STARTS else [f"{start} initialisation (it may change the base)"]
        method = config.get("peft_type")
        found += [] if self.is_paddle or method == "LORA" else [f"the peft_type {method!r}"]
        for name in ("tensor_parallel_degree", "tensor_model_parallel_size"):
            found += [] if config.get(name) in (None, -1, 0, 1) else [f"tensor parallelism ({name})"]
        features = (name for name, value in config.items() if value and re.fullmatch(r"use_.*|.*_config", name))
        return found + [name for name in features if not _KNOWN_FEATURES.fullmatch(name)]

    @property
    def is_rslora(self) -> bool:
        return bool(self.config.get("rslora" if self.is_paddle else "use_rslora"))

    @property
    def new_head(self) -> str | None:
        return NEW_HEADS.get(str(self.config.get("task_type")))

    def rank(self, name: str) -> Any:
        return self._for_layer("r", "rank_pattern", name)

    def alpha(self, name: str) -> Any:
        return self._for_layer("lora_alpha", "alpha_pattern", name)

    def scaling(self, name: str) -> float:
        if (rank := self.rank(name)) <= 0:
            raise SourceError(f"The adapter's config gives {name!r} the rank {rank}, which must be positive.")
        return float(self.alpha(name) / (math.sqrt(rank) if self.is_rslora else rank))

    def _for_layer(self, field: str, patterns: str, name: str) -> Any:
        try:
            return self._patterns[patterns].first(name, self.config[field])
        except re.error as error:
            raise SourceError(f"The adapter's {patterns} has a malformed pattern: {error}.") from error

    @cached_property
    def _patterns(self) -> dict[str, _Patterns]:
        return {name: _Patterns(self.config.get(name) or {}) for name in ("rank_pattern", "alpha_pattern")}

    def is_a_copy(self, key: str) -> bool:
        """peft trains a copy of each of its modules_to_save, which breaks a tie. Other whole tensors keep theirs."""
        return any(f"{name}." in key for name in self.config.get("modules_to_save") or ())

    def parameters(self, module: str) -> list[str]:
        """The keys that `target_parameters` would name in this module, if it has them."""
        targets = map(str, self.config.get("target_parameters") or ())
        keys = ((f"{module}.{target.rpartition('.')[2]}", target) for target in targets)
        return list(dict.fromkeys(key for key, target in keys if f".{key}".endswith(f".{target}")))

    def token_indices(self, module: str) -> list[int]:
        found = self.config.get("trainable_token_indices")
        if isinstance(found, dict):
            # A layer that the dict does not name is tied to the embedding, and has its rows.
            lists = [rows for name, rows in found.items() if module.endswith(name)][:1] or list(found.values())
            found = lists[0] if lists and lists.count(lists[0]) == len(lists) else None
        if not (isinstance(found, list) and all(isinstance(row, int) and row >= 0 for row in found)):
            raise SourceError(
                f"The adapter's trainable_token_indices do not say which rows of {module!r} were trained."
            )
        return found
