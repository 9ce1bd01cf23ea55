"""A remote file, read by ranges. Large reads go straight to the server, and small ones through a cache of pages."""

import bisect
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future

from xframe_ckpt.base.errors import SourceError
from xframe_ckpt.base.remote.jumps import Jumps
from xframe_ckpt.base.remote.path import RemotePath
from xframe_ckpt.base.remote.stores import Info, changed_error, concurrently, explained
from xframe_ckpt.base.storage import SourceFile, remote_files

_PAGE = 4096
_SMALL_BYTES = 16 * _PAGE
_PAGES_KEPT = 1024
_MOST_AHEAD = 128  # pages
_EXPECTED_AT_ONCE = 128
_GAP_BYTES = 256 << 10  # fetching this much more costs less than another request
_REQUEST_BYTES = 4 << 20
_FRESH_SECONDS = 1.0


class RemoteFile(SourceFile):
    path: RemotePath

    def __init__(self, path: RemotePath, info: Info) -> None:
        with explained(f"read {path}"):
            self._copy = None if info.has_ranges else path.store.download(path.url)
        super().__init__(path, self._copy.size if self._copy else info.size)
        self._info, self._expected, self._jumps = info, list[int](), Jumps()
        self._pages, self._pages_lock = OrderedDict[int, Future[bytes]](), threading.Lock()
        self._checked, self._has_fetched = time.monotonic(), False
        remote_files.add(self)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self._copy:
            self._copy.read_into(buffer, offset)
        elif buffer.nbytes > _SMALL_BYTES:
            self._fetch_into(buffer, offset)
        elif buffer.nbytes:
            first, last = offset // _PAGE, (offset + buffer.nbytes - 1) // _PAGE
            self._fetch_ahead(offset, offset + buffer.nbytes)
            buffer[:] = b"".join(self._read_pages(first, last + 1))[offset % _PAGE :][: buffer.nbytes]

    def read_ranges(self, buffer: memoryview, offsets: memoryview) -> None:
        """Neighbouring ranges share a request."""
        length, starts, first = buffer.nbytes // len(offsets), offsets.tolist(), 0
        for at, start in enumerate(starts, 1):
            after = starts[at] if at < len(starts) else -1
            if 0 <= after - start <= length + _GAP_BYTES and after + length - starts[first] <= _REQUEST_BYTES:
                continue
            self.read_into(data := memoryview(bytearray(start + length - starts[first])), starts[first])
            for index in range(first, at):
                buffer[index * length : (index + 1) * length] = data[starts[index] - starts[first] :][:length]
            first = at

    def expect(self, offsets: Iterable[int]) -> None:
        self._expected = sorted({offset // _PAGE for offset in offsets if 0 <= offset < self.size})

    def _fetch_ahead(self, start: int, stop: int) -> None:
        """If a read has to wait for the server anyway, fetch those that are likely to follow it at the same time."""
        page = start // _PAGE
        with self._pages_lock:
            self._jumps.note(start, stop)
            if page in self._pages:
                return
            if not self._expected:
                spans = [(span.start // _PAGE, span.stop // _PAGE + 1) for span in self._jumps.predicted()]
            elif self._expected[(at := bisect.bisect_left(self._expected, page)) : at + 1] == [page]:
                spans = [(own, own + 2) for own in self._expected[at : at + _EXPECTED_AT_ONCE]]
            else:
                return
        inside = [(first, min(last, self._page_count)) for first, last in spans if first < self._page_count]
        concurrently(lambda span: self._read_pages(*span), inside)

    @property
    def _page_count(self) -> int:
        return -(-self.size // _PAGE)

    def _read_pages(self, first: int, stop: int) -> list[bytes]:
        """A reader that goes straight on gets as many pages ahead as it has just read."""
        with self._pages_lock:
            missing = [page for page in range(first, stop) if page not in self._pages]
            if missing:
                behind = next((n for n in range(_MOST_AHEAD) if missing[0] - 1 - n not in self._pages), _MOST_AHEAD)
                ahead = range(stop, min(missing[0] + behind, self._page_count))
                missing += [page for page in ahead if page not in self._pages]
            own = {page: self._pages.setdefault(page, Future()) for page in missing}
            wanted = [self._pages[page] for page in range(first, stop)]
            while len(self._pages) > _PAGES_KEPT:
                self._pages.popitem(last=False)
        if own:
            self._fill(own)
        return [page.result() for page in wanted]

    def _fill(self, pages: dict[int, Future[bytes]]) -> None:
        start = min(pages) * _PAGE
        data = memoryview(bytearray(min((max(pages) + 1) * _PAGE, self.size) - start))
        try:
            self._fetch_into(data, start)
        except BaseException as error:
            with self._pages_lock:
                for number, page in pages.items():
                    self._pages.pop(number, None)  # so that a later read tries again
                    page.set_exception(error)
            raise
        for number, page in pages.items():
            page.set_result(bytes(data[number * _PAGE - start :][:_PAGE]))

    def _fetch_into(self, buffer: memoryview, offset: int) -> None:
        while buffer.nbytes:
            with explained(f"read {self.path}"):
                done = self.path.store.fetch(self.path.url, offset, buffer[:_REQUEST_BYTES], self._info)
            self._has_fetched = True
            if not done:
                self.check()
                raise SourceError(f"Cannot read {self.path}: the server sent no bytes.")
            buffer, offset = buffer[done:], offset + done

    def is_current(self) -> bool:
        if self._copy:
            return True
        self._has_fetched = False
        with explained(f"read {self.path}"):
            is_same = self.path.store.info(self.path.url) == self._info
        self._checked = time.monotonic() if is_same else 0
        return is_same

    def check(self) -> None:
        """A job checks often, so the server is asked only if it has sent bytes since, or a moment has passed."""
        is_fresh = not self._has_fetched and time.monotonic() - self._checked < _FRESH_SECONDS
        if not (is_fresh or self.is_current()):
            raise changed_error(str(self.path))
