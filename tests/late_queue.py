"""An accelerator for machines without one: the adapters' own CUDA queues, on the CPU, with their copies held back."""

import contextlib
import importlib
import random
import threading
from functools import partial

import numpy as np

from xframe_ckpt.tensors.lookup import backend_named


class Late:
    """A copy happens only when its event is asked about, and later events may complete first."""

    def __init__(self, backend, device, log):
        super().__init__(backend, device)
        self.log, self.thread = log, threading.current_thread()

    def selected(self):
        return contextlib.nullcontext()

    def places(self):
        return [importlib.import_module("paddle").CPUPlace()] * 2

    def host_buffer(self, size):
        self.log.buffers += 1
        is_torch = self.backend.name == "torch"  # which cannot pin memory without CUDA
        return np.empty(size, np.uint8) if is_torch else super().host_buffer(size)

    def _hold(self, copy):
        assert threading.current_thread() is self.thread
        self.log.held.append(copy)

    def upload(self, bits, dtype):
        before = bits.tobytes()

        def check():
            assert bits.tobytes() == before, "a buffer was refilled while a copy was reading it"

        self._hold(check)
        return self.backend.copy(super().upload(bits, dtype))

    def upload_into(self, *arguments):
        self.log.direct += 1
        copy = partial(super().upload_into, *arguments)
        if self.backend.name == "torch":
            self._hold(copy)
        else:  # which goes by way of `upload`
            copy()

    def download(self, tensor, out):
        result = super().download(tensor, out)
        bits = result.copy()
        result.reshape(-1).view(np.uint8)[:] = 0xAB
        self._hold(lambda: np.copyto(result, bits))
        return result

    def record(self):
        return self.log.record()


class Log:
    def __init__(self):
        self.held, self.events, self.random = [], [], random.Random(0)
        self.buffers = self.direct = self.most_in_flight = 0

    def record(self):
        self.events.append(event := Event(self, self.held))
        self.held, self.most_in_flight = [], max(self.most_in_flight, len(self.events))
        return event


class Event:
    def __init__(self, log, copies):
        self.log, self.copies = log, copies

    def complete(self):
        if self in self.log.events:
            self.log.events.remove(self)
            while self.copies:
                self.copies.pop(0)()

    def query(self):
        if self.log.random.random() < 0.05:
            self.complete()
        return self not in self.log.events

    def synchronize(self):
        earlier = self.log.events[: self.log.events.index(self) + 1] if self in self.log.events else []
        for event in self.log.random.sample(earlier, len(earlier)):
            event.complete()


def pretend_device(fw, monkeypatch):
    """From now on, the framework's CPU tensors go through a late queue. Returns its log."""
    log, real = Log(), importlib.import_module(f"xframe_ckpt_{fw.name}.queues").CudaQueue
    kind = type("LateQueue", (Late, real), {})
    monkeypatch.setattr(type(backend_named(fw.name)), "queue", lambda self, device: kind(self, device, log))
    return log
