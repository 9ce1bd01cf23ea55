"""`match` finds the rules or asks, and `verify` names the layer and the cause."""

import copy
import dataclasses

import numpy as np
import pytest
from safetensors.numpy import save_file

import xframe_ckpt as xc
from kit import TOKENS, Framework, array, assert_close, assert_same, cli, needs_transformers, snapshot, values
from tiny_models import transformers_model

IDS = np.array([[3, 1, 4, 1, 5, 9, 2, 6]])
BERT = "google-bert/bert-base-uncased"


@pytest.mark.hub
@needs_transformers
def test_match_resnet50(pretrained, torch, paddle):
    from transformers import ResNetForImageClassification

    folder, model = pretrained("microsoft/resnet-50"), paddle.vision.models.resnet50()
    rules = xc.match(folder, model)
    assert rules.ok and len(rules) <= 25
    xc.load(model, folder, rules=rules)
    report = xc.verify(ResNetForImageClassification.from_pretrained(folder), model, values((1, 3, 96, 96)))
    assert report.ok and report.layers_paired == 107 and model.training


@pytest.mark.hub
def test_match_bert_and_verify_its_mistakes(pretrained, torch, paddle):
    from paddle_bert import Bert, original

    folder, model, reference, tokens = pretrained(BERT), Bert(), original(), np.array(TOKENS)
    rules = xc.match(folder, model)
    assert rules.ok and len(rules) <= 25
    xc.load(model, folder, rules=rules)
    assert xc.verify(reference, model, tokens).ok
    model.embedding_norm._epsilon = 1e-5
    report = xc.verify(reference, model, tokens)
    assert (report.ok, report.layer, report.cause) == (False, "embeddings.LayerNorm", "epsilon: 1e-12 and 1e-05")
    model.embedding_norm._epsilon = 1e-12
    xc.load(model, folder, rules=rules, roles={"*.attention.*.weight": "keep"})  # only where the shapes disagree
    report = xc.verify(reference, model, tokens)
    assert (report.layer, report.other_layer) == (
        "encoder.layer.0.attention.self.query",
        "encoder.layers.0.self_attn.q_proj",
    )
    assert "transposed" in report.cause and "DIFFER" in str(report)


def blocks(fw, **shapes):
    return fw.randomized(
        fw.nn.Sequential(*(fw.holder(**{name: fw.linear(*shape) for name, shape in shapes.items()}) for _ in range(2)))
    )


def test_alike_tensors_are_a_question_and_never_paired_by_order(fw, other, tmp_path):
    source, model = (
        blocks(other, foo=(4, 4), bar=(4, 4), head=(4, 6)),
        blocks(fw, spam=(4, 4), eggs=(4, 4), classifier=(4, 6)),
    )
    xc.match(source, model).write(tmp_path / "r.toml")
    rules = xc.Rules.read(tmp_path / "r.toml")
    assert list(rules) == [xc.Rename("{n}.head.{leaf}", "{n}.classifier.{leaf}")] and len(rules.questions) == 1
    with pytest.raises(xc.RuleError, match="open question.*\n.*foo.*spam"):
        xc.load(model, source, rules=tmp_path / "r.toml", strict=False)
    xc.load(model, source, rules=[*rules, xc.Rename("*.foo.*", "*.eggs.*"), xc.Rename("*.bar.*", "*.spam.*")])
    assert_same(model[1].eggs.bias, source[1].foo.bias)


@pytest.mark.parametrize("fused_source", [True, False])
def test_a_fused_order_is_a_question(fw, other, fused_source):
    fused, apart = {"qkv": (4, 8), "out": (4, 4)}, {"o_proj": (4, 4), "value": (4, 2), "query": (4, 4), "key": (4, 2)}
    source, model = (
        blocks(other, **(fused if fused_source else apart)),
        blocks(fw, **(apart if fused_source else fused)),
    )
    rules = xc.match(source, model)
    assert len(rules.questions) == 1 and "end to end" in rules.questions[0]
    xc.load(model, source, rules=list(rules))
    (one_fw, one), (many_fw, many) = ((other, source), (fw, model))[:: 1 if fused_source else -1]
    x = values((2, 4))
    assert_close(
        np.hstack([many_fw.run(getattr(many[1], name), x) for name in ("query", "key", "value")]),
        one_fw.run(one[1].qkv, x),
    )


