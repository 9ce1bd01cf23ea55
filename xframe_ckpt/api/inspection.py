"""Describing a source, and checking its bytes."""

import math
import reprlib
from collections.abc import Iterator
from typing import Any

from xframe_ckpt.api.inspection_report import Inspection
from xframe_ckpt.api.paths import open_address
from xframe_ckpt.base import CheckpointError, some
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.checkpoint.axes import role_of
from xframe_ckpt.formats import hub
from xframe_ckpt.tensors import LazyTensor, Unreadable, executor, measures
from xframe_ckpt.transforms.casting import with_known_dtypes
from xframe_ckpt.transforms.locating.names import distilled_models
from xframe_ckpt.transforms.parallel.plans import ShardingPlan
from xframe_ckpt.transforms.quantization import decoding
from xframe_ckpt.transforms.roles import families
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.roles.survey import needs_axes


def inspect(
    source: Checkpoint | str, *, select: str | None = None, check: bool = False, every_key: bool = False
) -> Inspection:
    with hub.only_headers(not check):
        opened = source if isinstance(source, Checkpoint) else open_address(source, ShardingPlan(), "error")
    checkpoint = with_known_dtypes(infer_roles(opened.select(select or "")))
    tensors = {}
    for key, entry in checkpoint.entries.items():
        has_role = needs_axes(key, entry) and checkpoint.origin.adapter_config is None  # an adapter needs no roles
        role = (role_of(entry.axes) if entry.axes else "unknown") if has_role else None
        role = "unreadable" if isinstance(entry.tensor, Unreadable) else "quantized" if entry.quantized else role
        tensors[key] = {
            "dtype": entry.tensor.dtype,
            "shape": list(entry.shape),
            "role": role,
            "reason": entry.evidence and str(entry.evidence),
        }
    nodes = (node for _, node in tree.walk(checkpoint.skeleton))
    return Inspection(
        checkpoint.label,
        str(checkpoint.origin) + (f", {len(checkpoint.files)} files" if len(checkpoint.files) > 1 else ""),
        checkpoint.layout,
        families.names(checkpoint),
        sum(math.prod(tensor.shape) for tensor in checkpoint.values()),
        checkpoint.nbytes,
        tensors,
        {key: _brief(value) for key, value in checkpoint.extras.items()},
        sorted({node.name for node in nodes if isinstance(node, tree.Placeholder)}),
        _faults(checkpoint) if check else None,
        every_key,
        _quantized(checkpoint),
        distilled_models(checkpoint),
        [*checkpoint.notes, *_notes(checkpoint, check)],
    )


def _notes(checkpoint: Checkpoint, check: bool) -> Iterator[str]:
    if checkpoint.origin.adapter_config is not None:
        yield "This is an adapter, not a whole model. `apply` merges it into its base."
    elif checkpoint.sections or checkpoint.origin.is_diff:
        from xframe_ckpt.transforms.diffs.chain import is_diff  # slow to import, and most files have no sections

        if is_diff(checkpoint):
            yield "This is a diff, not a whole model. `apply` applies it to its base."
    if check and (unread := [key for key, tensor in checkpoint.items() if isinstance(tensor, Unreadable)]):
        yield f"The values of {some(unread, 3)} cannot be read, so they were not checked."


def _quantized(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    if not any(entry.quantized for entry in checkpoint.entries.values()):
        return {}

    real = infer_roles(decoding.decoded(checkpoint))
    schemes, found = decoding.quantized_keys(real), dict[str, dict[str, Any]]()
    for key, entry in real.entries.items():
        if key in schemes:
            facts = {"shape": list(entry.shape), "role": role_of(entry.axes) if entry.axes else "unknown"}
            found[key] = {"scheme": schemes[key], **facts, "keys": list(entry.sources)}
        elif entry.quantized and entry.quantized.is_codes:
            found[key] = {"scheme": None, "obstacle": entry.quantized.obstacle, "keys": []}
    return found


def _brief(value: object) -> str:
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxother, brief.maxstring = 2, 80, 60
    return brief.repr(value)


def _faults(checkpoint: Checkpoint) -> dict[str, str]:
    readable = {key: tensor for key, tensor in checkpoint.items() if not isinstance(tensor, Unreadable)}
    found = executor.each(_fault, readable.values())
    faults = {key: fault for key, fault in zip(readable, found) if fault}
    return faults | {member: "fails its checksum" for check in checkpoint.checksums if (member := check())}


def _fault(tensor: LazyTensor) -> str | None:
    try:
        tensor.check()
        counts = zip(measures.count_non_finite(tensor), ("NaN", "Inf"))
    except CheckpointError as error:
        return str(error)
    return ", ".join(f"{number:,} {name}" for number, name in counts if number) or None
