"""The executor's sizes, in one object that is read at each use, so that tests can shrink them."""

import os
from dataclasses import dataclass

from xframe_ckpt.base.storage import remote_files

# Launchers say in these how many processes share this machine.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "PADDLE_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


@dataclass
class Tuning:
    band_bytes: int = 2 << 20  # one transfer on the host: small enough to stay in the processor's cache
    block_bytes: int = 24 << 20  # a transposed block that is gathered before it is written to a file
    blocks_at_once: int = 3
    remote_blocks_at_once: int = 5  # enough to keep every connection busy
    device_bytes: int = 8 << 20  # one transfer to or from a device
    shortest_read_bytes: int = 1024  # of a transposed block; short reads cost far less than short writes
    gap_bytes: int = 4096  # the system reads whole pages, so skipping a smaller gap saves nothing
    small_plane: int = 32 * 32  # in elements; numpy transposes anything smaller as fast as our kernel
    most_threads: int = 16  # more only wait for memory, or for each other
    most_writers: int = 5  # a file takes one write at a time, and each thread holds a few bands

    @property
    def reads_wait(self) -> bool:
        """Whether a remote file is open. If so, jobs use many threads and long reads, however few the cores."""
        return bool(remote_files)

    def threads(self) -> int:
        """This process's share of the cores that it may run on."""
        machine = os.cpu_count() or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
        ranks = next((int(text) for name in _LOCAL_RANKS if (text := os.environ.get(name, "")).isdecimal()), 1)
        return max(1, min(allowed // max(ranks, 1), self.most_threads))


TUNING = Tuning()
