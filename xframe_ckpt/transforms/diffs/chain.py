"""Chains: a base, then diffs that change it and full checkpoints that override it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from xframe_ckpt.base import DiffError, Fix, LayoutError, some
from xframe_ckpt.checkpoint import KEEP, Checkpoint, Kind
from xframe_ckpt.checkpoint.companions import check_replaced_whole
from xframe_ckpt.checkpoint.evidence import UNKNOWN_LAYOUT
from xframe_ckpt.rules import wrappers
from xframe_ckpt.tensors import LAZY, measures
from xframe_ckpt.transforms.diffs import additive, lora, quantized_bases, recorded
from xframe_ckpt.transforms.layouts.conversion import convert_layout
from xframe_ckpt.transforms.library_keys import with_keys_like
from xframe_ckpt.transforms.locating.models import Wanted, locate
from xframe_ckpt.transforms.parallel.rank_folders import ACCESSORY_PREFIX, has_accessory_prefix
from xframe_ckpt.transforms.quantization import decoding
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.roles.survey import needs_axes
from xframe_ckpt.transforms.roles.unknown import UnknownRoleError
from xframe_ckpt.transforms.target import Target


def is_diff(checkpoint: Checkpoint) -> bool:
    """Whether its metadata, its file's name or its keys say so."""
    marked = recorded.SECTION in checkpoint.sections or any(key.endswith("::xor") for key in checkpoint)
    return marked or checkpoint.origin.is_diff or lora.is_adapter(checkpoint)


def check_not_diff(checkpoint: Checkpoint) -> Checkpoint:
    if is_diff(checkpoint):
        fix = Fix("apply it to its base", call="apply_diff")
        raise DiffError(f"{checkpoint.label} is a diff, not a model, so it needs its base before it.", fix)
    return checkpoint


def chain(
    links: Sequence[Checkpoint], *, all_diffs: bool = False, grow: bool = False, untie: bool = False
) -> Checkpoint:
    """With `all_diffs`, a link that does not say what it is adds; otherwise it overrides."""
    if not links:
        raise DiffError("A chain needs at least one checkpoint.")
    result = check_not_diff(links[0])
    for link in links[1:]:
        result = result if lora.is_adapter(link) else with_keys_like(result, link, _keys(link))
        dequantized = False
        if not (all_diffs or is_diff(link)):
            result, link, dequantized = quantized_bases.for_override(result, link)
        elif not recorded.mode_of(link):
            result, dequantized = quantized_bases.for_sum(result, link, is_adapter=lora.is_adapter(link))
        if not any(key in result for key in _keys(link)):  # one of them may be a whole training checkpoint
            result = model_part(result)
            link = link if is_diff(link) else model_part(link, like=result)
        base = aligned(result, link)
        if lora.is_adapter(link):
            result = lora.apply(infer_roles(base), link, untie=untie)
            if not untie:
                result = _with_ties_kept(base, result, [key for key in base if result[key] != base[key]])
        else:
            link = replace(link, layout=layout_of(link, base))
            result = _with_ties_kept(base, _applied(base, link, all_diffs, grow), _keys(link))
        if dequantized:
            result = decoding.in_usual_dtype(result)
        if base.folder and (grown := [key for key in result if key in base and result[key].shape != base[key].shape]):
            result = result.noting(f"{some(grown, 3)} changed shape, so the base's config and tokenizer may not fit.")
        links_so_far = base.links if is_diff(link) else {**base.links, link.label: list(link)}
        result = replace(
            result, label=f"{base.label} + {link.label}", files=(*base.files, *link.files), links=links_so_far
        )
    return result


def model_part(source: Checkpoint, like: Checkpoint | None = None) -> Checkpoint:
    """The model's weights in what may be a whole training checkpoint."""
    location = locate(source, Wanted.like(like))
    if not location.scope or location.model_prefix:
        return source
    return source.select(location.scope).noting(f"Found the weights {location}.")


