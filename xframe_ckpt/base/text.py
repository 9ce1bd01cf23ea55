"""Text for reports and errors. Text from a file passes through here, so that a terminal only shows it."""

import difflib
import re
from collections.abc import Iterable, Sequence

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
    """The pattern that a key shares with the same key in other layers.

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
        group[0]
        if len(group) == 1
        else (f"{cells[0]} (x{len(group)})", *map(_shared_text, cells[1:], _other_columns(group)))
        for cells, group in groups.items()
    ]
    return table(merged, header, indent)


def _other_columns(group: list[Sequence[object]]) -> list[set[str]]:
    return [set(map(str, column)) for column in list(zip(*group))[1:]]


def _shared_text(pattern: str, cells: set[str]) -> str:
    return cells.pop() if len(cells) == 1 else pattern
