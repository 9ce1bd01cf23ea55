"""Making output in a hidden folder, and renaming it into place."""

import errno
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from xframe_ckpt.base.errors import Fix, OutputError
from xframe_ckpt.base.signals import cleaning_up, uninterrupted
from xframe_ckpt.base.storage import files_read
from xframe_ckpt.base.text import a_type, count

STAGING_SUFFIX = ".partial"


def local_path(path: object) -> Path:
    """Check where output is to go. Taken as a path, "s3://bucket" would be a local folder named "s3:"."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise OutputError(f"The output must be a local path, not {repr(text) if text else a_type(path)}.")
    if scheme := re.match(r"[A-Za-z][\w+.:-]+:[/\\]", text):  # pathlib has made one slash of the two
        raise OutputError(f"The output must be a local path, not a {scheme[0]}/ URL. Write it locally, then upload it.")
    return Path(text).expanduser()


def check_not_sources(taken: Sequence[Path], sources: Iterable[Path] = ()) -> None:
    """Refuse to replace any of `sources`, or any other file that this job has read."""
    taken, read = [path for path in taken if os.path.lexists(path)], {*sources, *files_read()}
    source_places = {_place(name) for path in read if taken for name in (path, Path(os.path.realpath(path)))}
    for path in taken:
        if _place(path) in source_places:
            raise OutputError(
                f"{path} is also an input of this job, and inputs are never changed. Write somewhere else."
            )


def check_free(taken: Sequence[Path], overwrite: bool) -> None:
    if not overwrite and (existing := [path for path in taken if os.path.lexists(path)]):
        raise _exists(existing)


def _place(path: Path) -> object:
    """Where the name itself is, in whatever case a file system lets it be spelled.

    Links are not followed: replacing one leaves the file that it points to alone.
    """
    with suppress(OSError):
        return os.stat(path.parent)[1:3], os.lstat(path)[1:3], path.name.casefold()  # [1:3] is the inode and device
    return path


def _exists(paths: Sequence[Path]) -> OutputError:
    others = f", with {count(len(paths) - 1, 'more file')}" if paths[1:] else ""
    return OutputError(f"{paths[0]} already exists{others}.", Fix("replace it", {"overwrite": True}))


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some file systems cannot, and need not
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Stage(NamedTuple):
    """A hidden folder to make the output in, and what then puts it in place."""

    folder: Path
    sync: bool
    commit: Callable[[], None]


@contextmanager
def explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = " Free some space, or write to another disk." if error.errno == errno.ENOSPC else ""
        if isinstance(error, PermissionError) and sys.platform == "win32":
            advice = " Windows cannot replace an open file: close its readers, and drop any Checkpoint of it."
        raise OutputError(f"Cannot write {target}: {error.strerror or error}.{advice}") from error


@contextmanager
def _hidden_folder(parent: Path, target: Path) -> Iterator[Path]:
    """Leaves nothing behind on failure, not even the parents that it made."""
    made = [folder for folder in (parent, *parent.parents) if not os.path.lexists(folder)]
    folder = parent / f".{target.name[:64]}.{secrets.token_hex(4)}{STAGING_SUFFIX}"

    def remove() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        for unused in made:
            with suppress(OSError):
                unused.rmdir()

    with cleaning_up(remove):
        folder.mkdir(parents=True)
        yield folder


@contextmanager
def file_stage(path: Path, *, overwrite: bool) -> Iterator[Stage]:
    """For one file, to be made under its own name."""
    replacing = os.path.lexists(path)

    def commit() -> None:
        if not overwrite:
            _claim(folder / path.name, path)
            return
        if path.is_file():
            shutil.copymode(path, folder / path.name)
        os.replace(folder / path.name, path)
        if replacing:
            sync_folder(path.parent)

    with _hidden_folder(path.parent, path) as folder:
        yield Stage(folder, replacing, commit)


def _claim(staged: Path, path: Path) -> None:
    """Give `staged` a name that must still be free: another writer may have been quicker."""
    try:
        (os.rename if sys.platform == "win32" else os.link)(staged, path)  # neither replaces anything
    except OSError:  # taken, or a file system without links
        if os.path.lexists(path):
            raise _exists([path]) from None
        os.rename(staged, path)


@contextmanager
def folder_stage(
    path: Path, names: Sequence[str], replaced: Callable[[], list[Path]], *, overwrite: bool, sync: bool = False
) -> Iterator[Stage]:
    """For the files `names`, which take the place of `replaced()`. Other files in the folder are left alone.

    The last name should be the one that readers start from.
    """
    existed, sync = path.is_dir(), sync or bool(replaced())

    def commit() -> None:
        with uninterrupted():
            if not existed and _renamed(folder, path, sync):
                return
            with _locked(path):
                old = replaced()
                if old and not overwrite:
                    raise _exists(old)
                _exchange(folder, names, path, old)
            if sync:
                sync_folder(path)

    with _hidden_folder(path if existed else path.parent, path) as folder:
        yield Stage(folder, sync, commit)


def _renamed(folder: Path, path: Path, sync: bool) -> bool:
    if sync:
        sync_folder(folder)
    try:
        os.rename(folder, path)
    except OSError:
        if not path.is_dir():
            raise
        return False  # another writer made it meanwhile
    if sync:
        sync_folder(path.parent)
    return True


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep two writers from interleaving their files, where the system has locks on folders."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _exchange(staged: Path, names: Sequence[str], folder: Path, old: list[Path]) -> None:
    """Move all of the old out, then all of the new in, so that the two are never mixed."""
    aside = folder / f".replaced.{secrets.token_hex(4)}"  # outlives a kill, unlike the staging folder's contents
    moves = [(path, aside / path.relative_to(folder)) for path in old]
    moves += [(staged / name, folder / name) for name in names]
    aside.mkdir()
    done = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(exist_ok=True)
            os.rename(source, destination)
            done.append((source, destination))
    except OSError:
        for source, destination in reversed(done):
            os.rename(destination, source)
        shutil.rmtree(aside)
        raise
    shutil.rmtree(aside, ignore_errors=True)
