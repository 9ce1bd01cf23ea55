"""DeepSpeed. Under ZeRO the float32 weights and the optimizer's state are flat vectors, cut among the ranks."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from xframe_ckpt.base import SourceError, some
from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.optimizer_state import by_key
from xframe_ckpt.formats import folders
from xframe_ckpt.formats.reading import parsing, whole_numbers
from xframe_ckpt.tensors import LAZY, LazyTensor, Shape
from xframe_ckpt.transforms.trainers.state import (
    Tensors,
    check_present,
    contents,
    from_torch_files,
    refuse_optimizer,
    step_slot,
)

_MODEL = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_optim_states\.pt")
_LAYER = re.compile(r"layer_(\d+)(-model_\d+)?-model_states\.pt")
_EXPERT = re.compile(r"layer_\d+_expert_\d+_mp_rank_\d+_model_states\.pt")


def read(folder: AnyPath, names: Sequence[str], plan: object, replicas: str) -> Checkpoint | None:
    if not (models := [found for name in names if (found := _MODEL.fullmatch(name))]):
        if any(map(_OPTIMIZER.fullmatch, names)):
            raise SourceError(f"{folder} has DeepSpeed's optimizer files, but lacks its *_model_states.pt files.")
        return None
    start = "zero_pp_rank_0_" if models[0][1] else ""
    with parsing(folder):
        check_present(folder, [f"{start}mp_rank_00_model_states.pt"], "DeepSpeed")
        first = contents(folder / f"{start}mp_rank_00_model_states.pt")
        count = _stage_count(first, names, max(int(found[2]) for found in models) + 1)
        check_present(folder, [f"{start}mp_rank_{n:02}_model_states.pt" for n in range(count)], f"{count} stages")
        stages = [_Stage(folder, names, number, is_zero3=bool(start)) for number in range(count)]
        weights = _pipeline_layers(folder, names)
        for stage in stages:
            weights |= stage.weights()
        for name in filter(_EXPERT.fullmatch, names):
            weights |= contents(folder / name)
        notes = _check_layers(folder, names, stages, weights) if first.get("module") is None else []
    state: dict[str, Any] = {
        "optimizer": partial(_optimizer, folder, stages),
        "step": partial(first.get, "global_steps"),
    }
    if (scheduler := first.get("lr_scheduler")) and isinstance(scheduler, Mapping):
        state["scheduler"] = partial(_scheduler, scheduler)
    if any(map(_EXPERT.fullmatch, names)):
        state["optimizer"] = partial(
            refuse_optimizer, f"xframe_ckpt cannot read the optimizer of DeepSpeed's experts in {folder}."
        )
    result = from_torch_files("DeepSpeed", weights, folder, [folder / name for name in names], state)
    result = result if result.config else folders.with_nearby_config(result, folder.parent)
    notes += [
        "No float32 master weights were read from ZeRO's optimizer files, so the weights have the dtype that they "
        "were trained in."
    ] * (not stages[0].ranks)
    return result.noting(*notes)


def _stage_count(model: Mapping[str, Any], names: Sequence[str], counted: int) -> int:
    sizes, layers = model.get("checkpoint_parallel_dimensions") or {}, list(filter(None, map(_LAYER.fullmatch, names)))
    is_cut = sizes.get("tp_degree", 1) > 1 or any(int((found[2] or "_0").rpartition("_")[2]) for found in layers)
    if is_cut or (not layers and max(counted, model.get("mp_world_size", 1)) > 1):
        raise ContentsError("it has tensor-parallel ranks, and DeepSpeed's files do not say how each weight was cut.")
    return min(int(max(counted, sizes.get("pp_degree", 1))), len(names) + 1)


def _pipeline_layers(folder: AnyPath, names: Sequence[str]) -> Tensors:
    """Under the keys that a PipelineModule gives them. A plain function among the layers has no file."""
    layers = sorted((int(found[1]), name) for name in names if (found := _LAYER.fullmatch(name)))
    return {f"{number}.{key}": value for number, name in layers for key, value in contents(folder / name).items()}


def _check_layers(folder: AnyPath, names: Sequence[str], stages: Sequence["_Stage"], weights: Tensors) -> list[str]:
    """Refuse a pipeline that lacks the file of a layer with parameters. Returns notes on layers that may have none."""
    held = {int(found[1]) for name in names if (found := _LAYER.fullmatch(name))}
    listed = {key.partition(".")[0] for stage in stages for key in stage.listed_keys() if key not in weights}
    lost = sorted({int(layer) for layer in listed if layer.isdecimal()} - held)
    check_present(folder, [f"layer_{layer:02}-model_states.pt" for layer in lost], "a pipeline")
    if stages[0].shapes:
        return []
    # Without ZeRO the stages list no parameters, but their optimizers count them.
    gaps = [f"layer_{layer + 1:02}" for layer in sorted({-1, *held})[:-1] if layer + 1 not in held]
    groups = (group for stage in stages for group in (stage.models[0].get("optimizer") or {}).get("param_groups", ()))
    if (trained := sum(len(group["params"]) for group in groups)) > len(weights):
        raise SourceError(
            f"{folder} is a checkpoint of a pipeline with {trained} parameters, but its layers hold {len(weights)}. "
            f"It lacks {' or '.join([*gaps, 'a last layer'])}. Copy all of it."
        )
    return [
        f"The pipeline has no file for {some(gaps)}. That is right only if those layers are plain functions, without "
        "weights."
    ] * bool(gaps)


def _scheduler(state: Mapping[str, Any]) -> Any:
    """DeepSpeed's own schedulers save only their position."""
    return {"last_epoch": state["last_batch_iteration"], **state} if "last_batch_iteration" in state else state


