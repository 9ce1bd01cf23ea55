"""transformers renames keys when it saves, so a model's folder and its state dict may have different ones.

Taken as they are, the tensors that only have another name would count as new.
"""

import math
from dataclasses import replace

from xframe_ckpt.base import DiffError, Fix, some
from xframe_ckpt.checkpoint import Checkpoint, unwrapped
from xframe_ckpt.rules import wrappers
from xframe_ckpt.transforms.layouts.conversion import convert_layout
from xframe_ckpt.transforms.library_keys import as_loaded, as_saved
from xframe_ckpt.transforms.locating.models import Wanted, locate
from xframe_ckpt.transforms.roles.classes import model_class
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.target import Target


def with_keys_of(source: Checkpoint, base: Checkpoint) -> Checkpoint:
    """`source` with the base's keys, if the model's library says that they name the same tensors."""
    if base.libraries or not (base.config or source.config) or source.keys() <= base.keys():
        return source  # a live base has taken the source's keys already
    if base.config and source.keys().isdisjoint(base) and (start := locate(source, Wanted.like(base)).model_prefix):
        source = source.with_entries({start + key: e for key, e in source.entries.items()}, skeleton={}, libraries={})
    own = with_wrappers_of(source, base)
    source = own if base.config else source
    new, absent = _lacking(own, base), _lacking(base, own)
    if not (new and absent):
        return source
    if (model := _model(base, own)) is None:
        _check_not_renamed(own, base, new, absent)
        return source
    if any(key in model for key in new):
        renamed = as_saved(replace(_in_layout_of(own, model), libraries=model.libraries), base)
        _check_whole(renamed, own, base, model)
    elif any(key in model for key in absent):
        renamed = as_loaded(own, model)
    else:
        return source
    return renamed if len(_lacking(renamed, base)) < len(new) else source


def with_wrappers_of(source: Checkpoint, base: Checkpoint) -> Checkpoint:
    """If the base has no prefix such as "module.", even the keys that it lacks lose theirs."""
    is_bare = all(key == unwrapped(key) for key in base)
    return wrappers.wrapped_like(source, set(map(unwrapped, source)) if is_bare else base)


def _lacking(holder: Checkpoint, other: Checkpoint) -> list[str]:
    return [key for key in holder if key not in other]


def _model(base: Checkpoint, source: Checkpoint) -> Checkpoint | None:
    if source.libraries:
        return source
    found = model_class(replace(base if base.config else source, layout="torch"))
    return found.model if found else None


def _in_layout_of(source: Checkpoint, model: Checkpoint) -> Checkpoint:
    """The library joins and cuts tensors along the axes that its own files have."""
    if source.layout in (None, model.layout):
        return source
    return convert_layout(infer_roles(source, model), Target(model.layout, model))


def _check_whole(renamed: Checkpoint, source: Checkpoint, base: Checkpoint, model: Checkpoint) -> None:
    """The library may have joined only some of the tensors that its files hold as one."""
    made = (key for key in renamed if key in base and key not in source)
    short = [key for key in made if math.prod(renamed[key].shape) < math.prod(base[key].shape)]
    if short and (missing := _lacking(model, source)):
        raise DiffError(
            f"{source.label} has only part of {some(short, 3)}, which {base.label} holds as one tensor. It lacks "
            f"{some(missing, 3)}. Give the live model as the base."
        )


def _check_not_renamed(source: Checkpoint, base: Checkpoint, new: list[str], absent: list[str]) -> None:
    """With no class to ask, as many values under other keys are taken for a renaming."""
    sizes = {sum(math.prod(side[key].shape) for key in keys) for side, keys in ((source, new), (base, absent))}
    if "model_type" in base.config and len(sizes) == 1:
        raise DiffError(
            f"{source.label} has {some(new, 3)} where {base.label} has {some(absent, 3)}. These may be the same "
            "tensors, since transformers renames keys when it saves a model. Install torch and transformers, which "
            "can tell.",
            Fix("rename the keys first", call="convert"),
            keys=new,
        )
