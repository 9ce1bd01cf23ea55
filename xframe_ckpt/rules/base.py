"""What all rules have in common."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple

from xframe_ckpt.base import CheckpointError, Fix, RuleError, about
from xframe_ckpt.checkpoint import Entry
from xframe_ckpt.rules.patterns import Captures, pattern
from xframe_ckpt.rules.table import Edit, Table

Entries = Sequence[Entry]

# The fields of an entry that no longer hold once a rule has made a new tensor from it.
NEW_TENSOR: dict[str, Any] = {"name": None, "tie": None, "full_shape": None, "cut": None}


class Match(NamedTuple):
    """One application of a rule."""

    rule: "Rule"
    captures: Captures
    seen: Entries
    edit: Edit


@dataclass(frozen=True, repr=False)
class Rule:
    """Turns the tensors that its input patterns match into those that its output patterns name."""

    optional: bool = field(default=False, kw_only=True)

    # The fields that hold patterns.
    INPUTS: ClassVar[tuple[str, ...]] = ("key",)
    OUTPUTS: ClassVar[tuple[str, ...]] = ("key",)
    SEVERAL: ClassVar[str] = ""  # the field that holds a list of patterns, if there is one
    # A rule with a kind takes a weight's bias along, unless another rule of that kind names the bias.
    KIND: ClassVar[str] = ""

    def __post_init__(self) -> None:
        try:
            self._check_patterns()
            self.validate()
        except CheckpointError as error:
            raise RuleError(f"{type(self).__name__}: {error}") from None

    def _check_patterns(self) -> None:
        for name in (*self.INPUTS, *self.OUTPUTS):
            value = getattr(self, name)
            if isinstance(value, list | tuple):
                if name != self.SEVERAL:
                    raise RuleError(f"{name} must be a string, not {value!r}.")
                self.normalize(name, tuple(value))
        if not isinstance(self.optional, bool):
            raise RuleError(f"optional must be true or false, not {self.optional!r}.")
        for text in (*self.inputs, *self.outputs):
            if not isinstance(text, str):
                raise RuleError(f"A key pattern must be a string, not {text!r}.")
            if unknown := self.captures_of(text) - self.captures_of(self.inputs[0]):
                raise RuleError(f"{text!r} uses {min(unknown)!r}, which {self.inputs[0]!r} does not capture.")
        if any(pattern(text).names != pattern(self.inputs[0]).names for text in self.inputs):
            raise RuleError(
                f"The patterns {list(self.inputs)} must have the same captures: equally many *, and the same {{name}}s."
            )

    def captures_of(self, text: str) -> set[str]:
        """The names in the pattern `text` that tell one match of this rule from another."""
        return pattern(text).names

    def normalize(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def validate(self) -> None:
        """Check the fields other than patterns, and `normalize` them."""

    def transform(self, entries: Entries, table: Table, keys: Sequence[str]) -> Entries | None:
        """The entries for the output `keys`, or None to skip this match."""
        raise NotImplementedError

    def reverse(self, seen: Entries | None, table: Table | None) -> "Rule":
        """The inverse, taking what it lacks from the input entries `seen`, if there are any."""
        raise NotImplementedError

    def _patterns(self, names: tuple[str, ...]) -> tuple[str, ...]:
        values = [getattr(self, name) for name in names]
        return tuple(text for value in values for text in (value if isinstance(value, tuple) else [value]))

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._patterns(self.INPUTS)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._patterns(self.OUTPUTS)

    def matches(self, table: Table) -> Iterator[Match]:
        found = {tuple(sorted(captures.items())): captures for text in self.inputs for _, captures in table.find(text)}
        for captures in found.values():
            yield from self.matches_at(captures, table)

    def matches_at(self, captures: Captures, table: Table) -> Iterator[Match]:
        old, new = (tuple(pattern(text).fill(captures) for text in side) for side in (self.inputs, self.outputs))
        present = tuple(key for key in old if key in table.entries)
        with about(f"{self!r} at {present[0]!r}"):
            seen = self.gather(old, table)
            entries = self.transform(seen, table, new)
        if entries is not None:
            yield Match(self, captures, seen, Edit(present, tuple(zip(new, entries))))

    def gather(self, keys: Sequence[str], table: Table) -> list[Entry]:
        if absent := [key for key in keys if key not in table.entries]:
            raise RuleError(f"There is no {absent[0]!r} to go with it.")
        return [table.entries[key] for key in keys]

    def rename_keys(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """For each key that the rule matches, the keys that it goes into. Touches no tensor, and raises nothing."""
        inputs, renamed = [pattern(text) for text in self.inputs], {}
        for key in keys:
            if (
                captures := next((found for each in inputs if (found := each.match(key)) is not None), None)
            ) is not None:
                with suppress(RuleError):
                    renamed[key] = [pattern(text).fill(captures) for text in self.outputs]
        return renamed

    def with_patterns(self, change: Any) -> "Rule":
        values = {name: getattr(self, name) for name in (*self.INPUTS, *self.OUTPUTS)}
        changed: dict[str, Any] = {
            name: tuple(map(change, value)) if isinstance(value, tuple) else change(value)
            for name, value in values.items()
        }
        return replace(self, **changed)

    def bound(self, captures: Captures) -> "Rule":
        """This rule for one match only."""
        return self.with_patterns(lambda text: pattern(text).bound(captures))

    def lacks(self, what: str) -> RuleError:
        return RuleError(
            f"{self!r} cannot be reversed without {what}.",
            Fix("take that from a checkpoint in the form that the rules start from", {"like": ...}),
        )

    def arguments(self) -> dict[str, Any]:
        """The fields that are not at their defaults, in the order of the signature."""
        ordered = sorted(fields(self), key=lambda spec: (bool(spec.kw_only), spec.name == "optional"))
        return {spec.name: getattr(self, spec.name) for spec in ordered if getattr(self, spec.name) != spec.default}

    def __repr__(self) -> str:
        positional = {spec.name for spec in fields(self) if spec.default is MISSING and not spec.kw_only}
        shown = {name: repr(list(value) if type(value) is tuple else value) for name, value in self.arguments().items()}
        parts = [text if name in positional else f"{name}={_short(text)}" for name, text in shown.items()]
        return f"{type(self).__name__}({', '.join(parts)})"


def _short(text: str) -> str:
    return text if len(text) < 200 else text[:60] + "..."


def whole_numbers(name: str, values: Any, least: int) -> tuple[int, ...]:
    if not hasattr(values, "__len__") or not all(
        hasattr(value, "__index__") and not isinstance(value, bool) and value >= least for value in values
    ):
        raise RuleError(f"{name} must be a list of whole numbers, not {values!r}.")
    return tuple(map(int, values))
