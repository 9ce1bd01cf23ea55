"""What Megatron's two formats share: the saved arguments, and the padded vocabulary."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.tensors import LAZY
from xframe_ckpt.transforms.trainers.state import Tensors, from_torch_files

Args = Mapping[str, Any]
VOCABULARY = re.compile(r"(word_embeddings\w*|output_layer)\.weight")
FIRST_OF_MLP = re.compile(r"(linear_fc1|dense_h_to_4h)\.(weight|bias)\d*\Z")
_SETTINGS = (
    "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels norm_epsilon rotary_base "
    "rotary_percent rotary_interleaved use_rope_scaling max_position_embeddings position_embedding_type normalization "
    "swiglu apply_layernorm_1p window_size untie_embeddings_and_output_weights"
)


def checkpoint_of(
    weights: Tensors, folder: AnyPath, files: Sequence[AnyPath], common: Args, optimizer: Any
) -> Checkpoint:
    args, step = args_of(common), common.get("iteration")
    if args.get("untie_embeddings_and_output_weights") is False:  # the last stage has a copy
        weights = {key: tensor for key, tensor in weights.items() if key != "output_layer.weight"}
    state = {"optimizer": optimizer, "step": lambda: step, "scheduler": lambda: step and {"last_epoch": step}}
    config = {name: args[name] for name in _SETTINGS.split() if isinstance(args.get(name), int | float | str | tuple)}
    if args.get("group_query_attention") is False:  # and then num_query_groups is 1, and means nothing
        config.pop("num_query_groups", None)
    return replace(from_torch_files("Megatron", weights, folder, files, state), config=config)


def args_of(common: Args) -> Args:
    args = common.get("args")
    return args.attributes if isinstance(args, tree.Placeholder) else args if isinstance(args, dict) else {}


def without_padding(tensors: Tensors, args: Args) -> Tensors:
    words = args.get("vocab_size")
    padded = (key for key, t in tensors.items() if type(words) is int and VOCABULARY.search(key) and t.shape[0] > words)
    return tensors | {key: LAZY.take(tensors[key], range(args["vocab_size"]), 0) for key in padded}
