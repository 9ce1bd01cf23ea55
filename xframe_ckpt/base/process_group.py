"""Processes that do one job together. The frameworks supply the transport."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from xframe_ckpt.base.errors import CheckpointError, about

Result = TypeVar("Result")


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    all_gather: Callable[[Any], list[Any]] = lambda value: [value]

    def gather(self, step: Callable[[], Result]) -> list[Result]:
        """Every rank's result of `step`. If it fails on any, all raise the same error, so that none is left waiting."""
        if self.size == 1:
            return [step()]
        own: BaseException | None = None
        try:
            outcome: tuple[CheckpointError | None, Any] = (None, step())
        except BaseException as error:
            shared = (
                error if isinstance(error, CheckpointError) else CheckpointError(f"{type(error).__name__}: {error}")
            )
            own, outcome = error, (shared, None)
        try:
            outcomes = self.all_gather(outcome)
        except Exception as error:  # each transport has its own
            raise CheckpointError(f"Lost contact with another rank: {str(error)[:200]}") from own or error
        if isinstance(own, KeyboardInterrupt):
            raise own
        for rank, (failure, _) in enumerate(outcomes):
            if failure is not None:
                with about(f"On rank {rank}"):
                    raise failure from own
        return [result for _, result in outcomes]

    def run_on_all(self, step: Callable[[], Result]) -> Result:
        """This rank's own result, once `step` has succeeded on all of them."""
        results = []
        self.gather(lambda: results.append(step()))
        return results[0]

    def run_on_rank0(self, step: Callable[[], Result]) -> Result:
        """Only rank 0 runs `step`, and every rank gets its result."""
        results: list[Any] = self.gather(lambda: None if self.rank else step())
        first: Result = results[0]
        return first


SINGLE_PROCESS = ProcessGroup()
