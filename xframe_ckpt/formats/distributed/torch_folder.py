"""The folder that torch.distributed.checkpoint writes."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from xframe_ckpt.base import SourceError, SourceFile
from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.base.paths import AnyPath, is_file, open_file
from xframe_ckpt.checkpoint import Checkpoint, Format, tree
from xframe_ckpt.formats import folders, safetensors_file, torch_file, zip_archive
from xframe_ckpt.formats.chunks import Chunk, assembled
from xframe_ckpt.formats.distributed.common import STALE, nested_checkpoint, put_at, shape_of
from xframe_ckpt.formats.pickles.unpickler import hashable
from xframe_ckpt.formats.reading import ByteRange, parsing, whole_numbers
from xframe_ckpt.tensors import LazyTensor, Shape, Unreadable, executor, measures

_RANK_FILE = re.compile(r"__(\d{1,9})(?:\.metadata|_\d+\.distcp)")


def metadata_of_ranks(folder: AnyPath, names: Sequence[str]) -> list[str]:
    """With `use_collectives=False`, each rank lists what it saved in a file of its own."""
    ranks = sorted({int(found[1]) for name in names if (found := _RANK_FILE.fullmatch(name))})
    needed = [f"__{rank}.metadata" for rank in range(len(ranks))]
    absent = [name for name in needed if not is_file(folder / name)]
    if absent == needed:
        raise SourceError(f"{folder} has .distcp shards but no metadata file. Its save did not finish.")
    if absent:
        raise SourceError(f"{folder} lacks {absent[0]}. Its save or its copy did not finish.")
    return needed


class _Items:
    """The chunks and values that one metadata file lists."""

    def __init__(self, metadata: dict[str, Any], files: dict[str, SourceFile]) -> None:
        self._files, self._places = files, {}
        self._safetensors: Callable[[SourceFile, int], tuple[Any, Any, ByteRange]] = cache(_embedded_safetensors)
        for index, place in metadata["storage_data"].items():
            offset = index.state.get("offset")
            self._places[hashable(index.state["fqn"]), None if offset is None else shape_of(offset)] = place.state

    def locate(self, key: str, offset: Shape | None) -> tuple[SourceFile, int, int]:
        place = self._places[key, offset]
        if place.get("transform_descriptors"):
            raise ContentsError("it was saved through an extension, such as compression. Save it again without one.")
        start, length = whole_numbers([place["offset"], place["length"]])
        return self._files[place["relative_path"]], start, length

    def pickled(self, key: str) -> bytes:
        file, start, length = self.locate(key, None)
        return file.read(start, length)

    def value(self, key: str) -> Any:
        saved = _embedded_torch_file(*self.locate(key, None))
        return tree.filled(saved.skeleton, saved)

    def chunk(self, key: str, offset: Shape) -> LazyTensor:
        file, start, length = self.locate(key, offset)
        if not safetensors_file.looks_like(file.read(start, 9)):
            return _embedded_torch_file(file, start, length)[""]
        with parsing(file.path):
            header, sharding, data = self._safetensors(file, start)
            if key in sharding and tuple(sharding[key]["saved_offsets"]) != offset:
                raise ContentsError(f"it has only one of a rank's shards of {key!r}. Save it in the default format.")
            code, shape, (first, end) = (header[key][field] for field in ("dtype", "shape", "data_offsets"))
            if code not in safetensors_file.DTYPES:
                return safetensors_file.unreadable(whole_numbers(shape), code)
            return data.part(*whole_numbers([first, end - first])).array(safetensors_file.DTYPES[code], shape)


def _embedded_torch_file(file: SourceFile, start: int, length: int) -> Checkpoint:
    with parsing(file.path):
        return torch_file.read_zip(file, zip_archive.Archive(file, ByteRange.of(file).part(start, length)))


def _embedded_safetensors(file: SourceFile, start: int) -> tuple[Any, Any, ByteRange]:
    """The header, the chunks' offsets and the data of the one safetensors file that ends a shard."""
    whole, size = ByteRange.of(file), int.from_bytes(file.read(start, 8), "little")
    header, data_start = json.loads(whole.part(start + 8, size).read()), start + 8 + size
    sharding = json.loads(header.get("__metadata__", {}).get("DCP_SHARDING_INFO", "{}"))
    return header, sharding, whole.part(data_start, file.size - data_start)


def read(folder: AnyPath, by_rank: list[dict[str, Any]]) -> Checkpoint:
    places = (place.state for metadata in by_rank for place in metadata["storage_data"].values())
    names = list(dict.fromkeys(str(place["relative_path"]) for place in places))
    folders.check_shards(folder, names)
    files = {name: open_file(folder / name) for name in names}
    holders: dict[str, list[tuple[_Items, Any]]] = {}
    paths: dict[str, Sequence[Any]] = {}
    for metadata in by_rank:
        items = _Items(metadata, files)
        paths.update(metadata.get("planner_data") or {})
        for key, stored in metadata["state_dict_metadata"].items():
            holders.setdefault(key, []).append((items, stored))
    root: dict[Any, Any] = {}
    for key, held in holders.items():
        (items, stored), others = held[0], held[1:]
        if not stored.name.endswith("BytesStorageMetadata"):
            value = _whole_tensor(key, held)
        elif all(other.pickled(key) == items.pickled(key) for other, _ in others):
            value = items.value(key)
        else:
            value = tree.Placeholder("a value that differs between the ranks")
        put_at(root, paths.get(key) or (key,), value)
    return nested_checkpoint(root, "torch", Format.TORCH_DISTRIBUTED, tuple(file.path for file in files.values()))


def _whole_tensor(key: str, held: list[tuple[_Items, Any]]) -> Any:
    copies: dict[tuple[Shape, Shape], list[LazyTensor]] = {}
    for items, stored in held:
        for chunk in stored.state["chunks"]:
            offset, sizes = shape_of(chunk.state["offsets"]), shape_of(chunk.state["sizes"])
            tensor = items.chunk(key, offset)
            if tensor.shape != sizes:
                raise ContentsError(f"it lists other shapes for {key!r} than its shards have. {STALE}")
            copies.setdefault((offset, sizes), []).append(tensor)
    shapes = [shape_of(stored.state["size"]) for _, stored in held]
    chunks = [Chunk(offset, tensors[0]) for (offset, _), tensors in copies.items()]
    # Ranks that saved without collectives never compared their tensors: a key may be a replica, or each one's own.
    if len(set(shapes)) > 1 or not all(map(_are_same, copies.values())):
        return Unreadable(shapes[0], chunks[0].tensor.dtype, "different on each of the ranks that saved it")
    return assembled(key, chunks, shapes[0])


def _are_same(tensors: list[LazyTensor]) -> bool:
    if len(tensors) == 1 or isinstance(tensors[0], Unreadable):
        return True
    return len({t.dtype for t in tensors}) == 1 and len(set(executor.each(measures.fingerprint, tensors))) == 1
