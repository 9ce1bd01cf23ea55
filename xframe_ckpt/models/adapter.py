"""What only a framework knows about its models. Provisional for third parties.

An adapter must supply the abstract methods. The defaults of the others go through host memory and assume a plain
model in one process, so a framework overrides those that it can do better.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, cast

from xframe_ckpt.base import CheckpointError, ProcessGroup, a_type
from xframe_ckpt.checkpoint import Axes, ShardSpec, tree
from xframe_ckpt.checkpoint.library import Library
from xframe_ckpt.models.training_adapter import TrainingAdapter
from xframe_ckpt.tensors import Array, Box, Shape, backend_named
from xframe_ckpt.tensors.backend import Memory, from_one_block
from xframe_ckpt.tensors.device_queue import DeviceQueue
from xframe_ckpt.tensors.lookup import framework_of
from xframe_ckpt.tensors.numpy_backend import NUMPY

_WEIGHT_CUTS = {
    "RowParallelLinear": ShardSpec("row"),
    "RowSequenceParallelLinear": ShardSpec("row"),
    "VocabParallelEmbedding": ShardSpec("vocabulary", 0),
    "ParallelEmbedding": ShardSpec("column", 1),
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
    layer: str | None = None  # the kind of built-in layer, if it is one
    axes: Axes | None = None
    full_shape: Shape | None = None
    name: str | None = None
    has_shape: bool = True
    cut: ShardSpec | None = None  # if it is a tensor-parallel layer's shard
    group: Any = None  # the processes among which it may be split, for the adapter's own `block_of`


class ProbeAdapter(Protocol):
    """Running a model and looking inside."""

    def no_grad(self) -> AbstractContextManager[object]: ...

    def watch(self, layer: Any, callback: Callable[[Any, Any, Any], None]) -> Any:
        """Call `callback(layer, inputs, output)` after each forward pass. Returns a handle, if it can."""

    def settings(self, layer: Any) -> Mapping[str, Any]:
        """Those that it has of epsilon, padding_idx, momentum (as torch means it), dropout, heads and batch_first."""

    def run_export(self, program: str, weights: str, inputs: Sequence[Array]) -> list[Array]:
        """Only Paddle's is asked."""


def _on_host(operation: str) -> Callable[..., Any]:
    """A tensor operation that numpy does. The result goes where the first tensor is."""

    def method(self: "Adapter", *arguments: Any) -> Any:
        devices = []

        def to_numpy(value: Any) -> Any:
            if not self.owns(value):
                return value
            devices.append(self.device(value))
            return NUMPY.from_host(self.to_host(value), self.dtype(value))

        result = getattr(NUMPY, operation)(*tree.mapped(arguments, to_numpy))
        return self.from_host(NUMPY.to_host(result).copy(), NUMPY.dtype(result), devices[0])

    return method


