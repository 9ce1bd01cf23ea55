"""Building the class that a config names, without memory, to ask how it stores its weights."""

import copy
import importlib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from xframe_ckpt.adapter import Entry, LiveModel, ModelClass

# Through these, a config could have a library fetch code or weights, or read a file.
_UNSAFE = ("auto_map", "quantization_config", "use_pretrained_backbone", "use_timm_backbone", "backbone")
_UNSAFE_WORDS = ("implementation", "pretrained", "checkpoint_path", "cache_dir")
_TIE_FLAG = "tie_word_embeddings"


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


def model_class(config: Mapping[str, Any]) -> ModelClass | None:
    try:
        with torch.device("meta"):
            model = _build(copy.deepcopy(config))
        return ModelClass(LiveModel(model).parameters, _when_untied(model, config))
    except Exception:  # as in `describe`
        return None


def _when_untied(model: Any, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """A config's class may derive other settings from the flag, and a forward pass may read it."""
    before, after = (
        model.config_class.from_dict(copy.deepcopy(_without_unsafe_settings(each))).to_dict()
        for each in (config, {**config, _TIE_FLAG: False})
    )
    classes = (each for each in vars(inspect.getmodule(model)).values() if isinstance(each, type))
    forwards = map(inspect.unwrap, filter(inspect.isfunction, (vars(each).get("forward") for each in classes)))
    if before.get(_TIE_FLAG) != after.get(_TIE_FLAG) and any(_TIE_FLAG in each.__code__.co_names for each in forwards):
        return None
    return {name: value for name, value in before.items() if after.get(name) != value and not isinstance(value, dict)}


def _without_unsafe_settings(config: Any) -> Any:
    if not isinstance(config, Mapping):
        return config
    return {
        name: _without_unsafe_settings(value)
        for name, value in config.items()
        if not (name in _UNSAFE or name.startswith("_") or any(word in name for word in _UNSAFE_WORDS))
    }


def _build(config: Mapping[str, Any]) -> Any:
    if "auto_map" in config or "backbone" in config:
        raise ValueError("the config has custom code, which may define another class of the same name")
    if "_class_name" in config:
        diffusers = importlib.import_module("diffusers")
        return _subclass(getattr(diffusers, config["_class_name"]), diffusers.ModelMixin).from_config(
            _without_unsafe_settings(config)
        )
    if "model_type" not in config and "architectures" not in config:
        timm = importlib.import_module("timm")
        options = {"num_classes": config.get("num_classes"), **_without_unsafe_settings(config.get("model_args", {}))}
        return timm.model_entrypoint(config["architecture"])(**{k: v for k, v in options.items() if v is not None})
    transformers = importlib.import_module("transformers")
    if config.get("architectures"):
        model_class = _subclass(getattr(transformers, config["architectures"][0]), transformers.PreTrainedModel)
    else:  # the class without a head
        model_class = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config["model_type"]]]
    return model_class(model_class.config_class.from_dict(_without_unsafe_settings(config)))


def _subclass(found: Any, base: type) -> Any:
    if not issubclass(found, base):
        raise TypeError(f"{found} is not a model class")
    return found
