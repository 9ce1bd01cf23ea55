"""A plan for loading one part, and carrying out several so that all change or none does."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple

from xframe_ckpt.base.signals import uninterrupted
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.models.writing import Write, write


class Outcome(NamedTuple):
    notes: Sequence[str] = ()
    result: LoadResult | None = None  # a model's
    has_lost_values: bool = False  # for any other part: some were too large for its dtype


class Regrouping(NamedTuple):
    """How a saved optimizer's parameter groups became the live one's."""

    saved_count: int
    sources: Sequence[int | None]  # for each live group, the saved one whose settings it takes


class PartPlan:
    """Made once all the checks have passed. A subclass is frozen, and overrides the phases that it needs."""

    def attempt(self, undo: ExitStack) -> "PartPlan":
        """First: run the part's own code, which may fail. Whatever it changes can be taken back through `undo`."""
        return self

    def writes(self) -> Sequence[Write]:
        """Second: the values to copy into its tensors, together with those of all the other parts."""
        return ()

    def finish(self, overflowed: Sequence[str]) -> Outcome:
        """Last: whatever needs the tensors in place. It is told the keys of the writes whose values were too large."""
        return Outcome()


def run_plans(
    plans: Mapping[str, PartPlan], context: Callable[[str], AbstractContextManager[object]] = nullcontext
) -> dict[str, Outcome]:
    """`context(name)` is entered around each part's own code."""
    with uninterrupted():
        with ExitStack() as undo:
            attempted = {}
            for name, plan in plans.items():
                with context(name):
                    attempted[name] = plan.attempt(undo)
            undo.pop_all()
        writes = [(name, each) for name, plan in attempted.items() for each in plan.writes()]
        lost = list(itertools.compress(writes, write([each for _, each in writes])))
        return {name: plan.finish([each.key for own, each in lost if own == name]) for name, plan in attempted.items()}
