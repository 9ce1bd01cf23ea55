"""What the two frameworks' folders have in common: pickled metadata, and flat keys that stand for nested ones."""

from collections.abc import Sequence
from typing import Any

from xframe_ckpt.base.paths import AnyPath, open_file
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, Origin, tree
from xframe_ckpt.formats.pickles import resolver
from xframe_ckpt.formats.pickles.unpickler import Unpickler, hashable
from xframe_ckpt.formats.reading import ByteRange, parsing, whole_numbers
from xframe_ckpt.tensors import Shape

STALE = "The data and the metadata come from two saves. Copy the folder again."


def read_metadata(path: AnyPath) -> Any:
    with parsing(path):
        return Unpickler(ByteRange.of(open_file(path)), resolver.BUILDERS).load().state


def shape_of(value: Any) -> Shape:
    """From a tuple, a list or a pickled torch.Size."""
    return whole_numbers(value if isinstance(value, tuple | list) else value.arguments[0])


class _List(dict[int, Any]):
    """A list, while its items are still arriving in any order."""


def put_at(root: dict[Any, Any], path: Sequence[Any], value: Any) -> None:
    if len(path) > tree.MOST_DEPTH:
        raise ValueError("a key is nested too deep")
    for name, following in zip(path, path[1:]):  # noqa: RUF007
        root = root.setdefault(hashable(name), _List() if isinstance(following, int) else {})
    root[hashable(path[-1])] = value


def _with_lists(node: Any) -> Any:
    if isinstance(node, _List) and sorted(node) == list(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {name: _with_lists(child) for name, child in node.items()} if type(node) in (dict, _List) else node


def nested_checkpoint(root: dict[Any, Any], layout: str, format: Format, files: tuple[AnyPath, ...]) -> Checkpoint:
    skeleton, entries = tree.flatten(_with_lists(root), Entry.if_tensor)
    return Checkpoint(entries, skeleton, layout, origin=Origin(format), files=files)
