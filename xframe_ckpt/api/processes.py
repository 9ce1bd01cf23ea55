"""Which processes take part in a job."""

import os
import sys
from collections.abc import Mapping

from xframe_ckpt.api.sources import Source
from xframe_ckpt.base.errors import CheckpointError
from xframe_ckpt.base.process_group import ALONE, Team
from xframe_ckpt.base.text import option
from xframe_ckpt.models.adapter import adapter_named, find_adapter
from xframe_ckpt.models.live import LiveModel

# A variable that each framework's launcher sets.
_LAUNCHERS = {"paddle": "PADDLE_TRAINERS_NUM", "torch": "MASTER_ADDR"}


def for_model(live: LiveModel) -> Team:
    return live.adapter.team() if live.is_spread else ALONE


def for_source(source: Source, distributed: bool) -> Team:
    """All the processes if a live source is spread over them, or if the caller asks."""
    for part in source.values() if isinstance(source, Mapping) else [source]:
        adapter = find_adapter(part)
        if adapter and any(map(adapter.block_of, adapter.members(part))):
            return adapter.team()
    if not distributed:
        return ALONE
    running = (adapter_named(name).team() for name in _LAUNCHERS if name in sys.modules)
    team = next((team for team in running if team.size > 1), None)
    launcher = next((name for name, variable in _LAUNCHERS.items() if variable in os.environ), None)
    if team is None and launcher is None:
        raise CheckpointError(f"{option('distributed', True)} needs torchrun or paddle.distributed.launch to start it.")
    return team or adapter_named(str(launcher)).team(start=True)
