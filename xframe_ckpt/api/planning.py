"""Planning a restore: find each part, transform the weights, and let each part's handler check them.

`load` is the same with one model that has no name.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from xframe_ckpt.api.moving_averages import with_average, with_count
from xframe_ckpt.base import CheckpointError, Fix, MismatchError, SourceError, some
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.models.loading import ModelLoad
from xframe_ckpt.models.optimizers.loading import OptimizerLoad
from xframe_ckpt.models.parts.kinds import (
    HANDLERS,
    ModelPart,
    OptimizerPart,
    Part,
    Restoring,
    StatefulPart,
    TensorPart,
    TensorsPart,
)
from xframe_ckpt.models.parts.plan import PartPlan
from xframe_ckpt.models.writing import check_overlaps
from xframe_ckpt.tensors.tracing import Traced
from xframe_ckpt.transforms.diffs import lora
from xframe_ckpt.transforms.locating.models import locate_all
from xframe_ckpt.transforms.locating.names import ambiguous
from xframe_ckpt.transforms.locating.places import Location
from xframe_ckpt.transforms.locating.states import locate_state
from xframe_ckpt.transforms.pipeline import Options, transform, with_location_noted
from xframe_ckpt.transforms.quantization.decoding import decoded
from xframe_ckpt.transforms.recipes import catalogue
from xframe_ckpt.transforms.target import Target

_BY_PART = ("rules", "roles", "select")  # the options that `restore` takes for each part


class RestorePlan(NamedTuple):
    plans: dict[str, PartPlan]
    prefixes: dict[str, str]  # where each part's state is, even if it is skipped
    origins: dict[str, str]  # the same for the report
    notes: dict[str, Sequence[str]]
    skipped: dict[str, str]


@contextmanager
def about_part(name: str) -> Iterator[None]:
    """Errors in the block name the part, and their fixes are for that part."""
    try:
        yield
    except CheckpointError as error:
        if name:
            error.where.insert(0, f"Cannot restore {name!r}")
            error.all_fixes = [
                fix._replace(
                    options={key: {name: value} if key in _BY_PART else value for key, value in fix.options.items()}
                )
                for fix in error.all_fixes
            ]
        raise


def plan_restore(parts: Mapping[str, Part], options: Mapping[str, Options], restoring: Restoring) -> RestorePlan:
    """Check every part against `restoring.source`, and change none."""
    plan, source = RestorePlan({}, {}, {}, {}, {}), restoring.source
    models = {name: part for name, part in parts.items() if isinstance(part, ModelPart)}
    models = {
        name: part
        for name, part in models.items()
        if not name or part.live.state_dict_view or part.live.state_dict_view.extras
    }
    wanted = [options[name].wanted(part.live.state_dict_view, name) for name, part in models.items()]
    traced = _traced(source) if len(parts) > 1 else source
    loads: dict[str, ModelLoad] = {}
    takes_codes = any(Target(model=part.live.state_dict_view).quantized for part in models.values())
    locations = locate_all(source if takes_codes else decoded(source), wanted, about_part)
    for name, location in locations.items():
        with about_part(name):
            network = next((other for other in loads if locations[other].prefix == location.network), None)
            weights, notes = with_average(traced, location, loads.get(network or ""), restoring.optimizer_order)
            own = options[name]
            if network and not (own.rules or own.roles) and _stored_alike(source, location, locations[network]):
                own = replace(own, rules=options[network].rules, roles=options[network].roles)
            plan.plans[name] = loads[name] = _plan_model(name, models[name], weights, location, own, restoring)
        plan.prefixes[name] = location.average or location.prefix
        plan.origins[name] = str(location)
        plan.notes[name] = [*location.notes, *notes]
    others = {name: part for name, part in _with_own_schedulers(parts).items() if type(part) not in (ModelPart, Part)}
    for name in sorted(others, key=lambda name: HANDLERS.index(type(others[name]))):
        lone = {key: parts[own].value for own, key in plan.prefixes.items() if isinstance(parts.get(own), TensorPart)}
        with about_part(name):
            _plan_other(name, {**parts, **others}, options.get(name), restoring._replace(loads=loads, lone=lone), plan)
    for name, each in plan.plans.items():
        is_regrouped = isinstance(each, OptimizerLoad) and each.regrouping
        if is_regrouped and not any(other.works_on(parts[name]) for other in others.values()):
            plan.notes[name] = [
                "Its groups differ from the file's. If it has a scheduler, restore both in one call, or the scheduler "
                "may give a group another's learning rate."
            ]
    if not plan.plans:
        raise MismatchError(
            f"Nothing would be restored from {source.label}: {some(plan.skipped) or 'no part has state'}."
        )
    if len(plan.plans) > 1:
        writes = [w._replace(key=f"{name}/{w.key}") for name, each in plan.plans.items() for w in each.writes()]
        check_overlaps(writes, source.label)
    return plan


def _stored_alike(source: Checkpoint, average: Location, network: Location) -> bool:
    """Whether the rules and roles for a network hold for its average too."""
    ours, theirs = (set(source.select(location.scope)) for location in (average, network))
    return average.rest == network.rest and ours == theirs


def _traced(source: Checkpoint) -> Checkpoint:
    """Mark each tensor, so that an optimizer's state and a list of averages can follow it into the model."""
    return source.with_entries(
        {key: replace(entry, tensor=Traced.of(key, entry.tensor)) for key, entry in source.entries.items()}
    )


