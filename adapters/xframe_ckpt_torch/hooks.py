"""Attached rules in torch: a hook after `state_dict`, and one before each layer's part of a load."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from xframe_ckpt.adapter import (
    ATTACHMENT,
    Attachment,
    LazyTensor,
    LiveTensor,
    Loader,
    Translation,
    adapter_named,
    as_lazy,
    native,
)
from xframe_ckpt_torch.linked import linked


class Hooks:
    """Installs the hooks. Calling it removes them."""

    def __init__(self, layer: nn.Module, attachment: Attachment) -> None:
        self._ids = {
            "_state_dict_hooks": layer._register_state_dict_hook(_after_state_dict).id,
            "_load_state_dict_pre_hooks": layer._register_load_state_dict_pre_hook(_before_load, with_module=True).id,
        }
        self._loader = Loader(layer, "load_state_dict")

    def __call__(self, layer: nn.Module) -> None:
        for table, key in self._ids.items():
            del getattr(layer, table)[key]
        self._loader.remove()


class _ComputedOnUse(torch.Tensor):  # type: ignore[misc]
    """A tensor that is computed when the loader copies it, so that only one exists at a time."""

    value: LazyTensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, value: LazyTensor) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, value.shape, dtype=getattr(torch, value.dtype), device="cpu")
        tensor.value = value
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        adapter = adapter_named("torch")
        args, kwargs = tree_map_only(cls, lambda tensor: native(adapter, tensor.value), (args, kwargs or {}))
        return function(*args, **kwargs)


def _after_state_dict(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    vars(layer)[ATTACHMENT].store(layer, state, prefix, partial(linked, layer))


def _before_load(
    layer: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """`state` is torch's own copy of the caller's dict."""
    if not any(vars(layer)[ATTACHMENT].active()):
        return
    translation = Translation(layer)
    outer, adapter = translation.outer, translation.live.adapter
    offered = {key: state[prefix + key] for key in outer if prefix + key in state}
    given = {
        key: value.value if isinstance(value, _ComputedOnUse) else as_lazy(value)
        for key, value in offered.items()
        if isinstance(value, torch.Tensor) and tuple(value.shape) == outer[key].shape
    }
    tied = {outer[key] for key in given}
    for key in translation.changed_outer:
        if key not in offered and outer[key] not in tied:
            missing.append(prefix + key)
        elif key in offered and key not in given:
            found = getattr(offered[key], "shape", type(offered[key]).__name__)
            errors.append(
                f"size mismatch for {prefix}{key}: got {found}, and the model stores {list(outer[key].shape)}."
            )
        state.pop(prefix + key, None)
    unexpected += [prefix + key for key in translation.changed_inner if prefix + key in state]
    # Whoever might keep a tensor, rather than copy from it, gets a real one.
    is_only_copied = not metadata.get("assign_to_params_buffers") and adapter.has_default_loader(layer)
    for key, value in translation.to_inner(given).items():
        if isinstance(value, LiveTensor):
            state[prefix + key] = value.tensor
        else:
            state[prefix + key] = _ComputedOnUse.of(value) if is_only_copied else native(adapter, value)
