"""Restoring named parts from any training checkpoint: look first, decide once, say what was done."""

import os
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.diffs.chain import check_not_diff
from xframe_ckpt.errors import CheckpointError, MismatchError, SourceError, check_choice
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.interrupts import uninterrupted
from xframe_ckpt.jobs import load
from xframe_ckpt.layouts.locating import Place, is_averaged
from xframe_ckpt.layouts.unsettled import Ways
from xframe_ckpt.models.loading import Load
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.pipeline import sources
from xframe_ckpt.pipeline.sources import Source
from xframe_ckpt.pipeline.steps import Steps
from xframe_ckpt.rules.sequence import RuleSource
from xframe_ckpt.tensors.lazy import LazyTensor
from xframe_ckpt.tensors.tracing import Traced
from xframe_ckpt.text import count, printable, some, table
from xframe_ckpt.training import finding, saved_optimizer, stateful
from xframe_ckpt.training.optimizers import OptimizerLoad
from xframe_ckpt.training.parts import Parts
from xframe_ckpt.training.stateful import StateLoad

_LARGEST_VALUE = 64 << 20


@dataclass
class RestoreReport:
    """By part: `origins` (where it was found), `results` (a model's `LoadResult`), `notes`, and `skipped` (why).

    `values` are the checkpoint's plain values: the epoch, the step, logs.
    """

    origins: dict[str, str] = field(default_factory=dict)
    results: dict[str, LoadResult] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    step: int | None = None  # from a CheckpointManager

    @property
    def ok(self) -> bool:
        return not self.skipped and all(result.ok for result in self.results.values())

    def __str__(self) -> str:
        rows = [(name, origin, _outcome(self.results.get(name))) for name, origin in self.origins.items()]
        rows += [(name, "", "left alone") for name in self.skipped]
        remarks = [*self.skipped.items(), *((name, note) for name, notes in self.notes.items() for note in notes)]
        remarks += [(name, reprlib.repr(value)) for name, value in list(self.values.items())[:10]]
        return "\n".join(
            [table(rows, ("part", "found", "")), *(printable(f"{name}: {text}") for name, text in remarks)]
        )


def _outcome(result: LoadResult | None) -> str:
    if result is None:
        return "restored"
    lists = {"missing": result.missing_keys, "unexpected": result.unexpected_keys}
    return ", ".join(
        [count(len(result.loaded), "tensor"), *(f"{word} {some(keys, 3)}" for word, keys in lists.items() if keys)]
    )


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
    options = _Options(
        strict,
        on_mismatch,
        layout,
        optimizer_step,
        *(_by_part(*pair, parts) for pair in (("rules", rules), ("roles", roles), ("select", select))),
    )
    return known.team().agree(lambda: _Restore(_opened(source, known), known, options)).run()


