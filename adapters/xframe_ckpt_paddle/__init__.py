"""xframe_ckpt's adapter for Paddle. The core imports it when it first meets a Paddle object."""

from xframe_ckpt.adapter import Adapter
from xframe_ckpt_paddle.layers import PaddleAdapter

ADAPTER: Adapter = PaddleAdapter()
