"""What only a framework knows about its models. Provisional for third parties."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, cast

from xframe_ckpt.base.errors import CheckpointError
from xframe_ckpt.base.process_group import Team
from xframe_ckpt.base.text import a_type
from xframe_ckpt.checkpoint.entry import Cut
from xframe_ckpt.models.training_adapter import TrainingAdapter
from xframe_ckpt.tensors.backend import Backend
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Shape
from xframe_ckpt.tensors.lookup import backend_named, framework_of

_WEIGHT_CUTS = {
    "RowParallelLinear": Cut("row"),
    "RowSequenceParallelLinear": Cut("row"),
    "VocabParallelEmbedding": Cut("vocabulary", 0),
    "ParallelEmbedding": Cut("column", 1),
}


class Block(NamedTuple):
    """The part of a distributed tensor that this process holds."""

    shape: Shape  # of the whole
    box: Box
    is_owner: bool  # the first of the processes that hold this same part


class Member(NamedTuple):
    """A parameter or persistent buffer, as its layer sees it."""

    key: str
    tensor: Any
    owner: Any  # the layer that holds it
    layer: str | None = None  # the kind of stock layer, if it is one
    role: str | None = None
    full_shape: Shape | None = None
    name: str | None = None
    has_shape: bool = True
    cut: Cut | None = None  # if it is a tensor-parallel layer's shard


class ProbeAdapter(Protocol):
    """Running a model and looking inside."""

    def no_grad(self) -> AbstractContextManager[object]: ...

    def watch(self, layer: Any, callback: Callable[[Any, Any, Any], None]) -> Any:
        """Call `callback(layer, inputs, output)` after each forward pass. Returns a handle, if it can."""

    def settings(self, layer: Any) -> Mapping[str, Any]:
        """Of "epsilon", "padding_idx", "momentum" (as torch means it) and "dropout", those that it has."""

    def model_for(self, config: Mapping[str, Any]) -> Any:
        """The model that a config.json names, without memory, if an installed library has it; or None."""

    def saved_names(self, model: Any) -> Mapping[str, str]:
        """Where that library saves such a model's tensors under other keys: its own key, by the saved one."""


class Adapter(Backend, Protocol):
    @property
    def training(self) -> TrainingAdapter: ...

    @property
    def probe(self) -> ProbeAdapter: ...

    def is_model(self, value: object) -> bool: ...

    def layers(self, model: Any) -> Iterator[tuple[str, Any]]:
        """Every layer with its prefix in the state dict, parents first. A shared layer comes each time."""

    def members(self, model: Any) -> Iterator[Member]:
        """The model's own tensors in state-dict order, with no hook or override in between."""

    def saves_plainly(self, model: Any) -> bool:
        """Whether its state dict is just its members, apart from attached rules."""

    def loads_plainly(self, model: Any) -> bool:
        """Whether its loader just copies into its members, apart from attached rules."""

    def state_dict(self, model: Any) -> dict[str, Any]:
        """The model's own answer, with live tensors where it allows."""

    def load_state(self, model: Any, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Call the model's own loader, not strictly. Returns the missing and the unexpected keys."""

    def detached(self, tensor: Any) -> Any: ...

    def allocate(self, tensor: Any, shape: Shape) -> None:
        """Give a meta or lazy member memory, keeping the object."""

    def mark_changed(self, tensor: Any) -> None:
        """Tell autograd that the tensor was written behind its back."""

    def block_of(self, member: Member) -> Block | None:
        """None unless the member is spread over processes."""

    def local(self, tensor: Any) -> Any:
        """This process's part of a distributed tensor, sharing its memory. Any other tensor as it is."""

    def team(self, start: bool = False) -> Team:
        """The framework's processes. With `start`, join those of its launcher if that has not been done."""

    def hook(self, layer: Any, attachment: Any) -> Callable[[Any], None]:
        """Route the layer's stock state-dict calls through an `Attachment`. Returns a picklable undo(layer)."""


def adapter_named(name: str) -> Adapter:
    return cast(Adapter, backend_named(name))


def framework_adapter(value: object) -> Adapter | None:
    """The adapter of the framework that defines `value`'s class, if one does."""
    name = framework_of(value)
    return adapter_named(name) if name else None


def find_adapter(value: object) -> Adapter | None:
    """The adapter for `value`, if it is a model."""
    adapter = framework_adapter(value)
    return adapter if adapter and adapter.is_model(value) else None


def adapter_of(model: object) -> Adapter:
    adapter = find_adapter(model)
    if adapter is None:
        raise CheckpointError(f"Expected a torch Module or a Paddle Layer first, not {a_type(model)}.")
    return adapter


def parallel_cut(layer: object, name: str) -> Cut | None:
    """The cut of a tensor-parallel layer's tensor. Paddle fleet, Megatron and fairscale all use these class names."""
    for base in type(layer).__mro__:
        if base.__name__ in ("ColumnParallelLinear", "ColumnSequenceParallelLinear") and name in ("weight", "bias"):
            return Cut("column")
        if base.__name__ in _WEIGHT_CUTS and name == "weight":
            return _WEIGHT_CUTS[base.__name__]
    return None
