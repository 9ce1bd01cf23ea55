"""Storing decoded weights in their schemes again, after whatever moves a job has made. No value changes."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from xframe_ckpt.base import Fix, some
from xframe_ckpt.checkpoint import REPLICATED, Change, Checkpoint, Entry
from xframe_ckpt.checkpoint.companions import QUANTIZATION, mark_quantized, quantization_settings, with_quantization
from xframe_ckpt.checkpoint.entry import DEQUANTIZE, Quantized, QuantizedError
from xframe_ckpt.tensors import LazyTensor, Shape
from xframe_ckpt.tensors.dequantized import Dequantized
from xframe_ckpt.tensors.moves import Permuted
from xframe_ckpt.transforms.quantization import decoding, moving
from xframe_ckpt.transforms.quantization.decoding import Stored
from xframe_ckpt.transforms.quantization.moving import MovedWeight
from xframe_ckpt.transforms.quantization.weight import ALL, UnsupportedError, filled


def encoded(checkpoint: Checkpoint, keys: Collection[str] | None = None) -> Checkpoint:
    """With its quantized weights, or those in `keys`, as they are stored."""
    return encoded_alike([checkpoint], keys)[0]


def encoded_alike(checkpoints: Sequence[Checkpoint], keys: Collection[str] | None = None) -> list[Checkpoint]:
    """Several ranks' checkpoints, which share a config and so a block size."""
    first = checkpoints[0]
    if not first.is_decoded:
        return [_with_settings(each, quantization_settings(each)) if _has_codes(each) else each for each in checkpoints]
    schemes = [{k: s for k, s in decoding.quantized_keys(c).items() if keys is None or k in keys} for c in checkpoints]
    if keys is None and (cast := [key for key, entry in first.entries.items() if _was_dequantized(entry)]):
        if any(key not in cast for key in schemes[0]):
            raise QuantizedError(
                f"Only {some(cast, 3)} would be dequantized, and one quantization_config cannot describe a mixture. "
                "Cast all of the quantized weights, or none.",
                DEQUANTIZE,
                keys=cast,
            )
        return [decoding.without_settings(decoding.dequantized(each)) for each in checkpoints]
    finer = _finer_blocks(checkpoints, schemes)
    settings, results = _with_blocks(quantization_settings(first), finer), []
    notes = dict.fromkeys(_finer_note(old, new) for old, new in finer.items())
    for checkpoint, own in zip(checkpoints, schemes):
        entries = {}
        for key, entry in checkpoint.entries.items():
            if key not in own:
                entries[key] = entry
                continue
            with _explained(key, own[key], entry):
                stored = None if finer else _unmoved(entry.tensor)
                tensors = {name: each.tensor for name, each in stored.entries.items()} if stored else None
                if tensors is None:
                    weight = _moved(entry.tensor)
                    tensors = _tensors(weight, finer)
                    settings = {**settings, **weight.stored.weight.after_moves} if settings else settings
                entries |= _checked(key, _entries(key, entry, tensors), checkpoint)
        results.append(checkpoint.with_entries(entries, is_decoded=keys is not None))
    return [_with_settings(each, settings).noting(*notes) for each in results]


def _finer_note(old: Shape, new: Shape) -> str:
    if all(old):
        return (
            f"The weights were split or joined inside their quantization blocks of {list(old)}, so all the scales are "
            f"now for blocks of {list(new)}. No value changed."
        )
    return (
        "Weights with one scale each were joined, so all weights now have a scale for each channel. No value changed."
    )


def _has_codes(checkpoint: Checkpoint) -> bool:
    return bool(quantization_settings(checkpoint)) and any(entry.quantized for entry in checkpoint.entries.values())


def _was_dequantized(entry: Entry) -> bool:
    return Change.CAST in entry.changes and any(isinstance(node, Dequantized) for node in entry.tensor.nodes())


@contextmanager
def _explained(key: str, scheme: str, entry: Entry) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        done = " and ".join(dict.fromkeys(entry.history)) or ("renamed" if entry.sources else "merged")
        fixes = [
            DEQUANTIZE,
            *[Fix("copy it as it is stored", {"layout": "same"})] * (Change.TRANSPOSED in entry.changes),
        ]
        raise QuantizedError(f"{key!r} cannot be {done} and stay {scheme}: {error}.", *fixes, keys=[key]) from None


def _unmoved(tensor: LazyTensor) -> Stored | None:
    values = tensor.source if isinstance(tensor, Permuted) and tensor.axes[:-2] in ((), (0,)) else tensor
    is_unmoved = isinstance(values, Dequantized) and values.stored.is_transposed == (values is not tensor)
    return values.stored if is_unmoved else None  # type: ignore[attr-defined]


