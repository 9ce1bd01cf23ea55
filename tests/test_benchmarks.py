"""The benchmarks run, on a tiny model, and their contenders agree. Times are never checked."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import xframe_ckpt as xc
from kit import values

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")]


def tables(script, *flags, paths=(), sized=True, width=128):
    """Each printed table, as its rows' cells by their first cell."""
    environment = os.environ | {"LLAMA_WIDTH": str(width), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, ROOT / "benchmarks" / script, *["--layers", "1"] * sized, "--runs", "1", *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    blocks = [block.splitlines()[2:] for block in done.stdout.split("\n\n") if block.startswith("|")]
    rows = [[[cell.strip() for cell in line.split("|")[1:-1]] for line in block] for block in blocks]
    return [{name: cells for name, *cells in table} for table in rows]


def test_each_cpu_job_agrees_with_its_peer_and_has_a_floor(torch):
    only = ["dtype float16", "float16 delta", "FP8", "split", "safetensors into torch", "inspect .pt"]
    (rows,) = tables(
        "run.py", "--only", *only, paths=[ROOT, ROOT / "adapters"], width=512
    )  # FP8's peer needs whole blocks
    assert list(rows) == [
        "safetensors to .pdparams, --dtype float16",
        ".pdparams to safetensors, --dtype float16",
        "apply a bfloat16 delta",
        "apply a float16 delta",
        "dequantize FP8 to bfloat16",
        "split to 4 ranks",
        "load safetensors into torch",
        "inspect .pt",
    ]
    assert [name for name, cells in rows.items() if not all(cells)] == ["inspect .pt"]  # it has no peer
    assert all(float(cells[-1]) > 0 for cells in rows.values())


def test_the_gpu_benchmark_reports_agreement_and_peers_that_fail(torch, tmp_path):
    (tmp_path / "runai_model_streamer.py").write_text("raise OSError('no driver')")
    loads_nothing = "from unittest.mock import MagicMock\nsafe_open = MagicMock()"
    (tmp_path / "instanttensor.py").write_text(loads_nothing)
    only = ["to the host", "xc.", "safetensors safe_open", "torch.save", "runai", "instanttensor direct"]
    rows, targets = tables("gpu.py", "--device", "cpu", "--no-build", "--only", *only, paths=[tmp_path])
    assert {name: cells[-1] for name, cells in rows.items()} == {
        "pinned copy to the host": "ceiling",
        "xc.load .safetensors": "agrees",
        "xc.load .pdparams": "agrees",
        "safetensors safe_open": "agrees",
        "runai-model-streamer": "OSError: no driver",
        "instanttensor direct": "WRONG TENSORS",
        "xc.save .safetensors": "agrees",
        "xc.save .pt": "agrees",
        "torch.save": "agrees",
    }
    assert len(targets) == 8
    for name, (*_, verdict) in targets.items():
        assert verdict in (["not measured"] if "fast loader" in name else ["met", "not met"])


def test_the_training_benchmark_runs(torch):
    zero, stalls = tables("training.py", paths=[ROOT, ROOT / "adapters"])
    assert list(zero) == ["consolidate ZeRO 3"] and len(stalls) == 3


def test_the_diff_benchmark_runs(tmp_path):
    paths = [tmp_path / f"{seed}.safetensors" for seed in range(2)]
    for seed, path in enumerate(paths):
        xc.save({"w": values((64, 64), "bfloat16", seed)}, path)
    for table in tables("diffs.py", *paths, paths=[ROOT], sized=False):
        assert list(table)[:2] == ["compact", "zstd of the XOR"]


def test_the_remote_benchmark_runs():
    pytest.importorskip("aiohttp")
    (rows,) = tables("remote.py", "--delay", "0", paths=[ROOT, ROOT / "adapters"])
    assert len(rows) == 3 and all(float(cells[-2]) > 0 for cells in rows.values())
