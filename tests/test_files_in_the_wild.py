"""The less common things that the frameworks write."""

import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import SAMPLES, Framework, assert_same, cli, noise, values


class Holder(dict):
    """Stands for a class that the reader does not know, such as an EasyDict."""


def rezipped(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_whole_pickled_module(torch, tmp_path, as_zip):
    model = Framework("torch").net()
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    state = {"model": model, "extra": Holder(w=torch.ones(2))}
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=as_zip)
    assert_same(xc.open(tmp_path / "a.pt").select("model"), model.state_dict())
    assert_same(xc.open(tmp_path / "a.pt")["extra/w"], torch.ones(2))


def test_a_file_from_a_big_endian_gpu_machine(torch, tmp_path):
    state = {"w": torch.tensor(values((3, 4))).T, "z": torch.tensor(values((2,), "complex64"))}
    torch.save(state, tmp_path / "a.pt")

    def change(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "u4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:3")

    path = rezipped(tmp_path / "a.pt", tmp_path / "b.pt", change)
    assert_same(torch.load(path, map_location="cpu"), state)
    assert_same(xc.open(path), state)


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors_are_refused_only_when_needed(torch, tmp_path):
    model = torch.nn.Linear(2, 3)
    odd = {
        "sparse": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "meta": torch.ones(2, device="meta"),
    }
    odd["quantized"] = torch.quantize_per_tensor(torch.ones(2, 2), 0.1, 0, torch.qint8)
    torch.save({**model.state_dict(), **odd}, tmp_path / "a.pt")
    listed = json.loads(cli("inspect", tmp_path / "a.pt", "--json").stdout)["tensors"]
    assert {key: listed[key]["dtype"] for key in odd} == {
        "sparse": "sparse",
        "csr": "sparse",
        "meta": "float32",
        "quantized": "quantized",
    }
    assert xc.load(model, tmp_path / "a.pt", strict=False).unexpected_keys == list(odd)
    with pytest.raises(xc.SourceError, match="'sparse'.*a sparse tensor"):
        xc.convert(tmp_path / "a.pt", tmp_path / "b.safetensors")
    xc.convert(tmp_path / "a.pt", tmp_path / "b.safetensors", rules=map(xc.Drop, odd))
    assert_same(xc.open(tmp_path / "b.safetensors"), model.state_dict())


def test_placeholders_are_listed_and_not_written_back(torch, tmp_path):
    assert "argparse.Namespace" in cli("inspect", SAMPLES / "torch/nested_namespace.pt").stdout
    result = cli("convert", SAMPLES / "torch/nested_namespace.pt", tmp_path / "a.pt")
    assert "Left out" in result.stdout and "args" not in torch.load(tmp_path / "a.pt")


def test_a_sharded_pytorch_model_bin(torch, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    state = Framework("torch").net().state_dict()
    hub.save_torch_state_dict(state, tmp_path, max_shard_size=100, safe_serialization=False)
    assert (tmp_path / "pytorch_model.bin.index.json").exists()
    assert_same(xc.open(tmp_path), state)


def test_sliced_big_parameters(paddle, tmp_path):
    whole = noise((5, 6))
    state = {"w@@.0": whole.reshape(-1)[:17], "w@@.1": whole.reshape(-1)[17:]}
    state["UnpackBigParamInfor@@"] = {"w": {"OriginShape": (5, 6), "slices": list(state)}}
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(state, 3))
    assert_same(paddle.load(str(tmp_path / "a.pdparams"))["w"], whole)
    assert_same(xc.Rules(xc.Transpose("w")).apply(xc.open(tmp_path / "a.pdparams"))["w"], whole.T)


def check_export(path, by_name, folder):
    """The export's embedding, Linear and `x @ w.T`, all square, go to torch's layout."""
    xc.convert(path, folder / "out.pt")
    expected = {name: np.asarray(value).T if name.startswith("linear") else value for name, value in by_name.items()}
    assert_same(xc.open(folder / "out.pt"), expected)


def test_an_inference_export_with_a_pdmodel(tmp_path):
    state = xc.open(SAMPLES / "paddle262/export.pdparams")
    check_export(SAMPLES / "paddle262/export", {e.name: e.tensor.numpy() for e in state.entries.values()}, tmp_path)


