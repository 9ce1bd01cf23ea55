"""Every format of a single file. A new one is a module, and a line in `FORMATS`."""

from collections.abc import Callable
from typing import NamedTuple

from xframe_ckpt.base import OutputError, SourceFile
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import npy_file, npz_file, paddle_file, paddle_inference, safetensors_file, torch_file
from xframe_ckpt.formats.plan import FilePlan


def _read_only(checkpoint: Checkpoint) -> FilePlan:
    raise OutputError("This format is read, but not written. Write a .safetensors file.")


class Format(NamedTuple):
    name: str  # as `format=` spells it
    suffixes: tuple[str, ...]  # that choose it for an output; none if it is only read
    layout: str | None  # what an output of this format is taken to be for
    looks_like: Callable[[bytes], bool]  # from a file's first bytes
    read: Callable[[SourceFile], Checkpoint | None]  # None if it is another format that starts alike, as zips do
    plan: Callable[..., FilePlan] = _read_only


_PADDLE_SUFFIXES = (".pdparams", ".pdopt", ".pdtensor")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar")

# Readers are tried in order: a safetensors file can start as a pickle does, and a legacy torch file is pickles.
FORMATS = [
    Format(
        "safetensors",
        (".safetensors",),
        "torch",
        safetensors_file.looks_like,
        safetensors_file.read,
        safetensors_file.plan,
    ),
    Format("torch (legacy)", (), "torch", torch_file.looks_legacy, torch_file.read_legacy),
    Format("pdparams", _PADDLE_SUFFIXES, "paddle", paddle_file.looks_like, paddle_file.read, paddle_file.plan),
    Format("torch", _TORCH_SUFFIXES, "torch", torch_file.looks_like, torch_file.read, torch_file.plan),
    Format("npz", (".npz",), None, npz_file.looks_like, npz_file.read, npz_file.plan),
    Format("npy", (), None, npy_file.looks_like, npy_file.read),
    Format("Paddle inference", (), "paddle", paddle_inference.looks_like, paddle_inference.read),
]
