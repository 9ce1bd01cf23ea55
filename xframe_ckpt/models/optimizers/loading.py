"""Restoring an optimizer: each slot takes the way that its weight took into the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from xframe_ckpt.base.errors import CheckpointError, MismatchError
from xframe_ckpt.base.text import some
from xframe_ckpt.checkpoint import Checkpoint, Entry
from xframe_ckpt.models import writing
from xframe_ckpt.models.adapter import Adapter
from xframe_ckpt.models.loading import Load
from xframe_ckpt.models.optimizers import comparing, translating
from xframe_ckpt.models.optimizers import saved as saved_optimizer
from xframe_ckpt.models.optimizers.saved import SCALAR_SLOTS, Candidate, Groups
from xframe_ckpt.models.training_adapter import MASTER, Group
from xframe_ckpt.models.writing import Write
from xframe_ckpt.tensors import dtypes, tracing
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.leaves import Constant
from xframe_ckpt.tensors.sharded import Sharded
from xframe_ckpt.tensors.tracing import Traced


def _is_traced(tensor: LazyTensor) -> bool:
    return isinstance(tensor, Traced)


def _is_alphabetical(keys: Sequence[str]) -> bool:
    """As safetensors leaves them, so that their order says nothing. It starts again at each shard and dtype."""
    return sum(a > b for a, b in pairwise(keys)) <= len(keys) // 10


def _as_master(tensor: LazyTensor) -> LazyTensor | None:
    return LAZY.cast(tensor, "float32") if _is_traced(tensor) else None


@dataclass(frozen=True)
class _Weight:
    """A live parameter, and how its new value is made from the source's tensors."""

    parameter: Any
    part: str
    key: str
    place: int  # in its model
    own: LazyTensor
    value: LazyTensor | None  # None if it is not being loaded
    is_trainable: bool

    @property
    def sources(self) -> list[str]:
        found = tracing.origins(self.value, _is_traced) if self.value else []
        return [origin.key for origin in found if isinstance(origin, Traced)]


