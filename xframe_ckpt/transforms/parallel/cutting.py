"""One tensor to a rank's shard, and all ranks' shards to one tensor, as its `ShardSpec` says."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from xframe_ckpt.base import MismatchError
from xframe_ckpt.checkpoint import ShardSpec
from xframe_ckpt.tensors import LAZY, LazyTensor, fusion, orders, shards
from xframe_ckpt.tensors.orders import Fusion


@lru_cache(maxsize=64)  # every layer and expert has the same
def _rows(cut: ShardSpec, size: int, tp_size: int) -> Sequence[int]:
    """The whole tensor's rows as the ranks hold them, one rank after another."""
    if cut.kind == "gate_up":
        return orders.interleaved([len(shards.share(size, 2, 0))] * 2, tp_size).rows
    if cut.kind.startswith("qkv_"):
        order = cut.kind.removeprefix("qkv_")
        if cut.heads is None:
            raise MismatchError("Cutting a fused QKV needs the head counts, from a config.json or from the plan.")
        whole = orders.qkv_of_fused(size, order, cut.heads, cut.kv_heads, 1)
        by_rank = orders.qkv(whole.sizes, order, cut.heads, cut.kv_heads, tp_size)
        rows: list[int] = np.argsort(whole.rows)[np.asarray(by_rank.rows)].tolist()
        return rows
    copies = _kv_copies(cut, tp_size)
    if cut.kind == "kv" and copies > 1:
        return orders.interleaved([size], tp_size, [tp_size // copies]).rows
    return range(size)


def _kv_copies(cut: ShardSpec, tp_size: int) -> int:
    """How many ranks hold each KV head. Refuses a number of ranks that would cut through a head."""
    return orders.kv_copies(cut.heads, cut.kv_heads or cut.heads, tp_size) if cut.heads else 1


def shard(tensor: LazyTensor, cut: ShardSpec, tp_size: int, tp_rank: int) -> LazyTensor:
    if cut.axis is None or cut.is_whole or tp_size == 1:
        return tensor
    size = tensor.shape[cut.axis]
    if cut.kind == "vocabulary":
        tensor = shards.zero_extended(tensor, cut.axis, size + -size % tp_size)
    by_rank = LAZY.take(tensor, _rows(cut, tensor.shape[cut.axis], tp_size), cut.axis)
    return shards.split(by_rank, tp_size, tp_rank, cut.axis)


def whole(parts: Sequence[LazyTensor], cut: ShardSpec) -> LazyTensor:
    """Without the padding and the repeated KV heads that `shard` adds. `cut` has an axis."""
    assert cut.axis is not None
    if len({part.shape for part in parts}) > 1 and cut.kind not in ("column", "row", "vocabulary"):
        raise MismatchError(f"Its shards differ in shape: {[list(part.shape) for part in parts]}.")
    joined: LazyTensor = shards.merge(parts, cut.axis)
    size, copies = joined.shape[cut.axis], _kv_copies(cut, len(parts))
    if cut.kind == "vocabulary":
        return LAZY.take(joined, range(min(size, cut.size or size)), cut.axis)
    if cut.kind == "kv":
        size //= copies
    elif cut.kind.startswith("qkv_"):
        size = sum(orders.qkv_of_fused(size, "concat", cut.heads, cut.kv_heads, len(parts)).sizes)
    merged: LazyTensor = fusion.unfused(joined, Fusion((size,), _rows(cut, size, len(parts))), cut.axis)[0]
    return merged
