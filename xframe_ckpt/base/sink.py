"""A file being written by position from any thread."""

import errno
import io
import os
import threading

from xframe_ckpt.base.storage import LocalFile


class Sink:
    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._descriptor = file.fileno()
        self._lock = threading.Lock()  # the system has one too, but threads that wait for that one spin
        self._can_copy = hasattr(os, "copy_file_range")

    def reserve(self, size: int) -> None:
        """Claim the space first: a full disk shows at once, and the writes are faster."""
        if size and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self._descriptor, 0, size)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
        self._file.truncate(size)

    def write(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        rest = memoryview(data)
        while rest.nbytes:
            with self._lock:
                if hasattr(os, "pwrite"):
                    done = os.pwrite(self._descriptor, rest[: 1 << 30], offset)
                else:
                    self._file.seek(offset)
                    done = self._file.write(rest[: 1 << 30])
            rest, offset = rest[done:], offset + done

    def read_back(self, offset: int, length: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self._descriptor, length, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)

    def copy_from(self, source: LocalFile, source_offset: int, length: int, offset: int) -> bool:
        """Let the kernel copy. False where it cannot, as across file systems; the caller then copies."""
        while length and self._can_copy:
            try:
                with self._lock:
                    done = os.copy_file_range(source.descriptor, self._descriptor, length, source_offset, offset)
            except OSError:
                done = 0
            if not done:
                self._can_copy = False
            source_offset, offset, length = source_offset + done, offset + done, length - done
        return not length

    def sync(self) -> None:
        os.fsync(self._descriptor)
