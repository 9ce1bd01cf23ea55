"""A merged model computes what peft's unmerged one does, with ties, added tokens, new heads, DoRA and experts."""

import copy
import json
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

import xframe_ckpt as xc
from kit import assert_close
from test_diffs import TOKENS
from test_lora import adapted
from tiny_models import small_model, transformers_model
from xframe_ckpt.transforms.diffs import lora
from xframe_ckpt.transforms.roles import classes
from xframe_ckpt.transforms.roles.inference import infer_roles

pytestmark = pytest.mark.filterwarnings("ignore")
TIED = {"tie_word_embeddings": True}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def logits(model):
    import torch

    tokens = torch.tensor(TOKENS)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=tokens, **more)[0].detach()


def trained(base, folder, save=None, **options):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 3, **options}))
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder / "lora", **save or {})
    return model


def merged_model(folder, **options):
    """As transformers loads the merged folder, with the class that its config names."""
    import transformers

    xc.save(xc.apply_diff(folder / "base", folder / "lora", **options), folder / "merged")
    name = json.loads((folder / "merged" / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, name).from_pretrained(folder / "merged", output_loading_info=True)
    assert not report["missing_keys"]
    return model


def edit_json(path, *removed, **changes):
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in removed} | changes))


@pytest.mark.parametrize(
    ("name", "model_options", "options"),
    [
        ("llama", {}, {"target_modules": ["q_proj", "k_proj", "embed_tokens", "lm_head"], "use_dora": True}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": ["q_proj"], "trainable_token_indices": [5, 1, 2, 23]}),
        ("llama", {}, {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [1], "lm_head": [0]}}),
        ("t5", {}, {"target_modules": ["q"], "trainable_token_indices": [1, 3]}),
        ("mixtral", {}, {**EXPERTS, "rank_pattern": {"experts.down_proj": 3}, "alpha_pattern": {"gate_up_proj": 7}}),
        ("mixtral", {}, {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
        ("qwen3_moe", {"moe_intermediate_size": 32}, EXPERTS),
        ("qwen3_moe", {"moe_intermediate_size": 32}, {**EXPERTS, "target_parameters": ["experts.down_proj"]}),
    ],
)
@pytest.mark.slow
def test_a_folder_and_a_live_model_merge_to_pefts_forward_pass(torch, tmp_path, name, model_options, options):
    base = transformers_model(name, **model_options)
    base.save_pretrained(tmp_path / "base")
    live, expected = copy.deepcopy(base), logits(trained(base, tmp_path, **options))
    model = merged_model(tmp_path)
    assert_close(logits(model), expected, 1e-4)
    assert list(xc.open(tmp_path / "merged")) == list(xc.open(tmp_path / "base"))
    assert model.config.tie_word_embeddings == live.config.tie_word_embeddings
    xc.load(live, [live, tmp_path / "lora"])
    assert_close(logits(live), expected, 1e-4)


@pytest.mark.parametrize(
    ("kind", "options"), [("gpt_oss", EXPERTS), ("gpt_neox", {"target_modules": ["lm_head", "dense"]})]
)
def test_transposed_experts_and_a_renamed_head(torch, tmp_path, kind, options):
    pytest.importorskip("transformers")
    base = small_model(kind, **({"is_square": True} if kind == "gpt_oss" else {}))
    base.save_pretrained(tmp_path / "base")
    expected = logits(trained(base, tmp_path, **options))
    assert_close(logits(merged_model(tmp_path)), expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("t5", {"target_modules": ["embed_tokens"]}),
        ("bart", {"target_modules": ["lm_head"]}),
        ("roberta", {"target_modules": ["query"], "modules_to_save": ["word_embeddings"]}),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": {"lm_head": [1]}}),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [1], "lm_head": [0]}}),
    ],
)
def test_untying_keeps_the_function(torch, tmp_path, name, options):
    base = transformers_model(name, **TIED)
    base.save_pretrained(tmp_path / "base")
    if name != "llama":  # as transformers 4 wrote it
        edit_json(tmp_path / "base" / "config.json", "tie_word_embeddings", "scale_decoder_outputs")
    expected = logits(trained(base, tmp_path, **options))
    with pytest.raises(xc.DiffError, match="untie=True"):
        xc.apply_diff(tmp_path / "base", tmp_path / "lora")
    assert_close(logits(merged_model(tmp_path, untie=True)), expected, 1e-4)


def test_a_head_that_the_file_holds_apart_is_not_tied(torch, tmp_path):
    base = transformers_model("t5")
    base.lm_head.weight = torch.nn.Parameter(torch.randn_like(base.lm_head.weight))
    base.save_pretrained(tmp_path / "base")
    expected = logits(trained(base, tmp_path, target_modules=["lm_head"]))
    assert_close(logits(merged_model(tmp_path)), expected, 1e-4)


def test_the_table_knows_a_tie_without_the_class(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(classes, "model_class", lambda base: None)
    expected = logits(adapted("gpt2", tmp_path, target_modules=["wte"]))
    edit_json(tmp_path / "base" / "config.json", "tie_word_embeddings")
    assert_close(logits(merged_model(tmp_path, untie=True)), expected, 1e-4)
    adapted("bert", tmp_path / "bert", target_modules=["word_embeddings"])
    with pytest.raises(xc.DiffError, match="may tie more than its head"):
        xc.apply_diff(tmp_path / "bert" / "base", tmp_path / "bert" / "lora", untie=True)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"trainable_token_indices": [24, 25, 26]},
        {"trainable_token_indices": {"embed_tokens": [26, 24, 25]}},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_the_config_follows_added_tokens(torch, tmp_path, is_tied, options):
    base = transformers_model("llama", tie_word_embeddings=is_tied)
    base.save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(27)
    source = trained(base, tmp_path, {"save_embedding_layers": True}, **{"target_modules": ["q_proj"], **options})
    if not is_tied and "target_modules" in options:  # peft saves only the resized layer that it adapts
        with pytest.raises(xc.DiffError, match="lacks 'lm_head.weight'"):
            merged_model(tmp_path)
        return
    model = merged_model(tmp_path)
    assert model.config.vocab_size == 27
    assert_close(logits(model), logits(source), 1e-4)


@pytest.mark.parametrize("task", ["SEQ_CLS", "TOKEN_CLS"])
def test_the_config_follows_a_new_head(torch, tmp_path, task):
    library = pytest.importorskip("transformers")
    transformers_model("llama", **TIED).save_pretrained(tmp_path / "base")
    kind = library.AutoModelForSequenceClassification if task == "SEQ_CLS" else library.AutoModelForTokenClassification
    base = kind.from_pretrained(tmp_path / "base", num_labels=3)
    source = trained(base, tmp_path, task_type=task, target_modules=["q_proj", "embed_tokens"])
    assert_close(logits(merged_model(tmp_path)), logits(source), 1e-4)


@pytest.mark.parametrize("use_dora", [False, True])
def test_scale_is_pefts(torch, tmp_path, use_dora):
    source = adapted("llama", tmp_path, target_modules=["q_proj"], modules_to_save=["norm"], use_dora=use_dora)
    from peft.helpers import rescale_adapter_scale

    result = lora.apply(
        infer_roles(xc.open(tmp_path / "base")), xc.open(tmp_path / "lora"), untie=False, scale=0.5, originals={}
    )
    xc.load(model := transformers_model("llama"), result)
    with rescale_adapter_scale(source, 0.5):
        assert_close(logits(model), logits(source), 1e-4)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_a_live_models_keys_and_wrappers(torch, tmp_path, prefix):
    source = adapted("llama", tmp_path, target_modules=["q_proj"], modules_to_save=["lm_head"], use_dora=True)
    state = {prefix + k: v.numpy() for k, v in source.state_dict().items() if "lora_" in k or "lm_head" in k}
    save_file(state, tmp_path / "lora" / "adapter_model.safetensors")
    assert_close(logits(merged_model(tmp_path)), logits(source), 1e-4)


def test_an_adapter_with_the_files_keys_merges_into_a_live_model(torch, tmp_path):
    """transformers 4 had a Linear for each expert, as the files still do."""
    model = transformers_model("mixtral")
    module = "model.layers.0.block_sparse_moe.experts.1.w2"
    stack = model.model.layers[0].mlp.experts.down_proj
    a, b = torch.randn(2, stack.shape[2]), torch.randn(stack.shape[1], 2)
    expected = stack.detach().clone()
    expected[1] += b @ a
    write_adapter(tmp_path, {f"{module}.lora_A.weight": a.numpy(), f"{module}.lora_B.weight": b.numpy()})
    xc.load(model, [model, tmp_path])
    assert_close(stack, expected, 1e-5)


def write_adapter(folder, tensors, **config):
    save_file({f"base_model.model.{k}": v for k, v in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2, **config}))


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.mark.parametrize(
    "tensors", [{}, {"fc.lora_A.weight": ones(2, 4), "fc.lora_B.weight": 0 * ones(4, 2), "fc.bias": ones(4)}]
)
def test_an_adapter_that_would_change_nothing_is_refused(tmp_path, tensors):
    write_adapter(tmp_path, tensors)
    with pytest.raises(xc.DiffError, match="would change nothing"):
        xc.apply_diff({"fc.weight": ones(4, 4), "fc.bias": ones(4)}, tmp_path)


