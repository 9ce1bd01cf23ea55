"""PaddleNLP's and PaddleFormers' trainers: a file for each rank, the unified checkpoint, and flex_checkpoint."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from xframe_ckpt.base import SourceError
from xframe_ckpt.base.paths import AnyPath, is_dir, is_file
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import distributed, folders
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.formats.reading import parsing, read_json
from xframe_ckpt.rules import heads
from xframe_ckpt.transforms.parallel import ranks
from xframe_ckpt.transforms.parallel.plans import ShardingPlan
from xframe_ckpt.transforms.trainers.paddlenlp import optimizer as optimizers
from xframe_ckpt.transforms.trainers.state import check_present, contents, read_distributed, with_state

_PARTS = r"(?:tp(?P<tp>\d+))?_?(?:pp(?P<pp>\d+))?_?(?:shard(?P<shard>\d+))?_?(?P<moe>moe\w+)?"
_MODEL, _OPTIMIZER = re.compile(rf"model_state\.{_PARTS}\.pdparams"), re.compile(rf"optimizer\.?{_PARTS}\.pdopt")
_DEGREES = {"tp": "mp_degree", "pp": "pp_degree", "shard": "sharding_degree"}


def read(folder: AnyPath, names: Sequence[str], plan: ShardingPlan, replicas: str) -> Checkpoint | None:
    if (found := read_distributed(folder / "model_state")) is not None:
        return folders.with_companions(replace(found, origin=replace(found.origin, trainer="flex_checkpoint")), folder)
    if not any(found["pp"] or found["shard"] or found["moe"] for found in filter(None, map(_MODEL.fullmatch, names))):
        return None  # tensor ranks alone are an ordinary folder of ranks
    shares = [
        _one_tensor_rank(files, folder) for files in _by_tensor_rank(folder, names, _MODEL, "model_state.{}.pdparams")
    ]
    first = replace(shares[0], label=str(folder), origin=replace(shares[0].origin, ranks="paddlenlp"))
    whole = ranks.merged([first, *shares[1:]], plan, replicas)
    layers = {int(layer[1]) for key in whole if (layer := re.search(r"layers\.(\d+)\.", key))}
    if layers and max(layers) + 1 < (wanted := heads.number(whole.config, ("num_hidden_layers",)) or 0):
        raise SourceError(f"{folder} lacks its last pipeline stage: it has {max(layers) + 1} of {wanted} layers.")
    return replace(whole, files=tuple(file for share in shares for file in share.files))


def _by_tensor_rank(
    folder: AnyPath, names: Sequence[str], regex: re.Pattern[str], template: str
) -> list[list[AnyPath]]:
    """Each tensor rank's files, by stage and then by shard. All must be there."""
    found = list(filter(None, map(regex.fullmatch, names)))
    if odd := next((match[0] for match in found if match["moe"]), None):
        raise SourceError(f"{folder} holds expert ranks ({odd}), which are not supported. Save a unified checkpoint.")
    stated = _meta(folder).get("parallel_config", {})
    with parsing(folder):
        sizes = {
            part: min(max(stated.get(degree, 1), *(int(match[part] or 0) + 1 for match in found)), len(names) + 1)
            for part, degree in _DEGREES.items()
            if any(match[part] for match in found)
        }
    places = itertools.product(*([f"{part}{number:02}" for number in range(size)] for part, size in sizes.items()))
    wanted = [template.format("_".join(place)).replace("..", ".") for place in places]
    check_present(folder, wanted, " and ".join(f"{size} {part} ranks" for part, size in sizes.items()))
    each = len(wanted) // sizes.get("tp", 1)
    return [[folder / name for name in wanted[start : start + each]] for start in range(0, len(wanted), each)]


def _meta(folder: AnyPath) -> dict[str, Any]:
    return read_json(folder / "model_meta.json") if is_file(folder / "model_meta.json") else {}


def _one_tensor_rank(paths: Sequence[AnyPath], folder: AnyPath) -> Checkpoint:
    """Stages use the whole model's keys. Each generates its own parameter names, so equal names mean no tie."""
    files = [read_file(path) for path in paths]
    entries = {key: entry.but(tie=None, name=None) for file in files for key, entry in file.entries.items()}
    return folders.with_companions(files[0].with_entries(entries, skeleton={}, files=tuple(paths)), folder)


def add_state(weights: Checkpoint) -> Checkpoint:
    if (folder := weights.folder) is None:
        return weights
    names, state = folders.file_names(folder), dict[str, Any]()
    if is_dir(folder / "optimizer_state"):
        parts = [partial(read_distributed, folder / name) for name in ("optimizer_state", "master_weight")]
        state["optimizer"] = lambda: optimizers.from_keys(weights, *(part() for part in parts))
    elif "optimizer.safetensors.index.json" in names:
        parts = [partial(_indexed, folder, name) for name in ("optimizer", "master_weights")]
        state["optimizer"] = lambda: optimizers.from_keys(weights, *(part() for part in parts))
    elif any(map(_OPTIMIZER.fullmatch, names)):
        is_single = "optimizer.pdopt" in names and not weights.origin.ranks
        state["optimizer"] = (
            partial(contents, folder / "optimizer.pdopt") if is_single else partial(_ranks, weights, folder, names)
        )
    if is_dir(folder / "ema_state"):
        state["ema"] = lambda: dict((read_distributed(folder / "ema_state") or weights.only(())).entries)
    for name in ("scheduler", "scaler"):
        if f"{name}.pdparams" in names:
            state[name] = partial(contents, folder / f"{name}.pdparams")
    return with_state(weights, state)


def _indexed(folder: AnyPath, name: str) -> Checkpoint | None:
    index = folder / f"{name}.safetensors{folders.INDEX_SUFFIX}"
    return folders.read_index(index) if is_file(index) else None


def _ranks(weights: Checkpoint, folder: AnyPath, names: Sequence[str]) -> Any:
    metas, shares = _meta(folder).get("sharding_metas", {}), []
    for paths in _by_tensor_rank(folder, names, _OPTIMIZER, "optimizer.{}.pdopt"):
        files = []
        for path in paths:
            suffix = path.name.removeprefix("optimizer.").removesuffix("pdopt").rstrip(".")
            stage = re.sub(r"_?shard\d+", "", suffix)
            models = (folder / f"model_state.{each}.pdparams".replace("..", ".") for each in (suffix, stage))
            model = next((read_file(each) for each in models if is_file(each)), weights)
            stated = metas.get(stage, {}).get("structure_name_mapping", {})
            keys = {e.name: key for key, e in model.entries.items() if e.name} | {v: k for k, v in stated.items()}
            files.append(optimizers.RankFile(path, stage, keys, {key: tensor.shape for key, tensor in model.items()}))
        shares.append(files)
    with parsing(folder):
        return optimizers.from_ranks(weights, shares)
