"""PEFT's LoRA adapters as diffs: W + scale * B @ A."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xframe_ckpt.checkpoint import IN_OUT, OUT_IN, Checkpoint, Entry, Was
from xframe_ckpt.errors import DiffError
from xframe_ckpt.formats.folders import ADAPTER_SECTION
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.layouts import families
from xframe_ckpt.tensors import blocks, kernels, measures
from xframe_ckpt.tensors.blocks import Box
from xframe_ckpt.tensors.dtypes import Array
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.text import option, some

_PART = re.compile(r"(?P<module>.+)\.lora_(?P<part>A\.weight|B\.weight|B\.bias|embedding_A|embedding_B)", re.S)
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "use_bdlora": "BD-LoRA",
    "layer_replication": "layer replication",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "trainable tokens",
}
# peft keeps gaining variants, so these two list what is known to be plain LoRA, and the rest is refused.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_PLAIN_FEATURES = re.compile(r"use_rslora|(runtime|megatron|eva|loftq|corda|astra|lora_ga)_config")
_WRAPPING_MODULES = re.compile(r"(?<![^.])(model|vision_model)\.")
_USE_PEFT = "Merge it with peft."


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

    def fill(self, box: Box, out: Array) -> None:
        inner = range(self.left.shape[1])
        factors = []
        for factor, part in ((self.left, (box[0], inner)), (self.right, (inner, box[1]))):
            factors.append(np.empty(blocks.extent(part), np.float32))
            factor.fill(part, factors[-1])
        kernels.copy(out, factors[0] @ factors[1] * np.float32(self.scale))


def _product(left: LazyTensor, right: LazyTensor, scale: float) -> LazyTensor:
    left, right = (LAZY.cast(LAZY.reshape(t, (t.shape[0], math.prod(t.shape[1:]))), "float32") for t in (left, right))
    return _LowRank((left.shape[0], right.shape[1]), "float32", left, right, scale)


def is_adapter(checkpoint: Checkpoint) -> bool:
    return ADAPTER_SECTION in checkpoint.sections


def check_not_lone_adapter(link: Checkpoint, base: Checkpoint) -> None:
    """Without its config an adapter would pass for more tensors, and change nothing."""
    if key := next((key for key in link if ".lora_" in key and key not in base), None):
        raise DiffError(
            f"{link.label} holds LoRA weights ({key!r}), which need their adapter_config.json. Give the folder "
            "that peft saved."
        )


def apply(base: Checkpoint, adapter: Checkpoint, *, untie: bool) -> Checkpoint:
    """`base` is in torch's layout, with its roles."""
    config = adapter.sections[ADAPTER_SECTION]
    _check_variant(adapter, config)
    modules: dict[str, dict[str, LazyTensor]] = {}
    whole: dict[str, Entry] = {}  # modules_to_save, trained biases and resized embeddings
    for key, entry in adapter.entries.items():
        name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if parts := _PART.fullmatch(name):
            modules.setdefault(parts["module"], {})[parts["part"]] = entry.tensor
        elif ".lora_" in name:
            raise DiffError(f"{adapter.label} has {key!r}, from a variant of LoRA that is not implemented. {_USE_PEFT}")
        else:
            whole[_base_key(name, base)] = entry
    adapted = {module: _adapted_key(module, base) for module in modules}
    copied = {key for key in whole if _is_a_copy(key, config)}
    base = _with_ties_settled(base, adapter, set(adapted.values()), whole, copied, untie=untie)
    entries = dict(base.entries)
    for key, entry in whole.items():
        old, was = base.entries.get(key), Was.LORA_MERGED if key in copied else Was.UNTOUCHED
        entries[key] = old.after("set by a LoRA", LAZY.cast(entry.tensor, old.tensor.dtype), was) if old else entry
    base = base.noting(*_new_key_notes(base, adapter, entries, {*adapted.values(), *copied}))
    base = base.with_entries(dict(entries))
    for module, tensors in modules.items():
        key = adapted[module]
        if key not in base:
            raise DiffError(f"{adapter.label} adapts {key!r}, which {base.label} lacks. Is that its base model?")
        with parsing(adapter.label):
            deltas = _deltas(key, module, tensors, base.entries[key], config)
        for name, delta in deltas.items():
            if name not in base or base[name].shape != delta.shape:
                raise DiffError(
                    f"{adapter.label} adds {list(delta.shape)} to {name!r}, which does not fit {base.label}."
                )
            entries[name] = entries[name].after(
                "merged with a LoRA", LAZY.add(base[name], delta), Was.LORA_MERGED, tie=None
            )
    return base.with_entries(entries)


def _is_a_copy(key: str, config: Mapping[str, Any]) -> bool:
    """peft trains a copy of each of its modules_to_save, which breaks a tie. Other whole tensors keep theirs."""
    names = () if config.get("ensure_weight_tying") else config.get("modules_to_save") or ()
    return any(f"{name}." in key for name in names)


def _is_for_new_head(adapter: Checkpoint) -> bool:
    return adapter.sections[ADAPTER_SECTION].get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


def _new_key_notes(base: Checkpoint, adapter: Checkpoint, entries: Mapping[str, Entry], trained: set[str]) -> list[str]:
    """A key that the base lacks is a new head or a tied alias, unless the base has it under another name."""
    new = [key for key in entries if key not in base]
    for key in () if _is_for_new_head(adapter) else new:
        tensor = entries[key].tensor
        alike = [other for other in base if entries[other].shape == tensor.shape]
        if alike and (key in trained or all(measures.gap(entries[other].tensor, tensor, 0).values for other in alike)):
            raise DiffError(
                f"{adapter.label} replaces {key!r}, which {base.label} lacks. Of that shape it has {some(alike, 3)}. "
                "Rename the right one in the base, or apply the adapter to the live model."
            )
    return [f"The adapter added {some(new)}."] if new else []


