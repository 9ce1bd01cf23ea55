"""Finding each part, whatever shape a training checkpoint has."""

import os

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import SAMPLES, array, assert_close, assert_same, snapshot, values
from xframe_ckpt.base.storage import LocalFile


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


# Each makes a checkpoint from a network and its average.
LAYOUTS = {
    "own names": lambda net, ema: {"network": net.state_dict(), "ema": ema.state_dict()},
    "synonyms": lambda net, ema: {"model_ema": ema.state_dict(), "model_state_dict": net.state_dict()},
    "timm": lambda net, ema: {"state_dict": prefixed("module.", net), "state_dict_ema": prefixed("module.", ema)},
    "prefixes": lambda net, ema: {"state_dict": prefixed("diffusion_ema.", ema) | prefixed("diffusion.", net)},
    "lightning": lambda net, ema: {"state_dict": prefixed("model.", net) | prefixed("ema.module.", ema)},
    "list of all keys": lambda net, ema: {"model": net.state_dict(), "ema_weights": list(ema.state_dict().values())},
}


def saved(fw, state, folder):
    return fw.save(state, folder / f"last{fw.suffix}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_network_and_average_are_each_found(fw, other, tmp_path, layout):
    sources, parts = (other.net(), other.net()), {"network": fw.net(), "ema": fw.net()}
    report = xc.restore(
        saved(other, {**LAYOUTS[layout](*sources), "epoch": 3, "logs": {"loss": [0.5]}}, tmp_path), parts
    )
    for source, model in zip(sources, parts.values()):
        assert_close(fw.run(model), other.run(source))
    assert report.ok and report.values == {"epoch": 3, "logs": {"loss": [0.5]}}
    assert "ema" in report.origins["ema"] and "ema" not in report.origins["network"] and "epoch=3" in str(report)


def test_parts_of_different_shapes_by_their_names(fw, other, tmp_path):
    sources = {"classifier": other.randomized(other.linear(6, 2)), "xlmr": other.net()}
    parts = {"classifier": fw.linear(6, 2), "xlmr": fw.net()}
    xc.restore(saved(other, {name: model.state_dict() for name, model in sources.items()}, tmp_path), parts)
    assert_close(
        fw.run(fw.nn.Sequential(parts["xlmr"], parts["classifier"])),
        other.run(other.nn.Sequential(sources["xlmr"], sources["classifier"])),
    )


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"model": state}])
def test_one_set_of_weights_fills_both_and_says_so(fw, other, tmp_path, wrap):
    source, parts = other.net(), {"network": fw.net(), "ema": fw.net()}
    report = xc.restore(saved(other, wrap(source.state_dict()), tmp_path), parts)
    assert_close(fw.run(parts["ema"]), other.run(source))
    assert "no averaged weights" in report.notes["ema"][0] and report.values == {}


def test_an_average_that_does_not_fit_is_never_replaced_by_the_raw_weights(fw):
    state = {"model": fw.net().state_dict(), "ema": {"shadow_0": values((4, 4))}}
    with pytest.raises(xc.MismatchError, match="'ema'.*has averaged weights"):
        xc.restore(state, {"network": fw.net(), "ema": fw.net()})


def frozen_net(fw):
    model = fw.net()
    setattr(model[1].weight, *(("requires_grad", False) if fw.is_torch else ("stop_gradient", True)))
    return model


def test_a_list_of_the_trainable_parameters(fw, other, tmp_path):
    net, ema = frozen_net(other), other.net()
    trainable = [
        key for key, p in net.named_parameters() if (p.requires_grad if other.is_torch else not p.stop_gradient)
    ]
    path = saved(
        other, {"model": net.state_dict(), "ema_weights": [ema.state_dict()[key] for key in trainable]}, tmp_path
    )
    parts = {"network": frozen_net(fw), "ema": fw.net()}
    report = xc.restore(path, parts)
    other.stock_load(ema, {key: value for key, value in net.state_dict().items() if key not in trainable})
    assert_close(fw.run(parts["ema"]), other.run(ema))
    assert "The rest are its network's" in report.notes["ema"][0]
    parts = {"network": fw.net(), "ema": fw.net()}
    before = snapshot(parts["network"])
    with pytest.raises(xc.MismatchError, match="lines up with none"):
        xc.restore(path, parts)
    assert_same(snapshot(parts["network"]), before)


