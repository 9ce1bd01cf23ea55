"""A torch tensor that stands for a lazy one, so that a library's code can join and cut tensors without reading them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from xframe_ckpt.adapter import EXPERT, LAZY, CheckpointError, Constant, LazyTensor

Names = tuple[str | None, ...]  # of the axes, where they are known


class Deferred(torch.Tensor):  # type: ignore[misc]
    lazy: LazyTensor
    axes: Names

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, lazy: LazyTensor, axes: Sequence[str | None] | None = None) -> "Deferred":
        made: Deferred = torch.Tensor._make_wrapper_subclass(cls, lazy.shape, dtype=getattr(torch, lazy.dtype))
        made.lazy, made.axes = lazy, tuple(axes or [None] * lazy.ndim)
        return made

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := function.overloadpacket.__name__) not in _OPERATIONS:
            raise CheckpointError(
                f"The conversion uses the operation {name!r}, but xframe_ckpt can only run those that move values."
            )
        return _OPERATIONS[name](*args, **kwargs or {})


def _without(items: Sequence[Any], axis: int) -> tuple[Any, ...]:
    return (*items[:axis], *items[axis + 1 :])


def _cat(parts: Sequence[Deferred], dim: int = 0) -> Deferred:
    axis = dim % parts[0].ndim
    if len({(_without(part.lazy.shape, axis), part.lazy.dtype) for part in parts}) > 1:
        raise CheckpointError(f"They cannot be joined: {', '.join(sorted({repr(part.lazy) for part in parts}))}.")
    names = [set(column) - {None} for column in zip(*(part.axes for part in parts))]
    axes = [next(iter(each), None) for each in names] if max(map(len, names)) < 2 else None
    return Deferred(LAZY.concat([part.lazy for part in parts], axis), axes)


def _stack(parts: Sequence[Deferred], dim: int = 0) -> Deferred:
    first, axis = parts[0], dim % (parts[0].ndim + 1)
    if len(kinds := {repr(part.lazy) for part in parts}) > 1:
        raise CheckpointError(f"They cannot be stacked: {', '.join(sorted(kinds))}.")
    axes = (*first.axes[:axis], EXPERT, *first.axes[axis:]) if all(p.axes == first.axes for p in parts) else None
    return Deferred(LAZY.stack([part.lazy for part in parts], axis), axes)


def _slice(x: Deferred, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Deferred:
    return Deferred(LAZY.take(x.lazy, range(x.shape[dim])[start:end:step], dim % x.ndim), x.axes)


def _select(x: Deferred, dim: int, index: int) -> Deferred:
    return Deferred(LAZY.select(x.lazy, range(x.shape[dim])[index], dim % x.ndim), _without(x.axes, dim % x.ndim))


def _index(x: Deferred, indices: Sequence[Any]) -> Deferred:
    ((axis, rows),) = ((axis, rows) for axis, rows in enumerate(indices) if rows is not None)
    return Deferred(LAZY.take(x.lazy, [range(x.shape[axis])[row] for row in rows.tolist()], axis), x.axes)


def _split_with_sizes(x: Deferred, sizes: Sequence[int], dim: int = 0) -> list[Deferred]:
    if sum(sizes) != x.shape[dim]:
        raise CheckpointError(f"{x.lazy} cannot be cut into the sizes {list(sizes)}.")
    return [_slice(x, dim, sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes))]


def _permute(x: Deferred, dims: Sequence[int]) -> Deferred:
    return Deferred(LAZY.permute(x.lazy, [dim % x.ndim for dim in dims]), [x.axes[dim] for dim in dims])


def _transpose(x: Deferred, a: int, b: int) -> Deferred:
    dims = list(range(x.ndim))
    dims[a], dims[b] = dims[b], dims[a]
    return _permute(x, dims)


def _view(x: Deferred, shape: Sequence[int]) -> Deferred:
    """An axis keeps its name if it keeps its size and as many elements lie before it."""
    known = math.prod(size for size in shape if size != -1)
    shape = tuple(x.numel() // known if size == -1 else size for size in shape)
    names = {(math.prod(x.shape[:axis]), size): x.axes[axis] for axis, size in enumerate(x.shape)}
    axes = [names.get((math.prod(shape[:axis]), size)) for axis, size in enumerate(shape)]
    return Deferred(LAZY.reshape(x.lazy, shape), axes)


def _new_zeros(x: Deferred, shape: Sequence[int], **options: Any) -> Deferred:
    return Deferred(Constant(tuple(shape), x.lazy.dtype), x.axes if len(shape) == x.ndim else None)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    # The load casts to the model's dtype, and counts what overflows.
    **dict.fromkeys(("alias", "clone", "detach", "_to_copy"), lambda x, **options: Deferred(x.lazy, x.axes)),
    "cat": _cat,
    "stack": _stack,
    "slice": _slice,
    "select": _select,
    "index": _index,
    "split": lambda x, size, dim=0: [_slice(x, dim, at, at + size) for at in range(0, x.shape[dim], size)],
    "split_with_sizes": _split_with_sizes,
    "unbind": lambda x, dim=0: [_select(x, dim, index) for index in range(x.shape[dim])],
    "squeeze": lambda x, dim: _select(x, dim, 0) if x.shape[dim] == 1 else Deferred(x.lazy, x.axes),
    "unsqueeze": lambda x, dim: _stack([x], dim),
    "permute": _permute,
    "transpose": _transpose,
    "view": _view,
    "_unsafe_view": _view,
    "new_zeros": _new_zeros,
}
