"""Checking where output may go: not over an input, and not over another file unless that was asked for."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from xframe_ckpt.base.errors import Fix, OutputError, SourceError
from xframe_ckpt.base.paths import AnyPath, exists, parse
from xframe_ckpt.base.remote.path import URL, RemotePath
from xframe_ckpt.base.storage import files_read
from xframe_ckpt.base.text import a_type, count


def local_path(path: object) -> Path:
    """Check where output is to go. Taken as a path, "s3://bucket" would be a local folder named "s3:"."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise OutputError(f"The output must be a local path, not {repr(text) if text else a_type(path)}.")
    if scheme := re.match(r"[A-Za-z][\w+.:-]+:[/\\]", text):  # pathlib has made one slash of the two
        raise OutputError(
            f"The output must be a local path here, not a {scheme[0]}/ URL. "
            "A checkpoint can be written to a URL that is given as a str, and not as a Path."
        )
    return Path(text).expanduser()


def output_path(path: object) -> AnyPath:
    """A local path, or the URL of a file system that can be written to."""
    if not (isinstance(path, str) and (url := URL.match(path))):
        return local_path(path)
    if url["scheme"].lower() in ("http", "https", "hf"):
        raise OutputError(f"Cannot write to a {url['scheme']}:// URL, which can only be read. Write somewhere else.")
    try:
        return parse(path)
    except SourceError as error:
        raise OutputError(error.problem) from None


def first_source(paths: Sequence[AnyPath], sources: Iterable[AnyPath] = ()) -> AnyPath | None:
    """The first of `paths` that is one of `sources`, or any other file that this job has read."""
    paths, read = [path for path in paths if exists(path)], {*sources, *files_read()}
    real = [Path(os.path.realpath(path)) for path in read if paths and isinstance(path, Path)]
    source_identities = {_identity(path) for path in (*read, *real) if paths}
    return next((path for path in paths if _identity(path) in source_identities), None)


def check_not_sources(taken: Sequence[AnyPath], sources: Iterable[AnyPath] = ()) -> None:
    if path := first_source(taken, sources):
        raise OutputError(f"{path} is also an input of this job, and inputs are never changed. Write somewhere else.")


def check_free(taken: Sequence[AnyPath], overwrite: bool) -> None:
    if not overwrite and (existing := [path for path in taken if exists(path)]):
        raise already_exists(existing)


def _identity(path: AnyPath) -> object:
    """What identifies a folder entry, however its path is spelled, even on a file system that ignores case.

    Links are not followed: replacing one leaves the file that it points to alone.
    """
    if isinstance(path, RemotePath):
        return _identity(Path(path.path)) if path.scheme == "local" else path.place
    with suppress(OSError):
        return os.stat(path.parent)[1:3], os.lstat(path)[1:3], path.name.casefold()  # [1:3] is the inode and device
    return path


def already_exists(paths: Sequence[AnyPath]) -> OutputError:
    others = f", with {count(len(paths) - 1, 'more file')}" if paths[1:] else ""
    return OutputError(f"{paths[0]} already exists{others}.", Fix("replace it", {"overwrite": True}))
