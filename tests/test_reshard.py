"""Folders of ranks."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import (
    SMOLLM,
    TOKENS,
    Framework,
    array,
    assert_close,
    assert_same,
    bytes_read,
    cli,
    listing,
    needs_transformers,
    snapshot,
    values,
)
from tiny_models import LLAMA_CONFIG, llama_state, transformers_llava, transformers_model

K = "model.layers.0.self_attn.k_proj.weight"


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "llama").mkdir()
    save_file(llama_state(), tmp_path / "llama" / "model.safetensors")
    (tmp_path / "llama" / "config.json").write_text(json.dumps(LLAMA_CONFIG))
    return tmp_path / "llama"


def rank_files(folder, ranks):
    return [load_file(folder / f"rank{rank}.safetensors") for rank in range(ranks)]


def test_more_ranks_than_kv_heads_and_a_padded_vocabulary(llama, tmp_path):
    report = xc.reshard(llama, tmp_path / "six", 6)
    state, ranks = llama_state(), rank_files(tmp_path / "six", 6)
    for rank, head in zip(ranks, [0, 0, 0, 1, 1, 1]):
        assert_same(rank[K], state[K][8 * head : 8 * head + 8])
    assert_same(
        np.vstack([rank["lm_head.weight"] for rank in ranks]), np.pad(state["lm_head.weight"], ((0, 5), (0, 0)))
    )
    assert "Padded" in str(report)
    assert_same(xc.open(tmp_path / "six"), state)
    for ranks, words in ((3, "6 heads and 2 KV heads cannot be shared by 3"), (4, "_proj.*6 heads")):
        with pytest.raises(xc.MismatchError, match=words):
            xc.reshard(llama, tmp_path / "no", ranks)


PLAN = {
    "words": "vocabulary",
    "gate_up.weight": "gate_up",
    "down.weight": "row",
    "k.weight": {"cut": "kv", "heads": 12, "kv_heads": 1},
    "concat.weight": {"cut": "qkv_concat", "heads": 12, "kv_heads": 1},
    "grouped.weight": {"cut": "qkv_per_group", "heads": 12, "kv_heads": 1},
    "by_head.weight": {"cut": "qkv_per_head", "heads": 12},
    "table": {"cut": "column", "dim": -2},
}


@settings(max_examples=25)
@given(
    chain=st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 4, 6]), st.sampled_from(["safetensors", "meta", "paddlenlp"])),
        min_size=1,
        max_size=4,
    )
)
@pytest.mark.slow
def test_any_chain_of_reshards_restores_every_bit(tmp_path_factory, chain):
    folder = tmp_path_factory.mktemp("chain")
    shapes = {
        "gate_up": (24, 5),
        "down": (5, 12),
        "k": (2, 5),
        "concat": (28, 5),
        "grouped": (28, 5),
        "by_head": (72, 5),
    }
    state = {"words": values((7, 5)), "table": values((2, 12, 3)), "norm": values((5,))}
    for seed, (name, shape) in enumerate(shapes.items()):
        state |= {
            f"{name}.weight": values(shape, "bfloat16", seed),
            f"{name}.bias": values(shape[:1], "bfloat16", seed),
        }
    source = xc.reshard(state, folder / "start", 2, plan=PLAN, roles={"words": "keep"}).path
    for step, (ranks, format) in enumerate(chain):
        source = xc.reshard(source, folder / str(step), ranks, format=format).path
    xc.reshard(source, folder / "end", 2, format="safetensors", to="torch")
    for rank in range(2):
        assert xc.compare(folder / "start" / f"rank{rank}.safetensors", folder / "end" / f"rank{rank}.safetensors").ok
    assert_same(xc.open(folder / "end"), state)


def test_a_fused_bias_merges_like_its_weight(tmp_path):
    for rank, rows in enumerate(([0, 1, 4, 5], [2, 3, 6, 7])):
        bias = np.array(rows, "float32")
        save_file({"f.weight": np.tile(bias[:, None], 3), "f.bias": bias}, tmp_path / f"rank{rank}.safetensors")
    with pytest.raises(xc.MismatchError, match="architecture is not a known one"):
        xc.open(tmp_path)
    (tmp_path / "plan.toml").write_text('version = 1\n[cuts]\n"f.weight" = "gate_up"\n')
    merged = xc.open(tmp_path, plan=tmp_path / "plan.toml")
    assert merged["f.bias"].numpy().tolist() == merged["f.weight"].numpy()[:, 0].tolist() == list(range(8))
    (tmp_path / "plan.toml").write_text('version = 1\n[cuts]\n"f.weight" = "colum"\n')
    with pytest.raises(xc.RuleError, match="plan.toml.*Did you mean 'column'"):
        xc.open(tmp_path, plan=tmp_path / "plan.toml")


def test_replicas_that_drifted(llama, tmp_path):
    xc.reshard(llama, tmp_path / "two", 2)
    first, second = rank_files(tmp_path / "two", 2)
    norm = first["model.norm.weight"]
    save_file({**second, "model.norm.weight": norm + 1e-3}, tmp_path / "two" / "rank1.safetensors")
    with pytest.raises(xc.MismatchError, match="'model.norm.weight'.*rank 0 and rank 1.*0.001"):
        xc.convert(tmp_path / "two", tmp_path / "a.pt")
    assert_same(xc.open(tmp_path / "two", replicas="first")["model.norm.weight"], norm)
    assert cli("reshard", tmp_path / "two", tmp_path / "one", "--tp", 1, "--replicas", "mean").exit_code == 0
    assert_close(xc.open(tmp_path / "one")["model.norm.weight"], norm + 5e-4, 1e-6)


def meta_folder(torch, folder, embedding_axis, name="consolidated.{:02}.pth", wrap=lambda state: state, seed=0):
    """Two ranks, as Meta's own code cuts them. Returns the whole."""
    shapes = {"tok_embeddings": (8, 16), "norm": (16,), "output": (8, 16), "layers.0.attention_norm": (16,)}
    shapes |= {f"layers.0.attention.w{p}": (8 if p in "kv" else 16, 16) for p in "qkvo"}
    shapes |= {f"layers.0.feed_forward.w{n}": (16, 24) if n == 2 else (24, 16) for n in (1, 2, 3)}
    whole = {
        f"{name}.weight": torch.tensor(values(shape, seed=seed + i)) for i, (name, shape) in enumerate(shapes.items())
    }
    axes = {key: embedding_axis if "tok" in key else int(".wo" in key or ".w2" in key) for key in whole}
    folder.mkdir()
    for rank in range(2):
        state = {
            key: value.chunk(2, axes[key])[rank].clone() if value.ndim > 1 else value for key, value in whole.items()
        }
        torch.save(wrap(state), folder / name.format(rank))
    (folder / "params.json").write_text(json.dumps({"dim": 16, "n_heads": 4, "n_kv_heads": 2, "vocab_size": -1}))
    return whole


