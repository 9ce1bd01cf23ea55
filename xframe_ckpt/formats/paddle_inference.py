"""Paddle's inference exports. A .pdiparams file holds no names: its tensors follow the sorted names of its program."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from xframe_ckpt.base import SourceError, SourceFile
from xframe_ckpt.checkpoint import IN_OUT, KEEP, OUT_IN, Axes, Checkpoint, Entry, Evidence, Format, Kind, Origin
from xframe_ckpt.formats import protobuf
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.reading import ByteRange, parsing, read_json, whole_numbers
from xframe_ckpt.tensors import LazyTensor, Shape

_HEADER = struct.Struct("<IQIi")  # version, levels of detail, version, the descriptor's length
_DTYPES = {
    **dict(enumerate(["bool", "int16", "int32", "int64", "float16", "float32", "float64"])),
    **dict(enumerate(["uint8", "int8", "bfloat16", "complex64", "complex128"], 20)),
}
_DENSE_TENSOR = 7
_MULTIPLICATIONS = ("matmul", "matmul_v2", "mul", "fc", "linear_v2", "fused_gemm_epilogue")
_LOOKUPS = ("embedding", "lookup_table", "lookup_table_v2")
_TRANSPOSING = ("transpose_y", "transpose_Y", "trans_y", "transpose_weight")


class _Program(NamedTuple):
    shapes: dict[str, Shape | None]  # of its parameters, by name
    uses: list[tuple[str, str, bool]]  # an operation, the parameter that is its weight, and whether it transposes it


def looks_like(head: bytes) -> bool:
    return len(head) > _HEADER.size and not any(head[:16]) and 0 < head[16] < 0x80 and head[17:21] == b"\0\0\0\x08"


def read(file: SourceFile) -> Checkpoint:
    tensors = list(_tensors(file))
    keys = _structured_names(file.path.with_name(file.path.name + ".info"))
    program = _program(file.path) or _Program(dict.fromkeys(keys), [])
    if not program.shapes:
        raise SourceError(
            f"{file.path} is a Paddle inference file, which holds no names. "
            f"Put its {file.path.stem}.json or {file.path.stem}.pdmodel beside it."
        )
    names = sorted(program.shapes)
    if len(names) != len(tensors) or any(program.shapes[n] not in (None, t.shape) for n, t in zip(names, tensors)):
        raise SourceError(f"{file.path} is truncated, or is not from the same export as the program beside it.")
    roles: dict[str, Axes] = {}
    for operation, name, transposes in program.uses:
        role = KEEP if operation in _LOOKUPS else OUT_IN if transposes else IN_OUT
        roles[name] = role if roles.get(name, role) == role else KEEP  # an embedding that is also the output head
    entries = {}
    for name, tensor in zip(names, tensors):
        known = roles.get(name) if tensor.ndim == 2 else None
        entries[keys.get(name, name)] = Entry(tensor, known, Evidence(Kind.PROGRAM) if known else None, name=name)
    if len(entries) != len(tensors):
        raise ValueError("its .info file gives two tensors one name")
    return Checkpoint(entries, {}, "paddle", str(file.path), Origin(Format.PADDLE_INFERENCE), (file.path,))


def _tensors(file: SourceFile) -> Iterator[LazyTensor]:
    position = 0
    while position < file.size:
        version, levels, _, length = _HEADER.unpack(file.read(position, _HEADER.size))
        if version or levels or length > 1024:
            raise ValueError("a tensor's header is malformed")
        descriptor = protobuf.message(file.read(position + _HEADER.size, length))
        dtype, shape = _DTYPES[descriptor[1][0]], whole_numbers(descriptor.get(2, ()))
        position += _HEADER.size + length
        size = LazyTensor(shape, dtype).nbytes
        yield ByteRange.of(file).part(position, size).array(dtype, shape)
        position += size


def _structured_names(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    with parsing(path):
        info = resolver.unpickled(SourceFile(path))
        return {str(name): str(facts.get("structured_name", name)) for name, facts in info.items()}


def _program(weights: Path) -> _Program | None:
    for suffix, parse in ((".json", _json_program), (".pdmodel", _protobuf_program)):
        if (path := weights.with_suffix(suffix)).is_file():
            with parsing(path):
                return parse(path)
    return None


def _json_operations(regions: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for operation in (each for region in regions for block in region["blocks"] for each in block["ops"]):
        yield operation
        yield from _json_operations(operation.get("regions", ()))


def _json_program(path: Path) -> _Program:
    program, names = _Program({}, []), {}
    for operation in _json_operations(read_json(path)["program"]["regions"]):
        kind = operation["#"].partition(".")[2]
        if operation["#"] == "p" and operation["OA"][0]:  # a parameter, and persistable: an RNN has one that is not
            name = names[operation["O"]["%"]] = str(operation["A"][3])
            program.shapes[name] = tuple(operation["O"]["TT"]["D"][1])
        elif kind in (*_MULTIPLICATIONS, *_LOOKUPS) and operation["I"][1]["%"] in names:
            transposes = any(each["N"] in _TRANSPOSING and each["AT"]["D"] for each in operation["A"])
            program.uses.append((kind, names[operation["I"][1]["%"]], transposes))
    return program


def _protobuf_program(path: Path) -> _Program:
    """The field numbers are those of Paddle's framework.proto."""
    program, parse = _Program({}, []), protobuf.message
    for block in map(parse, parse(ByteRange.of(SourceFile(path)).read())[1]):
        for variable in map(parse, block.get(3, ())):
            kind = parse(variable[2][0])
            if variable.get(3, [0])[0] and kind[1][0] == _DENSE_TENSOR:
                program.shapes[variable[1][0].decode()] = tuple(parse(parse(kind[3][0])[1][0]).get(2, ()))
        for operation in map(parse, block.get(4, ())):
            if (name := operation[3][0].decode()) in (*_MULTIPLICATIONS, *_LOOKUPS):
                flags = [each[1][0].decode() for each in map(parse, operation.get(4, ())) if each.get(10) == [1]]
                weights = [each[2][0] for each in map(parse, operation[1]) if each[1][0] in (b"Y", b"W") and 2 in each]
                program.uses.extend((name, w.decode(), any(flag in _TRANSPOSING for flag in flags)) for w in weights)
    return program
