"""Converts a checkpoint to Paddle and back, with neither framework installed."""

import tempfile
from pathlib import Path

import xframe_ckpt as xc

source = Path(__file__).with_name("tiny-llama")
with tempfile.TemporaryDirectory() as folder:
    print(xc.convert(source, f"{folder}/llama.pdparams"))
    print(xc.convert(f"{folder}/llama.pdparams", f"{folder}/back.safetensors"))
    print(xc.compare(source, f"{folder}/back.safetensors"))