def layout_of(link: Checkpoint, base: Checkpoint) -> str | None:
    """What the link says or shows, by itself or beside the base's linear weights."""
    return link.layout if link.layout or recorded.mode_of(link) else infer_roles(link, infer_roles(base)).layout


def _applied(base: Checkpoint, link: Checkpoint, all_diffs: bool, grow: bool) -> Checkpoint:
    if recorded.mode_of(link):
        return _with_doubts(recorded.apply(base, link), base, link)
    if any(key.endswith("::xor") for key in link):
        raise DiffError(f"{link.label} is an exact diff that has lost its metadata. Use the file as it was written.")
    if not any(key in base for key in link):
        lora.check_not_lone_adapter(link, base)
    if not (all_diffs or is_diff(link)):
        check_replaced_whole(base, link)
        return _with_doubts(base.updated(link.entries), base, link)
    additive.check_layout(base, link)
    return additive.apply(base, link, grow=grow)


def _with_doubts(result: Checkpoint, base: Checkpoint, link: Checkpoint) -> Checkpoint:
    """Weights from a link that does not say its layout need not be stored as those that they replace were."""
    if link.layout or not base.layout:
        return result
    doubtful = {
        key: replace(entry, axes=None, evidence=UNKNOWN_LAYOUT)
        for key, entry in infer_roles(result).entries.items()
        if entry.tensor != base.get(key)
        and needs_axes(key, entry)
        and entry.axes != KEEP
        and not entry.known_by(Kind.BIAS)
    }
    return result.updated(doubtful)


def _with_ties_kept(base: Checkpoint, result: Checkpoint, listed: Collection[str]) -> Checkpoint:
    """A link may name one of two tied keys, as a file that transformers saved does. The other follows it."""
    changed = [key for key in listed if key in base and key in result and result[key] != base[key]]
    leaders: dict[object, str] = {mark: key for key in changed for mark in (base[key], base.entries[key].tie) if mark}
    followers = {}
    for key, entry in base.entries.items():
        if key in listed or (leader := leaders.get(entry.tensor, leaders.get(entry.tie))) is None:
            continue
        old, new = base[leader], result[leader]
        if measures.same_bits(entry.tensor, old):
            followers[key] = entry.replaced(f"tied to {leader}", new)
        elif old.ndim == new.ndim == 2 and measures.same_bits(entry.tensor, LAZY.permute(old, (1, 0))):
            followers[key] = entry.after(f"tied to {leader}", LAZY.permute(new, (1, 0)))  # a head in Paddle's layout
    notes = [f"Being tied to what it changed, {some(followers, 3)} changed with it."] if followers else []
    return result.updated(followers).noting(*notes)


def _keys(link: Checkpoint) -> Collection[str]:
    """Those of the base that the link is about."""
    section = link.sections.get(recorded.SECTION)
    listed = section.get("tensors") if isinstance(section, dict) else None
    return listed if isinstance(listed, dict) else link


def aligned(base: Checkpoint, link: Checkpoint) -> Checkpoint:
    """`base` in the link's layout, and with its keys wrapped as the link's are."""
    if has_accessory_prefix(link) and not has_accessory_prefix(base):
        base = base.with_entries({ACCESSORY_PREFIX + key: entry for key, entry in base.entries.items()})
    if not lora.is_adapter(link):
        base = wrappers.wrapped_like(base, _keys(link))
    layout = layout_of(link, base)
    if layout is None or layout == base.layout:
        return base
    base = infer_roles(base)
    try:
        return base if base.layout in (None, layout) else convert_layout(base, Target(layout))
    except UnknownRoleError:
        raise LayoutError(
            f"{link.label} is in the {layout} layout, and nothing says how {base.label}, in the {base.layout} layout, "
            "stores its matrices.",
            Fix(f"convert that to the {layout} layout first", call="convert"),
        ) from None