def test_transposes_offsets_and_names_that_swap(fw):
    source = {f"layer.{n}.w": values((3, 5), seed=n) for n in range(3)}
    model = fw.holder(layer=fw.holder(**{str(n + 1): fw.holder(w=fw.parameter(values((5, 3)))) for n in range(3)}))
    state = {key: fw.tensor(value) for key, value in source.items()}
    xc.load(model, state, rules=xc.match(state, model))
    assert_same(snapshot(model), {f"layer.{n + 1}.w": source[f"layer.{n}.w"].T for n in range(3)})


@pytest.fixture
def llamas(torch, paddle):
    from paddle_llama import Llama

    reference = transformers_model("llama", tie_word_embeddings=True, pad_token_id=None)
    return reference, Llama({**reference.config.to_dict(), "rope_theta": 10000.0})


@pytest.mark.parametrize(
    ("options", "layer", "words"),
    [
        ({}, None, ""),
        ({"roles": {"*.1.self_attn.o_proj.weight": "keep"}}, "model.layers.1.self_attn.o_proj", "transposed"),
        (
            {
                "rules": [
                    xc.Rotary(f"*.1.self_attn.{p}_proj.weight", heads=h, to="pairs") for p, h in (("q", 4), ("k", 2))
                ]
            },
            "model.layers.1.self_attn.q_proj",
            "rotary",
        ),
        ({"rules": [xc.Drop("*.0.mlp.up_proj.weight")], "strict": False}, "model.layers.0.mlp.up_proj", "not loaded"),
    ],
)
def test_verify_a_llama(llamas, options, layer, words):
    reference, port = llamas
    xc.load(port, reference, **options)
    report = xc.verify(reference, port, IDS)
    assert (report.ok, report.layer) == (layer is None, layer) and words in (report.cause or "")


@pytest.mark.parametrize("order", ["concat", "per_group"])
def test_verify_a_fused_order(torch, order):
    reference, port = transformers_model("llama"), transformers_model("phi3", rms_norm_eps=1e-6)
    rules = [xc.FuseQKV(*(f"*.{p}_proj.weight" for p in "qkv"), "*.qkv_proj.weight", order=order)]
    xc.load(
        port, reference, rules=[*rules, xc.Fuse(["*.gate_proj.weight", "*.up_proj.weight"], "*.gate_up_proj.weight")]
    )
    for report, name in ((xc.verify(reference, port, IDS), "q_proj"), (xc.verify(port, reference, IDS), "qkv_proj")):
        assert (
            report.ok
            if order == "concat"
            else (report.layer == f"model.layers.0.self_attn.{name}" and "fused order" in report.cause)
        )


def test_verify_gpt2_with_a_transposed_conv1d(torch):
    reference, port = transformers_model("gpt2"), transformers_model("gpt2", 1)
    xc.load(port, reference, rules=[xc.Transpose("*.attn.c_proj.weight")])
    report = xc.verify(reference, port, IDS)
    assert report.layer == "transformer.h.0.attn.c_proj" and "transposed" in report.cause


def test_verify_padding_and_training_settings_and_leaves_no_trace(torch, paddle):
    reference = Framework("torch").randomized(
        torch.nn.Sequential(torch.nn.Embedding(4, 4, 0), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.1))
    )
    port = paddle.nn.Sequential(
        paddle.nn.Embedding(4, 4, 0), paddle.nn.BatchNorm1D(4, momentum=0.1), paddle.nn.Dropout(0.5)
    )
    xc.load(port, reference)
    reference[1].train()
    before = snapshot(reference), snapshot(port)
    report = xc.verify(reference, port, torch.arange(4))
    assert report.layer == "0" and "padding_idx" in report.cause
    report = xc.verify(reference, port, np.arange(1, 4))
    assert (
        report.ok
        and "momentum, as torch counts it, is 0.1 in the first model and 0.9" in report.warnings[0]
        and "dropout" in report.warnings[1]
    )
    assert [layer.training for layer in reference] == [False, True, False] and port[1].training
    assert not reference[0]._forward_hooks and not port[0]._forward_post_hooks
    assert_same(dict(enumerate((snapshot(reference), snapshot(port)))), dict(enumerate(before)))
    assert array(port(paddle.arange(4))).shape == (4, 4)


