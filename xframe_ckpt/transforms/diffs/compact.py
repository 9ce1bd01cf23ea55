"""The tensors of a compact diff. Each is the frames of one changed tensor, and the record says where they lie."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from xframe_ckpt.base.errors import ContentsError, DamagedError
from xframe_ckpt.base.spill import Spill
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats.reading import parsing, whole_numbers
from xframe_ckpt.tensors import LAZY, FileTensor, LazyTensor, blocks, dtypes, executor, frames, measures, threads
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Shape
from xframe_ckpt.tensors.patched import Frames, Patched
from xframe_ckpt.tensors.scratch import Scratch
from xframe_ckpt.tensors.shards import zero_extended
from xframe_ckpt.tensors.tuning import TUNING

VERSION = 1
_MOST_BLOCK_BYTES = 16 << 20  # what a reader accepts, so that a file cannot ask for any amount of memory
_HEADER_BYTES = 18  # of a zstd frame, at most


class Index(NamedTuple):
    key: str  # in the diff; tied tensors have the same
    shape: Shape  # of the result
    block_shape: Shape
    lengths: tuple[int, ...]  # of the frames
    checksum: str


def suits(base: LazyTensor, tuned: LazyTensor) -> bool:
    """Whether `tuned` can be stored as changes to `base`, once that is cast and has gained or lost rows."""
    can_cast = base.dtype == tuned.dtype or dtypes.kind(base.dtype) == dtypes.kind(tuned.dtype) == "float"
    return can_cast and base.ndim == tuned.ndim and dtypes.itemsize(tuned.dtype) <= 8 and base.nbytes * tuned.nbytes > 0


def _fitted(base: LazyTensor, shape: Shape, dtype: str) -> LazyTensor:
    for axis, size in enumerate(shape):
        base = zero_extended(LAZY.take(base, range(min(size, base.shape[axis])), axis), axis, size)
    return LAZY.cast(base, dtype)


def make(pairs: Mapping[str, tuple[LazyTensor, LazyTensor]]) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """From (base, tuned) by key: the tensors to store, and their part of the record."""
    spill, names = Spill(), {pair: f"{key}::compact" for key, pair in reversed(list(pairs.items()))}
    steps, calls = {}, []
    for base, tuned in names:
        limit = TUNING.band_bytes // dtypes.itemsize(tuned.dtype)
        steps[tuned] = tuple(blocks.band_shape(tuned.shape, range(tuned.ndim), limit))
        boxes, fitted = (
            list(blocks.cut(blocks.whole(tuned.shape), steps[tuned])),
            _fitted(base, tuned.shape, tuned.dtype),
        )
        calls.append([(partial(_frame, fitted, tuned, box, spill), tuned.nbytes // len(boxes)) for box in boxes])
    executor.wait_for_devices([tensor for pair in names for tensor in pair])
    made = iter(threads.results([call for own in calls for call in own]))
    parts = {name: [next(made) for _ in own] for name, own in zip(names.values(), calls)}
    stored = {name: LAZY.concat([part for part in own if part.nbytes] or own[:1], 0) for name, own in parts.items()}
    checksums = dict(zip(stored, executor.each(measures.fingerprint, stored.values())))
    index = {}
    for key, (base, tuned) in pairs.items():
        tuned.check()  # a file that changed meanwhile gave a mixture
        base.check()
        name = names[base, tuned]
        index[key] = Index(name, tuned.shape, steps[tuned], tuple(part.nbytes for part in parts[name]), checksums[name])
    return dict(reversed(stored.items())), {"version": VERSION, "tensors": index}


def _frame(base: LazyTensor, tuned: LazyTensor, box: Box, spill: Spill) -> LazyTensor:
    with Scratch() as scratch:
        old, new = (scratch.array(blocks.extent(box), dtypes.storage_dtype(tuned.dtype)) for _ in range(2))
        base.read(box, old)
        tuned.read(box, new)
        frame = frames.encode(old, new, tuned.dtype)
    return FileTensor.dense((len(frame),), "uint8", spill, spill.append(frame))


def applied(base: Checkpoint, diff: Checkpoint, record: Any, dtype_of: Mapping[str, str]) -> dict[str, LazyTensor]:
    """The result for each key of `dtype_of`, once the checksums and the sizes of its frames have been found right."""
    with parsing(diff.label):
        if record["version"] > VERSION:
            raise ContentsError(f"it is a compact diff of version {record['version']}. Upgrade xframe_ckpt to read it.")
        found, checksums = {}, {}
        for key, dtype in dtype_of.items():
            index = Index(*record["tensors"][key])
            shape, steps, lengths = whole_numbers(index.shape), whole_numbers(index.block_shape), tuple(index.lengths)
            stored = diff.get(index.key)
            if not (
                stored is not None
                and (stored.shape, stored.dtype) == ((sum(lengths),), "uint8")
                and len(shape) == len(steps)
                and dtype in dtypes.NAMES
                and key in base
                and suits(base[key], LazyTensor(shape, dtype))
                and 0 < math.prod(steps) * dtypes.itemsize(dtype) <= _MOST_BLOCK_BYTES
                and all(type(length) is int and 0 <= length <= 2 * _MOST_BLOCK_BYTES for length in lengths)
                and len(lengths) == math.prod(-(-size // step) for size, step in zip(shape, steps))
            ):
                raise DamagedError(f"{diff.label} is damaged: its tensor for {key!r} is not what its metadata says.")
            found[key] = Frames(stored, lengths, shape, steps, diff.label)
            checksums[key] = index.checksum
    jobs = {key: (base[key], own, dtype_of[key]) for key, own in found.items()}
    distinct = {job: key for key, job in jobs.items()}  # so that tied tensors stay tied
    threads.results(
        [(partial(_check, key, *job[1:], checksums[key]), job[1].tensor.nbytes) for job, key in distinct.items()]
    )
    results = {(old, own, dtype): Patched.of(_fitted(old, own.shape, dtype), own) for old, own, dtype in distinct}
    return {key: results[job] for key, job in jobs.items()}


def _check(key: str, own: Frames, dtype: str, checksum: str) -> None:
    try:
        if measures.fingerprint(own.tensor) != checksum:
            raise DamagedError("the checksum is wrong")
        for box in blocks.cut(blocks.whole(own.shape), own.block_shape):
            if header := own.frame(box, _HEADER_BYTES):
                frames.changed_count(header, math.prod(map(len, box)), dtypes.itemsize(dtype))
    except DamagedError as error:
        raise DamagedError(f"{own.label} is damaged at {key!r}: {error}. Download it again.", keys=[key]) from None
