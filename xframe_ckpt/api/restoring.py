"""One restore in two halves: a plan for every part, with all the checks, and then all the writes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from xframe_ckpt.api import load
from xframe_ckpt.api.restore_report import RestoreReport
from xframe_ckpt.api.weights import WeightFinder
from xframe_ckpt.base.errors import CheckpointError, MismatchError, SourceError
from xframe_ckpt.base.signals import uninterrupted
from xframe_ckpt.base.text import some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.models import writing
from xframe_ckpt.models.loading import Load
from xframe_ckpt.models.optimizers import saved as saved_optimizer
from xframe_ckpt.models.optimizers.loading import OptimizerLoad
from xframe_ckpt.models.parts import stateful
from xframe_ckpt.models.parts.kinds import Parts
from xframe_ckpt.models.parts.stateful import StateLoad
from xframe_ckpt.models.writing import Write
from xframe_ckpt.rules.sequence import RuleList, RuleSource
from xframe_ckpt.rules.wrappers import wrapped_like
from xframe_ckpt.tensors.lazy_backend import LAZY
from xframe_ckpt.tensors.lookup import as_lazy
from xframe_ckpt.transforms import finding
from xframe_ckpt.transforms.locate import Place, is_averaged
from xframe_ckpt.transforms.pipeline import Steps
from xframe_ckpt.transforms.roles.unknown import Ways


@dataclass(frozen=True)
class Options:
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


class Restore:
    """Making one checks every part, and `run` writes."""

    def __init__(self, source: Checkpoint, parts: Parts, options: Options) -> None:
        self._source, self._parts, self._options = source, parts, options
        self._report = RestoreReport()
        self._used: dict[str, str] = {}  # each part's prefix
        self._models: dict[str, Load] = {}
        self._finder = WeightFinder(source, parts, self._models, options.rules)
        self._optimizers: dict[str, OptimizerLoad] = {}
        self._others: dict[str, StateLoad] = {}
        self._tensors: dict[str, Write] = {}
        with_state = (name for name, live in parts.models.items() if live.outer or live.outer.extras)
        for name in sorted(with_state, key=is_averaged):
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
        for name in parts.tensors:
            with _about(name):
                self._plan_tensor(name)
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
        wrapper = weights.prefix[: weights.prefix.rfind("/") + 1]
        inner = "" if name in options.select else weights.prefix.removeprefix(wrapper)
        if inner and rules and rules.reach(self._source.select(wrapper)) > rules.reach(weights.checkpoint):
            # The rules name keys with their prefix, so it comes off afterwards, unless they have taken it off.
            renamed = steps.renamed(self._finder.find(name, wrapper).checkpoint, live.adapter.name, live.outer)
            if any(key.startswith(inner) for key in renamed):
                renamed = wrapped_like(renamed.select(inner), live.outer)
        else:
            renamed = steps.renamed(weights.checkpoint, live.adapter.name, live.outer)
        self._found(name, weights.prefix, weights.origin)
        self._note(name, weights.notes)
        self._models[name] = load.prepared(live, renamed, steps, options.strict, options.on_mismatch)

    def _state(self, name: str, part: Any, looks_right: Any, *, needed: bool) -> tuple[str, Any] | None:
        parts, select = self._parts, self._options.select.get(name)
        own = (name, parts.optimizer_of(part))  # a Paddle optimizer's state holds its scheduler's
        rivals = {other: self._used.get(other) for other in (*parts.optimizers, *parts.others) if other not in own}
        found = finding.state_place(self._source, name, looks_right, rivals, parts.models, select)
        if found is None:
            self._skip(name, needed=needed)
        return found

    def _skip(self, name: str, *, needed: bool) -> None:
        if needed:
            raise SourceError(
                f"{self._source.label} has no state for it. Leave it out, say where with select=, "
                "or allow that with strict=False."
            )
        self._report.skipped[name] = "The checkpoint has no state for it."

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
            crosses = framework != "numpy" and self._source.layout not in (None, framework)
            with parsing(self._source.label):
                self._others[name] = StateLoad(part, found[1], framework, strict=self._options.strict, crosses=crosses)
            self._found(name, found[0])

    def _plan_tensor(self, name: str) -> None:
        own, key = as_lazy(self._parts.all[name]), self._options.select.get(name, name)
        if key not in self._source:
            self._skip(name, needed=self._options.strict)
            return
        value = self._source[key]
        if value.shape != own.shape:
            raise MismatchError(f"It is {list(own.shape)}, and the file's is {list(value.shape)}. Leave it out.")
        value.check()
        self._tensors[name] = Write(self._parts.all[name], LAZY.cast(value, own.dtype))
        self._report.origins[name] = f"as {key!r}"

    def run(self) -> RestoreReport:
        report = self._report
        report.values, unused = finding.leftovers(self._source, self._used.values())
        with uninterrupted():
            with ExitStack() as undo:  # only their own loaders can tell whether these fit
                for name, other in self._others.items():
                    with _about(name):
                        undo.callback(other.run())
                undo.pop_all()
            report.results = {name: each.run() for name, each in self._models.items()}
            for optimizer in self._optimizers.values():
                optimizer.run()
            for name, write in self._tensors.items():
                writing.write(self._parts.tensors[name], [write])
            for other in self._others.values():
                other.finish()
        for group in (report.results, self._optimizers, self._others):
            for name, done in group.items():
                self._note(name, done.notes)
        self._note("the checkpoint", [f"No part took {some(unused)}."] if unused else [])
        return report