class Adapter(ABC):
    """A `Backend`, which explains the tensor methods, that also knows its framework's models."""

    name: str  # the framework's top-level module
    layout: str  # "torch" or "paddle": whose built-in layers its own resemble
    training: TrainingAdapter | None = None
    probe: ProbeAdapter | None = None

    @abstractmethod
    def owns(self, value: object) -> bool: ...
    @abstractmethod
    def shape(self, tensor: Any) -> Shape: ...
    @abstractmethod
    def dtype(self, tensor: Any) -> str: ...
    @abstractmethod
    def to_host(self, tensor: Any) -> Array: ...
    @abstractmethod
    def from_host(self, bits: Array, dtype: str, device: str | None = None) -> Any: ...
    @abstractmethod
    def copy_into(self, destination: Any, source: Any) -> None: ...
    @abstractmethod
    def is_model(self, value: object) -> bool: ...
    @abstractmethod
    def members(self, model: Any) -> Iterator[Member]:
        """The model's own tensors in state-dict order, with no hook or override in between."""

    permute, reshape, take, concat, cast = map(_on_host, ("permute", "reshape", "take", "concat", "cast"))
    view, add, subtract, xor, copy = map(_on_host, ("view", "add", "subtract", "xor", "copy"))
    from_blocks = from_one_block

    def device(self, tensor: Any) -> str:
        return "cpu"

    def memory(self, tensor: Any) -> Memory | None:
        return None

    def host_view(self, tensor: Any) -> Array | None:
        return None

    def queue(self, device: str) -> DeviceQueue | None:
        """For an accelerator. Without one, its tensors are copied whole, one at a time."""
        return None

    def detached(self, tensor: Any) -> Any:
        return tensor

    def layers(self, model: Any) -> Iterator[tuple[str, Any]]:
        """Every layer with its prefix in the state dict, parents first. A shared layer comes each time."""
        yield "", model

    def libraries(self, model: Any) -> Mapping[str, Library]:
        """For each part of the model whose library saves it under other keys, by the part's prefix."""
        return {}

    def has_default_state_dict(self, model: Any) -> bool:
        """Whether its state dict is just its members, apart from attached rules."""
        return True

    def has_default_loader(self, model: Any) -> bool:
        """Whether its loader just copies into its members, apart from attached rules."""
        return True

    def state_dict(self, model: Any) -> dict[str, Any]:
        """The model's own answer, with live tensors where it allows."""
        return {member.key: member.tensor for member in self.members(model)}

    def load_state(self, model: Any, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Call the model's own loader, not strictly. Returns the missing and the unexpected keys."""
        raise self.lacks("call a model's own loader")

    def empty_state_dict(self, model: Any) -> dict[str, Any]:
        """With whatever the model's own loader needs besides the items."""
        return {}

    def remember(self, model: Any) -> Callable[[], None]:
        """A call that takes back whatever the model's own loader changes, other than its tensors' values."""
        return lambda: None

    def allocate(self, tensor: Any, shape: Shape) -> None:
        """Give memory to a member whose device is "meta", keeping the object."""
        raise self.lacks("give memory to a lazy tensor")

    def fill_unsaved(self, model: Any) -> list[str]:
        """Fill the tensors that have no memory and are in no state dict. Returns the keys of those that it cannot."""
        return []

    def mark_changed(self, tensor: Any) -> None:  # noqa: B027
        """Tell autograd that the tensor was written behind its back."""

    def block_of(self, member: Member) -> Block | None:
        """None unless the member is sharded across processes."""
        return None

    def local(self, tensor: Any) -> Any:
        """This process's part of a distributed tensor, sharing its memory. Any other tensor as it is."""
        return tensor

    def process_group(self, start: bool = False) -> ProcessGroup | None:
        """The framework's processes, if it has any. With `start`, join its launcher's if that has not been done."""
        return None

    def hook(self, layer: Any, attachment: Any) -> Callable[[Any], None]:
        """Route the layer's built-in state-dict calls through an `Attachment`. Returns a picklable undo(layer)."""
        raise self.lacks("attach rules")

    def lacks(self, ability: str) -> CheckpointError:
        return CheckpointError(f"The adapter for {self.name} cannot {ability}.")


def adapter_named(name: str) -> Adapter:
    return cast(Adapter, backend_named(name))


def framework_adapter(value: object) -> Adapter | None:
    """The adapter of the framework that defines `value`'s class, if one does."""
    name = framework_of(value)
    return adapter_named(name) if name else None


def training_of(value: object) -> TrainingAdapter | None:
    return adapter.training if (adapter := framework_adapter(value)) else None


def find_adapter(value: object) -> Adapter | None:
    """The adapter for `value`, if it is a model."""
    adapter = framework_adapter(value)
    return adapter if adapter and adapter.is_model(value) else None


def adapter_of(model: object) -> Adapter:
    adapter = find_adapter(model)
    if adapter is None:
        raise CheckpointError(f"Expected a torch Module or a Paddle Layer as the model, not {a_type(model)}.")
    return adapter


def parallel_cut(layer: object, name: str) -> ShardSpec | None:
    """The cut of a tensor-parallel layer's tensor. Paddle fleet, Megatron and fairscale all use these class names."""
    for base in type(layer).__mro__:
        if base.__name__ in ("ColumnParallelLinear", "ColumnSequenceParallelLinear") and name in ("weight", "bias"):
            return ShardSpec("column")
        if base.__name__ in _WEIGHT_CUTS and name == "weight":
            return _WEIGHT_CUTS[base.__name__]
    return None
