"""The error for weights whose axes nothing settles, and the guesses that it proposes."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from xframe_ckpt.base import Fix, LayoutError, count, folded, some, table
from xframe_ckpt.checkpoint import LINEAR_AXES, Axes, Checkpoint, Kind
from xframe_ckpt.checkpoint.axes import role_of
from xframe_ckpt.checkpoint.companions import bias_key
from xframe_ckpt.checkpoint.keys import WEIGHT
from xframe_ckpt.rules.patterns import escape, pattern
from xframe_ckpt.rules.stacking import UNKNOWN_STACK, expert_axis
from xframe_ckpt.transforms.roles.survey import needs_axes

_EMBEDDING = re.compile(r"emb|(?<![a-z])(wte|wpe|shared|pos|position|table|codebook|lookup|vocab)(?![a-z])", re.I)
_PROJECTION = re.compile(r"proj|linear|fc|dense|mlp|_out$|head", re.I)
_MOST_ROWS = 40


class UnknownRoleError(LayoutError):
    """More evidence about the source's weights would let the job go on."""


def looks_linear(key: str, checkpoint: Checkpoint) -> bool:
    """A guess from its name and its bias: an embedding has none."""
    entry = checkpoint.entries[key]
    is_stack, has_bias = expert_axis(entry) is not None, bias_key(key) in checkpoint
    key = entry.sources[0] if is_stack and entry.sources else key  # as for the matrices that it is made of
    if not (weight := WEIGHT.search(key)) or not (is_stack or len(entry.shape) == 2):
        return False
    if has_bias:
        return True
    names = [name for name in re.split(r"[./]", key[: weight.start()]) if name and not name.isdigit()]
    return not (names and _EMBEDDING.search(names[-1]) and not _PROJECTION.search(names[-1]))


def guess_note(keys: Collection[str]) -> str:
    return f"Guessed the roles of {count(len(keys), 'matrix', 'matrices')}: {some(keys, 3)}."


def unknown_roles(checkpoint: Checkpoint, proposals: Mapping[str, Axes], *, has_target: bool) -> UnknownRoleError:
    groups = _by_pattern(checkpoint, proposals)
    roles = {text: role_of(proposals[keys[0]]) for text, keys in groups.items()}
    rows = [(text, len(keys), list(checkpoint[keys[0]].shape), roles[text]) for text, keys in groups.items()]
    doubts = dict.fromkeys(
        e.evidence.detail for key in proposals if (e := checkpoint.entries[key]).known_by(Kind.CONTESTED) and e.evidence
    )
    lines = [
        f"Cannot tell how {checkpoint.label} stores {count(len(proposals), 'matrix', 'matrices')}. A Linear's weight "
        "is [out, in] in PyTorch and [in, out] in Paddle, while an embedding is the same in both. A wrong guess "
        "would load without error and compute wrong results.",
        *(f"One reason: {doubt}." for doubt in doubts),
        table(rows[:_MOST_ROWS], ("pattern", "count", "shape", "proposed role"), "  "),
        *([f"  and {count(len(rows) - _MOST_ROWS, 'more pattern')}"] if len(rows) > _MOST_ROWS else []),
    ]
    fixes = [Fix(f"say that {name} wrote it", {"layout": name}) for name in LINEAR_AXES if not checkpoint.layout]
    fixes.append(
        Fix("give the roles, once you have checked them", {"roles": roles if len(rows) <= _MOST_ROWS else ...})
    )
    fixes.append(Fix("accept the proposed roles", {"guess": True}))
    if not has_target:
        fixes.append(Fix("take the roles from the model that will load the result", {"like": ...}))
    if any("/" in key for key in checkpoint):
        fixes.append(Fix("take only one part of the checkpoint", {"select": ...}))
    return UnknownRoleError("\n".join(lines), *fixes, keys=list(proposals), proposed_roles=roles)


def _by_pattern(checkpoint: Checkpoint, proposals: Mapping[str, Axes]) -> dict[str, list[str]]:
    """The keys, grouped under patterns for their keys in the source. A pattern matches only keys with one proposal."""
    origins = [
        (escape(source), key)
        for key, entry in checkpoint.entries.items()
        # A role for a stack cannot say which axis it is taken apart along, so the parts are named.
        for source in (entry.sources if entry.evidence != UNKNOWN_STACK else ()) or (key,)
        if needs_axes(key, entry)
    ]
    wanted = [(source, key) for source, key in origins if key in proposals]
    folds = Counter(folded(source) for source, _ in wanted)
    safe = {
        text
        for text, size in folds.items()
        if size > 1 and len({proposals.get(key) for source, key in origins if pattern(text).match(source)}) == 1
    }
    groups: dict[str, list[str]] = {}
    for source, key in wanted:
        groups.setdefault(folded(source) if folded(source) in safe else source, []).append(key)
    return groups
