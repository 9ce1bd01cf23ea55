"""Chains: a base, then diffs that change it and full checkpoints that override it. Each of these is a *link*."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from xframe_ckpt.base import DiffError, Fix, LayoutError, some
from xframe_ckpt.checkpoint import KEEP, Checkpoint, Kind
from xframe_ckpt.checkpoint.axes import swapped
from xframe_ckpt.checkpoint.companions import check_replaced_whole
from xframe_ckpt.checkpoint.evidence import UNKNOWN_LAYOUT
from xframe_ckpt.checkpoint.keys import container
from xframe_ckpt.rules import wrappers
from xframe_ckpt.tensors.gathered import Gatherer
from xframe_ckpt.transforms.diffs import additive, lora, quantized_bases, recorded, renamed, resized, scaled, tied
from xframe_ckpt.transforms.diffs.fingerprints import Fingerprints
from xframe_ckpt.transforms.layouts.conversion import convert_layout
from xframe_ckpt.transforms.library_keys import as_loaded, as_saved, with_keys_like
from xframe_ckpt.transforms.locating.models import Wanted, locate
from xframe_ckpt.transforms.locating.places import Location
from xframe_ckpt.transforms.parallel.rank_folders import ACCESSORY_PREFIX, has_accessory_prefix
from xframe_ckpt.transforms.quantization import decoding
from xframe_ckpt.transforms.roles.classes import model_class
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.roles.survey import needs_axes
from xframe_ckpt.transforms.roles.unknown import UnknownRoleError
from xframe_ckpt.transforms.target import Target


def is_diff(checkpoint: Checkpoint) -> bool:
    """Whether its metadata, its file's name or its keys say so."""
    marked = recorded.SECTION in checkpoint.sections or recorded.has_lost_record(checkpoint)
    return marked or checkpoint.origin.is_diff or lora.is_adapter(checkpoint)


def check_not_diff(checkpoint: Checkpoint) -> Checkpoint:
    if is_diff(checkpoint):
        fix = Fix("apply it to its base", call="apply_diff")
        raise DiffError(f"{checkpoint.label} is a diff, not a model, so it needs its base before it.", fix)
    return checkpoint


def chain(
    links: Sequence[Checkpoint],
    *,
    all_diffs: bool = False,
    scales: Sequence[float] = (),
    grow: bool = False,
    untie: bool = False,
    gatherer: Gatherer | None = None,
) -> Checkpoint:
    """With `all_diffs`, a link that is not marked as a diff is added all the same. Otherwise it overrides."""
    if not links:
        raise DiffError("A chain needs at least one checkpoint.")
    first = result = check_not_diff(links[0])
    steps = _Steps(all_diffs, grow, untie, Fingerprints(gatherer))
    last_recorded = next(filter(recorded.mode_of, reversed(links)), None)
    brought, base_layout = dict(first.links), first.converted_from
    for number, (link, scale) in enumerate(zip(links[1:], scales or itertools.repeat(1.0)), 1):
        if link is last_recorded:
            steps.fingerprints.promised.clear()
        result = steps.take(result, link, scale)
        base_layout = base_layout or result.converted_from
        if not is_diff(link):
            result = result.noting(*(note for note in link.notes if note not in result.notes))
            brought[link.label] = list(link)
        before = [first.label, f"{number - 1} more"] if number > 3 else [each.label for each in links[:number]]
        result = replace(result, label=" + ".join([*before, link.label]))
    result = steps.as_stored(result)
    if first.config and result.keys() != first.keys():  # the config's loader knows no wrappers such as "module."
        result = renamed.with_wrappers_of(result, first)
    files = tuple(file for link in links for file in link.files)
    converted_from = None if base_layout == result.layout else base_layout
    return replace(result, files=files, links=brought, converted_from=converted_from)


