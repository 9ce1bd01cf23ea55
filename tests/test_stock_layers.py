"""Every stock layer and its twin give the same output after a move, either way, with square shapes."""

import warnings
from functools import partial

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import Framework, assert_close, assert_same, snapshot, values

torch = pytest.importorskip("torch")
paddle = pytest.importorskip("paddle")
t, p = torch.nn, paddle.nn
compat = getattr(getattr(paddle, "compat", None), "nn", None)

SEQUENCE = values((2, 4, 4))
FIRST = {"batch_first": True}
NO_DROPOUT = {"dim_feedforward": 4, "dropout": 0.0}


def image(axes):
    return values((2, *[4] * (axes + 1)))


def conv1d():
    Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D

    return Conv1D(4, 4)


class TorchSubclass(t.Linear):
    pass


class PaddleSubclass(p.Linear):
    pass


class PaddleRMSNorm(p.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([4])

    def forward(self, x):
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * self.weight


def legacy_weight_norm(layer, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return t.utils.weight_norm(layer, **options)


def recurrent(torch_class, paddle_class, layers=1, both=False, **options):
    direction = "bidirect" if both else "forward"
    return (
        lambda: torch_class(4, 4, layers, bidirectional=both, **FIRST, **options),
        lambda: paddle_class(4, 4, layers, direction=direction, **options),
        [SEQUENCE],
    )


KEYS, VALUES = values((2, 3, 6), seed=1), values((2, 3, 5), seed=2)
weight_norm, spectral_norm = t.utils.parametrizations.weight_norm, t.utils.parametrizations.spectral_norm

# By name: torch's layer, Paddle's, and the inputs.
PAIRS = {
    "linear": (partial(t.Linear, 4, 4), partial(p.Linear, 4, 4), [SEQUENCE]),
    "subclass": (partial(TorchSubclass, 4, 4), partial(PaddleSubclass, 4, 4), [SEQUENCE]),
    "transformers_conv1d": (conv1d, partial(p.Linear, 4, 4), [SEQUENCE]),
    "compat_linear": (partial(t.Linear, 4, 4), lambda: compat.Linear(4, 4), [SEQUENCE]),
    "bilinear": (partial(t.Bilinear, 4, 4, 4), partial(p.Bilinear, 4, 4, 4), [SEQUENCE[0], SEQUENCE[1]]),
    "embedding": (partial(t.Embedding, 4, 4), partial(p.Embedding, 4, 4), [np.arange(4)]),
    "layer_norm": (partial(t.LayerNorm, 4), partial(p.LayerNorm, 4), [SEQUENCE]),
    "layer_norm_2d": (partial(t.LayerNorm, [4, 4]), partial(p.LayerNorm, [4, 4]), [SEQUENCE]),
    "layer_norm_3d": (partial(t.LayerNorm, [4, 4, 4]), partial(p.LayerNorm, [4, 4, 4]), [image(2)]),
    "group_norm": (partial(t.GroupNorm, 2, 4), partial(p.GroupNorm, 2, 4), [image(2)]),
    "rms_norm": (partial(t.RMSNorm, 4, eps=1e-5), PaddleRMSNorm, [SEQUENCE]),
    "prelu": (partial(t.PReLU, 4), partial(p.PReLU, 4), [image(2)]),
    "batch_norm_old": (partial(t.BatchNorm2d, 4), partial(p.BatchNorm, 4), [image(2)]),
    "batch_norm_sync": (partial(t.SyncBatchNorm, 4), partial(p.BatchNorm2D, 4), [image(2)]),
    "batch_norm_plain": (
        partial(t.BatchNorm1d, 4, affine=False),
        partial(p.BatchNorm1D, 4, weight_attr=False, bias_attr=False),
        [SEQUENCE],
    ),
    "rnn_cell": (partial(t.RNNCell, 4, 4), partial(p.SimpleRNNCell, 4, 4), [SEQUENCE[0]]),
    "lstm_cell": (partial(t.LSTMCell, 4, 4), partial(p.LSTMCell, 4, 4), [SEQUENCE[0]]),
    "gru_cell": (partial(t.GRUCell, 4, 4), partial(p.GRUCell, 4, 4), [SEQUENCE[0]]),
    "rnn": recurrent(t.RNN, p.SimpleRNN),
    "gru": recurrent(t.GRU, p.GRU, 2),
    "lstm_bidirectional": recurrent(t.LSTM, p.LSTM, 2, both=True),
    "lstm_projected": recurrent(t.LSTM, p.LSTM, 2, both=True, proj_size=2),
    "attention": (partial(t.MultiheadAttention, 4, 2, **FIRST), partial(p.MultiHeadAttention, 4, 2), [SEQUENCE] * 3),
    "attention_no_bias": (
        partial(t.MultiheadAttention, 4, 2, bias=False, **FIRST),
        partial(p.MultiHeadAttention, 4, 2, bias_attr=False),
        [SEQUENCE] * 3,
    ),
    "attention_kdim": (
        partial(t.MultiheadAttention, 4, 2, kdim=6, vdim=5, **FIRST),
        partial(p.MultiHeadAttention, 4, 2, kdim=6, vdim=5),
        [SEQUENCE, KEYS, VALUES],
    ),
    "compat_attention": (
        partial(t.MultiheadAttention, 4, 2, add_bias_kv=True, **FIRST),
        lambda: compat.MultiheadAttention(4, 2, add_bias_kv=True, **FIRST),
        [SEQUENCE] * 3,
    ),
    "compat_attention_kdim": (
        partial(t.MultiheadAttention, 4, 2, kdim=6, vdim=5, **FIRST),
        lambda: compat.MultiheadAttention(4, 2, kdim=6, vdim=5, **FIRST),
        [SEQUENCE, KEYS, VALUES],
    ),
    "encoder_layer": (
        partial(t.TransformerEncoderLayer, 4, 2, **NO_DROPOUT, **FIRST),
        partial(p.TransformerEncoderLayer, 4, 2, **NO_DROPOUT),
        [SEQUENCE],
    ),
    "encoder_layer_pre_norm": (
        partial(t.TransformerEncoderLayer, 4, 2, norm_first=True, **NO_DROPOUT, **FIRST),
        partial(p.TransformerEncoderLayer, 4, 2, normalize_before=True, **NO_DROPOUT),
        [SEQUENCE],
    ),
    "decoder_layer": (
        partial(t.TransformerDecoderLayer, 4, 2, **NO_DROPOUT, **FIRST),
        partial(p.TransformerDecoderLayer, 4, 2, **NO_DROPOUT),
        [SEQUENCE, -SEQUENCE],
    ),
    "transformer": (
        partial(t.Transformer, 4, 2, 2, 2, **NO_DROPOUT, **FIRST),
        partial(p.Transformer, 4, 2, 2, 2, **NO_DROPOUT),
        [SEQUENCE, -SEQUENCE],
    ),
    "weight_norm": (
        lambda: weight_norm(t.Linear(4, 4)),
        lambda: p.utils.weight_norm(p.Linear(4, 4), dim=1),
        [SEQUENCE],
    ),
    "weight_norm_legacy": (
        lambda: legacy_weight_norm(t.Linear(4, 4), dim=1),
        lambda: p.utils.weight_norm(p.Linear(4, 4)),
        [SEQUENCE],
    ),
    "weight_norm_conv": (
        lambda: weight_norm(t.Conv1d(4, 4, 4)),
        lambda: p.utils.weight_norm(p.Conv1D(4, 4, 4)),
        [SEQUENCE],
    ),
    "spectral_norm": (lambda: spectral_norm(t.Linear(4, 4)), lambda: p.utils.spectral_norm(p.Linear(4, 4)), [SEQUENCE]),
    "spectral_norm_legacy": (
        lambda: t.utils.spectral_norm(t.Linear(4, 4)),
        lambda: p.utils.spectral_norm(p.Linear(4, 4)),
        [SEQUENCE],
    ),
}
for n in (1, 2, 3):
    for name, torch_name, paddle_name, arguments, torch_options, paddle_options in (
        ("conv", f"Conv{n}d", f"Conv{n}D", (4, 4, 2), {"groups": 2}, {"groups": 2}),
        ("conv_transpose", f"ConvTranspose{n}d", f"Conv{n}DTranspose", (4, 4, 2), {"groups": 2}, {"groups": 2}),
        ("batch_norm", f"BatchNorm{n}d", f"BatchNorm{n}D", (4,), {}, {}),
        ("instance_norm", f"InstanceNorm{n}d", f"InstanceNorm{n}D", (4,), {"affine": True}, {}),
    ):
        makers = (
            partial(getattr(t, torch_name), *arguments, **torch_options),
            partial(getattr(p, paddle_name), *arguments, **paddle_options),
        )
        PAIRS[f"{name}_{n}d"] = (*makers, [image(n)])

# A file alone cannot say that the destination is one of these, so `convert` needs `like`.
NEEDS_LIKE = {
    "paddle": {"compat_linear", "compat_attention_kdim"},
    "torch": {"transformers_conv1d", "weight_norm", "weight_norm_conv", "spectral_norm"},
}
# A stock file of square weights cannot say that it holds one of these.
NEEDS_LIVE_SOURCE = {"paddle": {"transformers_conv1d"}, "torch": {"compat_linear", "weight_norm", "weight_norm_legacy"}}


def twins(name, to):
    if name.startswith("compat") and compat is None:
        pytest.skip("this Paddle has no compat.nn")
    *makers, inputs = PAIRS[name]
    sides = [(Framework(side), make) for side, make in zip(("torch", "paddle"), makers)]
    (source_fw, source), (fw, model) = [(fw, fw.randomized(make())) for fw, make in sides][
        :: 1 if to == "paddle" else -1
    ]
    return (
        source_fw,
        source,
        fw,
        model,
        lambda: assert_close(fw.run(model, *inputs), source_fw.run(source, *inputs), 2e-5),
    )


every_pair = pytest.mark.parametrize("name", PAIRS)
both_ways = pytest.mark.parametrize("to", ["paddle", "torch"])


@every_pair
@both_ways
def test_from_a_live_model(name, to):
    _, source, _, model, check = twins(name, to)
    xc.load(model, source)
    check()


@every_pair
@both_ways
def test_from_a_stock_file(name, to, tmp_path):
    source_fw, source, _, model, check = twins(name, to)
    path = source_fw.save(source.state_dict(), tmp_path / f"a{source_fw.suffix}")
    if name in NEEDS_LIVE_SOURCE[to]:
        xc.save(source, path, overwrite=True)
    xc.load(model, path)
    check()


@every_pair
@both_ways
def test_through_a_converted_file_and_back(name, to, tmp_path):
    source_fw, source, fw, model, check = twins(name, to)
    xc.convert(source, tmp_path / f"a{fw.suffix}", like=model if name in NEEDS_LIKE[to] else None)
    fw.stock_load_all(model, fw.load(tmp_path / f"a{fw.suffix}"))
    check()
    like = source if name == "compat_attention_kdim" else None
    xc.convert(tmp_path / f"a{fw.suffix}", tmp_path / f"b{source_fw.suffix}", like=like)
    assert_same(source_fw.load(tmp_path / f"b{source_fw.suffix}"), source.state_dict())


@every_pair
@pytest.mark.slow
def test_within_one_framework(name, other, tmp_path):
    fw, source = twins(name, other.name)[2:4]
    model = twins(name, other.name)[3]
    options = {"layout": "same"} if name == "compat_linear" else {}
    xc.load(model, fw.save(source.state_dict(), tmp_path / f"a{fw.suffix}"), **options)
    assert_same(snapshot(model), snapshot(source))


def test_weight_norms_on_different_axes_are_refused():
    source, model = weight_norm(t.Linear(4, 4)), p.utils.weight_norm(p.Linear(4, 4))
    with pytest.raises(xc.LayoutError, match="dim=1"):
        xc.load(model, source.state_dict())
    with pytest.raises(xc.LayoutError, match="which axis"):
        xc.load(source, model.state_dict())


def test_recurrent_aliases_that_disagree_are_refused():
    state = snapshot(p.GRU(4, 4))
    state["weight_hh_l0"] += 1
    for model in (t.GRU(4, 4), p.GRU(4, 4)):
        with pytest.raises(xc.MismatchError, match="weight_hh_l0"):
            xc.load(model, state)


def test_a_square_paddle_linear_is_not_guessed_into_a_compat_one():
    if compat is None:
        pytest.skip("this Paddle has no compat.nn")
    with pytest.raises(xc.LayoutError):
        xc.load(compat.Linear(4, 4), p.Linear(4, 4).state_dict())
