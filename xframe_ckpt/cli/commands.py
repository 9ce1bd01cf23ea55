"""The commands. Their options have the names of the library's arguments, and each returns a report.

Each imports what it needs when it runs, so that none waits for another's modules.
"""

from pathlib import Path
from typing import Any

import click
from click import argument, option

import xframe_ckpt as xc
from xframe_ckpt.base import about, compiled
from xframe_ckpt.base.remote.stores import without_secrets
from xframe_ckpt.cli import options as shared
from xframe_ckpt.cli.reports import MatchReport, RecipeList
from xframe_ckpt.cli.running import Commands
from xframe_ckpt.cli.values import as_arguments, model_or_source


def _print_version(context: click.Context, parameter: object, is_asked: bool) -> None:
    if is_asked:
        click.echo(xc.__version__)
        click.echo(compiled.description(), err=True)  # scripts read the output as a version number
        context.exit()


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="The exit status is 0 on success, 1 if the command found a difference, a fault or an open question, 2 after "
    "an error, and 130 after Ctrl-C.",
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Print the version, and on stderr whether the compiled kernels are in use.",
)
def app() -> None:
    """Inspect, convert, diff, reshard and port PyTorch and Paddle checkpoints.

    A checkpoint is a file, a folder, a URL or hf://owner/name. Its layout is the framework that it is stored for: torch
    stores a Linear's weight as [out, in], and Paddle as [in, out]. Every command has its own --help.

    \b
    Examples:
      xframe-ckpt inspect model.safetensors
      xframe-ckpt convert model.safetensors model.pdparams
    """


@app.command()
@argument("source")
@shared.select
@option("--all", "every_key", is_flag=True, help="List every key. By default, numbered layers share one row.")
@option("--check", is_flag=True, help="Read every tensor. Exit with 1 on a NaN, an Inf or a wrong checksum.")
def inspect(source: str, **options: Any) -> object:
    """List a checkpoint's tensors and other values.

    SOURCE is a file, a folder, a URL or hf://owner/name. No tensor is read unless you pass --check. Each matrix is
    shown with its role, which says whether converting it for the other framework transposes it.

    \b
    Examples:
      xframe-ckpt inspect model.safetensors
      xframe-ckpt inspect last.ckpt --select state_dict --all --check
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
    """Convert a checkpoint for another framework or file format.

    SOURCE is a file, a folder, a URL or hf://owner/name. Linear weights are transposed, and the keys of built-in layers
    renamed, where torch and Paddle differ. If nothing shows whether a matrix must be transposed, the command stops and
    lists the options that would settle it.

    The suffix of OUTPUT picks the format and the framework: .pdparams is for Paddle; .safetensors, .pt, .pth, .bin and
    .ckpt are for torch; .npz keeps the source's layout. An OUTPUT with no suffix is a folder, and needs --to. It also
    gets a source folder's config and tokenizer files.

    \b
    Examples:
      xframe-ckpt convert model.safetensors model.pdparams --dry-run
      xframe-ckpt convert model.pdparams model.pt --dtype bfloat16 --drop 'head.*'
      xframe-ckpt convert hf://owner/name folder --to paddle --recipe paddlenlp
    """
    return xc.convert(source, output, **as_arguments(options))


@app.command()
@argument("a")
@argument("b")
@option("--tolerance", type=float, metavar="X", help="Let values differ by up to X (absolute), and let dtypes differ.")
def compare(a: str, b: str, tolerance: float | None) -> object:
    """Check whether two checkpoints hold the same tensors.

    The checkpoints A and B must have the same keys, shapes, dtypes and bits, or the exit status is 1. They are compared
    as they are stored, so convert one first if they are for different frameworks. Values that are not tensors are
    ignored.

    \b
    Examples:
      xframe-ckpt compare model.safetensors model.pt
      xframe-ckpt compare float32.pt bfloat16.pt --tolerance 0.01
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
    help="compact restores every bit, and is usually under half the model's size. exact, the default, restores every "
    "bit too, but is not compressed. add stores TUNED - BASE, which can be scaled and which other tools can read, but "
    "may lose the last bit.",
)
@shared.writing
def diff(base: str, tuned: str, output: str, mode: str, **options: Any) -> object:
    """Write the diff that turns one checkpoint into another.

    BASE is the original checkpoint, and TUNED the changed one. OUTPUT is a .safetensors file; only --mode add can write
    other formats. It records fingerprints of both checkpoints, so `apply` refuses any other base.

    \b
    Example:
      xframe-ckpt diff base/ tuned/ diff.safetensors --mode compact
    """
    return xc.save(xc.make_diff(base, tuned, mode=mode), output, **options)


