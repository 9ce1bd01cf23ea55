"""Folders with one file a rank, as four projects name them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xframe_ckpt.base import SourceError, some
from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.checkpoint import Checkpoint, ShardSpec, tree
from xframe_ckpt.formats import folders
from xframe_ckpt.rules import heads as configs
from xframe_ckpt.transforms.parallel import plans, ranks
from xframe_ckpt.transforms.parallel.plans import SECTION, ShardingPlan
from xframe_ckpt.transforms.quantization.decoding import decoded
from xframe_ckpt.transforms.roles.inference import infer_roles

ACCESSORY_PREFIX = "llma."
ACCESSORY_DIFF = "accessory-diff"


class Naming(NamedTuple):
    regex: str
    template: str
    file_format: str
    layout: str | None = None  # what its readers need


NAMINGS = {
    "safetensors": Naming(r"rank(?P<rank>\d{1,5})\.safetensors", "rank{rank}.safetensors", "safetensors"),
    "meta": Naming(r"consolidated\.(?P<rank>\d{2,5})\.pth", "consolidated.{rank:02}.pth", "torch", "torch"),
    "accessory": Naming(
        r"consolidated\.(?P<rank>\d{2,5})-of-(?P<size>\d{2,5})\.model\.pth",
        "consolidated.{rank:02}-of-{size:02}.model.pth",
        "torch",
        "torch",
    ),
    ACCESSORY_DIFF: Naming(
        r"consolidated\.(?P<rank>\d{2,5})-of-(?P<size>\d{2,5})\.model-diff\.pth",
        "consolidated.{rank:02}-of-{size:02}.model-diff.pth",
        "torch",
        "torch",
    ),
    "paddlenlp": Naming(
        r"model_state\.tp(?P<rank>\d{2,5})\.pdparams", "model_state.tp{rank:02}.pdparams", "pdparams", "paddle"
    ),
}


def is_rank_file(name: str) -> bool:
    return any(re.fullmatch(naming.regex, name) for naming in NAMINGS.values())


def is_share(checkpoint: Checkpoint) -> bool:
    """Whether it is one file of several ranks', by its record or by its neighbours."""
    recorded = checkpoint.sections.get(SECTION)
    if isinstance(recorded, dict):
        return recorded.get("size") != 1
    if len(checkpoint.files) != 1 or not is_rank_file(checkpoint.files[0].name):
        return False
    return sum(map(is_rank_file, folders.file_names(checkpoint.files[0].parent))) > 1


def file_name(format: str, tp_size: int, tp_rank: int) -> str:
    if format == "paddlenlp" and tp_size == 1:
        return folders.USUAL_NAMES["pdparams"]
    return NAMINGS[format].template.format(rank=tp_rank, size=tp_size)


def read(folder: AnyPath, names: Sequence[str], plan: ShardingPlan, replicas: str) -> Checkpoint | None:
    """The ranks merged, or None if the folder has no rank files."""

    found = {
        format: [m for name in names if (m := re.fullmatch(naming.regex, name))] for format, naming in NAMINGS.items()
    }
    found = {format: matches for format, matches in found.items() if matches}
    if not found:
        return None
    examples = [matches[0][0] for matches in found.values()] + list(filter(folders.is_weights, names))[:1]
    if len(examples) > 1:
        raise SourceError(
            f"{folder} holds checkpoints in two formats: {some(examples)}. Move one away, or name a file."
        )
    ((format, matches),) = found.items()
    files = folders.read_shards(folder, [match[0] for match in matches])
    first = folders.with_companions(next(iter(files.values())), folder)
    size = _tp_size(folder, matches, first)
    wanted = [NAMINGS[format].template.format(rank=rank, size=size) for rank in range(size)]
    if absent := [name for name in wanted if name not in files]:
        raise SourceError(f"{folder} is a checkpoint of {size} ranks, but lacks {some(absent)}. Copy them all.")
    if unexpected := [name for name in files if name not in wanted]:
        raise SourceError(
            f"{folder} is a checkpoint of {size} ranks, but also holds {some(unexpected)}. Move those away."
        )
    parts = [_unwrapped(files[name], format) for name in wanted]
    recorded = first.sections.get(SECTION)
    ep_size = recorded.get("ep_size", 1) if isinstance(recorded, dict) else 1
    for rank, part in enumerate(parts):
        is_sound = type(ep_size) is int and ep_size > 0 and size % ep_size == 0
        if not is_sound or part.sections.get(SECTION) not in (None, ranks.section(size, rank, ep_size)):
            raise SourceError(f"{part.label} was written as another rank, or as one of another number of ranks.")
    parts[0] = replace(
        parts[0],
        label=str(folder),
        origin=replace(parts[0].origin, ranks=format, is_diff=format == ACCESSORY_DIFF),
        files=tuple(folder / name for name in wanted),
        checksums=tuple(check for part in parts for check in part.checksums),
        folder=folder,
        config=first.config,
        config_name=first.config_name,
    )
    whole = ranks.merged(parts, plan, replicas, ep_size)
    if format.startswith("accessory"):  # that cut belongs to the format, and not to the model
        whole = _with_embedding_cut(whole, None)
    if SECTION not in first.sections and first.config:
        _check_complete(whole if size > 1 else plans.with_cuts(infer_roles(whole), ShardingPlan()), format, size)
    return whole


