"""What the jobs that write files report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from xframe_ckpt.base import count, folded_table, printable, some, table
from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.base.text import byte_size
from xframe_ckpt.checkpoint import Change, Checkpoint
from xframe_ckpt.formats.plan import FilePlan


@dataclass(frozen=True)
class WriteReport:
    """The report of `xc.save`, `xc.convert` and `xc.reshard`. After a dry run, it says what would be written.

    Attributes:
        ok: Always True, because a job that fails raises an error. Read `notes` for warnings.
        source: The name of what was read.
        path: The file or folder that was written, as a `Path`. A URL is a `str`.
        files: The names of the files that were written.
        nbytes: Their total size in bytes.
        layout: The output's layout, `"torch"` or `"paddle"`, or None if it is not known.
        actions: For each key of the output, what was done to its tensor, and why.
        fates: An older name for `actions`.
        dropped: The source's keys that are not in the output under any name.
        notes: Remarks and warnings, as sentences. A cast that overflowed is reported here.
        summary: The other rows of the printed report, such as the counts of tensors.
        dry_run: True if nothing was written.
    """

    source: str
    path: Path | str
    files: list[str]
    nbytes: int
    layout: str | None
    actions: dict[str, str]
    dropped: list[str]
    notes: list[str]
    summary: dict[str, str]
    dry_run: bool
    ok: bool = True
    fates: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fates", self.actions)

    @classmethod
    def of(
        cls,
        source: Checkpoint,
        written: Checkpoint,
        path: AnyPath,
        plans: Mapping[str, FilePlan],
        dry_run: bool,
        summary: Mapping[str, str] | None = None,
    ) -> "WriteReport":
        entries = written.entries
        made = {key: entry.sources for key, entry in entries.items() if entry.sources}
        used = (entries.keys() - made.keys()).union(*made.values())
        dropped = [key for key in source if key not in used]
        flags = [entry.changes for entry in entries.values() if entry.changes is not Change.NONE]
        counts = {
            "transposed": sum(Change.TRANSPOSED in each for each in flags),
            "renamed": sum(key not in sources for key, sources in made.items()),
            "cast": sum(Change.CAST in each for each in flags),
            "dropped": len(dropped),
        }
        changes = ", ".join(f"{number:,} {change}" for change, number in counts.items() if number)
        rows = {"tensors": f"{len(entries):,}" + (f" ({changes})" if changes else ""), **(summary or {})}
        actions = {key: entry.action(key) or "unchanged" for key, entry in entries.items()}
        nbytes = sum(plan.size for plan in plans.values())
        return cls(
            source.label,
            path if isinstance(path, Path) else str(path),
            list(plans),
            nbytes,
            written.layout,
            actions,
            dropped,
            list(written.notes),
            rows,
            dry_run,
        )

    def __str__(self) -> str:
        size = byte_size(self.nbytes) + (f" in {count(len(self.files), 'file')}" if len(self.files) > 1 else "")
        rows = [("read", self.source), ("would write" if self.dry_run else "wrote", f"{self.path} ({size})")]
        rows += self.summary.items()
        if self.dropped and not self.dry_run:
            rows.append(("dropped", some(self.dropped, 3)))
        lines = [table(rows), *map(printable, self.notes)]
        if self.dry_run:
            actions = [*self.actions.items(), *((key, "dropped") for key in self.dropped)]
            lines[:0] = [folded_table(actions, ("key", "action")), ""]
        return "\n".join(lines)

    __repr__ = __str__  # so that a notebook shows the table
