"""FSDP1's files of one rank each, and the names that accelerate gives to FSDP's saves."""

import re
from collections.abc import Sequence
from dataclasses import replace

from xframe_ckpt.base import SourceError
from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import folders
from xframe_ckpt.formats.chunks import Chunks, assembled
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.transforms.trainers.state import read_distributed

_RANK = re.compile(r"(?!optim|rng|random)(?P<stem>.*rank[-_]?)\d{1,5}(?P<end>\D*\.(pt|pth|bin|ckpt))")
_SHARDED, _WHOLE = "pytorch_model_fsdp_0", "pytorch_model_fsdp.bin"


def read(folder: AnyPath, names: Sequence[str], plan: object, replicas: str) -> Checkpoint | None:
    if any(map(folders.is_weights, names)):
        return None
    if _WHOLE in names:
        return folders.with_companions(read_file(folder / _WHOLE), folder)
    if found := read_distributed(folder / _SHARDED):
        return folders.with_companions(found.select("model"), folder)
    ranks = [match for name in names if (match := _RANK.fullmatch(name))]
    if len({(match["stem"], match["end"]) for match in ranks}) != 1:
        return None
    first, *_ = files = [read_file(folder / match[0]) for match in ranks]
    if any("_flat_param" in key for key in first):
        raise SourceError(
            f"{folder} has FSDP's local state dicts, which hold no names or shapes. Save it with "
            "StateDictType.SHARDED_STATE_DICT or FULL_STATE_DICT."
        )
    if not (sharded := {key: tensor for key, tensor in first.items() if isinstance(tensor, Chunks)}):
        return None
    entries = {}
    for key, tensor in sharded.items():
        held = {chunk.offset: chunk for file in files for chunk in getattr(file.get(key), "chunks", ())}
        if absent := [rank for rank, offset in tensor.places if offset not in held]:
            raise SourceError(f"{folder} lacks the file of rank {absent[0]}, which holds part of {key!r}.")
        with parsing(folder):
            entries[key] = first.entries[key].but(tensor=assembled(key, list(held.values()), tensor.shape))
    origin, paths = replace(first.origin, trainer="FSDP"), tuple(file.files[0] for file in files)
    return folders.with_companions(first.updated(entries, label=str(folder), origin=origin, files=paths), folder)
