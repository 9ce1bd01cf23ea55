"""Loading into live models, and their state dicts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.planning import plan_restore
from xframe_ckpt.api.processes import process_group_for
from xframe_ckpt.api.sources import Source, open_source, open_weights, verified
from xframe_ckpt.base import LayoutError, some, warn
from xframe_ckpt.checkpoint import Checkpoint, Kind, tree
from xframe_ckpt.checkpoint.entry import ROLE_LABEL
from xframe_ckpt.models.adapter import adapter_of
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.loading import Strictness, plan_load
from xframe_ckpt.models.parts.kinds import ModelPart, Restoring
from xframe_ckpt.models.parts.plan import PartPlan, run_plans
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.rules.sequence import RuleList, RuleSource
from xframe_ckpt.tensors import LiveTensor
from xframe_ckpt.tensors.shards import check_rank
from xframe_ckpt.transforms.diffs.chain import check_not_diff
from xframe_ckpt.transforms.diffs.lora import forms, is_adapter
from xframe_ckpt.transforms.layouts.orienting import Orienter
from xframe_ckpt.transforms.parallel.plans import PlanSource, ShardingPlan
from xframe_ckpt.transforms.pipeline import Options, adapter_after_rules
from xframe_ckpt.transforms.target import Target


@public
def load(
    model: Any,
    source: Source,
    *,
    strict: bool = True,
    layout: str | None = None,
    roles: Mapping[str, str] | None = None,
    rules: RuleSource = (),
    recipe: str | None = None,
    select: str | None = None,
    on_mismatch: str = "error",
    guess: bool = False,
    tp_size: int | None = None,
    tp_rank: int | None = None,
    plan: PlanSource = None,
) -> LoadResult:
    """Load any source, in either layout, into a torch or Paddle model, in place.

    Everything is checked before the model changes. `strict=False` allows missing and unexpected keys, and
    `on_mismatch="skip"` tensors of the wrong shape. With `tp_size` and `tp_rank`, the model is that rank's
    shard, cut as `plan`, its parallel layers or its family say. The other options are those of `convert`.
    A LoRA adapter by itself loads into a model that has LoRA layers, and leaves the rest of it as it is.

    If the model is sharded across processes, all of them must make the call, and each reads its own blocks.
    """
    strictness, is_shard = Strictness.of(strict, on_mismatch), tp_size is not None or tp_rank is not None
    part, group = ModelPart(model, whole=not is_shard), process_group_for(None if is_shard else model)

    def make_plan() -> PartPlan:
        cuts = ShardingPlan.of(plan, part.live.state_dict_view)
        rank = (cuts, *check_rank(tp_size, tp_rank)) if is_shard else None
        options = Options(layout, roles, RuleList(rules), recipe, select, guess, rank=rank)
        opened = verified(open_source(source, cuts), group)
        if is_adapter(opened):
            layers, active = dict(part.live.adapter.layers(model)), getattr(model, "active_adapter", None)
            state = forms.for_model(adapter_after_rules(opened, options), part.live.state_dict_view, layers, active)
            return plan_load(part.live, state, strictness)
        weights = check_not_diff(opened)
        return plan_restore({"": part}, {"": options}, Restoring(weights, strictness)).plans[""]

    return run_load(group.run_on_all(make_plan))


def run_load(plan: PartPlan) -> LoadResult:
    return cast(LoadResult, run_plans({"": plan})[""].result)


@public
def state_dict(model: Any, *, keep_vars: bool = False) -> dict[str, Any]:
    """The model's state dict: its live parameters and buffers if `keep_vars`, and otherwise detached tensors.

    An entry that an attached rule has changed is a copy either way.
    """
    adapter = adapter_of(model)
    members = {
        LiveTensor.of(adapter, member.tensor): member.tensor for member in adapter.members(model) if member.has_shape
    }

    def entry(value: Any) -> Any:
        if not adapter.owns(value) or (hasattr(value, ROLE_LABEL) and id(value) not in own):
            return value
        if not keep_vars:
            return adapter.detached(value)
        return value if id(value) in own else members.get(LiveTensor.of(adapter, value), value)

    own = {id(member.tensor) for member in adapter.members(model)}
    state: dict[str, Any] = tree.mapped(adapter.state_dict(model), entry)
    return state


@public
def set_state_dict(model: Any, state: Mapping[str, Any], *, strict: bool = False) -> LoadResult:
    """The inverse of `state_dict`: it does not transpose or rename. Everything is checked before the model changes."""
    live = LiveModel(model)
    source = _with_layout_checked(open_weights(state), live.state_dict_view)
    source = replace(source, module_versions=tree.module_versions(source.skeleton))
    return run_load(plan_load(live, source, Strictness(strict, not_empty=False)))


def _with_layout_checked(source: Checkpoint, model: Checkpoint) -> Checkpoint:
    """The other framework's linear weights fit as they are only if they are square, and are then wrong."""
    if any(entry.known_by(Kind.GUESS) for entry in source.entries.values()):
        Orienter(source, Target(model.layout, model, is_live=True))  # refuses a guess that the model disproves
    if source.layout in (None, model.layout):
        return source
    linear = [
        key
        for key, entry in model.entries.items()
        if entry.is_linear and key in source and source.entries[key].axes != entry.axes
    ]
    if not linear or any(len(set(model[key].shape)) > 1 for key in linear):
        return source
    doubt = (
        f"{source.label} is {source.layout}'s, and set_state_dict does not transpose {some(linear, 3)}. "
        "xc.load does; with layout='same', it takes them as they are."
    )
    if source.files:
        raise LayoutError(doubt, keys=linear)
    return source.noting(*warn([doubt]))  # a dict's tensors may have been laid out for this model
