"""From a source to tensors that are ready for their target. Every job runs the same `STAGES`, in the same order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from xframe_ckpt.base import DiffError, LayoutError, RuleError, check_choice
from xframe_ckpt.checkpoint import EXTRA_STATE, LINEAR_AXES, Checkpoint, tree, unwrapped
from xframe_ckpt.checkpoint.axes import ROLES
from xframe_ckpt.checkpoint.companions import check_scales_kept, mark_quantized
from xframe_ckpt.checkpoint.keys import container
from xframe_ckpt.rules import wrappers
from xframe_ckpt.rules.patterns import check_all_match
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.rules.single import Cast, Drop, Rename
from xframe_ckpt.transforms import library_keys
from xframe_ckpt.transforms.casting import cast_floats, check_dtypes_known, with_config_following, with_known_dtypes
from xframe_ckpt.transforms.layouts.conversion import convert_layout
from xframe_ckpt.transforms.locating.models import Wanted, locate
from xframe_ckpt.transforms.locating.places import Location
from xframe_ckpt.transforms.parallel import ranks
from xframe_ckpt.transforms.parallel.plans import ShardingPlan
from xframe_ckpt.transforms.quantization import decoding, encoding
from xframe_ckpt.transforms.recipes import catalogue
from xframe_ckpt.transforms.roles.inference import infer_roles, with_stated_layout, with_stated_roles
from xframe_ckpt.transforms.target import Target

_KEEP_AXES = Rename | Drop | Cast  # the rules that mean the same in either layout


@dataclass(frozen=True)
class Options:
    """What the user asked for. The public calls explain each."""

    layout: str | None = None
    roles: Mapping[str, str] | None = None
    rules: RuleList = field(default_factory=RuleList)
    recipe: str | None = None
    select: str | None = None
    guess: bool = False
    dtype: object = None
    rank: tuple[ShardingPlan, int, int] | None = None  # to take one rank's share: the plan, tp_size and tp_rank

    def __post_init__(self) -> None:
        if self.layout is not None:
            check_choice("layout", self.layout, (*LINEAR_AXES, "same"), LayoutError)
        if not isinstance(self.roles, Mapping | None) or not all(isinstance(text, str) for text in self.roles or ()):
            raise LayoutError(f"roles must map key patterns to one of {', '.join(ROLES)}.")
        for text, role in (self.roles or {}).items():
            check_choice(f"The role of {text!r}", role, ROLES, LayoutError)

    def wanted(self, model: Checkpoint | None, name: str = "") -> Wanted:
        """What to look for in the source. A recipe's keys are not known until it has run."""
        if self.recipe is not None:
            return Wanted(name=name, select=self.select)
        return Wanted.like(model, name=name, rules=self.rules, select=self.select)


class Job(NamedTuple):
    source: Checkpoint
    location: Location
    target: Target
    options: Options


def transform(source: Checkpoint, location: Location, target: Target, options: Options) -> Checkpoint:
    """The part of `source` at `location`, with the target's keys, layout and dtype. The tensors are still lazy.

    For a file, weights that are to stay quantized are left decoded, so that the caller can cut them first.
    """
    # After the other framework's diff, a base is in that diff's layout, but the user still speaks of the base's.
    if (base := source.converted_from) and base == (target.layout if options.layout == "same" else options.layout):
        options = replace(options, layout=None)
    job, checkpoint = Job(source, location, target, options), source.select(location.scope)
    if base and options.layout != source.layout and not all(isinstance(rule, _KEEP_AXES) for rule in options.rules):
        checkpoint = _for_rules_on_axes(checkpoint, base, target)
    for stage in STAGES:
        checkpoint = stage(checkpoint, job)
    return checkpoint


def _for_rules_on_axes(checkpoint: Checkpoint, base: str, target: Target) -> Checkpoint:
    """The tensors go back to the base's layout before the rules, unless the target has the diff's."""
    if target.layout == base:
        return convert_layout(checkpoint, Target(base))
    return checkpoint.noting(
        f"The rules ran on tensors in the diff's {checkpoint.layout} layout, and not in the base's {base} layout."
    )


def with_location_noted(source: Checkpoint, location: Location, options: Options) -> Checkpoint:
    """With a note of where the weights were found, for a report that has no field for that."""
    was_searched = options.select is None and (location.prefix or location.model_prefix)
    return source.noting(*[f"Found the weights {location}."] * bool(was_searched), *location.notes)


def adapter_after_rules(adapter: Checkpoint, options: Options) -> Checkpoint:
    """A LoRA adapter says how it is stored, so rules for its keys are the only option that applies."""
    if given := [name for name in ("roles", "recipe", "select", "rank") if getattr(options, name)]:
        option = "tp_size" if given[0] == "rank" else given[0]
        raise DiffError(
            f"{adapter.label} is a LoRA adapter, to which {option} does not apply. Leave out that option, or merge "
            "the adapter into its base model first."
        )
    if options.layout not in (None, "same", adapter.layout):
        raise LayoutError(
            f"{adapter.label} is a LoRA adapter in the {adapter.layout} layout. Leave out the layout option."
        )
    return options.rules.run(adapter) if options.rules else adapter


