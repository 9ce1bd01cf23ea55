"""Folders of steps."""

import json
import os
import random
import signal
import threading
import time
import tracemalloc

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import Framework, array, assert_same, cli, listing, run_python, snapshot
from late_queue import pretend_device
from training import Run
from xframe_ckpt.formats import writing


def test_steps_and_what_is_kept(fw, tmp_path):
    manager, run = xc.CheckpointManager(tmp_path / "run", keep=2), Run(fw, "adam")
    assert manager.latest() is None
    with pytest.raises(xc.SourceError, match="no steps"):
        manager.restore(run.parts)
    (tmp_path / "run" / "step-00000000").mkdir(parents=True)
    (tmp_path / "run" / "step-00000000" / "state.safetensors").write_text("not the manager's")
    weights = {}
    for step in (1, 2, 10, 10, 11):
        manager.save(
            step, {**run.train(1).parts, "logs": {"loss": [step / 10, None]}, "best": fw.tensor(np.array(2.0))}
        )
        weights[step] = snapshot(run.model)
        if step == 2:
            (tmp_path / "run" / "step-00000002" / "notes.txt").write_text("mine")
    assert manager.steps() == [10, 11] and manager.latest() == 11
    assert {"step-00000000/state.safetensors", "step-00000002/notes.txt"} <= listing(tmp_path / "run").keys()
    assert not any(
        name.startswith("step-00000001") or name.endswith((".pt", ".pkl")) for name in listing(tmp_path / "run")
    )
    report = manager.restore(run.parts, step=10)
    assert (report.step, report.values) == (10, {"logs": {"loss": [1.0, None]}, "best": 2.0})
    assert_same(snapshot(run.model), weights[10])
    xc.load(run.model, tmp_path / "run" / "step-00000011")
    assert_same(snapshot(run.model), weights[11])
    with pytest.raises(xc.SourceError, match="no step 3. It has 10, 11"):
        manager.restore(run.parts, step=3)
    with pytest.raises(xc.OutputError, match="in the way"):
        manager.save(0, run.parts)


def test_random_generators_come_back(fw, tmp_path):
    def draws():
        return [random.random(), np.random.rand(), *array(fw.module.rand([3])).tolist()]

    manager, parts = xc.CheckpointManager(tmp_path), {"net": fw.linear(2, 2)}
    draws()
    manager.save(1, parts)
    expected = draws()
    manager.restore(parts)
    assert draws() == expected


