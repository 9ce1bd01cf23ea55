"""xframe_ckpt's adapter for PyTorch. The core imports it when it first meets a torch object."""

from xframe_ckpt.adapter import Adapter
from xframe_ckpt_torch.layers import TorchAdapter

ADAPTER: Adapter = TorchAdapter()
