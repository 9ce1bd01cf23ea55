"""torch's and numpy's random generators as parts, by giving them a state dict."""

import random
from typing import Any

import numpy as np

from xframe_ckpt.checkpoint import tree
from xframe_ckpt.tensors.lookup import framework_of


def is_generator(value: Any) -> bool:
    is_torchs = type(value).__name__ == "Generator" and framework_of(value) == "torch"
    return is_torchs or isinstance(value, np.random.Generator | np.random.RandomState | random.Random)


class Generator:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        own = self._generator
        if isinstance(own, random.Random):
            return {"python_generator": own.getstate()}
        if isinstance(own, np.random.Generator | np.random.RandomState):
            state = own.bit_generator.state if isinstance(own, np.random.Generator) else own.get_state(legacy=False)
            return {"numpy_generator": tree.mapped(state, lambda v: v.tolist() if isinstance(v, np.ndarray) else v)}
        return {"torch_generator": own.get_state().numpy().tobytes()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self._generator
        if isinstance(own, random.Random):
            own.setstate(state["python_generator"])
        elif isinstance(own, np.random.Generator):
            own.bit_generator.state = state["numpy_generator"]
        elif isinstance(own, np.random.RandomState):
            own.set_state(state["numpy_generator"])
        else:
            own.set_state(own.get_state().new_tensor(list(state["torch_generator"])))
