"""The commands. Their options have the names of the library's arguments."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import xframe_ckpt as xc
from xframe_ckpt.cli import options as o
from xframe_ckpt.cli.reports import MatchReport, RecipeList
from xframe_ckpt.cli.running import run
from xframe_ckpt.jobs import inspection
from xframe_ckpt.output.staging import check_free

app = typer.Typer(
    help="Inspect, convert, diff, reshard and port PyTorch and Paddle checkpoints.",
    epilog="Exit status: 0 done, 1 a difference or fault found, 2 a refusal.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(xc.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def inspect(
    source: o.Source,
    select: o.Select = None,
    every_key: Annotated[bool, Option("--all", help="List every key, not one pattern for all layers.")] = False,
    check: Annotated[bool, Option("--check", help="Read all the data, and report NaN, Inf and CRC failures.")] = False,
    json: o.Json = False,
) -> None:
    """List a checkpoint's tensors, with their roles, and its other values."""
    run(
        lambda: inspection.inspect(source, select=select, check=check),
        json,
        lambda report: report.text(fold=not every_key),
    )


@app.command()
def convert(
    source: o.Source,
    output: o.Output,
    to: o.To = None,
    layout: o.Layout = None,
    role: o.Roles = None,
    like: o.Like = None,
    guess: o.Guess = False,
    select: o.Select = None,
    recipe: o.Recipe = None,
    rules: o.RuleFiles = None,
    reverse: o.Reverse = False,
    rename: o.Renames = None,
    drop: o.Drops = None,
    dtype: o.DType = None,
    format: Annotated[str | None, Option(metavar="NAME", help="safetensors, pdparams or torch, for a folder.")] = None,
    max_shard_size: o.MaxShardSize = None,
    distributed: o.Distributed = False,
    dry_run: o.DryRun = False,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Write a checkpoint for another framework, or in another format.

    .pdparams implies --to paddle; .safetensors, .pt, .pth and .bin imply --to torch; a folder needs --to.
    """

    def job() -> object:
        model = o.model_or_source(like)
        return xc.convert(
            source,
            output,
            to=to,
            layout=layout,
            roles=o.roles(role),
            rules=o.rules(rules, reverse, rename, drop, model),
            recipe=recipe,
            like=model,
            select=select,
            dtype=dtype,
            overwrite=overwrite,
            guess=guess,
            distributed=distributed,
            format=format,
            max_shard_size=max_shard_size,
            dry_run=dry_run,
        )

    run(job, json, distributed=distributed)


@app.command()
def compare(
    a: o.Source,
    b: o.Source,
    tolerance: Annotated[float | None, Option(help="Let dtypes differ, and values by this much.")] = None,
    json: o.Json = False,
) -> None:
    """Tell whether two checkpoints have the same keys and bits."""
    run(lambda: xc.compare(a, b, tolerance=tolerance), json)


@app.command()
def diff(
    base: o.Source,
    tuned: o.Source,
    output: o.Output,
    mode: Annotated[
        str, Option(metavar="exact|add", help="exact restores every bit; add is for other tools.")
    ] = "exact",
    dry_run: o.DryRun = False,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Write what turns BASE into TUNED, with fingerprints of both."""
    run(lambda: xc.save(xc.make_diff(base, tuned, mode=mode), output, overwrite=overwrite, dry_run=dry_run), json)


@app.command()
def apply(
    base: o.Source,
    diffs: Annotated[list[str], Argument(help="Our diffs, other tools' additive deltas, or PEFT LoRA folders.")],
    output: o.Output,
    grow: Annotated[bool, Option("--grow", help="Extend the base with zeros where a delta has more tokens.")] = False,
    untie: Annotated[bool, Option("--untie", help="Let a LoRA change one of two tied tensors.")] = False,
    to: o.To = None,
    dtype: o.DType = None,
    max_shard_size: o.MaxShardSize = None,
    dry_run: o.DryRun = False,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Apply diffs to BASE in turn. The layout stays, unless --to or a .pdparams output asks for another."""

    def job() -> object:
        result = xc.apply_diff(base, *diffs, grow=grow, untie=untie)
        layout = None if to or output.endswith(".pdparams") else "same"
        return xc.convert(
            result,
            output,
            to=to,
            layout=layout,
            select="",
            dtype=dtype,
            max_shard_size=max_shard_size,
            dry_run=dry_run,
            overwrite=overwrite,
        )

    run(job, json)


@app.command()
def reshard(
    source: o.Source,
    folder: Annotated[str, Argument(help="Where the ranks' files go.")],
    tp: Annotated[int, Option("--tp", "--tp-size", metavar="N", help="The number of ranks to write.")],
    plan: Annotated[str | None, Option(metavar="FILE", help="How to cut each key, where no family says.")] = None,
    like: o.Like = None,
    format: Annotated[
        str | None, Option(metavar="NAME", help="safetensors, meta, accessory or paddlenlp. Default: the source's.")
    ] = None,
    replicas: Annotated[str, Option(metavar="error|first|mean", help="What to do with copies that differ.")] = "error",
    to: o.To = None,
    layout: o.Layout = None,
    role: o.Roles = None,
    select: o.Select = None,
    recipe: o.Recipe = None,
    rules: o.RuleFiles = None,
    dtype: o.DType = None,
    distributed: o.Distributed = False,
    dry_run: o.DryRun = False,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Write a checkpoint, whole or of any number of ranks, as N tensor-parallel ranks."""

    def job() -> object:
        return xc.reshard(
            source,
            folder,
            tp,
            plan=plan,
            like=o.model_or_source(like),
            format=format,
            replicas=replicas,
            distributed=distributed,
            to=to,
            layout=layout,
            roles=o.roles(role),
            select=select,
            recipe=recipe,
            rules=rules or (),
            dtype=dtype,
            dry_run=dry_run,
            overwrite=overwrite,
        )

    run(job, json, distributed=distributed)


@app.command()
def recipes(json: o.Json = False) -> None:
    """List the shipped recipes, and the architectures that each knows."""
    from xframe_ckpt.recipes import catalogue  # no other command needs it this early

    run(lambda: RecipeList(catalogue.architectures()), json)


@app.command()
def match(
    source: o.Source,
    model: Annotated[str, Argument(help="package.module:factory, which is called, or a checkpoint of the model.")],
    output: Annotated[Path | None, Argument(help="The rule file to write. Without it, the rules are printed.")] = None,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    json: o.Json = False,
) -> None:
    """Work out the rules from SOURCE's names to MODEL's. Exits with 1 if they leave questions for you."""

    def job() -> object:
        if output is not None:
            check_free([output], [], overwrite)
        rules = xc.match(o.model_or_source(source), o.model_or_source(model))
        if output is not None and not dry_run:
            rules.write(output)
        return MatchReport(None if dry_run else output, len(rules), rules.questions, str(rules))

    run(job, json)


@app.command()
def verify(
    model_a: Annotated[str, Argument(help="The reference: package.module:factory, which is called.")],
    model_b: Annotated[str, Argument(help="The port, likewise.")],
    inputs: Annotated[str, Argument(help="A file of the input tensors in order, such as an .npz.")],
    weights_a: Annotated[str | None, Option(metavar="SOURCE", help="Load this into MODEL_A first.")] = None,
    weights_b: Annotated[str | None, Option(metavar="SOURCE", help="Load this into MODEL_B first.")] = None,
    tolerance: Annotated[float, Option(help="Relative to the largest output.")] = 1e-5,
    json: o.Json = False,
) -> None:
    """Run two models on the same inputs, and name the first layer at which they part."""

    def job() -> object:
        models = [o.model_or_source(model) for model in (model_a, model_b)]
        for model, weights in zip(models, (weights_a, weights_b)):
            if weights is not None:
                xc.load(model, weights)
        return xc.verify(models[0], models[1], *xc.open(inputs).values(), tolerance=tolerance)

    run(job, json)
