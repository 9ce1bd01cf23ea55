"""Recipes for Paddle's vision suites, against the recorded keys and outputs of the makers' own Paddle code.

`make test-ecosystem` runs that code itself. ecosystem/suites.py writes the records.
"""

import sys

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import ROOT, array, assert_close, assert_same, cli, needs_transformers, values
from suite_models import CASES, recorded, weights
from xframe_ckpt.transforms.recipes import by_layer, catalogue

pytestmark = [
    needs_transformers,
    pytest.mark.filterwarnings("ignore:PaddleClas multiplies", "ignore:transformers pads"),
]

_QUICK = ("lcnet", "hgnet_v2", "server_rec", "rt_detr")
EVERY_CASE = [pytest.param(name, marks=[pytest.mark.slow] * (name not in _QUICK)) for name in CASES]
# What only the suite's model has.
UNUSED = {
    "hgnet_v2_backbone": ("last_conv.", "fc."),
    "timm_lcnet_v2": (".dw_conv.weight", ".dw_conv.bias"),
    "mobile_det": ("head.thresh.",),
    "server_det": ("head.thresh.",),
    "mobile_rec": ("gtc",),
    "server_rec": ("gtc", "backbone.last_conv.", "backbone.fc."),
}


def used(name, state):
    return {key: value for key, value in state.items() if not any(part in key for part in UNUSED.get(name, ()))}


def assert_all_close(actual, expected, tolerance=1e-5):
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other, tolerance)


@pytest.fixture
def saved(paddle, big_tmp):
    """Writes a case's weights as its suite would, with any changes."""

    def save(name, changes=(), prefix=""):
        state = weights(recorded(name)[0], CASES[name].gain) | dict(changes)
        paddle.save({prefix + key: value for key, value in state.items()}, str(big_tmp / "suite.pdparams"))
        return big_tmp / "suite.pdparams"

    return save


def with_stock_loader(torch, model, source, recipe, folder):
    if not hasattr(model, "from_pretrained"):
        model.load_state_dict(torch.load(xc.convert(source, folder / "timm.pt", recipe=recipe).path))
        return model
    xc.convert(source, folder / "hf", to="torch", recipe=recipe)
    model, report = model.from_pretrained(folder / "hf", config=model.config, output_loading_info=True)
    assert not (report["missing_keys"] or report["mismatched_keys"] or report["unexpected_keys"])
    return model


def with_stock_writer(torch, model, folder):
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder / "own")
        return folder / "own"
    torch.save(model.state_dict(), folder / "own.pt")
    return folder / "own.pt"


@pytest.mark.parametrize("name", EVERY_CASE)
@pytest.mark.slow
def test_a_suites_file_gives_its_outputs_and_the_way_back_gives_its_weights(torch, paddle, saved, big_tmp, name):
    case, (shapes, expected), path = CASES[name], recorded(name), saved(name)
    live = case.build()
    assert xc.load(live, path, recipe=case.recipe).ok
    assert_all_close(case.run(live), expected)
    model = with_stock_loader(torch, case.build(), path, case.recipe, big_tmp)
    assert_all_close(case.run(model), expected)
    for number, source in enumerate([live, with_stock_writer(torch, model, big_tmp)]):
        back = xc.convert(source, big_tmp / f"{number}.pdparams", recipe=case.recipe).path
        assert_same(paddle.load(str(back), return_numpy=True), used(name, weights(shapes, case.gain)))


@pytest.mark.parametrize("name", ["hgnet_v2", "rt_detr"])
def test_a_state_dict_with_no_config_needs_no_roles(torch, paddle, saved, big_tmp, name):
    model = CASES[name].build()
    xc.load(model, saved(name), recipe=CASES[name].recipe)
    torch.save(model.state_dict(), big_tmp / "a.pt")
    xc.convert(big_tmp / "a.pt", big_tmp / "a.pdparams", recipe=CASES[name].recipe)
    assert_same(paddle.load(str(big_tmp / "a.pdparams")), paddle.load(str(saved(name))))


def test_every_recipe_has_a_case_and_each_file_fits_only_one():
    recipes = [recipe for recipe in catalogue.shipped() if by_layer.lists_layers(recipe.data)]
    seen = set()
    for name, case in CASES.items():
        keys = xc.open(dict.fromkeys(recorded(name)[0], np.zeros(1)))
        (recipe,) = (each for each in recipes if each.name == case.recipe and each.fits(keys, "theirs"))
        seen.add((recipe.name, recipe.data["architecture"]))
    assert len(seen) == len(recipes)


def test_a_layer_that_the_recipe_does_not_know_is_refused(saved, big_tmp):
    merged = "backbone.blocks2.0.dw_conv.reparam_conv.weight"
    with pytest.raises(xc.RuleError, match=f"mobile detector.*does not know '{merged}'"):
        xc.convert(saved("mobile_det", {merged: values((16, 1, 3, 3))}), big_tmp / "a.pt", recipe="paddleocr")
    with pytest.raises(xc.RuleError, match="knows PP-OCR.*none of them"):
        xc.convert(saved("lcnet"), big_tmp / "a.pt", recipe="paddleocr")
    assert not (big_tmp / "a.pt").exists()


