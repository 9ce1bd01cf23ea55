"""The options that commands share, and their values as the library takes them."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from click import option

import xframe_ckpt as xc
from xframe_ckpt.base import CheckpointError, SourceError
from xframe_ckpt.base.remote.stores import without_secrets
from xframe_ckpt.base.storage import files_read
from xframe_ckpt.formats.folders import WEIGHT_SUFFIXES

Decorator = Callable[[Any], Any]

_FACTORY = re.compile(r"(?P<module>[A-Za-z_][\w.]+):(?P<name>[A-Za-z_][\w.]*)")  # one letter would be a drive


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda decorated, decorator: decorator(decorated), reversed(decorators), command)


select = option("--select", metavar="PREFIX", help="Take only the keys under PREFIX, and remove it from them.")
dtype = option(
    "--dtype",
    metavar="DTYPE",
    help="Cast floating-point tensors to DTYPE, such as bfloat16, float16 or float32. Quantized weights are "
    "dequantized.",
)
distributed = option(
    "--distributed",
    is_flag=True,
    help="Share the work among the processes that torchrun or paddle.distributed.launch started.",
)
layouts = _together(
    option("--to", metavar="torch|paddle", help="The framework to write the weights for."),
    option(
        "--layout",
        metavar="torch|paddle|same",
        help="The framework that the source is stored for, if it does not say so itself. 'same' turns the layout "
        "conversion off.",
    ),
    option(
        "--role",
        "roles",
        metavar="PATTERN=ROLE",
        multiple=True,
        help="Say how the source stores the matrices whose keys match PATTERN, in which * matches anything. ROLE is "
        "linear_out_in (as a torch Linear), linear_in_out (as a Paddle Linear) or keep (never transposed, as an "
        "embedding). Repeatable.",
    ),
    option("--guess", is_flag=True, help="If a matrix's role is unknown, take the proposed one instead of stopping."),
)
like = option(
    "--like",
    metavar="MODEL",
    help="The model that will load the output, whose layers show what to transpose: a checkpoint of it, or "
    "package.module:factory, a class or function that builds it.",
)
renaming = _together(
    option("--recipe", metavar="NAME", help="Convert to or from another library's keys. `recipes` lists the names."),
    option(
        "--rules",
        metavar="FILE",
        multiple=True,
        help="Run the rules in this TOML file, such as one that `match` wrote. Repeatable.",
    ),
    option("--reverse", is_flag=True, help="Undo the --rules files instead. Sizes that they lack come from --like."),
    option(
        "--rename",
        metavar="OLD=NEW",
        multiple=True,
        help="Rename the keys that match OLD, as in 'model.*=net.*'. Runs after --rules. Repeatable.",
    ),
    option(
        "--drop",
        metavar="PATTERN",
        multiple=True,
        help="Leave out the keys that match, as in 'head.*'. Runs before --rules. Repeatable.",
    ),
)
folders = _together(
    option(
        "--format",
        metavar="NAME",
        help="The format of an output folder's weights: safetensors, pdparams or torch. The default is pdparams when "
        "converting to Paddle, and otherwise safetensors.",
    ),
    option(
        "--max-shard-size",
        metavar="SIZE",
        help="Split an output folder's weights into files of at most SIZE, such as 5GB or 500MiB.",
    ),
)
writing = _together(
    option("--dry-run", is_flag=True, help="Show what would be done, and write nothing."),
    option("--overwrite", is_flag=True, help="Replace an existing output, once the new one is complete."),
)


def as_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The options of `layouts`, `like` and `renaming` as keyword arguments, and any others as they are."""
    arguments = {name: value for name, value in options.items() if name not in ("reverse", "rename", "drop")}
    arguments["roles"] = dict(_pairs("--role", "PATTERN=ROLE", options["roles"]))
    arguments["like"] = model_or_source(options["like"])
    if "cut" in options:
        arguments["plan"] = [dict(_pairs("--cut", "PATTERN=CUT", arguments.pop("cut"))), options["plan"]]
    if "rules" in options:
        if options["reverse"] and not options["rules"]:
            raise CheckpointError("--reverse needs --rules FILE.")
        files = xc.Rules(options["rules"])
        arguments["rules"] = [
            [xc.Drop(text) for text in options["drop"]],
            files.inverse(arguments["like"]) if options["reverse"] else files,
            [xc.Rename(old, new) for old, new in _pairs("--rename", "OLD=NEW", options["rename"])],
        ]
    return arguments


def _pairs(flag: str, shape: str, texts: Sequence[str]) -> list[tuple[str, str]]:
    for text in texts:
        if "=" not in text:
            raise CheckpointError(f"{flag} takes {shape}, and {without_secrets(text)!r} has no '='.")
    return [(left, right) for left, _, right in (text.rpartition("=") for text in texts)]


def model_or_source(text: str | None) -> Any:
    """What `package.module:factory` returns when it is called; any other text as it is."""
    if not text or os.path.exists(text):
        return text
    module, _, name = text.rpartition(".")
    if _FACTORY.fullmatch(f"{module}:{name}") and not text.endswith(WEIGHT_SUFFIXES):
        raise SourceError(f"{text} does not exist. If it is a class or function, write {module}:{name}.")
    return model(text) if _FACTORY.fullmatch(text) else text


def model(text: str) -> Any:
    parts = _FACTORY.fullmatch(text)
    if not parts:
        raise SourceError(f"{text!r} should be package.module:factory, naming a class or function that gives a model.")
    sys.path.insert(0, os.getcwd())  # as `python -m` would
    try:
        factory: Any = importlib.import_module(parts["module"].removesuffix(".py"))
        files_read().add(Path(getattr(factory, "__file__", None) or ""))
        for name in parts["name"].split("."):
            factory = getattr(factory, name)
        return factory()
    except Exception as error:  # the user's own code, so anything can go wrong
        raise SourceError(f"Cannot build {text}: {type(error).__name__}: {error}") from error
