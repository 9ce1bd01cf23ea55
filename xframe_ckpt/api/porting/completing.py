"""Trying proposed rules as a load would, and accounting for all that they leave."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from xframe_ckpt.api.porting.pairing import common_prefix
from xframe_ckpt.api.rules import Rules
from xframe_ckpt.base import CheckpointError, Fix, MismatchError, folded, some
from xframe_ckpt.checkpoint import Change, Checkpoint, Format, Kind, parent
from xframe_ckpt.models.fitting import KeyMatch, match_keys
from xframe_ckpt.rules.base import Rule
from xframe_ckpt.rules.patterns import escape
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.rules.single import Drop, Transpose
from xframe_ckpt.transforms.locating.places import Location
from xframe_ckpt.transforms.pipeline import Options, transform
from xframe_ckpt.transforms.roles.unknown import guess_note
from xframe_ckpt.transforms.target import Target

BY_ORDER = Fix("pair the layers by their order", {"by_order": True})
_MOST_LISTED = 10


def patterns(keys: Iterable[str], others: Iterable[str]) -> list[str]:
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


def _listed(keys: Sequence[str], others: Iterable[str]) -> str:
    """The keys themselves, less their layer numbers, unless they are too many to read."""
    names = list(dict.fromkeys(map(folded, keys)))
    return some(names if len(names) <= _MOST_LISTED else patterns(keys, others), _MOST_LISTED)


def completed(
    source: Checkpoint, target: Checkpoint, rules: list[Rule], questions: list[str], in_question: Collection[str] = ()
) -> Rules:
    """Try the rules as a load would, and account for all that is left. `questions` cover the layers `in_question`."""
    try:
        fit, renamed = _try_rules(source, target, rules)
    except CheckpointError as error:
        return Rules(rules, questions=[*questions, f"These rules do not run yet: {error}"])
    if not (fit.values or fit.mismatched or questions):
        raise MismatchError(
            f"No tensor of {source.label} has a counterpart in {target.label}. Are they the same model?", BY_ORDER
        )
    reversed_shapes = [
        key for key in fit.mismatched if key in renamed and fit.source[key].shape[::-1] == target[key].shape
    ]
    for key in reversed_shapes:  # stored the other way round from what the layouts say
        if Change.TRANSPOSED in fit.source.entries[key].changes:
            questions.append(f"{key!r} fits only untransposed. Give its role with roles= or --role.")
    wanted = [key for key in reversed_shapes if Change.TRANSPOSED not in fit.source.entries[key].changes]
    rules += [Transpose(text) for text in dict.fromkeys(map(folded, map(escape, wanted)))]
    if wanted and any(target.entries[key].is_linear and len(set(target[key].shape)) > 1 for key in fit.values):
        questions.append(
            f"{some(wanted, 3)} fit only transposed, unlike the other linear weights. Are they paired correctly?"
        )
    if wanted and (squares := _squares(fit.values, target)):
        questions.append(f"Some weights needed transposing. Do the square ones too: {some(squares)}?")
    if guessed := [key for key, entry in fit.source.entries.items() if entry.known_by(Kind.GUESS)]:
        questions.append(f"{guess_note(guessed)} Are they right?")
    mismatched = {folded(key): why for key, why in fit.mismatched.items() if key not in reversed_shapes}
    questions += [f"How does {text!r} fit? It has {why}." for text, why in mismatched.items()]
    missing = [key for key in fit.missing if key not in reversed_shapes]
    unasked, left_over = (
        [key for key in keys if key not in fit.mismatched and {key, parent(key)[:-1]}.isdisjoint(in_question)]
        for keys in (missing, fit.unexpected)
    )
    if unasked:
        if source.origin.format is Format.PADDLE_INFERENCE and not any(key in source for key in fit.unexpected):
            absent = some(patterns(unasked, fit.values), _MOST_LISTED)
            questions.append(f"The export has nothing for {absent}. They were folded into others or pruned at export.")
        else:
            absent, spare = _listed(unasked, fit.values), _listed(left_over, fit.values)
            questions.append(f"Where do {absent} come from? Left over in the source: {spare or 'nothing'}.")
    layers = {parent(key) for key in fit.values}
    if extra_biases := [key for key in fit.unexpected if key.endswith(".bias") and parent(key) in layers]:
        questions.append(f"The model has no place for {some(extra_biases, 3)}. Was a BatchNorm folded into that layer?")
    if not missing:
        unused = [key for key in fit.unexpected if key in renamed and key not in extra_biases]
        rules += map(Drop, patterns(unused, renamed.keys() - set(unused)))
        if inner := _within_the_model(unused, renamed):
            questions.append(
                f"The model has no place for {some(patterns(inner, fit.values))}. Is it right to drop them?"
            )
    return Rules(rules, questions=questions)


def _within_the_model(unused: Sequence[str], renamed: Checkpoint) -> list[str]:
    """The unused keys whose loss changes the results: norms, and parts of used blocks. A head may simply go."""
    old = {key: (entry.sources or (key,))[0] for key, entry in renamed.entries.items()}
    used = [old[key] for key in renamed.keys() - set(unused)]
    start = len(common_prefix(used))
    blocks = {key[: key.find(".", start) + 1] for key in used}
    heads = {key.partition(".")[0] for key in unused if renamed[key].ndim > 1}
    floats = (key for key in unused if "float" in renamed[key].dtype)
    return [key for key in floats if key[: key.find(".", start) + 1] in blocks or key.partition(".")[0] not in heads]


def _squares(values: Mapping[str, object], target: Checkpoint) -> list[str]:
    return list(
        dict.fromkeys(folded(key) for key in values if target[key].ndim == 2 and len(set(target[key].shape)) == 1)
    )
