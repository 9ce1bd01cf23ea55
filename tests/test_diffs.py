"""Diffs, chains and LoRA."""

import copy
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import DTYPES, array, assert_same, cli, noise, snapshot, values
from test_reshard import meta_folder
from tiny_models import transformers_model


def test_load_diff_checkpoint_adds_sets_and_reports(fw):
    model = fw.randomized(fw.holder(a=fw.linear(4, 4), b=fw.linear(4, 4)))
    before, weight = snapshot(model), model.a.weight
    deltas = {"a.weight": values((4, 4)), "b.bias": values((4,)), "stray": values((1,))}
    diff, existing = {key: fw.tensor(value) for key, value in deltas.items()}, {"a.weight", "a.bias", "stray"}
    assert xc.load_diff_checkpoint(model, diff, existing) == (["a.bias", "b.weight"], ["stray"])
    assert_same(
        snapshot(model), {**before, "a.weight": before["a.weight"] + deltas["a.weight"], "b.bias": deltas["b.bias"]}
    )
    assert model.a.weight is weight and existing == {"a.weight", "a.bias", "stray"}
    assert_same(diff, deltas)


def buffers(fw, **arrays):
    model = fw.holder()
    for name, value in arrays.items():
        model.register_buffer(name, fw.tensor(value))
    return model


def test_every_kind_of_tensor_from_either_framework(fw, other):
    half, small = values((300,), "bfloat16"), values((300,), seed=1) / 100
    model = buffers(fw, low=half, count=np.array([2**60]), mask=np.array([True, False]))
    diff = {"low": small, "count": np.array([1], "float16"), "mask": np.array([False, True])}
    xc.load_diff_checkpoint(model, {key: other.tensor(value) for key, value in diff.items()}, diff)
    assert_same(
        snapshot(model),
        {"low": (half.astype("f") + small).astype(half.dtype), "count": np.array([2**60 + 1]), "mask": diff["mask"]},
    )


@pytest.mark.parametrize("shaped_for", ["model", "source"])
def test_another_frameworks_diff_in_either_layout(fw, other, shaped_for):
    make = lambda each: each.randomized(each.nn.Sequential(each.linear(4, 4), each.linear(4, 6, bias=False)))  # noqa: E731
    owner = fw if shaped_for == "model" else other
    model, delta = make(fw), make(owner)
    expected = fw.out_in(model[0].weight) + owner.out_in(delta[0].weight)
    xc.load_diff_checkpoint(
        model, {key: other.tensor(value) for key, value in snapshot(delta).items()}, model.state_dict()
    )
    assert_same(fw.out_in(model[0].weight), expected)


def test_ties_attached_rules_and_checking_first(fw):
    model = fw.randomized(fw.holder(a=fw.linear(4, 4), b=fw.linear(4, 4), k=fw.linear(4, 4, bias=False)))
    model.b.bias = model.a.bias
    xc.attach(model, [xc.Fuse(["b.weight", "k.weight"], "kb", dim=1), xc.Transpose("kb")])
    before = snapshot(model)
    diff = {key: values(value.shape) for key, value in before.items()}
    with pytest.raises(xc.DiffError, match=r"'kb' is \[8, 4\] in the base, but \[4, 8\]"):
        xc.load_diff_checkpoint(model, {**diff, "kb": diff["kb"].T}, before, layout="same")
    assert_same(snapshot(model), before)
    assert xc.load_diff_checkpoint(model, diff, before).ok
    assert_same(snapshot(model), {key: before[key] + diff[key] for key in before})


