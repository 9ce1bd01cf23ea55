"""Chains with quantized weights. One config describes all of a checkpoint's weights, so they must stay alike."""

from collections.abc import Iterable

from xframe_ckpt.checkpoint import Checkpoint, unwrapped
from xframe_ckpt.checkpoint.companions import quantization_settings, with_quantization
from xframe_ckpt.transforms.quantization import decoding, encoding


def _share(a: Iterable[str], b: Iterable[str]) -> bool:
    return not {*map(unwrapped, a)}.isdisjoint(map(unwrapped, b))


def _plain(decoded: Checkpoint, done: str) -> Checkpoint:
    decoding.check_all_decoded(decoded, done)
    return decoding.dequantized(decoded)


def plain(source: Checkpoint, done: str) -> Checkpoint:
    """With real values in the place of any quantized weights."""
    real = decoding.decoded(source)
    return decoding.in_usual_dtype(_plain(real, done)) if decoding.quantized_keys(real) else real


def for_sum(base: Checkpoint, link: Checkpoint, *, is_adapter: bool) -> tuple[Checkpoint, bool]:
    """The base, and whether it was dequantized. A sum cannot be stored in the base's quantization scheme."""
    keys = decoding.quantized_keys(real := decoding.decoded(base))
    if mark := next(filter(None, (entry.quantized for entry in link.entries.values())), None):
        raise mark.error("added to another")
    if not keys or not (is_adapter or _share(keys, link)):
        return base if keys else real, False
    return _plain(real, "added to"), True


def for_override(base: Checkpoint, link: Checkpoint) -> tuple[Checkpoint, Checkpoint, bool]:
    """Both, ready for the link's tensors to replace the base's, and whether any were dequantized."""
    settings = quantization_settings(link)
    if not settings and any(entry.quantized and key in base for key, entry in link.entries.items()):
        link = with_quantization(link, settings := quantization_settings(base))  # a part of a model, with no config
    real = [decoding.decoded(side) for side in (base, link)]
    ours, theirs = map(decoding.quantized_keys, real)
    if not (theirs or _share(ours, link)):
        return base, link, False
    is_alike = settings == quantization_settings(base) and ours.keys() & real[1].keys() == theirs.keys()
    is_whole = all(key in real[1] for key, tensor in real[0].items() if key in ours or tensor.ndim > 1)
    if is_alike or is_whole:
        kept = encoding.encoded(
            real[0].only(key for key in real[0] if key not in theirs and not (key in ours and key in link))
        )
        return with_quantization(kept, settings if theirs else {}), link, False
    return _plain(real[0], "replaced in part"), _plain(real[1], "put among weights of another scheme"), True
