"""Paddle keeps a checkpoint in several files of one stem. PaddleOCR, PaddleClas and PaddleDetection add their own."""

from dataclasses import replace
from functools import partial
from typing import Any

from xframe_ckpt.base.paths import is_file
from xframe_ckpt.checkpoint import Checkpoint, Format, tree
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.transforms.trainers.state import contents, with_state

_SUFFIXES = {".pdopt": "optimizer", ".states": "states", ".pdstates": "states", ".pdscaler": "scaler"}


def add_state(weights: Checkpoint) -> Checkpoint:
    if weights.origin.format is not Format.PDPARAMS or weights.origin.ranks or len(weights.files) != 1:
        return weights
    path = weights.files[0]
    found = {name: own for suffix, name in _SUFFIXES.items() if is_file(own := path.with_suffix(suffix))}
    state: dict[str, Any] = {name: partial(contents, own) for name, own in found.items()}
    if "optimizer" in found:  # PaddleDetection keeps the epoch there
        state["last_epoch"] = lambda: dict(tree.children(contents(found["optimizer"]))).get("last_epoch")
    if is_file(average := path.with_suffix(".ema.pdparams")):
        state["ema"] = partial(_entries, read_file(average))
    if is_file(trained := path.with_suffix(".pdema")):
        state["ema"] = partial(_entries, weights)
        note = f"{path.name} holds averaged weights, so the trained weights were taken from {trained.name}."
        weights = replace(read_file(trained), origin=weights.origin, config=weights.config).noting(note)
    return with_state(weights, state)


def _entries(checkpoint: Checkpoint) -> Any:
    return tree.filled(checkpoint.skeleton, checkpoint.entries)
