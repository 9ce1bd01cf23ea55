"""The commands. Their options have the names of the library's arguments, and each returns a report.

Each imports what it needs when it runs, so that none waits for another's modules.
"""

from pathlib import Path
from typing import Any

import click
from click import argument, option

import xframe_ckpt as xc
from xframe_ckpt.base import about, compiled
from xframe_ckpt.cli import options as shared
from xframe_ckpt.cli.reports import MatchReport, RecipeList
from xframe_ckpt.cli.running import Commands


def _print_version(context: click.Context, parameter: object, is_asked: bool) -> None:
    if is_asked:
        click.echo(xc.__version__)
        click.echo(compiled.description(), err=True)  # scripts read the output as a version number
        context.exit()


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Exit status: 0 done, 1 a difference, fault or open question, 2 an error.",
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Print the version, and which kernels are in use.",
)
def app() -> None:
    """Inspect, convert, diff, reshard and port PyTorch and Paddle checkpoints.

    A checkpoint is a file, a folder, a URL or hf://owner/name. Start with `xframe-ckpt inspect CHECKPOINT`.
    """


@app.command()
@argument("source")
@shared.select
@option("--all", "every_key", is_flag=True, help="List every key, not one pattern for all layers.")
@option("--check", is_flag=True, help="Read all the data, and report NaN, Inf and CRC failures.")
def inspect(source: str, **options: Any) -> object:
    """List a checkpoint's tensors, roles and other values.

    SOURCE is a file, a folder, a URL or hf://owner/name.
    """
    from xframe_ckpt.api import inspection

    return inspection.inspect(source, **options)


@app.command()
@argument("source")
@argument("output")
@shared.layouts
@shared.like
@shared.select
@shared.renaming
@shared.dtype
@shared.folders
@shared.distributed
@shared.writing
def convert(source: str, output: str, **options: Any) -> object:
    """Write a checkpoint for another framework or format.

    SOURCE is a file, a folder or hf://owner/name. OUTPUT's suffix picks the format: .pdparams implies --to paddle;
    .safetensors, .pt, .pth and .bin imply --to torch. With no suffix it is a folder, which needs --to.

    \b
    xframe-ckpt convert model.safetensors model.pdparams --dry-run
    xframe-ckpt convert hf://owner/name folder --to paddle --recipe paddlenlp
    """
    return xc.convert(source, output, **shared.as_arguments(options))


@app.command()
@argument("a")
@argument("b")
@option("--tolerance", type=float, help="Let dtypes differ, and values by this much.")
def compare(a: str, b: str, tolerance: float | None) -> object:
    """Tell whether two checkpoints have the same keys and bits.

    A and B are compared as they are stored, so convert one first if they are for different frameworks. Exits with 1
    if they differ.
    """
    return xc.compare(a, b, tolerance=tolerance)


@app.command()
@argument("base")
@argument("tuned")
@argument("output")
@option(
    "--mode",
    default="exact",
    metavar="compact|exact|add",
    help="compact and exact (the default) restore every bit, and compact is far smaller; add suits other tools.",
)
@shared.writing
def diff(base: str, tuned: str, output: str, mode: str, **options: Any) -> object:
    """Write what turns one checkpoint into another.

    OUTPUT holds fingerprints of BASE and TUNED, so `apply` refuses any other base. Only --mode add can write
    another format than safetensors.
    """
    return xc.save(xc.make_diff(base, tuned, mode=mode), output, **options)


@app.command()
@argument("base")
@argument("diffs", nargs=-1, required=True, metavar="DIFF...")
@argument("output")
@option("--scale", type=float, multiple=True, help="Multiply additive diffs and LoRAs. Give one, or one for each DIFF.")
@option("--grow", is_flag=True, help="Extend the base with zeros where a delta has more tokens.")
@option("--untie", is_flag=True, help="Let a LoRA change one of two tied tensors.")
@shared.layouts
@shared.like
@shared.select
@shared.dtype
@shared.folders
@shared.writing
def apply(
    base: str, diffs: tuple[str, ...], output: str, scale: tuple[float, ...], grow: bool, untie: bool, **options: Any
) -> object:
    """Apply diffs to a checkpoint, in turn.

    A DIFF is one of ours, another tool's additive delta, or a PEFT LoRA folder. The layout stays, unless --to, --like
    or a suffix that only the other framework reads asks for another.
    """
    from xframe_ckpt.api.diffs import write_applied

    result = xc.apply_diff(base, *diffs, scale=scale if len(scale) > 1 else (*scale, 1)[0], grow=grow, untie=untie)
    return write_applied(result, output, **shared.as_arguments(options))


