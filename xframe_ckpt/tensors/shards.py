"""Cutting a tensor into equal shards, and joining them again."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from xframe_ckpt.base import MismatchError
from xframe_ckpt.tensors.dtypes import Shape
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.leaves import Constant
from xframe_ckpt.tensors.lookup import backend_of

Tensor = TypeVar("Tensor")


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise MismatchError(f"{name} is {value!r}, but must be a whole number{bound}.")
    return operator.index(value)


def axis_of(dim: int, shape: Shape) -> int:
    if not -len(shape) <= whole_number("dim", dim) < len(shape):
        raise MismatchError(f"dim is {dim}, but a tensor of shape {list(shape)} has no such axis.")
    return dim % len(shape)


def check_rank(tp_size: Any, tp_rank: Any) -> tuple[int, int]:
    if tp_size is None or tp_rank is None:
        raise MismatchError("tp_size and tp_rank go together. Give both the number of ranks and this one's number.")
    if whole_number("tp_size", tp_size, 1) <= whole_number("tp_rank", tp_rank, 0):
        raise MismatchError(f"tp_rank is {tp_rank}, but {tp_size} ranks are numbered 0 to {tp_size - 1}.")
    return int(tp_size), int(tp_rank)


def share(size: int, parts: int, index: int) -> range:
    """Part `index` of `size` things in `parts` equal parts."""
    if size % parts:
        raise MismatchError(f"A size of {size} does not divide into {parts} equal parts.")
    return range(size // parts * index, size // parts * (index + 1))


def split(tensor: Tensor, tp_size: int, tp_rank: int, dim: int = 0) -> Tensor:
    """Return one rank's shard of a tensor.

    Args:
        tensor: A numpy, torch or Paddle tensor, or one from a `Checkpoint`.
        tp_size: The number of ranks. It must divide the size of the axis.
        tp_rank: The rank whose shard to return, from 0 to `tp_size - 1`.
        dim: The axis to split. A negative number counts from the end.

    Returns:
        A contiguous, detached copy, with the type, dtype and device of `tensor`.

    Raises:
        MismatchError: The axis does not divide evenly, or there is no such rank or axis.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> xc.split(np.arange(6), tp_size=3, tp_rank=1)
        array([2, 3])
    """
    backend = backend_of(tensor)
    check_rank(tp_size, tp_rank)
    shape = backend.shape(tensor)
    axis = axis_of(dim, shape)
    if shape[axis] % tp_size:
        raise MismatchError(
            f"Axis {axis} of shape {list(shape)} has size {shape[axis]}, so {tp_size} ranks cannot share it equally."
        )
    shard: Tensor = backend.copy(backend.take(tensor, share(shape[axis], tp_size, tp_rank), axis))
    return shard


def joined(tensors: Sequence[Any], dim: int) -> Any:
    """`concat`, with errors that say what does not fit."""
    backend = backend_of(tensors[0])
    axis = axis_of(dim, backend.shape(tensors[0]))

    def kind(tensor: Any) -> tuple[object, ...]:
        own = backend_of(tensor)
        shape = own.shape(tensor)
        return own.name, own.device(tensor), own.dtype(tensor), len(shape), shape[:axis], shape[axis + 1 :]

    def described(tensor: Any) -> str:
        return "{} {} {} ".format(*kind(tensor)) + str(list(backend_of(tensor).shape(tensor)))

    for index, tensor in enumerate(tensors):
        if kind(tensor) != kind(tensors[0]):
            raise MismatchError(
                f"Cannot join along axis {axis}: part 0 is {described(tensors[0])}, "
                f"and part {index} is {described(tensor)}."
            )
    return backend.concat(tensors, axis)


def merge(shards: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate the ranks' shards into one tensor. This is the inverse of `xc.split`.

    Args:
        shards: A list of the shards in rank order. They must have the same framework, dtype and device.
        dim: The axis to join along. A negative number counts from the end.

    Returns:
        A new tensor, with the type, dtype and device of the shards.

    Raises:
        MismatchError: There are no shards, or they do not fit together.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> xc.merge([np.array([0, 1]), np.array([2, 3])])
        array([0, 1, 2, 3])
    """
    shards = list(shards)
    if not shards:
        raise MismatchError("There are no shards to merge.")
    merged: Tensor = joined(shards, dim) if len(shards) > 1 else split(shards[0], 1, 0, dim)
    return merged


def zero_extended(tensor: LazyTensor, axis: int, size: int) -> LazyTensor:
    if size == tensor.shape[axis]:
        return tensor
    shape = (*tensor.shape[:axis], size - tensor.shape[axis], *tensor.shape[axis + 1 :])
    return LAZY.concat([tensor, Constant(shape, tensor.dtype)], axis)
