"""Stack and Unstack."""

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import assert_same, bytes_read, values

STACK = xc.Stack("experts.{e}.weight", "experts.weight")


def experts(count=12, shape=(4, 4)):
    """In the order of their names, where 10 comes before 2."""
    return {f"experts.{e}.weight": values(shape, seed=e) for e in sorted(range(count), key=str)}


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_the_numbers_give_the_order(maker, dim):
    state = experts()
    rules = xc.Rules(xc.Stack("experts.{e}.weight", "experts.weight", dim=dim))
    stacked = rules.apply({key: maker.tensor(value) for key, value in state.items()})
    assert_same(stacked, {"experts.weight": np.stack([values((4, 4), seed=e) for e in range(12)], dim)})
    assert_same(rules.inverse().apply(stacked), state)


def test_biases_go_along_and_the_rule_survives_a_file(tmp_path):
    state = experts(2) | {f"experts.{e}.bias": values((4,), seed=e) for e in range(2)}
    xc.Rules(STACK).write(tmp_path / "rules.toml")
    stacked = xc.Rules.read(tmp_path / "rules.toml").apply(state)
    assert_same(stacked["experts.bias"], np.stack([state["experts.0.bias"], state["experts.1.bias"]]))


def test_a_gap_or_an_odd_expert_is_refused():
    for change in ({"experts.13.weight": values((4, 4))}, {"experts.3.weight": values((4, 2))}):
        with pytest.raises(xc.RuleError, match="experts.(12|3).weight"):
            xc.Rules(STACK).apply(experts() | change)


def test_a_stack_changes_layout_and_each_byte_is_read_once(tmp_path):
    state = experts(6, (256, 256))
    xc.convert(state, tmp_path / "a.safetensors", layout="torch")
    with bytes_read() as counted:
        xc.convert(tmp_path / "a.safetensors", tmp_path / "a.pdparams", rules=STACK, roles={"*": "linear_out_in"})
    assert sum(counted) < 1.3 * 6 * 256 * 256 * 4
    assert_same(xc.open(tmp_path / "a.pdparams")["experts.weight"], np.stack([v.T for _, v in sorted(state.items())]))
    xc.convert(tmp_path / "a.pdparams", tmp_path / "b.pt", rules=xc.Unstack("experts.weight", "experts.{e}.weight"))
    assert_same(xc.open(tmp_path / "b.pt"), state)
