"""LoRA adapters of the real PaddleFormers or PaddleNLP, whichever this environment has.

python tests/ecosystem/lora.py write tests/samples/lora    # the samples of the ordinary tests
python tests/ecosystem/lora.py check tests/samples/lora    # the library loads what xframe_ckpt converts
"""

import importlib
import importlib.util
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle

NAME = "paddleformers" if importlib.util.find_spec("paddleformers") else "paddlenlp"
peft, models = (importlib.import_module(f"{NAME}.{part}") for part in ("peft", "transformers"))
TOKENS = paddle.to_tensor([[3, 1, 4, 1, 5]])
SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def llama():
    paddle.seed(0)
    model = models.LlamaForCausalLM(models.LlamaConfig(**SIZES, **HEADS, fuse_rms_norm=False))
    for parameter in model.parameters():
        parameter.set_value(paddle.randn(parameter.shape) * 0.3)
    return model


def adapted():
    targets = [".*_proj"]
    config = peft.LoRAConfig(r=2, lora_alpha=3, rslora=True, target_modules=targets, trainable_modules=[".*\\.norm.*"])
    model = peft.LoRAModel(llama(), config)
    model.mark_only_lora_as_trainable()
    return model


def logits(model):
    model.eval()
    return model(input_ids=TOKENS, return_dict=True).logits.numpy()


def write(folder):
    base = llama()
    base.config.save_pretrained(str(folder / "base"))
    paddle.save(base.state_dict(), str(folder / "base" / "model_state.pdparams"))
    model = adapted()
    for parameter in model.parameters():
        if not parameter.stop_gradient:
            parameter.set_value(paddle.randn(parameter.shape) * 0.3)
    model.save_pretrained(str(folder / "lora"), save_model_config=False)
    (folder / "lora" / "saved_signal_0").unlink(missing_ok=True)
    np.save(folder / "logits.npy", logits(model))


def check(folder):
    import xframe_ckpt as xc

    def agrees(what, model):
        np.testing.assert_allclose(logits(model), np.load(folder / "logits.npy"), atol=1e-4)
        print(what, "agrees")

    xc.load(model := llama(), [folder / "base", folder / "lora"])
    agrees("merging", model)
    xc.load(model := adapted(), folder / "lora")
    agrees("loading into a LoRAModel", model)
    xc.load(other := adapted(), model.state_dict())
    agrees("loading a LoRAModel's whole state", other)
    with tempfile.TemporaryDirectory() as tmp:
        # The ordinary tests show that peft computes the same with the first of these.
        xc.convert(folder / "lora", f"{tmp}/peft", to="torch")
        xc.load(model := adapted(), f"{tmp}/peft")
        agrees("loading peft's form into a LoRAModel", model)
        xc.convert(f"{tmp}/peft", f"{tmp}/paddle", to="paddle")
        agrees("LoRAModel.from_pretrained", peft.LoRAModel.from_pretrained(llama(), f"{tmp}/paddle"))


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]) / NAME)
