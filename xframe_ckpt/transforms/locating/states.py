"""Finding the state of an optimizer, a scheduler or any other object with a state dict."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.checkpoint.keys import container
from xframe_ckpt.tensors import Shape
from xframe_ckpt.transforms.locating.names import ambiguous, belonging, meaning
from xframe_ckpt.transforms.locating.places import weight_containers

_DEEPEST_PART = 3


def locate_state(
    source: Checkpoint,
    name: str,
    looks_right: Callable[[Mapping[Any, Any]], bool],
    *,
    select: str | None,
    owners: Collection[str],
    networks: Collection[str],
    rivals: Mapping[str, str | None],
) -> tuple[str, Any] | None:
    """The state's prefix, and its contents with lazy tensors. None if the checkpoint does not have it.

    `owners` are the prefixes of the parts that it works on, such as an optimizer's models, and `networks` those of
    all the models. `rivals` are the other such parts, each with its prefix if that is known yet.
    """
    places = {tree.prefix_of(path): node for path, node in tree.walk(source.skeleton, most_depth=_DEEPEST_PART)}
    nodes = {prefix: node for prefix, node in places.items() if isinstance(node, Mapping)}
    if select is not None:
        found = [prefix for prefix in nodes if prefix.rstrip("/") == select.rstrip("/")]
    elif f"{name}/" in nodes and (source.origin.has_record or not looks_right(nodes[f"{name}/"])):
        found = [f"{name}/"]
    else:
        found = [
            p for p, node in nodes.items() if looks_right(node) and meaning(p).is_average == meaning(name).is_average
        ]
        found = [p for p in found if not any(other != p and p.startswith(other) for other in found)]
        found = [p for p in found if not any(taken and p.startswith(taken) for taken in rivals.values())]
        own = {meaning(prefix).words for prefix in owners}
        other_networks = {meaning(prefix).words for prefix in _other_networks(source, name, owners, networks)} - own
        found, is_sure = belonging(found, name, own, other_networks if own or meaning(name).words else (), rivals)
        found = [prefix for prefix in found if "LR_Scheduler" not in prefix] or found  # Paddle's optimizer has a copy
        # Lightning keeps optimizers and schedulers in two lists. If their lengths differ, an index does not show which
        # belong together.
        holders = (places.get(container(prefix[:-1])) for prefix in (*found, *owners))
        lengths = {len(holder) for holder in holders if isinstance(holder, list)}
        if len(found) > 1 or (found and not (is_sure and len(lengths) < 2)):
            raise ambiguous(source, repr(name), found, " That may be another network's." * (len(found) == 1))
    return (found[0], tree.with_slots(nodes[found[0]], source.__getitem__)) if found else None


def _other_networks(source: Checkpoint, name: str, owners: Collection[str], networks: Collection[str]) -> Iterator[str]:
    """The networks whose state this part could take by mistake."""

    def shapes(prefix: str) -> Counter[Shape]:
        return Counter(
            tensor.shape
            for key, tensor in source.items()
            if key.startswith(prefix) and container(key) == container(prefix)
        )

    for prefix in {*weight_containers(source), *networks}:
        if meaning(prefix).is_average or any(
            owner.startswith(prefix) and prefix == container(owner) for owner in owners
        ):
            continue
        # "optimizer" may well be for "head", beside a frozen "model". It is in doubt only if the shapes cannot tell.
        is_own_choice = prefix in networks and not meaning(name).words
        if meaning(prefix).words or (not is_own_choice and any(shapes(prefix) == shapes(owner) for owner in owners)):
            yield prefix
