"""numpy's .npz: a zip of .npy arrays. `numpy.load` lists every member, so our metadata is the zip's comment."""

import base64
import io
import zlib

import numpy as np

from xframe_ckpt.base import OutputError, SourceFile
from xframe_ckpt.base.storage import MOST_HEADER_BYTES
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.formats import npy_file, record, zip_archive
from xframe_ckpt.formats.file_format import FileFormat
from xframe_ckpt.formats.pickles.resolver import NUMPY_CODES, Resolver
from xframe_ckpt.formats.plan import FilePlan, check_dtypes
from xframe_ckpt.tensors import LazyTensor, dtypes

_LABEL = f"{record.NAME}:".encode()
_LONGEST_COMMENT = 0xFFFF


def looks_like(head: bytes) -> bool:
    return head.startswith(zip_archive.MAGIC)


def read(file: SourceFile) -> Checkpoint | None:
    archive, objects = zip_archive.Archive(file), Resolver(file)
    if not all(name.endswith(".npy") for name in archive.members):
        return None
    arrays = {name.removesuffix(".npy"): npy_file.contents(archive.open(name), objects) for name in archive.members}
    skeleton, entries = tree.flatten(arrays, Entry.if_tensor)
    checkpoint = Checkpoint(
        entries, skeleton, None, str(file.path), Origin(Format.NPZ), (file.path,), checksums=archive.checksums()
    )
    if not archive.comment.startswith(_LABEL):
        return checkpoint
    packed = base64.b85decode(archive.comment[len(_LABEL) :])
    return record.apply(checkpoint, zlib.decompressobj().decompress(packed, MOST_HEADER_BYTES))


def plan(checkpoint: Checkpoint) -> FilePlan:
    check_dtypes(checkpoint, NUMPY_CODES.values(), ".npz", ".safetensors")
    text = record.encode(checkpoint, None if tree.is_flat(checkpoint.skeleton) else checkpoint.skeleton)
    comment = _LABEL + base64.b85encode(zlib.compress(text.encode(), 9))
    if len(comment) > _LONGEST_COMMENT:
        raise OutputError(
            "The xframe metadata is too large for an .npz file, which has 64 KiB for it. Write a .safetensors file."
        )
    if unnamable := [key for key in checkpoint if not key.isprintable() or "\\" in key or len(key) > 10_000]:
        raise OutputError(f"An .npz file cannot hold the key {unnamable[0][:100]!r}. Rename it.")
    return zip_archive.plan({f"{key}.npy": [_header(tensor), tensor] for key, tensor in checkpoint.items()}, comment)


def _header(tensor: LazyTensor) -> bytes:
    header = io.BytesIO()
    description = {"descr": dtypes.storage_dtype(tensor.dtype).str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


FORMAT = FileFormat("npz", looks_like, read, weight_suffixes=(".npz",), plan=plan, suffixes=(".npz",))
