"""A folder of training steps that either framework can resume from."""

import itertools
import math
import re
import secrets
import shutil
import tempfile
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.destination import PathLike
from xframe_ckpt.api.paths import mark_special
from xframe_ckpt.api.processes import process_group_for
from xframe_ckpt.api.restore import Request, restore_parts
from xframe_ckpt.api.restore_report import RestoreReport
from xframe_ckpt.api.sources import verified
from xframe_ckpt.api.steps.background import Background, through_files
from xframe_ckpt.api.steps.gathering import gathered
from xframe_ckpt.api.steps.reading import for_this_rank
from xframe_ckpt.api.steps.snapshot import Snapshots
from xframe_ckpt.base import (
    CheckpointError,
    OutputError,
    ProcessGroup,
    SourceError,
    a_type,
    about,
    check_choice,
    some,
    staging,
    warn,
)
from xframe_ckpt.base.errors import DamagedError
from xframe_ckpt.base.paths import AnyPath, exists, for_each, is_dir, is_file, listing, open_file
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import folders, safetensors_file, steps, storing, values, writing
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.formats.reading import parsing, read_json
from xframe_ckpt.models.optimizers import own_state
from xframe_ckpt.models.parts import arrays, randomness
from xframe_ckpt.models.parts.kinds import OptimizerPart, Part, StatefulPart, collect, handlers_for, random_adapters_of
from xframe_ckpt.models.parts.randomness import RandomLoad
from xframe_ckpt.rules.sequence import RuleSource
from xframe_ckpt.tensors.shards import whole_number

VERSION = 1

_STATE, _MARKER, _RANDOM = steps.STATE, steps.MARKER, "xframe_random"
_METRIC = "xframe_metric"
_GENERATORS = "random generators"
_STEP = re.compile(r"step-(\d{8,})")
_ABANDONED = re.compile(rf"\.step-\d+\.[0-9a-f]+{re.escape(staging.STAGING_SUFFIX)}")


