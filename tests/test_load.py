"""Loading into live models."""

import copy
import os
import pickle
import signal

import numpy as np
import pytest
from safetensors.numpy import save_file

import xframe_ckpt as xc
from kit import Framework, array, assert_close, assert_same, needs_transformers, snapshot, values
from tiny_models import transformers_model
from xframe_ckpt.tensors import threads


@pytest.mark.parametrize("form", ["model", "dict", "numpy", "file", "safetensors", "checkpoint"])
def test_any_source_into_either_framework(fw, other, tmp_path, form):
    source = other.net()
    path = other.save(source.state_dict(), tmp_path / f"a{other.suffix}")
    save_file(snapshot(source), tmp_path / "a.safetensors")
    forms = {"model": source, "dict": source.state_dict(), "numpy": snapshot(source), "file": path}
    forms |= {"safetensors": str(tmp_path / "a.safetensors"), "checkpoint": xc.open(path)}
    model, before = fw.net(), snapshot(source)
    result = xc.load(model, forms[form])
    assert result.ok and result == ([], []) and result.loaded == list(model.state_dict())
    assert_close(fw.run(model), other.run(source))
    assert_same(snapshot(source), before)


def test_parameters_stay_the_same_objects_and_training_goes_on(fw, other):
    model, source = fw.linear(4, 4), other.randomized(other.linear(4, 4))
    weight, address = model.weight, model.weight.data_ptr()
    optimizer = fw.module.optim.SGD([weight], 0.5) if fw.is_torch else fw.module.optimizer.SGD(0.5, [weight])
    xc.load(model, source.state_dict())
    assert model.weight is weight and weight.data_ptr() == address and weight.is_contiguous()
    model(fw.tensor(np.ones((1, 4), "float32"))).sum().backward()
    optimizer.step()
    assert_close(fw.out_in(weight), other.out_in(source.weight) - 0.5)


def test_autograd_notices_a_load_between_forward_and_backward(fw):
    model = fw.linear(3, 3)
    loss = model(fw.parameter(values((1, 3)))).sum()
    xc.load(model, fw.linear(3, 3))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_floats_are_cast_and_reported(fw):
    model, bias = fw.linear(2, 3), values((3,), "float16")
    result = xc.load(model, {"bias": bias}, strict=False)
    assert result.casts == {"bias": ("float16", "float32")} and "from float16 to float32" in str(result)
    assert_same(model.bias, bias.astype("float32"))


def test_integers_are_not_taken_for_floats(fw):
    with pytest.raises(xc.MismatchError, match="dtype uint16"):
        xc.load(fw.linear(2, 1), {"bias": np.array([0x3F80], "uint16")}, strict=False)


def tied(fw):
    head = fw.linear(4, 4, bias=False) if fw.is_torch else fw.holder()
    model = fw.holder(embedding=fw.nn.Embedding(4, 4), head=head)
    head.weight = model.embedding.weight
    return fw.randomized(model)


def test_ties(fw, other):
    model, source = tied(fw), tied(other)
    for state in (source, snapshot(source), {"embedding.weight": source.embedding.weight}):
        assert xc.load(fw.randomized(model), state, layout=other.name).ok
        assert_same(model.head.weight, source.embedding.weight)
    assert model.head.weight is model.embedding.weight
    with pytest.raises(xc.MismatchError, match="'embedding.weight', 'head.weight' are one tensor"):
        xc.load(model, {"embedding.weight": values((4, 4)), "head.weight": values((4, 4), seed=1)}, layout=fw.name)
    assert_same(model.head.weight, source.embedding.weight)


@pytest.mark.parametrize(
    "wrapped", ["module.{}.{}", "_orig_mod.module.{}.{}", "_layers.{}.{}", "module.{}._orig_mod.{}"]
)
def test_wrapper_prefixes_are_removed(fw, other, wrapped):
    source, model = other.net(), fw.net()
    xc.load(model, {wrapped.format(*key.split(".")): value for key, value in source.state_dict().items()})
    assert_close(fw.run(model), other.run(source))


