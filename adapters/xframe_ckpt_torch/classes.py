"""Building the class that a config names, without memory, to ask how it stores its weights."""

import importlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from xframe_ckpt.adapter import Entry, LiveModel

# Through these, a config could have a library fetch code or weights, or read a file.
_UNSAFE = ("auto_map", "quantization_config", "use_pretrained_backbone", "use_timm_backbone", "backbone")
_UNSAFE_WORDS = ("implementation", "pretrained", "checkpoint_path", "cache_dir")


def describe(config: Mapping[str, Any], keys: Iterable[str]) -> tuple[str, dict[str, Entry]] | None:
    """The class's name, and its tensors for those of these saved keys that it has, in its own order."""
    try:
        with torch.device("meta"):
            model = _build(config)
        own = LiveModel(model).parameters
        saved = own.libraries[""].on_save(own.entries) if "" in own.libraries else {}
    except Exception:  # the library is absent, or refuses the config; the user hears that the roles are unknown
        return None
    saved = {key: entry for key, entry in saved.items() if entry.axes or not entry.history}  # or the axes were lost
    known, prefix = {**saved, **own.entries}, f"{getattr(model, 'base_model_prefix', '')}."
    found = {key: known.get(key) or known.get(prefix + key) or known.get(key.removeprefix(prefix)) for key in keys}
    places = {key: at for at, key in enumerate(own)}
    in_order = sorted(found, key=lambda key: places.get(key, -1))
    return type(model).__name__, {key: entry for key in in_order if (entry := found[key])}


def _inert(config: Any) -> Any:
    if not isinstance(config, Mapping):
        return config
    return {
        name: _inert(value)
        for name, value in config.items()
        if not (name in _UNSAFE or name.startswith("_") or any(word in name for word in _UNSAFE_WORDS))
    }


def _build(config: Mapping[str, Any]) -> Any:
    if "auto_map" in config or "backbone" in config:
        raise ValueError("code of its own may describe another class of the same name")
    if "_class_name" in config:
        diffusers = importlib.import_module("diffusers")
        return _subclass(getattr(diffusers, config["_class_name"]), diffusers.ModelMixin).from_config(_inert(config))
    if "model_type" not in config and "architectures" not in config:
        timm = importlib.import_module("timm")
        options = {"num_classes": config.get("num_classes"), **_inert(config.get("model_args", {}))}
        return timm.model_entrypoint(config["architecture"])(**{k: v for k, v in options.items() if v is not None})
    transformers = importlib.import_module("transformers")
    if config.get("architectures"):
        model_class = _subclass(getattr(transformers, config["architectures"][0]), transformers.PreTrainedModel)
    else:  # the class without a head
        model_class = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config["model_type"]]]
    return model_class(model_class.config_class.from_dict(_inert(config)))


def _subclass(found: Any, base: type) -> Any:
    if not issubclass(found, base):
        raise TypeError(f"{found} is no model")
    return found
