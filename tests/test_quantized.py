"""Quantized checkpoints. tests/ecosystem/quantizers.py made the samples with each scheme's library."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import xframe_ckpt as xc
from kit import (
    ROOT,
    SAMPLES,
    SMOLLM,
    TOKENS,
    Framework,
    array,
    assert_close,
    assert_same,
    cli,
    digest,
    numpy_dtype,
    run_python,
    values,
)
from late_queue import pretend_device
from xframe_ckpt.base import compiled
from xframe_ckpt.checkpoint.entry import QuantizedError
from xframe_ckpt.tensors.tuning import TUNING

FOLDER = SAMPLES / "quantized"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
LLAMAS = [name for name in EXPECTED if name != "gpt-oss"]
LAYER = "model.layers.0."
Q, K, V, OUT = (f"{LAYER}self_attn.{name}_proj.weight" for name in "qkvo")


def arrays(source):
    return {key: tensor.numpy() for key, tensor in xc.open(source).items()}


def quantized_in(source):
    return json.loads(cli("inspect", source, "--json").stdout)["quantized"]


@pytest.fixture
def real(tmp_path_factory):
    """A source's real values. The first test checks these against the libraries'."""

    def dequantized(source, dtype="float32", **options):
        path = tmp_path_factory.mktemp("real") / "a.safetensors"
        xc.convert(source, path, dtype=dtype, **{"layout": "same", **options})
        return arrays(path)

    return dequantized


def assert_as_the_library(name, weights):
    for key, (dtype, expected) in EXPECTED[name].items():
        weight = array(weights[key]).astype(numpy_dtype(dtype))
        weight = weight + 0 if name == "nvfp4-modelopt" else weight  # its table has no negative zero
        assert digest(weight) == expected, key


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
@pytest.mark.parametrize("name", EXPECTED)
def test_dtype_gives_the_librarys_own_values(name, kernels, tmp_path, monkeypatch):
    if kernels == "numpy":
        monkeypatch.setattr(compiled, "kernels", None)
    dtype = next(iter(EXPECTED[name].values()))[0]
    report = xc.convert(FOLDER / name, tmp_path / "out", to="torch", dtype=dtype)
    weights = arrays(tmp_path / "out")
    assert_as_the_library(name, weights)
    assert {weight.dtype.name for weight in weights.values()} == {dtype}
    assert all(key.endswith(("weight", "bias", "_proj", "sinks")) for key in weights)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    assert "Dequantized" in str(report)


@pytest.mark.parametrize("name", EXPECTED)
def test_inspect_names_the_scheme_and_the_real_shapes(name, real):
    found = quantized_in(FOLDER / name)
    assert {key: facts["shape"] for key, facts in found.items()} == {
        key: list(weight.shape) for key, weight in real(FOLDER / name).items() if key in EXPECTED[name]
    }
    assert next(iter(found.values()))["scheme"] in cli("inspect", FOLDER / name).stdout


def float_model(fw, shapes):
    """Linear layers under the keys' own names."""
    model = fw.holder()
    for key, shape in shapes.items():
        *path, name, _ = key.split(".")
        holder = model
        for part in path:
            if not hasattr(holder, part):
                setattr(holder, part, fw.holder())
            holder = getattr(holder, part)
        setattr(holder, name, fw.linear(shape[1], shape[0], bias=False))
    return model


@pytest.mark.parametrize("through_a_queue", [False, True])
@pytest.mark.parametrize("name", LLAMAS)
@pytest.mark.slow
def test_a_float_model_gets_the_real_values(name, fw, real, through_a_queue, monkeypatch):
    if through_a_queue and fw.device == "cpu":
        pretend_device(fw, monkeypatch)
    monkeypatch.setattr(TUNING, "device_bytes", 3000)  # so that blocks end inside groups and words
    model = float_model(fw, {key: w.shape for key, w in real(FOLDER / name).items() if key in EXPECTED[name]})
    result = xc.load(model, FOLDER / name, strict=False)
    assert not result.missing_keys and "Dequantized 7 weights" in str(result)
    assert_as_the_library(name, {key: fw.out_in(weight) for key, weight in model.state_dict().items()})


@pytest.mark.parametrize("name", ["fp8-block", "gptq-8-shuffled", "packed-4-zeros", "awq", "bnb-int8"])
def test_a_model_that_holds_the_same_tensors_gets_them_exactly(name, torch):

    stored, model = arrays(FOLDER / name), torch.nn.Module()
    for key, tensor in stored.items():
        *path, leaf = key.split(".")
        holder = model
        for part in path:
            holder = holder._modules.setdefault(part, torch.nn.Module())
        holder.register_buffer(leaf, Framework("torch").tensor(np.zeros_like(tensor)))
    assert xc.load(model, FOLDER / name).ok
    assert_same(model.state_dict(), stored)