@pytest.mark.parametrize("embedding_axis", [0, 1])
def test_metas_folders(torch, tmp_path, embedding_axis):
    whole = meta_folder(torch, tmp_path / "meta", embedding_axis)
    assert_same(xc.open(tmp_path / "meta"), whole)
    xc.reshard(tmp_path / "meta", tmp_path / "four", 4)
    assert sorted(listing(tmp_path / "four")) == [*(f"consolidated.0{rank}.pth" for rank in range(4)), "params.json"]
    xc.reshard(tmp_path / "four", tmp_path / "accessory", 2, format="accessory")
    xc.reshard(tmp_path / "accessory", tmp_path / "back", 2, format="meta")
    original = torch.load(tmp_path / "meta" / "consolidated.01.pth")
    original["tok_embeddings.weight"] = whole["tok_embeddings.weight"][:, 8:]  # LLaMA2-Accessory always cuts by width
    assert (tmp_path / "accessory" / "config.json").exists() and (tmp_path / "back" / "params.json").exists()
    assert_same(torch.load(tmp_path / "back" / "consolidated.01.pth"), original)
    stored = torch.load(tmp_path / "accessory" / "consolidated.01-of-02.model.pth")
    assert_same(stored, {"model": {f"llma.{key}": value for key, value in original.items()}})


def test_missing_ranks_and_mixed_formats_are_named(torch, llama, tmp_path):
    meta_folder(torch, tmp_path / "meta", 1)
    (tmp_path / "meta" / "rank0.safetensors").touch()
    with pytest.raises(xc.SourceError, match="two formats: 'rank0.safetensors', 'consolidated.00.pth'"):
        xc.open(tmp_path / "meta")
    (tmp_path / "meta" / "rank0.safetensors").unlink()
    xc.reshard(llama, tmp_path / "ours", 2)
    xc.reshard(llama, tmp_path / "nlp", 2, to="paddle")
    for path in (
        tmp_path / "meta/consolidated.01.pth",
        tmp_path / "ours/rank1.safetensors",
        tmp_path / "nlp/model_state.tp00.pdparams",
    ):
        path.unlink()
        with pytest.raises(xc.SourceError, match=f"lacks '{path.name}'"):
            xc.open(path.parent)


