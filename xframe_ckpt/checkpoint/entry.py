"""One tensor of a checkpoint, with what is known about it. Rules carry all of it along."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any

from xframe_ckpt.tensors.dtypes import Shape
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY

OUT_IN, IN_OUT, KEEP = ROLES = ("linear_out_in", "linear_in_out", "keep")
LINEAR_ROLE = {"torch": OUT_IN, "paddle": IN_OUT}  # how each layout's own Linear stores its weight

FLIPPED: dict[str | None, str] = {OUT_IN: IN_OUT, IN_OUT: OUT_IN}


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


@dataclass(frozen=True)
class Cut:
    """How a tensor is shared among tensor-parallel ranks."""

    kind: str
    axis: int | None = None  # None if it is replicated, or while the axis is still to be found from the role
    heads: int | None = None
    kv_heads: int | None = None
    size: int | None = None  # in a rank's file, a vocabulary's size before it was padded


REPLICATED = Cut("replicated")


class Was(Flag):
    """The changes to an entry that later steps, or the report's counts, depend on."""

    UNTOUCHED = 0
    TRANSPOSED = auto()  # an odd number of times
    FUSED = auto()
    CAST = auto()
    TIED = auto()
    LORA_MERGED = auto()


@dataclass(frozen=True)
class Entry:
    tensor: LazyTensor
    role: str | None = None  # how a matrix is stored now; None while that is unsettled
    reason: str = ""  # the evidence for the role
    layer: str | None = None  # the kind of stock layer it belongs to, such as "batch_norm"
    full_shape: Shape | None = None  # torch's shape for a tensor that Paddle stores flat
    name: str | None = None  # Paddle's generated name, such as "linear_0.w_0"
    tie: str | None = None  # a file's word that entries with this label are tied; bytes have the last word
    cut: Cut | None = None
    home: Mapping[str, Any] = field(default_factory=dict)  # how it was in the other layout, for the way back
    turned: bool = False  # a rule has transposed it, so the layout step must not
    sources: tuple[str, ...] = ()  # the keys it was made from, once it has changed
    history: tuple[str, ...] = ()  # what has been done to it, in words for the report
    was: Was = Was.UNTOUCHED

    @classmethod
    def if_tensor(cls, node: object) -> "Entry | None":
        return cls(node) if isinstance(node, LazyTensor) else None

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def is_linear(self) -> bool:
        return self.role in FLIPPED

    def after(self, words: str, tensor: LazyTensor, was: Was = Was.UNTOUCHED, **changes: Any) -> "Entry":
        return replace(self, tensor=tensor, history=(*self.history, words), was=self.was | was, **changes)

    def without_history(self) -> "Entry":
        return replace(self, sources=(), history=(), was=Was.UNTOUCHED) if self.sources or self.history else self

    def transposed(self, **changes: Any) -> "Entry":
        role = FLIPPED.get(self.role, self.role)
        cut = replace(self.cut, axis=1 - self.cut.axis) if self.cut and self.cut.axis is not None else self.cut
        entry = self.after("transposed", LAZY.permute(self.tensor, (1, 0)), role=role, cut=cut, **changes)
        return replace(entry, was=self.was ^ Was.TRANSPOSED)

    def turned_by_rule(self) -> "Entry":
        return self.transposed(turned=not self.turned, name=None)  # Paddle's name would vouch for the old way

    def fate(self, key: str) -> str:
        """What was done to make this entry, which is now called `key`, and why."""
        origin = [f"from {', '.join(self.sources)}"] if self.sources not in ((), (key,)) else []
        done = ", ".join([*origin, *self.history])
        if not self.reason or self.turned:
            return done
        return f"{done or 'unchanged'} (by {self.reason})"
