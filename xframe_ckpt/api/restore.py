"""Restoring named parts from any training checkpoint: look first, decide once, say what was done."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xframe_ckpt.api import load, sources
from xframe_ckpt.api.restore_report import RestoreReport
from xframe_ckpt.api.restoring import Options, Restore
from xframe_ckpt.api.sources import Source
from xframe_ckpt.base.errors import CheckpointError, check_choice
from xframe_ckpt.checkpoint import Checkpoint, tree
from xframe_ckpt.models.parts.kinds import Parts
from xframe_ckpt.rules.sequence import RuleSource
from xframe_ckpt.transforms.diffs.chain import check_not_diff


def restore(
    source: Source,
    parts: Mapping[str, Any],
    *,
    strict: bool = True,
    rules: Mapping[str, RuleSource] | None = None,
    layout: str | None = None,
    on_mismatch: str = "error",
    select: Mapping[str, str] | None = None,
    roles: Mapping[str, Mapping[str, str]] | None = None,
    optimizer_step: int | None = None,
) -> RestoreReport:
    """Restore `parts` (models, optimizers, schedulers, scalers) from either framework's checkpoint.

    Each is found by its name, a usual synonym, or its keys and shapes; `select` gives a part's prefix where that
    cannot tell. `rules` and `roles` are by part too. All parts are checked before any changes. `optimizer_step` is for
    an Adam from Paddle whose step count cannot be recovered.
    """
    check_choice("on_mismatch", on_mismatch, load.ON_MISMATCH)
    known = Parts(parts)
    by_part = (_by_part(*pair, parts) for pair in (("rules", rules), ("roles", roles), ("select", select)))
    options = Options(strict, on_mismatch, layout, optimizer_step, *by_part)
    return known.team().agree(lambda: Restore(_opened(source, known), known, options)).run()


def _by_part(name: str, mapping: Mapping[str, Any] | None, parts: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(mapping, Mapping | None):
        raise CheckpointError(f"{name} goes by part, as in {name}={{{next(iter(parts), 'network')!r}: ...}}.")
    for part in mapping or ():
        check_choice(f"A part in {name}", part, parts)
    return mapping or {}


def _opened(source: Source, parts: Parts) -> Checkpoint:
    """Paddle keeps an optimizer in a .pdopt beside the .pdparams. Either name gives both."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and path.suffix == ".pdopt":
        source = path.with_suffix(".pdparams")
    weights = check_not_diff(sources.open(source))
    if not (parts.optimizers and weights.format == "pdparams" and path):
        return weights
    beside = [weights.files[0].with_suffix(".pdopt"), *([path / "optimizer.pdopt"] if weights.folder else [])]
    found = next(filter(os.path.isfile, beside), None)
    if found is None or "optimizer" in weights.skeleton:
        return weights
    state = sources.open(found)
    skeleton = tree.with_slots(state.skeleton, lambda key: tree.Slot(f"optimizer/{key}"))
    entries = {**weights.entries, **{f"optimizer/{key}": entry for key, entry in state.entries.items()}}
    return weights.with_entries(entries, skeleton={**weights.skeleton, "optimizer": skeleton})
