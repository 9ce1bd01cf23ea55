"""Carrying out file plans, alone or as a group on a shared file system."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from xframe_ckpt.base import SINGLE_PROCESS, OutputError, ProcessGroup
from xframe_ckpt.base.paths import AnyPath, open_file
from xframe_ckpt.base.sink import Sink
from xframe_ckpt.base.staging import Stage, explained
from xframe_ckpt.formats import checksums
from xframe_ckpt.formats.plan import FilePlan
from xframe_ckpt.tensors import Box, FileTensor, LazyTensor, LiveTensor, executor
from xframe_ckpt.tensors.blocks import whole
from xframe_ckpt.tensors.destinations import ToFile
from xframe_ckpt.tensors.leaves import one_for_each_file
from xframe_ckpt.tensors.sharded import is_sharded, owned_boxes

_FILES_AT_ONCE = 64  # well under any system's limit on open files

_Places = dict[str, list[tuple[int, tuple[int, ...], str]]]  # by file: each tensor's offset, shape and dtype


def write(
    plans: Mapping[str, FilePlan],
    staging: AbstractContextManager[Stage],
    target: AnyPath,
    group: ProcessGroup = SINGLE_PROCESS,
) -> set[LazyTensor]:
    """Rank 0 creates the files and writes everything but the tensors. The ranks share the writing of those.

    Returns the tensors in which this rank met values too large for their dtype.
    """
    with ExitStack() as stack:
        stages: list[Stage] = []

        def begin() -> tuple[str, bool, _Places]:
            with explained(target):
                stage = stack.enter_context(staging)
                stages.append(stage)
                for name, plan in plans.items():
                    (stage.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with _opened(stage.folder / name, "xb+") as sink:
                        sink.reserve(plan.size)
            return str(stage.folder.absolute()), stage.sync, _places(plans)

        def finish() -> None:
            with explained(target):
                for name, plan in plans.items():
                    with _opened(folder / name, "rb+") as sink:
                        _complete(plan, sink, sync)
                stages[0].commit()

        def fill() -> set[LazyTensor]:
            with explained(target):
                return _write_share(plans, folder, places, group, sync=sync or group.size > 1)

        where, sync, places = group.run_on_rank0(begin)
        folder = Path(where)
        overflowed = group.run_on_all(fill)
        plans = {
            name: _with_checksums(plan, folder / name, group) if plan.has_checksums else plan
            for name, plan in plans.items()
        }
        group.run_on_rank0(finish)
        return overflowed


def _with_checksums(plan: FilePlan, path: Path, group: ProcessGroup) -> FilePlan:
    """The ranks read the tensors back from the file, because each may have written only a block of one."""
    ranges = [(offset, tensor.nbytes) for offset, tensor in plan.tensors if tensor.nbytes]
    by_rank = group.gather(lambda: checksums.of_ranges(open_file(path), ranges[group.rank :: group.size]))
    found = [by_rank[at % group.size][at // group.size] for at in range(len(ranges))]
    return replace(plan, literals=[(0, checksums.filled_in(plan.literals[0][1], found)), *plan.literals[1:]])


@contextmanager
def _opened(path: Path, mode: str) -> Iterator[Sink]:
    with open(path, mode, buffering=0) as file:
        yield Sink(file)  # type: ignore[arg-type]


def _places(plans: Mapping[str, FilePlan]) -> _Places:
    return {name: [(offset, t.shape, t.dtype) for offset, t in plan.tensors] for name, plan in plans.items()}


def _shapes_and_dtypes(places: _Places) -> dict[str, object]:
    return {name: [place[1:] for place in own] for name, own in places.items()}


def _write_share(
    plans: Mapping[str, FilePlan], folder: Path, places: _Places, group: ProcessGroup, *, sync: bool
) -> set[LazyTensor]:
    if group.rank and _shapes_and_dtypes(_places(plans)) != _shapes_and_dtypes(places):
        raise OutputError("This rank's tensors differ from rank 0's. All ranks must make the same call.")
    if not folder.is_dir():
        raise OutputError(f"This rank cannot see {folder.parent}, which must be on a file system that all ranks share.")
    share, overflowed = list(_share(plans, places, group).items()), set[LazyTensor]()
    for first in range(0, len(share), _FILES_AT_ONCE):
        with ExitStack() as stack:
            batch = [
                (stack.enter_context(_opened(folder / name, "rb+")), parts)
                for name, parts in share[first:][:_FILES_AT_ONCE]
            ]
            orders = [ToFile(tensor, box, sink, offset) for sink, parts in batch for tensor, box, offset in parts]
            counts = executor.execute(orders).overflows
            overflowed.update(order.tensor for order, count in zip(orders, counts) if count)
            for sink, _ in batch if sync else ():
                sink.sync()
    for tensor in one_for_each_file(tensor for _, parts in share for tensor, _, _ in parts):
        tensor.check()  # in case a source changed while it was read
    return overflowed


def _share(
    plans: Mapping[str, FilePlan], places: _Places, group: ProcessGroup
) -> dict[str, list[tuple[LazyTensor, Box, int]]]:
    """The blocks that this rank writes, by file.

    A live tensor is written by the rank that holds it. Any other goes to the rank that has the fewest bytes so far,
    together with the rest of its file if there are enough files to go round.
    """
    if group.size == 1:
        return {
            name: [(t, box, at) for at, t in plan.tensors for box in _boxes(t)]
            for name, plan in plans.items()
            if plan.tensors
        }
    by_file = sum(len(plan.tensors) > 1 for plan in plans.values()) >= group.size
    loads = [0] * group.size
    share: dict[str, list[tuple[LazyTensor, Box, int]]] = {}
    for name, plan in plans.items():
        writer = loads.index(min(loads))
        for (_, tensor), (offset, _, _) in zip(plan.tensors, places[name]):
            if any(isinstance(node, LiveTensor) for node in tensor.nodes()) or is_sharded(tensor):
                boxes = list(owned_boxes(tensor, leads=group.rank == 0))
            else:
                writer = writer if by_file else loads.index(min(loads))
                loads[writer] += tensor.nbytes
                boxes = [whole(tensor.shape)] if writer == group.rank else []
            for box in boxes:
                share.setdefault(name, []).append((tensor, box, offset))
    return share


def _boxes(tensor: LazyTensor) -> Iterable[Box]:
    return (whole(tensor.shape),) if isinstance(tensor, FileTensor) else owned_boxes(tensor, leads=True)


def _complete(plan: FilePlan, sink: Sink, sync: bool) -> None:
    for offset, data in plan.literals:
        sink.write(data, offset)
    if plan.finish:
        plan.finish(sink)
    if sync:
        sink.sync()
