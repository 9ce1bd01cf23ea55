"""Which of the base's tensors are tied, and whether they still are in the adapted model.

A file may show a tie only by having no head. So ties come from the live model, its installed class, or our table.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from xframe_ckpt.base import DiffError, Fix
from xframe_ckpt.checkpoint import IN_OUT, OUT_IN, Change, Checkpoint, Entry
from xframe_ckpt.checkpoint.library import ModelClass
from xframe_ckpt.tensors import LAZY, measures
from xframe_ckpt.transforms import library_keys
from xframe_ckpt.transforms.diffs.lora.edits import Edit
from xframe_ckpt.transforms.diffs.lora.keys import Finder
from xframe_ckpt.transforms.diffs.lora.settings import USE_ITS_LIBRARY
from xframe_ckpt.transforms.diffs.tied import keys_by_tensor
from xframe_ckpt.transforms.lazy_ops import transposed
from xframe_ckpt.transforms.roles import families

_FLAG = "tie_word_embeddings"
_USE_LIVE = "Give the live model as the base."


@dataclass(frozen=True)
class Ties:
    groups: list[list[str]]  # those that the adapter touches. Each starts with its embedding, if it has one.
    aliases: dict[str, Entry]  # the members that the base leaves out
    is_complete: bool  # they come from a model or its class. Our table knows only the output head's tie.

    @classmethod
    def of(cls, finder: Finder, found: ModelClass | None) -> "Ties":
        base, adapter = finder.base, finder.adapter
        named = {finder.key(name) for name in adapter.names}
        groups, known = _shared(base), dict(base.entries)
        is_complete = bool(base.libraries)
        if found and not is_complete and base.config.get("architectures"):
            model = library_keys.as_saved(found.model, base)
            groups = [[finder.key(key) for key in keys] for keys in _shared(model)] + groups
            known = {finder.key(key): entry for key, entry in model.entries.items()} | known
            has_head = any(known[key].is_linear for keys in groups for key in keys)
            is_complete = has_head or "LM" not in str(adapter.settings.config.get("task_type"))
        if not is_complete and (output := families.output_head(base)):
            head = next((key for key in (*base, *named) if output.is_head(key)), output.key)
            if output.is_tied or _says_tied(base.config) or (head not in base and head in named):
                groups.append([output.embedding, head])
                known.setdefault(head, replace(base.entries[output.embedding], axes=OUT_IN))
        if adapter.settings.new_head and not base.libraries:  # the adapted model had no output head
            groups = [[key for key in keys if key in named or not known[key].is_linear] for keys in groups]
        joined = [keys for keys in _joined(groups) if len(keys) > 1 and any(key in base for key in keys)]
        aliases: dict[str, Entry] = {}
        for keys in joined:
            keys.sort(key=lambda key: known[key].is_linear)
            stored = next(base.entries[key] for key in keys if key in base)
            aliases |= {k: stored.but(axes=known[k].axes, evidence=known[k].evidence) for k in keys if k not in base}
        touched = (_still_alike(keys, base) for keys in joined if not named.isdisjoint(keys))
        return cls([keys for keys in touched if len(keys) > 1], aliases, is_complete)


def _says_tied(config: Mapping[str, Any]) -> bool:
    text = config.get("text_config")
    return bool(config.get(_FLAG) or (isinstance(text, Mapping) and text.get(_FLAG)))


def _still_alike(keys: list[str], base: Checkpoint) -> list[str]:
    """transformers 5 does not tie what a file holds with different values, such as Flan-T5's head."""
    first, *others = (key for key in keys if key in base)
    comparable = (
        key for key in others if base[key].shape == base[first].shape and not _is_transposed(key, first, base)
    )
    apart = {key for key in comparable if not measures.same_bits(base[first], LAZY.cast(base[key], base[first].dtype))}
    return [key for key in keys if key not in apart]


def _shared(checkpoint: Checkpoint) -> list[list[str]]:
    """Keys that are one tensor, or that a file's record calls tied and that still have the same values."""
    tensors = keys_by_tensor(checkpoint)
    labels: dict[str, list[str]] = {}
    for key, entry in checkpoint.entries.items():
        if entry.tie:
            labels.setdefault(entry.tie, []).append(key)
    for first, *others in labels.values():
        tensors[checkpoint[first]] += [key for key in others if measures.same_bits(checkpoint[first], checkpoint[key])]
    return [keys for keys in tensors.values() if len(keys) > 1]


def _joined(groups: Iterable[list[str]]) -> list[list[str]]:
    homes: dict[str, list[str]] = {}
    for keys in groups:
        union = list(dict.fromkeys([*(other for key in keys for other in homes.get(key, ())), *keys]))
        homes |= dict.fromkeys(union, union)
    return list({id(keys): keys for keys in homes.values()}.values())


