"""Published models, with the frameworks' forward passes as the oracle."""

import json

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import (
    ROOT,
    SMOLLM,
    TOKENS,
    Framework,
    array,
    assert_close,
    assert_same,
    needs_transformers,
    run_python,
    values,
)

pytestmark = pytest.mark.hub

RESNET = "timm/resnet18.a1_in1k"
TRANSPOSED = {
    RESNET: 1,
    "google-bert/bert-base-uncased": 75,
    "openai-community/gpt2": 0,
    "google-t5/t5-small": 96,
    SMOLLM: 210,
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_there_and_back_with_no_options(pretrained, torch, paddle, big_tmp, name):
    from safetensors.torch import load_file

    original = load_file(pretrained(name) / "model.safetensors")
    report = xc.convert(f"hf://{name}", big_tmp / "a.pdparams")
    converted = paddle.load(str(big_tmp / "a.pdparams"))
    assert len(converted) == sum("num_batches" not in key for key in original)
    turned = [key for key, fate in report.fates.items() if "transposed" in fate]
    assert len(turned) == TRANSPOSED[name]
    assert_same({key: converted[key] for key in turned}, {key: original[key].T for key in turned})
    xc.convert(big_tmp / "a.pdparams", big_tmp / "b.safetensors")
    assert_same(load_file(big_tmp / "b.safetensors"), original)


def resnet18_logits(torch, weights, x):
    """timm's forward pass, which cannot be imported without torchvision."""
    f = torch.nn.functional

    def unit(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = f.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return f.batch_norm(
            x, *(weights[f"{norm}.{leaf}"] for leaf in ("running_mean", "running_var", "weight", "bias"))
        )

    x = f.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = unit(unit(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks).relu(), f"{block}.conv2", f"{block}.bn2")
        x = (y + (unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x)).relu()
    return f.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def check_both_routes(make, source, inputs, expected, folder):
    fw = Framework("paddle")
    xc.convert(source, folder / "a.pdparams", dtype="float32")
    through_file, direct = fw.stock_load_all(make(), fw.load(folder / "a.pdparams")), make()
    xc.load(direct, source)
    for model in (through_file, direct):
        model.eval()
        assert_close(fw.run(model, inputs), expected)


def test_resnet18_in_paddle_vision(pretrained, torch, paddle, big_tmp):
    from safetensors.torch import load_file

    images = values((2, 3, 224, 224))
    expected = resnet18_logits(torch, load_file(pretrained(RESNET) / "model.safetensors"), torch.tensor(images))
    check_both_routes(paddle.vision.models.resnet18, f"hf://{RESNET}", images, expected, big_tmp)


@needs_transformers
def test_smollm2_in_a_paddle_llama(pretrained, torch, paddle, big_tmp):
    from transformers import AutoModelForCausalLM

    from paddle_llama import Llama

    folder = pretrained(SMOLLM)
    expected = array(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor(TOKENS)).logits)
    config = json.loads((folder / "config.json").read_text())
    check_both_routes(lambda: Llama(config), folder, np.array(TOKENS), expected, big_tmp)


def test_the_paddle_example_speaks(pretrained, paddle):
    pretrained(SMOLLM)
    assert "Paris" in run_python(ROOT / "examples" / "paddle_llama.py").stdout


def test_a_cached_model_opens_offline(pretrained):
    from kit import ENVIRONMENT

    pretrained(RESNET)
    script = f"import xframe_ckpt as xc; print(len(xc.open('hf://{RESNET}')), len(xc.open('hf://{RESNET}/model.safetensors')))"
    assert run_python("-c", script, env={**ENVIRONMENT, "HF_HUB_OFFLINE": "1"}).stdout.split() == ["122", "122"]


def test_published_t5_with_its_unused_cross_attention_bias_is_split(pretrained, big_tmp):
    folder = pretrained("google-t5/t5-small")
    xc.reshard(folder, big_tmp, 2)
    key = "decoder.block.0.layer.1.EncDecAttention.q.weight"
    assert_same(xc.open(big_tmp / "rank1.safetensors")[key], xc.open(folder)[key].numpy()[256:])
