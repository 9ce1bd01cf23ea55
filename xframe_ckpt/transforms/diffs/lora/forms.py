"""An adapter, unmerged: in the other library's files, or under the keys of a live LoRA model."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from xframe_ckpt.base import DiffError, Fix, MismatchError, some
from xframe_ckpt.checkpoint import Checkpoint, Entry, unwrapped
from xframe_ckpt.transforms.diffs.lora import parts
from xframe_ckpt.transforms.diffs.lora.keys import Finder
from xframe_ckpt.transforms.diffs.lora.parts import PEFT_PREFIX, TOKENS, Adapter, Keys, plain
from xframe_ckpt.transforms.diffs.lora.settings import CONFIG_NAMES
from xframe_ckpt.transforms.diffs.tied import keys_by_tensor
from xframe_ckpt.transforms.lazy_ops import transposed

_MERGE = Fix("merge it into its base instead", call="apply_diff")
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
    _check_portable(adapter)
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
            _MERGE,
        )
    (rank, alpha), rename = pairs.pop(), finder.key if finder else unwrapped
    layers = {rename(f"{module}.weight").removesuffix(".weight"): pair for module, pair in adapter.layers.items()}
    whole = {rename(name): entry.tensor for name, entry in adapter.whole.items()}
    config = {"r": rank, "lora_alpha": alpha, "lora_dropout": settings.config.get("lora_dropout", 0.0)}
    if layout == "paddle":
        tensors = {f"{m}.lora_{part}": transposed(t) for m, pair in layers.items() for part, t in pair.items()} | whole
        config |= {"rslora": settings.is_rslora, "target_modules": [*map(re.escape, layers)]}
        config |= {"trainable_modules": [*map(re.escape, whole)] or None}
    else:
        tensors = {f"{PEFT_PREFIX}{m}.lora_{part}.weight": t for m, pair in layers.items() for part, t in pair.items()}
        copies = dict.fromkeys(name.rpartition(".")[0] for name in whole if not name.endswith(".bias"))
        for name, tensor in whole.items():
            module, _, leaf = name.rpartition(".")
            tensors[f"{PEFT_PREFIX}{module}{'.base_layer' * (module in layers)}.{leaf}"] = tensor
        has_biases = any(name.rpartition(".")[0] not in copies for name in whole)
        config |= {"peft_type": "LORA", "use_rslora": settings.is_rslora, "target_modules": list(layers)}
        config |= {"modules_to_save": list(copies) or None, "bias": "all" if has_biases else "none"}
    notes = (
        () if finder else (f"The layers keep their names, such as {next(iter(layers))!r}. The model must have those.",)
    )
    weights = Checkpoint({key: Entry(t) for key, t in tensors.items()}, layout=layout, label=source.label, notes=notes)
    return Folder(weights, *_FILES[layout], config, CONFIG_NAMES[layout])


def _check_portable(adapter: Adapter) -> None:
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
            _MERGE,
        )
    if matrices := [name for name, entry in adapter.whole.items() if len(entry.shape) > 1]:
        raise DiffError(
            f"{adapter.label} cannot change frameworks, because it replaces {some(matrices, 3)}, which the two may "
            "store differently.",
            _MERGE,
        )


def for_model(source: Checkpoint, model: Checkpoint, layers: Mapping[str, Any], active: object) -> Checkpoint:
    """A whole state for a LoRA model: its own base, and the adapter's tensors. `layers` are by prefix."""
    adapter, names = Adapter.of(source), parts.adapter_names(model)
    name = str(active) if len(names) > 1 else next(iter(names), "default")
    own = Keys.of(model, name)
    if not own.layers:
        raise DiffError(f"{source.label} is a diff, not a model, so it needs its base before it.", _MERGE)
    if source.layout != model.layout:
        _check_portable(adapter)
    places = {f"{module}.weight": model.entries[next(iter(keys.values()))] for module, keys in own.layers.items()}
    finder = Finder(Checkpoint({n: model.entries[key] for n, key in own.whole.items()} | places), adapter)
    tensors = {}
    for module, given in adapter.layers.items():
        keys = own.layers.get(finder.key(f"{module}.weight").removesuffix(".weight"), {})
        for part, tensor in given.items():
            tensors[keys.get(part, f"{module}.lora_{part}")] = (
                transposed(tensor) if model.layout == "paddle" else tensor
            )
        if key := next((keys[part] for part in ("A", "embedding_A", TOKENS) if part in keys and part in given), None):
            _check_layer(adapter, module, layers.get(re.split(r"(?<=\.)(?:lora_|trainable_tokens)", key)[0]), name)
    shared = keys_by_tensor(model)
    for whole, entry in adapter.whole.items():
        key = own.whole.get(found := finder.key(whole), whole)
        if whole in adapter.copies and found not in own.copies and len(shared.get(model.get(key), ())) > 1:
            raise MismatchError(
                f"{source.label} has its own copy of {whole!r}, which {model.label} ties to another weight. Build the "
                "model from the adapter's config."
            )
        tensors[key] = entry.tensor
    needed = {key for keys in own.layers.values() for key in keys.values()} | {
        own.whole[n] for n in own.copies & own.whole.keys()
    }
    if len(names) > 1:  # the other adapters' copies stay
        needed = {key for key in needed if f".{name}" in key}
    replaced = {other for key in tensors for other in shared.get(model.get(key), ())}
    kept = {key: entry for key, entry in model.entries.items() if key not in needed and key not in replaced}
    return model.with_entries(kept | {key: Entry(tensor) for key, tensor in tensors.items()}, label=source.label)


def _check_layer(adapter: Adapter, module: str, layer: Any, name: str) -> None:
    """The scale and the token indices are not tensors, so a load cannot set them. The model's must already agree."""

    def of_adapter(attribute: str) -> Any:
        value = getattr(layer, attribute, None)
        return value.get(name) if isinstance(value, Mapping) else value

    settings, path, advice = adapter.settings, plain(module), "Build the model from the adapter's config."
    if getattr(layer, "merged", False):
        raise MismatchError(f"The model has merged its LoRA of {path!r} into the weight. Unmerge it first.")
    if (rows := of_adapter("token_indices")) is not None:
        if list(rows) != settings.token_indices(path):
            raise MismatchError(f"{adapter.label} trains other tokens of {path!r} than the model does. {advice}")
        return
    wanted = settings.scaling(f"{path}.{leaf}" if (leaf := getattr(layer, "parameter_name", None)) else path)
    if not isinstance(scaling := of_adapter("scaling"), int | float):
        raise MismatchError(f"Cannot tell how the model scales its LoRA of {path!r}.", _MERGE)
    if not math.isclose(scaling, wanted, rel_tol=1e-6):
        raise MismatchError(f"{adapter.label} scales {path!r} by {wanted:g}, and the model by {scaling:g}. {advice}")
