"""numpy's .npz: a zip of .npy arrays. `numpy.load` lists every member, so the record is the zip's comment."""

import base64
import io
import zlib

import numpy as np

from xframe_ckpt.base import OutputError, SourceFile
from xframe_ckpt.base.storage import MOST_HEADER_BYTES
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.formats import record, zip_archive
from xframe_ckpt.formats.pickles.resolver import NUMPY_CODES
from xframe_ckpt.formats.plan import FilePlan, check_dtypes
from xframe_ckpt.formats.reading import ByteRange
from xframe_ckpt.tensors import LazyTensor, dtypes
from xframe_ckpt.tensors.arithmetic import Adjusted

_LABEL = f"{record.NAME}:".encode()
_LONGEST_COMMENT = 0xFFFF


def read(file: SourceFile, archive: zip_archive.Archive) -> Checkpoint:
    arrays = {
        name.removesuffix(".npy"): _array(archive.open(name)) for name in archive.members if name.endswith(".npy")
    }
    skeleton, entries = tree.flatten(arrays, Entry.if_tensor)
    checkpoint = Checkpoint(
        entries, skeleton, None, str(file.path), Origin(Format.NPZ), (file.path,), checksums=archive.checksums()
    )
    if not archive.comment.startswith(_LABEL):
        return checkpoint
    packed = base64.b85decode(archive.comment[len(_LABEL) :])
    return record.apply(checkpoint, zlib.decompressobj().decompress(packed, MOST_HEADER_BYTES))


def _array(member: ByteRange) -> LazyTensor | tree.Placeholder:
    stream, npy = member.open(), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    try:
        shape, fortran_order, dtype = read_header(stream)
    except Exception as error:  # numpy parses it as Python text, with every error that that can give
        raise ValueError("an array's header is malformed") from error
    name = NUMPY_CODES.get(dtype.str[1:])
    if name is None:
        return tree.Placeholder(f"a numpy array of {dtype.str}")
    tensor = member.part(stream.tell(), member.size - stream.tell()).array(name, shape, fortran_order)
    return Adjusted(tensor.shape, name, (tensor,), "byteswap") if dtype.str[0] == ">" else tensor


def plan(checkpoint: Checkpoint) -> FilePlan:
    check_dtypes(checkpoint, NUMPY_CODES.values(), ".npz", ".safetensors")
    text = record.encode(checkpoint, None if tree.is_flat(checkpoint.skeleton) else checkpoint.skeleton)
    comment = _LABEL + base64.b85encode(zlib.compress(text.encode(), 9))
    if len(comment) > _LONGEST_COMMENT:
        raise OutputError("An .npz file has no room for so many roles and plain values. Write a .safetensors file.")
    if unnamable := [key for key in checkpoint if not key.isprintable() or "\\" in key or len(key) > 10_000]:
        raise OutputError(f"An .npz file cannot hold the key {unnamable[0][:100]!r}. Rename it.")
    return zip_archive.plan({f"{key}.npy": [_header(tensor), tensor] for key, tensor in checkpoint.items()}, comment)


def _header(tensor: LazyTensor) -> bytes:
    header = io.BytesIO()
    description = {"descr": dtypes.storage_dtype(tensor.dtype).str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()
