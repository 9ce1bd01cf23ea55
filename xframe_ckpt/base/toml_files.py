"""The TOML that we read: our own data files, and users' rule files and plans, which have a version."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xframe_ckpt.base.errors import RuleError, check_choice
from xframe_ckpt.base.storage import LocalFile

VERSION = 1


def _parsed(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return dict(tomllib.loads(text))


def read_toml(path: Path, sections: Sequence[str]) -> tuple[dict[str, Any], str]:
    """A user's versioned TOML file, and its text."""
    try:
        text = LocalFile(path).read_text_file().decode("utf-8-sig")
        data = _parsed(text)
    except UnicodeDecodeError:
        raise RuleError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise RuleError(f"{path} is not valid TOML: {error}.") from None
    for name in data:
        check_choice(f"{path}: a top-level name", name, ("version", *sections), RuleError)
    if type(data.get("version")) is not int or data["version"] < 1:
        raise RuleError(f"{path} must start with the line: version = {VERSION}")
    if data["version"] > VERSION:
        raise RuleError(f"{path} has version {data['version']}. Upgrade xframe_ckpt to read it.")
    return data, text


def read_shipped(path: Path) -> dict[str, Any]:
    """One of our own data files."""
    return _parsed(path.read_text("utf-8"))
