"""Expert parallelism, as TensorRT-LLM does it.

Each layer's experts form ep_size consecutive groups, and rank r holds group r % ep_size. Ranks with the same group
split each of its matrices among them.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from xframe_ckpt.base import MismatchError
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.axes import EXPERT
from xframe_ckpt.checkpoint.companions import bias_key

_NUMBERED = re.compile(r"(?P<layer>.*(?<![^./])experts\.(expert_)?)(?P<number>\d{1,9})\.")


class Routed(NamedTuple):
    """A tensor of a layer's routed experts: a stack along `axis`, or else one expert's."""

    total: int  # of the layer's experts
    axis: int | None = None
    number: int = 0


def routed(checkpoint: Checkpoint) -> dict[str, Routed]:
    numbered = {key: found for key in checkpoint if (found := _NUMBERED.match(key))}
    totals: dict[str, int] = {}
    for found in numbered.values():
        totals[found["layer"]] = max(totals.get(found["layer"], 0), int(found["number"]) + 1)
    tensors = {key: Routed(totals[found["layer"]], None, int(found["number"])) for key, found in numbered.items()}
    for key, entry in checkpoint.entries.items():
        if entry.axes and EXPERT in entry.axes and len(entry.shape) == 3 and "shared" not in key:
            total = entry.shape[axis := entry.axes.index(EXPERT)]
            tensors[key] = Routed(total, axis)
            if (bias := checkpoint.get(bias_key(key))) is not None and bias.ndim == 2:
                tensors[bias_key(key)] = Routed(total, 0)
    return tensors


def check_can_share(tensors: Mapping[str, Routed], label: str, tp_size: int, ep_size: int) -> None:
    if tp_size % ep_size:
        raise MismatchError(f"ep_size is {ep_size}, but must divide the number of ranks, {tp_size}.")
    if not tensors:
        raise MismatchError(
            f"ep_size is {ep_size}, but {label} has no experts that xframe_ckpt recognizes. Leave out ep_size."
        )
    for key, tensor in tensors.items():
        if tensor.total % ep_size:
            raise MismatchError(
                f"The {tensor.total} experts at {key!r} do not divide into {ep_size} equal groups. Choose an ep_size "
                f"that divides {tensor.total}."
            )
