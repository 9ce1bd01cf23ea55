"""State-dict entries that attached rules have made. They are copies, yet loaders such as torch.distributed.checkpoint
write into them in place and expect the model to change."""

import re
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from xframe_ckpt.adapter import ROLE_LABEL, CheckpointError, Translation
from xframe_ckpt_torch.distributed import is_dtensor

_IN_PLACE = re.compile(r"[^_]_(\.|\Z)|\A__(setitem|i[a-z]+)__")


def linked(layer: torch.nn.Module, copy: torch.Tensor, key: str, role: str | None) -> Any:
    if is_dtensor(copy):
        copy._local_tensor = _Linked.of(copy._local_tensor, _Link(layer, key, None))
        return copy
    if copy.is_inference():  # which has no version counter
        with torch.inference_mode(False):
            copy = copy.clone()
    tensor = _Linked.of(copy, _Link(layer, key, copy))
    setattr(tensor, ROLE_LABEL, role)
    return tensor


class _Link(NamedTuple):
    layer: torch.nn.Module
    key: str
    copy: torch.Tensor | None  # None if it is sharded

    def refresh(self) -> None:
        """The model may have changed since the copy was made, and a write must not bring the old values back."""
        if self.copy is not None and (current := Translation.current(self.layer, self.key)) is not None:
            self.copy.data.copy_(current)

    def write_back(self) -> None:
        if self.copy is None:
            raise CheckpointError(
                f"Attached rules make {self.key!r} from sharded tensors, so it cannot be loaded in place. Use xc.load."
            )
        Translation.write_back(self.layer, self.key, self.copy)


class _Linked(torch.Tensor):  # type: ignore[misc]
    """Passes on each change to itself or to a view of it. It is saved and copied as a plain tensor."""

    link: _Link

    @classmethod
    def of(cls, tensor: torch.Tensor, link: _Link) -> Any:
        own = torch.Tensor._make_subclass(cls, tensor)
        own.link = link
        return own

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function, args, kwargs or {})

    def _plain(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            plain = self.detach()
            if isinstance(self, torch.nn.Parameter):
                return torch.nn.Parameter(plain, self.requires_grad)
        vars(plain).update({name: value for name, value in vars(self).items() if name == ROLE_LABEL and value})
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._plain().__deepcopy__({})


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        written = (args[:1] if _IN_PLACE.search(getattr(function, "__name__", "")) else (), kwargs.get("out"))
        for leaf in tree_leaves(written):
            if isinstance(leaf, _Linked):
                leaf.link.refresh()
        ours = [(leaf, leaf._version) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Linked)]
        result = function(*args, **kwargs)
        for tensor, version in ours:
            if tensor._version != version:
                tensor.link.write_back()

        def link(view: torch.Tensor) -> Any:
            is_plain = type(view) is torch.Tensor and not view.requires_grad
            base = next((own for own, _ in ours if is_plain and torch._C._is_alias_of(view, own)), None)
            return view if base is None else _Linked.of(view, base.link)

        return tree_map_only(torch.Tensor, link, result) if type(result) in (torch.Tensor, tuple) else result
