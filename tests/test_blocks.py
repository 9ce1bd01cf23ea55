"""Resharding with no plan. The oracle: each rank's share of a block runs in the real class, and the results add up."""

import copy
import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import array, assert_close, assert_same, cli, needs_transformers, values
from tiny_models import LLAMA_CONFIG, llama_state, small_model, transformers_model

pytestmark = needs_transformers

# The sizes that a block keeps as attributes, which a rank has a share of.
SHARED = ["num_heads", "n_heads", "num_attention_heads", "num_key_value_heads", "split_size", "inner_dim", "expert_dim"]
SHARED += ["num_k_heads", "num_v_heads", "key_dim", "value_dim"]
# By architecture, the endings of its blocks' names.
CASES = {
    "llama": ("self_attn", "mlp"),
    "phi3": ("self_attn", "mlp"),
    "glm4": ("self_attn", "mlp"),
    "qwen3_moe": ("self_attn", "mlp"),
    "gpt_oss": ("self_attn", "mlp"),
    "deepseek_v3": ("self_attn", "mlp"),
    "llama4_text": ("self_attn", "feed_forward"),
    "gpt_neox": ("attention", "mlp"),
    "gpt2": (".attn", "mlp"),
    "t5": ("DenseReluDense", "EncDecAttention"),
    "clip_vision_model": ("self_attn", "mlp"),
    "qwen2_moe": ("self_attn", "mlp"),
    "deepseek_v2": ("self_attn", "mlp"),
    "deepseek_v32": ("self_attn", "mlp"),
    "helium": ("self_attn", "mlp"),
    "granitemoeshared": ("self_attn", "block_sparse_moe", "shared_mlp"),
    "hunyuan_v1_moe": ("self_attn", "mlp"),
    "mpt": (".attn",),
    "minimax": ("self_attn",),
    "marian": ("_attn",),
    "whisper": ("_attn",),
}
DECODERS = {"marian": "MarianForCausalLM", "whisper": "WhisperForCausalLM"}


def calls_of(torch, model, endings):
    blocks, calls = {module: name for name, module in model.named_modules() if name.endswith(endings)}, {}
    for module in blocks:
        module.register_forward_hook(lambda *call: calls.update({blocks[call[0]]: call}), with_kwargs=True)
    ids = torch.arange(3, 15)[None]
    if model.main_input_name == "pixel_values":
        model(torch.randn(1, 3, 64, 64))
    elif model.config.model_type in DECODERS:
        model.model.decoder(ids, encoder_hidden_states=torch.randn(1, 5, 64), use_cache=False)
    else:
        model(ids, use_cache=False, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))
    return dict(calls)


def first(output):
    return output[0] if isinstance(output, tuple) else output


