"""Output that appears whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from xframe_ckpt.errors import OutputError
from xframe_ckpt.formats.plan import FilePlan
from xframe_ckpt.interrupts import uninterrupted
from xframe_ckpt.tensors import executor
from xframe_ckpt.tensors.sink import Sink
from xframe_ckpt.text import option, some

STAGING_SUFFIX = ".partial"

_FILES_AT_ONCE = 64  # well under any system's limit on open files


def check_free(taken: Sequence[Path], sources: Sequence[Path], overwrite: bool) -> None:
    """Refuse to replace a source, or without `overwrite` anything. `taken` is what the output would replace."""
    taken = [path for path in taken if os.path.lexists(path)]
    source_places = {place for path in sources for place in (os.path.realpath(path), _link_place(path))}
    for path in taken:
        if _link_place(path) in source_places:
            raise OutputError(f"{path} is also the source, and sources are never changed. Write somewhere else.")
    if taken and not overwrite:
        raise _exists(taken)


def _link_place(path: Path) -> str:
    """Where the name itself is: replacing a link leaves the file that it points to alone."""
    return os.path.join(os.path.realpath(path.parent), path.name)


def _exists(paths: Sequence[Path]) -> OutputError:
    return OutputError(f"{some(map(str, paths), 3)} already exists. Replace it with {option('overwrite', True)}.")


def write_plans(folder: Path, plans: Mapping[str, FilePlan], *, sync: bool) -> None:
    """Create the files in `folder`, which no reader is looking at."""
    names = list(plans)
    for first in range(0, len(names), _FILES_AT_ONCE):
        with ExitStack() as stack:
            sinks = []
            for name in names[first : first + _FILES_AT_ONCE]:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                sinks.append((Sink(stack.enter_context((folder / name).open("xb+", buffering=0))), plans[name]))
                sinks[-1][0].reserve(plans[name].size)
            executor.write_tensors([(tensor, sink, at) for sink, plan in sinks for at, tensor in plan.tensors])
            for sink, plan in sinks:
                for offset, data in plan.literals:
                    sink.write(data, offset)
                if plan.finish:
                    plan.finish(sink)
                if sync:
                    sink.sync()
    for plan in plans.values():
        for _, tensor in plan.tensors:
            tensor.check()  # a source that changed meanwhile would have given a mixture


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some file systems cannot, and need not
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def staging(parent: Path, target: Path) -> Iterator[Path]:
    """A hidden folder in `parent`. Leaves nothing behind on failure, not even the parents that it made."""
    made = [folder for folder in (parent, *parent.parents) if not os.path.lexists(folder)]
    folder = parent / f".{target.name[:64]}.{secrets.token_hex(4)}{STAGING_SUFFIX}"
    try:
        folder.mkdir(parents=True)
        yield folder
    except OSError as error:
        advice = " Free some space, or write to another disk." if error.errno == errno.ENOSPC else ""
        raise OutputError(f"Cannot write {target}: {error.strerror or error}.{advice}") from error
    finally:
        with uninterrupted():
            shutil.rmtree(folder, ignore_errors=True)
            for unused in made:
                with suppress(OSError):
                    unused.rmdir()


def write_file(path: Path, plan: FilePlan, *, overwrite: bool) -> None:
    replacing = os.path.lexists(path)
    with staging(path.parent, path) as folder:
        write_plans(folder, {"file": plan}, sync=replacing)
        if not overwrite:
            _claim(folder / "file", path)
            return
        if path.is_file():
            shutil.copymode(path, folder / "file")
        os.replace(folder / "file", path)
        if replacing:
            sync_folder(path.parent)


def _claim(staged: Path, path: Path) -> None:
    """Give `staged` a name that must still be free: another writer may have been quicker."""
    try:
        os.link(staged, path)
    except OSError:  # taken, or a file system without links
        if os.path.lexists(path):
            raise _exists([path]) from None
        os.rename(staged, path)


def write_folder(
    path: Path,
    fill: Callable[[Path, bool], None],
    names: Sequence[str],
    replaced: Callable[[], list[Path]],
    *,
    overwrite: bool,
    sync: bool = False,
) -> None:
    """Make the files `names` with `fill(folder, sync)`, and put them in the place of `replaced()`.

    The last name should be the one that readers start from. Other files in the folder are left alone.
    """
    existed = path.is_dir()
    sync = sync or bool(replaced())
    with staging(path if existed else path.parent, path) as folder:
        fill(folder, sync)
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
    moves = [(path, aside / path.relative_to(folder)) for path in old] + [
        (staged / name, folder / name) for name in names
    ]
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
