"""The `Checkpoint` class."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from xframe_ckpt.base import CheckpointError, SourceError, about, count, did_you_mean, some
from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.base.text import byte_size
from xframe_ckpt.checkpoint import tree
from xframe_ckpt.checkpoint.entry import Entry
from xframe_ckpt.checkpoint.library import Library
from xframe_ckpt.checkpoint.origin import Origin
from xframe_ckpt.checkpoint.tree import Slot
from xframe_ckpt.tensors import LazyTensor
from xframe_ckpt.tensors.leaves import one_for_each_file


class MissingKeyError(CheckpointError, KeyError):
    __str__ = CheckpointError.__str__


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, LazyTensor]):
    """A read-only, ordered mapping from key to tensor, whose values are read only on demand.

    `xc.open`, `xc.make_diff`, `xc.apply_diff` and `xc.average` return one, and any call that takes a source accepts
    one. The keys of nested dicts are joined with `/`, as in `"state_dict/fc.weight"`. Each value is a `LazyTensor`.

    Attributes:
        layout: `"torch"`, `"paddle"`, or None if the source does not say which framework it is for.
        extras: A dict of the values that are not tensors, such as an epoch or a config, by key.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> checkpoint = xc.open({"model": {"fc.bias": np.zeros(2)}, "epoch": 3})
        >>> list(checkpoint), list(checkpoint.select("model")), checkpoint.extras
        (['model/fc.bias'], ['fc.bias'], {'epoch': 3})
    """

    entries: Mapping[str, Entry]
    skeleton: Any = field(default_factory=dict)
    layout: str | None = None

    # The rest is internal.
    label: str = "the checkpoint"  # what errors call it
    origin: Origin = field(default_factory=Origin)
    files: tuple[AnyPath, ...] = ()
    folder: AnyPath | None = None  # where its config and tokenizer files are, if it was opened as a folder
    config: Mapping[str, Any] = field(default_factory=dict)
    config_name: str = "config.json"
    sections: Mapping[str, Any] = field(default_factory=dict)  # saved with it: a diff's table, a rank's number
    checksums: tuple[Callable[[], str | None], ...] = ()  # each reads some bytes and names any fault
    links: Mapping[str, Collection[str]] = field(default_factory=dict)  # of a chain: the keys that each brought
    converted_from: str | None = None  # the layout that it had before this job changed it
    is_decoded: bool = False  # it has quantized weights as their real values, which may yet be stored quantized
    module_versions: Mapping[str, Any] = field(default_factory=dict)  # by the prefixes of a torch model
    libraries: Mapping[str, Library] = field(default_factory=dict)  # of a live model, by the prefix of each part
    selected_from: tuple[Checkpoint, str] | None = None  # the whole model, and the prefix that its keys have lost
    notes: tuple[str, ...] = ()  # for the report

    def __getitem__(self, key: str) -> LazyTensor:
        if key not in self.entries:
            raise MissingKeyError(f"{self.label} has no tensor {key!r}.{did_you_mean(str(key), self)}")
        return self.entries[key].tensor

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def get(self, key: str, default: Any = None) -> Any:
        return self.entries[key].tensor if key in self.entries else default

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.label!r}: {count(len(self), 'tensor')}, {byte_size(self.nbytes)}>"

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.values())

    @property
    def extras(self) -> dict[str, Any]:
        """The values that are not tensors, by key: an epoch, a config, a log."""
        return dict(tree.plain_values(self.skeleton))

    def with_separator(self, prefix: str) -> str:
        """`prefix` with the "/" or "." that follows it in the keys."""
        if not isinstance(prefix, str):
            raise SourceError(f"The prefix to select must be a string, not {prefix!r}.")
        starts = [prefix] if prefix.endswith(("/", ".")) else [prefix + "/", prefix + "."]
        start = next((start for start in starts if any(key.startswith(start) for key in self)), None)
        if start is None and prefix:
            parts = dict.fromkeys(key.partition("/" if "/" in key else ".")[0] for key in self)
            hint = did_you_mean(prefix, parts)
            raise SourceError(f"{self.label} has no tensors under {prefix!r}. It has {some(parts, 10)}.{hint}")
        return start or ""

    def select(self, prefix: str) -> Checkpoint:
        """Take the tensors under a prefix, and remove the prefix from their keys.

        Args:
            prefix: The name of a nested dict or the start of the keys, such as `"state_dict"`, `"encoder."` or
                `"state_dict/model"`. The final `/` or `.` may be left out.

        Returns:
            A `Checkpoint`.

        Raises:
            SourceError: No key has that prefix.
        """
        if not prefix:
            return self
        start = self.with_separator(prefix)
        entries = {key[len(start) :]: entry for key, entry in self.entries.items() if key.startswith(start)}
        part = self.skeleton
        for name in start.split("/")[:-1] if start.endswith("/") else [None]:
            part = next((child for at, child in tree.children(part) if str(at) == name), {})
        skeleton = tree.with_slots(part, lambda key: Slot(key[len(start) :]))
        whole, lost = self.selected_from or (self, "")
        selected_from = None if start.endswith("/") else (whole, lost + start)
        return replace(self, entries=entries, skeleton=skeleton, links={}, libraries={}, selected_from=selected_from)

    def with_entries(self, entries: Mapping[str, Entry], **changes: Any) -> Checkpoint:
        return replace(self, entries=entries, **changes)

    def only(self, keys: Iterable[str]) -> Checkpoint:
        return self.with_entries({key: self.entries[key] for key in keys})

    def updated(self, entries: Mapping[str, Entry], **changes: Any) -> Checkpoint:
        return self.with_entries({**self.entries, **entries} if entries else self.entries, **changes)

    def noting(self, *notes: str) -> Checkpoint:
        return replace(self, notes=(*self.notes, *notes))

    def check(self) -> None:
        """Raise now whatever reading the tensors would raise later."""
        keys = {id(entry.tensor): key for key, entry in reversed(list(self.entries.items()))}
        for tensor in one_for_each_file(entry.tensor for entry in self.entries.values()):
            with about(f"Cannot read {keys[id(tensor)]!r} of {self.label}"):
                tensor.check()
