"""No layout is assumed. Each case has square weights, which fit either way round."""

import json
import pickle
import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import Framework, array, assert_close, assert_same, cli, needs_transformers, numpy_dtype, snapshot, values
from tiny_models import llama_state, transformers_model

X = values((2, 4))


def square(fw):
    return fw.randomized(fw.nn.Sequential(fw.linear(4, 4), fw.nn.Tanh(), fw.linear(4, 4)))


def follow(error, **wanted):
    """The options of the fix that has these."""
    return next(fix.options for fix in error.value.fixes if fix.options.items() >= wanted.items())


def test_a_plain_pickle_is_not_paddles(fw, other, tmp_path):
    source, model, path = square(other), square(fw), tmp_path / "model_final.pkl"
    path.write_bytes(pickle.dumps({"model": snapshot(source), "ids": np.arange(3, dtype="uint16")}))
    assert xc.open(path)["ids"].dtype == "uint16"
    with pytest.raises(xc.LayoutError) as error:
        xc.load(model, path)
    xc.load(model, path, **follow(error, layout=other.name))
    assert_close(fw.run(model, X), other.run(source, X))


@pytest.mark.parametrize("route", ["override", "exact", "add", "saved"])
def test_a_link_of_unknown_layout_does_not_take_its_bases(fw, other, tmp_path, route):
    base, tuned, model, path = square(fw), square(other), square(fw), tmp_path / "tuned.npz"
    np.savez(path, **snapshot(tuned))
    source = [base, xc.make_diff(base, path, mode=route) if route in ("exact", "add") else path]
    if route == "saved":
        source = xc.save(source, tmp_path / "both.safetensors").path
    with pytest.raises(xc.LayoutError):
        xc.load(model, source)
    xc.load(model, source, roles={"*.weight": "linear_out_in" if other.is_torch else "linear_in_out"})
    assert_close(fw.run(model, X), other.run(tuned, X))


def test_a_link_whose_shapes_show_its_layout_needs_no_help(fw, other, tmp_path):
    def build(framework):
        return framework.randomized(
            framework.nn.Sequential(framework.linear(4, 4, False), framework.linear(4, 6, False))
        )

    tuned, model = build(other), build(fw)
    np.savez(tmp_path / "tuned.npz", **snapshot(tuned))
    xc.load(model, [build(fw), tmp_path / "tuned.npz"])
    assert_close(fw.run(model, X), other.run(tuned, X))


def test_an_additive_file_of_unknown_layout(fw, other, tmp_path):
    base, delta, path = square(fw), square(other), tmp_path / "delta.npz"
    np.savez(path, **snapshot(delta))
    for add in (lambda: xc.apply_diff(base, path), lambda: xc.load_diff_checkpoint(base, path, ["0.weight"])):
        with pytest.raises(xc.LayoutError):
            add()
    xc.convert(path, tmp_path / f"delta{other.suffix}", layout=other.name)
    model = square(fw)
    xc.load(model, xc.apply_diff(base, tmp_path / f"delta{other.suffix}"))
    assert_same(fw.out_in(model[0].weight), fw.out_in(base[0].weight) + other.out_in(delta[0].weight))


def test_a_guess_is_still_a_guess_when_it_is_read(torch, paddle, tmp_path):
    source = torch.nn.ModuleDict({"tokens": torch.nn.Embedding(4, 4), "context_embedder": torch.nn.Linear(4, 4)})
    xc.convert(dict(source.state_dict()), tmp_path / "a.pdparams", guess=True)  # wrong about the first
    assert_same(xc.open(tmp_path / "a.pdparams")["context_embedder.weight"], source.context_embedder.weight.T)
    model = paddle.nn.LayerDict({"tokens": paddle.nn.Embedding(4, 4), "context_embedder": paddle.nn.Linear(4, 4)})
    guessed = xc.open(tmp_path / "a.pdparams")
    for call, arguments in (
        (xc.load, guessed),
        (xc.set_state_dict, guessed),
        (xc.load, [model, xc.make_diff(model, guessed)]),
    ):
        with pytest.raises(xc.LayoutError) as error:
            call(model, arguments)
        assert error.value.details["keys"] == ["tokens.weight"]
    xc.convert(guessed, tmp_path / "b.pt")  # which undoes it
    xc.load(model, tmp_path / "b.pt")
    assert_same(model["tokens"].weight, source.tokens.weight)


