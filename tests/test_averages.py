"""Scaled diffs, several diffs of one base, and averages."""

import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import Framework, array, assert_close, assert_same, cli, needs_transformers, snapshot, values
from on_ranks import block
from tiny_models import transformers_model


def wide(tensor):
    return tensor.astype("float32")


def test_several_scaled_diffs_are_rounded_once():
    base = {"w": values((300,), "bfloat16"), "count": np.array([10])}
    deltas = [{"w": (values((300,), seed=seed) / 300).astype("bfloat16"), "count": np.array([4])} for seed in range(9)]
    scales, total = [0.5, -1, 1, 1, 2, 1, 1, 1, 0.25], wide(base["w"])
    for delta, scale in zip(deltas, scales):
        total = total + wide(delta["w"]) * np.float32(scale)
    assert_same(xc.apply_diff(base, *deltas, scale=scales), {"w": total.astype("bfloat16"), "count": np.array([37])})


def test_a_thousand_additive_links_load(fw):
    model = fw.randomized(fw.linear(2, 2))
    base = {"weight": np.zeros((2, 2), "float32"), "bias": np.zeros(2, "float32")}
    xc.load(model, xc.apply_diff(base, *[{"bias": np.ones(2, "float32")}] * 1000), layout="same")
    assert_same(model.bias, np.float32([1000, 1000]))


def test_our_own_diffs_of_one_base_add_up_across_frameworks(fw, other):
    base, a, b = fw.randomized(block(fw)), fw.randomized(block(fw)), other.randomized(block(other))
    diffs = [xc.make_diff(base, tuned, mode="add") for tuned in (a, b)]
    xc.load(model := block(fw), xc.apply_diff(base, *diffs, scale=[0.5, 0.25]))
    start, first, second = (own.out_in(m.square.weight) for own, m in ((fw, base), (fw, a), (other, b)))
    assert_close(fw.out_in(model.square.weight), start + (first - start) / 2 + (second - start) / 4)


def test_what_does_not_add_up_is_refused():
    base, a, b = ({"w": values((4,), seed=seed), "x": values((3,))} for seed in range(3))
    diff = xc.make_diff(base, a, mode="add")
    with pytest.raises(xc.DiffError, match="already been applied"):
        xc.apply_diff(base, diff, diff)
    with pytest.raises(xc.DiffError, match="not the base"):
        xc.apply_diff(base, diff, xc.make_diff(b, base, mode="add"))
    with pytest.raises(xc.DiffError, match="both change 'w'"):
        xc.apply_diff(base, diff, xc.make_diff(base, {**b, "w": values((5,))}, mode="add"))
    with pytest.raises(xc.DiffError, match="cannot be scaled"):
        xc.apply_diff(base, xc.make_diff(base, a), scale=0.5)
    for scale in ([1, 2], float("nan"), "1", None):
        with pytest.raises(xc.DiffError, match="scale needs a finite number"):
            xc.apply_diff(base, diff, scale=scale)
    result = xc.apply_diff(base, diff, xc.make_diff(base, {"w": base["w"], "new": b["w"]}, mode="add"))
    assert_same(result, {"w": base["w"] + (a["w"] - base["w"]), "new": b["w"]})


def test_an_average_is_torchs_own(torch, tmp_path):
    fw = Framework("torch")
    models = [fw.randomized(torch.nn.Sequential(fw.linear(4, 4), torch.nn.BatchNorm1d(4))) for _ in range(3)]
    oracle = torch.optim.swa_utils.AveragedModel(models[0], use_buffers=True)
    for step, model in enumerate(models):
        oracle.update_parameters(model)
        optimizer = torch.optim.Adam(model.parameters())
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / f"{step}.pt")
    result = xc.average(sorted(tmp_path.iterdir()))
    for key, expected in oracle.module.state_dict().items():
        assert_close(result[key], expected)


def test_an_average_across_frameworks_and_formats(fw, other, tmp_path):
    a, b = fw.randomized(block(fw)), other.randomized(block(other))
    xc.save(b, path := tmp_path / ("b.pt" if other.is_torch else "b.pdparams"))
    xc.load(model := block(fw), xc.average([a, path], weights=[3, 1]))
    assert_same(fw.out_in(model.square.weight), (3 * fw.out_in(a.square.weight) + other.out_in(b.square.weight)) / 4)
    assert_same(model.words.weight, (3 * array(a.words.weight) + array(b.words.weight)) / 4)


