"""Running Paddle models for `verify`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

_SETTINGS = {"epsilon": ("_epsilon", "epsilon", "eps", "variance_epsilon"), "padding_idx": ("_padding_idx",)}


class PaddleProbe:
    def no_grad(self) -> Any:
        return paddle.no_grad()

    def watch(self, layer: Any, callback: Callable[[Any, Any, Any], None]) -> Any:
        return layer.register_forward_post_hook(callback)

    def run_export(self, program: str, weights: str, inputs: Sequence[Any]) -> list[Any]:
        config = paddle.inference.Config(program, weights)
        config.disable_glog_info()
        config.disable_gpu()
        config.disable_mkldnn()
        config.switch_ir_optim(False)  # which would fuse layers, and round differently
        predictor = paddle.inference.create_predictor(config)
        if len(names := predictor.get_input_names()) != len(inputs):
            raise ValueError(f"it takes the inputs {names}, and got {len(inputs)}")
        for name, values in zip(names, inputs):
            predictor.get_input_handle(name).copy_from_cpu(values)
        predictor.run()
        return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]

    def settings(self, layer: Any) -> Mapping[str, Any]:
        own = vars(layer)
        found = {
            name: own[spelling] for name, spellings in _SETTINGS.items() for spelling in spellings if spelling in own
        }
        if isinstance(own.get("_momentum"), float):
            found["momentum"] = round(1 - own["_momentum"], 9)  # Paddle's is the old value's share
        if isinstance(layer, paddle.nn.MultiHeadAttention):
            found |= {"heads": layer.num_heads, "batch_first": True}
        if "time_major" in own:
            found["batch_first"] = not own["time_major"]
        return {**found, "dropout": layer.p} if isinstance(layer, paddle.nn.Dropout) else found
