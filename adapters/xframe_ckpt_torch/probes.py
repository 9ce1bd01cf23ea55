"""Running torch models for `verify`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_SETTINGS = {"epsilon": ("eps", "variance_epsilon"), "padding_idx": ("padding_idx",), "momentum": ("momentum",)}


class TorchProbe:
    def no_grad(self) -> Any:
        return torch.no_grad()

    def watch(self, layer: Any, callback: Callable[[Any, Any, Any], None]) -> Any:
        return None if isinstance(layer, torch.jit.ScriptModule) else layer.register_forward_hook(callback)

    def run_export(self, program: str, weights: str, inputs: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def settings(self, layer: Any) -> Mapping[str, Any]:
        own = vars(layer)
        found = {
            name: own[spelling] for name, spellings in _SETTINGS.items() for spelling in spellings if spelling in own
        }
        if isinstance(layer, torch.nn.MultiheadAttention):
            found |= {"heads": layer.num_heads, "batch_first": layer.batch_first}
        if isinstance(layer, torch.nn.RNNBase):
            found["batch_first"] = layer.batch_first
        return {**found, "dropout": layer.p} if isinstance(layer, torch.nn.Dropout) else found
