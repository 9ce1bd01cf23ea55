"""The table of architectures, and the libraries that it comes from."""

import json

import pytest

import xframe_ckpt as xc
from kit import ROOT, assert_same, needs_transformers, run_python, values
from tiny_models import small_model, transformers_llava, transformers_model
from xframe_ckpt.transforms.roles import table

pytestmark = needs_transformers

SAMPLE = ["vit", "dinov2", "llava", "mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "qwen2_5_vl", "gpt_neox", "mamba"]
SAMPLE += ["diffusers/UNet2DModel", "diffusers/FluxTransformer2DModel", "timm/test_vit", "timm/convnext_atto"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_sweep(paddle, name):
    sweep = pytest.importorskip("sweep")
    assert sweep.outcomes(name) == dict.fromkeys(sweep.JOBS, ("right", ""))


@pytest.mark.slow
def test_the_table_is_what_the_installed_libraries_say(paddle):
    names = ["llama", "phi3", "gpt_oss", "llava", "bert", "diffusers/FluxTransformer2DModel", "timm/convit"]
    result = run_python(ROOT / "tools" / "make_table.py", *names)
    assert result.returncode == 0, result.stderr
    for name, row in json.loads(result.stdout).items():
        assert table.architecture(name.replace("convit", "convit_tiny")).data == row, f"run make table: {name}"


def test_the_table_is_json_with_a_line_for_each_name():
    rows = json.loads(table.PATH.read_text())
    assert len(rows) == table.PATH.read_text().count("\n") - 2 > 1500
    assert all(table.architecture(name).data for name in list(rows)[::20])


@pytest.mark.slow
def test_no_framework_is_imported_for_an_architecture_in_the_table(tmp_path):
    model = transformers_model("deepseek_v3")
    model.save_pretrained(tmp_path / "hf")
    script = "import sys, xframe_ckpt as xc; xc.convert(*sys.argv[1:]); assert 'torch' not in sys.modules"
    result = run_python("-c", script, tmp_path / "hf", tmp_path / "a.pdparams")
    assert result.returncode == 0, result.stderr
    written, mlp = xc.open(tmp_path / "a.pdparams").select("model.layers.1.mlp"), model.model.layers[1].mlp
    assert_same(written["gate.weight"], mlp.gate.weight.T)
    assert_same(written["experts.3.up_proj.weight"], mlp.experts.gate_up_proj[3, 32:].T)


@pytest.mark.parametrize("name", ["vit", "mixtral", "qwen3_moe", "llava"])
@pytest.mark.slow
def test_a_model_and_its_folder_load_compare_and_diff(torch, tmp_path, name):
    base, tuned, model = (
        transformers_llava(seed) if name == "llava" else transformers_model(name, seed) for seed in range(3)
    )
    base.save_pretrained(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "tuned")
    assert xc.load(model, tmp_path / "base").ok
    assert_same(model.state_dict(), base.state_dict())
    assert xc.compare(model, tmp_path / "base").ok and not xc.compare(tmp_path / "tuned", model).ok
    xc.save(xc.make_diff(tmp_path / "base", tmp_path / "tuned"), tmp_path / "diff.safetensors")
    assert xc.load_diff_checkpoint(model, tmp_path / "diff.safetensors", ()).ok
    assert_same(model.state_dict(), tuned.state_dict())
    xc.convert(tmp_path / "base", tmp_path / "a.pdparams")
    assert xc.load(model, tmp_path / "a.pdparams").ok
    assert_same(model.state_dict(), base.state_dict())


def test_old_keys_load_as_in_from_pretrained(torch, tmp_path):
    source, model = transformers_model("bert").bert, transformers_model("bert", 1).bert
    state = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in source.state_dict().items()
    }
    result = xc.load(model, {**state, "embeddings.position_ids": torch.arange(4)[None]})
    assert result.ok and "position_ids" in result.notes[0]
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(("name", "dtype"), [("deepseek_v3", "bfloat16"), ("t5", "float16"), ("t5", "bfloat16")])
def test_a_cast_keeps_in_float32_what_transformers_does(torch, tmp_path, name, dtype):
    model = transformers_model(name)
    model.save_pretrained(tmp_path / "hf")
    type(model).from_pretrained(tmp_path / "hf", dtype=getattr(torch, dtype)).save_pretrained(tmp_path / "theirs")
    xc.convert(tmp_path / "hf", tmp_path / "ours", to="torch", dtype=dtype)
    assert_same(xc.open(tmp_path / "ours"), xc.open(tmp_path / "theirs"))


def test_the_other_linears_speak_for_a_square_weight_with_a_bias(tmp_path):
    state = {"a.weight": values((4, 6)), "a.bias": values((4,)), "b.weight": values((4, 4)), "b.bias": values((4,))}
    xc.convert(state, tmp_path / "a.pdparams")
    assert_same(xc.open(tmp_path / "a.pdparams")["b.weight"], state["b.weight"].T)
    for more in ({"c.weight": values((4, 6)), "c.bias": values((6,))}, {"c.weight": values((4, 4))}):
        with pytest.raises(xc.LayoutError):
            xc.convert(state | more, tmp_path / "b.pdparams", layout="torch")


def test_a_folder_that_paddleformers_would_misread_names_the_recipe(tmp_path):
    transformers_model("qwen3").save_pretrained(tmp_path / "hf")
    assert "'paddleformers'" in str(xc.convert(tmp_path / "hf", tmp_path / "a", to="paddle"))
    assert not xc.convert(tmp_path / "hf", tmp_path / "b", to="paddle", recipe="paddleformers").notes


@pytest.mark.slow
def test_a_renamed_tower_with_a_built_in_attention_layer_loads_from_paddle(paddle, tmp_path):
    source, model = small_model("gemma3", depth=1), small_model("gemma3", depth=1)
    source.save_pretrained(tmp_path / "hf")
    xc.convert(tmp_path / "hf", tmp_path / "a.pdparams")
    assert "vision_tower.head.attention.q_proj.weight" in xc.open(tmp_path / "a.pdparams")
    assert xc.load(pytest.importorskip("tiny").randomized(model), tmp_path / "a.pdparams").ok
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("size", [48, 32, 64], ids=["oblong", "square gate_up", "square down"])
def test_experts_that_the_library_loads_either_way_round(torch, tmp_path, size):
    from safetensors.torch import load_file, save_file

    base, tuned = (small_model("qwen3_vl_moe", depth=1, moe_intermediate_size=size) for _ in range(2))
    changed = [key for key in tuned.state_dict() if "experts" in key]
    for key in changed:
        tuned.state_dict()[key][0, 1] += 1
    for name, model in (("base", base), ("tuned", tuned)):
        model.save_pretrained(tmp_path / name)
        state = load_file(path := tmp_path / name / "model.safetensors")
        save_file(state | {key: state[key].transpose(1, 2).contiguous() for key in changed}, path, {"format": "pt"})
    assert xc.compare(base, tmp_path / "base").ok and not xc.make_diff(tmp_path / "base", base)
    assert sorted(xc.compare(tmp_path / "base", tuned).different) == sorted(changed)
    xc.save(xc.make_diff(tmp_path / "base", tuned), tmp_path / "diff.safetensors")
    assert xc.compare(xc.apply_diff(tmp_path / "base", tmp_path / "diff.safetensors"), tmp_path / "tuned").ok
    assert xc.load_diff_checkpoint(base, tmp_path / "diff.safetensors", ()).ok
    assert_same(base.state_dict(), tuned.state_dict())


def wan(torch):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 24, "text_dim": 24, "freq_dim": 24}
    model_class = pytest.importorskip("diffusers").WanTransformer3DModel
    return model_class(**sizes, num_layers=1, image_dim=24, added_kv_proj_dim=24)


@pytest.mark.parametrize("options", [{}, {"format": "torch"}, {"max_shard_size": "20KB"}], ids=str)
def test_diffusers_opens_the_folder_that_comes_back(torch, tmp_path, options):
    (model := wan(torch)).save_pretrained(tmp_path / "hf")
    xc.convert(tmp_path / "hf", tmp_path / "pd", to="paddle")
    xc.convert(tmp_path / "pd", tmp_path / "hf", to="torch", overwrite=True, **options)
    assert (tmp_path / "hf" / "diffusion_pytorch_model.safetensors").exists() == (not options)
    assert_same(type(model).from_pretrained(tmp_path / "hf").state_dict(), model.state_dict())


def test_a_cast_keeps_in_float32_what_diffusers_does_in_layers_that_few_configs_have(torch, tmp_path):
    (model := wan(torch)).save_pretrained(tmp_path / "hf")
    xc.convert(tmp_path / "hf", tmp_path / "ours", to="torch", dtype="bfloat16")
    theirs = type(model).from_pretrained(tmp_path / "hf", torch_dtype=torch.bfloat16).state_dict()
    assert theirs["condition_embedder.image_embedder.norm1.weight"].dtype == torch.float32
    assert_same(xc.open(tmp_path / "ours"), theirs)
