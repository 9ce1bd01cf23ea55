"""The tensor protocol, its numpy and lazy backends, the operations on it, and the executor that streams tensors."""

from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Array, Shape
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.leaves import Constant, FileTensor, LiveTensor, Unreadable, Unshaped
from xframe_ckpt.tensors.lookup import as_lazy, backend_named, backend_of, find_backend
from xframe_ckpt.tensors.sharded import Sharded
