"""Checking that each attention or MLP block is cut completely. Half of one would load, and compute nonsense."""

import re
from collections import Counter

from xframe_ckpt.base import Fix, MismatchError, folded, some
from xframe_ckpt.checkpoint import KEEP, REPLICATED, Checkpoint, Entry, ShardSpec, parent
from xframe_ckpt.rules.heads import LINEAR_ATTENTION
from xframe_ckpt.rules.patterns import escape, first_match
from xframe_ckpt.tensors import dtypes
from xframe_ckpt.transforms.parallel.plans import ShardingPlan
from xframe_ckpt.transforms.roles.survey import needs_axes

_IN_NUMBERED_LAYER = re.compile(r"(^|[./]|expert_)\d+\.")
_NORM = re.compile(r"(norm|(?<![a-z])ln(?![a-z]))[^.]*\.[^.]*\Z", re.I)
_IN_LIST_OF_NORMS = re.compile(r"(.*?\.)[^.]*norm[^.]*\.(?:[^.]+\.)?\d+\.[^.]+", re.I)
_NO_WEIGHT = re.compile(r"(inv_freq|freqs|mask|masked_bias|attn\.bias|attention\.bias)\Z")


def block_of(key: str) -> str:
    """The prefix that a tensor shares with the other matrices of its block."""
    return parent(parent(key)[:-1]) if key.endswith((".weight", ".bias")) else parent(key)


def checked(checkpoint: Checkpoint, plan: ShardingPlan, tp_size: int) -> Checkpoint:
    """`checkpoint` has its cuts already. Tensors that the user's own plan cuts are not checked."""
    blocks: dict[str, dict[str, tuple[ShardSpec, int]]] = {}  # each tensor's cut, and the size of its cut axis
    for key, entry in checkpoint.entries.items():
        cut = entry.cut if _IN_NUMBERED_LAYER.search(block_of(key)) else None
        if cut and cut.axis is not None and cut.kind != "vocabulary" and first_match(plan.cuts, key) is None:
            blocks.setdefault(block_of(key), {})[key] = cut, entry.shape[cut.axis]
    unknown = {key: entry for key, entry in checkpoint.entries.items() if entry.cut is None}
    matrices = [key for key, entry in unknown.items() if needs_axes(key, entry) and entry.axes != KEEP]
    counts = Counter(map(block_of, matrices))
    faults = [
        key
        for key, entry in unknown.items()
        if (cuts := blocks.get(block_of(key))) and _may_need_cutting(key, entry, {size for _, size in cuts.values()})
    ]
    faults += [key for key in unknown if _is_by_head(blocks.get(_around_list(key), {}))]
    if not plan.cuts:
        faults += [key for key in matrices if counts[block := block_of(key)] > 1 and _IN_NUMBERED_LAYER.search(block)]
    if faults:
        raise _unknown_cuts(checkpoint, list(dict.fromkeys(faults)))
    for prefix, cuts in blocks.items():
        _check_head_counts(checkpoint, prefix, cuts, tp_size)
    norms = [key for block in blocks.values() for key in block if checkpoint[key].ndim == 1 and _NORM.search(key)]
    note = (
        f"The norms {some(norms, 3)} are split across the ranks. The code that runs them must sum their statistics "
        "over all ranks."
    )
    settled = {key: entry.but(cut=REPLICATED) for key, entry in unknown.items()}  # so the next job need not ask
    return checkpoint.updated(settled).noting(*[note] * bool(norms))


def _around_list(key: str) -> str:
    """For a tensor in a list of norms, which has one for each head in StableLM, the block around the list."""
    found = _IN_LIST_OF_NORMS.fullmatch(key)
    return found[1] if found else ""


def _is_by_head(block: dict[str, tuple[ShardSpec, int]]) -> bool:
    return any(cut.heads for cut, _ in block.values())


def _may_need_cutting(key: str, entry: Entry, cut_sizes: set[int]) -> bool:
    if set(entry.shape) <= {1} or _NO_WEIGHT.search(key) or dtypes.kind(entry.tensor.dtype) != "float":
        return False
    return not (_NORM.search(key) and len(entry.shape) == 1 and entry.shape[0] not in cut_sizes)


def _unknown_cuts(checkpoint: Checkpoint, keys: list[str]) -> MismatchError:
    patterns = list(dict.fromkeys(map(folded, keys)))
    whole = {folded(escape(_around_list(key) or block_of(key))) + "*": "replicated" for key in keys}
    return MismatchError(
        f"Cannot tell how {some(patterns, 8)} of {checkpoint.label} should be cut across the ranks. A model with only "
        "part of an attention or MLP block cut would load, and compute wrong results.",
        Fix("say how each is cut", {"plan": ...}),
        Fix("keep those blocks whole on every rank", {"plan": whole}),
        keys=keys,
    )


def _check_head_counts(
    checkpoint: Checkpoint, prefix: str, block: dict[str, tuple[ShardSpec, int]], tp_size: int
) -> None:
    """Catches a config that gives this layer's head counts under names that we do not know."""
    cuts = [(cut, size) for key, (cut, size) in block.items() if cut.heads and checkpoint.entries[key].is_linear]
    queries = sorted(size for cut, size in cuts if cut.kind == "query" and size != cut.heads)
    if not queries or prefix.endswith(f"{LINEAR_ATTENTION}."):  # whose value heads have a size of their own
        return
    heads, kv_heads = cuts[0][0].heads or 1, cuts[0][0].kv_heads or 1
    if kv_sizes := [size / kv_heads for cut, size in cuts if cut.kind == "kv"]:
        fits = any(size / heads in (kv, 2 * kv) for size in queries for kv in kv_sizes)  # a query may hold a gate
    else:
        is_grouped = len(queries) > 2 and queries[0] == queries[1] < queries[-1]
        fits = not is_grouped or queries[0] / tp_size % (queries[-1] / heads) == 0
    if not fits:
        raise MismatchError(
            f"The shapes in {prefix[:-1]!r} of {checkpoint.label} do not fit its config's {heads} heads and "
            f"{kv_heads} KV heads.",
            Fix("give its cuts, with their head counts", {"plan": ...}),
            keys=list(block),
        )
