"""One tensor of a checkpoint, with what is known about it. Rules carry all of it along."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any, NamedTuple

from xframe_ckpt.base import CheckpointError, Fix
from xframe_ckpt.checkpoint.axes import EXPERT, KEEP, ROLES, Axes, for_ndim, swapped
from xframe_ckpt.checkpoint.evidence import Evidence, Kind
from xframe_ckpt.tensors import LAZY, LazyTensor, Shape
from xframe_ckpt.tensors.moves import Transparent

CUT_KINDS = (
    "column",
    "row",
    "vocabulary",
    "replicated",
    "query",
    "kv",
    "gate_up",
    "qkv_concat",
    "qkv_per_head",
    "qkv_per_group",
)
ROLE_LABEL = "xframe_role"  # the attribute that tells the role of a tensor that an attached rule has transposed


@dataclass(frozen=True)
class ShardSpec:
    """How a tensor is cut across tensor-parallel ranks."""

    kind: str
    axis: int | None = None  # None if it is replicated, or until the axis has been found from its name
    heads: int | None = None
    kv_heads: int | None = None
    size: int | None = None  # in a rank's file, a vocabulary's size before it was padded
    is_whole: bool = False  # in a rank's file: the ranks could not share it, so each has all of it


REPLICATED = ShardSpec("replicated")


@dataclass(frozen=True)
class RoundTrip:
    """How the other framework stores a tensor, so that converting back gives the same file."""

    axes: Axes | None = None
    name: str | None = None  # the last segments of a parametrized weight's key
    counter: int | None = 0  # on a running mean, its num_batches_tracked; None if it had none
    packed: bool = False  # on an attention layer's output weight: Paddle, too, has Q, K and V in one tensor


class QuantizedError(CheckpointError):
    """A job cannot be done on a quantized weight."""


DEQUANTIZE = Fix("dequantize it", {"dtype": "bfloat16"}, "convert")


class Quantized(NamedTuple):
    weight: str  # the key that its codes had in the source
    is_codes: bool  # or else it is one of their scales, zero points or tables

    obstacle: str = ""  # why it cannot be dequantized, if it cannot
    is_damaged: bool = False  # its scheme is known, and its tensors do not fit that

    def error(self, done: str, *fixes: Fix) -> QuantizedError:
        problem = f"{self.weight!r} is quantized, and cannot be {done}"
        if self.obstacle:
            return QuantizedError(f"{problem}: {self.obstacle}.", *fixes, keys=[self.weight])
        return QuantizedError(f"{problem}.", *fixes, DEQUANTIZE, keys=[self.weight])


class Change(Flag):
    """The changes to an entry that later stages, or a report's counts, depend on."""

    NONE = 0
    TRANSPOSED = auto()  # an odd number of times
    PERMUTED = auto()  # by a Permute rule
    FUSED = auto()
    CAST = auto()
    TIED = auto()
    LORA_MERGED = auto()


@dataclass(frozen=True, repr=False)
class WithRole(Transparent):
    """A tensor whose role a pickle gave. It carries the role until it becomes an `Entry`."""

    role: object = field(compare=False)
    layer: str = field(compare=False)

    @classmethod
    def of(cls, tensor: Any, role: object, layer: str) -> Any:
        return (
            cls(tensor.shape, tensor.dtype, tensor, role, layer) if role and isinstance(tensor, LazyTensor) else tensor
        )