def test_a_wrapped_model_takes_bare_keys(torch, other):
    fw, source = Framework("torch"), other.net()
    model = fw.net()
    model[2] = torch.nn.DataParallel(model[2])
    xc.load(torch.nn.DataParallel(model), source)
    assert_close(fw.run(model), other.run(source))


def test_a_real_layer_called_module_is_left_alone(fw):
    source, model = (fw.randomized(fw.holder(module=fw.holder(a=fw.linear(2, 2)), a=fw.linear(2, 2))) for _ in range(2))
    xc.load(model, source.state_dict())
    assert_same(snapshot(model), snapshot(source))


def test_wrong_keys_change_nothing_and_suggest_the_nearest(fw):
    model = fw.holder(encoder=fw.linear(2, 3), head=fw.linear(3, 2))
    state = {key.replace("encoder", "encodr"): value + 1 for key, value in model.state_dict().items()}
    before = snapshot(model)
    with pytest.raises(xc.MismatchError, match="nearest to 'encoder.weight' is 'encodr.weight'"):
        xc.load(model, state)
    assert_same(snapshot(model), before)
    assert xc.load(model, state, strict=False) == (["encoder.weight", "encoder.bias"], ["encodr.weight", "encodr.bias"])
    with pytest.raises(xc.MismatchError, match="Nothing would be loaded"):
        xc.load(model, {"x": values((1,))}, strict=False)


def test_a_wrong_shape_is_refused_or_skipped(fw, other):
    model, source = (each.holder(a=each.linear(2, 3), head=each.linear(3, n)) for each, n in ((fw, 5), (other, 7)))
    before = snapshot(model)
    with pytest.raises(xc.MismatchError, match=r"head.bias +shape \[7\], but the model has \[5\]"):
        xc.load(model, source, strict=False)
    assert_same(snapshot(model), before)
    result = xc.load(model, source, on_mismatch="skip")
    assert result == (["head.weight", "head.bias"], []) and result.mismatched == result.missing_keys and not result.ok
    assert_same(fw.out_in(model.a.weight), other.out_in(source.a.weight))


def test_load_result_is_a_pair_with_attributes_that_survive(fw):
    result = xc.load(fw.linear(2, 3), {"bias": values((3,), "float16"), "x": values((1,))}, strict=False)
    missing, unexpected = result
    assert (missing, unexpected) == (["weight"], ["x"]) and result[0] is result.missing_keys
    for twin in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result), result._replace(unexpected_keys=["x"])):
        assert twin == result and (twin.loaded, twin.casts) == (["bias"], {"bias": ("float16", "float32")})
    assert result._replace(missing_keys=[], unexpected_keys=[]).ok


def test_a_square_weight_of_unknown_layout_is_refused(fw):
    model, state = fw.linear(3, 3, bias=False), {"weight": values((3, 3))}
    with pytest.raises(xc.LayoutError, match="layout='torch'"):
        xc.load(model, state)
    xc.load(model, state, layout="torch")
    assert_same(fw.out_in(model.weight), state["weight"])
    xc.load(model, state, layout="same")
    assert_same(model.weight, state["weight"])


def test_one_conv1d_puts_the_square_weights_in_doubt(torch, paddle):
    fw = Framework("paddle")
    model = fw.holder(up=fw.linear(3, 5), square=fw.linear(3, 3))
    state = {key: torch.tensor(value + 1) for key, value in snapshot(model).items()}  # [in, out], in torch
    with pytest.raises(xc.LayoutError, match="square.weight"):
        xc.load(model, state)
    xc.load(model, state, roles={"square.weight": "linear_in_out"})
    assert_same(snapshot(model), state)


def test_a_custom_layers_square_matrix_needs_a_declared_role(torch, paddle):
    fw, source = Framework("paddle"), torch.nn.Linear(3, 3, bias=False)
    model = fw.holder(weight=fw.parameter(values((3, 3))))
    with pytest.raises(xc.LayoutError):
        xc.load(model, source)
    model.xframe_roles = {"weight": "linear_in_out"}
    xc.load(model, source)
    assert_same(model.weight, array(source.weight).T)


