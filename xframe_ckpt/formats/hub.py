"""Sources of the form hf://owner/name[@revision][/file], through huggingface_hub and its cache."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from glob import escape
from pathlib import Path
from urllib.parse import quote, unquote

from xframe_ckpt.base import CheckpointError, SourceError
from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.base.remote.path import RemotePath
from xframe_ckpt.base.remote.stores import without_secrets
from xframe_ckpt.formats import folders

SCHEME = "hf://"
_ADDRESS = re.compile(
    r"(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<inside>.*))?"
)
_only_headers = ContextVar("only_headers", default=False)


@contextmanager
def only_headers(is_wanted: bool = True) -> Iterator[None]:
    """For a job that reads few or no tensors. Inside it, models are read by byte ranges instead of being downloaded."""
    token = _only_headers.set(is_wanted or _only_headers.get())
    try:
        yield
    finally:
        _only_headers.reset(token)


def fetch(address: str, is_rank_file: Callable[[str], bool] = lambda name: False) -> AnyPath:
    """Download one format of the weights, with the config and tokenizer. Returns the folder or file."""
    parts = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
    if not parts or ".." in (parts["inside"] or "").split("/"):
        raise SourceError(f"{address} should look like hf://owner/name, hf://owner/name@revision or .../file.")
    try:
        import huggingface_hub as hub
    except ImportError:
        raise SourceError(f"{address} needs huggingface_hub. Install it: pip install huggingface_hub") from None
    repo, inside = parts["repo"], (parts["inside"] or "").strip("/")
    revision = parts["revision"] and unquote(parts["revision"])
    try:
        try:
            names = hub.list_repo_files(repo, revision=revision)
        except Exception as unreachable:  # offline, so the cache is all there is
            try:
                cached = hub.snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
                return Path(cached) / inside
            except Exception:
                raise unreachable from None
        if _only_headers.get() or not (wanted := _wanted(names, inside, address, is_rank_file)):
            return RemotePath.of(f"{SCHEME}{repo}{'@' + quote(revision, safe='') if revision else ''}/{inside}")
        return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=list(map(escape, wanted)))) / inside
    except CheckpointError:
        raise
    except Exception as error:  # the hub, its HTTP client and the file system each have their own
        cause = " ".join(without_secrets(str(error)).split())[:300]
        raise SourceError(f"Cannot download {address}. Check its name, your login and the network. {cause}") from None


def _wanted(names: list[str], inside: str, address: str, is_rank_file: Callable[[str], bool]) -> list[str]:
    """The files to download. Empty for a folder without weights, such as a trainer's, which is read by byte ranges."""
    folder, _, file = inside.rpartition("/") if inside in names else (inside, "", "")
    prefix = f"{folder}/" if folder else ""
    here = [name[len(prefix) :] for name in names if name.startswith(prefix) and "/" not in name[len(prefix) :]]
    if file:
        wanted = [
            *folders.of_same_checkpoint(file, here),
            *(n for n in here if n.endswith(("config.json", "params.json"))),
        ]
    elif any(map(folders.has_weights_suffix, here)):
        ranks = [name for name in here if is_rank_file(name) and not any(map(folders.is_weights, here))]
        wanted = [*(ranks or folders.weight_files(here, address)), *filter(folders.is_companion, here)]
    else:
        wanted = []
    return [prefix + name for name in wanted]
