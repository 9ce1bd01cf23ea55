"""A plan for loading one part, and carrying out several so that all change or none does."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple

from xframe_ckpt.base.signals import uninterrupted
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.models.writing import Write, write


class Outcome(NamedTuple):
    notes: Sequence[str] = ()
    result: LoadResult | None = None  # a model's


class PartPlan:
    """Made once all the checks have passed. A subclass is frozen, and overrides the phases that it needs."""

    def attempt(self, undo: ExitStack) -> "PartPlan":
        """First: run the part's own code, which may fail. Whatever it changes can be taken back through `undo`."""
        return self

    def writes(self) -> Sequence[Write]:
        """Second: the values to copy into its tensors, together with those of all the other parts."""
        return ()

    def finish(self) -> Outcome:
        """Last: whatever needs the tensors in place."""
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
        write([each for plan in attempted.values() for each in plan.writes()])
        return {name: plan.finish() for name, plan in attempted.items()}