def _plan_model(
    name: str, part: ModelPart, source: Checkpoint, location: Location, options: Options, restoring: Restoring
) -> ModelLoad:
    model = part.live.state_dict_view
    if not name:
        source = with_location_noted(source, location, options)
    weights = transform(source, location, Target(model.layout, model, is_live=True), options)
    weights = with_count(weights, model, name)
    lora.check_ties(weights, model)

    fixes = () if options.recipe or weights.keys() >= model.keys() else catalogue.suggestions(weights)
    return part.plan(weights, restoring, fixes)


def _with_own_schedulers(parts: Mapping[str, Part]) -> dict[str, Part]:
    """A Paddle optimizer holds its scheduler, which the user need not name."""
    owned = {name: part.live.facts.scheduler for name, part in parts.items() if isinstance(part, OptimizerPart)}
    named = {id(part.value) for part in parts.values()}
    return {
        **parts,
        **{
            f"{name}'s scheduler": StatefulPart(each)
            for name, each in owned.items()
            if each is not None and id(each) not in named
        },
    }


def _plan_other(
    name: str, parts: Mapping[str, Part], options: Options | None, restoring: Restoring, plan: RestorePlan
) -> None:
    """`options` is None for a scheduler that came with its optimizer."""
    part, source, select = parts[name], restoring.source, options.select if options else None
    owners = [other for other in parts if part.works_on(parts[other])]
    if options is None and owners[0] not in plan.plans:
        return
    found: tuple[str, Any] | None
    if isinstance(part, TensorPart):
        found = (key, source[key]) if (key := select or name) in source else None
    elif isinstance(part, TensorsPart):
        prefix = (select or name).removesuffix("/") + "/"
        found = (prefix, source.select(prefix)) if any(key.startswith(prefix) for key in source) else None
    else:
        owners += [other for owner in owners for other in parts if parts[owner].works_on(parts[other])]
        found = locate_state(
            source,
            name if options else "",
            part.recognizes,
            select=_by_fit(name, part, restoring) if select is None else select,
            owners=[plan.prefixes[owner] for owner in owners if owner in plan.prefixes],
            networks=[plan.prefixes[model] for model in restoring.loads],
            rivals={
                other: plan.prefixes.get(other)
                for other, each in parts.items()
                if isinstance(each, OptimizerPart | StatefulPart) and other not in (name, *owners)
            },
        )
    if found is None:
        if restoring.strictness.keys and options:
            fixes = Fix("say where it is", {"select": ...}), Fix("go on without it", {"strict": False})
            raise SourceError(f"{source.label} has no state for it.", *fixes)
        plan.skipped[name] = "The checkpoint has no state for it."
        return
    plan.prefixes[name] = found[0]
    if isinstance(optimizer := plan.plans.get(owners[0]) if owners else None, OptimizerLoad):
        restoring = restoring._replace(regrouping=optimizer.regrouping)
    try:
        plan.plans[name] = part.plan(found[1], restoring)
    except MismatchError as error:
        if not isinstance(part, OptimizerPart):
            raise
        if restoring.strictness.shapes:
            error.all_fixes.append(Fix("go on without it", {"on_mismatch": "skip"}))
            raise
        plan.skipped[name] = f"It no longer fits. {error.problem}"
    else:
        plan.origins[name] = f"as {found[0]!r}" if isinstance(part, TensorPart) else str(Location(found[0]))


def _by_fit(name: str, part: Part, restoring: Restoring) -> str | None:
    """Among states whose names do not say whose they are, the only one that fits."""
    source, fitting = restoring.source, dict[str, Any]()
    for place, node in tree.children(source.skeleton) if source.origin.unpaired else ():
        if place in source.origin.unpaired and isinstance(node, Mapping) and part.recognizes(node):
            with suppress(MismatchError):
                part.plan(state := tree.with_slots(node, source.__getitem__), restoring)
                fitting |= {} if state in fitting.values() else {f"{place}/": state}
    if len(fitting) > 1:
        why = " The numbers are the order of prepare(), and do not say which model each goes with."
        raise ambiguous(source, repr(name), list(fitting), why)
    return next(iter(fitting), None)
