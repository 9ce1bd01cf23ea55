"""Megatron's optimizer state, under the keys of the whole model's weights."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.checkpoint import tree
from xframe_ckpt.checkpoint.optimizer_state import MASTER, by_key
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.tensors import Shape
from xframe_ckpt.transforms.trainers.state import Tensors, refuse_optimizer, step_slot

_MOMENTS = ("exp_avg", "exp_avg_sq")


def _refuse_flat(folder: AnyPath) -> NoReturn:
    refuse_optimizer(
        f"The optimizer in {folder} is saved in flat buckets, or without a way to tell which weight each state is for. "
        "Save it as torch_dist with --dist-ckpt-optim-fully-reshardable."
    )


def _first_group(optimizer: Any) -> Mapping[str, Any] | None:
    nodes = (node for _, node in tree.walk(optimizer, most_depth=3) if isinstance(node, Mapping))
    return next((node["param_groups"][0] for node in nodes if node.get("param_groups")), None)


def _adam(by_slot: Mapping[str, Tensors], group: Mapping[str, Any], step: Any) -> dict[str, Any]:
    """Leaves out weight decay, which differs between Megatron's groups, because those do not name their weights."""
    slots = {key: {name: own[key] for name, own in by_slot.items() if key in own} for key in by_slot["exp_avg"]}
    settings = {name: group[name] for name in ("lr", "betas", "eps") if name in group}
    counted = {key: {**own, "step": step_slot(group.get("step", step))} for key, own in slots.items()}
    return by_key("torch", counted, [{**settings, "amsgrad": False, "params": list(slots)}])


def from_torch_dist(
    folder: AnyPath, common: Mapping[str, Any], weights: Tensors, under: Callable[[str], Tensors]
) -> Any:
    with parsing(folder):
        if (group := _first_group(common.get("optimizer"))) is None:
            return None
        found = {name: under(f"optimizer.state.{name}.") for name in _MOMENTS}
        found[MASTER] = under("optimizer.state.param.") or under("optimizer.state.fp32_param.")
        fits = all(key in weights and t.shape == weights[key].shape for own in found.values() for key, t in own.items())
        if not (fits and found["exp_avg"]):
            _refuse_flat(folder)
        return _adam(found, group, common.get("iteration"))


def from_ranks(
    folder: AnyPath, files: Mapping[Any, Any], weights: Mapping[Any, Tensors], merge: Callable[[Any], Tensors]
) -> Any:
    first = next(iter(files.values()))
    with parsing(folder):
        if (group := _first_group(first.get("optimizer"))) is None:
            return None
        named = {rank: _named(folder, file["optimizer"], weights[rank]) for rank, file in files.items()}
        found = {
            name: merge(
                {rank: {k: own[name] for k, own in each.items() if name in own} for rank, each in named.items()}
            )
            for name in (*_MOMENTS, MASTER)
        }
        any_slots = next(own for each in named.values() for own in each.values())
        return _adam(found, group, any_slots.get("step", first.get("iteration")))


def _named(folder: AnyPath, optimizer: Any, weights: Tensors) -> dict[str, Mapping[str, Any]]:
    """The state by weight key. A group lists parameters in the model's order, which tells if no shape is in two."""
    inner = optimizer.get("optimizer", optimizer) if isinstance(optimizer, Mapping) else {}
    masters = optimizer.get("fp32_from_fp16_params", ()) if inner else ()
    keys, groups = dict[Shape, list[str]](), dict[Shape, int]()
    for key, tensor in weights.items():
        keys.setdefault(tensor.shape, []).append(key)
    found = {}
    for number, group in enumerate(inner["param_groups"] if inner.get("state") else ()):
        has_masters = masters and len(masters[number]) == len(group["params"])
        for at, slots in enumerate(inner["state"][index] for index in group["params"]):
            if groups.setdefault(shape := slots["exp_avg"].shape, number) != number or not keys.get(shape):
                _refuse_flat(folder)
            found[keys[shape].pop(0)] = {**slots, MASTER: masters[number][at]} if has_masters else slots
    if not found or any(keys[shape] for shape in groups):
        _refuse_flat(folder)
    return found
