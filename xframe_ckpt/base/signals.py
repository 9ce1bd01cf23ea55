"""Keeping Ctrl-C and SIGTERM out of steps that must not stop halfway, and cleaning up after them."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

_cleanups: list[Callable[[], None]] = []  # the main thread's


@contextmanager
def _intercepted(receive: Callable[[int, Callable[[], object]], object]) -> Iterator[None]:
    """On SIGINT and SIGTERM, call `receive` with the signal's number and a function that runs the old handler."""
    if threading.current_thread() is not threading.main_thread():  # only that one is ever interrupted
        yield
        return
    handlers = {
        int(number): handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if callable(handler := signal.getsignal(number))  # anything else is not Python's to restore
    }
    for number in handlers:
        signal.signal(number, lambda number, frame: receive(number, partial(handlers[number], number, frame)))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver SIGINT and SIGTERM when the block ends."""
    pending: dict[int, Callable[[], object]] = {}
    try:
        with _intercepted(pending.setdefault):
            yield
    finally:
        with ExitStack() as stack:  # what one handler raises must not lose the other signal
            for handle in reversed(pending.values()):
                stack.callback(handle)


def _terminate(number: int, frame: object) -> None:
    """Raises nothing, since an exception could be caught, or wait for ranks that are gone."""
    try:
        for clean in reversed(_cleanups):
            clean()
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


@contextmanager
def cleaning_up(clean: Callable[[], None]) -> Iterator[None]:
    """Call `clean` when the block ends, or before the process dies of a SIGTERM that the program does not handle.

    Within the block, `uninterrupted` holds back that SIGTERM too.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            _cleanups.append(clean)
            stack.callback(_cleanups.remove, clean)
            # A container's first process does not die of an unhandled signal, so its save must go on.
            if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and os.getpid() != 1:
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
        try:
            yield
        finally:
            with uninterrupted():
                clean()


@contextmanager
def interruptions_into(errors: list[BaseException]) -> Iterator[None]:
    """What the handlers of SIGINT and SIGTERM raise goes into `errors`, and not into the running code."""

    def receive(number: int, handle: Callable[[], object]) -> None:
        try:
            handle()
        except BaseException as error:
            errors.append(error)

    with _intercepted(receive):
        yield