class OptimizerLoad:
    """Making one checks everything, and `run` writes."""

    def __init__(
        self,
        optimizer: Any,
        adapter: Adapter,
        node: Mapping[Any, Any],
        source: Checkpoint,
        loads: Mapping[str, Load],
        step: int | None,
    ) -> None:
        self._optimizer, self._adapter, self._source, self._step = optimizer, adapter, source, step
        self._facts = facts = adapter.training.facts(optimizer)
        self._groups = self._weights(loads, facts.groups, saved_optimizer.is_stock_torch(node))
        by_model = [self._candidates(group, by_source=False) for group in self._groups]
        self._saved = saved = saved_optimizer.read(node, self._source, by_model, self._orders(by_model))
        self._crosses = saved.framework != adapter.name
        comparing.check_kind(saved, optimizer, adapter)
        self._slots_of = {self._identity(key): slots for key, slots in saved.slots.items() if key in self._source}
        self.notes = [f"Its slots were matched to the weights by {saved.matched_by}."]
        self._masters: list[Write] = []
        self._state = [
            (w.parameter, self._slots(w, g.settings)) for g, weights in zip(facts.groups, self._groups) for w in weights
        ]
        self._state = [(parameter, slots) for parameter, slots in self._state if slots]
        if saved.has_state and not self._state:
            raise MismatchError("None of its slots is for a weight that the live optimizer trains.")
        restored = {id(parameter) for parameter, _ in self._state}
        fresh = [w.key for group in self._groups for w in group if w.is_trainable and id(w.parameter) not in restored]
        if self._state and fresh and facts.kind:
            self.notes.append(f"The file has no slots for {some(fresh)}, which start afresh.")
        self._settings = self._compare_settings()

    def _weights(self, loads: Mapping[str, Load], groups: Sequence[Group], is_stock_torch: bool) -> list[list[_Weight]]:
        known: dict[int, _Weight] = {}
        for part, load in loads.items():
            values = load.inner_values()
            if is_stock_torch and load.live.has_rules:
                values = self._untouched_by_rules(part, load)
            for place, (key, member) in enumerate(load.live.members.items()):
                is_trainable, own = load.live.is_trainable(key), load.live.inner[key]
                if is_trainable is None or load.live.adapter is not self._adapter:
                    continue
                weight = _Weight(member.tensor, part, key, place, own, values.get(own), is_trainable)
                known.setdefault(id(member.tensor), weight)
                if key in load.fit.misfits and any(member.tensor is each for g in groups for each in g.parameters):
                    raise MismatchError(f"{key!r} of {part!r} has another shape now.")
        members = {id(member.tensor) for load in loads.values() for member in load.live.members.values()}
        if any(id(parameter) not in members for group in groups for parameter in group.parameters):
            raise CheckpointError("It has a parameter of no model among the parts. Add that model.")
        return [[known[id(p)] for p in group.parameters if id(p) in known] for group in groups]

    def _untouched_by_rules(self, part: str, load: Load) -> dict[LazyTensor, LazyTensor]:
        """torch's own optimizer state knows nothing of attached rules: it is shaped as the live parameters were."""
        if self._adapter.name != "torch":
            raise CheckpointError(
                f"{part!r} has attached rules, which torch's file ignores. Save it with CheckpointManager."
            )
        own = {f"{part}/live/{key}": tensor for key, tensor in load.live.inner.items()}
        self._source = self._source.updated({key: Entry(tensor) for key, tensor in own.items()})
        return {tensor: Traced.of(key, tensor) for key, tensor in reversed(own.items())}

    def _identity(self, key: str) -> object:
        """Tied keys are one parameter."""
        entry = self._source.entries[key]
        return (key.rpartition("/")[0], entry.tie or entry.name or entry.tensor)

    def _orders(self, by_model: Groups) -> list[Groups]:
        """The orders, likeliest first, in which the file's optimizer may have been given each group's weights."""
        by_source = [self._candidates(group, by_source=True) for group in self._groups]
        if all(a.key == b.key for groups in zip(by_source, by_model) for a, b in zip(*groups)):
            return [by_source]
        # Only in its own framework is the live model the one that was saved, and not a port of it.
        own = [by_model] if self._adapter.name == "torch" else []
        used = {each.key for group in by_source for each in group}
        format, keys = self._source.format, [key for key in self._source if key in used]
        is_lost = format.endswith("distributed") or (format in ("memory", "safetensors") and _is_alphabetical(keys))
        return own if is_lost else [by_source, *own]

    def _candidates(self, weights: Sequence[_Weight], *, by_source: bool) -> list[Candidate]:
        """In the source's order or the model's, unless the live optimizer was given an order of its own."""
        parts = list(dict.fromkeys(weight.part for group in self._groups for weight in group))
        order = {key: index for index, key in enumerate(self._source)}
        found = [
            Candidate(key, weight.is_trainable, (parts.index(weight.part), order[key] if by_source else weight.place))
            for weight in weights
            for key in weight.sources
        ]
        places = [(parts.index(weight.part), weight.place) for weight in weights]
        if places == sorted(places):
            found.sort(key=lambda candidate: candidate.place)
        distinct: dict[object, Candidate] = {}
        for candidate in found:
            distinct.setdefault(self._identity(candidate.key), candidate)
        return list(distinct.values())

    def _slots(self, weight: _Weight, settings: Mapping[str, Any]) -> dict[str, Any]:
        stored = {key: self._slots_of.get(self._identity(key), {}) for key in weight.sources}
        first = next((key for key, slots in stored.items() if slots), None)
        if first is None or weight.value is None:
            return {}
        slots = {name: self._followed(weight, name, stored, first) for name in stored[first]}
        if self._crosses and self._adapter.name == "torch":
            if MASTER in slots and weight.own.dtype == "float32":  # torch has no master weights: it trains these
                self._masters.append(Write.into(weight.parameter, weight.own, LAZY.cast(slots[MASTER], "float32")))
            slots = translating.to_torch(slots, settings, self._step)
        elif self._crosses:
            slots = translating.to_paddle(slots, settings)
        if self._adapter.name == "paddle" and MASTER not in slots and dtypes.itemsize(weight.own.dtype) < 4:
            slots[MASTER] = tracing.retraced(weight.value, _as_master, "float32")
        for value in slots.values():
            if isinstance(value, LazyTensor):
                value.check()
        return slots

    def _followed(self, weight: _Weight, name: str, stored: Mapping[str, Mapping[str, Any]], first: str) -> Any:
        """One slot, after its weight's transposes, fusions and splits."""
        value = stored[first][name]
        assert weight.value is not None
        if not isinstance(value, LazyTensor) or name in SCALAR_SLOTS:
            return value
        if any(slots[name].shape != self._source[key].shape for key, slots in stored.items() if name in slots):
            if self._facts.kind is None and tracing.is_only_cast(weight.value, _is_traced):
                return value  # a slot of its own shape, such as a row's statistics
            raise MismatchError(f"Its {name} for {first!r} is {list(value.shape)}, which is not that weight's shape.")

        def replacement(node: LazyTensor) -> LazyTensor | None:
            if not isinstance(node, Traced):
                return None
            return LAZY.cast(stored.get(node.key, {}).get(name) or Constant(node.shape, value.dtype), value.dtype)

        return tracing.retraced(weight.value, replacement, value.dtype)

    def _compare_settings(self) -> list[Mapping[str, Any]] | None:
        """Within torch the file's settings return, as with its own loader. Otherwise the live ones stay."""
        saved, restores = self._saved, self._saved.framework == self._adapter.name == "torch"
        if not saved.groups:
            self.notes.append("The file has no hyperparameters, so the live optimizer's stay.")
            return None
        by_weight = {
            self._identity(key): settings for settings, keys in saved.groups for key in keys if key in self._source
        }
        chosen, differences = [], dict[str, None]()
        for group, weights in zip(self._facts.groups, self._groups):
            identities = (self._identity(key) for weight in weights for key in weight.sources)
            theirs = list({id(by_weight[each]): by_weight[each] for each in identities if each in by_weight}.values())
            chosen.append(theirs[0] if theirs else group.settings)
            if restores and len(theirs) > 1:
                self.notes.append(f"{len(theirs)} of the file's groups are one here, with the first one's settings.")
            for settings in theirs:
                firsts = chosen[0], self._facts.groups[0].settings
                differences |= dict.fromkeys(comparing.differences(settings, group.settings, firsts, self._facts))
        if differences:
            self.notes.append(
                f"{'; '.join(differences)}. The {'file' if restores else 'live optimizer'}'s values hold."
            )
        return chosen if restores else None

    def run(self) -> None:
        own = {id(weight.parameter): weight.own for group in self._groups for weight in group}

        def fill(parameter: Any, tensor: Any, value: LazyTensor) -> None:
            shape, value = own[id(parameter)], LAZY.cast(value, self._adapter.dtype(tensor))
            spread = isinstance(shape, Sharded) and value.shape == shape.shape
            writing.write(self._adapter, [Write.into(tensor, shape, value) if spread else Write(tensor, value)])

        writing.write(self._adapter, self._masters)
        self._adapter.training.set_slots(self._optimizer, self._state, self._settings, fill)