def test_sources_that_alias_the_model(fw):
    model = fw.randomized(
        fw.holder(a=fw.linear(3, 3, bias=False), b=fw.linear(3, 3, bias=False), c=fw.linear(3, 3, bias=False))
    )
    before = snapshot(model)
    state = {"a.weight": model.b.weight, "b.weight": model.a.weight, "c.weight": model.c.weight.T}
    xc.set_state_dict(model, state)
    assert_same(
        snapshot(model),
        {"a.weight": before["b.weight"], "b.weight": before["a.weight"], "c.weight": before["c.weight"].T},
    )


def test_meta_and_lazy_guard_models_are_filled_and_keep_ties(fw, other):
    with fw.module.device("meta") if fw.is_torch else fw.module.LazyGuard():
        model = fw.nn.Sequential(fw.linear(4, 4), fw.linear(4, 4), fw.linear(4, 2))
    model[1].weight = weight = model[0].weight
    source = other.nn.Sequential(other.linear(4, 4), other.linear(4, 4), other.linear(4, 2))
    source[1].weight = source[0].weight
    with pytest.raises(xc.SourceError, match="no values yet"):
        xc.load(source, model)
    xc.load(model, other.randomized(source))
    assert model[0].weight is model[1].weight is weight
    assert_close(fw.run(model, values((2, 4))), other.run(source, values((2, 4))))
    model(fw.tensor(values((2, 4)))).sum().backward()
    assert weight.grad is not None


def test_torch_lazy_modules_take_their_shapes(torch, other):
    source = other.randomized(other.nn.Sequential(other.linear(4, 4), other.batch_norm(4), other.linear(4, 2)))
    model = torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.LazyBatchNorm1d(), torch.nn.LazyLinear(2)).eval()
    xc.load(model, source.state_dict())
    assert_close(Framework("torch").run(model, values((2, 4))), other.run(source, values((2, 4))))


def test_a_truncated_file_leaves_the_model_alone(fw, tmp_path):
    model, path = fw.net(), fw.save(fw.net().state_dict(), tmp_path / f"a{fw.suffix}")
    opened, before = xc.open(path), snapshot(model)
    os.truncate(path, path.stat().st_size - 200)
    for source, words in ((path, "truncated"), (opened, "changed while it was open")):
        with pytest.raises(xc.SourceError, match=words):
            xc.load(model, source)
    assert_same(snapshot(model), before)


def test_ctrl_c_never_leaves_half_a_model(fw):
    model, source = fw.net(), fw.net()
    token = threads.progress.set(lambda done, added: done and signal.raise_signal(signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            xc.load(model, snapshot(source))
    finally:
        threads.progress.reset(token)
    assert_same(snapshot(model), snapshot(source))


@needs_transformers
def test_within_a_framework_a_square_weight_is_not_taken_as_it_is_if_its_neighbours_are_not(torch, tmp_path):
    from transformers.pytorch_utils import Conv1D

    linear = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 6))
    conv1d, x = torch.nn.Sequential(Conv1D(4, 4), Conv1D(6, 4)), torch.tensor(values((2, 4)))
    for source, model, role in ((linear, conv1d, "linear_out_in"), (conv1d, linear, "linear_in_out")):
        source, model = Framework("torch").randomized(source), copy.deepcopy(model)
        torch.save(source.state_dict(), tmp_path / "a.pt")
        with pytest.raises(xc.LayoutError, match=f"0.weight.*{role}"):
            xc.load(model, tmp_path / "a.pt")
        xc.load(model, tmp_path / "a.pt", guess=True)
        assert_close(model(x), source(x))


