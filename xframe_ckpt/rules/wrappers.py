"""Renaming keys for a model that is wrapped otherwise than the saved one was, as by DataParallel or torch.compile."""

from collections import Counter
from collections.abc import Collection

from xframe_ckpt.checkpoint import EXTRA_STATE, Checkpoint, parent, unwrapped
from xframe_ckpt.rules.table import Edit, Table


def names_in_model(keys: Collection[str], model_keys: Collection[str]) -> dict[str, str]:
    """New names for the keys that are wrapped otherwise than the model's.

    Goes by layers, not whole keys, because a change of layout may yet rename the last segments.
    """
    layers: dict[str, set[str]] = {}
    for prefix in {parent(key) for key in model_keys}:
        while True:
            layers.setdefault(unwrapped(prefix), set()).add(prefix)
            if not prefix:
                break
            prefix = parent(prefix[:-1])
    names = {}
    for key in keys:
        bare = unwrapped(key)
        prefix = parent(bare)
        while prefix and prefix not in layers:
            prefix = parent(prefix[:-1])
        # The longest is the layer itself, and the others are its wrappers.
        options = [start + bare[len(prefix) :] for start in sorted(layers.get(prefix, ()), key=len, reverse=True)]
        fitting = [option for option in options if option in model_keys]
        if key not in model_keys and len(fitting) < 2 and (fitting or prefix or "." not in bare):
            names[key] = (fitting or options or [key])[0]
    taken = Counter(names.get(key, key) for key in keys)
    return {key: name for key, name in names.items() if name != key and taken[name] == 1}


def wrapped_like(checkpoint: Checkpoint, model_keys: Collection[str]) -> Checkpoint:
    table = Table(checkpoint)
    names = names_in_model([key for key in checkpoint if f"{EXTRA_STATE}/" not in key], model_keys)
    table.apply(Edit((old,), ((new, table.entries[old]),)) for old, new in names.items())
    return table.checkpoint()
