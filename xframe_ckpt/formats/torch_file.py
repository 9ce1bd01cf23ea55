"""What `torch.save` writes: a zip of one pickle and its storages. TorchScript archives are read too."""

import pickle
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from xframe_ckpt.base import SourceFile
from xframe_ckpt.checkpoint import Checkpoint, Format
from xframe_ckpt.formats import record, zip_archive
from xframe_ckpt.formats.file_format import FileFormat
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.pickles.pickler import Pickler
from xframe_ckpt.formats.pickles.unpickler import Instance, Unpickler, hashable
from xframe_ckpt.formats.plan import FilePlan
from xframe_ckpt.formats.torch_pickles import BUILDERS, STORAGE_CLASSES, Storage, checkpoint_of, dtype_of_storage
from xframe_ckpt.tensors import LazyTensor, blocks, dtypes


def looks_like(head: bytes) -> bool:
    return head.startswith(zip_archive.MAGIC)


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
        def storage(identity: Any) -> Storage:
            data = archive.open(f"{top}{name}/{hashable(identity[2])}")
            return Storage(data, dtype_of_storage(identity[1]), big_endian)

        return Unpickler(archive.open(f"{top}{name}.pkl"), BUILDERS, storage).load()

    resolve, saved = resolver.Resolver(file).resolve, unpickled("data")
    root = resolve(saved)
    format = Format.TORCHSCRIPT if f"{top}constants.pkl" in archive.members else Format.TORCH
    if format is Format.TORCHSCRIPT and isinstance(root, dict) and (not root or _is_frozen(saved)):
        # The weights have lost their names, so they go by those that the module's code has for them.
        root = root | {f"CONSTANTS.c{index}": value for index, value in enumerate(resolve(unpickled("constants")))}
    checkpoint = record.apply(checkpoint_of(file, root, format), member(f"{record.NAME}.json"))
    return replace(checkpoint, checksums=archive.checksums())


def _is_frozen(module: Any) -> bool:
    """Freezing turns attributes into constants, and `training` with them."""
    return isinstance(module, Instance) and isinstance(module.state, dict) and "training" not in module.state


def plan(checkpoint: Checkpoint, *, structure: Any = None) -> FilePlan:
    storages: dict[LazyTensor, int] = {}  # tied tensors share one

    def write_tensor(pickler: Pickler, key: str) -> None:
        tensor = checkpoint[key]
        storage_class = STORAGE_CLASSES.get(tensor.dtype)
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


FORMAT = FileFormat(
    "torch",
    looks_like,
    read,
    weight_suffixes=(".bin", ".pt", ".pth", ".ckpt"),
    plan=plan,
    suffixes=(".pt", ".pth", ".bin", ".ckpt", ".pth.tar"),
    layout="torch",
    usual_name="pytorch_model.bin",
)