@pytest.mark.parametrize("key", ["fc.lora_A", "fc.lora_down.weight", "lora_unet_fc.alpha", "fc.ia3_l"])
def test_an_adapters_biases_are_never_added(key):
    with pytest.raises(xc.DiffError, match="holds an adapter's weights"):
        xc.apply_diff({"fc.weight": ones(4, 4), "fc.bias": ones(4)}, {key: ones(4, 2), "fc.bias": ones(4)})


def test_an_unknown_language_model_without_a_head_is_taken_for_tied(tmp_path):
    (tmp_path / "base").mkdir()
    save_file({"words.weight": ones(6, 4)}, tmp_path / "base" / "model.safetensors")
    (tmp_path / "base" / "config.json").write_text(json.dumps({"architectures": ["OwnForCausalLM"], "vocab_size": 6}))
    write_adapter(tmp_path, {"words.lora_embedding_A": ones(2, 6), "words.lora_embedding_B": ones(4, 2)})
    with pytest.raises(xc.DiffError, match="seems tied"):
        xc.apply_diff(tmp_path / "base", tmp_path, untie=True)


def test_square_experts_from_an_unknown_peft_are_refused(torch, tmp_path):
    adapted("qwen3_moe", tmp_path, {"moe_intermediate_size": 32}, target_modules=[], target_parameters=["down_proj"])
    edit_json(tmp_path / "lora" / "adapter_config.json", "peft_version")
    with pytest.raises(xc.DiffError, match="whether the LoRA needs transposing"):
        xc.apply_diff(tmp_path / "base", tmp_path / "lora")


