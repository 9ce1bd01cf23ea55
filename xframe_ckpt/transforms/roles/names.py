"""What the names that the frameworks give to their own layers' tensors say about them."""

import re
from dataclasses import replace

from xframe_ckpt.checkpoint import IN_OUT, KEEP, OUT_IN, Checkpoint, Entry

EXTRA_STATE = "_extra_state"  # torch's key for whatever else a layer wants saved, of any type
NAME_TABLE = "Paddle's name table"
STOCK_NAME = "its name, which a stock layer gives"

# The tensors that hold a layer's weight, by how their keys end.
WEIGHT = re.compile(r"(?<![^./])(parametrizations\.weight\.original1?|weight(_v|_orig)?)\Z")

_ROLES = [
    (re.compile(r"(?<![^./])(in|q|k|v)_proj_weight\Z|weight_hr_l\d+(_reverse)?\Z"), OUT_IN),
    (re.compile(r"(?<![^./])weight_ho\Z"), IN_OUT),
    (re.compile(r"(?<![^./])(weight_[ih]h(_l\d+(_reverse)?)?|weight_g|parametrizations\.weight\.original0)\Z"), KEEP),
    (re.compile(r"(?<![^./])bias_[ih]h_l\d+(_reverse)?\Z"), KEEP),  # a matrix, in a Paddle LSTM with projections
]
_LAYOUTS = [
    (re.compile(r"(?<![^./])(running_mean|num_batches_tracked)\Z"), "torch"),
    (re.compile(r"(?<![^./])_variance\Z"), "paddle"),
]
_PADDLE_NAME = re.compile(r"(?P<layer>[a-z_]+?)(\dd)?_\d+\.[wb]_\d+(_deepcopy_\d+)*")
_PADDLE_LAYERS = {
    "linear": "linear",
    "column_parallel_linear": "linear",
    "row_parallel_linear": "linear",
    "embedding": "embedding",
    "vocab_parallel_embedding": "embedding",
    "instance_norm": "instance_norm",
    "p_re_lu": "prelu",
    "bilinear": "bilinear",
}


def parent(key: str) -> str:
    """The key up to and with its last separator."""
    return key[: max(key.rfind("."), key.rfind("/")) + 1]


def layout_votes(checkpoint: Checkpoint) -> set[str]:
    return {layout for regex, layout in _LAYOUTS if any(map(regex.search, checkpoint))}


def informed(key: str, entry: Entry, checkpoint: Checkpoint) -> Entry:
    """The entry with the layer, and the role, that its key or Paddle's name for it prove."""
    named = _PADDLE_NAME.fullmatch(entry.name) if entry.name and entry.layer is None else None
    if named and named["layer"] in _PADDLE_LAYERS:
        entry = replace(entry, layer=_PADDLE_LAYERS[named["layer"]])
    if len(entry.shape) != 2 or entry.role or entry.turned:
        return entry
    if entry.layer in ("embedding", "bilinear"):
        return replace(entry, role=KEEP, reason=NAME_TABLE)
    role = next((role for regex, role in _ROLES if regex.search(key)), None)
    attention = key.removesuffix("out_proj.weight")
    if attention + "in_proj_weight" in checkpoint or attention + "q_proj_weight" in checkpoint:
        role = OUT_IN
    return replace(entry, role=role, reason=STOCK_NAME) if role else entry
