"""Training goes on as if it had not moved. The oracle is the run that did not."""

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import Framework, array, assert_same, snapshot, values
from training import OPTIMIZERS, Run


def assert_same_weights(run, expected, tolerance):
    twin = Run(run.fw, "sgd", run.make_model).model
    xc.load(twin, expected.model)
    for key, value in snapshot(twin).items():
        np.testing.assert_allclose(snapshot(run.model)[key], value, atol=tolerance, rtol=0, err_msg=key)


def moved(source, fw, route, folder):
    """A new run in `fw`, restored from `source`."""
    run = Run(fw, source.kind, source.make_model)
    if route == "manager":
        xc.CheckpointManager(folder).save(source.steps, source.parts)
        run.report = xc.CheckpointManager(folder).restore(run.parts)
    else:
        run.report = xc.restore(source.save_as_usual(folder), run.parts)
    run.steps = source.steps
    return run


routes = pytest.mark.parametrize("route", ["stock", "manager"])


@routes
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_moved_after_10_steps_agrees_100_steps_later(fw, other, tmp_path, kind, route):
    source = Run(other, kind).train(10)
    run = moved(source, fw, route, tmp_path)
    assert run.report.ok
    assert_same_weights(run.train(100), source.train(100), 0 if (fw.name, fw.device) == (other.name, "cpu") else 1e-5)


def attention(fw):
    layer = (
        fw.nn.MultiheadAttention(4, 2, bias=False, batch_first=True)
        if fw.is_torch
        else fw.nn.MultiHeadAttention(4, 2, bias_attr=False)
    )
    model = fw.holder(attention=layer)
    model.forward = lambda x: layer(*[x[None]] * 3)[0].reshape([-1, 4])
    return model


def attached(fw):
    model = fw.nn.Sequential(fw.linear(4, 4), fw.nn.Tanh(), fw.linear(4, 4))
    xc.attach(model, [xc.Fuse(["0.weight", "2.weight"], "both.weight"), xc.Transpose("both.weight")])
    return model


def tied_and_frozen(fw):
    model = fw.nn.Sequential(fw.linear(4, 4), fw.linear(4, 4), fw.nn.Tanh(), fw.linear(4, 4))
    model[3].weight = model[1].weight
    setattr(model[0].weight, *(("requires_grad", False) if fw.is_torch else ("stop_gradient", True)))
    return model


@routes
@pytest.mark.parametrize("make", [attention, attached, tied_and_frozen])
def test_slots_follow_their_weights(fw, other, tmp_path, make, route):
    source = Run(other, "adam", make).train(10)
    if make is attached and route == "stock" and "paddle" in (fw.name, other.name):
        with pytest.raises(xc.CheckpointError):  # such files know nothing of the rules
            moved(source, fw, route, tmp_path)
        return
    assert_same_weights(moved(source, fw, route, tmp_path).train(20), source.train(20), 1e-5)


@routes
def test_layers_built_in_the_other_order_keep_their_own_moments(other, tmp_path, route):
    def build(names):
        model = other.holder(**{name: other.linear(4, 4) for name in names})
        model.forward = lambda x: model.b(model.a(x).tanh())
        return model

    source = Run(other, "adam", lambda fw: build("ab")).train(10)
    source.make_model = lambda fw: build("ba")
    run = moved(source, other, route, tmp_path)
    assert_same(snapshot(run.train(1).model), snapshot(source.train(1).model))


def test_batch_norm_statistics_are_no_parameters(fw, other, tmp_path):
    source = Run(
        other, "sgd", lambda fw: fw.nn.Sequential(fw.linear(4, 4, bias=False), fw.batch_norm(4), fw.linear(4, 4))
    ).train(5)
    run = moved(source, fw, "stock", tmp_path)
    np.testing.assert_allclose(array(run.train(5).model[1].weight), array(source.train(5).model[1].weight), atol=1e-5)


def test_torch_groups_into_one_paddle_group(torch, paddle, tmp_path):
    source = Run(Framework("torch"), "groups").train(10)
    source.kind = "adamw"
    report = moved(source, Framework("paddle"), "stock", tmp_path).report
    assert (
        "by shape" in report.notes["optimizer"][0]
        and "weight_decay is 0.0 in the file and 0.1 here" in report.notes["optimizer"][1]
    )


