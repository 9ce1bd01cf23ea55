"""Attached rules, hand-written overrides, and the state-dict calls."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import Framework, array, assert_close, assert_same, snapshot, values

RULE = xc.Transpose("linear.weight", to="linear.new_weight")
X = values((2, 4))


def layer(fw, rules=(RULE,), shape=(4, 4)):
    made = fw.randomized(fw.holder(linear=fw.linear(*shape)))
    made.handle = xc.attach(made, rules)
    return made


def live(model):
    return {key: array(tensor).copy() for key, tensor in model.named_parameters()}


def test_the_defining_example(fw):
    first, second = layer(fw, shape=(100, 300)), layer(fw, shape=(100, 300))
    state = first.state_dict()
    assert list(state) == ["linear.new_weight", "linear.bias"]
    assert_same(state["linear.new_weight"], array(first.linear.weight).T)
    kept, weight = dict(state), second.linear.weight
    result = fw.stock_load(second, state)
    assert isinstance(result, xc.LoadResult) and result.ok and result.loaded == list(state)
    assert_same(live(second), live(first))
    assert second.linear.weight is weight and list(state) == list(kept) and all(state[key] is kept[key] for key in kept)


def nested(fw):
    """Attachments at three levels, between stock parents."""
    middle = fw.holder(before=fw.linear(4, 4), inner=layer(fw), k=fw.linear(4, 2), v=fw.linear(4, 2))
    xc.attach(
        middle,
        [
            xc.Fuse(["inner.linear.new_weight", "before.weight"], "both", dim=0),
            xc.Fuse(["k.weight", "v.weight"], "kv.weight"),
        ],
    )
    top = fw.holder(middle=fw.nn.Sequential(middle), split=fw.linear(4, 6))
    xc.attach(top, [xc.Rename("middle.0.*", "m.*"), xc.Split("split.weight", ["a.weight", "b.weight"], sizes=[2, 4])])
    xc.attach(top, [xc.Transpose("m.both"), xc.Cast("a.bias", "float64"), xc.Tie("b.bias", "alias")])
    return fw.randomized(fw.nn.Sequential(fw.linear(4, 4), top))


def loaders(fw):
    names = ["load_state_dict"] if fw.is_torch else ["set_state_dict", "set_dict", "load_dict", "load_state_dict"]
    stock = [lambda model, state, name=name: getattr(model, name)(state) for name in names if hasattr(fw.Module, name)]
    return [*stock, xc.set_state_dict, xc.load]


@pytest.mark.parametrize("make", [layer, nested])
def test_every_loader_follows_the_rules(fw, make, tmp_path):
    source = make(fw)
    state = fw.load(fw.save(source.state_dict(), tmp_path / f"a{fw.suffix}"))
    assert list(state) == list(xc.state_dict(source)) == list(xc.open(source))
    assert_same(xc.open(source), state)
    for load in loaders(fw):
        model = make(fw)
        assert tuple(load(model, state)) == ([], [])
        assert_same(live(model), live(source))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_have_rules_of_their_own(fw, clone):
    if clone is not copy.deepcopy:
        fw.skip_unless_it_pickles()
    original, source = layer(fw), layer(fw)
    twin, before = clone(original), live(original)
    assert isinstance(fw.stock_load(twin, source.state_dict()), xc.LoadResult)
    assert_same(live(twin), live(source))
    assert_same(live(original), before)
    twin.handle.remove()
    assert "linear.weight" in twin.state_dict() and "linear.new_weight" in original.state_dict()


def test_missing_and_unexpected_keys_by_outer_name(fw):
    stray = {"unexpected_keys": fw.tensor(X)}
    plain = fw.holder(linear=fw.linear(4, 4))
    results = [xc.set_state_dict(plain, stray), fw.stock_load(layer(fw, ()), stray)]
    for result in results:
        assert isinstance(result, tuple) and result[0] is result.missing_keys
        assert result == (["linear.weight", "linear.bias"], ["unexpected_keys"])
    model = layer(fw)
    inner_names, before = plain.state_dict(), array(model.linear.weight).copy()
    assert (
        fw.stock_load(model, inner_names)
        == xc.set_state_dict(model, inner_names)
        == (["linear.new_weight"], ["linear.weight"])
    )
    parent = fw.holder(child=model)
    assert tuple(fw.stock_load(parent, {})) == (["child.linear.new_weight", "child.linear.bias"], [])
    assert_same(model.linear.weight, before)


def test_a_wrong_shape_is_reported_by_outer_name(fw):
    model, state = layer(fw), {"linear.new_weight": fw.tensor(X)}
    with pytest.raises(xc.MismatchError, match="linear.new_weight"):
        xc.set_state_dict(model, state)
    if fw.is_torch:
        with pytest.raises(RuntimeError, match="size mismatch for linear.new_weight"):
            fw.stock_load(model, state)
    else:
        result = fw.stock_load(model, state)
        assert (result.mismatched, result.unexpected_keys) == (["linear.new_weight"], [])


def test_one_part_of_a_split_loads_alone(fw):
    for load in (fw.stock_load, xc.set_state_dict):
        model = layer(fw, [xc.Split("linear.bias", ["a", "b"], sizes=[1, 3])])
        rest = array(model.linear.bias)[1:].copy()
        assert load(model, {"a": fw.tensor(np.ones(1, "f"))}) == (["linear.weight", "b"], [])
        assert_same(model.linear.bias, np.concatenate([np.ones(1, "f"), rest]))


def test_remove_and_suspend(fw):
    model = fw.holder(linear=fw.linear(4, 4))
    attributes = {name: repr(value) for name, value in vars(model).items()}
    first, second = xc.attach(model, RULE), xc.attach(model, xc.Rename("*.bias", "*.b"))
    with xc.suspended(fw.nn.Sequential(model)):
        assert model.state_dict(keep_vars=True)["linear.weight"] is model.linear.weight
        assert fw.stock_load(model, model.state_dict()).ok
    first.remove()
    assert list(model.state_dict()) == ["linear.weight", "linear.b"]
    second.remove()
    second.remove()
    assert {name: repr(value) for name, value in vars(model).items()} == attributes


def test_rules_that_could_not_load_again_are_refused_at_once(fw):
    model = fw.holder(linear=fw.linear(4, 4))
    for rule in (xc.Drop("linear.bias"), xc.Rename("absent", "x")):
        with pytest.raises(xc.RuleError):
            xc.attach(model, [rule])
    assert list(model.state_dict()) == ["linear.weight", "linear.bias"]


def test_keep_vars_means_the_same_in_both(fw):
    model = fw.holder(attached=layer(fw), norm=fw.batch_norm(4))
    model.norm(model.attached.linear(fw.tensor(X))).sum().backward()
    kept, detached = xc.state_dict(model, keep_vars=True), xc.state_dict(model)
    assert kept["attached.linear.bias"] is model.attached.linear.bias and kept["norm.weight"].grad is not None
    mean = "running_mean" if fw.is_torch else "_mean"
    assert kept[f"norm.{mean}"] is getattr(model.norm, mean)
    for tensor in (*detached.values(), kept["attached.linear.new_weight"]):
        assert not tensor.requires_grad if fw.is_torch else tensor.stop_gradient
    assert_same(detached, kept)


def test_across_frameworks(fw, other, tmp_path):
    source, model = layer(other), layer(fw)
    xc.save(source, tmp_path / "a.safetensors")
    xc.load(model, tmp_path / "a.safetensors")
    assert_close(fw.run(model.linear, X), other.run(source.linear, X))
    xc.load(fw.randomized(model), source.state_dict())
    assert_close(fw.run(model.linear, X), other.run(source.linear, X))
    source, model = layer(other, shape=(4, 6)), layer(fw, shape=(4, 6))
    xc.load(model, source.state_dict())
    assert_close(fw.run(model.linear, X), other.run(source.linear, X))


def sequential(fw):
    model = fw.randomized(fw.nn.Sequential(fw.linear(4, 4), fw.linear(4, 2)))
    xc.attach(model, [xc.Transpose("0.weight", to="w")])
    return model


def test_under_torch_wrappers(torch):
    fw = Framework("torch")
    for wrap, prefix in (
        (torch.nn.DataParallel, "module."),
        (lambda m: torch.compile(m, backend="eager"), "_orig_mod."),
    ):
        source, model = wrap(sequential(fw)), wrap(sequential(fw))
        assert prefix + "w" in source.state_dict()
        fw.stock_load_all(model, source.state_dict())
        assert_same(fw.run(model, X), fw.run(source, X))
        assert xc.load(model, sequential(fw)).ok


def test_torch_assign_and_meta(torch):
    fw = Framework("torch")
    source = sequential(fw)
    with torch.device("meta"):
        model = torch.nn.Sequential(fw.linear(4, 4), fw.linear(4, 2))
    xc.attach(model, [xc.Transpose("0.weight", to="w")])
    model.load_state_dict(source.state_dict(), assign=True)
    assert type(model[0].weight) is torch.nn.Parameter and model[0].weight.is_contiguous()
    assert_same(fw.run(model, X), fw.run(source, X))


def test_under_paddle_to_static_and_export(paddle, tmp_path):
    fw = Framework("paddle")
    source = sequential(fw)
    model = paddle.jit.to_static(sequential(fw), input_spec=[paddle.static.InputSpec([2, 4])], full_graph=True)
    fw.run(model, X)
    fw.stock_load_all(model, source.state_dict())
    assert_close(fw.run(model, X), fw.run(source, X))
    paddle.jit.save(model, str(tmp_path / "net"))
    assert_close(fw.run(paddle.jit.load(str(tmp_path / "net")), X), fw.run(source, X))
    assert_same(paddle.DataParallel(source).state_dict(), xc.state_dict(paddle.DataParallel(source)))


def test_forward_is_untouched(fw):
    model = sequential(fw)
    assert "forward" not in vars(model)
    assert not model._forward_pre_hooks or not fw.is_torch  # Paddle has one, for in-place loaders
    assert not (model._forward_hooks if fw.is_torch else model._forward_post_hooks)


def test_a_load_holds_no_second_copy_of_the_model(other):
    def big():
        model = other.nn.Sequential(*[other.linear(1024, 1024, bias=False) for _ in range(16)])
        xc.attach(model, [xc.Split("{n}.weight", ["{n}.a", "{n}.b"], sizes="equal"), xc.Transpose("*.a")])
        return model

    source, model = big(), big()
    state = xc.state_dict(source)
    tracemalloc.start()
    xc.set_state_dict(model, state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20
    assert_same(live(model), live(source))


def test_torchs_own_loader_computes_one_tensor_at_a_time(torch):
    fw = Framework("torch")
    model = torch.nn.Sequential(*[fw.linear(256, 256, bias=False) for _ in range(16)])
    xc.attach(model, [xc.Split("{n}.weight", ["{n}.a", "{n}.b"], sizes="equal")])
    state = model.state_dict()
    with torch.profiler.profile(profile_memory=True) as profile:
        model.load_state_dict(state)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    assert 0 < held.max() <= 3 * 256 * 256 * 4


def hand_written(fw, as_copy):
    class HandWritten(fw.Module):
        loads = 0

        def __init__(self):
            super().__init__()
            self.linear = fw.linear(4, 4)

        def state_dict(self, *args, **kwargs):
            state = super().state_dict(*args, **kwargs)
            turned = state.pop("linear.weight").T
            state["linear.weight" if as_copy else "linear.new_weight"] = fw.tensor(array(turned)) if as_copy else turned
            return state

        def _load(self, state, **options):
            self.loads += 1
            state["linear.weight"] = state.pop("linear.weight" if as_copy else "linear.new_weight").T
            return (super().load_state_dict if fw.is_torch else super().set_state_dict)(state, **options)

    setattr(HandWritten, "load_state_dict" if fw.is_torch else "set_state_dict", HandWritten._load)
    return fw.randomized(HandWritten())


@pytest.mark.parametrize("as_copy", [False, True])
def test_hand_written_overrides_are_gone_through(fw, other, tmp_path, as_copy):
    source, model = hand_written(other, as_copy), hand_written(fw, as_copy)
    xc.save(source, tmp_path / "a.safetensors")
    assert_same(xc.open(tmp_path / "a.safetensors"), source.state_dict())
    assert xc.load(model, tmp_path / "a.safetensors").ok
    assert_close(fw.run(model.linear, X), other.run(source.linear, X))
    state, before = xc.state_dict(model), live(model)
    keys = list(state)
    assert xc.set_state_dict(model, state).ok and list(state) == keys and model.loads == 2
    assert_same(live(model), before)


def test_torch_extra_state_and_load_hooks(torch, tmp_path):
    class Stateful(torch.nn.Linear):
        extra = None

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    source, model = (torch.nn.Sequential(Stateful(3, 3)) for _ in range(2))
    for extra in ({"steps": 3, "scale": torch.ones(2, 2)}, "text"):
        source[0].extra = extra
        xc.save(source, tmp_path / "a.safetensors", overwrite=True)
        assert xc.load(model, tmp_path / "a.safetensors").ok
        assert str(model[0].extra) == str(extra)
    with pytest.raises(xc.MismatchError, match="_extra_state"):
        xc.load(model, {key: value + 1 for key, value in source.named_parameters()})
    assert_same(live(model), live(source))

    def accept_old_name(module, state, prefix, *rest):
        state["bias"] = state.pop("beta")

    model = torch.nn.Linear(3, 3)
    model.register_load_state_dict_pre_hook(accept_old_name)
    state, before = {"weight": torch.ones(3, 3), "beta": torch.ones(3)}, snapshot(model)
    with pytest.raises(xc.MismatchError, match="stray"):
        xc.load(model, {**state, "stray": torch.ones(1)})
    assert_same(snapshot(model), before)
    assert xc.load(model, state).ok
    assert_same(model.bias, state["beta"])


def test_a_weight_that_attached_rules_reshape_does_not_change_layouts(torch, paddle):
    models = [fw.holder(q=fw.linear(4, 4)) for fw in map(Framework, ("torch", "paddle"))]
    for model in models:
        xc.attach(model, xc.Reshape("q.weight", (2, 8)))
    with pytest.raises(xc.LayoutError, match="reshape the linear weight 'q.weight'"):
        xc.load(*models)
    with xc.suspended(models[0]), xc.suspended(models[1]):
        xc.load(*models)
    assert_same(models[0].q.weight, array(models[1].q.weight).T)


def ruled(fw):
    model = fw.randomized(fw.nn.Sequential(fw.linear(4, 4), fw.linear(4, 4), fw.linear(4, 4)))
    xc.attach(model, [xc.Transpose("0.weight"), xc.Fuse(["1.weight", "2.weight"], "both.weight")])
    return model


def test_a_transposed_weight_keeps_its_role_in_the_frameworks_own_file(fw, other, tmp_path):
    source, model = other.randomized(other.nn.Sequential(other.linear(4, 4))), fw.nn.Sequential(fw.linear(4, 4))
    xc.attach(source, [xc.Transpose("0.weight")])
    path = other.save(source.state_dict(), tmp_path / f"a{other.suffix}")
    assert type(other.load(path)["0.weight"]) is other.module.Tensor
    for each in (path, other.load(path), xc.state_dict(source)):
        xc.load(fw.randomized(model), each)
        assert_close(fw.run(model, X), other.run(source, X))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loader", ["assign", "distributed", "average", "hapi"])
def test_loaders_that_write_into_a_state_dict_in_place(other, tmp_path, loader):
    source, model = ruled(other), ruled(other)
    new, state = source.state_dict(), model.state_dict()  # which is kept, as a script would
    if loader == "hapi":
        if other.is_torch:
            pytest.skip("Paddle's")
        other.module.Model(source).save(str(tmp_path / "epoch"))
        other.module.Model(model).load(str(tmp_path / "epoch"))
    elif loader == "distributed" and other.is_torch:
        import torch.distributed.checkpoint as dcp

        dcp.save(new, checkpoint_id=tmp_path, no_dist=True)
        dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    elif loader == "distributed":
        if other.module.__version__.startswith(("3.0.", "3.1.")):
            pytest.skip("this Paddle's own loader needs a GPU")
        other.module.distributed.save_state_dict(new, str(tmp_path))
        other.module.distributed.load_state_dict(state, str(tmp_path))
    with other.module.no_grad():
        for key, tensor in state.items() if loader in ("assign", "average") else ():
            if loader == "average":
                tensor.lerp_(new[key], 1.0)
            else:
                tensor.data.copy_(new[key]) if other.is_torch else other.module.assign(new[key], tensor)
    assert_close(other.run(model, X), other.run(source, X))


def test_reading_an_old_state_dict_changes_nothing(other, tmp_path):
    model = ruled(other)
    old = model.state_dict()
    before = other.run(other.randomized(model), X)
    other.save(copy.deepcopy(old), tmp_path / f"a{other.suffix}")
    old["both.weight"].clone().add_(old["both.weight"])
    del old
    assert_same(other.run(model, X), before)


@pytest.mark.filterwarnings("ignore:A write to")
def test_a_write_to_an_old_state_dict_brings_no_old_weights_back(other):
    model = ruled(other)
    old = model.state_dict()
    before = other.run(other.randomized(model), X)
    for tensor in old.values():
        with other.module.no_grad():
            tensor.clip_(-1e9, 1e9)
    assert_same(other.run(model, X), before)


def test_an_entry_works_as_any_other_torch_tensor(torch):
    entry = ruled(Framework("torch")).state_dict()["0.weight"]
    assert_close(torch.compile(lambda x, w: x @ w, backend="eager")(torch.eye(4), entry), entry)
    cloned = copy.deepcopy(torch.nn.Parameter(entry.detach_()))
    assert type(cloned) is torch.nn.Parameter and cloned.requires_grad


def test_a_pickled_module_holds_its_weights_as_they_are_live(torch, tmp_path):
    fw = Framework("torch")
    source, model = (fw.randomized(fw.nn.Sequential(fw.linear(4, 4))) for _ in range(2))
    for each in (source, model):
        xc.attach(each, [xc.Transpose("0.weight")])
    torch.save(source, tmp_path / "a.pt")
    xc.load(model, tmp_path / "a.pt")
    assert_close(fw.run(model, X), fw.run(source, X))


def test_a_family_does_not_know_that_a_file_was_saved_with_rules(torch, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(config)
    xc.attach(model, [xc.Transpose("*.q_proj.weight")])
    model.save_pretrained(tmp_path)
    with pytest.raises(xc.LayoutError) as error:
        xc.load(model, tmp_path)
    assert error.value.details["keys"] == ["model.layers.0.self_attn.q_proj.weight"]
