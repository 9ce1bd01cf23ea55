"""Fitting a saved moving average to its model, when it has no keys of its own or comes from another class."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from xframe_ckpt.base import Fix, MismatchError, count, some
from xframe_ckpt.checkpoint import Checkpoint, Entry
from xframe_ckpt.checkpoint.keys import container
from xframe_ckpt.models.loading import ModelLoad
from xframe_ckpt.tensors import LazyTensor, as_lazy
from xframe_ckpt.transforms.locating.names import meaning
from xframe_ckpt.transforms.locating.places import Location

_COUNT = "n_averaged"  # of torch's AveragedModel


def with_count(weights: Checkpoint, model: Checkpoint, name: str) -> Checkpoint:
    """A plain model has no use for the count. An AveragedModel whose count is 0 would overwrite the average."""
    if _COUNT in weights and _COUNT not in model:
        return weights.only(key for key in weights if key != _COUNT)
    if _COUNT in model and _COUNT not in weights and meaning(name).is_average:
        note = f"The checkpoint has no {_COUNT}, so it was set to 1. That matters to SWA, and not to an EMA."
        return weights.updated({_COUNT: Entry(as_lazy(np.array(1, "int64")))}).noting(note)
    return weights


def with_average(
    source: Checkpoint, location: Location, network: ModelLoad | None, order: str | None
) -> tuple[Checkpoint, list[str]]:
    """`source` with the average in the place of its network's weights, and notes."""
    if not location.average:
        return source, []
    raw = {
        key: tensor
        for key, tensor in source.items()
        if key.startswith(location.prefix) and container(key) == container(location.prefix)
    }
    first = {tensor: key for key, tensor in reversed(raw.items())}
    distinct = [key for key, tensor in raw.items() if first[tensor] == key]
    replaces = location.replaces or _line_up(source, location, raw, distinct, network, order)
    new = {raw[key]: source[other] for key, other in replaces.items() if key in raw}
    entries = {key: replace(source.entries[key], tensor=new[tensor]) for key, tensor in raw.items() if tensor in new}
    note = f"The average has {len(new)} of {count(len(distinct), 'tensor')}. The rest are its network's."
    return source.updated(entries), [note] * (len(new) < len(distinct))


def _line_up(
    source: Checkpoint,
    location: Location,
    raw: Mapping[str, LazyTensor],
    distinct: list[str],
    load: ModelLoad | None,
    order: str | None,
) -> dict[str, str]:
    """A plain list may hold all the keys, the parameters or the trainable ones. Just one of these must fit."""
    if load is None:
        raise MismatchError(
            f"The list under {location.average!r} is a moving average with no keys. Restore its network too, "
            "so that its tensors can be matched to that network's keys."
        )
    live = load.live
    keys = {
        node: key for key, own in live.parameters.items() if own in load.values for node in load.values[own].nodes()
    }
    trainable = {node: live.is_trainable(key) for node, key in keys.items()}
    parameters = [key for key in distinct if trainable.get(raw[key]) is not None]
    choices = [list(raw), distinct, parameters, [key for key in parameters if trainable[raw[key]]]]
    places = {node: at for at, node in enumerate(keys)}
    as_in_model = [sorted(choice, key=lambda key: places.get(raw[key], len(places))) for choice in choices]
    # Keys that were sorted no longer tell the order of the parameters.
    orders = {"file": choices, "model": as_in_model if order or list(raw) == sorted(raw) else []}
    shapes = [source[key].shape for key in location.listed]
    by_order = {
        name: {tuple(choice) for choice in orders[name] if [raw[key].shape for key in choice] == shapes}
        for name in ([order] if order else orders)
    }
    fitting = set().union(*by_order.values())
    if len(fitting) > 1 and all(len(each) == 1 for each in by_order.values()):
        raise MismatchError(
            f"The list under {location.average!r} fits both in the order of the file's keys and in the model's.",
            *(Fix(f"take the {name}'s order", {"optimizer_order": name}) for name in orders),
        )
    if len(fitting) != 1:
        raise MismatchError(
            f"{source.label} has a list of {count(len(shapes), 'tensor')} under {location.average!r}, which "
            f"lines up with {'more than one' if fitting else 'none'} of the model's lists of all keys, parameters and "
            f"trainable parameters (whose lengths are {some(sorted(set(map(len, choices))))}). "
            "Freeze the same parameters as when it was saved."
        )
    return dict(zip(fitting.pop(), location.listed))
