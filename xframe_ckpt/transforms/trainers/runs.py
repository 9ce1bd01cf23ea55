"""Finding the latest step in a training run's folder."""

import math
import re
from collections.abc import Iterable

from xframe_ckpt.base import SourceError
from xframe_ckpt.base.paths import AnyPath, is_dir, is_file, listing, open_file
from xframe_ckpt.checkpoint import tree
from xframe_ckpt.formats import folders
from xframe_ckpt.formats.detect import read_file

# Trainer's and PaddleNLP's, accelerate's, ours, DeepSpeed's and Megatron's.
_STEP_FOLDER = re.compile(r"(?:checkpoint[-_]|step-|global_step|iter_)(\d{1,18})")
# Lightning adds a version to a name that is taken.
_LIGHTNING = re.compile(r"(?:last|epoch=\d+-step=(?P<step>\d{1,18}))(?:-v(?P<version>\d{1,9}))?\.ckpt")
# PaddleDetection's, PaddleOCR's and PaddleClas's.
_STEP_FILE = re.compile(r"(?:(?:iter_)?epoch_)?(\d{1,18})\.pdparams")
_LAST_FILES = ("latest.pdparams", "model_final.pdparams")


def named_step(folder: AnyPath) -> AnyPath | None:
    """The step that DeepSpeed or Megatron names as the latest, in a text file."""
    for name in ("latest", "latest_checkpointed_iteration.txt"):
        if is_file(folder / name):
            tag = open_file(folder / name).read_text_file().decode(errors="replace").strip()
            tag = f"iter_{tag:0>7}" if name != "latest" and tag.isdecimal() else tag
            if tag not in listing(folder):
                raise SourceError(f"{folder / name} names the step {tag[:100]!r}, which is not in that folder.")
            return folder / tag
    return None


def latest_step(folder: AnyPath) -> AnyPath | None:
    if named := named_step(folder):
        return named
    names = sorted(listing(folder))
    if name := _highest(_STEP_FOLDER, names):
        return folder / name
    if files := list(filter(None, map(_LIGHTNING.fullmatch, names))):
        return folder / _latest_of_lightning(folder, files)
    if last := next((name for name in _LAST_FILES if name in names), None):
        return folder / last
    if name := _highest(_STEP_FILE, names):
        return folder / name
    return latest_step(folder / "checkpoints") if is_dir(folder / "checkpoints") else None


def _highest(pattern: re.Pattern[str], names: Iterable[str]) -> str | None:
    steps = {int(found[1]): name for name in names if (found := pattern.fullmatch(name))}
    return steps[max(steps)] if steps else None


def note_on_steps(folder: AnyPath) -> list[str]:
    """A model at the top of a run may be its last or its best, or be left from before the run was resumed."""
    latest = _highest(_STEP_FOLDER, listing(folder))
    note = f"Took the model at the top of the run, which may be older than its latest step. For that, give {latest}."
    return [note] if latest else []


def _latest_of_lightning(folder: AnyPath, files: list[re.Match[str]]) -> str:
    """The highest step, and of that the highest version."""
    if len(files) == 1:
        return files[0][0]
    versions = {found[0]: int(found["version"] or 0) for found in files}
    steps = {found[0]: int(found["step"]) if found["step"] else _step_in(folder / found[0]) for found in files}
    lasts = sorted((found[0] for found in files if not found["step"]), key=versions.__getitem__)
    if lasts and steps[furthest := max(lasts, key=steps.__getitem__)] > steps[lasts[-1]]:
        raise SourceError(
            f"{folder} holds several runs. {lasts[-1]} is from the latest run, but {furthest} has a higher step. Give "
            "the path of the file that you want."
        )
    return max(steps, key=lambda name: (steps[name], versions[name], name in lasts))


def _step_in(last: AnyPath) -> float:
    """The step in a last.ckpt. If it has none, it counts as the latest."""
    path = last / "meta.pt" if is_dir(last) else last
    step = dict(tree.children(read_file(path).skeleton)).get("global_step") if is_file(path) else None
    return step if isinstance(step, int) else math.inf


def step_to_open(folder: AnyPath, names: list[str]) -> AnyPath | None:
    """None if the folder has a checkpoint of its own, as a finished run's does."""
    weights = [name for name in names if folders.has_weights_suffix(name) and name != "training_args.bin"]
    is_run = not weights or (len(weights) > 1 and not any(map(folders.is_weights, weights)))
    return latest_step(folder) if is_run else None
