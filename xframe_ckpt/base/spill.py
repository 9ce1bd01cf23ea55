"""Bytes that a job makes before it knows where they go."""

import tempfile
import threading
import weakref

from xframe_ckpt.base.errors import OutputError
from xframe_ckpt.base.storage import Storage


class Spill(Storage):
    """A temporary file with no name, which lasts as long as any tensor refers to it."""

    def __init__(self) -> None:
        self.size, self._lock = 0, threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> int:
        """Returns the offset of `data`."""
        with self._lock:
            offset = self._file.seek(self.size)
            try:
                self.size += self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise OutputError(
                    f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from error
            return offset

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(buffer)

    def check(self) -> None:
        """Nobody else can change it."""
