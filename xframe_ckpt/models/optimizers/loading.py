"""Planning an optimizer's restore. Each of a weight's moments makes the moves that the weight made into the model.

The source's weights are wrapped in `Traced` before any rule runs. A parameter's new value is then an expression over
those, and the same expression over the saved moments gives the parameter's moments.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from xframe_ckpt.base import Fix, MismatchError, some, warn
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.optimizer_state import MASTER
from xframe_ckpt.models import writing
from xframe_ckpt.models.optimizers import comparing, own_state, saved as saved_optimizers
from xframe_ckpt.models.optimizers.live import LiveOptimizer, Weight, Weights, identity, is_traced, weights_by_group
from xframe_ckpt.models.optimizers.orders import possible_orders
from xframe_ckpt.models.optimizers.saved import Part, SavedOptimizer, scalars
from xframe_ckpt.models.optimizers.translating import TRANSLATIONS, adam_counters, number
from xframe_ckpt.models.parts import arrays
from xframe_ckpt.models.parts.plan import Outcome, PartPlan, Regrouping
from xframe_ckpt.models.training_adapter import OwnState, Slots
from xframe_ckpt.models.writing import Write
from xframe_ckpt.tensors import LAZY, Constant, LazyTensor, dtypes, tracing
from xframe_ckpt.tensors.arithmetic import overflow_note
from xframe_ckpt.tensors.tracing import Traced


@dataclass(frozen=True)
class OptimizerLoad(PartPlan):
    live: LiveOptimizer
    state: Mapping[Weight, Slots]
    settings: Sequence[Mapping[str, Any]] | None  # for each group, if the file's are to be restored
    masters: Sequence[Write]  # float32 copies of the weights, for a framework that trains those themselves
    notes: Sequence[str]
    regrouping: Regrouping | None  # if the groups are not the file's
    own: OwnState = OwnState()  # noqa: RUF009

    def finish(self, overflowed: Sequence[str]) -> Outcome:
        weights, lost = {id(weight.parameter): weight for weight in self.state}, dict[str, None]()

        def write_for(parameter: Any, tensor: Any, value: LazyTensor) -> Write:
            weight, value = weights[id(parameter)], LAZY.cast(value, self.live.adapter.dtype(tensor))
            if value.shape == weight.own.shape:
                return Write.into(tensor, weight.own, value, weight.key)
            return Write(tensor, value, weight.key)

        def fill(slots: Sequence[tuple[Any, Any, LazyTensor]]) -> None:
            writes = [*self.masters, *(write_for(*slot) for slot in slots)]
            lost.update((each.key, None) for each, is_lost in zip(writes, writing.write(writes)) if is_lost)

        state = [(weight.parameter, slots) for weight, slots in self.state.items()]
        if any((*self.own, *self.live.facts.own_state)):
            self.live.training.set_own_state(self.live.optimizer, self.own)
        self.live.training.set_slots(self.live.optimizer, state, self.settings, fill)
        return Outcome([*self.notes, *warn(overflow_note(lost))], has_lost_values=bool(lost))


def plan_optimizer(
    live: LiveOptimizer, node: Mapping[Any, Any], weights: Weights, step: int | None, order: str | None
) -> OptimizerLoad:
    node, saved = own_state.split(node)
    own, notes = own_state.to_restore(live, node, OwnState(*arrays.with_numpy(saved, weights.source)))
    plan = _first_that_fits(partial(_plan_slots, live, node, weights, step=step, order=order), node, weights)
    return replace(plan, own=own, notes=[*plan.notes, *notes])


def _first_that_fits(
    plan: Callable[[Collection[str]], OptimizerLoad], node: Mapping[Any, Any], weights: Weights
) -> OptimizerLoad:
    """torch's own file is shaped as the live parameters were, whatever attached rules or a library made of the weights.

    The library may or may not have joined them back then, and the number and shapes of the saved slots tell which.
    """
    if not saved_optimizers.is_torch_state_dict(node):
        return plan(())
    with_rules = [part for part, load in weights.loads.items() if load.live.has_rules]
    try:
        return plan(with_rules)
    except MismatchError:
        if joined := weights.joined_by_library():
            with suppress(MismatchError):
                return plan([*with_rules, *joined])
        raise


def _plan_slots(
    live: LiveOptimizer,
    node: Mapping[Any, Any],
    restored: Weights,
    as_live: Collection[str],
    step: int | None,
    order: str | None,
) -> OptimizerLoad:
    groups, source = weights_by_group(live, restored, as_live)
    orders = partial(possible_orders, source, groups, is_torch=live.adapter.name == "torch")
    saved = saved_optimizers.read(node, source, orders("model")["model"], partial(orders, order))
    comparing.check_kind(saved, live)
    by_weight = {identity(source, key): slots for key, slots in saved.slots.items() if key in source}
    parts = {identity(source, key): found for key, found in saved.parts.items() if key in source}
    state, masters, is_adam = {}, [], saved.kind == live.facts.kind == "adam"
    changes_framework, is_torch_file = saved.framework != live.adapter.name, saved_optimizers.is_torch_state_dict(node)
    is_from_other_optimizer = changes_framework or (
        not is_torch_file and saved.name is None and not live.training.has_master_weights
    )
    for group, weight in ((group, weight) for group, weights in zip(live.facts.groups, groups) for weight in weights):
        stored = {key: by_weight.get(identity(source, key), {}) for key in weight.sources}
        own = [part for key in stored for part in _parts_of(weight, key, stored[key], parts.get(identity(source, key)))]
        if all(part.scalars is None for part in own):
            continue
        given = adam_counters(saved.framework, group.settings, step) if is_adam and step is not None else None
        slots = _follow_weight(weight, stored, _shared_scalars(weight, own, given, is_adam), source, live)
        # Another optimizer's master copy is the true value of a float32 parameter.
        if MASTER in slots:
            if weight.own.dtype == "float32" and (is_from_other_optimizer or live.training.has_master_weights):
                masters.append(Write.into(weight.parameter, weight.own, LAZY.cast(slots[MASTER], "float32")))
            if is_from_other_optimizer and not live.training.has_master_weights:
                slots = {name: value for name, value in slots.items() if name != MASTER}
        if slots and changes_framework:
            slots = TRANSLATIONS[live.adapter.name](slots, group.settings, step)
        if slots and live.training.has_master_weights:
            state[weight] = _with_master(slots, weight)
        elif slots:
            is_own = saved.name == live.facts.name or live.facts.kind is None
            state[weight] = _in_live_dtypes(slots, weight, {source[key].dtype for key in stored}, is_own=is_own)
    for value in (value for slots in state.values() for value in slots.values() if isinstance(value, LazyTensor)):
        value.check()
    if saved.has_state and not state:
        raise MismatchError("None of the saved optimizer state is for a weight that the live optimizer trains.")
    notes = [f"The optimizer's state was matched to the weights by {saved.matched_by}."]
    fresh = [weight.key for group in groups for weight in group if weight.is_trainable and weight not in state]
    if state and fresh and live.facts.kind:
        notes.append(f"The file has no optimizer state for {some(fresh)}, which start afresh.")
    sources = _saved_groups_of(groups, saved, source)
    settings, more = _settings(live, saved, sources)
    regrouping = Regrouping(len(saved.groups), [next(iter(numbers), None) for numbers in sources])
    is_same = len(sources) == len(saved.groups) and all(at in (None, own) for own, at in enumerate(regrouping.sources))
    return OptimizerLoad(
        live, state, settings, masters, [*notes, *more], None if is_same or not settings else regrouping
    )


def _in_live_dtypes(slots: Slots, weight: Weight, saved_dtypes: Collection[str], *, is_own: bool) -> Slots:
    """State that had its weight's dtype follows the weight. An optimizer's own state in another dtype keeps that."""

    def follows(name: str, value: Any) -> bool:
        is_float = isinstance(value, LazyTensor) and name != "step" and dtypes.kind(value.dtype) == "float"
        return is_float and dtypes.kind(weight.own.dtype) == "float" and (not is_own or value.dtype in saved_dtypes)

    return {
        name: LAZY.cast(value, weight.own.dtype) if follows(name, value) else value for name, value in slots.items()
    }


def _with_master(slots: Slots, weight: Weight) -> Slots:
    """A half-precision parameter's master copy starts from the file's values, before they are rounded."""
    if MASTER in slots or dtypes.itemsize(weight.own.dtype) >= 4 or weight.value is None:
        return slots
    master = tracing.retraced(
        weight.value, lambda node: LAZY.cast(node, "float32") if is_traced(node) else None, "float32"
    )
    return {**slots, MASTER: master}


def _parts_of(weight: Weight, key: str, slots: Slots, joined: Sequence[Part] | None) -> Sequence[Part]:
    """The saved parameters in the source's `key` that the weight may be made of."""
    if not joined:
        return [Part(key, 0, scalars(slots))]
    size = math.prod(weight.own.shape)
    same = [part for part in joined if part.size == size and f".{weight.key}".endswith(f".{part.name}")]
    return [max(same, key=lambda part: len(part.name))] if same else joined


