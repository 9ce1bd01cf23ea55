r"""Key patterns. A pattern matches whole keys, and is also a template for another pattern's captures.

`*` is any run of characters, `{name}` one dotted segment, `{name*}` several, and `{name+1}` a number that is
one more than `name`. A backslash makes the next character literal.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

from xframe_ckpt.base import CheckpointError, RuleError, did_you_mean

Captures = Mapping[str, str]
Value = TypeVar("Value")

_TOKEN = re.compile(r"\\(?P<escaped>.)|(?P<star>\*)|\{(?P<name>[A-Za-z_]\w*)(?P<more>\*|[+-]\d{1,9})?\}|[{}\\]", re.S)
_NUMBER = r"0|[1-9][0-9]{0,17}"


class _Capture(NamedTuple):
    name: str
    regex: str
    offset: int = 0
    text: str = "*"


def escape(key: str) -> str:
    """The pattern that matches only `key`."""
    return re.sub(r"[*{}\\]", r"\\\g<0>", key)


class Pattern:
    """
    >>> captures = pattern("stages.{n}.*").match("stages.0.conv.weight")
    >>> pattern("layer{n+1}.*").fill(captures)
    'layer1.conv.weight'
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._parts = _parse(text)
        self._captures = [part for part in self._parts if isinstance(part, _Capture)]
        self.names = {capture.name for capture in self._captures}
        self.literal = None if self.names else self.fill({})
        self.regex = "".join(re.escape(part) if isinstance(part, str) else f"({part.regex})" for part in self._parts)

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.regex, re.S)

    def match(self, key: str) -> Captures | None:
        found = self._compiled.fullmatch(key)
        if not found:
            return None
        captures: dict[str, str] = {}
        for capture, text in zip(self._captures, found.groups()):
            value = str(int(text) - capture.offset) if capture.offset else text
            if captures.setdefault(capture.name, value) != value or (capture.offset and int(value) < 0):
                return None
        return captures

    def fill(self, captures: Captures) -> str:
        return "".join(part if isinstance(part, str) else self._value(part, captures) for part in self._parts)

    def bound(self, captures: Captures) -> str:
        """The pattern with these captures made literal, and any others left as they are."""

        def text(part: _Capture) -> str:
            return escape(self._value(part, captures)) if part.name in captures else part.text

        return "".join(escape(part) if isinstance(part, str) else text(part) for part in self._parts)

    def _value(self, capture: _Capture, captures: Captures) -> str:
        value = captures[capture.name]
        if not capture.offset:
            return value
        if not re.fullmatch(_NUMBER, value) or int(value) + capture.offset < 0:
            raise RuleError(f"{self.text!r} adds {capture.offset} to {value!r}, which gives no layer number.")
        return str(int(value) + capture.offset)


def _parse(text: str) -> list[str | _Capture]:
    parts: list[str | _Capture] = []
    position = stars = 0
    for token in _TOKEN.finditer(text):
        parts.append(text[position : token.start()])
        position = token.end()
        if token["escaped"]:
            parts.append(token["escaped"])
        elif token["star"]:
            stars += 1
            parts.append(_Capture(f"* number {stars}", ".*"))
        elif not token["name"]:
            raise RuleError(
                f"The pattern {text!r} has a stray {token[0]!r}. Patterns are not regular expressions: "
                "write *, {name}, {name*} or {name+1}, or put a backslash before a literal one."
            )
        elif token["more"] in (None, "*"):
            parts.append(_Capture(token["name"], ".+" if token["more"] else "[^./]+", 0, token[0]))
        else:
            parts.append(_Capture(token["name"], _NUMBER, int(token["more"]), token[0]))
    return [*parts, text[position:]]


@lru_cache(maxsize=4096)
def pattern(text: str) -> Pattern:
    return Pattern(text)


def any_ending(patterns: Iterable[str]) -> re.Pattern[str]:
    """A regex whose `search` finds any of `patterns` at the end of a key, under any prefix."""
    choices = "|".join(pattern(text).regex for text in patterns) or "(?!)"
    return re.compile(rf"(?<![^./])(?:{choices})\Z", re.S)


def first_match(by_pattern: Mapping[str, Value], key: str) -> Value | None:
    """The value of the first pattern that matches `key`."""
    return next((value for text, value in by_pattern.items() if pattern(text).match(key) is not None), None)


def check_all_match(what: str, patterns: Iterable[str], keys: Collection[str], error: type[CheckpointError]) -> None:
    for text in patterns:
        if all(pattern(text).match(key) is None for key in keys):
            raise error(f"{what} {text!r} matches no key.{did_you_mean(text, keys)}")