def on_rank(torch, block, shares, ranks):
    local = copy.deepcopy(block)
    for key, tensor in local.state_dict(keep_vars=True).items():
        tensor.data = torch.tensor(shares[key])
    for module in (each for path, each in local.named_modules() if path != "indexer"):  # which every rank has whole
        module._forward_hooks.clear()
        for name in filter(lambda name, module=module: name in vars(module), SHARED):
            setattr(module, name, getattr(module, name) // ranks)
        if hasattr(module, "slope_rate"):
            module.norm.forward = module.norm.weight.mul
        if hasattr(module, "nf"):
            module.nf = module.weight.shape[1]
        if hasattr(module, "qkv_proj") and hasattr(module, "config"):  # Phi-3 asks its config
            module.config.num_attention_heads //= ranks
    return local


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.slow
def test_each_block_adds_up_over_the_ranks(torch, tmp_path, kind):
    model = small_model(kind, is_square=kind == "helium", index_n_heads=2)
    if kind in DECODERS:
        model = pytest.importorskip("tiny").with_random_values(
            getattr(sys.modules["transformers"], DECODERS[kind]), model.config
        )
    model.requires_grad_(False)
    for block in (module for module in model.modules() if hasattr(module, "slope_rate")):
        block.norm.forward = block.norm.weight.mul  # it spans the ranks, which would sum its statistics
    for key, tensor in model.state_dict().items():  # a runtime adds these once, after the sum
        if key.endswith("bias") and any(
            word in key for word in ("o_proj", "out_proj", "down", "c_proj", "fc2", "4h_to_h", ".dense.")
        ):
            tensor.zero_()
    xc.reshard(model, tmp_path, 2)
    ranks = [load_file(tmp_path / f"rank{rank}.safetensors") for rank in range(2)]
    calls = calls_of(torch, model, CASES[kind])
    assert calls
    for name, (block, args, kwargs, output) in calls.items():
        shares = [{key: rank[f"{name}.{key}"] for key in block.state_dict()} for rank in ranks]
        assert sum(share.size for share in shares[0].values()) < 0.7 * sum(p.numel() for p in block.parameters())
        kwargs = {name: None if name == "position_bias" else value for name, value in kwargs.items()}
        output = block(*args, **kwargs) if kind == "mpt" else output  # without ALiBi, which a runtime makes by rank
        assert_close(sum(first(on_rank(torch, block, s, 2)(*args, **kwargs)) for s in shares), first(output), 1e-4)


@pytest.mark.parametrize("saved", [False, True], ids=["stacked", "one by one"])
@pytest.mark.parametrize("ep_size", [2, 4])
def test_expert_parallelism(torch, tmp_path, saved, ep_size):
    source = model = transformers_model("qwen3_moe").requires_grad_(False)
    if saved:
        model.save_pretrained(source := tmp_path / "hf")
    report = xc.reshard(source, tmp_path / "ranks", 4, ep_size=ep_size)
    mlp, x, total = model.model.layers[1].mlp, torch.randn(9, 32), 0
    _, weights, chosen = mlp.gate(x)
    for rank in range(4):
        held = xc.open(tmp_path / "ranks" / f"rank{rank}.safetensors").select("model.layers.1.mlp.experts")
        run = range(4 // ep_size * (rank % ep_size), 4 // ep_size * (rank % ep_size + 1))
        assert len(held) == (3 * len(run) if saved else 2)
        for place, expert in enumerate(run):
            if saved:
                gate, up, down = (held[f"{expert}.{name}_proj.weight"].to("torch") for name in ("gate", "up", "down"))
            else:
                (gate, up), down = (
                    held["gate_up_proj"].to("torch")[place].chunk(2),
                    held["down_proj"].to("torch")[place],
                )
            assert len(gate) == 32 * ep_size // 4
            share = (weights * (chosen == expert)).sum(1, keepdim=True)
            total = total + share * ((torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T)
    assert_close(total, mlp(x[None])[0])
    assert not report.dropped and xc.compare(source, tmp_path / "ranks").ok


def olmo_hybrid(folder, value_size, key_heads=4):
    """Returns the model, and saves it with a kernel each for Q, K and V, as it is published."""
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": value_size}
    model = small_model("olmo_hybrid", linear_num_key_heads=key_heads, linear_num_value_heads=4, **sizes)
    model.requires_grad_(False).save_pretrained(folder / "thirds")
    model.save_pretrained(folder / "hf")
    state = load_file(folder / "hf" / "model.safetensors")
    for name, block in model.named_modules():
        if name.endswith("linear_attn"):
            kernels = block.conv1d.weight.split([block.key_dim, block.key_dim, block.value_dim])
            state |= {f"{name}.{part}_conv1d.weight": array(kernel) for part, kernel in zip("qkv", kernels)}
    save_file(state, folder / "hf" / "model.safetensors", {"format": "pt"})
    return model


@pytest.mark.parametrize(("value_size", "key_heads"), [(16, 4), (40, 4), (16, 2)])
def test_a_linear_attentions_kernels_follow_its_heads(torch, tmp_path, value_size, key_heads):
    model, name = olmo_hybrid(tmp_path, value_size, key_heads), "model.layers.0.linear_attn"
    xc.reshard(tmp_path / "hf", tmp_path / "two", 2)
    block, x, total = model.get_submodule(name), torch.randn(1, 9, 64), 0
    for rank in range(2):
        share = {key: array(t) for key, t in xc.open(tmp_path / "two" / f"rank{rank}.safetensors").select(name).items()}
        share["conv1d.weight"] = np.concatenate([share[f"{part}_conv1d.weight"] for part in "qkv"])
        local = on_rank(torch, block, share, 2)
        local.conv1d.groups //= 2
        total = total + local(x)
    assert_close(total, block(x), 1e-4)
    for source in (tmp_path / "thirds", model):  # transformers saves three equal kernels, whatever the sizes
        if (value_size, key_heads) == (16, 4):
            xc.reshard(source, tmp_path / "other", 2, overwrite=True)
            continue
        with pytest.raises(xc.MismatchError, match="conv1d"):
            xc.reshard(source, tmp_path / "other", 2)
    if key_heads == 2:
        with pytest.raises(xc.MismatchError, match="linear_attn"):
            xc.reshard(tmp_path / "hf", tmp_path / "four", 4)


def test_a_merger_of_patches_adds_up_over_the_ranks(torch, tmp_path):
    model = small_model("qwen3_vl_moe", deepstack_visual_indexes=[0]).requires_grad_(False)
    name, x = "model.visual.deepstack_merger_list.0", torch.randn(8, 64)
    (merger := model.get_submodule(name)).linear_fc2.bias.zero_()
    xc.reshard(model, tmp_path, 2)
    ranks = [xc.open(tmp_path / f"rank{rank}.safetensors").select(name) for rank in range(2)]
    assert_close(sum(on_rank(torch, merger, {k: array(t) for k, t in r.items()}, 2)(x) for r in ranks), merger(x), 1e-4)


def test_the_cross_attention_of_a_decoder_that_has_no_encoder(tmp_path):
    model, name = small_model("trocr"), "model.decoder.layers.0.encoder_attn"
    xc.reshard(model, tmp_path, 2)
    share, block = xc.open(tmp_path / "rank1.safetensors").select(name), model.get_submodule(name)
    assert_same(share["k_proj.weight"], block.k_proj.weight[32:])
    assert_same(share["out_proj.weight"], block.out_proj.weight[:, 32:])


def test_only_qwen3_nexts_linear_attention_is_asked_about(tmp_path):
    with pytest.raises(xc.MismatchError) as caught:
        xc.reshard(small_model("qwen3_next"), tmp_path, 2)
    assert all(".linear_attn." in key for key in caught.value.details["keys"])


def test_an_ep_size_that_does_not_fit(tmp_path):
    for name, ep_size, words in (("mixtral", 3, "must divide"), ("llama", 2, "no experts")):
        with pytest.raises(xc.MismatchError, match=words):
            xc.reshard(transformers_model(name), tmp_path, 4, ep_size=ep_size)


def test_a_norm_over_all_heads_is_cut_and_one_for_each_head_is_not(tmp_path):
    for kind, size in (("olmo2", 32), ("qwen3", 16)):
        report = xc.reshard(small_model(kind), tmp_path / kind, 2)
        assert load_file(tmp_path / kind / "rank1.safetensors")["model.layers.0.self_attn.q_norm.weight"].shape == (
            size,
        )
        assert ("q_norm" in str(report)) == (kind == "olmo2")


@pytest.mark.parametrize(
    "more",
    [
        {"mlp.other.weight": (48, 48)},
        {"self_attn.sinks": (6,)},
        {"self_attn.q_norm.weight": (48,)},
        {"mixer.a.weight": (96, 48), "mixer.b.weight": (48, 96)},
    ],
    ids=str,
)
def test_a_block_that_cannot_be_cut_completely_is_refused_with_a_way_on(tmp_path, more):
    more = {f"model.layers.0.{key}": values(shape) for key, shape in more.items()}
    xc.convert(llama_state() | more, source := tmp_path / "a.safetensors", layout="torch")
    error = json.loads(cli("reshard", source, tmp_path / "two", "--tp", 2, "--json").stdout)["error"]
    assert error["details"]["keys"] == list(more)
    assert cli("reshard", source, tmp_path / "two", "--tp", 2, *error["fixes"][1]["flags"]).exit_code == 0
    block = next(iter(more)).removesuffix(".weight").rpartition(".")[0]
    assert_same(xc.open(tmp_path / "two" / "rank1.safetensors").select(block), xc.open(source).select(block))


@pytest.mark.parametrize(
    ("kind", "settings", "odd"),
    [("doge", {}, "v_proj"), ("stablelm", {"qk_layernorm": True}, "norms.0"), ("luke", {}, "e2e_query")],
)
def test_an_attention_with_a_part_that_cannot_follow_the_heads_is_asked_about(tmp_path, kind, settings, odd):
    small_model(kind, **settings).save_pretrained(source := tmp_path / "whole")
    error = json.loads(cli("reshard", source, tmp_path / "two", "--tp", 2, "--json").stdout)["error"]
    block = next(key for key in error["details"]["keys"] if odd in key).partition(odd)[0].partition("k_layernorm")[0]
    assert cli("reshard", source, tmp_path / "two", "--tp", 2, *error["fixes"][1]["flags"]).exit_code == 0
    assert_same(xc.open(tmp_path / "two" / "rank1.safetensors").select(block), xc.open(source).select(block))


def test_fused_keys_alone_do_not_tell_their_order(tmp_path):
    with pytest.raises(xc.MismatchError) as caught:
        xc.reshard(transformers_model("phi3").state_dict(), tmp_path, 2)
    assert {key.split(".")[-2] for key in caught.value.details["keys"]} == {"qkv_proj", "gate_up_proj"}


def test_head_counts_that_the_shapes_contradict(tmp_path):
    xc.convert(llama_state(), tmp_path / "hf", layout="torch", to="torch")
    (tmp_path / "hf" / "config.json").write_text(json.dumps({**LLAMA_CONFIG, "num_key_value_heads": 1}))
    with pytest.raises(xc.MismatchError, match="do not fit its config"):
        xc.reshard(tmp_path / "hf", tmp_path / "two", 2)


def test_paddlenlp_copies_what_its_ranks_cannot_share(paddle, tmp_path):
    state, layer = llama_state(), "model.layers.0.self_attn."
    (tmp_path / "hf").mkdir()
    save_file(state, tmp_path / "hf" / "model.safetensors")
    (tmp_path / "hf" / "config.json").write_text(json.dumps(LLAMA_CONFIG))
    xc.reshard(tmp_path / "hf", tmp_path / "six", 6, to="paddle")
    for path in sorted((tmp_path / "six").glob("*.pdparams")):
        rank = paddle.load(str(path), return_numpy=True)
        assert_same(rank[layer + "k_proj.weight"], state[layer + "k_proj.weight"].T)
        assert_same(rank["model.embed_tokens.weight"], state["model.embed_tokens.weight"])
        assert rank[layer + "q_proj.weight"].shape == (48, 8)
        paddle.save(rank, str(path))  # as PaddleNLP would, without our record
    xc.convert(tmp_path / "six", tmp_path / "back", to="torch")
    assert_same(xc.open(tmp_path / "back"), state)
    assert json.loads((tmp_path / "back" / "config.json").read_text())["tensor_parallel_degree"] == 1


@pytest.mark.parametrize(
    ("name", "ep_size"), [("llama", 1), ("qwen2", 1), ("qwen3", 1), ("mixtral", 1), ("mixtral", 2)]
)
def test_tensorrt_llms_decoders_rank_by_rank(torch, tmp_path, name, ep_size):
    model = transformers_model(name, tie_word_embeddings=name == "qwen2").requires_grad_(False)
    model.save_pretrained(tmp_path / "hf")
    report = xc.reshard(tmp_path / "hf", tmp_path / "trt", 4, ep_size=ep_size, recipe="trtllm")
    config, silu = json.loads((tmp_path / "trt" / "config.json").read_text()), torch.nn.functional.silu
    layer, x, totals = model.model.layers[1], torch.randn(5, 32), [0, 0]
    ranks = [xc.open(tmp_path / "trt" / f"rank{rank}.safetensors") for rank in range(4)]
    for rank, file in enumerate(ranks):
        w = {key: tensor.to("torch") for key, tensor in file.select("transformer.layers.1").items()}
        q, k, v = (x @ w["attention.qkv.weight"].T + w.get("attention.qkv.bias", 0)).split(config["head_size"], 1)
        if name == "qwen3":
            q, k = (torch.rms_norm(t, (8,), w[f"attention.{n}_layernorm.weight"], 1e-6) for t, n in zip((q, k), "qk"))
        totals[0] += (q @ k.T / 8**0.5).softmax(1) @ v @ w["attention.dense.weight"].T
        if name != "mixtral":
            totals[1] += (silu(x @ w["mlp.fc.weight"].T) * (x @ w["mlp.gate.weight"].T)) @ w["mlp.proj.weight"].T
            continue
        scores, chosen = (x @ w["mlp.router.weight"].T).topk(config["moe"]["top_k"])
        for place, (fc, proj) in enumerate(zip(w["mlp.fc.weight"], w["mlp.proj.weight"])):
            up, gate = (x @ fc.T).chunk(2, 1)
            share = (scores.softmax(1) * (chosen == rank % ep_size * 2 + place)).sum(1, keepdim=True)
            totals[1] += share * ((silu(gate) * up) @ proj.T)
    layer.self_attn.is_causal, no_rotation = False, (torch.ones(1, 5, 8), torch.zeros(1, 5, 8))
    assert_close(totals[0], layer.self_attn(x[None], no_rotation, None)[0][0], 1e-4)
    assert_close(totals[1], layer.mlp(x[None])[0], 1e-4)
    assert_same(np.vstack([rank["lm_head.weight"] for rank in ranks]), array(model.lm_head.weight))
    assert not report.dropped and config["rotary_base"] == model.config.rope_parameters["rope_theta"]
    xc.reshard(model, tmp_path / "live", 4, ep_size=ep_size, recipe="trtllm")
    assert xc.compare(tmp_path / "live" / "rank3.safetensors", ranks[3]).ok
