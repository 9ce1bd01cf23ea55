"""A save that goes on in a thread. Its ranks agree through files, and leave the training's collectives alone."""

import atexit
import itertools
import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from xframe_ckpt.base import CheckpointError, OutputError, ProcessGroup
from xframe_ckpt.formats import values

_PATIENCE_SECONDS = 1800


class Background:
    """The interpreter waits for it before it exits, and prints its error if nothing else has raised that."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=[work], name="xframe_ckpt save")
        self._thread.start()
        atexit.register(self._at_exit)

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error

    def _at_exit(self) -> None:
        try:
            self.wait()
        except CheckpointError as error:
            print(f"xframe_ckpt: {error}", file=sys.stderr)

    def join(self) -> None:
        self._thread.join()

    def wait(self) -> None:
        self.join()
        atexit.unregister(self._at_exit)
        error, self._error = self._error, None
        if error:
            raise error


@contextmanager
def through_files(folder: Path, group: ProcessGroup) -> Iterator[ProcessGroup]:
    """The same ranks. In each round, every one leaves a file in `folder`, and reads those of the others."""
    rounds = itertools.count()

    def all_gather(outcome: tuple[CheckpointError | None, Any]) -> list[Any]:
        error, result = outcome
        paths = [folder / f"{number}.{rank}" for number in [next(rounds)] for rank in range(group.size)]
        (draft := folder / f"draft.{group.rank}").write_text(json.dumps([error and str(error), values.to_json(result)]))
        os.replace(draft, paths[group.rank])
        messages = (json.loads(_once_there(path)) for path in paths)
        return [(text and OutputError(text), values.from_json(data)) for text, data in messages]

    try:
        yield group if group.size == 1 else ProcessGroup(group.rank, group.size, all_gather)
    finally:
        with suppress(OSError):  # the last to leave clears up
            (folder / f"left.{group.rank}").touch()
            if sum(name.startswith("left.") for name in os.listdir(folder)) == group.size:
                shutil.rmtree(folder)


def _once_there(path: Path) -> str:
    start = time.monotonic()
    while path.name not in os.listdir(path.parent):  # a listing sees through NFS's cache of absent files
        if (waited := time.monotonic() - start) > _PATIENCE_SECONDS:
            raise TimeoutError(f"rank {path.suffix[1:]} has not answered for {waited / 60:.0f} minutes")
        time.sleep(min(0.002 + waited / 10, 0.5))
    return path.read_text()
