"""A live model as a checkpoint, under its own (inner) names and under those that it is stored by (outer)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from xframe_ckpt.base.errors import CheckpointError, LayoutError, check_choice
from xframe_ckpt.checkpoint import KEEP, ROLES, Checkpoint, Entry, in_memory
from xframe_ckpt.models.adapter import Adapter, Member, adapter_of
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.rules.single import RESHAPED_KERNEL
from xframe_ckpt.tensors import measures
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.leaves import Held, Unshaped
from xframe_ckpt.tensors.sharded import Sharded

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

        With `whole`, a tensor that is spread over processes has its whole shape, and not that of this one's block.
        """
        self.model, self._whole = model, whole
        self.adapter: Adapter = adapter_of(model)
        self.members = {member.key: member for member in self.adapter.members(model)}
        entries = {key: self._entry(member) for key, member in self.members.items()}
        embeddings = {entry.tensor for entry in entries.values() if entry.layer == "embedding"}
        for key, entry in entries.items():
            if entry.role is None and entry.tensor in embeddings:
                entries[key] = replace(entry, role=KEEP, reason="its tie to an embedding")
        self.inner = Checkpoint(entries, layout=self.adapter.name, label=f"the {type(model).__name__} model")
        self._stages: list[_Stage] = []
        self.attached = self.inner  # with the attached rules applied, but no override or foreign hook
        for prefix, layer in reversed(list(self.adapter.layers(model))):
            attachment = vars(layer).get(ATTACHMENT) if own_rules or layer is not model else None
            for rules in attachment.active() if attachment else ():
                self._add_stage(prefix, rules)

    @property
    def has_rules(self) -> bool:
        return bool(self._stages)

    @cached_property
    def saves_plainly(self) -> bool:
        return self.adapter.saves_plainly(self.model)

    @property
    def is_spread(self) -> bool:
        return any(isinstance(tensor, Sharded) for tensor in self.inner.values())

    def is_trainable(self, key: str) -> bool | None:
        """None for what is no parameter. Paddle counts a BatchNorm's statistics among its parameters."""
        member = self.members[key]
        if member.layer == "batch_norm" and key.endswith(("_mean", "_variance")):
            return None
        return self.adapter.training.is_trainable(member.tensor)

    def _entry(self, member: Member) -> Entry:
        if member.has_shape:
            tensor: LazyTensor = Held.of(self.adapter, member.tensor)
            if self._whole and (block := self.adapter.block_of(member)):
                local = Held.of(self.adapter, self.adapter.local(member.tensor))
                tensor = Sharded(block.shape, tensor.dtype, id(member.tensor), block.box, local, block.is_owner)
        else:
            dtype = self.adapter.dtype(member.tensor)
            tensor = Unshaped((), dtype, "a lazy module's parameter with no shape yet", id(member.tensor))
        role = getattr(member.owner, DECLARED_ROLES, {}).get(member.key.rpartition(".")[2], member.role)
        if role is not None:
            check_choice(f"{type(member.owner).__name__}.{DECLARED_ROLES}: a role", role, ROLES, LayoutError)
        role = role if tensor.ndim == 2 or not member.has_shape else None
        reason = f"its layer, {type(member.owner).__name__}" if role else ""
        return Entry(tensor, role, reason, member.layer, member.full_shape, member.name, cut=member.cut)

    def _add_stage(self, prefix: str, rules: RuleList) -> None:
        before = self.inner.with_entries(_under(prefix, self.attached.entries))
        after = rules.run(before)
        # A twin's stock file would have such a kernel as it is here, and not as that framework has a Linear's weight.
        kernels = (key for key, entry in after.entries.items() if entry.reason == RESHAPED_KERNEL)
        after = after.updated({key: replace(after.entries[key], role=None, reason="") for key in kernels})
        self._stages.append(_Stage(prefix, rules, before, after))
        entries = spliced(self.attached.entries, prefix, after.entries)
        self.attached = self.attached.with_entries({key: entry.without_history() for key, entry in entries.items()})

    def to_inner(self, values: Mapping[str, LazyTensor], stages: int | None = None) -> dict[str, LazyTensor]:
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
    def outer(self) -> Checkpoint:
        """What the model's own `state_dict` gives, with the roles that can be traced to its layers."""
        if self.saves_plainly:
            return self.attached
        if self.is_spread:
            raise CheckpointError(
                f"Cannot follow the state-dict code of {self.inner.label}, which is spread over processes. "
                "Say the same with xc.attach, or use the framework's own distributed checkpoints."
            )
        state = in_memory.from_mapping(self.adapter.state_dict(self.model))
        known = {entry.tensor: entry for entry in self.attached.entries.values()}
        for entry in self.attached.entries.values():
            if entry.is_linear and (turned := _turned(entry)) is not None:
                known.setdefault(_view_identity(turned.tensor, entry), turned)
        entries = {key: self._traced(key, entry, known) for key, entry in state.entries.items()}
        return self.inner.with_entries(entries, skeleton=state.skeleton)

    def as_source(self) -> Checkpoint:
        """Its attached transposes are part of how it is stored, and its layers' cuts are no plan for its own shards."""
        entries = {key: replace(entry, turned=False, cut=None) for key, entry in self.outer.entries.items()}
        return self.outer.with_entries(entries)

    def _traced(self, key: str, entry: Entry, known: Mapping[Any, Entry]) -> Entry:
        namesake = self.attached.entries.get(key)
        if namesake and (namesake.tensor == entry.tensor or isinstance(namesake.tensor, Unshaped)):
            return namesake
        found = known.get(entry.tensor)
        if found is None and namesake:  # a copy: only its values can tell which way round it is
            options = [namesake, *filter(None, [_turned(namesake)] if namesake.is_linear else [])]
            options = [option for option in options if option.shape == entry.shape]
            if len(options) > 1:
                dtype = entry.tensor.dtype
                options = [o for o in options if measures.same_bits(LAZY.cast(o.tensor, dtype), entry.tensor)]
            found = options[0] if len(options) == 1 else None
        return replace(found, tensor=entry.tensor) if found else entry


def _turned(entry: Entry) -> Entry | None:
    return entry.turned_by_rule().without_history() if len(entry.shape) == 2 else None


def _view_identity(transposed: LazyTensor, entry: Entry) -> LazyTensor:
    """What a live transposed view of the entry's tensor would equal."""
    held = entry.tensor
    if not isinstance(held, Held) or held.memory is None:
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