def _check_variant(adapter: Checkpoint, config: Mapping[str, Any]) -> None:
    start = str(config.get("init_lora_weights")).lower()
    variants = [name for flag, name in _VARIANTS.items() if config.get(flag)]
    variants += [] if start in _PLAIN_STARTS else [f"{start} initialisation (it may change the base)"]
    variants += [str(config.get("peft_type"))] if config.get("peft_type") != "LORA" else []
    features = (name for name, value in config.items() if value and re.fullmatch(r"use_.*|.*_config", name))
    variants += [name for name in features if not _PLAIN_FEATURES.fullmatch(name)]
    if variants:
        raise DiffError(f"{adapter.label} uses {variants[0]}, which xframe_ckpt does not implement. {_USE_PEFT}")


def _base_key(key: str, base: Checkpoint) -> str:
    """A file may lack a prefix, such as "transformer.", that the adapted class has, or nest its parts otherwise."""
    if key in base:
        return key
    if "." in (bare := key.partition(".")[2]) and bare in base:
        return bare
    alike = [other for other in base if _WRAPPING_MODULES.sub("", other) == _WRAPPING_MODULES.sub("", key)]
    return alike[0] if len(alike) == 1 else key


def _adapted_key(module: str, base: Checkpoint) -> str:
    key = _base_key(f"{module}.weight", base)
    return packed if key not in base and (packed := _base_key(f"{module}.in_proj_weight", base)) in base else key


def _for_module(config: Mapping[str, Any], name: str, patterns: str, module: str) -> Any:
    try:
        matching = (
            value for text, value in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({text})", module)
        )
        return next(matching, config[name])
    except re.error as error:
        raise ValueError(f"its {patterns} has a malformed pattern") from error


def _deltas(
    key: str, module: str, tensors: Mapping[str, LazyTensor], weight: Entry, config: Mapping[str, Any]
) -> dict[str, LazyTensor]:
    is_embedding = "embedding_A" in tensors
    a, b = (tensors[f"embedding_{part}" if is_embedding else f"{part}.weight"] for part in "AB")
    rank = _for_module(config, "r", "rank_pattern", module)
    if a.ndim > 2 and a.shape[0] == rank != b.shape[1]:
        raise DiffError(f"{module!r} is a grouped convolution, whose LoRA cannot be merged. Keep it as an adapter.")
    if not a.shape[0] == b.shape[1] == math.prod(b.shape[1:]) == rank:
        raise ValueError(f"{module!r} has rank {a.shape[0]}, but its config says {rank}")
    alpha = _for_module(config, "lora_alpha", "alpha_pattern", module)
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    delta = _product(b, a, scale)
    if a.ndim > 2 and math.prod(delta.shape) == math.prod(weight.shape):  # a convolution
        delta = LAZY.reshape(delta, weight.shape)
    elif is_embedding or _is_in_out(weight, delta, config):
        delta = LAZY.permute(delta, (1, 0))
    if "B.bias" not in tensors:
        return {key: delta}
    bias = LAZY.reshape(tensors["B.bias"], (1, b.shape[0]))
    scaled = _product(LAZY.from_host(np.ones((1, 1), np.float32), "float32"), bias, scale)
    return {key: delta, key.removesuffix("weight") + "bias": LAZY.reshape(scaled, (b.shape[0],))}


def _is_in_out(weight: Entry, delta: LazyTensor, config: Mapping[str, Any]) -> bool:
    """peft corrects the config's flag layer by layer, so it has the last word only."""
    if weight.role in (IN_OUT, OUT_IN):
        return weight.role == IN_OUT
    return bool(config.get("fan_in_fan_out")) if delta.shape == delta.shape[::-1] else weight.shape != delta.shape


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
    head = next((key for key in (*base, *adapted, *whole) if key.endswith("lm_head.weight")), "lm_head.weight")
    embedding = families.word_embedding(base)
    has_tied_head = base.config.get("tie_word_embeddings") and not _is_for_new_head(adapter)
    if embedding and (has_tied_head or (head not in base and head in {*adapted, *copied})):
        ties.append([embedding, head])
        entries.setdefault(head, replace(base.entries[embedding], role=OUT_IN))

    def stays_tied(keys: list[str]) -> bool:
        stored = [key for key in keys if key in whole] if copied.isdisjoint(keys) else keys
        values = [(whole.get(key) or entries[key]).tensor for key in stored]
        return adapted.isdisjoint(keys) and all(measures.same_bits(values[0], value) for value in values[1:])

    broken = [keys for keys in ties if not stays_tied(keys)]
    if not broken:
        return base
    if not untie:
        raise _tie_refusal(
            adapter.label, *sorted(broken[0], key=lambda key: key not in adapted and key not in whole)[:2]
        )
    return base.with_entries(entries, config={**base.config, "tie_word_embeddings": False} if base.config else {})


def check_ties(checkpoint: Checkpoint, model: Checkpoint) -> None:
    """A tensor that a LoRA changed must not also fill one that only the model ties to it."""
    for key, entry in checkpoint.entries.items():
        if Was.LORA_MERGED in entry.was and key in model:
            tied = (other for other, tensor in model.items() if other not in checkpoint and tensor == model[key])
            if partner := next(tied, None):
                raise _tie_refusal(checkpoint.label, key, partner)


def _tie_refusal(label: str, key: str, partner: str) -> DiffError:
    return DiffError(
        f"{label} changes {key!r}, which is tied to {partner!r}. Apply it with "
        f"{option('untie', True, call='apply_diff')}, and load the result into a model that keeps them apart."
    )