def _by_part(name: str, mapping: Mapping[str, Any] | None, parts: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(mapping, Mapping | None):
        raise CheckpointError(f"{name} must map the names of parts to each one's {name}.")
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
    skeleton = tree.mapped(
        state.skeleton, lambda node: tree.Slot(f"optimizer/{node.key}") if isinstance(node, tree.Slot) else node
    )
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
        self._used: list[str] = []
        self._raw: dict[str, tuple[Place, Checkpoint]] = {}
        self._models: dict[str, Load] = {}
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
        self._used.append(prefix)

    def _plan_model(self, name: str) -> None:
        live, options = self._parts.models[name], self._options
        steps = Steps(
            options.layout, options.roles.get(name), options.rules.get(name, ()), ways=Ways(("layout", "roles"), name)
        )
        renamed = steps.renamed(self._weights(name), live.adapter.name, live.outer)
        self._models[name] = load.prepared(live, renamed, steps, options.strict, options.on_mismatch)

    def _weights(self, name: str) -> Checkpoint:
        source, target, select = self._source, self._parts.models[name].outer, self._options.select.get(name)
        place = Place(select) if select is not None else finding.model_place(source, name, target, self._parts.all)
        if (
            is_averaged(name)
            and (place is None or select is not None)
            and (listed := finding.averaged_list(source, name, select))
        ):
            return self._from_list(name, *listed)
        if place is None and name in self._options.rules:
            place = finding.named_container(source, name)
            place = None if is_averaged(name) and not place.prefix else place
        if place is None:
            return self._borrowed(name)
        if select is None and any(place == taken for taken, _ in self._raw.values()):
            raise MismatchError(
                f"The only weights that fit it, {place}, are another part's. If they are for both, say so with select=."
            )
        self._found(name, place.prefix, str(place))
        traced = {
            key: replace(entry, tensor=Traced.of(key, entry.tensor))
            for key, entry in source.entries.items()
            if key.startswith(place.prefix)
        }
        part = place.take(source.with_entries(traced))
        # Whatever is nested deeper is another part's, but for a layer's own extra state.
        part = part.with_entries(
            {k: e for k, e in part.entries.items() if "/" not in k or k in target or "_extra_state/" in k}, notes=()
        )
        self._raw[name] = place, part
        return part

    def _twin(self, name: str) -> str | None:
        """The part, already found, that has this one's keys."""
        keys = self._parts.models[name].outer.keys()
        return max(self._raw, key=lambda other: len(keys & self._parts.models[other].outer.keys()), default=None)

    def _borrowed(self, name: str) -> Checkpoint:
        """One set of weights may fill both a network and its moving average, but never in the place of a misfit."""
        source, target = self._source, self._parts.models[name].outer
        place = None
        if not is_averaged(name):
            place = finding.model_place(source, "ema", target, ())
        elif averaged := finding.averaged_keys(source):
            raise MismatchError(
                f"{source.label} has averaged weights ({some(averaged, 3)}), but not its keys. Use rules= or select=."
            )
        else:
            place = (
                self._raw[twin][0] if (twin := self._twin(name)) else finding.model_place(source, "model", target, ())
            )
        if place is None:
            tops = dict.fromkeys(key.partition("/")[0] for key in source)
            raise MismatchError(
                f"{source.label} has none of its keys, such as {some(target, 2)}. It has {some(tops, 8)}."
            )
        self._options = replace(self._options, select={**self._options.select, name: place.prefix})
        kind = "averaged" if is_averaged(name) else "raw"
        self._report.notes[name] = [f"The checkpoint has no {kind} weights, so it took those {place}."]
        return self._weights(name)

    def _from_list(self, name: str, at: str, keys: list[str]) -> Checkpoint:
        twin = self._twin(name)
        if twin is None:
            raise MismatchError(f"The list under {at!r} has no keys. Restore the network too, to line it up with.")
        raw, network = self._raw[twin][1], self._models[twin]
        values, trainable = network.inner_values(), {}
        for key, member in network.live.members.items():
            for node in values[own].nodes() if (own := network.live.inner[key]) in values else ():
                trainable[node] = network.live.adapter.training.is_trainable(member.tensor)
        distinct = list({tensor: key for key, tensor in reversed(list(raw.items()))}.values())
        distinct.sort(key=list(raw).index)
        parameters = [
            key
            for key in distinct
            if trainable.get(raw[key]) is not None and not key.endswith(("_mean", "_var", "_variance"))
        ]
        choices = [list(raw), distinct, parameters, [key for key in parameters if trainable[raw[key]]]]
        self._found(name, at, f"as a list under {at!r}")
        if len(keys) < len(distinct):
            self._report.notes[name] = [
                f"The list has {len(keys)} of {count(len(distinct), 'tensor')}; the rest are those of {twin!r}."
            ]
        return finding.aligned_list(self._source, at, keys, raw, choices)

    def _state(self, name: str, looks_right: Any, *, needed: bool) -> tuple[str, Any] | None:
        found = finding.state_place(self._source, name, looks_right, self._parts.all, self._options.select.get(name))
        if found is None and needed:
            raise SourceError(
                f"{self._source.label} has no state for it. Leave it out, or allow that with strict=False."
            )
        if found is None:
            self._report.skipped[name] = "The checkpoint has no state for it."
        return found

    def _plan_optimizer(self, name: str) -> None:
        found = self._state(name, saved_optimizer.looks_like_one, needed=self._options.strict)
        if found is None:
            return
        trained = {part: each for part, each in self._models.items() if part in self._raw}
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
            self._used.append(found[0])
        else:
            self._found(name, found[0])

    def _plan_other(self, name: str, part: Any) -> None:
        found = self._state(name, stateful.recognizer(part), needed=self._options.strict and name in self._parts.all)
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
                if done.notes:
                    report.notes[name] = [*report.notes.get(name, ()), *done.notes]
        report.values = self._values()
        return report

    def _values(self) -> dict[str, Any]:
        """What is left at the top, but for other parts' weights. Tensors become numpy's, and lone numbers Python's."""
        values, source = {}, self._source
        used = {prefix.partition("/")[0] for prefix in self._used}
        for name, node in tree.children(source.skeleton):
            tensors = [source[each.key] for _, each in tree.walk(node) if isinstance(each, tree.Slot)]
            is_weight = isinstance(node, tree.Slot) and any("/" not in prefix for prefix in self._used)
            if (
                str(name) not in used
                and not is_weight
                and sum(t.nbytes for t in tensors) < _LARGEST_VALUE
                and (isinstance(node, tree.Slot) or not any(t.ndim > 1 for t in tensors))
            ):
                values[name] = tree.mapped(
                    node, lambda each: _value(source[each.key]) if isinstance(each, tree.Slot) else each
                )
        return values


def _value(tensor: LazyTensor) -> Any:
    return tensor.numpy() if tensor.ndim else tensor.numpy().item()
