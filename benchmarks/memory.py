"""The most memory that a block of code adds, on the host and on the current CUDA device."""

import re
import threading
from pathlib import Path


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def reset_host_peak():
    """False where the kernel keeps no peak that can be reset, as in some containers."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return "VmHWM" in Path("/proc/self/status").read_text()


class PeakMemory:
    """Leaves the bytes in `host` and `device`. `cuda` is torch.cuda, or None where there is no device.

    It samples as well as reading the exact peaks, because some loaders allocate behind torch's back.
    """

    def __init__(self, cuda):
        self.cuda, self.host, self.device = cuda, 0, 0
        self._done, self._thread = threading.Event(), threading.Thread(target=self._watch)

    def __enter__(self):
        if self.cuda:
            self.cuda.empty_cache()  # or cached blocks would pass for no memory
            self.cuda.reset_peak_memory_stats()
            self._reserved, self._free = self.cuda.memory_reserved(), self.cuda.mem_get_info()[0]
            self._index = self.cuda.current_device()
        self._has_peak, self._resident = reset_host_peak(), resident()
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._done.set()
        self._thread.join()
        self._sample()
        if self._has_peak:
            self.host = max(self.host, resident("VmHWM") - self._resident)
        if self.cuda:
            self.device = max(self.device, self.cuda.max_memory_reserved() - self._reserved)

    def _watch(self):
        while not self._done.wait(0.02):
            self._sample()

    def _sample(self):
        self.host = max(self.host, resident() - self._resident)
        if self.cuda:
            self.device = max(self.device, self._free - self.cuda.mem_get_info(self._index)[0])
