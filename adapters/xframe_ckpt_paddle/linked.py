"""State-dict entries that attached rules have made. They are copies, yet loaders such as paddle.Model.load write into
them in place and expect the model to change.

`set_value` and `copy_` reach the model at once. Paddle's other writes, such as `paddle.assign`, cannot be intercepted,
but they raise the copy's version. They are passed on before the model is next run or read, or when the copy is freed.
"""

import weakref
from functools import partial
from typing import Any

import paddle

from xframe_ckpt.adapter import ROLE_LABEL, Translation, warn


class _Link:
    def __init__(self, layer: paddle.nn.Layer, key: str, copy: paddle.Tensor) -> None:
        self._layer, self._key, self._alias = layer, key, copy.detach()
        self._version, self._checksum = copy.inplace_version, _checksum(copy)

    def write_back(self) -> None:
        """Pass on a write that may have changed only a part, unless that would bring back older values."""
        if self._alias.inplace_version == self._version:
            return
        self._version = self._alias.inplace_version  # first, because reading the model flushes again
        current = Translation.current(self._layer, self._key)
        if current is None or str(_checksum(current).item()) in {
            str(each.item()) for each in (self._checksum, _checksum(self._alias))
        }:
            self._write()
        else:
            warn([f"A write to {self._key!r} in an outdated state dict did not reach the model. Use set_value."])

    def _write(self) -> None:
        self._version, self._checksum = self._alias.inplace_version, _checksum(self._alias)
        Translation.write_back(self._layer, self._key, self._alias)

    def _overwrite(self, method: str, *arguments: Any, **options: Any) -> Any:
        result = getattr(self._alias, method)(*arguments, **options)
        self._write()
        return result

    def watch(self, copy: paddle.Tensor | None = None) -> paddle.Tensor:
        copy = self._alias.detach() if copy is None else copy
        methods = {method: partial(self._overwrite, method) for method in ("set_value", "copy_")}
        vars(copy).update(methods, detach=self.watch)
        return copy

    def end(self) -> None:
        _links.discard(self)
        self.write_back()


def _checksum(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor.astype("float32").sum()


_links: set[_Link] = set()  # one for each copy that still exists


def linked(layer: paddle.nn.Layer, copy: paddle.Tensor, key: str, role: str | None) -> paddle.Tensor:
    if role:  # paddle.save keeps nothing of a tensor but its values and its name
        copy.name = f"{copy.name}.{ROLE_LABEL}.{role}"
    setattr(copy, ROLE_LABEL, role)
    _links.add(link := _Link(layer, key, copy))
    weakref.finalize(copy, link.end).atexit = False
    return link.watch(copy)


def flush(*hook_arguments: Any) -> None:
    """Also a forward pre-hook."""
    for link in list(_links):
        link.write_back()
