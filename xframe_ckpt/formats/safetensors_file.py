"""safetensors. The package reads and checks the header; it cannot stream, so we write our own."""

import json
import math
import os
import struct
from dataclasses import replace
from typing import Any

from xframe_ckpt.base import OutputError, SourceError, SourceFile
from xframe_ckpt.base.errors import ContentsError, DamagedError
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.formats import checksums, record
from xframe_ckpt.formats.plan import ALIGNMENT, FilePlan, check_dtypes
from xframe_ckpt.formats.reading import ByteRange, whole_numbers
from xframe_ckpt.tensors import FileTensor, LazyTensor, Unreadable, dtypes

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
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
# The metadata's "format". PaddleNLP writes and demands "np", but so might any numpy user: it proves nothing.
_FORMAT_OF_LAYOUT = {"torch": "pt", "paddle": "np"}
_LAYOUT_OF_FORMAT = {"pt": "torch", "pd": "paddle", "paddle": "paddle"}
_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def looks_like(head: bytes) -> bool:
    return head[8:9] == b"{" and not any(head[4:8])


def read(file: SourceFile) -> Checkpoint:
    from safetensors import SafetensorError, safe_open

    data_start = position = 8 + struct.unpack("<Q", file.read(0, 8))[0]
    if position - 8 > MOST_HEADER_BYTES:
        raise ContentsError(f"it has a header of over {MOST_HEADER_BYTES:,} bytes.")
    file.check_extent(0, position)
    try:
        with safe_open(file.path, framework="numpy") as opened:
            metadata = opened.metadata() or {}
            slices = ((key, opened.get_slice(key)) for key in opened.offset_keys())
            listed = [(key, part.get_dtype(), tuple(part.get_shape())) for key, part in slices]
    except OSError as error:  # it is open already, so the system will not let us open it a second time
        raise SourceError(f"Cannot read {file.path}: too many files are open, or it has just been moved.") from error
    except SafetensorError as error:
        if "incomplete" in str(error).lower():
            raise DamagedError(
                f"{file.path} is truncated, or has bytes after its last tensor. Download or copy it again."
            ) from None
        raise ValueError(str(error)) from None
    if not os.path.samestat(file.status, file.path.stat()):
        raise ContentsError("it was replaced while it was being opened. Try again.")

    entries, whole, first = {}, ByteRange.of(file), dict[object, tuple[FileTensor, int]]()
    for key, code, shape in listed:  # the format allows no gaps, so each starts where the last ended
        tensor: LazyTensor
        if code in _DTYPES:
            if (code, shape) not in first:  # a model has few shapes, and each needs checking once
                size = math.prod(shape) * dtypes.itemsize(_DTYPES[code])
                first[code, shape] = whole.part(position, size).array(_DTYPES[code], shape), size
            like, size = first[code, shape]
            tensor = FileTensor(like.shape, like.dtype, file, position, like.strides)
        else:
            size = math.prod(shape) * _SUB_BYTE_BITS[code] // 8
            tensor = Unreadable(whole_numbers(shape), code, f"of the packed dtype {code}")
        entries[key] = Entry.of(tensor)
        position += size
    file.check_extent(0, position)
    layout = _LAYOUT_OF_FORMAT.get(metadata.get("format", ""))
    checkpoint = Checkpoint(entries, {}, layout, str(file.path), Origin(Format.SAFETENSORS), (file.path,))
    if text := metadata.get(checksums.NAME):
        checks = checksums.checks(file.read(0, data_start), text, checkpoint)
        checkpoint = replace(checkpoint, checksums=checks)
    return record.apply(checkpoint, metadata.get(record.NAME))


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
        raise OutputError("The keys and plain values are too many for a safetensors header. Write a .pt file.")
    file = FilePlan.of(struct.pack("<Q", len(encoded)) + encoded)
    file.tensors = [(file.size + offset, tensors[key]) for key, offset in zip(keys, offsets)]
    file.size, file.has_checksums = file.size + end, with_checksums
    return file
