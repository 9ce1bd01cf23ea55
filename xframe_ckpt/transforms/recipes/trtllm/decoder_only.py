"""Llama and the models like it, in TensorRT-LLM's names."""

from typing import Any

from xframe_ckpt.base import RuleError, some
from xframe_ckpt.checkpoint import REPLICATED, Checkpoint, ShardSpec
from xframe_ckpt.rules import heads as head_counts
from xframe_ckpt.rules.fusing import Fuse, FuseQKV, Split
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.rules.single import Drop, Rename, Tie
from xframe_ckpt.rules.stacking import Stack
from xframe_ckpt.transforms.recipes.configs import rope_settings
from xframe_ckpt.transforms.roles import families

_CLASSES = {"llama": "Llama", "mistral": "Mistral", "mixtral": "Mixtral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
TYPES = tuple(_CLASSES)
_RENORMALIZE = 1  # of its ExpertScaleNormalizationMode

_PART, _EXPERTS = "*.self_attn.{}_proj.weight", "*.block_sparse_moe.experts."
_RENAMES = {
    "model.embed_tokens.weight": "transformer.vocab_embedding.weight",
    "model.norm.weight": "transformer.ln_f.weight",
    "model.layers.*": "transformer.layers.*",
    "*.self_attn.o_proj.{leaf}": "*.attention.dense.{leaf}",
    "*.self_attn.{name}_norm.weight": "*.attention.{name}_layernorm.weight",
    "*.post_attention_layernorm.weight": "*.post_layernorm.weight",
    "*.mlp.gate.weight": "*.mlp.router.weight",
    "*.block_sparse_moe.gate.weight": "*.mlp.router.weight",
    "*.mlp.gate_proj.{leaf}": "*.mlp.fc.{leaf}",  # its `fc` is the half with the activation
    "*.mlp.up_proj.{leaf}": "*.mlp.gate.{leaf}",
    "*.mlp.down_proj.{leaf}": "*.mlp.proj.{leaf}",
    "*.mlp.experts.down_proj": "*.mlp.proj.weight",
}
_RULES = RuleList(
    [
        Drop("*.inv_freq", optional=True),
        FuseQKV(_PART.format("q"), _PART.format("k"), _PART.format("v"), "*.attention.qkv.weight", order="concat"),
        *(Rename(old, new, optional=True) for old, new in _RENAMES.items()),
        # Its experts have the half with the activation second, unlike transformers'.
        Split("*.mlp.experts.gate_up_proj", ["*.w1", "*.w3"], sizes="equal", optional=True),
        *(Stack(f"{_EXPERTS}{{e}}.{name}.weight", f"*.{name}", optional=True) for name in ("w1", "w3")),
        Fuse(["*.w3", "*.w1"], "*.mlp.fc.weight", optional=True),
        Stack(_EXPERTS + "{e}.w2.weight", "*.mlp.proj.weight", optional=True),
    ]
)
_CUTS = {"fc": "column", "gate": "column", "dense": "row", "proj": "row", "lm_head": "vocabulary"}
_WHOLE = ("vocab_embedding", "router", "ln_f")


def converted(source: Checkpoint) -> Checkpoint:
    """`source` is in torch's layout."""
    if "lm_head.weight" not in source:
        if not ((head := families.output_head(source)) and head.is_tied):
            raise RuleError(
                f"{source.label} has no 'lm_head.weight', and its config does not tie it to the embedding. Give a "
                "model that has its output head."
            )
        source = RuleList(Tie(head.embedding, "lm_head.weight")).run(source)
    renamed = _RULES.run(source)
    entries, unexpected = {}, []
    for key, entry in renamed.entries.items():
        layer, is_weight = ["", *key.split(".")][-2], key.endswith("weight")
        kind = "gate_up" if layer == "fc" and len(entry.shape) == 3 else _CUTS.get(layer)
        if kind and (is_weight or kind != "row"):
            cut = ShardSpec(kind, len(entry.shape) - (1 if kind == "row" or not is_weight else 2))
        elif layer == "qkv" and entry.cut:
            cut = entry.cut
        else:
            cut = REPLICATED
            unexpected += [] if kind or layer in _WHOLE or layer.endswith("layernorm") else [key]
        entries[key] = entry.but(cut=cut, tie=None)
    if unexpected:
        raise RuleError(
            f"TensorRT-LLM's model has no counterpart for {some(unexpected)} of {source.label}. If your model does "
            "not use them, remove them with a Drop rule."
        )
    notes = []
    if source.config.get("sliding_window") and source.config.get("use_sliding_window", True):
        notes.append("The config's sliding_window is not carried over. It is TensorRT-LLM's max_attention_window_size.")
    return renamed.with_entries(entries, folder=None, skeleton={}).noting(*notes)


def configs(weights: Checkpoint) -> dict[str, dict[str, Any]]:
    """`weights` comes from `converted`. Whatever its shapes can tell comes from them."""
    config, layer, kind = weights.config, "transformer.layers.0.", weights.config["model_type"]
    words, down = weights["transformer.vocab_embedding.weight"], weights[layer + "mlp.proj.weight"]
    (heads, kv_heads, _), (base, scaling) = head_counts.from_config(config), rope_settings(config)
    if not heads or "rms_norm_eps" not in config:
        raise RuleError(f"The config of {weights.label} lacks num_attention_heads or rms_norm_eps.")
    if kind == "qwen3" and layer + "attention.dense.bias" in weights:
        raise RuleError(
            f"{weights.label} has a bias on the attention's output, which TensorRT-LLM's Qwen does not support."
        )
    found = {
        "architecture": f"{_CLASSES[kind]}ForCausalLM",
        "dtype": down.dtype,
        "vocab_size": words.shape[0],
        "hidden_size": words.shape[1],
        "intermediate_size": down.shape[-1],
        "num_hidden_layers": sum(key.endswith("mlp.proj.weight") for key in weights),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_size": weights[layer + "attention.dense.weight"].shape[1] // heads,
        "hidden_act": config.get("hidden_act", "silu"),
        "norm_epsilon": config["rms_norm_eps"],
        "position_embedding_type": "rope_gpt_neox",
        "max_position_embeddings": config.get("max_position_embeddings"),
        "rotary_base": base or (1e6 if kind == "mixtral" else 1e4),
        "rotary_scaling": scaling,
        "attn_bias": layer + "attention.qkv.bias" in weights,
        "mlp_bias": layer + "mlp.fc.bias" in weights,
    }
    if kind.startswith("qwen"):
        found |= {"qwen_type": kind, "seq_length": config.get("seq_length", 8192)}
    if down.ndim == 3:
        if found["hidden_act"] != "silu":
            raise RuleError(f"TensorRT-LLM's experts cannot have the activation {found['hidden_act']!r}.")
        moe = {"num_experts": down.shape[0], "top_k": config.get("num_experts_per_tok", 2)}
        found |= {"hidden_act": "swiglu", "moe": {**moe, "normalization_mode": _RENORMALIZE}}
    return {"": found}
