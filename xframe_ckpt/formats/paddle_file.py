"""What `paddle.save` writes (.pdparams, .pdopt): one pickle of numpy arrays."""

import pickle
import struct
from collections import Counter
from dataclasses import replace
from typing import Any

from xframe_ckpt.base.errors import OutputError
from xframe_ckpt.base.storage import SourceFile
from xframe_ckpt.base.text import a_type, option
from xframe_ckpt.checkpoint import Checkpoint, Entry, tree
from xframe_ckpt.formats import record
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.pickles.pickler import Pickler
from xframe_ckpt.formats.plan import ALIGNMENT, FilePlan, check_dtypes
from xframe_ckpt.formats.reading import whole_numbers
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY

_NAME_TABLE, _SLICE_TABLE = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
# Our record is a string that the pickle pushes and pops before anything else.
_RECORD_START, _RECORD_LABEL = b"\x80\x04" + pickle.BINUNICODE, f"{record.NAME}:"
# Paddle reads uint16 as bfloat16, and fails on the other wide unsigned types.
_CODES = {name: code for code, name in resolver.NUMPY_CODES.items() if name not in ("uint16", "uint32", "uint64")} | {
    "bfloat16": "u2"
}


def with_paddle_dtype(tensor: LazyTensor) -> LazyTensor:
    return LAZY.view(tensor, "bfloat16") if tensor.dtype == "uint16" else tensor


def read(file: SourceFile) -> Checkpoint:
    root = resolver.unpickled(file)
    names = {}
    if isinstance(root, dict):
        names = root.pop(_NAME_TABLE, {})
        for key, sliced in root.pop(_SLICE_TABLE, {}).items():
            root[key] = _joined([root.pop(part) for part in sliced["slices"]], sliced["OriginShape"])
    skeleton, entries = tree.flatten(root, _as_entry)
    for key, entry in entries.items():
        if isinstance(name := names.get(key, entry.name), str):
            entries[key] = replace(entry, name=name, tie=name)
    checkpoint = Checkpoint(entries, skeleton, "paddle", str(file.path), "pdparams", (file.path,))
    return record.applied(checkpoint, _record(file))


def _joined(parts: list[LazyTensor], shape: Any) -> LazyTensor:
    if not all(part.ndim == 1 and part.dtype == parts[0].dtype for part in parts):
        raise ValueError("the slices of a large parameter do not fit together")
    joined, shape = LAZY.concat(parts, 0), whole_numbers(shape)
    if joined.nbytes != replace(parts[0], shape=shape).nbytes:
        raise ValueError("the slices of a large parameter do not add up to its shape")
    return LAZY.reshape(joined, shape)


def _as_entry(node: object) -> Entry | None:
    if isinstance(node, LazyTensor):
        return Entry(with_paddle_dtype(node))
    if type(node) is tuple and len(node) == 2 and isinstance(node[0], str) and isinstance(node[1], LazyTensor):
        return Entry(with_paddle_dtype(node[1]), name=node[0])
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
                f"Write a .safetensors file, or leave it out with {option('select')}."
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
