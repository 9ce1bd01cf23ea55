"""Writing a source as one file a rank."""

from collections.abc import Mapping
from dataclasses import replace

from xframe_ckpt.api import destination, sources
from xframe_ckpt.api import processes as teams
from xframe_ckpt.api.destination import Destination, PathLike
from xframe_ckpt.api.sources import Source
from xframe_ckpt.api.write_job import Output
from xframe_ckpt.api.write_report import WriteReport
from xframe_ckpt.base.errors import LayoutError, OutputError, SourceError, check_choice
from xframe_ckpt.base.text import option, option_name
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.checkpoint.entry import LINEAR_ROLE
from xframe_ckpt.formats import folders, storing
from xframe_ckpt.rules.sequence import RuleSource
from xframe_ckpt.tensors.shards import whole_number
from xframe_ckpt.transforms.diffs import chain
from xframe_ckpt.transforms.parallel import rank_folders, ranks
from xframe_ckpt.transforms.parallel.plans import Plan, PlanSource
from xframe_ckpt.transforms.parallel.rank_folders import ACCESSORY_DIFF, NAMINGS
from xframe_ckpt.transforms.pipeline import Steps, with_floats_as
from xframe_ckpt.transforms.recipes import trtllm, trtllm_config
from xframe_ckpt.transforms.roles.unknown import Ways


def reshard(
    source: Source,
    folder: PathLike,
    tp_size: int,
    *,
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
    """Write `source`, whole or of any number of ranks, to `folder` as `tp_size` ranks.

    How each tensor is cut comes from `plan` (patterns to cuts, or a TOML file), the parallel layers of the model
    `like`, our record, or the source's family. `format` is "safetensors", "meta", "accessory" or "paddlenlp";
    by default, the source's. The other options are those of `convert` and `open`.
    """
    team = teams.for_source(source, distributed)
    steps = Steps(layout, roles, rules, guess, recipe, Ways(("layout", "roles", "guess", "select")))

    def planned() -> Output:
        out = Destination.of(folder, overwrite=overwrite, is_folder=True)
        stated = Plan.of(plan, None if like is None else sources.open_target(like))
        opened = storing.with_tie_labels(sources.open_planned(source, stated, replicas).select(select or ""))
        if rank_folders.is_share(opened):
            raise SourceError(f"{opened.label} is one rank's share, not a model. Give the folder of all the ranks.")
        size = whole_number(option_name("tp_size"), tp_size, 1)
        if recipe == trtllm.NAME:
            return _for_trtllm(chain.check_not_diff(opened), out, size, replace(steps, recipe=None), dtype, dry_run)
        return _for_ranks(opened, out, size, steps, stated, to, format, dtype, dry_run)

    return team.agree(planned).write(team)


def _for_ranks(
    opened: Checkpoint,
    out: Destination,
    tp_size: int,
    steps: Steps,
    stated: Plan,
    to: str | None,
    format: str | None,
    dtype: object,
    dry_run: bool,
) -> Output:
    if not opened.format.startswith(ACCESSORY_DIFF):
        chain.check_not_diff(opened)
    if to is not None:
        check_choice(option_name("to"), to, LINEAR_ROLE, LayoutError)
    format = _naming(opened, format, to, steps.recipe)
    if to is not None and NAMINGS[format].layout not in (None, to):
        raise LayoutError(f"{option('format', format)} is read by {NAMINGS[format].layout}, not by {to}.")
    whole = steps.run(opened, to or NAMINGS[format].layout)
    whole = ranks.prepared(with_floats_as(whole, dtype), stated, tp_size)
    if "tensor_parallel_degree" in whole.config or (whole.config and format == "paddlenlp"):
        whole = replace(whole, config={**whole.config, "tensor_parallel_degree": tp_size})
    shares = {rank: ranks.one_rank(whole, tp_size, rank) for rank in reversed(range(tp_size))}
    parts = {
        rank_folders.file_name(format, tp_size, rank): rank_folders.as_stored(share, format)
        for rank, share in shares.items()
    }
    if format == "paddlenlp" and tp_size == 1:  # an ordinary checkpoint
        parts = dict.fromkeys(parts, whole)
    summary = {"ranks": f"{tp_size}, named as {format} does", "layout": whole.layout or "unchanged"}
    return Output.of_parts(
        out, opened, shares[0], parts, destination.companions(whole), NAMINGS[format].file_format, dry_run, summary
    )


def _naming(source: Checkpoint, format: str | None, to: str | None, recipe: str | None) -> str:
    own = source.format.removesuffix(" ranks") if source.format.endswith(" ranks") else None
    if own == ACCESSORY_DIFF:
        if format not in (None, own):
            raise OutputError(
                f"{source.label} is a diff, and only its own file names say so. Leave out {option('format')}."
            )
        return own
    if format is not None:
        check_choice(option_name("format"), format, [name for name in NAMINGS if name != ACCESSORY_DIFF], OutputError)
        return format
    if own and recipe is None and to in (None, NAMINGS[own].layout or to):
        return own
    if recipe == "meta" and own not in ("meta", "accessory"):
        return "meta"
    return "paddlenlp" if to == "paddle" or (to is None and source.format.startswith("pdparams")) else "safetensors"


def _for_trtllm(
    source: Checkpoint, out: Destination, tp_size: int, steps: Steps, dtype: object, dry_run: bool
) -> Output:
    whole = with_floats_as(trtllm.converted(steps.run(trtllm.weights_of(source), "torch")), dtype)
    whole = ranks.prepared(whole, Plan(), tp_size)
    parts, configs = {}, {}
    for component, config in trtllm_config.configs(whole, tp_size).items():
        configs[f"{component}/config.json"] = folders.json_file(config)
        for rank in range(tp_size):
            parts[f"{component}/rank{rank}.safetensors"] = ranks.one_rank(whole.select(f"{component}/"), tp_size, rank)
    summary = {"ranks": f"{tp_size}, for TensorRT-LLM"}
    return Output.of_parts(
        out, source, ranks.one_rank(whole, tp_size, 0), parts, configs, "safetensors", dry_run, summary
    )