def test_an_inference_export_with_a_json_program(paddle, tmp_path):
    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.embedding, self.fc = paddle.nn.Embedding(4, 4), paddle.nn.Linear(4, 4)
            self.w = self.create_parameter([4, 4])

        def forward(self, x):
            return paddle.matmul(self.fc(self.embedding(x)), self.w, transpose_y=True)

    net = Net()
    paddle.jit.save(net, str(tmp_path / "net"), input_spec=[paddle.static.InputSpec([None], "int64")])
    check_export(tmp_path / "net.pdiparams", {p.name: p.numpy() for p in net.parameters()}, tmp_path)
    (tmp_path / "out.pt").unlink()
    assert list(xc.open(tmp_path / "net.json")) == list(xc.open(tmp_path / "net")) == list(xc.open(tmp_path))
    shutil.copy(SAMPLES / "paddle331/jit/net.json", tmp_path)
    with pytest.raises(xc.SourceError, match="not from the same export"):
        xc.open(tmp_path / "net.pdiparams")
    (tmp_path / "net.json").unlink()
    with pytest.raises(xc.SourceError, match="holds no names"):
        xc.open(tmp_path / "net.pdiparams")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_both_ways(tmp_path, save):
    state = {
        "a.b/c": values((2, 3)),
        "f": np.asfortranarray(values((3, 4))),
        "n": np.array(3),
        "u": noise((2,), "uint16"),
    }
    save(tmp_path / "a.npz", **state, objects=np.array([{}]))
    with pytest.warns(UserWarning, match="Left out.*objects"):
        xc.save(tmp_path / "a.npz", tmp_path / "b.npz")
    assert_same(dict(np.load(tmp_path / "b.npz")), state)


@pytest.mark.huge
@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".pdparams", ".npz"])
def test_a_tensor_of_over_4_gib(torch, paddle, big_tmp, suffix):
    from safetensors.numpy import load_file, save_file

    big = np.arange(33_000 * 33_000, dtype="int32").reshape(33_000, 33_000)
    state, theirs, ours = {"big": big, "after": values((3,))}, big_tmp / f"a{suffix}", big_tmp / f"b{suffix}"
    save, load = {
        ".safetensors": (save_file, load_file),
        ".pt": (
            lambda state, path: torch.save({k: torch.from_numpy(v) for k, v in state.items()}, path),
            lambda path: torch.load(path, mmap=True),
        ),
        ".pdparams": (paddle.save, lambda path: paddle.load(path, return_numpy=True)),
        ".npz": (lambda state, path: np.savez(path, **state), np.load),
    }[suffix]
    save(state, str(theirs))
    xc.save(theirs, ours, rules=xc.Transpose("big"))
    loaded = load(str(ours))
    turned = np.asarray(loaded["big"])
    assert np.array_equal(turned[::997], big.T[::997]) and np.array_equal(turned[-1], big[:, -1])
    assert_same(loaded["after"], state["after"])
    assert xc.compare(ours, {"big": turned, "after": state["after"]}).ok


@pytest.mark.filterwarnings("ignore")
def test_an_inference_export_with_a_recurrent_layer(paddle, tmp_path):
    model = paddle.nn.Sequential(paddle.nn.LSTM(4, 4))
    model.eval()
    paddle.jit.save(model, str(tmp_path / "net"), [paddle.static.InputSpec([1, 3, 4])])
    opened = xc.open(tmp_path / "net.pdiparams")
    assert_same({name: opened[name] for name in opened}, {each.name: each for each in model.parameters()})


@pytest.mark.filterwarnings("ignore")
def test_a_permuted_array_in_protocol_5(torch, tmp_path):
    permuted = values((2, 3, 4)).transpose(1, 2, 0)
    torch.save({"stats": permuted}, tmp_path / "a.pt", pickle_protocol=5)
    assert_same(xc.open(tmp_path / "a.pt")["stats"], permuted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("collectives", [True, False])
@pytest.mark.parametrize("form", ["TORCH_SAVE", "SAFETENSORS"])
def test_the_forms_of_a_distributed_folder(torch, tmp_path, form, collectives):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    model = {"w": torch.randn(2, 3), "b": torch.randn(5).bfloat16(), "n": torch.tensor(7), "e": torch.ones(0, 2)}
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat[form], thread_count=2)
    dcp.save({"model": model, "epoch": 3}, no_dist=True, storage_writer=writer, use_collectives=collectives)
    opened = xc.open(tmp_path)
    assert_same(opened.select("model"), model)
    assert opened.skeleton["epoch"] == 3


