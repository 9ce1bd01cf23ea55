"""Which library each tensor in an object's state came from. A file's tensors belong to none, so a save records it."""

from collections.abc import Collection
from typing import Any

from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.tensors import LazyTensor, LiveTensor

SECTION = "xframe_arrays"


def owners(checkpoint: Checkpoint, prefixes: Collection[str]) -> dict[str, str]:
    """By key, for the tensors under `prefixes`: "numpy", or a framework's name."""
    return {
        key: tensor.backend.name
        for key, tensor in checkpoint.items()
        if isinstance(tensor, LiveTensor) and key.startswith(tuple(prefixes))
    }


def recorded(source: Checkpoint) -> dict[LazyTensor, str]:
    listed = tree.children(source.sections.get(SECTION))
    return {source[key]: name for key, name in listed if key in source and name in ("numpy", "torch", "paddle")}


def with_numpy(state: Any, source: Checkpoint) -> Any:
    """`state` with numpy's arrays where it had those. Its other tensors stay lazy."""
    known = recorded(source)
    return tree.mapped(state, lambda v: v.numpy() if isinstance(v, LazyTensor) and known.get(v) == "numpy" else v)
