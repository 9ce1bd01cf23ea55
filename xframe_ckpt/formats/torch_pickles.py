"""The functions that torch's pickles call to rebuild tensors, here making lazy ones. Both torch formats use them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xframe_ckpt.base import SourceFile
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.checkpoint.entry import ROLE_LABEL, WithRole
from xframe_ckpt.formats.chunks import Chunk, Chunks
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.reading import ByteRange, whole_numbers
from xframe_ckpt.tensors import LazyTensor, Shape, Unreadable, dtypes
from xframe_ckpt.tensors.arithmetic import Adjusted

STORAGE_CLASSES = {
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
_STORAGE_DTYPES = {name: dtype for dtype, name in STORAGE_CLASSES.items()} | {"QInt32Storage": "int32"}


@dataclass(eq=False, slots=True)
class Storage:
    byte_range: ByteRange | None  # None on the first pass over a legacy file, which only finds the storages' sizes
    dtype: str
    big_endian: bool = False


def dtype_of_storage(storage_class: Any) -> str:
    return _STORAGE_DTYPES.get(storage_class.name.rpartition(".")[2], "uint8")


def _tensor(storage: Storage, offset: Any, shape: Any, strides: Any, dtype: str, flags: Any = None) -> Any:
    if dtype not in dtypes.NAMES or storage.byte_range is None:
        return Unreadable(whole_numbers(shape), dtype, f"of dtype {dtype}")
    tensor: LazyTensor = storage.byte_range.tensor(dtype, shape, strides, offset)
    if storage.big_endian:
        tensor = Adjusted(tensor.shape, dtype, (tensor,), "byteswap")
    for flag in ("conj", "neg") if flags else ():
        if flags.get(flag) and dtypes.kind(dtype) != "bool":
            tensor = Adjusted(tensor.shape, dtype, (tensor,), flag)
    return tensor


def _typed_tensor(storage: Storage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    return _tensor(storage, offset, shape, strides, storage.dtype, *rest[2:3])


def _untyped_tensor(storage: Storage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    return _tensor(storage, offset, shape, strides, _dtype_name(rest[2]), *rest[3:4])


def _dtype_name(dtype: Any) -> str:
    return str(dtype.name.removeprefix("torch."))


def _sparse(layout: Any, parts: Any) -> Unreadable:
    size = next(part for part in parts if getattr(part, "name", None) == "torch.Size")
    return Unreadable(whole_numbers(size.arguments[0]), "sparse", "a sparse tensor")


def _quantized(storage: Any, offset: Any, shape: Any, *rest: Any) -> Unreadable:
    return Unreadable(whole_numbers(shape), "quantized", "a quantized tensor")


def _meta_tensor(dtype: Any, shape: Any, *rest: Any) -> Unreadable:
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
    return Chunks(
        whole.shape,
        whole.dtype,
        "one rank's shard of a tensor (open its folder to get the whole tensor)",
        chunks,
        places,
    )


def _first_argument(value: Any, *rest: Any) -> Any:
    return value


BUILDERS: dict[str, Callable[..., Any]] = {
    **resolver.BUILDERS,
    "torch._utils._rebuild_tensor": _typed_tensor,
    "torch._utils._rebuild_tensor_v2": _typed_tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._utils._rebuild_parameter": _first_argument,
    "torch._utils._rebuild_parameter_with_state": _first_argument,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first_argument,
    "torch._utils._rebuild_device_tensor_from_numpy": _first_argument,
    "torch.nn.parameter.Parameter": lambda data=None, *rest: data,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
    "torch._utils._rebuild_wrapper_subclass": _subclass,
}


def checkpoint_of(file: SourceFile, root: Any, format: Format) -> Checkpoint:
    skeleton, entries = tree.flatten(root, Entry.if_tensor)
    return Checkpoint(entries, skeleton, "torch", str(file.path), Origin(format), (file.path,))