def test_a_kernel_reshaped_to_a_matrix_is_out_in_in_both_frameworks(fw, other, tmp_path):
    conv = other.randomized(other.holder(fc=(other.nn.Conv2d if other.is_torch else other.nn.Conv2D)(4, 4, 1)))
    model, x = fw.holder(fc=fw.linear(4, 4)), values((1, 4))
    xc.load(model, other.save(conv.state_dict(), tmp_path / f"a{other.suffix}"), rules=xc.Reshape("fc.weight", (4, 4)))
    assert_close(fw.run(model.fc, x), other.run(conv.fc, x[..., None, None]).reshape(1, 4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["lstm", "weight_norm"])
def test_meta_layers_that_refer_to_their_own_weights(torch, kind):
    def make():
        return torch.nn.LSTM(4, 4) if kind == "lstm" else torch.nn.utils.weight_norm(torch.nn.Linear(4, 4))

    source, x = make(), torch.tensor(values((3, 4)))
    with torch.device("meta"):
        model = make()
    with torch.inference_mode():
        xc.load(model, source)
    assert_close(model(x)[0], source(x)[0])
    model(x)[0].sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_lazy_layer_does_not_settle_an_unknown_layout(torch):
    with pytest.raises(xc.LayoutError, match="layout='paddle'"):
        xc.load(torch.nn.LazyLinear(4), {"weight": values((4, 4)), "bias": values((4,))})


def test_an_optional_rule_that_names_the_prefix_is_applied(fw):
    source = fw.randomized(fw.holder(q=fw.linear(4, 4)))
    state = {"state_dict": {f"model.{key}": value for key, value in source.state_dict().items()}}
    rule = xc.Rotary("model.q.weight", heads=1, to="halves", optional=True)
    loaded, restored = (fw.holder(q=fw.linear(4, 4)) for _ in range(2))
    xc.load(loaded, state, rules=rule)
    xc.restore(state, {"network": restored}, rules={"network": rule})
    for model in (loaded, restored):
        assert_same(model.q.bias, array(source.q.bias)[[0, 2, 1, 3]])


@needs_transformers
def test_a_meta_models_unsaved_buffers_are_computed(torch):
    source = transformers_model("llama")
    with torch.device("meta"):
        model = type(source)(source.config).eval()
    assert xc.load(model, source).ok
    tokens = torch.tensor([[1, 2, 3]])
    assert_same(model(tokens).logits, source.eval()(tokens).logits)


def test_a_meta_buffer_that_the_model_cannot_compute_is_named(torch):
    with torch.device("meta"):
        model = torch.nn.Linear(2, 2)
        model.register_buffer("mask", torch.ones(2), persistent=False)
        model.table = torch.ones(2)
    source = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="meta"):
        result = xc.load(model, source)
    assert not result.ok and list(result.unusable) == ["mask", "table"]
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("path", ["direct", "own loader", "whole"])
def test_an_overflow_is_reported_on_every_path(torch, monkeypatch, path):
    model = torch.nn.Linear(1, 2).half()
    if path == "own loader":
        model.register_load_state_dict_pre_hook(lambda *arguments: None)
    if path == "whole":  # as for an adapter with no view of its tensors' memory
        monkeypatch.setattr("xframe_ckpt_torch.tensors.TorchBackend.host_view", lambda self, tensor: None)
    with pytest.warns(UserWarning, match="too large"):
        result = xc.load(model, {"weight": torch.ones(2, 1), "bias": torch.tensor([1e6, 1])})
    assert not result.ok and list(result.unusable) == ["bias"] and model.bias.tolist() == [np.inf, 1]


def test_parameters_that_are_views_of_one_memory(torch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, False), torch.nn.Linear(4, 4, False))
    model[1].weight = torch.nn.Parameter(model[0].weight.data.t())
    before, weight = snapshot(model), torch.tensor(values((4, 4)))
    with pytest.raises(xc.MismatchError):
        xc.load(model, {"0.weight": weight, "1.weight": weight.clone()})
    assert_same(snapshot(model), before)
    xc.load(model, {"0.weight": weight, "1.weight": weight.T.clone()})
    assert_same(model[1].weight, weight.T)
    both = torch.zeros(4, 8)  # interleaved, but not overlapping
    model[0].weight, model[1].weight = map(torch.nn.Parameter, both.chunk(2, 1))
    xc.load(model, {"0.weight": weight, "1.weight": -weight})
    assert_same(both, torch.cat([weight, -weight], 1))


