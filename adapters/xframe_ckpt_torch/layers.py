"""What torch's modules hold, and what each tensor is to its layer."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from xframe_ckpt.adapter import (
    EXPERT,
    IN_OUT,
    KEEP,
    OUT_IN,
    Axes,
    Block,
    Entry,
    Library,
    Loader,
    Member,
    ModelClass,
    ProcessGroup,
    Shape,
    parallel_cut,
)
from xframe_ckpt_torch import bitsandbytes_layers, classes, distributed, hooks, transformers_keys, unsaved
from xframe_ckpt_torch.optimizers import TorchTraining
from xframe_ckpt_torch.probes import TorchProbe
from xframe_ckpt_torch.tensors import TorchBackend

_KINDS: list[tuple[Any, str]] = [
    (nn.Linear, "linear"),
    ((nn.Embedding, nn.EmbeddingBag), "embedding"),
    (nn.modules.conv._ConvNd, "conv"),
    (nn.modules.batchnorm._BatchNorm, "batch_norm"),
    (nn.modules.instancenorm._InstanceNorm, "instance_norm"),
    ((nn.LayerNorm, nn.RMSNorm), "layer_norm"),
    (nn.PReLU, "prelu"),
    (nn.Bilinear, "bilinear"),
    (nn.MultiheadAttention, "attention"),
    ((nn.RNNBase, nn.RNNCellBase), "recurrent"),
]
# Other libraries' layers, by class name: fairscale's, Megatron's and transformers'.
_KINDS_BY_NAME = {
    "ColumnParallelLinear": "linear",
    "RowParallelLinear": "linear",
    "ParallelEmbedding": "embedding",
    "VocabParallelEmbedding": "embedding",
}
# Whether each expert is [in, out], for transformers' classes that have no `is_transposed` to say so.
_TRANSPOSED_EXPERTS = {"Llama4TextExperts": True, "JetMoeParallelExperts": False, "InklingSharedExperts": False}
_WEIGHT_NAMES = ("weight", "weight_v", "weight_orig", "original", "original1")
_SAVING = (("state_dict", "_save_to_state_dict", "get_extra_state"), ("_state_dict_hooks", "_state_dict_pre_hooks"))
_LOADING = (
    ("load_state_dict", "_load_from_state_dict", "set_extra_state"),
    ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


def _kind(module: nn.Module) -> str | None:
    for types, kind in _KINDS:
        if isinstance(module, types):
            return kind
    for base in type(module).__mro__:
        if base.__name__ == "Conv1D" and base.__module__.startswith("transformers."):
            return "linear_in_out"
        if base.__name__ in _KINDS_BY_NAME:
            return _KINDS_BY_NAME[base.__name__]
    return None


def _axes(kind: str | None, name: str) -> Axes | None:
    if kind in ("linear", "linear_in_out"):
        if name in _WEIGHT_NAMES:
            return OUT_IN if kind == "linear" else IN_OUT
        return KEEP if name in ("weight_g", "original0") else None
    if name.endswith("_proj_weight") if kind == "attention" else kind == "recurrent" and name.startswith("weight_hr"):
        return OUT_IN
    return KEEP if kind and name.startswith(("weight", "bias", "original")) else None


def _mixture_axes(module: nn.Module, name: str, tensor: torch.Tensor) -> Axes | None:
    """The weights that transformers' routers and stacked experts hold without a Linear."""
    own = type(module)
    if tensor.ndim == 3 and "Experts" in own.__name__:
        is_transposed = getattr(module, "is_transposed", _TRANSPOSED_EXPERTS.get(own.__name__))
        return None if is_transposed is None else (EXPERT, *(IN_OUT if is_transposed else OUT_IN))
    if "Experts" in own.__name__ and name.endswith("_bias") and hasattr(module, "is_transposed"):
        return KEEP
    may_be_linear = name == "weight" and own.__name__.endswith(("Router", "Gate", "Gating", "QuantLinear"))
    if may_be_linear and own.__module__.startswith(("transformers.", "diffusers.")):
        return OUT_IN if "linear" in inspect.unwrap(own.forward).__code__.co_names else None
    return None


def _is_builtin(function: Any) -> bool:
    """Whether torch's own layers, or we, supply this method or hook."""
    if isinstance(function, Loader):
        return function.replaced is None
    function = getattr(function, "hook", function)  # torch wraps some hooks
    return str(getattr(function, "__module__", "")).startswith(
        ("torch.nn.", "torch.distributed.fsdp._fully_shard.", hooks.__name__)
    )


def _parent(prefix: str, levels: int = 1) -> str:
    return "".join(f"{name}." for name in prefix.split(".")[: -1 - levels])


