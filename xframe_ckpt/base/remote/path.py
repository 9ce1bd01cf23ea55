"""A URL with the methods of a path that only look at its name."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from xframe_ckpt.base.errors import SourceError
from xframe_ckpt.base.remote.stores import Store
from xframe_ckpt.base.remote.web import WebStore

URL = re.compile(
    r"\s*(?P<scheme>[a-z][a-z0-9+]+)://(?P<login>[^/?]*@)?(?P<host>[^/?]*)(?P<path>[^?]*)(?P<query>.*)", re.S | re.I
)
_WEB = ("http", "https")


@dataclass(frozen=True, repr=False)
class RemotePath:
    """It is no `os.PathLike`, so that nothing can take it for a local path. It prints without its login and query."""

    scheme: str
    host: str
    path: PurePosixPath
    login: str = field(compare=False)
    query: str = field(compare=False)
    store: Store = field(compare=False)
    given: str | None = field(default=None, compare=False)  # a signature covers the very spelling

    @classmethod
    def of(cls, url: str) -> RemotePath:
        parts = URL.fullmatch(url)
        if not parts or re.search(r":(?!\d+\Z)[^\]]*\Z", parts["host"]):  # not quoted, since it may be a password
            raise SourceError("A URL should look like s3://bucket/key or https://host/path. Escape any / in a login.")
        scheme = parts["scheme"].lower()
        url, is_web = scheme + url[parts.end("scheme") :], scheme in _WEB
        if not is_web and (parts["query"] or "::" in url):
            raise SourceError(f"A {scheme}:// URL cannot have a query or '::'. Give such settings to fsspec itself.")
        path = PurePosixPath("/" + (unquote(parts["path"].partition("#")[0]) if is_web else parts["path"]).lstrip("/"))
        store = (WebStore if is_web else Store)(url)
        return cls(scheme, parts["host"], path, parts["login"] or "", parts["query"], store, url if is_web else None)

    @property
    def place(self) -> object:
        """The same for any spelling of one file."""
        return type(self.store.files), posixpath.normpath(f"{self.host}{self.path}").lstrip("/")

    @property
    def url(self) -> str:
        path = quote(str(self.path)) if self.scheme in _WEB else self.path
        return self.given or f"{self.scheme}://{self.login}{self.host}{path}{self.query}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}"

    __repr__ = __str__

    def _at(self, path: PurePosixPath) -> RemotePath:
        return replace(self, path=path, given=None)

    def __truediv__(self, name: str) -> RemotePath:
        return self._at(self.path / name)

    def with_suffix(self, suffix: str) -> RemotePath:
        return self._at(self.path.with_suffix(suffix))

    def with_name(self, name: str) -> RemotePath:
        return self._at(self.path.with_name(name))

    @property
    def parent(self) -> RemotePath:
        return self._at(self.path.parent)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        return self.path.suffix
