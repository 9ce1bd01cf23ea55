"""A live model seen as a checkpoint, in three views.

`parameters` has its own tensors under their own names. `after_rules` is that with the attached rules applied.
`state_dict_view` is what its `state_dict` gives, which differs again if it has overrides or hooks.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from xframe_ckpt.base import CheckpointError, LayoutError, check_choice
from xframe_ckpt.checkpoint import KEEP, Checkpoint, Entry, Kind, in_memory
from xframe_ckpt.checkpoint.axes import ROLES
from xframe_ckpt.checkpoint.companions import QUANTIZATION, mark_quantized
from xframe_ckpt.models.adapter import Adapter, Member, adapter_of
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.tensors import LAZY, LazyTensor, LiveTensor, Sharded, Unshaped, measures

ATTACHMENT = "_xframe_attachment"  # where a layer keeps its attached rules
DECLARED_ROLES = "xframe_roles"  # where a custom layer may say what its matrices are


@dataclass
class _Stage:
    """One set of attached rules, with the keys under its layer before and after it."""

    prefix: str
    rules: RuleList
    before: Checkpoint
    after: Checkpoint

    @cached_property
    def inverse(self) -> RuleList:
        return RuleList(self.rules.inverse_on(self.before))


class LiveModel:
    def __init__(self, model: Any, *, own_rules: bool = True, whole: bool = False) -> None:
        """Without `own_rules`, only the rules attached to the model's children count.

        With `whole`, a tensor that is sharded across processes has its whole shape, and not that of this one's block.
        """
        self.model, self._whole = model, whole
        self.adapter: Adapter = adapter_of(model)
        self.members = {member.key: member for member in self.adapter.members(model)}
        entries = {key: self._entry(member) for key, member in self.members.items()}
        embeddings = {entry.tensor for entry in entries.values() if entry.layer == "embedding"}
        for key, entry in entries.items():
            if entry.axes is None and entry.tensor in embeddings:
                entries[key] = entry.with_axes(KEEP, Kind.TIE)
        label, libraries = f"the {type(model).__name__} model", self.adapter.libraries(model)
        self.parameters = Checkpoint(
            entries, layout=self.adapter.layout, label=label, libraries=libraries, sections=_quantization(model)
        )
        self._stages: list[_Stage] = []
        self.after_rules = self.parameters
        for prefix, layer in reversed(list(self.adapter.layers(model))):
            attachment = vars(layer).get(ATTACHMENT) if own_rules or layer is not model else None
            for rules in attachment.active() if attachment else ():
                self._add_stage(prefix, rules)

    @property
    def has_rules(self) -> bool:
        return bool(self._stages)

    @cached_property
    def has_default_state_dict(self) -> bool:
        return self.adapter.has_default_state_dict(self.model)

    @property
    def is_sharded(self) -> bool:
        return any(isinstance(tensor, Sharded) for tensor in self.parameters.values())

    def is_trainable(self, key: str) -> bool | None:
        """None for what is no parameter. Paddle counts a BatchNorm's statistics among its parameters."""
        member = self.members[key]
        if member.layer == "batch_norm" and key.endswith(("_mean", "_variance")):
            return None
        return self.adapter.training.is_trainable(member.tensor) if self.adapter.training else None

    def _entry(self, member: Member) -> Entry:
        if member.has_shape:
            tensor: LazyTensor = LiveTensor.of(self.adapter, member.tensor)
            if self._whole and (block := self.adapter.block_of(member)):
                local = LiveTensor.of(self.adapter, self.adapter.local(member.tensor))
                tensor = Sharded(block.shape, tensor.dtype, id(member.tensor), block.box, local, block.is_owner)
        else:
            dtype = self.adapter.dtype(member.tensor)
            tensor = Unshaped((), dtype, "a lazy module's parameter with no shape yet", id(member.tensor))
        entry = Entry(tensor, layer=member.layer, full_shape=member.full_shape, name=member.name, cut=member.cut)
        axes = member.axes if tensor.ndim == max(2, len(member.axes or ())) or not member.has_shape else None
        if (role := getattr(member.owner, DECLARED_ROLES, {}).get(member.key.rpartition(".")[2])) is not None:
            check_choice(f"{type(member.owner).__name__}.{DECLARED_ROLES}: a role", role, ROLES, LayoutError)
            axes = ROLES[role] if tensor.ndim in (2, 3) or not member.has_shape else None
        return entry.with_axes(axes, Kind.LAYER, type(member.owner).__name__) if axes else entry

    def _add_stage(self, prefix: str, rules: RuleList) -> None:
        before = self.parameters.with_entries(_under(prefix, self.after_rules.entries))
        after = rules.run(before)
        # A convolution's kernel reshaped to a matrix is [out, in] in both frameworks, unlike a Linear's weight.
        kernels = (key for key, entry in after.entries.items() if entry.known_by(Kind.KERNEL))
        after = after.updated({key: replace(after.entries[key], axes=None, evidence=None) for key in kernels})
        self._stages.append(_Stage(prefix, rules, before, after))
        entries = spliced(self.after_rules.entries, prefix, after.entries)
        self.after_rules = self.after_rules.with_entries(
            {key: entry.without_history() for key, entry in entries.items()}
        )

    def undo_rules(self, values: Mapping[str, LazyTensor], stages: int | None = None) -> dict[str, LazyTensor]:
        """Undo the attached rules, or the outermost `stages` sets of them.

        Where only some parts of a tensor are given, the rest keep their values.
        """
        values = dict(values)
        for stage in self._stages[::-1][:stages]:
            prefix, after = stage.prefix, stage.after
            given = {key: values.pop(prefix + key) for key in after if prefix + key in values}
            if not given:
                continue
            by_tie = {after[key]: value for key, value in given.items()}
            entries = {
                key: replace(entry.without_history(), tensor=given.get(key) or by_tie.get(entry.tensor, entry.tensor))
                for key, entry in after.entries.items()
            }
            for key, entry in stage.inverse.run(after.with_entries(entries)).entries.items():
                if any(source in given for source in entry.sources or (key,)):
                    values[prefix + key] = entry.tensor
        return values

    @cached_property
    def state_dict_view(self) -> Checkpoint:
        """What the model's own `state_dict` gives, with the roles that can be traced to its layers."""
        if self.has_default_state_dict:
            return self.after_rules
        if self.is_sharded:
            raise CheckpointError(
                f"{self.parameters.label} is sharded across processes and has its own state_dict code or hooks, which "
                "xframe_ckpt cannot follow together. Replace that code with rules given to xc.attach, or use the "
                "framework's own distributed checkpoints."
            )
        state = in_memory.from_mapping(self.adapter.state_dict(self.model))
        known = {entry.tensor: entry for entry in self.after_rules.entries.values()}
        for entry in self.after_rules.entries.values():
            if entry.is_linear and (transposed := _transposed(entry)) is not None:
                known.setdefault(_view_identity(transposed.tensor, entry), transposed)
        entries = {key: self._traced(key, entry, known) for key, entry in state.entries.items()}
        return self.parameters.with_entries(entries, skeleton=state.skeleton)

    def as_source(self) -> Checkpoint:
        """Its attached transposes become part of how it is stored, and its layers' cuts are dropped."""
        entries = {
            key: replace(entry, transposed_by_rule=False, cut=None)
            for key, entry in self.state_dict_view.entries.items()
        }
        skeleton = self.state_dict_view.skeleton or self.adapter.empty_state_dict(self.model)
        return mark_quantized(self.state_dict_view.with_entries(entries, skeleton=skeleton))

    def _traced(self, key: str, entry: Entry, known: Mapping[Any, Entry]) -> Entry:
        same_key = self.after_rules.entries.get(key)
        if same_key and (same_key.tensor == entry.tensor or isinstance(same_key.tensor, Unshaped)):
            return same_key
        found = known.get(entry.tensor)
        if found is None and same_key:  # a copy: only its values can tell whether it was transposed
            options = [same_key, *filter(None, [_transposed(same_key)] if same_key.is_linear else [])]
            options = [option for option in options if option.shape == entry.shape]
            if len(options) > 1:
                dtype = entry.tensor.dtype
                options = [o for o in options if measures.same_bits(LAZY.cast(o.tensor, dtype), entry.tensor)]
            found = options[0] if len(options) == 1 else None
        return replace(found, tensor=entry.tensor) if found else entry


