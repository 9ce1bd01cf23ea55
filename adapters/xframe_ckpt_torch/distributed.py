"""torch.distributed: its process group, and DTensors as blocks of a whole."""

import atexit
import sys
from typing import Any

import torch.distributed as dist

from xframe_ckpt.adapter import Block, CheckpointError, ProcessGroup


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and no DTensor exists without it
    return module is not None and isinstance(tensor, module.DTensor)


def block_of(tensor: Any) -> Block | None:
    if not is_dtensor(tensor):
        return None
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    splits = [getattr(placement, "dim", None) for placement in placements]
    for index, placement in enumerate(placements):
        # FSDP over tensor parallelism strides a shard, and a later cut of the same axis makes it one block again.
        is_strided = hasattr(placement, "split_factor") and splits[index] not in splits[index + 1 :]
        if placement.is_partial() or is_strided:
            raise CheckpointError(f"A DTensor placed as {placements} is not one block of a whole. Redistribute it.")
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    coordinate = mesh.get_coordinate() or []
    is_owner = bool(coordinate) and not any(
        at for at, placement in zip(coordinate, placements) if placement.is_replicate()
    )
    return Block(tuple(tensor.shape), tuple(range(start, start + size) for start, size in zip(offset, shape)), is_owner)


def process_group(start: bool) -> ProcessGroup | None:
    if start and not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(dist.destroy_process_group)
    if not (dist.is_available() and dist.is_initialized()):
        return None

    def all_gather(value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    return ProcessGroup(dist.get_rank(), dist.get_world_size(), all_gather)
