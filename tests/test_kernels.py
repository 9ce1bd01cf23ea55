"""The compiled kernels with and without AVX2, and numpy's, against ml_dtypes and torch."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import xframe_ckpt as xc
from kit import Framework, array, assert_same, cli, noise, numpy_dtype, run_python, values
from xframe_ckpt.base import compiled
from xframe_ckpt.tensors import LAZY, dtypes, frames, kernels
from xframe_ckpt.tensors.numpy_backend import NUMPY

BUILT = compiled.kernels
FLOATS = ["float16", "bfloat16", "float32"]
needs_compiled = pytest.mark.skipif(BUILT is None, reason="the kernels were not compiled")


@pytest.fixture(params=["numpy", *(pytest.param(name, marks=needs_compiled) for name in ("portable", "avx2"))])
def path(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(compiled, "kernels", None)
    elif BUILT.avx2(request.param == "avx2") != (request.param == "avx2"):
        pytest.skip("this processor has no AVX2")
    with np.errstate(all="ignore"):
        yield
    if BUILT:
        BUILT.avx2(True)


def every(dtype):
    """For float32, every 16-bit value with its neighbours, and the midpoints where rounding turns."""
    if dtype != "float32":
        return np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(dtype))
    with np.errstate(all="ignore"):
        high, half = (every(name).astype("float32") for name in ("bfloat16", "float16"))
        middles = np.concatenate([(half[1:] + half[:-1]) / 2, np.float32([65520, -65520])])
    words = np.concatenate([high.view("u4"), high.view("u4") | 0x8000, half.view("u4"), middles.view("u4")])
    return np.concatenate([words - np.uint32(1), words, words + np.uint32(1)]).view("float32")


def unaligned(values):
    memory = np.empty(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    memory[...] = values
    return memory


def assert_same_but_for_nan_payloads(actual, expected):
    """torch's own differ between its vector and scalar loops."""
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    assert_same(actual[~np.isnan(expected)], expected[~np.isnan(expected)])


