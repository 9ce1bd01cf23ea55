"""Planning how a diff changes a live model in place."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from xframe_ckpt.api.planning import plan_restore
from xframe_ckpt.api.sources import open_weights
from xframe_ckpt.base import DiffError, some, warn
from xframe_ckpt.checkpoint import Checkpoint, unwrapped
from xframe_ckpt.checkpoint.companions import mark_quantized
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.loading import DirectLoad, ModelLoad, Strictness, plan_load
from xframe_ckpt.models.parts.kinds import ModelPart, Restoring
from xframe_ckpt.models.parts.plan import PartPlan
from xframe_ckpt.models.writing import Write
from xframe_ckpt.tensors import LAZY, Constant
from xframe_ckpt.tensors.gathered import Gatherer
from xframe_ckpt.transforms.diffs import additive, chain
from xframe_ckpt.transforms.locating.places import Location
from xframe_ckpt.transforms.pipeline import Options, transform
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.target import Target


def plan_for_sharded_model(model: Any, diff: Checkpoint, gatherer: Gatherer) -> PartPlan:
    """Checking and decoding a recorded diff needs whole tensors, so they are gathered one at a time."""
    base = open_weights(model)
    base = base.with_entries({key: own.but(tensor=gatherer.whole(own.tensor)) for key, own in base.entries.items()})

    def make_plan() -> PartPlan:
        restoring = Restoring(chain.chain([base, diff], gatherer=gatherer), Strictness(False))
        return plan_restore({"": ModelPart(model, whole=True)}, {"": Options()}, restoring).plans[""]

    def computed(write: Write) -> Write:
        with gatherer.holding(write.value):
            return write._replace(value=LAZY.from_host(gatherer.group.run_on_all(write.value.bits), write.value.dtype))

    plan = gatherer.group.run_on_all(make_plan)
    return replace(plan, assignments=list(map(computed, plan.writes()))) if isinstance(plan, DirectLoad) else plan


def plan_addition(live: LiveModel, diff: Checkpoint, existing_keys: Iterable[str], options: Options) -> ModelLoad:
    """Add the diff's tensors under `existing_keys` to the model's, and let its others replace the model's."""
    model = live.state_dict_view
    if options.layout is None and not diff.files:
        if not any(entry.axes for entry in diff.entries.values()):
            # Tensors may be another framework's and yet shaped for this model, so the shapes decide first.
            diff = replace(diff, layout=infer_roles(replace(diff, layout=None), model).layout or diff.layout)
        diff = replace(diff, layout=infer_roles(diff, model).layout or model.layout)
    diff = transform(diff, Location(), Target(model.layout, model, is_live=True), options)
    names = set(map(unwrapped, existing_keys))
    existing = {tensor for key, tensor in model.items() if unwrapped(key) in names}
    # A change of layout adds num_batches_tracked as a constant, which is no part of the diff.
    entries = {key: entry for key, entry in diff.entries.items() if not isinstance(entry.tensor, Constant)}
    listed = {key: {unwrapped(old) in names for old in entry.sources or (key,)} for key, entry in entries.items()}
    added = [key for key in entries if model.get(key) in existing or (key in model and True in listed[key])]
    if mixed := [key for key in added if model[key] not in existing and False in listed[key]]:
        raise DiffError(f"existing_keys has only some of the tensors that make up {some(mixed, 3)}. List all or none.")
    replaced = [key for key in entries if key in model and key not in added]
    diff = diff.noting(*_check_spelling(names, model, diff, replaced))
    additive.check_not_quantized(mark_quantized(model), added)
    totals = additive.Sums()
    entries |= {key: entries[key].after("added", totals.add(key, model[key], entries[key].tensor)) for key in added}
    return plan_load(live, diff.with_entries(entries), Strictness(False, not_empty=False), offer_unexpected=False)


def _check_spelling(existing_keys: set[str], model: Checkpoint, diff: Checkpoint, replaced: list[str]) -> list[str]:
    """A misspelled key would replace a weight with its delta. If only some keys are unknown, this warns."""
    diff_keys = (old for key, entry in diff.entries.items() for old in entry.sources or (key,))
    unknown = sorted(existing_keys.difference(map(unwrapped, [*model, *diff_keys])))
    if not (unknown and replaced):
        return []
    doubt = (
        f"existing_keys has {some(unknown, 3)}, which neither the model nor the diff has. "
        f"It does not have {some(replaced, 3)}, so the diff's values replace those instead of being added."
    )
    if len(unknown) == len(existing_keys):
        raise DiffError(f"{doubt} Spell the keys as the model does, or give no keys.", keys=unknown)
    return warn([doubt])
