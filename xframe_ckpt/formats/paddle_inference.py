"""Paddle's inference exports. A .pdiparams file holds no names: its tensors follow the sorted names of its program."""

import struct
from collections.abc import Iterator

from xframe_ckpt.base import SourceError, SourceFile
from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.base.paths import AnyPath, is_file, open_file
from xframe_ckpt.checkpoint import Checkpoint, Entry, Evidence, Format, Kind, Origin
from xframe_ckpt.formats import paddle_program, protobuf
from xframe_ckpt.formats.file_format import FileFormat
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.reading import ByteRange, parsing, whole_numbers
from xframe_ckpt.tensors import LazyTensor

_HEADER = struct.Struct("<IQIi")  # a version, the number of LoD levels, another version, the descriptor's length
# By their numbers in the VarType of Paddle's framework.proto.
_DTYPES = {
    **dict(enumerate(["bool", "int16", "int32", "int64", "float16", "float32", "float64"])),
    **dict(enumerate(["uint8", "int8", "bfloat16", "complex64", "complex128"], 20)),
    **dict(enumerate(["float8_e4m3fn", "float8_e5m2"], 32)),
    **dict(enumerate(["uint16", "uint32", "uint64"], 36)),
}


def looks_like(head: bytes) -> bool:
    return len(head) > _HEADER.size and not any(head[:16]) and 0 < head[16] < 0x80 and head[17:21] == b"\0\0\0\x08"


def read(file: SourceFile) -> Checkpoint:
    tensors = list(_tensors(file))
    keys = _structured_names(file.path.with_name(file.path.name + ".info"))
    path = paddle_program.path_beside(file.path)
    program = paddle_program.read(path) if path else paddle_program.Program(dict.fromkeys(keys), [])
    if not program.shapes:
        raise SourceError(
            f"{file.path} is a Paddle inference file, which holds no names. "
            f"Put its {file.path.stem}.json or {file.path.stem}.pdmodel beside it."
        )
    names = sorted(program.shapes)
    if len(names) != len(tensors) or any(program.shapes[n] not in (None, t.shape) for n, t in zip(names, tensors)):
        raise SourceError(f"{file.path} is truncated, or is not from the same export as the program beside it.")
    by_name, roles, layers = dict(zip(names, tensors)), program.roles(), program.layers()
    entries = {}
    for name in (name for layer in layers for name in layer.values()):
        tensor = by_name[name]
        known = roles.get(name) if tensor.ndim == 2 else None
        entries[keys.get(name, name)] = Entry(tensor, known, Evidence(Kind.PROGRAM) if known else None, name=name)
    if len(entries) != len(tensors):
        raise ValueError("its .info file gives two tensors one name")
    origin = Origin(Format.PADDLE_INFERENCE, unnamed_layers=() if keys else tuple(layers))
    return Checkpoint(entries, {}, "paddle", str(file.path), origin, (file.path,))


def _tensors(file: SourceFile) -> Iterator[LazyTensor]:
    position = 0
    while position < file.size:
        version, levels, _, length = _HEADER.unpack(file.read(position, _HEADER.size))
        if version or levels or length > 1024:
            raise ValueError("a tensor's header is malformed")
        descriptor = protobuf.message(file.read(position + _HEADER.size, length))
        dtype, shape = _DTYPES.get(number := descriptor[1][0]), whole_numbers(descriptor.get(2, ()))
        if dtype is None:
            raise ContentsError(
                f"it has a tensor of Paddle's dtype number {number!r:.20}, which xframe_ckpt does not know."
            )
        position += _HEADER.size + length
        size = LazyTensor(shape, dtype).nbytes
        yield ByteRange.of(file).part(position, size).array(dtype, shape)
        position += size


def _structured_names(path: AnyPath) -> dict[str, str]:
    if not is_file(path):
        return {}
    with parsing(path):
        info = resolver.unpickled(open_file(path))
        return {str(name): str(facts.get("structured_name", name)) for name, facts in info.items()}


FORMAT = FileFormat("Paddle inference", looks_like, read, weight_suffixes=(".pdiparams",))
