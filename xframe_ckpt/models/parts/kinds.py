"""One handler for each kind of part. A handler says what to save of its part, and plans how to restore it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from xframe_ckpt.base import CheckpointError, Fix, LayoutError, MismatchError, about, some, warn
from xframe_ckpt.checkpoint import Checkpoint, in_memory, tree
from xframe_ckpt.models.adapter import Adapter, find_adapter, framework_adapter, training_of
from xframe_ckpt.models.fitting import is_castable
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.loading import ModelLoad, Strictness, plan_load
from xframe_ckpt.models.optimizers import saved as saved_optimizers
from xframe_ckpt.models.optimizers.live import LiveOptimizer, Weights
from xframe_ckpt.models.optimizers.loading import plan_optimizer
from xframe_ckpt.models.optimizers.saving import optimizer_state
from xframe_ckpt.models.parts import generators, stateful
from xframe_ckpt.models.parts.plan import Outcome, PartPlan, Regrouping
from xframe_ckpt.models.writing import Write
from xframe_ckpt.tensors import LAZY, LazyTensor, as_lazy, dtypes
from xframe_ckpt.tensors.arithmetic import overflow_note


class Restoring(NamedTuple):
    """What a handler may need besides its part's own state."""

    source: Checkpoint
    strictness: Strictness
    layout: str | None = None  # that of the live parts
    loads: Mapping[str, ModelLoad] = {}  # the models that have been planned so far
    optimizer_step: int | None = None
    optimizer_order: str | None = None
    lone: Mapping[str, Any] = {}  # the tensors that have been planned so far, by the source's keys
    regrouping: Regrouping | None = None  # for a scheduler, that of its optimizer


class Part:
    """The handler of a plain value, such as a log, and the base of the others."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @staticmethod
    def accepts(value: Any) -> bool:
        return True

    def collect(self, parts: Mapping[str, "Part"]) -> Any:
        """What to save. Nothing is copied."""
        return self.value

    def recognizes(self, state: Mapping[Any, Any]) -> bool:
        """Whether a dict in a checkpoint is the state of such a part."""
        return False

    def works_on(self, other: "Part") -> bool:
        """Whether this is the other's optimizer or scheduler."""
        return False

    def plan(self, saved: Any, restoring: Restoring) -> PartPlan:
        """Check `saved`, which is this part's state in a checkpoint, and change nothing."""
        return PartPlan()


class ModelPart(Part):
    def __init__(self, value: Any, *, whole: bool = True) -> None:
        super().__init__(value)
        self.live = LiveModel(value, whole=whole)

    @staticmethod
    def accepts(value: Any) -> bool:
        return find_adapter(value) is not None

    def collect(self, parts: Mapping[str, Part]) -> Any:
        source = self.live.as_source()
        return tree.filled(source.skeleton, source)

    def plan(self, saved: Checkpoint, restoring: Restoring, fixes: Iterable[Fix] = ()) -> ModelLoad:
        model = self.live.state_dict_view
        # A model may use its embedding as the output head without giving it a second key.
        embeddings = {saved[key] for key, entry in model.entries.items() if entry.layer == "embedding" and key in saved}
        saved = saved.only(key for key in saved if key in model or saved[key] not in embeddings)
        # An unexpected key has not been through a change of layout, so the model's own loader must not take it then.
        is_same_layout = saved.converted_from in (None, model.layout)
        return plan_load(self.live, saved, restoring.strictness, offer_unexpected=is_same_layout, fixes=fixes)


class OptimizerPart(Part):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.live = LiveOptimizer(value)

    @staticmethod
    def accepts(value: Any) -> bool:
        return (training := training_of(value)) is not None and training.is_optimizer(value)

    def collect(self, parts: Mapping[str, Part]) -> Any:
        models = {name: part.live for name, part in parts.items() if isinstance(part, ModelPart)}
        lone = {name: part.value for name, part in parts.items() if isinstance(part, TensorPart)}
        return optimizer_state(self.live, models, lone)

    def recognizes(self, state: Mapping[Any, Any]) -> bool:
        return saved_optimizers.looks_like_one(state)

    def works_on(self, other: Part) -> bool:
        return isinstance(other, ModelPart) and any(
            id(member.tensor) in self.live.parameter_ids for member in other.live.members.values()
        )

    def plan(self, saved: Any, restoring: Restoring) -> PartPlan:
        weights = Weights(restoring.source, restoring.loads, restoring.lone)
        return plan_optimizer(self.live, saved, weights, restoring.optimizer_step, restoring.optimizer_order)


class StatefulPart(Part):
    """A scheduler, a scaler, a random generator or any other object with a state dict."""

    def __init__(self, value: Any) -> None:
        super().__init__(generators.Generator(value) if generators.is_generator(value) else value)

    @staticmethod
    def accepts(value: Any) -> bool:
        return stateful.has_state(value) or generators.is_generator(value)

    def collect(self, parts: Mapping[str, Part]) -> Any:
        return stateful.state_of(self.value)

    def recognizes(self, state: Mapping[Any, Any]) -> bool:
        return self._recognizer(state)

    @cached_property
    def _recognizer(self) -> Callable[[Mapping[Any, Any]], bool]:
        return stateful.recognizer(self.value)

    def works_on(self, other: Part) -> bool:
        """In Paddle the optimizer owns the scheduler, and in torch it is the other way round."""
        return isinstance(other, OptimizerPart) and (
            other.live.facts.scheduler is self.value or getattr(self.value, "optimizer", None) is other.value
        )

    def plan(self, saved: Any, restoring: Restoring) -> PartPlan:
        if restoring.regrouping:
            saved = stateful.regrouped(saved, stateful.state_of(self.value), restoring.regrouping)
        return stateful.plan_state(
            self.value, saved, restoring.layout, restoring.source, strict=restoring.strictness.keys
        )


