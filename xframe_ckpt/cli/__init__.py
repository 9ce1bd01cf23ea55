"""The `xframe-ckpt` command: a thin shell over the library's calls."""

import gc
import os
import signal
import sys
import traceback
from contextlib import suppress


def main() -> None:
    # The executor has its own threads. numpy's would spin on the same cores while the job starts.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # importing and planning make many objects, and little garbage
    from xframe_ckpt.cli.commands import app
    from xframe_ckpt.cli.running import ERROR

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a kill cleans up as Ctrl-C does
    with suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="xframe-ckpt", windows_expand_args=False)  # a `*` is for keys, not for files
    except Exception:  # a bug of ours. Python's own status would be 1, which here means that a difference was found
        traceback.print_exc()
        sys.exit(ERROR)
    finally:
        gc.freeze()  # or the interpreter would search every object once more as it exits
