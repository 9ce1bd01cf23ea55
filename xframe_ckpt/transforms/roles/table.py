"""What transformers, diffusers and timm know about their architectures, with none of them installed.

tools/make_table.py writes architectures.json, with a line for each. docs/extending.md has the fields.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

PATH = Path(__file__).with_name("architectures.json")

SECTIONS = ("matrices", "stacks", "cuts", "float32")  # the fields that list keys by their endings
UNKNOWN = "unknown"  # an entry with this value stops the search, so that no shorter ending is used
_NUMBER = re.compile(r"(?:(?<=\.)|(?<=expert_))\d+(?=\.)")
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}


def folded(key: str) -> str:
    """The key as the table spells it. The last number stays, since a Sequential's layers may differ in kind.

    >>> folded("model.layers.10.mlp.2.weight")
    '^.model.layers.#.mlp.2'
    """
    stem, _, leaf = key.rpartition("/")[2].rpartition(".")
    leaf = _OLD_LEAVES.get(leaf, leaf) if stem.endswith("Norm") else leaf
    name = f"^.{stem}" if leaf == "weight" and stem else f"^.{stem}.{leaf}".replace("..", ".")
    return _NUMBER.sub("#", name)


def endings(name: str) -> Iterator[tuple[int, str]]:
    """Those of a folded key, the longest first, each with its number of segments."""
    segments = name.split(".")
    for start in range(len(segments)):
        yield len(segments) - start, ".".join(segments[start:])
        if segments[-1].isdecimal():
            yield len(segments) - start, ".".join([*segments[start:-1], "#"])


class Architecture:
    def __init__(self, name: str, data: Mapping[str, Any]) -> None:
        self.name, self.data = name, data

    @cached_property
    def _by_ending(self) -> dict[tuple[str, str], str]:
        return {
            (section, ending): value
            for section in SECTIONS
            for value, listed in self.data.get(section, {}).items()
            for ending in listed.split()
        }

    def at(self, section: str, ending: str) -> str | None:
        return self._by_ending.get((section, ending))


def longest(architectures: Sequence[Architecture], section: str, name: str) -> tuple[int, list[str]]:
    """The length of the longest ending of a folded key that any of them knows, and what they say for it."""
    for length, ending in endings(name):
        if found := [value for each in architectures if (value := each.at(section, ending))]:
            return length, list(dict.fromkeys(found))
    return 0, []


@cache
def _text() -> str:
    return PATH.read_text("utf-8")


@cache
def architecture(name: str) -> Architecture | None:
    """Only its own line is parsed. That may give the name of another, which has the same data."""
    start = f"\n{json.dumps(name)}: "
    if (at := _text().find(start)) < 0:
        return None
    data = json.JSONDecoder().raw_decode(_text(), at + len(start))[0]
    other = architecture(data) if isinstance(data, str) else None
    return Architecture(name, other.data if other else data)


def named_by(config: Mapping[str, Any]) -> Architecture | None:
    names = [
        f"{prefix}{config[field]}"
        for field, prefix in (("_class_name", "diffusers/"), ("architecture", "timm/"), ("model_type", ""))
        if isinstance(config.get(field), str)
    ]
    return next(filter(None, map(architecture, names)), None)


def all_named_by(config: Mapping[str, Any]) -> list[Architecture]:
    """The config's own architecture, those of its towers and backbones, and those that they build on."""
    found = list(filter(None, map(named_by, sections(config))))
    for own in list(found):
        found += filter(None, map(architecture, own.data.get("uses", ())))
    return list({each.name: each for each in found}.values())


def sections(config: Mapping[str, Any], depth: int = 4) -> Iterator[Mapping[str, Any]]:
    yield config
    for part in config.values() if depth else ():
        if isinstance(part, Mapping):
            yield from sections(part, depth - 1)
