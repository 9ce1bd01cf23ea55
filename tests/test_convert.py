"""The layout step between files: right, or refused with the way on."""

import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import (
    ROOT,
    SAMPLES,
    Framework,
    assert_close,
    assert_same,
    cli,
    needs_transformers,
    numpy_dtype,
    snapshot,
    values,
)
from tiny_models import FAMILIES, llama_state, transformers_model

LLAMA = ROOT / "examples" / "tiny-llama"
ROLES = {"0.weight": "keep", "*.weight": "linear_out_in"}


def test_a_live_model_converts_with_no_options(fw, other, tmp_path):
    source = other.net()
    xc.convert(source, tmp_path / f"a{fw.suffix}")
    model = fw.stock_load_all(fw.net(), fw.load(tmp_path / f"a{fw.suffix}"))
    assert_close(fw.run(model), other.run(source))


def test_paddles_name_table_settles_its_files(torch, paddle, tmp_path):
    source, fw = Framework("paddle"), Framework("torch")
    model = source.net()
    xc.convert(source.save(model.state_dict(), tmp_path / "a.pdparams"), tmp_path / "b.pt")
    assert_close(fw.run(fw.stock_load_all(fw.net(), torch.load(tmp_path / "b.pt"))), source.run(model))
    xc.convert(tmp_path / "b.pt", tmp_path / "c.pdparams")
    back = paddle.load(str(tmp_path / "c.pdparams"))
    assert_same(back, model.state_dict())
    assert back["1.weight"].name == model[1].weight.name


@pytest.fixture
def square_file(torch, tmp_path):
    fw = Framework("torch")
    model = fw.net()
    model[2].num_batches_tracked += 375272
    return model, fw.save(model.state_dict(), tmp_path / "a.pt")


def test_unsettled_matrices_are_refused_with_flags_that_work(square_file, tmp_path):
    state = {f"layers.{n}.attn.weight": values((4, 4), seed=n) for n in range(3)} | {"tok emb.weight": values((4, 4))}
    save_file(state, tmp_path / "a.safetensors", {"format": "pt"})
    arguments = ["convert", tmp_path / "a.safetensors", tmp_path / "b.pdparams"]
    refusal = cli(*arguments)
    assert refusal.exit_code == 2 and not (tmp_path / "b.pdparams").exists()
    assert all(words in refusal.stderr for words in ("4 matrices", "layers.*.attn.weight", "--like", "--guess"))
    flags = shlex.split(next(line for line in refusal.stderr.splitlines() if "--role" in line).partition("pass ")[2])
    expected = {key: value if "emb" in key else value.T for key, value in state.items()}
    for way in (flags, ["--guess"]):
        assert cli(*arguments, *way, "--overwrite").exit_code == 0
        assert_same(xc.open(tmp_path / "b.pdparams"), expected)


@pytest.mark.parametrize("way", ["roles", "like"])
def test_only_the_square_linear_is_transposed_and_the_way_back_is_exact(torch, paddle, square_file, tmp_path, way):
    (source, path), fw = square_file, Framework("paddle")
    with pytest.raises(xc.LayoutError, match="roles="):
        xc.convert(path, tmp_path / "b.pdparams")
    xc.convert(path, tmp_path / "b.pdparams", **({"roles": ROLES} if way == "roles" else {"like": fw.net()}))
    model = fw.stock_load_all(fw.net(), fw.load(tmp_path / "b.pdparams"))
    assert_close(fw.run(model), Framework("torch").run(source))
    xc.convert(tmp_path / "b.pdparams", tmp_path / "c.pt")
    back = torch.load(tmp_path / "c.pt")
    assert list(back) == list(source.state_dict())
    assert_same(back, source.state_dict())


def test_the_same_network_from_each_writer(tmp_path):
    for name in (
        "paddle331/model_p2.pdparams",
        "paddle262/model_p4.pdparams",
        "paddle331/model.safetensors",
        "paddle262/jit/net.pdiparams",
    ):
        xc.convert(SAMPLES / name, tmp_path / "a.pt", rules=xc.Drop("bf", optional=True), overwrite=True)
        assert xc.compare(tmp_path / "a.pt", SAMPLES / "torch/model.pt").ok


