"""The refusal for matrices whose role nothing settles, and the guesses that it proposes."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping

from xframe_ckpt.checkpoint import IN_OUT, KEEP, OUT_IN, Checkpoint, Entry
from xframe_ckpt.checkpoint.entry import LINEAR_ROLE
from xframe_ckpt.errors import LayoutError
from xframe_ckpt.layouts import stock_names
from xframe_ckpt.rules.patterns import escape
from xframe_ckpt.text import count, folded, on_command_line, option, printable, table

GUESSED = "a guess from its name"

_EMBEDDING = re.compile(r"emb|(?<![a-z])(wte|wpe|shared|pos|position|table|codebook|lookup|vocab)(?![a-z])", re.I)
_PROJECTION = re.compile(r"proj|linear|fc|dense|mlp", re.I)
_MOST_PATTERNS = 40


class UnsettledError(LayoutError):
    """More evidence about the source's matrices would let the job go on."""


def proposal(key: str, layout: str | None, wanted: Entry | None) -> str:
    if wanted and wanted.is_linear:  # as the same layer, with the same attached rules, would store it
        own = LINEAR_ROLE.get(layout or "", OUT_IN)
        return own if not wanted.turned else IN_OUT if own == OUT_IN else OUT_IN
    weight = stock_names.WEIGHT.search(key)
    names = [name for name in re.split(r"[./]", key[: weight.start()] if weight else "") if name and not name.isdigit()]
    if not weight or (names and _EMBEDDING.search(names[-1]) and not _PROJECTION.search(names[-1])):
        return KEEP
    return LINEAR_ROLE.get(layout or "", OUT_IN)


def refusal(checkpoint: Checkpoint, keys: Iterable[str], target: Mapping[str, Entry]) -> LayoutError:
    origins = [(escape(source), key) for key in keys for source in checkpoint.entries[key].sources or (key,)]
    twins = Counter(folded(source) for source in {source for source, _ in origins})
    groups: dict[str, list[str]] = {}
    for source, key in origins:  # a pattern for a lone key would catch its neighbours too
        groups.setdefault(folded(source) if twins[folded(source)] > 1 else source, []).append(key)
    total = len({key for members in groups.values() for key in members})
    shown = dict(list(groups.items())[:_MOST_PATTERNS])
    proposals = {
        text: proposal(members[0], checkpoint.layout, target.get(members[0])) for text, members in shown.items()
    }
    rows = [
        (text, len(members), list(checkpoint[members[0]].shape), proposals[text]) for text, members in shown.items()
    ]
    if on_command_line.get():
        stated = " ".join(f"--role {shlex.quote(printable(f'{text}={role}'))}" for text, role in proposals.items())
    else:
        stated = f"roles={proposals}"
    layouts = f"{option('layout', 'torch')} or {option('layout', 'paddle')}"
    ways = {} if checkpoint.layout else {layouts: "say who wrote it; the proposals suppose torch"}
    ways |= {stated: "", option("guess", True): "accept the proposals"}
    if not target:
        ways[option("like", "package.module:factory") if on_command_line.get() else "like=model"] = (
            "ask the destination model"
        )
    if parts := sorted({key.partition("/")[0] for key in checkpoint if "/" in key}):
        ways[option("select", next((part for part in parts if not part.startswith("opt")), parts[0]))] = (
            "take one part only"
        )
    lines = [
        f"Cannot tell how {checkpoint.label} stores {count(total, 'matrix', 'matrices')}. "
        "A wrong guess would load cleanly and compute garbage.",
        table(rows, ("pattern", "count", "shape", "proposed role"), "  "),
        *([f"  and {count(len(groups) - len(shown), 'more pattern')}"] if len(groups) > len(shown) else []),
        "Check the proposals, then go on with one of:",
        *(f"  {way}" + (f"  ({effect})" if effect else "") for way, effect in ways.items()),
    ]
    return UnsettledError("\n".join(lines))