def _quantization(model: Any) -> dict[str, Any]:
    """The settings of a quantized model, where transformers keeps them."""
    settings = getattr(getattr(model, "config", None), QUANTIZATION, None)
    settings = settings.to_dict() if settings and hasattr(settings, "to_dict") else settings
    return {QUANTIZATION: json.loads(json.dumps(settings, default=str))} if isinstance(settings, dict) else {}


def _transposed(entry: Entry) -> Entry | None:
    return entry.after_transpose_rule().without_history() if len(entry.shape) == 2 else None


def _view_identity(transposed: LazyTensor, entry: Entry) -> LazyTensor:
    """What a live transposed view of the entry's tensor would equal."""
    held = entry.tensor
    if not isinstance(held, LiveTensor) or held.memory is None:
        return transposed
    return replace(held, shape=transposed.shape, identity=held.memory._replace(strides=held.memory.strides[::-1]))


def _under(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: entry for key, entry in entries.items() if key.startswith(prefix)}


def spliced(entries: Mapping[str, Any], prefix: str, new: Mapping[str, Any]) -> dict[str, Any]:
    """`entries` with `new` in the place of all that is under `prefix`."""
    keys = list(entries)
    first = next((index for index, key in enumerate(keys) if key.startswith(prefix)), len(keys))
    return {
        **{key: entries[key] for key in keys[:first]},
        **{prefix + key: entry for key, entry in new.items()},
        **{key: entries[key] for key in keys[first:] if not key.startswith(prefix)},
    }