UNCUTTABLE = {"gptq-3", "gptq-2-partial-group", "bnb-fp4"}  # two ranks would cut through a word, a group or a block


def one_rank(folder, rank):
    """As a checkpoint of its own, with nothing but what a runtime would have."""
    own = folder.with_name(f"rank{rank}")
    own.mkdir()
    shutil.copy(folder / "config.json", own)
    data = (folder / f"rank{rank}.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    header = json.dumps({**json.loads(data[8 : 8 + size]), "__metadata__": {"format": "pt"}}).encode().ljust(size)
    (own / "model.safetensors").write_bytes(data[:8] + header + data[8 + size :])
    return own


@pytest.mark.parametrize("name", LLAMAS)
@pytest.mark.slow
def test_ranks_stay_quantized_and_no_value_changes(name, real, tmp_path):
    if name in UNCUTTABLE:
        with pytest.raises(QuantizedError, match="dtype="):
            xc.reshard(FOLDER / name, tmp_path / "two", 2)
        assert not list(tmp_path.iterdir())
        return
    report, whole = xc.reshard(FOLDER / name, tmp_path / "two", 2), real(FOLDER / name)
    assert ("blocks of [8, 8]" in str(report)) == (name == "fp8-partial-blocks")
    for rank in range(2):
        own = one_rank(tmp_path / "two", rank)
        assert quantized_in(own).keys() == EXPECTED[name].keys()
        share = real(own)
        for key in EXPECTED[name]:
            assert_same(share[key], np.split(whole[key], 2, int("o_proj" in key or "down_proj" in key))[rank])
    assert_same(real(tmp_path / "two"), whole)
    xc.convert(tmp_path / "two", tmp_path / "merged", to="torch")
    if name not in ("fp8-partial-blocks", "bnb-nf4"):  # whose scales are stored anew
        assert_same(arrays(tmp_path / "merged"), arrays(FOLDER / name))
    assert xc.compare(tmp_path / "merged", FOLDER / name).ok


@pytest.mark.parametrize("ep_size", [1, 2])
def test_stacked_experts_are_cut_or_dealt_out(real, tmp_path, ep_size):
    xc.reshard(FOLDER / "gpt-oss", tmp_path / "two", 2, ep_size=ep_size)
    whole, share = real(FOLDER / "gpt-oss"), real(one_rank(tmp_path / "two", 1))
    for name, axis in (("gate_up_proj", 2), ("down_proj", 1)):
        key = f"{LAYER}mlp.experts.{name}"
        assert_same(share[key], np.split(whole[key], 2, axis if ep_size == 1 else 0)[1])
    assert_same(arrays(tmp_path / "two"), arrays(FOLDER / "gpt-oss"))


def test_dtype_dequantizes_what_cannot_be_cut(real, tmp_path):
    xc.reshard(FOLDER / "gptq-2-partial-group", tmp_path / "two", 2, dtype="float16")
    assert_as_the_library("gptq-2-partial-group", arrays(tmp_path / "two"))
    assert "quantization_config" not in (tmp_path / "two" / "config.json").read_text()


@pytest.mark.parametrize("name", LLAMAS)
def test_rules_move_the_scales_with_the_rows(name, real, tmp_path):
    rules = [xc.Rotary(Q, to="pairs"), xc.Fuse([Q, K, V], f"{LAYER}qkv.weight")]
    if name.startswith(("nvfp4", "fp8-")) and name not in ("fp8-channel", "fp8-tensor"):
        rules = rules[1:] if name.startswith("fp8-") else rules[:1]
    xc.convert(FOLDER / name, tmp_path / "moved", to="torch", rules=rules)
    assert quantized_in(tmp_path / "moved")
    whole, moved = real(FOLDER / name), real(tmp_path / "moved")
    if isinstance(rules[0], xc.Rotary):
        whole[Q] = whole[Q].reshape(4, 2, -1, whole[Q].shape[1]).swapaxes(1, 2).reshape(whole[Q].shape)
    if isinstance(rules[-1], xc.Fuse):
        whole[f"{LAYER}qkv.weight"] = np.concatenate([whole.pop(key) for key in (Q, K, V)])
    assert_same(moved, whole)


def test_an_fp8_weight_is_transposed_with_its_grid(real, tmp_path):
    xc.convert(FOLDER / "fp8-partial-blocks", tmp_path / "paddle", to="paddle", format="safetensors")
    before, after = arrays(FOLDER / "fp8-partial-blocks"), arrays(tmp_path / "paddle")
    for key in (Q, Q + "_scale", K, K + "_scale"):
        assert_same(after[key], before[key].T)
    assert_same(real(tmp_path / "paddle")[Q], real(FOLDER / "fp8-partial-blocks")[Q].T)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bnb-nf4", {}),
        ("fp8-block", {}),
        ("nvfp4", {"rules": xc.Fuse([Q, K], "qk.weight"), "layout": "same"}),
        ("awq", {"rules": xc.Transpose(Q), "layout": "same"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*despite its suffix")
def test_what_a_scheme_cannot_express_is_refused_with_advice_that_works(name, options, tmp_path):
    with pytest.raises(QuantizedError, match="dtype="):
        xc.convert(FOLDER / name, tmp_path / "a.pdparams", **options)
    xc.convert(FOLDER / name, tmp_path / "a.pdparams", **options, dtype="bfloat16")


@pytest.mark.parametrize("name", ["fp8-block", "gptq-4", "bnb-nf4", "packed-4"])
def test_a_lora_and_an_additive_diff_are_added_to_the_real_values(name, real, tmp_path):
    whole, stem = real(FOLDER / name), "base_model.model." + OUT.removesuffix("weight")
    a, b = values((2, len(whole[OUT]))), values((len(whole[OUT]), 2), seed=1)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    save_file({stem + "lora_A.weight": a, stem + "lora_B.weight": b}, tmp_path / "adapter_model.safetensors")
    for diff in (tmp_path, {OUT: 2 * b @ a}):
        result = xc.apply_diff(FOLDER / name, diff)
        assert result.keys() == whole.keys() and "quantization_config" not in result.config
        tolerance = 1e-6 if result[OUT].dtype == "float32" else 1e-2
        assert_close(result[OUT].numpy().astype("float32"), whole[OUT] + 2 * b @ a, tolerance)
        assert_close(result[Q].numpy().astype("float32"), whole[Q], tolerance)


def test_compare_takes_the_real_values_when_one_side_is_quantized(real):
    plain = real(FOLDER / "awq", "float16")
    plain = {key: plain[key] if key in EXPECTED["awq"] else value for key, value in real(FOLDER / "awq").items()}
    assert xc.compare(FOLDER / "awq", plain).ok
    assert list(xc.compare({**plain, Q: plain[Q].T}, FOLDER / "awq").different) == [Q]


@pytest.mark.parametrize("arch", [70, 80])
@pytest.mark.parametrize("group", [-1, 64])
@pytest.mark.parametrize("bits", [4, 8])
def test_paddles_weight_only(paddle, real, tmp_path, bits, group, arch):
    """Paddle has no decoder for a CPU, so the weight is one that it stores without loss, and it encodes the shards."""

    def stored(weight):
        tensor = paddle.to_tensor(np.ascontiguousarray(weight))
        codes, scales = paddle.nn.quant.weight_quantize(tensor, f"weight_only_int{bits}", arch, group)
        return {"fc.quant_weight": codes, "fc.weight_scale": scales}

    most, rng = 2 ** (bits - 1) - 1, np.random.default_rng(0)
    codes = rng.normal(0, most / 3, (128, 128)).round().clip(-most, most).astype(int)
    codes[::64] = most
    weight = codes * 2.0 ** rng.integers(-6, 0, (1 if group < 0 else 2, 128)).repeat(128 if group < 0 else 64, 0)
    weight = weight.astype("float16")
    paddle.save(stored(weight), str(tmp_path / "a.pdparams"))
    assert_same(real(tmp_path / "a.pdparams", "float16"), {"fc.weight": weight})
    for cut, axis in (("row", 0), ("column", 1)):
        xc.reshard(tmp_path / "a.pdparams", tmp_path / cut, 2, plan={"fc.weight": cut}, format="safetensors")
        assert_same(arrays(tmp_path / cut / "rank1.safetensors"), stored(np.split(weight, 2, axis)[1]))


def as_version_2(folder):
    """The GPTQ sample with each zero stored as it is, and not less one."""
    state, config = arrays(FOLDER / "gptq-4"), json.loads((FOLDER / "gptq-4/config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    state |= {key: value + np.int32(0x11111111) for key, value in state.items() if key.endswith("qzeros")}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("by_diff", [False, True])
@pytest.mark.parametrize(
    ("base", "tuned"), [("gptq-4", "v2"), ("plain", "fp8-block"), ("awq", "plain"), ("packed-4", "packed-3")]
)
def test_the_config_follows_the_tensors_through_a_chain(real, tmp_path, base, tuned, by_diff):
    xc.convert(FOLDER / "mxfp4", tmp_path / "plain", to="torch", dtype="float32")
    assert_as_the_library("gptq-4", real(as_version_2(tmp_path / "v2")))
    base, tuned = (FOLDER / name if name in EXPECTED else tmp_path / name for name in (base, tuned))
    xc.save([base, xc.make_diff(base, tuned) if by_diff else tuned], tmp_path / "out")
    assert_same(arrays(tmp_path / "out"), arrays(tuned))
    configs = (json.loads((each / "config.json").read_text()) for each in (tmp_path / "out", tuned))
    assert len({json.dumps(config.get("quantization_config")) for config in configs}) == 1


def test_a_float_in_the_place_of_one_weight_dequantizes_the_rest(real):
    new = values((64, 64))
    assert_same(real([FOLDER / "awq", {Q: new}]), {**real(FOLDER / "awq"), Q: new})


def test_a_recipe_keeps_the_scheme(real, tmp_path):
    xc.convert(FOLDER / "gptq-4", tmp_path / "meta", to="torch", recipe="meta")
    xc.convert(tmp_path / "meta", tmp_path / "back", to="torch", recipe="meta")
    assert json.loads((tmp_path / "back/config.json").read_text())["quantization_config"]["group_size"] == 16
    assert_as_the_library("gptq-4", real(tmp_path / "back"))


def test_fusing_single_scales_changes_the_strategy_of_all(tmp_path):
    xc.convert(FOLDER / "fp8-tensor", tmp_path / "out", to="torch", rules=xc.Fuse([Q, K], "qk.weight"))
    (group,) = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"].values()
    assert (group["weights"]["strategy"], group["input_activations"]["strategy"]) == ("channel", "tensor")
    assert xc.open(tmp_path / "out")[OUT + "_scale"].shape == (64, 1)


def test_a_key_that_would_lose_its_scales_is_refused(tmp_path):
    with pytest.raises(QuantizedError, match="must end in"):
        xc.convert(FOLDER / "int8-channel", tmp_path / "a.pt", rules=xc.Rename(OUT, "wo"))


def test_autogptqs_own_config_file_is_read_and_then_left_behind(tmp_path):
    folder = Path(shutil.copytree(FOLDER / "gptq-4", tmp_path / "old"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    xc.convert(folder, tmp_path / "out", to="torch", dtype="float16")
    assert_as_the_library("gptq-4", arrays(tmp_path / "out"))
    assert not (tmp_path / "out/quantize_config.json").exists()


def test_a_block_size_that_no_config_gives_is_reported_or_asked_for(tmp_path):
    def lone(size):
        return {"a.weight": values((size, size), "float8_e4m3fn"), "a.weight_scale_inv": values((2, 2))}

    assert "taken to be [128, 128]" in str(xc.convert(lone(256), tmp_path / "a.pt", layout="torch", dtype="float32"))
    with pytest.raises(QuantizedError, match="96 or 128"):
        xc.convert(lone(192), tmp_path / "b.pt", layout="torch", dtype="float32")


@pytest.mark.ecosystem
def test_live_bitsandbytes_models_take_new_scales(tmp_path):
    run_quantizers("live", tmp_path)


def run_quantizers(*arguments):
    done = run_python(ROOT / "tests" / "ecosystem" / "quantizers.py", *arguments)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.ecosystem
def test_the_libraries_still_give_these_values(real, tmp_path):
    run_quantizers("samples", tmp_path)
    assert json.loads((tmp_path / "expected.json").read_text()) == EXPECTED


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", ["bnb-nf4", "packed-4-zeros"])
def test_a_real_model_gives_the_logits_that_its_quantizer_does(name, torch, pretrained, big_tmp):
    import transformers

    source = pretrained(SMOLLM)
    run_quantizers("real", source, name, big_tmp / name)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = arrays(big_tmp / f"{name}.logits")["logits"]
    with torch.no_grad():
        assert np.abs(array(model(torch.tensor(TOKENS)).logits) - expected).max() > 1
        assert xc.load(model, big_tmp / name).ok
        assert_close(model(torch.tensor(TOKENS)).logits, expected, 1e-4)
