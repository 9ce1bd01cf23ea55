"""What we ask of a remote file system: a file's size and version, a folder's names, and a range of bytes."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from xframe_ckpt.base.errors import CheckpointError, SourceError
from xframe_ckpt.base.storage import CONNECTIONS, Storage

Item = TypeVar("Item")
Result = TypeVar("Result")

# What the file systems call the things that change when a file does.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime", "created")
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S+")


class Info(NamedTuple):
    size: int
    version: object
    is_folder: bool = False
    has_ranges: bool = True


def without_secrets(text: str) -> str:
    """Less the user, password and query of any URL in it."""
    return _SECRETS.sub("", text)


@contextmanager
def explained(doing: str, kind: type[CheckpointError] = SourceError) -> Iterator[None]:
    """Each file system has errors of its own. They may quote a signed URL, so ours is not chained to them."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = without_secrets(str(error))[:300] or type(error).__name__
        raise kind(f"Cannot {without_secrets(doing)}: {cause.rstrip('.')}.") from None


def concurrently(function: Callable[[Item], Result], items: Iterable[Item], most: int = CONNECTIONS) -> list[Result]:
    from concurrent.futures import ThreadPoolExecutor  # it would slow every command's start

    with ThreadPoolExecutor(most) as pool:
        return list(pool.map(function, items))


class Store:
    """Its methods take whole URLs. Nothing is answered from the file system's cache of listings."""

    lists_everything = True

    def __init__(self, url: str) -> None:
        self.refused: set[str] = set()  # the URLs, less their secrets, that were taken as absent for lack of permission
        scheme, shown = url.partition(":")[0], without_secrets(url)
        try:
            import fsspec
        except ImportError:
            raise SourceError(f"{shown} needs fsspec. Install it: pip install 'xframe-ckpt[remote]'") from None
        if scheme not in fsspec.available_protocols():
            raise SourceError(f"The URL {shown} has the scheme {scheme!r}, which fsspec does not know.")
        with explained(f"reach {shown}"):  # fsspec's error names the package that a scheme needs
            self.files: Any = fsspec.core.url_to_fs(url)[0]

    def info(self, url: str) -> Info | None:
        self.files.invalidate_cache(url)
        try:
            found = self.files.info(url)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Info(found.get("size") or 0, [found.get(name) for name in _VERSION_FIELDS], found["type"] == "directory")

    def listing(self, url: str) -> dict[str, bool]:
        """Whether each name is a folder's."""
        self.files.invalidate_cache(url)
        try:
            found = self.files.ls(url, detail=True)
        except FileNotFoundError:
            return {}
        own = self.files._strip_protocol(url).strip("/")  # some list a folder's own marker, or a file as itself
        inside = (each for each in found if each["name"].strip("/") != own)
        return {each["name"].rstrip("/").rpartition("/")[2]: each["type"] == "directory" for each in inside}

    def fetch(self, url: str, start: int, buffer: memoryview, info: Info) -> int:
        """Returns how much of `buffer` it filled."""
        if self.files.async_impl:
            data = self.files.cat_file(url, start=start, end=start + buffer.nbytes)
        else:
            with self.files.open(url, "rb", cache_type="none") as file:  # by default it would read megabytes ahead
                file.seek(start)
                data = file.read(buffer.nbytes)
        if len(data) > buffer.nbytes:
            raise OSError("the server sent other bytes than were asked for")
        buffer[: len(data)] = data
        return len(data)

    def download(self, url: str) -> Storage:
        """For a file that has no ranges."""
        raise NotImplementedError


def changed_error(url: str) -> SourceError:
    return SourceError(f"{without_secrets(url)} changed while it was open. Wait for its writer, then try again.")
