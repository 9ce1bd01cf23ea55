"""What the module of a file format supplies."""

from collections.abc import Callable
from typing import NamedTuple

from xframe_ckpt.base import OutputError, SourceFile
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats.plan import FilePlan


def _read_only(checkpoint: Checkpoint) -> FilePlan:
    raise OutputError("xframe_ckpt reads this format, but does not write it. Write a .safetensors file.")


class FileFormat(NamedTuple):
    name: str  # as `format=` spells it
    looks_like: Callable[[bytes], bool]  # gets a file's first bytes
    read: Callable[[SourceFile], Checkpoint | None]  # None if it is another format that starts alike, as zips do
    weight_suffixes: tuple[str, ...] = ()  # a file with one of these is taken for the weights in a model's folder

    # Only for a format that can be written:
    plan: Callable[..., FilePlan] = _read_only
    suffixes: tuple[str, ...] = ()  # an output path with one of these gets this format
    layout: str | None = None  # the layout that such a path implies
    usual_name: str | None = None  # the file's name in a model's folder, if libraries look for one
