"""The folders that trainers write. Each opens as its model's weights, and gives the rest of its state to a restore."""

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

# Each takes a folder and its files' names, and gives a checkpoint, or None if the folder is another's.
READERS = (deepspeed.read, megatron.read, fsdp.read)

# Each takes weights that have been opened as any others, and adds the state that its trainer keeps beside them.
SIDE_FILES = (transformers.beside, accelerate.beside, paddlenlp.beside, paddle_suites.beside, lightning.beside)
