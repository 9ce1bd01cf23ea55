"""A load in two halves: all the checks, then all the writes."""

from typing import Any

from xframe_ckpt.base.errors import warned
from xframe_ckpt.base.text import option
from xframe_ckpt.checkpoint import Checkpoint, Entry, tree
from xframe_ckpt.models import fitting, writing
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.models.writing import Write, native
from xframe_ckpt.rules import wrappers
from xframe_ckpt.tensors.arithmetic import overflow_notes
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.leaves import Held, Stored
from xframe_ckpt.transforms.roles.names import EXTRA_STATE


class Load:
    """Making one checks everything, and `run` writes. `source` already speaks the model's outer names."""

    def __init__(
        self,
        live: LiveModel,
        source: Checkpoint,
        *,
        strict: bool,
        on_mismatch: str = "error",
        allow_empty: bool = False,
        offer_unexpected: bool = True,
    ) -> None:
        self.live, self._strict = live, strict
        self._direct = live.saves_plainly and live.adapter.loads_plainly(live.model)
        self.fit = fit = fitting.fit(source, live.outer)
        if on_mismatch == "error":
            skip = f"To load the rest, use {option('on_mismatch', 'skip')}."
            fit.check_misfits("xc.load can change layouts, take roles and rules, and skip." if allow_empty else skip)
        # A hand-written loader may understand keys that its state dict does not have.
        strays = set(fit.unexpected if offer_unexpected else ())
        self._offered = {
            key: source[key] for key in source if not self._direct and (key in strays or EXTRA_STATE in key)
        }
        self._loader_decides = bool(strays & self._offered.keys())
        if not (allow_empty or self._loader_decides):
            fit.check_not_empty()
        self._allow_empty = allow_empty
        source.with_entries({key: Entry(value) for key, value in (fit.values | self._offered).items()}).check()
        distinct = fitting.one_value_a_tensor(fit.values, live.outer, source.label)
        self._writes = self._plan_writes() if self._direct else []
        if not self._direct:  # the loader knows no ties, so give it every name
            by_tensor = {live.outer[key]: value for key, value in distinct.items()}
            self._offered |= {key: by_tensor[tensor] for key, tensor in live.outer.items() if tensor in by_tensor}
        if strict and not self._loader_decides:
            self._check_keys()

    def _check_keys(self) -> None:
        if self._allow_empty:  # `set_state_dict`, which takes keys as they are
            self.fit.check_keys(f"Map the names with {option('rules', call='load')}")
        else:
            self.fit.check_keys(f"Map the names with {option('rules')}, take a part with {option('select')}")

    def _plan_writes(self) -> list[Write]:
        live, fit = self.live, self.fit
        inner = live.to_inner(fit.values)
        fit.source.with_entries({key: Entry(value) for key, value in inner.items()}).check()
        inner = fitting.one_value_a_tensor(inner, live.inner, fit.source.label)
        written = {live.inner[key] for key in inner}

        def is_loaded_by_alias(key: str) -> bool:
            own = live.to_inner({key: live.outer[key]})
            return all(name not in inner and live.inner[name] in written for name in own)

        if len(written) < len(live.inner) and len(set(live.inner.values())) < len(live.inner):
            fit.missing = [key for key in fit.missing if key in fit.misfits or not is_loaded_by_alias(key)]
        self._inner = {live.inner[key]: value for key, value in inner.items()}
        return [Write.into(live.members[key].tensor, live.inner[key], value) for key, value in inner.items()]

    def inner_values(self) -> dict[LazyTensor, LazyTensor]:
        """For each of the model's own tensors, what it is about to become, as far as that can be known."""
        return self._inner if self._direct else {self.live.outer[key]: value for key, value in self.fit.values.items()}

    def run(self) -> LoadResult:
        if self._direct:
            writing.write(self.live.adapter, self._writes)
        else:
            self._run_own_loader()
        for value in self.fit.values.values():
            for node in value.nodes():
                if isinstance(node, Stored):
                    node.check()  # a file that changed meanwhile gave a mixture, and that must not pass in silence
        self.fit.source = self.fit.source.noting(*warned(overflow_notes(self.fit.values)))
        return self.fit.result()

    def _run_own_loader(self) -> None:
        live, fit, adapter = self.live, self.fit, self.live.adapter
        # Where only the loader can say whether the keys fit, keep the old values in case they do not.
        uncertain = (self._strict or not self._allow_empty) and self._loader_decides
        held = {tensor for tensor in live.inner.values() if isinstance(tensor, Held) and tensor.memory}
        undo = [Write(t.tensor, Held.of(adapter, adapter.copy(t.tensor))) for t in held] if uncertain else []
        state = self._state()
        for key, tensor in live.inner.items():
            if key in self._offered and adapter.device(live.members[key].tensor) == "meta":
                adapter.allocate(live.members[key].tensor, tensor.shape or self._offered[key].shape)
        try:
            missing, unexpected = adapter.load_state(live.model, state)
            consumed = [key for key in self._offered if key in fit.unexpected and key not in unexpected]
            if consumed:
                fit.missing = [
                    key for key in dict.fromkeys([*fit.missing, *missing]) if key in missing or key in fit.misfits
                ]
                fit.unexpected = [key for key in fit.unexpected if key not in consumed]
                fit.values |= {key: self._offered[key] for key in consumed}
            if not self._allow_empty:
                fit.check_not_empty()
            if self._strict:
                self._check_keys()
        except BaseException:
            writing.write(adapter, undo)
            raise

    def _state(self) -> dict[str, Any]:
        """What the model's own loader gets: tensors of its framework, and the plain values that it stores itself."""
        live, source = self.live, self.fit.source
        tensors = {key: native(live.adapter, value) for key, value in self._offered.items()}
        state = tree.filled(source.skeleton, tensors)
        own = {*live.outer.skeleton, *live.outer}
        names = wrappers.respelled([name for name in state if isinstance(name, str)], own)
        named = {names.get(name, name): value for name, value in state.items()}
        return {name: value for name, value in named.items() if name in own or name in tensors}
