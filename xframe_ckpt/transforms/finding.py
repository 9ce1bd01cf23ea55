"""Where each part is in a training checkpoint. Looks first, and refuses where two places are equally good."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from xframe_ckpt.base.errors import MismatchError
from xframe_ckpt.base.text import count, some
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.models.optimizers import saved as saved_optimizer
from xframe_ckpt.tensors.leaves import Unreadable
from xframe_ckpt.transforms import locate as locating
from xframe_ckpt.transforms.locate import Place, is_averaged
from xframe_ckpt.transforms.roles.names import WEIGHT

_DEEPEST_PART = 3
_LARGEST_VALUE_BYTES = 64 << 20


def _is_named(prefix: str, name: str) -> bool:
    """Whether a segment is the name, alone or as in "ema_state_dict"."""
    segments = re.split(r"[./]", prefix.lower())
    return any(
        re.sub(r"_(state(_dict)?|states|weights)$", "", segment) == name.lower() or segment == name.lower()
        for segment in segments
    )


def mentions(text: str, name: str) -> bool:
    """Whether `text` has all the words of `name`, as "opt_G/" has "G"."""
    return set(re.findall(r"[^\W_]+", name.lower())) <= set(re.findall(r"[^\W_]+", text.lower()))


def _own(
    source: Checkpoint, name: str, places: Sequence[Place], rivals: Collection[str], models: Collection[str]
) -> list[Place]:
    """Those with the part's name; failing that, those with no rival's, and no other model's in place of its own."""
    if named := [place for place in places if _is_named(place.prefix, name)]:
        return named
    places = [place for place in places if not any(_is_named(place.prefix, rival) for rival in rivals)]
    raw = [model for model in models if model != name and not is_averaged(model)]
    if not (owners := [model for model in raw if mentions(name, model)]):
        return places
    owned = [place for place in places if any(mentions(place.prefix, model) for model in owners)]
    stored = {key.partition("/")[0] for key in source if "/" in key and WEIGHT.search(key)}
    stored -= {place.prefix.partition("/")[0] for place in places}
    others = {*raw, *stored} - {*locating.MODEL_NAMES}
    return owned or [place for place in places if not any(mentions(place.prefix, model) for model in others)]


def _only(source: Checkpoint, name: str, places: Sequence[Place]) -> Place:
    if len(places) > 1:
        raise locating.ambiguity(source, repr(name), places, f"Choose with select={ {name: places[0].prefix} }.")
    return places[0]


def model_place(source: Checkpoint, name: str, target: Checkpoint, names: Collection[str]) -> Place | None:
    """A moving average is looked for only among the averages, and raw weights only among the raw."""
    scores = locating.scores(source, target)
    convincing = (place for place, score in scores.items() if locating.is_convincing(source, target, place, score))
    places = [place for place in convincing if is_averaged(place.prefix) == is_averaged(name)]
    peers = [other for other in names if is_averaged(other) == is_averaged(name) and other not in locating.MODEL_NAMES]
    found = locating.best({place: scores[place] for place in _own(source, name, places, peers, names)})
    usual = [place for place in found if any(_is_named(place.prefix, word) for word in locating.MODEL_NAMES)]
    return _only(source, name, usual if len(usual) == 1 and "/" in usual[0].prefix else found) if found else None


def named_container(source: Checkpoint, name: str) -> Place:
    """Where to try a part's rules when none of its keys is in the file as it is."""
    containers = [Place(prefix) for prefix in dict.fromkeys(key[: key.rfind("/") + 1] for key in source)]
    for word in (name, *(() if is_averaged(name) else locating.MODEL_NAMES)):
        if found := [p for p in containers if _is_named(p.prefix, word) and is_averaged(p.prefix) == is_averaged(name)]:
            return _only(source, name, found)
    return Place("")


def averaged_keys(source: Checkpoint) -> list[str]:
    return [key for key in source if is_averaged(key.rpartition("/")[0]) or is_averaged(key.partition(".")[0])]


def averaged_list(source: Checkpoint, name: str, prefix: str | None = None) -> tuple[str, list[str]] | None:
    """A bare list of averaged tensors: its prefix, and its keys in order."""
    lists = {
        tree.prefix_of(path): [item.key for item in node]
        for path, node in tree.walk(source.skeleton)
        if isinstance(node, list | tuple) and node and all(isinstance(item, tree.Slot) for item in node)
    }
    places = [
        Place(at) for at in lists if (is_averaged(at) if prefix is None else at.rstrip("/") == prefix.rstrip("/"))
    ]
    return (found := _only(source, name, places).prefix, lists[found]) if places else None


