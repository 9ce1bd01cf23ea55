"""Restoring named parts from any training checkpoint."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.load import adapter_for
from xframe_ckpt.api.planning import about_part, plan_restore
from xframe_ckpt.api.processes import process_group_for
from xframe_ckpt.api.restore_report import RestoreReport, leftovers
from xframe_ckpt.api.sources import Source, open_source, verified
from xframe_ckpt.api.steps.reading import step_of, with_own_state
from xframe_ckpt.base import CheckpointError, ProcessGroup, check_choice, some
from xframe_ckpt.base.paths import is_address, is_dir, parse
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.formats import hub
from xframe_ckpt.models.loading import Strictness
from xframe_ckpt.models.parts.kinds import (
    ModelPart,
    OptimizerPart,
    Part,
    Restoring,
    TensorsPart,
    adapters_of,
    handlers_for,
)
from xframe_ckpt.models.parts.plan import PartPlan, run_plans
from xframe_ckpt.rules.sequence import RuleList, RuleSource
from xframe_ckpt.transforms import trainers
from xframe_ckpt.transforms.diffs.chain import check_not_diff
from xframe_ckpt.transforms.diffs.lora import is_adapter
from xframe_ckpt.transforms.locating.names import meaning
from xframe_ckpt.transforms.pipeline import Options
from xframe_ckpt.transforms.roles import classes
from xframe_ckpt.transforms.trainers import lightning, runs
from xframe_ckpt.transforms.trainers.state import for_restore


@public
def restore(
    source: Source,
    parts: Mapping[str, Any],
    *,
    strict: bool = True,
    rules: Mapping[str, RuleSource] | None = None,
    layout: str | None = None,
    on_mismatch: str = "error",
    select: Mapping[str, str] | None = None,
    roles: Mapping[str, Mapping[str, str]] | None = None,
    optimizer_step: int | None = None,
    optimizer_order: str | None = None,
    recipe: str | None = None,
) -> RestoreReport:
    """Restore models, optimizers and other training state from either framework's checkpoint.

    Each part is found in the checkpoint by its keys and shapes, and by its name if several places fit. All the parts
    are checked before any of them changes. SGD, Adam and AdamW can move between the frameworks; other optimizers
    restore only within their own.

    Args:
        source: A training checkpoint: a file, a trainer's or a `CheckpointManager`'s folder, or any other source.
        parts: A dict from a name of your choice to the object to fill in place: a model, an optimizer, a scheduler, a
            gradient scaler, a tensor, a random generator, or any other object with a state dict. A model with `ema`,
            `swa` or `avg` as a word of its name takes the averaged weights.
        strict: If True, missing keys, unexpected keys and a part with no saved state are errors. If False, they are
            only reported.
        rules: Rules for each model, by the part's name: `{"network": [xc.Rename(...)]}`.
        layout: The layout that the checkpoint is in, `"torch"` or `"paddle"`, if it does not say so itself. `"same"`
            turns the layout conversion off.
        on_mismatch: `"error"`, or `"skip"` to load only the tensors that have the right shape, and to leave alone an
            optimizer that no longer fits.
        select: Where each part is in the checkpoint, by the part's name: `{"network": "Student."}`. It is needed only
            if several places fit.
        roles: Roles for each model's matrices, by the part's name: `{"network": {"*.proj": "linear_out_in"}}`.
        optimizer_step: Adam's step count, for when the checkpoint cannot give it. That happens after a long run in
            Paddle, which stores only powers of the betas, and for a parameter that rules join from several with
            different counts.
        optimizer_order: For a torch optimizer that only numbers its parameters, or a moving average saved as a plain
            list: `"file"` if they are in the order of the checkpoint's keys, or `"model"` if in the live model's. It is
            needed only if both fit.
        recipe: The name of a shipped set of rules for a trainer that has keys of its own, such as `"megatron"`.

    Returns:
        A `RestoreReport`. Its `values` hold the checkpoint's plain values, such as the epoch.

    Raises:
        MismatchError: A part does not fit its saved state, or several places fit it equally well.
        SourceError: The checkpoint cannot be read, or has no state for a part.

    Example:
        import paddle, torch

        torch.save({"model": torch.nn.Linear(4, 2).state_dict(), "epoch": 3}, "last.pt")
        report = xc.restore("last.pt", {"network": paddle.nn.Linear(4, 2)})
        print(report.values["epoch"])
    """
    request = Request(strict, on_mismatch, layout, rules, roles, select, optimizer_step, optimizer_order, recipe)
    handlers, group = handlers_for(parts), process_group_for(parts)
    opened = group.run_on_all(lambda: _open(source, handlers, group))
    if isinstance(source, str | os.PathLike):
        opened = with_own_state(opened, handlers, group, strict=strict)
    report = restore_parts(opened, handlers, request, group)
    step = dict(tree.children(opened.skeleton)).get("step")
    return replace(report, step=step if type(step) is int else step_of(opened))


class Request(NamedTuple):
    """The options of `restore`."""

    strict: bool
    on_mismatch: str
    layout: str | None
    rules: Mapping[str, RuleSource] | None
    roles: Mapping[str, Mapping[str, str]] | None
    select: Mapping[str, str] | None
    optimizer_step: int | None
    optimizer_order: str | None
    recipe: str | None = None

    def by_part(self, names: Collection[str]) -> dict[str, Options]:
        for option, mapping in (("rules", self.rules), ("roles", self.roles), ("select", self.select)):
            if not isinstance(mapping, Mapping | None):
                raise CheckpointError(
                    f"{option} must be a dict by part name, as in {option}={{{next(iter(names), 'network')!r}: ...}}."
                )
            for name in mapping or ():
                check_choice(f"A part in {option}", name, names)
        if self.optimizer_order is not None:
            check_choice("optimizer_order", self.optimizer_order, ("file", "model"))
        rules, roles, select = self.rules or {}, self.roles or {}, self.select or {}
        return {
            name: Options(
                self.layout, roles.get(name), RuleList(rules.get(name, ())), self.recipe, select=select.get(name)
            )
            for name in names
        }


def restore_parts(
    source: Checkpoint,
    parts: Mapping[str, Part],
    request: Request,
    group: ProcessGroup,
    more: Mapping[str, PartPlan] = {},
) -> RestoreReport:
    """`more` are plans to carry out with the parts' own."""
    layout = next((adapter.layout for adapter in adapters_of(parts)), None)
    strictness = Strictness.of(request.strict, request.on_mismatch)
    restoring = Restoring(source, strictness, layout, {}, request.optimizer_step, request.optimizer_order)
    plan = group.run_on_all(lambda: plan_restore(parts, request.by_part(parts), restoring))
    # A dict of tensors may be a log, so it stays among the values even once it is filled.
    collections = {name: prefix for name, prefix in plan.prefixes.items() if isinstance(parts.get(name), TensorsPart)}
    values, unused = leftovers(source, [prefix for name, prefix in plan.prefixes.items() if name not in collections])
    unused = [name for name in unused if f"{name}/" not in collections.values()]
    outcomes = run_plans({**plan.plans, **more}, about_part)
    notes = {name: [*plan.notes.get(name, ()), *outcome.notes] for name, outcome in outcomes.items()}
    notes["the checkpoint"] = [*source.notes, *[f"No part took {some(unused)}."] * bool(unused)]
    results = {name: outcome.result for name, outcome in outcomes.items() if outcome.result is not None}
    notes = {name: found for name, found in notes.items() if found}
    unusable = [name for name in parts if name in outcomes and outcomes[name].has_lost_values]
    return RestoreReport(plan.origins, results, notes, plan.skipped, values, unusable=unusable)


