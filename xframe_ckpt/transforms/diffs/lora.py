"""PEFT's LoRA adapters as diffs: which of the base's tensors they change, and what that does to its ties."""

import re
from collections.abc import Mapping
from dataclasses import replace

from xframe_ckpt.base import DiffError, Fix, about, some
from xframe_ckpt.checkpoint import OUT_IN, Change, Checkpoint, Entry
from xframe_ckpt.tensors import LAZY, LazyTensor, measures
from xframe_ckpt.transforms.diffs import additive, lora_config, lora_products
from xframe_ckpt.transforms.diffs.lora_config import USE_PEFT
from xframe_ckpt.transforms.locating.models import Wanted, locate
from xframe_ckpt.transforms.locating.places import Location
from xframe_ckpt.transforms.roles import families

_PART = re.compile(r"(?P<module>.+)\.lora_(?P<part>A\.weight|B\.weight|B\.bias|embedding_A|embedding_B)", re.S)
_WRAPPING_MODULES = re.compile(r"(?<![^.])(model|vision_model)\.")


def is_adapter(checkpoint: Checkpoint) -> bool:
    return checkpoint.origin.adapter_config is not None


def check_not_lone_adapter(link: Checkpoint, base: Checkpoint) -> None:
    """Without its config an adapter would pass for more tensors, and change nothing."""
    if key := next((key for key in link if ".lora_" in key and key not in base), None):
        raise DiffError(
            f"{link.label} holds LoRA weights ({key!r}), which need their adapter_config.json. Give the folder "
            "that peft saved."
        )


def apply(base: Checkpoint, adapter: Checkpoint, *, untie: bool) -> Checkpoint:
    """`base` is in torch's layout, with its roles."""
    config = lora_config.config_of(adapter)
    names = {key: key.removeprefix("base_model.model.").replace(".base_layer.", ".") for key in adapter}
    weights = {f"{parts['module']}.weight": None for name in names.values() if (parts := _PART.fullmatch(name))}
    location = locate(base, Wanted(weights, is_partial=True)) if weights.keys().isdisjoint(base) else Location()
    modules: dict[str, dict[str, LazyTensor]] = {}
    whole: dict[str, Entry] = {}  # modules_to_save, trained biases and resized embeddings
    for key, entry in adapter.entries.items():
        name = names[key]
        if parts := _PART.fullmatch(name):
            modules.setdefault(parts["module"], {})[parts["part"]] = entry.tensor
        elif ".lora_" in name:
            raise DiffError(f"{adapter.label} has {key!r}, from a variant of LoRA that is not implemented. {USE_PEFT}")
        else:
            whole[_base_key(name, base, location)] = entry
    adapted = {module: _adapted_key(module, base, location) for module in modules}
    additive.check_not_quantized(base, [*adapted.values(), *whole])
    copied = {key for key in whole if lora_config.is_a_copy(key, config)}
    base = _with_ties_settled(base, adapter, set(adapted.values()), whole, copied, untie=untie)
    entries = dict(base.entries)
    for key, entry in whole.items():
        old, was = base.entries.get(key), Change.LORA_MERGED if key in copied else Change.NONE
        entries[key] = old.after("set by a LoRA", LAZY.cast(entry.tensor, old.tensor.dtype), was) if old else entry
    base = base.noting(*_new_key_notes(base, adapter, entries, {*adapted.values(), *copied}))
    base = base.with_entries(dict(entries))
    for module, tensors in modules.items():
        key = adapted[module]
        if key not in base:
            raise DiffError(f"{adapter.label} adapts {key!r}, which {base.label} lacks. Is that its base model?")
        with about(f"Cannot merge {adapter.label}"):
            deltas = lora_products.deltas(key, module, tensors, base.entries[key], config)
        for name, delta in deltas.items():
            if name not in base or base[name].shape != delta.shape:
                raise DiffError(
                    f"{adapter.label} adds {list(delta.shape)} to {name!r}, which does not fit {base.label}."
                )
            entries[name] = entries[name].after(
                "merged with a LoRA", LAZY.add(base[name], delta), Change.LORA_MERGED, tie=None
            )
    return base.with_entries(entries)