def _tp_size(folder: AnyPath, matches: Sequence[re.Match[str]], first: Checkpoint) -> int:
    sizes = {int(match["size"]) for match in matches if "size" in match.groupdict()}
    if len(sizes) > 1:
        raise SourceError(f"{folder} holds checkpoints of {some(sorted(sizes))} ranks at once. Move all but one away.")
    recorded, mapping = first.sections.get(SECTION), first.config.get("mapping")
    claims = [
        *sizes,
        recorded.get("size") if isinstance(recorded, dict) else None,
        mapping.get("world_size") if isinstance(mapping, dict) else None,
        first.config.get("tensor_parallel_degree") if first.config.get("tensor_parallel_degree") != 1 else None,
    ]
    counted = max(int(match["rank"]) for match in matches) + 1
    return next((claim for claim in claims if type(claim) is int and 0 < claim < 100_000), counted)


def _check_complete(whole: Checkpoint, format: str, size: int) -> None:
    """Where the names hold no count, only the shapes show that the last ranks are missing."""
    for key, entry in decoded(whole).entries.items():
        cut, known = entry.cut, configs.from_config(whole.config, key)
        if cut and cut.kind == "query" and known.heads and known.size and "size" not in NAMINGS[format].template:
            have, want = entry.shape[cut.axis or 0], known.heads * known.size
            if have < want:
                following = NAMINGS[format].template.format(rank=size)
                raise SourceError(
                    f"{whole.label} lacks {following!r}: its ranks hold {have} of the {want} rows of {key!r}."
                )


def _unwrapped(part: Checkpoint, format: str) -> Checkpoint:
    wrapped = format.startswith("accessory") and all(key.startswith("model/") for key in part)
    return part.select("model/") if wrapped and part else part


def has_accessory_prefix(checkpoint: Checkpoint) -> bool:
    return any(key.startswith(ACCESSORY_PREFIX) for key in checkpoint)


def _with_embedding_cut(whole: Checkpoint, cut: ShardSpec | None) -> Checkpoint:
    keys = (key for key in whole if key.endswith("tok_embeddings.weight") and whole[key].ndim == 2)
    return whole.updated({key: whole.entries[key].but(cut=cut) for key in keys})


def for_format(whole: Checkpoint, format: str, tp_size: int) -> Checkpoint:
    """With the cuts and the config that the format's readers expect."""
    config, has_meta_config = dict(whole.config), "dim" in whole.config and "model_type" not in whole.config
    if "tensor_parallel_degree" in config or (config and format == "paddlenlp"):
        whole = replace(whole, config={**config, "tensor_parallel_degree": tp_size})
    if has_meta_config and format in ("meta", "accessory"):
        whole = replace(whole, config_name="params.json" if format == "meta" else "config.json")
    if format.startswith("accessory"):
        return _with_embedding_cut(whole, ShardSpec("column", 1))
    return _without_repeats_or_padding(whole, tp_size) if format == "paddlenlp" else whole


def _without_repeats_or_padding(whole: Checkpoint, tp_size: int) -> Checkpoint:
    """In PaddleNLP, each rank has all of a vocabulary, or all the KV heads, unless they divide equally."""
    copied, fused = {}, []
    for key, entry in whole.entries.items():
        if cut := entry.cut:
            parts = entry.shape[cut.axis or 0] if cut.kind == "vocabulary" else cut.kv_heads or tp_size
            if parts % tp_size and cut.kind in ("vocabulary", "kv"):
                copied[key] = entry.but(cut=replace(cut, is_whole=True))
            elif parts % tp_size and cut.kind.startswith("qkv_"):
                fused.append(key)
    notes = [f"Each rank has all of {some(copied, 3)}, as in PaddleNLP."] * bool(copied)
    notes += [f"PaddleNLP cannot read {some(fused, 3)}: it fuses QKV only if each rank has its own KV heads."] * bool(
        fused
    )
    return whole.updated(copied).noting(*notes)


def as_stored(part: Checkpoint, format: str) -> Checkpoint:
    """One rank's tensors under the keys, and in the wrapper, that the format has."""
    if format == "meta":
        return part.with_entries({key.removeprefix(ACCESSORY_PREFIX): entry for key, entry in part.entries.items()})
    if not format.startswith("accessory"):
        return part
    prefix = "" if has_accessory_prefix(part) else ACCESSORY_PREFIX
    entries = {f"model/{prefix}{key}": entry for key, entry in part.entries.items()}
    return part.with_entries(entries, skeleton=tree.fitted({"model": {}}, entries))