def test_saving_needs_no_second_copy(other, tmp_path):
    run = Run(
        other,
        "adam",
        lambda fw: fw.nn.Sequential(
            fw.linear(4, 2048), fw.linear(2048, 2048), fw.linear(2048, 2048), fw.linear(2048, 4)
        ),
    )
    run.train(1)
    tracemalloc.start()
    path = xc.CheckpointManager(tmp_path).save(1, run.parts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < xc.open(path).nbytes / 4


class Counter:
    """Its tensor is full of its step, so that a mixture of two steps would show."""

    def __init__(self, step=0):
        self.state = {"values": np.full(200_000, step)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def kill_saves(folder, times, wait):
    manager, rng = xc.CheckpointManager(folder, keep=1), random.Random(0)
    manager.save(0, {"counter": Counter()})
    for _ in range(times):
        before = manager.latest()
        child = os.fork()
        if not child:
            for step in range(before * 2, before * 2 + 10_000):  # each step twice, so that some saves replace one
                manager.save(step // 2, {"counter": Counter(step // 2)}, wait=wait)
            os._exit(0)
        while not manager.latest():  # so that on a slow machine, too, some saves finish
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.08))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        counter = Counter(-1)
        step = manager.restore({"counter": counter}).step
        assert step >= before and (counter.state["values"] == step).all()
    manager.save(step + 1, {"counter": Counter()})
    print(step, [name for name in os.listdir(folder) if name.startswith(".")])


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("wait", [True, False])
def test_a_killed_save_leaves_the_last_good_step(tmp_path, wait):
    result = run_python("-c", f"import test_manager; test_manager.kill_saves({str(tmp_path)!r}, 50, {wait})")
    assert result.returncode == 0, result.stderr
    step, hidden = result.stdout.split(maxsplit=1)
    assert int(step) > 0 and hidden.strip() == "[]"


def test_a_distributed_manager_needs_a_process_group(tmp_path):
    with pytest.raises(xc.CheckpointError, match="torchrun"):
        xc.CheckpointManager(tmp_path, distributed=True).save(1, {"counter": Counter()})


@pytest.mark.parametrize("through_a_queue", [False, True])
def test_a_background_save_has_the_values_of_its_call(fw, tmp_path, monkeypatch, through_a_queue):
    run, manager, go_on, write = (
        Run(fw, "adam").train(2),
        xc.CheckpointManager(tmp_path),
        threading.Event(),
        writing.write,
    )
    xc.CheckpointManager(tmp_path / "blocking").save(1, run.parts)
    monkeypatch.setattr(writing, "write", lambda *arguments: go_on.wait() and write(*arguments))
    with monkeypatch.context() as patch:
        if through_a_queue and fw.device == "cpu":
            pretend_device(fw, patch)
        manager.save(1, run.parts, wait=False)
    run.train(2)
    assert manager.steps() == []
    go_on.set()
    manager.save(2, run.parts, wait=False)
    assert manager.latest() == 2 and manager.steps() == [1, 2]
    assert_same(xc.open(tmp_path / "step-00000001"), xc.open(tmp_path / "blocking"))
    assert_same(xc.open(tmp_path).select("network"), snapshot(run.model))


@pytest.mark.parametrize("then", ["manager.wait()", "manager.save(2, {})", ""])
def test_a_background_saves_error_is_not_lost(tmp_path, then):
    (tmp_path / "file").touch()
    program = "import xframe_ckpt as xc; manager = xc.CheckpointManager('file/run')\n"
    program += f"manager.save(1, {{'a': 1}}, wait=False); {then}"
    result = run_python("-c", program, cwd=tmp_path)
    assert result.stderr.count("The background save of step 1 failed") == 1 and result.returncode == bool(then)
    assert ("Traceback" in result.stderr) == bool(then)


def test_the_interpreter_waits_for_a_background_save(tmp_path):
    program = (
        "import numpy, xframe_ckpt as xc; xc.CheckpointManager('.').save(1, {'a': numpy.ones(9 << 20)}, wait=False)"
    )
    assert run_python("-c", program, cwd=tmp_path).stderr == ""
    assert xc.open(tmp_path)["a"].numpy().all()


@pytest.mark.parametrize("damage", ["a value", "the epoch", "truncated", "zeros", "gone"])
def test_a_damaged_step_is_passed_over_unless_it_is_asked_for(other, tmp_path, damage):
    manager, run = xc.CheckpointManager(tmp_path), Run(other, "adam")
    manager.save(1, {**run.train(1).parts, "epoch": 1111})
    first = snapshot(run.model)
    path = manager.save(2, {**run.train(1).parts, "epoch": 2222}) / "state.safetensors"
    data, before = path.read_bytes(), snapshot(run.train(1).model)
    changes = {"a value": data[:-1] + bytes([data[-1] ^ 1]), "the epoch": data.replace(b"2222]", b"2223]")}
    path.write_bytes((changes | {"truncated": data[:-4]}).get(damage, bytes(len(data))))
    if damage == "gone":
        path.unlink()
    for job in (
        lambda: manager.restore(run.parts, step=2),
        lambda: xc.load(run.model, path.parent),
        lambda: xc.restore(tmp_path, run.parts),
    ):
        with pytest.raises(xc.SourceError):
            job()
    assert_same(snapshot(run.model), before)
    with pytest.warns(UserWarning, match="Passed over step 2"):
        assert manager.restore(run.parts).step == 1
    assert_same(snapshot(run.model), first)


def test_only_a_later_version_in_the_marker_stops_a_restore(tmp_path):
    manager, parts = xc.CheckpointManager(tmp_path), {"generator": np.random.default_rng(0)}
    (marker,) = manager.save(1, {**parts, "epoch": 7}).glob("*.json")
    marker.write_text('{"vers1on": 1}')
    assert manager.restore(parts).values == {"epoch": 7}
    marker.write_text('{"version": 2}')
    with pytest.raises(xc.CheckpointError, match="Upgrade"):
        manager.restore(parts)


@pytest.mark.parametrize(("mode", "kept", "best"), [("min", [2, 4, 5, 8, 9], 2), ("max", [3, 4, 6, 8, 9], 6)])
def test_the_best_steps_and_every_nth_are_kept(tmp_path, mode, kept, best):
    for step, metric in enumerate([5, 1, 8, None, 2, np.float32(9), float("nan"), 5, 6], 1):
        manager = xc.CheckpointManager(tmp_path, keep=1, keep_every=4, keep_best=2, mode=mode)
        manager.save(step, {"counter": Counter(step)}, metric=metric)
    assert (manager.steps(), manager.best()) == (kept, best)


def test_generators_are_parts(torch, tmp_path):
    parts = {
        "torch": torch.Generator(),
        "numpy": np.random.default_rng(),
        "old": np.random.RandomState(),
        "python": random.Random(),
    }

    def draws():
        return [torch.rand(1, generator=parts["torch"]).item(), *(parts[name].random() for name in list(parts)[1:])]

    xc.CheckpointManager(tmp_path).save(1, parts)
    expected = draws()
    xc.CheckpointManager(tmp_path).restore(parts)
    assert draws() == expected


def test_float32_state_beside_bfloat16_weights_keeps_its_bits(torch, tmp_path):
    old, new = (torch.nn.Linear(4, 4).bfloat16() for _ in range(2))
    optimizers = [torch.optim.Optimizer(model.parameters(), {}) for model in (old, new)]
    optimizers[0].state[old.weight] = {
        "master": torch.rand(4, 4),
        "codes": torch.ones(4, 4).byte(),
        "row": torch.rand(4),
    }
    xc.CheckpointManager(tmp_path).save(1, {"model": old, "optimizer": optimizers[0]})
    xc.CheckpointManager(tmp_path).restore({"model": new, "optimizer": optimizers[1]})
    assert_same(optimizers[1].state[new.weight], optimizers[0].state[old.weight])


@pytest.mark.parametrize("kind", ["Adam", "Momentum"])
def test_paddles_multi_tensor_optimizers_go_back(paddle, tmp_path, kind):
    run, manager = Run(Framework("paddle"), "adam"), xc.CheckpointManager(tmp_path)
    run.optimizer = getattr(paddle.optimizer, kind)(0.05, parameters=run.model.parameters(), use_multi_tensor=True)
    manager.save(3, run.train(3).parts)
    expected, run.steps = snapshot(run.train(3).model), 3
    manager.restore(run.parts)
    assert_same(snapshot(run.train(3).model), expected)


class WarmUp:
    """As many are written: its state dict holds the inner scheduler itself."""

    def __init__(self, then):
        self.then, self.count = then, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)

    def step(self):
        self.count += 1
        self.count > 2 and self.then.step()


