"""A whole checkpoint to one rank's, and all ranks' to a whole one."""

from collections.abc import Sequence
from dataclasses import replace

from xframe_ckpt.base.errors import CheckpointError, MismatchError, SourceError
from xframe_ckpt.base.text import option, some
from xframe_ckpt.checkpoint import KEEP, Checkpoint, Entry, Was
from xframe_ckpt.checkpoint.entry import REPLICATED
from xframe_ckpt.rules import heads as configs
from xframe_ckpt.rules.patterns import first_match
from xframe_ckpt.tensors import dtypes
from xframe_ckpt.tensors.arithmetic import Mean
from xframe_ckpt.tensors.copies import agreed
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.transforms.parallel import cutting, plans
from xframe_ckpt.transforms.parallel.plans import Plan
from xframe_ckpt.transforms.roles.inference import is_matrix, with_evidence

SECTION = "rank"
REPLICAS = ("error", "first", "mean")


def prepared(checkpoint: Checkpoint, plan: Plan, tp_size: int) -> Checkpoint:
    """A whole checkpoint with its cuts, ready for `one_rank`."""
    checkpoint = plans.planned(checkpoint, plan)
    if tp_size == 1:
        return checkpoint
    plans.check_cuts_something(checkpoint, option("plan"))
    cuts = {key: entry.cut or REPLICATED for key, entry in checkpoint.entries.items()}
    matrices = (key for key, entry in checkpoint.entries.items() if is_matrix(key, entry) and entry.role != KEEP)
    whole = [key for key in matrices if cuts[key].axis is None]
    unplanned = [key for key in whole if first_match(plan.cuts, key) is None]
    if fused := [key for key in unplanned if Was.FUSED in checkpoint.entries[key].was and plan.like is None]:
        raise MismatchError(f"A rule fused {some(fused, 3)}, so say with {option('plan')} how to cut that.")
    if unplanned and plan.like is None:
        checkpoint = checkpoint.noting(f"No plan cuts these matrices, so each rank has them whole: {some(unplanned)}.")
    if any(cut.kind in ("query", "kv") and cut.heads is None for cut in cuts.values()):
        checkpoint = checkpoint.noting(f"No config gives the head counts. Each must be a multiple of {tp_size}.")
    sizes = {key: checkpoint[key].shape[cut.axis or 0] for key, cut in cuts.items() if cut.kind == "vocabulary"}
    if padded := [key for key, size in sizes.items() if size % tp_size]:
        checkpoint = checkpoint.noting(f"Padded with zeros to a multiple of {tp_size}: {some(padded)}.")
    return checkpoint


def one_rank(checkpoint: Checkpoint, tp_size: int, tp_rank: int) -> Checkpoint:
    entries = {}
    for key, entry in checkpoint.entries.items():
        cut = entry.cut or REPLICATED
        try:
            tensor = cutting.shard(entry.tensor, cut, tp_size, tp_rank)
        except MismatchError as error:
            raise MismatchError(f"Cannot cut {key!r} of {checkpoint.label}. {error}") from None
        if tensor is not entry.tensor:
            size = entry.shape[cut.axis or 0] if cut.kind == "vocabulary" else None
            entry = entry.after(f"cut on axis {cut.axis}, as {cut.kind}", tensor, cut=replace(cut, size=size))
        entries[key] = entry
    return checkpoint.with_entries(
        entries, sections={**checkpoint.sections, SECTION: {"size": tp_size, "rank": tp_rank}}
    )


def merged(ranks: Sequence[Checkpoint], plan: Plan, replicas: str) -> Checkpoint:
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
    first = plans.planned(with_evidence(first, plan.like), plan, is_shard=True)
    plans.check_cuts_something(first, _merging_option("plan"))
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
    advice = (
        f"If it is cut, say how with {_merging_option('plan')}. If its copies have drifted, take the first with "
        f"{_merging_option('replicas', 'first')}, or likewise their 'mean'."
    )
    return replace(entry, tensor=agreed({f"rank {rank}": part for rank, part in enumerate(parts)}, advice))


def _merging_option(name: str, value: str | None = None) -> str:
    """Any job may open a folder of ranks, but only these two can be told how."""
    return option(name, value, call="open", command="reshard --tp 1")
