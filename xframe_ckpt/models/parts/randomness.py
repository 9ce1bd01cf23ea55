"""The state of Python's, numpy's and the frameworks' random generators, as plain values."""

import random
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from xframe_ckpt.base import MismatchError
from xframe_ckpt.models.adapter import Adapter
from xframe_ckpt.models.parts.plan import Outcome, PartPlan


def state(adapters: Sequence[Adapter]) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        **{adapter.name: adapter.training.random_state() for adapter in adapters if adapter.training},
    }


@dataclass(frozen=True)
class RandomLoad(PartPlan):
    saved: Mapping[str, Any]
    adapters: Sequence[Adapter]

    def attempt(self, undo: ExitStack) -> PartPlan:
        undo.callback(self._set, state(self.adapters))
        try:
            self._set(self.saved)
        except Exception as error:  # each generator has its own
            raise MismatchError(f"A generator rejects its state in the file: {error!r}") from error
        return self

    def finish(self, overflowed: Sequence[str]) -> Outcome:
        absent = (adapter.name for adapter in self.adapters if adapter.name not in self.saved)
        return Outcome([f"The checkpoint has no state for {name}'s random generator." for name in absent])

    def _set(self, saved: Mapping[str, Any]) -> None:
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
        for adapter in self.adapters:
            if adapter.training and adapter.name in saved:
                adapter.training.set_random_state(saved[adapter.name])