def test_verify_compares_every_output(fw):
    same, other = fw.holder(), fw.holder()
    same.forward, other.forward = (lambda x: (x, x)), (lambda x: (x, 2 * x))
    assert xc.verify(same, same, values((2,))).ok and not xc.verify(same, other, values((2,))).ok


@needs_transformers
@pytest.mark.filterwarnings("ignore")
def test_the_class_is_asked_by_the_names_that_it_saves(torch, tmp_path):
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "vocab_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    GPTNeoXForCausalLM(GPTNeoXConfig(**sizes)).save_pretrained(tmp_path / "neox")
    xc.convert(tmp_path / "neox", tmp_path / "a.pdparams")
    before, after = xc.open(tmp_path / "neox"), xc.open(tmp_path / "a.pdparams")
    assert_same(after["embed_out.weight"], before["embed_out.weight"].numpy().T)
    assert_same(after["gpt_neox.embed_in.weight"], before["gpt_neox.embed_in.weight"])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"w1": (4, 8), "w2": (8, 4), "w3": (4, 8)}, {"fc1": (4, 8), "fc2": (4, 8), "fc3": (8, 4)}),
        ({"fc": (4, 4), "out": (4, 4)}, {"hidden": (4, 4), "proj": (4, 4)}),
        ({"to_q": (4, 4), "to_v": (4, 4)}, {"q": (4, 4), "out": (4, 4)}),
        ({"body": (4, 8), "pooler": (8, 6)}, {"body": (4, 8), "pre_classifier": (8, 6)}),
        ({"body": (4, 8), "actor_head": (8, 6)}, {"body": (4, 8), "critic_head": (8, 6)}),
        ({"w1": (4, 8), "w2": (4, 8)}, {"wi_0": (4, 8), "wi_1": (4, 8)}),
        ({"q": (4, 4), "dense": (4, 4)}, {"query": (4, 4), "proj": (4, 4)}),
    ],
)
def test_match_asks_where_names_only_seem_to_agree(other, ours, theirs):
    source, model = (
        other.holder(**{name: other.linear(*shape, bias=False) for name, shape in side.items()})
        for side in (ours, theirs)
    )
    assert xc.match(source.state_dict(), model).questions


@dataclasses.dataclass
class Record:
    value: object


@pytest.mark.parametrize(
    ("first", "second", "ok"),
    [
        (lambda y: {"start": y, "end": -y}, lambda y: {"end": y, "start": -y}, False),
        (lambda y: {"start": y, "end": -y}, lambda y: {"end": -y, "start": y}, True),
        (lambda y: y, lambda y: y.reshape(4, 2), False),
        (lambda y: y, lambda y: y[None], True),
        (lambda y: y[:0], lambda y: y, False),
        (lambda y: (y, Record(y)), lambda y: (y, Record(-y)), False),
        (lambda y: (y, y.sum().item()), lambda y: (y, 0.0), False),
        (lambda y: y.masked_fill(y < 0, -1e9), lambda y: (2 * y).masked_fill(y < 0, -1e9), False),
    ],
)
def test_verify_compares_all_of_the_outputs_by_name_and_shape(torch, first, second, ok):
    layer, models = Framework("torch").randomized(torch.nn.Linear(4, 4)), []
    for finish in (first, second):
        models.append(Framework("torch").holder(layer=layer))
        models[-1].forward = lambda x, finish=finish: finish(layer(x))
    assert xc.verify(*models, values((2, 4))).ok == ok


@pytest.mark.filterwarnings("ignore")
def test_verify_takes_scripted_models_and_nested_tensors(torch):
    linear = torch.nn.Sequential(torch.nn.Linear(4, 4))
    report = xc.verify(torch.jit.script(linear), linear, values((2, 4)))
    assert report.ok and "hides its layers" in report.warnings[0] and report.layers_paired == 1
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    padding = np.array([[False, False, True], [False, False, False]])
    assert xc.verify(encoder, copy.deepcopy(encoder), values((2, 3, 4)), None, padding).ok


def test_names_that_differ_by_a_prefix_raise_no_question(fw):
    def stage(number):
        return {f"bb_{number}_{b}": fw.holder(conv0=fw.linear(4, 4), conv1=fw.linear(4, 4)) for b in range(2)}

    flat = fw.randomized(fw.holder(**stage(0), **stage(1)))
    nested = fw.holder(stages=fw.nn.Sequential(fw.holder(**stage(0)), fw.holder(**stage(1))))
    xc.load(nested, flat, rules=xc.match(flat, nested))
    assert_same(nested.stages[1].bb_1_0.conv1.weight, flat.bb_1_0.conv1.weight)
    assert xc.match(nested, flat).ok


