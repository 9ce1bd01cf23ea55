"""Lazy expressions between words and the small fields that are packed in them, along the last axis."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from xframe_ckpt.tensors import blocks, dtypes
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.kernels import FieldOrder
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.moves import Joined, Taken, Unary
from xframe_ckpt.tensors.transfers import Transfer


class Packing(NamedTuple):
    bits: int
    word: str = "int32"  # the dtype
    order: FieldOrder = "low first"

    @property
    def period(self) -> tuple[int, int]:
        """The fewest fields that fill whole words, and how many words those are."""
        word_bits = 8 * dtypes.itemsize(self.word)
        return word_bits // math.gcd(word_bits, self.bits), self.bits // math.gcd(word_bits, self.bits)

    def words(self, fields: int) -> int:
        return -(-fields * self.period[1] // self.period[0])

    def unpack(self, words: LazyTensor, count: int) -> LazyTensor:
        """The first `count` fields of each row, as uint8."""
        return _Unpacked((*words.shape[:-1], count), "uint8", words, self)

    def pack(self, fields: LazyTensor) -> LazyTensor:
        """Whole words are moved as they are. Only fields that have moved within their words are packed again."""
        last, period = fields.ndim - 1, self.period[0]
        if isinstance(fields, _Unpacked) and fields.packing == self:
            return fields.source
        if isinstance(fields, Joined) and all(fields.axis != last or p.shape[-1] % period == 0 for p in fields.parts):
            return LAZY.concat([self.pack(part) for part in fields.parts], fields.axis)
        if isinstance(fields, Taken) and fields.axis != last:
            return LAZY.take(self.pack(fields.source), fields.indices, fields.axis)
        span = fields.indices if isinstance(fields, Taken) else None
        if isinstance(fields, Taken) and isinstance(span, range) and span.start % period == span.stop % period == 0:
            return LAZY.take(self.pack(fields.source), range(self.words(span.start), self.words(span.stop)), last)
        return _Packed((*fields.shape[:-1], self.words(fields.shape[-1])), self.word, fields, self)


def _covering(span: range, step: int, other_step: int, most: int) -> tuple[range, int]:
    """The other side's span for the whole periods around `span`, and where the first of those starts."""
    first, stop = span.start // step, -(-span.stop // step)
    return range(first * other_step, min(stop * other_step, most)), first * step


@dataclass(frozen=True, repr=False)
class _Unpacked(Unary):
    packing: Packing

    def lower(self, box: Box, transfer: Transfer) -> int:
        (bits, word, order), (fields, words), last = self.packing, self.packing.period, self.ndim - 1
        if transfer.on_device and (words > 1 or word not in ("int32", "uint8")):
            return transfer.read(self, box)
        span, start = _covering(box[last], fields, words, self.source.shape[last])
        value = self.source.lower(blocks.with_axis(box, last, span), transfer)
        value = transfer.step("unpack", (value,), bits, order, dtype="uint8")
        return transfer.step("take", (value,), range(box[last].start - start, box[last].stop - start), last)


@dataclass(frozen=True, repr=False)
class _Packed(Unary):
    packing: Packing

    def lower(self, box: Box, transfer: Transfer) -> int:
        (bits, word, order), (fields, words), last = self.packing, self.packing.period, self.ndim - 1
        if transfer.on_device:
            return transfer.read(self, box)
        span, start = _covering(box[last], words, fields, self.source.shape[last])
        value = self.source.lower(blocks.with_axis(box, last, span), transfer)
        value = transfer.step("pack", (value,), bits, order, self.packing.words(len(span)), dtype=word)
        return transfer.step("take", (value,), range(box[last].start - start, box[last].stop - start), last)