def test_an_average_is_rounded_once_and_keeps_the_first_integers(tmp_path):
    sources = [{"w": values((500,), "float16", seed), "n": np.array([seed])} for seed in range(7)]
    paths = [tmp_path / f"{seed}.safetensors" for seed in range(7)]
    for source, path in zip(sources, paths):
        save_file(source, path)
    assert "integers are not averaged" in cli("average", *paths, tmp_path / "mean.safetensors").output
    mean = (sum(wide(source["w"]) for source in sources) / np.float32(7)).astype("float16")
    assert_same(dict(sorted(load_file(tmp_path / "mean.safetensors").items())), {"n": np.array([0]), "w": mean})


@needs_transformers
def test_a_tie_that_one_source_leaves_out_is_kept(torch, tmp_path):
    a, b = (Framework("torch").randomized(transformers_model("llama", tie_word_embeddings=True)) for _ in range(2))
    b.save_pretrained(tmp_path / "b")
    xc.convert(a, tmp_path / "a.pdparams")
    for sources in ([a, tmp_path / "b"], [tmp_path / "b", a], [tmp_path / "a.pdparams", tmp_path / "b"]):
        xc.load(model := transformers_model("llama", tie_word_embeddings=True), xc.average(sources))
        assert_same(snapshot(model), {key: (value + snapshot(b)[key]) / 2 for key, value in snapshot(a).items()})


def test_what_has_no_average_is_refused(torch, tmp_path):
    one = {"w": values((4,))}
    for sources in ([one, {**one, "x": one["w"] + 1}], [{**one, "x": one["w"] + 1}, one], [one, {"w": values((5,))}]):
        with pytest.raises(xc.MismatchError):
            xc.average(sources)
    for sources, weights in (([], None), ("a.pt", None), ([one, one], [1, -1]), ([one, one], [1])):
        with pytest.raises(xc.DiffError):
            xc.average(sources, weights=weights)
    np.savez(tmp_path / "a.npz", **snapshot(model := torch.nn.Linear(4, 4)))
    for sources in ([model, tmp_path / "a.npz"], [tmp_path / "a.npz", model]):
        with pytest.raises(xc.LayoutError, match="whether or not they need transposing"):
            xc.average(sources)


def assert_same_logits(model, expected):
    import torch

    tokens = torch.arange(1, 7)[None]
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits, atol=1e-4, rtol=1e-4)


@needs_transformers
@pytest.mark.parametrize("mode", ["compact", "exact", "add"])
@pytest.mark.parametrize(
    "change",
    [
        {"tie_word_embeddings": True},
        {"num_hidden_layers": 3},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}},
    ],
)
def test_a_diff_brings_the_tuned_config(tmp_path, mode, change):
    base, tuned = transformers_model("llama", tie_word_embeddings=False), transformers_model("llama", 1, **change)
    base.save_pretrained(tmp_path / "a")
    tuned.double().save_pretrained(tmp_path / "b")
    for number, source in enumerate((tmp_path / "b", tuned)):
        xc.save(xc.make_diff(tmp_path / "a", source, mode=mode), diff := tmp_path / f"{number}.safetensors")
        report = xc.save(xc.apply_diff(tmp_path / "a", diff), f"{tmp_path}/{number}/")
        assert_same_logits(type(base).from_pretrained(tmp_path / str(number)), tuned)
        assert next(iter(change)) in str(report.notes) and "id2label" not in str(report.notes)
        for other in (base, tmp_path / "a/model.safetensors"):
            assert next(iter(change)) in str(xc.apply_diff(other, diff).notes)