@pytest.mark.slow
def test_planning_takes_linear_time(tmp_path):
    def seconds(layers):
        base = {f"language_model.model.layers.{n}.weight": ones(4, 4) for n in range(layers)}
        modules = [f"model.language_model.layers.{n}" for n in range(layers)]
        parts = {"A": ones(2, 4), "B": ones(4, 2)}
        tensors = {f"{module}.lora_{part}.weight": value for module in modules for part, value in parts.items()}
        write_adapter(tmp_path, tensors, alpha_pattern=dict.fromkeys(modules, 4))
        start = time.process_time()
        xc.apply_diff(base, tmp_path)
        return time.process_time() - start

    assert seconds(4000) < 30 * seconds(400)


@pytest.mark.parametrize("targets", [["q_proj", "lm_head"], ["embed_tokens", "v_proj"]])
def test_a_saved_copy_of_the_embeddings_does_not_undo_an_earlier_adapter(tmp_path, targets):
    peft, base = pytest.importorskip("peft"), transformers_model("llama")
    base.save_pretrained(tmp_path / "base")
    for name in "ab":
        trained(copy.deepcopy(base), tmp_path / name, target_modules=targets)
    model = copy.deepcopy(base)
    both = peft.PeftModel.from_pretrained(base, tmp_path / "a/lora", adapter_name="a")
    both.load_adapter(tmp_path / "b/lora", "b")
    both.base_model.set_adapter(["a", "b"])
    result = xc.load(model, [tmp_path / name for name in ("base", "a/lora", "b/lora")])
    assert_close(logits(model), logits(both))
    assert not any("lost" in note for note in result.notes)


