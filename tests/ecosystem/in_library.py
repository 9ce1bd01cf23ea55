"""Runs in PaddleNLP's or PaddleFormers' own environment: in_library.py LIBRARY CLASS FOLDER TOKENS.

Loads the folder with the library's own loader, then leaves in it the logits, the class's keys and shapes, and in
`saved/` what the library itself saves.
"""

import importlib
import json
import sys
import types
from pathlib import Path

import numpy as np
import paddle

library, name, folder, tokens = sys.argv[1:]
# Qwen's and DeepSeek's modules import PaddleFleet, which needs a GPU, for classes and paths that are not used here.
for absent, names in {
    "paddleformers.transformers.gpt_provider": {"GPTModelProvider": type("GPTModelProvider", (), {})},
    "paddlefleet_ops": {"is_deep_ep_available": lambda: False},
}.items():
    vars(sys.modules.setdefault(absent, types.ModuleType(absent))).update(names)
model_class = getattr(importlib.import_module(f"{library}.transformers"), name)
loading, saving = {}, {}
if library == "paddleformers":
    loading = {"convert_from_hf": False, "load_checkpoint_format": ""}
    config = model_class.config_class.from_pretrained(folder)
    config.fuse_rms_norm = False  # it has no CPU kernel
    loading["config"] = config
    saving = {"save_to_hf": False, "save_checkpoint_format": ""}
model = model_class.from_pretrained(folder, dtype="float32", **loading)
model.eval()
tokens = paddle.to_tensor(json.loads(tokens))
if name != "Ernie4_5_MoeForCausalLM":
    with paddle.no_grad():
        output = model(tokens, **({"decoder_input_ids": tokens} if name.startswith("T5") else {}))
    np.save(f"{folder}/logits.npy", (output if isinstance(output, paddle.Tensor) else output[0]).numpy())
elif not config.use_bias:  # its experts have no CPU kernel; the oracle is the library's converter, which takes no bias
    theirs = model_class.from_pretrained(
        f"{folder}/../hf", config=config, dtype="float32", load_checkpoint_format="flex_checkpoint"
    )
    for key, value in theirs.state_dict().items():
        assert value.equal_all(model.state_dict()[key]), key
Path(folder, "shapes").write_text(json.dumps({key: list(value.shape) for key, value in model.state_dict().items()}))
model.save_pretrained(f"{folder}/saved", **saving)
