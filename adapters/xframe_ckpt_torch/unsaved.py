"""Tensors that no state dict holds, such as a rotary embedding's `inv_freq`, in a model built on the meta device."""

import copy
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


def fill_unsaved(model: nn.Module) -> list[str]:
    """Have the model compute them. Returns the keys of those that stay on the meta device."""
    left, modules = [], dict(model.named_modules())
    for path, module in modules.items():
        if _meta_buffers(module):
            owners = [modules[".".join(path.split(".")[:depth])] for depth in range(path.count(".") + 1, -1, -1)]
            _initialize(
                module, next((owner._init_weights for owner in owners if hasattr(owner, "_init_weights")), None)
            )
        # A forward pre-hook, such as weight norm's, computes its attribute again at each call.
        plain = [
            n
            for n, value in vars(module).items()
            if n not in ("_parameters", "_buffers")
            and not module._forward_pre_hooks
            and any(isinstance(t, torch.Tensor) and t.is_meta for t in tree_leaves(value))
        ]
        left += [f"{path}.{name}".lstrip(".") for name in (*_meta_buffers(module), *plain)]
    return left


def _meta_buffers(module: nn.Module) -> list[str]:
    unsaved = module._non_persistent_buffers_set
    return [
        name for name, buffer in module._buffers.items() if name in unsaved and buffer is not None and buffer.is_meta
    ]


def _initialize(module: nn.Module, init_weights: Callable[[nn.Module], None] | None) -> None:
    """Run timm's, torch's or transformers' initializer on a copy without weights, so that no weight changes."""
    own = (getattr(type(module), name, None) for name in ("init_non_persistent_buffers", "reset_parameters"))
    for initialize in filter(None, (*own, init_weights)):
        empty = {id(t): torch.empty_like(t, device="meta") for t in module.buffers()}
        empty |= {
            id(p): nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta"), False) for p in module.parameters()
        }
        with suppress(Exception), torch.no_grad():  # the model's own code; if it fails, the buffers are reported
            scratch = copy.deepcopy(module, empty)
            blank = {
                name: torch.empty_like(module._buffers[name], device=default_device()) for name in _meta_buffers(module)
            }
            scratch._buffers.update(blank)
            initialize(scratch)
            for name, before in blank.items():
                if not (after := scratch._buffers[name]).is_meta and (after is not before or after._version):
                    module._buffers[name] = after.to(before.device)


def default_device() -> torch.device:
    device = torch.get_default_device()
    return torch.device("cpu") if device.type == "meta" else device
