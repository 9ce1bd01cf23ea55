"""Saving and restoring the steps of a training run, for either framework."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.destination import PathLike
from xframe_ckpt.api.processes import process_group_for
from xframe_ckpt.api.restore import Request, restore_parts
from xframe_ckpt.api.restore_report import RestoreReport
from xframe_ckpt.api.steps.background import Background, through_files
from xframe_ckpt.api.steps.contents import RANDOM_SECTION, collect_step
from xframe_ckpt.api.steps.reading import for_this_rank
from xframe_ckpt.api.steps.run_folder import VERSION, RunFolder
from xframe_ckpt.api.steps.snapshot import Snapshots
from xframe_ckpt.base import OutputError, ProcessGroup, about, check_choice, output_paths, staging, warn
from xframe_ckpt.base.paths import listing
from xframe_ckpt.formats import folder_plans, safetensors_file, steps, values, writing
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.models.parts.kinds import handlers_for, random_adapters_of
from xframe_ckpt.models.parts.randomness import RandomLoad
from xframe_ckpt.rules.sequence import RuleSource
from xframe_ckpt.tensors.shards import whole_number

_GENERATORS = "random generators"


class CheckpointManager:
    """Save and restore the steps of a training run, in a form that either framework can resume from.

    Each step is a folder such as `step-00000100/`. All steps are kept, unless `keep`, `keep_every` or `keep_best` is
    given. Then a step stays if any of those keeps it, and the step that was just saved always stays. Only one job
    should write to a folder at a time.

    Args:
        folder: The run's folder or URL. The first save creates it.
        keep: Keep this many of the latest steps.
        keep_every: Keep every step whose number is a multiple of this.
        keep_best: Keep this many steps with the best `metric`, of those that were saved with one.
        mode: `"min"` if the lowest metric is the best, or `"max"` if the highest is. By default it is the mode that the
            folder's latest metric was saved with, or else `"min"`.
        distributed: If True, every process of the job must call `save` and `restore`, and each rank's own state is
            saved. That is always so if a part is sharded across processes.

    Example:
        import torch

        model = torch.nn.Linear(4, 2)
        parts = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        manager = xc.CheckpointManager("run", keep=3)
        start = 0 if manager.latest() is None else manager.restore(parts).step
        for step in range(start + 1, 6):
            manager.save(step, parts)  # after training for a step
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        mode: str | None = None,
        distributed: bool = False,
    ) -> None:
        self.folder = output_paths.output_path(folder)
        limits = {"keep": keep, "keep_every": keep_every, "keep_best": keep_best}
        self.keep, self.keep_every, self.keep_best = (
            None if value is None else whole_number(name, value, 1) for name, value in limits.items()
        )
        if mode is not None:
            check_choice("mode", mode, ("min", "max"))
        self._mode, self._distributed = mode, distributed
        self._snapshots = Snapshots()
        self._saving: Background | None = None

    @property
    def _run(self) -> RunFolder:
        return RunFolder(self.folder)

    def steps(self) -> list[int]:
        """List the steps that are completely saved. This does not wait for a background save.

        Returns:
            The steps' numbers, in increasing order.
        """
        return self._run.steps()

    def latest(self) -> int | None:
        """Find the highest saved step, after waiting for any background save.

        Returns:
            The step's number, or None if there are no steps.
        """
        self._join()
        return max(self.steps(), default=None)

    @public
    def best(self) -> int | None:
        """Find the step with the best metric, after waiting for any background save.

        Returns:
            The step's number, or None if no step was saved with a metric. Of equally good steps, it is the latest.
        """
        self._join()
        return next(iter(self._run.steps_by_metric(self._known_mode())), None)

    @public
    def save(
        self, step: int, parts: Mapping[str, Any], *, wait: bool = True, metric: float | None = None
    ) -> Path | str:
        """Save a training step, together with the global random generators of Python, numpy and the framework.

        The step appears whole and synced to disk, or not at all. Only then are old steps deleted. Saving a step again
        replaces it.

        Args:
            step: The step's number, 0 or more.
            parts: A dict from a name of your choice to a model, an optimizer, a scheduler, a gradient scaler, a tensor,
                a dict or list of weights, a random generator, any other object with a state dict, or a plain value such
                as a dict of logs.
            wait: If False, return as soon as the parts are copied to host memory, and write them in a background
                thread. If that fails, the next `wait`, `save` or `restore` raises its error.
            metric: A number that rates the step, such as the validation loss, for `keep_best` and `best`.

        Returns:
            The step's folder, as a `Path`. A URL is a `str`.

        Raises:
            OutputError: The step could not be written. The earlier steps are unchanged.
        """
        path, handlers = self._run.path(whole_number("step", step, 0)), handlers_for(parts)
        group = process_group_for(parts, self._distributed)
        group.run_on_all(self.wait)
        mode = group.run_on_all(lambda: None if metric is None else self._known_mode())
        checkpoint = collect_step(handlers, metric, mode, group)
        is_saved, meeting = group.run_on_rank0(
            lambda: (self._run.is_saved(step), self._run.meeting_place(step, create=not wait and group.size > 1))
        )
        if not wait and group.size > 1:
            group.run_on_all(partial(_check_shared, Path(meeting)))
        checkpoint = checkpoint if wait else group.run_on_all(lambda: self._snapshots.take(checkpoint))
        plan = safetensors_file.plan(checkpoint, structure=checkpoint.skeleton, with_checksums=True)

        def tidy() -> None:
            self._delete_old_steps(newest=step)
            self._run.delete_abandoned(in_use=Path(meeting).name)

        def write(group: ProcessGroup) -> None:
            plans = {steps.STATE: plan}
            if is_saved:  # only one file is replaced, so that is atomic too
                stage = staging.file_stage(path / steps.STATE, overwrite=True)
            else:
                plans[steps.MARKER] = folder_plans.json_file({"version": VERSION, "step": int(step)})
                stage = staging.folder_stage(path, list(plans), list, overwrite=False, sync=True)
            writing.write(plans, stage, path, group)
            group.run_on_rank0(tidy)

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
        """Wait until the background save has ended, if there is one.

        Raises:
            OutputError: The background save failed.
        """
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
        """Restore the parts from a saved step, as `xc.restore` does, and the global random generators too.

        Every tensor's checksum is checked before anything changes.

        Args:
            parts: A dict from name to the object to fill in place, as in `save`. Plain values come back in the report's
                `values` instead.
            step: The step to restore. By default it is the latest; if that one is damaged, this warns and takes the one
                before.
            strict: If True, missing keys, unexpected keys and a part with no saved state are errors. If False, they are
                only reported.
            rules: Rules for each model, by the part's name: `{"network": [xc.Rename(...)]}`.
            layout: The layout that the checkpoint is in, `"torch"` or `"paddle"`, if it does not say so itself.
                `"same"` turns the layout conversion off.
            on_mismatch: `"error"`, or `"skip"` to load only the tensors that have the right shape, and to leave alone
                an optimizer that no longer fits.
            select: Where each part is in the checkpoint, by the part's name: `{"network": "Student."}`. It is needed
                only if several places fit.
            roles: Roles for each model's matrices, by the part's name: `{"network": {"*.proj": "linear_out_in"}}`.
            optimizer_step: Adam's step count, for when the checkpoint cannot give it. That happens after a long run in
                Paddle, which stores only powers of the betas, and for a parameter that rules join from several with
                different counts.
            optimizer_order: For a torch optimizer that only numbers its parameters, or a moving average saved as a
                plain list: `"file"` if they are in the order of the checkpoint's keys, or `"model"` if in the live
                model's. It is needed only if both fit.

        Returns:
            A `RestoreReport`, whose `step` is the step that was restored.

        Raises:
            SourceError: There is no such step, or it is damaged.
            MismatchError: A part does not fit its saved state.
        """
        request = Request(strict, on_mismatch, layout, rules, roles, select, optimizer_step, optimizer_order)
        handlers, group = handlers_for(parts), process_group_for(parts, self._distributed)
        group.run_on_all(self.wait)
        chosen, stored, notes = self._run.open_step(step, group)
        source = for_this_rank(stored, handlers, group, group, strict=strict).noting(*warn(notes))
        with parsing(source.label):
            saved = [values.from_json(each) for each in source.sections.get(RANDOM_SECTION, [])]
        generators = (
            {_GENERATORS: RandomLoad(saved[group.rank], random_adapters_of(handlers))}
            if len(saved) == group.size
            else {}
        )
        report = restore_parts(source, handlers, request, group, generators)
        if not generators:
            report.notes[_GENERATORS] = ["Another number of processes saved them, so they were left alone."]
        return replace(report, step=chosen)

    def _known_mode(self) -> str:
        return self._mode or self._run.saved_mode() or "min"

    def _join(self) -> None:
        """Wait for the background save, but leave its error for `wait` to raise."""
        if self._saving:
            self._saving.join()

    def _delete_old_steps(self, newest: int) -> None:
        older = [step for step in self.steps() if step < newest]
        kept = {step for step in older if self.keep_every and step % self.keep_every == 0}
        kept.update(self._run.steps_by_metric(self._known_mode())[: self.keep_best] if self.keep_best else ())
        recent = self.keep or (1 if self.keep_every or self.keep_best else len(older) + 1)
        for step in set(older[: max(0, len(older) + 1 - recent)]) - kept:
            self._run.delete(step)


def _check_shared(folder: Path) -> None:
    if folder.name not in (listing(folder.parent) if folder.parent.is_dir() else ()):
        raise OutputError(f"This rank cannot see {folder.parent}, which must be on a file system that all ranks share.")
