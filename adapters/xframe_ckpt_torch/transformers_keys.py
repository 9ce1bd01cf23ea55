"""transformers' own renames and conversions, run on lazy tensors. Many models' saved keys differ from their own."""

import copy
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from xframe_ckpt.adapter import KEEP, CheckpointError, Conversion, Entry, Library, parent
from xframe_ckpt_torch.deferred import Deferred

_OTHER_AXIS = {"in": "out", "out": "in"}


def libraries(layers: Iterator[tuple[str, nn.Module]]) -> dict[str, Library]:
    """One for each outermost transformers model. Before version 5, it saved a model's own keys."""
    found: dict[str, Library] = {}
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and "transformers.core_model_loading" in sys.modules:
        for prefix, layer in layers:
            if isinstance(layer, modeling.PreTrainedModel) and not prefix.startswith(tuple(found)):
                found[prefix] = TransformersKeys(layer)
    return found


class TransformersKeys:
    name = "transformers"

    def __init__(self, model: Any) -> None:
        self._model = model
        self._loading: Any = sys.modules["transformers.core_model_loading"]

    def _transforms(self, *, legacy: bool = True) -> list[Any]:
        """New ones each time, because they remember what they have matched."""
        from transformers.conversion_mapping import get_model_conversion_mapping

        found = get_model_conversion_mapping(self._model, add_legacy=legacy)
        # The change of layout renames weight norm's keys, for either framework.
        return [each for each in found if each.source_patterns not in ([".weight_g"], [".weight_v"])]

    def on_load(self, keys: Collection[str], model_keys: Collection[str]) -> list[Conversion]:
        layers = {key[: at + 1] for key in model_keys for at, char in enumerate(key) if char == "."}

        def depth(key: str) -> int:
            return sum(key[: at + 1] in layers for at, char in enumerate(key) if char == ".")

        def finds_its_layer(key: str, new: str) -> bool:
            """Paddle has other names, and even sublayers, inside a built-in layer. The change of layout knows those."""
            return parent(new) in layers or depth(new) > depth(key)

        renames, groups = [], dict[str, tuple[Any, list[tuple[str, str]]]]()
        for key, new, converter, pattern in self._matches(self._transforms(), keys, model_keys):
            if converter and new in model_keys:
                groups.setdefault(new, (converter, []))[1].append((key, pattern))
            elif new in model_keys or (not converter and key not in model_keys and finds_its_layer(key, new)):
                renames.append(Conversion((key,), new))
        return renames + [
            Conversion(tuple(key for key, _ in inputs), new, partial(self._convert, converter, new, inputs))
            for new, (converter, inputs) in groups.items()
        ]

    def _matches(
        self, transforms: list[Any], keys: Collection[str], model_keys: Collection[str]
    ) -> Iterator[tuple[str, str, Any, str]]:
        """Each key that changes, with its new name, and the converter and pattern that take it, if any do."""
        loading, known = self._loading, dict.fromkeys(model_keys, True)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for key in sorted(keys, key=loading.dot_natural_key):
            new, pattern = loading.rename_source_key(key, renamings, converters)
            if pattern is None and new == key:
                continue
            if new not in known:  # a model with a head has a prefix that its base model lacks
                new, _ = loading.rename_source_key(new, [], [], self._model.base_model_prefix, known)
            if pattern is not None or new != key:
                yield key, new, by_pattern.get(pattern), pattern

    def _convert(
        self, converter: Any, key: str, inputs: Sequence[tuple[str, str]], entries: Sequence[Entry]
    ) -> dict[str, Entry]:
        converter = copy.deepcopy(converter)
        for (source, pattern), entry in zip(inputs, entries):
            converter.add_tensor(key, source, pattern, _deferred(entry))
        try:
            made = converter.convert(key, model=self._model, config=self._model.config)
        except (AttributeError, IndexError, KeyError, RuntimeError, ValueError) as error:
            raise CheckpointError(f"{type(error).__name__}: {error}") from error
        first = next((entry for entry in entries if entry.quantized), entries[0])
        return {name: _entry(value[0] if isinstance(value, list) else value, first) for name, value in made.items()}

    def on_save(self, entries: Mapping[str, Entry], like: Collection[str] | None = None) -> dict[str, Entry]:
        transforms = self._transforms(legacy=like is not None)
        if like is None:  # those that strip an old prefix would add it
            transforms = [each for each in transforms if not isinstance(each, self._loading.PrefixChange)]
        else:
            list(self._matches(transforms, like, entries))
            transforms = [each for each in transforms if each.was_used()]
        if not transforms:
            return dict(entries)
        model = copy.copy(self._model)
        model._weight_conversions = transforms
        state = {key: _deferred(entry) for key, entry in entries.items() if hasattr(torch, entry.tensor.dtype)}
        unchanged = {id(tensor): entries[key] for key, tensor in state.items()}
        saved = self._loading.revert_weight_conversion(model, state)
        return {key: unchanged.get(id(value)) or _entry(value, Entry(value.lazy)) for key, value in saved.items()}

    def ignored(self, keys: Collection[str]) -> set[str]:
        found = SimpleNamespace(missing_keys=set(), unexpected_keys=set(keys))
        model = copy.copy(self._model)
        for name in ("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"):
            setattr(model, name, set(getattr(model, name, None) or ()))  # a few classes leave a list there
        model._adjust_missing_and_unexpected_keys(found)
        return {key for key in keys if key not in found.unexpected_keys}


def _deferred(entry: Entry) -> Deferred:
    return Deferred(
        entry.tensor, entry.axes if entry.is_linear and len(entry.axes or ()) == entry.tensor.ndim else None
    )


def _entry(made: Deferred, origin: Entry) -> Entry:
    """Reordering the rows loses that axis's name, but the other axis still tells what it is."""
    known = [name for name in made.axes if name in _OTHER_AXIS]
    axes = tuple(name or _OTHER_AXIS[known[0]] for name in made.axes) if known and made.axes.count(None) < 2 else None
    if axes and (len(set(axes)) < len(axes) or not _OTHER_AXIS.keys() <= set(axes)):
        axes = None
    if axes is None and origin.axes == KEEP:
        axes = KEEP
    entry = Entry(origin.tensor, axes, origin.evidence if axes else None, quantized=origin.quantized)
    return entry.but(history=origin.history).after("converted as transformers does", made.lazy)