def test_pairs_by_order_are_marked_and_names_come_first(fw, other, tmp_path):
    source = blocks(other, value=(4, 4), foo=(4, 6), bar=(4, 6), query=(4, 4))
    model = blocks(fw, q=(4, 4), spam=(4, 6), eggs=(4, 6), v=(4, 4))
    xc.save(source, tmp_path / "a.safetensors")
    xc.save(model, tmp_path / "b.safetensors")
    done = cli("match", tmp_path / "a.safetensors", tmp_path / "b.safetensors", tmp_path / "r.toml", "--by-order")
    assert done.exit_code == 0, done.output
    assert (tmp_path / "r.toml").read_text().count("Paired by order") == 4
    xc.load(model, source, rules=tmp_path / "r.toml")
    for ours, theirs in (("q", "query"), ("v", "value"), ("spam", "foo"), ("eggs", "bar")):
        assert_same(getattr(model[1], ours).bias, getattr(source[1], theirs).bias)


def test_order_leaves_open_what_shapes_do(other):
    source = other.holder(a=other.linear(4, 4), b=other.linear(4, 4), c=other.linear(4, 4))
    assert xc.match(source, other.holder(x=other.linear(4, 4), y=other.linear(4, 4)), by_order=True).questions


def test_a_distillations_student_is_named_and_selected(fw, tmp_path):
    both = fw.randomized(fw.holder(**{name: fw.holder(head=fw.linear(4, 4)) for name in ("Teacher", "Student")}))
    path, model = fw.save(both.state_dict(), tmp_path / f"a{fw.suffix}"), fw.holder(classifier=fw.linear(4, 4))
    with pytest.raises(xc.MismatchError, match="student.* is under 'Student.'"):
        xc.match(path, model)
    for options in ({}, {"select": "Student"}):
        xc.load(fw.randomized(model), path, rules=xc.match(path, model, select="Student"), **options)
        assert_same(model.classifier.weight, both.Student.head.weight)
    shown = cli("inspect", path).stdout
    assert "two models: Teacher, Student" in shown and "head" not in shown
    with pytest.raises(xc.MismatchError, match="xc.match"):
        xc.load(model, path, select="Student")


def test_a_rule_file_spells_out_control_characters(tmp_path):
    rules = xc.Rules(xc.Rename("a\x9b31m\u202e\t\U000e0001b", "c"), questions=["\x85?"])
    rules.write(tmp_path / "r.toml")
    assert (tmp_path / "r.toml").read_text().replace("\n", "").isprintable()
    assert xc.Rules.read(tmp_path / "r.toml") == rules


def confident(fw):
    model = fw.randomized(fw.nn.Sequential(fw.linear(8, 8), fw.nn.ReLU(), fw.linear(8, 2), fw.nn.Softmax(-1)))
    fw.assign(model[2].bias, np.array([90, -90], "float32"))
    return model


@pytest.mark.parametrize("fault", ["none", "transposed", "noise", "bias", "activation"])
def test_a_saturated_softmax_hides_nothing(fw, other, fault):
    original, port = confident(other), confident(fw)
    xc.load(port, original)
    if fault == "activation":
        port[1].forward = lambda x: x
    elif fault == "bias":
        fw.assign(port[0].bias, values((8,)))
    elif fault != "none":
        fw.assign(port[0].weight, array(port[0].weight).T if fault == "transposed" else values((8, 8)))
    report = xc.verify(original, port, values((4, 8), "float64"))
    assert report.error < 1e-20 and "nearly certain" in report.warnings[-1]
    assert (report.ok, report.layer) == (fault == "none", {"none": None, "activation": "2"}.get(fault, "0"))


def test_callables_are_compared_by_their_small_probabilities_too(tmp_path):
    def softmax(margin):
        return lambda x: np.exp(x + [margin, 0]) / np.exp(x + [margin, 0]).sum(1, keepdims=True)  # noqa: RUF005

    np.save(tmp_path / "x.npy", values((3, 2)))
    assert xc.verify(softmax(20), softmax(20), tmp_path / "x.npy").ok
    assert not xc.verify(softmax(20), softmax(21), str(tmp_path / "x.npy")).ok