@pytest.mark.filterwarnings("ignore")
def test_ranks_that_saved_without_collectives(torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    whole, replica, folder = torch.randn(4, 3), torch.randn(3), tmp_path / "run"
    folder.mkdir()
    for rank, rows in enumerate(whole.chunk(2)):  # each saves alone, and is then given its rank and its rows
        state = {"w": rows.clone(), "b": replica, "own": torch.full((2,), rank), "epoch": 3, "seed": rank}
        metadata = dcp.save(state, no_dist=True, checkpoint_id=tmp_path / str(rank), use_collectives=False)
        stored, offset = metadata.state_dict_metadata["w"], torch.Size([2 * rank, 0])
        stored.size, stored.chunks[0].offsets = whole.shape, offset
        for index in list(metadata.storage_data):
            place = metadata.storage_data.pop(index)
            place.relative_path = f"__{rank}_0.distcp"
            metadata.storage_data[type(index)("w", offset) if index.fqn == "w" else index] = place
        (tmp_path / str(rank) / "__0_0.distcp").rename(folder / f"__{rank}_0.distcp")
        (folder / f"__{rank}.metadata").write_bytes(pickle.dumps(metadata))
    opened = xc.open(folder)
    assert_same({key: opened[key] for key in "wb"}, {"w": whole, "b": replica})
    assert opened.skeleton["epoch"] == 3 and opened.skeleton["seed"] not in (0, 1)
    with pytest.raises(xc.CheckpointError, match="different on each"):
        opened["own"].numpy()
    (folder / "__1.metadata").unlink()
    with pytest.raises(xc.SourceError, match=r"lacks __1\.metadata"):
        xc.open(folder)


@pytest.mark.parametrize("as_zip", [True, False])
def test_protocol_1(torch, tmp_path, as_zip):
    model = Framework("torch").net()
    state = {"model": model, "extra": Holder(w=torch.randn(2, 3).T), "best": True, "step": 1 << 40}
    torch.save(state, tmp_path / "a.pt", pickle_protocol=1, _use_new_zipfile_serialization=as_zip)
    opened = xc.open(tmp_path / "a.pt")
    assert_same(opened.select("model"), model.state_dict())
    assert_same(opened["extra/w"], state["extra"]["w"])
    assert opened.skeleton["best"] is True and opened.skeleton["step"] == 1 << 40


def test_what_numpy_saves(tmp_path):
    state = {"w": np.asfortranarray(values((2, 3))), "b": values((3,), "float16")}
    np.save(tmp_path / "dict.npy", state)
    np.save(tmp_path / "list.npy", np.array(list(state.values()), object))
    np.save(tmp_path / "lone.npy", state["w"])
    np.savez_compressed(tmp_path / "a.npz", model=state)
    assert_same(xc.open(tmp_path / "dict.npy"), state)
    assert_same(xc.open(tmp_path / "list.npy"), {"0": state["w"], "1": state["b"]})
    assert_same(xc.open(tmp_path / "lone.npy")[""], state["w"])
    assert_same(xc.open(tmp_path / "a.npz").select("model"), state)


def test_an_npy_file_of_several_arrays_is_not_called_damaged(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, values((2,)))
        np.save(file, values((3,)))
    with pytest.raises(xc.SourceError, match="several arrays"):
        xc.open(tmp_path / "a.npy")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_an_inference_export_in_float8(paddle, tmp_path, dtype):
    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("w", paddle.to_tensor([1.0, 2.0, -3.0]).astype(dtype))

        def forward(self, x):
            return x * self.w.astype("float32")

    paddle.jit.save(Net(), str(tmp_path / "net"), input_spec=[paddle.static.InputSpec([3], "float32")])
    (tensor,) = xc.open(tmp_path / "net").values()
    assert tensor.dtype == dtype and tensor.numpy().tolist() == [1, 2, -3]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["frozen", "mobile", "partly"])
def test_a_frozen_torchscript_module(torch, tmp_path, form):
    layer, path = torch.nn.Linear(4, 3).eval(), str(tmp_path / "a.pt")
    frozen = torch.jit.freeze(torch.jit.script(layer), ["bias"] if form == "partly" else [])
    (frozen._save_for_lite_interpreter if form == "mobile" else frozen.save)(path)
    constants = torch.jit.load(path).code_with_constants[1].const_mapping
    expected = {f"CONSTANTS.{name}": value for name, value in constants.items()}
    assert any(value.equal(layer.weight) for value in expected.values())
    assert_same(xc.open(path), expected | ({"bias": layer.bias} if form == "partly" else {}))


def test_protocol_2_shares_a_one_byte_array_with_a_key(tmp_path):
    state = {"first": np.array([ord("k")], "uint8"), "k": values((2,))}
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(state, 2))
    assert_same(xc.open(tmp_path / "a.pdparams"), state)
