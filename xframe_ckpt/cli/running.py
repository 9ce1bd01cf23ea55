"""Running one job at a terminal: the report, errors and the exit status."""

import dataclasses
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

import click

from xframe_ckpt.base import CheckpointError
from xframe_ckpt.base.errors import CheckpointWarning
from xframe_ckpt.base.remote.stores import without_secrets
from xframe_ckpt.base.storage import recording_reads
from xframe_ckpt.cli.errors import as_data, reword
from xframe_ckpt.cli.progress import progress_bar

DONE, DIFFERENCE, ERROR, INTERRUPTED = 0, 1, 2, 130


class Job(click.Command):
    """A command whose function returns a report, which is printed as text or as JSON."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params.append(click.Option(["--json"], is_flag=True, help="Print the report, or the error, as JSON."))

    def invoke(self, ctx: click.Context) -> NoReturn:
        as_json = ctx.params.pop("json")
        try:
            # What a user's factory prints is no part of the report, and our warnings are in the report already.
            with progress_bar(), redirect_stdout(sys.stderr), recording_reads(), warnings.catch_warnings():
                warnings.simplefilter("ignore", CheckpointWarning)
                report = super().invoke(ctx)
        except CheckpointError as error:
            reword(error, self)
            click.echo(f"error: {error}", err=True)
            if as_json:
                _show(json.dumps({"ok": False, "error": as_data(error)}, indent=2, default=str))
            ctx.exit(ERROR)
        except KeyboardInterrupt:
            click.echo("Interrupted. No partial output was left.", err=True)
            ctx.exit(INTERRUPTED)

        rank = os.environ.get("RANK", os.environ.get("PADDLE_TRAINER_ID", "0"))
        if rank == "0" or not ctx.params.get("distributed"):
            _show(json.dumps({"ok": report.ok, **_fields(report)}, indent=2, default=_fields) if as_json else report)
        ctx.exit(DONE if report.ok else DIFFERENCE)


class Commands(click.Group):
    command_class = Job

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # the most used first

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _secrets_hidden():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _secrets_hidden():
            return super().invoke(ctx)


@contextmanager
def _secrets_hidden() -> Iterator[None]:
    """click's usage errors quote the arguments, and a URL among them may hold a password or a signed query."""
    try:
        yield
    except click.UsageError as error:
        if (message := without_secrets(error.format_message())) == error.format_message():
            raise
        raise click.UsageError(message, error.ctx) from None


def _show(report: object) -> None:
    try:
        print(report, flush=True)
    except BrokenPipeError:  # a reader such as `head` has seen enough, which changes nothing about the result
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fields(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    return str(value)
