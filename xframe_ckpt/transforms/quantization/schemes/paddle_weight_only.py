"""Paddle's weight_quantize: int8 or int4 codes, in the order in which one generation of GPUs reads them.

No file says which generation. But each channel's largest code is the largest possible one, and that is true only when
the codes are read in the right order.
"""

from functools import partial

import numpy as np

from xframe_ckpt.checkpoint import IN_OUT
from xframe_ckpt.tensors import LAZY, Array, LazyTensor
from xframe_ckpt.tensors.kernels import field_places
from xframe_ckpt.tensors.packing import Packing
from xframe_ckpt.transforms.lazy_ops import transposed
from xframe_ckpt.transforms.quantization.weight import (
    Form,
    Layer,
    MalformedError,
    Part,
    UnsupportedError,
    Weight,
    bytes_as,
    dequantized,
    integers,
)

_ORDERS = ("sm75 and later", "sm70", "llm.int8")
_SAMPLED_CHANNELS = 256


def read(layer: Layer) -> Weight:
    stored, scales = layer.take("{layer}quant_weight", ndim=2), layer.take("{key}_scale")
    outputs, inputs = scales.shape[-1] if scales.ndim else 0, stored.shape[1]
    if stored.dtype != "int8" or layer.settings.get("apply_hadamard"):
        raise UnsupportedError("it is not plain weight_only_int8 or weight_only_int4")
    if outputs not in (stored.shape[0], 2 * stored.shape[0]) or scales.ndim > 2:
        raise MalformedError(f"its quant_weight and weight_scale do not fit together: they are {stored} and {scales}")
    bits, is_flat = 8 * stored.shape[0] // outputs, scales.ndim == 1
    scales = LAZY.reshape(scales, (outputs, 1)) if is_flat else transposed(scales)
    block = 1, layer.group_size(inputs, scales.shape[1])
    orders = [order for order in _ORDERS if _can_hold(order, bits, outputs, inputs)]
    readings = {order: _codes(LAZY.view(stored, "uint8"), order, bits, outputs) for order in orders}
    if arch := layer.settings.get("arch"):
        fitting = [order for order in readings if order == _ORDERS[arch == 70]]
    else:
        fitting = [
            order for order, codes in readings.items() if _reaches_limit(codes, _table(order, bits), bits, block[1])
        ]
    if len(fitting) != 1:
        raise UnsupportedError(
            'its values are ordered for one generation of GPUs, and do not show which. Put "arch", such as 70 or 80, '
            "in its quantization_config"
        )
    (order,) = fitting
    parts = {
        "{layer}quant_weight": Part(readings[order], (1, 1), partial(_store, order, bits)),
        "{key}_scale": Part(scales, block, (lambda t: LAZY.reshape(t, t.shape[:1])) if is_flat else transposed),
    }
    values = dequantized(readings[order], _table(order, bits), scales, block)
    return Weight(f"Paddle weight-only int{bits} ({order})", values, parts, axes=IN_OUT)


def _table(order: str, bits: int) -> LazyTensor:
    return bytes_as("int8") if order == "llm.int8" else integers(1 << (bits - 1))


def _can_hold(order: str, bits: int, outputs: int, inputs: int) -> bool:
    if order == "llm.int8":
        return bits == 8
    return outputs % (32 // bits) == 0 if order == "sm70" else outputs % (16 // bits) == inputs % 64 == 0


def _places(order: str, bits: int, outputs: int, inputs: int) -> Array:
    """Where a stored row has each code: of one input for sm70, and otherwise of the outputs that it interleaves."""
    count = outputs if order == "sm70" else 16 // bits * inputs
    in_word = field_places(count, "evens first") if bits == 4 else np.arange(count).reshape(-1, 2, 2).swapaxes(1, 2)
    if order == "sm70":
        return in_word.reshape(-1)
    run, each = np.arange(128 // bits), 32 // bits
    held = 8 * (run % each // 2) + run % 2 + 2 * (run // each)  # the input at each place in a run
    by_output = in_word.reshape(inputs // 64, -1, 64).swapaxes(0, 1).reshape(-1, len(run))
    return np.asarray(by_output[:, np.argsort(held)].reshape(-1))


def _codes(stored: LazyTensor, order: str, bits: int, outputs: int) -> LazyTensor:
    if order == "llm.int8":
        return stored
    inputs = stored.shape[1]
    places = _places(order, bits, outputs, inputs)
    rows = LAZY.reshape(stored, (outputs * inputs // len(places), len(places) * bits // 8))
    rows = LAZY.take(Packing(4, "uint8").unpack(rows, len(places)) if bits == 4 else rows, places.tolist(), 1)
    return transposed(rows) if order == "sm70" else LAZY.reshape(rows, (outputs, inputs))


def _store(order: str, bits: int, codes: LazyTensor) -> LazyTensor:
    if codes.ndim != 2 or not _can_hold(order, bits, *codes.shape):
        raise UnsupportedError(f"it cannot have the shape {list(codes.shape)}")
    (outputs, inputs), rows = codes.shape, codes
    if order != "llm.int8":
        places = _places(order, bits, outputs, inputs)
        rows = transposed(codes) if order == "sm70" else LAZY.reshape(codes, (outputs * bits // 16, len(places)))
        rows = LAZY.take(rows, np.argsort(places).tolist(), 1)
    rows = Packing(4, "uint8").pack(rows) if bits == 4 else rows
    return LAZY.view(LAZY.reshape(rows, (outputs * bits // 8, inputs)), "int8")


def _reaches_limit(codes: LazyTensor, table: LazyTensor, bits: int, group: int) -> bool:
    """Whether each group of the first channels has the largest code. A channel of zeros has none."""
    sample = LAZY.take(codes, range(min(_SAMPLED_CHANNELS, codes.shape[0])), 0).numpy()
    sizes = np.abs(table.numpy()).astype(np.uint8)[sample]
    largest = np.maximum.reduceat(sizes, range(0, codes.shape[1], group or codes.shape[1]), 1)
    return bool(np.isin(largest, (0, (1 << (bits - 1)) - 1)).all())


FORMS = (Form("{layer}quant_weight", read, ()),)
