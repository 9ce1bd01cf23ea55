"""A whole checkpoint to one rank's, and all ranks' to a whole one."""

from collections.abc import Sequence
from dataclasses import replace

from xframe_ckpt.base import CheckpointError, Fix, MismatchError, SourceError, about, some
from xframe_ckpt.checkpoint import KEEP, REPLICATED, Change, Checkpoint, Entry, ShardSpec
from xframe_ckpt.checkpoint.companions import QUANTIZATION, mark_quantized
from xframe_ckpt.rules import heads as configs
from xframe_ckpt.tensors import LAZY, LazyTensor, dtypes, measures
from xframe_ckpt.tensors.arithmetic import Mean
from xframe_ckpt.tensors.copies import require_identical
from xframe_ckpt.tensors.shards import joined, share
from xframe_ckpt.transforms.parallel import cutting, experts, plans
from xframe_ckpt.transforms.parallel.plans import SECTION, ShardingPlan
from xframe_ckpt.transforms.quantization import decoding, encoding
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.roles.survey import needs_axes

REPLICAS = ("error", "first", "mean")


def with_checked_cuts(checkpoint: Checkpoint, plan: ShardingPlan, tp_size: int) -> Checkpoint:
    """A whole checkpoint with its cuts, ready for `one_rank`."""
    checkpoint = plans.with_cuts(checkpoint, plan)
    if tp_size == 1:
        return checkpoint
    decoding.check_all_decoded(checkpoint, "cut across ranks")
    plans.check_cuts_something(checkpoint)
    cuts = {key: entry.cut or REPLICATED for key, entry in checkpoint.entries.items()}
    matrices = (key for key, entry in checkpoint.entries.items() if needs_axes(key, entry) and entry.axes != KEEP)
    unplanned = [key for key in matrices if checkpoint.entries[key].cut is None]
    if fused := [key for key in unplanned if Change.FUSED in checkpoint.entries[key].changes and plan.like is None]:
        raise MismatchError(
            f"A rule fused {some(fused, 3)}, so the architecture no longer tells how to cut the result across ranks.",
            Fix("say how it is cut", {"plan": ...}),
        )
    if unplanned and plan.like is None:
        checkpoint = checkpoint.noting(f"No plan cuts these matrices, so each rank has them whole: {some(unplanned)}.")
    if any(cut.kind in ("query", "kv") and cut.heads is None for cut in cuts.values()):
        checkpoint = checkpoint.noting(
            "No config gives the head counts. Check that the numbers of heads and KV heads are multiples of "
            f"{tp_size}, or a head has been cut in two."
        )
    return checkpoint


def with_padding_noted(checkpoint: Checkpoint, tp_size: int) -> Checkpoint:
    cuts = ((key, cut) for key, entry in checkpoint.entries.items() if (cut := entry.cut) and not cut.is_whole)
    padded = [key for key, cut in cuts if cut.kind == "vocabulary" and checkpoint[key].shape[cut.axis or 0] % tp_size]
    return checkpoint.noting(*[f"Padded with zeros to a multiple of {tp_size}: {some(padded)}."] * bool(padded))


def for_model(checkpoint: Checkpoint, plan: ShardingPlan, tp_size: int, tp_rank: int) -> Checkpoint:
    """One rank's share for the model `plan.like`. What has its whole shape in that model is not cut."""
    whole, model = with_checked_cuts(checkpoint, plan, tp_size), dict(plan.like or {})
    kept_whole = {
        key: replace(entry, cut=REPLICATED)
        for key, entry in whole.entries.items()
        if key in model and sorted(model[key].shape) == sorted(entry.shape)
    }
    if tp_size > 1 and kept_whole.keys() == model.keys() & whole.keys():
        whole = whole.noting(f"The model has whole shapes, not those of one of {tp_size} ranks, so nothing was cut.")
    return one_rank(with_padding_noted(whole.updated(kept_whole), tp_size), tp_size, tp_rank)


def section(tp_size: int, tp_rank: int, ep_size: int = 1) -> dict[str, int]:
    return {"size": tp_size, "rank": tp_rank} | ({"ep_size": ep_size} if ep_size != 1 else {})