def test_paddlenlp_ranks_with_a_cast_in_the_same_pass(paddle, llama, tmp_path):
    assert cli("reshard", llama, tmp_path / "two", "--tp", 2, "--to", "paddle", "--dtype", "float16").exit_code == 0
    state, path = llama_state(), tmp_path / "two" / "model_state.tp01.pdparams"
    assert_same(paddle.load(str(path))[K], state[K].T[:, 8:].astype("float16"))
    for each in path.parent.glob("*.pdparams"):  # as PaddleNLP itself saves them: with no record of ours
        each.write_bytes(pickle.dumps(paddle.load(str(each), return_numpy=True)))
    xc.convert(tmp_path / "two", tmp_path / "a.pt")
    assert_same(xc.open(tmp_path / "a.pt")[K], state[K].astype("float16"))


def test_fewer_ranks_replace_more(llama, tmp_path):
    xc.reshard(llama, tmp_path / "out", 6)
    xc.reshard(llama, tmp_path / "out", 2, overwrite=True)
    assert sorted(listing(tmp_path / "out")) == ["config.json", "rank0.safetensors", "rank1.safetensors"]


def test_a_plan_from_torch_parallel_layers_and_a_rank_reads_only_its_share(torch, tmp_path):
    class Shard(torch.nn.Module):
        def __init__(self, *shape):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(shape))

    column, row, words = (
        type(name, (Shard,), {}) for name in ("ColumnParallelLinear", "RowParallelLinear", "ParallelEmbedding")
    )
    fw = Framework("torch")
    whole = fw.randomized(
        fw.holder(
            e=torch.nn.Embedding(8, 64),
            up=fw.linear(64, 8192, False),
            down=fw.linear(8192, 64, False),
            n=fw.linear(3, 3),
        )
    )
    model = fw.holder(e=words(8, 16), up=column(2048, 64), down=row(64, 2048), n=fw.linear(3, 3))
    xc.reshard(whole, tmp_path / "two", 2, like=model)
    for source in (fw.save(whole.state_dict(), tmp_path / "a.pt"), tmp_path / "two"):
        with bytes_read() as counted:
            xc.load(fw.randomized(model), source, tp_size=4, tp_rank=1)
        expected = {
            "e.weight": whole.e.weight[:, 16:32],
            "up.weight": whole.up.weight[2048:4096],
            "down.weight": whole.down.weight[:, 2048:4096],
        }
        assert_same(snapshot(model), {**whole.state_dict(), **expected})
        assert sum(counted) < 0.27 * xc.open(whole).nbytes


@pytest.mark.parametrize("spelled", [int, float, str])
def test_rules_take_head_counts_from_the_config(llama, spelled):
    (llama / "config.json").write_text(json.dumps({"n_heads": spelled(6), "n_kv_heads": spelled(2)}))
    layer = "model.layers.{n}.self_attn."
    rules = xc.Rules([xc.FuseQKV(*(f"{layer}{p}_proj.weight" for p in "qkv"), f"{layer}qkv.weight", order="per_group")])
    fused, state = rules.apply(xc.open(llama)), llama_state()
    assert_same(fused["model.layers.0.self_attn.qkv.weight"].numpy()[24:32], state[K][:8])
    assert_same(rules.inverse().apply(fused), state)


def summed_over_ranks(whole_layer, make_local, prefix, source, ranks, run):
    """Load each rank's shard of one block into a block of the rank's size, and add up what they compute."""
    total = 0
    for rank in range(ranks):
        local = make_local()
        state = xc.open(source / f"rank{rank}.safetensors").select(prefix)
        xc.load(local, state)
        total = total + run(local)
    assert_close(total, run(whole_layer))


