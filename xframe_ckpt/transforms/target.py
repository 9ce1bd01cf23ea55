"""What the layout step aims at."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xframe_ckpt.checkpoint import Entry


@dataclass(frozen=True)
class Aim:
    layout: str | None
    entries: Mapping[str, Entry] = field(default_factory=dict)  # a destination model's, if there is one
    is_model: bool = False  # the result goes into that model, not into a file

    def has(self, key: str, layer: str | None = None) -> bool:
        return key in self.entries and layer in (None, self.entries[key].layer)

    def wants_stock(self, layout: str, source_layout: str | None) -> bool:
        """Whether, with no model to ask, keys should take the names that `layout`'s stock layers have."""
        return not self.entries and self.layout == layout != source_layout
