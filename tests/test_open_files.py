"""A file is closed as soon as nothing refers to its tensors. Windows cannot replace or delete one that is open."""

import gc
import weakref

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import ROOT, SAMPLES
from training import Run
from xframe_ckpt.base.storage import LocalFile

LLAMA = ROOT / "examples" / "tiny-llama"
FILES = [
    path
    for path in sorted(SAMPLES.glob("*/*"))
    if path.name not in ("export", "jit", "convnet", "expected.json") and path.parent.name not in ("trainers", "lora")
] + [SAMPLES / "trainers" / name / "run" for name in ("zero3", "elastic")]


@pytest.fixture
def all_closed(monkeypatch):
    """Without the garbage collector, which comes when it likes."""
    still_open, opened, initialise = weakref.WeakSet(), [], LocalFile.__init__

    def watched(file, path):
        initialise(file, path)
        still_open.add(file)
        opened.append(path)

    monkeypatch.setattr(LocalFile, "__init__", watched)
    gc.disable()
    yield lambda: bool(opened) and [file.path for file in still_open] == []
    gc.enable()


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_after_reading(all_closed, path):
    assert xc.compare(path, path).ok
    assert all_closed()


def test_after_reading_a_deflated_file(all_closed, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", w=np.ones(3))
    assert xc.open(tmp_path / "a.npz")["w"].numpy().sum() == 3
    assert all_closed()


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.pdparams", "folder"])
def test_after_writing(all_closed, tmp_path, name):
    xc.convert(LLAMA, tmp_path / name, to="paddle", dtype="float32", recipe="paddlenlp-fused")
    xc.save(SAMPLES / "torch/nested_namespace.pt", tmp_path / name, overwrite=True)
    xc.reshard(LLAMA, tmp_path / "ranks", 4)
    xc.save(xc.apply_diff(LLAMA, xc.make_diff(LLAMA, tmp_path / "ranks")), tmp_path / name, overwrite=True)
    assert all_closed()


def test_after_a_refusal(all_closed, tmp_path):
    for options in ({"select": "absent"}, {"rules": xc.Drop("absent")}, {"roles": {"absent": "keep"}}):
        with pytest.raises(xc.CheckpointError):
            xc.convert(SAMPLES / "torch/lightning_like.ckpt", tmp_path / "a.pdparams", **options)
    assert all_closed()


def test_after_loading(all_closed, fw, other, tmp_path):
    path, model = other.save(other.net().state_dict(), tmp_path / f"a{other.suffix}"), fw.net()
    results = [xc.load(model, path), xc.restore(path, {"network": model}), xc.match(path, model)]
    assert all(result.ok for result in results) and all_closed()


def test_after_resuming(all_closed, fw, tmp_path):
    run, manager = Run(fw, "cosine").train(1), xc.CheckpointManager(tmp_path)
    manager.save(1, run.parts)
    report = manager.restore(run.parts)
    assert report.ok and all_closed()
