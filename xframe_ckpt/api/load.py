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
from xframe_ckpt.transforms.diffs.lora import is_adapter, loading as lora_loading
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
    """Load a checkpoint from either framework into a torch or Paddle model, in place.

    Linear weights are transposed and the keys of built-in layers are renamed where the two frameworks differ. Floats
    are cast to the model's dtype. The weights are found even if they are nested in a training checkpoint, or have a
    prefix such as `module.`. Keys, shapes and dtypes are all checked before the model changes.

    A LoRA adapter's folder loads into a model that has LoRA layers, and leaves its other weights as they are. If the
    model is sharded across processes, all of them must make the call, and each reads only its own part.

    Args:
        model: A `torch.nn.Module` or a `paddle.nn.Layer`.
        source: A file, a folder, a URL, `"hf://owner/name"`, a `Checkpoint`, a dict of tensors, a model, or a list of a
            base and its diffs.
        strict: If True, missing and unexpected keys are errors. If False, they are only listed in the result. Loading
            nothing at all is an error either way.
        layout: The layout that the source is in, `"torch"` or `"paddle"`, if it does not say so itself. `"same"` turns
            the layout conversion off.
        roles: How the source stores its matrices, as a dict from key pattern to `"linear_out_in"`, `"linear_in_out"` or
            `"keep"` (also spelled `"no_transpose"`).
        rules: Rules to run on the source: a rule, a list of rules, a `Rules` or the path of a rule file.
        recipe: The name of a shipped set of rules to or from another library's keys, such as `"paddlenlp"`.
            `xframe-ckpt recipes` lists them.
        select: Take only the keys under this prefix, such as `"state_dict"` or `"encoder."`, and remove the prefix.
        on_mismatch: What to do with a tensor of the wrong shape: `"error"`, or `"skip"` it and list it in the result.
        guess: If True, a matrix whose role is unknown gets the proposed role instead of raising `LayoutError`.
        tp_size: The number of tensor-parallel ranks, if `model` is one rank's shard. Give it with `tp_rank`.
        tp_rank: The rank that `model` is, from 0 to `tp_size - 1`. Only that rank's share is read.
        plan: How tensors are cut across ranks: a dict from key pattern to cut, or the path of a TOML file. By default
            this comes from the model's parallel layers, the source's metadata or its architecture.

    Returns:
        A `LoadResult`. Like the result of torch's `load_state_dict`, it unpacks as `(missing_keys, unexpected_keys)`.

    Raises:
        MismatchError: The keys, shapes or dtypes do not fit the model.
        LayoutError: Nothing shows whether a matrix must be transposed.

    Example:
        import paddle, torch

        torch.save(torch.nn.Linear(4, 2).state_dict(), "linear.pt")
        result = xc.load(paddle.nn.Linear(4, 2), "linear.pt")
        print(result.ok, result.reasons)
    """
    strictness, is_shard = Strictness.of(strict, on_mismatch), tp_size is not None or tp_rank is not None
    part, group = ModelPart(model, whole=not is_shard), process_group_for(None if is_shard else model)

    def make_plan() -> PartPlan:
        cuts = ShardingPlan.of(plan, part.live.state_dict_view)
        rank = (cuts, *check_rank(tp_size, tp_rank)) if is_shard else None
        options = Options(layout, roles, RuleList(rules), recipe, select, guess, rank=rank)
        opened = verified(open_source(source, cuts), group)
        if is_adapter(opened):
            return plan_load(part.live, adapter_for(part.live, adapter_after_rules(opened, options)), strictness)
        weights = check_not_diff(opened)
        return plan_restore({"": part}, {"": options}, Restoring(weights, strictness)).plans[""]

    return run_load(group.run_on_all(make_plan))


def adapter_for(live: LiveModel, adapter: Checkpoint) -> Checkpoint:
    """A LoRA adapter's weights, under the keys of the model's active adapter."""
    layers, active = dict(live.adapter.layers(live.model)), getattr(live.model, "active_adapter", None)
    return lora_loading.for_model(adapter, live.state_dict_view, layers, active)


def run_load(plan: PartPlan) -> LoadResult:
    return cast(LoadResult, run_plans({"": plan})[""].result)


@public
def state_dict(model: Any, *, keep_vars: bool = False) -> dict[str, Any]:
    """Return a model's state dict, in the same way for torch and Paddle.

    Rules that were attached with `xc.attach` are applied. An entry that such a rule changes is always a copy.

    Args:
        model: A `torch.nn.Module` or a `paddle.nn.Layer`.
        keep_vars: If True, return the model's own parameters and buffers. If False, return tensors that are detached
            from autograd.

    Returns:
        A dict from key to tensor, in the model's framework and layout.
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
    """Copy a state dict into a torch or Paddle model, in place. This is the inverse of `xc.state_dict`.

    Attached rules are undone, but nothing else is transposed or renamed, so use `xc.load` for the other framework's
    weights. Everything is checked before the model changes. The tensors may be the model's own, so two weights can be
    swapped.

    Args:
        model: A `torch.nn.Module` or a `paddle.nn.Layer`.
        state: A mapping from key to a numpy, torch or Paddle tensor, in the model's layout. A `Checkpoint` will do.
        strict: If True, missing and unexpected keys are errors. If False, they are only listed in the result.

    Returns:
        A `LoadResult`, which unpacks as `(missing_keys, unexpected_keys)`.

    Raises:
        MismatchError: A shape or dtype does not fit, or with `strict`, a key does not.
        LayoutError: `state` comes from the other framework's file, and its square weights would load untransposed.
    """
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
        f"{source.label} is in the {source.layout} layout, and set_state_dict does not transpose {some(linear, 3)}. "
        "Use xc.load, which transposes them, or takes them as they are if you pass layout='same'."
    )
    if source.files or source.converted_from:
        raise LayoutError(doubt, keys=linear)
    return source.noting(*warn([doubt]))  # a dict's tensors may have been laid out for this model