def _shared_scalars(weight: Weight, parts: Sequence[Part], given: Slots | None, is_adam: bool) -> Slots:
    """A parameter has one step, so those that it is made of must agree on theirs, unless the user has `given` one."""
    first = next(part for part in parts if part.scalars is not None)
    odd = next((part for part in parts if part is not first and _numbers(part) != _numbers(first)), None)
    if odd is None or given is not None:
        return given if odd and given else first.scalars or {}
    raise MismatchError(
        f"{weight.key!r} is made of {first.name!r} and {odd.name!r}, which have taken different numbers of steps, and "
        "a parameter has only one step count. Leave the optimizer out of the parts.",
        *[Fix("choose the step count", {"optimizer_step": ...})] * is_adam,
    )


def _numbers(part: Part) -> dict[str, float]:
    return {name: number(value) for name, value in (part.scalars or {}).items() if value is not None}


def _follow_weight(
    weight: Weight, stored: Mapping[str, Slots], own: Slots, source: Checkpoint, live: LiveOptimizer
) -> Slots:
    """The state of the weight's sources, after the weight's transposes, fusions and splits. `own` are its scalars."""
    first, expression = next((key for key, slots in stored.items() if slots), None), weight.value
    if first is None or expression is None:
        return {}

    def follow(name: str, value: Any) -> Any:
        if name in own or not isinstance(value, LazyTensor):
            return own.get(name, value)
        if any(
            getattr(slots[name], "shape", None) != source[key].shape for key, slots in stored.items() if name in slots
        ):
            if live.facts.kind is None and tracing.is_only_cast(expression, is_traced):
                return value  # it has a shape of its own, as a row's statistics do
            raise MismatchError(
                f"The saved {name} for {first!r} is {list(value.shape)}, which is not that weight's shape."
            )

        def replacement(node: LazyTensor) -> LazyTensor | None:
            if not isinstance(node, Traced):
                return None
            initial = node if name == MASTER else Constant(node.shape, value.dtype)
            return LAZY.cast(stored.get(node.key, {}).get(name) or initial, value.dtype)

        return tracing.retraced(expression, replacement, value.dtype)

    return {name: follow(name, value) for name, value in stored[first].items()}


