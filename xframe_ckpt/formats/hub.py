"""Sources of the form hf://owner/name[@revision][/file], through huggingface_hub and its cache."""

import re
from collections.abc import Callable
from glob import escape
from pathlib import Path

from xframe_ckpt.base import CheckpointError, SourceError
from xframe_ckpt.formats import folders

SCHEME = "hf://"

_ADDRESS = re.compile(r"(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<inside>.*))?")


def download(address: str, is_rank_file: Callable[[str], bool] = lambda name: False) -> Path:
    """Fetch one format of the weights, with the config and tokenizer. Returns the local folder or file."""
    parts = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
    if not parts or ".." in (parts["inside"] or "").split("/"):
        raise SourceError(f"{address} should look like hf://owner/name, hf://owner/name@revision or .../file.")
    try:
        import huggingface_hub as hub
    except ImportError:
        raise SourceError(f"{address} needs huggingface_hub. Install it: pip install huggingface_hub") from None
    repo, revision, inside = parts["repo"], parts["revision"], (parts["inside"] or "").strip("/")
    try:
        try:
            names = hub.list_repo_files(repo, revision=revision)
        except Exception as unreachable:  # offline, so the cache is all there is
            try:
                cached = hub.snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
                return Path(cached) / inside
            except Exception:
                raise unreachable from None
        wanted = [escape(name) for name in _wanted(names, inside, address, is_rank_file)]
        return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=wanted)) / inside
    except CheckpointError:
        raise
    except Exception as error:  # its errors come from several HTTP libraries, and share no base
        cause = " ".join(str(error).split())[:300]
        raise SourceError(f"Cannot download {address}. Check its name, your login and the network. {cause}") from error


def _wanted(names: list[str], inside: str, address: str, is_rank_file: Callable[[str], bool]) -> list[str]:
    if inside in names:
        return [inside, "config.json"]
    prefix = f"{inside}/" if inside else ""
    below = [name[len(prefix) :] for name in names if name.startswith(prefix)]
    here = [name for name in below if "/" not in name]
    ranks = [name for name in here if is_rank_file(name) and not any(map(folders.is_weights, here))]
    return [
        prefix + name for name in (*(ranks or folders.weight_files(here, address)), *filter(folders.is_companion, here))
    ]
