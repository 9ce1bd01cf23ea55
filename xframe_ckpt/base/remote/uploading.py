"""Uploading finished files, so that a reader never takes a part of a checkpoint for the whole."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from xframe_ckpt.base.errors import OutputError
from xframe_ckpt.base.remote.path import RemotePath
from xframe_ckpt.base.remote.stores import concurrently, explained
from xframe_ckpt.base.signals import uninterrupted

_UPLOADS = 2  # the file systems upload the parts of one file at once, and hold each in memory
_OBJECT_STORES = {
    "s3",
    "s3a",
    "gs",
    "gcs",
    "az",
    "abfs",
    "abfss",
    "oss",
    "oci",
    "memory",
}  # where an upload appears whole


def upload(local: Path, names: Sequence[str], folder: RemotePath, old: Sequence[RemotePath]) -> None:
    """Put `names` in the place of `old`, the last one last. The old files stay until all the new ones have arrived."""
    new = [folder / name for name in names]
    is_swap = len(new) == 1 and set(old) <= set(new)
    is_direct = folder.scheme in _OBJECT_STORES and (is_swap or not old)
    hidden = folder / f".upload.{secrets.token_hex(4)}"
    uploads = [(local / name, (folder if is_direct else hidden) / name) for name in names]
    with explained(f"write {new[0] if len(new) == 1 else folder}", OutputError):
        try:
            concurrently(lambda pair: _put(*pair), uploads[:-1], _UPLOADS)
            _put(*uploads[-1])
        except BaseException:
            for path in (*({path for _, path in uploads} - set(old)), hidden):
                remove(path)
            raise
    if not is_direct:
        with uninterrupted(), explained(f"move the new files from {hidden} into their place", OutputError):
            _exchange([path for _, path in uploads], new, [] if is_swap else old)
        remove(hidden)


def _make_parent(path: RemotePath) -> None:
    if path.scheme not in _OBJECT_STORES:  # there, it would make a bucket of a mistyped name
        path.store.files.makedirs(path.parent.url, exist_ok=True)


def _put(local: Path, path: RemotePath) -> None:
    _make_parent(path)
    path.store.files.put_file(str(local), path.url)


def _exchange(uploaded: Sequence[RemotePath], new: Sequence[RemotePath], old: Sequence[RemotePath]) -> None:
    """All of the old go, and then the new come, so that the two are never mixed."""
    for path in old:
        path.store.files.rm_file(path.url)
    for source, path in zip(uploaded, new):
        _make_parent(path)
        files = path.store.files
        if path.scheme in _OBJECT_STORES:  # `mv` would take brackets in a name for a pattern
            files.cp_file(source.url, path.url)
            files.rm_file(source.url)
        else:
            files.mv(source.url, path.url)


def remove(path: RemotePath) -> None:
    """A file or an empty folder, if it can be."""
    for delete in (path.store.files.rm_file, *[path.store.files.rmdir] * (path.scheme not in _OBJECT_STORES)):
        with suppress(Exception):
            delete(path.url)
