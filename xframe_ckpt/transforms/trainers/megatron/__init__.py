"""Megatron-LM: mp_rank folders with tensor, pipeline and expert ranks, and torch_dist.

Either opens as the model that one rank would have had alone, under megatron-core's keys.
"""

import re
from collections.abc import Sequence

from xframe_ckpt.base import SourceError
from xframe_ckpt.base.paths import AnyPath, listing
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats.reading import read_json
from xframe_ckpt.transforms.trainers.megatron import rank_files, torch_dist

_RANK = re.compile(r"mp_rank_\d\d(_\d{3}){0,2}")


def read(folder: AnyPath, names: Sequence[str], plan: object, replicas: str) -> Checkpoint | None:
    if "metadata.json" in names and "sharded_backend" in (facts := read_json(folder / "metadata.json")):
        if facts["sharded_backend"] != "torch_dist":
            raise SourceError(
                f"{folder} is in Megatron's {facts['sharded_backend']!r} format, which is not supported. Save it with "
                "--ckpt-format torch_dist or torch."
            )
        return torch_dist.read(folder, names)
    ranks = sorted(name for name in listing(folder) if _RANK.fullmatch(name))
    return rank_files.read(folder, ranks[0], replicas) if ranks else None