def edits_through_tie(keys: list[str], edits: Mapping[str, Edit], finder: Finder) -> dict[str, Edit]:
    """The edit of each key of a tie. In the adapted model, a change to one may reach the others."""
    base, own = finder.base, {key: edits.get(key, Edit()) for key in keys}
    leader = next((key for key in keys if own[key].value and not own[key].is_copy), None)
    for key in keys:
        if leader and (value := own[leader].value) and not own[key].value:
            own[key] = replace(own[key], value=transposed(value) if _is_transposed(key, leader, base) else value)
    # If tokens were added before a copy was made, the others have the rows that it started with.
    shape = next((base[key].shape for key in keys if key in base), None)
    originals = (tensor for name, tensor in finder.adapter.originals.items() if finder.key(name) in keys)
    if original := next((tensor for tensor in originals if tensor.shape != shape), None):
        own |= {key: replace(edit, value=original) for key, edit in own.items() if not edit.value}
    # peft gives the head the embedding's trained rows, unless it has its own.
    for key in keys[1:] if (rows := own[keys[0]].rows) else ():
        if own[key].update or own[key].is_copy or not (own[key].rows or base.config):
            raise DiffError(f"Cannot tell whether the trained rows of {keys[0]!r} reach {key!r}. {USE_ITS_LIBRARY}")
        own[key] = replace(own[key], rows=own[key].rows or rows)
    return own


def _is_transposed(key: str, other: str, base: Checkpoint) -> bool:
    return sum(name in base and base.entries[name].axes == IN_OUT for name in (key, other)) == 1


def is_still_tied(own: Mapping[str, Edit], entries: Mapping[str, Entry]) -> bool:
    """Whether the members of a tie are still alike after their edits."""
    first, *others = own
    if any(entries[key].axes == IN_OUT for key in own):  # a head in Paddle's layout, whose libraries train no copies
        return not any(edit.update or edit.is_copy or edit.rows for edit in own.values())
    return all(own[first].is_like(own[key], first, entries[first].tensor) for key in others)


def check_known(base: Checkpoint, ties: Ties, edits: Mapping[str, Edit]) -> None:
    """Refuses to change the embedding of an unknown language model whose file has no head, since the two are tied."""
    size, names = base.config.get("vocab_size"), str(base.config.get("architectures"))
    if ties.is_complete or ties.aliases or not base.config.get(_FLAG, "LM" in names or "Generation" in names):
        return
    tables = [key for key, tensor in base.items() if tensor.ndim == 2 and size in tensor.shape]
    edit = edits.get(tables[0]) if len(tables) == 1 else None
    if edit and (edit.update or edit.is_copy):
        raise DiffError(
            f"The adapter changes {tables[0]!r}, which seems tied to an output head that the file leaves out. "
            f"{_USE_LIVE}"
        )


def untied_config(base: Checkpoint, ties: Ties, found: ModelClass | None) -> Mapping[str, Any]:
    """The flag may mean more than the tie: to some models it also says whether to scale the decoder's output."""
    if not base.config:
        return {}
    if found and found.when_untied is None:
        raise DiffError(
            f"{base.label} computes something else without {_FLAG}, so it cannot be untied. Keep the adapter unmerged."
        )
    size = base.config.get("vocab_size")
    has_bias = any(key.endswith("bias") and tensor.shape == (size,) for key, tensor in base.items())
    if not ties.is_complete and (has_bias or base.config.get("is_encoder_decoder")):
        raise DiffError(
            f"{base.label} may tie more than its head, and only its class can tell. Install torch and transformers, "
            "and name the class under 'architectures' in its config."
        )
    return {**_without_flag(base.config), **(found.when_untied or {} if found else {}), _FLAG: False}


def _without_flag(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_flag(value) if isinstance(value, Mapping) else False if name == _FLAG else value
        for name, value in config.items()
    }


def check_ties(checkpoint: Checkpoint, model: Checkpoint) -> None:
    """A tensor that a LoRA changed must not also fill one that only the model ties to it."""
    merged = [key for key, entry in checkpoint.entries.items() if Change.LORA_MERGED in entry.changes and key in model]
    unfilled = {tensor: key for key, tensor in model.items() if key not in checkpoint} if merged else {}
    for key in merged:
        if partner := unfilled.get(model[key]):
            raise tie_error(checkpoint.label, [key, partner], ())


def tie_error(label: str, keys: list[str], changed: Collection[str]) -> DiffError:
    key = next((key for key in keys if key in changed), keys[0])
    others = [other for other in keys if other != key]
    partner = next((other for other in reversed(others) if other not in changed), others[0])
    return DiffError(
        f"{label} changes {key!r}, which is tied to {partner!r}. They differ in the adapted model, so one tensor "
        "cannot hold both.",
        Fix("make them two tensors, for a model that is built untied", {"untie": True}, "apply_diff"),
        keys=[key, partner],
    )
