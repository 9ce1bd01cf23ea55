"""torch's own optimizer file numbers its parameters. These are the orders in which it may have been given them."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from xframe_ckpt.checkpoint import Checkpoint, Format, parent, tree
from xframe_ckpt.models.optimizers.live import Weight, identity
from xframe_ckpt.models.optimizers.saved import Candidate, Groups


def possible_orders(
    source: Checkpoint, groups: Sequence[Sequence[Weight]], chosen: str | None, *, is_torch: bool
) -> dict[str, Groups]:
    """ "file" is the order of the file's keys, and "model" the live model's. If both fit, they must agree."""
    trained = {key for group in groups for weight in group for key in weight.sources}
    used = [key for key in source if key in trained]
    by_module = _module_order(source, used)
    file_order = {key: at for at, key in enumerate(by_module or used)}
    orders: dict[str, Groups] = {
        "file": [
            _candidates(source, group, lambda weight, key: (weight.place[0], file_order[key])) for group in groups
        ],
        "model": [_candidates(source, group, lambda weight, key: weight.place) for group in groups],
    }
    if chosen or by_module:
        return {chosen or "file": orders[chosen or "file"]}
    file_keys, model_keys = ([[each.key for each in group] for group in orders[name]] for name in ("file", "model"))
    if _has_lost_order(source, used) and file_keys != model_keys:
        return {"model": orders["model"]} if is_torch else {}  # in another framework the model is only a port
    return orders


def _candidates(
    source: Checkpoint, weights: Sequence[Weight], place: Callable[[Weight, str], tuple[int, int]]
) -> list[Candidate]:
    """In the order of `place`, unless the live optimizer was given an order of its own."""
    found = [Candidate(key, weight.is_trainable, place(weight, key)) for weight in weights for key in weight.sources]
    if all(a.place <= b.place for a, b in pairwise(weights)):
        found.sort(key=lambda candidate: candidate.place)
    distinct: dict[object, Candidate] = {}
    for candidate in found:
        distinct.setdefault(identity(source, candidate.key), candidate)
    return list(distinct.values())


def _module_order(source: Checkpoint, keys: Sequence[str]) -> list[str] | None:
    """A torch state dict lists its modules in `_metadata`, in an order that moving its keys about does not change."""
    places = {prefix: at for at, prefix in enumerate(tree.module_versions(source.skeleton))}
    return sorted(keys, key=lambda key: places[parent(key)]) if all(parent(key) in places for key in keys) else None


def _has_lost_order(source: Checkpoint, keys: Sequence[str]) -> bool:
    """safetensors sorts its keys, starting again at each shard and dtype. Distributed folders keep no order at all."""
    if source.origin.format in (Format.MEMORY, Format.SAFETENSORS):
        return sum(a > b for a, b in pairwise(keys)) <= len(keys) // 10
    return source.origin.format in (Format.TORCH_DISTRIBUTED, Format.PADDLE_DISTRIBUTED)