@dataclass(frozen=True)
class Entry:
    tensor: LazyTensor
    # What our files save:
    axes: Axes | None = None  # None while they are unknown. A rule may have reshaped the tensor since.
    evidence: Evidence | None = None  # for the axes
    layer: str | None = None  # the kind of built-in layer it belongs to, such as "batch_norm"
    full_shape: Shape | None = None  # torch's shape for a tensor that Paddle stores flat
    name: str | None = None  # Paddle's generated name, such as "linear_0.w_0"
    tie: str | None = None  # the file says that entries with this label are tied, which their bytes must confirm
    cut: ShardSpec | None = None
    round_trip: RoundTrip = RoundTrip()
    # What holds within one job:
    quantized: Quantized | None = None
    transposed_by_rule: bool = False  # so the layout conversion must not transpose it again
    changes: Change = Change.NONE
    sources: tuple[str, ...] = ()  # the keys it was made from, once it has changed
    history: tuple[str, ...] = ()  # what has been done to it, for the report only

    @classmethod
    def of(cls, tensor: LazyTensor) -> "Entry":
        """`Entry(tensor)`, but quicker to make and to copy, because the defaults stay in the class."""
        entry = object.__new__(cls)
        object.__setattr__(entry, "__dict__", {"tensor": tensor})
        return entry

    def but(self, **fields: Any) -> "Entry":
        """`dataclasses.replace` in a fifth of the time, for code that runs for every tensor."""
        entry = object.__new__(Entry)
        object.__setattr__(entry, "__dict__", self.__dict__ | fields)
        return entry

    @classmethod
    def if_tensor(cls, node: object) -> "Entry | None":
        if isinstance(node, WithRole):
            return cls.labelled(node.source, node.role, layer=node.layer)
        return cls.of(node) if isinstance(node, LazyTensor) else None

    @classmethod
    def labelled(
        cls, tensor: LazyTensor, role: object = None, name: str | None = None, layer: str = "which has attached rules"
    ) -> "Entry":
        """An entry with the role that attached rules gave it: in torch as an attribute, in Paddle after its name."""
        if name and (parts := name.partition(f".{ROLE_LABEL}."))[1]:
            name, _, role = parts
        if isinstance(role, str) and role in ROLES and len(tensor.shape) == 2:
            return cls(tensor, ROLES[role], Evidence(Kind.LAYER, layer), name=name)
        if isinstance(role, str) and len(tensor.shape) == 3 and sorted(role.split("_")) == [EXPERT, "in", "out"]:
            return cls(tensor, tuple(role.split("_")), Evidence(Kind.LAYER, layer), name=name)
        return cls.of(tensor).but(name=name)

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def is_linear(self) -> bool:
        return self.axes not in (None, KEEP)

    @property
    def is_open(self) -> bool:
        """Whether its axes are still to be inferred."""
        return self.axes is None and not (self.transposed_by_rule or self.known_by(Kind.CONTESTED))

    def known_by(self, kind: Kind) -> bool:
        return self.evidence is not None and self.evidence.kind is kind

    def with_axes(self, axes: Axes | None, kind: Kind, detail: str = "") -> "Entry":
        return self.but(axes=axes and for_ndim(axes, len(self.shape)), evidence=Evidence(kind, detail))

    def after(self, done: str, tensor: LazyTensor, change: Change = Change.NONE, **fields: Any) -> "Entry":
        """The entry once its values have been moved or computed with, which a quantized weight's cannot be."""
        if self.quantized:
            raise self.quantized.error(done)
        return self.replaced(done, tensor, change, **fields)

    def replaced(self, done: str, tensor: LazyTensor, change: Change = Change.NONE, **fields: Any) -> "Entry":
        """The entry with a new tensor. Unlike `after`, this is allowed for a quantized weight."""
        if change:
            fields["changes"] = self.changes | change
        is_repeat = self.history[-3:] == (done,) * 3  # a long chain of diffs need not list them all
        return self.but(tensor=tensor, history=self.history if is_repeat else (*self.history, done), **fields)

    def without_history(self) -> "Entry":
        return self.but(sources=(), history=(), changes=Change.NONE) if self.sources or self.history else self

    def permuted(self, order: Sequence[int], done: str = "permuted", **fields: Any) -> "Entry":
        """The axes' names and the cut follow the axes."""
        axes = self.axes
        if axes and axes != KEEP:
            axes = tuple([axes[axis] for axis in order]) if len(axes) == len(order) else axes
        cut = replace(self.cut, axis=order.index(self.cut.axis)) if self.cut and self.cut.axis is not None else self.cut
        return self.after(done, LAZY.permute(self.tensor, order), axes=axes, cut=cut, **fields)

    def transposed(self, **fields: Any) -> "Entry":
        order = swapped(tuple(range(len(self.shape))))
        return self.permuted(order, "transposed", changes=self.changes ^ Change.TRANSPOSED, **fields)

    def with_axes_in_order(self, axes: Axes) -> "Entry":
        """The entry with its axes in the order of `axes`."""
        own = self.axes or ()
        if len(axes) == 2 and EXPERT in own:  # a Linear's axes say nothing about where the experts go
            axes = (*axes[: own.index(EXPERT)], EXPERT, *axes[own.index(EXPERT) :])
        if own in (axes, swapped(axes)):
            return self if own == axes else self.transposed()
        return self.permuted([own.index(name) for name in axes], "transposed", changes=self.changes ^ Change.TRANSPOSED)

    def after_transpose_rule(self) -> "Entry":
        # Paddle's name for it would say that it is still stored the old way.
        return self.transposed(transposed_by_rule=not self.transposed_by_rule, name=None)

    def action(self, key: str) -> str:
        """For a report: what was done to make this entry, which is now called `key`, and why."""
        if not (self.sources or self.history or self.evidence):
            return ""
        sources = self.sources if len(self.sources) <= 4 else (self.sources[0], "...", self.sources[-1])
        origin = [f"from {', '.join(sources)}"] if self.sources not in ((), (key,)) else []
        if not self.evidence or self.transposed_by_rule:
            return ", ".join([*origin, *self.history])
        return ", ".join([*origin, *(self.history or ["unchanged"])]) + f" (by {self.evidence})"
