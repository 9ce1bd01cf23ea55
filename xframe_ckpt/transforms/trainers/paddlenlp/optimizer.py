"""The optimizer state of PaddleNLP's and PaddleFormers' trainers, under the keys of the whole model's weights."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xframe_ckpt.base import LayoutError, SourceError
from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.optimizer_state import MASTER, PADDLE_SLOT, POWERS, by_key
from xframe_ckpt.tensors import LAZY, LazyTensor, Shape
from xframe_ckpt.transforms.lazy_ops import transposed
from xframe_ckpt.transforms.parallel import cutting
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.trainers.state import contents

Slots = dict[str, dict[str, LazyTensor]]
_AFTER_KEY = re.compile(rf"(?P<key>.+)[./]{PADDLE_SLOT}")
_AFTER_NAME = re.compile(
    r"(?:slice@)?(?P<name>.+?)(_fp32_master_\d+)?_(?P<slot>moment[12](_max)?|beta[12]_pow_acc|velocity)_\d+"
)


class RankFile(NamedTuple):
    path: AnyPath
    stage: str
    keys: Mapping[str, str]  # by the names that its process generated
    shapes: Mapping[str, Shape]  # of that process's weights


def from_keys(weights: Checkpoint, state: Checkpoint | None, masters: Checkpoint | None) -> Any:
    """The unified checkpoint and flex_checkpoint put a slot's name after its weight's key."""
    slots: Slots = {}
    for label, tensor in (state or {}).items():
        if not (found := _AFTER_KEY.fullmatch(label)):
            raise SourceError(
                f"The optimizer beside {weights.label} has {label!r}, which is not named after a weight and a state, "
                "as 'fc.weight/moment1_0' is."
            )
        slots.setdefault(found["key"], {})[found["slot"]] = tensor
    for label, tensor in (masters or {}).items():
        slots.setdefault(label.removesuffix(".w_0"), {})[MASTER] = tensor
    if unexpected := [key for key in slots if key not in weights]:
        raise SourceError(f"The optimizer has state for {unexpected[0]!r}, which {weights.label} lacks.")
    return by_key("paddle", _like_weights(slots, weights))


def _like_weights(slots: Slots, weights: Checkpoint) -> Slots:
    """With save_to_hf, Linear weights are saved in torch's layout, and their slots stay in Paddle's."""
    matrices = {key: t.shape for key, own in slots.items() for t in own.values() if t.ndim == weights[key].ndim == 2}
    to_transpose = {key for key, shape in matrices.items() if shape != weights[key].shape}
    if to_transpose or weights.layout == "torch":
        known = infer_roles(weights).entries
        for key in (key for key, shape in matrices.items() if shape[0] == shape[1]):
            if known[key].axes is None:
                raise LayoutError(
                    f"Cannot tell whether the square weight {key!r} of {weights.label} was saved transposed, so its "
                    "optimizer state cannot be matched to it. Leave the optimizer out of the parts."
                )
            to_transpose |= {key} if known[key].is_linear else set()
    return {
        key: {name: transposed(t) if key in to_transpose and t.ndim == 2 else t for name, t in own.items()}
        for key, own in slots.items()
    }


def from_ranks(weights: Checkpoint, by_tensor_rank: Sequence[Sequence[RankFile]]) -> Any:
    shares = list(map(_one_tensor_rank, by_tensor_rank))
    slots = {
        key: {name: _whole([share[key][name] for share in shares], key, weights) for name in own}
        for key, own in shares[0].items()
    }
    schedule = contents(by_tensor_rank[0][0].path).get("LR_Scheduler")
    return by_key("paddle", slots) | ({"LR_Scheduler": schedule} if schedule else {})


def _one_tensor_rank(files: Sequence[RankFile]) -> Slots:
    """Sharding V1 gives each parameter to one rank. V2 gives ranks consecutive pieces of it, flattened."""
    pieces: dict[tuple[str, str, str], list[LazyTensor]] = {}
    shapes: dict[str, Shape] = {}
    for file in files:
        saved, shapes = contents(file.path), shapes | dict(file.shapes)
        found = [(name.removeprefix("slice@"), MASTER, t) for name, t in saved.get("master_weights", {}).items()]
        for label, tensor in saved.items():
            if isinstance(tensor, LazyTensor):
                parts = _AFTER_NAME.fullmatch(label)
                found.append((parts["name"], parts["slot"], tensor) if parts else (label, "", tensor))
        for name, slot, tensor in found:
            if name not in file.keys:
                raise SourceError(f"{file.path} has state for {name!r}, and no file says which weight that is.")
            pieces.setdefault((file.keys[name], slot, file.stage), []).append(tensor)
    slots: Slots = {}
    for (key, slot, _), own in pieces.items():
        tensor, size = own[0], math.prod(shapes[key])
        if slot not in POWERS and tensor.shape != shapes[key]:
            if (flat := LAZY.concat(own, 0)).ndim != 1 or flat.shape[0] < size:
                raise SourceError(
                    f"The optimizer's shards do not add up to the size of {key!r}. Copy the optimizer files of all "
                    "the ranks."
                )
            tensor = LAZY.reshape(LAZY.take(flat, range(size), 0), shapes[key])
        slots.setdefault(key, {})[slot] = tensor
    return slots


def _whole(parts: Sequence[LazyTensor], key: str, weights: Checkpoint) -> LazyTensor:
    cut, shape = weights.entries[key].cut, weights[key].shape
    if cut is None or cut.axis is None or parts[0].shape in (shape, (1,), ()):
        return parts[0]
    return LAZY.take(cutting.whole(parts, cut), range(shape[cut.axis]), cut.axis)
