"""Fusing tensors in a given order, and taking them apart."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from xframe_ckpt.base import MismatchError
from xframe_ckpt.tensors import dtypes, orders
from xframe_ckpt.tensors.copies import require_identical
from xframe_ckpt.tensors.lookup import backend_of
from xframe_ckpt.tensors.orders import Fusion, Order
from xframe_ckpt.tensors.shards import axis_of, joined


def fused(parts: Sequence[Any], fusion: Fusion, axis: int) -> Any:
    whole = joined(parts, axis)
    return backend_of(whole).take(whole, fusion.rows, axis)


def unfused(tensor: Any, fusion: Fusion, axis: int) -> list[Any]:
    """The inverse of `fused`. Repeated rows must agree. The parts may be views."""
    backend = backend_of(tensor)
    edges = [0, *accumulate(fusion.sizes)]
    if isinstance(fusion.rows, range):
        return [backend.take(tensor, range(start, stop), axis) for start, stop in pairwise(edges)]
    rows = np.asarray(fusion.rows, np.intp)
    first = np.unique(rows, return_index=True)[1]
    parts = []
    for start, stop in pairwise(edges):
        places = np.flatnonzero((rows >= start) & (rows < stop))
        source, positions = tensor, first[start:stop]
        if len(places) > stop - start:
            copies = {"A KV head": first[rows[places]], "its copy on another rank": places}
            source = require_identical({name: backend.take(tensor, at.tolist(), axis) for name, at in copies.items()})
            positions = np.searchsorted(places, positions)
        parts.append(backend.take(source, positions.tolist(), axis))
    return parts


def zeros_for(size: int, like: Any) -> Any:
    """The bias that an absent one stands for."""
    backend = backend_of(like)
    dtype = backend.dtype(like)
    return backend.from_host(np.zeros(size, dtypes.storage_dtype(dtype)), dtype, backend.device(like))


def fuse_qkv(
    q: Any,
    k: Any,
    v: Any,
    *,
    order: Order,
    heads: int | None = None,
    kv_heads: int | None = None,
    dim: int = 0,
    tp_size: int = 1,
) -> Any:
    """Fuse an attention layer's query, key and value weights, or their biases, into one tensor.

    Libraries order the fused rows in different ways, which all give the same shape, so `order` has no default:

    - `"concat"` is all of Q, then all of K, then all of V, as in torch's `MultiheadAttention`, GPT-2 and Phi-3.
    - `"per_head"` is the Q, K and V of each head in turn, as in GPT-NeoX and BLOOM.
    - `"per_group"` is, for each KV head, its query heads and then its K and V, as in Megatron-Core.
    - A list of indices takes those rows of Q, K and V laid end to end. It is used as it is, whatever `tp_size` is.

    Args:
        q: The query weight or bias: a numpy, torch or Paddle tensor, or one from a `Checkpoint`.
        k: The key weight or bias. Any of the three biases may be None, and then counts as zeros.
        v: The value weight or bias.
        order: `"concat"`, `"per_head"`, `"per_group"` or a list of indices.
        heads: The number of query heads. `"per_head"` and `"per_group"` need it, and so does `"concat"` with `tp_size`
            if K is smaller than Q.
        kv_heads: The number of key and value heads. By default it equals `heads`.
        dim: The output axis: 0 for torch's weights, and -1 for Paddle's.
        tp_size: Arrange the rows so that `xc.split` among this many ranks gives each its own heads. KV heads are
            repeated if there are more ranks than KV heads.

    Returns:
        A new tensor with the type, dtype and device of the inputs, or None if all three are None.

    Raises:
        MismatchError: The sizes do not fit the head counts, or the heads cannot be shared among the ranks.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> q, k, v = np.array([0, 1, 2, 3]), np.array([4, 5]), np.array([6, 7])
        >>> xc.fuse_qkv(q, k, v, order="per_group", heads=4, kv_heads=2)
        array([0, 1, 4, 6, 2, 3, 5, 7])
    """
    parts = [q, k, v]
    if all(part is None for part in parts):
        return None
    if any(part is None for part in parts):
        parts = _with_zero_biases(parts, heads, kv_heads)
    shapes = [backend_of(part).shape(part) for part in parts]
    sizes = [shape[axis_of(dim, shape)] for shape in shapes]
    return fused(parts, orders.qkv(sizes, order, heads, kv_heads, tp_size), axis_of(dim, shapes[0]))


def _with_zero_biases(parts: list[Any], heads: int | None, kv_heads: int | None) -> list[Any]:
    index, known = next((index, part) for index, part in enumerate(parts) if part is not None)
    shape = backend_of(known).shape(known)
    if len(shape) != 1:
        raise MismatchError("Only a bias may be None, not a weight.")
    if heads is None and (parts[0] is None or (parts[1] is None and parts[2] is None)):
        raise MismatchError("The size of the absent bias is not known. Give heads= and kv_heads=.")
    if heads is None:
        other = parts[2] if parts[1] is None else parts[1]
        sizes = [backend_of(other).shape(other)[0]] * 3
    else:
        kv_heads = heads if kv_heads is None else kv_heads
        orders.kv_copies(heads, kv_heads, 1)  # checks the counts
        counts = (heads, kv_heads, kv_heads)
        sizes = [shape[0] // counts[index] * count for count in counts]
    return [zeros_for(size, known) if part is None else part for part, size in zip(parts, sizes)]


def split_qkv(
    fused: Any, *, order: Order, heads: int | None = None, kv_heads: int | None = None, dim: int = 0, tp_size: int = 1
) -> tuple[Any, Any, Any]:
    """Split a fused weight or bias into query, key and value. This is the inverse of `xc.fuse_qkv`.

    Args:
        fused: A numpy, torch or Paddle tensor, or one from a `Checkpoint`. It may be None, for a layer with no bias.
        order: The order of the fused rows: `"concat"`, `"per_head"`, `"per_group"` or a list of indices. See
            `xc.fuse_qkv`.
        heads: The number of query heads. It must be given, because equal parts are never assumed.
        kv_heads: The number of key and value heads. By default it equals `heads`.
        dim: The output axis: 0 for torch's weights, and -1 for Paddle's.
        tp_size: The number of ranks that the rows were arranged for.

    Returns:
        A tuple `(q, k, v)` of new tensors, or of three Nones if `fused` is None.

    Raises:
        MismatchError: The size does not fit the head counts, or the copies of a repeated KV head differ.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> xc.split_qkv(np.arange(4), order="concat", heads=2, kv_heads=1)
        (array([0, 1]), array([2]), array([3]))
    """
    if fused is None:
        return None, None, None
    backend = backend_of(fused)
    shape = backend.shape(fused)
    axis = axis_of(dim, shape)
    q, k, v = unfused(fused, orders.qkv_of_fused(shape[axis], order, heads, kv_heads, tp_size), axis)
    return backend.copy(q), backend.copy(k), backend.copy(v)
