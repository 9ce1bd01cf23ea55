"""A checkpoint: lazy tensors by key, what is known about each, and the structure around them."""

from xframe_ckpt.checkpoint.axes import IN_OUT, KEEP, LINEAR_AXES, OUT_IN, Axes
from xframe_ckpt.checkpoint.entry import REPLICATED, Change, Entry, RoundTrip, ShardSpec
from xframe_ckpt.checkpoint.evidence import Evidence, Kind
from xframe_ckpt.checkpoint.keys import EXTRA_STATE, parent, unwrapped
from xframe_ckpt.checkpoint.mapping import Checkpoint
from xframe_ckpt.checkpoint.origin import Format, Origin
