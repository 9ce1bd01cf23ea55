"""The folders that trainers write. Each opens as its model's weights, and gives the rest of its state to a restore."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.transforms.parallel.plans import ShardingPlan
from xframe_ckpt.transforms.trainers import (
    accelerate,
    deepspeed,
    fsdp,
    lightning,
    megatron,
    paddle_suites,
    paddlenlp,
    transformers,
)


class Trainer(NamedTuple):
    # For weights that must be put together from several files. It takes a folder, the names of its files, and the
    # user's `plan` and `replicas`. It returns None for a folder that this trainer did not write.
    read: Callable[[AnyPath, Sequence[str], ShardingPlan, str], Checkpoint | None] | None = None
    # For a restore: it takes opened weights, and adds the optimizer and other state that is in files beside them.
    add_state: Callable[[Checkpoint], Checkpoint] | None = None


# They are asked in this order.
TRAINERS = (
    Trainer(read=deepspeed.read),
    Trainer(read=megatron.read),
    Trainer(read=fsdp.read),
    Trainer(add_state=transformers.add_state),
    Trainer(add_state=accelerate.add_state),
    Trainer(read=paddlenlp.read, add_state=paddlenlp.add_state),
    Trainer(add_state=paddle_suites.add_state),
    Trainer(add_state=lightning.add_state),
)
READERS = tuple(trainer.read for trainer in TRAINERS if trainer.read)
STATE_READERS = tuple(trainer.add_state for trainer in TRAINERS if trainer.add_state)
