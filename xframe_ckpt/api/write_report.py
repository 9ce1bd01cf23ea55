"""What the jobs that write files report."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from xframe_ckpt.base.text import byte_size, count, folded_table, printable, table
from xframe_ckpt.checkpoint import Checkpoint, Was
from xframe_ckpt.formats.plan import FilePlan


@dataclass(frozen=True)
class WriteReport:
    """What was written, or with `dry_run` what would be. `fates` says for each key what was done and why."""

    source: str
    path: Path
    files: list[str]
    nbytes: int
    layout: str | None
    fates: dict[str, str]
    dropped: list[str]
    notes: list[str]
    summary: dict[str, str]
    dry_run: bool
    ok: bool = True

    @classmethod
    def of(
        cls,
        source: Checkpoint,
        written: Checkpoint,
        path: Path,
        plans: Mapping[str, FilePlan],
        dry_run: bool,
        summary: Mapping[str, str] | None = None,
    ) -> "WriteReport":
        entries = written.entries
        used = {origin for key, entry in entries.items() for origin in entry.sources or (key,)}
        dropped = [key for key in source if key not in used]
        counts = {
            "transposed": sum(Was.TRANSPOSED in entry.was for entry in entries.values()),
            "renamed": sum(bool(entry.sources) and key not in entry.sources for key, entry in entries.items()),
            "cast": sum(Was.CAST in entry.was for entry in entries.values()),
            "dropped": len(dropped),
        }
        changes = ", ".join(f"{number:,} {change}" for change, number in counts.items() if number)
        rows = {"tensors": f"{len(entries):,}" + (f" ({changes})" if changes else ""), **(summary or {})}
        fates = {key: entry.fate(key) or "unchanged" for key, entry in entries.items()}
        nbytes = sum(plan.size for plan in plans.values())
        return cls(
            source.label, path, list(plans), nbytes, written.layout, fates, dropped, list(written.notes), rows, dry_run
        )

    def __str__(self) -> str:
        size = byte_size(self.nbytes) + (f" in {count(len(self.files), 'file')}" if len(self.files) > 1 else "")
        rows = [("read", self.source), ("would write" if self.dry_run else "wrote", f"{self.path} ({size})")]
        lines = [table([*rows, *self.summary.items()]), *map(printable, self.notes)]
        if self.dry_run:
            fates = [*self.fates.items(), *((key, "dropped") for key in self.dropped)]
            lines[:0] = [folded_table(fates, ("key", "fate")), ""]
        return "\n".join(lines)
