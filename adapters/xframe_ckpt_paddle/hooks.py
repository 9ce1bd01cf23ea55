"""Attached rules in Paddle, which has no load hook and never calls a child's override.

A parent asks each child for its tensors through `_state_dict_impl`, to save and to load alike, so that is
replaced on the instance. Loaders ask with `use_hook=False`, and get stand-ins whose `set_value` undoes the rules.
"""

from collections.abc import Sequence
from functools import cache, partial
from inspect import signature
from typing import Any

import paddle
from paddle import nn

from xframe_ckpt.adapter import LAZY, Attachment, CheckpointError, Loader, Translation, as_lazy, native, spliced
from xframe_ckpt_paddle import linked

_COLLECTOR = "_state_dict_impl"
_LOADERS = ("set_state_dict", "set_dict", "load_dict", "load_state_dict")


@cache
def _collector_is_known() -> bool:
    builtin, ours = getattr(nn.Layer, _COLLECTOR, None), _Collector.__call__
    return builtin is not None and list(signature(builtin).parameters) == list(signature(ours).parameters)


@cache
def _parent_uses_returned_dict() -> bool:
    """Whether a parent takes the dict that its child returns, as in Paddle 3.0, or only the one that it handed in."""
    with paddle.utils.unique_name.guard():  # so that the user's layers keep their numbers
        parent, child = nn.Layer(), nn.Layer()
    parent.child = child
    vars(child)[_COLLECTOR] = lambda *arguments, **options: {"answer": None}
    return "answer" in parent.state_dict()


class Hooks:
    """Installs the hooks. Calling it removes them."""

    _flushing: Sequence[tuple[nn.Layer, int]] = ()  # a model pickled with version 0.1.0 has none

    def __init__(self, layer: nn.Layer, attachment: Attachment) -> None:
        if not _collector_is_known():
            raise CheckpointError(
                f"Attached rules need Layer.{_COLLECTOR} as Paddle 3.0 to 3.3 have it, and Paddle "
                f"{paddle.__version__} does not. Pass the rules to xc.save and xc.load instead."
            )
        if isinstance(layer, paddle.DataParallel):
            raise CheckpointError("Attach rules to the layer itself, before DataParallel wraps it.")
        vars(layer)[_COLLECTOR] = _Collector(layer, attachment)
        self._loaders = [Loader(layer, name) for name in _LOADERS if hasattr(layer, name)]
        owners = [each for each in layer.sublayers(include_self=True) if each is layer or each._parameters]
        self._flushing = [(each, each.register_forward_pre_hook(linked.flush)._hook_id) for each in owners]

    def __call__(self, layer: nn.Layer) -> None:
        del vars(layer)[_COLLECTOR]
        for loader in self._loaders:
            loader.remove()
        for owner, number in self._flushing:
            owner._forward_pre_hooks.pop(number, None)


class _Collector:
    def __init__(self, layer: nn.Layer, attachment: Attachment) -> None:
        self._layer, self._attachment = layer, attachment

    def __call__(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> Any:
        layer, prefix = self._layer, structured_name_prefix
        options = (include_sublayers, prefix, include_non_persistable_buffer, use_hook, keep_vars)
        state = getattr(type(layer), _COLLECTOR)(layer, destination, *options)
        # Exporters ask for every buffer, and need the live tensors.
        if include_non_persistable_buffer or not include_sublayers or not any(self._attachment.active()):
            return state
        self._rewrite(state, prefix, use_hook)
        if destination is None or destination is state:
            return state
        if (
            _parent_uses_returned_dict()
        ):  # into `destination`, where the layer's own parameters are under their old keys
            destination.clear()
        else:  # a user's hook returned a new dict, which the parent ignores
            self._rewrite(destination, prefix, use_hook)
        return state

    def _rewrite(self, state: dict[str, Any], prefix: str, use_hook: bool) -> None:
        if use_hook:
            self._attachment.store(self._layer, state, prefix, partial(linked.linked, self._layer))
        else:
            self._offer_stand_ins(state, prefix)

    def _offer_stand_ins(self, state: dict[str, Any], prefix: str) -> None:
        translation = Translation(self._layer)
        changed = set(translation.changed_outer)
        part = {key: _StandIn(translation, key) if key in changed else state[prefix + key] for key in translation.outer}
        rewritten = spliced(state, prefix, part)
        state.clear()
        state.update(rewritten)


class _StandIn:
    """What Paddle's loader takes for the parameter stored under an outer key."""

    def __init__(self, translation: Translation, key: str) -> None:
        self._translation, self._key = translation, key
        self.shape = list(translation.outer[key].shape)
        self.name = translation.outer.entries[key].name or key

    def set_value(self, value: Any) -> None:
        lazy = as_lazy(value)  # Paddle gives bfloat16 to numpy as uint16
        self._translation.write(self._key, LAZY.view(lazy, "bfloat16") if lazy.dtype == "uint16" else lazy)

    def __getattr__(self, name: str) -> Any:
        """For whoever asked with `use_hook=False` in order to read."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(native(self._translation.live.adapter, self._translation.outer[self._key]), name)
