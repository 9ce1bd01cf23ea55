"""Folders of steps."""

import os
import random
import signal
import time
import tracemalloc

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import array, assert_same, listing, run_python, snapshot
from training import Run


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


def kill_saves(folder, times):
    manager, rng = xc.CheckpointManager(folder, keep=1), random.Random(0)
    manager.save(0, {"counter": Counter()})
    for _ in range(times):
        before = manager.latest()
        child = os.fork()
        if not child:
            for step in range(before * 2, before * 2 + 10_000):  # each step twice, so that some saves replace one
                manager.save(step // 2, {"counter": Counter(step // 2)})
            os._exit(0)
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
def test_a_killed_save_leaves_the_last_good_step(tmp_path):
    result = run_python("-c", f"import test_manager; test_manager.kill_saves({str(tmp_path)!r}, 50)")
    assert result.returncode == 0, result.stderr
    step, hidden = result.stdout.split(maxsplit=1)
    assert int(step) > 0 and hidden.strip() == "[]"


def test_a_distributed_manager_needs_a_process_group(tmp_path):
    with pytest.raises(xc.CheckpointError, match="torchrun"):
        xc.CheckpointManager(tmp_path, distributed=True).save(1, {"counter": Counter()})
