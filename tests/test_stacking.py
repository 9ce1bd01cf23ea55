"""Stack and Unstack."""

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import Framework, array, assert_same, bytes_read, values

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


def stack_along(dim):
    return xc.Stack("experts.{e}.weight", "experts.weight", dim=dim)


def mixture(fw, rules=(), count=3):
    model = fw.randomized(fw.holder(experts=fw.nn.Sequential(*(fw.linear(4, 4, bias=False) for _ in range(count)))))
    xc.attach(model, rules)
    return model


def matrices(fw, model):
    return {str(e): fw.out_in(layer.weight) for e, layer in enumerate(model.experts)}


def advised_and_guessed(job):
    with pytest.raises(xc.LayoutError) as caught:
        job()
    return {"roles": caught.value.details["proposed_roles"]}, {"guess": True}


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_proposed_roles_and_a_guess_transpose_each_matrix_of_a_stack(tmp_path, dim, count):
    def job(**options):
        xc.convert(
            experts(count), tmp_path / "a.pdparams", layout="torch", rules=stack_along(dim), overwrite=True, **options
        )

    for options in advised_and_guessed(job):
        job(**options)
        assert_same(
            xc.open(tmp_path / "a.pdparams")["experts.weight"], np.stack([v.T for v in experts(count).values()], dim)
        )
        xc.convert(tmp_path / "a.pdparams", tmp_path / "b.pt", overwrite=True)
        assert_same(xc.open(tmp_path / "b.pt")["experts.weight"], np.stack(list(experts(count).values()), dim))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_proposed_roles_and_a_guess_for_a_stack_that_is_taken_apart(tmp_path, dim):
    def job(**options):
        state, rule = {"w": np.stack(list(experts(4).values()), dim)}, xc.Unstack("w", "experts.{e}.weight", dim=dim)
        xc.convert(state, tmp_path / "a.pdparams", layout="torch", rules=rule, overwrite=True, **options)

    for options in advised_and_guessed(job):
        job(**options)
        assert_same(xc.open(tmp_path / "a.pdparams"), {key: value.T for key, value in experts(4).items()})


@pytest.mark.parametrize("roles", [None, {"*": "linear_out_in"}])
def test_a_permuted_stack_stays_as_the_rule_says(tmp_path, roles):
    rules = [STACK, xc.Permute("experts.weight", (0, 2, 1))]
    xc.convert(experts(4), tmp_path / "a.pdparams", layout="torch", rules=rules, roles=roles, guess=True)
    assert_same(xc.open(tmp_path / "a.pdparams")["experts.weight"], np.stack([v.T for v in experts(4).values()]))


ATTACHED = {
    **{f"dim {dim}": [stack_along(dim)] for dim in range(3)},
    "transposed": [xc.Transpose("experts.{e}.weight"), STACK],
    "permuted": [STACK, xc.Permute("experts.weight", (0, 2, 1))],
    "permuted to the middle": [STACK, xc.Permute("experts.weight", (2, 0, 1))],
}


@pytest.mark.parametrize("name", ATTACHED)
def test_a_square_stack_with_no_label_is_asked_about_and_the_advice_is_right(torch, paddle, name):
    fw, other = Framework("paddle"), Framework("torch")
    source = mixture(other, ATTACHED[name])
    state = {key: array(value) for key, value in source.state_dict().items()}
    for options in advised_and_guessed(lambda: xc.load(mixture(fw, ATTACHED[name]), state, layout="torch")):
        xc.load(model := mixture(fw, ATTACHED[name]), state, layout="torch", **options)
        assert_same(matrices(fw, model), matrices(other, source))


def test_a_role_does_not_say_where_the_experts_of_a_cube_are(paddle):
    model = mixture(Framework("paddle"), stack_along(1), 4)
    with pytest.raises(xc.LayoutError, match="along axis 0, or"):
        xc.load(model, {"experts.weight": values((4, 4, 4))}, layout="torch", roles={"*": "linear_out_in"})


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("name", ATTACHED)
def test_an_attached_stack_tells_its_axes_in_the_frameworks_own_file(fw, other, tmp_path, name, count):
    source, model = mixture(other, ATTACHED[name], count), mixture(fw, ATTACHED[name], count)
    path = other.save(source.state_dict(), tmp_path / ("a.pt" if other.is_torch else "a.pdparams"))
    assert xc.load(model, path).ok
    assert_same(matrices(fw, model), matrices(other, source))
    xc.load(model := mixture(fw, STACK, count), path)
    assert_same(matrices(fw, model), matrices(other, source))