def test_proposed_roles_leave_known_weights_alone(torch, tmp_path):
    state = {f"{n}.weight": torch.tensor(values((4, 4), seed=n)) for n in range(2)}
    state |= {"odd.weight": torch.tensor(values((4, 6))), "odd.bias": torch.zeros(6)}  # [in, out] already
    with pytest.raises(xc.LayoutError) as error:
        xc.convert(state, tmp_path / "a.pdparams")
    xc.convert(state, tmp_path / "a.pdparams", roles=error.value.details["proposed_roles"])
    assert_same(xc.open(tmp_path / "a.pdparams"), {key: t if "odd" in key else t.T for key, t in state.items()})


@pytest.mark.parametrize("packed_as", ["torch", "paddle"])
def test_paddle_attention_with_torchs_keys(torch, paddle, tmp_path, packed_as):
    fw, expected = Framework("paddle"), torch.nn.MultiheadAttention(4, 2)
    packed = array(expected.in_proj_weight)
    source = fw.holder(
        in_proj_weight=fw.parameter(packed if packed_as == "torch" else packed.T.copy()),
        in_proj_bias=fw.parameter(array(expected.in_proj_bias)),
        out_proj=fw.linear(4, 4),
    )
    source.out_proj.weight.set_value(array(expected.out_proj.weight).T.copy())
    path, model = fw.save(source.state_dict(), tmp_path / "a.pdparams"), torch.nn.MultiheadAttention(4, 2)
    xc.load(model, path)
    assert_same(model.state_dict(), expected.state_dict())
    assert_same(torch.load(xc.convert(path, tmp_path / "b.pt").path), expected.state_dict())


@needs_transformers
def test_the_class_in_the_config_outranks_a_familys_keys(torch, paddle, tmp_path):
    import transformers

    config = transformers.GPTBigCodeConfig(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPTBigCodeModel(config)
    config.save_pretrained(tmp_path / "in")
    state = {key: paddle.to_tensor(value.T if ".c_" in key else value) for key, value in snapshot(model).items()}
    paddle.save(state, str(tmp_path / "in" / "model_state.pdparams"))
    xc.convert(tmp_path / "in", tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), snapshot(model))


@pytest.mark.parametrize("told_by", ["shapes", "config", "user"])
def test_paddles_bfloat16_stored_as_uint16(tmp_path, told_by):
    state = {key: value.astype(numpy_dtype("bfloat16")) for key, value in llama_state().items()}
    state = state if told_by == "shapes" else {"norm.weight": state["model.norm.weight"]}
    stored = {
        key: (value.T if "proj" in key or "head" in key else value).copy().view("uint16")
        for key, value in state.items()
    }
    save_file(stored, tmp_path / "a.safetensors", {"format": "np"})
    options = {}
    if told_by == "config":
        (tmp_path / "config.json").write_text(json.dumps({"dtype": "bfloat16"}))
    elif told_by == "user":
        with pytest.raises(xc.LayoutError) as error:
            xc.convert(tmp_path / "a.safetensors", tmp_path / "b.pt")
        options = follow(error, layout="paddle")
    assert_same(xc.open(xc.convert(tmp_path / "a.safetensors", tmp_path / "b.pt", **options).path), state)


def test_stacked_experts_have_named_axes(torch, tmp_path):
    stack, bias, kernel = values((3, 4, 4)), values((3, 4)), values((4, 4, 3))
    state = {"mlp.experts.up_proj": stack, "mlp.experts.up_proj_bias": bias, "conv.weight": kernel}
    state = {key: torch.tensor(value) for key, value in state.items()}
    with pytest.raises(xc.LayoutError) as error:
        xc.convert(state, tmp_path / "a.pdparams")
    assert "mlp.experts.up_proj" in error.value.details["keys"] and "conv.weight" not in error.value.details["keys"]
    xc.convert(state, tmp_path / "a.pdparams", roles={"*_proj": "linear_out_in", "*_bias": "no_transpose"})
    assert_same(xc.open(tmp_path / "a.pdparams"), {**state, "mlp.experts.up_proj": stack.transpose(0, 2, 1)})
    xc.reshard(tmp_path / "a.pdparams", tmp_path / "two", 2, plan={"*_proj": "column"}, format="safetensors")
    rank = load_file(tmp_path / "two" / "rank1.safetensors")
    assert_same(rank["mlp.experts.up_proj"], stack.transpose(0, 2, 1)[:, :, 2:])
    assert_same(rank["mlp.experts.up_proj_bias"], bias[:, 2:])


