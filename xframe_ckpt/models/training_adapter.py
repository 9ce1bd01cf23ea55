"""What only a framework knows about its optimizers, schedulers and random generators."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from xframe_ckpt.tensors import LazyTensor

Slots = Mapping[str, Any]
Fill = Callable[[Sequence[tuple[Any, Any, LazyTensor]]], None]  # writes each (parameter, slot's tensor, value)


class Group(NamedTuple):
    parameters: Sequence[Any]
    settings: Mapping[str, Any]  # in torch's words: lr, betas, eps, weight_decay, momentum...


class OwnState(NamedTuple):
    """What an optimizer keeps for no parameter."""

    added: Mapping[Any, Any] = {}  # what its class adds to the framework's state dict
    shared: Mapping[Any, Any] = {}  # what it keeps beside the parameters' slots


class OptimizerFacts(NamedTuple):
    name: str
    kind: str | None  # "sgd" or "adam", the two that can change frameworks
    groups: Sequence[Group]
    scheduler: Any = None  # one that it owns
    own_state: OwnState = OwnState()


class TrainingAdapter(Protocol):
    has_master_weights: bool  # its optimizers keep a float32 copy of a half-precision parameter
    saves_settings: bool  # its own optimizer files hold the hyperparameters, and its own loader restores them

    def is_optimizer(self, value: object) -> bool: ...

    def is_scheduler(self, value: object) -> bool: ...

    def is_sharded(self, value: object) -> bool:
        """Whether it is an optimizer that has the state of only this process's share of the parameters."""

    def is_trainable(self, tensor: Any) -> bool | None:
        """None for what is no parameter at all."""

    def facts(self, optimizer: Any) -> OptimizerFacts: ...

    def slots(self, optimizer: Any, parameter: Any) -> Slots:
        """Its state for one parameter, under the framework's own names."""

    def takes_slots(self, optimizer: Any, settings: Mapping[str, Any], names: Set[str]) -> bool:
        """False if, with these settings, its class is known to keep other slots than `names`."""

    def set_slots(
        self,
        optimizer: Any,
        state: Sequence[tuple[Any, Slots]],
        settings: Sequence[Mapping[str, Any]] | None,
        fill: Fill,
    ) -> None:
        """Replace all of its state, and each group's settings if they are given. Tensors come as lazy ones."""

    def set_own_state(self, optimizer: Any, state: OwnState) -> None:
        """Called before `set_slots`, and only if the optimizer or the file has such state."""

    def after_load(self, scheduler: Any) -> None:
        """Work out what its state dict leaves out."""

    def move_to(self, scheduler: Any, epoch: int, undo: ExitStack) -> float:
        """Step a scheduler forward, and return its learning rate there. What that changes outside it goes on `undo`."""

    def random_state(self) -> Any:
        """As plain values."""

    def set_random_state(self, state: Any) -> None: ...
