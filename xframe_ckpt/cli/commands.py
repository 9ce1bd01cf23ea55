"""The commands. Their options have the names of the library's arguments."""

from typing import Annotated

import typer
from typer import Option

import xframe_ckpt as xc
from xframe_ckpt.cli import options as o
from xframe_ckpt.cli.running import run
from xframe_ckpt.jobs import inspection

app = typer.Typer(
    help="Inspect, convert and compare PyTorch and Paddle checkpoints. Neither framework is needed.",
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
    rules: o.RuleFiles = None,
    reverse: o.Reverse = False,
    rename: o.Renames = None,
    drop: o.Drops = None,
    dtype: o.DType = None,
    format: Annotated[str | None, Option(metavar="NAME", help="safetensors, pdparams or torch, for a folder.")] = None,
    max_shard_size: o.MaxShardSize = None,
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
            like=model,
            select=select,
            dtype=dtype,
            overwrite=overwrite,
            guess=guess,
            format=format,
            max_shard_size=max_shard_size,
            dry_run=dry_run,
        )

    run(job, json)


@app.command()
def compare(
    a: o.Source,
    b: o.Source,
    tolerance: Annotated[float | None, Option(help="Let dtypes differ, and values by this much.")] = None,
    json: o.Json = False,
) -> None:
    """Tell whether two checkpoints have the same keys and bits."""
    run(lambda: xc.compare(a, b, tolerance=tolerance), json)
