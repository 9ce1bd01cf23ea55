"""Each part gets its own state or an error, and `load` finds what `restore` finds."""

import random
from collections import Counter

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import Framework, array, assert_same, snapshot, values


def net(fw, names="abc"):
    """Square layers, so that any network's weights fit any other."""
    model = fw.randomized(fw.holder(**{name: fw.linear(4, 4) for name in names}))
    model.forward = lambda x: sum(getattr(model, name)(x) * (at + 1) for at, name in enumerate(sorted(names)))
    return model


def weights(fw, model):
    return {key: fw.out_in(tensor).copy() for key, tensor in model.state_dict().items()}


def adam(fw, parameters):
    return fw.module.optim.Adam(parameters) if fw.is_torch else fw.module.optimizer.Adam(parameters=parameters)


def stepped(fw, model, optimizer):
    model(fw.tensor(values((2, 4)))).square().sum().backward()
    optimizer.step()
    return optimizer


def moments(fw, model, optimizer):
    if fw.is_torch:
        found = {key: optimizer.state.get(p, {}).get("exp_avg") for key, p in model.named_parameters()}
    else:
        found = {key: optimizer.state_dict().get(f"{p.name}_moment1_0") for key, p in model.named_parameters()}
    return {key: fw.out_in(moment).copy() for key, moment in found.items() if moment is not None}


@pytest.mark.parametrize(
    ("stored", "part", "expected"),
    [
        (["model", "teacher_model"], "teacher", "teacher_model"),
        (["model", "teacher"], "teacher_net", "teacher"),
        (["netG", "netD"], "D", "netD"),
        (["model", "teacher"], "network", "model"),
        (["student", "teacher"], "network", None),
        (["model", "state_dict"], "network", None),
        (["model", "teacher"], "student", None),
        (["critic_target", "actor"], "critic", "critic_target"),
        (["model", "modelEMA"], "ema", "modelEMA"),
        (["model", "model_avg"], "ema", "model_avg"),
        (["model", "model_ema", "model_swa"], "model_swa", "model_swa"),
        (["G", "D", "ema_D", "ema_G"], "G_ema", "ema_G"),
        (["G", "D", "ema"], "G_ema", None),
        (["model", "model_ema", "teacher"], "teacher_ema", None),
        (["model", "smoothed"], "ema", None),
        (["ema"], "network", "ema"),
        (["g", "d"], "generator", "g"),
        (["critic", "critic2"], "critic1", "critic"),
        (["student", "teacher_ema"], "teacher", "teacher_ema"),
        (["model", "teacher_ema"], "teacher", None),
        (["en_de", "de_en", "en_de_ema"], "de_en_ema", None),
        (["model", "ema_0.999"], "ema_0.9999", None),
        (["G", "D", "G_ema"], "ema", "G_ema"),
        (["ema", "non_ema"], "network", "non_ema"),
        (["model", "EMAModel"], "ema", "EMAModel"),
    ],
)
def test_names_choose_among_networks_of_one_shape(other, stored, part, expected):
    state, model = {name: net(other).state_dict() for name in stored}, net(other)
    if expected is not None:
        xc.restore(state, {part: model})
        assert_same(model.state_dict(), state[expected])
        return
    with pytest.raises(xc.MismatchError) as error:
        xc.restore(state, {part: model})
    choices = [fix.options for fix in error.value.fixes if "select" in fix.options]
    assert choices
    for options in choices:
        xc.restore(state, {part: model}, **options)
        assert_same(model.state_dict(), state[options["select"][part].rstrip("/")])


@pytest.mark.parametrize("other_name", ["ema", "teacher"])
def test_a_strict_load_never_prefers_another_network_that_is_more_complete(other, other_name):
    raw = dict(list(net(other).state_dict().items())[:-1])
    for state in ({"model": raw}, {"model": {f"old_{key}": value for key, value in raw.items()}}):
        with pytest.raises(xc.MismatchError):
            xc.load(net(other), {**state, "ema": net(other).state_dict()})
    with pytest.raises(xc.MismatchError):
        xc.load(net(other), {"model": raw, other_name: net(other).state_dict()})


