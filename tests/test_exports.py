"""Paddle inference exports go back into trainable models, with no rule written by hand."""

import copy
import importlib
import shutil

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import SAMPLES, Framework, array, assert_close, assert_same, cli, snapshot, values

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGE = values((1, 3, 64, 64))


def export(model, path, shape):
    import paddle

    paddle.jit.save(model, str(path), [paddle.static.InputSpec(shape)])
    return path


def trained(model):
    """Every BatchNorm and bias gets values of its own, and the activations keep their scale."""
    for seed, (key, tensor) in enumerate(model.state_dict().items()):
        if tensor.ndim == 1:
            tensor.set_value(values(tensor.shape, seed=seed) * 0.1 + key.endswith(("weight", "_variance")))
    for layer in model.sublayers():
        layer._momentum = 0.0  # statistics that fit the data, or the output would ignore the input
    model(importlib.import_module("paddle").to_tensor(values((4, 3, 64, 64), seed=1)))
    model.eval()
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "in_timm"),
    [
        ("mobilenet_v1", ("mobilenetv1_100", {"act_layer": "relu"})),
        ("mobilenet_v2", ("mobilenetv2_100", {})),
        ("densenet121", ("densenet121", {})),
        ("resnet18", ("resnet18", {})),  # whose shortcuts are built first, and run last
        ("shufflenet_v2_x0_25", None),
        ("squeezenet1_1", None),
    ],
)
def test_paddles_vision_models(paddle, torch, big_tmp, name, in_timm):
    original, model = (trained(getattr(paddle.vision.models, name)(num_classes=10)) for _ in range(2))
    path = export(original, big_tmp / "inference", [None, 3, 64, 64])
    assert xc.load(model, path, rules=xc.match(path, model, by_order=True)).ok
    assert_same(snapshot(model), snapshot(original))
    assert xc.verify(path, model, IMAGE).ok
    if in_timm:
        port = importlib.import_module("tiny").import_timm().create_model(in_timm[0], num_classes=10, **in_timm[1])
        for source in (path, model):
            assert xc.load(Framework("torch").randomized(port), source, rules=xc.match(source, port, by_order=True)).ok
            report = xc.verify(source, port, IMAGE, tolerance=1e-4)  # float32's rounding, after 50 layers or more
            assert report.ok and "hardly depends" not in str(report), report


def odd_net(paddle):
    nn = paddle.nn

    class Net(nn.Layer):
        """Its square Linears are built in another order than they run, and one never runs."""

        def __init__(self):
            super().__init__()
            self.last, self.unused, self.first = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
            self.conv, self.norm, self.rnn = nn.Conv2D(3, 4, 1), nn.BatchNorm(4, act="relu"), nn.LSTM(4, 4)
            self.named = nn.Linear(4, 2, *(paddle.ParamAttr(paddle.utils.unique_name.generate(n)) for n in "wb"))
            self.gain = self.create_parameter([4])

        def forward(self, x):
            y = self.norm(self.conv(x)).flatten(2).transpose([0, 2, 1])
            return self.named(self.last(self.first(self.rnn(y)[0]) * self.gain))

    return Framework("paddle").randomized(Net())


def test_the_same_code_gives_the_same_layers_and_a_pruned_one_is_named(paddle, tmp_path):
    original, model = odd_net(paddle), odd_net(paddle)
    path = export(original, tmp_path / "net", [1, 3, 4, 4])
    with pytest.raises(xc.MismatchError, match="by_order=True"):
        xc.match(path, model)
    rules = xc.match(path, model, by_order=True)
    is_pruned = not paddle.__version__.startswith("3.0.")  # which exports unused weights too
    assert ["nothing for 'unused.*'" in question for question in rules.questions] == [True] * is_pruned
    missing = xc.load(model, path, rules=list(rules), strict=False).missing_keys
    assert missing == ["unused.weight", "unused.bias"] * is_pruned
    assert_same(*({k: v for k, v in snapshot(each).items() if "unused" not in k} for each in (model, original)))


