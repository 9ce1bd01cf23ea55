"""Working out the rules from one model's names to another's."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.porting import fusions, ordering, pairing
from xframe_ckpt.api.porting.completing import BY_ORDER, completed, patterns
from xframe_ckpt.api.porting.pairing import Layers, Series
from xframe_ckpt.api.porting.vocabulary import contradict, leaf_word, plain_words, telling
from xframe_ckpt.api.rules import Rules
from xframe_ckpt.api.sources import Source, open_source, open_target
from xframe_ckpt.base import MismatchError, SourceError, some
from xframe_ckpt.base.storage import files_read
from xframe_ckpt.checkpoint import Checkpoint, parent
from xframe_ckpt.rules.base import Rule
from xframe_ckpt.rules.fusing import Fuse, Split
from xframe_ckpt.rules.patterns import escape
from xframe_ckpt.rules.single import Drop, Rename
from xframe_ckpt.tensors import Shape
from xframe_ckpt.transforms.diffs.chain import model_part
from xframe_ckpt.transforms.locating import names

_STAGED = "staged:"
_ON_ORDER = "Paired by order, not by name."


@public
def match(source: Source, model: Source, *, by_order: bool = False, select: str | None = None) -> Rules:
    """Work out the rules that rename a checkpoint's keys to a model's.

    Layers are paired by their names, shapes and numbering. Whatever that does not settle becomes one of the result's
    `questions`, and the rules refuse to run until those are answered. Check the loaded model with `xc.verify`.

    Args:
        source: A file, a folder, a URL, `"hf://owner/name"`, a `Checkpoint`, a dict of tensors, a model, or a list of a
            base and its diffs.
        model: The model to load it into, or a checkpoint of that model.
        by_order: If True, layers that cannot be paired by name are paired by their order among layers of the same kind.
            A Paddle inference export usually needs this. The rule file marks those pairs.
        select: The prefix of the one model to take from a file that holds several, such as `"Student"`.

    Returns:
        A `Rules`, to pass as `rules` to `xc.load` or `xc.convert`, or to `write` to a file and edit.

    Raises:
        MismatchError: No layer could be paired, or `by_order` was given for a source that has lost its order.

    Example:
        import torch

        old = torch.nn.ModuleDict({"query": torch.nn.Linear(4, 4), "key": torch.nn.Linear(4, 4)})
        new = torch.nn.ModuleDict({"q_proj": torch.nn.Linear(4, 4), "k_proj": torch.nn.Linear(4, 4)})
        xc.load(new, old, rules=xc.match(old, new))
    """
    if (target := open_target(model)) is None:
        raise SourceError("match needs a model, or a checkpoint of one, to match the source with.")
    opened, selecting = _one_model(open_source(source), target, select)
    for side in (opened, target) if by_order else ():
        if not ordering.has_order(side):
            raise MismatchError(
                f"{side.label} has lost its layers' order, because its format does not keep the order of keys. "
                "Load it into its own model, and match that."
            )
    if opened.origin.unnamed_layers:
        renames, ordered = _for_export(opened, target, by_order)
        proposed, questions, in_question = renames, list[str](), set[str]()
    else:
        proposed, ordered, questions, in_question = _for_names(opened, target, by_order)
    found = completed(opened, target, proposed, questions, in_question)
    rules = Rules([selecting, found])
    rules.files = {path for path in files_read() if isinstance(path, Path)}
    rules.comments = dict.fromkeys(ordered, _ON_ORDER)
    return rules


def _one_model(source: Checkpoint, target: Checkpoint, select: str | None) -> tuple[Checkpoint, list[Rule]]:
    """And the rules that take it out, so that a load works with or without the same `select`."""
    whole = model_part(source) if select is None or "/" not in select else source
    if select is None:
        if (models := names.distilled_models(whole)) and not names.distilled_models(target):
            raise names.ambiguous(whole, "the model", [f"{name}." for name in models])
        return whole, []
    start = whole.with_separator(select)
    if not start or start.endswith("/"):
        return whole.select(select), []
    others = patterns(
        (key for key in whole if not key.startswith(start)), [key for key in whole if key.startswith(start)]
    )
    drops = [Drop(text, optional=True) for text in others]
    return whole.select(select), [*drops, Rename(escape(start) + "*", "*", optional=True)]


def _for_export(export: Checkpoint, target: Checkpoint, by_order: bool) -> tuple[list[Rule], list[Rule]]:
    """Renames for keys that Paddle generated, and those of them that rest on order."""
    keys = ordering.by_generated_names(export, target, any_start=by_order)
    if by_order:
        pairs = ordering.pair(ordering.layers_of(export), ordering.layers_of(target), keys)
        for a, b in pairs:
            # A bias that the model lacks still goes to its layer, where it will be asked about.
            spare = {"bias": f"{parent(b.weight)}bias"} if b.weight.endswith(".weight") else {}
            keys |= {key: new for leaf, key in a.keys.items() if (new := b.keys.get(leaf, spare.get(leaf)))}
        if not keys:
            raise MismatchError(
                f"The layers of {export.label} fit those of {target.label} in several orders, or in none. Load it into "
                "the Paddle model that it was exported from, and match that, or write a Rename for each key."
            )
    elif len(keys) < max(len(export), len(ordering.distinct_keys(target))):
        raise MismatchError(f"{export.label} is an inference export, whose keys tell only the layers' order.", BY_ORDER)
    renames: list[Rule] = [Rename(escape(key), escape(keys[key])) for key in export if keys.get(key, key) != key]
    return renames, renames if by_order else []


def _for_names(
    opened: Checkpoint, target: Checkpoint, by_order: bool
) -> tuple[list[Rule], list[Rule], list[str], set[str]]:
    """Rules for the layers that can be paired, those that rest on order, questions, and the layers in question."""
    ours, theirs = _layers(opened), _layers(target)
    pairs, doubts = pairing.pair(ours, theirs)
    same = pairing.with_same_names(ours, theirs)
    if len(same) == min(len(ours), len(theirs)) and not same.items() <= _names(pairs).items():
        pairs = []
    pairs += _more(pairs, same)
    ordered = _more(pairs, _names_by_order(opened, target, _names(pairs)) if by_order else {})
    paired = _names([*pairs, *ordered])
    doubts = [(_open(left, paired), _open(right, set(paired.values()))) for left, right in doubts]
    doubts = [doubt for doubt in doubts if all(doubt)]
    questions = [_question(left, right) for left, right in doubts]
    if len(doubts) > 2 and not by_order:
        questions.append("If both list their layers in one order, match with by_order (--by-order).")
    renames, last = _renames([*pairs, *ordered], ours)
    rules = [*_leaf_renames([*pairs, *ordered], ours, theirs), *renames.values(), *last]
    left, right = (
        {name: shapes for name, shapes in layers.items() if name not in used}
        for layers, used in (
            (ours, {*paired, *_members(doubts, 0)}),
            (theirs, {*paired.values(), *_members(doubts, 1)}),
        )
    )
    for rule, question in _fusions(left, right):
        rules.append(rule)
        questions.append(question)
    return rules, [renames[a] for a, _ in ordered if a in renames], questions, _members(doubts, 0) | _members(doubts, 1)


def _names(pairs: Iterable[tuple[Series, Series]]) -> dict[str, str]:
    return {name: b.members[numbers] for a, b in pairs for numbers, name in a.members.items()}


def _more(pairs: Iterable[tuple[Series, Series]], found: Mapping[str, str]) -> list[tuple[Series, Series]]:
    known = _names(pairs)
    taken = set(known.values())
    return [(Series.of_one(a), Series.of_one(b)) for a, b in found.items() if a not in known and b not in taken]


def _names_by_order(opened: Checkpoint, target: Checkpoint, known: Mapping[str, str]) -> dict[str, str]:
    def name(layer: ordering.Layer) -> str:
        return parent(layer.weight)[:-1] or layer.weight

    ours, theirs = ordering.layers_of(opened), ordering.layers_of(target)
    weights = {name(layer): layer.weight for layer in reversed(theirs)}
    keys = {layer.weight: weights[known[name(layer)]] for layer in ours if known.get(name(layer)) in weights}
    found = {(name(a), name(b)): None for a, b in ordering.pair(ours, theirs, keys)}
    uses = Counter((side, each) for both in found for side, each in enumerate(both))
    shapes = {name(layer): layer.shape for layer in theirs}
    said = {each: telling(plain_words(each)) for both in found for each in both}

    def is_against_names(a: str, b: str) -> bool:
        rivals = (other for _, other in found if shapes[other] == shapes[b])
        return contradict(said[a], said[b]) or (
            not said[a] & said[b] and any(said[a] & said[other] for other in rivals)
        )

    places = [{name(layer): at for at, layer in enumerate(side)} for side in (ours, theirs)]
    named = [(a, b, pairing.stem(a), pairing.stem(b)) for a, b in known.items() if a in places[0] and b in places[1]]

    def is_against_numbers(a: str, b: str) -> bool:
        """Between "inp, fc1, fc2" and "fc1, fc2, fc3", the names leave "inp" and "fc3", which are at opposite ends."""
        own, other = pairing.stem(a), pairing.stem(b)
        related = ((x, y) for x, y, *stems in named if (stems[0] == own) != (stems[1] == other))
        return any((places[0][x] < places[0][a]) != (places[1][y] < places[1][b]) for x, y in related)

    single = ((a, b) for a, b in found if uses[0, a] == uses[1, b] == 1)
    return {a: b for a, b in single if not (is_against_names(a, b) or is_against_numbers(a, b))}


def _open(doubted: Iterable[Series], paired: Collection[str]) -> list[Series]:
    return [series for series in doubted if any(name not in paired for name in series.members.values())]


def _members(doubts: Iterable[Sequence[Sequence[Series]]], side: int) -> set[str]:
    return {name for doubt in doubts for series in doubt[side] for name in series.members.values()}


def _question(left: Sequence[Series], right: Sequence[Series]) -> str:
    ours, theirs = (some(series.pattern() for series in side) for side in (left, right))
    if len(left) == len(right) == 1:
        if pairing.numbers_may_be_swapped(left[0], right[0]):
            return f"Which number in {ours} is which in the model's {theirs}? Their order may differ. Add a rename."
        return f"Is {ours} the model's {theirs}? Only their shapes say so. If it is, add a rename."
    return f"Which of {ours} is which of {theirs}? Add a rename for each."


def _fusions(left: Layers, right: Layers) -> Iterator[tuple[Rule, str]]:
    for is_split, found in ((True, fusions.find(left, right)), (False, fusions.find(right, left))):
        for whole, parts, sizes in found:
            base = whole if is_split else parts[0]
            one, several = f"{whole.pattern(base)}.weight", [f"{part.pattern(base)}.weight" for part in parts]
            question = (
                f"Is {one!r} {some(several)} end to end, as its rule says? Shapes cannot tell. "
                "If it goes by head or by group, use split_qkv or fuse_qkv with that order."
            )
            yield Split(one, several, sizes=sizes) if is_split else Fuse(several, one, sizes=sizes), question


def _layers(checkpoint: Checkpoint) -> dict[str, dict[str, Shape]]:
    """A layer whose tensors are all another's, by ties, needs no pair."""
    layers: dict[str, dict[str, Shape]] = {}
    for key in ordering.distinct_keys(checkpoint):
        name, _, leaf = key.rpartition(".")
        layers.setdefault(name or leaf, {})[leaf if name else ""] = checkpoint[key].shape
    return layers


