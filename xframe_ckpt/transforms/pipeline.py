"""The steps from a source to tensors that are ready for their destination. None reads a tensor."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from xframe_ckpt.base.errors import CheckpointError, LayoutError, check_choice
from xframe_ckpt.base.text import option, option_name
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.entry import LINEAR_ROLE
from xframe_ckpt.formats.paddle_file import with_paddle_dtype
from xframe_ckpt.rules import wrappers
from xframe_ckpt.rules.patterns import check_all_match
from xframe_ckpt.rules.sequence import RuleList, RuleSource
from xframe_ckpt.rules.single import cast_entry
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors import dtypes
from xframe_ckpt.transforms import locate as locating
from xframe_ckpt.transforms.layouts.conversion import layout_step
from xframe_ckpt.transforms.recipes import catalogue
from xframe_ckpt.transforms.roles import inference as evidence
from xframe_ckpt.transforms.roles.classes import with_class_roles
from xframe_ckpt.transforms.roles.unknown import ALL_WAYS, UnsettledError, Ways
from xframe_ckpt.transforms.target import Aim


@dataclass(frozen=True)
class Steps:
    layout: str | None = None
    roles: Mapping[str, str] | None = None
    rules: RuleSource = ()
    guess: bool = False
    recipe: str | None = None
    ways: Ways = ALL_WAYS

    def __post_init__(self) -> None:
        object.__setattr__(self, "rules", RuleList(self.rules))  # it may be an iterator, and is needed twice

    def run(
        self, source: Checkpoint, to: str | None, target: Checkpoint | None = None, *, is_model: bool = False
    ) -> Checkpoint:
        """`to` is the destination's layout, and `target` its tensors where there is a model to ask."""
        return self.laid_out(self.renamed(source, to, target), to, target, is_model=is_model)

    def located(
        self, source: Checkpoint, to: str | None, target: Checkpoint | None, *, search: bool
    ) -> tuple[Checkpoint, Checkpoint]:
        """The model's part of `source`, and that part renamed. Rules may name keys with or without the wrapper."""
        if not search:
            return source, self.renamed(source, to, target)
        changes_layout = self.layout != "same" and to not in (None, self.layout or source.layout)
        if target is None and not self.recipe and not changes_layout:  # so all of a training checkpoint stays
            return source, self.renamed(source, to, target, search=True)
        try:
            part = source if target is None or self.recipe else locating.for_model(source, target)
            if part is source and not (target and target.keys() & source.keys()):
                part = locating.without_wrapper(source)
            elif part is not source and (rules := RuleList(self.rules)):  # an optional rule would not object
                with suppress(CheckpointError):
                    part = max((part, locating.without_wrapper(source)), key=rules.reach)
            return part, self.renamed(part, to, target, search=True)
        except CheckpointError:
            if self.recipe or RuleList(self.rules) or self.roles:
                for widen in (locating.without_wrapper, lambda whole: whole):
                    with suppress(CheckpointError):
                        return widen(source), self.renamed(widen(source), to, target, search=True)
            raise

    def renamed(
        self, source: Checkpoint, to: str | None, target: Checkpoint | None, *, search: bool = False
    ) -> Checkpoint:
        """Everything before the layout step. With `search`, the target's keys may still lie under a prefix."""
        roles, rules = {} if self.roles is None else self.roles, RuleList(self.rules)
        checkpoint = _settled(_with_layout(source, self.layout, has_roles=bool(roles)), roles, target)
        if self.recipe is not None:
            checkpoint = catalogue.applied(self.recipe, checkpoint, to)
        if rules or rules.questions:
            checkpoint = rules.run(checkpoint, target.entries if target else None)
        if target is not None:
            checkpoint = wrappers.wrapped_like(locating.for_model(checkpoint, target) if search else checkpoint, target)
        if rules or list(checkpoint) != list(source):
            checkpoint = _settled(checkpoint, roles, target)
        check_all_match("The role pattern", roles, [*source, *checkpoint], LayoutError)
        return checkpoint

    def laid_out(
        self, checkpoint: Checkpoint, to: str | None, target: Checkpoint | None, *, is_model: bool = False
    ) -> Checkpoint:
        if self.layout == "same" or (target is None and to in (None, checkpoint.layout)):
            return checkpoint
        aim = Aim(to, target.entries if target else {}, is_model)
        try:
            return layout_step(checkpoint, aim)
        except UnsettledError:  # only now, because importing transformers takes seconds
            checkpoint = with_class_roles(checkpoint)
        return layout_step(checkpoint, aim, guess=self.guess, ways=self.ways)


def _settled(checkpoint: Checkpoint, roles: Mapping[str, str], target: Checkpoint | None) -> Checkpoint:
    return evidence.with_evidence(evidence.with_stated_roles(checkpoint, roles), target)


def _with_layout(checkpoint: Checkpoint, layout: str | None, *, has_roles: bool) -> Checkpoint:
    if layout is None:
        return checkpoint
    check_choice(option_name("layout"), layout, (*LINEAR_ROLE, "same"), LayoutError)
    if layout in ("same", checkpoint.layout):
        return checkpoint
    if checkpoint.layout and any(entry.is_linear for entry in checkpoint.entries.values()):
        known, how = checkpoint.layout, "is known to be in"
    else:  # a file's format is only a claim, which the user may overrule unless its shapes and names agree with it
        known = layout if has_roles else evidence.with_evidence(replace(checkpoint, layout=None)).layout or layout
        how = "has the shapes and names of"
    if known != layout:
        raise LayoutError(
            f"{checkpoint.label} {how} the {known} layout, and {option_name('layout')} describes "
            f"the source, not the result. Leave it out, or overrule single matrices with {option('roles')}."
        )
    if checkpoint.layout:
        checkpoint = checkpoint.noting(
            f"Read it in the {layout} layout, as you said, though it says {checkpoint.layout}."
        )
    entries = checkpoint.entries
    if layout == "paddle" and checkpoint.files:  # Paddle's tools label bfloat16 as uint16
        entries = {key: replace(entry, tensor=with_paddle_dtype(entry.tensor)) for key, entry in entries.items()}
    return checkpoint.with_entries(entries, layout=layout)


def with_floats_as(checkpoint: Checkpoint, dtype: object) -> Checkpoint:
    if dtype is None:
        return checkpoint
    name = dtypes.spelled(dtype)
    if dtypes.kind(name) not in ("float", "other"):
        raise CheckpointError(f"{option('dtype')} is for floating tensors, so it cannot be {name}. Use a Cast rule.")
    check_choice(option_name("dtype"), name, [each for each in dtypes.NAMES if dtypes.kind(each) == "float"])
    table = Table(checkpoint)
    for key, entry in checkpoint.entries.items():
        if dtypes.kind(entry.tensor.dtype) == "float":
            table.put(key, {key: cast_entry(entry, name)})
    config = {key: name if key in ("dtype", "torch_dtype") else value for key, value in checkpoint.config.items()}
    return replace(table.checkpoint(), config=config)