def aligned_list(
    source: Checkpoint, at: str, keys: Sequence[str], raw: Checkpoint, choices: Sequence[Sequence[str]]
) -> Checkpoint:
    """`raw` with the list's tensors in the place of the one choice of its keys whose count and shapes agree."""
    shapes = [source[key].shape for key in keys]
    fitting = {tuple(choice) for choice in choices if [raw[key].shape for key in choice] == shapes}
    if len(fitting) != 1:
        sizes = some(sorted({len(choice) for choice in choices}))
        raise MismatchError(
            f"{source.label} has a list of {count(len(keys), 'tensor')} under {at!r}, which lines up with "
            f"{'more than one' if fitting else 'none'} of the model's lists of all keys, parameters and trainable "
            f"parameters (of {sizes}). Freeze the same parameters as when it was saved."
        )
    new = {raw[key]: source[listed] for key, listed in zip(fitting.pop(), keys)}
    return raw.with_entries(
        {key: replace(entry, tensor=new.get(entry.tensor, entry.tensor)) for key, entry in raw.entries.items()}
    )


def state_place(
    source: Checkpoint,
    name: str,
    looks_right: Callable[[Mapping[Any, Any]], bool],
    rivals: Mapping[str, str | None],
    models: Collection[str],
    select: str | None,
) -> tuple[str, Any] | None:
    """The prefix and contents of an optimizer's, scheduler's or other object's state. Tensors are lazy.

    `rivals` are the other such parts, with their prefixes where those are known. It never takes theirs.
    """
    nodes = {
        tree.prefix_of(path): node
        for path, node in tree.walk(source.skeleton, most_depth=_DEEPEST_PART)
        if isinstance(node, Mapping)
    }
    if select is not None:
        places = [Place(at) for at in nodes if at.rstrip("/") == select.rstrip("/")]
    elif f"{name}/" in nodes:
        places = [Place(f"{name}/")]
    else:
        places = [Place(at) for at, node in nodes.items() if looks_right(node) and is_averaged(at) == is_averaged(name)]
        places = [
            place for place in places if not any(o != place and place.prefix.startswith(o.prefix) for o in places)
        ]
        own = _own(source, name, [place for place in places if place.prefix not in rivals.values()], rivals, models)
        places = [place for place in own if "LR_Scheduler" not in place.prefix] or own  # Paddle's second copy
    if not places:
        return None
    at = _only(source, name, places).prefix
    return at, tree.with_slots(nodes[at], source.__getitem__)


def leftovers(source: Checkpoint, used: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """What is at the top and under no `used` prefix: the values, and the names of the parts that no one asked for."""

    def value(key: str) -> Any:
        return source[key].numpy() if source[key].ndim else source[key].numpy().item()

    values, unused, tops = {}, [], {prefix.partition("/")[0] for prefix in used}
    weights_are_at_top = any("/" not in prefix for prefix in used)
    for name, node in tree.children(source.skeleton):
        if str(name) in tops or (isinstance(node, tree.Slot) and weights_are_at_top):
            continue
        if _is_a_part(source, node):
            unused.append(name)
        else:
            values[name] = tree.with_slots(node, value)
    return values, unused


def _is_a_part(source: Checkpoint, node: Any) -> bool:
    """Whether it is a model's or an optimizer's state, unreadable, or too large to read unasked."""
    tensors = {key: source[key] for key in tree.slot_keys(node)}
    if sum(tensor.nbytes for tensor in tensors.values()) >= _LARGEST_VALUE_BYTES:
        return True
    if any(isinstance(tensor, Unreadable) for tensor in tensors.values()):
        return True
    has_weights = any(tensor.ndim > 1 and WEIGHT.search(key) for key, tensor in tensors.items())
    nested = (each for _, each in tree.walk(node, most_depth=1) if isinstance(each, Mapping))
    is_average = isinstance(node, list | tuple) and any(is_averaged(key) for key in tensors)
    return has_weights or is_average or (bool(tensors) and any(map(saved_optimizer.looks_like_one, nested)))
