"""Folders with one file for each rank, as four projects name them."""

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
    """How one project names its rank files, and what else its reader expects of them."""

    regex: str
    template: str
    file_format: str
    layout: str | None = None  # what its reader needs
    single_name: str | None = None  # for a model of one rank, if that has another name
    params_name: str | None = None  # what it calls a config with the fields of Meta's params.json
    states_tp_size: bool = False  # its config has tensor_parallel_degree
    wrapper: str = ""  # the dict that the weights are saved in
    adds_prefix: bool | None = None  # whether its keys start with ACCESSORY_PREFIX. None leaves them as they are.
    embedding_cut: ShardSpec | None = None  # if it cuts every model's `tok_embeddings` in the same way
    copies_uneven: bool = False  # if ranks cannot share a vocabulary or the KV heads equally, each has all of it


_ACCESSORY = Naming(
    r"consolidated\.(?P<rank>\d{2,5})-of-(?P<size>\d{2,5})\.model\.pth",
    "consolidated.{rank:02}-of-{size:02}.model.pth",
    "torch",
    "torch",
    params_name="config.json",
    wrapper="model",
    adds_prefix=True,
    embedding_cut=ShardSpec("column", 1),
)
NAMINGS = {
    "safetensors": Naming(r"rank(?P<rank>\d{1,5})\.safetensors", "rank{rank}.safetensors", "safetensors"),
    "meta": Naming(
        r"consolidated\.(?P<rank>\d{2,5})\.pth",
        "consolidated.{rank:02}.pth",
        "torch",
        "torch",
        params_name="params.json",
        adds_prefix=False,
    ),
    "accessory": _ACCESSORY,
    ACCESSORY_DIFF: _ACCESSORY._replace(
        regex=r"consolidated\.(?P<rank>\d{2,5})-of-(?P<size>\d{2,5})\.model-diff\.pth",
        template="consolidated.{rank:02}-of-{size:02}.model-diff.pth",
        params_name=None,
    ),
    "paddlenlp": Naming(
        r"model_state\.tp(?P<rank>\d{2,5})\.pdparams",
        "model_state.tp{rank:02}.pdparams",
        "pdparams",
        "paddle",
        single_name=folders.USUAL_NAMES["pdparams"],
        states_tp_size=True,
        copies_uneven=True,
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
    naming = NAMINGS[format]
    if naming.single_name and tp_size == 1:
        return naming.single_name
    return naming.template.format(rank=tp_rank, size=tp_size)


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
    parts = [_unwrapped(files[name], NAMINGS[format].wrapper) for name in wanted]
    recorded = first.sections.get(SECTION)
    ep_size = recorded.get("ep_size", 1) if isinstance(recorded, dict) else 1
    for rank, part in enumerate(parts):
        is_sound = type(ep_size) is int and ep_size > 0 and size % ep_size == 0
        if not is_sound or part.sections.get(SECTION) not in (None, ranks.section(size, rank, ep_size)):
            raise SourceError(
                f"The metadata of {part.label} does not say that it is rank {rank} of {size}. It was renamed, or "
                "comes from another save. Use the files of one save, under their own names."
            )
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
    if NAMINGS[format].embedding_cut:  # that cut belongs to the format, and not to the model
        whole = _with_embedding_cut(whole, None)
    if SECTION not in first.sections and first.config:
        _check_complete(whole if size > 1 else plans.with_cuts(infer_roles(whole), ShardingPlan()), format, size)
    return whole


def _tp_size(folder: AnyPath, matches: Sequence[re.Match[str]], first: Checkpoint) -> int:
    sizes = {int(match["size"]) for match in matches if "size" in match.groupdict()}
    if len(sizes) > 1:
        raise SourceError(
            f"{folder} holds checkpoints of {some(sorted(sizes))} ranks at once. Move all but one of them away."
        )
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


def _unwrapped(part: Checkpoint, wrapper: str) -> Checkpoint:
    is_wrapped = wrapper and part and all(key.startswith(f"{wrapper}/") for key in part)
    return part.select(f"{wrapper}/") if is_wrapped else part


def has_accessory_prefix(checkpoint: Checkpoint) -> bool:
    return any(key.startswith(ACCESSORY_PREFIX) for key in checkpoint)


def _with_embedding_cut(whole: Checkpoint, cut: ShardSpec | None) -> Checkpoint:
    keys = (key for key in whole if key.endswith("tok_embeddings.weight") and whole[key].ndim == 2)
    return whole.updated({key: whole.entries[key].but(cut=cut) for key in keys})


def for_format(whole: Checkpoint, format: str, tp_size: int) -> Checkpoint:
    """With the cuts and the config that the format's readers expect."""
    naming, config = NAMINGS[format], whole.config
    if "tensor_parallel_degree" in config or (config and naming.states_tp_size):
        whole = replace(whole, config={**config, "tensor_parallel_degree": tp_size})
    if naming.params_name and "dim" in config and "model_type" not in config:
        whole = replace(whole, config_name=naming.params_name)
    if naming.embedding_cut:
        whole = _with_embedding_cut(whole, naming.embedding_cut)
    return _without_repeats_or_padding(whole, tp_size) if naming.copies_uneven else whole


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
    if fused:
        notes.append(f"PaddleNLP cannot read {some(fused, 3)}: it fuses QKV only if each rank has its own KV heads.")
    return whole.updated(copied).noting(*notes)


def as_stored(part: Checkpoint, format: str) -> Checkpoint:
    """One rank's tensors under the keys, and in the wrapper, that the format has."""
    naming, entries = NAMINGS[format], part.entries
    if naming.adds_prefix is False:
        entries = {key.removeprefix(ACCESSORY_PREFIX): entry for key, entry in entries.items()}
    elif naming.adds_prefix and not has_accessory_prefix(part):
        entries = {ACCESSORY_PREFIX + key: entry for key, entry in entries.items()}
    if not naming.wrapper:
        return part.with_entries(entries)
    entries = {f"{naming.wrapper}/{key}": entry for key, entry in entries.items()}
    return part.with_entries(entries, skeleton=tree.fitted({naming.wrapper: {}}, entries))
