"""Model folders as Hugging Face and PaddleNLP lay them out: weights, perhaps sharded, and a config."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath

from xframe_ckpt.base import SourceError, some
from xframe_ckpt.base.paths import AnyPath, for_each, is_file, listing
from xframe_ckpt.base.remote.path import RemotePath
from xframe_ckpt.checkpoint import Checkpoint, Entry, tree
from xframe_ckpt.checkpoint.companions import quantization_settings, with_quantization
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.formats.reading import read_json
from xframe_ckpt.formats.registry import FORMATS

INDEX_SUFFIX = ".index.json"

CONFIG_NAMES = ("config.json", "params.json")
WEIGHT_SUFFIXES = tuple(suffix for format in FORMATS for suffix in format.weight_suffixes)
USUAL_NAMES = {format.name: format.usual_name for format in FORMATS if format.usual_name}

_DIFFUSERS_NAMES = {"safetensors": "diffusion_pytorch_model.safetensors", "torch": "diffusion_pytorch_model.bin"}
_MODEL_NAMES = (*USUAL_NAMES.values(), *_DIFFUSERS_NAMES.values())
QUANTIZERS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": None}
_ADAPTER_NAMES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "peft_model.safetensors",
    "lora_model_state.pdparams",
)
# The files to look for when a web server cannot list a folder.
_LIKELY_NAMES = (
    *(name + end for name in _MODEL_NAMES for end in ("", INDEX_SUFFIX)),
    *_ADAPTER_NAMES,
    *CONFIG_NAMES,
    *(f"{name}.json" for name in ("generation_config", "tokenizer", "tokenizer_config", "special_tokens_map", "vocab")),
    *("tokenizer.model", "merges.txt", "vocab.txt", "chat_template.jinja", "preprocessor_config.json"),
)
_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)")
_COMPANION = re.compile(r".*\.(json|txt|model|jinja|tiktoken|spm|bpe)|LICENSE.*|NOTICE.*")


def file_names(folder: AnyPath) -> list[str]:
    names = [name for name, is_folder in listing(folder).items() if not (is_folder or name.startswith("."))]
    if isinstance(folder, RemotePath) and not folder.store.lists_everything and not any(map(has_weights_suffix, names)):
        found = for_each(is_file, [folder / name for name in _LIKELY_NAMES])
        return sorted({*names, *itertools.compress(_LIKELY_NAMES, found)})
    return names


def _whole_name(name: str) -> str:
    """The name that a sharded checkpoint would have as one file."""
    shard = _SHARD.fullmatch(name)
    return shard["stem"] + shard["suffix"] if shard else name.removesuffix(INDEX_SUFFIX)


def has_weights_suffix(name: str) -> bool:
    return _whole_name(name).endswith(WEIGHT_SUFFIXES)


def weight_files(names: Sequence[str], where: object) -> list[str]:
    """Of a folder's files, those of its one checkpoint: a single file, or shards with or without an index."""
    groups: dict[str, list[str]] = {}
    for name in names:
        if has_weights_suffix(name):
            groups.setdefault(_whole_name(name), []).append(name)
    usual = next((name for name in (*_MODEL_NAMES, *_ADAPTER_NAMES) if name in groups), None)
    indexed = [whole for whole, files in groups.items() if whole + INDEX_SUFFIX in files]
    candidates = [usual] if usual else indexed or list(groups)
    if not candidates:
        raise SourceError(f"{where} holds no checkpoint. Its files: {some(names, 8) or 'none'}.")
    if len(candidates) > 1:
        raise SourceError(f"{where} holds several checkpoints: {some(candidates, 8)}. Name one of the files.")
    files = groups[candidates[0]]
    if candidates[0] in files and len(files) > 1:
        raise SourceError(f"{where} holds both {candidates[0]} and shards of it. Name the file or the index.")
    return files


def adapter_beside_model(names: Sequence[str]) -> str | None:
    return next((name for name in _ADAPTER_NAMES if name in names), None) if any(map(is_weights, names)) else None


def read_folder(folder: AnyPath) -> Checkpoint:
    names = file_names(folder)
    if not any(map(has_weights_suffix, names)):
        inner = [name for name, is_folder in listing(folder).items() if is_folder and not name.startswith(".")]
        if inner:  # such as the models of a diffusers pipeline
            raise SourceError(f"{folder} holds no checkpoint itself. Name one of its folders: {some(inner[::-1], 8)}.")
    files = weight_files(names, folder)
    index = next((name for name in files if name.endswith(INDEX_SUFFIX)), None)
    if index:
        return replace(read_index(folder / index), label=str(folder))
    if shard := _SHARD.fullmatch(files[0]):
        names = shard_names(_whole_name(files[0]), int(shard["count"]))
        if others := [name for name in files if name not in names]:
            raise SourceError(f"{folder} holds shards of two checkpoints, and no index: {some(others)}.")
        return _merged(read_shards(folder, names), folder, None)
    return with_companions(read_file(folder / files[0]), folder)


