"""torch's and numpy's random generators as parts, by giving them a state dict."""

import random
from typing import Any, cast

import numpy as np

from xframe_ckpt.checkpoint import tree
from xframe_ckpt.tensors.lookup import framework_of

_SEEDS = "seed_sequence"


def is_generator(value: Any) -> bool:
    is_torchs = type(value).__name__ == "Generator" and framework_of(value) == "torch"
    return is_torchs or isinstance(value, np.random.Generator | np.random.RandomState | random.Random)


class Generator:
    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def state_dict(self) -> dict[str, Any]:
        own = self.generator
        if isinstance(own, random.Random):
            return {"python_generator": own.getstate()}
        if isinstance(own, np.random.Generator | np.random.RandomState):
            state = own.bit_generator.state if isinstance(own, np.random.Generator) else own.get_state(legacy=False)
            sequence = getattr(getattr(own, "bit_generator", None), "seed_seq", None)
            if isinstance(sequence, np.random.SeedSequence):  # `spawn` draws from it, and counts its children
                state = {**state, _SEEDS: sequence.state}
            return {"numpy_generator": tree.mapped(state, lambda v: v.tolist() if isinstance(v, np.ndarray) else v)}
        return {"torch_generator": own.get_state().numpy().tobytes()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.generator
        if isinstance(own, random.Random):
            own.setstate(state["python_generator"])
        elif isinstance(own, np.random.Generator):
            bits = dict(state["numpy_generator"])
            seeds = bits.pop(_SEEDS, None)
            own.bit_generator.state = bits
            if seeds and not np.__version__.startswith("1."):  # only unpickling can set it, and only in numpy 2
                cast(Any, own.bit_generator).__setstate__((bits, np.random.SeedSequence(**seeds)))
        elif isinstance(own, np.random.RandomState):
            own.set_state(state["numpy_generator"])
        else:
            own.set_state(own.get_state().new_tensor(list(state["torch_generator"])))