@app.command()
@argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@argument("output")
@option("--weight", "weights", type=float, multiple=True, help="One for each SOURCE. They are equal by default.")
@shared.layouts
@shared.like
@shared.select
@shared.dtype
@shared.folders
@shared.writing
def average(sources: tuple[str, ...], output: str, weights: tuple[float, ...], **options: Any) -> object:
    """Write the mean of several checkpoints of one model.

    The sources may differ in format, framework and dtype. The result has the first one's keys, dtypes and config.

    \b
    xframe-ckpt average step-100 step-200 mean --weight 1 --weight 3
    """
    from xframe_ckpt.api.diffs import write_applied

    if len(sources) < 2:
        raise click.UsageError("Give at least two sources, and then the output.")
    return write_applied(xc.average(sources, weights=weights or None), output, **shared.as_arguments(options))


@app.command()
@argument("source")
@argument("folder")
@option("--tp", "--tp-size", "tp_size", type=int, required=True, metavar="N", help="The number of ranks to write.")
@option("--ep", "--ep-size", "ep_size", default=1, metavar="N", help="Deal the experts out among the ranks in N runs.")
@option("--plan", metavar="FILE", help="A TOML file of how each key is cut, for an architecture that is not known.")
@option("--cut", multiple=True, metavar="PATTERN=CUT", help="One line of a plan, which comes before the file's.")
@option("--like", metavar="MODEL", help="A model whose parallel layers say that: module:factory.")
@option("--format", metavar="NAME", help="Name the files as safetensors, meta, accessory or paddlenlp does.")
@option("--replicas", default="error", metavar="error|first|mean", help="What to do with copies that differ.")
@shared.layouts
@shared.select
@shared.renaming
@shared.dtype
@shared.distributed
@shared.writing
def reshard(source: str, folder: str, **options: Any) -> object:
    """Write a checkpoint as N tensor-parallel ranks.

    SOURCE is a whole checkpoint, or a folder of any number of ranks. FOLDER gets one file a rank, named as the source's
    are unless --format says otherwise. Only --recipe and rules change the keys.

    \b
    xframe-ckpt reshard model.safetensors four --tp 4
    xframe-ckpt reshard four two --tp 2 --to paddle
    """
    return xc.reshard(source, folder, **shared.as_arguments(options))


@app.command()
@argument("source")
@argument("model")
@argument("output", required=False, type=Path)
@option("--by-order", is_flag=True, help="Pair by their order the layers that names do not, as in an inference export.")
@shared.select
@shared.writing
def match(source: str, model: str, output: Path | None, dry_run: bool, overwrite: bool, **options: Any) -> object:
    """Work out the rules from a checkpoint's names to a model's.

    MODEL is package.module:factory, which is called with no arguments, or a checkpoint of the model. The rules go to
    the file OUTPUT, for `convert --rules`, or are printed. Exits with 1 if they leave questions for you.
    """
    from xframe_ckpt.api.rules import write_rules

    rules = xc.match(shared.model_or_source(source), shared.model_or_source(model), **options)
    if output is not None:
        write_rules(rules, output, overwrite=overwrite, dry_run=dry_run)
    return MatchReport(None if dry_run else output, len(rules), rules.questions, str(rules))


@app.command()
@argument("model_a")
@argument("model_b")
@argument("inputs", nargs=-1, required=True)
@option("--weights-a", metavar="SOURCE", help="Load this into MODEL_A first.")
@option("--weights-b", metavar="SOURCE", help="Load this into MODEL_B first.")
@option("--tolerance", default=1e-5, show_default=True, help="Relative to the largest output.")
def verify(
    model_a: str, model_b: str, inputs: tuple[str, ...], weights_a: str | None, weights_b: str | None, tolerance: float
) -> object:
    """Run two models, and name the first layer that differs.

    MODEL_A is the reference, and MODEL_B the port. Each is package.module:factory, which is called with no arguments,
    or a Paddle inference export. INPUTS are .npy files, or one file such as an .npz with the input tensors in order.
    Exits with 1 if the models differ.
    """
    models = [shared.model_or_source(model_a), shared.model_or_source(model_b)]
    for model, weights in zip(models, (weights_a, weights_b)):
        if weights is not None:
            with about(f"Cannot load {weights}; convert it first, or call xc.load in the factory"):
                xc.load(model, weights)
    return xc.verify(models[0], models[1], *map(Path, inputs), tolerance=tolerance)


@app.command()
def recipes() -> object:
    """List the shipped recipes, and the architectures of each."""
    from xframe_ckpt.transforms.recipes import catalogue

    return RecipeList(catalogue.architectures())
