"""Training goes on as if it had not moved. The oracle is the run that did not."""

import itertools

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import Framework, array, assert_same, snapshot, values
from training import OPTIMIZERS, Run

pytestmark = pytest.mark.slow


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
        and "weight_decay is 0.0 in the file and 0.1 in the live optimizer" in report.notes["optimizer"][1]
    )


def test_a_step_that_cannot_be_recovered_must_be_given(torch, paddle, tmp_path):
    source = Run(Framework("paddle"), "adam").train(1)
    for key, value in source.optimizer.state_dict().items():
        if "pow_acc" in key:
            value.set_value(np.zeros(1, "f"))
    run, path = Run(Framework("torch"), "adam"), source.save_as_usual(tmp_path)
    before = snapshot(run.model)
    with pytest.raises(xc.CheckpointError, match="optimizer_step"):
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
    with pytest.raises(xc.CheckpointError, match="Build the optimizer with the saved run's betas"):
        xc.restore(path, run.parts)


@routes
def test_other_optimizers_stay_in_their_framework(fw, other, tmp_path, route):
    source = Run(other, "rmsprop").train(5)
    if fw.name == other.name:
        assert_same_weights(moved(source, fw, route, tmp_path).train(5), source.train(5), 1e-6)
        source.kind = "adam"
        with pytest.raises(xc.MismatchError, match="the live optimizer is Adam"):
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


def unsorted_names(fw):
    """Alike layers whose order is not their names'."""
    model = fw.holder(q=fw.linear(4, 4), k=fw.linear(4, 4), a=fw.linear(4, 4))
    model.forward = lambda x: model.a(model.k(model.q(x).tanh()).tanh())
    return model


def test_weights_that_safetensors_sorted_do_not_lend_their_order_to_the_optimizer(torch, fw):
    source = Run(Framework("torch"), "adam", unsorted_names).train(3)
    state = {"model": dict(sorted(source.model.state_dict().items())), "optimizer": source.optimizer.state_dict()}
    run = Run(fw, "adam", unsorted_names)
    if not fw.is_torch:
        with pytest.raises(xc.MismatchError, match="only by their order"):
            xc.restore(state, run.parts)
        return
    xc.restore(state, run.parts)
    run.steps = source.steps
    assert_same_weights(run.train(5), source.train(5), 1e-6)


def test_an_order_that_the_shapes_refute_is_not_trusted(torch):
    source, run = (Run(Framework("torch"), "adam", unsorted_names) for _ in range(2))
    source.optimizer = torch.optim.Adam(reversed(list(source.model.parameters())))
    source.train(1)
    with pytest.raises(xc.MismatchError, match="in the same order"):
        xc.restore({"model": source.model.state_dict(), "optimizer": source.optimizer.state_dict()}, run.parts)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("by_name", [False, True])
def test_an_optimizer_in_a_distributed_checkpoint(torch, fw, tmp_path, by_name):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    source, run = Run(Framework("torch"), "adam").train(3), Run(fw, "adam")
    optimizer = get_optimizer_state_dict(source.model, source.optimizer) if by_name else source.optimizer.state_dict()
    dcp.save({"model": source.model.state_dict(), "optimizer": optimizer}, checkpoint_id=tmp_path)
    xc.restore(tmp_path, run.parts)
    run.steps = source.steps
    assert_same_weights(run.train(5), source.train(5), 1e-5)


@pytest.mark.parametrize(
    ("saved", "live"), list(itertools.product(["RAdam", "NAdam", "Adamax", "Adafactor"], repeat=2))
)
def test_torchs_optimizers_with_alike_settings_are_told_apart(torch, saved, live):
    source, run = (Run(Framework("torch"), "sgd") for _ in range(2))
    for each, name in ((source, saved), (run, live)):
        each.optimizer = getattr(torch.optim, name)(each.model.parameters())
    state = {"model": source.train(2).model.state_dict(), "optimizer": source.optimizer.state_dict()}
    if saved == live:
        xc.restore(state, run.parts)
        run.steps = source.steps
        assert_same_weights(run.train(2), source.train(2), 0)
        return
    before = snapshot(run.model)
    with pytest.raises(xc.MismatchError, match="Cannot restore 'optimizer'"):
        xc.restore(state, run.parts)
    assert_same(snapshot(run.model), before)


def test_paddles_adadelta_resumes_from_its_own_files(paddle, tmp_path):
    source, run = (Run(Framework("paddle"), "sgd") for _ in range(2))
    for each in (source, run):
        each.optimizer = paddle.optimizer.Adadelta(0.1, parameters=each.model.parameters())
    xc.restore(source.train(3).save_as_usual(tmp_path), run.parts)
    run.steps = source.steps
    assert_same_weights(run.train(3), source.train(3), 0)


