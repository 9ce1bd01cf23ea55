"""The base of all lazy tensors: a shape, a dtype, and the steps that give the values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from xframe_ckpt.base import LocalFile
from xframe_ckpt.tensors import blocks, dtypes, executor, host, transfers
from xframe_ckpt.tensors.backend import Backend
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.device_queue import DeviceQueue
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.transfers import Transfer
from xframe_ckpt.tensors.tuning import TUNING


@dataclass(frozen=True, repr=False)
class LazyTensor:
    """A tensor of a `Checkpoint`. Its values are read, or computed, each time that they are asked for.

    Two of them compare equal if they come from the same bytes in the same way, as tied weights do. To compare values,
    use `xc.compare`.

    Attributes:
        shape: The shape, as a tuple.
        dtype: The dtype's name, such as `"bfloat16"`.
        nbytes: The size of the values in bytes.
    """

    shape: Shape
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)

    def numpy(self) -> Array:
        """Read the values into a new numpy array.

        Returns:
            The array. bfloat16 and float8 values have the dtypes of the `ml_dtypes` package.
        """
        return self.bits().view(dtypes.to_numpy(self.dtype))

    def to(self, framework: str, device: str | None = None) -> Any:
        """Read the values into a new tensor of a framework. They are not transposed for it.

        Args:
            framework: `"torch"`, `"paddle"` or `"numpy"`.
            device: A device such as `"cuda:0"`. By default it is the CPU.

        Returns:
            The tensor.
        """
        from xframe_ckpt.tensors.lookup import backend_named  # here, because that module imports this one

        return backend_named(framework).from_host(self.bits(), self.dtype, device and str(device))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<lazy {self.dtype} {list(self.shape)}>"

    def bits(self) -> Array:
        self.check()
        out = np.empty(self.shape, dtypes.storage_dtype(self.dtype))
        executor.fill(self, out)
        self.check()  # again, in case the file changed while it was read
        return out

    def nodes(self) -> Iterator[LazyTensor]:
        """This expression and everything under it."""
        yield self
        for child in self.inputs:
            yield from child.nodes()

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return ()

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest where the bytes come from: the cheap order to read in."""
        return self.inputs[0].order if self.inputs else tuple(range(self.ndim))

    def check(self) -> None:
        """Raise now whatever reading would raise later."""
        for child in self.inputs:
            child.check()

    def computed_as(self, dtype: str) -> LazyTensor | None:
        """This float32 expression computed straight into float16 or bfloat16, or None. The values equal a cast's."""
        return None

    def unrounded(self) -> LazyTensor | None:
        """If this is a sum that was rounded to a narrow dtype, the same values before that, in float32."""
        return None

    def file_extent(self) -> tuple[LocalFile, int] | None:
        """The file and offset at which the values already lie in C order, if they do."""
        return None

    def queues(self) -> list[DeviceQueue]:
        """One for each live input that is on an accelerator."""
        return [queue for child in self.inputs for queue in child.queues()]

    def lower(self, box: Box, transfer: Transfer) -> int:
        """Add the reads and steps that give `box`, which is not empty. Returns the place of the last."""
        raise NotImplementedError(f"{type(self).__name__} cannot be lowered")

    # The methods below are for a tensor that a transfer reads: a leaf, or an expression that only the host can compute.

    def read(self, box: Box, out: Array) -> int:
        """Write the bits of `box` into `out`, which may have any strides. Returns how many values were too large."""
        lowered = transfers.lower(self, box, TUNING.band_bytes)
        return sum(host.run(transfer, blocks.part_of(out, box, transfer.box)) for transfer in lowered)

    def read_small(self) -> tuple[bytes | bytearray, int]:
        """All the bits in C order, and how many values were too large."""
        out = np.empty(self.shape, dtypes.storage_dtype(self.dtype))
        overflows = self.read(blocks.whole(self.shape), out)
        return out.tobytes(), overflows

    def in_host_memory(self, box: Box) -> Array | None:
        """A view of the bits, if they need no reading."""
        return None

    def is_on(self, backend: Backend, device: str) -> bool:
        """Whether `part_on` can give it to that backend without a trip through the host."""
        return False

    def part_on(self, backend: Backend, box: Box) -> Any:
        raise NotImplementedError
