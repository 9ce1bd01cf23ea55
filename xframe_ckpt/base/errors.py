"""Errors are data: the problem, where it is, and the options that would fix it.

The code that finds a problem does not know who called it. The public call (`api.boundary`) or the command
(`cli.errors`) keeps the fixes that it can take, and spells them as arguments or as flags.
"""

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

from xframe_ckpt.base.text import did_you_mean, printable


class Fix(NamedTuple):
    """One way past an error. A value of `...` in `options` is one that only the user knows."""

    purpose: str  # completes "To ..."
    options: Mapping[str, Any] = {}
    call: str | None = None  # the public call to use, if the one that failed lacks these options

    def as_python(self) -> str:
        arguments = [f"{name}={_literal(value)}" for name, value in self.options.items()]
        return f"use xc.{self.call}({', '.join(['...', *arguments])})" if self.call else f"pass {', '.join(arguments)}"


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_literal(item)}" for name, item in value.items()) + "}"
    return "..." if value is ... else repr(value)


class CheckpointError(Exception):
    """The base class of every error that xframe_ckpt raises.

    A bad argument raises this class, or the subclass for what the argument is about. Catch only the classes that
    `xframe_ckpt` exports; any further subclass is private. Besides its message, an error holds the same facts as data.

    Attributes:
        problem: What is wrong, as text.
        where: What was being done, outermost first, such as `["Cannot restore 'ema'"]`.
        details: A dict of what the message lists, in full, under names such as `missing`, `unexpected`, `mismatched`,
            `places` and `keys`.
        fixes: A list of ways to get past the error. Each has a `purpose` as text, and `options`, a dict of keyword
            arguments. Pass those to the call that failed, or to the function named by `call` if that is not None. A
            value of `...` is for you to fill in.

    Example:
        import torch

        model = torch.nn.Linear(4, 2)
        state = {"student": model.state_dict(), "teacher": torch.nn.Linear(4, 2).state_dict()}
        try:
            xc.load(model, state)
        except xc.MismatchError as error:
            assert error.details["places"] == ["student/", "teacher/"]
            xc.load(model, state, **error.fixes[0].options)
    """

    def __init__(self, message: str, *fixes: Fix, **details: Any) -> None:
        self.problem, self.details, self.where = message, details, list[str]()
        self.all_fixes = list(fixes)  # with those that this call lacks, which a call further out may have
        self.show_fixes(fixes)

    def show_fixes(self, fixes: Iterable[Fix], spell: Callable[[Fix], str] = Fix.as_python) -> None:
        """Word the message with these fixes."""
        self.fixes = list(fixes)
        lines = [*": ".join([*self.where, self.problem]).split("\n")]
        lines += [f"To {fix.purpose}, {spell(fix)}" for fix in self.fixes]
        self.args = ("\n".join(map(printable, lines)),)

    def usable_fixes(self, options: Collection[str]) -> list[Fix]:
        """The fixes for a caller that has these options: those that it can take, and those that name another call."""
        found = (f._replace(call=None) if f.options and set(f.options) <= set(options) else f for f in self.all_fixes)
        return [fix for fix in found if fix.call or set(fix.options) <= set(options)]


class SourceError(CheckpointError):
    """A source is missing, damaged or not a checkpoint."""


class DamagedError(SourceError):
    """A file's bytes are wrong. Never for a sound file that we do not support."""


class ContentsError(SourceError):
    """A problem found by code that does not know the file's name. `formats.reading.parsing` adds that."""


class OutputError(CheckpointError):
    """The output could not be written. Whatever was at its path is unchanged."""


class LayoutError(CheckpointError):
    """Nothing shows how a tensor is stored, or the arguments contradict what does.

    The usual fixes are `layout`, `roles` and `like`.
    """


class MismatchError(CheckpointError):
    """Keys, shapes, dtypes, values or counts do not fit their destination, which is unchanged."""


class RuleError(CheckpointError):
    """A rule is malformed, does not apply, or has no inverse."""


class DiffError(CheckpointError):
    """A diff or an adapter does not fit its base, or was given where a whole model is needed."""


class CheckpointWarning(UserWarning):
    """A note that a program should not miss. The command hides these, because it prints the report."""


@contextmanager
def about(where: str) -> Iterator[None]:
    """Add to any error in the block what was being done, as in "Cannot read 'fc.weight'"."""
    try:
        yield
    except CheckpointError as error:
        error.where.insert(0, where)
        error.show_fixes(error.fixes)
        raise


def check_choice(
    name: str, value: object, choices: Collection[str], error: type[CheckpointError] = CheckpointError
) -> None:
    if not isinstance(value, str) or value not in choices:
        hint = did_you_mean(str(value), choices)
        raise error(f"{name} is {value!r}, but must be one of {', '.join(choices)}.{hint}", choices=list(choices))


def check_tolerance(tolerance: float) -> None:
    if not (isinstance(tolerance, Real) and tolerance >= 0):
        raise CheckpointError(f"tolerance is {tolerance!r}, but must be a number, zero or more.")


def warn(notes: list[str]) -> list[str]:
    """Warn of each note at the line that called us, since a program may never read its report. Returns the notes."""
    for note in notes:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = sum(1 for _ in itertools.takewhile(lambda module: module.startswith("xframe_ckpt"), modules))
        warnings.warn(printable(note), CheckpointWarning, stacklevel=ours + 1)
    return notes
