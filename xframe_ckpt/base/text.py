"""Words for reports and errors. Text from a file passes through here, so that it stays text."""

import difflib
import re
import shlex
from collections.abc import Iterable, Sequence
from contextvars import ContextVar

on_command_line: ContextVar[bool] = ContextVar("on_command_line", default=False)

_MOST_CANDIDATES = 2000  # difflib is slow, and a suggestion is only a courtesy


def printable(text: object) -> str:
    r"""Spell out control characters, which a terminal would obey.

    >>> print(printable("a\x1b[2J"))
    a\x1b[2J
    """
    text = str(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def option_name(name: str) -> str:
    if not on_command_line.get():
        return name
    return "--role" if name == "roles" else "--" + name.replace("_", "-")


def option(name: str, value: object = None, *, call: str = "", command: str = "") -> str:
    """Spell an option as the current caller would type it. `call` and `command` have it, if the current one may not.

    >>> option("strict", False), option("grow", True, call="apply_diff")
    ('strict=False', 'xc.apply_diff(..., grow=True)')
    """
    if not on_command_line.get():
        argument = f"{name}={'...' if value is None else repr(value)}"
        return f"xc.{call}(..., {argument})" if call else argument
    flag = option_name(name) + ("" if value is None or value is True else f" {shlex.quote(printable(value))}")
    return f"`xframe-ckpt {command} ... {flag}`" if command else flag


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def a_type(value: object) -> str:
    """
    >>> a_type(1), a_type("")
    ('an int', 'a str')
    """
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"


def byte_size(nbytes: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def some(items: Iterable[object], most: int = 5) -> str:
    """List the first few items and count the rest."""
    items = list(items)
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def nearest(word: str, candidates: Iterable[str]) -> str | None:
    pool = list(candidates)
    if len(pool) > _MOST_CANDIDATES:
        parts = set(word.split("."))
        pool = sorted(pool, key=lambda other: -len(parts.intersection(other.split("."))))
    matches = difflib.get_close_matches(word[:300], [name[:300] for name in pool[:_MOST_CANDIDATES]], 1)
    return matches[0] if matches else None


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    match = nearest(word, candidates)
    return "" if match is None else f" Did you mean {match!r}?"


def folded(key: str) -> str:
    """The pattern that a key shares with its twins in other layers.

    >>> folded("layers.11.fc2.weight")
    'layers.*.fc2.weight'
    """
    return re.sub(r"(?<![^./])\d+(?![^./])", "*", key)


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), indent: str = "") -> str:
    cells = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [min(max(map(len, column)), 72) for column in zip(*cells)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths)) for row in cells)
    return "\n".join(indent + line.rstrip() for line in lines)


def folded_table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), indent: str = "") -> str:
    """A table whose first column is a key. Rows that differ only in layer numbers become one."""
    groups: dict[tuple[str, ...], list[Sequence[object]]] = {}
    for row in rows:
        groups.setdefault(tuple(folded(str(cell)) for cell in row), []).append(row)
    merged = [
        group[0] if len(group) == 1 else (f"{cells[0]} (x{len(group)})", *map(_common, cells[1:], _rest(group)))
        for cells, group in groups.items()
    ]
    return table(merged, header, indent)


def _rest(group: list[Sequence[object]]) -> list[set[str]]:
    return [set(map(str, column)) for column in list(zip(*group))[1:]]


def _common(pattern: str, cells: set[str]) -> str:
    return cells.pop() if len(cells) == 1 else pattern