@app.command()
@argument("base")
@argument("diffs", nargs=-1, required=True, metavar="DIFF...")
@argument("output")
@option(
    "--scale",
    type=float,
    multiple=True,
    metavar="X",
    help="Multiply additive diffs and adapters by X. Give it once for all, or once for each DIFF.",
)
@option("--grow", is_flag=True, help="Pad the base with zeros where a diff has more rows, as after adding tokens.")
@option("--untie", is_flag=True, help="Let an adapter change one of two tied tensors, and write both.")
@shared.layouts
@shared.like
@shared.select
@shared.dtype
@shared.folders
@shared.writing
def apply(
    base: str, diffs: tuple[str, ...], output: str, scale: tuple[float, ...], grow: bool, untie: bool, **options: Any
) -> object:
    """Apply diffs or LoRA adapters to a checkpoint.

    Each DIFF is applied to the checkpoint BASE in turn. It is a file from the `diff` command, or a LoRA adapter's
    folder. Any other checkpoint is taken for values to add to the base's.

    OUTPUT is a file or a folder. The layout is not converted, unless --to, --like, --layout or a suffix that only the
    other framework reads (.pdparams, .pt) asks for that.

    \b
    Examples:
      xframe-ckpt apply base/ diff.safetensors tuned/
      xframe-ckpt apply base/ adapter/ merged/ --scale 0.5
    """
    from xframe_ckpt.api.diffs import write_applied

    result = xc.apply_diff(base, *diffs, scale=scale if len(scale) > 1 else (*scale, 1)[0], grow=grow, untie=untie)
    return write_applied(result, output, **as_arguments(options))


@app.command()
@argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@argument("output")
@option(
    "--weight",
    "weights",
    type=float,
    multiple=True,
    metavar="X",
    help="How much a SOURCE counts. Give it once for each, in order. By default all count equally.",
)
@shared.layouts
@shared.like
@shared.select
@shared.dtype
@shared.folders
@shared.writing
def average(sources: tuple[str, ...], output: str, weights: tuple[float, ...], **options: Any) -> object:
    """Write the average of several checkpoints of one model.

    Each SOURCE may have its own format, framework and dtype. OUTPUT is a file or a folder, and gets the first source's
    keys, dtypes and config. The layout is not converted, unless --to, --like, --layout or a suffix that only the other
    framework reads (.pdparams, .pt) asks for that.

    \b
    Examples:
      xframe-ckpt average step-100.pt step-200.pt mean.pt
      xframe-ckpt average step-100/ step-200/ mean/ --weight 1 --weight 3
    """
    from xframe_ckpt.api.diffs import write_applied

    if len(sources) < 2:
        raise click.UsageError("Give at least two sources, and then the output.")
    return write_applied(xc.average(sources, weights=weights or None), output, **as_arguments(options))


@app.command()
@argument("source")
@argument("folder")
@option("--tp", "--tp-size", "tp_size", type=int, required=True, metavar="N", help="The number of ranks to write.")
@option(
    "--ep",
    "--ep-size",
    "ep_size",
    default=1,
    metavar="N",
    help="For a mixture of experts, divide each layer's experts into N groups, which go to different ranks.",
)
@option("--plan", metavar="FILE", help="A TOML file whose [cuts] table maps key patterns to cuts, as --cut does.")
@option(
    "--cut",
    multiple=True,
    metavar="PATTERN=CUT",
    help="Say how to cut the tensors whose keys match PATTERN. CUT is column (the output axis), row (the input axis), "
    "replicated, vocabulary, query, kv, gate_up, qkv_concat, qkv_per_head or qkv_per_group. Overrides --plan. "
    "Repeatable.",
)
@option(
    "--like", metavar="MODEL", help="A model whose tensor-parallel layers show the cuts, as package.module:factory."
)
@option(
    "--format",
    metavar="NAME",
    help="The files to write: safetensors (rank0.safetensors), meta (consolidated.00.pth), accessory "
    "(consolidated.00-of-02.model.pth) or paddlenlp (model_state.tp00.pdparams). By default a folder of ranks keeps "
    "its format. Any other source gets paddlenlp for Paddle, and otherwise safetensors.",
)
@option(
    "--replicas",
    default="error",
    metavar="error|first|mean",
    help="If the source's ranks hold different copies of a replicated tensor, stop (the default), take the first, or "
    "take their mean.",
)
@shared.layouts
@shared.select
@shared.renaming
@shared.dtype
@shared.distributed
@shared.writing
def reshard(source: str, folder: str, **options: Any) -> object:
    """Write a checkpoint as one file for each tensor-parallel rank.

    SOURCE is a whole checkpoint, or a folder of any number of ranks. FOLDER is where the new ranks go. Known
    architectures need only --tp. For any other, say how each tensor is cut with --cut, --plan or --like. To merge ranks
    into one file, use `convert`.

    \b
    Examples:
      xframe-ckpt reshard llama/ four/ --tp 4
      xframe-ckpt reshard four/ two/ --tp 2 --to paddle
      xframe-ckpt reshard mlp.pt ranks/ --tp 2 --cut 'up.weight=column' --cut 'down.weight=row'
    """
    return xc.reshard(source, folder, **as_arguments(options))