class TorchAdapter(TorchBackend):
    training = TorchTraining()
    probe = TorchProbe()

    def is_model(self, value: object) -> bool:
        return isinstance(value, nn.Module)

    def layers(self, model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, module in model.named_modules(remove_duplicate=False):
            yield name and f"{name}.", module

    def members(self, model: nn.Module) -> Iterator[Member]:
        bitsandbytes_layers.undo_cpu_packing(model)
        modules = dict(self.layers(model))
        for module in modules.values():
            if hasattr(type(module), "_get_fsdp_state"):  # FSDP2 may have left whole parameters after a forward pass
                module.reshard()
        for prefix, module in modules.items():
            buffers = [(n, b) for n, b in module._buffers.items() if n not in module._non_persistent_buffers_set]
            owner = modules.get(_parent(prefix, 2), module) if prefix.endswith("parametrizations.weight.") else module
            kind = _kind(owner)
            layer = self._attention_kind(modules, prefix) or ("linear" if kind == "linear_in_out" else kind)
            for name, tensor in (*module._parameters.items(), *buffers):
                if tensor is not None:
                    has_shape = not nn.parameter.is_lazy(tensor)
                    yield Member(
                        prefix + name,
                        tensor,
                        owner,
                        layer,
                        _axes(kind, name) if kind or not has_shape else _mixture_axes(module, name, tensor),
                        has_shape=has_shape,
                        cut=parallel_cut(owner, name),
                    )

    def _attention_kind(self, modules: Mapping[str, nn.Module], prefix: str) -> str | None:
        prefix = prefix.removesuffix("out_proj.")
        if not isinstance(modules.get(prefix), nn.MultiheadAttention):
            return None
        in_decoder = isinstance(modules.get(_parent(prefix)), nn.TransformerDecoderLayer)
        return "cross_attention" if in_decoder and prefix.endswith("multihead_attn.") else "attention"

    def libraries(self, model: nn.Module) -> Mapping[str, Library]:
        return transformers_keys.libraries(self.layers(model))

    def has_default_state_dict(self, model: nn.Module) -> bool:
        return self._has_only_builtin(model, *_SAVING)

    def has_default_loader(self, model: nn.Module) -> bool:
        return self._has_only_builtin(model, *_LOADING)

    def _has_only_builtin(self, model: nn.Module, methods: tuple[str, ...], hook_tables: tuple[str, ...]) -> bool:
        for module in model.modules():
            # Only the root's `load_state_dict` is ever called.
            names = [name for name in methods if module is model or name != "load_state_dict"]
            functions = [
                found for name in names for found in (vars(module).get(name), getattr(type(module), name)) if found
            ]
            functions += [hook for table in hook_tables for hook in vars(module).get(table, {}).values()]
            if not all(map(_is_builtin, functions)):
                return False
        return True

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        options = {"keep_vars": True} if _accepts(model.state_dict, "keep_vars") else {}
        state: dict[str, Any] = model.state_dict(**options)
        return state

    def load_state(self, model: nn.Module, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        options = {"strict": False} if _accepts(model.load_state_dict, "strict") else {}
        with bitsandbytes_layers.taking_scales(model, state) as rest:
            missing, unexpected = model.load_state_dict(rest, **options) or ([], [])
        return list(missing), list(unexpected)

    def empty_state_dict(self, model: nn.Module) -> dict[str, Any]:
        if self.has_default_loader(model):
            return {}
        state = OrderedDict[str, Any]()
        vars(state)["_metadata"] = {prefix[:-1]: {"version": module._version} for prefix, module in self.layers(model)}
        return state

    def remember(self, model: nn.Module) -> Callable[[], None]:
        stateful = (each for each in model.modules() if type(each).get_extra_state is not nn.Module.get_extra_state)
        extras = [(module, copy.deepcopy(module.get_extra_state())) for module in stateful]
        empty = [
            t for t in (*model.parameters(), *model.buffers()) if t.is_meta and type(t) in (nn.Parameter, torch.Tensor)
        ]

        def undo() -> None:
            for module, state in extras:
                module.set_extra_state(state)
            for tensor in empty:
                _swap_in(tensor, torch.empty_like(tensor, device="meta"))

        return undo

    def detached(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if nn.parameter.is_lazy(tensor) else tensor.detach()

    def allocate(self, tensor: torch.Tensor, shape: Shape) -> None:
        if nn.parameter.is_lazy(tensor):
            tensor.materialize(shape)
            return
        # Either way the object stays, and with it every tie and reference.
        if distributed.is_dtensor(tensor):
            fresh = torch.empty_like(tensor, device=tensor.device_mesh.device_type).requires_grad_(tensor.requires_grad)
            vars(fresh).update(vars(tensor))
            torch.utils.swap_tensors(tensor, fresh)
            return

        with torch.inference_mode(False):  # or the model could never be trained
            # Views of one meta storage, such as a weight and its transpose, become views of one real storage.
            meta, device = tensor.untyped_storage(), unsaved.default_device()
            real = vars(meta).get("real") or torch.UntypedStorage(meta.nbytes(), device=device)
            vars(meta)["real"] = real
            fresh = torch.empty(0, dtype=tensor.dtype, device=real.device)
            _swap_in(tensor, fresh.set_(real, tensor.storage_offset(), shape, tensor.stride()))

    def fill_unsaved(self, model: nn.Module) -> list[str]:
        return unsaved.fill_unsaved(model)

    def describe_class(self, config: Mapping[str, Any], keys: Iterable[str]) -> tuple[str, dict[str, Entry]] | None:
        return classes.describe(config, keys)

    def model_class(self, config: Mapping[str, Any]) -> ModelClass | None:
        return classes.model_class(config)

    def mark_changed(self, tensor: torch.Tensor) -> None:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)

    def block_of(self, member: Member) -> Block | None:
        return distributed.block_of(member.tensor)

    def local(self, tensor: Any) -> Any:
        return tensor._local_tensor if distributed.is_dtensor(tensor) else tensor

    def process_group(self, start: bool = False) -> ProcessGroup | None:
        return distributed.process_group(start)

    def hook(self, layer: nn.Module, attachment: Any) -> Callable[[Any], None]:
        return hooks.Hooks(layer, attachment)


def _swap_in(tensor: torch.Tensor, fresh: torch.Tensor) -> None:
    """`swap_tensors` refuses a tensor that an RNN refers to weakly, or that a weight norm has computed with."""
    torch._C._swap_tensor_impl(tensor, fresh.requires_grad_(tensor.requires_grad))


def _accepts(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(each.kind == each.VAR_KEYWORD for each in parameters.values())
