"""PEFT's LoRA adapters as diffs. The oracle is peft's own merge."""

import copy
import dataclasses
import json
import shutil

import pytest

import xframe_ckpt as xc
from kit import ROOT, Framework, assert_close, cli, needs_transformers
from test_diffs import TOKENS, paddle_llama_for
from tiny_models import transformers_llava, transformers_model


def adapted(name, folder, model_options=None, **options):
    """Saves a base and a LoRA with random weights, and returns peft's model."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    base = transformers_llava() if name == "llava" else transformers_model(name, **model_options or {})
    base.save_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 8, **options}))
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.normal_(std=0.2)
    model.save_pretrained(folder / "lora")
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["q_proj"], "r": 16, "lora_alpha": 16, "use_rslora": True}),
        (
            "llama",
            {
                "target_modules": ["q_proj", "v_proj"],
                "rank_pattern": {"v_proj": 2, "layers.1.self_attn.q_proj": 8},
                "alpha_pattern": {"^model.layers.0.*q_proj": 3},
            },
        ),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
        ("bert", {"target_modules": ["query"], "lora_bias": True, "modules_to_save": ["seq_relationship"]}),
        ("llava", {"target_modules": ["up_proj", "k_proj"]}),
        ("resnet", {"target_modules": ["convolution"]}),
        ("resnet", {"target_modules": ["convolution"], "use_dora": True}),
        ("vit", {"target_modules": "all-linear"}),
    ],
)
@pytest.mark.slow
def test_a_lora_merges_as_peft_does(torch, tmp_path, name, options):
    expected = adapted(name, tmp_path, **options).merge_and_unload()
    assert cli("apply", tmp_path / "base", tmp_path / "lora", tmp_path / "merged").exit_code == 0
    merged = type(expected).from_pretrained(tmp_path / "merged").state_dict()
    for key, value in expected.state_dict().items():
        assert_close(merged[key], value, 1e-6)


def test_a_lora_loads_into_a_paddle_model_over_a_base_in_either_layout(torch, paddle, tmp_path):
    source = adapted("llama", tmp_path, {"tie_word_embeddings": True}, target_modules="all-linear")
    xc.convert(tmp_path / "base", tmp_path / "base.pdparams")
    for base in ("base", "base.pdparams"):
        model = paddle_llama_for(source)
        xc.load(model, [tmp_path / base, tmp_path / "lora"])
        assert_close(Framework("paddle").run(model, TOKENS), source(torch.tensor(TOKENS)).logits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
@needs_transformers
def test_a_lora_on_one_of_a_tied_pair(torch, tmp_path, target, option):
    from transformers import AutoModelForCausalLM

    source = adapted(
        "llama", tmp_path, {"tie_word_embeddings": True}, **{"target_modules": ["q_proj"], option: [target]}
    )
    tied = transformers_model("llama", tie_word_embeddings=True)
    without_config = dict(xc.open(tmp_path / "base"))
    with pytest.raises((xc.DiffError, xc.MismatchError), match="tied|one tensor"):
        xc.load(tied, [without_config, tmp_path / "lora"])
    with pytest.raises(xc.DiffError, match="untie=True"):
        xc.apply_diff(tmp_path / "base", tmp_path / "lora")
    xc.save(xc.apply_diff(tmp_path / "base", tmp_path / "lora", untie=True), tmp_path / "merged")
    tokens = torch.tensor(TOKENS)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(tokens).logits, source(tokens).logits)


def test_lora_variants_are_refused_by_name(torch, tmp_path):
    adapted("llama", tmp_path, target_modules=["q_proj"], init_lora_weights="pissa")
    with pytest.raises(xc.DiffError, match="uses pissa"):
        xc.apply_diff(tmp_path / "base", tmp_path / "lora")
    (tmp_path / "lora" / "adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(xc.DiffError, match="uses the peft_type 'IA3'"):
        xc.apply_diff(tmp_path / "base", tmp_path / "lora")


@pytest.mark.parametrize(
    ("change", "words"), [({"init_lora_weights": "astra"}, "astra"), ({"new_config": {"a": 1}}, "new_config")]
)
def test_what_is_not_known_to_be_plain_lora_is_refused(torch, tmp_path, change, words):
    adapted("llama", tmp_path, target_modules=["q_proj"])
    config = tmp_path / "lora" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(xc.DiffError, match=f"uses {words}"):
        xc.apply_diff(tmp_path / "base", tmp_path / "lora")


def test_an_adapter_without_its_config_is_not_taken_for_more_weights(torch, tmp_path):
    adapted("llama", tmp_path, target_modules=["q_proj"])
    lone = shutil.copy(tmp_path / "lora" / "adapter_model.safetensors", tmp_path / "lone.safetensors")
    with pytest.raises(xc.DiffError, match="need their adapter_config.json"):
        xc.open([tmp_path / "base", lone])


@pytest.mark.filterwarnings("ignore")
def test_stock_attention_merges_and_a_grouped_convolution_says_why_it_cannot(torch, tmp_path):
    peft = pytest.importorskip("peft")

    def merged(layer):
        model = torch.nn.ModuleDict({"part": layer})
        base = {key: value.clone() for key, value in model.state_dict().items()}
        tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["part"], init_lora_weights=False))
        tuned.save_pretrained(tmp_path)
        return xc.apply_diff(base, tmp_path), tuned.merge_and_unload().state_dict()

    ours, theirs = merged(torch.nn.MultiheadAttention(4, 2))
    assert xc.compare(ours, theirs, tolerance=1e-6).ok
    with pytest.raises(xc.DiffError, match="grouped convolution"):
        merged(torch.nn.Conv2d(4, 4, 3, groups=2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["t5", "bert"])
def test_added_tokens_keep_a_tie(torch, tmp_path, name):
    peft, base = pytest.importorskip("peft"), transformers_model(name)
    base.resize_token_embeddings(base.config.vocab_size + 3)
    base.save_pretrained(tmp_path / "base")
    model = copy.deepcopy(base)
    base.get_input_embeddings().weight.data += 1
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q", "query"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    xc.load(model, [tmp_path / "base", tmp_path / "lora"])
    assert xc.compare(model, tuned.merge_and_unload(), tolerance=1e-6).ok


def test_a_tensor_that_the_base_has_under_another_name_is_not_added_beside_it(torch, tmp_path):
    adapted("llama", tmp_path, target_modules=["q_proj"], modules_to_save=["norm"])
    base = xc.Rules(xc.Rename("model.norm.weight", "model.final.weight")).apply(xc.open(tmp_path / "base"))
    with pytest.raises(xc.DiffError, match="replaces 'model.norm.weight', which .* lacks"):
        xc.apply_diff(base, tmp_path / "lora")


@pytest.mark.filterwarnings("ignore")
def test_an_adapted_head_that_the_base_calls_otherwise_is_refused(torch, tmp_path):
    adapted("llama", tmp_path, target_modules=["lm_head"])
    base = xc.Rules([xc.Rename("lm_head.*", "out.*"), xc.Rename("*embed_tokens*", "*words*")]).apply(
        xc.open(tmp_path / "base")
    )
    with pytest.raises(xc.DiffError, match="a LoRA for 'lm_head', which .* lacks"):
        xc.apply_diff(base, tmp_path / "lora")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_a_float32_result_keeps_changes_too_small_for_a_bfloat16_base(torch, paddle, tmp_path, options):
    peft = pytest.importorskip("peft")
    base = transformers_model("llama", tie_word_embeddings=False).bfloat16()
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base.float(), peft.LoraConfig(r=2, target_modules=["q_proj", "k_proj"], **options))
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter += 1e-4 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "lora")
    expected, chain = model.merge_and_unload().state_dict(), [tmp_path / "base", tmp_path / "lora"]
    live = transformers_model("llama", seed=1, tie_word_embeddings=False)
    xc.load(live, chain)
    assert cli("apply", *chain, tmp_path / "a.pdparams", "--dtype", "float32").exit_code == 0
    written = paddle.load(str(tmp_path / "a.pdparams"), return_numpy=True)
    for key, wanted in expected.items():
        assert_close(live.state_dict()[key], wanted, 1e-6)
        assert_close(written[key] if "embed" in key else written[key].T, wanted, 1e-6)
    assert "bfloat16, which can round away" in str(xc.save(chain, tmp_path / "b.safetensors"))


@pytest.mark.parametrize(("name", "is_noted"), [("owner/base", False), ("owner/base-instruct", True), ("/base", False)])
def test_another_base_on_the_hub_is_noted(tmp_path, name, is_noted):
    adapter = shutil.copytree(ROOT / "examples" / "files" / "lora", tmp_path / "lora")
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": name}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    base = dataclasses.replace(xc.open(ROOT / "examples" / "tiny-llama"), label="hf://owner/base@v1")
    assert any("was trained on" in note for note in xc.apply_diff(base, adapter).notes) == is_noted
