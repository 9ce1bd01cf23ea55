"""Quantized forms of the benchmark's Llama, and each scheme's own CPU dequantizer. Run as: quantized.py SCHEME IN OUT

The codes and scales are random, which costs a dequantizer the same. bitsandbytes is in .venv-quantizers.
"""

import json
import sys
import types
from pathlib import Path

import llama
import numpy as np

SETTINGS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True},
}
NF4_STATE = ".quant_state.bitsandbytes__nf4"


def stored(scheme, shape, codes, scales):
    """One weight's tensors, by what follows its key."""
    import ml_dtypes

    size = shape[0] * shape[1]
    if scheme == "fp8":
        grid = [-(-length // 128) for length in shape]
        weight = codes[:size].view(ml_dtypes.float8_e4m3fn).reshape(shape)
        return {"": weight, "_scale_inv": scales[: grid[0] * grid[1]].reshape(grid)}
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": shape})
    table = "-1 -.6961928 -.52507305 -.3949175 -.28444138 -.18477343 -.091050036 0 .0795803 .1609302 .2461123 "
    table += ".33791524 .44070983 .562617 .72295684 1"
    return {
        "": codes[: size // 2, None],
        ".absmax": scales[: size // 64],
        ".quant_map": np.array(table.split(), "float32"),
        NF4_STATE: np.frombuffer(state.encode(), "uint8"),
    }


def generate(folder, layers):
    from safetensors.numpy import save_file

    random, state = np.random.default_rng(0), llama.weights(layers, "bfloat16", 0, 0.02)
    codes = random.integers(0, 256, llama.MLP * llama.WIDTH, "uint8")
    codes[codes & 127 == 127] = 0  # FP8's NaN
    scales = random.uniform(0.001, 0.002, len(codes) // 64).astype("float32")
    for key in [key for key in state if "_proj" in key]:
        state |= {key + end: tensor for end, tensor in stored(folder.name, state[key].shape, codes, scales).items()}
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(llama.config(layers) | {"quantization_config": SETTINGS[folder.name]})
    )
    save_file(state, folder / "model.safetensors", {"format": "pt"})


def fp8(state, key):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(types.SimpleNamespace())._dequantize_one(
        state[key], state.pop(f"{key}_scale_inv"), torch.bfloat16
    )


def nf4(state, key):
    from bitsandbytes import functional

    parts = {end[1:]: state.pop(key + end) for end in (".absmax", ".quant_map", NF4_STATE)}
    return functional.dequantize_4bit(state[key], functional.QuantState.from_dict(parts, "cpu"))


if __name__ == "__main__":
    from safetensors.torch import load_file, save_file

    sys.path.append(str(Path(__file__).parents[1] / ".venv-quantizers"))
    scheme, source, output = sys.argv[1:]
    weights = load_file(source)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = globals()[scheme](weights, name)
    save_file(weights, output)
