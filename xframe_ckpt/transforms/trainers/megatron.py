"""Megatron-LM: mp_rank folders with tensor, pipeline and expert ranks, and torch_dist.

Either opens as the model that one rank would have had alone, under megatron-core's keys.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from xframe_ckpt.base import SourceError, about
from xframe_ckpt.base.paths import AnyPath, listing
from xframe_ckpt.checkpoint import Checkpoint, ShardSpec, tree
from xframe_ckpt.formats import distributed
from xframe_ckpt.formats.reading import parsing, read_json
from xframe_ckpt.tensors import LAZY, LazyTensor
from xframe_ckpt.tensors.copies import require_identical
from xframe_ckpt.transforms.parallel import cutting
from xframe_ckpt.transforms.trainers import megatron_optimizer
from xframe_ckpt.transforms.trainers.state import check_present, contents, from_torch_files

Tensors = dict[str, LazyTensor]
Args = Mapping[str, Any]
_RANK = re.compile(r"mp_rank_\d\d(_\d{3}){0,2}")
_FILE = "model_optim_rng.pt"
_LAYER = re.compile(r"(?<=layers\.)\d+(?=\.)")
_EXPERT = re.compile(r"(?<=local_experts\.)\d+|(?<=\.weight)\d+\Z|(?<=\.bias)\d+\Z")
_VOCABULARY = re.compile(r"(word_embeddings\w*|output_layer)\.weight")
_FIRST_OF_MLP = re.compile(r"(linear_fc1|dense_h_to_4h)\.(weight|bias)\d*\Z")
_COLUMN = re.compile(r"(linear_(qkv|q|kv|q_proj|q_up_proj|kv_up_proj)|query_key_value)\.(weight|bias)\Z")
_ROW = re.compile(r"(linear_proj|linear_fc2|attention\.dense|dense_4h_to_h)\.weight\d*\Z")
_SETTINGS = (
    "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels norm_epsilon rotary_base "
    "rotary_percent rotary_interleaved use_rope_scaling max_position_embeddings position_embedding_type normalization "
    "swiglu apply_layernorm_1p window_size untie_embeddings_and_output_weights"
)


def read(folder: AnyPath, names: Sequence[str]) -> Checkpoint | None:
    if "metadata.json" in names and "sharded_backend" in (facts := read_json(folder / "metadata.json")):
        if facts["sharded_backend"] != "torch_dist":
            raise SourceError(
                f"{folder} is in Megatron's {facts['sharded_backend']!r} format. Only torch_dist is read."
            )
        return _read_torch_dist(folder, names)
    ranks = sorted(name for name in listing(folder) if _RANK.fullmatch(name))
    return _read_ranks(folder, ranks[0]) if ranks else None


def _checkpoint(
    weights: Tensors, folder: AnyPath, files: Sequence[AnyPath], common: Args, optimizer: Any
) -> Checkpoint:
    args, step = _args(common), common.get("iteration")
    if args.get("untie_embeddings_and_output_weights") is False:  # the last stage has a copy
        weights = {key: tensor for key, tensor in weights.items() if key != "output_layer.weight"}
    state = {"optimizer": optimizer, "step": lambda: step, "scheduler": lambda: step and {"last_epoch": step}}
    config = {name: args[name] for name in _SETTINGS.split() if isinstance(args.get(name), int | float | str | tuple)}
    if args.get("group_query_attention") is False:  # and then num_query_groups is 1, and means nothing
        config.pop("num_query_groups", None)
    return replace(from_torch_files("Megatron", weights, folder, files, state), config=config)


def _args(common: Args) -> Args:
    args = common.get("args")
    return args.attributes if isinstance(args, tree.Placeholder) else args if isinstance(args, dict) else {}


def _without_padding(tensors: Tensors, args: Args) -> Tensors:
    words = args.get("vocab_size")
    padded = (
        key for key, t in tensors.items() if type(words) is int and _VOCABULARY.search(key) and t.shape[0] > words
    )
    return tensors | {key: LAZY.take(tensors[key], range(args["vocab_size"]), 0) for key in padded}


def _read_ranks(folder: AnyPath, any_rank: str) -> Checkpoint:
    check_present(folder, [f"{any_rank}/{_FILE}"], "Megatron")
    with parsing(folder):
        args = _args(common := contents(folder / any_rank / _FILE))
        if common.get("checkpoint_version", 0) < 3 or "tensor_model_parallel_size" not in args:
            raise SourceError(f"{folder} is from a Megatron before checkpoint version 3, or has no args.")
        sizes = [min(args.get(f"{kind}_model_parallel_size") or 1, 999) for kind in ("pipeline", "expert", "tensor")]
        if sizes[1] > 1 and args.get("expert_tensor_parallel_size") not in (None, sizes[2]):
            raise SourceError(f"{folder} cuts its experts among other ranks than the rest, which is not supported.")
        names = {
            (
                stage,
                run,
                rank,
            ): f"mp_rank_{rank:02}{f'_{stage:03}' * (sizes[0] > 1)}{f'_{run:03}' * (sizes[1] > 1)}/{_FILE}"
            for stage, run, rank in itertools.product(*map(range, sizes))
        }
        check_present(folder, names.values(), "{2} tensor, {0} pipeline and {1} expert ranks".format(*sizes))
        files = {place: contents(folder / name) for place, name in names.items()}
        if len({file.get("iteration") for file in files.values()}) > 1:
            raise SourceError(f"The ranks in {folder} are of different iterations.")
        own = _local_weights(files, args, sizes)
        merge = partial(_merged, args, sizes[2], str(folder))
        optimizer = partial(megatron_optimizer.from_ranks, folder, files, own, merge)
        return _checkpoint(merge(own), folder, [folder / name for name in names.values()], common, optimizer)


def _local_weights(files: Mapping[Any, Any], args: Args, sizes: Sequence[int]) -> dict[Any, Tensors]:
    """Each file's, with the numbers that its layers and experts have in the whole model."""
    found: dict[Any, Tensors] = {place: {} for place in files}
    chunks = [name for name in files[0, 0, 0] if re.fullmatch(r"model\d*", str(name))]  # several with virtual stages
    layers, experts = 0, (args.get("num_experts") or 0) // sizes[1]
    for chunk, stage in itertools.product(sorted(chunks, key=lambda name: int(name[5:] or 0)), range(sizes[0])):
        numbers = set[int]()
        for place in (place for place in files if place[0] == stage):
            for path, tensor in tree.walk(files[place][chunk]):
                if isinstance(tensor, LazyTensor) and "_extra_state" not in (key := ".".join(map(str, path))):
                    numbers.update(map(int, _LAYER.findall(key)[:1]))
                    found[place][_shifted(_EXPERT, _shifted(_LAYER, key, layers), experts * place[1])] = tensor
        layers += len(numbers)
    return found


