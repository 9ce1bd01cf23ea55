"""Restoring named parts from any training checkpoint: look first, decide once, say what was done."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.diffs.chain import check_not_diff
from xframe_ckpt.errors import CheckpointError, MismatchError, RuleError, SourceError, check_choice
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.interrupts import uninterrupted
from xframe_ckpt.jobs import load
from xframe_ckpt.layouts.locating import Place, is_averaged
from xframe_ckpt.layouts.unsettled import Ways
from xframe_ckpt.models.loading import Load
from xframe_ckpt.pipeline import sources
from xframe_ckpt.pipeline.sources import Source
from xframe_ckpt.pipeline.steps import Steps
from xframe_ckpt.rules.sequence import RuleList, RuleSource
from xframe_ckpt.text import some
from xframe_ckpt.training import finding, saved_optimizer, stateful
from xframe_ckpt.training.optimizers import OptimizerLoad
from xframe_ckpt.training.parts import Parts
from xframe_ckpt.training.report import RestoreReport
from xframe_ckpt.training.stateful import StateLoad
from xframe_ckpt.training.weights import WeightFinder


def restore(
    source: Source,
    parts: Mapping[str, Any],
    *,
    strict: bool = True,
    rules: Mapping[str, RuleSource] | None = None,
    layout: str | None = None,
    on_mismatch: str = "error",
    select: Mapping[str, str] | None = None,
    roles: Mapping[str, Mapping[str, str]] | None = None,
    optimizer_step: int | None = None,
) -> RestoreReport:
    """Restore `parts` (models, optimizers, schedulers, scalers) from either framework's checkpoint.

    Each is found by its name, a usual synonym, or its keys and shapes; `select` gives a part's prefix where that
    cannot tell. `rules` and `roles` are by part too. All parts are checked before any changes. `optimizer_step` is for
    an Adam from Paddle whose step count cannot be recovered.
    """
    check_choice("on_mismatch", on_mismatch, load.ON_MISMATCH)
    known = Parts(parts)
    by_part = (_by_part(*pair, parts) for pair in (("rules", rules), ("roles", roles), ("select", select)))
    options = _Options(strict, on_mismatch, layout, optimizer_step, *by_part)
    return known.team().agree(lambda: _Restore(_opened(source, known), known, options)).run()


def _by_part(name: str, mapping: Mapping[str, Any] | None, parts: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(mapping, Mapping | None):
        raise CheckpointError(f"{name} goes by part, as in {name}={{{next(iter(parts), 'network')!r}: ...}}.")
    for part in mapping or ():
        check_choice(f"A part in {name}", part, parts)
    return mapping or {}


def _opened(source: Source, parts: Parts) -> Checkpoint:
    """Paddle keeps an optimizer in a .pdopt beside the .pdparams. Either name gives both."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and path.suffix == ".pdopt":
        source = path.with_suffix(".pdparams")
    weights = check_not_diff(sources.open(source))
    if not (parts.optimizers and weights.format == "pdparams" and path):
        return weights
    beside = [weights.files[0].with_suffix(".pdopt"), *([path / "optimizer.pdopt"] if weights.folder else [])]
    found = next(filter(os.path.isfile, beside), None)
    if found is None or "optimizer" in weights.skeleton:
        return weights
    state = sources.open(found)
    skeleton = tree.with_slots(state.skeleton, lambda key: tree.Slot(f"optimizer/{key}"))
    entries = {**weights.entries, **{f"optimizer/{key}": entry for key, entry in state.entries.items()}}
    return weights.with_entries(entries, skeleton={**weights.skeleton, "optimizer": skeleton})


@dataclass(frozen=True)
class _Options:
    strict: bool
    on_mismatch: str
    layout: str | None
    optimizer_step: int | None
    rules: Mapping[str, RuleSource]
    roles: Mapping[str, Mapping[str, str]]
    select: Mapping[str, str]


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"Cannot restore {name!r}. {error}") from None


