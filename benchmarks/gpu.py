"""Loads a Llama onto a GPU and saves it again, beside other loaders and a plain pinned copy. Linux only.

It runs from a bare checkout. Each figure is the median of first calls in fresh processes, into a model that is already
on the device, with the file in the page cache. Every result is checked against the same weights.
"""

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_contenders import CONTENDERS, SAFETENSORS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
FAST_LOADERS = ("fastsafetensors", "runai_model_streamer", "instanttensor")


class Failure(Exception):
    """A contender gave no result. The message fits in a table's cell."""


def build_kernels():
    if (ROOT / "setup.py").exists():
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode or not has_kernels():
            print(f"The kernels did not build:\n{done.stdout[-2000:]}", file=sys.stderr)


def has_kernels():
    return any((ROOT / "xframe_ckpt").rglob("*.so"))


def in_fresh_process(name, folder, options):
    paths = [ROOT, ROOT / "adapters", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, HERE / "gpu_contenders.py", name, folder, str(options.layers), options.device]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=options.timeout)
    except subprocess.TimeoutExpired:
        raise Failure(f"no result in {options.timeout} s") from None
    if found := re.search(r"^result: (.*)", done.stdout, re.MULTILINE):
        return json.loads(found[1])
    if name.startswith("xc."):  # our own failure deserves its traceback
        print(done.stderr, file=sys.stderr)
    last_line = done.stderr.strip().rpartition("\n")[2]
    raise Failure(last_line.replace("|", "/")[:200] or f"exit status {done.returncode}")


def warm(path):
    """Before every run, since another contender may have pushed the file out of the page cache."""
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def run_once(name, folder, options):
    contender = CONTENDERS[name]
    if contender.package in FAST_LOADERS and not importlib.util.find_spec(contender.package):
        raise Failure("not installed")
    if contender.kind == "load":
        warm(folder / contender.file)
    try:
        return in_fresh_process(name, folder, options)
    finally:
        if contender.kind == "save":
            (folder / contender.file).unlink(missing_ok=True)


def measure(name, folder, options):
    runs = [run_once(name, folder, options) for _ in range(options.runs)]
    if not all(run.get("agrees", True) for run in runs):
        raise Failure("WRONG TENSORS")
    return {field: statistics.median(run[field] for run in runs) for field in ("seconds", "device", "host")}


def print_contenders(names, folder, options):
    """Gives the results of those that ran and agreed."""
    size, results = (folder / SAFETENSORS).stat().st_size, {}
    print("| Contender | Seconds | GB/s | Extra device memory | Extra host memory | Result |")
    print("|---|--:|--:|--:|--:|---|")
    for name in names:
        try:
            result = results[name] = measure(name, folder, options)
        except Failure as failure:
            cells = ["", "", "", "", str(failure)]
        else:
            cells = [f"{result['seconds']:.3f}", f"{size / 1e9 / result['seconds']:.1f}"]
            cells += [f"{result[side] / 2**20:,.0f} MiB" for side in ("device", "host")]
            cells += ["ceiling" if CONTENDERS[name].kind == "ceiling" else "agrees"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return results


def targets(results):
    """Each as its name, its figure (None if a side did not run), "at least" or "at most", and its limit."""

    def best_load(*packages):
        names = [name for name in results if CONTENDERS[name].kind == "load"]
        names = [name for name in names if CONTENDERS[name].package.partition(".")[0] in packages]
        return min(names, key=lambda name: results[name]["seconds"], default=None)

    def ratio(a, b):
        return results[a]["seconds"] / results[b]["seconds"] if a in results and b in results else None

    def most(side):
        return max((result[side] / 2**20 for name, result in results.items() if name.startswith("xc.")), default=None)

    load, paddle_load = "xc.load .safetensors", "xc.load .pdparams"
    stock, fast = best_load("safetensors"), best_load(*FAST_LOADERS)
    yield f"load: speed-up over safetensors' best way ({stock or 'none ran'})", ratio(stock, load), "at least", 2
    yield f"load: speed-up over the best fast loader ({fast or 'none ran'})", ratio(fast, load), "at least", 1
    yield "load .pdparams: time over our load of .safetensors", ratio(paddle_load, load), "at most", 1.25
    yield "load .pdparams: time over the best fast loader", ratio(paddle_load, fast), "at most", 1.25
    for suffix in (".safetensors", ".pt"):
        yield f"save {suffix}: speed-up over torch.save", ratio("torch.save", f"xc.save {suffix}"), "at least", 2
    yield "our most extra device memory, MiB", most("device"), "at most", 256
    yield "our most extra host memory, MiB", most("host"), "at most", 1024


def print_targets(results):
    print("\n| Target | Limit | Measured | Verdict |\n|---|--:|--:|---|")
    for name, figure, side, limit in targets(results):
        if figure is None:
            print(f"| {name} | {side} {limit} |  | not measured |")
        else:
            is_met = figure >= limit if side == "at least" else figure <= limit
            print(f"| {name} | {side} {limit} | {figure:,.2f} | {'met' if is_met else 'not met'} |")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu only tries the script: its figures say nothing of GPUs")
    parser.add_argument("--layers", type=int, default=68, help="68 make 6.3 GB")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="run the contenders with any of these words")
    parser.add_argument("--folder", help="where to put the files, which take three times the model's size")
    parser.add_argument("--timeout", type=int, default=180, help="seconds that one process may take")
    parser.add_argument("--no-build", action="store_true", help="use the compiled kernels as they are")
    options = parser.parse_args()
    if options.device == "cuda":
        options.device = "cuda:0"
    return options


def main():
    options = parse_options()
    if not options.no_build:
        build_kernels()
    names = [name for name in CONTENDERS if any(word in name for word in options.only)]
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        folder = Path(temporary)
        try:
            machine = in_fresh_process("generate", folder, options)
        except Failure as failure:
            sys.exit(f"Cannot write the model: {failure}")
        os.sync()  # so that no run pays for these writes
        print(
            f"{(folder / SAFETENSORS).stat().st_size / 1e9:.1f} GB of bfloat16 on {machine['device']}, with "
            f"{len(os.sched_getaffinity(0))} cores, torch {machine['torch']} and "
            f"{'compiled' if has_kernels() else 'numpy'} kernels. Runs of each: {options.runs}.\n"
        )
        results = print_contenders(names, folder, options)
    print_targets(results)
    if failed := [name for name in names if name.startswith("xc.") and name not in results]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
