"""Small models with square weights and grouped KV heads, where mistakes hide."""

import pytest

from kit import values

_DECODER = {
    "vocab_size": 24,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXTURE = {**_DECODER, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
_YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
_ENCODER = {name: value for name, value in _DECODER.items() if name != "num_key_value_heads"}
_SEQ2SEQ = {"vocab_size": 24, "d_model": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
_T5 = {
    "vocab_size": 24,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 2,
    "num_heads": 4,
    "decoder_start_token_id": 0,
}

# By name: transformers' class, and its config.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", _DECODER),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "head_dim": 8}),
    "gemma2": ("Gemma2ForCausalLM", {**_DECODER, "head_dim": 8}),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "ernie4_5": ("Ernie4_5ForCausalLM", {**_DECODER, "head_dim": 8}),
    "bert": ("BertForPreTraining", _ENCODER),
    "roberta": ("RobertaForMaskedLM", _ENCODER),
    "gpt2": (
        "GPT2LMHeadModel",
        {
            "vocab_size": 24,
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 4,
            "n_positions": 32,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    ),
    "t5": ("T5ForConditionalGeneration", _T5),
    "t5-gated": ("T5ForConditionalGeneration", {**_T5, "feed_forward_proj": "gated-gelu"}),
    "bart": ("BartForConditionalGeneration", {**_SEQ2SEQ, "max_position_embeddings": 32}),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            **_SEQ2SEQ,
            "num_mel_bins": 4,
            "max_source_positions": 32,
            "max_target_positions": 32,
            "decoder_start_token_id": 1,
            "suppress_tokens": None,
            "begin_suppress_tokens": None,
        },
    ),
    "vit": ("ViTForImageClassification", {**_ENCODER, "image_size": 8, "patch_size": 4, "num_labels": 32}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1], "num_labels": 8},
    ),
}


MIXTURES = {
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 4, "intermediate_size": 32}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**_MIXTURE, "head_dim": 8, "num_experts": 4, "norm_topk_prob": True}),
    "ernie4_5_moe": ("Ernie4_5_MoeForCausalLM", {**_MIXTURE, "moe_num_experts": 4, "moe_k": 2}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {**_MIXTURE, "num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 2, "topk_group": 1}
        | {"first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "max_position_embeddings": 64}
        | {"rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
}


def transformers_model(name, seed=0, **changes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    class_name, config = (FAMILIES | MIXTURES)[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**{**config, **changes})).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.2)
    return model


LLAMA_CONFIG = {
    "model_type": "llama",
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 7,
}


def llama_state(dtype="float32", seed=0):
    """Hugging Face's keys and layout, for `LLAMA_CONFIG`, with no framework."""
    shapes = {"model.embed_tokens": (7, 48), "model.norm": (48,), "lm_head": (7, 48)}
    for n in range(2):
        layer = {"input_layernorm": (48,), "post_attention_layernorm": (48,)}
        layer |= {f"self_attn.{name}_proj": (16 if name in "kv" else 48, 48) for name in "qkvo"}
        layer |= {"mlp.gate_proj": (72, 48), "mlp.up_proj": (72, 48), "mlp.down_proj": (48, 72)}
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    return {
        f"{name}.weight": values(shape, dtype, seed * 100 + index) for index, (name, shape) in enumerate(shapes.items())
    }


def small_model(kind, **changes):
    """Any architecture of transformers, as the sweep builds it."""
    tiny = pytest.importorskip("tiny")
    config_class = tiny.config_classes()[kind]
    kv_heads = None if hasattr(config_class(), "kv_lora_rank") else 2
    config = tiny.small(config_class(), **{"depth": 4, "kv_heads": kv_heads, "image_size": 64, **changes})
    return tiny.with_random_values(tiny.model_classes(config_class)[0], config)


def transformers_llava(seed=0):
    """Its vision tower has four KV heads, and its language model two."""
    library = pytest.importorskip("transformers")
    vision = library.CLIPVisionConfig(
        hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=4, image_size=8, patch_size=4
    )
    config = library.LlavaConfig(text_config=transformers_model("llama", seed).config, vision_config=vision)
    return library.LlavaForConditionalGeneration(config).eval()
