"""Merging an adapter into its base, so that the result computes what the adapted model did."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from xframe_ckpt.base import DiffError, about, count, some
from xframe_ckpt.checkpoint import IN_OUT, Change, Checkpoint, Entry
from xframe_ckpt.checkpoint.library import ModelClass
from xframe_ckpt.tensors import LazyTensor, Shape, measures, sums
from xframe_ckpt.transforms import library_keys
from xframe_ckpt.transforms.diffs import additive, resized
from xframe_ckpt.transforms.diffs.lora import keys, ties
from xframe_ckpt.transforms.diffs.lora.edits import Edit, edits_of
from xframe_ckpt.transforms.diffs.lora.keys import Finder
from xframe_ckpt.transforms.diffs.lora.parts import Adapter
from xframe_ckpt.transforms.roles import classes, families

_HUB_NAME = re.compile(r"hf://\w[\w.-]*/[\w.-]+")

Originals = Mapping[LazyTensor, LazyTensor]  # for each tensor that earlier links of a chain changed, what it was before


def apply(base: Checkpoint, adapter: Checkpoint, *, untie: bool, scale: float, originals: Originals) -> Checkpoint:
    """`base` is in the adapter's layout, with its roles. `scale` multiplies each B @ A, and nothing else."""
    parts = Adapter.of(adapter)
    if parts.settings.is_paddle and base.converted_from:
        parts.check_not_fused()
    finder = Finder(base, parts)
    additive.check_not_quantized(base, map(finder.key, parts.names))
    needs_class = untie or not base.libraries  # a live model knows its own keys and ties
    found = classes.model_class(base) if needs_class and not _adapts_only_inner_linears(finder) else None
    merged = partial(_merged, found=found, untie=untie, scale=scale, originals=originals)
    if finder.absent and base.libraries:  # the adapter may have the keys of the library's files
        saved = Finder(library_keys.as_saved(base, parts.names), parts)
        if saved.absent < finder.absent:
            finder = Finder(saved.base.with_entries(saved.base.entries, libraries=base.libraries), parts)
            return library_keys.as_loaded(merged(finder), base)
    elif finder.absent and found:  # or the live model's
        loaded = Finder(library_keys.as_loaded(base, found.model), parts)
        if loaded.absent < finder.absent:
            return keys.in_stored_keys(base, loaded.base, merged(loaded), found.model)
    return merged(finder)


def _adapts_only_inner_linears(finder: Finder) -> bool:
    """Whether it only adapts linear layers that the base has, other than its head. Those are never tied."""
    adapter, base = finder.adapter, finder.base
    if finder.absent or adapter.whole or any("A" not in parts for parts in adapter.layers.values()):
        return False
    head = families.output_head(base)
    adapted = [finder.key(name) for name in finder.present(adapter.names)]
    if head:
        return not any(map(head.is_head, adapted))
    return not any(base.config.get("vocab_size") in base[key].shape for key in adapted)


def _merged(finder: Finder, found: ModelClass | None, untie: bool, scale: float, originals: Originals) -> Checkpoint:
    base, adapter = finder.base, finder.adapter
    tied = ties.Ties.of(finder, found)
    known = {**base.entries, **tied.aliases}
    with about(f"Cannot merge {adapter.label}"):
        own = _without_unchanged_copies(edits_of(finder, known, scale), known, originals)
        if not adapter.settings.new_head:
            ties.check_known(base, tied, own)
        groups = [
            ties.edits_through_tie(names, own, finder) for names in tied.groups if not own.keys().isdisjoint(names)
        ]
        verdicts = [(group, ties.is_still_tied(group, known)) for group in groups]
    broken = [group for group, holds in verdicts if not holds]
    if broken and not untie:
        raise ties.tie_error(adapter.label, list(broken[0]), own)
    edits = own | {key: edit for group in groups for key, edit in group.items() if edit != Edit()}
    still_tied = {key for group, holds in verdicts if holds for key in group}
    # Without the config's flag nothing is tied, so every alias is written.
    entries = {key: entry.but(tie=None) for key, entry in known.items()} if broken else dict(base.entries)
    with about(f"Cannot merge {adapter.label}"):
        for key, edit in edits.items():
            if key in entries:
                entries[key] = _edited(key, entries[key], edit, is_alone=key not in still_tied)
            elif key not in known and edit.value:
                entries[key] = Entry(edit.value)
        for group in (group for group, holds in verdicts if holds):
            first, *others = (key for key in group if key in entries)
            alike = (key for key in others if known[key].axes != IN_OUT)
            entries |= {key: entries[key].but(tensor=entries[first].tensor) for key in alike}
        config = ties.untied_config(base, tied, found) if broken else base.config
    _check_changes_something(adapter, own, known)
    notes = _new_key_notes(base, adapter, entries, {key: own[key] for key in own if key not in known})
    notes += _merge_notes(base, adapter, [entries[key] for key in own if key in entries])
    if scale != 1 and any(edit.value or edit.rows for edit in own.values()):
        notes.append(f"The scale does not apply to the tensors and rows that {adapter.label} replaces.")
    if lost := [key for key, edit in own.items() if edit.value and key in known and known[key].tensor in originals]:
        notes.append(f"{adapter.label} replaces {some(lost, 3)}, so what earlier diffs or adapters did there is lost.")
    result = resized.with_logits_bias_resized(base, base.with_entries(entries, config=config).noting(*notes))
    behind = None if adapter.settings.new_head else resized.left_behind(base, result)
    if behind := behind or _not_resized(broken, known, entries):
        raise DiffError(
            f"{adapter.label} changes the size of the vocabulary, but lacks {behind!r}. Resize the base's embeddings "
            "as they were for training."
        )
    return resized.with_config_updated(base, result, adapter.settings.new_head)


