"""The trtllm recipe's names and shapes. TensorRT-LLM itself is not run."""

import argparse
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import xframe_ckpt as xc
from kit import array, assert_close, assert_same, needs_transformers
from tiny_models import transformers_model
from xframe_ckpt.base.text import folded

LAYER = "transformer.layers.*."


def written(source, folder, component="decoder"):
    xc.reshard(source, folder, 2, recipe="trtllm", overwrite=True)
    return load_file(folder / component / "rank1.safetensors"), json.loads(
        (folder / component / "config.json").read_text()
    )


def second_half_of_each(*weights):
    return np.concatenate([np.split(array(weight), 2)[1] for weight in weights])


def names(rank):
    return {folded(key).removeprefix(LAYER).removesuffix(".weight") for key in rank if not key.endswith(".bias")}


DECODER = {f"{kind}_attention{part}" for kind in ("self", "cross") for part in (".qkv", ".dense", "_layernorm")}
DECODER |= {"mlp.fc", "mlp.proj", "mlp_layernorm", "transformer.vocab_embedding", "lm_head"}
RELATIVE = DECODER | {"self_attention.rel_attn_table", "rel_attn_table", "transformer.ln_f", "mlp.gate"}


@pytest.mark.parametrize("kind", ["t5", "blip2"])
def test_gated_t5(torch, tmp_path, kind):
    model = transformers_model("t5-gated")
    model.save_pretrained(tmp_path / "hf")
    if kind == "blip2":
        state = {f"language_model.{key}": value for key, value in model.state_dict().items()} | {
            "query_tokens": torch.ones(1, 2, 2)
        }
        xc.save(state, tmp_path / "hf", overwrite=True)
        (tmp_path / "hf" / "config.json").write_text(
            json.dumps({"model_type": "blip-2", "text_config": model.config.to_dict()})
        )
    rank, config = written(tmp_path / "hf", tmp_path / "trt")
    assert names(rank) == RELATIVE
    cross, mlp = model.decoder.block[1].layer[1].EncDecAttention, model.decoder.block[1].layer[2].DenseReluDense
    assert_same(
        rank["transformer.layers.1.cross_attention.qkv.weight"],
        second_half_of_each(cross.q.weight, cross.k.weight, cross.v.weight),
    )
    assert_same(rank["transformer.layers.1.mlp.gate.weight"], mlp.wi_1.weight[24:])
    assert_same(
        rank["transformer.layers.1.self_attention.rel_attn_table"],
        model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.T[2:],
    )
    assert (config["model_type"], config["head_size"], config["gated_act"], config["mapping"]["tp_size"]) == (
        kind,
        8,
        True,
        2,
    )
    assert "attention.qkv" in names(written(tmp_path / "hf", tmp_path / "trt", "encoder")[0])


def test_bart(torch, tmp_path):
    model = transformers_model("bart", vocab_size=25)
    model.save_pretrained(tmp_path / "hf")
    rank, config = written(tmp_path / "hf", tmp_path / "trt")
    assert names(rank) == DECODER | {"transformer.position_embedding", "transformer.ln_embed"}
    attention = model.model.decoder.layers[0].self_attn
    assert_same(
        rank["transformer.layers.0.self_attention.qkv.bias"],
        second_half_of_each(attention.q_proj.bias, attention.k_proj.bias, attention.v_proj.bias),
    )
    assert_same(rank["transformer.layers.0.self_attention.dense.weight"], attention.out_proj.weight[:, 16:])
    assert_same(rank["transformer.layers.0.self_attention.dense.bias"], attention.out_proj.bias)
    assert_same(rank["transformer.position_embedding.weight"], model.model.decoder.embed_positions.weight[2:])
    assert_same(rank["lm_head.weight"], np.pad(array(model.lm_head.weight), ((0, 1), (0, 0)))[13:])
    assert (config["vocab_size"], config["max_position_embeddings"], config["layernorm_position"]) == (25, 32, 1)