def _saved_groups_of(groups: Sequence[Sequence[Weight]], saved: SavedOptimizer, source: Checkpoint) -> list[list[int]]:
    """For each live group, the numbers of the saved groups that held its weights."""
    numbers = {identity(source, key): at for at, (_, keys) in enumerate(saved.groups) for key in keys if key in source}
    identities = ([identity(source, key) for weight in weights for key in weight.sources] for weights in groups)
    return [list(dict.fromkeys(numbers[each] for each in own if each in numbers)) for own in identities]


def _settings(
    live: LiveOptimizer, saved: SavedOptimizer, sources: Sequence[Sequence[int]]
) -> tuple[list[Mapping[str, Any]] | None, list[str]]:
    """The file's hyperparameters, where the framework's own loader would restore them; and notes on differences."""
    if not saved.groups:
        return None, ["The file has no hyperparameters, so the live optimizer keeps its own."]
    restores = saved.framework == live.adapter.name and live.training.saves_settings
    chosen, notes, differences = [], [], dict[str, None]()
    for group, numbers in zip(live.facts.groups, sources):
        theirs = [saved.groups[at][0] for at in numbers]
        chosen.append(theirs[0] if theirs else group.settings)
        if restores and len(theirs) > 1:
            notes.append(
                f"{len(theirs)} of the file's parameter groups are one group in the live optimizer, which gets the "
                "first one's settings."
            )
        for settings in theirs:
            firsts = chosen[0], live.facts.groups[0].settings
            differences |= dict.fromkeys(comparing.differences(settings, group.settings, firsts, live.facts))
    if differences:
        notes.append(f"{'; '.join(differences)}. The {'file' if restores else 'live optimizer'}'s values are used.")
    return chosen if restores else None, notes
