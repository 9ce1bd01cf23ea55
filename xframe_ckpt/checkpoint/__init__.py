"""A checkpoint: lazy tensors by key, what is known about each, and the structure around them."""

from xframe_ckpt.checkpoint.entry import IN_OUT, KEEP, OUT_IN, ROLES, Entry, Was
from xframe_ckpt.checkpoint.mapping import Checkpoint

__all__ = ["IN_OUT", "KEEP", "OUT_IN", "ROLES", "Checkpoint", "Entry", "Was"]
