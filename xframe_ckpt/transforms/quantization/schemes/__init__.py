"""One module for each scheme. Its `read` takes a `Layer`, and gives a `Weight`, or None if that is another's."""

from collections.abc import Callable
from typing import NamedTuple

from xframe_ckpt.transforms.quantization.schemes import awq, bitsandbytes, fp4, gptq, packed, paddle_weight_only, scaled
from xframe_ckpt.transforms.quantization.weight import Layer, Weight


class Scheme(NamedTuple):
    codes: str  # the template of their key
    read: Callable[[Layer], Weight | None]
    methods: tuple[str, ...]  # the values of quant_method that it serves. It is also tried if there is none.


SCHEMES = (
    Scheme("{layer}qweight", gptq.read, ("gptq",)),
    Scheme("{layer}qweight", awq.read, ("awq",)),
    Scheme("{layer}quant_weight", paddle_weight_only.read, ()),
    Scheme("{key}_packed", packed.read, ("compressed-tensors",)),
    Scheme("{key}_packed", fp4.read_compressed, ("compressed-tensors",)),
    Scheme("{key}_blocks", fp4.read_gpt_oss, ("mxfp4",)),
    Scheme("{key}", bitsandbytes.read_4_bits, ("bitsandbytes",)),
    Scheme("{key}", bitsandbytes.read_8_bits, ("bitsandbytes",)),
    Scheme("{key}", fp4.read_modelopt, ("modelopt",)),
    Scheme("{key}", scaled.read, ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")),
)
