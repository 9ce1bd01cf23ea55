"""What `numpy.save` writes: a header, then an array's bytes, or a pickle if it was given a dict or other objects."""

import math
from typing import Any

import numpy as np

from xframe_ckpt.base import SourceFile
from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.formats.file_format import FileFormat
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.pickles.unpickler import Unpickler
from xframe_ckpt.formats.reading import ByteRange, whole_numbers
from xframe_ckpt.tensors import LazyTensor, Shape
from xframe_ckpt.tensors.arithmetic import Adjusted


def looks_like(head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


def read(file: SourceFile) -> Checkpoint:
    skeleton, entries = tree.flatten(contents(ByteRange.of(file), resolver.Resolver(file)), Entry.if_tensor)
    return Checkpoint(entries, skeleton, None, str(file.path), Origin(Format.NPY), (file.path,))


def contents(data: ByteRange, objects: resolver.Resolver) -> object:
    """A tensor, plain containers with tensors in them, or a placeholder."""
    shape, fortran_order, dtype, body = _header_and_body(data)
    if name := resolver.NUMPY_CODES.get(dtype.str[1:]):
        size = math.prod(whole_numbers(shape)) * dtype.itemsize
        if size != body.size and looks_like(body.part(size, body.size - size).open().read(8)):
            raise ContentsError("it has several arrays, saved one after another. Save them with numpy.savez.")
        tensor = body.array(name, shape, fortran_order)
        return Adjusted(tensor.shape, name, (tensor,), "byteswap") if dtype.str[0] == ">" else tensor
    if dtype.kind == "O" and len(shape) <= 1:
        items = objects.resolve(Unpickler(body, resolver.BUILDERS).load().state[-1])
        if any(isinstance(node, LazyTensor) for _, node in tree.walk(items)):
            return items if shape else items[0]
    return tree.Placeholder(f"a numpy array of {dtype.str}")


def _header_and_body(data: ByteRange) -> tuple[Shape, bool, np.dtype[Any], ByteRange]:
    """The array's shape, whether it is in Fortran order, its dtype, and its bytes."""
    stream, npy = data.open(), np.lib.format
    is_version_1 = npy.read_magic(stream) == (1, 0)
    if int.from_bytes(stream.read(2 if is_version_1 else 4), "little") > data.size - stream.tell():
        raise EOFError  # before numpy allocates that much for the header
    stream.seek(npy.MAGIC_LEN)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    try:
        shape, fortran_order, dtype = read_header(stream)
    except Exception as error:  # numpy parses it as Python text, which can raise almost anything
        raise ValueError("an array's header is malformed") from error
    return shape, fortran_order, dtype, data.part(stream.tell(), data.size - stream.tell())


FORMAT = FileFormat("npy", looks_like, read)
