"""What a restore reports."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from xframe_ckpt.base import count, printable, some, table
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.checkpoint.keys import WEIGHT, container
from xframe_ckpt.models.optimizers.saved import looks_like_one
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.tensors import Unreadable
from xframe_ckpt.transforms.locating.names import meaning

_LARGEST_VALUE_BYTES = 64 << 20
_MOST_VALUES = 10  # that are printed


@dataclass
class RestoreReport:
    """The report of `xc.restore` and `CheckpointManager.restore`.

    Attributes:
        ok: True if no part was skipped or is unusable, and each model's `LoadResult` is ok.
        origins: For each part that was restored, where in the checkpoint it was found.
        results: For each model, its `LoadResult`.
        notes: For each part, remarks as sentences. Those under `"the checkpoint"` name any weights or optimizer that no
            part took.
        skipped: For each part that was left unchanged, the reason.
        values: The checkpoint's other top-level values, such as the epoch or logs. Tensors among them become numpy
            arrays or numbers.
        step: The training step, or None if the checkpoint does not say.
        unusable: The names of the optimizers and lone tensors whose dtypes were too small for some saved values.
    """

    origins: dict[str, str] = field(default_factory=dict)
    results: dict[str, LoadResult] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    unusable: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.skipped or self.unusable) and all(result.ok for result in self.results.values())

    def __str__(self) -> str:
        rows = [(name, origin, _outcome(self.results.get(name))) for name, origin in self.origins.items()]
        rows += [(name, "", "skipped") for name in self.skipped]
        remarks = [*self.skipped.items(), *((name, note) for name, notes in self.notes.items() for note in notes)]
        values = self.values if self.step is None else {"step": self.step, **self.values}
        shown = [f"{name}={reprlib.repr(value)}" for name, value in list(values.items())[:_MOST_VALUES]]
        remarks += [("other values", ", ".join(shown))] if shown else []
        lines = (printable(f"{name}: {text}") for name, text in remarks)
        return "\n".join([table(rows, ("part", "found", "result")), *lines])

    __repr__ = __str__  # so that a notebook shows the table


def _outcome(result: LoadResult | None) -> str:
    if result is None:
        return "restored"
    lists = {"missing": result.missing_keys, "unexpected": result.unexpected_keys, "unusable": list(result.unusable)}
    faults = (f"{word} {some(keys, 3)}" for word, keys in lists.items() if keys)
    return ", ".join([f"restored {count(len(result.loaded), 'tensor')}", *faults])


def leftovers(source: Checkpoint, used: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """What is at the top and under no `used` prefix: the values, and the names of the parts that no one asked for."""

    def value(key: str) -> Any:
        return source[key].numpy() if source[key].ndim else source[key].numpy().item()

    values, unused, tops = {}, [], {prefix.partition("/")[0] for prefix in used}
    weights_are_at_top = any("/" not in prefix and prefix not in source for prefix in used)
    for name, node in tree.children(source.skeleton):
        if (str(name) in tops and name not in source) or (isinstance(node, tree.Slot) and weights_are_at_top):
            continue
        if _is_a_part(source, node):
            unused.append(name)
        else:
            values[name] = tree.with_slots(node, value)
    return values, unused


def _is_a_part(source: Checkpoint, node: Any) -> bool:
    """Whether it is a model's or an optimizer's state, unreadable, or too large to read unasked."""
    tensors = {key: source[key] for key in tree.slot_keys(node)}
    if sum(t.nbytes for t in tensors.values()) >= _LARGEST_VALUE_BYTES or any(
        isinstance(t, Unreadable) for t in tensors.values()
    ):
        return True
    has_weights = any(tensor.ndim > 1 and WEIGHT.search(key) for key, tensor in tensors.items())
    nested = (each for _, each in tree.walk(node, most_depth=1) if isinstance(each, Mapping))
    is_average = isinstance(node, list | tuple) and any(meaning(container(key)).is_average for key in tensors)
    return has_weights or is_average or (bool(tensors) and any(map(looks_like_one, nested)))
