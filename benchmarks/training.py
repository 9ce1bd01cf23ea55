"""Consolidating ZeRO 3 beside DeepSpeed's zero_to_fp32, and how long a save stops training. Linux only."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import llama
import run

RANKS = 4
TRAINERS = Path(__file__).parents[1] / ".venv-trainers"
ZERO_TO_FP32 = """
import sys
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert
convert(*sys.argv[1:], safe_serialization=True)
"""


def write_zero3(folder, layers):
    """With the fields that both readers need. The moments are left out, since neither reads them."""
    import torch

    shapes, step = (
        {f"{name}.weight": torch.Size(shape) for name, shape in llama.shapes(layers).items()},
        folder / "global_step1",
    )
    step.mkdir(parents=True)
    (folder / "latest").write_text(step.name)
    model = {"module": {key: torch.empty(0) for key in shapes}, "buffer_names": [], "param_shapes": [shapes]}
    model |= {"shared_params": {}, "dp_world_size": RANKS}
    for rank in range(RANKS):
        flat = torch.randn(sum(-(-shape.numel() // RANKS) for shape in shapes.values()))
        state = {"zero_stage": 3, "partition_count": RANKS, "fp32_flat_groups": [flat]}
        torch.save({"optimizer_state_dict": state}, step / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(model, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")


def consolidate(folder, scratch, options):
    subprocess.run([sys.executable, __file__, "--layers", str(options.layers), "--generate", folder], check=True)
    os.environ |= {"DS_ACCELERATOR": "cpu", "PYTHONPATH": str(TRAINERS)}
    inputs = sorted(folder.glob("*/*optim*"))
    floor = ["sh", "-c", 'mkdir "$0" && cp "$@" "$0"', "OUT", *inputs]
    ours = [*run.OURS, "convert", folder, "OUT", "--to", "torch"]
    job = run.Job(inputs, floor, ours, [sys.executable, "-c", ZERO_TO_FP32, folder, "OUT"], "-whole")
    settings = types.SimpleNamespace(runs=options.runs, peer_runs=1, cold=False, without_peers=not TRAINERS.exists())
    print(run.HEADER)
    print(f"| consolidate ZeRO 3 | {' | '.join(run.cells(**run.medians('zero', job, scratch, settings)))} |\n")


def stalls(folder, options):
    import torch
    import torch.distributed.checkpoint as dcp

    import xframe_ckpt as xc

    model, manager = llama.build(torch, options.layers, "bfloat16"), xc.CheckpointManager(folder / "ours", keep=1)
    saves = {
        "save": lambda step: manager.save(step, {"model": model}) and None,
        "save(wait=False)": lambda step: manager.save(step, {"model": model}, wait=False) and manager.wait,
        "torch's async_save": lambda step: dcp.async_save(model.state_dict(), checkpoint_id=folder / "dcp").result,
    }
    seconds = {name: [] for name in saves}
    for step, name in enumerate(list(saves) * (options.runs + 1)):
        os.sync()
        start = time.perf_counter()
        finish = saves[name](step)
        seconds[name].append(time.perf_counter() - start)
        if finish:
            finish()
    medians = {name: statistics.median(own[1:]) for name, own in seconds.items()}
    print("| Call | First stall | Later stalls | Times the blocking save |\n|---|--:|--:|--:|")
    for name, own in seconds.items():
        print(f"| {name} | {own[0]:.2f} s | {medians[name]:.2f} s | {medians[name] / medians['save']:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=10, help="10 make 2.3 GB of float32, or 1.1 GB of bfloat16")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--generate", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.generate:
        write_zero3(arguments.generate, arguments.layers)
        sys.exit()
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as output:
        consolidate(Path(data, "zero"), Path(output), arguments)
        stalls(Path(output), arguments)
