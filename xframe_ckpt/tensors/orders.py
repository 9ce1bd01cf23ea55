"""Fused and rotary orders as index vectors. Nothing here touches a tensor."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from xframe_ckpt.base import MismatchError, check_choice, count, some
from xframe_ckpt.tensors.shards import share, whole_number

ORDERS = ("concat", "per_head", "per_group")
ROTARY_ORDERS = ("halves", "pairs")
_KV_HEADS_TOO = "Pass kv_heads= too, if there are fewer KV heads."

Order = str | Sequence[int]


class Fusion(NamedTuple):
    """Row `i` of a fused tensor is row `rows[i]` of its parts laid end to end. Rows may repeat."""

    sizes: tuple[int, ...]
    rows: Sequence[int]


def interleaved(sizes: Sequence[int], blocks: int, pieces: Sequence[int] | None = None) -> Fusion:
    """A share of each part in turn, `blocks` times. A part that has only `pieces[i]` shares repeats them."""
    starts = [0, *accumulate(sizes)]
    if blocks == 1:
        return Fusion(tuple(sizes), range(starts[-1]))
    rows: list[int] = []
    for block in range(blocks):
        for start, size, most in zip(starts, sizes, pieces or [blocks] * len(sizes)):
            rows += [start + row for row in share(size, most, block * most // blocks)]
    return Fusion(tuple(sizes), rows)


def check_order(order: Order) -> None:
    if isinstance(order, str) or not hasattr(order, "__len__"):
        check_choice("order", order, ORDERS, MismatchError)


def kv_copies(heads: int, kv_heads: int, tp_size: int) -> int:
    """How many ranks hold each KV head."""
    for name, value in (("heads", heads), ("kv_heads", kv_heads), ("tp_size", tp_size)):
        whole_number(name, value, 1)
    if heads % kv_heads:
        raise MismatchError(f"{heads} heads cannot be grouped over {kv_heads} KV heads.")

    def can_share(ranks: int) -> bool:
        return heads % ranks == 0 and 0 in (kv_heads % ranks, ranks % kv_heads)

    if not can_share(tp_size):
        counts = some((ranks for ranks in range(1, min(heads, 1024) + 1) if can_share(ranks)), 12)
        raise MismatchError(
            f"{heads} heads and {kv_heads} KV heads cannot be shared by {tp_size} ranks, only by {counts}."
        )
    return max(1, tp_size // kv_heads)


def qkv(sizes: Sequence[int], order: Order, heads: int | None, kv_heads: int | None, tp_size: int) -> Fusion:
    """How Q, K and V of these sizes fuse."""
    check_order(order)
    if heads is None and kv_heads is None and not isinstance(order, str):
        return _custom(sizes, order)
    if heads is None and kv_heads is None and order == "concat" and (tp_size == 1 or len(set(sizes)) == 1):
        return interleaved(sizes, whole_number("tp_size", tp_size, 1))
    if heads is None:
        raise MismatchError(f"The order {order!r} on {count(tp_size, 'rank')} needs heads=. {_KV_HEADS_TOO}")
    kv_heads = heads if kv_heads is None else kv_heads
    kv_copies(heads, kv_heads, tp_size)
    if sizes[0] % heads or list(sizes[1:]) != [sizes[0] // heads * kv_heads] * 2:
        raise MismatchError(f"Q, K and V of sizes {list(sizes)} do not fit heads={heads}, kv_heads={kv_heads}.")
    if not isinstance(order, str):
        return _custom(sizes, order)
    if order == "per_head" and kv_heads != heads:
        raise MismatchError(f"'per_head' needs a KV head for each of {heads} heads. Did you mean 'per_group'?")
    blocks = tp_size if order == "concat" else max(kv_heads, tp_size)
    return interleaved(sizes, blocks, (blocks, min(blocks, kv_heads), min(blocks, kv_heads)))


def _custom(sizes: Sequence[int], order: Sequence[int]) -> Fusion:
    rows = [whole_number("An index of order", row) for row in order]
    if set(rows) != set(range(sum(sizes))):
        raise MismatchError(f"An order must list every index from 0 to {sum(sizes) - 1}, and no other.")
    return Fusion(tuple(sizes), rows)


def qkv_of_fused(size: int, order: Order, heads: int | None, kv_heads: int | None, tp_size: int) -> Fusion:
    """The fusion that gives `size` rows."""
    check_order(order)
    if heads is None:
        raise MismatchError(f"Splitting QKV needs heads=, because equal parts are never assumed. {_KV_HEADS_TOO}")
    kv_heads = heads if kv_heads is None else kv_heads
    copies = kv_copies(heads, kv_heads, tp_size)
    if not isinstance(order, str):
        if len(order) != size:
            raise MismatchError(f"The order has {len(order)} indices, but the fused size is {size}.")
        size, copies = len({int(row) for row in order}), 1
    head_size, rest = divmod(size, heads + 2 * kv_heads * copies)
    if rest:
        raise MismatchError(f"A fused size of {size} does not fit heads={heads}, kv_heads={kv_heads}.")
    return qkv((heads * head_size, kv_heads * head_size, kv_heads * head_size), order, heads, kv_heads, tp_size)


def rotary(size: int, heads: int, to: str) -> list[int]:
    """Within each head, from adjacent pairs (Meta's order) to two halves (Hugging Face's), or back.

    >>> rotary(8, 1, "halves")
    [0, 2, 4, 6, 1, 3, 5, 7]
    """
    if size % (2 * whole_number("heads", heads, 1)):
        raise MismatchError(f"A size of {size} is not {heads} heads of an even size.")
    head_size = size // heads
    if to == "halves":
        within = [*range(0, head_size, 2), *range(1, head_size, 2)]
    else:
        within = [row // 2 + row % 2 * (head_size // 2) for row in range(head_size)]
    return [head * head_size + row for head in range(heads) for row in within]
