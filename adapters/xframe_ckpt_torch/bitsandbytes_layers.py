"""bitsandbytes' layers put their scales in the state dict, but do not always take them from one."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def undo_cpu_packing(model: nn.Module) -> None:
    """On CPUs with AVX512-BF16, a forward pass rearranges 4-bit weights in place, and a state dict puts them back."""
    for layer in model.modules() if "bitsandbytes" in sys.modules else ():
        if getattr(getattr(layer._parameters.get("weight"), "quant_state", None), "packing_format_for_cpu", False):
            layer.state_dict()
            scales = layer.weight.quant_state
            if scales.absmax.ndim == 2:  # bitsandbytes 0.50 leaves these transposed, and in bfloat16
                scales.absmax = scales.absmax.T.flatten().float()


@contextmanager
def taking_scales(model: nn.Module, state: Any) -> Iterator[Any]:
    """Gives `state` without the scales that those layers would ignore, and sets the scales if the block succeeds."""
    rest, made, moved = copy.copy(state), [], []  # a copy keeps the layers' versions
    for name, layer in model.named_modules():
        weight, start = layer._parameters.get("weight"), f"{name}.weight.".lstrip(".")
        if (old := getattr(weight, "quant_state", None)) is not None:
            if parts := {key.removeprefix(start): rest.pop(key) for key in state if key.startswith(start)}:
                made.append((layer, type(old).from_dict(parts, weight.device)))
        elif getattr(weight, "SCB", False) is None:
            # The first forward pass moves the scales to `layer.state`, where the loader does not look.
            weight.SCB = layer.state.SCB
            moved.append(weight)
    try:
        yield rest
    finally:
        for weight in moved:
            weight.SCB = None
    for layer, scales in made:
        layer.weight.quant_state = layer.quant_state = scales
