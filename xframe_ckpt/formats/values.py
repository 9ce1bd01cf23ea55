"""The values other than tensors that our files can hold, and their JSON form."""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from xframe_ckpt.base import OutputError, a_type
from xframe_ckpt.checkpoint import tree
from xframe_ckpt.checkpoint.tree import Placeholder, Slot

_SCALARS: tuple[Any, ...] = (int, float, complex, bytes)
_NUMPY_NUMBERS = {np.dtype(code).name for code in "?bhiqBHIQefdFD"}
_MAPPINGS = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_SEQUENCES = {"tuple": tuple, "set": set}


def storable(node: Any, left_out: list[str], path: str = "", *, keep_numpy: bool = False) -> Any:
    """The skeleton with plain values only. Placeholders are left out and listed; live objects are refused.

    numpy's numbers become Python's, which any loader reads, unless `keep_numpy`.
    """
    inner = partial(storable, keep_numpy=keep_numpy)
    if type(node) in (str, Slot):
        return node
    if type(node) is dict and {*map(type, node)} == {str} and {*map(type, node.values())} == {Slot}:
        return node  # a state dict, which may be long
    if isinstance(node, np.generic):
        if keep_numpy and node.dtype.name in _NUMPY_NUMBERS:
            return node
        node = node.item()
    if node is None or isinstance(node, bool):
        return node
    for plain in _SCALARS:
        if isinstance(node, plain):
            return plain(node)
    if isinstance(node, str):
        return str.__str__(node)
    if isinstance(node, Placeholder):
        left_out.append(f"{path.rstrip('/')} ({node.name})")
        return None
    if isinstance(node, set | frozenset):
        return {inner(item, left_out, path) for item in node}
    if not isinstance(node, Mapping | list | tuple):
        raise OutputError(
            f"{path.rstrip('/')!r} is {a_type(node)}, which could only be read back by running code. "
            "Store it as numbers, strings, lists and dicts (vars() of a Namespace, str() of a path)."
        )
    items = [
        (storable(name, left_out, path), value)
        for name, child in tree.children(node)
        if (value := inner(child, left_out, f"{path}{name}/")) is not None
        or not (isinstance(child, Placeholder) and isinstance(node, Mapping))
    ]
    result = tree.rebuilt(node, items)
    if hasattr(result, "_metadata"):
        result._metadata = storable(result._metadata, left_out, f"{path}_metadata/")
    return result


def to_json(node: Any) -> Any:
    """A value of a type that JSON lacks becomes an object with one key, which names its type."""
    if isinstance(node, Slot):
        return {"tensor": node.key}
    if isinstance(node, np.generic):
        return {"numpy": [node.dtype.name, to_json(node.item())]}
    if isinstance(node, float) and not math.isfinite(node):
        return {"float": str(node)}
    if isinstance(node, complex):
        return {"complex": str(node)}
    if isinstance(node, bytes):
        return {"bytes": base64.b64encode(node).decode()}
    if isinstance(node, list):
        return [to_json(item) for item in node]
    if metadata := getattr(node, "_metadata", None):  # a torch state dict's versions of its modules
        return {"state_dict": to_json([dict(node), metadata])}
    for tag, sequence in _SEQUENCES.items():
        if isinstance(node, sequence):
            return {tag: [to_json(item) for item in node]}
    for tag, mapping in _MAPPINGS.items():
        if isinstance(node, mapping):
            return {tag: [[to_json(name), to_json(child)] for name, child in node.items()]}
    return node


def from_json(data: Any, depth: int = 0) -> Any:
    if depth > 2 * tree.MOST_DEPTH:
        raise ValueError("its values are nested too deep")
    if isinstance(data, list):
        return [from_json(item, depth + 1) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, body),) = data.items()
    if tag == "state_dict":
        items, metadata = from_json(body, depth)
        vars(state := OrderedDict(items))["_metadata"] = metadata
        return state
    if tag == "numpy" and body[0] in _NUMPY_NUMBERS:
        return np.dtype(body[0]).type(from_json(body[1], depth + 1))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(from_json(body, depth)))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](from_json(body, depth))
    readers: dict[str, Any] = {"tensor": Slot, "float": float, "complex": complex, "bytes": base64.b64decode}
    return readers[tag](str(body))
