"""A model's config as another library wants it. Each setting is carried over, or named in a note or an error."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xframe_ckpt.base import RuleError, some
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.companions import QUANTIZATION
from xframe_ckpt.rules import heads
from xframe_ckpt.rules.patterns import any_ending
from xframe_ckpt.rules.table import Table
from xframe_ckpt.transforms.roles.inference import infer_roles

_SECTION = "config"  # of the record: settings that the other library's config has no place for
_UNSET: tuple[object, ...] = (None, False, "default", {}, [])


def has_key(checkpoint: Checkpoint, text: str) -> bool:
    """Whether some key ends with the pattern. A leading "^" matches from the key's start, and "!" negates."""
    if text.startswith("!"):
        return not has_key(checkpoint, text[1:])
    regex = any_ending([text.removeprefix("^")])
    return any(map(regex.match if text.startswith("^") else regex.search, checkpoint))


def rope_settings(config: Mapping[str, Any]) -> tuple[float | None, dict[str, Any] | None]:
    """The base, and the scaling if there is any, as transformers spelled them before version 5."""
    stated = config.get("rope_scaling") or config.get("rope_parameters")
    scaling = (
        {name: value for name, value in stated.items() if name != "rope_theta"} if isinstance(stated, dict) else {}
    )
    kind, base = scaling.get("rope_type", scaling.get("type")), _at(config, "rope_parameters.rope_theta")
    return config.get("rope_theta", base), None if kind in _UNSET else {**scaling, "type": kind}


def configured(checkpoint: Checkpoint, wanted: Mapping[str, Any], recipe: str) -> Checkpoint:
    """`wanted` is one side's `config` table in a recipe. docs/extending.md has its fields."""
    if not checkpoint.config:
        return checkpoint
    sections = dict(checkpoint.sections)
    remembered = sections.pop(_SECTION, None)
    old = {**(remembered if isinstance(remembered, dict) else {}), **checkpoint.config}
    if wanted.get("old_rope"):
        pairs = zip(("rope_theta", "rope_scaling"), rope_settings(old))
        old |= {name: value for name, value in pairs if value or name in old}
    if kept := {name: old[name] for name in wanted.get("remember", ()) if old.get(name)}:
        sections[_SECTION] = kept
    cases = [case for case in wanted.get("when", ()) if _applies(case, old)]
    config = _settings(checkpoint, old, wanted)
    for case in cases:
        config = {name: value for name, value in config.items() if name not in case.get("drop", ())}
        layers = heads.number(old, ("num_hidden_layers",)) or 0
        config |= case.get("set", {}) | {name: [each] * layers for name, each in case.get("each_layer", {}).items()}
    odd = [name for name, value in wanted.get("needs", {}).items() if old.get(name, value) != value]
    odd += ["head_dim"] if heads.from_config(config).size != heads.from_config(old).size else []
    if odd:
        raise RuleError(
            f"The {recipe} recipe cannot express the {odd[0]} of {checkpoint.label}, {old.get(odd[0])!r}. The other "
            "library's model would compute other results."
        )
    places = list(wanted.get("warn", ()))
    if not wanted.get("keep", True):
        used = [place.partition(".")[0] for places in wanted["copy"].values() for place in places]
        used += [name for case in cases for name in case.get("ignore", ())]
        known = any_ending([*used, *config, *wanted.get("needs", ()), *wanted.get("ignore", ())])
        places += [name for name in old if not known.fullmatch(name)]
    lost = [place for place in dict.fromkeys(places) if _at(old, place) not in _UNSET and place != QUANTIZATION]
    note = (
        f"The recipe has no counterpart for the config's {some(lost, 20)}. If the model needs those settings, give "
        "them to the other library yourself."
    )
    checkpoint = replace(checkpoint, config=config, config_name=wanted.get("file", "config.json"), sections=sections)
    return checkpoint.noting(*[note] * bool(lost), *(case["note"] for case in cases if "note" in case))


def _applies(case: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    def holds(place: str, wanted: object) -> bool:
        found = _at(config, place)
        return found not in _UNSET if wanted is True else wanted in (found if isinstance(found, list) else [found])

    required, excluded = (case.get(name, {}).items() for name in ("if", "unless"))
    return all(holds(*pair) for pair in required) and not any(holds(*pair) for pair in excluded)


def _settings(checkpoint: Checkpoint, old: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    config = {name: value for name, value in old.items() if wanted.get("keep", True)}
    for name in wanted.get("drop", ()):
        config.pop(name, None)
    for name, places in wanted.get("copy", {}).items():
        if (value := next((found for place in places if (found := _at(old, place)) is not None), None)) is not None:
            config[name] = value
    for name, (key, dim) in wanted.get("measure", {}).items():
        table = Table(infer_roles(checkpoint))
        if entry := table.entries.get(key):
            config[name] = entry.shape[table.axis(entry, dim)]
    for key, settings in wanted.get("set_if", {}).items():
        config |= settings if has_key(checkpoint, key) else {}
    return config | dict(wanted.get("set", {}))


def _at(config: Any, place: str) -> Any:
    for name in place.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config