def _shifted(number: re.Pattern[str], key: str, by: int) -> str:
    return number.sub(lambda found: str(int(found[0]) + by), key, 1)


def _cut(key: str, args: Args) -> ShardSpec | None:
    if _FIRST_OF_MLP.search(key):
        return ShardSpec("gate_up" if args.get("swiglu") or args.get("gated_linear_unit") else "column", 0)
    if _VOCABULARY.search(key) or _COLUMN.search(key):  # Q, K and V are by group, so ranks join end to end
        return ShardSpec("column", 0)
    return ShardSpec("row", 1) if _ROW.search(key) else None


def _merged(args: Args, tp_size: int, label: str, by_place: Mapping[Any, Tensors]) -> Tensors:
    whole: Tensors = {}
    for (stage, run, rank), tensors in by_place.items():
        for key in (key for key in tensors if rank == 0 and key not in whole):
            parts = [by_place[stage, run, other][key] for other in range(tp_size)]
            with about(f"Cannot merge {key!r} of {label}"):
                cut, copies = _cut(key, args), {f"rank {other}": part for other, part in enumerate(parts)}
                whole[key] = (
                    parts[0] if tp_size == 1 else cutting.whole(parts, cut) if cut else require_identical(copies)
                )
    in_order = sorted(whole, key=lambda key: int(next(iter(_LAYER.findall(key)), -1)))
    return _without_padding({key: whole[key] for key in in_order}, args)


def _read_torch_dist(folder: AnyPath, names: Sequence[str]) -> Checkpoint:
    check_present(folder, [".metadata", "common.pt"], "Megatron")
    stored, common = distributed.read_folder(folder, names), contents(folder / "common.pt")
    assert stored is not None

    def under(prefix: str) -> Tensors:
        own = {key[len(prefix) :]: t for key, t in stored.items() if key.startswith(prefix) and "/" not in key}
        own = {key: tensor for key, tensor in own.items() if not re.match(r"(chained_\d+\.)?optimizer\.", key)}
        return _without_padding(_unstacked(own), _args(common))

    with parsing(folder):
        weights = under("")
    optimizer = partial(megatron_optimizer.from_torch_dist, folder, common, weights, under)
    return _checkpoint(weights, folder, stored.files, common, optimizer)


def _unstacked(tensors: Tensors) -> Tensors:
    """torch_dist stacks layers, and experts, under one key. It may also store gate and up apart."""
    for stack, member in ((r"(?<=layers\.)(?!\d)", "{}."), (r"(?<=experts\.)experts\.(?!\d)", "local_experts.{}.")):
        found: Tensors = {}
        for key, tensor in tensors.items():
            if re.search(stack, key):
                found |= {
                    re.sub(stack, member.format(n), key): LAZY.select(tensor, n, 0) for n in range(tensor.shape[0])
                }
            else:
                found[key] = tensor
        tensors = found
    halves = {key[:-2] for key in tensors if key.endswith("_w") and _FIRST_OF_MLP.search(key[:-2])}
    joined = {key: LAZY.concat([tensors.pop(f"{key}_w"), tensors.pop(f"{key}_v")], 0) for key in halves}
    return tensors | joined
