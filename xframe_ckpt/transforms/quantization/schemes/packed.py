"""compressed-tensors' integers, packed along the inputs into int32 words. Their zeros are packed along the outputs."""

import numpy as np

from xframe_ckpt.tensors import LAZY
from xframe_ckpt.tensors.packing import Packing
from xframe_ckpt.transforms.lazy_ops import constant, transposed
from xframe_ckpt.transforms.quantization.weight import (
    ALL,
    Form,
    Layer,
    MalformedError,
    Part,
    Weight,
    dequantized,
    integers,
)

_ZEROS, _GROUPS = "{key}_zero_point", "{key}_g_idx"


def read(layer: Layer) -> Weight | None:
    if layer.take("{key}_packed").dtype != "int32":
        return None
    words, stated_shape = layer.take("{key}_packed", ndim=2), layer.take("{key}_shape", (2,))
    outputs, inputs = map(int, stated_shape.numpy())
    widths = [bits for bits in layer.stated("num_bits") or range(1, 9) if bits in range(1, 9)]
    widths = list({bits for bits in widths if words.shape == (outputs, Packing(bits).words(inputs))})
    if len(widths) != 1:
        raise MalformedError(
            f"its packed values have the shape {list(words.shape)}, which does not fit a weight of {[outputs, inputs]}"
        )
    packing, stored = Packing(widths[0]), layer.take("{key}_scale")
    scales = stored if stored.ndim == 2 else LAZY.reshape(stored, (int(np.prod(stored.shape)), 1))
    groups = layer.take(_GROUPS, (inputs,)) if layer.has(_GROUPS) else None
    groups = LAZY.reshape(groups, (1, inputs)) if groups and -1 not in groups.numpy() else None
    block = (1 if scales.shape[0] > 1 else ALL), None if groups else layer.group_size(inputs, scales.shape[1])
    parts = {
        "{key}_packed": Part(packing.unpack(words, inputs), (1, 1), packing.pack),
        "{key}_scale": Part(scales, block, lambda t: LAZY.reshape(t, stored.shape) if t.shape == scales.shape else t),
    }
    if groups:
        parts[_GROUPS] = Part(groups, (ALL, 1), lambda tensor: LAZY.reshape(tensor, tensor.shape[1:]))
    zeros = None
    if layer.has(_ZEROS) or (layer.stated("num_bits") and not layer.stated("symmetric")):
        zeros = layer.take(_ZEROS, (packing.words(outputs), scales.shape[1]))
        zeros = transposed(packing.unpack(transposed(zeros), outputs))
        parts[_ZEROS] = Part(zeros, block, lambda tensor: transposed(packing.pack(transposed(tensor))))
    table = integers(0 if zeros else 1 << (packing.bits - 1))  # the codes and the zeros have the same offset
    values = dequantized(parts["{key}_packed"].tensor, table, scales, block, zeros, groups)
    derived = {"{key}_shape": lambda shape: constant(np.array(shape, stated_shape.dtype))}
    return Weight(f"compressed-tensors, {packing.bits} bits", values, parts, derived)


FORMS = (Form("{key}_packed", read, ("compressed-tensors",)),)
