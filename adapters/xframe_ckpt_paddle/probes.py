"""Running Paddle models for `verify`."""

from collections.abc import Callable, Mapping
from typing import Any

import paddle

_SETTINGS = {"epsilon": ("_epsilon", "epsilon", "eps", "variance_epsilon"), "padding_idx": ("_padding_idx",)}


class PaddleProbe:
    def no_grad(self) -> Any:
        return paddle.no_grad()

    def watch(self, layer: Any, callback: Callable[[Any, Any, Any], None]) -> Any:
        return layer.register_forward_post_hook(callback)

    def settings(self, layer: Any) -> Mapping[str, Any]:
        own = vars(layer)
        found = {
            name: own[spelling] for name, spellings in _SETTINGS.items() for spelling in spellings if spelling in own
        }
        if isinstance(own.get("_momentum"), float):
            found["momentum"] = round(1 - own["_momentum"], 9)  # Paddle's is the old value's share
        return {**found, "dropout": layer.p} if isinstance(layer, paddle.nn.Dropout) else found
