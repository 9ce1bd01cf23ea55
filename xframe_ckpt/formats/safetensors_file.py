"""safetensors files. The safetensors package needs a local path and cannot stream, so only the tests use it."""

import json
import math
import re
import struct
from dataclasses import replace
from operator import itemgetter
from typing import Any

from xframe_ckpt.base import OutputError, SourceFile
from xframe_ckpt.base.errors import ContentsError, DamagedError
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.formats import checksums, record
from xframe_ckpt.formats.file_format import FileFormat
from xframe_ckpt.formats.plan import ALIGNMENT, FilePlan, check_dtypes
from xframe_ckpt.formats.reading import ByteRange, whole_numbers
from xframe_ckpt.tensors import FileTensor, LazyTensor, Shape, Unreadable, dtypes

MOST_HEADER_BYTES = 100_000_000

_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
DTYPES = {code: dtype for dtype, code in _CODES.items()}
_ANY_CODE = re.compile(r"[A-Z][A-Z0-9_]{0,19}")  # such as the packed F4, or one that the format gains later
# The metadata's "format". PaddleNLP writes and demands "np", but so might any numpy user: it proves nothing.
_FORMAT_OF_LAYOUT = {"torch": "pt", "paddle": "np"}
_LAYOUT_OF_FORMAT = {"pt": "torch", "pd": "paddle", "paddle": "paddle"}
_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def looks_like(head: bytes) -> bool:
    return head[8:9] == b"{" and not any(head[4:8])


def read(file: SourceFile) -> Checkpoint:
    data_start = position = 8 + struct.unpack("<Q", file.read(0, 8))[0]
    if position - 8 > MOST_HEADER_BYTES:
        raise ContentsError(f"it has a header of over {MOST_HEADER_BYTES:,} bytes.")
    header = file.read(0, data_start)
    metadata, listed = _parsed(header[8:])

    entries, whole = {}, ByteRange.of(file)
    first: dict[object, tuple[FileTensor, int]] = {}  # for each dtype and shape, its first tensor and that one's size
    for (start, stop), key, code, shape in listed:
        tensor: LazyTensor
        if code in DTYPES:
            if (code, shape) not in first:  # a model has few shapes, and each needs checking once
                size = math.prod(shape) * dtypes.itemsize(DTYPES[code])
                if size != stop - start:
                    raise ValueError(f"the offsets of {key[:100]!r} do not fit its shape")
                first[code, shape] = whole.part(position, size).array(DTYPES[code], shape), size
            like, size = first[code, shape]
            tensor = FileTensor(like.shape, like.dtype, file, position, like.strides)
        else:
            (size,), tensor = whole_numbers([stop - start]), unreadable(shape, code)
        if (start, stop) != (position - data_start, position - data_start + size):  # the format allows no gaps
            raise ValueError(f"the offsets of {key[:100]!r} do not fit its shape, or the tensor before it")
        entries[key] = Entry.of(tensor)
        position += size
    if position != file.size:
        raise DamagedError(f"{file.path} is truncated, or has bytes after its last tensor. Download or copy it again.")
    layout = _LAYOUT_OF_FORMAT.get(metadata.get("format", ""))
    checkpoint = Checkpoint(entries, {}, layout, str(file.path), Origin(Format.SAFETENSORS), (file.path,))
    if text := metadata.get(checksums.NAME):
        checks = checksums.checks(header, text, checkpoint)
        checkpoint = replace(checkpoint, checksums=checks)
    return record.apply(checkpoint, metadata.get(record.NAME))


def unreadable(shape: Shape, code: str) -> Unreadable:
    """A tensor whose dtype is not in `DTYPES`. It stops only the jobs that need its values."""
    if not _ANY_CODE.fullmatch(code):
        raise ValueError(f"it has the malformed dtype {code!r:.40}")
    return Unreadable(shape, code, f"of the dtype {code}")


def _parsed(header: bytes) -> tuple[dict[str, str], list[tuple[list[int], str, str, Shape]]]:
    """The metadata, and each tensor's offsets, key, dtype and shape, in the order of their bytes."""
    try:
        tensors = json.loads(header.decode())
    except ValueError:
        raise ValueError("its header is not valid JSON") from None
    metadata = tensors.pop("__metadata__", None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata has values that are not text")
    listed = [(own["data_offsets"], key, own["dtype"], whole_numbers(own["shape"])) for key, own in tensors.items()]
    return metadata, sorted(listed, key=itemgetter(0))


def plan(checkpoint: Checkpoint, *, structure: Any = None, with_checksums: bool = False) -> FilePlan:
    check_dtypes(checkpoint, _CODES, ".safetensors", ".pt")
    if "__metadata__" in checkpoint:
        raise OutputError("safetensors reserves the key '__metadata__'. Rename that tensor.")
    tensors = {key: entry.tensor for key, entry in checkpoint.entries.items()}
    keys = list(tensors)
    if len({tensor.dtype for tensor in tensors.values()}) > 1:  # widest first, so that every tensor is aligned
        keys.sort(key=lambda key: -dtypes.itemsize(tensors[key].dtype))
    if structure is None and (keys != list(checkpoint) or not tree.is_flat(checkpoint.skeleton)):
        structure = checkpoint.skeleton
    metadata = {"format": _FORMAT_OF_LAYOUT[checkpoint.layout]} if checkpoint.layout else {}
    metadata[record.NAME] = record.encode(checkpoint, structure)

    if with_checksums:
        metadata[checksums.NAME] = checksums.blank(sum(bool(tensor.nbytes) for tensor in tensors.values()))
    header, offsets, end = [f'"__metadata__":{_json(metadata)}'], [], 0
    described: dict[object, tuple[str, int]] = {}  # by dtype and shape, of which a model has few
    for key in keys:
        tensor = tensors[key]
        if (found := described.get(kind := (tensor.dtype, tensor.shape))) is None:
            found = described[kind] = f'"dtype":"{_CODES[tensor.dtype]}","shape":{_json(tensor.shape)}', tensor.nbytes
        offsets.append(end)
        header.append(f'{_json(key)}:{{{found[0]},"data_offsets":[{end},{(end := end + found[1])}]}}')
    try:
        encoded = f"{{{','.join(header)}}}".encode()
    except UnicodeEncodeError:
        raise OutputError("A key is not valid Unicode, which safetensors needs. Write a .pt file.") from None
    encoded += b" " * (-(8 + len(encoded)) % ALIGNMENT)
    if len(encoded) > MOST_HEADER_BYTES:
        raise OutputError("There are too many keys and non-tensor values for a safetensors header. Write a .pt file.")
    file = FilePlan.of(struct.pack("<Q", len(encoded)) + encoded)
    file.tensors = [(file.size + offset, tensors[key]) for key, offset in zip(keys, offsets)]
    file.size, file.has_checksums = file.size + end, with_checksums
    return file


FORMAT = FileFormat(
    "safetensors",
    looks_like,
    read,
    weight_suffixes=(".safetensors",),
    plan=plan,
    suffixes=(".safetensors",),
    layout="torch",
    usual_name="model.safetensors",
)