@pytest.mark.filterwarnings("ignore")
def test_a_weight_norms_magnitude_is_cut_with_its_direction(torch, tmp_path):
    source, half = (torch.nn.utils.weight_norm(torch.nn.Linear(4, size)) for size in (4, 2))
    xc.reshard(source, tmp_path, 2, plan={"weight_v": "column"})
    half.load_state_dict({key: torch.tensor(value) for key, value in load_file(tmp_path / "rank1.safetensors").items()})
    assert_close(half(torch.tensor(X)), source(torch.tensor(X))[:, 2:])


LAYERS = ["linear", "no bias", "wide", "embedding", "norm"]


def build(fw, kinds, seed):
    """The same network in either framework, with its weights set by hand."""
    layers = []
    for at, kind in enumerate(kinds):
        if kind in ("embedding", "norm"):
            own = [fw.nn.Embedding(4, 4) if kind == "embedding" else fw.nn.LayerNorm(4)]
        else:
            own = [fw.linear(4, 6), fw.linear(6, 4)] if kind == "wide" else [fw.linear(4, 4, kind == "linear")]
        for number, parameter in enumerate(p for layer in own for p in layer.parameters()):
            transposed = not fw.is_torch and kind != "embedding"
            new = values(tuple(parameter.shape)[:: -1 if transposed else 1], seed=[seed, at, number])
            fw.assign(parameter, new.T if transposed else new)
        layers += own
    return fw.nn.Sequential(*layers)


@pytest.mark.slow
def test_any_route_gives_the_right_weights_or_an_error(fw, other, tmp_path):
    right = 0
    for seed in range(120):
        rng, paths = random.Random(seed), (tmp_path / f"{seed}-{number}" for number in range(9))
        kinds = rng.choices(LAYERS, k=rng.randint(1, 3))
        original, model, source = build(other, kinds, 0), build(fw, kinds, 1), next(paths)
        if (start := rng.choice(["live", "own file", "own file", "npz", "pickle"])) == "live":
            source = original
        elif start == "own file":
            source = other.save({"state_dict": original.state_dict()}, source.with_suffix(other.suffix))
        elif start == "npz":
            np.savez(source := source.with_suffix(".npz"), **snapshot(original))
        else:
            source.write_bytes(pickle.dumps(snapshot(original)))
        try:
            for step in rng.choices(["convert", "like", "save", "diff", "override"], k=rng.randint(0, 2)):
                between = rng.choice([fw, other])
                base, path = build(between, kinds, 2), next(paths).with_suffix(rng.choice([".npz", ".safetensors"]))
                if step in ("diff", "override"):
                    source = [base, xc.make_diff(base, source) if step == "diff" else source]
                elif step == "save":
                    source = xc.save(source, path).path
                else:
                    source = xc.convert(source, path, to=between.name, like=base if step == "like" else None).path
            loaded = xc.load(model, source).ok
        except xc.CheckpointError:
            loaded = False
        assert_same(snapshot(model), snapshot(build(fw, kinds, 0 if loaded else 1)))
        right += loaded
    assert right >= 70


def test_applying_a_diff_keeps_the_doubt_about_its_layout(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.nn.Linear(4, 4).state_dict(), "base.pt")
    np.savez("tuned.npz", weight=values((4, 4)), bias=values((4,)))
    assert cli("diff", "base.pt", "tuned.npz", "diff.safetensors").exit_code == 0
    assert cli("apply", "base.pt", "diff.safetensors", "out.pt").exit_code == 0
    with pytest.raises(xc.LayoutError):
        xc.load(torch.nn.Linear(4, 4), "out.pt")


