"""What kind of thing each named part is."""

from collections.abc import Mapping
from typing import Any

from xframe_ckpt.base.errors import CheckpointError
from xframe_ckpt.base.process_group import ALONE, Team
from xframe_ckpt.base.text import a_type
from xframe_ckpt.models.adapter import find_adapter, framework_adapter
from xframe_ckpt.models.live import LiveModel


def has_state(value: object) -> bool:
    return callable(getattr(value, "state_dict", None))


def state_of(part: Any) -> Mapping[Any, Any]:
    state = part.state_dict()
    if not isinstance(state, Mapping):
        raise CheckpointError(f"The state_dict() of {a_type(part)} gives {a_type(state)}. Have it give a dict.")
    return state


class Parts:
    """By name: models, optimizers, other objects with a state dict (schedulers, scalers), tensors and plain values."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        if not isinstance(parts, Mapping) or not all(isinstance(name, str) and name for name in parts):
            raise CheckpointError('parts must map names to objects, as in {"network": net, "optimizer": optimizer}.')
        self.all = parts
        self.models = {name: LiveModel(part, whole=True) for name, part in parts.items() if find_adapter(part)}
        adapters = {name: adapter for name, part in parts.items() if (adapter := framework_adapter(part))}
        self.optimizers = {
            name: adapter for name, adapter in adapters.items() if adapter.training.is_optimizer(parts[name])
        }
        self.others = {
            n: part
            for n, part in parts.items()
            if has_state(part) and n not in self.models and n not in self.optimizers
        }
        self.tensors = {name: adapter for name, adapter in adapters.items() if adapter.owns(parts[name])}
        self.adapters = list({adapter.name: adapter for adapter in adapters.values()}.values())

    def optimizer_of(self, scheduler: object) -> str | None:
        """The name of the optimizer whose learning rate it sets. In Paddle that owns it, and in torch it owns that."""
        for name, adapter in self.optimizers.items():
            optimizer = self.all[name]
            if (
                getattr(scheduler, "optimizer", None) is optimizer
                or adapter.training.facts(optimizer).scheduler is scheduler
            ):
                return name
        return None

    def team(self, distributed: bool = False) -> Team:
        """All the processes, if a model is spread over them or `distributed` asks for them."""
        spread = next((live.adapter for live in self.models.values() if live.is_spread), None)
        adapter = spread or (self.adapters[0] if distributed and self.adapters else None)
        return adapter.team() if adapter else ALONE
