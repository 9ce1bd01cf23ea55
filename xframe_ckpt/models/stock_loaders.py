"""What the adapters' hooks need to make a framework's own loader follow attached rules."""

from collections.abc import Mapping
from typing import Any

from xframe_ckpt.checkpoint.in_memory import realized
from xframe_ckpt.models import writing
from xframe_ckpt.models.live import ATTACHMENT, LiveModel
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.models.writing import Write
from xframe_ckpt.tensors import LAZY, LazyTensor, as_lazy


class Translation:
    """The keys that a layer's own rules change, for the hooks of a built-in loader. Keys are relative to the layer."""

    def __init__(self, layer: Any) -> None:
        self.live = LiveModel(layer)
        self.outer, self.inner = self.live.after_rules, LiveModel(layer, own_rules=False).after_rules
        self.changed_outer = [key for key, tensor in self.outer.items() if self.inner.get(key) != tensor]
        self.changed_inner = [key for key, tensor in self.inner.items() if self.outer.get(key) != tensor]
        self._stages = len(vars(layer)[ATTACHMENT].active())

    def to_inner(self, given: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Values for the inner keys that the loader cannot take from `given` as they are."""
        values = self.live.undo_rules(self._cast(given), self._stages)
        for value in values.values():
            value.check()
        unchanged = given.keys() - self.changed_inner
        own = {key: self.inner[key] for key in self.changed_inner}
        return own | {key: value for key, value in values.items() if key not in unchanged}

    def write(self, key: str, value: LazyTensor) -> None:
        """Set one stored key at once, through every level of rules."""
        values = self.live.undo_rules(self._cast({key: value}))
        members, own = self.live.members, self.live.parameters
        writing.write([Write.into(members[name].tensor, own[name], new) for name, new in values.items()])

    @classmethod
    def current(cls, layer: Any, key: str) -> Any:
        """What the layer's state dict would now have for that key. None if its rules have been taken off."""
        translation = cls(layer) if ATTACHMENT in vars(layer) else None
        return realized(translation.outer[key]) if translation and key in translation.changed_outer else None

    @classmethod
    def write_back(cls, layer: Any, key: str, copy: Any) -> None:
        """Pass on what was written into a state dict's copy, unless the rules that made it have been taken off."""
        if ATTACHMENT in vars(layer) and key in (translation := cls(layer)).changed_outer:
            translation.write(key, as_lazy(copy))

    def _cast(self, given: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        return {key: LAZY.cast(value, self.outer[key].dtype) for key, value in given.items()}


class Loader:
    """Stands in for one of a layer's own loaders, to make its answer a `LoadResult`."""

    def __init__(self, layer: Any, name: str) -> None:
        self._layer, self._name = layer, name
        self.replaced = vars(layer).get(name)  # an override on the instance
        vars(layer)[name] = self

    def __call__(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        load = self.replaced or getattr(type(self._layer), self._name).__get__(self._layer)
        answer = load(state_dict, *args, **kwargs)
        if not (isinstance(answer, tuple) and len(answer) == 2):
            return answer
        place = {key: index for index, key in enumerate(LiveModel(self._layer).after_rules)}
        missing = sorted(answer[0], key=lambda key: place.get(key, len(place)))
        mismatched = [key for key in missing if key in state_dict]  # Paddle lists these as unexpected too
        rejected = set(answer[1])
        unexpected = [
            key for key in dict.fromkeys([*state_dict, *answer[1]]) if key in rejected and key not in mismatched
        ]
        loaded = [key for key in state_dict if key not in rejected and key not in mismatched]
        return LoadResult(missing, unexpected, loaded=loaded, mismatched=mismatched)

    def remove(self) -> None:
        if self.replaced is None:
            del vars(self._layer)[self._name]
        else:
            vars(self._layer)[self._name] = self.replaced