class CheckpointManager:
    """Saves and restores named parts by step, in `folder`.

    It keeps the last `keep` steps, each step that is a multiple of `keep_every`, and the `keep_best` steps with the
    best metric: the lowest if `mode` is "min", and the highest if it is "max". With none of these it keeps all.
    If a part is sharded across processes, or with `distributed`, all of them must make each call.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        mode: str = "min",
        distributed: bool = False,
    ) -> None:
        self.folder = staging.output_path(folder)
        limits = {"keep": keep, "keep_every": keep_every, "keep_best": keep_best}
        self.keep, self.keep_every, self.keep_best = (
            None if value is None else whole_number(name, value, 1) for name, value in limits.items()
        )
        check_choice("mode", mode, ("min", "max"))
        self._mode, self._distributed = mode, distributed
        self._snapshots, self._saving = Snapshots(), cast(Background | None, None)

    def steps(self) -> list[int]:
        """The whole steps that a manager wrote here, oldest first."""
        names = listing(self.folder) if is_dir(self.folder) else ()
        numbers = sorted(int(found[1]) for name in names if (found := _STEP.fullmatch(name)))
        return list(itertools.compress(numbers, for_each(is_file, (self._path(step) / _MARKER for step in numbers))))

    def latest(self) -> int | None:
        """The highest step, once any background save has ended."""
        self._join()
        return max(self.steps(), default=None)

    @public
    def best(self) -> int | None:
        """The step with the best metric, of those that were saved with one, once any background save has ended."""
        self._join()
        return next(iter(self._by_metric()), None)

    @public
    def save(
        self, step: int, parts: Mapping[str, Any], *, wait: bool = True, metric: float | None = None
    ) -> Path | str:
        """Save models, optimizers, schedulers and plain values, and the random generators. Returns the step's folder.

        The step appears whole and synced, or not at all, and only then do old steps go. With `wait=False` this returns
        once the parts are copied to host memory, and a thread writes them. `metric` is for `keep_best` and `best`.
        """
        path, handlers = self._path(whole_number("step", step, 0)), handlers_for(parts)
        group = process_group_for(parts, self._distributed)
        group.run_on_all(self.wait)
        checkpoint = _collected(handlers, metric, group)
        is_ours, meeting = group.run_on_rank0(
            lambda: (self._is_ours(path), self._meeting_place(path, not wait and group.size > 1))
        )
        if not wait and group.size > 1:
            group.run_on_all(partial(_check_shared, Path(meeting)))
        checkpoint = checkpoint if wait else group.run_on_all(lambda: self._snapshots.take(checkpoint))
        plan = safetensors_file.plan(checkpoint, structure=checkpoint.skeleton, with_checksums=True)

        def write(group: ProcessGroup) -> None:
            plans = {_STATE: plan}
            if is_ours:  # one file to replace, so that too is all or nothing
                stage = staging.file_stage(path / _STATE, overwrite=True)
            else:
                plans[_MARKER] = folders.json_file({"version": VERSION, "step": int(step)})
                stage = staging.folder_stage(path, list(plans), list, overwrite=False, sync=True)
            writing.write(plans, stage, path, group)
            group.run_on_rank0(lambda: self._prune(step, Path(meeting).name))

        def write_in_background() -> None:
            with about(f"The background save of step {step} failed"), through_files(Path(meeting), group) as own:
                write(own)

        if wait:
            write(group)
        else:
            self._saving = Background(write_in_background)
        return path if isinstance(path, Path) else str(path)

    @public
    def wait(self) -> None:
        """Wait for the background save, if there is one, and raise its error."""
        if self._saving:
            self._saving.wait()

    @public
    def restore(
        self,
        parts: Mapping[str, Any],
        *,
        step: int | None = None,
        strict: bool = True,
        rules: Mapping[str, RuleSource] | None = None,
        layout: str | None = None,
        on_mismatch: str = "error",
        select: Mapping[str, str] | None = None,
        roles: Mapping[str, Mapping[str, str]] | None = None,
        optimizer_step: int | None = None,
        optimizer_order: str | None = None,
    ) -> RestoreReport:
        """`xc.restore` from the latest step, or from `step`, and the random generators too.

        If the latest step is damaged, this warns and takes the one before.
        """
        request = Request(strict, on_mismatch, layout, rules, roles, select, optimizer_step, optimizer_order)
        handlers, group = handlers_for(parts), process_group_for(parts, self._distributed)
        group.run_on_all(self.wait)
        chosen, stored, notes = self._first_sound(group.run_on_rank0(lambda: self._candidates(step)), group)
        source = for_this_rank(stored, handlers, group, group, strict=strict).noting(*warn(notes))
        with parsing(source.label):
            saved = [values.from_json(each) for each in source.sections.get(_RANDOM, [])]
        generators = (
            {_GENERATORS: RandomLoad(saved[group.rank], random_adapters_of(handlers))}
            if len(saved) == group.size
            else {}
        )
        report = restore_parts(source, handlers, request, group, generators)
        if not generators:
            report.notes[_GENERATORS] = ["Another number of processes saved them, so they were left alone."]
        return replace(report, step=chosen)

    def _join(self) -> None:
        """The save's error is left for `wait`."""
        if self._saving:
            self._saving.join()

    def _path(self, step: int) -> AnyPath:
        return self.folder / f"step-{step:08}"

    def _is_ours(self, path: AnyPath) -> bool:
        is_ours = is_file(path / _MARKER)
        if not is_ours and exists(path / _STATE) and not _is_unfinished_upload(path):
            raise OutputError(f"{path} is in the way, and no CheckpointManager wrote it. Move it.")
        return is_ours

    def _meeting_place(self, path: AnyPath, is_needed: bool) -> str:
        """A hidden folder, for the ranks of a background save."""
        parent = self.folder.absolute() if isinstance(self.folder, Path) else Path(tempfile.gettempdir())
        place = parent / f".{path.name}.{secrets.token_hex(4)}{staging.STAGING_SUFFIX}"
        if is_needed:
            with staging.explained(path):
                place.mkdir(parents=True)
        return str(place)

    def _candidates(self, step: int | None) -> list[int]:
        steps = self.steps()
        if not steps or (step is not None and step not in steps):
            wanted = "steps" if step is None else f"step {step}"
            raise SourceError(
                f"{self.folder} has no {wanted}. " + (f"It has {some(steps, 10)}." if steps else "Ask latest() first.")
            )
        return steps[::-1] if step is None else [step]

    def _first_sound(self, candidates: list[int], group: ProcessGroup) -> tuple[int, Checkpoint, list[str]]:
        notes: list[str] = []
        for step in candidates[:-1]:
            try:
                return step, group.run_on_all(partial(self._verified, step, group)), notes
            except DamagedError as error:
                notes.append(f"Passed over step {step}. {error.problem}")
        return candidates[-1], group.run_on_all(partial(self._verified, candidates[-1], group)), notes

    def _verified(self, step: int, group: ProcessGroup) -> Checkpoint:
        path = self._path(step)
        with suppress(SourceError):  # the marker says nothing else that is needed
            if read_json(path / _MARKER).get("version") != VERSION:
                raise CheckpointError(f"{path} is of a later version. Upgrade xframe_ckpt to read it.")
        if not is_file(path / _STATE) or not safetensors_file.looks_like(
            (file := open_file(path / _STATE)).read(0, min(file.size, 9))
        ):
            raise DamagedError(f"{path} is damaged: its {_STATE} is gone or overwritten.")
        with parsing(file.path):
            return verified(safetensors_file.read(file), group)

    def _by_metric(self) -> list[int]:
        """The best first. Of equal ones, the latest."""
        found = {}
        for step in reversed(self.steps()):
            with suppress(SourceError):
                metric = values.from_json(read_file(self._path(step) / _STATE).sections.get(_METRIC))
                if isinstance(metric, float) and not math.isnan(metric):
                    found[step] = metric if self._mode == "min" else -metric
        return sorted(found, key=found.__getitem__)

    def _prune(self, newest: int, in_use: str) -> None:
        older = [step for step in self.steps() if step < newest]
        kept = {step for step in older if self.keep_every and step % self.keep_every == 0}
        kept.update(self._by_metric()[: self.keep_best] if self.keep_best else ())
        recent = self.keep or (1 if self.keep_every or self.keep_best else len(older) + 1)
        for step in set(older[: max(0, len(older) + 1 - recent)]) - kept:
            for path in (self._path(step) / _MARKER, self._path(step) / _STATE, self._path(step)):
                staging.remove(path)  # a user's own file in the folder keeps it
        if isinstance(self.folder, Path):
            for name in set(filter(_ABANDONED.fullmatch, listing(self.folder))) - {in_use}:  # by saves that were killed
                shutil.rmtree(self.folder / name, ignore_errors=True)


