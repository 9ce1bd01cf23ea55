"""transformers' Trainer and accelerate keep each part of their state in a file of its own, beside the weights."""

import re
from functools import partial
from typing import Any

from xframe_ckpt.base.paths import AnyPath, is_dir, is_file
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import folders
from xframe_ckpt.formats.reading import read_json
from xframe_ckpt.transforms.trainers.state import contents, nested, read_distributed, refuse_optimizer, with_state

_PART = re.compile(r"((?:optimizer|scheduler|scaler)(?:_\d+)?)\.(?:pt|bin)")


def add_state(weights: Checkpoint) -> Checkpoint:
    if weights.folder is None:
        return weights
    # Under DeepSpeed or FSDP, the weights have a folder of their own in the step's.
    is_inner = re.fullmatch(r"global_step\d+|pytorch_model(_fsdp_0)?", weights.folder.name)
    folder, state = weights.folder.parent if is_inner else weights.folder, dict[str, Any]()
    for name in folders.file_names(folder):
        if found := _PART.fullmatch(name):
            state[found[1]] = partial(contents, folder / name)
        elif re.match(r"optimizer.*rank\d+", name):
            state["optimizer"] = partial(
                refuse_optimizer, f"{folder / name} has FSDP's flat state, with no names or shapes."
            )
    if is_dir(folder / "optimizer_0"):
        state["optimizer"] = partial(_sharded_optimizer, folder / "optimizer_0")
    if is_file(path := folder / "trainer_state.json"):
        state |= {"trainer_state": partial(read_json, path), "step": lambda: read_json(path).get("global_step")}
    return with_state(weights, state)


def _sharded_optimizer(folder: AnyPath) -> Any:
    found = read_distributed(folder)
    return found and nested(found).get("optimizer")
