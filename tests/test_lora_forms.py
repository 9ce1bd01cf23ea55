"""Paddle's LoRA files, and adapters that stay unmerged. tests/ecosystem/lora.py made the samples and their logits."""

import copy
import os
import shutil
import subprocess

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import ROOT, assert_close, cli
from test_lora import adapted
from test_lora_models import EXPERTS, TIED, edit_json, logits, trained
from tiny_models import transformers_model

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = ROOT / "tests" / "samples" / "lora"
each_library = pytest.mark.parametrize("library", ["paddleformers", "paddlenlp"])


def torch_llama(library, source=None):
    """The samples' base, or `source`, in transformers."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config)
    xc.load(model, source or SAMPLES / library / "base", recipe=library)
    return model


def assert_computes_as(library, model):
    import torch

    ours = model.eval()(torch.tensor([[3, 1, 4, 1, 5]])).logits.detach()
    assert_close(ours, np.load(SAMPLES / library / "logits.npy"), 1e-4)


@each_library
def test_paddles_lora_merges_into_a_base_of_either_framework(torch, tmp_path, library):
    folder = SAMPLES / library
    assert_computes_as(library, torch_llama(library, [folder / "base", folder / "lora"]))
    model = torch_llama(library)
    model.save_pretrained(tmp_path / "base")
    xc.load(model, [tmp_path / "base", folder / "lora"])
    assert_computes_as(library, model)


@each_library
def test_peft_loads_what_paddle_trained(torch, tmp_path, library):
    peft, base = pytest.importorskip("peft"), torch_llama(library)
    xc.convert(SAMPLES / library / "lora", tmp_path / "peft", to="torch", like=base if library == "paddlenlp" else None)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "peft")
    assert_computes_as(library, model)
    for key, parameter in model.named_parameters():
        parameter.data.mul_(".default" not in key)
    assert xc.load(model, SAMPLES / library / "lora").ok
    assert_computes_as(library, model)


@each_library
@pytest.mark.ecosystem
def test_paddles_libraries_compute_the_same(library):
    command = [ROOT / f".venv-{library}/bin/python", ROOT / "tests/ecosystem/lora.py", "check", SAMPLES]
    path = os.pathsep.join([str(ROOT), str(ROOT / "adapters")])
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": path})
    assert result.returncode == 0, result.stderr[-3000:]


def test_a_paddle_lora_still_restores_as_part_of_a_training_run(paddle):
    layer = paddle.nn.Layer()
    layer.lora_A, layer.lora_B = layer.create_parameter([16, 2]), layer.create_parameter([2, 8])
    source, prefix = SAMPLES / "paddlenlp" / "lora", "llama.layers.0.self_attn.k_proj"
    xc.restore(source, {"model": layer}, select={"model": prefix})
    assert np.array_equal(layer.lora_B.numpy(), xc.open(source)[f"{prefix}.lora_B"])


def test_pefts_form_converts_to_the_file_that_paddleformers_saved(tmp_path):
    source = SAMPLES / "paddleformers" / "lora"
    assert cli("convert", source, tmp_path / "peft", "--to", "torch").exit_code == 0
    xc.convert(tmp_path / "peft", tmp_path / "paddle", to="paddle")
    ours, theirs = xc.open(tmp_path / "paddle"), xc.open(source)
    assert ours.keys() == theirs.keys() and all(np.array_equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize("flag", ["pissa", "loraga", "do_qat", "tensor_parallel_degree", "use_mora"])
def test_paddles_variants_are_refused_by_name(tmp_path, flag):
    shutil.copytree(SAMPLES / "paddlenlp" / "lora", tmp_path / "lora")
    edit_json(tmp_path / "lora" / "lora_config.json", **{flag: 2})
    with pytest.raises(xc.DiffError, match=f"uses .*{flag}"):
        xc.apply_diff(SAMPLES / "paddlenlp" / "base", tmp_path / "lora")


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"rank_pattern": {"k_proj": 2}}, {"modules_to_save": ["lm_head"]}, {"lora_bias": True}],
)
def test_what_paddle_cannot_hold_is_refused(torch, tmp_path, options):
    adapted("llama", tmp_path, target_modules=["q_proj", "k_proj"], **options)
    with pytest.raises(xc.DiffError, match="merge it into its base"):
        xc.convert(tmp_path / "lora", tmp_path / "out", to="paddle")


def test_fused_attention_does_not_cross_frameworks(torch, tmp_path):
    adapted("phi3", tmp_path, target_modules=["qkv_proj"])
    with pytest.raises(xc.DiffError, match="may order differently"):
        xc.convert(tmp_path / "lora", tmp_path / "out", to="paddle")


@pytest.mark.parametrize(
    ("name", "model_options", "options"),
    [
        ("llama", {}, {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True, "modules_to_save": ["norm"]}),
        ("llama", TIED, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["q_proj"], "trainable_token_indices": [1, 2]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {}, {"target_modules": ["c_attn"], "bias": "all"}),
        ("mixtral", {}, EXPERTS),
    ],
)
def test_an_adapter_loads_into_a_live_peft_model(torch, tmp_path, name, model_options, options):
    base = transformers_model(name, **model_options)
    model = trained(copy.deepcopy(base), tmp_path / "other", **options)
    expected = logits(trained(base, tmp_path, **options))
    assert xc.load(model, tmp_path / "lora").ok
    assert_close(logits(model), expected, 1e-6)


def test_only_the_active_adapter_is_loaded(torch, tmp_path):
    options = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    expected = logits(trained(transformers_model("llama"), tmp_path, **options))
    model = trained(transformers_model("llama"), tmp_path / "other", **options)
    before = logits(model)
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.set_adapter("second")
    xc.load(model, tmp_path / "lora")
    assert_close(logits(model), expected, 1e-6)
    model.set_adapter("default")
    assert_close(logits(model), before, 1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"lora_alpha": 5}, "scales"), ({"target_modules": ["q_proj", "k_proj"]}, "k_proj"), ({"use_dora": True}, "magn")],
)
def test_a_lora_model_of_another_config_is_refused(torch, tmp_path, options, words):
    trained(transformers_model("llama"), tmp_path, target_modules=["q_proj"])
    model = trained(transformers_model("llama"), tmp_path / "other", **{"target_modules": ["q_proj"], **options})
    with pytest.raises(xc.MismatchError, match=words):
        xc.load(model, tmp_path / "lora")


def test_a_lora_run_is_restored_into_its_model(torch, tmp_path):
    model = adapted("llama", tmp_path, target_modules=["q_proj", "v_proj"])
    resumed, expected = copy.deepcopy(model), logits(model)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, resumed.parameters()):
            parameter.zero_()
    assert xc.restore(tmp_path / "lora", {"model": resumed}).ok
    assert_close(logits(resumed), expected)


def test_the_report_of_a_converted_adapter_says_where_each_tensor_came_from(tmp_path):
    report = xc.convert(SAMPLES / "paddleformers" / "lora", tmp_path / "out", to="torch")
    key = next(key for key in report.actions if key.endswith("q_proj.lora_A.weight"))
    assert not report.dropped and report.actions[key].endswith("q_proj.lora_A, transposed")


@pytest.mark.parametrize("alpha", [float("nan"), 1e300])
def test_an_alpha_that_is_no_usable_number_is_refused(tmp_path, alpha):
    adapter = shutil.copytree(ROOT / "examples" / "files" / "lora", tmp_path / "lora")
    edit_json(adapter / "adapter_config.json", lora_alpha=alpha)
    with pytest.raises(xc.SourceError, match="lora_alpha"):
        xc.apply_diff(ROOT / "examples" / "tiny-llama", adapter)
