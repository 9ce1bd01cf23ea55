"""Turning the text of the command's options into the library's arguments."""

import importlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xframe_ckpt as xc
from xframe_ckpt.base import CheckpointError, SourceError
from xframe_ckpt.base.remote.stores import without_secrets
from xframe_ckpt.base.storage import files_read
from xframe_ckpt.formats.folders import WEIGHT_SUFFIXES

_FACTORY = re.compile(r"(?P<module>[A-Za-z_][\w.]+):(?P<name>[A-Za-z_][\w.]*)")  # one letter would be a drive


def as_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The options of `layouts`, `like` and `renaming` as keyword arguments, and any others as they are."""
    arguments = {name: value for name, value in options.items() if name not in ("reverse", "rename", "drop")}
    arguments["roles"] = dict(_pairs("--role", "PATTERN=ROLE", options["roles"]))
    arguments["like"] = model_or_source(options["like"])
    if "cut" in options:
        arguments["plan"] = [dict(_pairs("--cut", "PATTERN=CUT", arguments.pop("cut"))), options["plan"]]
    if "rules" in options:
        if options["reverse"] and not options["rules"]:
            raise CheckpointError("--reverse needs --rules FILE, whose rules it undoes.")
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
    parts = _FACTORY.fullmatch(text)
    return _built(parts["module"], parts["name"]) if parts else text


def _built(module: str, factory_name: str) -> Any:
    sys.path.insert(0, os.getcwd())  # as `python -m` would
    try:
        factory: Any = importlib.import_module(module.removesuffix(".py"))
        files_read().add(Path(getattr(factory, "__file__", None) or ""))
        for name in factory_name.split("."):
            factory = getattr(factory, name)
        return factory()
    except Exception as error:  # the user's own code, so anything can go wrong
        raise SourceError(f"Cannot build {module}:{factory_name}: {type(error).__name__}: {error}") from error
