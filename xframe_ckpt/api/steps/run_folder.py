"""A run's folder: which steps it has, and opening and deleting them."""

import itertools
import math
import re
import secrets
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from xframe_ckpt.api.sources import verified
from xframe_ckpt.api.steps.contents import METRIC_SECTION, MODE_SECTION, RANDOM_SECTION
from xframe_ckpt.base import CheckpointError, OutputError, ProcessGroup, SourceError, some, staging
from xframe_ckpt.base.errors import DamagedError
from xframe_ckpt.base.paths import AnyPath, exists, for_each, is_dir, is_file, listing, open_file
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import safetensors_file, values
from xframe_ckpt.formats.detect import read_file
from xframe_ckpt.formats.reading import parsing, read_json
from xframe_ckpt.formats.steps import MARKER, STATE

VERSION = 1  # in each step's marker

_STEP = re.compile(r"step-(\d{8,})")
_ABANDONED = re.compile(rf"\.step-\d+\.[0-9a-f]+{re.escape(staging.STAGING_SUFFIX)}")


@dataclass(frozen=True)
class RunFolder:
    """A step is a folder with the file `STATE`, and counts as saved once it has the file `MARKER`."""

    folder: AnyPath

    def path(self, step: int) -> AnyPath:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        names = listing(self.folder) if is_dir(self.folder) else ()
        numbers = sorted(int(found[1]) for name in names if (found := _STEP.fullmatch(name)))
        return list(itertools.compress(numbers, for_each(is_file, (self.path(step) / MARKER for step in numbers))))

    def steps_by_metric(self, mode: str) -> list[int]:
        """The steps that have a metric, the best first. Of equal ones, the latest comes first."""
        found = {}
        for step in reversed(self.steps()):
            with suppress(SourceError), parsing(self.path(step)):
                metric = values.from_json(read_file(self.path(step) / STATE).sections.get(METRIC_SECTION))
                if isinstance(metric, float) and not math.isnan(metric):
                    found[step] = metric
        return sorted(found, key=lambda step: -found[step] if mode == "max" else found[step])

    def saved_mode(self) -> str | None:
        """The mode of the latest step that was saved with one."""
        for step in reversed(self.steps()):
            with suppress(SourceError):
                if (mode := read_file(self.path(step) / STATE).sections.get(MODE_SECTION)) in ("min", "max"):
                    return str(mode)
        return None

    def is_saved(self, step: int) -> bool:
        """Raises if another program's file is where the step would go."""
        path = self.path(step)
        is_saved = is_file(path / MARKER)
        if not is_saved and exists(path / STATE) and not _is_unfinished_upload(path):
            raise OutputError(f"{path} is in the way, and no CheckpointManager wrote it. Move it.")
        return is_saved

    def meeting_place(self, step: int, *, create: bool) -> str:
        """A hidden folder, through which the ranks of a background save exchange messages."""
        path = self.path(step)
        parent = self.folder.absolute() if isinstance(self.folder, Path) else Path(tempfile.gettempdir())
        place = parent / f".{path.name}.{secrets.token_hex(4)}{staging.STAGING_SUFFIX}"
        if create:
            with staging.explained(path):
                place.mkdir(parents=True)
        return str(place)

    def open_step(self, wanted: int | None, group: ProcessGroup) -> tuple[int, Checkpoint, list[str]]:
        """The step `wanted`, or else the latest that is not damaged: its number, its contents, and notes."""
        *later, earliest = group.run_on_rank0(lambda: self._candidates(wanted))
        notes: list[str] = []
        for step in later:
            try:
                return step, group.run_on_all(partial(self._open_verified, step, group)), notes
            except DamagedError as error:
                notes.append(f"Passed over step {step}. {error.problem}")
        return earliest, group.run_on_all(partial(self._open_verified, earliest, group)), notes

    def delete(self, step: int) -> None:
        for path in (self.path(step) / MARKER, self.path(step) / STATE, self.path(step)):
            staging.remove(path)  # the folder stays if the user has put a file of their own in it

    def delete_abandoned(self, in_use: str) -> None:
        """Delete the hidden folders of saves that were killed."""
        if isinstance(self.folder, Path):
            for name in set(filter(_ABANDONED.fullmatch, listing(self.folder))) - {in_use}:
                shutil.rmtree(self.folder / name, ignore_errors=True)

    def _candidates(self, wanted: int | None) -> list[int]:
        steps = self.steps()
        if steps and (wanted is None or wanted in steps):
            return steps[::-1] if wanted is None else [wanted]
        absent = "steps" if wanted is None else f"step {wanted!r}"
        advice = f"It has {some(steps, 10)}." if steps else "Restore only if the manager's latest() is not None."
        raise SourceError(f"{self.folder} has no {absent}. {advice}")

    def _open_verified(self, step: int, group: ProcessGroup) -> Checkpoint:
        path = self.path(step)
        with suppress(SourceError):  # a damaged marker does no harm, since only its version is needed
            if type(version := read_json(path / MARKER).get("version")) is int and version > VERSION:
                raise CheckpointError(f"{path} is of a later version. Upgrade xframe_ckpt to read it.")
        file = open_file(path / STATE) if is_file(path / STATE) else None
        if file is None or not safetensors_file.looks_like(file.read(0, min(file.size, 9))):
            raise DamagedError(f"{path} is damaged: its {STATE} is gone or overwritten.")
        with parsing(file.path):
            return verified(safetensors_file.read(file), group)


def _is_unfinished_upload(step: AnyPath) -> bool:
    """A save to a URL may be killed between its two files."""
    with suppress(SourceError):
        return not isinstance(step, Path) and RANDOM_SECTION in read_file(step / STATE).sections
    return False
