"""The compiled kernels, where the install could build them."""

import importlib
from typing import Any

kernels: Any
try:
    kernels = importlib.import_module("xframe_ckpt.base._kernels")
except ImportError:
    kernels = None


def description() -> str:
    if kernels is None:
        return "numpy kernels"
    return "compiled kernels, " + ("AVX2" if kernels.avx2() else "portable")
