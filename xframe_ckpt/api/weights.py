"""Choosing each model's weights in a training checkpoint: its own, a bare list of averages, or another part's."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from xframe_ckpt.base.errors import MismatchError
from xframe_ckpt.base.text import count, some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.models.loading import Load
from xframe_ckpt.models.parts.kinds import Parts
from xframe_ckpt.tensors.tracing import Traced
from xframe_ckpt.transforms import finding
from xframe_ckpt.transforms.locate import Place, is_averaged
from xframe_ckpt.transforms.roles.names import EXTRA_STATE


class Weights(NamedTuple):
    checkpoint: Checkpoint
    prefix: str
    origin: str  # where they were, in words
    notes: tuple[str, ...] = ()


class WeightFinder:
    """Ask for the raw models first: an average may need its network's weights, and the load planned for them."""

    def __init__(
        self, source: Checkpoint, parts: Parts, loads: Mapping[str, Load], with_rules: Collection[str]
    ) -> None:
        self._source, self._parts, self._loads, self._with_rules = source, parts, loads, with_rules
        self.by_key: dict[str, tuple[Place, Checkpoint]] = {}  # the models found so far, but for those found as lists

    def find(self, name: str, select: str | None) -> Weights:
        source, target = self._source, self._parts.models[name].outer
        place = Place(select) if select is not None else finding.model_place(source, name, target, self._parts.models)
        may_be_list = is_averaged(name) and (place is None or select is not None)
        if may_be_list and (listed := finding.averaged_list(source, name, select)):
            return self._from_list(name, *listed)
        if place is None and name in self._with_rules:
            place = finding.named_container(source, name)
            place = None if is_averaged(name) and not place.prefix else place
        if place is None:
            return self._borrowed(name)
        if select is None and any(place == taken for taken, _ in self.by_key.values()):
            raise MismatchError(
                f"The only weights that fit it, {place}, are another part's. If they are for both, say so with select=."
            )
        return self._at(name, place)

    def _at(self, name: str, place: Place) -> Weights:
        source, target = self._source, self._parts.models[name].outer
        traced = {
            key: replace(entry, tensor=Traced.of(key, entry.tensor))
            for key, entry in source.entries.items()
            if key.startswith(place.prefix)
        }
        part = place.take(source.with_entries(traced))
        # Whatever is nested deeper is another part's, but for a layer's own extra state.
        own = [key for key in part if "/" not in key or key in target or f"{EXTRA_STATE}/" in key]
        part = replace(part.only(own), notes=())
        self.by_key[name] = place, part
        return Weights(part, place.prefix, str(place))

    def _twin(self, name: str) -> str | None:
        """The part, already found, that has this one's keys, or if several have, its name."""
        keys = self._parts.models[name].outer.keys()

        def likeness(other: str) -> tuple[int, bool]:
            return len(keys & self._parts.models[other].outer.keys()), finding.mentions(name, other)

        return max(self.by_key, key=likeness, default=None)

    def _borrowed(self, name: str) -> Weights:
        """One set of weights may fill both a network and its moving average, but never in the place of a misfit."""
        source, target = self._source, self._parts.models[name].outer
        if not is_averaged(name):
            place = finding.model_place(source, "ema", target, ())
        elif averaged := finding.averaged_keys(source):
            raise MismatchError(
                f"{source.label} has averaged weights ({some(averaged, 3)}), but not its keys. Use rules= or select=."
            )
        elif twin := self._twin(name):
            place = self.by_key[twin][0]
        else:
            place = finding.model_place(source, "model", target, ())
        if place is None:
            tops = dict.fromkeys(key.partition("/")[0] for key in source)
            raise MismatchError(
                f"{source.label} has none of its keys, such as {some(target, 2)}. It has {some(tops, 8)}. "
                "Map the names with rules=."
            )
        note = f"The checkpoint has no {'averaged' if is_averaged(name) else 'raw'} weights, so it took those {place}."
        return self._at(name, place)._replace(notes=(note,))

    def _from_list(self, name: str, at: str, keys: list[str]) -> Weights:
        twin = self._twin(name)
        if twin is None:
            raise MismatchError(f"The list under {at!r} has no keys. Restore the network too, to line it up with.")
        raw = self.by_key[twin][1]
        first = {tensor: key for key, tensor in reversed(list(raw.items()))}
        distinct = [key for key, tensor in raw.items() if first[tensor] == key]
        trainable = _trainable(self._loads[twin])
        parameters = [key for key in distinct if trainable.get(raw[key]) is not None]
        choices = [list(raw), distinct, parameters, [key for key in parameters if trainable[raw[key]]]]
        note = f"The list has {len(keys)} of {count(len(distinct), 'tensor')}; the rest are those of {twin!r}."
        aligned = finding.aligned_list(self._source, at, keys, raw, choices)
        return Weights(aligned, at, f"as a list under {at!r}", (note,) if len(keys) < len(distinct) else ())


def _trainable(load: Load) -> dict[object, bool | None]:
    """For each of the source's tensors, whether what it goes into is trained. None if that is no parameter."""
    live, values = load.live, load.inner_values()
    return {
        node: live.is_trainable(key)
        for key in live.members
        if live.inner[key] in values
        for node in values[live.inner[key]].nodes()
    }
