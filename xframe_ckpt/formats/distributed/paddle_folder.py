"""The folder that paddle.distributed.save_state_dict writes."""

import math
from typing import Any

from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.checkpoint import Checkpoint, Format
from xframe_ckpt.formats import folders
from xframe_ckpt.formats.chunks import Chunk, assembled
from xframe_ckpt.formats.distributed.common import STALE, nested_checkpoint, put_at, shape_of
from xframe_ckpt.formats.pickles.unpickler import hashable
from xframe_ckpt.formats.reading import whole_numbers
from xframe_ckpt.tensors import LAZY, LazyTensor, Shape


def read(folder: AnyPath, metadata: dict[str, Any]) -> Checkpoint:
    places = {
        _index(index.state["tensor_key"], index.state): name for index, name in metadata["storage_metadata"].items()
    }
    shards = folders.read_shards(folder, list(dict.fromkeys(map(str, places.values()))))
    listed = metadata["state_dict_metadata"]
    for name, shard in shards.items():
        if unlisted := [key for key in shard if key not in listed]:
            raise ContentsError(f"it does not list {unlisted[0]!r}, which {name} holds. {STALE}")
    root: dict[Any, Any] = {}
    for key, parts in listed.items():
        pieces: dict[Shape, dict[int, LazyTensor]] = {}
        shapes = {}
        for part in (part.state for part in parts):  # a replicated part is listed by every rank, and stored once
            index = _index(key, part)
            tensor = shards[places[index]].get(key)
            shapes[index[1]] = shape_of(part["local_shape"])
            fits = tensor is not None and part.get("dtype") in (None, tensor.dtype)
            if tensor is None or not fits or (not part.get("is_flattened") and tensor.shape != shapes[index[1]]):
                raise ContentsError(f"its shape or dtype for {key!r} is not that in {places[index]}. {STALE}")
            pieces.setdefault(index[1], {})[index[2]] = tensor
        chunks = [Chunk(offset, _unflattened(key, runs, shapes[offset])) for offset, runs in pieces.items()]
        whole = parts[0].state.get("global_shape")
        path = (metadata.get("flat_mapping") or {}).get(key) or (key,)
        put_at(root, path, assembled(key, chunks, None if whole is None else shape_of(whole)))
    return nested_checkpoint(root, "paddle", Format.PADDLE_DISTRIBUTED, tuple(folder / name for name in shards))


def _index(key: Any, state: dict[str, Any]) -> tuple[str, Shape, int]:
    """The key, the block's offset, and where in the flattened block this part starts."""
    span = state.get("flattened_range")
    start = 0 if span is None else span[0] if isinstance(span, tuple) else span.arguments[0]
    return hashable(key), shape_of(state["global_offset"]), whole_numbers([start])[0]


def _unflattened(key: str, runs: dict[int, LazyTensor], shape: Shape) -> LazyTensor:
    if list(runs) == [0] and runs[0].shape == shape:
        return runs[0]
    chunks = [Chunk((start,), tensor) for start, tensor in runs.items()]
    return LAZY.reshape(assembled(key, chunks, (math.prod(shape),)), shape)
