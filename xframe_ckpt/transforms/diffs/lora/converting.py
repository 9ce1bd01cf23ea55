"""An unmerged adapter, in the other library's form."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from xframe_ckpt.base import DiffError, Fix, MismatchError, some
from xframe_ckpt.checkpoint import Checkpoint, Entry, unwrapped
from xframe_ckpt.transforms.diffs.lora.keys import Finder
from xframe_ckpt.transforms.diffs.lora.parts import PEFT_PREFIX, Adapter, plain
from xframe_ckpt.transforms.diffs.lora.settings import CONFIG_NAMES

MERGE_INSTEAD = Fix("merge it into its base instead", call="apply_diff")
_FILES = {"torch": ("adapter_model.safetensors", "safetensors"), "paddle": ("lora_model_state.pdparams", "pdparams")}


class Folder(NamedTuple):
    weights: Checkpoint
    name: str
    format: str
    config: Mapping[str, Any]
    config_name: str


def converted(source: Checkpoint, layout: str, like: Checkpoint | None = None) -> Folder:
    """peft's form for "torch", and PaddleFormers' for "paddle". The layers take the names in `like`, if any."""
    adapter = Adapter.of(source)
    if layout == source.layout and like is None:
        return Folder(source, *_FILES[layout], adapter.settings.config, CONFIG_NAMES[layout])
    check_portable(adapter)
    settings, finder = adapter.settings, None if like is None else Finder(like, adapter)
    if finder and finder.absent:
        lacking = [
            name for name in (*(f"{m}.weight" for m in adapter.layers), *adapter.whole) if not finder.present([name])
        ]
        raise MismatchError(
            f"{finder.base.label} has no layers for {some(lacking, 3)} of {source.label}. Is that its base model?",
            keys=lacking,
        )
    if len(pairs := {(settings.rank(module), settings.alpha(module)) for module in adapter.layers}) != 1:
        raise DiffError(
            f"{source.label} cannot be converted, because Paddle's libraries need one rank and one alpha for all of "
            "an adapter's layers.",
            MERGE_INSTEAD,
        )
    (rank, alpha), rename = pairs.pop(), finder.key if finder else unwrapped
    layers = {rename(f"{module}.weight").removesuffix(".weight"): pair for module, pair in adapter.keys.layers.items()}
    whole = {rename(name): key for name, key in adapter.keys.whole.items()}
    config = {"r": rank, "lora_alpha": alpha, "lora_dropout": settings.config.get("lora_dropout", 0.0)}
    if layout == "paddle":
        old_keys = {f"{m}.lora_{part}": key for m, pair in layers.items() for part, key in pair.items()} | whole
        config |= {"rslora": settings.is_rslora, "target_modules": [*map(re.escape, layers)]}
        config |= {"trainable_modules": [*map(re.escape, whole)] or None}
    else:
        old_keys = {f"{PEFT_PREFIX}{m}.lora_{part}.weight": k for m, pair in layers.items() for part, k in pair.items()}
        copies = dict.fromkeys(name.rpartition(".")[0] for name in whole if not name.endswith(".bias"))
        for name, key in whole.items():
            module, _, leaf = name.rpartition(".")
            old_keys[f"{PEFT_PREFIX}{module}{'.base_layer' * (module in layers)}.{leaf}"] = key
        has_biases = any(name.rpartition(".")[0] not in copies for name in whole)
        config |= {"peft_type": "LORA", "use_rslora": settings.is_rslora, "target_modules": list(layers)}
        config |= {"modules_to_save": list(copies) or None, "bias": "all" if has_biases else "none"}
    note = f"The layers keep their names, such as {next(iter(layers))!r}, so the base model must have those names."
    entries = {key: Entry(source[old], sources=(old,)) for key, old in old_keys.items()}
    if settings.is_paddle != (layout == "paddle"):  # the only matrices are the A and B of each layer
        entries = {key: entry.transposed() if len(entry.shape) == 2 else entry for key, entry in entries.items()}
    notes = () if finder else (note,)
    weights = Checkpoint(entries, layout=layout, label=source.label, notes=notes)
    return Folder(weights, *_FILES[layout], config, CONFIG_NAMES[layout])


def check_portable(adapter: Adapter) -> None:
    """Both libraries have plain LoRA on linear layers. Only a base could show if a whole matrix needs transposing."""
    adapter.check_not_fused()
    odd = [
        module
        for module, pair in adapter.layers.items()
        if pair.keys() != {"A", "B"} or pair["A"].ndim != 2 or adapter.settings.parameters(plain(module))
    ]
    if odd:
        raise DiffError(
            f"{adapter.label} cannot change frameworks, because it has more than a plain LoRA of a linear layer for "
            f"{some(odd, 3)}.",
            MERGE_INSTEAD,
        )
    if matrices := [name for name, entry in adapter.whole.items() if len(entry.shape) > 1]:
        raise DiffError(
            f"{adapter.label} cannot change frameworks, because it replaces {some(matrices, 3)}, which the two may "
            "store differently.",
            MERGE_INSTEAD,
        )