@pytest.mark.parametrize("ours", [False, True])
def test_a_scheduler_inside_another_stays_one(torch, tmp_path, ours):
    old, new = (Run(Framework("torch"), "cosine") for _ in range(2))
    for run in (old, new):
        inner = run.scheduler
        run.scheduler = WarmUp(inner)
    old.train(5)
    saved = {name: part.state_dict() for name, part in old.parts.items()}
    xc.save(old.parts, tmp_path / "a.pt") if ours else torch.save(saved, tmp_path / "a.pt")
    xc.restore(tmp_path / "a.pt", new.parts)
    new.steps = 5
    assert new.scheduler.then is inner and inner.optimizer is new.optimizer
    assert_same(snapshot(new.train(5).model), snapshot(old.train(5).model))


def test_best_waits_for_a_background_save(tmp_path, monkeypatch):
    manager, write = xc.CheckpointManager(tmp_path), writing.write
    manager.save(1, {"a": 1}, metric=1)
    monkeypatch.setattr(writing, "write", lambda *arguments: time.sleep(0.2) or write(*arguments))
    manager.save(2, {"a": 2}, metric=0, wait=False)
    assert manager.best() == 2


def counting_optimizer(torch, where, parameters):
    """Its rate follows a count that belongs to no parameter."""

    class Counting:
        count = 0

        def state_dict(self):
            return {**self.plain_state(), "count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]
            self.load_plain_state(state)

        def step(self):
            self.count += 1
            self.param_groups[0]["lr"] = 0.1 / self.count
            self.plain_step()

    adam = torch.optim.Adam

    class Subclass(Counting, adam):
        plain_state, load_plain_state, plain_step = adam.state_dict, adam.load_state_dict, adam.step

    class Wrapper(Counting, torch.optim.Optimizer):
        param_groups, state = property(lambda self: self.inner.param_groups), property(lambda self: self.inner.state)

        def __init__(self, parameters):
            inner = self.inner = adam(parameters)
            self.plain_state, self.load_plain_state, self.plain_step = (
                inner.state_dict,
                inner.load_state_dict,
                inner.step,
            )

    class InState(adam):
        def step(self):
            self.state["count"] = self.state.get("count", 0) + 1
            self.param_groups[0]["lr"] = 0.1 / self.state["count"]
            super().step()

    return {"subclass": Subclass, "wrapper": Wrapper, "state": InState}[where](parameters)


def train_on(parts, weights):
    for _ in range(3):
        for weight in weights:
            weight.grad = weight.detach().cos()
        parts["optimizer"].step()
    return [array(weight).copy() for weight in weights]


@pytest.mark.parametrize("where", ["subclass", "wrapper", "state"])
def test_an_optimizers_own_state_comes_back(torch, tmp_path, where):
    models = [torch.nn.Linear(2, 2) for _ in range(3)]
    old, *new = ({"model": m, "optimizer": counting_optimizer(torch, where, m.parameters())} for m in models)
    train_on(old, list(models[0].parameters()))
    xc.CheckpointManager(tmp_path / "run").save(3, old)
    torch.save({name: part.state_dict() for name, part in old.items()}, tmp_path / "plain.pt")
    expected = train_on(old, list(models[0].parameters()))
    for parts, source in zip(new, ("run", "plain.pt")):
        assert xc.restore(tmp_path / source, parts).ok
        np.testing.assert_array_equal(train_on(parts, list(parts["model"].parameters()))[0], expected[0])


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_lone_parameter_has_its_optimizer_state(torch, tmp_path, shape):
    def build():
        model, lone = torch.nn.Linear(2, 2), torch.nn.Parameter(torch.randn(shape))
        weights = [lone, *model.parameters()]
        return {"model": model, "temperature": lone, "optimizer": torch.optim.Adam(weights)}, weights

    old, new = build(), build()
    train_on(*old)
    xc.CheckpointManager(tmp_path).save(3, old[0])
    report = xc.restore(tmp_path, new[0])
    assert report.ok and report.step == 3
    np.testing.assert_equal(train_on(*new), train_on(*old))


class Holder:
    def __init__(self, held=None):
        self.held = held

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


@pytest.mark.parametrize("with_model", [False, True])
def test_numpys_values_stay_numpys(torch, tmp_path, with_model):
    held = {"tensor": torch.ones(2), "array": np.ones(2), "a": np.float32(0.1), "b": np.float64(0.1), "c": np.int8(3)}
    manager, more = xc.CheckpointManager(tmp_path), {"model": torch.nn.Linear(2, 2)} if with_model else {}
    manager.save(1, {"holder": Holder(held), "loss": np.float32(0.5), **more})
    manager.restore({"holder": (new := Holder()), **more})
    assert repr(new.held) == repr(held)
    assert json.loads(cli("inspect", tmp_path, "--json").stdout)["ok"]


@pytest.mark.parametrize("growth", [1, 2])
def test_paddles_warm_restarts_go_on(paddle, tmp_path, growth):
    old, new = (paddle.optimizer.lr.CosineAnnealingWarmRestarts(0.1, 3, growth) for _ in range(2))
    manager = xc.CheckpointManager(tmp_path, keep=1)
    for step in range(11):
        manager.save(step, {"scheduler": old})
        manager.restore({"scheduler": new})
        assert (old.step(), old()) == (new.step(), new())
        new.step()


def test_a_generator_brings_its_frameworks_global_one(torch, tmp_path):
    manager, parts = xc.CheckpointManager(tmp_path), {"generator": torch.Generator()}
    manager.save(1, parts)
    expected = torch.rand(3)
    manager.restore(parts)
    assert torch.equal(torch.rand(3), expected)


@pytest.mark.skipif(np.__version__.startswith("1."), reason="numpy 1 cannot set a seed sequence")
def test_numpys_generator_spawns_the_same_children(tmp_path):
    old, new, manager = np.random.default_rng(), np.random.default_rng(), xc.CheckpointManager(tmp_path)
    old.spawn(2)
    manager.save(1, {"generator": old})
    manager.restore({"generator": new})
    assert (new.random(), new.spawn(1)[0].random()) == (old.random(), old.spawn(1)[0].random())


@pytest.mark.parametrize("form", [dict, lambda state: list(state.values())])
def test_a_dict_or_list_of_weights_is_filled_in_place(fw, other, tmp_path, form):
    def parts(framework):
        state = snapshot(framework.randomized(framework.linear(4, 4)))
        return {"model": framework.linear(4, 4), "ema": form({k: framework.tensor(v) for k, v in state.items()})}

    manager, old, new = xc.CheckpointManager(tmp_path), parts(other), parts(fw)
    manager.save(1, old)
    if fw.name != other.name:
        with pytest.raises(xc.LayoutError, match="need transposing"):
            manager.restore(new)
        return
    report = manager.restore(new)
    assert report.ok and "No part took" not in str(report)
    for ours, theirs in zip(*(each["ema"].values() if form is dict else each["ema"] for each in (new, old))):
        assert_same(ours, theirs)
    with pytest.raises(xc.MismatchError, match="Only one of"):
        manager.restore({**new, "ema": {"other": fw.tensor(np.ones((4, 4), "float32"))}})


def test_a_reopened_run_knows_which_way_its_metric_goes(tmp_path):
    for step, metric in enumerate([0.5, 0.9, 0.1]):
        xc.CheckpointManager(tmp_path, keep_best=1, mode=None if step else "max").save(step, {"n": 1}, metric=metric)
    assert (xc.CheckpointManager(tmp_path).steps(), xc.CheckpointManager(tmp_path).best()) == ([1, 2], 1)
    assert xc.CheckpointManager(tmp_path, mode="min").best() == 2


def test_exporting_a_step(torch, tmp_path):
    run = Run(Framework("torch"), "adam").train(1)
    step = xc.CheckpointManager(tmp_path / "run").save(1, run.parts)
    assert "still nested" in str(xc.convert(step, tmp_path / "all", to="torch"))
    report = xc.convert(step, tmp_path / "model", to="torch", select="network")
    assert report.files == ["model.safetensors"] and report.nbytes < 4000 and "nested" not in str(report)
    assert xc.compare(tmp_path / "model", run.model).ok
