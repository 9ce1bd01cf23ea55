"""Builds the compiled kernels. Without a compiler the install goes on, and numpy does their work."""

import sys

from setuptools import Extension, setup

STABLE_ABI = sys.version_info >= (3, 11)  # which is when it gained buffers

setup(
    ext_modules=[
        Extension(
            "xframe_ckpt.base._kernels",
            ["xframe_ckpt/base/_kernels.c"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
            extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-fno-trapping-math"],
            py_limited_api=STABLE_ABI,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
