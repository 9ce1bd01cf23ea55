"""What a LoRA does to one weight, as lazy tensors: scale * B @ A, DoRA's magnitudes, and trained rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from xframe_ckpt.base import DiffError, SourceError
from xframe_ckpt.checkpoint import IN_OUT, OUT_IN, Entry
from xframe_ckpt.rules.weight_norm import Folded
from xframe_ckpt.tensors import LAZY, Box, LazyTensor, Shape, measures, sums
from xframe_ckpt.tensors.transfers import Transfer
from xframe_ckpt.transforms.diffs.lora.parts import MAGNITUDE
from xframe_ckpt.transforms.diffs.lora.settings import USE_ITS_LIBRARY, Settings
from xframe_ckpt.transforms.lazy_ops import constant, is_all_zeros, transposed


@dataclass(frozen=True, repr=False)
class _LowRank(LazyTensor):
    left: LazyTensor
    right: LazyTensor
    scale: float

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return self.left, self.right

    @property
    def order(self) -> tuple[int, ...]:
        return 0, 1

    def lower(self, box: Box, transfer: Transfer) -> int:
        if transfer.on_device:  # whose matrix product may be less exact than float32
            return transfer.read(self, box)
        inner = range(self.left.shape[1])
        factors = self.left.lower((box[0], inner), transfer), self.right.lower((inner, box[1]), transfer)
        return transfer.step("product", factors, self.scale)


def _product(left: LazyTensor, right: LazyTensor, scale: float) -> LazyTensor:
    left, right = LAZY.cast(left, "float32"), LAZY.cast(right, "float32")
    return _LowRank((left.shape[0], right.shape[1]), "float32", left, right, scale)


@dataclass(frozen=True)
class Update:
    """scale * left @ right, in the weight's own orientation. A stack has one pair of factors for each expert."""

    factors: tuple[tuple[LazyTensor, LazyTensor], ...]
    scale: float
    magnitude: LazyTensor | None = None  # DoRA's
    magnitude_axis: int = 0
    bias: LazyTensor | None = None

    @classmethod
    def of(
        cls,
        name: str,
        parts: Mapping[str, LazyTensor],
        shape: Shape,
        is_transposed: bool,
        settings: Settings,
        scale: float,
    ) -> "Update":
        """The config's patterns match `name`. With `is_transposed`, the weight is stored as (B @ A).T."""
        (a, b), rank = factors_of(name, parts), settings.rank(name)
        experts = shape[0] if is_stack(a, shape) else 1
        if a.ndim > 2 and a.shape[0] == rank != b.shape[1]:
            raise DiffError(f"{name!r} is a grouped convolution, whose LoRA cannot be merged. Keep it as an adapter.")
        if not a.shape[0] == b.shape[1] == math.prod(b.shape[1:]) == rank * experts > 0:
            raise SourceError(
                f"{name!r} has rank {a.shape[0] / (experts or 1):g}, but its config says {rank}. Use the config that "
                "was saved with these weights."
            )
        if (MAGNITUDE in parts) != bool(settings.config.get("use_dora")):
            raise SourceError(
                f"{name!r} and the config's use_dora disagree on whether it has DoRA's lora_magnitude_vector. Use the "
                "config that was saved with these weights."
            )
        if MAGNITUDE in parts and ("B.bias" in parts or experts > 1):
            raise DiffError(f"{name!r} has DoRA with a bias or with experts. {USE_ITS_LIBRARY}")
        rights = LAZY.reshape(a, (experts, a.shape[0] // experts, math.prod(a.shape[1:])))
        lefts = LAZY.reshape(b, (b.shape[0], b.shape[1] // experts, experts))
        pairs = ((LAZY.select(lefts, e, 2), LAZY.select(rights, e, 0)) for e in range(experts))
        factors = tuple(
            (transposed(right), transposed(left)) if is_transposed else (left, right) for left, right in pairs
        )
        return cls(
            factors, scale * settings.scaling(name), parts.get(MAGNITUDE), int(is_transposed), parts.get("B.bias")
        )

    def applied(self, key: str, weight: LazyTensor) -> LazyTensor:
        products = [_product(left, right, self.scale) for left, right in self.factors]
        delta = LAZY.stack(products, 0) if len(products) > 1 else products[0]
        fits = (
            delta.shape == weight.shape
            or (  # a convolution's kernel, or a stack of one
                weight.ndim > delta.ndim
                and delta.shape in (weight.shape[1:], (weight.shape[0], math.prod(weight.shape[1:])))
            )
        )
        if not fits or (self.magnitude and math.prod(self.magnitude.shape) != weight.shape[self.magnitude_axis]):
            raise DiffError(
                f"The adapter adds {list(delta.shape)} to {key!r}, which does not fit the base's "
                f"{list(weight.shape)}. Is that its base model?"
            )
        delta = LAZY.reshape(delta, weight.shape)
        if self.magnitude is None:
            return sums.plus(weight, delta)
        direction = LAZY.add(sums.recast(weight, "float64" if weight.dtype == "float64" else "float32"), delta)
        return Folded(weight.shape, weight.dtype, direction, self.magnitude, self.magnitude_axis)

    def bias_delta(self) -> LazyTensor | None:
        if self.bias is None:
            return None
        one, row = (constant(np.ones((1, 1), np.float32)), LAZY.reshape(self.bias, (1, *self.bias.shape)))
        return LAZY.reshape(_product(one, row, self.scale), self.bias.shape)

    def is_like(self, other: "Update") -> bool:
        if (self.scale, len(self.factors)) != (other.scale, len(other.factors)) or self.magnitude or other.magnitude:
            return False
        return all(measures.same_bits(*pair) for both in zip(self.factors, other.factors) for pair in zip(*both))

    def is_zero(self) -> bool:
        return all(any(map(is_all_zeros, pair)) for pair in self.factors) and (
            self.bias is None or is_all_zeros(self.bias)
        )


def factors_of(name: str, parts: Mapping[str, LazyTensor]) -> tuple[LazyTensor, LazyTensor]:
    a, b = (parts.get(f"embedding_{part}" if "embedding_A" in parts else part) for part in "AB")
    if (
        a is None
        or b is None
        or min(a.ndim, b.ndim) < 2
        or ("B.bias" in parts and parts["B.bias"].shape != b.shape[:1])
    ):
        raise SourceError(f"The adapter lacks a usable lora_A or lora_B for {name!r}.")
    return a, b


def is_stack(a: LazyTensor, shape: Shape) -> bool:
    return a.ndim == 2 and len(shape) == 3


def fitting_orientations(name: str, parts: Mapping[str, LazyTensor], shape: Shape) -> set[bool]:
    """The values of `is_transposed` that the shapes allow."""
    a, b = factors_of(name, parts)
    sides = (b.shape[0], a.shape[1])
    return {way for way in (False, True) if shape[-2:] == (sides[::-1] if way else sides)}


def is_in_out(name: str, parts: Mapping[str, LazyTensor], weight: Entry, settings: Settings) -> bool:
    """peft corrects the config's fan_in_fan_out layer by layer, so that is the weakest evidence."""
    if "embedding_A" in parts or factors_of(name, parts)[0].ndim > 2:
        return "embedding_A" in parts
    if weight.axes in (IN_OUT, OUT_IN):
        return weight.axes == IN_OUT
    ways = fitting_orientations(name, parts, weight.shape)
    return ways.pop() if len(ways) == 1 else settings.is_paddle or bool(settings.config.get("fan_in_fan_out"))


def with_rows(key: str, weight: LazyTensor, indices: list[int], rows: LazyTensor) -> LazyTensor:
    """`weight` with `rows` at `indices`, which may go on from its last row."""
    size, places = weight.shape[0], {index: at for at, index in enumerate(indices)}
    added = sorted(index for index in places if index >= size)
    if rows.shape != (len(places), *weight.shape[1:]) or len(places) != len(indices):
        raise SourceError(
            f"The adapter's trained rows of {key!r} have the shape {list(rows.shape)}, and do not fit their indices "
            "or the base."
        )
    if added != list(range(size, size + len(added))):
        raise DiffError(
            f"The adapter trains row {added[-1]} of {key!r}, which has {size} rows. Resize the base's embeddings first."
        )
    runs: list[list[int]] = []
    for index in sorted(places):
        if runs and runs[-1][-1] == index - 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    rows, pieces, done = sums.rounded(rows, weight.dtype), [], 0
    for run in runs:
        pieces += [LAZY.take(weight, range(done, run[0]), 0)] if run[0] > done else []
        pieces.append(LAZY.take(rows, [places[index] for index in run], 0))
        done = run[-1] + 1
    return LAZY.concat(pieces + ([LAZY.take(weight, range(done, size), 0)] if done < size else []), 0)
