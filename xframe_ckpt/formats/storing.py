"""Getting a checkpoint ready for a writer: its ties, and the values that are not tensors."""

from collections import Counter

from xframe_ckpt.base import some, warn
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.formats import values
from xframe_ckpt.tensors import LazyTensor, measures
from xframe_ckpt.tensors.sharded import is_sharded


def with_tie_labels(checkpoint: Checkpoint) -> Checkpoint:
    """Label the tensors that are tied now, so that the tie is remembered if only one of a pair is transposed."""
    first: dict[LazyTensor, str] = {}
    entries = {}
    for key, entry in checkpoint.entries.items():
        label = first.setdefault(entry.tensor, entry.tie or key)
        entries[key] = entry if entry.tie == label else entry.but(tie=label)
    return checkpoint.with_entries(entries)


def storable(checkpoint: Checkpoint, *, share: bool = True, keep_numpy: bool = False) -> Checkpoint:
    """The checkpoint as a writer takes it: plain values only, and ties that hold made into one tensor."""
    sizes = Counter(entry.tie for entry in checkpoint.entries.values())
    first: dict[str, LazyTensor] = {}
    entries = {}
    for key, entry in checkpoint.entries.items():
        if entry.tie is None or sizes[entry.tie] == 1:
            entry = entry if entry.tie is None else entry.but(tie=None)
        elif (
            share
            and not is_sharded(entry.tensor)
            and measures.same_bits(first.setdefault(entry.tie, entry.tensor), entry.tensor)
        ):
            entry = entry.but(tensor=first[entry.tie])
        entries[key] = entry
    left_out: list[str] = []
    skeleton = values.storable(tree.fitted(checkpoint.skeleton, entries), left_out, keep_numpy=keep_numpy)
    notes = [f"Left out objects that only their own classes could rebuild: {some(left_out)}."] if left_out else []
    return checkpoint.with_entries(entries, skeleton=skeleton).noting(*warn(notes))