def test_a_part_whose_own_dict_has_other_keys_takes_no_other(other):
    state = {"model": net(other).state_dict(), "teacher": net(other, "xyz").state_dict()}
    with pytest.raises(xc.MismatchError) as error:
        xc.restore(state, {"teacher": net(other)})
    assert error.value.details["places"] == ["teacher/", "model/"]


def test_a_place_that_is_named_for_another_part_is_left_to_it(other):
    state, parts = {"q_net": net(other), "target_net": net(other)}, {"q_net": net(other), "q_net_target": net(other)}
    xc.restore(state, parts)
    assert_same(snapshot(parts["q_net_target"]), snapshot(state["target_net"]))


def test_a_backbone_inside_the_dict_with_its_name(other):
    state = {name: other.holder(backbone=net(other), head=net(other, "x")) for name in ("student", "teacher")}
    xc.restore(state, {"teacher": (model := net(other))})
    assert_same(snapshot(model), snapshot(state["teacher"].backbone))


@pytest.mark.parametrize("stored", [["model"], ["model", "ema"]])
def test_an_average_follows_its_networks_rules(other, stored):
    sources, parts = {name: net(other) for name in stored}, {"model": net(other), "ema": net(other)}
    state = {name: {**each.state_dict(), "a.weight": each.a.weight.T} for name, each in sources.items()}
    xc.restore(state, parts, rules={"model": [xc.Transpose("a.weight")]})
    assert_same(snapshot(parts["ema"]), snapshot(sources[stored[-1]]))


def test_averages_that_mmcv_keeps_among_the_weights_are_not_passed_over(other):
    state = net(other).state_dict()
    state |= {"ema_" + key.replace(".", "_"): value + 1 for key, value in state.items()}
    with pytest.raises(xc.MismatchError):
        xc.restore({"state_dict": state}, {"model": net(other), "ema": net(other)}, strict=False)


def test_a_list_of_averages_beside_keys_that_were_sorted(other):
    average, parts = net(other, "cab"), {"model": net(other, "cab"), "ema": net(other, "cab")}
    for layer in (getattr(model, name) for model in (average, *parts.values()) for name in "abc"):
        layer.bias = None
    state = {"model": dict(sorted(parts["model"].state_dict().items())), "ema": list(average.parameters())}
    with pytest.raises(xc.MismatchError):
        xc.restore(state, parts)
    xc.restore(state, parts, optimizer_order="model")
    assert_same(snapshot(parts["ema"]), snapshot(average))


@pytest.mark.parametrize("names", [("optimizer", "optimizer_d"), ("optimizer_G", None)])
def test_an_optimizer_that_may_be_the_other_networks(other, names):
    state = {"generator": net(other), "discriminator": net(other)}
    for name, model in zip(names, list(state.values())):
        state |= {name: stepped(other, model, adam(other, model.parameters())).state_dict()} if name else {}
    state |= {name: state[name].state_dict() for name in ("generator", "discriminator")}
    model = net(other)
    with pytest.raises(xc.CheckpointError):
        xc.restore(state, {"discriminator": model, "optimizer": adam(other, model.parameters())})


def test_a_last_epoch_beside_the_scheduler_is_not_its_position(other):
    def parts(model):
        if other.is_torch:
            optimizer = adam(other, model.parameters())
            return model, optimizer, other.module.optim.lr_scheduler.StepLR(optimizer, 2)
        scheduler = other.module.optimizer.lr.StepDecay(0.1, 2)
        return model, other.module.optimizer.Adam(scheduler, parameters=model.parameters()), scheduler

    model, optimizer, scheduler = parts(net(other))
    stepped(other, model, optimizer)
    for _ in range(5):
        scheduler.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if other.is_torch:
        state |= {"lr": scheduler.state_dict(), "last_epoch": 1}
    else:
        state["optimizer"]["last_epoch"] = 1  # as PaddleDetection saves it
    restored = dict(zip(("model", "optimizer", "scheduler"), parts(net(other))))
    xc.restore(state, restored)
    assert restored["scheduler"].last_epoch == 5


def test_the_average_beside_its_online_model(other):
    raw, average, parts = net(other), net(other), {"model": net(other), "ema": net(other)}
    xc.restore({"ema": other.holder(online_model=raw, ema_model=average).state_dict()}, parts)
    assert_same(snapshot(parts["model"]), snapshot(raw))
    assert_same(snapshot(parts["ema"]), snapshot(average))


