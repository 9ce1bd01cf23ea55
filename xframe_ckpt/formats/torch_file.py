"""What `torch.save` writes: the zip format, TorchScript archives, and (read only) the legacy format."""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from xframe_ckpt.base import SourceFile
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.checkpoint.entry import ROLE_LABEL, WithRole
from xframe_ckpt.formats import record, zip_archive
from xframe_ckpt.formats.chunks import Chunk, Chunks
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.pickles.pickler import Pickler
from xframe_ckpt.formats.pickles.unpickler import Instance, Unpickler, hashable
from xframe_ckpt.formats.plan import FilePlan
from xframe_ckpt.formats.reading import ByteRange, whole_numbers
from xframe_ckpt.tensors import LazyTensor, Shape, Unreadable, blocks, dtypes
from xframe_ckpt.tensors.arithmetic import Adjusted

_LEGACY_MAGIC = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_LEGACY_MAGIC_AS_TEXT = b"L119547037146038801333356L\n.M"  # the same number in protocol 1

_STORAGE_CLASSES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_STORAGE_DTYPES = {name: dtype for dtype, name in _STORAGE_CLASSES.items()} | {"QInt32Storage": "int32"}


@dataclass(eq=False, slots=True)
class _Storage:
    byte_range: ByteRange | None  # None on the first pass over a legacy file, which only finds the storages' sizes
    dtype: str
    big_endian: bool = False


def _storage_dtype(storage_class: Any) -> str:
    return _STORAGE_DTYPES.get(storage_class.name.rpartition(".")[2], "uint8")


def _tensor(storage: _Storage, offset: Any, shape: Any, strides: Any, dtype: str, flags: Any = None) -> Any:
    if dtype not in dtypes.NAMES or storage.byte_range is None:
        return Unreadable(whole_numbers(shape), dtype, f"of dtype {dtype}")
    tensor: LazyTensor = storage.byte_range.tensor(dtype, shape, strides, offset)
    if storage.big_endian:
        tensor = Adjusted(tensor.shape, dtype, (tensor,), "byteswap")
    for flag in ("conj", "neg") if flags else ():
        if flags.get(flag) and dtypes.kind(dtype) != "bool":
            tensor = Adjusted(tensor.shape, dtype, (tensor,), flag)
    return tensor