@needs_transformers
@pytest.mark.parametrize("mode", ["compact", "add"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_diffs_of_live_models_apply_to_the_saved_folder(tmp_path, name, mode):
    a, b, c = (transformers_model(name, seed, tie_word_embeddings=True) for seed in range(3))
    a.save_pretrained(tmp_path / "a")
    diffs = [xc.make_diff(a, b, mode="compact"), xc.make_diff(b, c, mode=mode)]
    result = xc.apply_diff(tmp_path / "a", *diffs)
    assert set(result) == set(xc.open(tmp_path / "a"))
    xc.save(result, f"{tmp_path}/out/")
    assert_same_logits(type(a).from_pretrained(tmp_path / "out"), c)


@needs_transformers
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_tied_live_model_goes_with_folders_in_either_layout_and_order(tmp_path, name):
    a, b, mean, model = (transformers_model(name, seed, tie_word_embeddings=True) for seed in range(4))
    mean.load_state_dict({key: (value + b.state_dict()[key]) / 2 for key, value in a.state_dict().items()})
    a.save_pretrained(tmp_path / "a")
    b.save_pretrained(tmp_path / "b")
    xc.convert(tmp_path / "b", f"{tmp_path}/paddle/", to="paddle")
    for folder in (tmp_path / "b", tmp_path / "paddle"):
        for sources in ([a, folder], [folder, a]):
            xc.load(model, xc.average(sources))
            assert_same_logits(model, mean)
    xc.load_diff_checkpoint(a, xc.make_diff(tmp_path / "a", tmp_path / "paddle", mode="compact"), ())
    assert_same_logits(a, b)


@needs_transformers
def test_an_average_minds_the_configs():
    model = transformers_model("llama")
    with pytest.raises(xc.MismatchError, match="hidden_act"):
        xc.average([model, transformers_model("llama", hidden_act="relu")])
    (note,) = xc.average([model, transformers_model("llama", rms_norm_eps=0.1, use_cache=False)]).notes
    assert "rms_norm_eps" in note and "use_cache" not in note


def test_square_arrays_are_not_averaged_with_a_source_that_has_a_layout(fw):
    arrays = {"weight": values((4, 4)), "bias": values((4,))}
    for sources in ([fw.linear(4, 4), arrays], [arrays, fw.linear(4, 4)]):
        with pytest.raises(xc.LayoutError, match="whether or not they need transposing"):
            xc.average(sources)
    assert_same(xc.average([arrays, arrays]), arrays)


@pytest.mark.parametrize("weight", [1e-60, 1e308])
def test_only_the_ratio_of_the_weights_matters(weight):
    sources = [{"w": np.float32([value])} for value in (1, 3)]
    assert_same(xc.average(sources, weights=[weight, weight]), {"w": np.float32([2])})


def test_weights_that_only_share_paddles_generated_name_do_not_stand_in_for_each_other(tmp_path):
    """Each process starts its names at linear_0, so a file that was put together from two has that name twice."""
    first, names = {"a.weight": values((4, 4)), "b.weight": values((4, 4), seed=1)}, "StructuredToParameterName@@"
    (tmp_path / "1.pdparams").write_bytes(pickle.dumps({**first, names: dict.fromkeys(first, "linear_0.w_0")}))
    (tmp_path / "2.pdparams").write_bytes(pickle.dumps({"a.weight": values((4, 4), seed=2)}))
    for order in (("1", "2"), ("2", "1")):
        with pytest.raises(xc.MismatchError, match="'b.weight'"):
            xc.average([tmp_path / f"{name}.pdparams" for name in order])


@pytest.mark.parametrize("links", [1, 7])
def test_sums_are_rounded_once_to_the_dtype_that_is_asked_for(tmp_path, links):
    one, tiny = np.ones(2, "float16"), np.float32(2**-13)
    cases = [
        (xc.average([{"b": one}, {"b": one + np.float16(2**-10)}]), 1 + 2**-11),
        (xc.apply_diff({"b": one}, *[{"b": one * tiny.repeat(2)}] * links), 1 + links * tiny),
        (xc.apply_diff({"b": one}, *[{"b": one}] * links, scale=float(tiny)), 1 + links * tiny),
    ]
    for result, exact in cases:
        assert_same(result["b"], np.full(2, exact, "float16"))
        xc.convert(result, tmp_path / "a.npz", dtype="float32", overwrite=True)
        assert_same(np.load(tmp_path / "a.npz")["b"], np.full(2, exact, "float32"))


@pytest.mark.parametrize("job", ["average", "diff"])
def test_weights_that_attached_rules_transpose_are_summed_the_right_way_round(fw, other, job):
    def model(each):
        found = each.randomized(each.nn.Sequential(each.linear(4, 4)))
        xc.attach(found, [xc.Transpose("0.weight", to="0.kernel")])
        return found

    a, b, result, x = model(fw), model(other), model(fw), values((2, 4))
    mean = xc.average([a, b]) if job == "average" else xc.apply_diff(a, xc.make_diff(a, b, mode="add"), scale=0.5)
    assert xc.load(result, mean).ok
    assert_close(fw.run(result, x), (fw.run(a, x) + other.run(b, x)) / 2)
