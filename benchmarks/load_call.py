"""Times one load into a built model, and prints the seconds, the extra peak memory and a digest of the result.

Run as: load_call.py ours|peer FRAMEWORK FILE LAYERS DTYPE [DEVICE]
"""

import importlib
import json
import re
import sys
import time
from pathlib import Path

import llama
import xxhash

import xframe_ckpt as xc


def stock_load(framework, model, path, device):
    if framework.__name__ == "torch":
        from safetensors.torch import load_file

        model.load_state_dict(framework.load(path, mmap=True) if path.endswith(".pt") else load_file(path, device))
    elif path.endswith(".pdparams"):
        model.set_state_dict(framework.load(path))
    else:
        from safetensors.paddle import load_file

        model.set_state_dict(
            {key: value.T if llama.is_linear(key) else value for key, value in load_file(path).items()}
        )


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def main(who, name, path, layers, dtype, device="cpu"):
    framework = importlib.import_module(name)
    model = llama.build(framework, int(layers), dtype).to(device)
    finish = framework.cuda.synchronize if device != "cpu" else lambda: None
    load = xc.load  # the import is no part of the call, as the framework's is not
    finish()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory("VmRSS"), time.perf_counter()
    if who == "ours":
        load(model, path)
    else:
        stock_load(framework, model, path, device)
    finish()
    seconds, extra = time.perf_counter() - start, memory("VmHWM") - before
    digest = xxhash.xxh3_64()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().view(framework.uint8).numpy() if name == "torch" else tensor.numpy())
    print(json.dumps({"seconds": seconds, "memory": extra, "digest": digest.hexdigest()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
