"""Which processes take part in a job."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from xframe_ckpt.base import SINGLE_PROCESS, CheckpointError, ProcessGroup
from xframe_ckpt.models.adapter import adapter_named, find_adapter, framework_adapter

# A variable that each framework's launcher sets.
_LAUNCHERS = {"paddle": "PADDLE_TRAINERS_NUM", "torch": "MASTER_ADDR"}


def process_group_for(source: Any, distributed: bool = False) -> ProcessGroup:
    """All the processes if the caller asks for them, or if `source` is or holds a part that is sharded across them."""
    for part in source.values() if isinstance(source, Mapping) else [source]:
        if (adapter := find_adapter(part)) and any(map(adapter.block_of, adapter.members(part))):
            return adapter.process_group() or SINGLE_PROCESS
        if (adapter := framework_adapter(part)) and adapter.training and adapter.training.is_sharded(part):
            return adapter.process_group() or SINGLE_PROCESS
    if not distributed:
        return SINGLE_PROCESS
    launchers = (
        adapter_named(name).process_group(start=True) for name, variable in _LAUNCHERS.items() if variable in os.environ
    )
    group = running_group() or next(launchers, None)
    if group is None:
        raise CheckpointError("A distributed job needs torchrun or paddle.distributed.launch to start it.")
    return group


def running_group() -> ProcessGroup | None:
    """The processes that a framework has joined already."""
    running = [group for name in _LAUNCHERS if name in sys.modules and (group := adapter_named(name).process_group())]
    return max(running, key=lambda group: group.size, default=None)
