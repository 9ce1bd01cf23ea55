"""Plans for loading a model: by writing into its tensors, or through its own loader if it has one."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xframe_ckpt.base import Fix, MismatchError, check_choice, some, warn
from xframe_ckpt.checkpoint import EXTRA_STATE, Checkpoint, Entry, tree, unwrapped
from xframe_ckpt.checkpoint.companions import is_opaque
from xframe_ckpt.models import writing
from xframe_ckpt.models.fitting import KeyMatch, match_keys, without_tied_repeats
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.parts.plan import Outcome, PartPlan
from xframe_ckpt.models.writing import Write
from xframe_ckpt.rules import wrappers
from xframe_ckpt.tensors import LAZY, LazyTensor, LiveTensor, measures
from xframe_ckpt.tensors.arithmetic import overflow_note

_WIDE_FLOATS = {"float16", "bfloat16", "float32", "float64"}


class Strictness(NamedTuple):
    """Which faults are errors, and not merely reported."""

    keys: bool  # missing and unexpected keys
    shapes: bool = True
    not_empty: bool = True  # loading nothing at all

    @classmethod
    def of(cls, strict: bool, on_mismatch: str) -> "Strictness":
        check_choice("on_mismatch", on_mismatch, ("error", "skip"))
        return cls(strict, on_mismatch == "error")


@dataclass(frozen=True)
class ModelLoad(PartPlan):
    live: LiveModel
    match: KeyMatch
    values: Mapping[LazyTensor, LazyTensor]  # for each of the model's tensors, what it is about to become

    def finish(self, overflowed: Sequence[str]) -> Outcome:
        result, lost = self.match.result(), overflowed
        empty = self.live.adapter.fill_unsaved(self.live.model)
        result.unusable = dict.fromkeys(lost, "too large for the model's dtype") | dict.fromkeys(
            empty, "still on the meta device"
        )
        advice = (
            f"No checkpoint holds {some(empty)}, because they are not in the state dict, so they are still on the meta "
            "device. Compute them as the model's __init__ does."
        )
        result.notes += warn([*overflow_note(lost), *[advice] * bool(empty)])
        return Outcome(result.notes, result)


@dataclass(frozen=True)
class DirectLoad(ModelLoad):
    assignments: Sequence[Write]

    def writes(self) -> Sequence[Write]:
        return self.assignments


@dataclass(frozen=True)
class DelegatedLoad(ModelLoad):
    offered: Mapping[str, LazyTensor]
    strictness: Strictness
    overflowed: Sequence[str] = ()

    def finish(self, overflowed: Sequence[str]) -> Outcome:
        return super().finish(self.overflowed)

    def attempt(self, undo: ExitStack) -> PartPlan:
        live, adapter, match = self.live, self.live.adapter, self.match
        made = {key: writing.native_with_overflows(adapter, value) for key, value in self.offered.items()}
        state = self._state({key: tensor for key, (tensor, _) in made.items()})
        own = {tensor for tensor in live.parameters.values() if isinstance(tensor, LiveTensor) and tensor.memory}
        undo.callback(
            writing.write, [Write(tensor.tensor, LAZY.from_host(tensor.bits(), tensor.dtype)) for tensor in own]
        )
        undo.callback(adapter.remember(live.model))
        for key, tensor in live.parameters.items():
            if key in self.offered and adapter.device(live.members[key].tensor) == "meta":
                adapter.allocate(live.members[key].tensor, tensor.shape or self.offered[key].shape)
        missing, unexpected = adapter.load_state(live.model, state)
        self._check_scales_taken()
        if consumed := {
            key: self.offered[key] for key in match.unexpected if key in self.offered and key not in unexpected
        }:
            match = replace(
                match,
                values={**match.values, **consumed},
                missing=[
                    key
                    for key in dict.fromkeys([*match.missing, *missing])
                    if key in missing or key in match.mismatched
                ],
                unexpected=[key for key in match.unexpected if key not in consumed],
            )
        match.check(**self.strictness._asdict())
        return replace(self, match=match, overflowed=[key for key, (_, count) in made.items() if count])

    def _check_scales_taken(self) -> None:
        """A loader that takes new codes and keeps its old scales leaves a model that runs, and is wrong."""
        entries = self.match.source.entries
        scales = [key for key in self.match.values if (mark := entries[key].quantized) and not mark.is_codes]
        now = LiveModel(self.live.model).state_dict_view if scales else self.match.source
        for key in scales:
            if key in now and not is_opaque(key) and not measures.same_bits(now[key], self.match.values[key]):
                raise MismatchError(
                    f"The state-dict loader of {now.label} does not take the scales {key!r}, so the new quantized "
                    "weights would run with the old scales. Dequantize the checkpoint, and load it into an "
                    "unquantized model.",
                    keys=[key],
                )

    def _state(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """What the model's own loader gets: tensors of its framework, and the plain values that it stores itself."""
        given = tree.filled(self.match.source.skeleton, tensors)
        own = {*self.live.state_dict_view.skeleton, *self.live.state_dict_view}
        names = wrappers.names_in_model([name for name in given if isinstance(name, str)], own)
        named = {names.get(name, name): value for name, value in given.items()}
        state = OrderedDict((name, value) for name, value in named.items() if name in own or name in tensors)
        if versions := self.match.source.module_versions:
            layers = (prefix for prefix, _ in self.live.adapter.layers(self.live.model))
            found = {prefix[:-1]: versions.get(unwrapped(prefix)) for prefix in layers}
            vars(state)["_metadata"] = {name: {"version": each} for name, each in found.items() if each is not None}
        return state