def test_a_batch_norm_without_a_counter_gains_none(tmp_path):
    state = {"running_mean": values((2,)), "running_var": values((2,))}
    xc.convert(state, tmp_path / "a.pdparams")
    xc.convert(tmp_path / "a.pdparams", tmp_path / "b.pt")
    assert list(xc.open(tmp_path / "a.pdparams")) == ["_mean", "_variance"]
    assert_same(xc.open(tmp_path / "b.pt"), state)


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_the_real_classes(torch, tmp_path, name, with_config):
    model = transformers_model(name)
    model.save_pretrained(tmp_path / "hf", save_original_format=True)
    source = tmp_path / "hf"
    if not with_config:
        (source / "config.json").unlink()
    xc.convert(source, tmp_path / "a.pdparams")
    original, converted = xc.open(source), xc.open(tmp_path / "a.pdparams")
    live = {key: tensor.data_ptr() for key, tensor in model.state_dict().items()}
    linear = {module.weight.data_ptr() for module in model.modules() if isinstance(module, torch.nn.Linear)}
    linear -= {module.weight.data_ptr() for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    by_value = {tensor.numpy().tobytes(): live[key] for key, tensor in model.state_dict().items()}
    matrices = {key: tensor.numpy() for key, tensor in original.items() if tensor.ndim == 2}
    assert matrices
    for key, matrix in matrices.items():
        assert_same(converted[key], matrix.T if by_value[matrix.tobytes()] in linear else matrix)
    xc.convert(tmp_path / "a.pdparams", tmp_path / "b.safetensors")
    assert xc.compare(source, tmp_path / "b.safetensors").ok


@pytest.mark.parametrize("written_by", ["torch", "paddle"])
def test_unmarked_safetensors_are_told_by_their_shapes(tmp_path, written_by):
    state = llama_state()
    turned = {key: value.T.copy() if "proj" in key or "head" in key else value for key, value in state.items()}
    save_file(state if written_by == "torch" else turned, tmp_path / "a.safetensors")
    for suffix, expected in ((".pdparams", turned), (".pt", state)):
        xc.convert(tmp_path / "a.safetensors", tmp_path / f"b{suffix}")
        assert_same(xc.open(tmp_path / f"b{suffix}"), expected)


def test_a_look_alike_that_is_stored_otherwise_voids_the_family(tmp_path):
    """nanoGPT has GPT-2's keys, with Linear where GPT-2 has Conv1D."""
    shapes = {"ln_1": (4,), "attn.c_attn": (12, 4), "attn.c_proj": (4, 4), "mlp.c_fc": (16, 4), "mlp.c_proj": (4, 16)}
    save_file(
        {f"h.0.{name}.weight": values(shape) for name, shape in shapes.items()},
        tmp_path / "a.safetensors",
        {"format": "pt"},
    )
    with pytest.raises(xc.LayoutError, match="attn.c_proj"):
        xc.convert(tmp_path / "a.safetensors", tmp_path / "b.pdparams")


def test_special_bfloat16_values_keep_their_bits(torch, paddle, tmp_path):
    weight = np.array([[-0.0, np.inf], [1e30, np.nan]]).astype(numpy_dtype("bfloat16"))
    xc.convert({"weight": weight}, tmp_path / "a.pdparams", roles={"weight": "linear_out_in"})
    assert_same(paddle.load(str(tmp_path / "a.pdparams"))["weight"], weight.T)
    xc.convert(tmp_path / "a.pdparams", tmp_path / "b.pt")
    assert_same(torch.load(tmp_path / "b.pt")["weight"], weight)


def test_dtype_casts_only_floats_and_reports_overflow(tmp_path):
    state = {"w": np.array([1.5, 1e6], "float32"), "ids": np.arange(3), "mask": np.array([True])}
    with pytest.warns(UserWarning, match="too large.*'w'"):
        report = xc.convert(state, tmp_path / "a.safetensors", dtype="fp16")
    assert_same(load_file(tmp_path / "a.safetensors"), {**state, "w": np.array([1.5, np.inf], "float16")})
    assert "too large" in str(report)
    with pytest.raises(xc.CheckpointError, match="floating"):
        xc.convert(state, tmp_path / "b.pt", dtype="int8")


def test_save_and_same_change_no_layout(tmp_path):
    with pytest.warns(UserWarning, match="torch layout, despite its suffix"):
        xc.save(SAMPLES / "torch/model.pt", tmp_path / "a.pdparams")
    xc.convert(SAMPLES / "torch/model.pt", tmp_path / "b.pdparams", layout="same")
    for name in ("a.pdparams", "b.pdparams"):
        assert xc.compare(tmp_path / name, SAMPLES / "torch/model.pt").ok
        assert xc.open(tmp_path / name).layout == "torch"


@needs_transformers
def test_folder_to_folder_shards_and_carries_companions(torch, tmp_path):
    import transformers

    model = transformers_model("llama")
    model.save_pretrained(tmp_path / "hf")
    (tmp_path / "hf" / "tokenizer.model").write_bytes(b"\0pieces")
    (tmp_path / "hf" / "training_args.bin").write_bytes(b"not weights")
    with pytest.raises(xc.LayoutError, match="to='paddle'"):
        xc.convert(tmp_path / "hf", tmp_path / "pd")
    xc.convert(tmp_path / "hf", tmp_path / "pd", to="paddle", max_shard_size="4KB")
    assert (tmp_path / "pd" / "model_state.pdparams.index.json").exists()
    xc.convert(tmp_path / "pd", tmp_path / "v1.5-back", to="torch", max_shard_size=4000, dtype="bfloat16")
    back = tmp_path / "v1.5-back"
    assert (back / "tokenizer.model").read_bytes() == b"\0pieces" and not (back / "training_args.bin").exists()
    assert json.loads((back / "config.json").read_text())["dtype"] == "bfloat16"
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(back).state_dict(), model.bfloat16().state_dict())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"roles": {"zfc.wieght": "keep"}}, "Did you mean 'zfc.weight'"),
        ({"roles": {"*": "linear"}}, "linear_out_in"),
        ({"to": "pytorch"}, "Did you mean 'torch'"),
        ({"layout": "padle"}, "Did you mean 'paddle'"),
        ({"dtype": "bfloat"}, "Did you mean 'bfloat16'"),
        ({"max_shard_size": "1GB"}, "needs a folder"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, options, words):
    with pytest.raises(xc.CheckpointError, match=words):
        xc.convert(SAMPLES / "torch/model.pt", tmp_path / "a.pdparams", **options)