@pytest.mark.hub
@needs_transformers
def test_smollm2_on_three_ranks(pretrained, fw, torch, paddle, big_tmp):
    from transformers import AutoConfig
    from transformers.models.llama import modeling_llama as hf

    import paddle_llama

    folder, ranks = pretrained(SMOLLM), 3
    xc.reshard(folder, big_tmp / "ranks", ranks, to=fw.name, format="safetensors", dtype="float32")
    x = fw.tensor(values((1, 6, 576)))

    def block(kind, share):
        sizes = {
            "num_attention_heads": 9 // share,
            "num_key_value_heads": 3 // share,
            "intermediate_size": 1536 // share,
        }
        config = AutoConfig.from_pretrained(folder, attn_implementation="eager", head_dim=64, **sizes)
        if fw.is_torch:
            return hf.LlamaMLP(config) if kind == "mlp" else hf.LlamaAttention(config, 0)
        settings = {**config.to_dict(), "rope_theta": 1e5}
        return paddle_llama.MLP(settings) if kind == "mlp" else paddle_llama.Attention(settings)

    def run(layer):
        if not isinstance(layer, hf.LlamaAttention):
            return array(layer(x))
        return array(layer(x, hf.LlamaRotaryEmbedding(layer.config)(x, torch.arange(6)[None]), None)[0])

    for kind in ("self_attn", "mlp"):
        whole = block(kind, 1)
        xc.load(whole, folder, select=f"model.layers.7.{kind}")
        summed_over_ranks(
            whole, lambda kind=kind: block(kind, ranks), f"model.layers.7.{kind}", big_tmp / "ranks", ranks, run
        )


@pytest.mark.hub
@pytest.mark.parametrize("ranks", [2, 4])
@needs_transformers
def test_t5_small_rank_by_rank_as_tensorrt_llm_lays_it_out(pretrained, fw, torch, big_tmp, ranks):
    from transformers import T5ForConditionalGeneration

    folder = pretrained("google-t5/t5-small")
    layers = T5ForConditionalGeneration.from_pretrained(folder).decoder.block[0].layer
    xc.reshard(folder, big_tmp / "trt", ranks, recipe="trtllm")
    x, memory = values((5, 512)), values((3, 512), seed=1)
    buckets = np.maximum(np.arange(5)[:, None] - np.arange(5), 0)
    totals = np.zeros((3, 5, 512), "float32")
    for rank in rank_files(big_tmp / "trt" / "decoder", ranks):
        w = {
            key.removeprefix("transformer.layers.0."): fw.tensor(value)
            for key, value in rank.items()
            if ".layers.0." in key
        }
        for index, (name, context) in enumerate((("self_attention", x), ("cross_attention", memory))):
            q, k, v = (
                array(fw.tensor(each) @ part.T).reshape(len(each), -1, 64)
                for each, part in zip((x, context, context), w[f"{name}.qkv.weight"].chunk(3))
            )
            scores = np.einsum("thd,shd->hts", q, k) + (0 if index else array(w[f"{name}.rel_attn_table"])[:, buckets])
            mixed = np.einsum("hts,shd->thd", array(fw.nn.functional.softmax(fw.tensor(scores), -1)), v).reshape(5, -1)
            totals[index] += array(fw.tensor(mixed) @ w[f"{name}.dense.weight"].T)
        totals[2] += array(fw.nn.functional.relu(fw.tensor(x) @ w["mlp.fc.weight"].T) @ w["mlp.proj.weight"].T)
    x, memory = (torch.tensor(each, device="cpu")[None] for each in (x, memory))
    layers[0].SelfAttention.is_causal = False
    expected = (
        layers[0].SelfAttention(x)[0],
        layers[1].EncDecAttention(x, key_value_states=memory)[0],
        layers[2].DenseReluDense(x),
    )
    for total, wanted in zip(totals, expected):
        assert_close(total, wanted[0], 1e-4)


@needs_transformers
def test_hugging_face_llama_to_metas_names_and_back(torch, tmp_path):
    from transformers import AutoModelForCausalLM

    model = transformers_model("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "hf")
    xc.reshard(tmp_path / "hf", tmp_path / "meta", 2, recipe="meta")
    params = json.loads((tmp_path / "meta" / "params.json").read_text())
    assert (params["dim"], params["n_kv_heads"], params["multiple_of"]) == (32, 2, 48)
    # transformers' own converter goes from Meta's rows to its own like this.
    wk = torch.cat(
        [
            torch.load(tmp_path / "meta" / f"consolidated.0{rank}.pth")["layers.1.attention.wk.weight"]
            for rank in range(2)
        ]
    )
    assert_same(wk.view(2, 4, 2, 32).transpose(1, 2).reshape(16, 32), model.model.layers[1].self_attn.k_proj.weight)
    xc.convert(tmp_path / "meta", tmp_path / "back", to="torch", recipe="meta")
    tokens = torch.tensor(TOKENS) % 24
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "back")(tokens).logits, model(tokens).logits)


