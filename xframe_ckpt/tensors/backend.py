"""The protocol that every operation is written against."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from xframe_ckpt.tensors.blocks import Box, whole
from xframe_ckpt.tensors.dtypes import Array, Shape, storage_dtype


class Memory(NamedTuple):
    """Where a tensor's elements lie. Tensors of one shape and dtype with equal `Memory` are tied."""

    device: str
    address: int
    strides: Shape  # in bytes

    def bounds(self, shape: Shape, itemsize: int) -> tuple[int, int]:
        reaches = [(size - 1) * stride for size, stride in zip(shape, self.strides)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, self.address + sum(reach for reach in reaches if reach > 0) + itemsize


@runtime_checkable
class Backend(Protocol):
    """The protocol of tensor operations that xframe_ckpt needs from a framework.

    Only the author of an adapter for another framework needs it. It is provisional: a later release may add methods.

    Dtypes are names such as `"bfloat16"`, devices are names such as `"cpu"` or `"cuda:0"`, and axes are never negative.
    A result is detached from autograd, is on its input's device, and may be a view of that input.

    Attributes:
        name: The framework's name, such as `"torch"`.
    """

    name: str

    def owns(self, value: object) -> bool:
        """Whether `value` is one of this backend's tensors."""

    def shape(self, tensor: Any) -> Shape:
        """The size of each axis."""

    def dtype(self, tensor: Any) -> str:
        """The name of the tensor's dtype."""

    def device(self, tensor: Any) -> str:
        """The name of the tensor's device."""

    def memory(self, tensor: Any) -> Memory | None:
        """The tensor's device, address and strides, or None if it is empty, lazy or uninitialised."""

    def permute(self, tensor: Any, axes: Sequence[int]) -> Any:
        """The tensor with its axes in the order `axes`."""

    def reshape(self, tensor: Any, shape: Shape) -> Any:
        """The same elements, in C order, in another shape."""

    def take(self, tensor: Any, indices: Sequence[int], axis: int) -> Any:
        """The slices at `indices` along `axis`. A `range` is the fast case."""

    def concat(self, tensors: Sequence[Any], axis: int) -> Any:
        """The tensors joined along `axis`."""

    def cast(self, tensor: Any, dtype: str) -> Any:
        """Convert the values, rounding to nearest even."""

    def view(self, tensor: Any, dtype: str) -> Any:
        """The same bits as another dtype of the same width."""

    def add(self, a: Any, b: Any) -> Any:
        """The sum in `a`'s dtype. Floats are added in at least float32 and rounded once."""

    def subtract(self, a: Any, b: Any) -> Any:
        """`a - b`, computed and rounded as in `add`."""

    def xor(self, a: Any, b: Any) -> Any:
        """The XOR of the bits of two tensors of one dtype, as that dtype."""

    def copy(self, tensor: Any) -> Any:
        """A contiguous copy that owns only its own bytes."""

    def copy_into(self, destination: Any, source: Any) -> None:
        """Overwrite `destination` in place with a tensor of its shape and dtype."""

    def to_host(self, tensor: Any) -> Array:
        """The bits as a numpy array, with bfloat16 and float8 as integers. It may be a view, so do not write to it."""

    def from_host(self, bits: Array, dtype: str, device: str | None = None) -> Any:
        """The inverse of `to_host`. May keep `bits` as its memory."""

    def from_blocks(self, shape: Shape, dtype: str, device: str, fill: Callable[[Box, Array], None]) -> Any:
        """A new tensor, whose bits `fill(box, out)` supplies in blocks of the backend's choosing."""

    def host_view(self, tensor: Any) -> Array | None:
        """Like `to_host`, but a writable view of the tensor's own memory, or None if there can be none."""


@runtime_checkable
class TakesDLPack(Protocol):
    """An optional addition to `Backend`."""

    def from_dlpack(self, tensor: Any) -> Any:
        """Another framework's tensor as one of this backend's, on the same device and without a copy."""


def from_one_block(backend: Backend, shape: Shape, dtype: str, device: str, fill: Callable[[Box, Array], None]) -> Any:
    """`from_blocks` for a backend that has nothing to gain from smaller ones."""
    bits = np.empty(shape, storage_dtype(dtype))
    if bits.size:
        fill(whole(shape), bits)
    return backend.from_host(bits, dtype, device)
