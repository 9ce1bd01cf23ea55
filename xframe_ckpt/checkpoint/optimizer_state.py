"""An optimizer's state under the keys of its weights. We save this form, and read other trainers' into it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

MARK, VERSION = "xframe_optimizer", 1
MASTER = "master"  # the slot for a half-precision parameter's float32 copy
POWERS = ("beta1_pow_acc", "beta2_pow_acc")
PADDLE_SLOT = r"(?P<slot>_?[a-z][a-z0-9_]*)_\d+"  # how the name of one of Paddle's slots ends


def torch_kind(settings: Collection[str]) -> str | None:
    """Tell the optimizer by its settings, because torch's files name no class.

    DeepSpeed's and Apex's Adam have `bias_correction`.
    """
    if "amsgrad" in settings or ("bias_correction" in settings and "max_coeff" not in settings):
        return "adam"
    return "sgd" if "nesterov" in settings and "dampening" in settings else None


def paddle_kind(slots: Mapping[str, Collection[str]]) -> str | None:
    names = {slot for state in slots.values() for slot in state} - {MASTER, "moment2_max"}
    return "sgd" if names <= {"velocity"} else "adam" if names == {"moment1", "moment2", *POWERS} else None


def by_key(
    framework: str, slots: Mapping[str, Mapping[str, Any]], groups: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """Each group has its settings, and its weights' keys under "params"."""
    groups = groups or [{"params": list(slots)}]
    kind = torch_kind(groups[0]) if framework == "torch" else paddle_kind(slots)
    return {MARK: VERSION, "framework": framework, "kind": kind, "groups": list(groups), "slots": dict(slots)}