@app.command()
@argument("source")
@argument("model")
@argument("output", required=False, type=Path, metavar="[OUTPUT]")
@option(
    "--by-order",
    is_flag=True,
    help="Pair layers by their order where their names do not match, as for a Paddle inference export.",
)
@shared.select
@shared.writing
def match(source: str, model: str, output: Path | None, dry_run: bool, overwrite: bool, **options: Any) -> object:
    """Work out the rules that rename a checkpoint's keys to a model's.

    SOURCE is the checkpoint. MODEL is a checkpoint of the model, or package.module:factory, which names a class or
    function that builds it with no arguments. The rules are written to the TOML file OUTPUT, or else printed.

    Whatever cannot be settled is listed in the file as questions, and the exit status is then 1. Answer each with a
    rule, and delete it, before you use the file.

    \b
    Example:
      xframe-ckpt match bert.safetensors my_models:Bert rules.toml
      xframe-ckpt convert bert.safetensors bert.pdparams --rules rules.toml --like my_models:Bert
    """
    from xframe_ckpt.api.rules import write_rules

    rules = xc.match(model_or_source(source), model_or_source(model), **options)
    if output is not None:
        write_rules(rules, output, overwrite=overwrite, dry_run=dry_run)
    return MatchReport(None if dry_run else output, len(rules), rules.questions, str(rules))


@app.command()
@argument("model_a")
@argument("model_b")
@argument("inputs", nargs=-1, required=True, metavar="INPUTS...")
@option("--weights-a", metavar="SOURCE", help="Load this checkpoint into MODEL_A first.")
@option("--weights-b", metavar="SOURCE", help="Load this checkpoint into MODEL_B first.")
@option(
    "--tolerance",
    default=1e-5,
    metavar="X",
    help="The largest difference to allow, as a fraction of the largest output. The default is 1e-5.",
)
def verify(
    model_a: str, model_b: str, inputs: tuple[str, ...], weights_a: str | None, weights_b: str | None, tolerance: float
) -> object:
    """Run two models, and find the first layer at which they differ.

    MODEL_A is the reference, and MODEL_B the port. Each is a Paddle inference export, or package.module:factory, which
    names a class or function that builds the model with no arguments. INPUTS are the arguments of the forward pass: one
    .npy file for each, or an .npz file that holds them in order. The exit status is 1 if the models differ.

    \b
    Example:
      xframe-ckpt verify nets:TorchNet nets:PaddleNet image.npy --weights-a net.pt --weights-b net.pdparams
    """
    models = [model_or_source(model_a), model_or_source(model_b)]
    for model, weights in zip(models, (weights_a, weights_b)):
        if weights is not None:
            with about(f"Cannot load {without_secrets(weights)}; convert it first, or call xc.load in the factory"):
                xc.load(model, weights)
    return xc.verify(models[0], models[1], *map(Path, inputs), tolerance=tolerance)


@app.command()
def recipes() -> object:
    """List the recipes that --recipe takes, and their architectures.

    A recipe is a shipped set of rules between Hugging Face's keys and another library's. It runs in whichever direction
    the source needs.

    \b
    Example:
      xframe-ckpt recipes
      xframe-ckpt convert llama/ for-paddlenlp/ --to paddle --recipe paddlenlp
    """
    from xframe_ckpt.transforms.recipes import catalogue

    return RecipeList(catalogue.architectures())