def test_lbfgs_resumes_in_torch_and_is_refused_in_paddle(other, tmp_path):
    models = [Run(other, "sgd").model for _ in range(2)]
    if not other.is_torch:
        parts = {"network": models[0], "optimizer": other.module.optimizer.LBFGS(parameters=models[0].parameters())}
        with pytest.raises(xc.CheckpointError, match="LBFGS keeps state of its own"):
            xc.CheckpointManager(tmp_path).save(1, parts)
        return
    optimizers = [other.module.optim.LBFGS(model.parameters(), 0.1, max_iter=2) for model in models]

    def step(model, optimizer):
        def loss():
            optimizer.zero_grad()
            (value := model(other.tensor(values((8, 4)))).square().mean()).backward()
            return value

        optimizer.step(loss)

    step(models[0], optimizers[0])
    path = other.save({"model": models[0].state_dict(), "optimizer": optimizers[0].state_dict()}, tmp_path / "a.pt")
    xc.restore(path, {"network": models[1], "optimizer": optimizers[1]})
    for pair in zip(models, optimizers):
        step(*pair)
    assert_same(snapshot(models[1]), snapshot(models[0]))


@routes
@pytest.mark.parametrize("absent", ["optimizer", "scheduler"])
def test_a_part_never_takes_another_parts_state(torch, tmp_path, route, absent):
    def parts():
        runs = {side: Run(Framework("torch"), "cosine").train(1) for side in ("first", "second")}
        return {f"{name}_{side}": part for side, run in runs.items() for name, part in run.parts.items()}

    stored = {name: part for name, part in parts().items() if name != f"{absent}_second"}
    if route == "manager":
        source = xc.CheckpointManager(tmp_path).save(1, stored)
    else:
        source = {name: part.state_dict() for name, part in stored.items()}
    with pytest.raises(xc.SourceError, match=f"'{absent}_second'.*no state"):
        xc.restore(source, parts())


def test_two_paddle_optimizers_get_their_own_schedulers_back(paddle, tmp_path):
    def parts(*steps):
        runs = [Run(Framework("paddle"), "cosine").train(count) for count in steps]
        return runs, {f"{name}{n}": part for n, run in enumerate(runs) for name, part in run.parts.items()}

    manager, (runs, fresh) = xc.CheckpointManager(tmp_path), parts(0, 0)
    manager.save(1, parts(2, 5)[1])
    assert manager.restore(fresh).ok and [run.scheduler.last_epoch for run in runs] == [2, 5]


def test_a_scheduler_is_not_stepped_backward_into_the_other_framework(torch, paddle, tmp_path):
    path, run = Run(Framework("paddle"), "cosine").train(2).save_as_usual(tmp_path), Run(Framework("torch"), "cosine")
    before = snapshot(run.train(5).model)
    with pytest.raises(xc.MismatchError, match="past the file's position"):
        xc.restore(path, run.parts)
    assert_same(snapshot(run.model), before)


def test_logs_with_a_matrix_come_back_and_unused_parts_are_named(fw, tmp_path):
    run, manager = Run(fw, "adam").train(1), xc.CheckpointManager(tmp_path)
    manager.save(1, {**run.parts, "teacher": fw.linear(4, 4), "logs": {"loss": 0.5, "confusion": values((2, 2))}})
    report = manager.restore({"network": run.model})
    assert list(report.values) == ["logs"] and report.notes["the checkpoint"] == [
        "No part took 'optimizer', 'teacher'."
    ]
    assert_same(report.values["logs"]["confusion"], values((2, 2)))


def named_like_statistics(fw):
    model = fw.holder(prior_mean=fw.parameter(values((4,))), log_variance=fw.parameter(values((4,))))
    model.forward = lambda x: x * model.log_variance + model.prior_mean
    return model


@routes
def test_a_parameter_may_be_named_like_a_batch_norms_statistic(fw, other, tmp_path, route):
    source = Run(other, "adam", named_like_statistics).train(3)
    assert_same_weights(moved(source, fw, route, tmp_path).train(5), source.train(5), 1e-5)


