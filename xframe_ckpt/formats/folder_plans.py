"""Planning the files of a model folder: its weights, perhaps in shards with an index, and its JSON files."""

import json
from collections.abc import Callable

from xframe_ckpt.checkpoint import Checkpoint, Entry, tree
from xframe_ckpt.formats.folders import INDEX_SUFFIX, shard_names
from xframe_ckpt.formats.plan import FilePlan


def json_file(value: object) -> FilePlan:
    return FilePlan.of(json.dumps(value, indent=2).encode() + b"\n")


def plan_shards(
    checkpoint: Checkpoint, name: str, plan: Callable[..., FilePlan], limit: int | None
) -> dict[str, FilePlan]:
    """One file called `name`, or shards of at most `limit` bytes and, last, their index."""
    groups: list[dict[str, Entry]] = [{}]
    size = 0
    for key, entry in checkpoint.entries.items():
        if limit and groups[-1] and size + entry.tensor.nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][key] = entry
        size += entry.tensor.nbytes
    if len(groups) == 1:
        return {name: plan(checkpoint)}
    shards = dict(zip(shard_names(name, len(groups)), groups))
    structure = None if tree.is_flat(checkpoint.skeleton) else checkpoint.skeleton
    plans = {
        file: plan(
            checkpoint.with_entries(entries, skeleton=tree.fitted({}, entries)), structure=None if number else structure
        )
        for number, (file, entries) in enumerate(shards.items())
    }
    places = {key: file for file, entries in shards.items() for key in entries}
    index = {"metadata": {"total_size": checkpoint.nbytes}, "weight_map": places}
    return {**plans, name + INDEX_SUFFIX: json_file(index)}
