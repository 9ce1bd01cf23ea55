"""Telling a file's format from its contents, and saying what it is when it is no checkpoint."""

from xframe_ckpt.base import SourceError
from xframe_ckpt.base.collector import collector_paused
from xframe_ckpt.base.paths import AnyPath, open_file
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import registry, zip_archive
from xframe_ckpt.formats.reading import parsing

_HEAD_BYTES = 512
_UNPACK = "Unpack it first."
_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Fetch it with: git lfs pull",
    b"\x1f\x8b": f"a gzip archive. {_UNPACK}",
    b"BZh": f"a bzip2 archive. {_UNPACK}",
    b"\xfd7zXZ": f"an xz archive. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"a zstd archive. {_UNPACK}",
    b"7z\xbc\xaf": f"a 7-Zip archive. {_UNPACK}",
    b"Rar!": f"a RAR archive. {_UNPACK}",
    zip_archive.MAGIC: f"a zip archive, but not one that torch or numpy wrote. {_UNPACK}",
    b"GGUF": "a GGUF model, which xframe_ckpt does not read. Use the safetensors that it was made from.",
    b"\x89HDF": "an HDF5 (Keras) file, which xframe_ckpt does not read.",
}


def read_file(path: AnyPath) -> Checkpoint:
    file = open_file(path)
    head = file.read(0, min(file.size, _HEAD_BYTES))
    with parsing(path), collector_paused():
        for format in registry.FORMATS:
            if format.looks_like(head) and (checkpoint := format.read(file)) is not None:
                return checkpoint
    raise SourceError(f"{path} is {_what_else(path, head)}")


def _what_else(path: AnyPath, head: bytes) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "empty. Its download or its save did not finish."
    if not any(head):
        return "all zeros at its start. Its download did not finish."
    if path.suffix == ".pdmodel":
        return f"a Paddle program, without its weights. Put {path.stem}.pdiparams beside it."
    for magic, description in _FOREIGN.items():
        if head.startswith(magic):
            return description
    if head[257:262] == b"ustar":
        return f"a tar archive. {_UNPACK}"
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "a web page, probably an error or a login form saved in place of the download."
    if text.startswith((b"{", b"[")):
        return "JSON text, not a checkpoint. If it is a model's config, give its folder."
    if head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x3a"):
        return "an ONNX model, which xframe_ckpt does not read. Use the checkpoint that it was exported from."
    if len(head) < 9:
        return f"truncated: it has only {len(head)} bytes. Download or copy it again."
    return f"not a safetensors, torch, Paddle or numpy checkpoint. It starts with {head[:16]!r}."
