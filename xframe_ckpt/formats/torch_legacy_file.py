"""What `torch.save` wrote before version 1.6: five pickles, and then the bytes of the storages. It is only read."""

import pickle
import struct
from typing import Any

from xframe_ckpt.base import SourceFile
from xframe_ckpt.checkpoint import Checkpoint, Format
from xframe_ckpt.formats.file_format import FileFormat
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.pickles.unpickler import Unpickler, hashable
from xframe_ckpt.formats.reading import ByteRange, whole_numbers
from xframe_ckpt.formats.torch_pickles import BUILDERS, Storage, checkpoint_of, dtype_of_storage
from xframe_ckpt.tensors import dtypes

_MAGIC = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_MAGIC_AS_TEXT = b"L119547037146038801333356L\n.M"  # the same number in protocol 1


def looks_like(head: bytes) -> bool:
    return (head.startswith(pickle.PROTO) and _MAGIC in head[:32]) or head.startswith(_MAGIC_AS_TEXT)


def read(file: SourceFile) -> Checkpoint:
    """The pickles are parsed twice: first to learn each storage's dtype, and so its place, and then to make tensors."""
    whole, dtype_by_key = ByteRange.of(file), dict[str, str]()
    byte_ranges: dict[str, ByteRange] = {}

    def storage(identity: Any) -> Any:
        if identity[0] == "module":  # a class, with its source code
            return identity[1]
        key, dtype = hashable(identity[2]), dtype_of_storage(identity[1])
        dtype_by_key[key] = dtype
        byte_range = byte_ranges[key] if byte_ranges else None
        if byte_range and len(identity) > 5 and identity[5]:  # a view of the storage, from before torch 0.4.1
            byte_range = byte_range.part(*(size * dtypes.itemsize(dtype) for size in whole_numbers(identity[5][1:])))
        return Storage(byte_range, dtype)

    def pickles() -> tuple[Any, Any, int]:
        unpickler = Unpickler(whole, BUILDERS, storage)
        _magic, _version, _system, root, keys = (unpickler.load() for _ in range(5))
        return root, keys, unpickler.position

    _, keys, position = pickles()
    for key in map(hashable, keys):
        (elements,) = struct.unpack("<q", file.read(position, 8))
        byte_ranges[key] = whole.part(position + 8, elements * dtypes.itemsize(dtype_by_key[key]))
        position += 8 + byte_ranges[key].size
    return checkpoint_of(file, resolver.Resolver(file).resolve(pickles()[0]), Format.TORCH_LEGACY)


FORMAT = FileFormat("torch (legacy)", looks_like, read)
