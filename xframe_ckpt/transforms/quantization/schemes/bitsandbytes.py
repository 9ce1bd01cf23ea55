"""bitsandbytes: NF4 and FP4, whose blocks run through the flattened matrix, and int8."""

import json
import math
from typing import Any

import numpy as np

from xframe_ckpt.checkpoint import OUT_IN
from xframe_ckpt.tensors import LAZY, LazyTensor, Shape, dtypes
from xframe_ckpt.tensors.dequantized import Scaled
from xframe_ckpt.tensors.packing import Packing
from xframe_ckpt.transforms.lazy_ops import constant
from xframe_ckpt.transforms.quantization.weight import (
    ALL,
    Form,
    Layer,
    MalformedError,
    Part,
    UnsupportedError,
    Weight,
    as_float32,
    bytes_as,
    dequantized,
    scalar,
)

_STATE, _TABLE = "{key}.quant_state.bitsandbytes__", "{key}.quant_map"


def read_4_bits(layer: Layer) -> Weight | None:
    kind = next((kind for kind in ("nf4", "fp4") if layer.has(_STATE + kind)), None)
    if kind is None and not (layer.has("{key}.absmax") or (layer.settings and layer.take("{key}").dtype == "uint8")):
        return None
    state = _state(layer.take(_STATE + (kind or "nf4"), ndim=1))
    (outputs, inputs), size, stored = state["shape"], state["blocksize"], layer.take("{key}")
    packing, total = Packing(4, stored.dtype, "high first"), outputs * inputs
    layer.take("{key}", (packing.words(total), 1))
    if inputs % packing.period[0]:
        codes = LAZY.reshape(packing.unpack(LAZY.reshape(stored, (1, stored.shape[0])), total), (outputs, inputs))
    else:
        codes = packing.unpack(LAZY.reshape(stored, (outputs, packing.words(inputs))), inputs)
    step = math.gcd(inputs, size)  # less than a block, if blocks run on from one row to the next
    scales = LAZY.take(_scales(layer, state, -(-total // size)), _repeats(total // step, size // step), 0)
    scales, table = LAZY.reshape(scales, (outputs, inputs // step)), layer.take(_TABLE, (16,))

    def store_scales(tensor: LazyTensor) -> LazyTensor:
        return LAZY.reshape(tensor, (math.prod(tensor.shape),))

    def store_codes(tensor: LazyTensor) -> LazyTensor:
        if tensor.ndim != 2 or tensor.shape[1] % size or step != size:
            raise UnsupportedError(f"it needs a matrix whose rows are whole blocks of {size}")
        return LAZY.reshape(packing.pack(tensor), (packing.words(math.prod(tensor.shape)), 1))

    def store_state(shape: Shape) -> LazyTensor:
        plain = {name: value for name, value in state.items() if not name.startswith("nested_")}
        return constant(np.frombuffer(json.dumps({**plain, "shape": shape}).encode(), np.uint8))

    parts = {
        "{key}": Part(codes, (1, 1), store_codes),
        "{key}.absmax": Part(scales, (1, step), store_scales),
        _TABLE: Part(LAZY.reshape(table, (1, 16)), (ALL, None), store_scales),
    }
    values = dequantized(codes, constant(np.tile(as_float32(table).numpy(), 16)), scales, (1, step))
    after_moves = {"bnb_4bit_use_double_quant": False} if "nested_offset" in state else {}
    label = f"bitsandbytes {str(kind).upper()}"
    return Weight(label, values, parts, {f"{_STATE}{kind}": store_state}, OUT_IN, after_moves=after_moves)


def _repeats(count: int, times: int) -> range | list[int]:
    return range(count) if times == 1 else [index // times for index in range(count)]


def _state(stored: LazyTensor) -> dict[str, Any]:
    try:
        state = json.loads(stored.numpy().tobytes())
        numbers = [*state["shape"], state["blocksize"], state.get("nested_blocksize", 1)]
        float(state.get("nested_offset", 0))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise MalformedError("its quant_state is not the JSON that bitsandbytes writes") from None
    if len(numbers) != 4 or not all(type(number) is int and 0 < number < 1 << 40 for number in numbers):
        raise UnsupportedError(f"its quant_state has the shape {state['shape']} and blocks of {state['blocksize']}")
    return dict(state)


def _scales(layer: Layer, state: dict[str, Any], count: int) -> LazyTensor:
    """With double quantization, the scales are codes too."""
    absmax = layer.take("{key}.absmax", (count,))
    if absmax.dtype != "uint8":
        return absmax
    if not {"nested_offset", "nested_blocksize"} <= state.keys():
        raise MalformedError("its absmax is quantized, and its quant_state does not say how")
    table, scales = layer.take("{key}.nested_quant_map", (256,)), layer.take("{key}.nested_absmax", ndim=1)
    offset = constant(np.broadcast_to(np.float32(state["nested_offset"]), (count,)))
    return LAZY.add(dequantized(absmax, as_float32(table), scales, (state["nested_blocksize"],)), offset)


def read_8_bits(layer: Layer) -> Weight | None:
    if layer.take("{key}").dtype != "int8" or not (layer.has("{layer}SCB") or layer.settings):
        return None
    codes = layer.take("{key}", ndim=2)
    largest = LAZY.reshape(layer.take("{layer}SCB", codes.shape[:1]), (codes.shape[0], 1))
    parts = {
        "{key}": Part(codes, (1, 1)),
        "{layer}SCB": Part(largest, (1, ALL), lambda t: LAZY.reshape(t, t.shape[:1])),
    }
    if layer.has("{key}_format"):
        parts["{key}_format"] = scalar(layer, "{key}_format")
        if dtypes.kind(parts["{key}_format"].tensor.dtype) != "integer" or parts["{key}_format"].tensor.numpy().any():
            raise UnsupportedError(
                "its weight_format says that its values are reordered for an old GPU, which is not supported"
            )
    scales = Scaled(largest.shape, "float32", as_float32(largest), constant(np.full((1, 1), 127, np.float32)), "divide")
    values = dequantized(LAZY.view(codes, "uint8"), bytes_as("int8"), scales, (1, ALL))
    return Weight("bitsandbytes int8", values, parts, axes=OUT_IN)


FORMS = (Form("{key}", read_4_bits, ("bitsandbytes",)), Form("{key}", read_8_bits, ("bitsandbytes",)))
