"""Running tasks on several threads, with progress and Ctrl-C."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, TypeVar

from xframe_ckpt.base.signals import interruptions_into
from xframe_ckpt.base.storage import CONNECTIONS
from xframe_ckpt.tensors import scratch
from xframe_ckpt.tensors.tuning import TUNING

Result = TypeVar("Result")
Task = tuple[Callable[[], object], int]  # the work, and how many bytes of progress it is

# Called with the bytes that were just done, and the bytes that were just added to the job.
progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)

_worker = threading.local()


class Job(NamedTuple):
    report: Callable[[int], None]
    failures: list[BaseException]  # work stops at the first, which is raised when the job ends


def is_in_task() -> bool:
    return bool(getattr(_worker, "busy", False))


@contextmanager
def job(total_bytes: int, *, has_helpers: bool) -> Iterator[Job]:
    """With helper threads, Ctrl-C waits for the end of the block, or a helper could outlive its file."""
    notify = (None if is_in_task() else progress.get()) or (lambda done, added: None)
    failures: list[BaseException] = []
    notify(0, total_bytes)
    with interruptions_into(failures) if has_helpers else nullcontext():
        yield Job(lambda done: notify(done, 0), failures)
    if total_bytes > TUNING.band_bytes and not is_in_task():
        scratch.release()
    if failures:
        raise failures[0]


def run(tasks: Iterable[Task], total_bytes: int, count: int = 1, *, writes_files: bool = False) -> None:
    """Run the tasks for `count` tensors. On an error or Ctrl-C, no task is still running when this raises."""
    nested, queue, lock = is_in_task(), iter(tasks), threading.Lock()
    # Small tensors are all Python's work, so threads would only wait for the GIL.
    is_worth_it = not nested and total_bytes > max(TUNING.band_bytes, count * TUNING.band_bytes // 64)
    most = min(TUNING.threads(), TUNING.most_writers) if writes_files else TUNING.threads()
    extra = min(most - 1, total_bytes // TUNING.band_bytes) if is_worth_it else 0
    if TUNING.reads_wait and not nested:
        extra = min(CONNECTIONS - 1, count - 1 + total_bytes // TUNING.band_bytes)

    def work(own: Job) -> None:
        _worker.busy = True
        try:
            while not own.failures:
                with lock:
                    task = next(queue, None)
                if task is None:
                    break
                task[0]()
                own.report(task[1])
        except BaseException as error:
            own.failures.append(error)
        finally:
            _worker.busy = nested

    with job(total_bytes, has_helpers=extra > 0) as own:
        helpers = [threading.Thread(target=work, args=[own]) for _ in range(extra)]
        for helper in helpers:
            helper.start()
        work(own)
        for helper in helpers:
            helper.join()


def results(calls: Sequence[tuple[Callable[[], Result], int]]) -> list[Result]:
    """The results of (call, bytes) pairs, run as tasks."""
    found: dict[int, Result] = {}

    def keep(index: int) -> None:
        found[index] = calls[index][0]()

    sizes = [size for _, size in calls]
    run(((partial(keep, index), size) for index, size in enumerate(sizes)), sum(sizes), len(calls))
    return [found[index] for index in range(len(calls))]
