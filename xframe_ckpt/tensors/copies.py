"""Tensors that ought to be copies of each other: tied weights, replicas, repeated KV heads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xframe_ckpt.base import Fix, MismatchError
from xframe_ckpt.tensors import measures
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lookup import as_lazy
from xframe_ckpt.tensors.moves import Transparent
from xframe_ckpt.tensors.transfers import Transfer


@dataclass(frozen=True, repr=False)
class _Identical(Transparent):
    """The first copy. The others are compared with it when it is checked, so that planning reads nothing."""

    copies: tuple[tuple[str, LazyTensor], ...]
    fixes: tuple[Fix, ...] = field(compare=False)

    @cached_property
    def _fault(self) -> str | None:
        return _disagreement(dict(self.copies))

    def check(self) -> None:
        for _, copy in self.copies:
            copy.check()
        if self._fault:
            raise MismatchError(self._fault, *self.fixes)

    def lower(self, box: Box, transfer: Transfer) -> int:
        if self._fault:
            self.check()
        return self.source.lower(box, transfer)


def _disagreement(copies: Mapping[str, LazyTensor]) -> str | None:
    (first_name, first), *others = copies.items()
    for name, other in others:
        if (other.shape, other.dtype) != (first.shape, first.dtype):
            kinds = " and ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in (first, other))
            return f"{first_name} and {name} should be the same, but are {kinds}."
        if not measures.same_bits(first, other):
            largest = measures.gap(first, other).largest
            return f"{first_name} and {name} should be the same, but differ by up to {largest:.3g}."
    return None


def require_identical(copies: Mapping[str, Any], *fixes: Fix) -> Any:
    """The first of some named copies, provided that all have the same bits."""
    lazy = {name: as_lazy(copy) for name, copy in copies.items()}
    first, source = next(iter(copies.values())), next(iter(lazy.values()))
    if all(copy == source for copy in lazy.values()):
        return first
    checked = _Identical(source.shape, source.dtype, source, tuple(lazy.items()), fixes)
    if first is source:
        return checked
    checked.check()
    return first