def _new_key_notes(base: Checkpoint, adapter: Checkpoint, entries: Mapping[str, Entry], trained: set[str]) -> list[str]:
    """A key that the base lacks is a new head or a tied alias, unless the base has it under another name."""
    new = [key for key in entries if key not in base]
    for key in () if lora_config.is_for_new_head(adapter) else new:
        tensor = entries[key].tensor
        alike = [other for other in base if entries[other].shape == tensor.shape]
        if alike and (key in trained or all(measures.gap(entries[other].tensor, tensor, 0).values for other in alike)):
            raise DiffError(
                f"{adapter.label} replaces {key!r}, which {base.label} lacks. Of that shape it has {some(alike, 3)}. "
                "Rename the right one in the base, or apply the adapter to the live model."
            )
    return [f"The adapter added {some(new)}."] if new else []


def _base_key(key: str, base: Checkpoint, location: Location) -> str:
    """The base may lack a prefix, such as "transformer.", that the adapted class has, or nest its parts otherwise."""
    for found in (location.prefix + key.removeprefix(location.model_prefix), key, key.partition(".")[2]):
        if found in base and (found == key or "." in found):
            return found
    alike = [other for other in base if _WRAPPING_MODULES.sub("", other) == _WRAPPING_MODULES.sub("", key)]
    return alike[0] if len(alike) == 1 else key


def _adapted_key(module: str, base: Checkpoint, location: Location) -> str:
    keys = [_base_key(f"{module}.{leaf}", base, location) for leaf in ("weight", "in_proj_weight")]
    return next((key for key in keys if key in base), keys[0])


def _with_ties_settled(
    base: Checkpoint,
    adapter: Checkpoint,
    adapted: set[str],
    whole: Mapping[str, Entry],
    copied: set[str],
    *,
    untie: bool,
) -> Checkpoint:
    """An adapter may change one side of a tie, which a file may show only by its config or by having no head."""
    groups: dict[LazyTensor, list[str]] = {}
    for key, tensor in base.items():
        groups.setdefault(tensor, []).append(key)
    ties, entries = [keys for keys in groups.values() if len(keys) > 1], dict(base.entries)
    head, embedding, is_tied = families.output_head(base) or ("lm_head.weight", "", False)
    head = next((key for key in (*base, *adapted, *whole) if f".{key}".endswith(f".{head}")), head)
    has_tied_head = is_tied and not lora_config.is_for_new_head(adapter)
    if embedding and (has_tied_head or (head not in base and head in {*adapted, *copied})):
        ties.append([embedding, head])
        entries.setdefault(head, replace(base.entries[embedding], axes=OUT_IN))

    def stays_tied(keys: list[str]) -> bool:
        stored = [key for key in keys if key in whole] if copied.isdisjoint(keys) else keys
        values = [(whole.get(key) or entries[key]).tensor for key in stored]
        return adapted.isdisjoint(keys) and all(measures.same_bits(values[0], value) for value in values[1:])

    broken = [keys for keys in ties if not stays_tied(keys)]
    if not broken:
        return base
    if not untie:
        raise _tie_error(adapter.label, *sorted(broken[0], key=lambda key: key not in adapted and key not in whole)[:2])
    return base.with_entries(entries, config={**base.config, "tie_word_embeddings": False} if base.config else {})


def check_ties(checkpoint: Checkpoint, model: Checkpoint) -> None:
    """A tensor that a LoRA changed must not also fill one that only the model ties to it."""
    for key, entry in checkpoint.entries.items():
        if Change.LORA_MERGED in entry.changes and key in model:
            tied = (other for other, tensor in model.items() if other not in checkpoint and tensor == model[key])
            if partner := next(tied, None):
                raise _tie_error(checkpoint.label, key, partner)


def _tie_error(label: str, key: str, partner: str) -> DiffError:
    return DiffError(
        f"{label} changes {key!r}, which is tied to {partner!r}.",
        Fix("make them two tensors, for a model that keeps them apart", {"untie": True}, "apply_diff"),
        keys=[key, partner],
    )
