"""The `xframe-ckpt` command: a thin shell over the library's calls."""

import signal
import sys
from contextlib import suppress

from xframe_ckpt.cli.commands import app


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a kill cleans up as Ctrl-C does
    with suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="xframe-ckpt", windows_expand_args=False)  # a `*` is for keys, not for files