class _Stage:
    """One pipeline stage's files, which is all of them if there is no pipeline."""

    def __init__(self, folder: AnyPath, names: Sequence[str], number: int, *, is_zero3: bool) -> None:
        self.is_zero3, self.ranks = is_zero3, list[Mapping[str, Any]]()
        self.models = [contents(folder / f"{'zero_pp_rank_0_' * is_zero3}mp_rank_{number:02}_model_states.pt")]
        self.shapes: list[Mapping[str, Shape]] = [
            {key: whole_numbers(shape) for key, shape in group.items()}
            for group in self.models[0].get("param_shapes") or ()
        ]
        found = next(filter(None, map(_OPTIMIZER.fullmatch, names)), None)
        if (found or is_zero3) and not any(map(_EXPERT.fullmatch, names)):
            size = min(int(self.models[0]["dp_world_size"]), len(names) + 1)
            files = [f"zero_pp_rank_{rank}_mp_rank_{number:02}_{{}}_states.pt" for rank in range(size)]
            optimizers = [(found[1] or "" if found else "") + name.format("optim") for name in files]
            check_present(folder, optimizers, f"{self.models[0]['dp_world_size']} ZeRO ranks")
            self.ranks = [contents(folder / name)["optimizer_state_dict"] for name in optimizers]
            if is_zero3 and self.models[0].get("frozen_param_shapes"):
                check_present(folder, [name.format("model") for name in files], f"{size} ZeRO ranks")
                self.models += [contents(folder / name.format("model")) for name in files[1:]]

    def listed_keys(self) -> list[str]:
        others = (self.models[0].get(name) or () for name in ("buffer_names", "frozen_param_shapes"))
        return [key for keys in (*self.shapes, *others) for key in keys]

    def weights(self) -> Tensors:
        model = self.models[0]
        found = {key: value for key, value in (model.get("module") or {}).items() if isinstance(value, LazyTensor)}
        if self.ranks:
            name = "fp32_flat_groups" if self.is_zero3 else "single_partition_of_fp32_groups"
            found |= self.unflattened([rank[name] for rank in self.ranks])
        for key, shape in (model.get("frozen_param_shapes") or {}).items() if self.is_zero3 else ():
            pieces = [each["frozen_param_fragments"][key] for each in self.models]
            found[key] = _cut_out(LAZY.concat(pieces, 0), 0, whole_numbers(shape))
        shared = dict(model.get("shared_params") or {})
        return found | {alias: found[owner] for alias, owner in shared.items() if owner in found}

    def unflattened(self, by_rank: Sequence[Sequence[LazyTensor]]) -> Tensors:
        """`by_rank` has each rank's vectors."""
        return dict(self._by_parameter(by_rank) if self.is_zero3 else self._by_group(by_rank))

    def _by_group(self, by_rank: Sequence[Sequence[LazyTensor]]) -> Iterator[tuple[str, LazyTensor]]:
        """Stages 1 and 2 lay a group's parameters end to end, and cut that."""
        paddings = self.ranks[0].get("param_alignment_paddings")
        for number, shapes in enumerate(self.shapes):
            flat, start = LAZY.concat([vectors[number] for vectors in by_rank], 0), 0
            for index, (key, shape) in enumerate(shapes.items()):
                yield key, _cut_out(flat, start, shape)
                start += math.prod(shape) + (paddings[number][index] if paddings else 0)
            _check_used(flat, start, slack=2 * len(by_rank))

    def _by_parameter(self, by_rank: Sequence[Sequence[LazyTensor]]) -> Iterator[tuple[str, LazyTensor]]:
        """Stage 3 cuts each parameter, and lays a rank's pieces end to end."""
        flats, start = [LAZY.concat(list(vectors), 0) for vectors in by_rank], 0
        for key, shape in (item for shapes in self.shapes for item in shapes.items()):
            size = -(-math.prod(shape) // len(flats))
            yield key, _cut_out(LAZY.concat([_cut_out(flat, start, (size,)) for flat in flats], 0), 0, shape)
            start += size
        _check_used(flats[0], start, slack=1)

    def optimizer(self) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
        """The optimizer's state by weight key, and its parameter groups."""
        inner = [rank["optimizer_state_dict" if self.is_zero3 else "base_optimizer_state"] for rank in self.ranks]
        states = [[own["state"][index] for index in sorted(own["state"])] for own in inner]
        groups = [  # a group's "params" are flat vectors, of which stage 3 may have several
            {**group, "params": [key for index in group["params"] for key in self.shapes[index]]}
            for group in inner[0]["param_groups"]
        ]
        slots: dict[str, dict[str, Any]] = {}
        for name, value in states[0][0].items() if states[0] else ():
            if name != "step" and isinstance(value, LazyTensor) and value.ndim:
                for key, tensor in self.unflattened([[state[name] for state in own] for own in states]).items():
                    slots.setdefault(key, {})[name] = tensor
        for index, shapes in enumerate(self.shapes if slots else ()):  # scalars apply to a whole flat vector
            state = states[0][index if len(states[0]) == len(self.shapes) else 0]
            numbers = {name: value for name, value in state.items() if not getattr(value, "ndim", 0)}
            if (step := state.get("step", groups[0].get("step"))) is not None:
                numbers["step"] = step_slot(step)
            for key in shapes:
                slots[key] |= numbers
        return slots, groups


def _cut_out(flat: LazyTensor, start: int, shape: Shape) -> LazyTensor:
    if (stop := start + math.prod(shape)) > flat.shape[0]:
        raise ContentsError("its ranks hold fewer values than its model needs. The files may come from two saves.")
    return LAZY.reshape(LAZY.take(flat, range(start, stop), 0), shape)


def _check_used(flat: LazyTensor, used: int, slack: int) -> None:
    if flat.shape[0] - used >= slack:
        raise ContentsError(f"its ranks hold {flat.shape[0]:,} values, and its model needs {used:,}.")


def _optimizer(folder: AnyPath, stages: Sequence[_Stage]) -> Any:
    if not stages[0].ranks:  # without ZeRO it is torch's own
        return stages[0].models[0].get("optimizer") if len(stages) == 1 else None
    if isinstance(stages[0].ranks[0].get("base_optimizer_state"), list):
        refuse_optimizer(
            f"{folder} was saved with ZeRO's elastic_checkpoint, which omits the optimizer's kind and settings."
        )
    if not stages[0].ranks[0].keys() & {"optimizer_state_dict", "base_optimizer_state"}:
        refuse_optimizer(
            f"xframe_ckpt cannot read the optimizer in {folder}, whose files hold {some(stages[0].ranks[0])}."
        )
    with parsing(folder):
        found = [stage.optimizer() for stage in stages]
    slots = {key: own for each, _ in found for key, own in each.items()}
    return by_key("torch", slots, [group for _, groups in found for group in groups])
