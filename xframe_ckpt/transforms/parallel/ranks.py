"""A whole checkpoint to one rank's, and all ranks' to a whole one."""

from collections.abc import Sequence
from dataclasses import replace

from xframe_ckpt.base import CheckpointError, Fix, MismatchError, SourceError, about, some
from xframe_ckpt.checkpoint import KEEP, REPLICATED, Change, Checkpoint, Entry
from xframe_ckpt.checkpoint.companions import mark_quantized
from xframe_ckpt.rules import heads as configs
from xframe_ckpt.rules.patterns import first_match
from xframe_ckpt.tensors import LazyTensor, dtypes
from xframe_ckpt.tensors.arithmetic import Mean
from xframe_ckpt.tensors.copies import require_identical
from xframe_ckpt.transforms.parallel import cutting, plans
from xframe_ckpt.transforms.parallel.plans import ShardingPlan
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.roles.survey import needs_axes

SECTION = "rank"
REPLICAS = ("error", "first", "mean")


def with_checked_cuts(checkpoint: Checkpoint, plan: ShardingPlan, tp_size: int) -> Checkpoint:
    """A whole checkpoint with its cuts, ready for `one_rank`."""
    checkpoint = plans.with_cuts(checkpoint, plan)
    if tp_size == 1:
        return checkpoint
    _check_not_quantized(checkpoint, "cut across ranks")
    plans.check_cuts_something(checkpoint)
    cuts = {key: entry.cut or REPLICATED for key, entry in checkpoint.entries.items()}
    matrices = (key for key, entry in checkpoint.entries.items() if needs_axes(key, entry) and entry.axes != KEEP)
    whole = [key for key in matrices if cuts[key].axis is None]
    unplanned = [key for key in whole if first_match(plan.cuts, key) is None]
    if fused := [key for key in unplanned if Change.FUSED in checkpoint.entries[key].changes and plan.like is None]:
        raise MismatchError(
            f"A rule fused {some(fused, 3)}, so no family knows how to cut it.", Fix("say how", {"plan": ...})
        )
    if unplanned and plan.like is None:
        checkpoint = checkpoint.noting(f"No plan cuts these matrices, so each rank has them whole: {some(unplanned)}.")
    if any(cut.kind in ("query", "kv") and cut.heads is None for cut in cuts.values()):
        checkpoint = checkpoint.noting(f"No config gives the head counts. Each must be a multiple of {tp_size}.")
    sizes = {key: checkpoint[key].shape[cut.axis or 0] for key, cut in cuts.items() if cut.kind == "vocabulary"}
    if padded := [key for key, size in sizes.items() if size % tp_size]:
        checkpoint = checkpoint.noting(f"Padded with zeros to a multiple of {tp_size}: {some(padded)}.")
    return checkpoint


def _check_not_quantized(checkpoint: Checkpoint, done: str) -> None:
    for entry in checkpoint.entries.values():
        if entry.quantized:
            raise entry.quantized.error(done)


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
    return one_rank(whole.updated(kept_whole), tp_size, tp_rank)


def one_rank(checkpoint: Checkpoint, tp_size: int, tp_rank: int) -> Checkpoint:
    entries = {}
    for key, entry in checkpoint.entries.items():
        cut = entry.cut or REPLICATED
        with about(f"Cannot cut {key!r} of {checkpoint.label}"):
            tensor = cutting.shard(entry.tensor, cut, tp_size, tp_rank)
        if tensor is not entry.tensor:
            size = entry.shape[cut.axis or 0] if cut.kind == "vocabulary" else None
            entry = entry.after(f"cut on axis {cut.axis}, as {cut.kind}", tensor, cut=replace(cut, size=size))
        entries[key] = entry
    return checkpoint.with_entries(
        entries, sections={**checkpoint.sections, SECTION: {"size": tp_size, "rank": tp_rank}}
    )


def merged(ranks: Sequence[Checkpoint], plan: ShardingPlan, replicas: str) -> Checkpoint:
    """The first of `ranks` gives the label, the config and the plain values."""
    first = ranks[0]
    for rank, other in enumerate(ranks):
        if odd := sorted(first.keys() ^ other.keys()):
            raise SourceError(
                f"Ranks 0 and {rank} of {first.label} differ in their keys: {some(odd)}. They are of two saves."
            )
    sections = {name: value for name, value in first.sections.items() if name != SECTION}
    if len(ranks) == 1:
        return replace(first, sections=sections)
    if not first.origin.has_record:
        _check_not_quantized(mark_quantized(first), "merged from ranks")
    first = plans.with_cuts(infer_roles(first, plan.like), plan, is_shard=True)
    plans.check_cuts_something(first, "open")  # any call may open a folder of ranks, but few take a plan
    entries = {key: _merged_entry(first, key, [rank[key] for rank in ranks], replicas) for key in first}
    if any(entry.cut and entry.cut.kind == "kv" and entry.cut.heads is None for entry in entries.values()):
        first = first.noting("No config gives the head counts, so KV heads that several ranks held are still repeated.")
    return first.with_entries(entries, sections=sections)


def _merged_entry(first: Checkpoint, key: str, parts: list[LazyTensor], replicas: str) -> Entry:
    entry = first.entries[key]
    cut = entry.cut or REPLICATED
    if cut.axis is not None:
        if cut.kind == "vocabulary" and not cut.size:
            words = configs.number(first.config, ("vocab_size",))
            if words and -(-words // len(parts)) == entry.shape[cut.axis]:
                cut = replace(cut, size=words)  # no record says what was padding, but the config does
        try:
            return replace(entry, tensor=cutting.whole(parts, cut), cut=replace(cut, size=None))
        except CheckpointError as error:
            raise SourceError(f"Cannot merge {key!r} of {first.label}. {error}") from None
    alike = len({(part.shape, part.dtype) for part in parts}) == 1
    if replicas == "first" and alike:
        return entry
    if replicas == "mean" and alike and dtypes.kind(entry.tensor.dtype) == "float":
        return replace(entry, tensor=Mean(entry.shape, entry.tensor.dtype, tuple(parts)))
    fixes = (
        Fix("say how it is cut", {"plan": ...}, "open"),
        Fix("take the first of copies that have drifted", {"replicas": "first"}, "open"),
    )
    return replace(entry, tensor=require_identical({f"rank {rank}": part for rank, part in enumerate(parts)}, *fixes))
