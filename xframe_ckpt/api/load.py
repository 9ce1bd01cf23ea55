"""Loading into live models, and their state dicts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xframe_ckpt.api import processes as teams
from xframe_ckpt.api import sources
from xframe_ckpt.api.sources import Source
from xframe_ckpt.base.errors import LayoutError, MismatchError, check_choice, warned
from xframe_ckpt.base.text import some
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.checkpoint.entry import REPLICATED
from xframe_ckpt.models.adapter import adapter_of
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.loading import Load
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.rules.sequence import RuleSource
from xframe_ckpt.tensors.leaves import Held
from xframe_ckpt.tensors.shards import check_rank
from xframe_ckpt.transforms.diffs import lora
from xframe_ckpt.transforms.diffs.chain import check_not_diff
from xframe_ckpt.transforms.parallel import ranks
from xframe_ckpt.transforms.parallel.plans import Plan, PlanSource
from xframe_ckpt.transforms.pipeline import Steps
from xframe_ckpt.transforms.recipes import catalogue

ON_MISMATCH = ("error", "skip")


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

    If the model is spread over processes, all of them must make the call, and each reads its own blocks.
    """
    check_choice("on_mismatch", on_mismatch, ON_MISMATCH)
    is_shard = tp_size is not None or tp_rank is not None
    live = LiveModel(model, whole=not is_shard)

    def checked() -> Load:
        steps, stated = Steps(layout, roles, rules, guess, recipe), Plan.of(plan, live.outer)
        opened = check_not_diff(sources.open_planned(source, stated)).select(select or "")
        _, checkpoint = steps.located(opened, live.adapter.name, live.outer, search=select is None)
        if is_shard:
            checkpoint = _own_shard(checkpoint, stated, tp_size, tp_rank)
        try:
            return prepared(live, checkpoint, steps, strict, on_mismatch)
        except MismatchError as error:
            raise MismatchError(f"{error}{'' if recipe else catalogue.hint(checkpoint)}") from None

    return teams.for_model(live).agree(checked).run()


def prepared(live: LiveModel, checkpoint: Checkpoint, steps: Steps, strict: bool, on_mismatch: str) -> Load:
    """The layout step and all the checks, for a checkpoint that `steps` has renamed."""
    at_home = steps.layout == "same" or checkpoint.layout in (None, live.adapter.name)
    checkpoint = steps.laid_out(checkpoint, live.adapter.name, live.outer, is_model=True)
    # A model may use its embedding as the output head without giving it a second key.
    embeddings = {
        checkpoint[key] for key, e in live.outer.entries.items() if e.layer == "embedding" and key in checkpoint
    }
    checkpoint = checkpoint.only(key for key in checkpoint if key in live.outer or checkpoint[key] not in embeddings)
    lora.check_ties(checkpoint, live.outer)
    return Load(live, checkpoint, strict=strict, on_mismatch=on_mismatch, offer_unexpected=at_home)


def _own_shard(checkpoint: Checkpoint, plan: Plan, tp_size: Any, tp_rank: Any) -> Checkpoint:
    check_rank(tp_size, tp_rank)
    whole, model = ranks.prepared(checkpoint, plan, tp_size), dict(plan.like or {})
    kept_whole = {
        key: replace(entry, cut=REPLICATED)
        for key, entry in whole.entries.items()
        if key in model and sorted(model[key].shape) == sorted(entry.shape)
    }
    if tp_size > 1 and kept_whole.keys() == model.keys() & whole.keys():
        whole = whole.noting(f"The model has whole shapes, not those of one of {tp_size} ranks, so nothing was cut.")
    return ranks.one_rank(whole.updated(kept_whole), tp_size, tp_rank)


def state_dict(model: Any, *, keep_vars: bool = False) -> dict[str, Any]:
    """The model's state dict: its live parameters and buffers if `keep_vars`, and otherwise detached tensors.

    An entry that an attached rule has changed is a detached copy either way.
    """
    adapter = adapter_of(model)
    members = {Held.of(adapter, member.tensor): member.tensor for member in adapter.members(model) if member.has_shape}

    def entry(value: Any) -> Any:
        if not adapter.owns(value):
            return value
        if not keep_vars:
            return adapter.detached(value)
        return value if id(value) in own else members.get(Held.of(adapter, value), value)

    own = {id(member.tensor) for member in adapter.members(model)}
    state: dict[str, Any] = tree.mapped(adapter.state_dict(model), entry)
    return state


def set_state_dict(model: Any, state: Mapping[str, Any], *, strict: bool = False) -> LoadResult:
    """The inverse of `state_dict`: no layout step, and keys as they are. All is checked before any write."""
    live = LiveModel(model)
    source = _with_layout_checked(check_not_diff(sources.open(state)), live.outer)
    return Load(live, source, strict=strict, allow_empty=True).run()


def _with_layout_checked(source: Checkpoint, model: Checkpoint) -> Checkpoint:
    """The other framework's linear weights fit as they are only if they are square, and are then wrong."""
    if source.layout in (None, model.layout):
        return source
    linear = [
        key
        for key, entry in model.entries.items()
        if entry.is_linear and key in source and source.entries[key].role != entry.role
    ]
    if not linear or any(len(set(model[key].shape)) > 1 for key in linear):
        return source
    doubt = (
        f"{source.label} is {source.layout}'s, and set_state_dict does not transpose {some(linear, 3)}. "
        "xc.load does; with layout='same', it takes them as they are."
    )
    if source.files:
        raise LayoutError(doubt)
    return source.noting(*warned([doubt]))  # a dict's tensors may have been laid out for this model
