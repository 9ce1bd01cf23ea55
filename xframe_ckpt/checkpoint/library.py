"""How a model's library, such as transformers, converts between the keys in its files and the model's own keys."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from xframe_ckpt.checkpoint.entry import Entry

if TYPE_CHECKING:
    from xframe_ckpt.checkpoint.mapping import Checkpoint


class ModelClass(NamedTuple):
    """The class that a config names, built without memory."""

    model: "Checkpoint"
    when_untied: Mapping[str, Any] | None  # the settings that keep its function without its ties; None if none do


class Conversion(NamedTuple):
    """Some keys of a file, and what the library makes of them."""

    sources: tuple[str, ...]
    key: str  # of the result, or of the first if there are several
    run: Callable[[Sequence[Entry]], dict[str, Entry]] | None = None  # None if only the key changes


class Library(Protocol):
    """For one model. Keys are relative to it, and tensors are in the library's layout."""

    name: str

    def on_load(self, keys: Collection[str], model_keys: Collection[str]) -> list[Conversion]:
        """What loading does to those of a file's keys that it changes."""

    def on_save(self, entries: Mapping[str, Entry], like: Collection[str] | None = None) -> dict[str, Entry]:
        """The model's entries as the library saves them, or as a file with the keys `like` holds them."""

    def ignored(self, keys: Collection[str]) -> set[str]:
        """Of keys for which the model has no place, those that the library leaves out in silence."""