def read_index(path: AnyPath) -> Checkpoint:
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise SourceError(f"{path} is not a checkpoint's index: it has no 'weight_map' from keys to file names.")
    shards = read_shards(path.parent, list(dict.fromkeys(places.values())))
    for key, name in places.items():
        if key not in shards[name]:
            raise SourceError(f"{path} puts {key!r} in {name}, which lacks it. The index is from another save.")
    return _merged(shards, path.parent, path)


def check_shards(folder: AnyPath, names: Sequence[str]) -> None:
    for name in names:
        # By name only: the Hugging Face cache's files are links to another folder, and that is fine.
        if "\0" in name or any(p.anchor or ".." in p.parts for p in (PurePosixPath(name), PureWindowsPath(name))):
            raise SourceError(f"The index in {folder} names {name!r}, which is outside that folder.")
    if absent := [name for name, found in zip(names, for_each(is_file, (folder / n for n in names))) if not found]:
        raise SourceError(f"{folder} lacks the shard {some(absent)}. Download or copy the whole checkpoint.")


def read_shards(folder: AnyPath, names: Sequence[str]) -> dict[str, Checkpoint]:
    check_shards(folder, names)
    return dict(zip(names, for_each(read_file, (folder / name for name in names))))


def _merged(shards: dict[str, Checkpoint], folder: AnyPath, index: AnyPath | None) -> Checkpoint:
    entries: dict[str, Entry] = {}
    for name, shard in shards.items():
        if repeated := [key for key in shard if key in entries]:
            raise SourceError(f"{folder / name} repeats {some(repeated)} of another shard. They come from two saves.")
        entries.update(shard.entries)
    if len({shard.layout for shard in shards.values()} - {None}) > 1:
        raise SourceError(f"The shards in {folder} are in different layouts. They come from two saves.")
    first = shards[min(shards)]
    merged = first.with_entries(
        entries,
        skeleton={} if tree.is_flat(first.skeleton) else first.skeleton,
        label=str(index or folder),
        files=(*(folder / name for name in shards), *([index] if index else [])),
        checksums=tuple(check for shard in shards.values() for check in shard.checksums),
    )
    return with_companions(merged, folder)


def _with_config(checkpoint: Checkpoint, folder: AnyPath) -> Checkpoint:
    # Mistral ships both configs, and its consolidated weights go with params.json.
    is_consolidated = any(file.name.startswith("consolidated") for file in checkpoint.files)
    names = CONFIG_NAMES[::-1] if is_consolidated else CONFIG_NAMES
    name = next((name for name in names if is_file(folder / name)), None)
    checkpoint = replace(checkpoint, config=read_json(folder / name), config_name=name) if name else checkpoint
    return _with_quantizers_file(checkpoint, folder)


def _with_quantizers_file(checkpoint: Checkpoint, folder: AnyPath) -> Checkpoint:
    """AutoGPTQ's and AutoAWQ's older folders have their settings only in a file of their own."""
    for name, method in QUANTIZERS_FILES.items():
        is_needed = method and is_file(folder / name) and not quantization_settings(checkpoint)
        if is_needed and any(key.endswith("qweight") for key in checkpoint):
            return with_quantization(checkpoint, {"quant_method": method, **read_json(folder / name)})
    return checkpoint


def with_companions(checkpoint: Checkpoint, folder: AnyPath) -> Checkpoint:
    return _with_config(replace(checkpoint, folder=folder), folder)


def with_nearby_config(checkpoint: Checkpoint, folder: AnyPath) -> Checkpoint:
    with suppress(SourceError):  # a broken config beside a single file may belong to something else
        return _with_config(checkpoint, folder)
    return checkpoint


def of_same_checkpoint(name: str, names: Sequence[str]) -> list[str]:
    """The file itself, or an index with its shards."""
    return [
        own for own in names if own == name or (name.endswith(INDEX_SUFFIX) and _whole_name(own) == _whole_name(name))
    ]


def is_companion(name: str) -> bool:
    """Whether a file is a config, tokenizer or licence, which should travel with the weights."""
    return bool(_COMPANION.fullmatch(name)) and not name.endswith(INDEX_SUFFIX)


def is_weights(name: str) -> bool:
    """Whether a file is, or is part of, a checkpoint under one of the usual names."""
    return _whole_name(name) in _MODEL_NAMES


def usual_name(checkpoint: Checkpoint, format: str) -> str:
    """The file name that transformers, diffusers or PaddleNLP looks for in a folder."""
    is_diffusers = "_diffusers_version" in checkpoint.config and checkpoint.layout != "paddle"
    return (USUAL_NAMES | _DIFFUSERS_NAMES if is_diffusers else USUAL_NAMES)[format]


def shard_names(name: str, count: int) -> list[str]:
    stem, _, suffix = name.rpartition(".")
    return [f"{stem}-{number:05}-of-{count:05}.{suffix}" for number in range(1, count + 1)]
