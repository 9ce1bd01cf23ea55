"""What a release wrote opens whole in every later one. Never regenerate a folder of tests/stored; add one."""

import pickle

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import ROOT, SAMPLES, assert_close, assert_same, values
from training import Run

V1 = ROOT / "tests" / "stored" / "v1"


def original():
    return {**xc.open(SAMPLES / "torch/model.pt"), "bn.num_batches_tracked": np.array(7, "int64")}


@pytest.mark.parametrize("name", ["model.pt", "model.pdparams", "model.npz", "folder", "nested.safetensors"])
def test_checkpoints_with_a_version_1_record(tmp_path, name):
    xc.convert(V1 / name, tmp_path / "back.pt", select="model" if "nested" in name else None)
    assert_same(xc.open(tmp_path / "back.pt"), original())


def test_version_1_plain_values():
    assert xc.open(V1 / "nested.safetensors").extras == {"logs": {"loss": (0.5, float("inf")), 1: None}}


def test_a_version_1_rule_file():
    assert xc.compare(xc.Rules.read(V1 / "rules.toml").apply(xc.open(V1 / "model.pt")), V1 / "ruled.safetensors").ok


def test_a_version_1_diff_plan_and_folder_of_ranks(tmp_path):
    tuned = {key: np.asarray(tensor.numpy() + 1) for key, tensor in xc.open(V1 / "model.pt").items()}
    assert_same(xc.apply_diff(V1 / "model.pt", V1 / "diff.safetensors"), tuned)
    assert_same(xc.open(V1 / "ranks"), original())
    xc.reshard(V1 / "model.pt", tmp_path, 3, plan=V1 / "plan.toml")
    assert xc.compare(tmp_path / "rank2.safetensors", V1 / "ranks" / "rank2.safetensors").ok


def test_a_version_1_step_folder(other):
    run = Run(other, "cosine")
    report = xc.CheckpointManager(V1 / "run").restore(run.parts)
    run.steps = report.step
    assert report.values == {"logs": {"loss": 0.5}}
    assert_close(other.out_in(run.train(2).model[0].weight), xc.open(V1 / "trained.safetensors")["0.weight"])


def test_a_pickled_model_with_attached_rules(other):
    """Its pickle names our classes by module, so those cannot move without an alias."""
    other.skip_unless_it_pickles()
    model = pickle.loads((V1 / f"attached-{other.name}.pickle").read_bytes())
    state = model.state_dict()
    assert sorted(state) == ["0.turned", "biases", "last.weight"]
    assert_same(state["0.turned"], values((2, 2)).T)
    assert other.stock_load(model, {**state, "0.turned": other.tensor(values((2, 2), seed=5))}).ok
    assert_same(model[0].weight, values((2, 2), seed=5).T)


def test_a_version_2_record(tmp_path):
    report = xc.convert(V1.with_name("v2") / "guessed.pdparams", tmp_path / "back.pt")
    expected = {"mixer.weight": values((4, 4)), "experts.up_proj": values((2, 4, 4))}
    assert_same(xc.open(tmp_path / "back.pt"), expected)
    assert "guess" in report.actions["mixer.weight"]
