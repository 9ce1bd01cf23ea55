"""Rules on live tensors and on files, their inverses, and their TOML form."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from safetensors.numpy import save_file

import xframe_ckpt as xc
from kit import SAMPLES, Framework, array, assert_close, assert_same, cli, noise, snapshot, values
from xframe_ckpt.tensors.lookup import backend_of

W = values((4, 6))


def renamed(rule, *keys):
    return list(xc.Rules([rule]).apply(dict.fromkeys(keys, W)))


def test_patterns():
    assert renamed(xc.Rename("a.*", "b.*"), "a.x.y", "xa.y") == ["b.x.y", "xa.y"]
    assert renamed(xc.Rename("{l}.{p}", "{p}_{l}"), "a.b", "a.b.c") == ["b_a", "a.b.c"]
    assert renamed(xc.Rename("{path*}.gamma", "{path}.weight"), "a.b.gamma", "gamma") == ["a.b.weight", "gamma"]
    assert renamed(xc.Rename("stages.{n}.*", "layer{n+1}.*"), "stages.9.w") == ["layer10.w"]
    assert renamed(xc.Rename("layer{n+1}", "stages.{n}"), "layer1", "layer0", "layerx") == [
        "stages.0",
        "layer0",
        "layerx",
    ]
    assert renamed(xc.Rename("l.{n}", "l.{n+1}"), "l.0", "l.1") == ["l.1", "l.2"]
    assert renamed(xc.Rename(r"a\*[0]+", "b"), "a*[0]+", "ax[0]+") == ["b", "ax[0]+"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: xc.Rename("a.{n}", "b.{m}"), "does not capture"),
        (lambda: xc.Rename(r"a\d{1,2}", "b"), "not regular expressions"),
        (lambda: xc.Permute("a", [0, 0]), "each axis once"),
        (lambda: xc.Fuse("ab", "c"), "list of two or more"),
        (lambda: xc.Split("a", ["b", "c"], sizes=[1]), "2 parts, but 1 sizes"),
        (lambda: xc.Cast("a", "flaot16"), "Did you mean 'float16'"),
        (lambda: xc.Rules({"a": "b"}), "Expected rules"),
        (lambda: renamed(xc.Rename("fc.wieght", "x"), "fc.weight"), "matches no key.*Did you mean 'fc.weight'"),
        (lambda: renamed(xc.Rename("gamma", "weight"), "gamma", "weight"), "would both be 'weight'"),
        (lambda: renamed(xc.Rename("*.a", "a"), "x.a", "y.a"), "would both be 'a'"),
        (lambda: renamed(xc.Fuse(["{n}.a", "{n}.b"], "{n}.c", dim=0), "0.a", "0.b", "1.b"), "no '1.a'"),
        (lambda: renamed(xc.Split("a", ["b", "c"], dim=0), "a"), "never assumed"),
        (lambda: renamed(xc.Split("a", ["b", "c"], dim=0, sizes=[1, 1]), "a"), "add up to 2"),
        (lambda: renamed(xc.Reshape("a", [5, -1]), "a"), "cannot become"),
        (lambda: xc.Rules([xc.Transpose("*")]).apply({"b": values((3,))}), "not a matrix"),
        (lambda: xc.Rules([xc.Drop("a")]).inverse(like={"a": W}), "no inverse"),
        (lambda: xc.Rules([xc.Fuse(["a", "b"], "c")]).inverse(), "without sizes"),
        (lambda: xc.Rules([xc.Reshape("a", [-1])]).inverse(), "without from_shape"),
        (lambda: xc.Rules([xc.Cast("a", "float16")]).inverse(), "without from_dtype"),
        (lambda: xc.Rules([xc.Rename("*.a", "a")]).inverse(), "captures"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(xc.RuleError, match=words):
        make()


def test_an_optional_rule_may_match_nothing():
    assert renamed(xc.Drop("absent", optional=True), "a") == ["a"]


def test_each_rule_on_each_backend(maker):
    arrays = {name: values((4, 6), seed=index) for index, name in enumerate("abcdefghij")} | {"ids": np.arange(3)}
    state = {key: maker.tensor(value) for key, value in arrays.items()} | {"epoch": 3}
    rules = [
        xc.Transpose("a", to="a.t"),
        xc.Reshape("b", (2, -1, 3)),
        xc.Permute("b", (2, 0, 1)),
        xc.Cast("c*", "float16"),
        xc.Drop("d"),
        xc.Tie("e", "e2"),
        xc.Fuse(["g", "f"], "gf", dim=1),
        xc.Split("h", ["h1", "h2"], dim=-2, sizes=[1, 3]),
        xc.Split("i", ["i1", "i2"], dim=1, sizes="equal"),
        xc.Cast("i*", "float64"),
    ]
    result = xc.Rules(rules).apply(state)
    assert result.pop("epoch") == 3 and list(state) == [*arrays, "epoch"]
    expected = {
        "a.t": arrays["a"].T,
        "b": arrays["b"].reshape(2, 4, 3).transpose(2, 0, 1),
        "c": arrays["c"].astype("f2"),
    }
    expected |= {"e": arrays["e"], "e2": arrays["e"], "gf": np.hstack([arrays["g"], arrays["f"]])}
    expected |= {"h1": arrays["h"][:1], "h2": arrays["h"][1:], "i1": arrays["i"][:, :3].astype("f8")}
    expected |= {"i2": arrays["i"][:, 3:].astype("f8"), "j": arrays["j"], "ids": arrays["ids"]}
    assert list(result) == list(expected)
    assert_same(result, expected)
    assert result["j"] is state["j"] and result["e2"] is state["e"]
    assert {(backend_of(t).name, backend_of(t).device(t)) for t in result.values()} == {(maker.name, maker.device)}


def random_rule(draw, state, number):
    """A rule that applies to `state`, in which every layer has the same leaves."""
    leaves = sorted({key.rpartition(".")[2] for key in state})
    leaf, new = draw(st.sampled_from(leaves)), f"*.n{number}"
    key, tensor = f"*.{leaf}", state[next(key for key in state if key.endswith(f".{leaf}"))]
    shape, axis = tensor.shape, draw(st.integers(0, tensor.ndim - 1))
    options = [
        xc.Rename(key, new),
        xc.Rename("l.{n}.*", "l.{n+1}.*"),
        xc.Permute(key, draw(st.permutations(range(tensor.ndim)))),
        xc.Reshape(key, draw(st.sampled_from([(-1,), (-1, shape[0]), (1, shape[-1], -1)]))),
        xc.Tie(key, new),
    ]
    options += [xc.Transpose(key, to=draw(st.sampled_from([None, new])))] if tensor.ndim == 2 else []
    options += [xc.Cast(key, "int64")] if tensor.dtype == "int32" else []
    options += [xc.Split(key, [new, new + "b"], dim=axis, sizes=[1, shape[axis] - 1])] if shape[axis] > 1 else []
    options += [xc.Rotary(key, heads=1, to="halves", dim=axis)] if shape[axis] % 2 == 0 else []
    for other_leaf in leaves:
        twin = state[next(key for key in state if key.endswith(f".{other_leaf}"))]
        rest = [np.delete(each.shape, axis).tolist() for each in (twin, tensor) if each.ndim == tensor.ndim]
        if other_leaf != leaf and twin.dtype == tensor.dtype and rest == [rest[0]] * 2:
            options += [xc.Fuse([key, f"*.{other_leaf}"], new, dim=axis)] * 2
    return draw(st.sampled_from(options))


@settings(max_examples=40)
@given(data=st.data())
@pytest.mark.slow
def test_rules_then_their_inverse_restore_every_bit(maker, tmp_path, data):
    dtype = data.draw(st.sampled_from(["int32", "bfloat16", "float8_e5m2", "float32"]))
    shapes = {"q": (8, 8), "k": (4, 8), "v": (4, 8), "conv": (2, 3, 4)}
    arrays = {
        f"l.{n}.{leaf}": noise(shape, dtype, 10 * n + i)
        for n in (0, 1)
        for i, (leaf, shape) in enumerate(shapes.items())
    }
    rules, planned = [], xc.open(arrays)
    for number in range(data.draw(st.integers(1, 6))):
        rules.append(random_rule(data.draw, planned, number))
        planned = xc.Rules(rules[-1]).apply(planned)
    state = {key: maker.tensor(value) for key, value in arrays.items()}
    xc.Rules(rules).inverse(like=state).write(tmp_path / "back.toml")
    assert_same(xc.Rules.read(tmp_path / "back.toml").apply(xc.Rules(rules).apply(state)), arrays)


def test_an_inverse_takes_each_layers_own_sizes_and_spares_bystanders():
    state = {"0.a": values((1,)), "0.b": values((3,)), "1.a": values((3,)), "1.b": values((1,)), "2.c": values((4,))}
    rules = xc.Rules([xc.Fuse(["{n}.a", "{n}.b"], "{n}.c")])
    assert_same(rules.inverse(like=state).apply(rules.apply(state)), state)


@pytest.mark.parametrize("sizes", [None, [4, 2, 2]])
def test_a_fused_file_into_an_unfused_model(fw, other, tmp_path, sizes):
    source = other.randomized(other.holder(qkv=other.linear(4, 8), out=other.linear(4, 4)))
    model = fw.holder(q=fw.linear(4, 4), k=fw.linear(4, 2), v=fw.linear(4, 2), out=fw.linear(4, 4))
    path, before = other.save(source.state_dict(), tmp_path / f"a{other.suffix}"), snapshot(model)
    with pytest.raises(xc.MismatchError, match="qkv.weight"):
        xc.load(model, path)
    assert_same(snapshot(model), before)
    xc.load(model, path, rules=xc.Split("qkv.weight", ["q.weight", "k.weight", "v.weight"], sizes=sizes))
    parts = [fw.run(layer, W[:, :4]) for layer in (model.q, model.k, model.v)]
    assert_close(np.hstack(parts), other.run(source.qkv, W[:, :4]))


def test_a_bias_with_a_rule_of_its_own_does_not_follow():
    state = {f"{name}.{leaf}": values(shape) for name in "ab" for leaf, shape in (("weight", (2, 3)), ("bias", (2,)))}
    fuse = xc.Fuse(["a.weight", "b.weight"], "c.weight")
    assert list(xc.Rules([fuse]).apply(state)) == ["c.weight", "c.bias"]
    assert list(xc.Rules([fuse, xc.Fuse(["a.bias", "b.bias"], "d")]).apply(state)) == ["c.weight", "d"]


def test_the_layout_step_skips_what_a_rule_transposed(torch, paddle):
    source, model = torch.nn.Linear(4, 4), paddle.nn.Linear(4, 4)
    xc.load(model, source, rules=[xc.Transpose("weight")])
    assert_same(model.weight, source.weight.T)


def test_rules_keep_nested_structure():
    result = xc.Rules([xc.Rename("model/a", "model/b"), xc.Drop("list/0")]).apply(
        {"model": {"a": W}, "list": [W, W], "n": 1}
    )
    assert result == {"model": {"b": W}, "list": [None, W], "n": 1}


def test_rule_files_on_the_command_line(tmp_path):
    rules = xc.Rules([xc.Rename("zfc.*", "first.*"), xc.Fuse(["bn.weight", "bn.bias"], "bn.both", sizes=[4, 4])])
    rules.write(tmp_path / "my rules é.toml")
    assert xc.Rules.read(tmp_path / "my rules é.toml") == rules
    source, options = SAMPLES / "torch/model.pt", ["--rules", tmp_path / "my rules é.toml"]
    assert cli("convert", source, tmp_path / "a.pt", *options).exit_code == 0
    assert cli("convert", tmp_path / "a.pt", tmp_path / "b.pt", *options, "--reverse").exit_code == 0
    assert "bn.both" in xc.open(tmp_path / "a.pt") and xc.compare(source, tmp_path / "b.pt").ok
    assert (
        cli(
            "convert", source, tmp_path / "c.pt", "--drop", "bn.*", "--drop", "*.bias", "--rename", "{n}fc.*=*.{n}"
        ).exit_code
        == 0
    )
    assert list(xc.open(tmp_path / "c.pt")) == ["weight.z", "weight.a"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            'version = 1\n\n[[rule]]\nop = "drop"\nkey = "a"\n[[rule]]\nop = "renam"',
            "line 6, rule 2.*Did you mean 'rename'",
        ),
        ('version = 1\n[[rule]]\nop = "rename"\nold = "a"\nnwe = "b"', "line 2.*Did you mean 'new'"),
        ('version = 1\n[[rule]]\nop = "rename"\nold = "a"', "rename needs new"),
        ('version = 1\n[[rule]]\nop = "rename"\nold = "a"\nnew = ["b", "c"]', "must be a string"),
        ('version = 1\n[[rule]]\nop = "permute"\nkey = "a"\naxes = 3', "list of whole numbers"),
        ('version = 1\n[[rules]]\nop = "drop"', "Did you mean 'rule'"),
        ('version = 1\n[rule]\nop = "drop"', "double brackets"),
        ("version = 1\n[[rule]]\nop = drop", "not valid TOML.*line 3"),
        ("version = 2", "Upgrade"),
        ("", "version = 1"),
    ],
)
def test_a_mistake_in_a_rule_file_is_placed(tmp_path, text, words):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(xc.RuleError, match=words):
        xc.Rules.read(tmp_path / "r.toml")


def test_text_files_as_windows_saves_them(tmp_path):
    folder = tmp_path / "模型 folder"
    folder.mkdir()
    save_file({"é.weight": W}, folder / "part é.safetensors")
    texts = {
        "r.toml": 'version = 1\n[[rule]]\nop = "rename"\nold = "é.*"\nnew = "权重.*"\n',
        "config.json": '{\n"model_type": "é"\n}\n',
        "model.safetensors.index.json": '{"weight_map":\n{"é.weight": "part é.safetensors"}}\n',
    }
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    xc.save(folder, tmp_path / "a.pt", rules=folder / "r.toml")
    assert_same(xc.open(tmp_path / "a.pt"), {"权重.weight": W})


def test_a_reshape_does_not_hide_a_needed_transpose(torch, paddle):
    source, conv = paddle.nn.Linear(4, 4), torch.nn.Conv1d(4, 4, 1)
    reshape = xc.Reshape("weight", [4, 4, 1])
    with pytest.raises(xc.LayoutError, match="Transpose rule before the Reshape"):
        xc.load(conv, source, rules=[reshape])
    xc.load(conv, source, rules=[xc.Transpose("weight"), reshape])
    assert_close(conv(torch.tensor(W[:, :4, None]))[..., 0], source(paddle.to_tensor(W[:, :4])))
    twin = torch.nn.Linear(4, 4)
    for model in (source, twin):
        xc.attach(model, [reshape])
    for state in (source, source.state_dict()):
        with pytest.raises(xc.LayoutError, match="Transpose rule"):
            xc.load(twin, state)
    assert xc.load(source, source.state_dict()).ok


def test_an_embedding_tied_into_a_linear_head(fw, other):
    source = other.holder(words=other.nn.Embedding(4, 4))
    model = fw.holder(words=fw.nn.Embedding(4, 4), head=fw.linear(4, 4, bias=False))
    for state in (source, source.state_dict()):
        xc.load(fw.randomized(model), state, rules=[xc.Tie("words.weight", "head.weight")])
        assert_same(fw.out_in(model.head.weight), source.words.weight)


ROTARY = xc.Rotary("q.weight", heads=1, to="halves", dim="out")


@pytest.mark.parametrize(
    "rules",
    [
        [xc.Rename("wq.weight", "q.weight"), xc.Rename("wq.bias", "q.bias"), ROTARY],
        [xc.Rename("wq.*", "q.*"), ROTARY, xc.Cast("*.bias", "float32")],
        [xc.Rename("wq.*", "q.*"), ROTARY, xc.Rotary("q.bias", heads=1, to="halves")],
        [
            xc.Rename("wq.*", "q.*"),
            ROTARY,
            xc.Split("q.bias", ["a", "b"], sizes="equal"),
            xc.Fuse(["a", "b"], "q.bias"),
        ],
    ],
)
def test_a_bias_is_rotated_once_whatever_other_rules_name_it(torch, rules):
    state = {"wq.weight": torch.tensor(values((4, 4))), "wq.bias": torch.arange(4.0)}
    stored = xc.Rules(rules).apply(state)
    assert stored["q.bias"].tolist() == [0, 2, 1, 3]
    assert_same(xc.Rules(rules).inverse(like=state).apply(stored), state)


def test_a_bias_that_a_rename_left_behind_is_refused(torch):
    rules = xc.Rules([xc.Rename("wq.weight", "q.weight"), ROTARY, xc.Rename("wq.bias", "q.bias")])
    with pytest.raises(xc.RuleError, match="Its bias is called 'wq.bias'"):
        rules.apply({"wq.weight": torch.ones(4, 4), "wq.bias": torch.arange(4.0)})


FOLD = xc.FoldWeightNorm("*.weight")


def weight_normed(fw, kind, dim, parametrized=False):
    """A layer with weight norm, the same without, and an input. All of a weight's axes have one length."""
    name, arguments, shape = {
        "linear": ("Linear", (3, 3), (2, 3)),
        "conv": ("Conv1d" if fw.is_torch else "Conv1D", (3, 3, 3), (2, 3, 5)),
        "transposed": ("ConvTranspose1d" if fw.is_torch else "Conv1DTranspose", (3, 3, 3), (2, 3, 5)),
    }[kind]
    layer, plain = (getattr(fw.nn, name)(*arguments) for _ in range(2))
    utilities = fw.nn.utils.parametrizations if parametrized else fw.nn.utils
    normed = fw.randomized(fw.holder(layer=utilities.weight_norm(layer, dim=dim)))
    return normed, fw.holder(layer=plain), values(shape)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    ("kind", "dim"), [(k, d) for k in ("linear", "conv") for d in (0, 1, None)] + [("transposed", 2)]
)
def test_a_folded_weight_norm_computes_what_the_layer_did(fw, other, tmp_path, kind, dim):
    for parametrized in {False, other.is_torch}:
        source, _, x = weight_normed(other, kind, dim, parametrized)
        path = other.save(source.state_dict(), tmp_path / f"{parametrized}{other.suffix}")
        is_open = not other.is_torch and dim is not None
        if is_open:
            with pytest.raises(xc.RuleError, match="fit axes 0 and 1.*dim"):
                xc.convert(path, tmp_path / "no.safetensors", rules=FOLD)
        for weights, rule in ((source, FOLD), (path, xc.FoldWeightNorm("*.weight", dim=dim) if is_open else FOLD)):
            _, model, _ = weight_normed(fw, kind, dim)
            assert xc.load(model, weights, rules=rule).ok
            assert_close(fw.run(model.layer, x), other.run(source.layer, x))


