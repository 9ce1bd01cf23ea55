"""paddle.distributed: its process group, and fleet's layers and auto-parallel tensors as blocks of a whole."""

import os
import pickle
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from xframe_ckpt.adapter import Block, CheckpointError, ProcessGroup, blocks


def tensor_parallel_group(layers: Iterable[Any]) -> Any:
    """A plain layer may have a split parameter too, as PaddleNLP's heads do. It is split as the model's others are."""
    found = (vars(layer).get("model_parallel_group") for layer in layers)
    if group := next((group for group in found if group is not None), None):
        return group
    hybrid = getattr(getattr(sys.modules.get("paddle.distributed.fleet"), "fleet", None), "_hcg", None)
    return hybrid and hybrid.get_model_parallel_group()


def block_of(tensor: Any, group: Any) -> Block | None:
    if tensor.is_dist():
        return _auto_parallel_block(tensor)
    if (axis := getattr(tensor, "split_axis", None)) is None or not tensor.is_distributed:
        return None
    if group is None and dist.is_initialized() and dist.get_world_size() > 1:
        raise CheckpointError(
            f"{tensor.name} has a split_axis, but no layer has a model_parallel_group to say which ranks share it. "
            "Call fleet.init with the mp_degree of the model first."
        )
    if group is None or group.nranks < 2:
        return None
    size, box = tensor.shape[axis], blocks.whole(tuple(tensor.shape))
    shape = (*tensor.shape[:axis], size * group.nranks, *tensor.shape[axis + 1 :])
    # Each data-parallel replica has a group of its own, and only the group with rank 0 writes.
    return Block(
        shape, blocks.with_axis(box, axis, range(size * group.rank, size * (group.rank + 1))), 0 in group.ranks
    )


def _auto_parallel_block(tensor: Any) -> Block:
    mesh, shape = tensor.process_mesh, tuple(tensor.shape)
    if dist.get_rank() not in mesh.process_ids:
        return Block(shape, tuple(range(0) for _ in shape), False)
    box, is_owner = blocks.whole(shape), True
    coordinate = np.unravel_index(mesh.process_ids.index(dist.get_rank()), mesh.shape)
    for at, ranks, placement in zip(map(int, coordinate), mesh.shape, tensor.placements):
        if placement.is_shard():
            span = box[placement.get_dim()]
            step = -(-len(span) // ranks)
            box = blocks.with_axis(box, placement.get_dim(), span[at * step : (at + 1) * step])
        is_owner = is_owner and (placement.is_shard() or at == 0)
    local = tuple(tensor._local_shape) if tensor._is_initialized() else blocks.extent(box)
    if any(placement.is_partial() for placement in tensor.placements) or local != blocks.extent(box):
        raise CheckpointError(f"A tensor placed as {tensor.placements} is not one block of a whole. Reshard it.")
    return Block(shape, box, is_owner)


def process_group(start: bool) -> ProcessGroup | None:
    if start and not dist.is_initialized():
        os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo")
        dist.init_parallel_env()
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), _all_gather) if dist.is_initialized() else None


def _all_gather(value: Any) -> list[Any]:
    """As `all_gather_object`, but in int32, which every backend can carry."""

    def gathered(numbers: Any) -> list[Any]:
        parts: list[Any] = []
        dist.all_gather(parts, paddle.to_tensor(numbers))
        return [part.numpy() for part in parts]

    data = pickle.dumps(value)
    words = max(int(size[0]) for size in gathered(np.array([len(data) // 4 + 1], np.int32)))
    return [pickle.loads(part.tobytes()) for part in gathered(np.frombuffer(data.ljust(4 * words), np.int32))]
