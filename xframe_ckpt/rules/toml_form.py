"""Rule files: TOML with a version, and one [[rule]] table for each rule."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from xframe_ckpt.base import CheckpointError, RuleError, check_choice
from xframe_ckpt.base.toml_files import VERSION, read_toml
from xframe_ckpt.rules.base import Rule
from xframe_ckpt.rules.fusing import Fuse, FuseQKV, Rotary, Split, SplitQKV
from xframe_ckpt.rules.single import Cast, Drop, Permute, Rename, Reshape, Tie, Transpose, Untie
from xframe_ckpt.rules.stacking import Stack, Unstack
from xframe_ckpt.rules.weight_norm import FoldWeightNorm
from xframe_ckpt.tensors.orders import ORDERS

_KINDS: dict[str, type[Rule]] = {
    **{kind.__name__.lower(): kind for kind in (Rename, Transpose, Permute, Reshape, Cast, Drop, Tie, Untie)},
    "stack": Stack,
    "unstack": Unstack,
    "fuse": Fuse,
    "split": Split,
    "fuse_qkv": FuseQKV,
    "split_qkv": SplitQKV,
    "rotary": Rotary,
    "fold_weight_norm": FoldWeightNorm,
}


def read(path: Path) -> tuple[list[Rule], list[str]]:
    """A file's rules, and its open questions."""
    data, text = read_toml(path, ("rule", "questions"))
    tables, questions = data.get("rule", []), data.get("questions", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise RuleError(f"{path}: each rule must start with [[rule]], in double brackets.")
    if not isinstance(questions, list):
        raise RuleError(f"{path}: questions must be a list of strings.")
    lines = [number for number, line in enumerate(text.split("\n"), 1) if re.match(r"\s*\[\[\s*rule\s*]]", line)]
    rules = []
    for index, table in enumerate(tables):
        try:
            rules.append(from_table(table))
        except CheckpointError as error:
            line = f", line {lines[index]}" if len(lines) == len(tables) else ""
            raise RuleError(f"{path}{line}, rule {index + 1}: {error}") from None
    return rules, list(map(str, questions))


def from_table(table: Mapping[str, Any]) -> Rule:
    check_choice("op", table.get("op"), _KINDS)
    kind = _KINDS[table["op"]]
    arguments = {name: value for name, value in table.items() if name != "op"}
    for name in arguments:
        check_choice(f"A field of {table['op']}", name, [spec.name for spec in fields(kind)])
    if absent := [spec.name for spec in fields(kind) if spec.default is MISSING and spec.name not in arguments]:
        orders = f" The orders are {', '.join(ORDERS)}." if "order" in absent else ""
        raise RuleError(f"{table['op']} needs {' and '.join(absent)}.{orders}")
    return kind(**arguments)


def dumps(rules: Sequence[Rule], questions: Sequence[str], comments: Mapping[Rule, str] | None = None) -> str:
    import tomli_w

    names = {kind: name for name, kind in _KINDS.items()}
    head = tomli_w.dumps({"version": VERSION})
    if questions:
        head += "\n# These rules do not load until each question is answered by a rule and deleted.\n"
        head += tomli_w.dumps({"questions": questions})

    def line(name: str, value: Any) -> str:
        is_numbers = isinstance(value, tuple) and all(isinstance(item, int) for item in value)
        return f"{name} = {list(value)}\n" if is_numbers else tomli_w.dumps({name: value})

    fields_of = ({"op": names[type(rule)], **rule.arguments()} for rule in rules)
    tables = ("".join(line(*field) for field in each.items()) for each in fields_of)
    marks = (f"  # {comments[rule]}" if comments and rule in comments else "" for rule in rules)
    text = head + "".join(f"\n[[rule]]{mark}\n{table}" for mark, table in zip(marks, tables))
    # TOML allows C1 controls and bidi overrides in a string, but a terminal or an editor would obey them.
    return "".join(char if char.isprintable() or char == "\n" else f"\\U{ord(char):08X}" for char in text)
