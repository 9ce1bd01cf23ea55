"""Runs each job beside what a user would do instead, and beside its floor. Linux only.

Prints a table of medians, after checking that both sides gave the same tensors. The floor of a job that writes is `cp`
of a file as large as its output; of a load, one thread reading the file into touched memory; and of `inspect`,
importing numpy.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import llama
import quantized

HERE = Path(__file__).parent
OURS, PEER = [sys.executable, "-m", "xframe_ckpt"], [sys.executable, HERE / "peers.py"]
LOAD = [sys.executable, HERE / "load_call.py"]


HEADER = "| Job | Ours | Memory | Peer | Memory | Speed-up | Floor | Times the floor |\n|---" + "|--:" * 7 + "|"


class Job(NamedTuple):
    inputs: list
    floor: list
    ours: list
    peer: list | None = None
    output: str | None = None  # "OUT" in a command stands for a path with this ending
    is_close: bool = False  # the peer is about as fast as we are, so it needs as many runs


def jobs(data, options):
    st, pd, pt = (data / f"model-{options.dtype}{suffix}" for suffix in (".safetensors", ".pdparams", ".pt"))
    cast = "float16" if options.dtype != "float16" else "bfloat16"

    def writes(inputs, ours, peer, output):
        return Job(inputs, ["cp", inputs[0], "OUT"], [*OURS, *ours], [*PEER, *peer], output)

    def convert(path, peer, output, *dtype):
        flags = ["--dtype", *dtype] if dtype else []
        return writes([path], ["convert", path, "OUT", *flags], [peer, path, "OUT", *dtype], output)

    def apply(dtype):
        inputs = [data / f"{name}-{dtype}.safetensors" for name in ("model", "delta")]
        return writes(inputs, ["apply", *inputs, "OUT"], ["add", *inputs, "OUT"], ".safetensors")

    def dequantize(scheme):
        plain, path = data / "model-bfloat16.safetensors", data / scheme / "model.safetensors"
        ours = [*OURS, "convert", path.parent, "OUT", "--dtype", "bfloat16"]
        peer = [sys.executable, HERE / "quantized.py", scheme, path, "OUT"]
        return Job([plain, path], ["cp", plain, "OUT"], ours, peer, ".safetensors")

    def load(framework, path):
        sides = ([*LOAD, who, path, framework, options.layers, options.dtype] for who in ("ours", "peer"))
        return Job([path], [*LOAD, "floor", path], *sides, is_close=framework == "torch")

    def inspect(path):
        return Job([path], [sys.executable, "-c", "import numpy"], [*OURS, "inspect", path])

    return {
        "safetensors to .pdparams": convert(st, "to_paddle", ".pdparams"),
        ".pdparams to safetensors": convert(pd, "to_torch", ".safetensors"),
        f"safetensors to .pdparams, --dtype {cast}": convert(st, "to_paddle", ".pdparams", cast),
        f".pdparams to safetensors, --dtype {cast}": convert(pd, "to_torch", ".safetensors", cast),
        **{f"apply a {dtype} delta": apply(dtype) for dtype in (options.dtype, cast)},
        **{f"dequantize {scheme.upper()} to bfloat16": dequantize(scheme) for scheme in quantized.SETTINGS},
        "split to 4 ranks": writes([st], ["reshard", st, "OUT", "--tp", 4], ["split", st, "OUT", 4], "-ranks"),
        "load .pdparams into Paddle": load("paddle", pd),
        "load torch's safetensors into Paddle": load("paddle", st),
        "load safetensors into torch": load("torch", st),
        "load .pt into torch": load("torch", pt),
        **{f"inspect {path.suffix}": inspect(path) for path in (st, pd, pt)},
    }


def generate(path, layers):
    """The file's name says what it holds."""
    import xframe_ckpt as xc

    if path.parent.name in quantized.SETTINGS:
        quantized.generate(path.parent, layers)
        return
    name, dtype = path.stem.split("-")
    source = path.with_suffix(".safetensors")
    if not source.exists():
        xc.save(llama.weights(layers, dtype, *{"model": (0, 0.02), "delta": (1, 0.001)}[name]), source)
    if path != source:
        xc.convert(source, path)