def test_verify_says_what_the_input_left_untested(fw):
    model = fw.randomized(fw.holder(used=fw.linear(4, 4), idle=fw.linear(4, 4)))
    model.forward = lambda x: model.used(x)
    warnings = " ".join(xc.verify(model, model, np.zeros((2, 4))).warnings)
    assert "'idle' did not run" in warnings and "'used' got only zeros" in warnings
    assert not xc.verify(model.used, model.used, values((2, 4))).warnings


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("cause", [None, "transposed", "heads", "batch_first"])
def test_verify_knows_attentions_mistakes(torch, paddle, cause, swap):
    original = Framework("torch").randomized(torch.nn.MultiheadAttention(8, 2, batch_first=cause != "batch_first"))
    port, x = paddle.nn.MultiHeadAttention(8, 4 if cause == "heads" else 2), values((2, 5, 8))
    xc.load(port, original)
    if cause == "transposed":
        port.out_proj.weight.set_value(port.out_proj.weight.numpy().T.copy())
    report = xc.verify(*(port, original) if swap else (original, port), x, x, x)
    assert report.ok if cause is None else (report.layer == "out_proj" and cause in report.cause)


def test_a_layer_that_holds_its_activation_is_not_blamed(torch, paddle):
    original = paddle.nn.Sequential(
        paddle.nn.BatchNorm(3, act="relu"), paddle.nn.AvgPool2D(2), paddle.nn.Conv2D(3, 4, 1)
    )
    port = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.MaxPool2d(2), torch.nn.Conv2d(3, 4, 1))
    port[1].register_forward_pre_hook(lambda _, inputs: inputs[0].relu())
    xc.load(port, Framework("paddle").randomized(original))
    report = xc.verify(original, port, values((1, 3, 4, 4)))
    assert report.layer == "2" and "pooling" in report.cause


def test_positions_in_a_sequential_are_no_names(other):
    def mlp(gap):
        layers = [layer for _ in range(4) for layer in (other.linear(4, 4), *(other.nn.ReLU() for _ in range(gap)))]
        return other.randomized(other.nn.Sequential(*layers))

    source, model = mlp(1), mlp(2)
    assert xc.match(source, model).questions
    xc.load(model, source, rules=xc.match(source, model, by_order=True))
    assert_same(other.run(model, values((2, 4))), other.run(source, values((2, 4))))


def test_order_yields_to_names_and_is_not_taken_from_a_sorted_file(tmp_path):
    def state(*names):
        return {f"{name}.weight": values((4,)) for name in names}

    assert xc.match(state("cls_a", "reg_a"), state("box", "cls_b", "spare"), by_order=True).questions
    assert xc.match(state("down.a", "x"), state("ups.b", "y"), by_order=True).questions
    save_file(state("stem", "body"), tmp_path / "a.safetensors")
    with pytest.raises(xc.MismatchError, match="lost its layers' order"):
        xc.match(tmp_path / "a.safetensors", state("a", "b"), by_order=True)


@pytest.mark.parametrize(("extra", "asks"), [("block.gamma", True), ("bn.running_var", True), ("aux.weight", False)])
def test_only_a_head_is_dropped_without_a_question(other, extra, asks):
    model = other.holder(block=other.holder(fc=other.linear(4, 6)), last=other.linear(6, 2))
    source = {**model.state_dict(), extra: other.tensor(values((6,) if asks else (3, 3)))}
    assert bool(xc.match(source, model).questions) == asks


@pytest.mark.parametrize("fault", ["zeros", "activation"])
def test_an_output_that_ignores_its_input_hides_nothing(other, fault):
    def deaf(activation):
        return other.nn.Sequential(other.linear(4, 4), activation, other.linear(4, 4), other.linear(4, 4))

    original, port = (
        other.randomized(deaf(other.nn.ReLU())),
        deaf(other.nn.ReLU() if fault == "zeros" else other.nn.Tanh()),
    )
    other.assign(original[2].weight, values((4, 4)) * 1e-9)
    xc.load(port, original)
    if fault == "zeros":
        other.assign(port[0].weight, np.zeros((4, 4), "float32"))
    report = xc.verify(original, port, values((2, 4)))
    assert (report.ok, report.layer) == (False, "0" if fault == "zeros" else "2") and "hardly depends" in str(report)