def _decode(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    return decoding.decoded_for(checkpoint, job.options.rules)


def _decode_after_rules(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    if job.options.rules and not checkpoint.is_decoded:
        checkpoint = decoding.decoded(mark_quantized(checkpoint))
    if not job.target.quantized:  # a quantized model's own shapes will show any damage
        decoding.check_sound(checkpoint)
    return checkpoint


def _quantize_like_model(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """A weight stays quantized where the model holds it quantized, and is dequantized where the model holds floats."""
    if not (job.target.is_live and checkpoint.is_decoded):
        return checkpoint
    quantized = job.target.quantized
    floats = {key for key in checkpoint if not quantized or (job.target.has(key) and key not in quantized)}
    return decoding.dequantized(encoding.encoded(checkpoint, checkpoint.keys() - floats), floats)


def _describe(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Add what the user has said about the source, and what follows from that."""
    roles, scope = job.options.roles or {}, job.location.scope
    if job.options.layout != "same" or job.target.model is not None:  # a plain copy must leave unknown roles unknown
        checkpoint = with_stated_layout(checkpoint, job.options.layout, has_roles=bool(roles))
    checkpoint = with_stated_roles(checkpoint, roles, ("", scope[len(container(scope)) :], scope))
    return with_known_dtypes(infer_roles(checkpoint, job.target.model), job.options.layout)


def _apply_recipe(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    return (
        checkpoint if job.options.recipe is None else catalogue.apply(job.options.recipe, checkpoint, job.target.layout)
    )


def _apply_rules(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    rules = job.options.rules
    result = rules.run(checkpoint, job.target.entries) if rules or rules.questions else checkpoint
    if checkpoint and not result:
        raise RuleError(f"The rules drop every tensor of {checkpoint.label}. Narrow their patterns.")
    check_scales_kept(checkpoint, result)
    return with_config_following(checkpoint, result) if rules and result.config else result


def _take_model_keys(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Change the keys' prefix and wrappers to the model's, and leave out the checkpoint's other parts."""
    location, model = job.location, job.target.model
    if model is None:
        return checkpoint
    if job.options.recipe is not None and job.options.select is None:
        found = locate(checkpoint, Wanted.like(model))
        location = Location(location.scope, found.prefix, found.model_prefix)
    checkpoint = checkpoint.select(location.rest)
    own = [key for key in checkpoint if "/" not in key or key in model or f"{EXTRA_STATE}/" in key] or checkpoint
    # As in from_pretrained, a head that is saved beside a bare model's keys takes no prefix.
    heads = {key for key in own if "" in model.libraries and key in model and location.model_prefix + key not in model}
    entries = {key if key in heads else location.model_prefix + key: checkpoint.entries[key] for key in own}
    versions = {
        unwrapped(location.model_prefix + prefix[len(location.prefix) :]): version
        for prefix, version in tree.module_versions(job.source.skeleton).items()
        if prefix.startswith(location.prefix)
    }
    return wrappers.wrapped_like(checkpoint.with_entries(entries, module_versions=versions), model)


def _follow_library(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    model = job.target.model
    return checkpoint if model is None else library_keys.as_loaded(checkpoint, model, guess=job.options.guess)


def _describe_new_keys(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """`roles` may name the keys as they are now, and the model's shapes can be compared with them."""
    roles, scope = job.options.roles or {}, job.location.scope
    starts = {"", container(scope), scope}
    old = (key[len(start) :] for key in (job.source if roles else ()) for start in starts if key.startswith(scope))
    check_all_match("The role pattern", roles, [*old, *checkpoint], LayoutError)
    if not job.options.rules and list(checkpoint) == list(job.source):
        return checkpoint
    return with_known_dtypes(infer_roles(with_stated_roles(checkpoint, roles), job.target.model), job.options.layout)


def _take_rank(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Before the layout changes, because that compares shapes with the model's, which are one rank's."""
    return checkpoint if job.options.rank is None else ranks.for_model(checkpoint, *job.options.rank)


def _convert_layout(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    if job.options.layout == "same" or (job.target.model is None and job.target.layout in (None, checkpoint.layout)):
        return checkpoint
    check_dtypes_known(checkpoint)
    return convert_layout(checkpoint, job.target, guess=job.options.guess)


def _cast(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    return checkpoint if job.options.dtype is None else cast_floats(checkpoint, job.options.dtype)


STAGES = (
    _decode,
    _describe,
    _apply_recipe,
    _apply_rules,
    _decode_after_rules,
    _take_model_keys,
    _follow_library,
    _describe_new_keys,
    _take_rank,
    _quantize_like_model,
    _convert_layout,
    _cast,
)
