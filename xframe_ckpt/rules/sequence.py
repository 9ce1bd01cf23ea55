"""Rules in sequence."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Union, overload

from xframe_ckpt.base import CheckpointError, RuleError, a_type, count, did_you_mean, some
from xframe_ckpt.checkpoint import Checkpoint, Entry
from xframe_ckpt.rules import toml_form
from xframe_ckpt.rules.base import Match, Rule
from xframe_ckpt.rules.table import Table

RuleSource = Union[Rule, str, "os.PathLike[str]", Iterable["RuleSource"]]


class RenamedKeys(NamedTuple):
    origins: dict[str, tuple[str, int]]  # by new key: the key that it came from, and how many rules changed it
    matched: list[set[str]]  # for each rule, the original keys that it matched
    is_complete: bool  # every rule that is not optional matched a key


class RuleList(Sequence[Rule]):
    """The part of the public `Rules` that needs no knowledge of sources or layouts."""

    def __init__(self, rules: RuleSource = (), *, questions: Iterable[str] = ()) -> None:
        self._rules: list[Rule] = []
        self.questions = list(questions)  # what `match` could not settle
        self._add(rules)

    def _add(self, source: RuleSource) -> None:
        if isinstance(source, str | os.PathLike):
            source, questions = toml_form.read(Path(source).expanduser())
            self.questions += questions
        if isinstance(source, RuleList):
            self.questions += source.questions
        if isinstance(source, Rule):
            self._rules.append(source)
        elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
            for item in source:
                self._add(item)
        else:
            raise RuleError(f"Expected rules such as xc.Rename(old, new), or a rule file, not {a_type(source)}.")

    @overload
    def __getitem__(self, index: int) -> Rule: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Rule]: ...
    def __getitem__(self, index: int | slice) -> Rule | Sequence[Rule]:
        return self._rules[index]

    def __len__(self) -> int:
        return len(self._rules)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RuleList) and (self._rules, self.questions) == (other._rules, other.questions)

    def __repr__(self) -> str:
        return f"Rules({self._rules!r})"

    def __str__(self) -> str:
        return toml_form.dumps(self._rules, self.questions)

    def run(self, checkpoint: Checkpoint, target: Mapping[str, Entry] | None = None) -> Checkpoint:
        table = self._table(checkpoint, target)
        for rule in self:
            table.apply(match.edit for match in _matches(rule, table))
        return table.checkpoint()

    def _table(self, checkpoint: Checkpoint, target: Mapping[str, Entry] | None = None) -> Table:
        if self.questions:
            listed = "".join(f"\n  {question}" for question in self.questions)
            raise RuleError(
                f"The rules have {count(len(self.questions), 'open question')}. Answer each by editing the rules, and "
                f"then delete it from their `questions`:{listed}"
            )
        table = Table(checkpoint, target)
        for rule in self:
            table.bias_rules.update((rule.KIND, text) for text in rule.inputs if rule.KIND and text.endswith("bias"))
        return table

    def rename_keys(self, keys: Iterable[str]) -> RenamedKeys:
        """What the rules would call these keys. Touches no tensor, and raises nothing."""
        now = {key: (key, 0) for key in keys}
        matched = []
        for rule in self:
            renamed = rule.rename_keys(now)
            matched.append({now[key][0] for key in renamed})
            made = {new: (now[old][0], now[old][1] + 1) for old, names in renamed.items() for new in names}
            now = {key: origin for key, origin in now.items() if key not in renamed} | made
        return RenamedKeys(now, matched, all(found or rule.optional for rule, found in zip(self, matched)))

    def reversed_rules(self) -> list[Rule]:
        return [_reversed(rule) for rule in reversed(self)]

    def inverse_on(self, checkpoint: Checkpoint) -> list[Rule]:
        table = self._table(checkpoint)
        undoing: list[Rule] = []
        for rule in self:
            matches = _matches(rule, table)
            general, exact = _inverses(rule, matches, table)
            before = _outline(table.entries) if general else None
            table.apply(match.edit for match in matches)
            undoing[:0] = [general] if general and self._restores(general, table, before) else exact
        return undoing

    def _restores(self, rule: Rule, table: Table, before: object) -> bool:
        """Whether `rule` undoes the last step and no more: its patterns may match keys that were there before."""
        try:
            trial = Table(table.source.with_entries(table.entries))
            trial.bias_rules = table.bias_rules
            trial.apply(match.edit for match in rule.matches(trial))
        except CheckpointError:
            return False
        return _outline(trial.entries) == before


def _matches(rule: Rule, table: Table) -> list[Match]:
    matches = list(rule.matches(table))
    if not matches and not rule.optional:
        keys = table.entries
        hint = did_you_mean(rule.inputs[0], keys) or f" At this point its keys are {some(keys, 3) or 'none'}."
        raise RuleError(
            f"{rule!r} matches no key of {table.source.label}.{hint} A pattern matches whole keys, with * for any run "
            f"of characters. If the key may be absent, give the rule optional=True (in a rule file, optional = true)."
        )
    return matches


def _reversed(rule: Rule) -> Rule:
    if any(rule.captures_of(text) != rule.captures_of(rule.inputs[0]) for text in rule.outputs):
        raise rule.lacks("the same captures on both sides")
    return rule.reverse(None, None)


def _inverses(rule: Rule, matches: list[Match], table: Table) -> tuple[Rule | None, list[Rule]]:
    """One rule that may undo all of the matches, if they are alike, and one sure rule for each."""
    exact = [match.rule.bound(match.captures).reverse(match.seen, table) for match in matches]
    if len(matches) < 2:
        return None, exact
    try:
        general = {rule.reverse(match.seen, table) for match in matches if match.rule is rule}
    except RuleError:
        return None, exact
    return general.pop() if len(general) == 1 else None, exact


def _outline(entries: Mapping[str, Entry]) -> object:
    return {key: (entry.shape, entry.tensor.dtype, entry.transposed_by_rule) for key, entry in entries.items()}