def plan_load(
    live: LiveModel,
    source: Checkpoint,
    strictness: Strictness,
    *,
    offer_unexpected: bool = True,
    fixes: Iterable[Fix] = (),
) -> ModelLoad:
    """Check a source that has the keys of the model's state dict. Nothing changes until the plan is run.

    With `offer_unexpected`, a model's own loader also gets the keys that its state dict lacks, as it may know them.
    """
    is_direct = live.has_default_state_dict and live.adapter.has_default_loader(live.model)
    match = match_keys(source, live.state_dict_view if is_direct else _as_loaded(live))
    unexpected = set(match.unexpected if offer_unexpected else ())
    extra = {} if is_direct else {key: source[key] for key in source if key in unexpected or EXTRA_STATE in key}
    now = strictness._replace(keys=False, not_empty=False) if unexpected & extra.keys() else strictness
    if is_direct:
        return _direct(live, match, now, fixes)
    match.check(**now._asdict(), fixes=fixes)
    _check_readable(source, {**match.values, **extra})
    view = live.state_dict_view
    distinct = without_tied_repeats(match.values, view, source.label)
    values = {view[key]: value for key, value in distinct.items()}
    writes = [
        Write(own.tensor, value, key) for key, value in distinct.items() if isinstance(own := view[key], LiveTensor)
    ]
    writing.check_overlaps(writes, source.label)
    offered = extra | {key: values[tensor] for key, tensor in view.items() if tensor in values}  # it knows no ties
    return DelegatedLoad(live, match, values, offered, strictness)


def _as_loaded(live: LiveModel) -> Checkpoint:
    """A hook may cast the state dict, as Paddle's AMP does, but the loader wants the parameters' own dtypes."""
    view = live.state_dict_view
    recast = {
        key: replace(entry, tensor=LAZY.cast(entry.tensor, own.dtype))
        for key, entry in view.entries.items()
        if (own := live.after_rules.get(key))
        and own.shape == entry.shape
        and {own.dtype, entry.tensor.dtype} <= _WIDE_FLOATS
    }
    return view.updated(recast)


def _direct(live: LiveModel, match: KeyMatch, strictness: Strictness, fixes: Iterable[Fix]) -> DirectLoad:
    source, own = match.source, live.parameters
    values = live.undo_rules(match.values)
    written = {own[key] for key in values}

    def is_loaded_by_alias(key: str) -> bool:
        return all(
            name not in values and own[name] in written for name in live.undo_rules({key: live.state_dict_view[key]})
        )

    if len(written) < len(own) and len(set(own.values())) < len(own):
        match = replace(
            match, missing=[key for key in match.missing if key in match.mismatched or not is_loaded_by_alias(key)]
        )
    match.check(**strictness._asdict(), fixes=fixes)
    _check_readable(source, values)
    values = without_tied_repeats(values, own, source.label)
    assignments = [Write.into(live.members[key].tensor, own[key], value, key) for key, value in values.items()]
    writing.check_overlaps(assignments, source.label)
    return DirectLoad(live, match, {own[key]: value for key, value in values.items()}, assignments)


def _check_readable(source: Checkpoint, values: Mapping[str, LazyTensor]) -> None:
    source.with_entries({key: Entry(value) for key, value in values.items()}).check()
