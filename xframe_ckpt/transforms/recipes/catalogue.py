"""The recipes in data/. Each file is one architecture of one library; docs/extending.md has the fields."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from xframe_ckpt.base import Fix, RuleError, check_choice, some, toml_files, warn
from xframe_ckpt.checkpoint import KEEP, OUT_IN, Axes, Checkpoint, Kind, RoundTrip
from xframe_ckpt.checkpoint.axes import ROLES
from xframe_ckpt.rules.base import Rule
from xframe_ckpt.rules.patterns import any_ending
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.rules.toml_form import from_table
from xframe_ckpt.transforms.lazy_ops import is_all_zeros
from xframe_ckpt.transforms.recipes import by_layer, trtllm
from xframe_ckpt.transforms.recipes.configs import configured, has_key
from xframe_ckpt.transforms.roles.survey import needs_axes


@dataclass(frozen=True)
class Recipe:
    data: Mapping[str, Any]

    @property
    def name(self) -> str:
        return str(self.data["recipe"])

    @property
    def library(self) -> str:
        """Variants of a recipe share this, and any of them converts back from the library."""
        return str(self.data.get("variant_of", self.name))

    def fits(self, checkpoint: Checkpoint, side: str) -> bool:
        """Whether the checkpoint has the keys of that side, "ours" (Hugging Face's) or "theirs"."""
        model_type, known = checkpoint.config.get("model_type"), self.data[side].get("model_types")
        if known and (model_type is not None or self.data[side].get("needs_config")) and model_type not in known:
            return False
        if model_type is None and checkpoint.layout != self.data["layout"] and self._is_lookalike(checkpoint):
            return False
        return all(has_key(checkpoint, text) for text in self.data[side]["signature"])

    def _is_lookalike(self, checkpoint: Checkpoint) -> bool:
        return any(has_key(checkpoint, text) for text in self.data["ours"].get("lookalikes", ()))

    def forward(self, checkpoint: Checkpoint) -> Checkpoint:
        tidy = _run(self.data["ours"].get("tidy", ()), checkpoint)
        renamed = by_layer.to_theirs(self.data, self._rules().run(tidy))
        known = {}
        for key, entry in renamed.entries.items():
            if axes := self._axes(key, renamed):
                if entry.is_open and checkpoint.layout == "torch" and by_layer.lists_layers(self.data):
                    entry = entry.with_axes(KEEP if axes == KEEP else OUT_IN, Kind.RECIPE, self.name)
                # An embedding that serves as an output head is that Linear's weight, [out, in].
                own = OUT_IN if entry.axes == KEEP != axes else entry.axes
                known[key] = replace(entry, axes=own, round_trip=RoundTrip(axes, packed=entry.round_trip.packed))
        return self._configured(renamed.updated(known), "theirs")

    def backward(self, checkpoint: Checkpoint) -> Checkpoint:
        known = {
            key: entry.with_axes(axes, Kind.RECIPE, self.name)
            for key, entry in checkpoint.entries.items()
            if not entry.axes and (axes := self._axes(key, checkpoint))
        }
        if checkpoint.layout == self.data["layout"]:
            checkpoint = checkpoint.updated(known)
        tidy = _run(self.data["theirs"].get("tidy", ()), self._without_zeros(checkpoint))
        renamed = RuleList(self._rules().reversed_rules()).run(by_layer.to_ours(self.data, tidy))
        return self._configured(renamed, "ours")

    def _without_zeros(self, checkpoint: Checkpoint) -> Checkpoint:
        """Without the biases that only their library has, which do nothing until they are trained."""
        patterns = self.data["theirs"].get("zeros")
        keys = set(filter(any_ending(patterns).search, checkpoint)) if patterns else set()
        if trained := [key for key in sorted(keys) if not is_all_zeros(checkpoint[key])]:
            raise RuleError(
                f"transformers' {self.data['architecture']} has no counterpart for {some(trained, 3)} of "
                f"{checkpoint.label}. They are not all zeros, so the model would compute other results without them.",
                keys=trained,
            )
        if not keys:
            return checkpoint
        note = f"Left out {some(sorted(keys), 3)}, which are all zeros, because transformers' model does not have them."
        return checkpoint.only(key for key in checkpoint if key not in keys).noting(note)

    def _rules(self) -> RuleList:
        return RuleList([_rule(table) for table in self.data.get("rules", ())])

    def _axes(self, key: str, checkpoint: Checkpoint) -> Axes | None:
        """How their library stores that matrix."""
        roles = self._roles if needs_axes(key, checkpoint.entries[key]) else ()
        return next((axes for regex, axes in roles if regex.search(key)), None)

    @cached_property
    def _roles(self) -> list[tuple[re.Pattern[str], Axes]]:
        return [(any_ending(patterns), ROLES[role]) for role, patterns in self.data["theirs"].get("roles", {}).items()]

    def _configured(self, checkpoint: Checkpoint, side: str) -> Checkpoint:
        return configured(checkpoint, self.data[side].get("config", {}), self.name)


def _rule(table: Mapping[str, Any]) -> Rule:
    return from_table({"optional": True, **{name: value for name, value in table.items() if name != "when"}})


def _run(tables: Any, checkpoint: Checkpoint) -> Checkpoint:
    for table in tables:
        if all(has_key(checkpoint, text) for text in table.get("when", ())):
            checkpoint = RuleList(_rule(table)).run(checkpoint)
    return checkpoint


def _extended(base: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in more.items():
        if isinstance(value, dict):
            merged[name] = _extended(base.get(name, {}), value)
        else:
            merged[name] = [*base.get(name, ()), *value] if name in ("rules", "tidy") else value
    return merged


@cache
def shipped() -> list[Recipe]:
    files = {
        path.stem: toml_files.read_shipped(path) for path in sorted(Path(__file__).with_name("data").glob("*.toml"))
    }

    def whole(data: dict[str, Any]) -> dict[str, Any]:
        return _extended(whole(files[data["extends"]]), data) if "extends" in data else data

    return [Recipe(whole(data)) for data in files.values()]


def architectures() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for recipe in shipped():
        found.setdefault(recipe.name, []).append(recipe.data["architecture"])
    return found | {trtllm.NAME: list(trtllm.TYPES)}


def suggestions(checkpoint: Checkpoint) -> list[Fix]:
    """For keys that did not fit: the recipe for them, if they are a known library's and not Hugging Face's."""
    fixes: dict[str, Fix] = {}
    for recipe in shipped():
        if recipe.fits(checkpoint, "theirs") and not recipe.fits(checkpoint, "ours"):
            ours = recipe.data["ours"].get("library", "Hugging Face")
            advice = f"turn {recipe.name.removesuffix(f'-{ours}')}'s keys, which these look like, into {ours}'s"
            fixes.setdefault(ours, Fix(advice, {"recipe": recipe.name}))
    return list(fixes.values())


def misread_note(source: Checkpoint) -> list[str]:
    """For a folder that gets only a new layout, and that a recipe's library would open and read wrongly."""
    recipes = (recipe for recipe in shipped() if "note_if_unused" in recipe.data and "model_type" in source.config)
    return list(dict.fromkeys(recipe.data["note_if_unused"] for recipe in recipes if recipe.fits(source, "ours")))


def apply(name: str, checkpoint: Checkpoint, to: str | None) -> Checkpoint:
    """Runs toward the recipe's library, or back from it if the keys are that library's."""
    check_choice("recipe", name, architectures(), RuleError)
    if name == trtllm.NAME:
        raise RuleError(f"The {name} recipe writes one file for each rank.", Fix("write those files", call="reshard"))
    library = next(recipe.library for recipe in shipped() if recipe.name == name)
    for recipe in (recipe for recipe in shipped() if recipe.library == library):
        theirs = recipe.fits(checkpoint, "theirs")
        ours = recipe.name == name and recipe.fits(checkpoint, "ours")
        if theirs and (not ours or (to != recipe.data["layout"] and to is not None)):
            return recipe.backward(checkpoint)
        if ours and to in (None, recipe.data["layout"]):
            return recipe.forward(checkpoint)
        if ours:
            note = (
                f"The result has {name}'s keys in the {to} layout, but that library reads {recipe.data['layout']}'s "
                "layout."
            )
            return recipe.forward(checkpoint).noting(*warn([note]))
    model_type = checkpoint.config.get("model_type")
    if model_type is None and any(
        recipe.name == name and recipe.fits(replace(checkpoint, config={"model_type": each}), "ours")
        for recipe in shipped()
        for each in recipe.data["ours"].get("model_types", ())
    ):
        raise RuleError(
            f"The keys of {checkpoint.label} do not show which architecture it is, and the {name} recipe needs to "
            "know. Give a folder with its config.json, or the live model."
        )
    raise RuleError(
        f"The {name} recipe knows {', '.join(architectures()[name])}, and {checkpoint.label} is none of them"
        f"{f' (its config says {model_type!r})' if model_type else ''}. `xframe-ckpt match` can work out rules for it."
    )