def test_an_adapter_that_replaces_an_earlier_ones_head_says_so(tmp_path):
    base = transformers_model("llama")
    base.save_pretrained(tmp_path / "base")
    trained(copy.deepcopy(base), tmp_path / "a", target_modules=["lm_head"])
    last = trained(base, tmp_path / "b", target_modules=["q_proj"], modules_to_save=["lm_head"])
    result, model = (
        xc.apply_diff(*(tmp_path / name for name in ("base", "a/lora", "b/lora"))),
        transformers_model("llama"),
    )
    assert any("'lm_head.weight'" in note and "lost" in note for note in xc.load(model, result).notes)
    assert_close(logits(model), logits(last))


@pytest.mark.parametrize("tokens", [44, 36])
def test_barts_logits_bias_follows_the_vocabulary(tmp_path, torch, tokens):
    transformers = pytest.importorskip("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    base = transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=40, d_model=16, **sizes))
    base.final_logits_bias.normal_()
    base.save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(tokens)
    model = trained(base, tmp_path, {"save_embedding_layers": True}, target_modules=["q_proj"])
    assert_close(logits(merged_model(tmp_path)), logits(model))


def test_a_new_head_on_a_bare_model_loads_without_the_bases_prefix(tmp_path, torch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=64, **sizes)).save_pretrained(tmp_path / "base")
    tuned, model = (transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base") for _ in range(2))
    tuned = trained(tuned, tmp_path, target_modules=["query"], task_type="SEQ_CLS")
    assert xc.load(model, [tmp_path / "base", tmp_path / "lora"]).ok
    assert_close(logits(model), logits(tuned))


def test_a_folder_with_a_model_and_an_adapter(tmp_path):
    base, folder = transformers_model("llama"), tmp_path / "lora"
    base.save_pretrained(folder)
    tuned = trained(copy.deepcopy(base), tmp_path, target_modules=["q_proj"])
    assert "adapter_model.safetensors" in xc.save(folder, tmp_path / "plain").notes[0]
    assert_close(logits(type(base).from_pretrained(tmp_path / "plain")), logits(base))
    assert "adapter_model.safetensors" in xc.open([base, folder]).notes[0]
    with pytest.raises(xc.DiffError, match=r"adapter_model\.safetensors"):
        xc.apply_diff(base, folder)
    xc.save(xc.apply_diff(folder, folder / "adapter_model.safetensors"), tmp_path / "merged")
    model = type(base).from_pretrained(tmp_path / "merged")
    assert_close(logits(model), logits(tuned))


def test_a_model_written_beside_an_adapter(tmp_path):
    base, folder = transformers_model("llama"), tmp_path / "lora"
    trained(copy.deepcopy(base), tmp_path, target_modules=["q_proj"])
    before = sorted(folder.iterdir())
    with pytest.raises(xc.OutputError, match="a second time"):
        xc.save(xc.apply_diff(base, folder), folder)
    assert sorted(folder.iterdir()) == before
    with pytest.warns(UserWarning, match="from_pretrained will apply"):
        xc.save(base, folder)


@pytest.mark.parametrize("has_originals", [True, False])
@pytest.mark.parametrize("name", ["t5", "bert"])
def test_added_tokens_reach_the_layers_that_were_tied_to_a_trained_copy(tmp_path, torch, name, has_originals):
    transformers = pytest.importorskip("transformers")
    if name == "t5":
        config = transformers.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
        base, target, copied = transformers.T5ForConditionalGeneration(config), "q", ["shared", "lm_head"]
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        base = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=40, **sizes))
        target, copied = "query", ["word_embeddings", "decoder"]
    base.save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(44, mean_resizing=False)
    saving = {"save_embedding_layers": has_originals}
    tuned = trained(base, tmp_path, saving, target_modules=[target], modules_to_save=copied)
    if not has_originals:
        with pytest.raises(xc.DiffError, match="size of the vocabulary"):
            xc.apply_diff(tmp_path / "base", tmp_path / "lora", untie=True)
        return
    xc.save(xc.apply_diff(tmp_path / "base", tmp_path / "lora", untie=True), tmp_path / "merged")
    merged, tokens = type(base).from_pretrained(tmp_path / "merged").eval(), torch.tensor([[1, 43, 7, 41]])
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if name == "t5" else {})
    assert_close(merged(**inputs).logits, tuned.eval()(**inputs).logits, 1e-4)
