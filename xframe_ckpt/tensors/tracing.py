"""Marking an expression's inputs, so that the same moves can be made with other tensors: a weight's moments."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from xframe_ckpt.base import MismatchError
from xframe_ckpt.tensors.arithmetic import Converted
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.leaves import Constant, LiveTensor
from xframe_ckpt.tensors.moves import Joined, Permuted, Reshaped, Taken, Transparent
from xframe_ckpt.tensors.sharded import Sharded


@dataclass(frozen=True, repr=False)
class Traced(Transparent):
    key: str = field(compare=False)

    @classmethod
    def of(cls, key: str, tensor: LazyTensor) -> "Traced":
        return cls(tensor.shape, tensor.dtype, tensor, key)


def origins(tensor: LazyTensor, is_origin: Callable[[LazyTensor], bool]) -> list[LazyTensor]:
    if is_origin(tensor):
        return [tensor]
    return list(dict.fromkeys(origin for child in tensor.inputs for origin in origins(child, is_origin)))


def is_only_cast(tensor: LazyTensor, is_origin: Callable[[LazyTensor], bool]) -> bool:
    return is_origin(tensor) or (
        isinstance(tensor, Converted | Transparent) and is_only_cast(tensor.inputs[0], is_origin)
    )


def retraced(tensor: LazyTensor, replacement: Callable[[LazyTensor], LazyTensor | None], dtype: str) -> LazyTensor:
    """The expression's moves, but not its casts, made on the `dtype` tensors that replace its origins."""
    if (new := replacement(tensor)) is not None:
        return new
    if isinstance(tensor, Permuted | Reshaped | Taken):
        return replace(tensor, dtype=dtype, source=retraced(tensor.source, replacement, dtype))
    if isinstance(tensor, Joined):
        return replace(tensor, dtype=dtype, parts=tuple(retraced(part, replacement, dtype) for part in tensor.parts))
    if isinstance(tensor, Converted | Transparent):
        return retraced(tensor.inputs[0], replacement, dtype)
    if isinstance(tensor, Constant | LiveTensor | Sharded):  # padding, or a part that was not loaded
        return Constant(tensor.shape, dtype)
    raise MismatchError(
        "Its weight is computed (by dequantizing, for example), so its optimizer state cannot be carried over."
    )
