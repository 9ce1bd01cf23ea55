"""What `paddle.save` writes (.pdparams, .pdopt): one pickle of numpy arrays."""

import pickle
import re
import struct
from collections import Counter
from dataclasses import replace
from typing import Any

from xframe_ckpt.base import Fix, OutputError, SourceFile, a_type
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.formats import record
from xframe_ckpt.formats.file_format import FileFormat
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.pickles.pickler import Pickler
from xframe_ckpt.formats.plan import ALIGNMENT, FilePlan, check_dtypes
from xframe_ckpt.formats.reading import whole_numbers
from xframe_ckpt.tensors import LAZY, LazyTensor

_NAME_TABLE, _SLICE_TABLE = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
_GENERATED_NAME = re.compile(r"\.[wb]_\d+|(tensor|tmp)_\d+")
# The record is a string that the pickle pushes and pops before anything else.
_RECORD_START, _RECORD_LABEL = b"\x80\x04" + pickle.BINUNICODE, f"{record.NAME}:"
# Paddle reads uint16 as bfloat16, and fails on the other wide unsigned types.
_CODES = {name: code for code, name in resolver.NUMPY_CODES.items() if name not in ("uint16", "uint32", "uint64")} | {
    "bfloat16": "u2"
}


def with_paddle_dtypes(checkpoint: Checkpoint) -> Checkpoint:
    """numpy has no bfloat16, so Paddle's tools store its bits as uint16."""
    found = {key: entry for key, entry in checkpoint.entries.items() if entry.tensor.dtype == "uint16"}
    return checkpoint.updated(
        {key: replace(entry, tensor=LAZY.view(entry.tensor, "bfloat16")) for key, entry in found.items()}
    )


def looks_like(head: bytes) -> bool:
    return head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def read(file: SourceFile) -> Checkpoint:
    """Other tools pickle numpy arrays too, so the file is Paddle's only if its names or its suffix say so."""
    root, names, text = resolver.unpickled(file), {}, _record(file)
    has_table = isinstance(root, dict) and (_NAME_TABLE in root or _SLICE_TABLE in root)
    if isinstance(root, dict):
        names = root.pop(_NAME_TABLE, {})
        for key, sliced in root.pop(_SLICE_TABLE, {}).items():
            root[key] = _joined([root.pop(part) for part in sliced["slices"]], sliced["OriginShape"])
    skeleton, entries = tree.flatten(root, _as_entry)
    for key, entry in entries.items():
        if isinstance(name := names.get(key, entry.name), str):
            entries[key] = Entry.labelled(entry.tensor, name=name).but(tie=name)
    checkpoint = Checkpoint(entries, skeleton, None, str(file.path), Origin(Format.PICKLE), (file.path,))
    is_named = any(_GENERATED_NAME.search(entry.name) for entry in entries.values() if entry.name)
    if has_table or is_named or text or file.path.suffix.lower().startswith((".pd", ".distcp")):
        checkpoint = replace(with_paddle_dtypes(checkpoint), layout="paddle", origin=Origin(Format.PDPARAMS))
    return record.apply(checkpoint, text)


def _joined(parts: list[LazyTensor], shape: Any) -> LazyTensor:
    if not all(part.ndim == 1 and part.dtype == parts[0].dtype for part in parts):
        raise ValueError("the slices of a large parameter do not fit together")
    joined, shape = LAZY.concat(parts, 0), whole_numbers(shape)
    if joined.nbytes != replace(parts[0], shape=shape).nbytes:
        raise ValueError("the slices of a large parameter do not add up to its shape")
    return LAZY.reshape(joined, shape)


def _as_entry(node: object) -> Entry | None:
    if isinstance(node, LazyTensor):
        return Entry.of(node)
    if type(node) is tuple and len(node) == 2 and isinstance(node[0], str) and isinstance(node[1], LazyTensor):
        return Entry.of(node[1]).but(name=node[0])
    return None


def _record(file: SourceFile) -> bytes | None:
    label_at = len(_RECORD_START) + 4
    head = file.read(0, min(file.size, label_at + len(_RECORD_LABEL)))
    if not (head.startswith(_RECORD_START) and head[label_at:] == _RECORD_LABEL.encode()):
        return None
    (size,) = struct.unpack_from("<I", head, len(_RECORD_START))
    return file.read(label_at, size)[len(_RECORD_LABEL) :]


def plan(checkpoint: Checkpoint, *, structure: Any = None) -> FilePlan:
    check_dtypes(checkpoint, _CODES, ".pdparams", ".safetensors")
    for path, node in tree.walk(checkpoint.skeleton):
        if isinstance(node, bytes | Counter):
            raise OutputError(
                f"paddle.load cannot read {a_type(node)} value, as {'/'.join(map(str, path))!r} is. "
                "Write a .safetensors file.",
                Fix("write only a part that does not hold it", {"select": ...}),
            )
    file, flat = FilePlan(), tree.is_flat(checkpoint.skeleton)
    memo: dict[LazyTensor, int] = {}  # tied tensors are stored once

    def write_array(pickler: Pickler, tensor: LazyTensor) -> None:
        if tensor in memo:
            pickler.emit(pickle.LONG_BINGET, struct.pack("<I", memo[tensor]))
            return
        pickler.name("numpy.core.multiarray", "_reconstruct")  # the spelling that numpy 1 and 2 both read
        pickler.name("numpy", "ndarray")
        pickler.value((0,))
        pickler.emit(pickle.SHORT_BINBYTES, b"\x01b", pickle.TUPLE3, pickle.REDUCE)
        pickler.emit(pickle.LONG_BINPUT, struct.pack("<I", memo.setdefault(tensor, len(memo))), pickle.MARK)
        pickler.values(1, tensor.shape)
        code = _CODES[tensor.dtype]
        pickler.call("numpy", "dtype", code, False, True)
        pickler.value((3, "|" if code[1:] == "1" else "<", None, None, None, -1, -1, 0))
        pickler.emit(pickle.BUILD, pickle.NEWFALSE)
        payload = pickle.BINBYTES8 + struct.pack("<Q", tensor.nbytes)
        padding = -(file.size + len(pickler.data) + 3 + len(payload)) % ALIGNMENT
        pickler.emit(pickle.SHORT_BINBYTES, bytes([padding]), bytes(padding), pickle.POP, payload)
        file.add(pickler.data)
        file.add(tensor)
        pickler.data[:] = pickle.TUPLE + pickle.BUILD

    def write_tensor(pickler: Pickler, key: str) -> None:
        if not flat:
            pickler.value(checkpoint.entries[key].name or key)
        write_array(pickler, checkpoint[key])
        if not flat:
            pickler.emit(pickle.TUPLE2)

    pickler = Pickler(4, write_tensor)
    pickler.value(_RECORD_LABEL + record.encode(checkpoint, structure))
    pickler.emit(pickle.POP)
    names = {key: entry.name for key, entry in checkpoint.entries.items()}
    with_table = flat and names and all(names.values())
    pickler.value({**checkpoint.skeleton, _NAME_TABLE: names} if with_table else checkpoint.skeleton)
    file.add(pickler.data + pickle.STOP)
    return file


FORMAT = FileFormat(
    "pdparams",
    looks_like,
    read,
    weight_suffixes=(".pdparams",),
    plan=plan,
    suffixes=(".pdparams", ".pdopt", ".pdtensor"),
    layout="paddle",
    usual_name="model_state.pdparams",
)