@needs_transformers
def test_a_fairseq_translation_model(torch, tmp_path):
    from transformers.models.m2m_100.modeling_m2m_100 import M2M100SinusoidalPositionalEmbedding as FairseqPositions

    state = {
        key: value
        for key, value in transformers_model("bart").model.state_dict().items()
        if "position" not in key and "layernorm_emb" not in key
    }
    state["decoder.output_projection.weight"] = state.pop("shared.weight") + 1
    settings = argparse.Namespace(encoder_attention_heads=4, decoder_attention_heads=4, max_source_positions=20)
    torch.save({"model": state, "cfg": {"model": settings}}, tmp_path / "model.pt")
    rank, config = written(tmp_path / "model.pt", tmp_path / "trt")
    assert names(rank) == DECODER | {"transformer.position_embedding"} and config["has_embedding_scale"]
    assert_close(rank["transformer.position_embedding.weight"], FairseqPositions.get_embedding(22, 32, 1)[2:])
    assert_same(rank["lm_head.weight"], state["decoder.output_projection.weight"][12:])


@needs_transformers
def test_pix2struct(torch, tmp_path):
    from transformers import Pix2StructConfig, Pix2StructForConditionalGeneration

    sizes = {"hidden_size": 32, "d_kv": 8, "d_ff": 48}
    text, vision = (
        {"vocab_size": 24, "num_layers": 2, "num_heads": 4, **sizes},
        {"num_hidden_layers": 1, "seq_len": 4, **sizes},
    )
    model = Pix2StructForConditionalGeneration(Pix2StructConfig(text_config=text, vision_config=vision))
    model.save_pretrained(tmp_path / "hf")
    rank, _ = written(tmp_path / "hf", tmp_path / "trt")
    assert names(rank) == RELATIVE and not (tmp_path / "trt" / "encoder").exists()
    attention = model.decoder.layer[1].self_attention.attention
    assert_same(
        rank["transformer.layers.1.self_attention.qkv.weight"],
        second_half_of_each(attention.query.weight, attention.key.weight, attention.value.weight),
    )


def test_an_unknown_type_is_refused(torch, tmp_path):
    with pytest.raises(xc.RuleError, match="knows t5, blip2, bart, nmt, pix2struct, llama.*'phi3'"):
        xc.reshard(transformers_model("phi3"), tmp_path / "trt", 2, recipe="trtllm")


def test_older_fairseq_settings_and_what_is_dropped(torch, tmp_path):
    state = {
        key: value for key, value in transformers_model("bart").model.state_dict().items() if "position" not in key
    }
    state["decoder.embed_out"] = state["shared.weight"] + 1
    settings = {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "no_token_positional_embeddings": True}
    torch.save({"model": state, "args": argparse.Namespace(**settings)}, tmp_path / "model.pt")
    rank, config = written(tmp_path / "model.pt", tmp_path / "trt")
    assert_same(rank["lm_head.weight"], state["decoder.embed_out"][12:])
    assert "transformer.position_embedding" not in names(rank) and not config["has_position_embedding"]
    assert xc.reshard(tmp_path / "model.pt", tmp_path / "b", 2, recipe="trtllm").dropped == ["model/shared.weight"]


def test_a_layer_that_tensorrt_llm_lacks_is_refused_until_it_is_dropped(torch, tmp_path):
    """fairseq's NormFormer has one more norm in each layer."""
    state = {**transformers_model("bart").model.state_dict(), "decoder.layers.0.attn_ln.weight": torch.ones(32)}
    settings = argparse.Namespace(encoder_attention_heads=4, decoder_attention_heads=4)
    torch.save({"model": state, "args": settings}, tmp_path / "model.pt")
    with pytest.raises(xc.RuleError, match="no counterpart for 'decoder.layers.0.attn_ln.weight'"):
        xc.reshard(tmp_path / "model.pt", tmp_path / "trt", 2, recipe="trtllm")
    xc.reshard(tmp_path / "model.pt", tmp_path / "trt", 2, recipe="trtllm", rules=xc.Drop("*.attn_ln.weight"))


@pytest.mark.parametrize("kind", ["t5", "mt5"])
def test_only_t5_scales_before_its_head(torch, tmp_path, kind):
    transformers_model("t5").save_pretrained(tmp_path / "hf")
    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    (tmp_path / "hf" / "config.json").write_text(json.dumps({**config, "model_type": kind}))
    assert written(tmp_path / "hf", tmp_path / "trt")[1]["rescale_before_lm_head"] == (kind == "t5")
