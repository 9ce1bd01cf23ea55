"""What happens at the edge of every public call."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from xframe_ckpt.base import CheckpointError
from xframe_ckpt.base.storage import recording_reads
from xframe_ckpt.formats import hub

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a public call. Its errors offer only fixes that it can take, and it cannot overwrite what it has read."""

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            with recording_reads(), hub.only_headers(options.get("dry_run") is True):
                return function(*arguments, **options)
        except CheckpointError as error:
            error.show_fixes(error.usable_fixes(inspect.signature(function).parameters))
            raise

    return call