def test_labels_must_be_equal_and_a_callable_cannot_change_the_input():
    x = values((2,))
    assert not xc.verify(lambda x: ("cat", x), lambda x: ("dog", x), x).ok
    assert not xc.verify(lambda x: np.array([10**6]), lambda x: np.array([10**6 + 1]), x).ok
    assert not xc.verify(lambda x: np.multiply(x, 2, out=x), lambda x: x, x).ok


def test_verify_takes_float_inputs_from_a_file(fw, other, tmp_path):
    original, port = fw.randomized(fw.linear(4, 4)), other.linear(4, 4)
    xc.load(port, original)
    np.savez(tmp_path / "inputs.npz", x=values((2, 4)))
    for given in (tmp_path / "inputs.npz", xc.open(tmp_path / "inputs.npz")["x"]):
        assert xc.verify(original, port, given).ok
        assert xc.verify(lambda x: x * 2, lambda x: x + x, given).ok
    assert "hides" not in str(xc.verify(original, other.randomized(port), tmp_path / "inputs.npz"))
    with pytest.raises(xc.SourceError) as refusal:
        xc.verify(original, port, "memory://user:hunter2@bucket/x.npy")
    assert "hunter2" not in str(refusal.value)


def test_one_open_question_does_not_hide_another():
    matrix, vector = np.zeros((6, 4), "float32"), np.zeros(4, "float32")
    source = {"query.weight": matrix[:5], "mlp.a.weight": matrix, "mlp.b.weight": matrix + 1, "net.norm.weight": vector}
    model = {"q_proj.weight": matrix[:5], "mlp.x.weight": matrix, "mlp.y.weight": matrix + 1, "net.norm.gain": vector}
    first, second = xc.match(source, model).questions
    assert "'mlp.a'" in first and "'net.norm.gain'" in second and "'net.norm.weight'" in second and "mlp" not in second


@pytest.mark.parametrize("names", [("fc", "fc1", "fc2", "fc3"), ("linear", "linear_1", "linear_2", "linear_3")])
def test_match_does_not_trust_equal_names_when_the_numbering_is_shifted(fw, other, names):
    source, model = other.nn.Sequential(), fw.nn.Sequential()
    for side, whole, own in ((other, source, names[:-1]), (fw, model, names[1:])):
        for name in own:
            setattr(whole, name, side.randomized(side.linear(4, 4)))
    assert not xc.match(source, model).ok
    xc.load(model, source, rules=xc.match(source, model, by_order=True))
    assert_close(fw.run(model, values((2, 4))), other.run(source, values((2, 4))))


@pytest.mark.parametrize(("ours", "theirs"), [("up3 up2 up1", "up0 up1 up2"), ("inp fc1 fc2", "fc1 fc2 fc3")])
@pytest.mark.parametrize("by_order", [False, True])
def test_match_does_not_pair_numbers_against_both_orders(fw, other, ours, theirs, by_order):
    source, model = other.nn.Sequential(), fw.nn.Sequential()
    for side, whole, names in ((other, source, ours), (fw, model, theirs)):
        for name in names.split():
            setattr(whole, name, side.randomized(side.linear(4, 4)))
    rules = xc.match(source, model, by_order=by_order)
    assert rules.ok == (by_order and "up" in ours)
    if rules.ok:
        xc.load(model, source, rules=rules)
        assert_close(fw.run(model, values((2, 4))), other.run(source, values((2, 4))))


@pytest.mark.parametrize(
    ("ours", "theirs", "is_clear"),
    [
        ("stage{i}.branch{j}", "branch{j}.stage{i}", False),
        ("experts.{i}.fc{j}", "experts.fc{j}.{i}", False),
        ("layers.{i}.experts.{j}", "experts.{j}.layers.{i}", False),
        ("stage{i}.branch{j}", "stage.{i}.branch.{j}", True),
    ],
)
def test_match_asks_when_two_numbers_are_nested_the_other_way(torch, ours, theirs, is_clear):
    weights = {(i, j): torch.randn(4, 4) for i in range(2) for j in range(2)}
    source, model = (
        {f"{name.format(i=i, j=j)}.weight": weight for (i, j), weight in weights.items()} for name in (ours, theirs)
    )
    rules = xc.match(source, model)
    assert rules.ok == is_clear
    if is_clear:
        assert all(weight.equal(model[key]) for key, weight in rules.apply(source).items())
    else:
        assert "Which number" in rules.questions[0]
