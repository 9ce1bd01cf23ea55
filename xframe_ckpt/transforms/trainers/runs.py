"""A run's folder means its latest step."""

import os
import re
from pathlib import Path

from xframe_ckpt.base import SourceError, SourceFile
from xframe_ckpt.formats import folders

# Trainer's and PaddleNLP's, accelerate's, ours, DeepSpeed's and Megatron's.
_STEP_FOLDER = re.compile(r"(?:checkpoint[-_]|step-|global_step|iter_)(\d{1,18})")
# Lightning's and PaddleDetection's, and then PaddleOCR's and PaddleClas's.
_STEP_FILE = re.compile(r"(?:epoch=\d+-step=(\d{1,18})\.ckpt)|(?:(?:iter_)?epoch_)?(\d{1,18})\.pdparams")
_LAST_FILES = ("last.ckpt", "latest.pdparams", "model_final.pdparams")


def named_step(folder: Path) -> Path | None:
    """DeepSpeed and Megatron name it in a text file."""
    for name in ("latest", "latest_checkpointed_iteration.txt"):
        if os.path.isfile(folder / name):
            tag = SourceFile(folder / name).read_text_file().decode(errors="replace").strip()
            tag = f"iter_{tag:0>7}" if name != "latest" and tag.isdecimal() else tag
            if tag not in os.listdir(folder):
                raise SourceError(f"{folder / name} names the step {tag[:100]!r}, which is not in that folder.")
            return folder / tag
    return None


def latest_step(folder: Path) -> Path | None:
    if named := named_step(folder):
        return named
    names = sorted(os.listdir(folder))
    if steps := {int(found[1]): name for name in names if (found := _STEP_FOLDER.fullmatch(name))}:
        return folder / steps[max(steps)]
    if last := next((name for name in _LAST_FILES if name in names), None):
        return folder / last
    if steps := {int(found[1] or found[2]): name for name in names if (found := _STEP_FILE.fullmatch(name))}:
        return folder / steps[max(steps)]
    return latest_step(folder / "checkpoints") if os.path.isdir(folder / "checkpoints") else None


def step_to_open(folder: Path, names: list[str]) -> Path | None:
    """None if the folder has a checkpoint of its own, as a finished run's does."""
    weights = [name for name in names if folders.has_weights_suffix(name) and name != "training_args.bin"]
    is_run = not weights or (len(weights) > 1 and not any(map(folders.is_weights, weights)))
    return latest_step(folder) if is_run else None
