"""Converts files of 10,000 and 100,000 tiny tensors, as whole processes, beside an earlier commit."""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "37b9b67"  # 0.1.0
WRITERS = {
    ".safetensors": save_file,
    ".pt": lambda state, path: torch.save({key: torch.tensor(value) for key, value in state.items()}, path),
    ".pdparams": lambda state, path: path.write_bytes(pickle.dumps(state, 4)),
}


def write(path, count):
    shapes = {"weight": (2, 3), "bias": (2,)}
    keys = ((f"experts.{n}.{leaf}", shape) for n in range(count // 2) for leaf, shape in shapes.items())
    WRITERS[path.suffix]({key: np.ones(shape, "float32") for key, shape in keys}, path)
    return path


def seconds(tree, path):
    output = path.with_name("out.safetensors")
    environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{tree / 'adapters'}"}
    command = [sys.executable, "-m", "xframe_ckpt", "convert", path, output, "--to", "paddle"]
    start = time.perf_counter()
    subprocess.run(command, cwd=path.parent, env=environment, check=True, capture_output=True)
    elapsed = time.perf_counter() - start
    output.unlink()
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=RELEASE, help="the commit to compare with")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print(f"| Source | 100,000 tensors | Times 10,000 | {options.against} | Speed-up |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", options.against], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        for suffix in WRITERS:
            small, large = (write(Path(data, f"{count}{suffix}"), count) for count in (10_000, 100_000))
            jobs = [(ROOT, small), (ROOT, large), (Path(earlier), large)]
            turns = [[seconds(*job) for job in jobs] for _ in range(options.runs)]
            few, many, before = map(statistics.median, zip(*turns))
            print(f"| {suffix} | {many:.1f} s | {many / few:.0f} | {before:.1f} s | {before / many:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
