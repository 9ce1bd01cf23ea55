"""Making, applying and loading diffs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from xframe_ckpt.api import processes as teams
from xframe_ckpt.api import sources
from xframe_ckpt.api.load import load
from xframe_ckpt.api.sources import Source
from xframe_ckpt.base.errors import DiffError, check_choice
from xframe_ckpt.base.text import option_name
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.loading import Load
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.rules.wrappers import unwrapped
from xframe_ckpt.tensors.leaves import Constant
from xframe_ckpt.transforms.diffs import additive, chain, lora, recorded
from xframe_ckpt.transforms.pipeline import Steps
from xframe_ckpt.transforms.roles.inference import with_evidence
from xframe_ckpt.transforms.roles.unknown import Ways


def make_diff(base: Source, tuned: Source, *, mode: str = "exact") -> Checkpoint:
    """What turns `base` into `tuned`, to be written with `save`. Unchanged tensors are left out.

    "exact" stores the XOR of the bits and restores every one. "add" stores `tuned - base`, for other tools,
    and says in its notes how many values that will not restore.
    """
    check_choice(option_name("mode"), mode, recorded.MODES)
    before, after = (chain.check_not_diff(sources.open(side)) for side in (base, tuned))
    before = chain.aligned(before, after)
    if not any(key in before for key in after):
        raise DiffError(f"{before.label} and {after.label} have no key in common, so one is not the other's base.")
    return recorded.make(before, after, mode)


def apply_diff(base: Source, *diffs: Source, grow: bool = False, untie: bool = False) -> Checkpoint:
    """`base` with the diffs applied in turn, lazily. A file that does not say what it is counts as additive.

    `grow` extends a base tensor with zeros where an additive diff is longer, as after tokens were added.
    `untie` lets a LoRA change one of two tied tensors.
    """
    return chain.chain([sources.open(link) for link in (base, *diffs)], all_diffs=True, grow=grow, untie=untie)


def load_diff_checkpoint(
    model: Any,
    state_dict: Source,
    existing_keys: Iterable[str],
    *,
    layout: str | None = None,
    roles: Mapping[str, str] | None = None,
) -> LoadResult:
    """Add `state_dict` to the model's values for `existing_keys`, and set its other keys. In place, and not strict.

    The diff is in the model's layout unless its shapes, its file or its tensors' framework say otherwise.
    `layout` and `roles` describe it, as in `convert`. A diff from `make_diff`, or a LoRA, says for itself what to do
    with each key, so it needs none of these.
    """
    if isinstance(existing_keys, str) or not isinstance(existing_keys, Iterable):
        raise DiffError(f"existing_keys must be a collection of keys, not {existing_keys!r}.")
    live = LiveModel(model, whole=True)
    diff = teams.for_model(live).agree(lambda: sources.open(state_dict))
    if recorded.mode_of(diff) or lora.is_adapter(diff):
        return load(model, [model, diff], strict=False)
    return teams.for_model(live).agree(lambda: _addition(live, diff, existing_keys, layout, roles)).run()


def _addition(
    live: LiveModel, diff: Checkpoint, existing_keys: Iterable[str], layout: str | None, roles: Mapping[str, str] | None
) -> Load:
    if layout is None and not diff.files and not any(entry.role for entry in diff.entries.values()):
        # Tensors may be another framework's and yet shaped for this model, so the shapes speak first.
        diff = replace(diff, layout=with_evidence(replace(diff, layout=None), live.outer).layout or diff.layout)
    if layout is None:
        diff = replace(diff, layout=with_evidence(diff, live.outer).layout or live.adapter.name)
    diff = Steps(layout, roles, ways=Ways(("roles",))).run(diff, live.adapter.name, live.outer, is_model=True)
    names = set(map(unwrapped, existing_keys))
    existing = {tensor for key, tensor in live.outer.items() if unwrapped(key) in names}
    # Without the batch counters that the layout step supplies.
    entries = {key: entry for key, entry in diff.entries.items() if not isinstance(entry.tensor, Constant)}
    for key, entry in entries.items():
        if live.outer.get(key) in existing:
            entries[key] = entry.after("added", additive.summed(key, live.outer[key], entry.tensor))
    return Load(live, diff.with_entries(entries), strict=False, allow_empty=True, offer_unexpected=False)
