"""GPTQ: int32 words packed along the inputs, and scales and zeros for groups, which g_idx may scatter."""

import numpy as np

from xframe_ckpt.checkpoint import OUT_IN
from xframe_ckpt.tensors import LAZY, Constant, LazyTensor
from xframe_ckpt.tensors.packing import Packing
from xframe_ckpt.transforms.lazy_ops import constant, transposed
from xframe_ckpt.transforms.quantization.weight import (
    ALL,
    Form,
    Layer,
    MalformedError,
    Part,
    UnsupportedError,
    Weight,
    dequantized,
    integers,
)

_GROUPS = "{layer}g_idx"


def read(layer: Layer) -> Weight | None:
    words, scales, zeros = (layer.take(f"{{layer}}{name}", ndim=2) for name in ("qweight", "scales", "qzeros"))
    (count, outputs), bits = scales.shape, zeros.shape[1] * 32 // scales.shape[1]
    if words.shape[1] != outputs and not layer.settings:
        return None
    if bits not in (2, 3, 4, 8) or words.shape[1] != outputs or {words.dtype, zeros.dtype} != {"int32"}:
        raise MalformedError(
            f"its qweight, qzeros and scales do not fit together: they are {words}, {zeros} and {scales}"
        )
    packing, inputs = Packing(bits), words.shape[0] * 32 // bits
    layer.take("{layer}qzeros", (count, packing.words(outputs)))
    version = _version(layer, packing.unpack(zeros, outputs), bits)
    # Version 1 stores each zero less one. GPTQModel subtracts from whole words, and AutoGPTQ from each field.
    by_word = version == 1 and bits != 3 and "gptqmodel" in str(layer.settings.get("meta")).lower()
    ones = int(np.uint32(0xFFFFFFFF // ((1 << bits) - 1)).astype(np.int32))

    def pack(fields: LazyTensor) -> LazyTensor:
        if fields.shape[-1] % packing.period[0]:
            raise UnsupportedError(
                f"GPTQ packs {packing.period[0]} values at a time, so its size must be a multiple of that"
            )
        return packing.pack(fields)

    def store_zeros(tensor: LazyTensor) -> LazyTensor:
        packed = pack(transposed(tensor))
        return LAZY.subtract(packed, Constant(packed.shape, "int32", ones)) if by_word else packed

    zeros = transposed(
        packing.unpack(LAZY.add(zeros, Constant(zeros.shape, "int32", ones)) if by_word else zeros, outputs)
    )
    size, groups = _groups(layer, inputs, count)
    parts = {
        "{layer}qweight": Part(packing.unpack(transposed(words), inputs), (1, 1), lambda t: transposed(pack(t))),
        "{layer}qzeros": Part(zeros, (1, size), store_zeros),
        "{layer}scales": Part(transposed(scales), (1, size), transposed),
    }
    derived = {}
    if groups:
        parts[_GROUPS] = Part(groups, (ALL, 1), lambda tensor: LAZY.reshape(tensor, tensor.shape[1:]))
    elif layer.has(_GROUPS):
        derived[_GROUPS] = lambda shape: constant(np.arange(shape[1], dtype=np.int32) // (size or shape[1]))
    table = integers(version == 1 and not by_word)
    values = dequantized(parts["{layer}qweight"].tensor, table, transposed(scales), (1, size), zeros, groups)
    return Weight(f"GPTQ v{version}, {bits} bits", values, parts, derived, OUT_IN)


def _version(layer: Layer, zeros: LazyTensor, bits: int) -> int:
    if layer.settings:
        stated = str(layer.settings.get("checkpoint_format") or layer.settings.get("format") or "gptq")
        if stated not in ("gptq", "gptq_v2") or layer.settings.get("is_marlin_format"):
            raise UnsupportedError(
                f"its checkpoint_format is {stated!r} or Marlin's, and only 'gptq' and 'gptq_v2' are supported"
            )
        return 1 + (stated == "gptq_v2")
    seen, middle = np.unique(LAZY.take(zeros, range(1), 0).numpy()).tolist(), 1 << (bits - 1)
    if seen not in ([middle - 1], [middle]):  # as a symmetric weight's zeros are
        raise UnsupportedError("only a quantization_config in its config.json can tell which version of GPTQ it is")
    return 2 if seen == [middle] else 1


def _groups(layer: Layer, inputs: int, count: int) -> tuple[int | None, LazyTensor | None]:
    """The groups' size, if they are runs of inputs, or else each input's group."""
    if not layer.has(_GROUPS):
        if layer.settings.get("desc_act") and count > 1:
            layer.take(_GROUPS)
        return layer.group_size(inputs, count), None
    listed = (groups := layer.take(_GROUPS, (inputs,))).numpy()
    size = max(1, int(np.count_nonzero(listed == 0)))
    if -(-inputs // size) != count or (listed != np.arange(inputs) // size).any():
        return None, LAZY.reshape(groups, (1, inputs))
    return size if count > 1 else layer.group_size(inputs, count), None


FORMS = (Form("{layer}qweight", read, ("gptq",)),)
