"""Running torch models for `verify`, and building transformers' classes to ask them for roles."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import torch

_SETTINGS = {"epsilon": ("eps", "variance_epsilon"), "padding_idx": ("padding_idx",), "momentum": ("momentum",)}
# Through these, a config could have transformers fetch code or weights.
_UNSAFE = ("_", "auto_map", "quantization_config", "use_pretrained_backbone", "use_timm_backbone", "backbone")


def _inert(config: Any) -> Any:
    if not isinstance(config, Mapping):
        return config
    unsafe = {name for name in config if name in _UNSAFE or name.startswith("_") or "implementation" in name}
    return {name: _inert(value) for name, value in config.items() if name not in unsafe}


class TorchProbe:
    def no_grad(self) -> Any:
        return torch.no_grad()

    def watch(self, layer: Any, callback: Callable[[Any, Any, Any], None]) -> Any:
        return None if isinstance(layer, torch.jit.ScriptModule) else layer.register_forward_hook(callback)

    def settings(self, layer: Any) -> Mapping[str, Any]:
        own = vars(layer)
        found = {
            name: own[spelling] for name, spellings in _SETTINGS.items() for spelling in spellings if spelling in own
        }
        return {**found, "dropout": layer.p} if isinstance(layer, torch.nn.Dropout) else found

    def model_for(self, config: Mapping[str, Any]) -> Any:
        """A config with code of its own may describe another class of the same name, so it gets none."""
        if "auto_map" in config or "backbone" in config or importlib.util.find_spec("transformers") is None:
            return None
        try:
            import transformers

            model_class = getattr(transformers, config["architectures"][0])
            if not issubclass(model_class, transformers.PreTrainedModel):
                return None
            with torch.device("meta"):
                return model_class(model_class.config_class.from_dict(_inert(config)))
        except Exception:  # then the matrices stay unsettled, and the user hears of that
            return None

    def saved_names(self, model: Any) -> Mapping[str, str]:
        """transformers 5 renames many models' tensors as it saves. What it also splits or joins is no longer one."""
        state = model.state_dict()
        keys = {id(tensor): key for key, tensor in state.items()}
        try:
            from transformers.core_model_loading import revert_weight_conversion

            saved = revert_weight_conversion(model, state)
        except Exception:  # an older version, which renames nothing; or a conversion that needs values
            return {}
        return {name: keys[id(tensor)] for name, tensor in saved.items() if id(tensor) in keys}
