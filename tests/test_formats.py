"""Reading what the real writers wrote, and writing what the stock loaders read."""

import argparse
import json
import pickle
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import DTYPES, ROOT, SAMPLES, assert_same, digest, noise, run_python, values

PUBLIC = ROOT.parent / "shared" / "public"  # other people's files, which are not ours to ship
PADDLE_DTYPES = [name for name in DTYPES if name not in ("uint16", "uint32", "uint64") and "float8" not in name]
SUFFIXES = [".safetensors", ".pt", ".pdparams", ".npz"]


def expectations(folder):
    listed = json.loads((folder / "expected.json").read_text("utf-8")) if folder.is_dir() else {}
    return [pytest.param(folder / name, facts["tensors"], id=name) for name, facts in listed.items()]


def of_every_shape(names):
    return {f"{name}{shape}": noise(shape, name) for name in names for shape in ((2, 3), (), (0, 3))}


@pytest.mark.parametrize(("path", "expected"), expectations(SAMPLES) + expectations(PUBLIC))
def test_files_from_the_real_writers(path, expected):
    checkpoint = xc.open(path)
    found = {
        checkpoint.entries[key].name if path.suffix == ".pdiparams" else key: {
            "dtype": tensor.dtype,
            "shape": list(tensor.shape),
            "sha256": digest(tensor.numpy()),
        }
        for key, tensor in checkpoint.items()
    }
    assert found == expected


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_our_files(torch, tmp_path, mmap):
    state = of_every_shape(DTYPES)
    xc.save(state, tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", mmap=mmap)
    assert list(loaded) == list(state)
    assert_same(loaded, state)
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is None


def test_paddle_reads_our_files(paddle, tmp_path):
    state = of_every_shape(PADDLE_DTYPES)
    xc.save(state, tmp_path / "a.pdparams")
    loaded = paddle.load(str(tmp_path / "a.pdparams"))
    assert list(loaded) == list(state)
    assert all(isinstance(tensor, paddle.Tensor) for tensor in loaded.values())
    assert_same(loaded, state)


def test_safetensors_reads_our_files(torch, tmp_path):
    from safetensors.torch import load_file

    state = of_every_shape(DTYPES[:-1])
    xc.save(state, tmp_path / "a.safetensors")
    assert_same(load_file(tmp_path / "a.safetensors"), state)
    assert list(xc.open(tmp_path / "a.safetensors")) == list(state)


@pytest.mark.parametrize(
    ("dtype", "suffix"),
    [("float8_e4m3fn", ".pdparams"), ("uint16", ".pdparams"), ("uint32", ".pdparams"), ("complex128", ".safetensors")],
)
def test_a_dtype_that_the_format_cannot_hold_is_refused(tmp_path, dtype, suffix):
    with pytest.raises(xc.OutputError, match=f"cannot hold {dtype}, the dtype of 'w'"):
        xc.save({"w": noise((2,), dtype)}, tmp_path / f"a{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_views_are_saved_by_value(tmp_path, suffix):
    base = values((4, 6))
    state = {"t": base.T, "back": base[::-1, ::2], "wide": np.broadcast_to(base[0], (3, 6)), "big": base.astype(">f4")}
    xc.save(state, tmp_path / f"a{suffix}")
    assert_same(xc.open(tmp_path / f"a{suffix}"), {**state, "big": base})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_formats_are_told_by_content(tmp_path, suffix):
    xc.save({"w": values((2,))}, tmp_path / f"a{suffix}")
    for wrong in (*SUFFIXES, ".dat", ""):
        (tmp_path / f"b{wrong}").write_bytes((tmp_path / f"a{suffix}").read_bytes())
        assert_same(xc.open(tmp_path / f"b{wrong}")["w"], values((2,)))


def nested():
    return {
        "model": OrderedDict([("a/b.weight", values((2,))), ("c", values((3,)))]),
        "optimizer": {"state": {0: {"m": values((4,))}, 1: {}}, "groups": [{"betas": (0.9, 0.99), "flag": None}]},
        "list": [values((1,)), 5, (values((5,)), "x")],
        "plain": {"nan": float("inf"), "set": {1, 2}, "big": 2**70, "z": 1j, "é": ""},
        "epoch": 3,
    }


def simplified(node):
    if isinstance(node, dict):
        return type(node), [(name, simplified(child)) for name, child in node.items()]
    if isinstance(node, list | tuple):
        return type(node)(map(simplified, node))
    return node.tolist() if hasattr(node, "tolist") else node


@pytest.mark.parametrize("suffix", [*SUFFIXES, "/"])
def test_structure_and_plain_values_survive(fw, tmp_path, suffix):
    xc.save(nested(), f"{tmp_path}/a{suffix}", max_shard_size=16 if suffix == "/" else None)
    checkpoint = xc.open(f"{tmp_path}/a{suffix}")
    assert sorted(checkpoint) == ["list/0", "list/2/0", "model/a/b.weight", "model/c", "optimizer/state/0/m"]
    assert checkpoint.extras["epoch"] == 3
    xc.save(checkpoint, tmp_path / f"b{fw.suffix}")
    assert simplified(fw.load(tmp_path / f"b{fw.suffix}")) == simplified(nested())


def test_values_that_paddle_cannot_read_are_refused_for_it_alone(torch, tmp_path):
    state = {"w": values((2,)), "bytes": b"\xff\0", "empty": b"", "milestones": Counter([3, 3])}
    xc.save(state, tmp_path / "a.safetensors")
    xc.save(tmp_path / "a.safetensors", tmp_path / "b.pt")
    assert simplified(torch.load(tmp_path / "b.pt")) == simplified(state)
    with pytest.raises(xc.OutputError, match="bytes value"):
        xc.save(state, tmp_path / "c.pdparams")


def test_select_takes_a_part_with_its_structure(tmp_path):
    checkpoint = xc.open(nested())
    assert list(checkpoint.select("model")) == list(checkpoint.select("model/")) == ["a/b.weight", "c"]
    assert list(checkpoint.select("model/a/b")) == ["weight"]
    assert checkpoint.select("optimizer").extras["groups"][0]["betas"] == (0.9, 0.99)
    with pytest.raises(xc.SourceError, match="Did you mean 'model'"):
        checkpoint.select("modle")
    with pytest.raises(KeyError, match="Did you mean 'model/c'"):
        checkpoint["model.c"]


def test_keys_that_flatten_alike_stay_apart(torch, tmp_path):
    state = {"a/b": values((1,)), "a": {"b": values((2,))}, 1: values((3,)), "1": values((4,))}
    xc.save(state, tmp_path / "a.safetensors")
    xc.save(tmp_path / "a.safetensors", tmp_path / "b.pt")
    assert simplified(torch.load(tmp_path / "b.pt")) == simplified(state)


def test_a_state_dicts_metadata_survives(torch, tmp_path):
    state = torch.nn.BatchNorm1d(2).state_dict()
    torch.save(state, tmp_path / "a.pt")
    xc.convert(tmp_path / "a.pt", tmp_path / "b.pt")
    assert torch.load(tmp_path / "b.pt")._metadata == state._metadata


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_ties_come_back(torch, tmp_path, suffix):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    xc.convert(model, tmp_path / f"a{suffix}", to="paddle")
    xc.convert(tmp_path / f"a{suffix}", tmp_path / "b.pt")
    loaded = torch.load(tmp_path / "b.pt")
    assert_same(loaded, model.state_dict())
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()


def test_a_shared_paddle_name_is_not_taken_for_a_tie(tmp_path):
    state = {"a": values((2,)), "b": values((2,), seed=1)}
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({**state, "StructuredToParameterName@@": {"a": "w", "b": "w"}}))
    xc.save(tmp_path / "a.pdparams", tmp_path / "b.pt")
    assert_same(xc.open(tmp_path / "b.pt"), state)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol_and_array_order(tmp_path, protocol):
    base = noise((300, 200))
    state = {"c": base, "f": np.asfortranarray(base), "big": values((3,)).astype(">f4"), "empty": np.zeros((0, 2))}
    (tmp_path / "a.pdparams").write_bytes(
        pickle.dumps({**state, "step": np.int64(7), "text": np.array(["a"])}, protocol)
    )
    checkpoint = xc.open(tmp_path / "a.pdparams")
    assert_same(checkpoint, {**state, "big": values((3,))})
    assert checkpoint.extras["step"] == 7


def test_pdparams_uint16_is_bfloat16(tmp_path):
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({"w": np.array([0x3F80], "uint16")}))
    xc.convert(tmp_path / "a.pdparams", tmp_path / "b.safetensors", dtype="float32")
    assert load_file(tmp_path / "b.safetensors")["w"].tolist() == [1.0]


