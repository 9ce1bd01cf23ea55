"""State-dict entries that attached rules have made. They are copies, yet loaders such as torch.distributed.checkpoint
write into them in place and expect the model to change."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from xframe_ckpt.adapter import ROLE_LABEL, CheckpointError, Translation
from xframe_ckpt_torch.distributed import is_dtensor


def linked(layer: torch.nn.Module, copy: torch.Tensor, key: str, role: str | None) -> Any:
    if is_dtensor(copy):
        copy._local_tensor = _Linked.of(copy._local_tensor, partial(_refuse, key))
        return copy
    if copy.is_inference():  # which has no version counter
        with torch.inference_mode(False):
            copy = copy.clone()
    tensor = _Linked.of(copy, partial(Translation.write_back, layer, key, copy))
    setattr(tensor, ROLE_LABEL, role)
    return tensor


def _refuse(key: str) -> None:
    raise CheckpointError(
        f"Attached rules make {key!r} from sharded tensors, so it cannot be loaded in place. Use xc.load."
    )


class _Linked(torch.Tensor):  # type: ignore[misc]
    """Calls `write_back` after each change to itself or to a view of it. It is saved and copied as a plain tensor."""

    write_back: Callable[[], None]

    @classmethod
    def of(cls, tensor: torch.Tensor, write_back: Callable[[], None]) -> Any:
        own = tensor.as_subclass(cls)
        own.write_back = write_back
        return own

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            ours = [(leaf, leaf._version) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            result = function(*args, **kwargs or {})
            for tensor, version in ours:
                if tensor._version != version:
                    tensor.write_back()

            def link(view: torch.Tensor) -> Any:
                base = next(
                    (own for own, _ in ours if type(view) is torch.Tensor and torch._C._is_alias_of(view, own)), None
                )
                return view if base is None else cls.of(view, base.write_back)

            return tree_map_only(torch.Tensor, link, result) if type(result) in (torch.Tensor, tuple) else result

    def _plain(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            plain = self.detach()
        vars(plain).update({name: value for name, value in vars(self).items() if name == ROLE_LABEL and value})
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._plain().__deepcopy__({})