def _open(source: Source, parts: Mapping[str, Part], group: ProcessGroup) -> Checkpoint:
    """Open the weights, with the state that a trainer keeps in other files beside them."""
    has_optimizer = any(isinstance(part, OptimizerPart) for part in parts.values())
    is_on_hub = isinstance(source, str) and source.startswith(hub.SCHEME)
    path = parse(source) if is_address(source) and not is_on_hub else None
    if path and path.suffix == ".pdopt":
        source = path.with_suffix(".pdparams")
    elif path and has_optimizer and is_dir(path):
        # A finished run has its last weights at the top, and its state in its steps.
        step = runs.latest_step(path) or path
        source = (runs.named_step(step) if is_dir(step) else None) or step
    weights = open_source(source)
    if weights.layout == "paddle":  # a LoRA of Paddle's libraries has the keys of the model that is being trained
        weights = replace(weights, origin=replace(weights.origin, adapter_config=None))
    models = [part.live for part in parts.values() if isinstance(part, ModelPart)]
    if is_adapter(weights) and len(models) == 1:  # peft's, which has other keys and leaves out the frozen weights
        entries = adapter_for(models[0], weights).entries
        weights = weights.with_entries(entries, skeleton={}, origin=replace(weights.origin, adapter_config=None))
    weights = verified(check_not_diff(weights), group)
    for add_state in trainers.STATE_READERS if is_address(source) or isinstance(source, Checkpoint) else ():
        weights = add_state(weights)
    averages = [part for name, part in parts.items() if isinstance(part, ModelPart) and meaning(name).is_average]
    weights = lightning.with_averaging_state(weights, {key for part in averages for key in part.live.state_dict_view})
    has_torch_part = any(adapter.name == "torch" for adapter in adapters_of(parts))
    if has_optimizer and "trainer_state" in weights.origin.training_state and not has_torch_part:
        weights = classes.in_class_order(weights)
    return for_restore(weights, with_optimizer=has_optimizer)
