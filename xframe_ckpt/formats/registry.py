"""Every format of a single file. To add one, write a module that defines a `FORMAT`, and list that here."""

from xframe_ckpt.formats import (
    npy_file,
    npz_file,
    paddle_file,
    paddle_inference,
    safetensors_file,
    torch_file,
    torch_legacy_file,
)

# Readers are tried in order: a safetensors file can start as a pickle does, and a legacy torch file is pickles.
# If a folder holds one model in several formats, the first is read.
FORMATS = [
    safetensors_file.FORMAT,
    torch_legacy_file.FORMAT,
    paddle_file.FORMAT,
    torch_file.FORMAT,
    npz_file.FORMAT,
    npy_file.FORMAT,
    paddle_inference.FORMAT,
]
