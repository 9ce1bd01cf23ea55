"""What Paddle's layers hold, and what each tensor is to its layer."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from xframe_ckpt.adapter import (
    IN_OUT,
    KEEP,
    OUT_IN,
    Axes,
    Block,
    Loader,
    Member,
    ProcessGroup,
    Shape,
    dtypes,
    parallel_cut,
)
from xframe_ckpt_paddle import distributed, hooks, linked
from xframe_ckpt_paddle.optimizers import PaddleTraining
from xframe_ckpt_paddle.probes import PaddleProbe
from xframe_ckpt_paddle.tensors import PaddleBackend

# By the name of a class that Paddle defines: `paddle.compat` is not in every version, nor fleet in every process.
_KINDS = {
    "Linear": "linear",
    "ColumnParallelLinear": "linear",
    "RowParallelLinear": "linear",
    "ColumnSequenceParallelLinear": "linear",
    "RowSequenceParallelLinear": "linear",
    "Embedding": "embedding",
    "VocabParallelEmbedding": "embedding",
    "_ConvNd": "conv",
    "_BatchNormBase": "batch_norm",
    "BatchNorm": "batch_norm",
    "_InstanceNormBase": "instance_norm",
    "LayerNorm": "layer_norm",
    "PReLU": "prelu",
    "Bilinear": "bilinear",
    "MultiHeadAttention": "attention",
    "MultiheadAttention": "attention",
    "RNNBase": "recurrent",
    "RNNCellBase": "recurrent",
}


def _builtin_base(layer: nn.Layer) -> type | None:
    builtin = (base for base in type(layer).__mro__ if base.__module__.startswith("paddle."))
    return next((base for base in builtin if base.__name__ in _KINDS), None)


def _kind(layer: nn.Layer | None) -> str | None:
    base = None if layer is None else _builtin_base(layer)
    return _KINDS[base.__name__] if base else None


def _axes(layer: nn.Layer, kind: str | None, name: str) -> Axes | None:
    if kind == "linear":
        like_torch = str(getattr(_builtin_base(layer), "__module__", "")).startswith("paddle.compat")
        return (OUT_IN if like_torch else IN_OUT) if name in ("weight", "weight_v", "weight_orig") else None
    if kind == "attention":
        return OUT_IN if name.endswith("_proj_weight") else None
    if name == "weight_ho" and kind == "recurrent":
        return IN_OUT
    return KEEP if kind and name.startswith(("weight", "bias")) else None


def _full_shape(layer: nn.Layer, kind: str | None, name: str) -> Shape | None:
    if kind == "layer_norm" and name in ("weight", "bias"):
        return tuple(layer._normalized_shape)
    for hook in layer._forward_pre_hooks.values():
        if type(hook).__name__ == "WeightNorm" and name == f"{hook.name}_g" and hook.dim != -1:
            shape = getattr(layer, f"{hook.name}_v").shape
            return tuple(size if axis == hook.dim % len(shape) else 1 for axis, size in enumerate(shape))
    return None


def _parent(prefix: str) -> str:
    return prefix[: prefix.rfind(".", 0, -1) + 1]


def _root(model: nn.Layer) -> nn.Layer:
    """At the top, DataParallel hands its state-dict calls to the layer inside, and adds no prefix."""
    model = model.network if isinstance(model, paddle.Model) else model
    while isinstance(model, paddle.DataParallel):
        model = model._layers
    return model


def _overrides(layer: nn.Layer, name: str) -> bool:
    own = vars(layer).get(name)
    if own is not None and not (isinstance(own, Loader) and own.replaced is None):
        return True
    return getattr(type(layer), name, None) is not getattr(nn.Layer, name, None)


class PaddleAdapter(PaddleBackend):
    training = PaddleTraining()
    probe = PaddleProbe()

    def is_model(self, value: object) -> bool:
        return isinstance(value, nn.Layer | paddle.Model)

    def layers(self, model: nn.Layer) -> Iterator[tuple[str, nn.Layer]]:
        pending = [("", _root(model))]
        while pending:
            prefix, layer = pending.pop()
            yield prefix, layer
            children = reversed(layer._sub_layers.items())
            pending += [(f"{prefix}{name}.", child) for name, child in children if child is not None]

    def members(self, model: nn.Layer) -> Iterator[Member]:
        layers = dict(self.layers(model))
        linked.flush()
        shared = distributed.tensor_parallel_group(layers.values())
        for prefix, layer in layers.items():
            buffers = [(n, b) for n, b in layer._buffers.items() if n not in layer._non_persistable_buffer_names_set]
            kind = _kind(layer)
            outer_kind = self._attention_kind(layers, prefix) or kind
            for name, tensor in (*layer._parameters.items(), *buffers):
                if tensor is not None:
                    facts = outer_kind, _axes(layer, kind, name), _full_shape(layer, kind, name), tensor.name
                    yield Member(
                        prefix + name,
                        tensor,
                        layer,
                        *facts,
                        cut=parallel_cut(layer, name),
                        group=vars(layer).get("model_parallel_group") or shared,
                    )

    def _attention_kind(self, layers: Mapping[str, nn.Layer], prefix: str) -> str | None:
        prefix = _parent(prefix) if prefix.endswith("_proj.") else prefix
        if _kind(layers[prefix]) != "attention":
            return None
        in_decoder = isinstance(layers[_parent(prefix)], nn.TransformerDecoderLayer)
        return "cross_attention" if in_decoder and prefix.endswith("cross_attn.") else "attention"

    def has_default_state_dict(self, model: nn.Layer) -> bool:
        """Paddle calls only the root's overrides, but every layer's hooks."""
        hooked = any(layer._state_dict_hooks for _, layer in self.layers(model))
        return not (hooked or _overrides(_root(model), "state_dict"))

    def has_default_loader(self, model: nn.Layer) -> bool:
        root = _root(model)
        # PaddleNLP's and PaddleFormers' LoRAModel hands its keys to the model inside, which skips them all in silence.
        if hasattr(root, "lora_config") and not _overrides(root, "state_dict"):
            return True
        return not any(_overrides(root, name) for name in ("set_state_dict", "load_state_dict"))

    def state_dict(self, model: nn.Layer) -> dict[str, Any]:
        state: dict[str, Any] = _root(model).state_dict()
        return state

    def load_state(self, model: nn.Layer, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        root = _root(model)
        if _overrides(root, "load_state_dict") and not _overrides(root, "set_state_dict"):
            missing, unexpected = root.load_state_dict(state, strict=False) or ([], [])
        else:
            missing, unexpected = root.set_state_dict(state) or ([], [])
        return list(missing), list(unexpected)

    def detached(self, tensor: paddle.Tensor) -> paddle.Tensor:
        return tensor.detach() if tensor._is_initialized() else tensor

    def allocate(self, tensor: paddle.Tensor, shape: Shape) -> None:
        if tensor.is_dist():
            tensor.initialize()
            return
        dtype = self.dtype(tensor)
        empty = self.from_host(np.empty(shape, dtypes.storage_dtype(dtype)), dtype, paddle.get_device())
        empty._share_underline_tensor_to(tensor)

    def mark_changed(self, tensor: paddle.Tensor) -> None:
        tensor._bump_inplace_version()

    def block_of(self, member: Member) -> Block | None:
        return distributed.block_of(member.tensor, member.group)

    def local(self, tensor: Any) -> Any:
        return tensor._local_value() if tensor.is_dist() and tensor._is_initialized() else tensor

    def process_group(self, start: bool = False) -> ProcessGroup | None:
        return distributed.process_group(start)

    def hook(self, layer: nn.Layer, attachment: Any) -> Callable[[Any], None]:
        return hooks.Hooks(layer, attachment)
