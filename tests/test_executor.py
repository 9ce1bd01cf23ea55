"""Lazy expressions, streamed through buffers small enough that every boundary is crossed."""

import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import LazyMaker, assert_same, noise, numpy_dtype, values
from xframe_ckpt.tensors import arithmetic, executor, kernels, leaves, measures, moves
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.lookup import as_lazy, backend_named

BAND, BLOCK, TILE = 96, 256, 3
INTEGERS, FLOATS = ["int16", "int32", "int64"], ["float16", "bfloat16", "float32", "float64"]


@pytest.fixture
def tiny_buffers(monkeypatch):
    for module in (arithmetic, executor, leaves, moves):
        monkeypatch.setattr(module, "BAND_BYTES", BAND)
    for module, name, value in (
        (executor, "BLOCK_BYTES", BLOCK),
        (executor, "_SHORTEST_READ_BYTES", 16),
        (leaves, "_PAGE_BYTES", 16),
        (kernels, "_TILE", TILE),
        (kernels, "_SMALL_PLANE", 4),
    ):
        monkeypatch.setattr(module, name, value)


def saved_in_blocks(tensor, path):
    """Save it, and give the size of each block that was written."""
    sizes = []
    token = executor.progress.set(lambda done, added: done and sizes.append(done))
    try:
        xc.save({"w": tensor}, path, overwrite=True)
    finally:
        executor.progress.reset(token)
    assert sum(sizes) == tensor.nbytes
    return sizes


def test_tiny_buffers_cut_every_kind_of_work(tmp_path, tiny_buffers, monkeypatch):
    """If the code took a size from elsewhere, the property below would cross no boundary, and still pass."""
    stored = LazyMaker(tmp_path).tensor(values((100, 8)))
    turned, reads, tiles = LAZY.permute(stored, (1, 0)), [], []
    for tensor in (stored, turned, LAZY.permute(as_lazy(values((20, 100))), (1, 0))):
        assert max(saved_in_blocks(tensor, tmp_path / "out.safetensors")) <= (BAND if tensor is stored else BLOCK)

    read_into, cut = stored.storage.read_into, kernels.cut
    monkeypatch.setattr(stored.storage, "read_into", lambda out, at: reads.append(out.nbytes) or read_into(out, at))
    monkeypatch.setattr(kernels, "cut", lambda box, steps: tiles.append(max(steps)) or cut(box, steps))

    def longest_read(tensor):
        reads.clear()
        tensor.fill(tuple(map(range, tensor.shape)), np.empty(tensor.shape, tensor.dtype))
        return max(reads)

    assert longest_read(turned) <= BAND
    assert longest_read(LAZY.cast(stored, "float64")) <= BAND
    assert longest_read(LAZY.take(stored, [0, 9, 2, 7, 4, 99], 0)) <= BAND
    assert longest_read(LAZY.take(stored, range(2), 1)) == 8  # the gaps are skipped
    kernels.copy(np.empty((8, 8), "float32"), values((8, 8)).T)
    assert tiles and set(tiles) == {TILE}


def random_step(draw, tensor, expected, leaf):
    axis = draw(st.integers(0, expected.ndim - 1))
    size = expected.shape[axis]
    is_float = expected.dtype.name in FLOATS
    # A float's xor can be a NaN, and casts do not agree on a NaN's bits.
    step = draw(
        st.sampled_from(["permute", "reshape", "slice", "take", "concat", "cast", "add"] + ["xor"] * (not is_float))
    )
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
        dtype = draw(st.sampled_from(FLOATS if is_float else INTEGERS))
        return LAZY.cast(tensor, dtype), expected.astype(numpy_dtype(dtype))
    other = values(expected.shape[::-1], expected.dtype.name, seed=1)
    lazy = LAZY.permute(leaf(other), range(other.ndim)[::-1])
    if step == "concat":
        return LAZY.concat([tensor, lazy], axis), np.concatenate([expected, other.T], axis)
    return (
        (LAZY.add(tensor, lazy), expected + other.T) if step == "add" else (LAZY.xor(tensor, lazy), expected ^ other.T)
    )


@pytest.mark.parametrize("dtypes", [INTEGERS, FLOATS], ids=["integers", "floats"])
def test_any_expression_streams_to_what_numpy_computes(tmp_path, tiny_buffers, dtypes):
    path, block_counts = tmp_path / "out.safetensors", []

    @settings(max_examples=200)
    @given(data=st.data())
    def check(data):
        leaf = data.draw(st.sampled_from([LazyMaker(tmp_path).tensor, as_lazy]))
        shape = tuple(data.draw(st.lists(st.integers(1, 13), min_size=1, max_size=3)))
        expected = values(shape, data.draw(st.sampled_from(dtypes)))
        tensor = leaf(expected)
        for _ in range(data.draw(st.integers(1, 5))):
            tensor, expected = random_step(data.draw, tensor, expected, leaf)
        assert_same(tensor, expected)
        assert measures.fingerprint(tensor) == measures.fingerprint(as_lazy(expected.copy()))
        block_counts.append(len(saved_in_blocks(tensor, path)))
        assert_same(load_file(path)["w"], expected)

    check()
    assert sum(count >= 3 for count in block_counts) >= len(block_counts) / 5


@pytest.mark.slow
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