def test_a_dict_of_paddles_bfloat16_as_numpy_gives_it(paddle, tmp_path):
    source = paddle.nn.Linear(4, 3).to(dtype="bfloat16")
    xc.convert({key: value.numpy() for key, value in source.state_dict().items()}, tmp_path / "a.pt", dtype="float32")
    assert_same(xc.open(tmp_path / "a.pt")["weight"], source.weight.astype("float32").T)


@pytest.mark.parametrize("has_config", [True, False])
def test_select_keeps_what_the_whole_model_shows(fw, tmp_path, has_config):
    (source := transformers_model("gpt2")).save_pretrained(tmp_path)
    if not has_config:
        (tmp_path / "config.json").unlink()
    prefix, layer = "transformer.h.0.attn.c_proj", source.transformer.h[0].attn.c_proj
    for given, options in (
        (tmp_path, {"select": prefix}),
        (xc.open(tmp_path).select("transformer.h").select("0.attn.c_proj"), {}),
    ):
        xc.load(model := fw.linear(*layer.weight.shape), given, **options)
        x = values((2, layer.weight.shape[0]))
        assert_close(fw.run(model, x), Framework("torch").run(layer, x))


def test_a_bare_square_parameter_is_not_taken_for_a_linears_weight(torch, paddle):
    source, model = {"proj": torch.tensor(values((4, 4)))}, paddle.nn.Linear(4, 4, bias_attr=False)
    with pytest.raises(xc.LayoutError, match="Cannot tell how"):
        xc.load(model, source, rules=xc.Rename("proj", "weight"))
    xc.load(model, source, rules=xc.Rename("proj", "weight"), roles={"proj": "linear_in_out"})
    assert_close(model(paddle.to_tensor(X)), X @ values((4, 4)))


@pytest.mark.parametrize("by", ["save", "command"])
@pytest.mark.parametrize("mode", ["exact", "add", "compact"])
def test_a_base_is_written_in_its_own_layout_after_the_other_frameworks_diff(fw, other, tmp_path, mode, by):
    base, diff, out = (tmp_path / f"{name}.safetensors" for name in ("base", "diff", "out"))
    model, tuned = square(fw), square(other)
    xc.save(model, base)
    xc.save(xc.make_diff(base, tuned, mode=mode), diff)
    for path in map(out.with_suffix, sorted({out.suffix, fw.suffix, other.suffix})):
        if by == "save":
            xc.save(xc.apply_diff(base, diff), path)
        else:
            assert cli("apply", base, diff, path).exit_code == 0
        is_others = other.suffix in (path.suffix, fw.suffix)
        expected = {key: value if is_others else value.T for key, value in snapshot(tuned).items()}
        stored = load_file(path) if path == out else (other if is_others else fw).module.load(str(path))
        for key, value in expected.items():
            assert_close(stored[key], value)


