"""Every refusal is a `CheckpointError`. Its message names the file, the key, the cause and the way on."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Collection
from numbers import Real

from xframe_ckpt.base.text import did_you_mean, on_command_line, printable


class CheckpointError(Exception):
    """xframe_ckpt refused to go on."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))


class SourceError(CheckpointError):
    """A source is missing, damaged or not a checkpoint."""


class OutputError(CheckpointError):
    """The output could not be written. Whatever was at its path is unchanged."""


class LayoutError(CheckpointError):
    """There is not enough evidence to tell how a tensor is stored."""


class MismatchError(CheckpointError):
    """Keys, shapes, dtypes or values do not fit their destination, which is unchanged."""


class RuleError(CheckpointError):
    """A rule is malformed, does not apply, or has no inverse."""


class DiffError(CheckpointError):
    """A diff does not go with its base, or was taken for a model."""


def check_choice(
    name: str, value: object, choices: Collection[str], error: type[CheckpointError] = CheckpointError
) -> None:
    if not isinstance(value, str) or value not in choices:
        hint = did_you_mean(str(value), choices)
        raise error(f"{name} is {value!r}, but must be one of {', '.join(choices)}.{hint}")


def check_tolerance(tolerance: float) -> None:
    if not (isinstance(tolerance, Real) and tolerance >= 0):
        raise CheckpointError(f"tolerance is {tolerance!r}, but must be a number, zero or more.")


def warned(notes: list[str]) -> list[str]:
    """A program may never look at its report, so a loss is also a warning, at the line that called us."""
    for note in () if on_command_line.get() else notes:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = sum(1 for _ in itertools.takewhile(lambda module: module.startswith("xframe_ckpt"), modules))
        warnings.warn(printable(note), stacklevel=ours + 1)
    return notes
