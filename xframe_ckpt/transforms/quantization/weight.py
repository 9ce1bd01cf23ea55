"""What a scheme's module gets, and what it gives back.

Stored tensors are named by templates. For the weight "fc.weight", "{key}" is that and "{layer}" is "fc.".
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from xframe_ckpt.checkpoint import Axes, Checkpoint
from xframe_ckpt.checkpoint.companions import stated
from xframe_ckpt.tensors import LAZY, Constant, LazyTensor, Shape, dtypes
from xframe_ckpt.tensors.dequantized import Dequantized
from xframe_ckpt.transforms.lazy_ops import constant

ALL = 0  # as a block's size: the whole axis, however long a move makes it


class UnsupportedError(Exception):
    """A variant that we cannot decode. It can still be copied."""


class MalformedError(UnsupportedError):
    """Tensors that are missing, or do not fit together."""


def filled(template: str, key: str) -> str:
    return template.format(key=key, layer=key.removesuffix("weight") if key.endswith("weight") else f"{key}_")


@dataclass
class Layer:
    """The stored tensors around one weight, whose real values would be called `key`."""

    checkpoint: Checkpoint
    key: str
    settings: Mapping[str, Any]  # the quantization_config, which may be empty
    has_scales: bool  # of any name
    used: dict[str, str] = field(default_factory=dict)  # the keys that the scheme has taken, by template

    def has(self, template: str) -> bool:
        return filled(template, self.key) in self.checkpoint

    def take(self, template: str, shape: Shape | None = None, ndim: int | None = None) -> LazyTensor:
        name = self.used[template] = filled(template, self.key)
        if (tensor := self.checkpoint.get(name)) is None:
            raise MalformedError(f"there is no {name!r}")
        if shape not in (None, tensor.shape) or ndim not in (None, tensor.ndim) or 0 in tensor.shape:
            needed = f", and not {list(shape)}" if shape else ""
            raise MalformedError(f"{name!r} has the shape {list(tensor.shape)}{needed}")
        return self.checkpoint[name]

    def stated(self, name: str) -> list[Any]:
        return stated(self.settings, name)

    def group_size(self, size: int, groups: int) -> int:
        """Of `groups` groups that cover `size` inputs. The last may be partial, so the shapes alone may not tell."""
        sizes = [each for each in self.stated("group_size") if type(each) is int and 0 < each < 1 << 31]
        if fitting := {each for each in sizes if -(-size // each) == groups}:
            return min(fitting) if len(fitting) == 1 or size % groups else size // groups
        if groups == 1:
            return ALL
        usual = 1 << (-(-size // groups) - 1).bit_length()  # blocks are powers of two
        if -(-size // usual) != groups or (sizes and not self.settings.get("dynamic")):
            raise MalformedError(f"{groups} groups of scales do not fit its {size} inputs")
        if size % groups == 0 and size // groups != usual:
            raise UnsupportedError(
                f"its block size could be {size // groups} or {usual}, and no config.json says which"
            )
        return usual


class Part(NamedTuple):
    """A stored tensor, unpacked, and with the weight's axes in the order [..., out, in]."""

    tensor: LazyTensor
    block: tuple[int | None, ...]  # the values for each of its own, by axis. None if the axis is not the weight's.
    store: Callable[[LazyTensor], LazyTensor] = LAZY.copy  # back to the way that it is stored
    can_refine: bool = False  # the scheme also allows smaller blocks


@dataclass(frozen=True, eq=False)
class Weight:
    scheme: str  # for reports. Weights that are fused must have the same.
    values: Dequantized
    parts: Mapping[str, Part]  # by template, the codes first
    derived: Mapping[str, Callable[[Shape], LazyTensor]] = field(default_factory=dict)  # from the weight's shape
    axes: Axes | None = None  # of the unquantized weight, if the scheme tells
    can_transpose: bool = False
    has_blocks: bool = False  # its scales are for blocks, whose size a config should state
    after_moves: Mapping[str, Any] = field(default_factory=dict)  # settings that change if its parts are stored anew


class Form(NamedTuple):
    """One way in which a scheme stores a weight. Its module lists them in `FORMS`."""

    codes: str  # the template for the key of the quantized values
    read: Callable[[Layer], Weight | None]  # returns None if the layer is stored in another form
    methods: tuple[str, ...]  # the config's values of quant_method that it serves. It is also tried if there is none.


def scalar(layer: Layer, template: str, ndim: int = 2) -> Part:
    """One value for the whole weight, or for each expert of a stack."""
    stored = layer.take(template)
    if (size := int(np.prod(stored.shape))) > 1 and ndim == 2:
        raise MalformedError(f"{layer.used[template]!r} has {size} values, and not one")
    block = (1 if size > 1 else ALL, *[ALL] * (ndim - 1))

    def store(tensor: LazyTensor) -> LazyTensor:
        return LAZY.reshape(tensor, stored.shape if np.prod(tensor.shape) == size else tensor.shape[:1])

    return Part(LAZY.reshape(stored, (size, *[1] * (ndim - 1))), block, store)


@cache
def integers(zero: int) -> LazyTensor:
    """The value of each code, where the code `zero` stands for 0."""
    return constant(np.arange(-zero, 256 - zero, dtype=np.float32))


@cache
def bytes_as(dtype: str) -> LazyTensor:
    """The value of each bit pattern of a dtype that is one byte wide."""
    return constant(np.arange(256, dtype=np.uint8).view(dtypes.to_numpy(dtype)).astype(np.float32))


def dequantized(
    codes: LazyTensor,
    table: LazyTensor,
    scales: LazyTensor,
    block: tuple[int | None, ...],
    zeros: LazyTensor | None = None,
    groups: LazyTensor | None = None,
) -> Dequantized:
    sizes = tuple(size or length for size, length in zip(block, codes.shape))
    expected = tuple(-(-length // size) for size, length in zip(sizes, codes.shape))
    if scales.shape[: -1 if groups else None] != expected[: -1 if groups else None]:
        raise MalformedError(f"its scales have the shape {list(scales.shape)}, and not {list(expected)}")
    if groups and not 0 <= (listed := groups.numpy()).min() <= listed.max() < scales.shape[-1]:
        raise MalformedError("its g_idx names groups that have no scales")
    zeros = Constant(scales.shape, "float32") if zeros is None else LAZY.cast(zeros, "float32")
    return Dequantized(codes.shape, "float32", codes, table, as_float32(scales), zeros, sizes, groups)


def as_float32(scales: LazyTensor) -> LazyTensor:
    """A uint8 scale is a power of two's exponent. One-byte dtypes go through a table, which beats numpy's cast."""
    if dtypes.kind(scales.dtype) != "float" and scales.dtype != "uint8":
        raise UnsupportedError(f"its scales are {scales.dtype}, and not floats")
    if dtypes.itemsize(scales.dtype) > 1:
        return LAZY.cast(scales, "float32")
    table = bytes_as("float8_e8m0fnu" if scales.dtype == "uint8" else scales.dtype)
    ones = Constant((1,) * scales.ndim, "float32", 1)
    return dequantized(LAZY.view(scales, "uint8"), table, ones, (ALL,) * scales.ndim)
