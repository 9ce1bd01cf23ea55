"""The config.json that TensorRT-LLM's builder reads beside each component's weights."""

from collections.abc import Mapping
from typing import Any

from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.transforms.recipes.trtllm.encoder_decoder import most_positions

# The values of TensorRT-LLM's enums.
_LAYER_NORM, _RMS_NORM = 0, 1
_PRE_NORM, _POST_NORM = 0, 1
_MLP, _GATED_MLP = 0, 1
_FAIRSEQ_TOKENS = {"decoder_start_token_id": 2, "eos_token_id": 2, "bos_token_id": 2, "pad_token_id": 1}


def configs(weights: Checkpoint) -> dict[str, dict[str, Any]]:
    """`weights` comes from `converted`. Whatever its shapes can tell comes from them."""
    names = dict.fromkeys(key.partition("/")[0] for key in weights)
    found = {f"{name}/": _common(weights.select(f"{name}/"), name) for name in names}
    found["decoder/"] |= _decoder_only(weights.config, found.get("encoder/", found["decoder/"]))
    return found


def _common(part: Checkpoint, name: str) -> dict[str, Any]:
    config, layer = part.config, "transformer.layers.0."
    attention = layer + ("self_attention." if name == "decoder" else "attention.")
    words, qkv = part["transformer.vocab_embedding.weight"], part.entries[attention + "qkv.weight"]
    heads = (qkv.cut and qkv.cut.heads) or 1
    head_size, gated = qkv.shape[0] // 3 // heads, layer + "mlp.gate.weight" in part
    table, positions = part.get(attention + "rel_attn_table"), part.get("transformer.position_embedding.weight")
    relative = table is not None
    pre_norm = "transformer.ln_f.weight" in part or config.get(f"{name}_normalize_before")
    scaled = not config.get("no_scale_embedding") if config["model_type"] == "nmt" else config.get("scale_embedding")
    longest = (
        config.get("n_positions", 512) if relative else positions.shape[0] if positions else most_positions(config)
    )
    activations = (config.get(key) for key in ("dense_act_fn", "activation_function", "activation_fn"))
    return {
        "architecture": f"{name.title()}Model",
        "model_type": config["model_type"],
        "dtype": qkv.tensor.dtype,
        "vocab_size": words.shape[0],
        "hidden_size": words.shape[1],
        "intermediate_size": part[layer + "mlp.proj.weight"].shape[1],
        "num_hidden_layers": sum(key.endswith("mlp.proj.weight") for key in part),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_size": head_size,
        "q_scaling": head_size**-0.5 if relative else 1.0,  # T5 does not scale its scores, so this undoes it
        "hidden_act": next(filter(None, activations), "gelu_new" if gated else "relu"),
        "gated_act": gated,
        "mlp_type": _GATED_MLP if gated else _MLP,
        "norm_epsilon": config.get("layer_norm_epsilon", 1e-6 if relative else 1e-5),
        "layernorm_type": _RMS_NORM if relative else _LAYER_NORM,
        "layernorm_position": _PRE_NORM if pre_norm else _POST_NORM,
        "has_attention_qkvo_bias": attention + "qkv.bias" in part,
        "has_mlp_bias": layer + "mlp.fc.bias" in part,
        "has_model_final_layernorm": "transformer.ln_f.weight" in part,
        "has_embedding_layernorm": "transformer.ln_embed.weight" in part,
        "has_embedding_scale": bool(scaled),
        "has_position_embedding": positions is not None,
        "position_embedding_type": "relative" if relative else "learned_absolute",
        "max_position_embeddings": longest,
        "relative_attention": relative,
        "num_buckets": table.shape[1] if relative else 0,
        "max_distance": config.get("relative_attention_max_distance", 128) if relative else 0,
    }


def _decoder_only(config: Mapping[str, Any], encoder: Mapping[str, Any]) -> dict[str, Any]:
    rescales = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    tokens = _FAIRSEQ_TOKENS if config["model_type"] == "nmt" else {name: config.get(name) for name in _FAIRSEQ_TOKENS}
    return {
        "rescale_before_lm_head": bool(encoder["relative_attention"] and rescales),
        "encoder_hidden_size": encoder["hidden_size"],
        "encoder_num_heads": encoder["num_attention_heads"],
        "encoder_head_size": encoder["head_size"],
        "skip_cross_kv": False,
        "use_implicit_relative_attention": False,
        **tokens,
    }