def _not_resized(groups: Iterable[Collection[str]], old: Mapping[str, Entry], new: Mapping[str, Entry]) -> str | None:
    """A key that has kept its size, while one that was tied to it has not."""
    for names in groups:
        if 0 < len(kept := [key for key in names if new[key].shape == old[key].shape]) < len(names):
            return kept[0]
    return None


def _without_unchanged_copies(
    edits: Mapping[str, Edit], known: Mapping[str, Entry], originals: Originals
) -> dict[str, Edit]:
    """peft saves a copy of the embeddings that it adapts. That must not undo what earlier links did to them."""
    kept = dict(edits)
    for key, edit in edits.items():
        original = originals.get(known[key].tensor) if key in known else None
        if not (original and edit.value) or edit.is_copy or original.shape != known[key].shape:
            continue
        if measures.same_bits(sums.recast(original, edit.value.dtype), edit.value):
            kept[key] = replace(edit, value=None)
    return {key: edit for key, edit in kept.items() if edit != Edit()}


def _merge_notes(base: Checkpoint, adapter: Adapter, changed: Sequence[Entry]) -> list[str]:
    notes = [f"Merged the adapter into {count(len(changed), 'tensor')}."]
    if narrow := {entry.tensor.dtype for entry in changed} & {"float16", "bfloat16"}:
        notes.append(f"The base is {min(narrow)}, which can round away small changes. A float32 result keeps them.")
    # Only names on the Hub can be compared. A local folder may be a copy of anything.
    trained_on, given = adapter.settings.config.get("base_model_name_or_path"), _HUB_NAME.match(base.label)
    if given and _HUB_NAME.fullmatch(f"hf://{trained_on}") and given[0].lower() != f"hf://{trained_on}".lower():
        notes.append(f"The adapter was trained on {trained_on!r}, and not on {given[0]}. Check that this is its base.")
    return notes


def _edited(key: str, old: Entry, edit: Edit, *, is_alone: bool) -> Entry:
    """A change that is for this key alone is marked, in case a model ties the key to another."""
    tensor, is_merged = edit.applied(key, old.tensor), bool(edit.update or edit.added or edit.rows)
    if not (is_alone and (is_merged or edit.is_copy)):
        return old.after("merged with a LoRA" if is_merged else "set by a LoRA", tensor)
    return old.after("merged with a LoRA" if is_merged else "set by a LoRA", tensor, Change.LORA_MERGED, tie=None)


def _check_changes_something(adapter: Adapter, edits: Mapping[str, Edit], known: Mapping[str, Entry]) -> None:
    def keeps(key: str, edit: Edit) -> bool:
        old = known[key].tensor
        return measures.same_bits(old, Edit(edit.value, rows=edit.rows).applied(key, old))

    is_zero = all(edit.update.is_zero() for edit in edits.values() if edit.update)
    if is_zero and all(key in known and keeps(key, edit) for key, edit in edits.items()):
        raise DiffError(
            f"{adapter.label} would change nothing, because each of its LoRAs has a factor that is all zeros. It was "
            "saved before training, or without its trained values."
        )


def _new_key_notes(
    base: Checkpoint, adapter: Adapter, entries: Mapping[str, Entry], new: Mapping[str, Edit]
) -> list[str]:
    """A key that the base lacks is a new head or a tied alias, unless the base has it under another name."""
    by_shape: dict[Shape, list[str]] = {}
    for key in base if new and not adapter.settings.new_head else ():
        by_shape.setdefault(entries[key].shape, []).append(key)
    for key, edit in new.items():
        tensor = entries[key].tensor
        alike = by_shape.get(tensor.shape, [])
        if alike and (edit.is_copy or all(measures.gap(entries[other].tensor, tensor, 0).values for other in alike)):
            raise DiffError(
                f"{adapter.label} replaces {key!r}, which {base.label} lacks. It may be one of {some(alike, 3)}, "
                "which have the same shape. Rename the right one in the base, or apply the adapter to the live model."
            )
    return [f"The adapter added {some(new)}."] if new else []
