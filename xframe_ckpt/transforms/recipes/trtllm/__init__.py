"""Models in TensorRT-LLM's names, with the config.json that its builder reads. One way only."""

from collections.abc import Callable
from typing import Any, NamedTuple

from xframe_ckpt.base import RuleError
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.entry import Quantized
from xframe_ckpt.rules.single import cast_entry
from xframe_ckpt.transforms.casting import cast_floats
from xframe_ckpt.transforms.quantization.decoding import quantized_keys
from xframe_ckpt.transforms.recipes.trtllm import decoder_only, encoder_decoder, encoder_decoder_config

NAME = "trtllm"
TYPES = (*encoder_decoder.TYPES, *decoder_only.TYPES)


class Recipe(NamedTuple):
    weights: Checkpoint  # the part of the source that it is about
    rename: Callable[[Checkpoint], Checkpoint]
    describe: Callable[[Checkpoint], dict[str, dict[str, Any]]]

    def converted(self, weights: Checkpoint, dtype: object) -> Checkpoint:
        """From `self.weights` in torch's layout. Each tensor gets its cut, and all but a router the one dtype."""
        if dtype is None and (keys := quantized_keys(weights)):
            raise Quantized(next(iter(keys)), True).error("written for TensorRT-LLM")
        whole = self.rename(weights)
        routers = {key: cast_entry(e, "float32") for key, e in whole.entries.items() if key.endswith(".router.weight")}
        return (whole if dtype is None else cast_floats(whole, dtype)).updated(routers)

    def configs(self, whole: Checkpoint, tp_size: int, ep_size: int) -> dict[str, dict[str, Any]]:
        """By the folder of each component, which is also the prefix of its keys."""
        mapping = {"world_size": tp_size, "tp_size": tp_size, "pp_size": 1}
        common = {
            "logits_dtype": "float32",
            "quantization": {"quant_algo": None, "kv_cache_quant_algo": None},
            "use_parallel_embedding": False,
            "embedding_sharding_dim": 0,
        }
        experts = {"moe_tp_size": tp_size // ep_size, "moe_ep_size": ep_size}
        return {
            prefix: {**config, **common, "mapping": mapping | (experts if "moe" in config else {})}
            for prefix, config in self.describe(whole).items()
        }


def recipe_for(source: Checkpoint) -> Recipe:
    stated = source.config.get("model_type")
    if stated in decoder_only.TYPES:
        return Recipe(source, decoder_only.converted, decoder_only.configs)
    if weights := encoder_decoder.weights_of(source):
        return Recipe(weights, encoder_decoder.converted, encoder_decoder_config.configs)
    found = f"its config says {stated!r}" if stated else "it has no config.json to say its type"
    raise RuleError(f"The {NAME} recipe knows {', '.join(TYPES)}. {source.label} is none of them: {found}.")
