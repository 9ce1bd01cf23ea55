"""Running one job at a terminal: progress, the report, refusals and the exit status."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import typer

from xframe_ckpt.errors import CheckpointError
from xframe_ckpt.tensors import executor
from xframe_ckpt.text import on_command_line

DONE, DIFFERENCE, REFUSAL, INTERRUPTED = 0, 1, 2, 130


def run(
    job: Callable[[], Any], as_json: bool, text: Callable[[Any], str] = str, *, distributed: bool = False
) -> NoReturn:
    token = on_command_line.set(True)
    try:
        with _progress_bar():
            report = job()
    except CheckpointError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(REFUSAL) from None
    except KeyboardInterrupt:
        print("Interrupted. No partial output was left.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    finally:
        on_command_line.reset(token)
    if os.environ.get("RANK", os.environ.get("PADDLE_TRAINER_ID", "0")) == "0" or not distributed:
        print(json.dumps({"ok": report.ok, **_fields(report)}, indent=2, default=_fields) if as_json else text(report))
    raise typer.Exit(DONE if report.ok else DIFFERENCE)


def _fields(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return str(value)


@contextmanager
def _progress_bar() -> Iterator[None]:
    """Appears with the first bytes of work, and only on a terminal."""
    bar: Any = None
    total = 0

    def report(done: int, added: int) -> None:
        nonlocal bar, total
        total += added
        if bar is None and total > executor.BLOCK_BYTES:
            bar = _new_bar()
        if bar is not None:
            bar.update(bar.task_ids[0], advance=done, total=total)

    token = executor.progress.set(report if sys.stderr.isatty() else None)
    try:
        yield
    finally:
        executor.progress.reset(token)
        if bar is not None:
            bar.stop()


def _new_bar() -> Any:
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
    bar.add_task("")
    bar.start()
    return bar
