"""Starts multi-process jobs in a network namespace of their own.

Both frameworks' rendezvous stores listen on every address, even when they are given 127.0.0.1.
"""

import os
import socket
import struct
import subprocess
import sys

_ISOLATED = ["unshare", "--map-root-user", "--net"]
_SET_FLAGS, _UP = 0x8914, 0x1


def launch(framework, ranks, folder, *arguments):
    """Run a script, or `-m MODULE`, on `ranks` processes. Gives the exit status and all that was printed."""
    import pytest

    from kit import ENVIRONMENT

    if subprocess.run(" ".join([*_ISOLATED, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    if framework == "torch":
        launcher = ["torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    else:
        launcher = [
            "paddle.distributed.launch",
            f"--nproc_per_node={ranks}",
            "--host=127.0.0.1",
            f"--log_dir={folder}/logs",
        ]
    environment = {**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo", "OMP_NUM_THREADS": "1"}
    command = [*_ISOLATED, sys.executable, __file__, "-m", *launcher, *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=600)
    logs = [path.read_text() for path in sorted(folder.glob("logs/workerlog.*"))]
    return result.returncode, "\n".join([result.stdout, result.stderr, *logs])


if __name__ == "__main__":
    import fcntl

    fcntl.ioctl(socket.socket(), _SET_FLAGS, struct.pack("16sH14x", b"lo", _UP))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
