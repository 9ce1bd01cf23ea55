"""The options that commands share, and their values as the library takes them."""

import importlib
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import xframe_ckpt as xc
from xframe_ckpt.errors import CheckpointError, SourceError

_FACTORY = re.compile(r"(?P<module>[A-Za-z_][\w.]+):(?P<name>[A-Za-z_][\w.]*)")

Source = Annotated[str, Argument(help="A file, a folder or hf://owner/name.", show_default=False)]
Output = Annotated[str, Argument(help="A file, whose suffix picks the format, or a folder.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Report as JSON.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would be done, and write nothing.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output, once the new one is whole.")]
Select = Annotated[str | None, Option(metavar="PREFIX", help="Take only the keys under PREFIX, without it.")]
To = Annotated[str | None, Option(metavar="torch|paddle", help="The layout to write.")]
Layout = Annotated[
    str | None,
    Option(metavar="torch|paddle|same", help="The source's layout, if it does not say. 'same' changes no layout."),
]
Roles = Annotated[
    list[str] | None,
    Option("--role", metavar="PATTERN=ROLE", help="How the source stores these: linear_out_in, linear_in_out or keep."),
]
Guess = Annotated[bool, Option("--guess", help="Accept the proposed roles for matrices that nothing settles.")]
Like = Annotated[
    str | None,
    Option(metavar="MODEL", help="The destination: package.module:factory, which is called, or a checkpoint of it."),
]
DType = Annotated[str | None, Option("--dtype", metavar="DTYPE", help="Cast floating tensors, as to bfloat16.")]
MaxShardSize = Annotated[str | None, Option(metavar="SIZE", help="Shard a folder's weights, as at 2GB.")]
Recipe = Annotated[str | None, Option(metavar="NAME", help="Go to or from a library's key names; see `recipes`.")]
Distributed = Annotated[
    bool, Option("--distributed", help="Share the work among the ranks of torchrun or paddle.distributed.launch.")
]
RuleFiles = Annotated[list[Path] | None, Option("--rules", metavar="FILE", help="Run the rules in this TOML file.")]
Reverse = Annotated[bool, Option("--reverse", help="Run the inverse of the rule files.")]
Renames = Annotated[list[str] | None, Option("--rename", metavar="OLD=NEW", help="Rename keys, after the rule files.")]
Drops = Annotated[list[str] | None, Option("--drop", metavar="PATTERN", help="Leave keys out, before any other rule.")]


def _pairs(flag: str, shape: str, texts: list[str] | None) -> list[tuple[str, str]]:
    for text in texts or ():
        if "=" not in text:
            raise CheckpointError(f"{flag} takes {shape}, and {text!r} has no '='.")
    return [(left, right) for left, _, right in (text.rpartition("=") for text in texts or ())]


def roles(texts: list[str] | None) -> dict[str, str]:
    return dict(_pairs("--role", "PATTERN=ROLE", texts))


def rules(
    files: list[Path] | None, reverse: bool, renames: list[str] | None, drops: list[str] | None, like: Any
) -> "xc.Rules":
    if reverse and not files:
        raise CheckpointError("--reverse needs --rules FILE.")
    from_files = xc.Rules(files or ())
    renaming = [xc.Rename(old, new) for old, new in _pairs("--rename", "OLD=NEW", renames)]
    return xc.Rules([map(xc.Drop, drops or ()), from_files.inverse(like) if reverse else from_files, renaming])


def model_or_source(text: str | None) -> Any:
    """What `package.module:factory` returns when it is called; any other text as it is."""
    parts = _FACTORY.fullmatch(text or "")
    if not parts or os.path.exists(str(text)):
        return text
    sys.path.insert(0, os.getcwd())  # as `python -m` would
    try:
        factory: Any = importlib.import_module(parts["module"])
        for name in parts["name"].split("."):
            factory = getattr(factory, name)
        return factory()
    except Exception as error:  # the user's own code, so anything can go wrong
        raise SourceError(f"Cannot build {text}: {type(error).__name__}: {error}") from error
