"""Local paths and URLs, behind the same few functions. Readers reach the file system only through these."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from xframe_ckpt.base.errors import SourceError
from xframe_ckpt.base.remote.path import URL, RemotePath
from xframe_ckpt.base.remote.stores import Info, concurrently, explained
from xframe_ckpt.base.storage import LocalFile, SourceFile, check_not_url

AnyPath = Path | RemotePath
Address = str | os.PathLike[str] | RemotePath
Result = TypeVar("Result")


def is_address(value: object) -> bool:
    return isinstance(value, str | os.PathLike | RemotePath)


def parse(address: Address) -> AnyPath:
    if isinstance(address, RemotePath):
        return address
    if not (isinstance(address, str) and (url := URL.match(address))):
        check_not_url(path := Path(address))
        return path.expanduser()
    if url["scheme"].lower() == "file":
        from urllib.request import url2pathname  # slow to import

        return Path(url2pathname(address[url.end("scheme") + 3 :].removeprefix("localhost")))
    return RemotePath.of(address)


@dataclass
class Opening:
    """What has been asked and opened for one checkpoint. A server is asked each thing once."""

    files: list[SourceFile] = field(default_factory=list)
    answers: dict[tuple[str, RemotePath], Any] = field(default_factory=dict)

    def replaced_file(self) -> SourceFile | None:
        """A file that was replaced after we opened it, if there is one.

        A writer removes all the old files before it adds a new one. So if we have some of each, an old one is gone.
        """
        if len(self.files) < 2:
            return None
        is_remote = isinstance(self.files[0].path, RemotePath)
        current = (_concurrently if is_remote else map)(lambda file: file.is_current(), self.files)
        return next((file for file, is_current in zip(self.files, current) if not is_current), None)


_opening: ContextVar[Opening | None] = ContextVar("opening", default=None)


@contextmanager
def opening() -> Iterator[Opening]:
    token = _opening.set(own := Opening())
    try:
        yield own
    finally:
        _opening.reset(token)


def _concurrently(function: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
    def within(item: Any) -> Result:
        _opening.set(own)
        return function(item)

    own = _opening.get()
    return concurrently(within, items)


def for_each(function: Callable[[AnyPath], Result], paths: Iterable[AnyPath]) -> list[Result]:
    """Like `map`, but concurrent for URLs."""
    paths = list(paths)
    return _concurrently(function, paths) if paths and isinstance(paths[0], RemotePath) else list(map(function, paths))


def _answers() -> dict[tuple[str, RemotePath], Any]:
    return own.answers if (own := _opening.get()) else {}


def _ask_server(question: str, path: RemotePath) -> Any:
    if (question, path) not in (answers := _answers()):
        with explained(f"read {path}"):
            answers[question, path] = getattr(path.store, question)(path.url)
    return answers[question, path]


def _info(path: RemotePath) -> Info | None:
    listed = _answers().get(("listing", path.parent))
    is_absent = listed is not None and path.name and path.name not in listed and path.store.lists_everything
    return None if is_absent else _ask_server("info", path)


def is_file(path: AnyPath) -> bool:
    return os.path.isfile(path) if isinstance(path, Path) else (info := _info(path)) is not None and not info.is_folder


def is_dir(path: AnyPath) -> bool:
    return os.path.isdir(path) if isinstance(path, Path) else (info := _info(path)) is not None and info.is_folder


def exists(path: AnyPath) -> bool:
    """A link counts, even if it leads nowhere."""
    return os.path.lexists(path) if isinstance(path, Path) else _info(path) is not None


def listing(folder: AnyPath) -> dict[str, bool]:
    """For each name in the folder, in order, whether it is a folder. A web server may list none."""
    if isinstance(folder, RemotePath):
        return dict(sorted(_ask_server("listing", folder).items()))
    try:
        return {name: os.path.isdir(folder / name) for name in sorted(os.listdir(folder))}
    except OSError as error:
        raise SourceError(f"Cannot read {folder}: {error.strerror}.") from error


def open_file(path: AnyPath) -> SourceFile:
    file: SourceFile
    if isinstance(path, Path):
        file = LocalFile(path)
    elif (info := _info(path)) is None or info.is_folder:
        raise SourceError(f"Cannot read {path}: there is no such file, or you may not read it.")
    else:
        from xframe_ckpt.base.remote.file import RemoteFile

        file = RemoteFile(path, info)
    if own := _opening.get():
        own.files.append(file)
    return file