@pytest.mark.parametrize(("layout", "dtype"), [("paddle", "bfloat16"), ("torch", "uint16"), (None, "uint16")])
def test_safetensors_u16_is_bfloat16_only_for_paddle(tmp_path, layout, dtype):
    save_file({"w": np.array([0x3F80], "uint16")}, tmp_path / "a.safetensors")
    xc.convert(tmp_path / "a.safetensors", tmp_path / "b.pt", layout=layout)
    assert xc.open(tmp_path / "b.pt")["w"].dtype == dtype


def test_no_code_from_a_file_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w')",)

    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({"w": values((2,)), "trap": Trap()}))
    assert "builtins.exec" in repr(xc.open(tmp_path / "a.pdparams").extras["trap"])
    with pytest.warns(UserWarning, match="Left out.*trap"):
        xc.save(tmp_path / "a.pdparams", tmp_path / "b.pdparams")
    assert list(pickle.loads((tmp_path / "b.pdparams").read_bytes())) == ["w"]
    assert not (tmp_path / "ran").exists()


def test_a_live_object_is_refused_not_dropped(tmp_path):
    with pytest.raises(xc.OutputError, match="'args' is a Namespace"):
        xc.save({"w": values((2,)), "args": argparse.Namespace()}, tmp_path / "a.pt")


def test_a_record_that_another_tool_copied_is_ignored(tmp_path):
    from safetensors import safe_open

    roles = {"*.weight": "linear_out_in"}
    state = {"a.weight": values((2, 3)), "b.weight": values((3, 3))}
    xc.convert(state, tmp_path / "a.safetensors", to="paddle", roles=roles)
    metadata = safe_open(tmp_path / "a.safetensors", "numpy").metadata()
    save_file(state, tmp_path / "b.safetensors", metadata)
    with pytest.raises(xc.LayoutError):
        xc.convert(tmp_path / "b.safetensors", tmp_path / "c.pt")


def test_neither_framework_is_imported(tmp_path):
    script = f"""
import sys, xframe_ckpt as xc
xc.convert({str(SAMPLES / "torch/model.pt")!r}, {str(tmp_path / "a.pdparams")!r})
xc.save({str(SAMPLES / "torch/bf16_fp8.pt")!r}, {str(tmp_path / "a.safetensors")!r})
print([name for name in ("torch", "paddle", "ml_dtypes", "typer") if name in sys.modules])"""
    assert run_python("-c", script).stdout.strip() == "[]"
