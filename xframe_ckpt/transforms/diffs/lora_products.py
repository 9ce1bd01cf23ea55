"""What a LoRA adds to one layer, scale * B @ A, as lazy tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xframe_ckpt.base import DiffError, SourceError
from xframe_ckpt.checkpoint import IN_OUT, OUT_IN, Entry
from xframe_ckpt.checkpoint.companions import bias_key
from xframe_ckpt.tensors import LAZY, Box, LazyTensor
from xframe_ckpt.tensors.transfers import Transfer
from xframe_ckpt.transforms.diffs.lora_config import for_module


@dataclass(frozen=True, repr=False)
class _LowRank(LazyTensor):
    left: LazyTensor
    right: LazyTensor
    scale: float

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return self.left, self.right

    @property
    def order(self) -> tuple[int, ...]:
        return 0, 1

    def lower(self, box: Box, transfer: Transfer) -> int:
        if transfer.on_device:  # whose matrix product may be less exact than float32
            return transfer.read(self, box)
        inner = range(self.left.shape[1])
        factors = self.left.lower((box[0], inner), transfer), self.right.lower((inner, box[1]), transfer)
        return transfer.step("product", factors, self.scale)


def _product(left: LazyTensor, right: LazyTensor, scale: float) -> LazyTensor:
    left, right = (LAZY.cast(LAZY.reshape(t, (t.shape[0], math.prod(t.shape[1:]))), "float32") for t in (left, right))
    return _LowRank((left.shape[0], right.shape[1]), "float32", left, right, scale)


def deltas(
    key: str, module: str, tensors: Mapping[str, LazyTensor], weight: Entry, config: Mapping[str, Any]
) -> dict[str, LazyTensor]:
    is_embedding = "embedding_A" in tensors
    a, b = (tensors.get(f"embedding_{part}" if is_embedding else f"{part}.weight") for part in "AB")
    if a is None or b is None or min(a.ndim, b.ndim) < 2 or tensors.get("B.bias", b).shape[:1] != b.shape[:1]:
        raise SourceError(f"It lacks a usable lora_A or lora_B for {module!r}.")
    rank = for_module(config, "r", "rank_pattern", module)
    if a.ndim > 2 and a.shape[0] == rank != b.shape[1]:
        raise DiffError(f"{module!r} is a grouped convolution, whose LoRA cannot be merged. Keep it as an adapter.")
    if not a.shape[0] == b.shape[1] == math.prod(b.shape[1:]) == rank > 0:
        raise SourceError(f"{module!r} has rank {a.shape[0]}, but its config says {rank}.")
    alpha = for_module(config, "lora_alpha", "alpha_pattern", module)
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    delta = _product(b, a, scale)
    if a.ndim > 2 and math.prod(delta.shape) == math.prod(weight.shape):  # a convolution
        delta = LAZY.reshape(delta, weight.shape)
    elif is_embedding or _is_in_out(weight, delta, config):
        delta = LAZY.permute(delta, (1, 0))
    if "B.bias" not in tensors:
        return {key: delta}
    bias = LAZY.reshape(tensors["B.bias"], (1, b.shape[0]))
    scaled = _product(LAZY.from_host(np.ones((1, 1), np.float32), "float32"), bias, scale)
    return {key: delta, bias_key(key): LAZY.reshape(scaled, (b.shape[0],))}


def _is_in_out(weight: Entry, delta: LazyTensor, config: Mapping[str, Any]) -> bool:
    """peft corrects the config's fan_in_fan_out layer by layer, so that is the weakest evidence."""
    if weight.axes in (IN_OUT, OUT_IN):
        return weight.axes == IN_OUT
    return bool(config.get("fan_in_fan_out")) if delta.shape == delta.shape[::-1] else weight.shape != delta.shape
