"""What the names that the frameworks give to their own layers' tensors say about them."""

import re
from collections.abc import Mapping

from xframe_ckpt.checkpoint import IN_OUT, KEEP, OUT_IN, Axes, Checkpoint, Entry, parent
from xframe_ckpt.checkpoint.keys import WEIGHT

_AXES = [
    (re.compile(r"weight_hr_l\d+(_reverse)?\Z"), OUT_IN),
    (re.compile(r"(?<![^./])weight_ho\Z"), IN_OUT),
    (re.compile(r"(?<![^./])(weight_[ih]h(_l\d+(_reverse)?)?|weight_g|parametrizations\.weight\.original0)\Z"), KEEP),
    (re.compile(r"(?<![^./])bias_[ih]h_l\d+(_reverse)?\Z"), KEEP),  # a matrix, in a Paddle LSTM with projections
]
_LAYOUTS = {"running_mean": "torch", "num_batches_tracked": "torch", "_variance": "paddle"}
_PADDLE_NAME = re.compile(r"(?P<layer>[a-z_]+?)(\dd)?_\d+\.[wb]_\d+(_deepcopy_\d+)*")
_PADDLE_LAYERS = {
    **dict.fromkeys(("linear", "column_parallel_linear", "row_parallel_linear"), "linear"),
    **dict.fromkeys(("embedding", "vocab_parallel_embedding"), "embedding"),
    "instance_norm": "instance_norm",
    "p_re_lu": "prelu",
    "bilinear": "bilinear",
}
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def layout_votes(checkpoint: Checkpoint) -> set[str]:
    endings = tuple(_LAYOUTS)
    leaves = {key.removeprefix(parent(key)) for key in checkpoint if key.endswith(endings)}
    return {_LAYOUTS[leaf] for leaf in leaves & _LAYOUTS.keys()}


def with_layer(entry: Entry) -> Entry:
    """The entry with the kind of layer that Paddle's name for it shows."""
    named = _PADDLE_NAME.fullmatch(entry.name) if entry.name and entry.layer is None else None
    return entry.but(layer=_PADDLE_LAYERS[named["layer"]]) if named and named["layer"] in _PADDLE_LAYERS else entry


def is_own_weight(key: str, entry: Entry) -> bool:
    """Whether it is its Paddle layer's weight, and not a matrix that was added to the layer, such as a LoRA's."""
    named = _PADDLE_NAME.fullmatch(entry.name or "")
    return bool(WEIGHT.search(key) or (named and named["layer"] in _PADDLE_LAYERS and ".w_0" in named[0]))


def axes_by_key(key: str) -> Axes | None:
    return next((axes for regex, axes in _AXES if regex.search(key)), None)


def attention_axes(entries: Mapping[str, Entry], layout: str | None) -> dict[str, Axes | None]:
    """For the layers that have the keys of torch's MultiheadAttention. None where a weight's axes are unknown.

    paddle.compat stores such a layer as torch does, PaddleDetection as Paddle does, and other ports mix the two.
    """
    found: dict[str, Axes | None] = {}
    for output in (key for key in entries if key.endswith("out_proj.weight") and len(entries[key].shape) == 2):
        prefix, width = output.removesuffix("out_proj.weight"), entries[output].shape[0]
        inputs = {key: entries[key] for name in _PROJECTIONS if (key := prefix + name) in entries}
        shown = {
            IN_OUT if (entry.shape[0] == width) == key.endswith("in_proj_weight") else OUT_IN
            for key, entry in inputs.items()
            if len(set(entry.shape)) == 2
        }
        is_compat = any((entry.name or "").startswith("multihead_attention_") for entry in inputs.values())
        is_like_torch = layout != "paddle" or is_compat
        axes = shown.pop() if len(shown) == 1 else OUT_IN if is_like_torch else None
        found |= dict.fromkeys(inputs, axes)
        if inputs and (is_like_torch or entries[output].layer != "linear"):  # or else Paddle's name table tells
            found[output] = axes if is_like_torch or axes == IN_OUT else None
    return found
