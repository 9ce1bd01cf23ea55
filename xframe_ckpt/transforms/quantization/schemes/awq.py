"""AWQ: int32 words packed along the outputs, with scales and zeros for groups of inputs."""

from xframe_ckpt.checkpoint import OUT_IN
from xframe_ckpt.tensors import LazyTensor
from xframe_ckpt.tensors.packing import Packing
from xframe_ckpt.transforms.lazy_ops import transposed
from xframe_ckpt.transforms.quantization.weight import (
    Form,
    Layer,
    MalformedError,
    Part,
    UnsupportedError,
    Weight,
    dequantized,
    integers,
)

_PACKING = Packing(4, order="evens first")


def read(layer: Layer) -> Weight:
    version = str(layer.settings.get("format") or layer.settings.get("version") or "gemm").lower().rpartition(".")[2]
    if version != "gemm" or layer.settings.get("bits", 4) != 4:
        raise UnsupportedError(
            f"it is AWQ's version {version!r} at {layer.settings.get('bits')} bits, and only 'gemm' at 4 bits is "
            "supported"
        )
    scales, words = layer.take("{layer}scales", ndim=2), layer.take("{layer}qweight", ndim=2)
    (count, outputs), inputs = scales.shape, words.shape[0]
    zeros = layer.take("{layer}qzeros", (count, words.shape[1]))
    if words.shape[1] * 8 != outputs or {words.dtype, zeros.dtype} != {"int32"}:
        raise MalformedError(f"its qweight and scales do not fit together: they are {words} and {scales}")
    codes, zeros = (transposed(_PACKING.unpack(each, outputs)) for each in (words, zeros))
    block = 1, layer.group_size(inputs, count)
    parts = {
        "{layer}qweight": Part(codes, (1, 1), _store),
        "{layer}qzeros": Part(zeros, block, _store),
        "{layer}scales": Part(transposed(scales), block, transposed),
    }
    return Weight("AWQ, 4 bits", dequantized(codes, integers(0), transposed(scales), block, zeros), parts, axes=OUT_IN)


def _store(fields: LazyTensor) -> LazyTensor:
    if fields.shape[0] % 8:
        raise UnsupportedError("AWQ packs 8 outputs into each int32, so their number must be a multiple of 8")
    return _PACKING.pack(transposed(fields))


FORMS = (Form("{layer}qweight", read, ("awq",)),)
