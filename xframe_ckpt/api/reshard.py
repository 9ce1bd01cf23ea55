"""Writing a source as one file for each rank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from xframe_ckpt.api import destination
from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.destination import Destination, PathLike
from xframe_ckpt.api.processes import process_group_for
from xframe_ckpt.api.sources import Source, open_source, open_target
from xframe_ckpt.api.write_job import WriteJob, write_with
from xframe_ckpt.api.write_report import WriteReport
from xframe_ckpt.base import LayoutError, MismatchError, OutputError, SourceError, check_choice
from xframe_ckpt.checkpoint import LINEAR_AXES, Checkpoint, Format
from xframe_ckpt.formats import folder_plans, storing
from xframe_ckpt.rules.sequence import RuleList, RuleSource
from xframe_ckpt.tensors.shards import whole_number
from xframe_ckpt.transforms.diffs import chain
from xframe_ckpt.transforms.locating.places import Location
from xframe_ckpt.transforms.parallel import blocks, rank_folders, ranks
from xframe_ckpt.transforms.parallel.plans import PlanSource, ShardingPlan
from xframe_ckpt.transforms.parallel.rank_folders import ACCESSORY_DIFF, NAMINGS
from xframe_ckpt.transforms.pipeline import Options, transform
from xframe_ckpt.transforms.quantization.encoding import encoded, encoded_alike
from xframe_ckpt.transforms.recipes import trtllm
from xframe_ckpt.transforms.target import Target


class Ranks(NamedTuple):
    tp: int
    ep: int

    def shares(self, whole: Checkpoint) -> list[Checkpoint]:
        return encoded_alike([ranks.one_rank(whole, self.tp, rank, self.ep) for rank in range(self.tp)])

    def __str__(self) -> str:
        return f"{self.tp}, with the experts in {self.ep} groups" if self.ep > 1 else str(self.tp)


@public
def reshard(
    source: Source,
    folder: PathLike,
    tp_size: int,
    *,
    ep_size: int = 1,
    plan: PlanSource = None,
    like: Source = None,
    overwrite: bool = False,
    to: str | None = None,
    layout: str | None = None,
    roles: Mapping[str, str] | None = None,
    rules: RuleSource = (),
    recipe: str | None = None,
    select: str | None = None,
    dtype: object = None,
    format: str | None = None,
    replicas: str = "error",
    guess: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
) -> WriteReport:
    """Write a checkpoint as one file for each tensor-parallel rank.

    The source may be whole, or a folder of any number of ranks. How each tensor is cut comes from the first of these
    that says: `plan`, the parallel layers of `like`, the source's xframe metadata, and its architecture. A tensor that
    none of them mentions is copied whole to every rank.

    Args:
        source: A file, a folder, a URL, `"hf://owner/name"`, a `Checkpoint`, a dict of tensors, a model, or a list of a
            base and its diffs.
        folder: The folder or URL to write.
        tp_size: The number of ranks to write.
        ep_size: For a mixture of experts, the number of groups to divide each layer's experts into. It must divide
            `tp_size`. Rank `r` holds group `r % ep_size`, and ranks with the same group cut its matrices between them.
        plan: How tensors are cut: a dict from key pattern to a cut such as `"column"`, `"row"` or `"replicated"`, or
            the path of a TOML file.
        like: A model whose tensor-parallel layers show how each tensor is cut.
        overwrite: If True, replace an existing output. In a folder, this also deletes an older checkpoint of another
            format.
        to: The layout to write, `"torch"` or `"paddle"`. By default it is the one that `format` requires, or else the
            source's.
        layout: The layout that the source is in, `"torch"` or `"paddle"`, if it does not say so itself. `"same"` turns
            the layout conversion off.
        roles: How the source stores its matrices, as a dict from key pattern to `"linear_out_in"`, `"linear_in_out"` or
            `"keep"` (also spelled `"no_transpose"`).
        rules: Rules to run on the source: a rule, a list of rules, a `Rules` or the path of a rule file.
        recipe: The name of a shipped set of rules to or from another library's keys, such as `"paddlenlp"`.
            `xframe-ckpt recipes` lists them. `"trtllm"` writes a checkpoint for TensorRT-LLM, with cuts of its own.
        select: Take only the keys under this prefix, such as `"state_dict"` or `"encoder."`, and remove the prefix.
        dtype: Cast floating-point tensors to this dtype: a name such as `"bfloat16"`, or a numpy, torch or Paddle
            dtype. Quantized weights are dequantized.
        format: The files to write: `"safetensors"` (`rank0.safetensors`), `"meta"` (`consolidated.00.pth`),
            `"accessory"` (`consolidated.00-of-02.model.pth`) or `"paddlenlp"` (`model_state.tp00.pdparams`). By default
            a folder of ranks keeps its format. Any other source gets `"paddlenlp"` for Paddle, `"meta"` with the recipe
            of that name, and otherwise `"safetensors"`.
        replicas: What to do if the ranks of the source hold different copies of a replicated tensor: `"error"`, take
            the `"first"`, or take their `"mean"`.
        guess: If True, a matrix whose role is unknown gets the proposed role instead of raising `LayoutError`.
        dry_run: If True, plan the job and return its report, but write nothing.
        distributed: If True, share the work among the processes that `torchrun` or `paddle.distributed.launch` started.
            All of them must make the call.

    Returns:
        A `WriteReport`.

    Raises:
        MismatchError: Nothing says how to cut the model, or its sizes or heads do not divide among the ranks.
        OutputError: The output exists, is one of the inputs, or cannot be written.

    Example:
        xc.reshard("examples/tiny-llama", "four-ranks", 4)
        xc.reshard("four-ranks", "two-ranks", 2, to="paddle")
        xc.convert("two-ranks", "whole.safetensors")  # a folder of ranks is an ordinary source
    """

    def make_plan() -> WriteJob:
        out = Destination.of(folder, overwrite=overwrite, is_folder=True)
        size = Ranks(whole_number("tp_size", tp_size, 1), whole_number("ep_size", ep_size, 1))
        options = Options(layout, roles, RuleList(rules), recipe, None, guess, dtype)
        cuts = ShardingPlan.of(plan, open_target(like))
        opened = storing.with_tie_labels(open_source(source, cuts, replicas).select(select or ""))
        if rank_folders.is_share(opened):
            raise SourceError(f"{opened.label} is one rank's share, not a model. Give the folder of all the ranks.")
        if opened.origin.ranks != ACCESSORY_DIFF or recipe == trtllm.NAME:
            chain.check_not_diff(opened)
        if recipe == trtllm.NAME:
            _check_trtllm_options(opened, cuts, to, format)
            return _for_trtllm(opened, out, size, options, dry_run)
        naming = _naming(opened, format, to, recipe)
        whole = transform(opened, Location(), Target(to or NAMINGS[naming].layout), options)
        return _for_ranks(opened, _with_cuts(whole, cuts, size.tp), out, size, naming, dry_run)

    return write_with(process_group_for(source, distributed), make_plan)


def _with_cuts(whole: Checkpoint, plan: ShardingPlan, tp_size: int) -> Checkpoint:
    whole = ranks.with_checked_cuts(whole, plan, tp_size)
    return whole if tp_size == 1 or plan.has_parallel_layers else blocks.checked(whole, plan, tp_size)


def _shown(shares: Sequence[Checkpoint]) -> Checkpoint:
    """For the report: each tensor as the first rank that holds it has it."""
    return shares[0].updated({k: e for share in shares[:0:-1] for k, e in share.entries.items() if k not in shares[0]})


def _for_ranks(
    opened: Checkpoint, whole: Checkpoint, out: Destination, size: Ranks, format: str, dry_run: bool
) -> WriteJob:
    whole = ranks.with_padding_noted(rank_folders.for_format(whole, format, size.tp), size.tp)
    shares = size.shares(whole)
    parts = {
        rank_folders.file_name(format, size.tp, rank): rank_folders.as_stored(shares[rank], format)
        for rank in reversed(range(size.tp))
    }
    if format == "paddlenlp" and size.tp == 1:  # an ordinary checkpoint
        parts = dict.fromkeys(parts, encoded(whole))
    summary = {"ranks": f"{size}, in the {format} format", "layout": whole.layout or "unchanged"}
    return WriteJob.of_parts(
        out,
        opened,
        _shown(shares),
        parts,
        destination.companions(shares[0]),
        NAMINGS[format].file_format,
        dry_run,
        summary,
    )


def _naming(source: Checkpoint, format: str | None, to: str | None, recipe: str | None) -> str:
    """The format of the rank files: the one that was asked for, or else the one that suits the source."""
    own = source.origin.ranks
    if to is not None:
        check_choice("to", to, LINEAR_AXES, LayoutError)
    if own == ACCESSORY_DIFF and format not in (None, own):
        raise OutputError(f"{source.label} is a diff, and only its own file names say so. Leave out the format.")
    if own != ACCESSORY_DIFF and format is not None:
        check_choice("format", format, [name for name in NAMINGS if name != ACCESSORY_DIFF], OutputError)
    for_recipe = "meta" if recipe == "meta" and own not in ("meta", "accessory") else None
    if name := own if own == ACCESSORY_DIFF else format or for_recipe:
        if to is not None and NAMINGS[name].layout not in (None, to):
            raise LayoutError(f"The format {name!r} is read by {NAMINGS[name].layout}, not by {to}.")
        return name
    if own and recipe is None and to in (None, NAMINGS[own].layout or to):
        return own
    is_paddles = source.origin.format is Format.PDPARAMS and not own
    return "paddlenlp" if to == "paddle" or (to is None and is_paddles) else "safetensors"


def _check_trtllm_options(source: Checkpoint, plan: ShardingPlan, to: str | None, format: str | None) -> None:
    """TensorRT-LLM reads one layout, format and set of cuts. A plan can only say how a source's ranks were cut."""
    if to not in (None, "torch"):
        raise LayoutError(f"TensorRT-LLM reads the torch layout, not {to!r}. Leave out the layout to write.")
    if format not in (None, "safetensors"):
        raise OutputError(f"TensorRT-LLM reads safetensors, not {format!r}. Leave out the format.")
    if (plan.cuts or plan.has_parallel_layers) and not source.origin.ranks:
        raise MismatchError("TensorRT-LLM has cuts of its own. Leave out the plan, and any model given as 'like'.")


def _for_trtllm(source: Checkpoint, out: Destination, size: Ranks, options: Options, dry_run: bool) -> WriteJob:
    recipe = trtllm.recipe_for(source)
    weights = transform(recipe.weights, Location(), Target("torch"), replace(options, recipe=None, dtype=None))
    whole = ranks.with_padding_noted(recipe.converted(weights, options.dtype), size.tp)
    shares = size.shares(ranks.with_checked_cuts(whole, ShardingPlan(), size.tp))
    parts, configs = dict[str, Checkpoint](), {}
    for prefix, config in recipe.configs(whole, *size).items():
        configs[f"{prefix}config.json"] = folder_plans.json_file(config)
        parts |= {f"{prefix}rank{rank}.safetensors": share.select(prefix) for rank, share in enumerate(shares)}
    summary = {"ranks": f"{size}, for TensorRT-LLM"}
    return WriteJob.of_parts(out, source, _shown(shares), parts, configs, "safetensors", dry_run, summary)
