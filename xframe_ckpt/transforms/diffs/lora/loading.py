"""An unmerged adapter, under the keys of a live LoRA model."""

import math
import re
from collections.abc import Mapping
from typing import Any

from xframe_ckpt.base import DiffError, MismatchError
from xframe_ckpt.checkpoint import Checkpoint, Entry
from xframe_ckpt.transforms.diffs.lora import parts
from xframe_ckpt.transforms.diffs.lora.converting import MERGE_INSTEAD, check_portable
from xframe_ckpt.transforms.diffs.lora.keys import Finder
from xframe_ckpt.transforms.diffs.lora.parts import TOKENS, Adapter, Keys, plain
from xframe_ckpt.transforms.diffs.tied import keys_by_tensor
from xframe_ckpt.transforms.lazy_ops import transposed


def for_model(source: Checkpoint, model: Checkpoint, layers: Mapping[str, Any], active: object) -> Checkpoint:
    """A whole state for a LoRA model: its own base, and the adapter's tensors. `layers` are by prefix."""
    adapter, names = Adapter.of(source), parts.adapter_names(model)
    name = str(active) if len(names) > 1 else next(iter(names), "default")
    own = Keys.of(model, name)
    if not own.layers:
        raise DiffError(f"{source.label} is a diff, not a model, so it needs its base before it.", MERGE_INSTEAD)
    if source.layout != model.layout:
        check_portable(adapter)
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
        raise MismatchError(f"Cannot tell how the model scales its LoRA of {path!r}.", MERGE_INSTEAD)
    if not math.isclose(scaling, wanted, rel_tol=1e-6):
        raise MismatchError(f"{adapter.label} scales {path!r} by {wanted:g}, and the model by {scaling:g}. {advice}")
