"""Write docs/reference.md from the public docstrings, and docs/commands.md from the commands' help texts."""

import inspect
import re
from functools import reduce
from pathlib import Path

import click
import docstring_parser

import xframe_ckpt as xc
from xframe_ckpt.api.compare import Comparison
from xframe_ckpt.api.inspection_report import Inspection
from xframe_ckpt.api.porting.verify import Verification
from xframe_ckpt.api.restore_report import RestoreReport
from xframe_ckpt.api.write_report import WriteReport
from xframe_ckpt.cli.commands import app
from xframe_ckpt.cli.reports import MatchReport, RecipeList
from xframe_ckpt.tensors import LazyTensor

DOCS = Path(__file__).parent.parent / "docs"

GROUPS = {
    "Loading and converting": "xc.load xc.convert xc.save xc.compare",
    "Looking inside a checkpoint": "xc.open xc.Checkpoint Checkpoint.select LazyTensor LazyTensor.numpy LazyTensor.to",
    "Resuming training": "xc.restore xc.CheckpointManager CheckpointManager.save CheckpointManager.restore "
    "CheckpointManager.wait CheckpointManager.latest CheckpointManager.best CheckpointManager.steps",
    "Porting a model": "xc.match xc.verify",
    "Diffs, adapters and averages": "xc.make_diff xc.apply_diff xc.load_diff_checkpoint xc.average",
    "Tensor parallelism": "xc.reshard xc.split xc.merge xc.fuse_qkv xc.split_qkv",
    "Rules": "xc.Rules Rules.apply Rules.inverse Rules.read Rules.write xc.Rename xc.Drop xc.Transpose xc.Permute "
    "xc.Reshape xc.Cast xc.Tie xc.FoldWeightNorm xc.Stack xc.Unstack xc.Fuse xc.Split xc.FuseQKV xc.SplitQKV xc.Rotary",
    "State dicts and attached rules": "xc.state_dict xc.set_state_dict xc.attach xc.rules_disabled",
    "Reports": "xc.LoadResult WriteReport Comparison RestoreReport Verification",
    "Errors": "xc.CheckpointError xc.SourceError xc.OutputError xc.LayoutError xc.MismatchError xc.RuleError "
    "xc.DiffError",
    "Adding a framework": "xc.Backend",
}
NAMES = " ".join(GROUPS.values()).split()
NOT_EXPORTED = {kind.__name__: kind for kind in (LazyTensor, WriteReport, Comparison, RestoreReport, Verification)}
# The classes whose constructors are not public.
NOT_CALLED = (xc.Checkpoint, xc.LoadResult, xc.CheckpointError, *NOT_EXPORTED.values())
# The arguments that a section of docs/concepts.md explains in depth.
CONCEPTS = {name: name.removesuffix("s") + "s" for name in ("source", "layout", "roles", "rules", "recipe", "plan")}
# What each command prints with --json.
REPORTS = dict.fromkeys(("convert", "diff", "apply", "average", "reshard"), WriteReport) | {
    "inspect": Inspection,
    "compare": Comparison,
    "match": MatchReport,
    "verify": Verification,
    "recipes": RecipeList,
}

REFERENCE_START = """# Python reference

This page lists everything that is public; any other name or attribute may change. `help()` shows the same text.
[Concepts](concepts.md) explains the arguments that many calls share, and [Commands](commands.md) covers the command
line. Every report has `ok`, and prints as a short table. The examples run from the repository's root, after:

```python
import xframe_ckpt as xc
```"""

COMMANDS_START = """# Commands

Run a command as `xframe-ckpt COMMAND` or as `python -m xframe_ckpt COMMAND`. Each has `--help`, which shows the text
below. `xframe-ckpt --version` prints the version, and on stderr whether the compiled kernels are in use.

A checkpoint is a file, a folder, a URL or `hf://owner/name`. Most options are arguments of the
[Python calls](reference.md), spelled with dashes. `--role` gives `roles`, `--cut` adds to `plan`, and `--drop`,
`--rules`, `--reverse` and `--rename` together give `rules`. [Concepts](concepts.md) explains them in depth."""

COMMANDS_END = """## Output and exit status

Only the report goes to stdout. Errors go to stderr, and so does anything that a model's factory prints. A progress bar
appears there too, if it is a terminal.

| Exit status | Meaning |
|---|---|
| 0 | Success. |
| 1 | `compare` or `verify` found a difference, `inspect --check` found a fault, or `match` left a question open. |
| 2 | An error, or a command line that could not be parsed. |
| 130 | The job was stopped by Ctrl-C or SIGTERM. No partial output is left. |

## Errors as JSON

With `--json`, an error goes to stderr as text, and also to stdout as `{"ok": false, "error": {...}}`. A command line
that could not be parsed gives only the text. The error has these keys:

| Key | Meaning |
|---|---|
| `type` | The name of its [class](reference.md#errors), such as `"LayoutError"`. |
| `message` | The whole text, as it is on stderr. |
| `problem` | What is wrong, without `where` and `fixes`. |
| `where` | What was being done, outermost first. |
| `details` | What the message lists, in full, under names such as `missing`, `unexpected` and `keys`. |
| `fixes` | A list of ways to get past the error, each with the keys below. |

| Key of a fix | Meaning |
|---|---|
| `purpose` | What the fix does, as text. |
| `flags` | The list of arguments to add to the command line. |
| `command` | The command to run with them, or null for the one that failed. |
| `needs_value` | True if you must complete the command line, such as by replacing a `...` in `flags`. |"""


