"""Between a nested checkpoint and its flat keys.

A *skeleton* is the nested structure with a `Slot` in each tensor's place. It keeps what flat keys lose: lists,
integer keys, keys that hold a "/", and the values that are not tensors.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from xframe_ckpt.base.errors import ContentsError

Leaf = TypeVar("Leaf")

MOST_DEPTH = 64
MOST_TENSORS = 1_000_000
MOST_KEY_CHARACTERS = 200_000_000  # in all keys together


@dataclass(frozen=True, slots=True)
class Slot:
    key: str


@dataclass(frozen=True)
class Placeholder:
    """Stands for an object whose class a pickle names. The class was not imported, and nothing of it ran."""

    name: str
    attributes: Mapping[str, Any] = field(default_factory=dict, compare=False)  # where it had plain ones

    def __repr__(self) -> str:
        return f"<placeholder for {self.name[:200]!r}>"


def children(node: object) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def rebuilt(node: Any, items: Iterable[tuple[Any, Any]]) -> Any:
    """A container like `node` with other items."""
    if not isinstance(node, Mapping):
        return (list if isinstance(node, list) else tuple)(value for _, value in items)
    if type(node).__module__ != "collections" or hasattr(node, "default_factory"):
        return dict(items)
    result: Any = copy.copy(node)  # keeps an OrderedDict's `_metadata`, which torch's loader reads
    result.clear()
    for name, value in items:
        result[name] = value
    return result


def flatten(root: object, as_leaf: Callable[[Any], Leaf | None]) -> tuple[Any, dict[str, Leaf]]:
    """Split `root` into a skeleton and the values that `as_leaf` accepts, by key."""
    flattener = _Flattener(as_leaf)
    return flattener.skeleton(root, ()), flattener.leaves


class _Flattener(Generic[Leaf]):
    """Not a nested function: one that calls itself is a cycle, which would keep the leaves' files open."""

    def __init__(self, as_leaf: Callable[[Any], Leaf | None]) -> None:
        self.leaves: dict[str, Leaf] = {}
        self._as_leaf, self._characters = as_leaf, 0

    def skeleton(self, node: object, path: tuple[Any, ...]) -> Any:
        if node is None or isinstance(node, (str, int, float)):
            return node
        if (leaf := self._as_leaf(node)) is not None:
            return self._slot(str(path[0]) if len(path) == 1 else "/".join(map(str, path)), leaf)
        if not isinstance(node, Mapping | list | tuple):
            return node
        if len(path) >= MOST_DEPTH:
            raise ContentsError(f"it is nested over {MOST_DEPTH} deep, or contains itself.")
        return rebuilt(node, [(name, self.skeleton(child, (*path, name))) for name, child in children(node)])

    def _slot(self, key: str, leaf: Leaf) -> Slot:
        if key in self.leaves:  # {1: a, "1": b}, or {"a/b": a, "a": {"b": b}}
            key = f"{key}~{len(self.leaves)}"
        self.leaves[key] = leaf
        self._characters += len(key)
        if len(self.leaves) > MOST_TENSORS or self._characters > MOST_KEY_CHARACTERS:
            raise ContentsError(f"it has over {MOST_TENSORS:,} tensors, or its keys are too long.")
        return Slot(key)


def walk(node: object, path: tuple[Any, ...] = (), most_depth: int = -1) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Every node with its path, parents first."""
    yield path, node
    for name, child in children(node) if len(path) != most_depth else ():
        yield from walk(child, (*path, name), most_depth)


def slot_keys(skeleton: object) -> list[str]:
    return [node.key for _, node in walk(skeleton) if isinstance(node, Slot)]


def prefix_of(path: Iterable[object]) -> str:
    """What the keys under a path start with."""
    return "".join(f"{name}/" for name in path)


def module_versions(skeleton: object) -> dict[str, Any]:
    """By prefix, the modules that torch's state dicts list in their `_metadata`, in the model's order."""
    return {
        prefix_of(path) + (name and f"{name}."): facts.get("version")
        for path, node in walk(skeleton, most_depth=3)
        for name, facts in children(getattr(node, "_metadata", None))
        if isinstance(name, str) and isinstance(facts, Mapping)
    }


def has_slots(node: object) -> bool:
    return isinstance(node, Slot) or any(has_slots(child) for _, child in children(node))


def plain_values(node: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The largest parts of a skeleton that hold no tensor, by key."""
    for name, child in children(node):
        if has_slots(child):
            yield from plain_values(child, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", child


def fitted(skeleton: Any, keys: Iterable[str]) -> Any:
    """The skeleton with slots for exactly `keys`. A new key goes into the deepest dict that its start names."""
    if type(skeleton) is dict and not skeleton:
        return {key: Slot(key) for key in keys}
    rank = {key: index for index, key in enumerate(keys)}
    if is_flat(skeleton) and skeleton.keys() == rank.keys():
        return skeleton
    known = set(slot_keys(skeleton))
    if known == rank.keys():
        return skeleton
    if not isinstance(skeleton, Mapping):
        skeleton = skeleton if known >= rank.keys() and not isinstance(skeleton, Slot) else {}
    dicts = {prefix_of(path) for path, node in walk(skeleton) if isinstance(node, Mapping)}
    added: dict[str, list[str]] = {}
    for key in rank.keys() - known:
        starts = (key[: at + 1] for at in range(len(key) - 1, -1, -1) if key[at] == "/")
        added.setdefault(next((start for start in starts if start in dicts), ""), []).append(key)

    def visit(node: Any, prefix: str) -> Any:
        if isinstance(node, Slot):
            return node if node.key in rank else None  # None keeps the positions in a list
        if not isinstance(node, Mapping | list | tuple):
            return node
        items = [(name, visit(child, f"{prefix}{name}/")) for name, child in children(node)]
        if isinstance(node, Mapping):
            items = [(name, new) for name, new in items if new is not None or node[name] is None]
            if new_keys := added.pop(prefix, None):
                items += [(key[len(prefix) :], Slot(key)) for key in new_keys]
                items.sort(key=lambda item: rank[item[1].key] if isinstance(item[1], Slot) else len(rank))
        return rebuilt(node, items)

    return visit(skeleton, "")


def mapped(node: Any, change: Callable[[Any], Any]) -> Any:
    """The same structure with `change` applied to all that is not a container."""
    if isinstance(node, Mapping | list | tuple):
        return rebuilt(node, [(name, mapped(child, change)) for name, child in children(node)])
    return change(node)


def with_slots(skeleton: Any, value_for: Callable[[str], Any]) -> Any:
    """The same structure with the value for each slot's key in its place."""
    return mapped(skeleton, lambda node: value_for(node.key) if isinstance(node, Slot) else node)


def filled(skeleton: Any, values: Mapping[str, Any]) -> Any:
    """The inverse of `flatten`."""
    return with_slots(fitted(skeleton, values), values.__getitem__)


def is_flat(skeleton: object) -> bool:
    """Whether the keys alone say everything."""
    return isinstance(skeleton, Mapping) and all(
        isinstance(node, Slot) and node.key == name for name, node in skeleton.items()
    )
