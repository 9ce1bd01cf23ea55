"""Writing a source to a file or folder: as it is, or for another framework."""

from collections.abc import Mapping

from xframe_ckpt.api import processes as teams
from xframe_ckpt.api import sources
from xframe_ckpt.api.destination import Destination, PathLike
from xframe_ckpt.api.sources import Source
from xframe_ckpt.api.write_job import Output
from xframe_ckpt.api.write_report import WriteReport
from xframe_ckpt.base.errors import LayoutError, RuleError, SourceError, check_choice, warned
from xframe_ckpt.base.text import option, option_name, some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.entry import LINEAR_ROLE
from xframe_ckpt.formats import storing
from xframe_ckpt.models import fitting
from xframe_ckpt.rules.sequence import RuleList, RuleSource
from xframe_ckpt.transforms.diffs.chain import check_not_diff
from xframe_ckpt.transforms.parallel.plans import Plan
from xframe_ckpt.transforms.pipeline import Steps, with_floats_as


def save(
    source: Source,
    path: PathLike,
    *,
    rules: RuleSource = (),
    overwrite: bool = False,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    distributed: bool = False,
) -> WriteReport:
    """Write `source` as it is, with no layout step. The suffix picks the format; a path without one is a folder.

    A dict may hold models and optimizers as well as tensors. If a model is spread over processes, or with
    `distributed`, all of them must make the call, and each writes its share.
    """
    team = teams.for_source(source, distributed)

    def planned() -> Output:
        out = Destination.of(path, overwrite=overwrite, format=format, max_shard_size=max_shard_size)
        checkpoint = opened = storing.with_tie_labels(sources.open(source))
        if (rule_list := RuleList(rules)) or rule_list.questions:
            checkpoint = Steps("same", rules=rule_list).run(check_not_diff(opened), None)
        checkpoint = _with_suffix_noted(checkpoint, out)
        return Output.of(out, opened, checkpoint, "safetensors", dry_run)

    return team.agree(planned).write(team)


def convert(
    source: Source,
    path: PathLike,
    *,
    to: str | None = None,
    layout: str | None = None,
    roles: Mapping[str, str] | None = None,
    rules: RuleSource = (),
    recipe: str | None = None,
    like: Source = None,
    select: str | None = None,
    dtype: object = None,
    overwrite: bool = False,
    guess: bool = False,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    distributed: bool = False,
) -> WriteReport:
    """Write `source` in the layout `to` ("torch" or "paddle"), which the suffix of `path` implies.

    `layout` says what the source is, where it does not say so itself; "same" turns the layout step off.
    `roles` maps key patterns to "linear_out_in", "linear_in_out" or "keep". `recipe` names shipped rules.
    `like` is the model that will load the result, and settles the roles on its side. A matrix whose role is still
    unknown is refused, unless `guess`.
    """
    team, steps = teams.for_source(source, distributed), Steps(layout, roles, rules, guess, recipe)

    def planned() -> Output:
        out = Destination.of(path, overwrite=overwrite, format=format, max_shard_size=max_shard_size)
        target = None if like is None else sources.open_target(like)
        opened = check_not_diff(sources.open_planned(source, Plan(like=target))).select(select or "")
        if not opened:
            raise SourceError(f"{opened.label} holds no tensors.")
        aim, why = _layout_to_write(to, target, out, layout)
        opened, renamed = steps.located(storing.with_tie_labels(opened), aim, target, search=select is None)
        if not renamed:
            raise RuleError(f"The rules drop every tensor of {opened.label}. Narrow their patterns.")
        checkpoint = _with_suffix_noted(steps.laid_out(renamed, aim, target), out)
        checkpoint = with_floats_as(checkpoint if target is None else _checked_against(checkpoint, target), dtype)
        summary = {"layout": "unchanged" if layout == "same" or aim is None else f"{aim}{why}"}
        return Output.of(out, opened, checkpoint, "pdparams" if aim == "paddle" else "safetensors", dry_run, summary)

    return team.agree(planned).write(team)


def _layout_to_write(
    to: str | None, target: Checkpoint | None, out: Destination, layout: str | None
) -> tuple[str | None, str]:
    if to is not None:
        check_choice(option_name("to"), to, LINEAR_ROLE, LayoutError)
        if target is not None and target.layout not in (None, to):
            raise LayoutError(f"{option('to', to)} contradicts {target.label}, which is in the {target.layout} layout.")
        return to, ""
    if target is not None and target.layout:
        if out.only_reader not in (None, target.layout):
            raise LayoutError(
                f"{out.path} is a file for {out.only_reader}, but {target.label} is in the {target.layout} layout, and "
                f"{option_name('like')} names what will load the result. Change one of them, or insist with "
                f"{option('to', target.layout)}."
            )
        return target.layout, f", as {target.label} is"
    if out.is_folder and layout != "same":
        raise LayoutError(
            f"A folder does not say whom it is for. Give {option('to', 'torch')} or {option('to', 'paddle')}."
        )
    return out.implied_layout, f", implied by {out.path.suffix}"


def _with_suffix_noted(checkpoint: Checkpoint, out: Destination) -> Checkpoint:
    if len({out.only_reader, checkpoint.layout} - {None}) < 2 or not any(t.ndim == 2 for t in checkpoint.values()):
        return checkpoint
    way = option("to", out.only_reader, call="convert", command="convert")
    note = f"{out.path} is in the {checkpoint.layout} layout, despite its suffix. {way} would change that."
    return checkpoint.noting(*warned([note]))


def _checked_against(checkpoint: Checkpoint, target: Checkpoint) -> Checkpoint:
    fit = fitting.fit(checkpoint, target)
    fit.check_misfits()
    fit.check_not_empty()
    lists = ((f"{target.label} also needs", fit.missing), (f"{target.label} has no place for", fit.unexpected))
    return checkpoint.noting(*warned([f"Mind that {words} {some(keys)}." for words, keys in lists if keys]))
