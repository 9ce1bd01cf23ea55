"""FP8 or int8 codes in the weight's own shape, with a scale for the tensor, each channel or each block."""

import math

from xframe_ckpt.tensors import LAZY, LazyTensor, Shape, dtypes
from xframe_ckpt.transforms.quantization.weight import (
    ALL,
    Form,
    Layer,
    MalformedError,
    Part,
    Weight,
    bytes_as,
    dequantized,
)

_SCALES = ("{key}_scale_inv", "{key}_scale", "{layer}scale")  # all are multiplied, despite the first one's name
_ZEROS = "{key}_zero_point"


def read(layer: Layer) -> Weight | None:
    codes = layer.take("{key}")
    is_float = dtypes.kind(codes.dtype) == "float"
    names = [name for name in _SCALES[: 3 if is_float else 2] if layer.has(name)]
    if not (codes.dtype == "int8" or (is_float and dtypes.itemsize(codes.dtype) == 1)) or len(names) > 1:
        return None
    if not names and (layer.has_scales or not (layer.settings or is_float)):
        return None
    parts = {"{key}": Part(codes, (1,) * codes.ndim)}
    name = next(iter(names), _SCALES[layer.settings.get("quant_method", "fp8") != "fp8"])
    scales = parts[name] = _grid(layer, name, codes.shape)
    if layer.has(_ZEROS):
        layer.take(_ZEROS, layer.take(name).shape)
        parts[_ZEROS] = _grid(layer, _ZEROS, codes.shape)
    zeros = parts[_ZEROS].tensor if _ZEROS in parts else None
    values = dequantized(LAZY.view(codes, "uint8"), bytes_as(codes.dtype), scales.tensor, scales.block, zeros)
    rows, columns = scales.block[-2:]
    kind = "block" if max(rows or 0, columns or 0) > 1 else "channel" if rows or columns else "tensor"
    label = f"{'FP8' if is_float else 'int8'} per {kind}" + (" (e5m2)" if "e5m2" in codes.dtype else "")
    return Weight(label, values, parts, can_transpose=kind != "block" or rows == columns, has_blocks=kind == "block")


def _grid(layer: Layer, name: str, shape: Shape) -> Part:
    stored, lead = layer.take(name), (1,) * (len(shape) - 2)
    grid = stored.shape
    if len(grid) < len(shape):
        is_per_tensor = math.prod(grid) in (1, math.prod(shape[:-2]))
        by_column = layer.checkpoint.layout == "paddle"
        last = (1, 1) if is_per_tensor else (1, grid[-1]) if by_column else (grid[-1], 1)
        grid = (*(lead if math.prod(grid) == 1 else shape[:-2]), *last)
    if len(grid) != len(shape) or math.prod(grid) != math.prod(stored.shape):
        raise MalformedError(f"{layer.used[name]!r} has the shape {list(stored.shape)}")
    block, can_refine = _block(layer, shape[-2:], grid[-2:], is_grid=stored.ndim == len(shape))

    def store(tensor: LazyTensor) -> LazyTensor:
        is_like = stored.ndim < len(shape) == tensor.ndim and tensor.shape[-1] == 1 == grid[-1] and grid[-2] > 1
        return LAZY.reshape(tensor, stored.shape if tensor.shape == grid else tensor.shape[: -1 if is_like else None])

    return Part(LAZY.reshape(stored, grid), (*(int(size > 1) for size in grid[:-2]), *block), store, can_refine)


def _block(layer: Layer, shape: Shape, grid: Shape, *, is_grid: bool) -> tuple[Shape, bool]:
    """The block size, and whether a smaller one is allowed. Edge blocks may be partial, so the config comes first."""
    stated = [*layer.stated("weight_block_size"), *layer.stated("block_structure")]
    for each in stated:
        if not (isinstance(each, list | tuple) and [type(n) is int and 0 < n < 1 << 31 for n in each] == [True, True]):
            raise MalformedError(f"the config's block size is {each!r:.80}")
    for block in stated if is_grid else ():
        if tuple(-(-length // size) for length, size in zip(shape, block)) == grid:
            return tuple(block), True
    if grid == (1, 1) and not (stated and is_grid and len(layer.stated("strategy")) < 2):
        return (ALL, ALL), True
    if grid == (1, shape[1]):
        return (ALL, 1), False
    if grid[0] == shape[0] and not (stated and grid[1] > 1):
        return (1, layer.group_size(shape[1], grid[1])), False
    if stated:
        raise MalformedError(f"its scales have the shape {list(grid)}, which does not fit blocks of {list(stated[0])}")
    block = [layer.group_size(length, count) for length, count in zip(shape, grid)]
    return tuple(size or max(*block, 1 << (length - 1).bit_length()) for size, length in zip(block, shape)), True


FORMS = (Form("{key}", read, ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")),)