def _typed_tensor(storage: _Storage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    return _tensor(storage, offset, shape, strides, storage.dtype, *rest[2:3])


def _untyped_tensor(storage: _Storage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    return _tensor(storage, offset, shape, strides, _dtype_name(rest[2]), *rest[3:4])


def _dtype_name(dtype: Any) -> str:
    return str(dtype.name.removeprefix("torch."))


def _sparse(layout: Any, parts: Any) -> Unreadable:
    size = next(part for part in parts if getattr(part, "name", None) == "torch.Size")
    return Unreadable(whole_numbers(size.arguments[0]), "sparse", "a sparse tensor")


def _quantized(storage: Any, offset: Any, shape: Any, *rest: Any) -> Unreadable:
    return Unreadable(whole_numbers(shape), "quantized", "a quantized tensor")


def _valueless(dtype: Any, shape: Any, *rest: Any) -> Unreadable:
    return Unreadable(whole_numbers(shape), _dtype_name(dtype), "a meta tensor, saved without its values")


def _subclass(cls: Any, dtype: Any, shape: Any, *rest: Any) -> Unreadable:
    sizes = shape if type(shape) is tuple else shape.arguments[0]
    return Unreadable(whole_numbers(sizes), _dtype_name(dtype), f"a {cls.name}, with its values in parts")


def _with_attributes(tensor: Any, attributes: Any) -> Any:
    """Of a tensor's Python attributes, only the role that attached rules gave it matters."""
    if isinstance(tensor, Unreadable) and "ShardedTensor" in tensor.cause:
        return _sharded(tensor, *attributes[:2])
    role = attributes.get(ROLE_LABEL) if isinstance(attributes, dict) else None
    return WithRole.of(tensor, role, "which has attached rules")


def _sharded(whole: Unreadable, shards: Any, metadata: Any) -> Chunks:
    def field(value: Any, name: str) -> Any:
        return (value.state[1] if type(value.state) is tuple else value.state)[name]  # with or without __slots__

    def offset(shard: Any) -> Shape:
        return whole_numbers(field(shard, "shard_offsets"))

    chunks = tuple(Chunk(offset(field(shard, "metadata")), field(shard, "tensor")) for shard in shards)
    listed = (each for each in field(metadata, "shards_metadata") if 0 not in field(each, "shard_sizes"))
    places = tuple((int(field(field(each, "placement"), "_rank") or 0), offset(each)) for each in listed)
    return Chunks(whole.shape, whole.dtype, "one rank's part of a tensor (its folder is the whole)", chunks, places)


def _first(value: Any, *rest: Any) -> Any:
    return value


_BUILDERS: dict[str, Callable[..., Any]] = {
    **resolver.BUILDERS,
    "torch._utils._rebuild_tensor": _typed_tensor,
    "torch._utils._rebuild_tensor_v2": _typed_tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _first,
    "torch.nn.parameter.Parameter": lambda data=None, *rest: data,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_meta_tensor_no_storage": _valueless,
    "torch._utils._rebuild_wrapper_subclass": _subclass,
}


def _checkpoint(file: SourceFile, root: Any, format: Format) -> Checkpoint:
    skeleton, entries = tree.flatten(root, Entry.if_tensor)
    return Checkpoint(entries, skeleton, "torch", str(file.path), Origin(format), (file.path,))


def looks_like(head: bytes) -> bool:
    return head.startswith(zip_archive.MAGIC)


def looks_legacy(head: bytes) -> bool:
    return (head.startswith(pickle.PROTO) and _LEGACY_MAGIC in head[:32]) or head.startswith(_LEGACY_MAGIC_AS_TEXT)


def read(file: SourceFile) -> Checkpoint | None:
    archive = zip_archive.Archive(file)
    return None if _top_folder(archive) is None else read_zip(file, archive)


def _top_folder(archive: zip_archive.Archive) -> str | None:
    pickles = (name for name in archive.members if name.endswith("/data.pkl") and name.count("/") == 1)
    return next((name.removesuffix("data.pkl") for name in pickles), None)


def read_zip(file: SourceFile, archive: zip_archive.Archive) -> Checkpoint:
    top = _top_folder(archive)

    def member(name: str) -> bytes | None:
        return archive.open(f"{top}{name}").read() if f"{top}{name}" in archive.members else None

    big_endian = member("byteorder") == b"big"

    def unpickled(name: str) -> Any:
        def storage(identity: Any) -> _Storage:
            data = archive.open(f"{top}{name}/{hashable(identity[2])}")
            return _Storage(data, _storage_dtype(identity[1]), big_endian)

        return Unpickler(archive.open(f"{top}{name}.pkl"), _BUILDERS, storage).load()

    resolve, saved = resolver.Resolver(file).resolve, unpickled("data")
    root = resolve(saved)
    format = Format.TORCHSCRIPT if f"{top}constants.pkl" in archive.members else Format.TORCH
    if format is Format.TORCHSCRIPT and isinstance(root, dict) and (not root or _is_frozen(saved)):
        # The weights have lost their names, so they go by those that the module's code has for them.
        root = root | {f"CONSTANTS.c{index}": value for index, value in enumerate(resolve(unpickled("constants")))}
    checkpoint = record.apply(_checkpoint(file, root, format), member(f"{record.NAME}.json"))
    return replace(checkpoint, checksums=archive.checksums())


def _is_frozen(module: Any) -> bool:
    """Freezing turns attributes into constants, and `training` with them."""
    return isinstance(module, Instance) and isinstance(module.state, dict) and "training" not in module.state


def read_legacy(file: SourceFile) -> Checkpoint:
    """Five pickles, then the storages, whose sizes only the fourth pickle knows: so it is read twice."""
    whole, kinds = ByteRange.of(file), dict[str, str]()
    byte_ranges: dict[str, ByteRange] = {}

    def storage(identity: Any) -> Any:
        if identity[0] == "module":  # a class, with its source code
            return identity[1]
        key, dtype = hashable(identity[2]), _storage_dtype(identity[1])
        kinds[key] = dtype
        byte_range = byte_ranges[key] if byte_ranges else None
        if byte_range and len(identity) > 5 and identity[5]:  # a view of the storage, from before torch 0.4.1
            byte_range = byte_range.part(*(size * dtypes.itemsize(dtype) for size in whole_numbers(identity[5][1:])))
        return _Storage(byte_range, dtype)

    def pickles() -> tuple[Any, Any, int]:
        unpickler = Unpickler(whole, _BUILDERS, storage)
        _magic, _version, _system, root, keys = (unpickler.load() for _ in range(5))
        return root, keys, unpickler.position

    _, keys, position = pickles()
    for key in map(hashable, keys):
        (elements,) = struct.unpack("<q", file.read(position, 8))
        byte_ranges[key] = whole.part(position + 8, elements * dtypes.itemsize(kinds[key]))
        position += 8 + byte_ranges[key].size
    return _checkpoint(file, resolver.Resolver(file).resolve(pickles()[0]), Format.TORCH_LEGACY)


def plan(checkpoint: Checkpoint, *, structure: Any = None) -> FilePlan:
    storages: dict[LazyTensor, int] = {}  # tied tensors share one

    def write_tensor(pickler: Pickler, key: str) -> None:
        tensor = checkpoint[key]
        storage_class = _STORAGE_CLASSES.get(tensor.dtype)
        pickler.name("torch._utils", "_rebuild_tensor_v2" if storage_class else "_rebuild_tensor_v3")
        pickler.emit(pickle.MARK, pickle.MARK)
        pickler.value("storage")
        pickler.name(*(("torch", storage_class) if storage_class else ("torch.storage", "UntypedStorage")))
        size = tensor.nbytes // dtypes.itemsize(tensor.dtype) if storage_class else tensor.nbytes
        pickler.values(str(storages.setdefault(tensor, len(storages))), "cpu", size)
        pickler.emit(pickle.TUPLE, pickle.BINPERSID)
        pickler.values(0, tensor.shape, blocks.dense_strides(tensor.shape), False, OrderedDict())
        if not storage_class:
            pickler.name("torch", tensor.dtype)
        pickler.emit(pickle.TUPLE, pickle.REDUCE)

    pickler = Pickler(2, write_tensor)  # default torch.load refuses later protocols
    pickler.value(checkpoint.skeleton)
    members: dict[str, bytes | LazyTensor] = {
        "data.pkl": bytes(pickler.data) + pickle.STOP,
        "byteorder": b"little",
        **{f"data/{index}": tensor for tensor, index in storages.items()},
        "version": b"3\n",
        f"{record.NAME}.json": record.encode(checkpoint, structure).encode(),
    }
    return zip_archive.plan({f"archive/{name}": [contents] for name, contents in members.items()})
