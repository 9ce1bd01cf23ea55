"""Files that are missing, foreign, damaged or hostile get a short, true message."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import tracemalloc
import zipfile
from collections import Counter

import numpy as np
import pytest

import xframe_ckpt as xc
from fuzzing import SEEDS, convert_undamaged, exercise, mutations, odd_values, typos
from kit import SAMPLES, assert_same, cli, posix_only, values
from xframe_ckpt.formats import zip_archive

W = values((4, 4))


def tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))
    return buffer.getvalue()


def zipped(members, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def doubling(levels):
    node = [1]
    for _ in range(levels):
        node = [node, node]
    return pickle.dumps(node, 4)


def safetensors(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


REFUSED = {
    "empty": b"",
    "all zeros at its start": bytes(4096),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "web page": b"\n<!DOCTYPE html><title>403</title>",
    "JSON text": b'{"error": "Entry not found"}',
    "gzip": gzip.compress(b"x"),
    "tar archive": tar(),
    "GGUF": b"GGUF\x03\0\0\0" + bytes(16),
    "ONNX": b"\x08\x08\x12\x07pytorch\x1a\x052.1.0",
    "not one that torch or numpy wrote": zipped({"readme.txt": "hello"}),
    "not a safetensors": b"hello, this is just some text",
    "header of over": struct.pack("<Q", 1 << 31) + b"{" * 100,
    "damaged": safetensors({"w": {"dtype": "F32", "shape": [1 << 40, 1 << 40], "data_offsets": [0, 4]}}, bytes(4)),
    "truncated": b"\x80\x04\x8e" + struct.pack("<Q", 1 << 60),
    "is truncated": b"\x93NUMPY\x02\x00" + struct.pack("<I", 1 << 31) + b"{" * 100,
    "expands to over": doubling(50),
    "nested over": b"\x80\x04" + b"]" * 5000 + b"a" * 4999 + b".",
    "very large tuple": b"\x80\x04}K\x01" + b"2\x86" * 60 + b"Ns.",
    "Upgrade xframe_ckpt": safetensors({"__metadata__": {"xframe_ckpt": '{"version": 99}'}}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_file_is_called_what_it_is_in_bounded_memory(tmp_path, words):
    (tmp_path / "model.bin").write_bytes(REFUSED[words])
    tracemalloc.start()
    result = cli("convert", tmp_path / "model.bin", tmp_path / "out" / "a.pdparams")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.exit_code == 2 and words in result.stderr and "model.bin" in result.stderr
    assert len(result.stderr.splitlines()) == 1 and peak < 20 << 20 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name",
    [
        "torch/model.pt",
        "torch/model_legacy.pt",
        "paddle331/model_p2.pdparams",
        "paddle331/model_p4.pdparams",
        "paddle331/model.safetensors",
        "numpy/big_endian.npy",
    ],
)
def test_a_half_downloaded_file_is_called_truncated(tmp_path, name):
    data = (SAMPLES / name).read_bytes()
    for size in range(1, len(data), 13):
        (tmp_path / "a").write_bytes(data[:size])
        with pytest.raises(xc.SourceError, match="truncated"):
            xc.open(tmp_path / "a")


@pytest.mark.parametrize("dtype", ["F4", "I4"])
def test_a_safetensors_dtype_that_we_cannot_read_stops_only_a_job_that_needs_it(tmp_path, dtype):
    header = {
        "w": {"dtype": "F32", "shape": [4, 4], "data_offsets": [0, 64]},
        "odd": {"dtype": dtype, "shape": [4], "data_offsets": [64, 66]},
    }
    (tmp_path / "a.safetensors").write_bytes(safetensors(header, W.tobytes() + bytes(2)))
    assert_same(xc.Rules(xc.Drop("odd")).apply(xc.open(tmp_path / "a.safetensors")), {"w": W})
    with pytest.raises(xc.SourceError, match=f"'odd'.*the dtype {dtype}"):
        xc.save(tmp_path / "a.safetensors", tmp_path / "b.pt")


def test_missing_things_are_named(tmp_path):
    xc.save({"a": W, "b": W + 1}, tmp_path / "folder", max_shard_size=64)
    with pytest.raises(xc.SourceError, match="does not exist. Did you mean 'model.safetensors.index.json'"):
        xc.open(tmp_path / "folder" / "model.safetensors.index.jsno")
    with pytest.raises(xc.SourceError, match="holds no checkpoint"):
        xc.open(tmp_path)
    for name in ("model-00002-of-00002.safetensors", "model.safetensors.index.json"):
        (tmp_path / "folder" / name).unlink()
        with pytest.raises(xc.SourceError, match="lacks the shard 'model-00002-of-00002.safetensors'"):
            xc.open(tmp_path / "folder")


@pytest.mark.parametrize(
    "name", ["../outside.safetensors", "sub/../../outside.safetensors", "ABSOLUTE", "..\\outside.safetensors", "C:\\x"]
)
def test_an_index_may_not_leave_its_folder(tmp_path, name):
    xc.save({"w": W}, tmp_path / "outside.safetensors")
    index = tmp_path / "folder" / "model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"w": name.replace("ABSOLUTE", str(tmp_path / "outside.safetensors"))}}))
    with pytest.raises(xc.SourceError, match="outside that folder"):
        xc.open(index.parent)


@posix_only
def test_an_index_may_name_a_link(tmp_path):
    xc.save({"w": W}, tmp_path / "outside.safetensors")
    index = tmp_path / "folder" / "model.safetensors.index.json"
    index.parent.mkdir()
    (index.parent / "link.safetensors").symlink_to("../outside.safetensors")  # as the Hugging Face cache does
    index.write_text(json.dumps({"weight_map": {"w": "link.safetensors"}}))
    assert_same(xc.open(index.parent), {"w": W})


def test_keys_are_printed_as_text(tmp_path):
    key = "[red]\x1b[2J\x9b\n\u202e.weight"
    xc.save({key: W, key + "2": {key: key}}, tmp_path / "a.pt")
    xc.save({"other": W}, tmp_path / "b.pt")
    commands = [
        ["inspect"],
        ["inspect", "--json"],
        ["compare", tmp_path / "b.pt"],
        ["convert", tmp_path / "c.pdparams"],
    ]
    commands += [["convert", tmp_path / "c.pdparams", "--guess", "--dry-run"], ["inspect", "--select", "x"]]
    for command, *rest in commands:
        output = cli(command, tmp_path / "a.pt", *rest).output
        assert "[red]\\" in output and all(line.isprintable() for line in output.split("\n"))
        assert not any(line.lstrip().startswith("\\u202e") for line in output.split("\n"))


def test_a_view_may_not_reach_past_its_storage(tmp_path):
    parts = members(SAMPLES / "torch/views.pt")
    name = next(name for name in parts if name.endswith("data/0"))
    (tmp_path / "a.pt").write_bytes(zipped({**parts, name: parts[name][:-4]}))
    with pytest.raises(xc.SourceError, match="reaches past"):
        xc.open(tmp_path / "a.pt")


def test_deflated_archives_are_read_up_to_a_limit(tmp_path, monkeypatch):
    parts = members(SAMPLES / "torch/views.pt")
    (tmp_path / "a.pt").write_bytes(zipped(parts, zipfile.ZIP_DEFLATED))
    assert xc.compare(tmp_path / "a.pt", SAMPLES / "torch/views.pt").ok
    monkeypatch.setattr(zip_archive, "FREE_INFLATION_BYTES", 1 << 20)
    (tmp_path / "b.pt").write_bytes(zipped({**parts, "bomb": bytes(8 << 20)}, zipfile.ZIP_DEFLATED))
    with pytest.raises(xc.SourceError, match="would inflate"):
        xc.open(tmp_path / "b.pt")


def test_check_reports_crc_failures_nan_and_inf(tmp_path):
    xc.save({"good": W, "bad": np.array([np.nan, np.inf, -np.inf], "float16")}, tmp_path / "a.pt")
    data = bytearray((tmp_path / "a.pt").read_bytes())
    data[data.index(W.tobytes())] ^= 1
    (tmp_path / "a.pt").write_bytes(data)
    result = cli("inspect", tmp_path / "a.pt", "--check", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["faults"] == {"bad": "1 NaN, 2 Inf", "a.pt: archive/data/0": "fails its checksum"}
    assert cli("inspect", SAMPLES / "torch/no_crc.pt", "--check").exit_code == 0


def test_ranks_whose_vectors_differ_in_dtype_are_not_joined(tmp_path):
    seed = "trainers/zero2/run:global_step10/zero_pp_rank_0_mp_rank_00_optim_states.pt!data.pkl"
    assert exercise(seed, SEEDS[seed]().replace(b"FloatStorage", b"HalfStorage"), tmp_path) == "MismatchError"


@pytest.mark.parametrize("seed", SEEDS)
def test_an_undamaged_seed_converts(tmp_path, seed):
    convert_undamaged(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_files_give_a_result_or_a_checkpoint_error(tmp_path, seed):
    """A bug in a reader is reported as damage too, so the outcomes are counted."""
    count = 30 if seed.startswith(("quantized/", "lora/", "trainers/")) else 100  # each of those is a whole model
    light = Counter(exercise(seed, data, tmp_path) for data in typos(seed, count))
    heavy = Counter(exercise(seed, data, tmp_path) for data in mutations(seed, count * 3 // 2))
    if not seed.endswith(("big_endian.npy", "!header")):  # each letter of those headers is checked
        fewest = 5 if seed.endswith(".index.json") else 15  # nearly all of an index is names that must match
        assert light["converted"] and light["converted"] + light["opened"] >= fewest * count / 100, light
    if not seed.endswith("xframe_step.json"):  # a step is restored even if its marker is damaged
        assert heavy["converted"] + heavy["opened"] < heavy.total() / 2, heavy
    both = light + heavy
    assert both["AttributeError"] + both["TypeError"] <= both.total() / 10, both  # what a bug most often raises


@pytest.mark.slow
@pytest.mark.parametrize("seed", [seed for seed in SEEDS if any(odd_values(seed, 1))])
def test_a_value_of_the_wrong_type_gives_a_result_or_a_checkpoint_error(tmp_path, seed):
    for data in odd_values(seed, 40):
        exercise(seed, data, tmp_path)
