"""Recipes against the real classes of the Paddle ecosystem, and against their recorded keys and shapes.

`make test-ecosystem` runs the real classes. With RECORD=1 it also rewrites ecosystem/shapes.json from them.
"""

import json
import os
import subprocess

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import ROOT, SMOLLM, TOKENS, Framework, array, assert_close, assert_same, cli, needs_transformers, values
from tiny_models import transformers_model
from xframe_ckpt.base.text import folded

SHAPES = ROOT / "tests" / "ecosystem" / "shapes.json"
# The recipe, the tiny model and the library's class; then a published model, where a small one exists.
CASES = {
    "paddlenlp bert BertForPretraining": "google-bert/bert-base-uncased",
    "paddlenlp roberta RobertaForMaskedLM": "FacebookAI/roberta-base",
    "paddlenlp gpt2 GPTForCausalLM": "openai-community/gpt2",
    "paddlenlp-fused gpt2 GPTForCausalLM": "openai-community/gpt2",
    "paddlenlp t5 T5ForConditionalGeneration": "google-t5/t5-small",
    "paddlenlp llama LlamaForCausalLM": SMOLLM,
    "paddlenlp-fused llama LlamaForCausalLM": SMOLLM,
    "paddleformers llama LlamaForCausalLM": SMOLLM,
    "paddleformers phi3 Phi3ForCausalLM": None,
    "paddleformers ernie4_5 Ernie4_5ForCausalLM": None,
    "paddleformers qwen2 Qwen2ForCausalLMDeprecated": None,
    "paddleformers qwen3 Qwen3ForCausalLMDeprecated": None,
    "paddleformers qwen3_moe Qwen3MoeForCausalLMDeprecated": None,
    "paddleformers ernie4_5_moe Ernie4_5_MoeForCausalLM": None,
    "paddleformers deepseek_v3 DeepseekV3ForCausalLM": None,
}


def logits(model, tokens):
    import torch

    tokens = torch.tensor(tokens)
    with torch.no_grad():
        return array(model(tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))[0])


def by_pattern(shapes):
    return {folded(key): list(shape) for key, shape in sorted(shapes.items())}


@pytest.mark.parametrize("case", CASES)
def test_keys_and_shapes_are_the_real_classes_and_the_way_back_loads(tmp_path, case):
    recipe, name, _ = case.split()
    model = transformers_model(name)
    model.save_pretrained(tmp_path / "hf")
    assert cli("convert", tmp_path / "hf", tmp_path / "pd", "--to", "paddle", "--recipe", recipe).exit_code == 0
    assert (
        by_pattern({key: t.shape for key, t in xc.open(tmp_path / "pd").items()})
        == json.loads(SHAPES.read_text())[case]
    )
    xc.convert(tmp_path / "pd", tmp_path / "back", to="torch", recipe=recipe)
    assert_same(logits(type(model).from_pretrained(tmp_path / "back"), [[3, 4, 5]]), logits(model, [[3, 4, 5]]))


