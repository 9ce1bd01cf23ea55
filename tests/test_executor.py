"""Lazy expressions, streamed through buffers small enough that every boundary is crossed."""

import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import LazyMaker, assert_same, noise, values
from xframe_ckpt.tensors import arithmetic, executor, kernels, leaves, measures, moves
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.lookup import as_lazy, backend_named


@pytest.fixture
def tiny_buffers(monkeypatch):
    for module in (arithmetic, executor, leaves, moves):
        monkeypatch.setattr(module, "BAND_BYTES", 96)
    for module, name, value in (
        (executor, "BLOCK_BYTES", 256),
        (executor, "_SHORTEST_READ_BYTES", 16),
        (leaves, "_PAGE_BYTES", 16),
        (kernels, "_TILE", 3),
        (kernels, "_SMALL_PLANE", 4),
    ):
        monkeypatch.setattr(module, name, value)


def random_step(draw, tensor, expected, leaf):
    axis = draw(st.integers(0, expected.ndim - 1))
    size = expected.shape[axis]
    step = draw(st.sampled_from(["permute", "reshape", "slice", "take", "concat", "cast", "add", "xor"]))
    if step == "permute":
        axes = draw(st.permutations(range(expected.ndim)))
        return LAZY.permute(tensor, axes), expected.transpose(axes)
    if step == "reshape":
        shape = draw(st.sampled_from([(expected.size,), (size, expected.size // size), expected.shape[::-1]]))
        return LAZY.reshape(tensor, shape), expected.reshape(shape)
    if step in ("slice", "take"):
        start = draw(st.integers(0, size - 1))
        indices = (
            range(start, size) if step == "slice" else draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=12))
        )
        return LAZY.take(tensor, indices, axis), np.take(expected, list(indices), axis)
    if step == "cast":
        dtype = draw(st.sampled_from(["int16", "int32", "int64"]))
        return LAZY.cast(tensor, dtype), expected.astype(dtype)
    other = values(expected.shape[::-1], expected.dtype.name, seed=1)
    lazy = LAZY.permute(leaf(other), range(other.ndim)[::-1])
    if step == "concat":
        return LAZY.concat([tensor, lazy], axis), np.concatenate([expected, other.T], axis)
    return (
        (LAZY.add(tensor, lazy), expected + other.T) if step == "add" else (LAZY.xor(tensor, lazy), expected ^ other.T)
    )


@settings(max_examples=300)
@given(data=st.data())
def test_any_expression_streams_to_what_numpy_computes(data, tmp_path, tiny_buffers):
    leaf = data.draw(st.sampled_from([LazyMaker(tmp_path).tensor, as_lazy]))
    expected = values(tuple(data.draw(st.lists(st.integers(1, 13), min_size=1, max_size=3))), "int32")
    tensor = leaf(expected)
    for _ in range(data.draw(st.integers(1, 5))):
        tensor, expected = random_step(data.draw, tensor, expected, leaf)
    assert_same(tensor, expected)
    assert measures.fingerprint(tensor) == measures.fingerprint(as_lazy(expected.copy()))
    path = tmp_path / "out.safetensors"
    path.unlink(missing_ok=True)
    xc.save({"w": tensor}, path)
    assert_same(load_file(path)["w"], expected)


def test_memory_does_not_grow_with_the_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "BLOCK_BYTES", 4 << 20)
    monkeypatch.setattr(executor, "MOST_THREADS", 2)
    big = noise((6000, 5000), "int32")
    save_file({"w": big}, tmp_path / "a.safetensors")
    tracemalloc.start()
    xc.save(tmp_path / "a.safetensors", tmp_path / "b.safetensors", rules=[xc.Transpose("w"), xc.Cast("w", "int64")])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big.nbytes / 3
    assert np.array_equal(load_file(tmp_path / "b.safetensors")["w"], big.T)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".pdparams"])
def test_systems_without_linux_calls(tmp_path, monkeypatch, suffix):
    for name in ("copy_file_range", "preadv", "pread", "pwrite", "posix_fallocate", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    state = {"a": noise((1500, 1000)), "b": noise((700, 900))}
    xc.save(state, tmp_path / f"a{suffix}")
    xc.save(tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", rules=xc.Transpose("b"))
    assert_same(xc.open(tmp_path / f"b{suffix}"), {"a": state["a"], "b": state["b"].T})


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a second file system")
def test_copying_across_file_systems(tmp_path):
    import tempfile

    state = {"a": noise((100, 100))}
    xc.save(state, tmp_path / "a.safetensors")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        xc.save(tmp_path / "a.safetensors", f"{folder}/b.safetensors")
        assert_same(load_file(f"{folder}/b.safetensors"), state)


def test_the_device_path_gives_what_the_host_path_does(fw, tmp_path, monkeypatch):
    """A GPU's tensors are filled this way: bytes go up as they lie in the file, and the framework does the rest."""
    if fw.is_torch:
        monkeypatch.setattr("xframe_ckpt_torch.tensors._STAGING_BYTES", 1000)
        monkeypatch.setattr("xframe_ckpt_torch.tensors._staging.turns", {})
    leaf, backend = LazyMaker(tmp_path).tensor, backend_named(fw.name)
    turned = LAZY.permute(leaf(values((50, 60), "bfloat16")), (1, 0))
    joined = LAZY.concat([LAZY.take(turned, [3, 1], 0), LAZY.reshape(leaf(values((100,), "bfloat16")), (2, 50))], 0)
    for tensor in (turned, LAZY.add(LAZY.cast(joined, "float32"), joined), leaf(values(())), leaf(values((0, 2)))):
        assert_same(tensor.compute(backend, fw.device), tensor.numpy())
