"""What a release wrote opens whole in every later one. Never regenerate a folder of tests/stored; add one."""

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import ROOT, SAMPLES, assert_same

V1 = ROOT / "tests" / "stored" / "v1"


def original():
    return {**xc.open(SAMPLES / "torch/model.pt"), "bn.num_batches_tracked": np.array(7)}


@pytest.mark.parametrize("name", ["model.pt", "model.pdparams", "model.npz", "folder", "nested.safetensors"])
def test_checkpoints_with_a_version_1_record(tmp_path, name):
    xc.convert(V1 / name, tmp_path / "back.pt", select="model" if "nested" in name else None)
    assert_same(xc.open(tmp_path / "back.pt"), original())


def test_version_1_plain_values():
    assert xc.open(V1 / "nested.safetensors").extras == {"logs": {"loss": (0.5, float("inf")), 1: None}}


def test_a_version_1_rule_file():
    assert xc.compare(xc.Rules.read(V1 / "rules.toml").apply(xc.open(V1 / "model.pt")), V1 / "ruled.safetensors").ok
