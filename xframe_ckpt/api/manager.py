"""A folder of training steps that either framework can resume from."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from xframe_ckpt.api import sources
from xframe_ckpt.api.destination import PathLike
from xframe_ckpt.api.restore import restore
from xframe_ckpt.api.restore_report import RestoreReport
from xframe_ckpt.base import staging
from xframe_ckpt.base.errors import CheckpointError, OutputError, SourceError
from xframe_ckpt.base.text import some
from xframe_ckpt.formats import folders, safetensors_file, storing, values, writing
from xframe_ckpt.formats.plan import FilePlan
from xframe_ckpt.formats.reading import parsing, read_json
from xframe_ckpt.models.optimizers import collecting as gathering
from xframe_ckpt.models.parts import randomness
from xframe_ckpt.models.parts.kinds import Parts
from xframe_ckpt.rules.sequence import RuleSource
from xframe_ckpt.tensors.shards import whole_number

VERSION = 1

_STATE, _MARKER, _RANDOM = "state.safetensors", "xframe_step.json", "xframe_random"
_STEP = re.compile(r"step-(\d{8,})")
_ABANDONED = re.compile(rf"\.step-\d+\.[0-9a-f]+{re.escape(staging.STAGING_SUFFIX)}")


class CheckpointManager:
    """Saves and restores named parts by step, keeping the last `keep` steps.

    With a model that is spread over processes, or with `distributed`, all of them must make each call.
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

    def save(self, step: int, parts: Mapping[str, Any]) -> Path:
        """Save models, optimizers, schedulers and plain values, and the random generators. Returns the step's folder.

        The step appears whole and synced, or not at all, and only then do old steps go.
        """
        path, known = self._path(whole_number("step", step, 0)), Parts(parts)
        team = known.team(self._distributed)
        generators = team.gather(lambda: values.to_json(values.storable(randomness.state(known.adapters), [])))

        def planned() -> FilePlan:
            checkpoint = storing.with_tie_labels(gathering.gathered(known))
            checkpoint.check()
            stored = storing.storable(checkpoint, share=False)
            return safetensors_file.plan(stored.with_entries(stored.entries, sections={_RANDOM: generators}))

        plans = {_STATE: team.agree(planned)}
        if team.lead(lambda: self._is_ours(path)):  # one file to replace, so that too is all or nothing
            stage = staging.file_stage(path / _STATE, overwrite=True)
        else:
            plans[_MARKER] = folders.json_file({"version": VERSION, "step": int(step)})
            stage = staging.folder_stage(path, list(plans), list, overwrite=False, sync=True)
        writing.write(plans, stage, path, team)
        team.lead(lambda: self._prune(step))
        return path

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
    ) -> RestoreReport:
        """`xc.restore` from the latest step, or from `step`, and the random generators too."""
        known = Parts(parts)
        team = known.team(self._distributed)
        step = team.lead(lambda: self._chosen(step))
        source = team.agree(lambda: sources.open(self._path(step) / _STATE))
        report = restore(
            source,
            parts,
            strict=strict,
            rules=rules,
            layout=layout,
            on_mismatch=on_mismatch,
            select=select,
            roles=roles,
            optimizer_step=optimizer_step,
        )
        report.step, generators = step, source.sections.get(_RANDOM, [])
        with parsing(source.label):
            if len(generators) == team.size:
                notes = randomness.restore(values.from_json(generators[team.rank]), known.adapters)
            else:
                notes = ["Another number of processes saved them, so they were left alone."]
        report.notes |= {"random generators": notes} if notes else {}
        return report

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