def test_a_torch_file_keeps_its_order_even_if_that_is_alphabetical(torch, fw, tmp_path):
    def declared(names):
        def make(fw):
            model = fw.holder(**{name: fw.linear(4, 4, bias=False) for name in names})
            model.forward = lambda x: model.c(model.b(model.a(x).tanh()).tanh())
            return model

        return make

    source, run = Run(Framework("torch"), "adam", declared("abc")).train(3), Run(fw, "adam", declared("acb"))
    xc.restore(source.save_as_usual(tmp_path), run.parts)
    run.steps = source.steps
    assert_same_weights(run.train(5), source.train(5), 1e-5)


def test_learning_rates_that_no_live_scheduler_will_set_are_compared(torch, paddle, tmp_path):
    source = Run(Framework("torch"), "groups")
    source.optimizer.param_groups[1]["lr"] /= 10
    source.scheduler = torch.optim.lr_scheduler.StepLR(source.optimizer, 1, 0.5)
    path = source.train(1).save_as_usual(tmp_path)
    for kind, words in (
        ("groups", "lr is 0.005 in the file and 0.01 in the live optimizer"),
        ("cosine", "first group's is 0.1 in the file"),
    ):
        assert words in str(xc.restore(path, Run(Framework("paddle"), kind).parts))


def test_an_optimizer_named_for_one_model_does_not_take_that_of_a_model_left_in_the_file(torch):
    first, second = (Run(Framework("torch"), "adam").train(1) for _ in range(2))
    state = {"G": first.model.state_dict(), "D": second.model.state_dict(), "opt_G": first.optimizer.state_dict()}
    with pytest.raises(xc.SourceError, match="'opt_D'.*no state"):
        xc.restore(state, {"D": second.model, "opt_D": second.optimizer})


@routes
@pytest.mark.parametrize("order", ["sorted names", "head first"])
def test_an_optimizer_whose_parameters_are_not_in_the_models_order(fw, other, tmp_path, route, order):
    def build(framework):
        run = Run(framework, "adam", unsorted_names)
        named = list(run.model.named_parameters())
        named = sorted(named, key=lambda item: item[0]) if order == "sorted names" else [*named[-2:], *named[:-2]]
        optimizers = framework.module.optim if framework.is_torch else framework.module.optimizer
        parameters = [parameter for _, parameter in named]
        run.optimizer = (
            optimizers.Adam(parameters, 0.01) if framework.is_torch else optimizers.Adam(0.01, parameters=parameters)
        )
        return run

    source, run = build(other).train(3), build(fw)
    if route == "manager":
        xc.restore(xc.CheckpointManager(tmp_path).save(3, source.parts), run.parts)
    else:
        xc.restore(source.save_as_usual(tmp_path), run.parts)
    run.steps = source.steps
    assert_same_weights(run.train(5), source.train(5), 1e-5)


def experts(rule=None):
    """Expert 1 gets a batch on every third step, and expert 0 none before step 12."""

    def make(fw):
        model = fw.holder(experts=fw.nn.Sequential(*(fw.linear(4, 4, bias=False) for _ in range(3))))

        def forward(x):
            step = next(step for step in range(40) if np.array_equal(array(x), values((16, 4), seed=step)))
            return sum(model.experts[e](x) for e, is_used in enumerate((step > 11, step % 3 == 0, True)) if is_used)

        model.forward = forward
        xc.attach(model, [rule] if rule else [])
        return model

    return make


JOINING = [
    xc.Stack("experts.{e}.weight", "experts.weight"),
    xc.Fuse([f"experts.{e}.weight" for e in (2, 0, 1)], "experts.weight"),
]


@pytest.mark.parametrize("rule", JOINING, ids=["Stack", "Fuse"])
def test_joined_parameters_keep_their_own_steps(fw, other, tmp_path, rule):
    source = Run(other, "adam", experts(rule)).train(10)
    run = moved(source, fw, "manager", tmp_path)
    assert "'experts.0.weight', which start afresh" in str(run.report)
    assert_same_weights(run.train(10), source.train(10), 1e-5)


def test_one_parameter_cannot_take_several_steps(fw, other, tmp_path):
    source = Run(other, "adam", experts(JOINING[1])).train(15)
    xc.CheckpointManager(tmp_path).save(15, source.parts)
    run = Run(fw, "adam", lambda fw: fw.holder(experts=fw.linear(4, 12, bias=False)))
    with pytest.raises(xc.MismatchError, match="(?s)different numbers of steps.*optimizer_step"):
        xc.CheckpointManager(tmp_path).restore(run.parts)
    assert xc.CheckpointManager(tmp_path).restore(run.parts, optimizer_step=7).ok
    if fw.is_torch:
        assert run.optimizer.state[run.model.experts.weight]["step"] == 7
