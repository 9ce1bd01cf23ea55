"""A live optimizer, and how its parameters are about to be made from a checkpoint's tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

from xframe_ckpt.base import CheckpointError, MismatchError
from xframe_ckpt.checkpoint import Checkpoint, Entry
from xframe_ckpt.checkpoint.keys import container
from xframe_ckpt.models.adapter import adapter_named
from xframe_ckpt.models.loading import ModelLoad
from xframe_ckpt.models.training_adapter import TrainingAdapter
from xframe_ckpt.tensors import LAZY, LazyTensor, as_lazy, tracing
from xframe_ckpt.tensors.lookup import framework_of
from xframe_ckpt.tensors.tracing import Traced


class LiveOptimizer:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.adapter = optimizer, adapter_named(str(framework_of(optimizer)))
        self.training = cast(TrainingAdapter, self.adapter.training)
        self.facts = self.training.facts(optimizer)
        self.parameter_ids = {id(parameter) for group in self.facts.groups for parameter in group.parameters}


def is_traced(tensor: LazyTensor) -> bool:
    return isinstance(tensor, Traced)


@dataclass(frozen=True, eq=False)
class Weight:
    """A live parameter, and how its new value is made from the source's tensors."""

    parameter: Any
    key: str
    place: tuple[int, int]  # among the models, and in its own
    own: LazyTensor
    value: LazyTensor | None  # None if it is not being loaded
    is_trainable: bool

    @cached_property
    def sources(self) -> list[str]:
        found = tracing.origins(self.value, is_traced) if self.value else []
        return [origin.key for origin in found if isinstance(origin, Traced)]


class Weights(NamedTuple):
    """What is being restored that an optimizer may train."""

    source: Checkpoint
    loads: Mapping[str, ModelLoad]
    lone: Mapping[str, Any]  # the parts that are tensors, by the source's keys

    def joined_by_library(self) -> list[str]:
        """The models whose library stores a parameter in pieces, or in another shape."""

        def is_joined(value: LazyTensor) -> bool:
            return [origin.shape for origin in tracing.origins(value, is_traced)] != [value.shape]

        return [
            part
            for part, load in self.loads.items()
            if load.live.parameters.libraries and any(map(is_joined, load.values.values()))
        ]


def weights_by_group(
    live: LiveOptimizer, weights: Weights, as_live: Collection[str]
) -> tuple[list[list[Weight]], Checkpoint]:
    """The weights of each parameter group, and the source.

    `as_live` are the models whose saved optimizer state has the shapes of the live parameters, and not of the stored
    weights. The source gains an entry for each of their parameters.
    """
    source, loads, lone = weights
    known: dict[int, Weight] = {}
    first_use = {id(p): at for at, p in enumerate(p for group in live.facts.groups for p in group.parameters)}
    trained = {
        part: uses
        for part, load in loads.items()
        if (uses := [first_use[id(m.tensor)] for m in load.live.members.values() if id(m.tensor) in first_use])
    }
    for number, part in enumerate(sorted(trained, key=lambda part: min(trained[part]))):
        model, values = loads[part].live, loads[part].values
        if part in as_live:
            if live.adapter.layout != "torch":
                raise CheckpointError(
                    f"{part!r} has attached rules, and torch's own optimizer file does not follow them, so its state "
                    "cannot go to another framework. Save it with CheckpointManager."
                )
            own = {f"{part}/live/{key}": tensor for key, tensor in model.parameters.items()}
            source = source.updated({key: Entry(tensor) for key, tensor in own.items()})
            values = {tensor: Traced.of(key, tensor) for key, tensor in reversed(own.items())}
        for place, (key, member) in enumerate(model.members.items()):
            if key in loads[part].match.mismatched and id(member.tensor) in first_use:
                raise MismatchError(
                    f"{key!r} of {part!r} has another shape than in the file, so its optimizer state does not fit."
                )
            if (is_trainable := model.is_trainable(key)) is not None:
                tensor = model.parameters[key]
                known.setdefault(
                    id(member.tensor),
                    Weight(member.tensor, key, (number, place), tensor, values.get(tensor), is_trainable),
                )
    for place, (key, parameter) in enumerate(lone.items()):
        tensor, is_trainable = as_lazy(parameter), live.training.is_trainable(parameter) is not False
        value = LAZY.cast(Traced.of(key, source[key]), tensor.dtype)
        known.setdefault(id(parameter), Weight(parameter, key, (len(trained), place), tensor, value, is_trainable))
    members = {id(member.tensor) for part in trained for member in loads[part].live.members.values()}
    if not live.parameter_ids <= members | known.keys():
        raise CheckpointError(
            "The optimizer has a parameter that belongs to no model among the parts. Add that model to the parts."
        )
    return [[known[id(p)] for p in group.parameters if id(p) in known] for group in live.facts.groups], source


def identity(source: Checkpoint, key: str) -> object:
    """Tied keys are one parameter."""
    entry = source.entries[key]
    return container(key), entry.tie or entry.name or entry.tensor