def test_a_step_that_cannot_be_recovered_must_be_given(torch, paddle, tmp_path):
    source = Run(Framework("paddle"), "adam").train(1)
    for key, value in source.optimizer.state_dict().items():
        if "pow_acc" in key:
            value.set_value(np.zeros(1, "f"))
    run, path = Run(Framework("torch"), "adam"), source.save_as_usual(tmp_path)
    before = snapshot(run.model)
    with pytest.raises(xc.CheckpointError, match="run down to nothing.*optimizer_step"):
        xc.restore(path, run.parts)
    assert_same(snapshot(run.model), before)
    xc.restore(path.with_suffix(".pdopt"), run.parts, optimizer_step=200_000)
    assert {int(slots["step"]) for slots in run.optimizer.state.values()} == {200_000}


@pytest.mark.parametrize("step", [1, 965, 5_000, 80_000])
def test_the_step_survives_a_stay_in_paddle(torch, paddle, tmp_path, step):
    source = Run(Framework("torch"), "adam").train(1)
    for slots in source.optimizer.state.values():
        slots["step"].fill_(step)
    there = moved(source, Framework("paddle"), "stock", tmp_path).train(2)
    back = moved(there, Framework("torch"), "stock", tmp_path)
    assert {int(slots["step"]) for slots in back.optimizer.state.values()} == {step + 2}


def test_other_betas_are_noticed(torch, paddle, tmp_path):
    path, run = Run(Framework("paddle"), "adam").train(10).save_as_usual(tmp_path), Run(Framework("torch"), "adam")
    run.optimizer.param_groups[0]["betas"] = (0.9, 0.95)
    with pytest.raises(xc.CheckpointError, match="no powers of the live optimizer's betas"):
        xc.restore(path, run.parts)


@routes
def test_other_optimizers_stay_in_their_framework(fw, other, tmp_path, route):
    source = Run(other, "rmsprop").train(5)
    if fw.name == other.name:
        assert_same_weights(moved(source, fw, route, tmp_path).train(5), source.train(5), 1e-6)
        source.kind = "adam"
        with pytest.raises(xc.MismatchError, match="the live one is Adam"):
            moved(source, fw, route, tmp_path)
    else:
        with pytest.raises(xc.CheckpointError, match="(?i)RMSprop is none of them"):
            moved(source, fw, route, tmp_path)


def test_master_weights(torch, paddle, tmp_path):
    source = Run(Framework("torch"), "adamw").train(3)
    model = Run(Framework("paddle"), "sgd").model.to(dtype="bfloat16")
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
    xc.restore(source.save_as_usual(tmp_path), {"network": model, "optimizer": optimizer})
    state, name, weight = optimizer.state_dict(), model[0].weight.name, source.model[0].weight
    assert_same(state["master_weights"][name], weight.T)
    assert_same(state[f"{name}_fp32_master_0_moment1_0"], source.optimizer.state[weight]["exp_avg"].T)
    paddle.save({"model": model.state_dict(), "opt": state}, str(tmp_path / "both.pdparams"))
    back = Run(Framework("torch"), "adamw")
    xc.restore(tmp_path / "both.pdparams", back.parts)
    assert_same(snapshot(back.model), snapshot(source.model))


def test_a_new_head_leaves_the_optimizer_alone(fw, other, tmp_path):
    source = Run(other, "adam").train(3)
    run = Run(
        fw,
        "adam",
        lambda fw: fw.nn.Sequential(fw.linear(4, 4), fw.nn.Tanh(), fw.linear(4, 6), fw.nn.Tanh(), fw.linear(6, 9)),
    )
    report = xc.restore(source.save_as_usual(tmp_path), run.parts, on_mismatch="skip")
    assert (
        report.results["network"].mismatched == ["4.weight", "4.bias"]
        and "no longer fits" in report.skipped["optimizer"]
    )
    assert not report.ok and not (run.optimizer.state if fw.is_torch else run.optimizer.state_dict())
    assert_same(fw.out_in(run.model[0].weight), other.out_in(source.model[0].weight))


def test_a_missing_optimizer_is_an_error_unless_allowed(fw):
    run = Run(fw, "adam")
    with pytest.raises(xc.SourceError, match="'optimizer'.*no state"):
        xc.restore(run.model.state_dict(), run.parts)
    assert list(xc.restore(run.model.state_dict(), run.parts, strict=False).skipped) == ["optimizer"]


def test_a_scaler_from_either_framework(torch):
    state = torch.amp.GradScaler("cpu", init_scale=8.0).state_dict() | {"_growth_tracker": 5}
    paddles = {"scale": np.array([8.0], "f"), "incr_count": 5, "incr_ratio": 2.0}
    for saved in (state, paddles):
        scaler = torch.amp.GradScaler("cpu")
        xc.restore({"amp": saved, "w": values((1,))}, {"scaler": scaler})
        assert scaler.state_dict() == state
