"""Lightning. Its one file holds everything, but with weight averaging `state_dict` is the average."""

from collections.abc import Collection
from functools import partial

from xframe_ckpt.base.paths import is_file
from xframe_ckpt.checkpoint import Checkpoint, Entry, Format, tree
from xframe_ckpt.transforms.trainers.state import contents, with_state

_AS_TRAINED = {"state_dict": "ema", "current_model_state": "state_dict"}


def add_state(weights: Checkpoint) -> Checkpoint:
    folder, top = weights.folder, dict(tree.children(weights.skeleton))
    if folder and weights.origin.format is Format.TORCH_DISTRIBUTED and is_file(folder / "meta.pt"):
        values = contents(folder / "meta.pt")
        weights = with_state(weights, {name: partial(values.get, name) for name, _ in tree.children(values)})
    if _AS_TRAINED.keys() <= top.keys() and "ema" not in top:
        skeleton = {_AS_TRAINED.get(name, name): node for name, node in top.items()}

        note = (
            "This Lightning checkpoint's state_dict holds averaged weights, so the trained weights were taken from "
            "current_model_state."
        )
        weights = _rearranged(weights, skeleton).noting(note)
    return with_state(weights, {"step": partial(top.get, "global_step")}) if "loops" in top else weights


def with_averaging_state(weights: Checkpoint, wanted: Collection[str]) -> Checkpoint:
    """An AveragedModel has its count among its keys, and Lightning keeps that apart from the average."""
    top = dict(tree.children(weights.skeleton))
    own = {name: node for name, node in tree.children(top.get("averaging_state")) if name in wanted}
    if not (own and isinstance(average := top.get("ema"), dict)):
        return weights
    top["averaging_state"] = {name: node for name, node in top["averaging_state"].items() if name not in own}
    top["ema"] = tree.rebuilt(average, [*average.items(), *own.items()])
    return _rearranged(weights, top)


def _rearranged(weights: Checkpoint, skeleton: object) -> Checkpoint:
    """Each tensor gets the key of its position in the new skeleton."""
    nested = tree.with_slots(skeleton, weights.entries.__getitem__)
    skeleton, entries = tree.flatten(nested, lambda node: node if isinstance(node, Entry) else None)
    return weights.with_entries(entries, skeleton=skeleton)
