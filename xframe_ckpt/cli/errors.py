"""Errors as the command shows them: fixes become flags, and `--json` gets the data."""

import shlex
from collections.abc import Mapping
from typing import Any

import click

import xframe_ckpt as xc
from xframe_ckpt.base import CheckpointError, Fix

# The command that does a library call's job.
_COMMANDS = {
    "open": "reshard --tp 1",
    "apply_diff": "apply",
    "make_diff": "diff",
    "convert": "convert",
    "reshard": "reshard",
}


def reword(error: CheckpointError, command: click.Command) -> None:
    """Keep the fixes that this command or another can take, and spell them as flags."""
    options = [each.name for each in command.params if isinstance(each, click.Option) and each.name]
    error.show_fixes((fix for fix in error.usable_fixes(options) if fix.call in (None, *_COMMANDS)), _as_command_line)


def as_data(error: CheckpointError) -> dict[str, Any]:
    public = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in xc.__all__)
    fixes = [
        {
            "purpose": fix.purpose,
            "command": _COMMANDS.get(fix.call or ""),
            "flags": _flags(fix),
            "needs_value": ... in fix.options.values() or not fix.options,
        }
        for fix in error.fixes
    ]
    return {
        "type": public,
        "message": str(error),
        "problem": error.problem,
        "where": error.where,
        "details": error.details,
        "fixes": fixes,
    }


def _flags(fix: Fix) -> list[str]:
    flags = []
    for name, value in fix.options.items():
        flag = "--role" if name == "roles" else "--" + name.replace("_", "-")
        if isinstance(value, Mapping):
            flag = "--cut" if name == "plan" else flag
            flags += [part for key, each in value.items() for part in (flag, f"{key}={each}")]
        else:
            flags += [flag] if value is True else [flag, "..." if value is ... else str(value)]
    return flags


def _as_command_line(fix: Fix) -> str:
    flags = shlex.join(_flags(fix))
    return f"run xframe-ckpt {_COMMANDS[fix.call]} ... {flags}".rstrip() if fix.call else f"pass {flags}"
