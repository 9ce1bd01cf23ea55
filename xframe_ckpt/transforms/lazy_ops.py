"""Small operations on lazy tensors that several transforms need."""

import numpy as np

from xframe_ckpt.checkpoint.axes import swapped
from xframe_ckpt.tensors import LAZY, Array, LazyTensor
from xframe_ckpt.tensors.executor import stream


def transposed(tensor: LazyTensor) -> LazyTensor:
    """With its last two axes swapped."""
    return LAZY.permute(tensor, swapped(tuple(range(tensor.ndim))))


def constant(values: Array) -> LazyTensor:
    return LAZY.from_host(values, values.dtype.name)


def is_all_zeros(tensor: LazyTensor) -> bool:
    """Reads only as far as the first value that is not zero."""
    return not any(bits.view(np.float32).any() for (bits,) in stream(LAZY.cast(tensor, "float32")))