def test_two_equally_good_prefixes_demand_a_choice(fw, other):
    teacher, student, model = other.net(), other.net(), fw.net()
    state = prefixed("Teacher.", teacher) | prefixed("Student.", student)
    with pytest.raises(xc.MismatchError, match="select={'network': 'Teacher.'}"):
        xc.restore(state, {"network": model})
    with pytest.raises(xc.MismatchError, match="select='Teacher.'"):
        xc.load(model, state)
    for restore in (
        lambda: xc.restore(state, {"student": model}),
        lambda: xc.restore(state, {"network": model}, select={"network": "Student."}),
        lambda: xc.load(model, state, select="Student."),
        lambda: xc.load(model, state, rules=[xc.Drop("Teacher.*")]),
    ):
        fw.randomized(model)
        assert restore().ok
        assert_close(fw.run(model), other.run(student))


def test_load_and_convert_find_a_wrapper_or_a_prefix(fw, other, tmp_path):
    source, model = other.net(), fw.net()
    result = xc.load(model, {"state_dict": prefixed("model.", source), "optimizer": {"m": values((2, 2))}})
    assert result.notes == ["Found the weights under 'state_dict/model.'."]
    assert_close(fw.run(model), other.run(source))
    outer = fw.holder(backbone=fw.net())
    assert "without the model's 'backbone.'" in str(xc.load(outer, source))
    assert_close(fw.run(outer.backbone), other.run(source))
    renamed = {"model": {key.replace("3.", "head."): value for key, value in source.state_dict().items()}}
    for rule in (xc.Rename("head.*", "3.*"), xc.Rename("model/head.*", "model/3.*")):
        assert xc.load(model, renamed, rules=[rule]).ok
    report = xc.convert(SAMPLES / "torch/lightning_like.ckpt", tmp_path / "a.pdparams")
    assert "under 'state_dict/'" in str(report) and xc.open(tmp_path / "a.pdparams")["model.zfc.weight"].shape == (3, 4)


def test_a_lone_weight_under_another_name_is_no_prefix(fw):
    model = fw.holder(a=fw.linear(2, 2), b=fw.linear(2, 2), c=fw.linear(2, 2))
    with pytest.raises(xc.MismatchError):
        xc.load(model, {"other.a.bias": values((2,))}, strict=False)


def test_all_parts_are_checked_before_any_changes(fw):
    state = {"network": fw.net().state_dict(), "head": fw.linear(6, 3).state_dict()}
    parts = {"network": fw.net(), "head": fw.linear(6, 2)}
    before = snapshot(parts["network"])
    with pytest.raises(xc.MismatchError, match="Cannot restore 'head'"):
        xc.restore(state, parts)
    with pytest.raises(xc.MismatchError, match="Cannot restore 'absent'.*none of this model's keys"):
        xc.restore(state, {**parts, "head": fw.linear(6, 3), "absent": fw.holder(z=fw.linear(1, 1))}, strict=False)
    assert_same(snapshot(parts["network"]), before)


def test_optional_rules_load_old_and_new_files_alike(fw):
    def encoder():
        return fw.randomized(
            fw.holder(sentence_encoder=fw.holder(emb_layer_norm=fw.nn.LayerNorm(4), fc=fw.linear(4, 2)))
        )

    rules = {
        "xlmr": [
            xc.Rename("*.layernorm_embedding.*", "*.emb_layer_norm.*", optional=True),
            xc.Drop("*.version", optional=True),
        ]
    }
    source = encoder()
    old = {key.replace("emb_layer_norm", "layernorm_embedding"): value for key, value in source.state_dict().items()}
    for state in (source.state_dict(), {**old, "sentence_encoder.version": fw.tensor(np.ones(1, "f"))}):
        model = encoder()
        assert xc.restore({"xlmr": state}, {"xlmr": model}, rules=rules).ok
        assert_same(snapshot(model), snapshot(source))


def test_any_object_with_a_state_dict(fw):
    class Sampler:
        def __init__(self, seen):
            self.state = {"seen": seen, "order": fw.tensor(np.arange(3) * seen)}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    sampler = Sampler(0)
    xc.restore({"net": fw.net(), "data": Sampler(7)}, {"net": fw.net(), "sampler": sampler})
    assert sampler.state["seen"] == 7 and array(sampler.state["order"]).tolist() == [0, 7, 14]


def test_a_part_named_for_one_model_takes_nothing_of_anothers(fw):
    actor, critic, average = (fw.net() for _ in range(3))
    state = {"actor": actor.state_dict(), "critic": critic.state_dict()}
    parts = {"actor": fw.net(), "critic": fw.net(), "critic_ema": fw.net()}
    with pytest.raises(xc.MismatchError, match="Cannot restore 'critic_ema'"):
        xc.restore({**state, "actor_ema": average.state_dict()}, parts)
    xc.restore(state, parts)
    assert_same(snapshot(parts["critic_ema"]), snapshot(critic))
    xc.restore({**state, "ema_actor": actor.state_dict(), "ema_critic": average.state_dict()}, parts)
    assert_same(snapshot(parts["critic_ema"]), snapshot(average))


