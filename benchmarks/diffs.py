"""The size and speed of compact diffs, beside zstd of the XOR and ZipNN's delta. Linux only.

The models are SmolLM2-135M and its Instruct version, or two files that you give. The second table is for the same base
with 1% of its values moved by a step or two. Each job is a whole process. ZipNN is taken from .venv-zipnn.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import run

ZIPNN = Path(__file__).parents[1] / ".venv-zipnn"
COPY = "import sys, xframe_ckpt as xc; xc.save({k: t.numpy() for k, t in xc.open(sys.argv[1]).items()}, sys.argv[2])"
NUDGE = """
import sys, numpy as np, xframe_ckpt as xc
random, state = np.random.default_rng(0), {key: tensor.numpy() for key, tensor in xc.open(sys.argv[1]).items()}
for weight in state.values():
    bits = weight.reshape(-1).view(f"u{weight.itemsize}")
    places = random.choice(bits.size, bits.size // 100, replace=False)
    bits[places] += random.choice([-2, -1, 1, 2], len(places)).astype(bits.dtype)
xc.save(state, sys.argv[2])
"""
# The peers work on the files' bytes, so their tensors must lie in the same places.
PEERS = {
    "zstd of the XOR": """
import sys, numpy as np, zstandard
job, base, source, output = sys.argv[1:]
squeeze = zstandard.ZstdCompressor(level=1, threads=-1).stream_writer if job == "diff" else lambda file: file
inflate = zstandard.ZstdDecompressor().stream_reader if job == "apply" else lambda file: file
with open(base, "rb") as old, inflate(open(source, "rb")) as new, squeeze(open(output, "wb")) as out:
    while block := new.read(2 << 20):
        out.write(np.frombuffer(block, "u1") ^ np.frombuffer(old.read(len(block)), "u1"))
""",
    "ZipNN": f"""
import sys, pathlib
sys.path.append({str(ZIPNN)!r})
from zipnn import ZipNN
job, base, source, output = sys.argv[1], *map(pathlib.Path, sys.argv[2:])
codec = ZipNN(delta_compressed_type="byte", bytearray_dtype="bfloat16")
work = codec.compress if job == "diff" else codec.decompress
output.write_bytes(work(source.read_bytes(), delta_second_data=base.read_bytes()))
""",
}


def timed(command, output, runs):
    """The median seconds and MiB. The last output stays."""
    results = []
    for _ in range(runs):
        run.remove(output)
        results.append(run.measure(command, output, None, types.SimpleNamespace(cold=False)))
    return statistics.median(each["seconds"] for each in results), max(each["memory"] for each in results) / 2**20


def table(base, tuned, folder, runs):
    diff, result = folder / "diff.safetensors", folder / "result.safetensors"
    floor, _ = timed(["cp", tuned, "OUT"], result, runs)
    print(f"| Method | Size | Make | Memory | Apply | Memory | Times `cp` ({floor:.2f} s) |\n|---" + "|--:" * 6 + "|")
    peers = {name: [sys.executable, "-c", code] for name, code in PEERS.items() if name != "ZipNN" or ZIPNN.exists()}
    for name, program in {"compact": run.OURS, **peers}.items():
        made = timed([*program, "diff", base, tuned, "OUT", *["--mode", name] * (name not in peers)], diff, runs)
        applied = timed([*program, "apply", base, diff, "OUT"], result, runs)
        run.check_agreement(name, result, tuned)
        costs = " | ".join(f"{seconds:.2f} s | {memory:,.0f} MiB" for seconds, memory in (made, applied))
        print(f"| {name} | {diff.stat().st_size / tuned.stat().st_size:.2%} | {costs} | {applied[0] / floor:.1f} |")
    print()


def rates(base, tuned):
    """Without the process's start and the writing. It runs last, since a child's peak memory starts from ours."""
    import xframe_ckpt as xc
    from xframe_ckpt.tensors import executor

    diff, seconds = xc.make_diff(base, tuned, mode="compact"), []
    for _ in range(3):
        start = time.process_time()
        result = xc.apply_diff(base, diff)
        checked = time.process_time()
        for tensor in result.values():
            for _ in executor.stream(tensor):
                pass
        seconds.append((time.process_time() - checked, time.process_time() - start))
    alone, whole = (result.nbytes / min(column) / 1e6 for column in zip(*seconds))
    print(f"To {tuned.stem}: one core reads and decodes {alone:,.0f} MB/s of model, or {whole:,.0f} with the checks.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=[f"hf://HuggingFaceTB/SmolLM2-135M{end}" for end in ("", "-Instruct")]
    )
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        base, tuned, nudged = (Path(scratch, f"{name}.safetensors") for name in ("base", "tuned", "nudged"))

        for code, source, path in zip((COPY, COPY, NUDGE), (*options.models, base), (base, tuned, nudged), strict=True):
            subprocess.run([sys.executable, "-c", code, source, path], check=True)
        for path in (tuned, nudged):
            table(base, path, Path(scratch), options.runs)
        for path in (tuned, nudged):
            rates(base, path)
