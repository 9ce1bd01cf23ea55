"""Changing layout: built-in layers get the target's keys, and each weight's axes are put in the target's order."""

from dataclasses import replace
from functools import lru_cache

from xframe_ckpt.base import Fix, LayoutError
from xframe_ckpt.checkpoint import (
    IN_OUT,
    KEEP,
    LINEAR_AXES,
    OUT_IN,
    Axes,
    Change,
    Checkpoint,
    Entry,
    Evidence,
    Kind,
    RoundTrip,
)
from xframe_ckpt.checkpoint.axes import role_of, swapped, unstacked
from xframe_ckpt.rules.patterns import escape
from xframe_ckpt.rules.stacking import expert_axis, stacked_along
from xframe_ckpt.rules.table import Table
from xframe_ckpt.transforms.layouts import attention, builtin_layers, recurrent, weight_norm
from xframe_ckpt.transforms.layouts.orienting import Orienter
from xframe_ckpt.transforms.roles import unknown
from xframe_ckpt.transforms.roles.inference import infer_roles, with_agreed_roles
from xframe_ckpt.transforms.target import Target

_RENAMES = (
    builtin_layers.rename_norms,
    builtin_layers.rename_parametrized,
    attention.rename_attention,
    recurrent.rename_recurrent,
    builtin_layers.reshape_flattened,
)


def convert_layout(checkpoint: Checkpoint, target: Target, *, guess: bool = False) -> Checkpoint:
    checkpoint = infer_roles(checkpoint, target.model)
    table, orienter = _prepare(checkpoint, target)
    if orienter.unknown:
        checkpoint = infer_roles(checkpoint, target.model, ask_class=True)
        # For keys that a model has, its layers and the layout's default are better evidence than the other weights.
        checkpoint = with_agreed_roles(checkpoint, (key for key in orienter.unknown if key not in target.entries))
        table, orienter = _prepare(checkpoint, target)
    source = orienter.source
    if orienter.unknown and not guess:
        proposals = {key: orienter.propose(key) for key in orienter.unknown}
        raise unknown.unknown_roles(source, proposals, has_target=bool(target.entries))
    transposed = set()
    undone = [Evidence(kind, target.layout) for kind in (Kind.GUESS, Kind.AGREEMENT) if target.layout]
    for key, oriented in orienter.results.items():
        entry = oriented or orienter.guess(key)
        if (Change.TRANSPOSED in entry.changes) != (Change.TRANSPOSED in source.entries[key].changes):
            transposed.add(key)
        round_trip = entry.round_trip
        if entry.axes and entry.is_linear and source.layout != target.layout:
            before = source.entries[key].axes if len(entry.shape) == 3 else None
            if not before and key in transposed:
                before = stacked_along(swapped(unstacked(entry.axes)), expert_axis(entry))
            round_trip = _stored_as(round_trip, before or entry.axes)
        if oriented and entry.evidence in undone:
            entry, round_trip = entry.but(axes=None, evidence=None), RoundTrip()  # converting back undoes a guess
        table.update(key, entry, round_trip=round_trip)
    notes = weight_norm.follow_directions(table, target, source, transposed)
    if guessed := [key for key in orienter.results if table.entries[key].known_by(Kind.GUESS)]:
        notes.append(unknown.guess_note(guessed))
    return replace(table.checkpoint(), layout=target.layout, converted_from=source.layout).noting(*notes)


@lru_cache(maxsize=64)
def _stored_as(round_trip: RoundTrip, axes: Axes) -> RoundTrip:
    return replace(round_trip, axes=axes)


def _prepare(checkpoint: Checkpoint, target: Target) -> tuple[Table, Orienter]:
    if checkpoint.layout != target.layout:
        _check_not_quantized(checkpoint)
    table = Table(checkpoint)
    for rename in _RENAMES:
        rename(table, target)
    renamed = table.checkpoint()
    if target.entries:
        _check_reshaped(renamed, target)
    else:
        for key, entry in renamed.entries.items():
            _check_not_kernel(key, entry)
    return table, Orienter(renamed, target)


def _check_not_quantized(source: Checkpoint) -> None:
    for entry in source.entries.values():
        if entry.quantized and entry.quantized.is_codes and len(entry.shape) < 4 and entry.axes != KEEP:
            raise entry.quantized.error("put in another layout", Fix("copy it as it is stored", {"layout": "same"}))


def _check_reshaped(source: Checkpoint, target: Target) -> None:
    """A linear weight that a rule has reshaped, on either side, can no longer be transposed."""
    for key, entry in source.entries.items():
        wanted = target.entries.get(key)
        if wanted and wanted.known_by(Kind.RESHAPED) and source.layout not in (None, target.layout):
            raise LayoutError(
                f"The model's attached rules reshape the linear weight {key!r}, so it cannot be transposed for "
                "another framework. Load a source with the model's own keys and shapes, inside xc.rules_disabled.",
                Fix("load it without transposing anything", {"layout": "same"}),
            )
        is_reshaped = len(entry.shape) not in (2, len(entry.axes or OUT_IN))
        if not (is_reshaped and wanted) or entry.transposed_by_rule or len(wanted.axes or ()) == 3:
            continue
        if entry.is_linear or wanted.is_linear:
            have = entry.axes or (
                wanted.axes if source.layout == target.layout else LINEAR_AXES.get(source.layout or "")
            )
            want = wanted.axes if wanted.is_linear else OUT_IN if wanted.layer == "conv" else None
            if have and want and have not in (KEEP, want):
                raise LayoutError(
                    f"{key!r} is a {role_of(have)} weight that a rule reshapes, and its destination needs "
                    f"{role_of(want)}. Put a Transpose rule before the Reshape."
                )


def _check_not_kernel(key: str, entry: Entry) -> None:
    """With no model to ask, the new shape shows that a weight is meant for a convolution, whose outputs come first."""
    is_kernel = entry.axes == IN_OUT and (len(entry.shape) > 3 or entry.shape[2:] == (1,))
    if is_kernel and not (entry.transposed_by_rule or Change.PERMUTED in entry.changes):
        raise LayoutError(
            f"{key!r} is stored as [in, out], and a rule reshapes it like a convolution's kernel, which starts with "
            "[out, in]. Put a Transpose rule before the Reshape.",
            Fix("reshape it as it is stored", {"roles": {escape(name): "keep" for name in entry.sources or (key,)}}),
            keys=[key],
        )
