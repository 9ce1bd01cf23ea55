"""The working copy of a checkpoint's entries that rules edit."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xframe_ckpt.base import Fix, LayoutError, RuleError
from xframe_ckpt.checkpoint import KEEP, LINEAR_AXES, OUT_IN, Checkpoint, Entry
from xframe_ckpt.rules.heads import Heads, from_config, has_parts
from xframe_ckpt.rules.patterns import Captures, escape, pattern
from xframe_ckpt.tensors.shards import axis_of


class Edit(NamedTuple):
    """Some entries go, and others take their place."""

    old: tuple[str, ...]
    new: tuple[tuple[str, Entry], ...]


class Table:
    def __init__(self, checkpoint: Checkpoint, target: Mapping[str, Entry] | None = None) -> None:
        self.source = checkpoint
        self.target = target or {}  # the destination's entries, where there is a destination to ask
        self.entries = dict(checkpoint.entries)
        self.bias_rules: set[tuple[str, str]] = set()  # the kind and pattern of each rule that names a bias
        self._rank: dict[str, tuple[int, ...]] = {}  # the keys' order, once an edit may have changed it

    def checkpoint(self) -> Checkpoint:
        if not self._rank:
            return self.source.with_entries(dict(self.entries))
        return self.source.with_entries(
            {key: self.entries[key] for key in sorted(self.entries, key=self._rank.__getitem__)}
        )

    def find(self, text: str) -> list[tuple[str, Captures]]:
        compiled = pattern(text)
        if compiled.literal is not None:
            return [(compiled.literal, {})] if compiled.literal in self.entries else []
        return [(key, found) for key in self.entries if (found := compiled.match(key)) is not None]

    def apply(self, edits: Iterable[Edit]) -> None:
        """Make the edits all at once, so that keys may take each other's names."""
        edits = list(edits)
        self._rank = self._rank or {key: (index,) for index, key in enumerate(self.entries)}
        leaving = {key for edit in edits for key in edit.old}
        arriving: dict[str, Entry] = {}
        ranks = {}
        for edit in edits:
            sources = tuple(dict.fromkeys(source for key in edit.old for source in self.sources(key)))
            for index, (key, entry) in enumerate(edit.new):
                if key in arriving or (key in self.entries and key not in leaving):
                    other = (arriving[key].sources if key in arriving else self.sources(key))[0]
                    raise RuleError(f"{sources[0]!r} and {other!r} would both be {key!r}. Drop or rename one.")
                arriving[key] = entry.but(sources=sources)
                ranks[key] = (*min(self._rank[old] for old in edit.old), index)
        for key in leaving:
            del self.entries[key]
        self.entries.update(arriving)
        self._rank.update(ranks)

    def put(self, old: str | Iterable[str], new: Mapping[str, Entry]) -> None:
        self.apply([Edit((old,) if isinstance(old, str) else tuple(old), tuple(new.items()))])

    def update(self, key: str, entry: Entry, **fields: Any) -> None:
        """`put` for an entry that keeps its key, and so its place."""
        self.entries[key] = entry.but(sources=self.sources(key), **fields)

    def rename(self, old: str, new: str) -> None:
        self.put(old, {new: self.entries[old]})

    def prefixes(self, ending: str) -> list[str]:
        """What stands before `ending`, in the keys that end with those whole segments."""
        keys = self.entries if ending in "".join(self.entries) else ()  # a quick way to find that none does
        found = (key.removesuffix(ending) for key in keys if key.endswith(ending))
        return [prefix for prefix in found if prefix[-1:] in ("", ".", "/")]

    def has_own_rule(self, kind: str, bias: str) -> bool:
        if (kind, escape(bias)) in self.bias_rules:
            return True
        wildcards = (pattern(text) for other, text in self.bias_rules if other == kind and ("*" in text or "{" in text))
        return any(each.match(bias) is not None for each in wildcards)

    def sources(self, key: str) -> tuple[str, ...]:
        return self.entries[key].sources or (key,)

    def heads(self, entries: Sequence[Entry]) -> Heads:
        """What the config says of the attention layer that these entries of the table belong to."""
        config = self.source.config
        keys = (key for key, own in self.entries.items() if any(own is entry for entry in entries))
        return from_config(config, next(keys, "") if has_parts(config) else "")

    def axis(self, entry: Entry, dim: int | str) -> int:
        """The axis that `dim` means: a number, or "out" or "in" by the entry's role."""
        if not isinstance(dim, str):
            return axis_of(dim, entry.shape)
        if len(entry.shape) == 1:
            return 0
        axes = entry.axes if entry.axes and len(entry.axes) == len(entry.shape) else None
        if axes is None and len(entry.shape) != 2:
            raise RuleError(
                f"Cannot tell which axis of the shape {list(entry.shape)} is {dim!r}. Give dim as a number."
            )
        if entry.axes == KEEP:  # an embedding's rows are its outputs, when it serves as a head
            axes = OUT_IN
        elif entry.is_open:
            axes = LINEAR_AXES.get(self.source.layout or "")
        if axes is None:
            fixes = [
                Fix(f"say that {name} wrote it", {"layout": name}) for name in LINEAR_AXES if not self.source.layout
            ]
            raise LayoutError(
                f"Cannot tell which axis is {dim!r}, because the weight's layout is not known. Give dim as a number.",
                *fixes,
            )
        return axes.index(dim)
