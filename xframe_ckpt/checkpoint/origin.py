"""What kind of source a checkpoint came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Format(Enum):
    MEMORY = "memory"
    SAFETENSORS = "safetensors"
    NPY = "npy"
    NPZ = "npz"
    PICKLE = "pickle"
    PDPARAMS = "pdparams"
    PADDLE_INFERENCE = "Paddle inference"
    PADDLE_DISTRIBUTED = "paddle distributed"
    TORCH = "torch"
    TORCH_LEGACY = "torch (legacy)"
    TORCHSCRIPT = "TorchScript"
    TORCH_DISTRIBUTED = "torch distributed"


@dataclass(frozen=True)
class Origin:
    format: Format | str = Format.MEMORY  # a name is enough for a format that no code treats specially
    ranks: str | None = None  # for a folder with one file for each rank, the naming that it follows
    is_diff: bool = False  # its file names say that it is an additive diff
    has_record: bool = False  # xframe_ckpt wrote it
    adapter_config: Mapping[str, Any] | None = None  # a LoRA's: peft's if the layout is torch's, or else PaddleNLP's
    adapter_beside: str | None = None  # the path of a LoRA's weights, in a folder that was read as a whole model
    trainer: str | None = None  # the trainer that wrote the folder, such as "DeepSpeed"
    # What that folder holds besides the weights, by name. Each is read only for a restore.
    training_state: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    unpaired: Sequence[str] = ()  # the names there that are only numbered, and so do not say which model they go with
    unnamed_layers: Sequence[Mapping[str, str]] = ()  # of an export with generated keys: each one's keys, by their use

    def __str__(self) -> str:
        name = self.format if isinstance(self.format, str) else self.format.value
        return self.trainer or (f"{self.ranks} ranks" if self.ranks else name)
