"""Finding the base's key for each name in an adapter."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from xframe_ckpt.checkpoint import Checkpoint, unwrapped
from xframe_ckpt.transforms import library_keys
from xframe_ckpt.transforms.diffs.lora.parts import Adapter, plain
from xframe_ckpt.transforms.locating.models import Wanted, locate
from xframe_ckpt.transforms.locating.places import Location

_NESTING = re.compile(r"(?<![^.])(model|vision_model)\.")


class Finder:
    """The base may lack a prefix, such as "transformer.", that the adapted class has, or nest its parts otherwise."""

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self.base, self.adapter = base, adapter
        weights = dict.fromkeys(f"{plain(module)}.weight" for module in adapter.layers)
        is_elsewhere = weights and weights.keys().isdisjoint(base)
        self._location = locate(base, Wanted(weights, is_partial=True)) if is_elsewhere else Location()

    @cached_property
    def _by_plain_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key in self.base:
            found.setdefault(_without_nesting(key), []).append(key)
        return found

    def key(self, name: str) -> str:
        """`name` itself if the base has no such tensor."""
        moved = self._location.prefix + name.removeprefix(self._location.model_prefix)
        for found in (moved, name, name.partition(".")[2]):
            if found in self.base and (found == name or "." in found):
                return found
        alike = self._by_plain_name.get(_without_nesting(name), [])
        if not alike and self.adapter.settings.is_paddle and name.count(".") > 1:
            alike = self._by_plain_name.get(
                _without_nesting(name.partition(".")[2]), []
            )  # PaddleNLP's "llama." for "model."
        return alike[0] if len(alike) == 1 else name

    def present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.key(name) in self.base]

    @cached_property
    def absent(self) -> int:
        """How many of the adapter's layers and tensors the base lacks."""
        layers = sum(not self.present(self.adapter.targets(module)) for module in self.adapter.layers)
        return layers + len(self.adapter.whole) - len(self.present(self.adapter.whole))


def _without_nesting(key: str) -> str:
    return _NESTING.sub("", unwrapped(key))


def in_stored_keys(base: Checkpoint, loaded: Checkpoint, merged: Checkpoint, model: Checkpoint) -> Checkpoint:
    """`merged`, which came from `loaded` and has the live model's keys, with the keys that `base` has."""
    before, after = (library_keys.as_saved(replace(c, libraries=model.libraries), base) for c in (loaded, merged))
    entries = {}
    for key, entry in after.entries.items():
        old = base.entries.get(key)
        if key in merged and merged[key] == entry.tensor:
            entries[key] = merged.entries[key]
        elif old and before.get(key) == entry.tensor:
            entries[key] = old
        else:
            entries[key] = old.after("merged with a LoRA", entry.tensor, tie=None) if old else entry
    return merged.with_entries({key: entries[key] for key in (*base, *entries) if key in entries})
