"""Rules attached to a layer. The adapters' hooks call `Attachment`, so both frameworks behave alike."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from xframe_ckpt.base import RuleError
from xframe_ckpt.checkpoint import Checkpoint, Entry, in_memory
from xframe_ckpt.checkpoint.axes import role_of
from xframe_ckpt.models.adapter import adapter_of
from xframe_ckpt.models.live import ATTACHMENT, LiveModel, spliced
from xframe_ckpt.rules.sequence import RuleList, RuleSource
from xframe_ckpt.tensors import LiveTensor


class Attachment:
    """All the rules on one layer. It holds no reference to the layer, so it is copied and pickled with it."""

    def __init__(self) -> None:
        self.rule_lists: list[RuleList] = []
        self.suspensions = 0
        self.unhook: Callable[[Any], None] | None = None

    def active(self) -> list[RuleList]:
        return [] if self.suspensions else self.rule_lists

    def store(
        self, layer: Any, state: dict[str, Any], prefix: str, linked: Callable[[Any, str, str | None], Any]
    ) -> None:
        """Rewrite, in place, the part of a state dict that `layer` has just added under `prefix`.

        A tensor that a rule makes is a copy. `linked(copy, key, role)` gives one that passes in-place writes on to the
        layer, and that carries its role, if a rule has transposed or stacked it, into the framework's own files.
        """
        if not any(self.active()):
            return
        part = {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}
        checkpoint = _described(part, LiveModel(layer, own_rules=False))
        for rules in self.active():
            checkpoint = rules.run(checkpoint)
        stored = in_memory.to_mapping(checkpoint)
        for key, entry in checkpoint.entries.items():
            if key in stored and not isinstance(entry.tensor, LiveTensor):
                stored[key] = linked(stored[key], key, _label(entry))
        rewritten = spliced(state, prefix, stored)
        state.clear()
        state.update(rewritten)


def _label(entry: Entry) -> str | None:
    """What a reader could not assume. No framework has a usual way to stack, so a stack names all its axes."""
    if entry.axes and len(entry.axes) == len(entry.shape) == 3:
        return "_".join(entry.axes)
    return role_of(entry.axes) if entry.axes and entry.is_linear and entry.transposed_by_rule else None


def _described(state: Mapping[str, Any], live: LiveModel) -> Checkpoint:
    """A layer's state dict, with the roles that its layers give."""
    checkpoint = in_memory.from_mapping(state)
    known = live.after_rules.entries
    entries = {key: replace(known.get(key, entry), tensor=entry.tensor) for key, entry in checkpoint.entries.items()}
    return checkpoint.with_entries(entries, layout=live.adapter.layout, label=live.parameters.label)


class Handle:
    """What `attach` returns."""

    def __init__(self, layer: Any, rules: RuleList) -> None:
        self._layer, self._rules = layer, rules

    def remove(self) -> None:
        """Take the rules off again. Once the last are gone, the layer is as it was."""
        attachment = vars(self._layer).get(ATTACHMENT)
        if attachment is None:
            return
        attachment.rule_lists = [rules for rules in attachment.rule_lists if rules is not self._rules]
        if not attachment.rule_lists:
            attachment.unhook(self._layer)
            del vars(self._layer)[ATTACHMENT]


def attach(layer: Any, rules: RuleSource = ()) -> Handle:
    """Attach rules to a layer, so that its state dict has other keys or shapes than its live parameters.

    From then on the framework's own `state_dict` runs the rules, and its loader undoes them, on this layer and on any
    parent. What the model computes does not change. The rules survive `copy.deepcopy` and pickling. Call this last in
    `__init__`, once the parameters exist.

    Args:
        layer: A `torch.nn.Module` or a `paddle.nn.Layer`.
        rules: Rules from the layer's own keys, relative to it, to the stored ones: a rule, a list of rules, a `Rules`
            or the path of a rule file. Each must have an inverse.

    Returns:
        A handle, whose `remove()` method takes the rules off again.

    Raises:
        RuleError: A rule matches no key of the layer, or cannot be undone.

    Example:
        import torch

        layer = torch.nn.Linear(4, 2)
        xc.attach(layer, [xc.Transpose("weight", to="kernel")])
        assert layer.state_dict()["kernel"].shape == (4, 2)
    """
    adapter, rule_list = adapter_of(layer), RuleList(rules)
    _, layer = next(adapter.layers(layer))  # a paddle.Model's network
    attachment = vars(layer).get(ATTACHMENT) or Attachment()
    if attachment.suspensions:
        raise RuleError("Rules cannot be attached inside xc.rules_disabled.")
    before = LiveModel(layer).after_rules
    restored = RuleList(rule_list.inverse_on(before)).run(rule_list.run(before))
    if {key: tensor.shape for key, tensor in restored.items()} != {key: tensor.shape for key, tensor in before.items()}:
        raise RuleError(f"{rule_list!r} cannot be undone exactly, so {before.label} could not be loaded again.")
    if attachment.unhook is None:
        attachment.unhook = adapter.hook(layer, attachment)
        vars(layer)[ATTACHMENT] = attachment
    attachment.rule_lists.append(rule_list)
    return Handle(layer, rule_list)


@contextmanager
def rules_disabled(model: Any) -> Iterator[None]:
    """Turn off a model's attached rules for the duration of a `with` block.

    Inside the block, a state dict holds the live tensors under their own names. `xc.suspended` is an older name for
    this function.

    Args:
        model: A `torch.nn.Module` or a `paddle.nn.Layer`. The rules of all its sublayers are turned off too.

    Returns:
        A context manager.
    """
    found = (vars(layer).get(ATTACHMENT) for _, layer in adapter_of(model).layers(model))
    attachments = [attachment for attachment in found if attachment]
    for attachment in attachments:
        attachment.suspensions += 1
    try:
        yield
    finally:
        for attachment in attachments:
            attachment.suspensions -= 1


suspended = rules_disabled
