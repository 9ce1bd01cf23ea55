"""The reference pages are up to date, and they explain every public name, argument, flag and report field."""

import dataclasses
import inspect
import json

import click
import pytest

import xframe_ckpt as xc
from kit import SAMPLES, cli
from xframe_ckpt.cli.commands import app

pytest.importorskip("docstring_parser")
reference = pytest.importorskip("make_reference")

REPORTS = sorted({*reference.REPORTS.values(), reference.RestoreReport}, key=lambda report: report.__name__)


def test_the_pages_are_up_to_date():
    for path, page in reference.pages().items():
        assert path.read_text("utf-8") == page, "Run tools/make_reference.py."


def test_every_public_name_is_listed():
    listed = [reference.resolve(name) for name in reference.NAMES]
    assert [name for name in xc.__all__ if getattr(xc, name) not in listed] == []
    for kind in (xc.CheckpointManager, xc.Rules):
        methods = (name for name in vars(kind) if name[0] != "_" and inspect.isroutine(getattr(kind, name)))
        assert {f"{kind.__name__}.{name}" for name in methods} <= set(reference.NAMES)


@pytest.mark.parametrize("name", reference.NAMES)
def test_every_argument_and_result_is_explained(name):
    value = reference.resolve(name)
    doc, arguments = reference.parsed(value), reference.described(value, "param")
    assert doc.short_description.endswith(".") and all(arguments.values())
    assert {name.lstrip("*") for name in arguments} == {each.name for each in reference.parameters(value) or ()}
    assert all(issubclass(getattr(xc, each.type_name), xc.CheckpointError) for each in doc.raises)
    if inspect.isroutine(value):
        assert bool(doc.returns) == (inspect.signature(value).return_annotation not in (None, "None"))


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: report.__name__)
def test_every_field_of_a_report_is_explained(report):
    fields = {field.name for field in dataclasses.fields(report) if field.repr}
    assert set(reference.described(report, "attribute")) == {"ok", *fields}


def test_every_attribute_of_a_load_result_is_explained():
    result = xc.LoadResult([], [])
    assert set(reference.described(xc.LoadResult, "attribute")) == {"ok", *result._fields, *vars(result)}


@pytest.mark.parametrize("name", app.commands)
def test_every_flag_and_argument_of_a_command_is_explained(name):
    command = app.commands[name]
    assert f"xframe-ckpt {name}" in command.help, "It needs an example."
    for each in command.params:
        if isinstance(each, click.Option):
            assert each.help.endswith(".") and (each.is_flag or each.metavar)
        else:
            assert (each.metavar or each.name.upper()).strip("[].") in command.help


def test_every_key_of_an_error_as_json_is_explained():
    error = json.loads(cli("convert", SAMPLES / "torch/model.pt", "folder", "--json").stdout)["error"]
    assert all(f"| `{key}` |" in reference.COMMANDS_END for key in [*error, *error["fixes"][0]])
