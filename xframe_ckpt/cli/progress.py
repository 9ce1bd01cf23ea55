"""The progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from xframe_ckpt.tensors import threads
from xframe_ckpt.tensors.tuning import TUNING


@contextmanager
def progress_bar() -> Iterator[None]:
    """Appears with the first bytes of work, and only on a terminal."""
    bar: Any = None
    total = 0

    def report(done: int, added: int) -> None:
        nonlocal bar, total
        total += added
        if bar is None and total > TUNING.block_bytes:
            bar = _new_bar()
        if bar is not None:
            bar.update(bar.task_ids[0], advance=done, total=total)

    token = threads.progress.set(report if sys.stderr.isatty() else None)
    try:
        yield
    finally:
        threads.progress.reset(token)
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
