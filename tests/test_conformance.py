"""One suite for every backend. numpy's own operations are the oracle."""

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import DTYPES, FLOATS, array, assert_same, noise, numpy_dtype, values
from xframe_ckpt.tensors import dtypes
from xframe_ckpt.tensors.lookup import backend_of

every_dtype = pytest.mark.parametrize("dtype", DTYPES)


def forms(maker, dtype, fill=noise, seed=0):
    """(tensor, what it holds): ordinary, strided, empty and 0-d."""
    base = fill((4, 6), dtype, seed)
    yield maker.tensor(base), base
    tensor = maker.tensor(base)
    backend = backend_of(tensor)
    yield backend.take(backend.permute(tensor, (1, 0)), range(1, 5), 0), base.T[1:5]
    for shape in ((0, 3), ()):
        yield maker.tensor(fill(shape, dtype, seed)), fill(shape, dtype, seed)


@every_dtype
def test_description_and_host_round_trip(maker, dtype):
    for tensor, expected in forms(maker, dtype):
        backend = backend_of(tensor)
        assert isinstance(backend, xc.Backend)
        assert (backend.name, backend.device(tensor)) == (maker.name, maker.device)
        assert (backend.shape(tensor), backend.dtype(tensor)) == (expected.shape, dtype)
        bits = backend.to_host(tensor)
        assert_same(bits, expected.view(dtypes.storage_dtype(dtype)))
        assert_same(backend.from_host(bits, dtype, maker.device), expected)


@every_dtype
def test_moves_keep_every_bit(maker, dtype):
    for tensor, expected in forms(maker, dtype):
        backend = backend_of(tensor)
        results = [
            (backend.permute(tensor, range(expected.ndim)[::-1]), expected.T),
            (backend.reshape(tensor, (1, expected.size)), expected.reshape(1, -1)),
            (backend.copy(tensor), expected),
        ]
        if expected.ndim:
            results += [
                (backend.concat([tensor, tensor], axis), np.concatenate([expected] * 2, axis)) for axis in (0, 1)
            ]
            for indices in (range(1, 3), range(0), [2, 0, 0, 1], range(2, -1, -1)):
                results.append((backend.take(tensor, indices, 1), expected[:, list(indices)]))
        if dtype not in ("bool", "complex128"):
            integer = dtypes.same_width_integer(dtype)
            results.append((backend.view(tensor, integer), expected.view(integer)))
            results.append((backend.view(backend.view(tensor, integer), dtype), expected))
        for result, wanted in results:
            assert backend.owns(result) and backend.device(result) == maker.device
            assert_same(result, wanted)


@every_dtype
def test_xor(maker, dtype):
    for (a, left), (b, right) in zip(forms(maker, dtype), forms(maker, dtype, seed=1)):
        backend = backend_of(a)
        expected = bytes(x ^ y for x, y in zip(left.tobytes(), right.tobytes()))
        assert_same(backend.xor(a, b), np.frombuffer(expected, left.dtype).reshape(left.shape))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_arithmetic_rounds_once(maker, dtype):
    wide = "float32" if dtype in FLOATS and dtype != "float64" else dtype
    for (a, left), (b, right) in zip(forms(maker, dtype, values), forms(maker, dtype, values, seed=1)):
        backend = backend_of(a)
        for ours, theirs in ((backend.add, np.add), (backend.subtract, np.subtract)):
            assert_same(ours(a, b), np.asarray(theirs(left.astype(wide), right.astype(wide))).astype(left.dtype))
        assert_same(a, left)


def test_a_wider_addend_is_not_rounded_first(maker):
    left, right = values((500,), "bfloat16"), values((500,), "float32", seed=1)
    a = maker.tensor(left)
    assert_same(backend_of(a).add(a, maker.tensor(right)), (left.astype("float32") + right).astype(left.dtype))


def test_booleans_have_no_arithmetic(maker):
    tensor = maker.tensor(values((2,), "bool"))
    with pytest.raises(xc.CheckpointError, match="no arithmetic"):
        backend_of(tensor).add(tensor, tensor)


@pytest.mark.parametrize("dtype", FLOATS)
def test_casts_between_floats(maker, dtype):
    for source in ("float16", "bfloat16", "float32", "float8_e4m3fn"):
        for tensor, expected in forms(maker, source, values):
            assert_same(backend_of(tensor).cast(tensor, dtype), expected.astype("float32").astype(numpy_dtype(dtype)))


def test_all_backends_agree_out_of_range(maker):
    tensor = maker.tensor(np.array([500, -np.inf, np.nan, 1e6], "float32"))
    expected = {"float8_e4m3fn": [448, -448, np.nan, 448], "float8_e5m2": [512, -np.inf, np.nan, np.inf]}
    for dtype, wanted in expected.items():
        np.testing.assert_array_equal(array(backend_of(tensor).cast(tensor, dtype)).astype("float32"), wanted)


@every_dtype
def test_copy_into_writes_through_views(maker, dtype):
    if maker.name == "lazy":
        tensor = maker.tensor(noise((2,), dtype))
        with pytest.raises(xc.CheckpointError, match="read-only"):
            backend_of(tensor).copy_into(tensor, tensor)
        return
    for (destination, _), (source, expected) in zip(forms(maker, dtype), forms(maker, dtype, seed=1)):
        backend = backend_of(destination)
        copy = backend.copy(source)
        backend.copy_into(destination, source)
        assert_same(destination, expected)
        backend.copy_into(source, maker.tensor(np.zeros_like(expected)))
        assert_same(copy, expected)


def test_results_carry_no_gradient(fw):
    base = values((4, 4))
    parameter = fw.parameter(base)
    backend = backend_of(parameter)
    results = [
        backend.permute(parameter, (1, 0)),
        backend.reshape(parameter, (16,)),
        backend.take(parameter, [1, 0], 0),
        backend.concat([parameter, parameter], 0),
        backend.cast(parameter, "float16"),
        backend.view(parameter, "int32"),
        backend.add(parameter, parameter),
        backend.xor(parameter, parameter),
        backend.copy(parameter),
    ]
    assert not any(result.requires_grad if fw.is_torch else not result.stop_gradient for result in results)
    assert_same(backend.to_host(parameter), base)
    backend.copy_into(parameter, fw.tensor(base + 1))
    assert_same(parameter, base + 1)


def test_torch_conj_and_neg_flags_are_applied(torch, tmp_path):
    base = torch.tensor([1 + 2j, 3 - 4j])
    state = {"conj": base.conj(), "neg": base.conj().imag}
    xc.save(state, tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt"), state)


@every_dtype
def test_a_file_tensor_goes_to_any_framework(fw, dtype, tmp_path):
    if fw.name == "paddle" and fw.device != "cpu" and dtype in ("uint16", "uint32", "uint64"):
        pytest.skip("Paddle cannot move this dtype")
    expected = noise((2, 3), dtype)
    xc.save({"w": expected}, tmp_path / "a.pt")
    assert_same(xc.open(tmp_path / "a.pt")["w"].to(fw.name, fw.device), expected)