def one_rank(checkpoint: Checkpoint, tp_size: int, tp_rank: int, ep_size: int = 1) -> Checkpoint:
    entries, routed = {}, experts.routed(checkpoint) if ep_size > 1 else {}
    if ep_size > 1:
        experts.check_can_share(routed, checkpoint.label, tp_size, ep_size)
    for key, entry in checkpoint.entries.items():
        with about(f"Cannot cut {key!r} of {checkpoint.label}"):
            if (expert := routed.get(key)) is None:
                entries[key] = _shard(entry, tp_size, tp_rank)
                continue
            run = share(expert.total, ep_size, tp_rank % ep_size)
            if expert.axis is not None:
                entry = entry.after(f"experts {run[0]} to {run[-1]}", LAZY.take(entry.tensor, run, expert.axis))
            if expert.axis is not None or expert.number in run:
                entries[key] = _shard(entry, tp_size // ep_size, tp_rank // ep_size)
    sections = {**checkpoint.sections, SECTION: section(tp_size, tp_rank, ep_size)}
    return checkpoint.with_entries(entries, sections=sections)


def _shard(entry: Entry, tp_size: int, tp_rank: int) -> Entry:
    cut = entry.cut or REPLICATED
    if (tensor := cutting.shard(entry.tensor, cut, tp_size, tp_rank)) is entry.tensor:
        return entry
    cut = replace(cut, size=entry.shape[cut.axis or 0]) if cut.kind == "vocabulary" else cut
    return entry.after(f"cut on axis {cut.axis}, as {cut.kind}", tensor, cut=cut)


def merged(ranks: Sequence[Checkpoint], plan: ShardingPlan, replicas: str, ep_size: int = 1) -> Checkpoint:
    """The first of `ranks` gives the label, the config and the plain values."""
    # Release 0.1.0 cut a weight's codes like any matrix, and left its scales whole.
    if len(ranks) > 1 and (SECTION not in ranks[0].sections or QUANTIZATION in ranks[0].sections):
        ranks = [decoding.decoded(mark_quantized(replace(rank, config=ranks[0].config))) for rank in ranks]
        for rank in ranks:
            decoding.check_all_decoded(rank, "merged from ranks")
    first = ranks[0].updated({k: e for other in ranks[1:] for k, e in other.entries.items() if k not in ranks[0]})
    routed = experts.routed(first) if ep_size > 1 else {}
    groups = {key: _holders(key, ranks, routed.get(key), ep_size) for key in first}
    sections = {name: value for name, value in first.sections.items() if name != SECTION}
    if len(ranks) == 1:
        return replace(first, sections=sections)
    first = plans.with_cuts(infer_roles(first, plan.like), plan, is_shard=True)
    plans.check_cuts_something(first, "open")  # any call may open a folder of ranks, but few take a plan
    entries = {}
    for key, runs in groups.items():
        parts = [_merged_entry(first, key, [rank[key] for rank in run], replicas) for run in runs]
        axis = (routed[key].axis or 0) if key in routed else 0
        entries[key] = parts[0].but(tensor=joined([part.tensor for part in parts], axis)) if parts[1:] else parts[0]
    if any(entry.cut and entry.cut.kind == "kv" and entry.cut.heads is None for entry in entries.values()):
        first = first.noting("No config gives the head counts, so KV heads that several ranks held are still repeated.")
    config = {name: 1 if name == "tensor_parallel_degree" else value for name, value in first.config.items()}
    whole = encoding.encoded(first.with_entries(entries, sections=sections, config=config))
    return whole.with_entries({key: entry.without_history() for key, entry in whole.entries.items()})


def _holders(
    key: str, ranks: Sequence[Checkpoint], expert: experts.Routed | None, ep_size: int
) -> list[Sequence[Checkpoint]]:
    """The ranks that share a tensor. For a stack of experts, those of each group of experts."""
    if expert is None:
        runs = [ranks]
    elif expert.axis is None:
        runs = [ranks[expert.number * ep_size // expert.total :: ep_size]]
    else:
        runs = [ranks[run::ep_size] for run in range(ep_size)]
    if odd := next((rank for run in runs for rank in run if key not in rank), None):
        raise SourceError(f"The ranks of {ranks[0].label} differ in their keys: {odd.label} lacks {key!r}.")
    return runs


def _is_whole_on_each(first: Checkpoint, key: str, cut: ShardSpec, parts: Sequence[LazyTensor]) -> bool:
    """PaddleNLP copies a vocabulary, or KV heads, that its ranks cannot share equally."""
    size = parts[0].shape[cut.axis or 0]
    if SECTION in first.sections:
        return cut.is_whole
    if cut.kind == "vocabulary":
        words = configs.number(first.config, ("vocab_size",))
        return size == words if words else parts[0].ndim == 2 and measures.same_bits(parts[0], parts[-1])
    head_size = configs.from_config(first.config, key).size if cut.kind == "kv" else None
    return bool(head_size and cut.kv_heads and size == cut.kv_heads * head_size)


def _merged_entry(first: Checkpoint, key: str, parts: list[LazyTensor], replicas: str) -> Entry:
    entry = first.entries[key]
    cut = entry.cut or REPLICATED
    if cut.axis is not None and _is_whole_on_each(first, key, cut, parts):
        entry = entry.but(cut=replace(cut, is_whole=False))
    elif cut.axis is not None:
        if cut.kind == "vocabulary" and not cut.size:
            words = configs.number(first.config, ("vocab_size",))
            if words and -(-words // len(parts)) == entry.shape[cut.axis]:
                cut = replace(cut, size=words)  # no record says what was padding, but the config does
        try:
            return replace(entry, tensor=cutting.whole(parts, cut), cut=replace(cut, size=None))
        except CheckpointError as error:
            raise SourceError(f"Cannot merge {key!r} of {first.label}. {error}") from None
    return entry.but(tensor=one_copy(parts, replicas, Fix("say how it is cut", {"plan": ...}, "open")))


def one_copy(copies: Sequence[LazyTensor], replicas: str, *fixes: Fix) -> LazyTensor:
    """For a tensor that every rank holds whole. `replicas` says what to do if the ranks' copies differ."""
    first, alike = copies[0], len({(copy.shape, copy.dtype) for copy in copies}) == 1
    if replicas == "first" and alike:
        return first
    if replicas == "mean" and alike and dtypes.kind(first.dtype) == "float":
        return Mean(first.shape, first.dtype, tuple(copies))
    take_first = Fix("use rank 0's copy, if the copies have drifted apart in training", {"replicas": "first"}, "open")
    checked: LazyTensor = require_identical({f"rank {at}": copy for at, copy in enumerate(copies)}, *fixes, take_first)
    return checked
