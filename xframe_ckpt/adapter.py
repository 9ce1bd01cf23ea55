"""The one module that an adapter imports. Subclass `Adapter`; docs/extending.md has an example. Provisional."""

from xframe_ckpt.base import CheckpointError, ProcessGroup, warn
from xframe_ckpt.checkpoint import IN_OUT, KEEP, OUT_IN, Axes, Entry, parent, tree
from xframe_ckpt.checkpoint.axes import EXPERT
from xframe_ckpt.checkpoint.entry import ROLE_LABEL
from xframe_ckpt.checkpoint.library import Conversion, Library, ModelClass
from xframe_ckpt.checkpoint.optimizer_state import MASTER
from xframe_ckpt.models.adapter import Adapter, Block, Member, adapter_named, parallel_cut
from xframe_ckpt.models.attachment import Attachment
from xframe_ckpt.models.live import ATTACHMENT, LiveModel, spliced
from xframe_ckpt.models.stock_loaders import Loader, Translation
from xframe_ckpt.models.training_adapter import Fill, Group, OptimizerFacts, OwnState, Slots
from xframe_ckpt.models.writing import native
from xframe_ckpt.tensors import LAZY, Array, Box, Constant, LazyTensor, LiveTensor, Shape, as_lazy, blocks, dtypes
from xframe_ckpt.tensors.backend import Backend, Memory
from xframe_ckpt.tensors.device_queue import DeviceQueue
from xframe_ckpt.tensors.sharded import SHARDED_MESSAGE
