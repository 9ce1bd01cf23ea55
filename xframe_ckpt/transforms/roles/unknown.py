"""The refusal for matrices whose role nothing settles, and the guesses that it proposes."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from xframe_ckpt.base.errors import LayoutError
from xframe_ckpt.base.text import count, folded, on_command_line, option, some, table
from xframe_ckpt.checkpoint import KEEP, Checkpoint, Entry
from xframe_ckpt.checkpoint.entry import FLIPPED
from xframe_ckpt.rules.patterns import escape
from xframe_ckpt.transforms.roles import names as stock_names

GUESSED = "a guess from its name"

_EMBEDDING = re.compile(r"emb|(?<![a-z])(wte|wpe|shared|pos|position|table|codebook|lookup|vocab)(?![a-z])", re.I)
_PROJECTION = re.compile(r"proj|linear|fc|dense|mlp|_out$|head", re.I)
_MOST_PATTERNS = 40


class UnsettledError(LayoutError):
    """More evidence about the source's matrices would let the job go on."""


class Ways(NamedTuple):
    """The options of the call that is being refused, so that the message offers no others."""

    options: tuple[str, ...] = ("layout", "roles", "guess", "like", "select")
    part: str | None = None  # where the call takes `roles` by part


ALL_WAYS = Ways()


def proposal(key: str, linear_role: str, wanted: Entry | None) -> str:
    """`linear_role` is how the source most likely stores a linear weight."""
    if wanted and wanted.is_linear:  # as the same layer, with the same attached rules, would store it
        return FLIPPED[linear_role] if wanted.turned else linear_role
    weight = stock_names.WEIGHT.search(key)
    names = [name for name in re.split(r"[./]", key[: weight.start()] if weight else "") if name and not name.isdigit()]
    if not weight or (names and _EMBEDDING.search(names[-1]) and not _PROJECTION.search(names[-1])):
        return KEEP
    return linear_role


def guess_note(keys: Collection[str]) -> str:
    return f"Guessed the roles of {count(len(keys), 'matrix', 'matrices')}: {some(keys, 3)}."


def refusal(
    checkpoint: Checkpoint, keys: Collection[str], target: Mapping[str, Entry], linear_role: str, ways: Ways
) -> LayoutError:
    groups = _by_pattern(checkpoint, keys)
    shown = dict(list(groups.items())[:_MOST_PATTERNS])
    roles = {text: proposal(members[0], linear_role, target.get(members[0])) for text, members in shown.items()}
    rows = [(text, len(members), list(checkpoint[members[0]].shape), roles[text]) for text, members in shown.items()]
    offers = _offers(checkpoint, roles, ways.part, has_target=bool(target))
    lines = [
        f"Cannot tell how {checkpoint.label} stores {count(len(keys), 'matrix', 'matrices')}. "
        "A wrong guess would load cleanly and compute garbage.",
        table(rows, ("pattern", "count", "shape", "proposed role"), "  "),
        *([f"  and {count(len(groups) - len(shown), 'more pattern')}"] if len(groups) > len(shown) else []),
        "Check the proposals, then go on with one of:",
        *(f"  {offer}" for name, offer in offers.items() if name in ways.options),
    ]
    return UnsettledError("\n".join(lines))


def _by_pattern(checkpoint: Checkpoint, keys: Collection[str]) -> dict[str, list[str]]:
    """The keys, by patterns for the source's keys that they come from."""
    origins = [(escape(source), key) for key in keys for source in checkpoint.entries[key].sources or (key,)]
    twins = Counter(folded(source) for source in {source for source, _ in origins})
    groups: dict[str, list[str]] = {}
    for source, key in origins:  # a pattern for a lone key would catch its neighbours too
        groups.setdefault(folded(source) if twins[folded(source)] > 1 else source, []).append(key)
    return groups


def _offers(checkpoint: Checkpoint, roles: Mapping[str, str], part: str | None, *, has_target: bool) -> dict[str, str]:
    """By option, the words that would settle it."""
    offers = {}
    if not checkpoint.layout:
        layouts = f"{option('layout', 'torch')} or {option('layout', 'paddle')}"
        offers["layout"] = f"{layouts}  (say who wrote it)"
    if on_command_line.get():
        offers["roles"] = " ".join(option("roles", f"{text}={role}") for text, role in roles.items())
    else:
        offers["roles"] = option("roles", roles if part is None else {part: roles})
    offers["guess"] = f"{option('guess', True)}  (accept the proposals)"
    if not has_target:
        like = option("like", "package.module:factory") if on_command_line.get() else "like=model"
        offers["like"] = f"{like}  (ask the destination model)"
    if tops := sorted({key.partition("/")[0] for key in checkpoint if "/" in key}):
        likely = next((top for top in tops if not top.startswith("opt")), tops[0])
        offers["select"] = f"{option('select', likely)}  (take one part only)"
    return offers