@dataclass(frozen=True)
class _TensorLoad(PartPlan):
    assignments: Sequence[Write]

    def writes(self) -> Sequence[Write]:
        return self.assignments

    def finish(self, overflowed: Sequence[str]) -> Outcome:
        return Outcome(warn(overflow_note(["this tensor"] * len(overflowed))), has_lost_values=bool(overflowed))


class TensorPart(Part):
    @staticmethod
    def accepts(value: Any) -> bool:
        return (adapter := framework_adapter(value)) is not None and adapter.owns(value)

    def plan(self, saved: LazyTensor, restoring: Restoring) -> PartPlan:
        own = as_lazy(self.value)
        if saved.shape != own.shape:
            raise MismatchError(
                f"The live tensor is {list(own.shape)}, and the file's is {list(saved.shape)}. Leave it out of the "
                "parts."
            )
        saved.check()
        if dtypes.kind(saved.dtype) != "integer" and not is_castable(saved, own.dtype):
            raise MismatchError(
                f"The live tensor is {own.dtype}, which cannot hold the file's {saved.dtype} values. Leave it out of "
                "the parts."
            )
        return _TensorLoad([Write(self.value, LAZY.cast(saved, own.dtype))])


class TensorsPart(Part):
    """A dict or list of weights, such as a hand-written moving average. Its tensors are filled in place."""

    @staticmethod
    def accepts(value: Any) -> bool:
        nodes = (node for _, node in tree.walk(value, most_depth=4))  # a log may contain itself
        leaves = [node for node in nodes if not isinstance(node, Mapping | list | tuple)]
        return all(map(TensorPart.accepts, leaves)) and any(len(leaf.shape) > 1 for leaf in leaves)

    def plan(self, saved: Checkpoint, restoring: Restoring) -> PartPlan:
        own = {"/".join(map(str, path)): node for path, node in tree.walk(self.value) if TensorPart.accepts(node)}
        if odd := [key for key in (*own, *saved) if (key in own) != (key in saved)]:
            raise MismatchError(f"Only one of the live part and the file has {some(odd)}. Leave it out of the parts.")
        layouts = {adapter.layout for adapter in map(framework_adapter, own.values()) if adapter}
        if saved.layout not in (None, *layouts) and any(tensor.ndim == 2 for tensor in saved.values()):
            raise LayoutError(
                f"Cannot tell which of its matrices need transposing from the {saved.layout} layout. Restore a model "
                "as this part, and copy its weights."
            )
        plans = (TensorPart(tensor).plan(saved[key], restoring) for key, tensor in own.items())
        return _TensorLoad([write._replace(key=key) for key, plan in zip(own, plans) for write in plan.writes()])


# The first that accepts a part handles it. Restores are planned in this order too.
HANDLERS: tuple[type[Part], ...] = (ModelPart, TensorPart, OptimizerPart, StatefulPart, TensorsPart, Part)


def handlers_for(parts: Mapping[str, Any]) -> dict[str, Part]:
    if not isinstance(parts, Mapping) or not all(isinstance(name, str) and name for name in parts):
        raise CheckpointError('parts must map names to objects, as in {"network": net, "optimizer": optimizer}.')
    return {name: next(kind for kind in HANDLERS if kind.accepts(value))(value) for name, value in parts.items()}


def adapters_of(parts: Mapping[str, Part]) -> list[Adapter]:
    return list(
        {adapter.name: adapter for part in parts.values() if (adapter := framework_adapter(part.value))}.values()
    )


def random_adapters_of(parts: Mapping[str, Part]) -> list[Adapter]:
    """The frameworks whose global generators go with the parts. A generator says nothing of layout, but counts here."""
    wrapped = {
        name: Part(part.value.generator) for name, part in parts.items() if isinstance(part.value, generators.Generator)
    }
    return adapters_of({**parts, **wrapped})


def collect(parts: Mapping[str, Part]) -> Checkpoint:
    """Named parts as one checkpoint, in which the models' weights have their axes."""
    state = {}
    for name, part in parts.items():
        with about(f"Cannot save {name!r}"):
            state[name] = part.collect(parts)
    checkpoint, adapters = in_memory.from_mapping(state), adapters_of(parts)
    models = {name: part.live.as_source() for name, part in parts.items() if isinstance(part, ModelPart)}
    known = {f"{name}/{key}": entry for name, model in models.items() for key, entry in model.entries.items()}
    entries = {key: known.get(key, entry) for key, entry in checkpoint.entries.items()}
    return checkpoint.with_entries(entries, layout=adapters[0].layout if len(adapters) == 1 else None)
