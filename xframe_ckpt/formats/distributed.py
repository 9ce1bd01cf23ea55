"""The folders that torch.distributed.checkpoint and paddle.distributed write, seen as whole tensors."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xframe_ckpt.base import SourceError
from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.base.paths import AnyPath, is_file, open_file
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.formats import folders, torch_file, zip_archive
from xframe_ckpt.formats.chunks import Chunk, assembled
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.pickles.unpickler import Unpickler, hashable
from xframe_ckpt.formats.reading import ByteRange, parsing, whole_numbers
from xframe_ckpt.tensors import LAZY, LazyTensor, Shape

_PADDLE_METADATA = re.compile(r"(\d{1,9})\.metadata")
_STALE = "The data and the metadata are of two saves."


def read_folder(folder: AnyPath, names: Sequence[str]) -> Checkpoint | None:
    """None unless the folder is a distributed checkpoint."""
    saves = sorted((int(found[1]), name) for name in names if (found := _PADDLE_METADATA.fullmatch(name)))
    path = folder / (saves[-1][1] if saves else ".metadata")
    if not is_file(path):
        if any(name.endswith(".distcp") for name in names):
            if any(name.endswith(".metadata") for name in names):
                raise SourceError(f"{folder} was saved with use_collectives=False, which is not supported.")
            raise SourceError(f"{folder} has .distcp shards but no metadata file. Its save did not finish.")
        return None
    with parsing(path):
        metadata = Unpickler(ByteRange.of(open_file(path)), resolver.BUILDERS).load().state
        checkpoint = (_read_paddle if saves else _read_torch)(folder, metadata)
    return folders.with_companions(replace(checkpoint, label=str(folder), files=(*checkpoint.files, path)), folder)


def _size(value: Any) -> Shape:
    return whole_numbers(value if isinstance(value, tuple | list) else value.arguments[0])


def _read_torch(folder: AnyPath, metadata: dict[str, Any]) -> Checkpoint:
    places = {}
    for index, place in metadata["storage_data"].items():
        offset = index.state.get("offset")
        places[hashable(index.state["fqn"]), None if offset is None else _size(offset)] = place.state
    names = list(dict.fromkeys(str(place["relative_path"]) for place in places.values()))
    folders.check_shards(folder, names)
    files = {name: open_file(folder / name) for name in names}

    def item(key: str, offset: Shape | None) -> Checkpoint:
        """Each is a whole torch file."""
        place = places[key, offset]
        if place.get("transform_descriptors"):
            raise ContentsError("it was saved through an extension, such as compression. Save it again without one.")
        file = files[place["relative_path"]]
        if offset is not None and b'{"__metadata__"' in file.read(0, min(file.size, 32)):
            raise ContentsError("it was saved with SerializationFormat.SAFETENSORS, which is not supported.")
        with parsing(file.path):
            byte_range = ByteRange.of(file).part(*whole_numbers([place["offset"], place["length"]]))
            return torch_file.read_zip(file, zip_archive.Archive(file, byte_range))

    root: dict[Any, Any] = {}
    for key, stored in metadata["state_dict_metadata"].items():
        if stored.name.endswith("BytesStorageMetadata"):
            pickled = item(key, None)
            value = tree.filled(pickled.skeleton, pickled)
        else:
            listed = [(_size(chunk.state["offsets"]), _size(chunk.state["sizes"])) for chunk in stored.state["chunks"]]
            chunks = [Chunk(offset, item(key, offset)[""]) for offset, _ in listed]
            if [chunk.tensor.shape for chunk in chunks] != [sizes for _, sizes in listed]:
                raise ContentsError(f"it lists other shapes for {key!r} than its shards have. {_STALE}")
            value = assembled(key, chunks, _size(stored.state["size"]))
        _place(root, (metadata.get("planner_data") or {}).get(key) or (key,), value)
    return _checkpoint(root, "torch", Format.TORCH_DISTRIBUTED, tuple(file.path for file in files.values()))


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
