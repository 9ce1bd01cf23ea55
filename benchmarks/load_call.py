"""Times one load into a built model, and prints the seconds, the extra peak memory and a digest of the result.

Run as: load_call.py ours|peer FILE FRAMEWORK LAYERS DTYPE
    or: load_call.py floor FILE
"""

import importlib
import json
import pickle
import sys
import time
from pathlib import Path

import llama
import numpy as np
import xxhash
from memory import reset_host_peak, resident


def timed(call):
    reset_host_peak()
    before, start = resident(), time.perf_counter()
    call()
    return {"seconds": time.perf_counter() - start, "memory": resident("VmHWM") - before, "digest": None}


def floor(path):
    """One thread reads the whole file into memory that has been touched."""
    # Some processors copy at half speed to an address just past a page's start, which is what malloc gives.
    buffer = memoryview(np.ones(Path(path).stat().st_size + 1024, np.uint8))[1024:]

    def read():
        with open(path, "rb", buffering=0) as file:
            done = 0
            while count := file.readinto(buffer[done:]):  # one call reads at most 2 GiB
                done += count

    return timed(read)


def our_loader(path, name):
    from xframe_ckpt import load

    return lambda model: load(model, path)


def peer_loader(path, name):
    def unpickled():
        with open(path, "rb") as file:
            return pickle.load(file)

    if path.endswith(".pdparams"):
        return lambda model: model.set_state_dict(unpickled())
    import peers
    import torch

    if name == "paddle":
        return lambda model: model.set_state_dict(peers.paddle_arrays(path))
    if path.endswith(".pt"):
        return lambda model: model.load_state_dict(torch.load(path, mmap=True))
    return lambda model: model.load_state_dict(peers.load_file(path))


def measure(who, path, name, layers, dtype):
    framework = importlib.import_module(name)
    load = (our_loader if who == "ours" else peer_loader)(path, name)  # imports are no part of the call
    model = llama.build(framework, int(layers), dtype)
    result, digest = timed(lambda: load(model)), xxhash.xxh3_64()
    for tensor in model.state_dict().values():
        digest.update(tensor.view(framework.uint8).numpy() if name == "torch" else tensor.numpy())
    return result | {"digest": digest.hexdigest()}


if __name__ == "__main__":
    print(json.dumps(floor(sys.argv[2]) if sys.argv[1] == "floor" else measure(*sys.argv[1:])))