def _is_unfinished_upload(step: AnyPath) -> bool:
    """A save to a URL may be killed between its two files."""
    with suppress(SourceError):
        return not isinstance(step, Path) and _RANDOM in read_file(step / _STATE).sections
    return False


def _check_shared(folder: Path) -> None:
    if folder.name not in (listing(folder.parent) if folder.parent.is_dir() else ()):
        raise OutputError(f"This rank cannot see {folder.parent}, which must be on a file system that all ranks share.")


def _collected(parts: Mapping[str, Part], metric: float | None, group: ProcessGroup) -> Checkpoint:
    def own() -> tuple[Checkpoint, dict[str, Any]]:
        checkpoint = storing.with_tie_labels(mark_special(collect(parts)))
        checkpoint.check()
        return storing.storable(checkpoint, share=False, keep_numpy=True), {} if metric is None else {
            _METRIC: values.to_json(_number(metric))
        }

    checkpoint, sections = group.run_on_all(own)
    objects = [f"{name}/" for name, part in parts.items() if isinstance(part, StatefulPart)]
    objects += [f"{name}/{own_state.KEY}/" for name, part in parts.items() if isinstance(part, OptimizerPart)]
    owners = dict(ChainMap(*group.gather(partial(arrays.owners, checkpoint, objects))))
    if group.size > 1:
        checkpoint, sections = gathered(checkpoint, parts, group), group.run_on_rank0(lambda: sections)
    generators = group.gather(lambda: values.to_json(values.storable(randomness.state(random_adapters_of(parts)), [])))
    sections |= {arrays.SECTION: owners} if owners else {}
    return replace(checkpoint, sections={**checkpoint.sections, **sections, _RANDOM: generators})


def _number(metric: Any) -> float:
    try:
        return float(metric)
    except (TypeError, ValueError, RuntimeError):
        raise CheckpointError(f"metric must be one number, not {a_type(metric)}.") from None
