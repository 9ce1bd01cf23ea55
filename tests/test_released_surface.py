"""A program written against a release keeps working. Run this file to print the surface for the next release's list."""

import dataclasses
import inspect

import pytest

import xframe_ckpt as xc
from kit import ROOT

_METHODS = {
    "Checkpoint": ["select"],
    "CheckpointManager": ["save", "restore", "latest", "steps", "wait", "best"],
    "Rules": ["apply", "inverse", "read", "write"],
}


def _parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if each.kind == each.KEYWORD_ONLY else f"place {place}"
        yield f"{name}: {each.name}, {where}, " + ("required" if each.default is each.empty else repr(each.default))


def surface():
    """A line for each public name, argument, flag and field of a report, which `--json` prints."""
    from xframe_ckpt.api.compare import Comparison
    from xframe_ckpt.api.inspection import Inspection
    from xframe_ckpt.api.porting.verify import Verification
    from xframe_ckpt.api.restore_report import RestoreReport
    from xframe_ckpt.api.write_report import WriteReport
    from xframe_ckpt.cli import commands, reports

    for name in xc.__all__:
        yield f"xc.{name}"
        if not name.endswith("Error") and name not in ("Backend", "Checkpoint", "LoadResult"):
            yield from _parameters(f"xc.{name}", getattr(xc, name))
        for method in _METHODS.get(name, ()):
            yield f"xc.{name}.{method}"
            yield from _parameters(f"xc.{name}.{method}", getattr(getattr(xc, name), method))
    yield from (f"LoadResult.{name}" for name in (*xc.LoadResult._fields, *vars(xc.LoadResult([], []))))
    yield from (f"CheckpointError.{name}" for name in vars(xc.CheckpointError("")) if not name.startswith("_"))
    for name, command in commands.app.commands.items():
        for place, each in enumerate(command.params):
            for spelling in each.opts if each.param_type_name == "option" else [f"argument {place}"]:
                yield f"xframe-ckpt {name}: {spelling}, {'required' if each.required else 'optional'}"
    for report in (
        Comparison,
        Inspection,
        WriteReport,
        Verification,
        RestoreReport,
        reports.MatchReport,
        reports.RecipeList,
    ):
        yield from (f"{report.__name__}.{field.name}" for field in dataclasses.fields(report) if field.repr)


@pytest.mark.parametrize("path", sorted((ROOT / "tests" / "stored").glob("*/surface.txt")), ids=lambda p: p.parent.name)
def test_nothing_released_is_gone_or_changed(path):
    released, now = set(path.read_text().splitlines()), set(surface())
    assert released - now == set()
    newly_required = {line for line in now - released if line.endswith("required")}
    owners = {line.partition(":")[0] for line in released}
    assert not [line for line in newly_required if line.partition(":")[0] in owners]


if __name__ == "__main__":
    print("\n".join(surface()))