@dataclass
class _Steps:
    all_diffs: bool
    grow: bool
    untie: bool
    fingerprints: Fingerprints
    # For the latest run of additive links: the checkpoint before them, their unrounded sums, and which of our own diffs
    # are among them.
    start: Checkpoint | None = None
    totals: additive.Sums = field(default_factory=additive.Sums)
    added: set[object] = field(default_factory=set)
    # Set while the result has been given a live model's keys, to suit a diff: that model, and the result's earlier
    # keys.
    loaded: tuple[Checkpoint, Collection[str]] | None = None
    original: Checkpoint | None = None  # the base, before any link changed it
    rounded_by: str | None = None  # the last additive diff that did not restore its tuned model exactly

    def take(self, result: Checkpoint, link: Checkpoint, scale: float) -> Checkpoint:
        if self.loaded and (not recorded.mode_of(link) or _lacking(result, link)):
            result = self.as_stored(result)
        result = result if lora.is_adapter(link) else with_keys_like(result, link, _keys(link))
        dequantized = False
        if not (self.all_diffs or is_diff(link)):
            result, link, dequantized = quantized_bases.for_override(result, link)
        elif not recorded.mode_of(link):
            result, dequantized = quantized_bases.for_sum(result, link, is_adapter=lora.is_adapter(link))
        if not any(key in result for key in _keys(link)):  # one of them may be a whole training checkpoint
            result = model_part(result)
            link = link if is_diff(link) else part_like(link, result)
        if not (recorded.mode_of(link) or lora.is_adapter(link)):
            link = tied.with_stored_names(renamed.with_keys_of(link, result), result)
        base = aligned(result, link)
        self.original = self.original or base
        if lora.is_adapter(link):
            self.start, original = self.start or base, aligned(self.original, link)
            originals = {base[key]: tensor for key, tensor in original.items() if base.get(key, tensor) != tensor}
            result = lora.apply(infer_roles(base), link, untie=self.untie, scale=scale, originals=originals)
            if not self.untie:
                result = tied.with_ties_kept(base, result, {key for key in base if result[key] != base[key]})
        else:
            link = replace(link, layout=layout_of(link, base))
            base, ties = self._as_live(base, link), recorded.ties_of(link)
            whole = tied.completed(base, ties)
            result = tied.with_ties_kept(whole, self._applied(whole, link, scale), _keys(link))
            result = tied.without(result, whole.keys() - base.keys(), ties) if ties else result
            result = resized.with_config_updated(base, result)
            grown = (
                [key for key in result if key in base and result[key].shape != base[key].shape] if base.folder else []
            )
            if grown and result.config == base.config:
                result = result.noting(
                    f"{some(grown, 3)} changed shape, so the base's config and tokenizer may not fit."
                )
        return decoding.in_usual_dtype(result) if dequantized else result

    def _as_live(self, base: Checkpoint, link: Checkpoint) -> Checkpoint:
        """A diff of live models has their keys, which their library changes when it saves them."""
        if base.libraries or not (base.config and recorded.mode_of(link)) or not (lacking := _lacking(base, link)):
            return base
        if not (found := model_class(base)) or not any(key in found.model for key in lacking):
            return base
        loaded = as_loaded(base, found.model)
        if len(_lacking(loaded, link)) >= len(lacking):
            return base
        self.loaded = found.model, list(base)
        return loaded

    def as_stored(self, result: Checkpoint) -> Checkpoint:
        """Undoes `_as_live`, as late as can be, so that a long chain converts once."""
        if not self.loaded:
            return result
        (model, keys), self.loaded = self.loaded, None
        return as_saved(replace(result, libraries=model.libraries), keys)

    def _applied(self, base: Checkpoint, link: Checkpoint, scale: float) -> Checkpoint:
        if recorded.mode_of(link):
            result = self._recorded(base, link, scale)
            self.rounded_by = link.label if recorded.is_inexact(link) else self.rounded_by
            return recorded.with_tuned_config(_with_doubts(result, base, link), link)
        if recorded.has_lost_record(link):
            raise DiffError(
                f"{link.label} is a diff that has lost its metadata, perhaps because another tool saved it again. Use "
                "the file as xframe_ckpt wrote it."
            )
        lora.check_not_lone_adapter(link, base)
        if not (self.all_diffs or is_diff(link)):
            check_replaced_whole(base, link)
            return _with_doubts(base.updated(link.entries), base, link).noting(*_new_keys_note(base, link))
        if adapter := link.origin.adapter_beside:
            raise DiffError(
                f"{link.label} holds both a whole model and an adapter. To merge the adapter, give {adapter}."
            )
        additive.check_layout(base, link)
        self.start = self.start or base
        base, link = tied.for_sum(base, oriented_like(link, base))
        result = additive.apply(base, link, self.totals, scale=scale, grow=self.grow)
        return result.noting(*additive.whole_model_note(self.start, link), *_new_keys_note(base, link))

    def _recorded(self, base: Checkpoint, link: Checkpoint, scale: float) -> Checkpoint:
        if not (self.all_diffs and recorded.mode_of(link) == "add"):
            if scale != 1:
                raise DiffError(
                    f"{link.label} is an exact or compact diff. Those store changed bits, which cannot be scaled.",
                    Fix("apply it as it is, then take a weighted mean of the result and the base", call="average"),
                )
            self.start = None
            return recorded.apply(base, link, self.fingerprints, self.rounded_by)
        changes = tuple(recorded.changes_of(link).values())
        start = aligned(self.start, link) if self.start and changes not in self.added else base
        if start is base or recorded.base_fault(start, link, self.fingerprints):
            start, self.totals, self.added = base, additive.Sums(), set()
        self.start = start
        self.added.add(changes)
        alone = recorded.apply(start, link, self.fingerprints, self.rounded_by)
        return scaled.added(base, alone, start, link, self.totals, scale)