@pytest.mark.parametrize("inner", ["", "diffusion_model."])
def test_an_average_whose_keys_lost_their_dots(fw, other, inner):
    raw, average, parts = net(other), net(other), {"model": net(fw), "ema": net(fw)}
    state = {f"model.{inner}{key}": value for key, value in raw.state_dict().items()}
    state |= {"model_ema." + (inner + key).replace(".", ""): value for key, value in average.state_dict().items()}
    xc.restore({"state_dict": {**state, "model_ema.decay": other.tensor(values(()))}}, parts)
    assert_same(weights(fw, parts["ema"]), weights(other, average))


def test_an_optimizer_goes_by_the_network_that_it_trains(other):
    models = {name: net(other) for name in ("model", "teacher")}
    optimizers = {name: stepped(other, model, adam(other, model.parameters())) for name, model in models.items()}
    state = {name: model.state_dict() for name, model in models.items()}
    state["optimizer"], live = optimizers["model"].state_dict(), net(other)
    parts = {"teacher": live, "opt": adam(other, live.parameters())}
    with pytest.raises(xc.CheckpointError):
        xc.restore(state, parts)
    xc.restore({**state, "teacher_optim": optimizers["teacher"].state_dict()}, parts, select={"opt": "teacher_optim"})
    assert_same(moments(other, live, parts["opt"]), moments(other, models["teacher"], optimizers["teacher"]))


def test_two_orders_of_an_optimizers_parameters_that_both_fit(torch, fw):
    saver = Framework("torch")
    source = net(saver)
    optimizer = stepped(saver, source, adam(saver, source.parameters()))
    state, model = source.state_dict(), net(fw)
    for key in ("a.weight", "a.bias"):  # as renaming a layer would
        state[key] = state.pop(key)
    parts = {"model": model, "optimizer": adam(fw, model.parameters())}
    xc.restore({"model": state, "optimizer": optimizer.state_dict()}, parts)  # torch's list of modules tells
    assert_same(moments(fw, *parts.values()), moments(saver, source, optimizer))
    plain = {"model": dict(state), "optimizer": optimizer.state_dict()}
    with pytest.raises(xc.MismatchError) as error:
        xc.restore(plain, parts)
    assert [keys[0] for keys in error.value.details["readings"].values()] == ["model/b.weight", "model/a.weight"]
    model = net(fw)
    parts = {"model": model, "optimizer": adam(fw, model.parameters())}
    xc.restore(plain, parts, **error.value.fixes[0].options)
    assert_same(moments(fw, *parts.values()), moments(saver, source, optimizer))


def outcome(call, model):
    try:
        call()
    except xc.CheckpointError as error:
        return type(error)
    return {key: value.tobytes() for key, value in snapshot(model).items()}


@pytest.mark.slow
def test_load_is_restore_of_one_part(other):
    outcomes = Counter()
    for seed in range(150):
        rng, state = random.Random(seed), {}
        for name in rng.sample(["", "model", "state_dict", "ema", "teacher", "student"], rng.randint(1, 3)):
            prefix, own = (
                rng.choice(["", "", "module.", "model.", "ema."]),
                net(other, rng.choice(["abc", "abc", "ab", "abx"])),
            )
            keys = {prefix + key: value for key, value in own.state_dict().items()}
            state |= {name: keys} if name else keys
        rules = rng.choice([[], [], [xc.Rename("*x.*", "*c.*", optional=True)], [xc.Rename("model/x.*", "model/c.*")]])
        strict, loaded, restored = rng.random() < 0.5, net(other), net(other)
        other.stock_load_all(restored, loaded.state_dict())
        first = outcome(lambda: xc.load(loaded, state, strict=strict, rules=rules), loaded)  # noqa: B023
        second = outcome(lambda: xc.restore(state, {"net": restored}, strict=strict, rules={"net": rules}), restored)  # noqa: B023
        assert first == second, seed
        outcomes[isinstance(first, dict)] += 1
    assert min(outcomes[True], outcomes[False]) > 30


PAIRS = [("model",), ("G", "D"), ("actor", "critic"), ("model", "teacher"), ("q1", "q2")]
SPELLINGS = {
    "net": ["{}", "{}_state_dict", "net_{}", "net{}"],
    "ema": ["{}_ema", "ema_{}", "{}EMA", "{}_avg"],
    "optimizer": ["opt_{}", "{}_optimizer", "optimizer{}"],
}


