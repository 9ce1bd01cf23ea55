"""Finding out how a source stores each weight.

A live layer, a file's record and the user's `roles` put axes on an entry directly. For the rest, `SOURCES` are asked
in order. Each gives groups of claims, and a group that one shape contradicts is dropped whole, because the keys may be
a look-alike's: nanoGPT has GPT-2's keys, but stores its weights transposed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from xframe_ckpt.base import Fix, LayoutError
from xframe_ckpt.checkpoint import IN_OUT, KEEP, Axes, Checkpoint, Entry, Evidence, Kind
from xframe_ckpt.checkpoint.axes import ROLES
from xframe_ckpt.checkpoint.companions import bias_key
from xframe_ckpt.checkpoint.evidence import UNKNOWN_LAYOUT
from xframe_ckpt.checkpoint.keys import WEIGHT
from xframe_ckpt.rules.patterns import first_match
from xframe_ckpt.rules.stacking import expert_axis, stacked_along
from xframe_ckpt.transforms.roles import classes, names
from xframe_ckpt.transforms.roles.survey import Survey, needs_axes

Claims = Iterator[tuple[Evidence, Mapping[str, Axes | None]]]


def _from_biases(survey: Survey) -> Claims:
    yield Evidence(Kind.BIAS), survey.by_bias


def _from_name_table(survey: Survey) -> Claims:
    attention = names.attention_axes(survey.checkpoint.entries, survey.layout)  # which may be paddle.compat's
    named = {key: entry.layer for key, entry in survey.weights.items() if entry.name and key not in attention}
    yield Evidence(Kind.NAME_TABLE), {key: KEEP for key, layer in named.items() if layer in ("embedding", "bilinear")}
    own = (key for key in named if names.is_own_weight(key, survey.weights[key]))
    yield Evidence(Kind.NAME_TABLE), {key: IN_OUT for key in own if named[key] == "linear"}


def _from_families(survey: Survey) -> Claims:
    for family in dict.fromkeys(member.family for member in survey.members.values()):
        claims = {
            key: member.axes(survey.layout, is_stack=len(survey.checkpoint[key].shape) == 3)
            for key, member in survey.members.items()
            if member.family is family
        }
        yield family.evidence, {key: axes for key, axes in claims.items() if axes == KEEP}
        yield family.evidence, {key: axes for key, axes in claims.items() if axes}


def _from_builtin_names(survey: Survey) -> Claims:
    attention = names.attention_axes(survey.checkpoint.entries, survey.layout)
    yield (
        Evidence(Kind.NAME),
        {key: axes for key in survey.weights if (axes := attention.get(key) or names.axes_by_key(key))},
    )
    doubt = Evidence(
        Kind.CONTESTED, "some Paddle models store an attention layer with these keys transposed, and others do not"
    )
    yield doubt, {key: None for key, axes in attention.items() if axes is None}


SOURCES: tuple[Callable[[Survey], Claims], ...] = (_from_biases, _from_name_table, _from_families, _from_builtin_names)


def infer_roles(checkpoint: Checkpoint, target: Checkpoint | None = None, *, ask_class: bool = False) -> Checkpoint:
    """The checkpoint with all the axes that can be known, and with its layout if it did not say that itself.

    With `ask_class`, the last source is the installed class that the config names, which takes seconds to import.
    """
    checkpoint = checkpoint.updated({k: names.with_layer(e) for k, e in checkpoint.entries.items() if e.name})
    if not checkpoint.layout or any(
        e.axes is None and needs_axes(k, e) and e.is_open for k, e in checkpoint.entries.items()
    ):
        checkpoint = _with_claims(Survey(checkpoint, target))
    return classes.with_class_axes(checkpoint) if ask_class else checkpoint


def _with_claims(survey: Survey) -> Checkpoint:
    left, found = {key: entry for key, entry in survey.weights.items() if entry.is_open}, dict[str, Entry]()
    for evidence, claims in (group for source in SOURCES if left for group in source(survey)):
        if all(survey.proven.get(key, axes) == axes for key, axes in claims.items()):
            found |= {key: left.pop(key).with_axes(axes, *evidence) for key, axes in claims.items() if key in left}
    return survey.checkpoint.updated(found, layout=survey.layout)


def with_agreed_roles(checkpoint: Checkpoint, keys: Iterable[str]) -> Checkpoint:
    """A square weight with a bias is a Linear's, and if the file's other Linears agree, it is stored as they are."""
    survey = Survey(checkpoint, None)
    known = {entry.axes for entry in survey.weights.values() if entry.is_linear and len(entry.shape) == 2}
    if len(shown := {*survey.by_bias.values(), *known}) != 1 or not survey.by_bias:
        return checkpoint
    if all(any(map(checkpoint.entries[key].known_by, (Kind.LAYER, Kind.RECORD))) for key in survey.by_bias):
        return checkpoint  # a live model has named all its Linears, so the other layers are something else
    axes, found = shown.pop(), {}
    for key in keys:
        entry, bias = checkpoint.entries.get(key), checkpoint.get(bias_key(key))
        if entry and entry.is_open and WEIGHT.search(key) and bias is not None and entry.shape == bias.shape * 2:
            found[key] = entry.with_axes(axes, Kind.AGREEMENT, checkpoint.layout or "")
    return checkpoint.updated(found)


def with_stated_roles(checkpoint: Checkpoint, roles: Mapping[str, str], prefixes: Sequence[str] = ("",)) -> Checkpoint:
    """The first pattern that matches a weight wins. Patterns may name its key with any of `prefixes` before it."""
    stated = {}
    for key, entry in checkpoint.entries.items() if roles else ():
        is_free = not (entry.known_by(Kind.USER) or entry.transposed_by_rule)
        if is_free and (len(entry.shape) == 2 or needs_axes(key, entry)):
            found = (first_match(roles, prefix + key) for prefix in prefixes)
            role = next(filter(None, found), None)
            # A base that has taken on a diff's layout no longer stores its Linears as the user knows them.
            is_moved = checkpoint.converted_from and entry.is_linear and not entry.known_by(Kind.GUESS)
            if role and not (is_moved and ROLES[role] != KEEP):
                stated[key] = entry.with_axes(stacked_along(ROLES[role], expert_axis(entry)), Kind.USER)
    return checkpoint.updated(stated)


def with_stated_layout(checkpoint: Checkpoint, layout: str | None, *, has_roles: bool) -> Checkpoint:
    """The user may overrule the layout that a file's format suggests, unless its shapes or names confirm that one."""
    if layout is None:
        return checkpoint
    if layout not in ("same", checkpoint.layout):
        is_proven = checkpoint.layout and any(entry.is_linear for entry in checkpoint.entries.values())
        shown = None if is_proven or has_roles else infer_roles(replace(checkpoint, layout=None)).layout
        if known := checkpoint.layout if is_proven else shown != layout and shown:
            raise LayoutError(
                f"{checkpoint.label} is in the {known} layout. The layout option describes the source, not the result.",
                Fix("say what the source is", {"layout": known}),
                Fix("say how single weights are stored", {"roles": ...}),
            )
        if checkpoint.layout:
            note = f"Read the source in the {layout} layout, as you asked, though it says {checkpoint.layout}."
            checkpoint = checkpoint.noting(note)
        checkpoint = replace(checkpoint, layout=layout)
    doubts = {key: entry for key, entry in checkpoint.entries.items() if entry.evidence == UNKNOWN_LAYOUT}
    return checkpoint.updated({key: replace(entry, evidence=None) for key, entry in doubts.items()})
