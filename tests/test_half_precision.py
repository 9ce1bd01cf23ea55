"""Our own half-precision loops, over every bit pattern, with ml_dtypes as the oracle."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import xframe_ckpt as xc
from kit import assert_same, noise, numpy_dtype, run_python
from xframe_ckpt.tensors.numpy_backend import NUMPY

EVERY = np.arange(1 << 16, dtype=np.uint16).view(bfloat16)


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def assert_same_but_for_nan_payloads(actual, expected):
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    assert_same(actual[~np.isnan(expected)], expected[~np.isnan(expected)])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_value_widens(dtype):
    assert_same_but_for_nan_payloads(NUMPY.cast(EVERY, dtype), EVERY.astype("float32").astype(dtype))


@pytest.mark.parametrize("low_bits", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_every_boundary_rounds_to_nearest_even(low_bits):
    values = (EVERY.astype("float32").view("uint32") | np.uint32(low_bits)).view("float32")
    assert_same(NUMPY.cast(values, "bfloat16"), values.astype(bfloat16))


@pytest.mark.parametrize("operation", ["add", "subtract"])
@pytest.mark.parametrize("part", [slice(None), slice(1, -1), slice(1, None)], ids=["even", "unaligned", "odd"])
def test_every_value_meets_its_neighbours_and_strangers(operation, part):
    others = [np.roll(EVERY, shift) for shift in (0, 1, 128, 1023, 1024, 1025, 1 << 15)]
    b = np.concatenate([*others, noise((3 << 16,), "bfloat16")])[part]
    a = np.tile(EVERY, 10)[part]
    assert_same_but_for_nan_payloads(getattr(NUMPY, operation)(a, b), getattr(np, operation)(a, b))


@pytest.mark.parametrize("source", ["bfloat16", "float16"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"])
def test_a_large_tensor_is_cast_as_a_small_one_is(source, dtype):
    every = EVERY.view(numpy_dtype(source))
    fitting = every[np.abs(every.astype("float64")) <= float(finfo(numpy_dtype(dtype)).max)]
    for values in (every, fitting):
        large = NUMPY.cast(np.tile(values, (3, 1)).T, dtype)
        assert_same(large, np.tile(NUMPY.cast(values, dtype), (3, 1)).T)


def test_one_overflow_in_a_large_tensor_is_reported(tmp_path):
    values = np.zeros(1 << 17, bfloat16)
    values[-1] = -65536
    with pytest.warns(UserWarning, match="too large") as caught:
        xc.convert({"w": values}, tmp_path / "a.pt", dtype="float16")
    assert caught[0].filename == __file__


def test_a_lone_value():
    third = np.array(1 / 3, "float32")
    rounded = NUMPY.cast(third, "bfloat16")
    assert_same(rounded, third.astype(bfloat16))
    assert_same(NUMPY.add(rounded, rounded), np.asarray(rounded + rounded))


def test_adding_and_casting_files_does_not_import_ml_dtypes(tmp_path):
    xc.save({"w": noise((4, 4), "bfloat16")}, tmp_path / "a.pt")
    script = """
import sys, xframe_ckpt as xc
xc.convert(xc.apply_diff("a.pt", "a.pt"), "b.pt", dtype="float16", layout="same")
xc.convert("b.pt", "c.pt", dtype="bfloat16", layout="same")
print("ml_dtypes" in sys.modules)"""
    assert run_python("-c", script, cwd=tmp_path).stdout == "False\n"
