"""The docs' examples run, and print what the docs show. With RECORD=1, output that differs is written into the page."""

import contextlib
import importlib
import io
import os
import re
import shlex
import sys

import pytest

from kit import ROOT, cli, run_python

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = "reference.md"  # it is made from docstrings, which do not show what their examples print
NEED_BOTH_FRAMEWORKS = ("porting.md", "exports.md", REFERENCE)
BLOCK = re.compile(
    r"(?:<!-- (?P<mark>[^\n]*) -->\n)?```(?P<language>\w+)\n(?P<text>.*?)```\n(?:\n```text\n(?P<shown>.*?)```\n)?", re.S
)
COMMAND = re.compile(r"^\$ xframe-ckpt (.*)\n((?:(?!\$ ).*\n)*)", re.M)  # and what it prints, where that is shown
MODEL = re.compile(r"hf://([\w.-]+/[\w.-]+)")


def as_pattern(shown):
    """A line of dots stands for any lines. Times and rounding errors vary."""
    lines = ("(?s:.*)" if line.strip() == "..." else re.escape(line) + "\n" for line in shown.splitlines())
    return re.compile(re.sub(r"[\d\\.]+(e\\-\d+|\\ s\b)|\b0\\\.00\d+", lambda _: r"[\d.e-]+(?: s)?", "".join(lines)))


def check_output(page, before, shown, printed):
    """`before` is the text in the page just before the output."""
    if shown and not as_pattern(shown).fullmatch(printed):
        assert os.environ.get("RECORD"), f"{before}\n{printed}"
        page.write_text(page.read_text("utf-8").replace(before + shown, before + printed), "utf-8")


def blocks(page):
    found = BLOCK.finditer(page.read_text("utf-8"))
    return [
        block.groupdict()
        for block in found
        if block["mark"] != "not run" and block["language"] in ("python", "console", "toml")
    ]


def offline_blocks(page):
    """The page's blocks, less those that need the hub, or a file that one of those writes."""
    kept, absent = [], {"hf://"}
    for block in blocks(page):
        if not any(name in block["text"] for name in absent):
            kept.append(block)
        elif block["language"] == "python":  # later blocks use its imports
            imports = "\n".join(re.findall(r"^(?:import|from) .*", block["text"], re.M))
            kept.append({**block, "text": imports, "shown": None})
        else:
            absent.update(word for word in block["text"].split() if "." in word)
    return kept


def models(page):
    return sorted({name for block in blocks(page) for name in MODEL.findall(block["text"])})


@pytest.fixture
def run_blocks(torch, paddle, big_tmp, monkeypatch):
    (big_tmp / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(big_tmp)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(page, blocks):
        names = {}
        if any("mobilenet" in block["text"] for block in blocks):
            importlib.import_module("tiny").import_timm()
        for block in blocks:
            if block["language"] == "python":
                names = {} if "import xframe_ckpt" in block["text"] else names  # it claims to stand alone
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    exec(block["text"], names)
                assert block["shown"] or page.name == REFERENCE or not printed.getvalue(), "Show what this prints."
                check_output(page, f"{block['text']}```\n\n```text\n", block["shown"], printed.getvalue())
                assert page.name in NEED_BOTH_FRAMEWORKS or not {"torch", "paddle"} <= set(names)
            elif block["language"] == "toml":
                (big_tmp / block["mark"].removeprefix("file: ")).write_text(block["text"])
            for command, shown in COMMAND.findall(block["text"]):
                result = cli(*shlex.split(command))
                check_output(page, f"$ xframe-ckpt {command}\n", shown, result.output)
                is_error = bool(shown) and result.output.startswith("error:")
                assert result.exit_code == 2 * is_error, f"{command}\n{result.output}"

    return run


@pytest.mark.parametrize("page", list(filter(offline_blocks, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, run_blocks):
    run_blocks(page, offline_blocks(page))


@pytest.mark.hub
@pytest.mark.parametrize("page", list(filter(models, PAGES)), ids=lambda page: page.name)
def test_examples_that_download_run(page, run_blocks, pretrained):
    for name in models(page):
        pretrained(name)
    run_blocks(page, blocks(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]


def test_the_example_that_needs_no_framework():
    assert "The same: 21 tensors." in run_python(ROOT / "examples" / "convert_files.py").stdout


@pytest.mark.slow
def test_the_example_that_resumes_in_torch(torch, paddle):
    assert re.search(
        r"optimizer +under 'optimizer/' +restored.*models +agree",
        run_python(ROOT / "examples" / "torch_from_paddle.py").stdout,
        re.S,
    )


def test_the_smallest_adapter_loads_and_converts(tmp_path):
    (code,) = (block["text"] for block in blocks(ROOT / "docs" / "extending.md") if "TinyAdapter" in block["text"])
    (tmp_path / "tiny.py").write_text(code)
    (tmp_path / "tiny-1.dist-info").mkdir()
    (tmp_path / "tiny-1.dist-info" / "METADATA").write_text("Name: tiny\nVersion: 1\n")
    (tmp_path / "tiny-1.dist-info" / "entry_points.txt").write_text("[xframe_ckpt.adapters]\ntiny = tiny:ADAPTER\n")
    program = (
        "import numpy as np, tiny, xframe_ckpt as xc; model = tiny.Dense(2, 2)\n"
        "xc.load(model, {'weight': np.array([[1., 2], [3, 4]])}, layout='torch')\n"
        "print(model.kernel.values.tolist(), xc.open(xc.convert(model, 'a.pt').path)['weight'].numpy().tolist())"
    )
    result = run_python("-c", program, cwd=tmp_path)
    assert result.stdout == "[[1.0, 3.0], [2.0, 4.0]] [[1.0, 2.0], [3.0, 4.0]]\n", result.stderr
