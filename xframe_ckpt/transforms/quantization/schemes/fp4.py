"""E2M1 codes, two to a byte: MXFP4, with a power of two for each 32, and NVFP4, with an FP8 scale for each 16."""

from functools import cache
from typing import Literal

import numpy as np

from xframe_ckpt.checkpoint import IN_OUT
from xframe_ckpt.tensors import LAZY, LazyTensor
from xframe_ckpt.tensors.dequantized import Scaled
from xframe_ckpt.tensors.packing import Packing
from xframe_ckpt.transforms.lazy_ops import constant
from xframe_ckpt.transforms.quantization.weight import (
    Form,
    Layer,
    MalformedError,
    Part,
    UnsupportedError,
    Weight,
    as_float32,
    dequantized,
    scalar,
)

_PACKING = Packing(4, "uint8")


@cache
def _table() -> LazyTensor:
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    return constant(np.tile(np.concatenate([sizes, -sizes]), 16))


def read_gpt_oss(layer: Layer) -> Weight:
    blocks = layer.take("{key}_blocks", ndim=4)
    scales, (experts, outputs, count, size) = layer.take("{key}_scales", blocks.shape[:3]), blocks.shape
    if (size, blocks.dtype, scales.dtype) != (16, "uint8", "uint8"):
        raise MalformedError(f"its blocks and scales are {blocks} and {scales}, which is not MXFP4's form")

    def store(codes: LazyTensor) -> LazyTensor:
        if codes.shape[-1] % 32:
            raise UnsupportedError("its inputs must be whole blocks of 32")
        return LAZY.reshape(_PACKING.pack(codes), (*codes.shape[:-1], codes.shape[-1] // 32, 16))

    codes = _PACKING.unpack(LAZY.reshape(blocks, (experts, outputs, count * 16)), count * 32)
    parts = {"{key}_blocks": Part(codes, (1, 1, 1), store), "{key}_scales": Part(scales, (1, 1, 32))}
    return Weight("MXFP4", dequantized(codes, _table(), scales, (1, 1, 32)), parts, axes=IN_OUT)


def read_compressed(layer: Layer) -> Weight | None:
    is_fp4 = layer.take("{key}_packed").dtype == "uint8" and 4 in (layer.stated("num_bits") or [4])
    return _read(layer, "{key}_packed", "{key}_global_scale", "divide") if is_fp4 else None


def read_modelopt(layer: Layer) -> Weight | None:
    is_fp4 = layer.take("{key}").dtype == "uint8" and layer.has("{key}_scale_2")
    return _read(layer, "{key}", "{key}_scale_2", "multiply") if is_fp4 else None


def _read(layer: Layer, name: str, overall: str, operation: Literal["divide", "multiply"]) -> Weight:
    """compressed-tensors divides by the weight's overall scale, and ModelOpt multiplies."""
    words, stored = layer.take(name, ndim=2), layer.take("{key}_scale", ndim=2)
    if stored.dtype not in ("uint8", "float8_e4m3fn"):
        raise UnsupportedError(f"the scales of its 4-bit values are {stored.dtype}, and not uint8 or float8_e4m3fn")
    is_nv, codes = stored.dtype != "uint8" or layer.has(overall), _PACKING.unpack(words, 2 * words.shape[1])
    scales, block = as_float32(stored), (1, 16 if is_nv else 32)
    parts = {name: Part(codes, (1, 1), _PACKING.pack), "{key}_scale": Part(stored, block)}
    if is_nv:
        if stored.dtype == "uint8":
            raise UnsupportedError("its scales are reordered for a GPU kernel, which is not supported")
        parts[overall] = scalar(layer, overall)
        factor = as_float32(parts[overall].tensor)
        scales = Scaled(scales.shape, "float32", scales, factor, operation)
    return Weight("NVFP4" if is_nv else "MXFP4", dequantized(codes, _table(), scales, block), parts)


FORMS = (
    Form("{key}_packed", read_compressed, ("compressed-tensors",)),
    Form("{key}_blocks", read_gpt_oss, ("mxfp4",)),
    Form("{key}", read_modelopt, ("modelopt",)),
)
