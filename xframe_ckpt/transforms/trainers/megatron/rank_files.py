"""Megatron's "torch" format: an mp_rank folder for each tensor, pipeline and expert rank."""

import itertools
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from xframe_ckpt.base import SourceError, about
from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.checkpoint import Checkpoint, ShardSpec, tree
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.tensors import LazyTensor
from xframe_ckpt.transforms.parallel import cutting
from xframe_ckpt.transforms.parallel.ranks import one_copy
from xframe_ckpt.transforms.trainers.megatron import optimizer as optimizers
from xframe_ckpt.transforms.trainers.megatron.common import (
    FIRST_OF_MLP,
    VOCABULARY,
    Args,
    args_of,
    checkpoint_of,
    without_padding,
)
from xframe_ckpt.transforms.trainers.state import Tensors, check_present, contents

Rank = tuple[int, int, int]  # the pipeline stage, the expert rank and the tensor rank
_FILE = "model_optim_rng.pt"
_LAYER = re.compile(r"(?<=layers\.)\d+(?=\.)")
_EXPERT = re.compile(r"(?<=local_experts\.)\d+|(?<=\.weight)\d+\Z|(?<=\.bias)\d+\Z")
_COLUMN = re.compile(r"(linear_(qkv|q|kv|q_proj|q_up_proj|kv_up_proj)|query_key_value)\.(weight|bias)\Z")
_ROW = re.compile(r"(linear_proj|linear_fc2|attention\.dense|dense_4h_to_h)\.weight\d*\Z")


def read(folder: AnyPath, any_rank: str, replicas: str) -> Checkpoint:
    check_present(folder, [f"{any_rank}/{_FILE}"], "Megatron")
    with parsing(folder):
        args = args_of(common := contents(folder / any_rank / _FILE))
        if common.get("checkpoint_version", 0) < 3 or "tensor_model_parallel_size" not in args:
            raise SourceError(
                f"{folder} is older than Megatron's checkpoint version 3, or has no saved args, so its ranks cannot "
                "be merged. Save it again with a newer Megatron."
            )
        pp_size, ep_size, tp_size = (
            min(args.get(f"{kind}_model_parallel_size") or 1, 999) for kind in ("pipeline", "expert", "tensor")
        )
        expert_tp_size = args.get("expert_tensor_parallel_size") or tp_size
        if (ep_size > 1 or args.get("num_experts")) and expert_tp_size != tp_size:
            raise SourceError(
                f"{folder} has an expert_tensor_parallel_size of {expert_tp_size} and a tensor_model_parallel_size of "
                f"{tp_size}. Its mp_rank folders can be merged only if the two are equal. "
                "Save it with --ckpt-format torch_dist."
            )
        ranks = itertools.product(range(pp_size), range(ep_size), range(tp_size))
        names = {rank: _file_name(rank, pp_size, ep_size) for rank in ranks}
        check_present(folder, names.values(), f"{tp_size} tensor, {pp_size} pipeline and {ep_size} expert ranks")
        files = {rank: contents(folder / name) for rank, name in names.items()}
        if len({file.get("iteration") for file in files.values()}) > 1:
            raise SourceError(f"The ranks in {folder} were saved at different iterations. Use the files of one save.")
        own = _local_weights(files, args, pp_size, ep_size)
        cuts = {key: _cut(key, tensors, args) for tensors in own.values() for key in tensors}
        merge = partial(_merged, args=args, cuts=cuts, tp_size=tp_size, replicas=replicas, label=str(folder))
        optimizer = partial(optimizers.from_ranks, folder, files, own, merge)
        return checkpoint_of(merge(own), folder, [folder / name for name in names.values()], common, optimizer)


def _file_name(rank: Rank, pp_size: int, ep_size: int) -> str:
    stage, ep_rank, tp_rank = rank
    numbers = [f"{tp_rank:02}", f"{stage:03}" if pp_size > 1 else "", f"{ep_rank:03}" if ep_size > 1 else ""]
    return f"mp_rank_{'_'.join(filter(None, numbers))}/{_FILE}"


def _local_weights(files: Mapping[Rank, Any], args: Args, pp_size: int, ep_size: int) -> dict[Rank, Tensors]:
    """Each rank's weights, with its layers and experts numbered as in the whole model."""
    found: dict[Rank, Tensors] = {rank: {} for rank in files}
    chunks = [name for name in files[0, 0, 0] if re.fullmatch(r"model\d*", str(name))]  # several with virtual stages
    layers, experts = 0, (args.get("num_experts") or 0) // ep_size
    for chunk, stage in itertools.product(sorted(chunks, key=lambda name: int(name[5:] or 0)), range(pp_size)):
        numbers = set[int]()
        for rank in (rank for rank in files if rank[0] == stage):
            for path, tensor in tree.walk(files[rank][chunk]):
                if isinstance(tensor, LazyTensor) and "_extra_state" not in (key := ".".join(map(str, path))):
                    numbers.update(map(int, _LAYER.findall(key)[:1]))
                    found[rank][_shifted(_EXPERT, _shifted(_LAYER, key, layers), experts * rank[1])] = tensor
        layers += len(numbers)
    return found


def _shifted(number: re.Pattern[str], key: str, by: int) -> str:
    return number.sub(lambda found: str(int(found[0]) + by), key, 1)


def _is_gated(key: str, tensors: Tensors, args: Args) -> bool:
    """Several arguments turn gating on, so the shapes decide: a gated MLP's first layer is twice as wide."""
    second = re.sub(r"\.bias(?=\d*\Z)", ".weight", key.replace("_fc1", "_fc2").replace("h_to_4h", "4h_to_h"))
    if second in tensors:
        return tensors[key].shape[0] == 2 * tensors[second].shape[-1]
    return bool(args.get("swiglu") or args.get("gated_linear_unit"))


def _cut(key: str, tensors: Tensors, args: Args) -> ShardSpec | None:
    if FIRST_OF_MLP.search(key):
        return ShardSpec("gate_up" if _is_gated(key, tensors, args) else "column", 0)
    if VOCABULARY.search(key) or _COLUMN.search(key):  # Q, K and V are by group, so ranks join end to end
        return ShardSpec("column", 0)
    return ShardSpec("row", 1) if _ROW.search(key) else None


def _merged(
    by_rank: Mapping[Rank, Tensors],
    *,
    args: Args,
    cuts: Mapping[str, ShardSpec | None],
    tp_size: int,
    replicas: str,
    label: str,
) -> Tensors:
    """The whole model's weights, or one kind of their optimizer state."""
    whole: Tensors = {}
    for (stage, ep_rank, tp_rank), tensors in by_rank.items():
        for key in (key for key in tensors if tp_rank == 0 and key not in whole):
            parts = [by_rank[stage, ep_rank, other][key] for other in range(tp_size)]
            with about(f"Cannot merge {key!r} of {label}"):
                if tp_size == 1:
                    whole[key] = parts[0]
                else:
                    whole[key] = cutting.whole(parts, cut) if (cut := cuts[key]) else one_copy(parts, replicas)
    in_order = sorted(whole, key=lambda key: int(next(iter(_LAYER.findall(key)), -1)))
    return without_padding({key: whole[key] for key in in_order}, args)