def model_part(source: Checkpoint) -> Checkpoint:
    """The model's weights in what may be a whole training checkpoint."""
    return _part_at(source, locate(source))


def _part_at(source: Checkpoint, location: Location) -> Checkpoint:
    if not location.scope or location.model_prefix:
        return source
    return source.select(location.scope).noting(f"Found the weights {location}.")


def part_like(source: Checkpoint, base: Checkpoint) -> Checkpoint:
    """The model's weights with the base's keys. What looks like a prefix may be a renaming, as in LLaVA's "model."."""
    location = locate(source, Wanted.like(base))
    part = _part_at(source, location)
    if part.keys() <= base.keys() or not part.selected_from:
        return renamed.with_keys_of(part, base)
    readings = (renamed.with_keys_of(each, base) for each in (part, source.select(container(location.scope))))
    return max(readings, key=lambda each: len(each.keys() & base.keys()))


def oriented_like(source: Checkpoint, base: Checkpoint) -> Checkpoint:
    """Within one layout, a weight may still be stored the other way round, as after an attached `Transpose`."""
    shared = ((key, entry, base.entries[key]) for key, entry in source.entries.items() if key in base)
    unlike = (key for key, own, other in shared if own.is_linear and own.axes == swapped(other.axes or ()))
    return source.updated({key: source.entries[key].transposed() for key in unlike if source[key].ndim == 2})


def layout_of(link: Checkpoint, base: Checkpoint) -> str | None:
    """The link's layout: the stated one, or the one that its shapes show when compared with the base's."""
    return link.layout if link.layout or recorded.mode_of(link) else infer_roles(link, infer_roles(base)).layout


def _new_keys_note(base: Checkpoint, link: Checkpoint) -> list[str]:
    """A config's loader ignores keys that it does not know."""
    new = [key for key in link if key not in base] if base.config else []
    return [f"{link.label} has keys that its base lacks, so they are new tensors: {some(new, 3)}."] * bool(new)


def _with_doubts(result: Checkpoint, base: Checkpoint, link: Checkpoint) -> Checkpoint:
    """Marks the axes of weights from a link of unknown layout as unknown, since they may differ from the base's."""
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


def _lacking(base: Checkpoint, diff: Checkpoint) -> list[str]:
    """The keys that one of our diffs needs of its base, and does not find."""
    whole = tied.completed(base, recorded.ties_of(diff))
    changes = recorded.changes_of(diff).items()
    return [key for key, change in changes if key not in whole and change.operation not in ("set", "remove")]


def _keys(link: Checkpoint) -> Collection[str]:
    """The base's keys that the link lists."""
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
        return base if base.layout in (None, layout) else convert_layout(tied.labelled(base), Target(layout))
    except UnknownRoleError:
        raise LayoutError(
            f"{link.label} is in the {layout} layout, and {base.label} is in the {base.layout} layout. Cannot tell "
            "which of its matrices need transposing.",
            Fix(f"convert {base.label} to the {layout} layout first", call="convert"),
        ) from None
