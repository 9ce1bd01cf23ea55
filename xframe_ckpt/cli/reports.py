"""The reports that only the command has."""

from dataclasses import dataclass
from pathlib import Path

from xframe_ckpt.base import count, printable, table


@dataclass(frozen=True)
class RecipeList:
    """The report of the `recipes` command.

    Attributes:
        ok: Always true.
        recipes: For each recipe's name, the architectures that it knows.
    """

    recipes: dict[str, list[str]]
    ok: bool = True

    def __str__(self) -> str:
        return table(((name, ", ".join(known)) for name, known in self.recipes.items()), ("recipe", "architectures"))


@dataclass(frozen=True)
class MatchReport:
    """The report of the `match` command.

    Attributes:
        ok: True if there are no open questions.
        path: The rule file that was written, or null.
        rule_count: The number of rules.
        questions: What could not be settled, as sentences.
        toml: The text of the rule file.
    """

    path: Path | None
    rule_count: int
    questions: list[str]
    toml: str

    @property
    def ok(self) -> bool:
        return not self.questions

    def __str__(self) -> str:
        if self.path is None:
            return "\n".join(map(printable, self.toml.splitlines()))
        advice = ["Answer each by editing the rules, and then delete it from the file:"] if self.questions else []
        head = f"Wrote {count(self.rule_count, 'rule')} and {count(len(self.questions), 'question')} to {self.path}."
        return "\n".join(map(printable, [head, *advice, *(f"  {question}" for question in self.questions)]))