@pytest.mark.slow
def test_no_part_takes_anothers_state_under_any_names(fw, other):
    restored = 0
    for seed in range(60):
        rng, state, parts, expected = random.Random(seed), {}, {}, {}
        stored, asked = ({kind: rng.choice(forms) for kind, forms in SPELLINGS.items()} for _ in range(2))
        order, shuffled = (
            rng.choice([list, lambda items: items[::-1], lambda items: items[2:] + items[:2]]),
            rng.random() < 0.2,
        )
        for owner in rng.choice(PAIRS):
            source, average, model = net(other, "cab"), net(other, "cab"), net(fw, "cab")
            optimizer = stepped(other, source, adam(other, order(list(source.parameters()))))
            keys = list(source.state_dict().items())
            state[stored["net"].format(owner)] = dict(keys[2:] + keys[:2] if shuffled else keys)
            state[stored["optimizer"].format(owner)] = optimizer.state_dict()
            if has_average := rng.random() < 0.7:
                state[stored["ema"].format(owner)] = average.state_dict()
            if parts and rng.random() < 0.3:
                continue
            own = {"net": model, "ema": net(fw, "cab"), "optimizer": adam(fw, order(list(model.parameters())))}
            parts |= {asked[kind].format(owner): part for kind, part in own.items()}
            truth = (
                weights(other, source),
                weights(other, average if has_average else source),
                moments(other, source, optimizer),
            )
            expected[owner] = own, truth

        def now(own):
            return weights(fw, own["net"]), weights(fw, own["ema"]), moments(fw, own["net"], own["optimizer"])

        before = {owner: (own, now(own)) for owner, (own, _) in expected.items()}
        try:
            restored += xc.restore(state, parts).ok
        except xc.CheckpointError:
            expected = before
        for own, truth in expected.values():
            assert_same(dict(enumerate(now(own))), dict(enumerate(truth)))
    assert restored >= 35


def test_a_failure_in_any_parts_own_code_leaves_all_as_they_were(torch, paddle):
    fw = Framework("torch")
    plain, hooked, failing = (net(fw) for _ in range(3))
    hooked.a.register_load_state_dict_pre_hook(lambda *arguments: None)
    failing.c.register_load_state_dict_pre_hook(lambda *arguments: 1 / 0)
    far = paddle.optimizer.lr.StepDecay(0.1, 5)
    far.step(20)
    short = torch.optim.lr_scheduler.OneCycleLR(torch.optim.Adam(plain.parameters()), 0.1, total_steps=5)
    state = {name: net(fw).state_dict() for name in ("G", "D", "E")} | {"scheduler": far.state_dict()}
    before, rate = [snapshot(model) for model in (plain, hooked, failing)], short.optimizer.param_groups[0]["lr"]
    for last, error in (({"E": failing}, ZeroDivisionError), ({"scheduler": short}, xc.MismatchError)):
        with pytest.raises(error):
            xc.restore(state, {"G": plain, "D": hooked, **last})
        for model, old in zip((plain, hooked, failing), before):
            assert_same(snapshot(model), old)
    assert (short.last_epoch, short.optimizer.param_groups[0]["lr"]) == (0, rate)


def test_two_live_parts_can_swap_their_weights(fw):
    a, b = net(fw), net(fw)
    old = snapshot(a), snapshot(b)
    xc.restore({"a": b.state_dict(), "b": a.state_dict()}, {"a": a, "b": b})
    assert_same(snapshot(a), old[1])
    assert_same(snapshot(b), old[0])


@pytest.mark.parametrize("change", [{"state": []}, {"param_groups": []}, {"state": {0: {"step": np.ones(())}}}])
def test_malformed_optimizer_state_is_not_called_damage(torch, change):
    fw = Framework("torch")
    model = net(fw)
    optimizer, before = adam(fw, model.parameters()), snapshot(model)
    state = {"model": net(fw).state_dict(), "optimizer": {**optimizer.state_dict(), **change}}
    with pytest.raises(xc.CheckpointError) as error:
        xc.restore(state, {"model": model, "optimizer": optimizer})
    assert "damaged" not in str(error.value)
    assert_same(array(model.a.weight), before["a.weight"])
