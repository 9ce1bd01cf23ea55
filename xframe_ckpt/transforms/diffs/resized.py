"""Bringing a model's config up to date, after a diff or an adapter has added tokens or a head."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xframe_ckpt.checkpoint import IN_OUT, Checkpoint
from xframe_ckpt.tensors import LAZY
from xframe_ckpt.tensors.shards import zero_extended
from xframe_ckpt.transforms.roles import families, table

_LABELS = re.compile(r"(score|classifier|classification_head|qa_outputs)(\.out_proj)?\.weight")
_LOGITS_BIAS = "final_logits_bias"
_TASK = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)\Z")


def with_config_updated(base: Checkpoint, result: Checkpoint, new_head: str | None = None) -> Checkpoint:
    """`result` with the vocabulary and the labels that its tensors have. `new_head` ends the name of its class."""
    if not result.config:
        return result
    heads = (
        key for key in filter(_LABELS.fullmatch, result) if key not in base or result[key].shape != base[key].shape
    )
    if head := next(heads, None):
        result = _with_labels(result, head, new_head)
    if not (sizes := _vocabulary_sizes(base, result)):
        return result
    old, new = sizes
    if not new_head and (behind := left_behind(base, result)):
        return result.noting(
            f"The vocabulary now has {new} tokens, but {behind!r} still has {old}, so no vocab_size fits the whole "
            "model. Resize that tensor too."
        )
    note = f"Changed vocab_size from {old} to {new}. Use the tokenizer that has the added tokens."
    return replace(result, config=_with_vocabulary(result.config, old, new)).noting(note)


def with_logits_bias_resized(base: Checkpoint, result: Checkpoint) -> Checkpoint:
    """BART and its relatives have a buffer that transformers resizes with the vocabulary, and peft does not save."""
    entry = result.entries.get(_LOGITS_BIAS)
    if not (entry and (sizes := _vocabulary_sizes(base, result)) and entry.shape == (1, sizes[0])):
        return result
    tensor = zero_extended(LAZY.take(entry.tensor, range(min(sizes)), 1), 1, sizes[1])
    return result.updated({_LOGITS_BIAS: entry.after("resized with the vocabulary", tensor)})


def left_behind(base: Checkpoint, result: Checkpoint) -> str | None:
    """The embedding or the output head, if only the other has the new number of tokens."""
    if not ((sizes := _vocabulary_sizes(base, result)) and (output := families.output_head(result))):
        return None
    pair = (key for key in result if key == output.embedding or output.is_head(key))
    return next((key for key in pair if sizes[1] not in result[key].shape), None)


def _vocabulary_sizes(base: Checkpoint, result: Checkpoint) -> tuple[int, int] | None:
    """Before and after, if the size has changed."""
    stated = [section.get("vocab_size") for section in table.sections(base.config)]
    resized = {
        (old, new)
        for key, tensor in result.items()
        if key in base and not _LABELS.fullmatch(key)
        for old, new in zip(base[key].shape, tensor.shape)
        if old != new and old in stated
    }
    return resized.pop() if len(resized) == 1 else None


def _with_vocabulary(config: Mapping[str, Any], old: int, new: int) -> dict[str, Any]:
    inner = {name: _with_vocabulary(part, old, new) for name, part in config.items() if isinstance(part, Mapping)}
    return {**config, **inner, **({"vocab_size": new} if config.get("vocab_size") == old else {})}


def _with_labels(result: Checkpoint, head: str, new_head: str | None) -> Checkpoint:
    config, axes = dict(result.config), result.entries[head].axes
    labels = result[head].shape[-1 if axes == IN_OUT or (axes is None and result.layout == "paddle") else 0]
    if new_head and isinstance(config.get("architectures"), list):
        config["architectures"] = [_TASK.sub(new_head, str(name)) for name in config["architectures"]]
    if labels != (len(config.get("id2label") or ()) or config.get("num_labels", 2)):
        config["id2label"] = {str(n): f"LABEL_{n}" for n in range(labels)}
        config["label2id"] = {f"LABEL_{n}": n for n in range(labels)}
        config |= {"num_labels": labels} if "num_labels" in config else {}
    if config == result.config:
        return result
    return replace(result, config=config).noting(f"Changed the config for {head!r}, which has {labels} labels.")
