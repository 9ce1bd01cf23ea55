"""Working out the rules from one model's names to another's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.porting import fusions, pairing
from xframe_ckpt.api.porting.pairing import Layers, Series
from xframe_ckpt.api.porting.vocabulary import leaf_word
from xframe_ckpt.api.rules import Rules
from xframe_ckpt.api.sources import Source, open_source, open_target
from xframe_ckpt.base import CheckpointError, MismatchError, SourceError, folded, some
from xframe_ckpt.base.storage import files_read
from xframe_ckpt.checkpoint import Change, Checkpoint, Kind
from xframe_ckpt.models.fitting import KeyMatch, match_keys
from xframe_ckpt.rules.base import Rule
from xframe_ckpt.rules.fusing import Fuse, Split
from xframe_ckpt.rules.patterns import escape
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.rules.single import Drop, Rename, Transpose
from xframe_ckpt.tensors import Shape
from xframe_ckpt.transforms.diffs.chain import model_part
from xframe_ckpt.transforms.layouts.builtin_layers import COUNTER
from xframe_ckpt.transforms.locating.places import Location
from xframe_ckpt.transforms.pipeline import Options, transform
from xframe_ckpt.transforms.roles.unknown import guess_note
from xframe_ckpt.transforms.target import Target

_STAGED = "staged:"


@public
def match(source: Source, model: Source) -> Rules:
    """The rules that make `source` load into `model`, from names, roles, shapes and structure.

    What cannot be settled is in the result's `questions`, and such rules do not load until those are answered.
    """
    opened, target = model_part(open_source(source)), open_target(model)
    if target is None:
        raise SourceError("match needs a model, or a checkpoint of one, to match the source with.")
    rules = _completed(opened, target, *_propose(opened, target))
    rules.files = set(files_read())
    return rules


def _propose(opened: Checkpoint, target: Checkpoint) -> tuple[list[Rule], list[str]]:
    """Rules for the layers that can be paired, and questions about those that cannot."""
    ours, theirs = _layers(opened), _layers(target)
    pairs, doubts = pairing.pair(ours, theirs)
    questions = [
        f"Which of {some(s.pattern() for s in left)} is which of {some(s.pattern() for s in right)}? "
        "Add a rename for each."
        for left, right in doubts
    ]
    rules = [*_leaf_renames(pairs, ours, theirs), *_renames(pairs, ours)]
    left, right = (
        _without(layers, [s for group in (*(([a], [b]) for a, b in pairs), *doubts) for s in group[side]])
        for side, layers in enumerate((ours, theirs))
    )
    for is_split, found in ((True, fusions.find(left, right)), (False, fusions.find(right, left))):
        for whole, parts, sizes in found:
            base = whole if is_split else parts[0]
            one, several = f"{whole.pattern(base)}.weight", [f"{part.pattern(base)}.weight" for part in parts]
            rules.append(Split(one, several, sizes=sizes) if is_split else Fuse(several, one, sizes=sizes))
            questions.append(
                f"Is {one!r} {some(several)} end to end, as its rule says? Shapes cannot tell. "
                "If it goes by head or by group, use split_qkv or fuse_qkv with that order."
            )
    return rules, questions


def _layers(checkpoint: Checkpoint) -> dict[str, dict[str, Shape]]:
    """A layer whose tensors are all another's, by ties, needs no pair."""
    layers: dict[str, dict[str, Shape]] = {}
    owners: dict[object, str] = {}
    for key, tensor in checkpoint.items():
        name, _, leaf = key.rpartition(".")
        if leaf != COUNTER and owners.setdefault(tensor, key) == key:
            layers.setdefault(name or leaf, {})[leaf if name else ""] = tensor.shape
    return layers


def _without(layers: Layers, used: Iterable[Series]) -> Layers:
    names = {name for series in used for name in series.members.values()}
    return {name: shapes for name, shapes in layers.items() if name not in names}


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