def by_numpy(monkeypatch, function, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(compiled, "kernels", None)
        return function(*arguments)


def pairs(dtype, other):
    a = every(dtype)[:: 5 if dtype == "float32" else 1]
    near = a.astype("float32").astype(numpy_dtype(other))
    b = np.concatenate([*(np.roll(near, by) for by in (0, 1, 128, 1023, 1025, 1 << 15)), noise(a.shape, other)])
    return np.tile(a, 7), b


@pytest.mark.parametrize(("source", "dtype"), list(itertools.permutations(FLOATS, 2)))
def test_every_value_is_cast(path, monkeypatch, source, dtype):
    values = every(source)
    result = NUMPY.cast(values, dtype)
    assert_same_but_for_nan_payloads(result, values.astype("float32").astype(numpy_dtype(dtype)))
    assert_same(result, by_numpy(monkeypatch, NUMPY.cast, values, dtype))
    too_large = np.count_nonzero(np.isfinite(values.astype("float32")) & np.isinf(result.astype("float32")))
    assert kernels.cast(NUMPY.to_host(result), dtype, NUMPY.to_host(values), source) == too_large


@pytest.mark.parametrize("operation", ["add", "subtract"])
@pytest.mark.parametrize(("dtype", "other"), list(itertools.product(FLOATS, FLOATS)))
def test_every_value_meets_its_neighbours_and_strangers(path, monkeypatch, operation, dtype, other):
    a, b = pairs(dtype, other)
    result = getattr(NUMPY, operation)(a, b)
    exact = getattr(np, operation)(a.astype("float32"), b.astype("float32"))
    assert_same_but_for_nan_payloads(result, exact.astype(a.dtype))
    assert_same(result, by_numpy(monkeypatch, getattr(NUMPY, operation), a, b))


@pytest.mark.parametrize("dtype", FLOATS)
def test_torch_gives_the_same(path, torch, dtype):
    tensor, (a, b) = Framework("torch").tensor, pairs(dtype, dtype)
    for other in FLOATS:
        expected = array(tensor(every(dtype)).to(getattr(torch, other)))
        assert_same_but_for_nan_payloads(NUMPY.cast(every(dtype), other), expected)
    assert_same_but_for_nan_payloads(NUMPY.add(a, b), array(tensor(a) + tensor(b)))
    assert_same_but_for_nan_payloads(NUMPY.subtract(a, b), array(tensor(a) - tensor(b)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_odd_sizes_in_unaligned_memory(path, dtype):
    for size in (0, 1, 7, 8, 9, 31, 511, 512, 513, 1031):
        a, b = (noise((2, size), dtype) * numpy_dtype(dtype).type(1)).astype(numpy_dtype(dtype))
        out, left, right = (unaligned(NUMPY.to_host(each)) for each in (a, a, b))
        kernels.combine("add", out, left, dtype, right, dtype)
        assert_same_but_for_nan_payloads(out.view(a.dtype), a + b)
        kernels.combine("xor", left, left, dtype, right, dtype)
        assert_same(left.view("u1"), a.view("u1") ^ b.view("u1"))
        for other in FLOATS:
            out = unaligned(np.empty(size, dtypes.storage_dtype(other)))
            kernels.cast(out, other, right, dtype)
            assert_same_but_for_nan_payloads(out.view(numpy_dtype(other)), b.astype("f").astype(numpy_dtype(other)))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex64", "complex128"])
@pytest.mark.parametrize("shape", [(33, 47), (128, 128), (129, 257), (2, 1031), (1031, 3), (3, 70, 65)])
def test_transposes_touch_only_their_own_elements(path, dtype, shape):
    source = unaligned(noise(shape, dtype))
    for view in (source, source[..., ::-1, :], source[..., 1:], source[..., ::2]):
        turned = view.swapaxes(-1, -2)
        around = unaligned(noise(tuple(size + 2 for size in turned.shape), dtype))
        expected, inside = around.copy(), (slice(1, -1),) * len(shape)
        expected[inside] = turned
        kernels.copy(around[inside], turned)
        assert_same(around, expected)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_a_band_of_whole_cache_lines_is_transposed_into_a_wider_matrix(path, dtype):
    memory = noise((131 * 512 + 64,), dtype).copy()
    start = -memory.ctypes.data % 64 // memory.itemsize
    wide, band = memory[start:][: 131 * 512].reshape(131, 512), noise((320, 131), dtype)
    expected = wide.copy()
    expected[:, 64:384] = band.T
    kernels.copy(wide[:, 64:384], band.T)
    assert_same(wide, expected)


@needs_compiled
def test_buffers_that_do_not_fit_are_refused():
    short, long, square = np.zeros(4, "u2"), np.zeros(5, "u2"), np.zeros((4, 4), "u2")
    for function, *arguments in (
        (BUILT.compute, 1, short, 1, short, 1, long, 1, 0.0),
        (BUILT.compute, 0, short, 0, short, 1, short, 1, 0.0),
        (BUILT.compute, 9, short, 1, short, 1, short, 1, 0.0),
        (BUILT.compute, 0, short, 1, short, 7, short, 1, 0.0),
        (BUILT.compute, 0, bytes(8), 1, short, 1, short, 1, 0.0),
        (BUILT.xor, long, short, long),
        (BUILT.xor, square[:, 0], short, short),
        (BUILT.transpose, square, square[1:]),
        (BUILT.transpose, square, square.T),
        (BUILT.transpose, short, short),
        (BUILT.transpose, square, square.astype("u4")),
    ):
        with pytest.raises((ValueError, TypeError)):
            function(*arguments)


def test_ranges_of_a_file_that_has_shrunk(path, tmp_path):
    xc.save({"w": (whole := noise((40, 4000), "int32"))}, tmp_path / "a.safetensors")
    column = LAZY.take(xc.open(tmp_path / "a.safetensors")["w"], range(1000, 2000), 1)
    assert_same(column, whole[:, 1000:2000])
    with open(tmp_path / "a.safetensors", "r+b") as file:
        file.truncate(300_000)
    with pytest.raises(xc.SourceError):
        column.read((range(40), range(1000)), np.empty((40, 1000), "int32"))


def test_one_overflow_in_a_large_tensor_is_reported(path, tmp_path):
    values = np.zeros(1 << 20, bfloat16)
    values[-1] = -65536
    with pytest.warns(UserWarning, match="too large") as caught:
        xc.convert({"w": values}, tmp_path / "a.pt", dtype="float16")
    assert caught[0].filename == __file__


def test_a_lone_value(path):
    third = np.array(1 / 3, "float32")
    rounded = NUMPY.cast(third, "bfloat16")
    assert_same(rounded, third.astype(bfloat16))
    assert_same(NUMPY.add(rounded, rounded), np.asarray(rounded + rounded))


def test_the_version_says_which_kernels_are_in_use(path):
    words = "numpy" if compiled.kernels is None else "AVX2" if BUILT.avx2() else "portable"
    result = cli("--version")
    assert result.stdout == f"{xc.__version__}\n" and words in result.stderr


@needs_compiled
def test_adding_and_casting_files_does_not_import_ml_dtypes(tmp_path):
    xc.save({"w": noise((4, 4), "bfloat16")}, tmp_path / "a.pt")
    script = """
import sys, xframe_ckpt as xc
xc.convert(xc.apply_diff("a.pt", "a.pt"), "b.pt", dtype="float16", layout="same")
xc.convert("b.pt", "c.pt", dtype="bfloat16", layout="same")
print("ml_dtypes" in sys.modules)"""
    assert run_python("-c", script, cwd=tmp_path).stdout == "False\n"


@pytest.mark.parametrize(
    ("source", "fits", "lost", "dtype"),
    [
        ("float32", 65519.9, 65520.0, "float16"),
        ("float32", -463.0, -480.0, "float8_e4m3fn"),
        ("int32", 65504, 70000, "float16"),
        ("float32", 127.9, 128.0, "int8"),
        ("float64", -(2.0**63), np.nan, "int64"),
        ("complex128", 1e38j, 1e39j, "complex64"),
    ],
)
def test_only_values_that_a_cast_loses_are_reported(path, tmp_path, source, fits, lost, dtype):
    state = {"fits": np.full(3, fits, source), "lost": np.full(3, lost, source)}
    with pytest.warns(UserWarning, match="too large.*see 'lost'\\.$"):
        xc.save(state, tmp_path / "a.pt", rules=[xc.Cast(key, dtype) for key in state])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("kind", ["any", "integers", "nibbles", "e4m3"])
def test_dequantizing_rounds_once(path, dtype, listed, kind):
    every_code = np.arange(256, dtype="uint8")
    tables = {"any": values((256,)), "integers": every_code - 8.0, "nibbles": np.tile(values((16,)), 16)}
    table = tables.get(kind, every_code.view(numpy_dtype("float8_e4m3fn"))).astype("float32")
    codes, scales, zeros = noise((3, 2496), "uint8"), values((3, 27), seed=1), values((3, 27), seed=2)
    codes[1:][codes[1:] & 127 == 127] = 0  # only the first row has FP8's NaN, and only the second overflows float16
    scales[1] *= 1e6
    groups = kernels.Groups(listed=noise((2496,), "uint8") % 27) if listed else kernels.Groups(96, 48)
    own = groups.listed if listed else (48 + np.arange(2496)) // 96
    out = np.empty(codes.shape, numpy_dtype(dtype))
    overflows = kernels.dequantize(NUMPY.to_host(out), dtype, codes, table, scales, zeros, groups)
    assert overflows == np.isinf(out).sum()
    assert_same_but_for_nan_payloads(out, ((table[codes] - zeros[:, own]) * scales[:, own]).astype(out.dtype))


@pytest.mark.parametrize(
    ("order", "nibbles"),
    [("low first", range(8)), ("high first", [1, 0, 3, 2, 5, 4, 7, 6]), ("evens first", [0, 4, 1, 5, 2, 6, 3, 7])],
)
def test_nibbles_are_unpacked_in_each_order(path, order, nibbles):
    words, out = noise((3, 701), "uint32"), np.empty((3, 701 * 8), "uint8")
    kernels.unpack(out, words, 4, order)
    assert_same(out, (words[..., None] >> 4 * np.array(nibbles) & 15).astype("uint8").reshape(3, -1))


@pytest.mark.parametrize(("dtype", "mantissa"), [("float8_e4m3fn", 3), ("bfloat16", 7), ("float32", 23), ("int64", 63)])
@pytest.mark.parametrize("count", [1, 3, 515, 2050])
def test_differences_agree_with_the_documented_format(path, dtype, mantissa, count):
    width = dtypes.itemsize(dtype)
    memory = [noise((count * width + 1,), "uint8", seed) for seed in (1, 2)]
    base, tuned = (np.frombuffer(own[1:].data, f"u{width}") for own in memory)  # unaligned
    sign, size = 1 << 8 * width - 1, 1 << 8 * width

    def rank(bits):
        return bits if bits < sign else sign - 1 - bits

    def code(at):
        steps = (rank(int(tuned[at])) - rank(int(base[at])) + sign) % size - sign
        return 2 * steps if steps >= 0 else -2 * steps - 1

    order = sorted(range(count), key=lambda at: ((int(base[at]) % sign >> mantissa) % 256, at % 4))
    expected = np.uint8([[code(at) >> 8 * byte & 255 for at in order] for byte in range(width)])
    counts = frames.differences(planes := np.empty_like(expected), tuned, base, mantissa)
    assert_same(planes, expected)
    assert counts.sum() == count
    frames.add_differences(base, expected, mantissa)
    assert_same(base, tuned)
