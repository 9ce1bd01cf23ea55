"""A URL with the methods of a path that only look at its name."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from xframe_ckpt.base.errors import SourceError
from xframe_ckpt.base.remote.stores import Store
from xframe_ckpt.base.remote.web import WebStore

URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]+)://(?P<login>[^/?]*@)?(?P<host>[^/?]*)(?P<path>[^?]*)(?P<query>.*)", re.S)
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
        if not (parts := URL.fullmatch(url)):
            raise SourceError("A URL should look like s3://bucket/key or https://host/path.")
        is_web = parts["scheme"] in _WEB
        path = PurePosixPath("/", unquote(parts["path"].partition("#")[0]) if is_web else parts["path"])
        store = (WebStore if is_web else Store)(url)
        return cls(
            parts["scheme"], parts["host"], path, parts["login"] or "", parts["query"], store, url if is_web else None
        )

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
