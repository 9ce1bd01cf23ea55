"""Runs each job beside what a user would do instead, and beside `cp`, as whole processes. Linux only.

Prints a table of medians, after checking that both sides gave the same tensors.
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

HERE = Path(__file__).parent
OURS, PEER = [sys.executable, "-m", "xframe_ckpt"], [sys.executable, HERE / "peers.py"]
LOAD = [sys.executable, HERE / "load_call.py"]


class Job(NamedTuple):
    ours: list
    peer: list
    output: str | None = None  # "OUT" in a command stands for a path with this ending


def jobs(data, options):
    st, pd, pt = (data / name for name in ("model.safetensors", "a.pdparams", "a.pt"))
    other_dtype = "float32" if options.dtype != "float32" else "bfloat16"
    numpy = [sys.executable, "-c", "import numpy"]

    def load(framework, path, *device):
        return Job(*([*LOAD, who, framework, path, options.layers, options.dtype, *device] for who in ("ours", "peer")))

    return {
        "safetensors to .pdparams": Job([*OURS, "convert", st, "OUT"], [*PEER, "to_paddle", st, "OUT"], ".pdparams"),
        ".pdparams to safetensors": Job([*OURS, "convert", pd, "OUT"], [*PEER, "to_torch", pd, "OUT"], ".safetensors"),
        f"to .pdparams with --dtype {other_dtype}": Job(
            [*OURS, "convert", st, "OUT", "--dtype", other_dtype],
            [*PEER, "to_paddle", st, "OUT", other_dtype],
            ".pdparams",
        ),
        "apply an additive delta": Job(
            [*OURS, "apply", st, data / "delta.safetensors", "OUT"],
            [*PEER, "add", st, data / "delta.safetensors", "OUT"],
            ".safetensors",
        ),
        "split to 4 ranks": Job([*OURS, "reshard", st, "OUT", "--tp", 4], [*PEER, "split", st, "OUT", 4], "-ranks"),
        "load .pdparams into Paddle": load("paddle", pd),
        "load torch's safetensors into Paddle": load("paddle", st),
        "load safetensors into torch": load("torch", st),
        "load .pt into torch": load("torch", pt),
        **({"load safetensors into torch on a GPU": load("torch", st, "cuda")} if options.gpu else {}),
        **{f"inspect {path.suffix}": Job([*OURS, "inspect", path], numpy) for path in (st, pd, pt)},
    }


def generate(data, options):
    import xframe_ckpt as xc

    for name, seed, scale in (("model", 0, 0.02), ("delta", 1, 0.001)):
        xc.save(llama.weights(options.layers, options.dtype, seed, scale), data / f"{name}.safetensors")
        if options.without_peers:
            break
    (data / "config.json").write_text(json.dumps(llama.config(options.layers)))
    for name in () if options.without_peers else ("a.pdparams", "a.pt"):
        xc.convert(data / "model.safetensors", data / name)


def measure(command, data, options):
    """Seconds, peak bytes and a digest. A load reports its own, for the call alone."""
    os.sync()  # so that no run pays for the last one's writes
    if options.cold:
        for path in filter(Path.is_file, data.iterdir()):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{command} failed:\n{printed}")
    if command[:2] == LOAD:
        return json.loads(printed.splitlines()[-1])
    return {"seconds": seconds, "memory": usage.ru_maxrss << 10, "digest": None}


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def medians(commands, data, options, runs):
    """For each (command, output). They take turns, so that a machine whose speed drifts slows them all alike."""
    results = [[] for _ in commands]
    for _ in range(runs):
        for (command, output), own in zip(commands, results):
            remove(output)
            own.append(measure([output if part == "OUT" else part for part in command], data, options))
            if command[0] == "cp":
                remove(output)
    return [
        {**own[-1], **{name: statistics.median(run[name] for run in own) for name in ("seconds", "memory")}}
        for own in results
    ]


def check_agreement(name, ours, peer):
    pairs = [(ours / path.name, path) for path in peer.iterdir()] if peer.is_dir() else [(ours, peer)]
    for pair in pairs:
        if subprocess.run([*OURS, "compare", *pair], capture_output=True).returncode:
            sys.exit(f"{name}: the outputs differ")


def benchmark(data, scratch, options):
    print(f"{(data / 'model.safetensors').stat().st_size / 1e9:.1f} GB of {options.dtype}.\n")
    print("| Job | Ours | Memory | Peer | Memory | Speed-up | Times `cp` |\n|---|--:|--:|--:|--:|--:|--:|")
    for name, job in jobs(data, options).items():
        if any(word in name for word in options.only):
            print(f"| {name} | {' | '.join(cells(name, job, data, scratch, options))} |", flush=True)


def cells(name, job, data, scratch, options):
    outputs = {who: scratch / f"{who}{job.output or ''}" for who in ("cp", "ours", "peer")}
    commands = {"cp": ["cp", data / "model.safetensors", "OUT"], "ours": job.ours, "peer": job.peer}
    sides = ["cp"] * bool(job.output) + ["ours"] + ["peer"] * (not options.without_peers)
    runs = options.runs * (5 if name.startswith("inspect") else 1)
    found = dict(zip(sides, medians([(commands[who], outputs[who]) for who in sides], data, options, runs)))
    ours, peer, copy = found["ours"], found.get("peer"), found.get("cp")
    if peer and ours["digest"] != peer["digest"]:
        sys.exit(f"{name}: the models differ")
    if peer and job.output:
        check_agreement(name, outputs["ours"], outputs["peer"])
    for output in outputs.values():
        remove(output)
    for side in (ours, peer):
        yield from (f"{side['seconds']:.2f} s", f"{side['memory'] / 2**20:,.0f} MiB") if side else ("", "")
    yield f"{peer['seconds'] / ours['seconds']:.2f}x" if peer else ""
    yield f"{ours['seconds'] / copy['seconds']:.1f}" if copy else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--layers", type=int, default=22, help="22 make 2.2 GB of bfloat16, and 247 make 22 GB")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="run the jobs with any of these words in their names")
    parser.add_argument("--cold", action="store_true", help="drop the inputs from the page cache before each run")
    parser.add_argument("--gpu", action="store_true", help="add the load onto a CUDA device")
    parser.add_argument("--without-peers", action="store_true", help="for sizes that they cannot hold in memory")
    parser.add_argument("--generate", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.generate:
        generate(options.generate, options)
        return
    compileall.compile_dir(HERE.parent / "xframe_ckpt", quiet=1)  # as installing it would
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as scratch:
        # In another process, because a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, *sys.argv, "--generate", data], check=True)
        benchmark(Path(data), Path(scratch), options)


if __name__ == "__main__":
    main()
