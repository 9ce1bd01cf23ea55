"""The options that commands share."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from click import option

Decorator = Callable[[Any], Any]


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda decorated, decorator: decorator(decorated), reversed(decorators), command)


select = option("--select", metavar="PREFIX", help="Take only the keys under PREFIX, and remove it from them.")
dtype = option(
    "--dtype",
    metavar="DTYPE",
    help="Cast floating-point tensors to DTYPE, such as bfloat16, float16 or float32. Quantized weights are "
    "dequantized.",
)
distributed = option(
    "--distributed",
    is_flag=True,
    help="Share the work among the processes that torchrun or paddle.distributed.launch started.",
)
layouts = _together(
    option("--to", metavar="torch|paddle", help="The framework to write the weights for."),
    option(
        "--layout",
        metavar="torch|paddle|same",
        help="The framework that the source is stored for, if it does not say so itself. 'same' turns the layout "
        "conversion off.",
    ),
    option(
        "--role",
        "roles",
        metavar="PATTERN=ROLE",
        multiple=True,
        help="Say how the source stores the matrices whose keys match PATTERN, in which * matches anything. ROLE is "
        "linear_out_in (as a torch Linear), linear_in_out (as a Paddle Linear) or keep (never transposed, as an "
        "embedding). Repeatable.",
    ),
    option("--guess", is_flag=True, help="If a matrix's role is unknown, take the proposed one instead of stopping."),
)
like = option(
    "--like",
    metavar="MODEL",
    help="The model that will load the output, whose layers show what to transpose: a checkpoint of it, or "
    "package.module:factory, a class or function that builds it.",
)
renaming = _together(
    option("--recipe", metavar="NAME", help="Convert to or from another library's keys. `recipes` lists the names."),
    option(
        "--rules",
        metavar="FILE",
        multiple=True,
        help="Run the rules in this TOML file, such as one that `match` wrote. Repeatable.",
    ),
    option("--reverse", is_flag=True, help="Undo the --rules files instead. Sizes that they lack come from --like."),
    option(
        "--rename",
        metavar="OLD=NEW",
        multiple=True,
        help="Rename the keys that match OLD, as in 'model.*=net.*'. Runs after --rules. Repeatable.",
    ),
    option(
        "--drop",
        metavar="PATTERN",
        multiple=True,
        help="Leave out the keys that match, as in 'head.*'. Runs before --rules. Repeatable.",
    ),
)
folders = _together(
    option(
        "--format",
        metavar="NAME",
        help="The format of an output folder's weights: safetensors, pdparams or torch. The default is pdparams when "
        "converting to Paddle, and otherwise safetensors.",
    ),
    option(
        "--max-shard-size",
        metavar="SIZE",
        help="Split an output folder's weights into files of at most SIZE, such as 5GB or 500MiB.",
    ),
)
writing = _together(
    option("--dry-run", is_flag=True, help="Show what would be done, and write nothing."),
    option("--overwrite", is_flag=True, help="Replace an existing output, once the new one is complete."),
)
