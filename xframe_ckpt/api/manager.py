"""A folder of training steps that either framework can resume from."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.destination import PathLike
from xframe_ckpt.api.paths import mark_special
from xframe_ckpt.api.processes import process_group_for
from xframe_ckpt.api.restore import Request, restore_parts
from xframe_ckpt.api.restore_report import RestoreReport
from xframe_ckpt.api.sources import open_source
from xframe_ckpt.base import CheckpointError, OutputError, SourceError, some, staging
from xframe_ckpt.formats import folders, safetensors_file, storing, values, writing
from xframe_ckpt.formats.plan import FilePlan
from xframe_ckpt.formats.reading import parsing, read_json
from xframe_ckpt.models.parts import randomness
from xframe_ckpt.models.parts.kinds import adapters_of, collect, handlers_for
from xframe_ckpt.models.parts.randomness import RandomLoad
from xframe_ckpt.rules.sequence import RuleSource
from xframe_ckpt.tensors.shards import whole_number

VERSION = 1

_STATE, _MARKER, _RANDOM = "state.safetensors", "xframe_step.json", "xframe_random"
_GENERATORS = "random generators"
_STEP = re.compile(r"step-(\d{8,})")
_ABANDONED = re.compile(rf"\.step-\d+\.[0-9a-f]+{re.escape(staging.STAGING_SUFFIX)}")


class CheckpointManager:
    """Saves and restores named parts by step, keeping the last `keep` steps.

    With a model that is sharded across processes, or with `distributed`, all of them must make each call.
    """

    def __init__(self, folder: PathLike, *, keep: int | None = None, distributed: bool = False) -> None:
        self.folder = staging.local_path(folder)
        self.keep = None if keep is None else whole_number("keep", keep, 1)
        self._distributed = distributed

    def steps(self) -> list[int]:
        """The whole steps that a manager wrote here, oldest first."""
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        numbers = (int(found[1]) for name in names if (found := _STEP.fullmatch(name)))
        return sorted(step for step in numbers if os.path.isfile(self._path(step) / _MARKER))

    def latest(self) -> int | None:
        return max(self.steps(), default=None)

    @public
    def save(self, step: int, parts: Mapping[str, Any]) -> Path:
        """Save models, optimizers, schedulers and plain values, and the random generators. Returns the step's folder.

        The step appears whole and synced, or not at all, and only then do old steps go.
        """
        path, handlers = self._path(whole_number("step", step, 0)), handlers_for(parts)
        group = process_group_for(parts, self._distributed)
        generators = group.gather(lambda: values.to_json(values.storable(randomness.state(adapters_of(handlers)), [])))

        def planned() -> FilePlan:
            checkpoint = storing.with_tie_labels(mark_special(collect(handlers)))
            checkpoint.check()
            return safetensors_file.plan(
                replace(storing.storable(checkpoint, share=False), sections={_RANDOM: generators})
            )

        plans = {_STATE: group.run_on_all(planned)}
        if group.run_on_rank0(lambda: self._is_ours(path)):  # one file to replace, so that too is all or nothing
            stage = staging.file_stage(path / _STATE, overwrite=True)
        else:
            plans[_MARKER] = folders.json_file({"version": VERSION, "step": int(step)})
            stage = staging.folder_stage(path, list(plans), list, overwrite=False, sync=True)
        writing.write(plans, stage, path, group)
        group.run_on_rank0(lambda: self._prune(step))
        return path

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
        """`xc.restore` from the latest step, or from `step`, and the random generators too."""
        request = Request(strict, on_mismatch, layout, rules, roles, select, optimizer_step, optimizer_order)
        handlers, group = handlers_for(parts), process_group_for(parts, self._distributed)
        chosen = group.run_on_rank0(lambda: self._chosen(step))
        source = group.run_on_all(lambda: open_source(self._path(chosen) / _STATE))
        with parsing(source.label):
            saved = [values.from_json(each) for each in source.sections.get(_RANDOM, [])]
        generators = (
            {_GENERATORS: RandomLoad(saved[group.rank], adapters_of(handlers))} if len(saved) == group.size else {}
        )
        report = restore_parts(source, handlers, request, group, generators)
        if not generators:
            report.notes[_GENERATORS] = ["Another number of processes saved them, so they were left alone."]
        return replace(report, step=chosen)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def _is_ours(self, path: Path) -> bool:
        is_ours = os.path.isfile(path / _MARKER)
        if not is_ours and os.path.lexists(path / _STATE):
            raise OutputError(f"{path} is in the way, and no CheckpointManager wrote it. Move it.")
        return is_ours

    def _chosen(self, step: int | None) -> int:
        steps = self.steps()
        if not steps or (step is not None and step not in steps):
            wanted = "steps" if step is None else f"step {step}"
            raise SourceError(
                f"{self.folder} has no {wanted}. " + (f"It has {some(steps, 10)}." if steps else "Ask latest() first.")
            )
        step = steps[-1] if step is None else step
        if read_json(self._path(step) / _MARKER).get("version") != VERSION:
            raise CheckpointError(f"{self._path(step)} is of a later version. Upgrade xframe_ckpt to read it.")
        return step

    def _prune(self, newest: int) -> None:
        older = [step for step in self.steps() if step < newest]
        for step in older[: max(0, len(older) + 1 - self.keep)] if self.keep else ():
            with suppress(OSError):  # a user's own file in it keeps the folder
                (self._path(step) / _MARKER).unlink()
                (self._path(step) / _STATE).unlink()
                self._path(step).rmdir()
        for name in filter(_ABANDONED.fullmatch, os.listdir(self.folder)):  # by saves that were killed
            shutil.rmtree(self.folder / name, ignore_errors=True)