def test_a_fold_survives_a_change_of_layout_and_a_rule_file(torch, paddle, tmp_path):
    source, _, _ = weight_normed(Framework("torch"), "linear", 0, parametrized=True)
    xc.Rules(FOLD).write(tmp_path / "fold.toml")
    xc.convert(source, tmp_path / "a.pdparams")
    xc.convert(tmp_path / "a.pdparams", tmp_path / "b.pdparams", rules=tmp_path / "fold.toml")
    assert_close(paddle.load(str(tmp_path / "b.pdparams"))["layer.weight"], source.layer.weight.T)
    assert list(xc.open(tmp_path / "b.pdparams")) == ["layer.bias", "layer.weight"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_fold_of_many_blocks_is_torchs(torch, maker, dtype, dim):
    v = values((70, 90, 110), dtype)
    g = values([length if axis == dim else 1 for axis, length in enumerate(v.shape)], dtype)
    folded = xc.Rules(FOLD).apply({"a.weight_g": maker.tensor(g.reshape(-1)), "a.weight_v": maker.tensor(v)})
    expected = torch._weight_norm(*(torch.tensor(each.astype(float)) for each in (v, g)), dim)
    assert array(folded["a.weight"]).dtype == v.dtype
    assert_close(array(folded["a.weight"]).astype(float), expected, 1e-7 if dtype == "float32" else 4e-3)


def test_a_fold_passes_spectral_norm_by_and_keeps_zeros():
    spectral = {"s.weight_orig": W, "s.weight_u": W[:, 0], "s.weight_v": W[0]}
    folded = xc.Rules(FOLD).apply(spectral | {"a.weight_g": W[:, :1] ** 2, "a.weight_v": np.zeros_like(W)})
    assert_same(folded, spectral | {"a.weight": np.zeros_like(W)})


@pytest.mark.parametrize(
    ("rules", "state", "words"),
    [
        (FOLD, {"a.weight_v": W}, "no 'a.weight_g'"),
        (FOLD, {"a.weight_g": values((5,)), "a.weight_v": W}, "for no axis"),
        (FOLD, {"a.weight_g": values((2, 2)), "a.weight_v": W}, "for no axis"),
        (FOLD, {"a.weight_g": W[:, :1], "a.weight_v": W, "a.weight": W}, "would both be"),
        (FOLD, {"a.weight_g": W[:, :1], "a.weight_v": W.astype("int8")}, "floats"),
        (FOLD, {f"a.parametrizations.weight.{name}": W for name in ("original0", "original1", "1._u")}, "another para"),
        (xc.FoldWeightNorm("*.weight", dim=1), {"a.weight_g": W[:, :1], "a.weight_v": W}, "another axis than dim=1"),
        ([xc.Transpose("*_v"), FOLD], {"a.weight_g": W[:, :1], "a.weight_v": W[:, :4]}, "Fold first"),
    ],
)
def test_a_fold_that_could_be_wrong_is_refused(rules, state, words):
    with pytest.raises(xc.RuleError, match=words):
        xc.Rules(rules).apply(state)


def test_a_fold_needs_the_weights_name_and_has_no_inverse():
    with pytest.raises(xc.RuleError, match="must end in the weight's name"):
        xc.FoldWeightNorm("decoder.*")
    with pytest.raises(xc.RuleError, match="no inverse"):
        xc.Rules(FOLD).inverse()


def test_rotary_takes_a_head_count_from_a_config_without_a_width(tmp_path):
    state = {"wq.weight": np.arange(8.0)[:, None], "wk.weight": np.arange(4.0)[:, None]}
    xc.save(state, tmp_path / "a.safetensors")
    (tmp_path / "params.json").write_text('{"n_heads": 2, "n_kv_heads": 1}')
    xc.convert(tmp_path, tmp_path / "out" / "b.pt", layout="torch", rules=xc.Rotary("w*.weight", to="halves", dim=0))
    result = xc.open(tmp_path / "out" / "b.pt")
    assert [result[key].numpy().ravel().tolist() for key in state] == [[0, 2, 1, 3, 4, 6, 5, 7], [0, 2, 1, 3]]