def test_a_live_custom_layer_is_not_taken_for_a_linear_like_its_neighbours(torch, paddle, tmp_path):
    class GraphConv(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = torch.nn.Parameter(torch.randn(4, 4)), torch.nn.Parameter(torch.randn(4))

    model = torch.nn.Sequential(GraphConv(), torch.nn.Linear(4, 2))
    for source in (model, xc.save(model, tmp_path / "saved.safetensors").path):
        with pytest.raises(xc.LayoutError) as error:
            xc.convert(source, tmp_path / "out.pdparams")
        assert error.value.details["keys"] == ["0.weight"]


def test_matrices_added_to_a_paddle_linear_are_not_its_weight(paddle, tmp_path):
    layer = paddle.nn.Linear(4, 4)
    layer.lora_A, layer.lora_B = layer.create_parameter([4, 4]), paddle.create_parameter([4, 4], "float32")
    paddle.save(layer.state_dict(), str(tmp_path / "saved.pdparams"))
    for source in (layer, tmp_path / "saved.pdparams"):
        with pytest.raises(xc.LayoutError) as error:
            xc.convert(source, tmp_path / "out.safetensors")
        assert error.value.details["keys"] == ["lora_A", "lora_B"]


@pytest.mark.parametrize("outputs", [4, 2])
def test_a_paddle_linear_is_transposed_before_it_becomes_a_kernel(torch, paddle, tmp_path, outputs):
    layer, path = paddle.nn.Linear(4, outputs), tmp_path / "conv.pt"
    reshape = xc.Reshape("weight", [outputs, 4, 1, 1])
    with pytest.raises(xc.LayoutError) as error:
        xc.convert(layer, path, rules=reshape)
    xc.convert(layer, path, rules=reshape, **error.value.fixes[0].options)
    assert_same(array(torch.load(path)["weight"]).ravel(), array(layer.weight).ravel())
    permuted = [xc.Reshape("weight", [4, outputs, 1, 1]), xc.Permute("weight", [1, 0, 2, 3])]
    for rules in ([xc.Transpose("weight"), reshape], permuted):
        xc.convert(layer, path, rules=rules, overwrite=True)
        (conv := torch.nn.Conv2d(4, outputs, 1)).load_state_dict(torch.load(path))
        assert_close(conv(torch.tensor(X)[..., None, None])[..., 0, 0], layer(paddle.to_tensor(X)))


def test_like_refuses_different_values_for_its_tied_weights(fw, torch, tmp_path):
    source = fw.randomized(fw.nn.Sequential(fw.nn.Embedding(4, 4), fw.linear(4, 4)))
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    with pytest.raises(xc.MismatchError) as error:
        xc.convert(source, tmp_path / "out.pt", like=model)
    assert error.value.details["keys"] == ["0.weight", "1.weight"]


@pytest.mark.parametrize("option", [{"layout": "same"}, {"layout": "torch"}, {"roles": {"0.weight": "linear_out_in"}}])
def test_options_describe_the_base_and_not_the_other_frameworks_diff(torch, paddle, tmp_path, option):
    base, model = (torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False)) for _ in range(2))
    tuned = paddle.nn.Sequential(paddle.nn.Linear(4, 4, bias_attr=False))
    result, expected = xc.apply_diff(base, xc.make_diff(base, tuned)), array(tuned[0].weight).T
    xc.load(model, result, **option)
    assert_same(array(model[0].weight), expected)
    xc.convert(result, tmp_path / "out.safetensors", **option)
    assert_same(load_file(tmp_path / "out.safetensors")["0.weight"], expected)
    xc.convert(result, tmp_path / "out.npz", **option)
    assert_same(np.load(tmp_path / "out.npz")["0.weight"], expected)
    xc.convert(result, tmp_path / "out.pdparams", **option)
    assert_same(array(paddle.load(str(tmp_path / "out.pdparams"))["0.weight"]), expected.T)
    xc.save({"model": result, "epoch": 3}, tmp_path / "last.pt")
    assert_same(array(torch.load(tmp_path / "last.pt")["model"]["0.weight"]), expected)
    with pytest.raises(xc.LayoutError):
        xc.set_state_dict(model, result)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (xc.Transpose("0.weight"), lambda weight: weight.T),
        (xc.Reshape("0.weight", [2, 2, 4]), lambda weight: weight.reshape(2, 2, 4)),
        (xc.Split("0.weight", ["0.weight", "1.weight"], sizes="equal", dim=0), lambda weight: weight[:2]),
    ],
)
@pytest.mark.parametrize("write", [xc.save, xc.convert])
def test_rules_see_the_base_and_not_the_other_frameworks_diff(torch, paddle, tmp_path, write, rule, expected):
    base = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    tuned = paddle.nn.Sequential(paddle.nn.Linear(4, 4, bias_attr=False))
    result = xc.apply_diff(base, xc.make_diff(base, tuned))
    write(result, tmp_path / "out.safetensors", rules=rule)
    assert_same(load_file(tmp_path / "out.safetensors")["0.weight"], expected(array(tuned[0].weight).T))
    assert "in the diff's paddle layout" in str(write(result, tmp_path / "out.pdparams", rules=rule))


def test_square_arrays_are_not_added_after_the_other_frameworks_diff(torch, paddle):
    base = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    diff = xc.make_diff(base, paddle.nn.Sequential(paddle.nn.Linear(4, 4, bias_attr=False)))
    with pytest.raises(xc.LayoutError, match="square"):
        xc.apply_diff(base, diff, {"0.weight": np.eye(4, k=1, dtype="float32")})
