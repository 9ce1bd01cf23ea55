"""Keeping Ctrl-C out of steps that must not stop halfway."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def _intercepted(receive: Callable[[Callable[[], object]], None]) -> Iterator[None]:
    """On SIGINT and SIGTERM, `receive` gets the call of their own handler, to make when and how it likes."""
    if threading.current_thread() is not threading.main_thread():  # only that one is ever interrupted
        yield
        return
    handlers = {
        int(number): handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if callable(handler := signal.getsignal(number))  # anything else is not Python's to restore
    }
    for number in handlers:
        signal.signal(number, lambda number, frame: receive(partial(handlers[number], number, frame)))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver SIGINT and SIGTERM when the block ends."""
    pending: list[Callable[[], object]] = []
    try:
        with _intercepted(pending.append):
            yield
    finally:
        if pending:
            pending[0]()


@contextmanager
def interruptions_into(errors: list[BaseException]) -> Iterator[None]:
    """What the handlers of SIGINT and SIGTERM raise goes into `errors`, and not into the running code."""

    def receive(handle: Callable[[], object]) -> None:
        try:
            handle()
        except BaseException as error:
            errors.append(error)

    with _intercepted(receive):
        yield
