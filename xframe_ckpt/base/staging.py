"""Making output in a hidden folder, and renaming it into place."""

import errno
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from xframe_ckpt.base.errors import OutputError
from xframe_ckpt.base.output_paths import already_exists
from xframe_ckpt.base.paths import AnyPath, exists
from xframe_ckpt.base.remote import uploading
from xframe_ckpt.base.remote.path import RemotePath
from xframe_ckpt.base.signals import cleaning_up, uninterrupted

STAGING_SUFFIX = ".partial"


def remove(path: AnyPath) -> None:
    """Remove a file or an empty folder, and ignore a failure."""
    if isinstance(path, Path):
        with suppress(OSError):
            path.rmdir() if path.is_dir() else path.unlink()
    else:
        uploading.remove(path)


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
def explained(target: AnyPath) -> Iterator[None]:
    """Turn an OSError into an OutputError about `target`."""
    try:
        yield
    except OSError as error:
        advice = " Free some space, or write to another disk." if error.errno == errno.ENOSPC else ""
        if isinstance(error, PermissionError) and sys.platform == "win32":
            advice = " Windows cannot replace an open file: close its readers, and drop any Checkpoint of it."
        raise OutputError(f"Cannot write {target}: {error.strerror or error}.{advice}") from error


@contextmanager
def _hidden_folder(parent: Path, target: Path) -> Iterator[Path]:
    """Leaves nothing behind on failure, not even the parent folders that it made."""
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


def file_stage(path: AnyPath, *, overwrite: bool) -> AbstractContextManager[Stage]:
    """For one file, to be made under its own name."""
    if isinstance(path, Path):
        return _local_file_stage(path, overwrite)
    return _remote_stage(path.parent, [path.name], lambda: [path] * exists(path), overwrite)


def folder_stage(
    path: AnyPath, names: Sequence[str], replaced: Callable[[], list[Any]], *, overwrite: bool, sync: bool = False
) -> AbstractContextManager[Stage]:
    """For the files `names`, which take the place of `replaced()`. Other files in the folder are left alone.

    The last name should be the one that readers start from.
    """
    if isinstance(path, Path):
        return _local_folder_stage(path, names, replaced, overwrite, sync)
    return _remote_stage(path, names, replaced, overwrite)


@contextmanager
def _remote_stage(
    folder: RemotePath, names: Sequence[str], replaced: Callable[[], list[RemotePath]], overwrite: bool
) -> Iterator[Stage]:
    """The writers need to seek, so the output is made in a local temporary folder."""

    def commit() -> None:
        if (old := replaced()) and not overwrite:
            raise already_exists(old)
        uploading.upload(local, names, folder, old)

    with _hidden_folder(Path(tempfile.gettempdir()), Path("xframe_ckpt")) as local:
        local.chmod(0o700)  # other users share the temporary folder
        yield Stage(local, False, commit)


@contextmanager
def _local_file_stage(path: Path, overwrite: bool) -> Iterator[Stage]:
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
            raise already_exists([path]) from None
        os.rename(staged, path)


@contextmanager
def _local_folder_stage(
    path: Path, names: Sequence[str], replaced: Callable[[], list[Path]], overwrite: bool, sync: bool
) -> Iterator[Stage]:
    existed, sync = path.is_dir(), sync or bool(replaced())

    def commit() -> None:
        with uninterrupted():
            if not existed and _try_rename(folder, path, sync):
                return
            with _locked(path):
                old = replaced()
                if old and not overwrite:
                    raise already_exists(old)
                _exchange(folder, names, path, old)
            if sync:
                sync_folder(path)

    with _hidden_folder(path if existed else path.parent, path) as folder:
        yield Stage(folder, sync, commit)


def _try_rename(folder: Path, path: Path, sync: bool) -> bool:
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
