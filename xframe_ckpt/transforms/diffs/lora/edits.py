"""What an adapter does to each of the base's tensors, before its ties are looked at."""

from collections.abc import Mapping
from dataclasses import dataclass

from xframe_ckpt.base import DiffError, some
from xframe_ckpt.checkpoint import OUT_IN, Entry
from xframe_ckpt.checkpoint.companions import bias_key
from xframe_ckpt.tensors import LazyTensor, measures, sums
from xframe_ckpt.transforms.diffs.lora import products
from xframe_ckpt.transforms.diffs.lora.keys import Finder
from xframe_ckpt.transforms.diffs.lora.parts import TOKENS, Adapter, plain
from xframe_ckpt.transforms.diffs.lora.products import Update
from xframe_ckpt.transforms.diffs.lora.settings import USE_ITS_LIBRARY
from xframe_ckpt.transforms.lazy_ops import transposed


@dataclass
class Edit:
    """The steps happen in this order."""

    value: LazyTensor | None = None  # replaces the base's
    is_copy: bool = False  # or else the value is for all that is tied to it as well
    rows: tuple[list[int], LazyTensor] | None = None
    update: Update | None = None
    added: LazyTensor | None = None  # to a bias

    def applied(self, key: str, old: LazyTensor) -> LazyTensor:
        tensor = old if self.value is None else sums.rounded(self.value, old.dtype)
        if self.rows:
            tensor = products.with_rows(key, tensor, *self.rows)
        if self.update:
            tensor = self.update.applied(key, tensor)
        if self.added and self.added.shape != tensor.shape:
            raise DiffError(
                f"The adapter adds a bias of shape {list(self.added.shape)} to {key!r}, which does not fit the base. "
                "Is that its base model?"
            )
        return sums.plus(tensor, self.added) if self.added else tensor

    def is_like(self, other: "Edit", key: str, old: LazyTensor) -> bool:
        """Whether both make the same of `old`. Products are compared by their factors, since rounding may differ."""
        if self.update and other.update:
            if not self.update.is_like(other.update):
                return False
        elif self.update or other.update:
            return False
        ours, theirs = (Edit(edit.value, rows=edit.rows, added=edit.added).applied(key, old) for edit in (self, other))
        return measures.same_bits(ours, theirs)


def edits_of(finder: Finder, entries: Mapping[str, Entry], scale: float) -> dict[str, Edit]:
    """`entries` are the base's, with the tied tensors that its file leaves out."""
    adapter, settings = finder.adapter, finder.adapter.settings
    found: dict[str, Edit] = {}
    for name, entry in adapter.whole.items():
        key = finder.key(name)
        value = _oriented(key, entry.tensor, entries.get(key), finder) if settings.is_paddle else entry.tensor
        found[key] = Edit(value, name in adapter.copies)
    targets = {module: _target(module, finder, entries) for module in adapter.layers}
    orientations = _stack_orientations(finder, targets, entries)
    for module, name in targets.items():
        key, parts = finder.key(name), adapter.layers[module]
        edit, weight = found.setdefault(key, Edit()), entries[key]
        if TOKENS in parts:
            edit.rows = settings.token_indices(plain(module)), parts[TOKENS]
            if len(parts) == 1:
                continue
        if edit.update:
            raise DiffError(f"Two of the adapter's layers are for {key!r}. {USE_ITS_LIBRARY}")
        shape = (edit.value or weight.tensor).shape
        if name in settings.parameters(plain(module)):
            is_transposed = len(shape) == 3 and _is_stack_transposed(name, parts, weight, orientations, adapter)
        else:
            name = plain(module)
            is_transposed = products.is_in_out(name, parts, weight.but(tensor=edit.value or weight.tensor), settings)
        edit.update = Update.of(name, parts, shape, is_transposed, settings, scale)
        if delta := edit.update.bias_delta():
            if bias_key(key) not in entries:
                raise DiffError(
                    f"The adapter adds to {bias_key(key)!r}, which {finder.base.label} lacks. {USE_ITS_LIBRARY}"
                )
            found.setdefault(bias_key(key), Edit()).added = delta
    return found


def _target(module: str, finder: Finder, entries: Mapping[str, Entry]) -> str:
    """LoRAs on several parameters of one module differ only in their nesting, so their shapes tell which is which."""
    adapter = finder.adapter
    names = [name for name in adapter.targets(module) if finder.key(name) in entries]
    if not names:
        raise DiffError(
            f"The adapter has a LoRA for {plain(module)!r}, which {finder.base.label} lacks. Is that its base model?"
        )
    parameters = [name for name in names if name in adapter.settings.parameters(plain(module))]
    if len(parameters) < 2:
        return names[0]
    fitting = [
        n for n in parameters if products.fitting_orientations(n, adapter.layers[module], entries[finder.key(n)].shape)
    ]
    if len(fitting) > 1:
        raise DiffError(
            f"Cannot tell which parameter the LoRA {module!r} is for: it fits each of {some(fitting)}. "
            f"{USE_ITS_LIBRARY}"
        )
    return (fitting or parameters)[0]


def _stack_orientations(finder: Finder, targets: Mapping[str, str], entries: Mapping[str, Entry]) -> set[bool]:
    """For the stacks of experts that are not square, whether B @ A must be transposed to fit."""
    found: set[bool] = set()
    for module, name in targets.items():
        shape = entries[finder.key(name)].shape
        if len(shape) == 3 and shape[1] != shape[2] and name in finder.adapter.settings.parameters(plain(module)):
            found |= products.fitting_orientations(name, finder.adapter.layers[module], shape)
    return found


def _is_stack_transposed(
    name: str, parts: Mapping[str, LazyTensor], weight: Entry, others: set[bool], adapter: Adapter
) -> bool:
    """It depends on the version of peft and on the layer's class, so a square stack goes as the others do."""
    ways = (
        others
        if weight.shape[1] == weight.shape[2]
        else products.fitting_orientations(name, parts, weight.shape) or {False}
    )
    if len(ways) == 1:
        return next(iter(ways))
    version = str(adapter.settings.config.get("peft_version")).split(".")[:2]
    is_recent = all(map(str.isdecimal, version)) and [*map(int, version)] >= [0, 22]
    if is_recent and (weight.axes or ())[1:] == OUT_IN:
        return False
    raise DiffError(
        f"The experts in {name!r} are square, so their shapes do not show whether the LoRA needs transposing. "
        f"{USE_ITS_LIBRARY}"
    )


def _oriented(key: str, value: LazyTensor, old: Entry | None, finder: Finder) -> LazyTensor:
    """Paddle's libraries store an output head in either orientation, and a base from torch does not show which."""
    if not (old and old.is_linear and value.ndim == 2 and finder.base.converted_from and "head" in key):
        return value
    if value.shape[0] == value.shape[1]:
        raise DiffError(
            f"The adapter's {key!r} is square, so its shape does not show whether it needs transposing. Merge it into "
            "the base that Paddle saved."
        )
    inputs = (old.axes or ()).index("in")
    return value if value.shape[inputs] == old.shape[inputs] else transposed(value)
