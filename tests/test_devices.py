"""The pipeline to and from an accelerator. Without one, a queue whose copies complete late stands in."""

import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

import xframe_ckpt as xc
from kit import array, assert_same, noise, snapshot, values
from late_queue import pretend_device
from xframe_ckpt.tensors import dtypes, executor, threads
from xframe_ckpt.tensors.device_queue import DeviceQueue
from xframe_ckpt.tensors.lookup import backend_named
from xframe_ckpt.tensors.tuning import TUNING


@pytest.fixture
def log(fw, monkeypatch):
    """None on a real device."""
    monkeypatch.setattr(TUNING, "device_bytes", 512)
    monkeypatch.setattr(TUNING, "threads", lambda: 3)
    found = pretend_device(fw, monkeypatch) if fw.device == "cpu" else None
    yield found
    assert not (found and (found.events or found.held)), "a copy outlived its job"


def squares(fw):
    return fw.randomized(fw.nn.Sequential(fw.linear(48, 48), fw.linear(48, 48)))


def test_a_load_keeps_several_copies_in_flight_through_a_few_buffers(fw, other, log, tmp_path):
    source, model = squares(other), squares(fw)
    path = other.save(source.state_dict(), tmp_path / f"a{other.suffix}")
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert xc.load(model, path).ok
    for ours, theirs in zip(model.parameters(), source.parameters()):
        assert_same(fw.out_in(ours), other.out_in(theirs))
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
    if log:
        assert log.most_in_flight > 1 and log.buffers <= 8
        assert log.direct == (50 if fw.name == other.name else 2)  # all but what the device must transpose


def test_a_save_comes_down_in_the_other_layout(fw, log, tmp_path):
    model = squares(fw)
    xc.convert(model, tmp_path / "a.safetensors", to="paddle" if fw.is_torch else "torch", dtype="float16")
    expected = {key: array(value).T.astype("float16") for key, value in model.state_dict().items()}
    assert_same(dict(sorted(load_file(tmp_path / "a.safetensors").items())), dict(sorted(expected.items())))


@pytest.mark.parametrize(
    "dtype", [name for name in dtypes.NAMES if "fnu" not in name and name[:5] not in ("uint1", "uint3", "uint6")]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (37, 29)])
@pytest.mark.slow
def test_every_dtype_goes_up_and_down_unchanged(fw, log, tmp_path, dtype, shape):
    bits, model = noise(shape, dtype), fw.Module()
    model.register_buffer("w", fw.tensor(np.zeros_like(bits)))
    xc.save({"w": bits}, tmp_path / "a.pt")
    xc.set_state_dict(model, xc.open(tmp_path / "a.pt"))
    assert_same(model.w, bits)
    xc.save(model, tmp_path / "b.safetensors" if dtype != "complex128" else tmp_path / "b.npz")
    assert_same(xc.open(next(tmp_path.glob("b.*")))["w"], bits)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_the_device_counts_overflows(fw, log, tmp_path, dtype):
    large, model = values((300,), dtype), fw.Module()
    large[[0, 1, 299]] = np.inf, np.nan, -65536
    for name in ("fine", "lost"):
        model.register_buffer(name, fw.tensor(np.zeros(300, "float16")))
    with pytest.warns(UserWarning):
        assert list(xc.load(model, {"fine": np.roll(large, 1)[1:].repeat(2)[:300], "lost": large}).unusable) == ["lost"]
    with pytest.warns(UserWarning, match="'lost'"):
        xc.convert({"lost": fw.tensor(large)}, tmp_path / "a.npz", dtype="float16")


def test_a_diff_is_added_where_the_model_is(fw, log):
    model = squares(fw)
    before = snapshot(model)
    delta = {key: values(value.shape, seed=5) for key, value in before.items()}
    xc.load_diff_checkpoint(model, delta, list(delta))
    assert_same(snapshot(model), {key: before[key] + delta[key] for key in before})


def test_a_compact_diff_is_applied_where_the_model_is(fw, log):
    pytest.importorskip("zstandard")
    model, tuned = squares(fw), fw.randomized(squares(fw))
    assert xc.load_diff_checkpoint(model, xc.make_diff(model, tuned, mode="compact"), ()).ok
    assert_same(snapshot(model), snapshot(tuned))


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ZeroDivisionError])
def test_a_save_that_is_stopped_leaves_no_copy_running(fw, log, tmp_path, fault):
    stop = (lambda: signal.raise_signal(signal.SIGINT)) if fault is KeyboardInterrupt else (lambda: 1 / 0)
    token = threads.progress.set(lambda done, added: done and stop())
    try:
        with pytest.raises(fault):
            xc.save(squares(fw), tmp_path / "a.safetensors")
    finally:
        threads.progress.reset(token)
    assert not list(tmp_path.iterdir())


def test_the_queue_that_waits_serves_any_other_accelerator(torch, monkeypatch, tmp_path):
    assert type(backend_named("torch").queue("mps:0")) is DeviceQueue
    monkeypatch.setattr(TUNING, "device_bytes", 64)
    monkeypatch.setattr(type(backend_named("torch")), "queue", lambda self, device: DeviceQueue(self, device))
    model, weight = torch.nn.Linear(9, 9, bias=False), values((9, 9))
    xc.load(model, {"weight": weight}, layout="paddle")
    xc.save(model, tmp_path / "a.safetensors")
    assert_same(load_file(tmp_path / "a.safetensors")["weight"], weight.T)


def test_all_of_an_optimizers_state_is_one_job(fw, monkeypatch):
    def parts():
        model = squares(fw)
        kind = fw.module.optim.Adam if fw.is_torch else lambda own: fw.module.optimizer.Adam(parameters=own)
        return {"model": model, "optimizer": kind(model.parameters())}

    source, sizes, execute = parts(), [], executor.execute
    source["model"](fw.tensor(values((2, 48)))).sum().backward()
    source["optimizer"].step()
    monkeypatch.setattr(
        executor, "execute", lambda own: sizes.append(sum(o.tensor.ndim == 2 for o in own)) or execute(own)
    )
    xc.restore(source, parts())
    assert [size for size in sizes if size] == [2, 4]


@pytest.mark.gpu
def test_the_callers_stream_and_each_tensors_device(torch, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("torch has no CUDA device here")
    devices = [f"cuda:{at % torch.cuda.device_count()}" for at in range(2)]
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False, device=device) for device in devices))
    new = {key: values((2048, 2048), seed=at) for at, key in enumerate(model.state_dict())}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda._sleep(1 << 30)  # so that any other stream would get there first
        model[0].weight.fill_(7)
        xc.save(model, tmp_path / "a.safetensors")
        torch.cuda._sleep(1 << 30)
        model[0].weight.fill_(8)
        xc.load(model, new, layout="torch")
    torch.cuda.synchronize()
    assert (load_file(tmp_path / "a.safetensors")["0.weight"] == 7).all()
    assert_same(snapshot(model), new)
