"""The ways to load and save that gpu.py compares. Run as a script, it times one of them and prints JSON.

Run as: gpu_contenders.py NAME|generate FOLDER LAYERS DEVICE
"""

import importlib
import json
import pickle
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import llama
from memory import PeakMemory

SAFETENSORS, PDPARAMS = "model.safetensors", "model.pdparams"


class Contender(NamedTuple):
    kind: str  # "load", "save" or "ceiling"
    package: str  # imported before the clock starts
    call: Callable  # takes the package, the model, the path and the device
    file: str = SAFETENSORS


def copy_into(model, named_tensors):
    state = model.state_dict()
    for key, tensor in named_tensors:
        state[key].copy_(tensor)


def xc_load(xc, model, path, device):
    xc.load(model, path)


def load_file(safetensors, model, path, device, **options):
    model.load_state_dict(safetensors.load_file(path, device, **options))


def load_mapped(safetensors, model, path, device):
    model.load_state_dict(safetensors.load_file(path))


def safe_open(safetensors, model, path, device):
    with safetensors.safe_open(path, "pt", device) as file:
        copy_into(model, ((key, file.get_tensor(key)) for key in model.state_dict()))


def fastsafe_open(fastsafetensors, model, path, device):
    # GPUDirect Storage would bypass the page cache, where the file is.
    with fastsafetensors.fastsafe_open([path], device=device, nogds=True) as file:
        copy_into(model, ((key, file.get_tensor(key)) for key in model.state_dict()))


def parallel_loader(fastsafetensors, model, path, device):
    loader = fastsafetensors.ParallelLoader(None, [path], device=device, nogds=True, use_tqdm_on_load=False)
    copy_into(model, loader.iterate_weights())
    loader.close()


def stream(runai, model, path, device):
    with runai.SafetensorsStreamer() as streamer:
        streamer.stream_file(path, owned=False)
        copy_into(model, streamer.get_tensors())


def instant_open(instanttensor, model, path, device, backend=None):
    backend = backend and backend(instanttensor)
    with instanttensor.safe_open(path, "pt", device, copy=False, backend=backend) as file:
        copy_into(model, file.tensors())


def xc_save(xc, model, path, device):
    xc.save(model, path)


def torch_save(torch, model, path, device):
    torch.save(model.state_dict(), path)


def save_file(safetensors, model, path, device):
    safetensors.save_file(model.state_dict(), path)


CONTENDERS = {
    "pinned copy to the device": Contender("ceiling", "torch", lambda host, device: device.copy_(host, True)),
    "pinned copy to the host": Contender("ceiling", "torch", lambda host, device: host.copy_(device, True)),
    "xc.load .safetensors": Contender("load", "xframe_ckpt", xc_load),
    "xc.load .pdparams": Contender("load", "xframe_ckpt", xc_load, PDPARAMS),
    "safetensors load_file to the device": Contender("load", "safetensors.torch", load_file),
    "safetensors load_file with pread": Contender("load", "safetensors.torch", partial(load_file, backend="pread")),
    "safetensors load_file mapped": Contender("load", "safetensors.torch", load_mapped),
    "safetensors safe_open": Contender("load", "safetensors", safe_open),
    "fastsafetensors fastsafe_open": Contender("load", "fastsafetensors", fastsafe_open),
    "fastsafetensors ParallelLoader": Contender("load", "fastsafetensors", parallel_loader),
    "runai-model-streamer": Contender("load", "runai_model_streamer", stream),
    "instanttensor direct": Contender("load", "instanttensor", instant_open),
    "instanttensor buffered": Contender(
        "load", "instanttensor", partial(instant_open, backend=lambda package: package.BackendPolicy.BUFFERED)
    ),
    "instanttensor mapped": Contender(
        "load", "instanttensor", partial(instant_open, backend=lambda package: package.Backend.MMAP)
    ),
    "xc.save .safetensors": Contender("save", "xframe_ckpt", xc_save, "out.safetensors"),
    "xc.save .pt": Contender("save", "xframe_ckpt", xc_save, "out.pt"),
    "torch.save": Contender("save", "torch", torch_save, "out.pt"),
    "safetensors save_file": Contender("save", "safetensors.torch", save_file, "out.safetensors"),
}


def weights(torch, layers, device):
    """The same in every process, so that each can check its own result."""
    torch.manual_seed(0)
    return llama.windows(layers, lambda size: torch.randn(size, dtype=torch.bfloat16, device=device))


def generate(torch, folder, layers, device):
    """Writes the inputs without our code, so that a fault in saving cannot hide one in loading."""
    from safetensors.torch import save_file

    state = weights(torch, layers, device)
    save_file({key: value.to("cpu", copy=True) for key, value in state.items()}, folder / SAFETENSORS)
    arrays = {
        key: (value.T.contiguous() if llama.is_linear(key) else value).cpu().view(torch.uint16).numpy()
        for key, value in state.items()
    }
    with (folder / PDPARAMS).open("wb") as file:
        pickle.dump(arrays, file, protocol=4)
    return {"device": "the CPU" if device == "cpu" else torch.cuda.get_device_name(device), "torch": torch.__version__}


def timed(torch, device, call):
    finish = (lambda: None) if device == "cpu" else torch.cuda.synchronize
    finish()
    with PeakMemory(None if device == "cpu" else torch.cuda) as peak:
        start = time.perf_counter()
        call()
        finish()
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "device": peak.device, "host": peak.host}


def ceiling(torch, copy, size, device):
    """Moves as many bytes as the model has, between two buffers that are ready."""
    step = min(size, 256 << 20)
    on_host = torch.ones(step, dtype=torch.uint8, pin_memory=device != "cpu")
    on_device = on_host.to(device, copy=True)
    copy(on_host, on_device)
    lengths = [min(step, size - start) for start in range(0, size, step)]
    return timed(torch, device, lambda: [copy(on_host[:length], on_device[:length]) for length in lengths])


def measure(torch, contender, folder, layers, device):
    from safetensors.torch import load_file

    if contender.kind == "ceiling":
        return ceiling(torch, contender.call, (folder / SAFETENSORS).stat().st_size, device)
    package, path = importlib.import_module(contender.package), str(folder / contender.file)
    if contender.package == "xframe_ckpt":  # it imports on first use, and no contender's imports are timed
        getattr(package, contender.kind)
        importlib.import_module("xframe_ckpt_torch")
    model = llama.build(torch, layers, "bfloat16", device)
    if contender.kind == "save":
        model.load_state_dict(weights(torch, layers, device))
    result = timed(torch, device, lambda: contender.call(package, model, path, device))
    if contender.kind == "load":
        found = model.state_dict()
    else:
        found = torch.load(path, "cpu", mmap=True) if path.endswith(".pt") else load_file(path)
    expected = weights(torch, layers, device)
    agrees = found.keys() == expected.keys() and all(
        found[key].dtype == value.dtype and torch.equal(found[key].to(device), value) for key, value in expected.items()
    )
    return result | {"agrees": agrees}


def main(name, folder, layers, device):
    import torch

    if device != "cpu":
        if not torch.cuda.is_available():
            sys.exit("torch finds no CUDA device. To try the script without one, pass --device cpu.")
        torch.cuda.set_device(device)
    arguments = Path(folder), int(layers), device
    result = generate(torch, *arguments) if name == "generate" else measure(torch, CONTENDERS[name], *arguments)
    print(f"\nresult: {json.dumps(result)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