def test_what_a_rule_fused_needs_a_plan_and_one_ranks_file_says_what_it_is(llama, tmp_path):
    rules = [xc.Fuse(["*.gate_proj.weight", "*.up_proj.weight"], "*.both.weight")]
    with pytest.raises(xc.MismatchError, match="A rule fused"):
        xc.reshard(llama, tmp_path / "two", 2, rules=rules)
    xc.reshard(llama, tmp_path / "two", 2, rules=rules, plan={"*.both.weight": "gate_up"})
    assert "one rank's share" in str(xc.convert(tmp_path / "two" / "rank0.safetensors", tmp_path / "a.pt"))


@pytest.mark.parametrize("setting", [{"head_dim": 16}, {"attention_bias": True}, {"hidden_act": "gelu"}])
def test_a_llama_that_metas_code_cannot_express(tmp_path, setting):
    with pytest.raises(xc.RuleError, match=f"cannot express the {next(iter(setting))}"):
        xc.reshard(transformers_model("llama", **setting), tmp_path, 2, recipe="meta")


def test_a_square_shard_of_an_output_head_is_not_guessed_at(tmp_path):
    head = values((8, 4))
    state = {
        "layers.0.input_layernorm.weight": values((4,)),
        "layers.0.self_attn.q_proj.weight": values((4, 4)),
        "layers.0.self_attn.o_proj.weight": values((4, 4)),
        "lm_head.weight": head,
    }
    xc.reshard(state, tmp_path, 2, layout="torch", to="paddle")
    for path in tmp_path.iterdir():
        path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes())))  # without our record
    with pytest.raises(xc.LayoutError, match="which axis is the vocabulary.*dim = 1"):
        xc.open(tmp_path)
    assert_same(xc.open(tmp_path, plan={"lm_head.weight": {"cut": "vocabulary", "dim": 1}})["lm_head.weight"], head.T)


def test_each_part_of_a_model_has_its_own_head_counts(torch, tmp_path):
    transformers_llava().save_pretrained(tmp_path / "llava")
    xc.reshard(tmp_path / "llava", tmp_path / "ranks", 4)
    shapes = {key: tensor.shape for key, tensor in xc.open(tmp_path / "ranks" / "rank0.safetensors").items()}
    assert {shape for key, shape in shapes.items() if "vision" in key and "k_proj.weight" in key} == {(4, 16)}
    assert xc.compare(tmp_path / "llava", tmp_path / "ranks").ok


def test_an_encoder_and_a_decoder_have_their_own_head_counts(tmp_path):
    parts = [values((8, 8), seed=seed) for seed in range(3)]
    state = {f"{side}.{name}.weight": part for side in ("encoder", "decoder") for name, part in zip("qkv", parts)}
    xc.convert(state, tmp_path, layout="torch", to="torch")
    (tmp_path / "config.json").write_text(json.dumps({"encoder_attention_heads": 4, "decoder_attention_heads": 2}))
    rules = xc.Rules(xc.FuseQKV("*.q.weight", "*.k.weight", "*.v.weight", "*.qkv.weight", order="per_head"))
    fused = rules.apply(xc.open(tmp_path))
    for side, heads in (("encoder", 4), ("decoder", 2)):
        assert_same(fused[f"{side}.qkv.weight"], xc.fuse_qkv(*parts, order="per_head", heads=heads))
    assert_same(rules.inverse(like=tmp_path).apply(fused), state)


def test_ranks_without_our_record_lose_their_padding_by_the_config_or_say_what_they_cannot_tell(tmp_path):
    xc.reshard(llama_state(), tmp_path, 2, layout="torch")
    for path in tmp_path.iterdir():
        save_file(load_file(path), path, {"format": "pt"})
    assert "still repeated" in str(xc.save(tmp_path, tmp_path / "whole" / "a.pt"))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_CONFIG))
    assert_same(xc.open(tmp_path), llama_state())


def test_a_matrix_that_no_plan_cuts_is_remarked_on_though_its_role_is_unknown(tmp_path):
    state = {**llama_state(), "model.projector.weight": values((48, 48))}
    assert "whole: 'model.projector.weight'" in str(xc.reshard(state, tmp_path, 2, layout="torch"))
