"""The state of Python's, numpy's and the frameworks' random generators, as plain values."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xframe_ckpt.models.adapter import Adapter


def state(adapters: Sequence[Adapter]) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        **{adapter.name: adapter.training.random_state() for adapter in adapters},
    }


def restore(saved: Mapping[str, Any], adapters: Sequence[Adapter]) -> list[str]:
    """Returns notes."""
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    for adapter in adapters:
        if adapter.name in saved:
            adapter.training.set_random_state(saved[adapter.name])
    return [f"The checkpoint has no state for {a.name}'s random generator." for a in adapters if a.name not in saved]
