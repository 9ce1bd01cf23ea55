"""HTTP, with fsspec's session and settings. Its own reads do not check that a server sent the right range."""

import html
import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from xframe_ckpt.base.remote.stores import Info, Result, Store, changed_error, without_secrets
from xframe_ckpt.base.spill import Spill
from xframe_ckpt.base.storage import Storage

_RANGE = re.compile(r"bytes (?P<start>\d+)-(?P<last>\d+)/(?P<size>\d+)")
_LINK = re.compile(r"""href=["']([^"']+)""", re.I)
_ABSENT = (404, 410)
_REFUSED = (401, 403)  # which is also how a bucket that may not be listed answers for a key that it lacks


class WebStore(Store):
    lists_everything = False

    def _get(self, url: str, span: range | None, read: Callable[[Any], Awaitable[Result]], **more: Any) -> Result:
        from fsspec.asyn import sync

        options = {**more, **self.files.kwargs}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}

        async def get() -> Result:
            session = await self.files.set_session()
            async with session.get(self.files.encode_url(url), headers=headers, **options) as response:
                return await read(response)

        result: Result = sync(self.files.loop, get)
        return result

    def info(self, url: str) -> Info | None:
        async def read(response: Any) -> Info | None:
            if response.status in _REFUSED:
                self.refused.add(unquote(without_secrets(url)))
            if response.status in _ABSENT + _REFUSED:
                return None
            if response.status != 416:  # which is the answer for an empty file
                response.raise_for_status()
            if response.url.path.endswith("/"):
                return Info(0, None, is_folder=True)
            first = await response.content.read(2)  # all of a range's body, so that the connection can be used again
            if response.status != 416 and response.content_type == "text/html" and first[:1] in b"< \r\n":
                return None  # some servers answer with a page for any file that they lack
            if found := _range_of(response):
                return Info(int(found["size"]), _version(response))
            return Info(0, _version(response), has_ranges=response.status == 416)

        return self._get(url, range(1), read)  # not HEAD, which a signed URL does not allow

    def listing(self, url: str) -> dict[str, bool]:
        """The links on the folder's page, if it has one."""
        address, mark, query = url.partition("?")
        folder = address.rstrip("/") + "/"

        async def read(response: Any) -> str:
            if response.status in _ABSENT + _REFUSED:
                return ""
            response.raise_for_status()
            return str(await response.text(errors="replace"))

        page, inside = self._get(folder + mark + query, None, read), unquote(urlsplit(folder).path)
        links = (urlsplit(urljoin(folder, html.unescape(link))) for link in _LINK.findall(page))
        paths = (unquote(link.path) for link in links if link.hostname == urlsplit(folder).hostname)
        names = {path.removeprefix(inside).rstrip("/"): path.endswith("/") for path in paths}
        return {name: is_folder for name, is_folder in names.items() if re.fullmatch(r"[^./\\][^/\\]*", name)}

    def fetch(self, url: str, start: int, buffer: memoryview, info: Info) -> int:
        stop = start + buffer.nbytes

        async def read(response: Any) -> int:
            if response.status in (404, 416):
                raise changed_error(url)
            response.raise_for_status()
            found = _range_of(response)
            if _version(response) != info.version or (found and int(found["size"]) != info.size):
                raise changed_error(url)
            if not found or int(found["start"]) != start or not start <= int(found["last"]) < stop:
                raise OSError("the server sent other bytes than were asked for")
            part, done = buffer[: int(found["last"]) + 1 - start], 0
            async for chunk, _ in response.content.iter_chunks():  # as they came, with no copy between
                part[done : (done := done + len(chunk))] = chunk
            return done

        return self._get(url, range(start, stop), read, read_bufsize=1 << 20)

    def download(self, url: str) -> Storage:
        import aiohttp

        async def read(response: Any) -> Storage:
            response.raise_for_status()
            copy = Spill()
            async for chunk in response.content.iter_any():
                copy.append(chunk)
            return copy

        return self._get(url, None, read, timeout=aiohttp.ClientTimeout(total=None, sock_read=300))


def _range_of(response: Any) -> re.Match[str] | None:
    is_plain = response.status == 206 and response.headers.get("Content-Encoding", "identity") == "identity"
    return _RANGE.fullmatch(response.headers.get("Content-Range", "")) if is_plain else None


def _version(response: Any) -> object:
    return response.headers.get("ETag") or response.headers.get("Last-Modified")
