"""What a release wrote opens whole in every later one. Never regenerate a folder of tests/stored; add one."""

import json
import pickle

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import ROOT, SAMPLES, Framework, assert_close, assert_same, values
from training import Run

V1 = ROOT / "tests" / "stored" / "v1"  # from release 0.1.0
V2 = ROOT / "tests" / "stored" / "v2"  # from release 0.2.0; test_compact.py opens its compact diff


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


@pytest.mark.parametrize("stored", [V1, V2], ids=lambda path: path.name)
def test_a_step_folder(other, stored):
    run = Run(other, "cosine")
    report = xc.CheckpointManager(stored / "run").restore(run.parts)
    run.steps = report.step
    assert report.values == {"logs": {"loss": 0.5}}
    assert_close(other.out_in(run.train(2).model[0].weight), xc.open(stored / "trained.safetensors")["0.weight"])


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
    report = xc.convert(V2 / "guessed.pdparams", tmp_path / "back.pt")
    expected = {"mixer.weight": values((4, 4)), "experts.up_proj": values((2, 4, 4))}
    assert_same(xc.open(tmp_path / "back.pt"), expected)
    assert "guess" in report.actions["mixer.weight"]


def test_a_step_with_a_metric_and_one_from_two_pipeline_stages(torch):
    assert xc.CheckpointManager(V2 / "run").best() == 3
    fw = Framework("torch")
    model = fw.holder(**{name: fw.linear(4, 4) for name in ("shared", "stage0", "stage1")}, norm=fw.batch_norm(4))
    adam = torch.optim.Adam(model.parameters())
    assert xc.CheckpointManager(V2 / "stages").restore({"model": model, "optimizer": adam}).ok
    assert_same(dict(sorted(model.state_dict().items())), dict(sorted(xc.open(V2 / "stages.safetensors").items())))
    assert len(adam.state) == 8


def test_a_rule_file_that_stacks_and_folds():
    state = {"experts.0.weight": values((2, 2)), "experts.1.weight": values((2, 2), seed=1), "pair": values((2, 3))}
    state |= {"conv.weight_g": np.full((1, 1, 1), 10, "float32"), "conv.weight_v": np.array([[[3, 4]]], "float32")}
    result = xc.Rules.read(V2 / "rules.toml").apply(state)
    assert_same(result["experts.weight"], np.stack([state["experts.0.weight"], state["experts.1.weight"]]))
    assert_same(result["pair.1"], state["pair"][1])
    assert_same(result["conv.weight"], np.array([[[6, 8]]], "float32"))


def test_a_pickled_model_with_an_attached_stack(other):
    other.skip_unless_it_pickles()
    model = pickle.loads((V2 / f"attached-{other.name}.pickle").read_bytes())
    assert_same(model.state_dict(), {"experts.weight": np.stack([values((2, 2), seed=e) for e in range(3)])})


def test_expert_ranks_and_a_diff_that_changes_the_config(tmp_path):
    assert xc.compare(V2 / "expert-ranks", V2 / "mixtral").ok
    xc.save(xc.apply_diff(V2 / "mixtral", V2 / "diff-with-config.safetensors"), tmp_path / "tuned")
    assert json.loads((tmp_path / "tuned" / "config.json").read_text())["rms_norm_eps"] == 0.25
    assert_same(xc.open(tmp_path / "tuned")["model.norm.weight"], np.full(4, 2, "float32"))


def test_a_lone_quantized_file_knows_its_scheme(tmp_path):
    for name, source in (("a.npz", V2 / "quantized.safetensors"), ("b.npz", SAMPLES / "quantized" / "packed-4")):
        xc.convert(source, tmp_path / name, dtype="float32")
    assert_same(dict(np.load(tmp_path / "a.npz")), dict(np.load(tmp_path / "b.npz")))
