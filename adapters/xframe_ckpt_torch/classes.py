"""Building the transformers class that a config names, without memory, to ask how it stores its weights."""

import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from xframe_ckpt.adapter import Entry, LiveModel

# Through these, a config could have transformers fetch code or weights.
_UNSAFE = ("auto_map", "quantization_config", "use_pretrained_backbone", "use_timm_backbone", "backbone")


def describe(config: Mapping[str, Any], keys: Iterable[str]) -> tuple[str, dict[str, Entry]] | None:
    """The class's name, and its tensors for those of these saved keys that it has."""
    if (model := _build(config)) is None:
        return None
    live, prefix = LiveModel(model).parameters.entries, f"{model.base_model_prefix}."
    own = {**live, **{saved: live[key] for saved, key in _saved_names(model).items() if key in live}}
    found = {key: own.get(key) or own.get(prefix + key) or own.get(key.removeprefix(prefix)) for key in keys}
    return type(model).__name__, {key: entry for key, entry in found.items() if entry}


def _inert(config: Any) -> Any:
    if not isinstance(config, Mapping):
        return config
    unsafe = {name for name in config if name in _UNSAFE or name.startswith("_") or "implementation" in name}
    return {name: _inert(value) for name, value in config.items() if name not in unsafe}


def _build(config: Mapping[str, Any]) -> Any:
    """A config with code of its own may describe another class of the same name, so it gets none."""
    if "auto_map" in config or "backbone" in config or importlib.util.find_spec("transformers") is None:
        return None
    try:
        import transformers

        if config.get("architectures"):
            model_class = getattr(transformers, config["architectures"][0])
        else:  # the class without a head
            model_class = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config["model_type"]]]
        if not issubclass(model_class, transformers.PreTrainedModel):
            return None
        with torch.device("meta"):
            return model_class(model_class.config_class.from_dict(_inert(config)))
    except Exception:  # then the roles stay unknown, and the user hears of that
        return None


def _saved_names(model: Any) -> Mapping[str, str]:
    """transformers 5 renames many models' tensors as it saves. Gives the live key by the saved one."""
    state = model.state_dict()
    keys = {id(tensor): key for key, tensor in state.items()}
    try:
        from transformers.core_model_loading import revert_weight_conversion

        saved = revert_weight_conversion(model, state)
    except Exception:  # an older version, which renames nothing; or a conversion that needs values
        return {}
    return {name: keys[id(tensor)] for name, tensor in saved.items() if id(tensor) in keys}
