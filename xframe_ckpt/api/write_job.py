"""The end of every job that writes: plan the files, then write them and report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from xframe_ckpt.api.destination import FORMATS, Destination, only_reader
from xframe_ckpt.api.sources import verified
from xframe_ckpt.api.write_report import WriteReport
from xframe_ckpt.base import ProcessGroup, some, warn
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import storing
from xframe_ckpt.formats.plan import FilePlan
from xframe_ckpt.tensors.arithmetic import overflow_note


def _ready(checkpoint: Checkpoint, dry_run: bool) -> Checkpoint:
    if not dry_run:
        checkpoint.check()
    return storing.storable(checkpoint, share=not dry_run)


@dataclass(frozen=True)
class WriteJob:
    out: Destination
    source: Checkpoint
    shown: Checkpoint  # what the report describes
    written: Sequence[Checkpoint]
    plans: Mapping[str, FilePlan]
    file_format: str
    dry_run: bool
    summary: Mapping[str, str] | None

    @classmethod
    def of(
        cls,
        out: Destination,
        source: Checkpoint,
        result: Checkpoint,
        default_format: str,
        dry_run: bool,
        summary: Mapping[str, str] | None = None,
    ) -> "WriteJob":
        result = _ready(result, dry_run)
        file_format = out.format or default_format
        return cls(out, source, result, [result], out.plan(result, file_format), file_format, dry_run, summary)

    @classmethod
    def of_parts(
        cls,
        out: Destination,
        source: Checkpoint,
        shown: Checkpoint,
        parts: Mapping[str, Checkpoint],
        companions: Mapping[str, FilePlan],
        file_format: str,
        dry_run: bool,
        summary: Mapping[str, str],
    ) -> "WriteJob":
        """One file for each of `parts`."""
        ready = {name: _ready(part, dry_run) for name, part in parts.items()}
        plans = {**companions, **{name: FORMATS[file_format].plan(part) for name, part in ready.items()}}
        return cls(out, source, shown, list(ready.values()), plans, file_format, dry_run, summary)

    def write(self, group: ProcessGroup) -> WriteReport:
        if not self.dry_run:
            group.run_on_all(lambda: verified(self.source, group))
        beside = group.run_on_rank0(lambda: self.out.adapter_notes(self.plans, self.source))
        deleted, lost = self.out.write(self.plans, self.source, dry_run=self.dry_run, group=group)
        by_rank = group.gather(lambda: [key for part in self.written if lost for key in part if part[key] in lost])
        overflowed = dict.fromkeys(key for keys in by_rank for key in keys)
        notes = list(dict.fromkeys(note for part in self.written for note in part.notes))
        notes += warn([*self._layout_notes(), *beside, *overflow_note(overflowed)])
        if deleted:
            notes.append(f"{'Would delete' if self.dry_run else 'Deleted'} the older checkpoint: {some(deleted)}.")
        return WriteReport.of(
            self.source, replace(self.shown, notes=tuple(notes)), self.out.path, self.plans, self.dry_run, self.summary
        )

    def _layout_notes(self) -> list[str]:
        """Only one framework reads some formats, and it takes the weights to be in its own layout."""
        reader, layout = only_reader(self.file_format), self.shown.layout
        if None in (reader, layout) or reader == layout or not any(t.ndim == 2 for t in self.shown.values()):
            return []
        return [
            f"{self.out.path} is in the {layout} layout, despite its {'format' if self.out.is_folder else 'suffix'}. "
            f"Convert it before you give it to {reader}'s own loader, or load it with xc.load."
        ]


def write_with(group: ProcessGroup, plan: Callable[[], WriteJob]) -> WriteReport:
    """No process writes until all have made their plans."""
    return group.run_on_all(plan).write(group)