def test_a_folded_batch_norm_is_named(paddle, fw, tmp_path):
    path = export(paddle.nn.Sequential(paddle.nn.Conv2D(3, 4, 1)), tmp_path / "net", [1, 3, 4, 4])
    conv = fw.nn.Conv2d(3, 4, 1, bias=False) if fw.is_torch else fw.nn.Conv2D(3, 4, 1, bias_attr=False)
    questions = " ".join(xc.match(path, fw.holder(conv=conv, bn=fw.batch_norm(4)), by_order=True).questions)
    assert "nothing for 'bn.*'" in questions and "no place for 'conv.bias'" in questions


def test_two_orders_that_both_fit_are_a_question(paddle, torch, tmp_path):
    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.b, self.a = paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4)

        def forward(self, x):
            return self.b(self.a(x))

    port = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    with pytest.raises(xc.MismatchError, match="several orders"):
        xc.match(export(Net(), tmp_path / "net", [1, 4]), port, by_order=True)


def test_paddle_2s_export_without_its_info(fw, tmp_path):
    """tests/samples/paddle262/convnet is this network, whose parameters all have names of their own."""
    for suffix in (".pdmodel", ".pdiparams"):
        shutil.copy(SAMPLES / f"paddle262/convnet/inference{suffix}", tmp_path)
    nn, two_d = fw.nn, "2d" if fw.is_torch else "2D"
    layers = [getattr(nn, f"Conv{two_d}")(3, 4, 1), getattr(nn, f"BatchNorm{two_d}")(4), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, fw.linear(4, 4), nn.LayerNorm(4), fw.linear(4, 4))
    assert xc.load(model, tmp_path / "inference", rules=xc.match(tmp_path, model, by_order=True)).ok
    model.eval()
    run = np.load(SAMPLES / "paddle262/convnet/run.npz")
    assert_close(fw.run(model, run["input"]), run["output"])
    if not fw.is_torch:
        assert xc.verify(tmp_path / "inference.pdmodel", model, run["input"]).ok


@pytest.mark.parametrize("fault", ["noise", "transposed"])
def test_an_export_with_a_saturated_softmax_cannot_fool_verify(paddle, tmp_path, fault):
    model = paddle.nn.Sequential(paddle.nn.Linear(8, 8), paddle.nn.Linear(8, 2), paddle.nn.Softmax())
    model[1].bias.set_value(np.array([90, -90], "float32"))
    path = export(model, tmp_path / "net", [None, 8]).with_suffix(".json")
    assert xc.verify(path, model, values((2, 8), "float64")).ok
    model[0].weight.set_value(array(model[0].weight).T.copy() if fault == "transposed" else values((8, 8)))
    assert xc.verify(model, path, values((2, 8))).layer == "0"


def test_a_paddle_model_and_a_prefix_path(paddle, tmp_path):
    fw = Framework("paddle")
    saved, wrapped = fw.net(), paddle.Model(fw.net())
    paddle.Model(saved).save(str(tmp_path / "best_accuracy"))
    assert xc.load(wrapped, tmp_path / "best_accuracy").ok
    assert_same(xc.open(wrapped), snapshot(saved))
    assert xc.verify(wrapped, saved, np.arange(4)).ok
    xc.attach(wrapped, xc.Rename("0.weight", "table"))
    assert "table" in wrapped.network.state_dict()


def test_inspect_groups_layers_whose_sizes_differ(tmp_path):
    state = {f"blocks{n}.conv2d_{m}.weight": values((n + 1, m + 1, 3, 3)) for n in range(9) for m in range(9)}
    xc.save(state, tmp_path / "a.pdparams")
    shown = cli("inspect", tmp_path / "a").stdout
    assert "blocks*.conv2d_*.weight (x81)" in shown and "[1..9, 1..9, 3, 3]" in shown and "--all" in shown


def test_deep_copies_keep_the_order_in_which_they_were_made(paddle, tmp_path):
    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            layer = paddle.nn.Linear(4, 4)
            self.clones = paddle.nn.LayerList(copy.deepcopy(layer) for _ in range(3))

        def forward(self, x):
            return self.clones[0](self.clones[1](self.clones[2](x)))

    original, model = Framework("paddle").randomized(Net()), Net()
    path = export(original, tmp_path / "net", [1, 4])
    xc.load(model, path, rules=xc.match(path, model, by_order=True))
    assert_same(snapshot(model), snapshot(original))