def test_compare_says_how_tensors_differ():
    square = values((3, 3))
    a = {"same": square, "t": square, "off": square, "shape": square, "dtype": square, "zero": np.zeros(1), "a": square}
    b = {**a, "t": square.T, "off": square + np.eye(3, dtype="f") / 2, "shape": square[:2], "dtype": square.astype("d")}
    b["zero"], b["b"] = -a["zero"], b.pop("a")
    report = xc.compare(a, b)
    assert (report.ok, report.equal, report.only_in_a, report.only_in_b) == (False, ["same"], ["a"], ["b"])
    assert report.different == {
        "t": "transposed",
        "off": "3 values off by up to 0.5",
        "shape": "shapes [3, 3] and [2, 3]",
        "dtype": "float32 and float64, the same values",
        "zero": "1 value off by up to 0",
    }
    assert list(xc.compare(a, b, tolerance=0.6).different) == ["t", "shape"]


@pytest.mark.parametrize(
    "write",
    [
        lambda source, folder: xc.convert(source, folder, to="paddle", layout="same"),
        lambda source, folder: xc.convert(source, folder, to="torch", format="pdparams"),
        lambda source, folder: xc.save(source, folder, format="pdparams"),
        lambda source, folder: xc.reshard(source, folder, 2, layout="same", format="paddlenlp"),
    ],
)
def test_a_folder_in_one_frameworks_format_and_the_others_layout_is_warned_of(write, tmp_path):
    with pytest.warns(UserWarning, match="in the torch layout, despite its format"):
        assert "despite its format" in str(write(LLAMA, tmp_path / "out"))


@pytest.mark.parametrize("options", [{"to": "paddle"}, {"format": "meta"}, {"plan": {"*.q_proj.weight": "row"}}])
def test_trtllm_refuses_the_options_that_it_cannot_follow(options, tmp_path):
    with pytest.raises(xc.CheckpointError, match="TensorRT-LLM .* Leave out"):
        xc.reshard(LLAMA, tmp_path / "out", 2, recipe="trtllm", **options)


def test_misspelled_existing_keys_do_not_quietly_replace_the_weights(fw):
    model = fw.randomized(fw.linear(4, 4))
    before = snapshot(model)
    diff = {key: values(value.shape) for key, value in before.items()}
    with pytest.raises(xc.DiffError, match="'net.bias', 'net.weight', which neither"):
        xc.load_diff_checkpoint(model, diff, ["net.weight", "net.bias"])
    assert_same(snapshot(model), before)
    with pytest.warns(UserWarning, match="'bais', which neither .* does not have 'bias'"):
        xc.load_diff_checkpoint(model, diff, ["weight", "bais"])
    assert_same(snapshot(model), {"weight": before["weight"] + diff["weight"], "bias": diff["bias"]})


def test_the_report_names_what_a_training_checkpoint_loses(torch, tmp_path):
    model = torch.nn.Linear(4, 2)
    state = {"model": model.state_dict(), "optimizer": {"state": {0: {"exp_avg": torch.ones(2, 4)}}}}
    assert "in 'optimizer', are left out" in str(xc.convert(state, tmp_path / "a.pdparams"))
    assert "left out" not in str(xc.convert({"model": model.state_dict()}, tmp_path / "b.pdparams"))
