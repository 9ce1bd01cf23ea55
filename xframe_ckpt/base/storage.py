"""Bytes on disk, read by position from any thread.

Files are never mapped: a mapped file that someone overwrites kills the process.
"""

import os
import re
import stat
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from xframe_ckpt.base import compiled
from xframe_ckpt.base.errors import DamagedError, SourceError

if TYPE_CHECKING:
    from xframe_ckpt.base.paths import AnyPath

CONNECTIONS = 32  # requests to a server at once
MOST_HEADER_BYTES = 256 << 20

_DECODED_KEPT = 2
_SPARE_DESCRIPTORS = 64

_files_read: ContextVar["set[AnyPath] | None"] = ContextVar("files_read", default=None)
remote_files: "weakref.WeakSet[SourceFile]" = weakref.WeakSet()  # while there are any, jobs expect reads to wait


def files_read() -> "set[AnyPath]":
    """Every file that the current job has opened, none of which it may replace."""
    return found if (found := _files_read.get()) is not None else set()


@contextmanager
def recording_reads() -> Iterator[None]:
    """Mark the extent of a job. A job inside another adds to that one's files."""
    token = _files_read.set(files_read())
    try:
        yield
    finally:
        _files_read.reset(token)


def _keep_descriptors_spare(descriptor: int) -> None:
    """Every shard stays open, and a model can have more than the default limit, which is 256 on macOS."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < descriptor + _SPARE_DESCRIPTORS:
            resource.setrlimit(resource.RLIMIT_NOFILE, (2 * soft if hard < 0 else min(2 * soft, hard), hard))


def check_not_url(path: Path) -> None:
    """Refuse a URL that has been made into a Path. The error does not quote it, since it may hold a password."""
    if (url := re.match(r"[A-Za-z][\w+]+:(?=[/\\])", str(path))) and not os.path.lexists(path):
        raise SourceError(f"A {url[0]}// URL must be given as a str, and only for a checkpoint. Other files are local.")


class Storage(Protocol):
    size: int

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer` from `offset`."""

    def read_ranges(self, buffer: memoryview, offsets: memoryview) -> None:
        """Fill equal parts of `buffer`, one from each of the int64 `offsets`."""
        length = buffer.nbytes // len(offsets)
        for index, offset in enumerate(offsets):
            self.read_into(buffer[index * length : (index + 1) * length], offset)

    def check(self) -> None:
        """Raise unless every byte can be read as it was when the file was opened."""


class SourceFile(Storage):
    """An open file, local or remote. Get one from `paths.open_file`."""

    def __init__(self, path: "AnyPath", size: int) -> None:
        self.path, self.size = path, size
        self.lock = threading.RLock()
        self.decoded: dict[object, bytes] = {}  # the last few `Decoded` storages' bytes
        files_read().add(path)

    def is_current(self) -> bool:
        """Whether its path still leads to this very file."""
        raise NotImplementedError

    def expect(self, offsets: Iterable[int]) -> None:
        """A hint that a few bytes are about to be read at each of these."""

    def read(self, offset: int, length: int) -> bytes:
        self.check_extent(offset, length)
        buffer = bytearray(length)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def read_text_file(self) -> bytes:
        """All of a JSON or TOML file."""
        if self.size > MOST_HEADER_BYTES:
            raise SourceError(f"{self.path} is over {MOST_HEADER_BYTES >> 20} MiB, too large for a text file.")
        return self.read(0, self.size)

    def check_extent(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise self.truncated()

    def truncated(self) -> SourceError:
        return DamagedError(
            f"{self.path} is truncated: it ends after {self.size:,} bytes, in the middle of its contents. "
            "Download or copy it again."
        )

    def damaged(self, cause: str) -> SourceError:
        return DamagedError(f"{self.path} is damaged: {cause}. Download or save it again.")


class LocalFile(SourceFile):
    """It stays open while any tensor refers to it, so that renaming over it changes nothing."""

    path: Path

    def __init__(self, path: Path) -> None:
        check_not_url(path)
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise SourceError(f"{path} is not a regular file. Save it to one first.")
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
        weakref.finalize(self, self._file.close)
        self.descriptor = self._file.fileno()
        _keep_descriptors_spare(self.descriptor)
        self.status = os.fstat(self.descriptor)
        super().__init__(path, self.status.st_size)

    def is_current(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(self.status, self.path.stat())
        return False

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer.nbytes:
            try:
                done = self._read_some(buffer[: 1 << 30], offset)
            except OSError as error:
                raise SourceError(f"Cannot read {self.path}: {error.strerror}.") from error
            if not done:
                raise self._changed()
            buffer, offset = buffer[done:], offset + done

    def read_ranges(self, buffer: memoryview, offsets: memoryview) -> None:
        done = compiled.kernels.read_ranges(self.descriptor, buffer, offsets) if compiled.kernels else 0
        if done < len(offsets):  # the plain loop finishes a short read, and explains an error
            super().read_ranges(buffer[buffer.nbytes // len(offsets) * done :], offsets[done:])

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, [buffer], offset)
        with self.lock:
            self._file.seek(offset)
            return self._file.readinto(buffer) or 0

    def check(self) -> None:
        now = os.fstat(self.descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.size, self.status.st_mtime_ns):
            raise self._changed()

    def _changed(self) -> SourceError:
        return SourceError(f"{self.path} changed while it was open. Wait for its writer, then try again.")


class Decoded(Storage):
    """Bytes that can only be decoded all at once: a deflated zip member, or an array in pickle protocol 2."""

    def __init__(self, file: SourceFile, size: int, decode: Callable[[], bytes]) -> None:
        self.size = size
        self._file, self._decode, self._token = file, decode, object()
        self._checked = False

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = memoryview(self._bytes())[offset : offset + buffer.nbytes]

    def check(self) -> None:
        self._file.check()
        if not self._checked:
            self._bytes()

    def _bytes(self) -> bytes:
        kept = self._file.decoded
        with self._file.lock:
            if self._token not in kept:
                while len(kept) >= _DECODED_KEPT:
                    del kept[next(iter(kept))]
                data = self._decode()
                if len(data) != self.size:
                    raise self._file.damaged(f"a tensor of {self.size:,} bytes has {len(data):,}")
                kept[self._token], self._checked = data, True
            return kept[self._token]
