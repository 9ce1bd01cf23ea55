"""Loading into live models, and their state dicts."""

from collections.abc import Mapping
from typing import Any

from xframe_ckpt.checkpoint import tree
from xframe_ckpt.errors import check_choice
from xframe_ckpt.jobs import sources
from xframe_ckpt.jobs.pipeline import Steps
from xframe_ckpt.jobs.sources import Source
from xframe_ckpt.models.adapter import adapter_of
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.loading import Load
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.rules import RuleSource
from xframe_ckpt.tensors.leaves import Held

ON_MISMATCH = ("error", "skip")


def load(
    model: Any,
    source: Source,
    *,
    strict: bool = True,
    layout: str | None = None,
    roles: Mapping[str, str] | None = None,
    rules: RuleSource = (),
    select: str | None = None,
    on_mismatch: str = "error",
    guess: bool = False,
) -> LoadResult:
    """Load any source, in either layout, into a torch or Paddle model, in place.

    Everything is checked before the model changes. `strict=False` allows missing and unexpected keys, and
    `on_mismatch="skip"` tensors of the wrong shape. The other options are those of `convert`.
    """
    check_choice("on_mismatch", on_mismatch, ON_MISMATCH)
    live = LiveModel(model)
    opened = sources.open(source).select(select or "")
    checkpoint = Steps(layout, roles, rules, guess).run(opened, live.adapter.name, live.outer, is_model=True)
    at_home = layout == "same" or (layout or opened.layout) in (None, live.adapter.name)
    return Load(live, checkpoint, strict=strict, on_mismatch=on_mismatch, offer_unexpected=at_home).run()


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
    return Load(LiveModel(model), sources.open(state), strict=strict, allow_empty=True).run()