class _Restore:
    """Making one checks every part, and `run` writes."""

    def __init__(self, source: Checkpoint, parts: Parts, options: _Options) -> None:
        self._source, self._parts, self._options = source, parts, options
        self._report = RestoreReport()
        self._used: dict[str, str] = {}  # each part's prefix
        self._models: dict[str, Load] = {}
        self._finder = WeightFinder(source, parts, self._models, options.rules)
        self._optimizers: dict[str, OptimizerLoad] = {}
        self._others: dict[str, StateLoad] = {}
        for name in sorted(parts.models, key=is_averaged):
            with _about(name):
                self._plan_model(name)
        others = dict(parts.others)
        for name, adapter in parts.optimizers.items():
            with _about(name):
                self._plan_optimizer(name)
            owned = adapter.training.facts(parts.all[name]).scheduler
            if name in self._optimizers and owned is not None and not any(owned is other for other in others.values()):
                others[f"{name}'s scheduler"] = owned
        for name, part in others.items():
            with _about(name):
                self._plan_other(name, part)
        if not self._report.origins:
            raise MismatchError(
                f"Nothing would be restored from {source.label}: {some(self._report.skipped) or 'no part has state'}."
            )

    def _found(self, name: str, prefix: str, words: str = "") -> None:
        self._report.origins[name] = words or str(Place(prefix))
        self._used[name] = prefix

    def _note(self, name: str, notes: Sequence[str]) -> None:
        if notes:
            self._report.notes.setdefault(name, []).extend(notes)

    def _plan_model(self, name: str) -> None:
        live, options = self._parts.models[name], self._options
        rules, ways = RuleList(options.rules.get(name, ())), Ways(("layout", "roles"), name)
        steps = Steps(options.layout, options.roles.get(name), rules, ways=ways)
        weights = self._finder.find(name, options.select.get(name))
        try:
            renamed = steps.renamed(weights.checkpoint, live.adapter.name, live.outer)
        except RuleError:  # the rules may be for the keys under the wrapper, and not those under a longer prefix
            if name in options.select or not weights.prefix.endswith("."):
                raise
            weights = self._finder.find(name, weights.prefix[: weights.prefix.rfind("/") + 1])
            renamed = steps.renamed(weights.checkpoint, live.adapter.name, live.outer)
        self._found(name, weights.prefix, weights.origin)
        self._note(name, weights.notes)
        self._models[name] = load.prepared(live, renamed, steps, options.strict, options.on_mismatch)

    def _state(self, name: str, part: Any, looks_right: Any, *, needed: bool) -> tuple[str, Any] | None:
        parts = self._parts
        # A Paddle optimizer's state holds its scheduler's.
        rivals = (
            other for other in (*parts.optimizers, *parts.others) if other not in (name, parts.optimizer_of(part))
        )
        prefixes = {other: self._used.get(other) for other in rivals}
        found = finding.state_place(self._source, name, looks_right, prefixes, self._options.select.get(name))
        if found is None and needed:
            raise SourceError(
                f"{self._source.label} has no state for it. Leave it out, say where with select=, "
                "or allow that with strict=False."
            )
        if found is None:
            self._report.skipped[name] = "The checkpoint has no state for it."
        return found

    def _plan_optimizer(self, name: str) -> None:
        found = self._state(name, self._parts.all[name], saved_optimizer.looks_like_one, needed=self._options.strict)
        if found is None:
            return
        trained = {part: each for part, each in self._models.items() if part in self._finder.by_key}
        try:
            with parsing(self._source.label):
                self._optimizers[name] = OptimizerLoad(
                    self._parts.all[name],
                    self._parts.optimizers[name],
                    found[1],
                    self._source,
                    trained,
                    self._options.optimizer_step,
                )
        except MismatchError as error:
            if self._options.on_mismatch == "error":
                raise MismatchError(f"{error} To go on without it, use on_mismatch='skip'.") from None
            self._report.skipped[name] = f"It no longer fits. {error}"
            self._used[name] = found[0]
        else:
            self._found(name, found[0])

    def _plan_other(self, name: str, part: Any) -> None:
        found = self._state(
            name, part, stateful.recognizer(part), needed=self._options.strict and name in self._parts.all
        )
        if found is not None:
            framework = self._parts.adapters[0].name if self._parts.adapters else "numpy"
            with parsing(self._source.label):
                self._others[name] = StateLoad(part, found[1], framework, strict=self._options.strict)
            self._found(name, found[0])

    def run(self) -> RestoreReport:
        report = self._report
        with uninterrupted():
            with ExitStack() as undo:  # only their own loaders can tell whether these fit
                for name, other in self._others.items():
                    with _about(name):
                        undo.callback(other.run())
                undo.pop_all()
            report.results = {name: each.run() for name, each in self._models.items()}
            for optimizer in self._optimizers.values():
                optimizer.run()
            for other in self._others.values():
                other.finish()
        for group in (report.results, self._optimizers, self._others):
            for name, done in group.items():
                self._note(name, done.notes)
        report.values, unused = finding.leftovers(self._source, self._used.values())
        self._note("the checkpoint", [f"No part took {some(unused)}."] if unused else [])
        return report