def test_what_is_left_out_is_named(saved, big_tmp):
    output = cli("convert", saved("mobile_det"), big_tmp / "a.pt", "--recipe", "paddleocr").output
    assert "head.thresh.conv1.weight" in output and "only training uses" in output
    (note,) = xc.convert(big_tmp / "a.pt", big_tmp / "a.pdparams", recipe="paddleocr").notes
    assert "head.thresh" in note


def test_a_student_is_selected_from_a_distillation_file(saved):
    case = CASES["mobile_det"]
    model = case.build()
    assert xc.load(model, saved("mobile_det", prefix="Student."), recipe="paddleocr", select="Student.").ok
    assert_all_close(case.run(model), recorded("mobile_det")[1])


def test_timms_trained_head_bias_has_no_place(torch, big_tmp):
    model = CASES["timm_lcnet"].build()
    torch.nn.init.ones_(model.conv_head.bias)
    with pytest.raises(xc.RuleError, match="conv_head.bias.*not all zeros"):
        xc.convert(model, big_tmp / "a.pdparams", recipe="paddleclas-timm")


def test_the_advice_on_dropout_gives_paddleclas_logits(saved):
    """The record of "lcnet" has PaddleClas's default dropout. timm has no name for that width."""
    from tiny import import_timm

    import_timm()
    model = sys.modules["timm.models.mobilenetv3"]._gen_lcnet("lcnet_050", 0.25, num_classes=5)
    with pytest.warns(UserWarning, match="multiply classifier.weight.*0.8"):
        xc.load(model, saved("lcnet"), recipe="paddleclas-timm")
    model.classifier.weight.data *= 0.8
    assert_all_close(CASES["timm_lcnet"].run(model), recorded("lcnet")[1])


def test_only_affine_blocks_bring_the_warning_about_pooling(saved, big_tmp):
    with pytest.warns(UserWarning, match="max pool"):
        xc.convert(saved("hgnet_v2"), big_tmp / "a.pt", recipe="paddleclas")
    (note,) = xc.convert(saved("hgnet_v2_backbone"), big_tmp / "b.pt", recipe="paddleclas").notes
    assert "HGNetV2Backbone" in note


def test_a_load_without_a_recipe_names_one_for_each_library(saved):
    with pytest.raises(xc.MismatchError, match="(?s)'paddleclas'.*'paddleclas-timm'"):
        xc.load(CASES["timm_lcnet"].build(), saved("timm_lcnet"))


@pytest.fixture
def suites(paddle):
    sys.path.append(str(ROOT / "tests" / "ecosystem"))
    import suites

    return suites


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", CASES)
def test_the_records_are_true_and_depend_on_the_image(suites, name):
    (shapes, run), images = suites.with_weights(name), CASES[name].images
    assert shapes == recorded(name)[0]
    assert_all_close(suites.outputs(run, images()), recorded(name)[1])
    for one, other in zip(suites.outputs(run, images(seed=1)), recorded(name)[1]):
        assert np.abs(one - other).max() > 5e-3 * np.abs(other).max()


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:Skip loading")
def test_in_the_suites_own_model(torch, paddle, suites, big_tmp, name):
    case = CASES[name]
    model = case.build()
    state = {key: tensor for key, tensor in model.state_dict().items() if tensor.is_floating_point()}
    # `weights` takes Paddle's names and shapes.
    names = {key: key.replace("running_var", "_variance") for key in state if key != "conv_head.bias"}
    new = weights({names[key]: state[key].shape[:: -1 if state[key].ndim == 2 else 1] for key in names}, case.gain)
    for key, spelled in names.items():
        state[key].copy_(torch.tensor(new[spelled].T if state[key].ndim == 2 else new[spelled]))
    path = xc.convert(with_stock_writer(torch, model, big_tmp), big_tmp / "a.pdparams", recipe=case.recipe).path
    if name == "doclayout_v3":
        assert_all_close(suites.outputs(suites.doclayout_v3(paddle.load(str(path))), case.images()), case.run(model))
        return
    theirs, run = suites.build(name)
    missing, unexpected = theirs.set_state_dict(paddle.load(str(path)))
    assert not unexpected and not used(name, dict.fromkeys(missing))
    assert_all_close(suites.outputs(run, case.images()), case.run(model))

    theirs, run = suites.build(name)
    xc.load(theirs, model, recipe=case.recipe, strict=name not in UNUSED)
    assert_all_close(suites.outputs(run, case.images()), case.run(model))
    again = case.build()
    assert xc.load(again, theirs, recipe=case.recipe).ok
    assert_all_close(case.run(again), case.run(model))


@pytest.mark.ecosystem
@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("lcnet", "PP-LCNet_x1_0_doc_ori"),
        *((name, f"PP-OCRv5_{name}") for name in ("mobile_det", "server_det", "mobile_rec", "server_rec")),
        ("rt_detr", "PP-DocLayout_plus-L"),
        ("doclayout_v3", "PP-DocLayoutV3"),
    ],
)
def test_paddlexs_converter_gives_the_same_bits(suites, saved, big_tmp, name, published):
    theirs = suites.by_paddlex(saved(name), published)
    ours = xc.open(xc.convert(saved(name), big_tmp / "a.pt", recipe=CASES[name].recipe).path)
    if name == "rt_detr":  # which it pads for the published number of classes
        key = "model.denoising_class_embed.weight"
        theirs[key] = theirs[key][: ours[key].shape[0]]
    assert_same(*({k: array(v) for k, v in side.items() if "num_batches" not in k} for side in (ours, theirs)))