def test_zero_3s_empty_placeholders_are_no_weights(torch, tmp_path):
    torch.save({"module": {"weight": torch.zeros(0), "bias": torch.zeros(0)}}, path := tmp_path / "model_states.pt")
    partitioned = torch.nn.Linear(2, 2)
    partitioned.weight.data, partitioned.bias.data = torch.zeros(0), torch.zeros(0)
    for job in (
        lambda: xc.convert(path, tmp_path / "a.pdparams"),
        lambda: xc.load(torch.nn.Linear(2, 2), path),
        lambda: xc.load(partitioned, path),
        lambda: xc.save(partitioned, tmp_path / "b.pt"),
    ):
        with pytest.raises(xc.SourceError, match="ZeRO 3"):
            job()


def test_a_state_dict_hook_that_casts_as_paddles_amp_does(paddle):
    from paddle.amp.auto_cast import StateDictHook

    source, model = (paddle.nn.Linear(4, 4).to(dtype="bfloat16") for _ in range(2))
    model.register_state_dict_hook(StateDictHook("float32"))
    assert xc.load(model, source).ok
    assert_same(model.weight, source.weight)


def test_one_error_shows_shapes_and_keys_together_and_its_fix_works(fw):
    model, source = (
        fw.holder(a=fw.linear(2, 2), b=fw.linear(2, 2), c=fw.linear(2, 2)),
        fw.holder(a=fw.linear(2, 2), b=fw.linear(2, 3), d=fw.linear(2, 2)),
    )
    with pytest.raises(xc.MismatchError) as error:
        xc.load(model, source)
    details = {name: list(keys) for name, keys in error.value.details.items()}
    assert details == {
        "mismatched": ["b.weight", "b.bias"],
        "missing": ["c.weight", "c.bias"],
        "unexpected": ["d.weight", "d.bias"],
    }
    assert pickle.loads(pickle.dumps(error.value)).details == error.value.details
    assert xc.load(model, source, **error.value.fixes[-1].options).loaded == ["a.weight", "a.bias"]


def test_a_modules_own_loader_is_told_its_version(torch, tmp_path):
    class Migrating(torch.nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.told = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    source, manager = torch.nn.Sequential(Migrating(4, 4)), xc.CheckpointManager(tmp_path / "run")
    torch.save({"net": torch.nn.ModuleDict({"module": source}).state_dict()}, tmp_path / "a.pt")
    manager.save(1, {"model": source})
    for load in (
        lambda model: xc.load(model, source),
        lambda model: xc.load(model, tmp_path / "a.pt"),
        lambda model: xc.set_state_dict(model, source.state_dict()),
        lambda model: manager.restore({"model": model}),
    ):
        load(model := torch.nn.Sequential(Migrating(4, 4)))
        assert model[0].told == 2


def test_a_failed_restore_takes_back_extra_state_and_memory(torch):
    class Counting(torch.nn.Linear):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    class Refusing:
        def state_dict(self):
            return {"value": 0}

        def load_state_dict(self, state):
            assert not state["value"]

    source, model = Counting(4, 4), Counting(4, 4, device="meta")
    source.count = 5
    with pytest.raises(xc.MismatchError):
        xc.restore({"model": source.state_dict(), "other": {"value": 1}}, {"model": model, "other": Refusing()})
    assert model.count == 0 and model.weight.is_meta


@pytest.mark.filterwarnings("ignore:No checkpoint holds")
def test_views_and_lists_in_a_model_on_the_meta_device(torch):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 4))
        model[1].weight, model.filters = torch.nn.Parameter(model[0].weight.t()), [torch.eye(4)]
        return model

    with torch.device("meta"):
        model = build()
    result = xc.load(model, source := build())
    assert list(result.unusable) == ["filters"] and model[0].weight.data_ptr() == model[1].weight.data_ptr()
    assert_same(model[1].weight, source[1].weight)