def run_in_library(library, class_name, folder, tokens):
    script = ROOT / "tests/ecosystem/in_library.py"
    command = [ROOT / f".venv-{library}/bin/python", script, library, class_name, folder, json.dumps(tokens)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


# Settings that PaddleFormers spells differently: the tiny model's changes, and what its config must then say.
SETTINGS = {
    "ernie4_5": ({"use_bias": True}, {"mlp_bias": True}),
    "ernie4_5_moe": ({"use_bias": True}, {"mlp_bias": True, "lm_head_bias": True}),
    "qwen3_moe": ({"use_sliding_window": True, "sliding_window": 2}, {"layer_types": ["sliding_attention"] * 2}),
    "deepseek_v3": ({"rope_scaling": None, "rope_theta": 50.0}, {"rope_scaling": {"type": "default", "factor": 1.0}}),
}


@pytest.mark.parametrize("in_library", [False, pytest.param(True, marks=pytest.mark.ecosystem)])
@pytest.mark.parametrize("name", SETTINGS)
def test_settings_that_paddleformers_spells_differently(tmp_path, name, in_library):
    model, folder, tokens = transformers_model(name, **SETTINGS[name][0]), tmp_path / "pd", [[3, 4, 5, 6, 7, 8]]
    model.save_pretrained(tmp_path / "hf")
    xc.convert(tmp_path / "hf", folder, to="paddle", recipe="paddleformers")
    assert json.loads((folder / "config.json").read_text()).items() >= SETTINGS[name][1].items()
    if in_library:
        class_name = next(case.split()[2] for case in CASES if case.startswith(f"paddleformers {name} "))
        run_in_library("paddleformers", class_name, folder, tokens)
        if name != "ernie4_5_moe":
            assert_close(np.load(folder / "logits.npy"), logits(model, tokens))
    xc.convert(folder / "saved" if in_library else folder, tmp_path / "back", to="torch", recipe="paddleformers")
    assert_close(logits(type(model).from_pretrained(tmp_path / "back"), tokens), logits(model, tokens))


def test_what_paddleformers_computes_is_what_comes_back(tmp_path):
    for name in ("qwen3_moe", "ernie4_5"):
        transformers_model(name, **SETTINGS[name][0]).save_pretrained(tmp_path / "hf" / name)
        xc.convert(tmp_path / "hf" / name, tmp_path / name, to="paddle", recipe="paddleformers")
    config = json.loads((path := tmp_path / "qwen3_moe" / "config.json").read_text())
    path.write_text(json.dumps({**config, "layer_types": None}))
    xc.convert(path.parent, tmp_path / "back", to="torch", recipe="paddleformers")
    assert not json.loads((tmp_path / "back" / "config.json").read_text())["use_sliding_window"]
    trained = {**xc.open(tmp_path / "ernie4_5"), "model.norm.bias": values((32,))}
    xc.convert(trained, tmp_path / "ernie4_5" / "trained.pdparams", layout="same")
    with pytest.raises(xc.RuleError, match="no counterpart for 'model.norm.bias'"):
        xc.convert(tmp_path / "ernie4_5" / "trained.pdparams", tmp_path / "a.pt", recipe="paddleformers")


@pytest.mark.parametrize("factor", [None, 8.0, 32.0])
def test_metas_scaled_rope_and_the_context_length(torch, tmp_path, factor):
    scaling = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": factor}
    scaling = factor and {**scaling, "original_max_position_embeddings": 8192}
    model = transformers_model("llama", rope_scaling=scaling, max_position_embeddings=20_000)
    model.save_pretrained(tmp_path / "hf")
    assert ("rope_scaling" in str(xc.reshard(tmp_path / "hf", tmp_path / "meta", 2, recipe="meta"))) == (factor == 32)
    params = json.loads((tmp_path / "meta" / "params.json").read_text())
    assert params.get("use_scaled_rope", False) == bool(factor) and "max_seq_len" not in params
    assert not xc.convert(tmp_path / "meta", tmp_path / "back", to="torch", recipe="meta").notes
    back = type(model).from_pretrained(tmp_path / "back")
    assert back.config.max_position_embeddings == 20_000
    assert_same(back.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)
    for path in (tmp_path / "meta").glob("*.pth"):  # as Meta's own files are, without our record
        torch.save(torch.load(path), path)
    report = xc.convert(tmp_path / "meta", tmp_path / "theirs", to="torch", recipe="meta")
    assert "max_position_embeddings" in str(report) and ("factor of 8" in str(report)) == bool(factor)
    theirs = type(model).from_pretrained(tmp_path / "theirs").model.rotary_emb.inv_freq
    assert theirs.equal(model.model.rotary_emb.inv_freq) == (factor != 32)


@pytest.mark.ecosystem
@pytest.mark.parametrize(
    ("case", "published"), [*((case, None) for case in CASES), *(item for item in CASES.items() if item[1])]
)
def test_in_the_librarys_own_class(torch, pretrained, big_tmp, case, published):
    (recipe, name, class_name), folder = case.split(), big_tmp / "pd"
    library, model, tokens = recipe.removesuffix("-fused"), transformers_model(name), TOKENS
    if published:
        source = pretrained(published)
        model = type(model).from_pretrained(source, dtype=torch.float32)
    else:
        source, tokens = big_tmp / "hf", (np.array(TOKENS) % 20 + 3).tolist()
        model.save_pretrained(source)
    xc.convert(source, folder, to="paddle", recipe=recipe, dtype="float32")
    run_in_library(library, class_name, folder, tokens)
    if name != "ernie4_5_moe":
        assert_close(np.load(folder / "logits.npy"), logits(model, tokens))
    xc.convert(folder / "saved", big_tmp / "back", to="torch", recipe=recipe)
    assert_close(
        logits(type(model).from_pretrained(big_tmp / "back", dtype=torch.float32), tokens), logits(model, tokens)
    )
    if os.environ.get("RECORD") and not published:
        known = json.loads(SHAPES.read_text()) | {case: by_pattern(json.loads((folder / "shapes").read_text()))}
        tables = (
            f" {json.dumps(c)}: {{\n" + ",\n".join(f"  {json.dumps(k)}: {v}" for k, v in table.items()) + "\n }"
            for c, table in known.items()
        )
        SHAPES.write_text("{\n" + ",\n".join(tables) + "\n}\n")


@pytest.mark.hub
@needs_transformers
def test_paddle_vision(pretrained, torch, paddle, big_tmp):
    from transformers import ResNetForImageClassification

    folder, images, model = pretrained("microsoft/resnet-50"), values((1, 3, 96, 96)), paddle.vision.models.resnet50()
    xc.convert(folder, big_tmp / "pd", to="paddle", recipe="paddle-vision")
    Framework("paddle").stock_load_all(model, paddle.load(str(big_tmp / "pd" / "model_state.pdparams"))).eval()
    assert_close(
        Framework("paddle").run(model, images),
        ResNetForImageClassification.from_pretrained(folder)(torch.tensor(images)).logits,
    )
    xc.convert(big_tmp / "pd", big_tmp / "back", to="torch", recipe="paddle-vision")
    assert xc.compare(folder, big_tmp / "back").ok
    assert xc.load(paddle.vision.models.resnet18(), pretrained("timm/resnet18.a1_in1k"), recipe="paddle-vision").ok


def test_a_tied_head_becomes_paddlenlps_own_transposed_tensor(tmp_path):
    model = transformers_model("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "hf")
    xc.convert(tmp_path / "hf", tmp_path / "a.pdparams", recipe="paddlenlp")
    assert_same(xc.open(tmp_path / "a.pdparams")["lm_head.weight"], model.lm_head.weight.T)


def test_gpt2_without_our_record_goes_back_to_conv1d(paddle, tmp_path):
    model = transformers_model("gpt2").transformer
    xc.convert(model, tmp_path / "a.pdparams")
    paddle.save(paddle.load(str(tmp_path / "a.pdparams")), str(tmp_path / "b.pdparams"))
    xc.convert(tmp_path / "b.pdparams", tmp_path / "c.pt")
    assert xc.compare(tmp_path / "c.pt", model).ok


def test_a_recipe_that_does_not_fit_says_what_it_knows(tmp_path):
    with pytest.raises(xc.RuleError, match="knows BERT.*none of them.*'qwen2'"):
        xc.convert(transformers_model("qwen2"), tmp_path / "a.pdparams", recipe="paddlenlp")
    assert "paddleformers" in json.loads(cli("recipes", "--json").stdout)["recipes"]


@needs_transformers
def test_an_architecture_that_the_table_lacks_gets_its_roles_from_transformers(torch, tmp_path):
    from transformers import DistilBertConfig, DistilBertModel

    model = DistilBertModel(
        DistilBertConfig(vocab_size=8, dim=8, hidden_dim=8, n_layers=1, n_heads=2, max_position_embeddings=8)
    )
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["model_type"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = xc.convert(tmp_path, tmp_path / "out" / "a.pdparams")
    turned = {key for key, fate in report.fates.items() if "transposed" in fate}
    assert turned == {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    (tmp_path / "config.json").write_text(json.dumps({**config, "auto_map": {"AutoModel": "remote.Model"}}))
    with pytest.raises(xc.LayoutError):
        xc.convert(tmp_path, tmp_path / "out" / "b.pdparams")


def test_a_setting_is_carried_over_or_named(tmp_path):
    transformers_model("llama").save_pretrained(tmp_path / "hf")
    assert not xc.convert(tmp_path / "hf", tmp_path / "meta", to="torch", recipe="meta").notes
    params = json.loads((tmp_path / "meta" / "params.json").read_text())
    (tmp_path / "meta" / "params.json").write_text(json.dumps({**params, "sliding_window": 4, "max_seq_len": 99}))
    (note,) = xc.convert(tmp_path / "meta", tmp_path / "back", to="torch", recipe="meta").notes
    assert "'sliding_window'" in note
    assert json.loads((tmp_path / "back" / "config.json").read_text())["max_position_embeddings"] == 99
    with pytest.raises(xc.RuleError, match="head_dim"):
        xc.convert(transformers_model("llama", head_dim=16), tmp_path / "a.pdparams", recipe="paddlenlp")


def test_paddlenlps_tied_checkpoint_without_a_head_stays_tied(tmp_path):
    model = transformers_model("llama", tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path / "nlp")
    state = {f"llama.{key}": array(v.T if "_proj" in key else v) for key, v in model.model.state_dict().items()}
    xc.convert(state, tmp_path / "nlp" / "model_state.pdparams", layout="paddle")
    xc.convert(tmp_path / "nlp", tmp_path / "hf", to="torch", recipe="paddlenlp")
    assert_same(logits(type(model).from_pretrained(tmp_path / "hf"), [[3, 4]]), logits(model, [[3, 4]]))