class Shadow:
    """A moving average as many training scripts keep it: no model, but it has a state dict."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_object_with_matrices_stays_in_its_framework_and_takes_only_averages(fw, other):
    model, average = other.linear(4, 4), other.randomized(other.linear(4, 4))
    parts = {"model": fw.linear(4, 4), "ema": Shadow(fw.linear(4, 4).state_dict())}
    with pytest.raises(xc.SourceError, match="'ema'.*no state"):
        xc.restore({"model": model.state_dict()}, parts)
    state = {"model": model.state_dict(), "model_ema": average.state_dict()}
    if fw.name != other.name:
        with pytest.raises(xc.LayoutError, match="matrices in the state of a Shadow"):
            xc.restore(state, parts)
    else:
        xc.restore(state, parts)
        assert_same(parts["ema"].state, average.state_dict())


def test_lone_tensors_are_filled_and_models_without_any_are_passed_by(fw, other, tmp_path):
    def parts(framework, value):
        lone = framework.parameter(np.full(1, value, "float32"))
        return {"model": framework.linear(4, 4), "log_alpha": lone, "loss": framework.nn.MSELoss()}

    manager, fresh = xc.CheckpointManager(tmp_path), parts(fw, 0)
    manager.save(1, parts(other, 2))
    assert manager.restore(fresh).ok and fresh["log_alpha"].tolist() == [2]
    with pytest.raises(xc.SourceError, match="'beta'.*no state"):
        manager.restore({**fresh, "beta": fresh["log_alpha"]})


def test_a_state_dict_that_is_no_dict_is_refused_when_it_is_saved(tmp_path):
    with pytest.raises(xc.CheckpointError, match="gives a list"):
        xc.CheckpointManager(tmp_path).save(1, {"sampler": Shadow([1, 2])})


def test_a_rule_that_matches_only_the_network_does_not_lead_the_average_there(fw):
    network, average = fw.net(), fw.net()
    state = {
        f"{name}.{key}": value
        for name, model in (("model", network), ("ema", average))
        for key, value in model.state_dict().items()
    }
    parts, drop = {"ema": fw.net()}, xc.Drop("*.version", optional=True)
    xc.restore({"state_dict": {**state, "model.version": values((1,))}}, parts, rules={"ema": drop})
    assert_same(snapshot(parts["ema"]), snapshot(average))


def test_a_sparse_value_beside_the_model_is_left_in_the_file(torch, tmp_path):
    model = torch.nn.Linear(4, 4)
    torch.save({"model": model.state_dict(), "graph": {"edges": torch.eye(3).to_sparse()}}, tmp_path / "a.pt")
    assert xc.restore(tmp_path / "a.pt", {"model": model}).notes == {"the checkpoint": ["No part took 'graph'."]}


def test_values_that_an_optimizer_or_a_lone_tensor_cannot_hold(torch, tmp_path):
    def parts(dtype):
        net = torch.nn.Linear(2, 2).to(dtype)
        return {"net": net, "optimizer": torch.optim.Adam(net.parameters()), "best": torch.zeros(1, dtype=dtype)}

    saved = parts(torch.float32)
    (saved["net"](torch.ones(2)).sum() * 1e5).backward()
    saved["optimizer"].step()
    xc.save({**saved, "best": torch.tensor([1e6 + 0.5])}, tmp_path / "a.pt")
    with pytest.warns(UserWarning, match="too large"):
        report = xc.restore(tmp_path / "a.pt", parts(torch.float16))
    assert not report.ok and report.unusable == ["optimizer", "best"]
    with pytest.raises(xc.MismatchError, match="cannot hold"):
        xc.restore(tmp_path / "a.pt", {"best": torch.zeros(1, dtype=torch.int64)})


@pytest.mark.parametrize("job", ["restore", "numpy", "compare"])
def test_a_file_that_changes_while_it_is_read_is_an_error(torch, tmp_path, monkeypatch, job):
    path = xc.save({"best": torch.ones(5000)}, tmp_path / "a.pt").path
    opened, read_into = xc.open(path), LocalFile.read_into

    def read_and_touch(file, buffer, offset):
        read_into(file, buffer, offset)
        os.utime(path, ns=(0, 0))

    monkeypatch.setattr(LocalFile, "read_into", read_and_touch)
    with pytest.raises(xc.SourceError, match="changed while it was open"):
        {
            "restore": lambda: xc.restore(opened, {"best": torch.zeros(5000)}),
            "numpy": opened["best"].numpy,
            "compare": lambda: xc.compare(opened, {"best": torch.ones(5000)}),
        }[job]()


def test_an_averaged_model_goes_to_a_plain_one(torch, fw, tmp_path):
    average = torch.optim.swa_utils.AveragedModel(network := torch.nn.Linear(4, 4))
    average.update_parameters(other := torch.nn.Linear(4, 4))
    torch.save({"model": network.state_dict(), "ema": average.state_dict()}, tmp_path / "a.pt")
    ema, x = fw.linear(4, 4), values((2, 4))
    assert xc.restore(tmp_path / "a.pt", {"model": fw.linear(4, 4), "ema": ema}).ok
    assert_close(fw.run(ema, x), other(torch.tensor(x)))


def test_an_averaged_model_goes_on_from_an_average_that_has_no_count(torch):
    network, saved, utils = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.optim.swa_utils
    ema = utils.AveragedModel(network, multi_avg_fn=utils.get_ema_multi_avg_fn(0.9))
    report = xc.restore({"model": network.state_dict(), "ema": saved.state_dict()}, {"model": network, "ema": ema})
    assert "set to 1" in str(report)
    ema.update_parameters(network)
    assert_close(ema.module.weight, 0.9 * saved.weight + 0.1 * network.weight)


class Decay:
    def __init__(self, speed):
        self.speed = speed

    def __call__(self, step):
        return 1 / (1 + self.speed * step)


def scheduler_of(kind, optimizer):
    kinds = pytest.importorskip("torch").optim.lr_scheduler
    rates = [group["lr"] for group in optimizer.param_groups]
    if kind == "timm":
        return pytest.importorskip("timm.scheduler").CosineLRScheduler(optimizer, 10, warmup_t=5)
    if kind == "cyclic":
        return kinds.CyclicLR(optimizer, [rate / 10 for rate in rates], rates, 4, max_momentum=[0.9 - r for r in rates])
    if kind == "plateau":
        return kinds.ReduceLROnPlateau(optimizer, patience=0, min_lr=[rate / 3 for rate in rates])
    if kind == "steps":  # two milestones are not one for each of two groups
        return kinds.MultiStepLR(optimizer, [2, 5])
    first = kinds.LambdaLR(optimizer, [Decay(10 * rate) for rate in rates])
    if kind == "sequential":
        return kinds.SequentialLR(optimizer, [first, kinds.CosineAnnealingLR(optimizer, 10)], [4])
    return first


@pytest.mark.parametrize("schedule", ["lambda", "cyclic", "plateau", "steps", "sequential", "timm"])
@pytest.mark.parametrize(
    ("saved", "live"),
    [
        ({"weight": 0.05, "bias": 0.05}, ["weight bias"]),
        ({"weight": 0.05, "bias": 0.02}, ["bias", "weight"]),
        ({"weight bias": 0.05}, ["weight", "bias"]),
    ],
)
def test_a_scheduler_follows_its_regrouped_optimizer(torch, tmp_path, saved, live, schedule):
    def parts(rates):
        model = torch.nn.Linear(4, 4)
        held = [{"params": [getattr(model, name) for name in names.split()], "lr": lr} for names, lr in rates.items()]
        optimizer = torch.optim.SGD(held, momentum=0.9)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler_of(schedule, optimizer)}

    def train(steps, model, optimizer, scheduler):
        for step in steps:
            model(torch.ones(4)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step(*[step] * (schedule in ("plateau", "timm")))

    old, new = parts(saved), parts(dict.fromkeys(live, 0.001))
    train(range(3), **old)
    xc.restore(xc.save(old, tmp_path / "last.safetensors").path, new)
    train(range(3, 7), **old), train(range(3, 7), **new)
    for key, value in snapshot(old["model"]).items():
        assert_close(new["model"].state_dict()[key], value)


@pytest.mark.parametrize("order", [("weight", "bias"), ("bias", "weight")])
def test_a_regrouped_optimizer_asks_for_its_scheduler(torch, tmp_path, order):
    def parts(names):
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD([{"params": [getattr(model, name)]} for name in names], lr=0.1)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler_of("lambda", optimizer)}

    path, live = xc.save(parts(("weight", "bias")), tmp_path / "last.safetensors").path, parts(order)
    assert "in one call" not in str(xc.restore(path, live))
    del live["scheduler"]
    assert ("in one call" in str(xc.restore(path, live))) == (order[0] == "bias")