def test_adding_needs_no_copy_of_a_tensor(other):
    model, diff = buffers(other, w=np.ones((4096, 4096), "f")), {"w": np.ones((4096, 4096), "float16")}
    tracemalloc.start()
    xc.load_diff_checkpoint(model, diff, ["w"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 << 20 and (array(model.w) == 2).all()


def test_an_exact_diff_restores_every_bit(tmp_path):
    base = {dtype: noise((5, 7), dtype) for dtype in DTYPES[:-1]} | {
        "same": noise((3,)),
        "gone": noise((2,)),
        "grown": noise((5, 2)),
        "cast": noise((2,)),
    }
    tuned = {dtype: noise((5, 7), dtype, 1) for dtype in DTYPES[:-1]} | {
        "same": noise((3,)),
        "grown": noise((6, 2)),
        "cast": noise((2,), "float16"),
        "new": noise(()),
    }
    xc.save(base, tmp_path / "base.pt")
    xc.save({**tuned, "epoch": 3}, tmp_path / "tuned.pt")
    paths = [tmp_path / name for name in ("base.pt", "tuned.pt", "diff.safetensors", "out.pt")]
    assert cli("diff", *paths[:3]).exit_code == cli("apply", paths[0], *paths[2:]).exit_code == 0
    assert_same(xc.open(paths[3]), tuned)
    assert xc.open(paths[3]).extras == {"epoch": 3}
    stored = load_file(paths[2])
    assert stored["bfloat16::xor"].dtype == "int16" and not stored.keys() & {*base, *tuned, "same::xor"}
    with pytest.raises(xc.OutputError, match="goes in a .safetensors"):
        xc.save(xc.make_diff(base, tuned), tmp_path / "diff.pt")


def test_an_additive_diff_counts_what_it_loses(tmp_path):
    base, tuned = ({"w": values((4000,), "float16", seed), "n": np.array(seed)} for seed in (0, 1))
    report = xc.save(xc.make_diff(base, tuned, mode="add"), tmp_path / "diff.safetensors")
    by_another_tool = {key: base[key] + delta for key, delta in load_file(tmp_path / "diff.safetensors").items()}
    lost = np.count_nonzero(by_another_tool["w"] != tuned["w"])
    assert lost and f"not restore {lost:,} values" in str(report)
    assert_same(xc.apply_diff(base, tmp_path / "diff.safetensors"), by_another_tool)


@pytest.mark.parametrize("mode", ["exact", "add"])
def test_the_wrong_base_and_a_second_application_are_told_apart(fw, tmp_path, mode):
    base, tuned, model = fw.net(), fw.net(), fw.net()
    xc.load(tuned[1], base[1])
    diff = xc.save(xc.make_diff(base, tuned, mode=mode), tmp_path / "diff.safetensors").path
    before = snapshot(model)
    frozen_differs = {**base.state_dict(), "1.bias": model[1].bias}
    for chain, words in (
        ([model, diff], "not the base"),
        ([frozen_differs, diff], "not the base.*'1.bias'"),
        ([base, diff, diff], "already been applied"),
        ([diff, base], "is a diff"),
        (diff, "is a diff"),
    ):
        with pytest.raises(xc.DiffError, match=words):
            xc.load(model, chain)
    assert_same(snapshot(model), before)


def test_other_tools_deltas_and_a_grown_vocabulary(tmp_path):
    base, delta = {"words": values((5, 2)), "b": values((2,))}, {"words": values((6, 2), seed=1), "new": values((1,))}
    save_file(delta, tmp_path / "delta.safetensors")
    with pytest.raises(xc.DiffError, match="grow=True"):
        xc.apply_diff(base, tmp_path / "delta.safetensors")
    grown = xc.apply_diff(base, tmp_path / "delta.safetensors", grow=True)
    assert_same(grown, {**base, **delta, "words": np.pad(base["words"], ((0, 1), (0, 0))) + delta["words"]})
    assert_same(xc.open([base, tmp_path / "delta.safetensors"]), {**base, **delta})
    with pytest.raises(xc.DiffError, match="no key in common"):
        xc.apply_diff(base, {"x": values((1,))})


def test_a_chain_reports_the_keys_of_all_its_links(fw):
    model = buffers(fw, a=values((2,)), b=values((2,)), c=values((2,)))
    base, override = {"a": values((2,), seed=1), "x": values((1,))}, {"a": values((2,), seed=2), "y": values((1,))}
    tuned = {**base, **override, "a": values((2,), seed=3), "b": values((2,), seed=4)}
    result = xc.load(model, [base, override, xc.make_diff([base, override], tuned)], strict=False)
    assert result == (["c"], ["x", "y"])
    assert_same(snapshot(model), {"a": tuned["a"], "b": tuned["b"], "c": values((2,))})


def test_an_accessory_diff_on_a_meta_base_of_other_ranks(torch, tmp_path):
    base = meta_folder(torch, tmp_path / "two", 1)
    xc.reshard(tmp_path / "two", tmp_path / "base", 4)
    wrap = lambda state: {"model": {f"llma.{key}": value.half() for key, value in state.items()}}  # noqa: E731
    delta = meta_folder(torch, tmp_path / "diff", 1, "consolidated.{:02}-of-02.model-diff.pth", wrap, seed=50)
    expected = {f"llma.{key}": base[key] + delta[key].half() for key in base}
    assert_same(xc.open([tmp_path / "base", tmp_path / "diff"]), expected)
    with pytest.raises(xc.DiffError, match="is a diff"):
        xc.convert(tmp_path / "diff", tmp_path / "a.pt")


def paddle_llama_for(model):
    from paddle_llama import Llama

    return Llama({**model.config.to_dict(), "rope_theta": 10000.0})


TOKENS = np.array([[3, 1, 4, 1, 5, 9, 2, 6]])


def test_a_really_fine_tuned_model_comes_back_into_both_frameworks(torch, paddle, tmp_path):
    base = transformers_model("llama", tie_word_embeddings=True)
    tuned, tokens = copy.deepcopy(base), torch.tensor(TOKENS)
    optimizer = torch.optim.AdamW(tuned.model.layers.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        tuned(tokens, labels=tokens).loss.backward()
        optimizer.step()
    for name, model in (("base", base), ("tuned", tuned)):
        model.save_pretrained(tmp_path / name)
    diff = xc.save(xc.make_diff(tmp_path / "base", tmp_path / "tuned"), tmp_path / "diff.safetensors").path
    in_torch, in_paddle, in_place = (
        transformers_model("llama", 1, tie_word_embeddings=True),
        paddle_llama_for(base),
        paddle_llama_for(base),
    )
    xc.load(in_place, tmp_path / "base")
    for model, first in (
        (in_torch, tmp_path / "base"),
        (in_paddle, tmp_path / "base"),
        (in_place, in_place),
        (base, base),
    ):
        xc.load(model, [first, diff])
        for key, value in snapshot(model).items():
            expected = array(tuned.state_dict()[key])
            assert_same(value, expected.T if "proj" in key and isinstance(model, paddle.nn.Layer) else expected)


def test_links_may_be_wrapped_differently(fw):
    base, tuned, model = fw.net(), fw.net(), fw.net()
    override = {"3.bias": tuned[3].bias}
    for chain in (
        [{"model": base.state_dict(), "epoch": 1}, override],
        [base, {"model": override}],
        [{"model": base.state_dict()}, {"state_dict": override}],
        [{"model": base.state_dict()}, xc.make_diff(base, {**base.state_dict(), **override})],
    ):
        xc.load(fw.randomized(model), chain)
        assert_same(snapshot(model), {**snapshot(base), **override})
    with pytest.raises(xc.MismatchError, match="has none there"):
        xc.load(model, [{f"net.{key}": value for key, value in base.state_dict().items()}, override])


def test_a_whole_model_given_as_a_delta_is_remarked_on(tmp_path):
    state = {"w": values((4, 4))}
    assert "may be a whole model" in str(xc.save(xc.apply_diff(state, {"w": state["w"] * 1.01}), tmp_path / "a.pt"))
    assert not xc.save(xc.apply_diff(state, {"w": state["w"] * 0.01}), tmp_path / "b.pt").notes


@pytest.mark.parametrize("link", ["exact", "add", "foreign", "override"])
@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.pdparams"])
def test_a_tied_key_that_a_link_leaves_out_follows_its_twin(tmp_path, link, name):
    old, new = values((4, 4)).round(), values((4, 4), seed=1).round()
    roles = {"embed.weight": "keep", "head.weight": "linear_out_in"}
    xc.convert({"embed.weight": old, "head.weight": old}, tmp_path / name, layout="torch", roles=roles)
    if link in ("exact", "add"):
        result = xc.open([tmp_path / name, xc.make_diff({"embed.weight": old}, {"embed.weight": new}, mode=link)])
    elif link == "foreign":
        result = xc.apply_diff(tmp_path / name, {"embed.weight": new - old})
    else:
        result = xc.open([tmp_path / name, {"embed.weight": new}])
    expected = {"embed.weight": new, "head.weight": new.T if name == "a.pdparams" else new}
    assert xc.compare(result, expected, tolerance=0).ok


def test_load_diff_checkpoint_follows_the_record_of_our_additive_diff(fw):
    base, stranger = fw.net(), fw.net()
    tuned = {key: np.asarray(value + 1) for key, value in snapshot(base).items()} | {"3.bias": values((6,), "float64")}
    diff = xc.make_diff(base, tuned, mode="add")
    with pytest.raises(xc.DiffError, match="is not the base"):
        xc.load_diff_checkpoint(stranger, diff, tuned)
    assert xc.load_diff_checkpoint(base, diff, tuned).ok
    assert xc.compare(snapshot(base), tuned, tolerance=1e-6).ok


def test_a_change_of_shape_warns_of_the_bases_config(tmp_path):
    xc.save({"w": values((4, 2))}, tmp_path / "base")
    result = xc.apply_diff(tmp_path / "base", {"w": values((6, 2))}, grow=True)
    assert "config and tokenizer may not fit" in str(xc.save(result, tmp_path / "out"))


def test_compare_tells_large_integers_apart():
    a, b = ({"x": np.array([2**60 + n], "int64")} for n in (0, 1))
    assert not xc.compare(a, b, tolerance=0).ok and xc.compare(a, b, tolerance=1).ok


def test_a_diff_after_a_rounded_additive_one_names_that_cause():
    first, second, third = ({"w": np.array([value], "float32")} for value in (1.0, 1e-9, 2.0))
    with pytest.raises(xc.DiffError, match="up to rounding"):
        xc.apply_diff(first, xc.make_diff(first, second, mode="add"), xc.make_diff(second, third, mode="add"))
    assert xc.apply_diff(first, xc.make_diff(first, second), xc.make_diff(second, third))["w"].numpy() == 2
