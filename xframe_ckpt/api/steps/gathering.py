"""Agreeing on one checkpoint from what each rank holds. Only shapes and fingerprints travel.

A block that several ranks hold is stored once if their fingerprints agree, and otherwise once for each rank.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from xframe_ckpt.base import OutputError, ProcessGroup
from xframe_ckpt.checkpoint import Checkpoint, Entry, tree
from xframe_ckpt.checkpoint.optimizer_state import MARK
from xframe_ckpt.formats import steps, values
from xframe_ckpt.models.parts.kinds import ModelPart, OptimizerPart, Part, StatefulPart
from xframe_ckpt.tensors import Box, LazyTensor, blocks, executor, measures
from xframe_ckpt.tensors.sharded import Blocks, block, owned_boxes


class _RankState(NamedTuple):
    """What one rank tells the others."""

    skeleton: dict[str, Any]
    entries: dict[str, Entry]  # whose tensors have only a shape and a dtype
    boxes: dict[str, list[Box]]
    may_drift: set[str]  # keys for which the first rank's value will do on another number of ranks
    per_rank: set[str]  # parts for which it will not


def gathered(own: Checkpoint, parts: Mapping[str, Part], group: ProcessGroup) -> Checkpoint:
    """The same on every rank, except that each tensor has only the blocks that this rank is to write."""
    ranks = group.gather(lambda: _describe(own, parts))
    holders: dict[str, dict[Box, list[int]]] = {}
    for rank, state in enumerate(ranks):
        for key in state.entries:
            by_box = holders.setdefault(key, {})
            for box in state.boxes[key]:
                by_box.setdefault(box, []).append(rank)
    copies = [(key, box) for key in own for box in ranks[group.rank].boxes[key] if len(holders[key][box]) > 1]
    tensors = [block(own[key], box) for key, box in copies]
    fingerprints = group.gather(lambda: dict(zip(copies, executor.each(measures.fingerprint, tensors))))
    entries, written = dict[str, Entry](), [0] * group.size

    def store(name: str, key: str, like: Entry, writers: Mapping[Box, int]) -> None:
        mine = tuple((box, block(own[key], box)) for box, rank in writers.items() if rank == group.rank)
        entries[name] = like.but(tensor=Blocks(like.shape, like.tensor.dtype, name, mine))
        for box, rank in writers.items():
            written[rank] += _volume([box])

    for key, by_box in holders.items():
        having = {rank: state.entries[key] for rank, state in enumerate(ranks) if key in state.entries}
        first, like = next(iter(having.items()))
        is_same = len({entry.tensor for entry in having.values()}) == 1 and all(
            len({fingerprints[rank].get((key, box)) for rank in each}) == 1 for box, each in by_box.items()
        )
        if is_same and _volume(by_box) == math.prod(like.shape):
            store(key, key, like, {box: min(each, key=written.__getitem__) for box, each in by_box.items()})
            continue
        if any(_volume(ranks[rank].boxes[key]) != math.prod(entry.shape) for rank, entry in having.items()):
            fault = "do not make up the whole" if is_same else "differ between ranks that should hold copies"
            raise OutputError(f"The ranks' blocks of {key!r} {fault}. Nothing was written.", keys=[key])
        for rank, entry in having.items():
            store(steps.rank_key(rank, key), key, entry.but(tie=None), dict.fromkeys(ranks[rank].boxes[key], rank))
        if key in ranks[first].may_drift:
            store(key, key, like, dict.fromkeys(ranks[first].boxes[key], first))
    skeleton, views = _skeleton(ranks, {key.split("/")[2] for key in entries if key not in holders})
    sections = {steps.SECTION: {"size": group.size, "parts": views}} if views else {}
    return replace(own, entries=entries, skeleton=skeleton, sections=sections)


def _volume(boxes: Iterable[Box]) -> int:
    return sum(math.prod(blocks.extent(box)) for box in boxes)


def _describe(own: Checkpoint, parts: Mapping[str, Part]) -> _RankState:
    entries = {key: entry.but(tensor=LazyTensor(entry.shape, entry.tensor.dtype)) for key, entry in own.entries.items()}
    boxes = {key: list(filter(all, owned_boxes(tensor, True, replicas=True))) for key, tensor in own.items()}
    boxes |= {key: [()] for key, tensor in own.items() if not tensor.shape}
    may_drift = set[str]()
    for name, part in parts.items():
        keys = tree.slot_keys(own.skeleton[name])
        if isinstance(part, ModelPart):  # DDP lets each rank's BatchNorm statistics go their own way
            buffers = {tensor for key, tensor in part.live.parameters.items() if part.live.is_trainable(key) is None}
            may_drift.update(key for key in keys if own[key] in buffers)
        elif not isinstance(part, OptimizerPart | StatefulPart):
            may_drift.update(keys)
    per_rank = {name for name, part in parts.items() if isinstance(part, StatefulPart)}
    return _RankState(own.skeleton, entries, boxes, may_drift, per_rank)


def _skeleton(ranks: Sequence[_RankState], with_own_tensors: set[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """That of all the ranks together, and each rank's own for the parts that differ."""
    whole, views = {}, {}
    for name in dict.fromkeys(name for state in ranks for name in state.skeleton):
        having = {rank: state.skeleton[name] for rank, state in enumerate(ranks) if name in state.skeleton}
        texts = {rank: repr(values.to_json(node)) for rank, node in having.items()}
        distinct = {text: having[rank] for rank, text in texts.items()}
        differs = len(distinct) > 1 or name in with_own_tensors
        if differs or len(having) < len(ranks):
            numbers = {text: number for number, text in enumerate(distinct)}
            of_rank = [numbers.get(texts.get(rank, "")) for rank in range(len(ranks))]
            views[name] = {"views": list(map(values.to_json, distinct.values())), "of_rank": of_rank}
        if not (differs and any(name in state.per_rank for state in ranks)):
            whole[name] = _united(list(distinct.values()))
    return whole, views


def _united(nodes: Sequence[Any]) -> Any:
    """Dicts get all the keys, and an optimizer all the groups. Of any other value, the first rank's stands."""
    if len(nodes) == 1 or not all(isinstance(node, Mapping) for node in nodes):
        return nodes[0]
    names = dict.fromkeys(name for node in nodes for name in node)
    united = tree.rebuilt(nodes[0], [(name, _united([node[name] for node in nodes if name in node])) for name in names])
    if MARK in united:
        united["groups"] = list({repr(group): group for node in nodes for group in node["groups"]}.values())
    return united
