"""accelerate numbers the models, optimizers and other objects of each kind in the order in which it was given them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from xframe_ckpt.base import some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import folders
from xframe_ckpt.transforms.trainers.state import contents, with_state

_OTHER = re.compile(r"(?:pytorch_)?(model_\d+|custom_checkpoint_\d+)\.(?:safetensors|bin|pkl)")


def notes(names: Sequence[str]) -> list[str]:
    """For a job that takes one model from a folder with these files."""
    others = list(_others(names).values())
    return [
        f"Took accelerate's first model, and ignored {some(others)}. To take one of those, give the path of its file."
    ] * bool(others)


def add_state(weights: Checkpoint) -> Checkpoint:
    if (folder := weights.folder) is None:
        return weights
    names = folders.file_names(folder)
    weights = with_state(weights, {part: partial(contents, folder / name) for part, name in _others(names).items()})
    state = weights.origin.training_state
    kinds = [kind for kind in ("optimizer", "scheduler") if f"{kind}_1" in state]
    unpaired = tuple(name for name in state if name.partition("_")[0] in kinds)
    kept = tuple(note for note in weights.notes if note not in notes(names))
    return replace(weights, notes=kept, origin=replace(weights.origin, unpaired=unpaired))


def _others(names: Sequence[str]) -> dict[str, str]:
    is_accelerates = any(name.startswith("random_states_") for name in names)
    return {found[1]: name for name in names if is_accelerates and (found := _OTHER.fullmatch(name))}