def evict(paths):
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def prepare(inputs, data, options):
    """Leaves these files in the page cache and no others, so that a smaller machine gives the same figures."""
    for path in inputs:
        if not path.exists():  # in another process, because a child's peak memory starts from its parent's
            subprocess.run([sys.executable, __file__, "--layers", str(options.layers), "--generate", path], check=True)
    os.sync()
    evict(path for path in data.rglob("*.*") if path not in inputs)
    buffer = bytearray(1 << 20)
    for path in () if options.cold else inputs:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def measure(command, output, job, options):
    """Seconds, peak bytes and a digest. A load reports its own, for the call alone."""
    os.sync()  # so that no run pays for the last one's writes
    if options.cold:
        evict(job.inputs)
    arguments = [str(output if part == "OUT" else part) for part in command]
    start = time.perf_counter()
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{arguments} failed:\n{printed}")
    if command[:2] == LOAD:
        return json.loads(printed.splitlines()[-1])
    return {"seconds": seconds, "memory": usage.ru_maxrss << 10, "digest": None}


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def check_agreement(name, ours, peer):
    pairs = [(ours / path.name, path) for path in peer.iterdir()] if peer.is_dir() else [(ours, peer)]
    for pair in pairs:
        if subprocess.run([*OURS, "compare", *pair], capture_output=True).returncode:
            sys.exit(f"{name}: the outputs differ")


def medians(name, job, scratch, options):
    """By side. The sides take turns, so that a machine whose speed drifts slows them all alike."""
    runs = options.runs * (5 if name.startswith("inspect") else 1)
    peer_runs = 0 if options.without_peers or not job.peer else runs if job.is_close else options.peer_runs
    outputs = {who: scratch / f"{who}{job.output or ''}" for who in ("peer", "floor", "ours")}
    results = {}
    for turn in range(max(runs, peer_runs)):
        for who, count in (("peer", peer_runs), ("floor", runs), ("ours", runs)):
            if turn < count:
                results.setdefault(who, []).append(measure(getattr(job, who), outputs[who], job, options))
                # Only the last outputs are compared. The others go at once, before the disk has to take them.
                if who == "floor" or turn < count - 1:
                    remove(outputs[who])
    if peer_runs and results["ours"][-1]["digest"] != results["peer"][-1]["digest"]:
        sys.exit(f"{name}: the models differ")
    if peer_runs and job.output:
        check_agreement(name, outputs["ours"], outputs["peer"])
    for output in outputs.values():
        remove(output)
    return {
        who: {field: statistics.median(run[field] for run in own) for field in ("seconds", "memory")}
        for who, own in results.items()
    }


def cells(ours, floor, peer=None):
    for side in (ours, peer):
        yield from (f"{side['seconds']:.2f} s", f"{side['memory'] / 2**20:,.0f} MiB") if side else ("", "")
    yield f"{peer['seconds'] / ours['seconds']:.2f}x" if peer else ""
    yield f"{floor['seconds']:.2f} s"
    yield f"{ours['seconds'] / floor['seconds']:.2f}"


def benchmark(data, scratch, options):
    (data / "config.json").write_text(json.dumps(llama.config(options.layers)))
    size = llama.parameters(options.layers) * (4 if options.dtype == "float32" else 2)
    peers = "" if options.without_peers else f" Runs of each peer, except for loads into torch: {options.peer_runs}."
    print(f"{size / 1e9:.1f} GB of {options.dtype}. Runs of each job and its floor: {options.runs}.{peers}\n")
    print(HEADER)
    for name, job in jobs(data, options).items():
        if any(word in name for word in options.only):
            prepare(job.inputs, data, options)
            print(f"| {name} | {' | '.join(cells(**medians(name, job, scratch, options)))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--layers", type=int, default=22, help="22 make 2.2 GB of bfloat16, and 247 make 22 GB")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-runs", type=int, default=1, help="for the peers that are far slower than we are")
    parser.add_argument("--only", nargs="+", default=[""], help="run the jobs with any of these words in their names")
    parser.add_argument("--cold", action="store_true", help="drop the inputs from the page cache before each run")
    parser.add_argument("--without-peers", action="store_true", help="quicker, and for sizes that they cannot hold")
    parser.add_argument("--generate", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.generate:
        generate(options.generate, options.layers)
        return
    for package in ("xframe_ckpt", "adapters"):
        compileall.compile_dir(HERE.parent / package, quiet=1)  # as installing it would
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as scratch:
        benchmark(Path(data), Path(scratch), options)


if __name__ == "__main__":
    main()
