"""Lazy expressions, streamed through buffers small enough that every boundary is crossed."""

import itertools
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import LazyMaker, assert_same, noise, numpy_dtype, values
from late_queue import pretend_device
from xframe_ckpt.base import compiled
from xframe_ckpt.tensors import LazyTensor, devices, measures, threads, tracing
from xframe_ckpt.tensors.arithmetic import Mean
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.lookup import as_lazy, backend_named
from xframe_ckpt.tensors.transfers import Read, lower
from xframe_ckpt.tensors.tuning import TUNING

BAND, BLOCK = 96, 256
INTEGERS, FLOATS = ["int16", "int32", "int64"], ["float16", "bfloat16", "float32", "float64"]


@pytest.fixture
def tiny_buffers(monkeypatch):
    sizes = {"band_bytes": BAND, "block_bytes": BLOCK, "device_bytes": BAND, "shortest_read_bytes": 16, "gap_bytes": 16}
    for name, value in {**sizes, "small_plane": 4, "threads": lambda: 4}.items():
        monkeypatch.setattr(TUNING, name, value)


def saved_in_blocks(tensor, path):
    """Save it, and give the size of each block that was written."""
    sizes = []
    token = threads.progress.set(lambda done, added: done and sizes.append(done))
    try:
        xc.save({"w": tensor}, path, overwrite=True)
    finally:
        threads.progress.reset(token)
    assert sum(sizes) == tensor.nbytes
    return sizes


def test_tiny_buffers_cut_every_kind_of_work(tmp_path, tiny_buffers, monkeypatch):
    """If the code took a size from elsewhere, the property below would cross no boundary, and still pass."""
    stored = LazyMaker(tmp_path).tensor(values((100, 8)))
    turned, reads = LAZY.permute(stored, (1, 0)), []
    for tensor in (stored, turned, LAZY.permute(as_lazy(values((20, 100))), (1, 0))):
        assert max(saved_in_blocks(tensor, tmp_path / "out.safetensors")) <= BAND

    read_into = stored.storage.read_into
    monkeypatch.setattr(compiled, "kernels", None)  # which would read past the spy
    monkeypatch.setattr(stored.storage, "read_into", lambda out, at: reads.append(out.nbytes) or read_into(out, at))

    def longest_read(tensor):
        reads.clear()
        tensor.numpy()
        return max(reads)

    assert longest_read(turned) <= BAND
    assert longest_read(LAZY.cast(stored, "float64")) <= BAND
    assert longest_read(LAZY.take(stored, [0, 9, 2, 7, 4, 99], 0)) <= BAND
    assert longest_read(LAZY.take(stored, range(2), 1)) == 8  # the gaps are skipped


def test_a_transfer_is_data_and_reads_little_more_than_it_gives(tmp_path):
    stored = LazyMaker(tmp_path).tensor(values((400, 300)))
    for tensor in (
        LAZY.take(stored, range(0, 300, 29), 1),
        LAZY.reshape(
            LAZY.permute(LAZY.reshape(LAZY.view(tracing.Traced.of("", stored), "int32"), (1, 400, 300)), (0, 2, 1)),
            (300, 400),
        ),
        Mean(stored.shape, stored.dtype, (stored,) * 8),
    ):
        transfers = list(lower(tensor, tuple(map(range, tensor.shape)), 10_000))
        assert max(transfer.read_bytes for transfer in transfers) <= 20_000
        assert sum(transfer.read_bytes for transfer in transfers) <= stored.nbytes * len(tensor.inputs)
    (transfer,) = lower(LAZY.add(stored, LAZY.cast(stored, "float16")), (range(2), range(3)), 10_000)
    assert ["read" if isinstance(s, Read) else s.operation for s in transfer.steps] == ["read", "read", "cast", "add"]


def test_an_unknown_node_is_an_error():
    with pytest.raises(NotImplementedError):
        LazyTensor((2,), "float32").numpy()
    with pytest.raises(xc.MismatchError, match="is computed"):
        tracing.retraced(LazyTensor((2,), "float32"), lambda node: None, "float32")


@pytest.mark.parametrize(("cores", "ranks", "expected"), [(12, "", 12), (64, "8", 8), (128, "", 16), (2, "8", 1)])
def test_local_ranks_share_the_cores(monkeypatch, cores, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert TUNING.threads() == expected


def test_a_failed_read_in_a_shared_block_ends_the_job(tmp_path, tiny_buffers, monkeypatch):
    stored, calls = LazyMaker(tmp_path).tensor(values((200, 200))), itertools.count()
    read_ranges = stored.storage.read_ranges
    monkeypatch.setattr(stored.storage, "read_ranges", lambda *both: (1 / (next(calls) - 50), read_ranges(*both)))
    with pytest.raises(ZeroDivisionError):
        xc.save({"w": LAZY.permute(stored, (1, 0))}, tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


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
@pytest.mark.slow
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
    monkeypatch.setattr(TUNING, "block_bytes", 4 << 20)
    monkeypatch.setattr(TUNING, "most_threads", 4)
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


@pytest.mark.parametrize("dtypes", [INTEGERS, FLOATS], ids=["integers", "floats"])
@pytest.mark.slow
def test_any_expression_goes_to_a_device_and_back(fw, tmp_path, tiny_buffers, monkeypatch, dtypes):
    """Without a GPU, the adapter's queue runs on the CPU, with its copies held back."""
    if fw.device == "cpu":
        pretend_device(fw, monkeypatch)
    path = tmp_path / "out.safetensors"

    @settings(max_examples=60)
    @given(data=st.data())
    def check(data):
        makers = [LazyMaker(tmp_path).tensor, as_lazy, lambda array: as_lazy(fw.tensor(array))]

        def leaf(array):
            return data.draw(st.sampled_from(makers))(array)

        shape = tuple(data.draw(st.lists(st.integers(1, 13), min_size=1, max_size=3)))
        expected = values(shape, data.draw(st.sampled_from(dtypes)))
        tensor = leaf(expected)
        for _ in range(data.draw(st.integers(0, 4))):
            tensor, expected = random_step(data.draw, tensor, expected, leaf)
        model = fw.Module()
        model.register_buffer("w", fw.tensor(np.zeros_like(expected)))
        xc.set_state_dict(model, {"w": tensor})
        assert_same(model.w, expected)
        assert_same(devices.evaluate(tensor, backend_named(fw.name), fw.device), expected)
        saved_in_blocks(tensor, path)
        assert_same(load_file(path)["w"], expected)

    check()