def _renames(pairs: list[tuple[Series, Series]], ours: Layers) -> list[Rule]:
    order = {name: index for index, name in enumerate(ours)}
    moved = sorted(
        (pair for pair in pairs if pair[0].members != pair[1].members), key=lambda pair: order[pair[0].example]
    )
    # A new name that is also an old one would be caught by a later rule.
    stage = _STAGED if any(name in ours for _, b in moved for name in b.members.values()) else ""
    leaves = ["" if "" in ours[a.example] else ".{leaf}" for a, _ in moved]
    rules: list[Rule] = [Rename(a.pattern() + leaf, stage + b.pattern(a) + leaf) for (a, b), leaf in zip(moved, leaves)]
    return [*rules, Rename(f"{stage}*", "*")] if stage else rules


def _patterns(keys: Iterable[str], others: Iterable[str]) -> list[str]:
    """Few patterns that match `keys` and none of `others`."""
    others = list(others)
    kept = {key[: at + 1] for key in others for at in range(len(key)) if key[at] == "."}
    kept_folded = set(map(folded, others))
    found: dict[str, None] = {}
    for key in keys:
        prefix = next((key[: at + 1] for at in range(len(key)) if key[at] == "." and key[: at + 1] not in kept), None)
        general = folded(key) not in kept_folded
        if prefix and (folded(prefix) == prefix or not general):
            found[escape(prefix) + "*"] = None
        else:
            found[folded(escape(key)) if general else escape(key)] = None
    return list(found)


def _try_rules(source: Checkpoint, model: Checkpoint, rules: list[Rule]) -> tuple[KeyMatch, Checkpoint]:
    """How the source would load, and the source as it is before its layout changes."""
    target, options = Target(model.layout, model, is_live=True), Options(rules=RuleList(rules), guess=True)
    renamed = transform(source, Location(), target, replace(options, layout="same"))
    return match_keys(transform(source, Location(), target, options), model), renamed


def _completed(source: Checkpoint, target: Checkpoint, rules: list[Rule], questions: list[str]) -> Rules:
    """Try the rules as a load would, and account for all that is left."""
    try:
        fit, renamed = _try_rules(source, target, rules)
    except CheckpointError as error:
        return Rules(rules, questions=[*questions, f"These rules do not run yet: {error}"])
    if not (fit.values or fit.mismatched or questions):
        raise MismatchError(
            f"No tensor of {source.label} has a counterpart in {target.label}. Are they the same model?"
        )
    turned = [key for key in fit.mismatched if key in renamed and fit.source[key].shape[::-1] == target[key].shape]
    for key in turned:  # stored the other way round from what the layouts say
        if Change.TRANSPOSED in fit.source.entries[key].changes:
            questions.append(f"{key!r} fits only untransposed. Give its role with roles= or --role.")
    wanted = [key for key in turned if Change.TRANSPOSED not in fit.source.entries[key].changes]
    rules += [Transpose(text) for text in dict.fromkeys(map(folded, map(escape, wanted)))]
    if wanted and any(target.entries[key].is_linear and len(set(target[key].shape)) > 1 for key in fit.values):
        questions.append(
            f"{some(wanted, 3)} fit only transposed, unlike the other linear weights. Are they paired rightly?"
        )
    if wanted and (squares := _squares(fit.values, target)):
        questions.append(f"Some weights needed transposing. Do the square ones too: {some(squares)}?")
    if guessed := [key for key, entry in fit.source.entries.items() if entry.known_by(Kind.GUESS)]:
        questions.append(f"{guess_note(guessed)} Are they right?")
    misfits = {folded(key): why for key, why in fit.mismatched.items() if key not in turned}
    questions += [f"How does {text!r} fit? It has {why}." for text, why in misfits.items()]
    missing = [key for key in fit.missing if key not in turned]
    if missing and not questions:
        absent, spare = (some(_patterns(keys, fit.values), 10) for keys in (missing, fit.unexpected))
        questions.append(f"Where do {absent} come from? Left over: {spare or 'nothing'}.")
    if not missing:
        unused = [key for key in fit.unexpected if key in renamed]
        rules += map(Drop, _patterns(unused, renamed.keys() - set(unused)))
    return Rules(rules, questions=questions)


def _squares(values: Mapping[str, object], target: Checkpoint) -> list[str]:
    return list(
        dict.fromkeys(folded(key) for key in values if target[key].ndim == 2 and len(set(target[key].shape)) == 1)
    )
