"""torch.distributed: its process group, and DTensors as blocks of a whole."""

import atexit
import pickle
import sys
from collections import deque
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from xframe_ckpt.adapter import Block, CheckpointError, ProcessGroup

# A gloo thread that is the last to hold a collective needs the GIL to free its tensors, and aborts the process if
# Python has begun to exit. So we hold on to our latest ones.
_latest_collectives: deque[Any] = deque(maxlen=4)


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
        atexit.register(_leave_group)
    if not (dist.is_available() and dist.is_initialized()):
        return None
    is_gloo = "cpu:gloo" in dist.get_backend_config()
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), _all_gather_on_gloo if is_gloo else _all_gather)


def _leave_group() -> None:
    if dist.is_initialized():  # the program may have destroyed it already
        dist.destroy_process_group()


def _all_gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _all_gather_on_gloo(value: Any) -> list[Any]:
    """As `all_gather_object`, which gives no handle to hold on to."""

    def gathered(numbers: Any) -> list[Any]:
        parts = [np.empty_like(numbers) for _ in range(dist.get_world_size())]
        work = dist.all_gather(list(map(torch.from_numpy, parts)), torch.from_numpy(numbers), async_op=True)
        _latest_collectives.append(work)
        work.wait()
        return parts

    data = bytearray(pickle.dumps(value))
    longest = max(int(size[0]) for size in gathered(np.array([len(data)], np.int64)))
    return [pickle.loads(part.data) for part in gathered(np.frombuffer(data.ljust(longest), np.uint8))]
