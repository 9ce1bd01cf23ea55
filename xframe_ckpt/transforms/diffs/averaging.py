"""The weighted mean of several checkpoints of one model."""

from collections.abc import Sequence
from dataclasses import replace

from xframe_ckpt.base import MismatchError, some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.tensors import LAZY, LazyTensor, dtypes, measures, sums
from xframe_ckpt.transforms.diffs import additive, chain, config_changes, quantized_bases, tied
from xframe_ckpt.transforms.library_keys import as_loaded, with_keys_like


def average(sources: Sequence[Checkpoint], weights: Sequence[float]) -> Checkpoint:
    """It has the first source's keys, dtypes, layout and config."""
    first = chain.model_part(quantized_bases.plain(sources[0], "averaged"))
    models = [first, *(_like(quantized_bases.plain(source, "averaged"), first) for source in sources[1:])]
    entries, unequal = {}, []
    for key, entry in first.entries.items():
        tensors = [_tensor(model, key, first) for model in models]
        if dtypes.kind(entry.tensor.dtype) not in ("float", "complex"):
            unequal += [key] * any(measures.gap(entry.tensor, tensor, 0).values > 0 for tensor in tensors[1:])
        elif len(set(tensors)) > 1:
            terms = [sums.times(tensor, weight) for tensor, weight in zip(tensors, weights) if weight]
            total = sums.widened(terms[0])
            for term in terms[1:]:
                total = LAZY.add(total, term)
            entries[key] = entry.after("averaged", sums.rounded(sums.over(total, sum(weights)), entry.tensor.dtype))
    for model in models[1:]:
        extra = [key for key in model if key not in first and not _is_dispensable(model, key, first)]
        aliases = {key for _, key in tied.aliases(first, model)} if extra else set()
        if extra := [key for key in extra if key not in aliases]:
            raise _error(extra, model, first)
    notes = [f"Kept the first source's {some(unequal, 3)}: integers are not averaged."] * bool(unequal)
    notes += config_changes.check_alike(models)
    files = tuple(file for source in sources for file in source.files)
    label = f"the average of {some([source.label for source in sources], 3)}"
    return first.updated(entries, label=label, files=files, checksums=()).noting(*notes)


def _like(source: Checkpoint, first: Checkpoint) -> Checkpoint:
    model = chain.part_like(with_keys_like(source, first, first), first)
    model = replace(model, layout=chain.layout_of(model, first))
    known = replace(first, layout=chain.layout_of(first, model))
    additive.check_layout(known, model, trust_memory=False)
    additive.check_layout(model, known, trust_memory=False)
    model = chain.oriented_like(chain.aligned(model, known), known)
    return model if source.libraries else as_loaded(model, first)


def _tensor(model: Checkpoint, key: str, first: Checkpoint) -> LazyTensor:
    own = first[key]
    if key in model:
        tensor = model[key]
    elif dtypes.kind(own.dtype) in ("integer", "bool"):
        return own
    elif (stand_in := _from_tie(first, key, model)) is not None:
        tensor = stand_in
    else:
        raise _error([key], first, model)
    if tensor.shape != own.shape or dtypes.kind(tensor.dtype) != dtypes.kind(own.dtype):
        raise MismatchError(
            f"{key!r} is {own.dtype} {list(own.shape)} in {first.label}, but {tensor.dtype} {list(tensor.shape)} in "
            f"{model.label}, so they cannot be averaged.",
            keys=[key],
        )
    return tensor


def _from_tie(model: Checkpoint, key: str, other: Checkpoint) -> LazyTensor | None:
    """What `other` has for `key`, by way of a key that `model` ties to it. A file often holds only one of the two."""
    entry = model.entries[key]
    keys = (k for k, own in model.entries.items() if own.tensor == entry.tensor or (own.tie and own.tie == entry.tie))
    found = (tied.follower(entry.tensor, model[k], other[k]) for k in keys if k in other)
    return next(filter(None, found), None)


def _is_dispensable(model: Checkpoint, key: str, first: Checkpoint) -> bool:
    return dtypes.kind(model[key].dtype) in ("integer", "bool") or _from_tie(model, key, first) is not None


def _error(keys: list[str], holder: Checkpoint, other: Checkpoint) -> MismatchError:
    return MismatchError(
        f"{holder.label} has {some(keys, 3)}, which {other.label} lacks. Are they checkpoints of one model? "
        "If they are, but of different libraries, convert one with a recipe first.",
        keys=keys,
    )
