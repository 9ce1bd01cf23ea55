"""Opening and converting files of 10,000 and 100,000 tiny tensors. Ten times as many should take ten times as long."""

import pickle
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc

# By suffix: the real writer, and the reader that is the peer.
FORMATS = {
    ".safetensors": (save_file, load_file),
    ".pt": (
        lambda state, path: torch.save({key: torch.tensor(value) for key, value in state.items()}, path),
        partial(torch.load, mmap=True),
    ),
    ".pdparams": (
        lambda state, path: path.write_bytes(pickle.dumps(state, 4)),
        lambda path: pickle.loads(path.read_bytes()),
    ),
}


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def measure(suffix, count, folder):
    save, load = FORMATS[suffix]
    path, shapes = folder / f"a{suffix}", {"weight": (2, 3), "bias": (2,)}
    save(
        {f"experts.{n}.{leaf}": np.ones(shape, "float32") for n in range(count // 2) for leaf, shape in shapes.items()},
        path,
    )
    return (
        seconds(xc.open, path),
        seconds(xc.convert, path, folder / "out.safetensors", to="paddle", overwrite=True),
        seconds(load, path),
    )


if __name__ == "__main__":
    print("| Format | Open 100,000 | Times 10,000 | Convert | Times 10,000 | Stock reader |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in FORMATS:
            _, few, many = (measure(suffix, count, Path(folder)) for count in (100, 10_000, 100_000))
            cells = [f"{many[at]:.1f} s | {many[at] / few[at]:.0f}" for at in (0, 1)]
            print(f"| {suffix} | {' | '.join(cells)} | {many[2]:.1f} s |", flush=True)
