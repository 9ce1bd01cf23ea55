"""The folders that torch.distributed.checkpoint and paddle.distributed write, seen as whole tensors."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from xframe_ckpt.base import SourceError, SourceFile
from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.base.paths import AnyPath, is_file, open_file
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.formats import folders, safetensors_file, torch_file, zip_archive
from xframe_ckpt.formats.chunks import Chunk, assembled
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.pickles.unpickler import Unpickler, hashable
from xframe_ckpt.formats.reading import ByteRange, parsing, whole_numbers
from xframe_ckpt.tensors import LAZY, LazyTensor, Shape, Unreadable, executor, measures

_PADDLE_METADATA = re.compile(r"(\d{1,9})\.metadata")
_RANK_FILE = re.compile(r"__(\d{1,9})(?:\.metadata|_\d+\.distcp)")
_STALE = "The data and the metadata are of two saves."


def read_folder(folder: AnyPath, names: Sequence[str]) -> Checkpoint | None:
    """None unless the folder is a distributed checkpoint."""
    saves = sorted((int(found[1]), name) for name in names if (found := _PADDLE_METADATA.fullmatch(name)))
    paths = [folder / (saves[-1][1] if saves else ".metadata")]
    if not is_file(paths[0]):
        if not any(name.endswith(".distcp") for name in names):
            return None
        paths = [folder / name for name in _metadata_of_ranks(folder, names)]
    with parsing(paths[0]):
        states = [_metadata(path) for path in paths]
        checkpoint = _read_paddle(folder, states[0]) if saves else _read_torch(folder, states)
    return folders.with_companions(replace(checkpoint, label=str(folder), files=(*checkpoint.files, *paths)), folder)


def _metadata_of_ranks(folder: AnyPath, names: Sequence[str]) -> list[str]:
    """With `use_collectives=False`, each rank lists what it saved in a file of its own."""
    ranks = sorted({int(found[1]) for name in names if (found := _RANK_FILE.fullmatch(name))})
    needed = [f"__{rank}.metadata" for rank in range(len(ranks))]
    absent = [name for name in needed if not is_file(folder / name)]
    if absent == needed:
        raise SourceError(f"{folder} has .distcp shards but no metadata file. Its save did not finish.")
    if absent:
        raise SourceError(f"{folder} lacks {absent[0]}. Its save or its copy did not finish.")
    return needed


def _metadata(path: AnyPath) -> Any:
    with parsing(path):
        return Unpickler(ByteRange.of(open_file(path)), resolver.BUILDERS).load().state


def _size(value: Any) -> Shape:
    return whole_numbers(value if isinstance(value, tuple | list) else value.arguments[0])


class _TorchItems:
    """The chunks and values that one metadata file lists."""

    def __init__(self, metadata: dict[str, Any], files: dict[str, SourceFile]) -> None:
        self._files, self._places = files, {}
        self._safetensors: Callable[[SourceFile, int], tuple[Any, Any, ByteRange]] = cache(_embedded_safetensors)
        for index, place in metadata["storage_data"].items():
            offset = index.state.get("offset")
            self._places[hashable(index.state["fqn"]), None if offset is None else _size(offset)] = place.state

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
                return Unreadable(whole_numbers(shape), code, f"of the packed dtype {code}")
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


def _read_torch(folder: AnyPath, by_rank: list[dict[str, Any]]) -> Checkpoint:
    places = (place.state for metadata in by_rank for place in metadata["storage_data"].values())
    names = list(dict.fromkeys(str(place["relative_path"]) for place in places))
    folders.check_shards(folder, names)
    files = {name: open_file(folder / name) for name in names}
    holders: dict[str, list[tuple[_TorchItems, Any]]] = {}
    paths: dict[str, Sequence[Any]] = {}
    for metadata in by_rank:
        items = _TorchItems(metadata, files)
        paths.update(metadata.get("planner_data") or {})
        for key, stored in metadata["state_dict_metadata"].items():
            holders.setdefault(key, []).append((items, stored))
    root: dict[Any, Any] = {}
    for key, held in holders.items():
        (items, stored), others = held[0], held[1:]
        if not stored.name.endswith("BytesStorageMetadata"):
            value = _torch_tensor(key, held)
        elif all(other.pickled(key) == items.pickled(key) for other, _ in others):
            value = items.value(key)
        else:
            value = tree.Placeholder("a value that differs between the ranks")
        _place(root, paths.get(key) or (key,), value)
    return _checkpoint(root, "torch", Format.TORCH_DISTRIBUTED, tuple(file.path for file in files.values()))


def _torch_tensor(key: str, held: list[tuple[_TorchItems, Any]]) -> Any:
    copies: dict[tuple[Shape, Shape], list[LazyTensor]] = {}
    for items, stored in held:
        for chunk in stored.state["chunks"]:
            offset, sizes = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
            tensor = items.chunk(key, offset)
            if tensor.shape != sizes:
                raise ContentsError(f"it lists other shapes for {key!r} than its shards have. {_STALE}")
            copies.setdefault((offset, sizes), []).append(tensor)
    shapes = [_size(stored.state["size"]) for _, stored in held]
    chunks = [Chunk(offset, tensors[0]) for (offset, _), tensors in copies.items()]
    # Ranks that saved without collectives never compared their tensors: a key may be a replica, or each one's own.
    if len(set(shapes)) > 1 or not all(map(_are_same, copies.values())):
        return Unreadable(shapes[0], chunks[0].tensor.dtype, "different on each of the ranks that saved it")
    return assembled(key, chunks, shapes[0])


def _are_same(tensors: list[LazyTensor]) -> bool:
    if len(tensors) == 1 or isinstance(tensors[0], Unreadable):
        return True
    return len({t.dtype for t in tensors}) == 1 and len(set(executor.each(measures.fingerprint, tensors))) == 1


class _List(dict[int, Any]):
    """A list, while its items are still arriving in any order."""


def _place(root: dict[Any, Any], path: Sequence[Any], value: Any) -> None:
    if len(path) > tree.MOST_DEPTH:
        raise ValueError("a key is nested too deep")
    for name, following in zip(path, path[1:]):  # noqa: RUF007
        root = root.setdefault(hashable(name), _List() if isinstance(following, int) else {})
    root[hashable(path[-1])] = value


def _with_lists(node: Any) -> Any:
    if isinstance(node, _List) and sorted(node) == list(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {name: _with_lists(child) for name, child in node.items()} if type(node) in (dict, _List) else node


def _checkpoint(root: dict[Any, Any], layout: str, format: Format, files: tuple[AnyPath, ...]) -> Checkpoint:
    skeleton, entries = tree.flatten(_with_lists(root), Entry.if_tensor)
    return Checkpoint(entries, skeleton, layout, origin=Origin(format), files=files)


def _read_paddle(folder: AnyPath, metadata: dict[str, Any]) -> Checkpoint:
    places = {
        _paddle_index(index.state["tensor_key"], index.state): name
        for index, name in metadata["storage_metadata"].items()
    }
    shards = folders.read_shards(folder, list(dict.fromkeys(map(str, places.values()))))
    listed = metadata["state_dict_metadata"]
    for name, shard in shards.items():
        if strays := [key for key in shard if key not in listed]:
            raise ContentsError(f"it does not list {strays[0]!r}, which {name} holds. {_STALE}")
    root: dict[Any, Any] = {}
    for key, parts in listed.items():
        pieces: dict[Shape, dict[int, LazyTensor]] = {}
        shapes = {}
        for part in (part.state for part in parts):  # a replicated part is listed by every rank, and stored once
            index = _paddle_index(key, part)
            tensor = shards[places[index]].get(key)
            shapes[index[1]] = _size(part["local_shape"])
            fits = tensor is not None and part.get("dtype") in (None, tensor.dtype)
            if tensor is None or not fits or (not part.get("is_flattened") and tensor.shape != shapes[index[1]]):
                raise ContentsError(f"it lists {key!r} otherwise than {places[index]} holds it. {_STALE}")
            pieces.setdefault(index[1], {})[index[2]] = tensor
        chunks = [Chunk(offset, _unflattened(key, runs, shapes[offset])) for offset, runs in pieces.items()]
        whole = parts[0].state.get("global_shape")
        path = (metadata.get("flat_mapping") or {}).get(key) or (key,)
        _place(root, path, assembled(key, chunks, None if whole is None else _size(whole)))
    return _checkpoint(root, "paddle", Format.PADDLE_DISTRIBUTED, tuple(folder / name for name in shards))


def _paddle_index(key: Any, state: dict[str, Any]) -> tuple[str, Shape, int]:
    """The key, the block's offset, and where in the flattened block this part starts."""
    span = state.get("flattened_range")
    start = 0 if span is None else span[0] if isinstance(span, tuple) else span.arguments[0]
    return hashable(key), _size(state["global_offset"]), whole_numbers([start])[0]


def _unflattened(key: str, runs: dict[int, LazyTensor], shape: Shape) -> LazyTensor:
    if list(runs) == [0] and runs[0].shape == shape:
        return runs[0]
    chunks = [Chunk((start,), tensor) for start, tensor in runs.items()]
    return LAZY.reshape(assembled(key, chunks, (math.prod(shape),)), shape)
