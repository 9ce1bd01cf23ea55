"""State-dict entries that attached rules have made. They are copies, yet loaders such as paddle.Model.load write into
them in place and expect the model to change.

`set_value` and `copy_` reach the model at once. Paddle's other writes, such as `paddle.assign`, cannot be intercepted,
but they raise the copy's version. They are passed on before the model is next run or read, or when the copy is freed.
"""

import weakref
from functools import partial
from typing import Any

import paddle

from xframe_ckpt.adapter import ROLE_LABEL, Translation


class _Link:
    def __init__(self, layer: paddle.nn.Layer, key: str, copy: paddle.Tensor) -> None:
        self._layer, self._key, self._alias, self._version = layer, key, copy.detach(), copy.inplace_version

    def write_back(self, *, always: bool = False) -> None:
        if always or self._alias.inplace_version != self._version:
            self._version = self._alias.inplace_version
            Translation.write_back(self._layer, self._key, self._alias)

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        result = getattr(self._alias, method)(*arguments, **options)
        self.write_back(always=True)
        return result

    def end(self) -> None:
        _links.discard(self)
        self.write_back()


_links: set[_Link] = set()  # one for each copy that still exists


def linked(layer: paddle.nn.Layer, copy: paddle.Tensor, key: str, role: str | None) -> paddle.Tensor:
    if role:  # paddle.save keeps nothing of a tensor but its values and its name
        copy.name = f"{copy.name}.{ROLE_LABEL}.{role}"
    setattr(copy, ROLE_LABEL, role)
    _links.add(link := _Link(layer, key, copy))
    vars(copy).update({method: partial(link.call, method) for method in ("set_value", "copy_")})
    weakref.finalize(copy, link.end).atexit = False
    return copy


def flush(*hook_arguments: Any) -> None:
    """Also a forward pre-hook."""
    for link in list(_links):
        link.write_back()