def _moved(tensor: LazyTensor) -> MovedWeight:
    """With its axes in the order in which they are stored."""
    weight = moving.moved(tensor)
    weight = moving.with_axes_swapped(weight) if weight.stored.is_transposed else weight
    if weight.is_transposed and not weight.stored.weight.can_transpose:
        raise UnsupportedError("that scheme cannot store a transposed weight")
    if tensor.ndim > weight.stored.weight.values.ndim and not weight.stored.weight.can_transpose:
        raise UnsupportedError("that scheme cannot store stacked weights")
    return weight


def _can_refine(tensor: LazyTensor) -> bool:
    return any(part.can_refine for stored in decoding.stored_in(tensor) for part in stored.weight.parts.values())


def _finer_blocks(checkpoints: Sequence[Checkpoint], schemes: Sequence[Mapping[str, str]]) -> dict[Shape, Shape]:
    """For each block size that some weight's moves break, the largest block size that suits all of the weights."""
    found: dict[Any, Shape] = {}
    for checkpoint, own in zip(checkpoints, schemes):
        for key in (key for key in own if _can_refine(checkpoint[key]) and not _unmoved(checkpoint[key])):
            with _explained(key, own[key], checkpoint.entries[key]):
                weight = _moved(checkpoint[key])
            for name, part in weight.parts.items():
                if weight.stored.weight.parts[name].can_refine:
                    old, last = part.block[-2:], len(part.block) - 1
                    sizes = zip(found.get(old, old), map(part.largest_block, (last - 1, last)))
                    new = tuple(math.gcd(size or ALL, other) for size, other in sizes)
                    found[old] = new if all(old) else tuple(min(size, 1) for size in new)  # for each channel
    return {old: new for old, new in found.items() if old != new}


def _tensors(weight: MovedWeight, finer: Mapping[Any, Shape]) -> dict[str, LazyTensor]:
    tensors, scheme = {}, weight.stored.weight
    for name, part in weight.parts.items():
        if scheme.parts[name].can_refine:
            part = part._replace(block=(*part.block[:-2], *finer.get(part.block[-2:], part.block[-2:])))
        block = [part.largest_block(axis) for axis in range(len(part.block))]
        if changed := [axis for axis, size in enumerate(block) if size != (part.block[axis] or ALL)]:
            size, leaf = part.block[changed[0]], filled(name, "weight")
            raise UnsupportedError(
                f"each {leaf} covers {size} values, which must stay together"
                if size
                else f"the weights to be joined differ in their {leaf}"
            )
        tensors[name] = scheme.parts[name].store(part.in_blocks(block))
    shape = tuple(len(positions) for positions in next(iter(weight.parts.values())).positions if positions is not None)
    return tensors | {name: make(shape) for name, make in scheme.derived.items()}


def _entries(key: str, weight: Entry, tensors: Mapping[str, LazyTensor]) -> dict[str, Entry]:
    """The codes carry what is known of the weight, such as its cut, for `decoding` to find."""
    codes = next(iter(decoding.stored_in(weight.tensor)[0].weight.parts))
    entries = {}
    for name, tensor in tensors.items():
        own, mark = filled(name, key), Quantized(filled(codes, key), name == codes)
        if name == codes:
            has_axes = tensor.shape == weight.shape and codes == "{key}"
            facts = {} if has_axes else {"axes": None, "evidence": None, "round_trip": Entry.round_trip}
            entries[own] = weight.but(tensor=tensor, quantized=mark, **facts)
        else:
            cut = weight.cut and REPLICATED
            entries[own] = Entry(tensor, cut=cut, quantized=mark, sources=weight.sources, history=weight.history)
    return entries


def _checked(key: str, entries: dict[str, Entry], checkpoint: Checkpoint) -> dict[str, Entry]:
    """Under an unusual key, a reader might not see that these tensors belong together."""
    if not key.endswith(".weight"):
        alone = checkpoint.with_entries({name: Entry(entry.tensor) for name, entry in entries.items()})
        if list(decoding.decoded(mark_quantized(alone))) != [key]:
            raise UnsupportedError("its key must end in '.weight'")
    return entries


def _with_blocks(settings: Any, finer: Mapping[Shape, Shape]) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    if settings.get("strategy") == "tensor" and (ALL, ALL) in finer:
        settings = {**settings, "strategy": "channel"}
    changed = dict(settings)
    for name, value in settings.items():
        if name in ("weight_block_size", "block_structure") and value:
            changed[name] = list(finer.get(tuple(value), value))
        elif not name.endswith("activations"):
            changed[name] = _with_blocks(value, finer)
    return changed


def _with_settings(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """The metadata gets the section even if it is empty, to tell these ranks from 0.1.0's, whose scales are whole."""
    result = with_quantization(checkpoint, settings)
    return replace(result, sections={**result.sections, QUANTIZATION: settings})
