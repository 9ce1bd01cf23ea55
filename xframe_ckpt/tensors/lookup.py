"""Finding a tensor's backend. An adapter is imported only when its object is met or its name is asked for."""

import importlib
import sys
from functools import cache
from typing import Any

from xframe_ckpt.base import CheckpointError, a_type, check_choice
from xframe_ckpt.tensors.backend import Backend
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.leaves import LiveTensor
from xframe_ckpt.tensors.numpy_backend import NUMPY

# By the name of the framework's top-level module.
_SHIPPED = {"torch": "xframe_ckpt_torch:ADAPTER", "paddle": "xframe_ckpt_paddle:ADAPTER"}
_PLAIN_MODULES = {"builtins", "collections", "numpy", "xframe_ckpt"}


@cache
def _adapters() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group="xframe_ckpt.adapters")} | _SHIPPED


def backend_named(name: str) -> Backend:
    if name == "numpy":
        return NUMPY
    if name not in _SHIPPED:
        check_choice("The framework", name, ["numpy", *_adapters()])
    module, _, attribute = (_SHIPPED.get(name) or _adapters()[name]).partition(":")
    try:
        adapter: Backend = getattr(sys.modules.get(module) or importlib.import_module(module), attribute)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        package = {"paddle": "paddlepaddle"}.get(name, name)
        raise CheckpointError(f"{name} is not installed. Install it with: pip install {package}") from error
    return adapter


def framework_of(value: object) -> str | None:
    """The framework that defines `value`'s class or one of its bases."""
    modules = [str(base.__module__).partition(".")[0] for base in type(value).__mro__]
    if _PLAIN_MODULES.issuperset(modules):
        return None
    shipped = next((module for module in modules if module in _SHIPPED), None)
    return shipped or next((module for module in modules if module in _adapters()), None)


def find_backend(value: object) -> Backend | None:
    if LAZY.owns(value):
        return LAZY
    backend = backend_named(framework_of(value) or "numpy")
    return backend if backend.owns(value) else None


def backend_of(tensor: object) -> Backend:
    backend = find_backend(tensor)
    if backend is None:
        raise CheckpointError(f"Expected a numpy, torch, Paddle or checkpoint tensor, not {a_type(tensor)}.")
    return backend


def as_lazy(tensor: Any) -> LazyTensor:
    return tensor if isinstance(tensor, LazyTensor) else LiveTensor.of(backend_of(tensor), tensor)