def resolve(name):
    first, *rest = name.removeprefix("xc.").split(".")
    return reduce(getattr, rest, NOT_EXPORTED.get(first) or getattr(xc, first))


def parsed(value):
    return docstring_parser.parse(value.__doc__, docstring_parser.DocstringStyle.GOOGLE)


def described(value, section):
    """The descriptions by name in a docstring's "param" or "attribute" section."""
    return {each.arg_name: each.description for each in parsed(value).params if each.args[0] == section}


def parameters(value):
    """Those that a user passes, without annotations."""
    if value is xc.Backend or (inspect.isclass(value) and issubclass(value, NOT_CALLED)):
        return None
    found = inspect.signature(value).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def signature(name, value):
    lines = [f"{name}("]
    for part in str(inspect.Signature(parameters(value)))[1:-1].replace("'", '"').split(", "):
        if len(lines[-1] + part) > 100:
            lines.append(" " * len(f"{name}("))
        lines[-1] += f"{part}, "
    return "\n".join(map(str.rstrip, lines)).removesuffix(",") + ")"


def table(header, rows, second="Meaning"):
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in rows]
    return "\n".join([f"| {header} | {second} |", "|---|---|", *(f"| {line} |" for line in lines)]) if lines else ""


def code(language, text):
    return f"```{language}\n{text}\n```"


def link(text, heading):
    return f"[{text}](#{re.sub(r'[.,]', '', heading.lower()).replace(' ', '-')})"


def linked(text):
    """With a link on each public name."""
    headings = {name.removeprefix("xc."): name for name in NAMES if name.removeprefix("xc.")[0].isupper()}
    headings |= {name: name for name in NAMES}
    return re.sub(r"`([\w.]+)`", lambda found: link(found[0], to) if (to := headings.get(found[1])) else found[0], text)


def argument(name):
    return f"[`{name}`](concepts.md#{CONCEPTS[name]})" if name in CONCEPTS else f"`{name}`"


def entry(name):
    value = resolve(name)
    doc = parsed(value)
    yield f"### {name}"
    if parameters(value) is not None:
        yield code("text", signature(name, value))
    yield linked(doc.description.strip())
    yield table("Argument", [(argument(key), linked(text)) for key, text in described(value, "param").items()])
    yield table("Attribute", [(f"`{key}`", linked(text)) for key, text in described(value, "attribute").items()])
    if value is xc.Backend:
        methods = {key: method for key, method in vars(value).items() if callable(method) and key[0] != "_"}
        yield table("Method", [(f"`{signature(key, method)}`", method.__doc__) for key, method in methods.items()])
    if doc.returns:
        yield f"**Returns:** {linked(doc.returns.description)}"
    yield table("Raises", [(linked(f"`{each.type_name}`"), linked(each.description)) for each in doc.raises], "When")
    yield from (code("pycon" if ">>>" in each.description else "python", each.description) for each in doc.examples)


def contents_line(group):
    names = (name for name in GROUPS[group].split() if "." not in name.removeprefix("xc."))  # no methods
    return f"- {link(group, group)}: " + ", ".join(link(f"`{name}`", name) for name in names)


def reference():
    yield REFERENCE_START
    yield "\n".join(map(contents_line, GROUPS))
    for group, names in GROUPS.items():
        yield f"## {group}"
        for name in names.split():
            yield from entry(name)


def with_code(help_text):
    """Help is plain text, so mark as code what Markdown would misread: flags, patterns and the like."""
    return re.sub(r"`[^`]*`|'\S*\*\S*'|--\w[\w-]*|\*|\S+:[\w/]+", lambda found: f"`{found[0].strip('`')}`", help_text)


def command_entry(name, command):
    """Made from the command's own texts, because click's formatting varies with its version and the terminal."""
    options = [each for each in command.params if isinstance(each, click.Option)]
    arguments = [each.metavar or each.name.upper() for each in command.params if each not in options]
    text, _, examples = inspect.cleandoc(command.help).partition("\b\n")
    yield f"## {name}"
    yield code("text", " ".join(["xframe-ckpt", name, "[OPTIONS]", *arguments]))
    yield with_code(text.strip())
    yield code("sh", inspect.cleandoc(examples).partition("\n")[2])
    flags = (" ".join(filter(None, [", ".join(each.opts), each.metavar])) for each in options)
    helps = (with_code(each.help) + " Required." * each.required for each in options)
    yield table("Option", [(f"`{flag}`", text) for flag, text in zip(flags, helps)])
    if (report := REPORTS[name]).__name__ in NAMES:
        yield f"`--json` prints the attributes of a [`{report.__name__}`](reference.md#{report.__name__.lower()})."
    else:
        yield table("Key with `--json`", [(f"`{key}`", text) for key, text in described(report, "attribute").items()])


def commands():
    yield COMMANDS_START
    summaries = {name: inspect.cleandoc(command.help).partition("\n")[0] for name, command in app.commands.items()}
    yield table("Command", [(link(f"`{name}`", name), with_code(text)) for name, text in summaries.items()], "Does")
    for name, command in app.commands.items():
        yield from command_entry(name, command)
    yield COMMANDS_END


def pages():
    mark = "<!-- Written by tools/make_reference.py. Edit the docstrings or that script, and run it again. -->"
    made = {"reference.md": reference(), "commands.md": commands()}
    return {DOCS / name: "\n\n".join([mark, *filter(None, blocks)]) + "\n" for name, blocks in made.items()}


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, "utf-8", newline="\n")
