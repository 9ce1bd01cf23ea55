"""What a writer hands to the executor: every byte's place in a file, before any is written."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from xframe_ckpt.base import Fix, OutputError, some
from xframe_ckpt.base.sink import Sink
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.tensors import LazyTensor, dtypes

ALIGNMENT = 64


@dataclass
class FilePlan:
    size: int = 0
    literals: list[tuple[int, bytes]] = field(default_factory=list)
    tensors: list[tuple[int, LazyTensor]] = field(default_factory=list)
    finish: Callable[[Sink], None] | None = None  # runs once the tensors are in place
    has_checksums: bool = False  # its first literal has room for them

    def add(self, contents: bytes | bytearray | LazyTensor) -> int:
        """Append `contents`, and return its offset."""
        offset = self.size
        if isinstance(contents, LazyTensor):
            self.tensors.append((offset, contents))
            self.size += contents.nbytes
        else:
            self.literals.append((offset, bytes(contents)))
            self.size += len(contents)
        return offset

    @classmethod
    def of(cls, contents: bytes) -> "FilePlan":
        return cls(len(contents), [(0, contents)])


def check_dtypes(checkpoint: Checkpoint, held: Collection[str], format: str, other_format: str) -> None:
    refused = [key for key, entry in checkpoint.entries.items() if entry.tensor.dtype not in held]
    if refused:
        can_cast = all(dtypes.kind(checkpoint[key].dtype) == "float" for key in refused)
        if mark := next(filter(None, (checkpoint.entries[key].quantized for key in refused)), None):
            raise mark.error(f"stored in a {format} file, which has no {checkpoint[refused[0]].dtype}")
        names = " or ".join(sorted({checkpoint[key].dtype for key in refused}))
        raise OutputError(
            f"A {format} file cannot hold {names}, the dtype of {some(refused)}. Write a {other_format} file, "
            "or change or leave out those tensors with a Cast or Drop rule.",
            *[Fix("cast the floating tensors", {"dtype": ...})] * can_cast,
            keys=refused,
        )