def _leaf_renames(pairs: list[tuple[Series, Series]], ours: Layers, theirs: Layers) -> list[Rule]:
    """Legacy names only: the layout conversion knows how the two frameworks name their own layers' tensors."""
    found = {
        (old, new)
        for a, b in pairs
        for old in ours[a.example]
        for new in theirs[b.example]
        if old != new and leaf_word(old) == leaf_word(new)
    }
    return [Rename(f"*.{old}", f"*.{new}") for old, new in sorted(found) if {old, new} & {"gamma", "beta"}]


def _renames(pairs: list[tuple[Series, Series]], ours: Layers) -> tuple[dict[Series, Rule], list[Rule]]:
    """A rule for each series whose name changes, and any that must come after those."""
    order = {name: index for index, name in enumerate(ours)}
    moved = sorted(
        (pair for pair in pairs if pair[0].members != pair[1].members), key=lambda pair: order[pair[0].example]
    )
    # A new name that is also an old one would be caught by a later rule.
    stage = _STAGED if any(name in ours for _, b in moved for name in b.members.values()) else ""
    leaves = ["" if "" in ours[a.example] else ".{leaf}" for a, _ in moved]
    rules: dict[Series, Rule] = {
        a: Rename(a.pattern() + leaf, stage + b.pattern(a) + leaf) for (a, b), leaf in zip(moved, leaves)
    }
    return rules, [Rename(f"{stage}*", "*")] if stage else []
