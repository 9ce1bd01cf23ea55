"""Finding a moving average of a network's weights: under the same keys, under keys without dots, or as a bare list."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from xframe_ckpt.base import Fix, MismatchError, some
from xframe_ckpt.checkpoint import Checkpoint, parent, tree, unwrapped
from xframe_ckpt.checkpoint.keys import container
from xframe_ckpt.transforms.locating.names import ambiguous, belonging, is_exactly, meaning, named
from xframe_ckpt.transforms.locating.places import Location, Place, best


def locate_average(
    source: Checkpoint,
    name: str,
    select: str | None,
    own_keys: Collection[str],
    found: Mapping[str, Place],
    networks: Mapping[str, Location],
    taken: Iterable[Location],
    other_parts: Collection[str],
) -> Location:
    """`found` are the places with its keys, and `networks` the parts that it could be the average of."""
    raw = best(found, [prefix for prefix in found if not meaning(prefix).is_average])
    if owner := _owner(name, raw, found, networks):
        owner = replace(owner, notes=(), network=owner.prefix)
    network = owner.prefix if owner else None
    options = {p: replace(found[p].location, network=network) for p in found if meaning(p).is_average}
    options = {p: options[p] for p in options if p in best(found, options) or is_exactly(p, name)}
    keyless = {**_lists(source, owner), **(_without_dots(source, owner) if owner else {})}
    if select is not None:
        prefix = source.with_separator(select)
        return _with_owner(keyless[prefix], owner) if prefix in keyless else Location(prefix, network=network)
    options = options or {prefix: location for prefix, location in keyless.items() if meaning(prefix).is_average}
    owners = {meaning(owner.prefix).words} if owner else set()
    other_networks = (
        {meaning(prefix).words for prefix in raw} - owners if owner or (len(raw) > 1 and meaning(name).words) else set()
    )
    chosen, is_sure = belonging(options, name, owners, other_networks, other_parts)
    if len(chosen) == 1 and is_sure and not any(chosen[0] == (other.average or other.prefix) for other in taken):
        return _with_owner(options[chosen[0]], owner)
    if chosen:
        raise ambiguous(source, repr(name), chosen, " That may be another network's average." * (len(chosen) == 1))
    _check_no_average(source, owner, own_keys, options)
    return _raw_instead(source, name, owner, [p for p in raw if not any(p == other.prefix for other in taken)])


def _owner(
    name: str, raw: Sequence[str], found: Mapping[str, Place], networks: Mapping[str, Location]
) -> Location | None:
    """The location of the network that `name` is the average of."""
    words = meaning(name).words
    by_part, in_file = (
        [networks[part] for part in named(networks, words)],
        [found[p].location for p in named(raw, words)],
    )
    by_name = (by_part, in_file) if words else (by_part, list(networks.values()), in_file)
    only = [found[prefix].location for prefix in raw] or list(networks.values())
    return next((each[0] for each in (*by_name, only) if len(each) == 1), None)


def _with_owner(location: Location, owner: Location | None) -> Location:
    if location.average and owner is None:
        raise MismatchError(
            f"The averaged weights under {location.average!r} are a list without keys. Restore the model that they "
            "average in the same call, so that they can be matched to its parameters."
        )
    return location


def _lists(source: Checkpoint, owner: Location | None) -> dict[str, Location]:
    return {
        (prefix := tree.prefix_of(path)): replace(
            owner or Location(), average=prefix, listed=tuple(item.key for item in node)
        )
        for path, node in tree.walk(source.skeleton)
        if isinstance(node, list | tuple) and node and all(isinstance(item, tree.Slot) for item in node)
    }


def _without_dots(source: Checkpoint, owner: Location) -> dict[str, Location]:
    """A buffer's name may have no dot, so Stable Diffusion's LitEma keeps "block.0.weight" as "block0weight"."""
    own, found = [key for key in source if key.startswith(owner.prefix)], {}
    for prefix in dict.fromkeys(parent(key) for key in source if meaning(parent(key)).is_average):
        # The averaged module may be the network, or any of its parents.
        for start in (at + 1 for at, char in enumerate("." + owner.prefix, -1) if char in "./"):
            replaces = {key: flat for key in own if (flat := prefix + key[start:].replace(".", "")) in source}
            if replaces and len(set(replaces.values())) == len(replaces):
                found[prefix] = replace(owner, average=prefix, replaces=replaces)
    return found


def _check_no_average(
    source: Checkpoint, owner: Location | None, own_keys: Collection[str], fitting: Iterable[str]
) -> None:
    own, inside = {unwrapped(key) for key in own_keys}, owner.prefix if owner else ""
    others = (key for key in source if not (key.startswith(inside) and unwrapped(key[len(inside) :]) in own))
    starts = dict.fromkeys(re.split(r"(?<=\.)", key)[0] for key in others)
    starts = dict.fromkeys(container(p) if meaning(container(p)).is_average else p for p in starts)
    # A lone "avg_loss" or an optimizer's "exp_avg" is no average of weights.
    if averaged := [p for p in starts if meaning(p).is_average and (p not in source or "weight" in p)]:
        raise MismatchError(
            f"{source.label} has averaged weights under {some(averaged, 3)}, but they belong to another model or have "
            "other keys than this one.",
            Fix("rename their keys", {"rules": ...}),
            *([Fix("start the average from the trained weights", {"select": owner.prefix})] if owner else []),
            *(Fix(f"take {prefix!r} anyway", {"select": prefix}) for prefix in fitting),
        )


def _raw_instead(source: Checkpoint, name: str, owner: Location | None, untaken: Sequence[str]) -> Location:
    """An average may start from its network's weights, but only if nothing else in the file could be it."""
    others = [prefix for prefix in untaken if not owner or prefix != owner.prefix]
    if owner is None and not others:
        raise MismatchError(
            f"Cannot tell which weights in {source.label} belong to this average.",
            Fix("give the prefix of their keys", {"select": ...}),
        )
    if owner is None or others:
        raise ambiguous(
            source, repr(name), [*others, *([owner.prefix] if owner else [])], " None of these is named as an average."
        )
    return replace(
        owner,
        notes=(f"The checkpoint has no averaged weights, so the average starts from the trained weights {owner}.",),
    )
