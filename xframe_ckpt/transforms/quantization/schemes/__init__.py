"""One module for each quantization scheme. Its `FORMS` list the ways in which the scheme stores a weight."""

from xframe_ckpt.transforms.quantization.schemes import awq, bitsandbytes, fp4, gptq, packed, paddle_weight_only, scaled
from xframe_ckpt.transforms.quantization.weight import Form

# They are tried in this order.
SCHEMES = (gptq, awq, paddle_weight_only, packed, fp4, bitsandbytes, scaled)
FORMS: tuple[Form, ...] = tuple(form for scheme in SCHEMES for form in scheme.FORMS)
