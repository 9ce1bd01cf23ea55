"""What a transformation is for."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from xframe_ckpt.checkpoint import Checkpoint, Entry
from xframe_ckpt.checkpoint.companions import mark_quantized


@dataclass(frozen=True)
class Target:
    layout: str | None = None  # None keeps the source's
    model: Checkpoint | None = None  # the keys, shapes and axes of the model that will take the result, if known
    is_live: bool = False  # the result goes straight into that model, and not into a file

    @cached_property
    def entries(self) -> Mapping[str, Entry]:
        return self.model.entries if self.model else {}

    @cached_property
    def quantized(self) -> set[str]:
        """The keys of the model's codes and scales."""
        return {key for key, e in mark_quantized(self.model).entries.items() if e.quantized} if self.model else set()

    def has(self, key: str, layer: str | None = None) -> bool:
        return key in self.entries and layer in (None, self.entries[key].layer)

    def wants_builtin(self, layout: str, source_layout: str | None) -> bool:
        """Whether, with no model to ask, keys should take the names that `layout`'s built-in layers have."""
        return not self.entries and self.layout == layout != source_layout
