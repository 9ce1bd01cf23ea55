"""The command's own part: options, reports and exit statuses."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import ENVIRONMENT, ROOT, SAMPLES, cli, posix_only, run_python

LLAMA, MODEL = ROOT / "examples" / "tiny-llama", SAMPLES / "torch/model.pt"
COMMANDS = ["inspect", "convert", "compare", "diff", "apply", "average", "reshard", "match", "verify", "recipes"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command):
    result = cli(command, "--help")
    assert result.exit_code == 0 and "--json" in result.stdout and command in cli("--help").stdout


def test_inspect_folds_layers_unless_told_not_to():
    folded, every = cli("inspect", LLAMA).stdout, cli("inspect", LLAMA, "--all").stdout
    assert "model.layers.*.mlp.up_proj.weight (x2)" in folded and "Llama" in folded and "21 tensors" in folded
    assert "model.layers.1.mlp.up_proj.weight" in every and "*" not in every


def test_json_reports(tmp_path):
    inspected = json.loads(cli("inspect", LLAMA, "--json").stdout)
    assert inspected["tensors"]["lm_head.weight"] == {
        "dtype": "bfloat16",
        "shape": [24, 32],
        "role": "linear_out_in",
        "reason": "the architecture llama",
    }
    written = json.loads(cli("convert", MODEL, tmp_path / "a.pdparams", "--json").stdout)
    assert (written["ok"], written["layout"], written["dropped"]) == (True, "paddle", ["bn.num_batches_tracked"])
    compared = cli("compare", MODEL, tmp_path / "a.pdparams", "--json")
    assert compared.exit_code == 1 and json.loads(compared.stdout)["different"]["zfc.weight"] == "transposed"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a.pdparam"], "Did you mean '.pdparams'"),
        (["folder"], "--to paddle"),
        (["a.pt", "--role", "x"], "PATTERN=ROLE"),
        (["a.pt", "--reverse"], "needs --rules"),
        (["a.pt", "--rules", "absent.toml"], "Cannot read absent.toml"),
        (["a.pt", "--like", "absent.module:Model"], "Cannot build absent.module:Model"),
        (["folder", "--to", "torch", "--max-shard-size", "big"], "500MB"),
        (["a.pt", "--recipe", "paddelnlp"], "Did you mean 'paddlenlp'"),
        (["a.pt", "--distributed"], "needs torchrun"),
    ],
)
def test_a_refusal_is_a_message_and_status_2(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    result = cli("convert", MODEL, *arguments)
    assert result.exit_code == 2 and words in result.stderr and not result.stdout and not os.listdir()


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal_only(tmp_path):
    xc.save({"w": np.zeros(10_000_000, "float32")}, tmp_path / "a.safetensors")
    arguments = ["-m", "xframe_ckpt", "convert", tmp_path / "a.safetensors", tmp_path / "b.pdparams", "--overwrite"]
    assert run_python(*arguments).stderr == ""
    screen, terminal = os.openpty()
    subprocess.run(
        [sys.executable, *arguments],
        stderr=terminal,
        stdout=subprocess.PIPE,
        env={**ENVIRONMENT, "TERM": "xterm", "COLUMNS": "120"},
        check=True,
    )
    assert b"40.0/40.0 MB" in os.read(screen, 1 << 16)


@pytest.mark.parametrize(
    ("base", "output", "layout"),
    [
        ("a.pdparams", "b.pt", "torch"),
        ("a.pt", "B.PDPARAMS", "paddle"),
        ("a.pdparams", "b.safetensors", "paddle"),
        ("a.pdparams", "folder", "paddle"),
        ("a.pt", "b.pt", "torch"),
    ],
)
def test_apply_keeps_the_layout_unless_only_the_other_framework_reads_the_suffix(tmp_path, base, output, layout):
    xc.convert(LLAMA, tmp_path / base)
    xc.convert(LLAMA, tmp_path / "expected", to=layout)
    assert cli("diff", tmp_path / base, tmp_path / base, tmp_path / "diff.safetensors").exit_code == 0
    assert cli("apply", tmp_path / base, tmp_path / "diff.safetensors", tmp_path / output).exit_code == 0
    assert xc.compare(tmp_path / output, tmp_path / "expected").ok


def test_match_never_writes_over_its_source(tmp_path):
    xc.save(MODEL, tmp_path / "a.pt")
    result = cli("match", tmp_path / "a.pt", MODEL, tmp_path / "a.pt", "--overwrite")
    assert "also an input" in result.stderr and xc.compare(tmp_path / "a.pt", MODEL).ok


def test_inspect_imports_nothing_slow():
    imports = run_python("-X", "importtime", "-m", "xframe_ckpt", "inspect", LLAMA).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "numpy" in modules and modules.isdisjoint(["rich", "ml_dtypes", "torch", "paddle", "xframe_ckpt.models"])


def test_a_diffs_report_counts_what_changed(tmp_path):
    xc.save({"same": np.ones(2), "changed": np.ones(2), "removed": np.ones(2)}, tmp_path / "a.pt")
    xc.save({"same": np.ones(2), "changed": np.zeros(2), "new": np.ones(2)}, tmp_path / "b.pt")
    report = json.loads(cli("diff", tmp_path / "a.pt", tmp_path / "b.pt", tmp_path / "d.safetensors", "--json").stdout)
    assert (report["dropped"], report["notes"][0]) == ([], "1 changed, 1 unchanged, 1 new, 1 removed.")


def test_what_a_factory_prints_stays_out_of_the_json(tmp_path):
    (tmp_path / "chatty.py").write_text(f"def make():\n    print('building')\n    return {str(LLAMA)!r}")
    result = run_python("-m", "xframe_ckpt", "match", LLAMA, "chatty.py:make", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["ok"] and result.stderr == "building\n"


@posix_only
def test_a_reader_that_stops_early_is_no_fault():
    reading, writing = os.pipe()
    os.close(reading)
    result = run_python(
        "-m", "xframe_ckpt", "inspect", LLAMA, capture_output=False, stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (result.returncode, result.stderr) == (0, "")


def test_an_error_as_json():
    result = cli("convert", MODEL, "folder", "--json")
    error = json.loads(result.stdout)["error"]
    assert (result.exit_code, error["type"], result.stderr) == (2, "LayoutError", f"error: {error['message']}\n")
    assert [fix["flags"] for fix in error["fixes"]] == [["--to", "torch"], ["--to", "paddle"]]


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", LLAMA, "URL"],
        ["URL"],
        ["compare", LLAMA, LLAMA, "--tolerance", "URL"],
        ["verify", LLAMA, LLAMA, "x.npy", "--weights-a", "URL"],
    ],
)
def test_no_error_shows_a_urls_password_or_query(arguments):
    url = "memory://user:hunter2@bucket/a.pt?signature=sesame"
    result = cli(*(url if each == "URL" else each for each in arguments))
    assert result.exit_code == 2 and "bucket/a.pt" in result.stderr
    assert "hunter2" not in result.output and "sesame" not in result.output


def test_a_crash_is_not_taken_for_a_difference():
    program = "import xframe_ckpt as xc, xframe_ckpt.cli as cli; xc.compare = lambda *_, **__: 1 / 0; cli.main()"
    result = run_python("-c", program, "compare", "a", "b")
    assert result.returncode == 2 and "ZeroDivisionError" in result.stderr


def test_inspect_says_when_a_source_is_not_a_whole_model(tmp_path):
    xc.save(xc.make_diff(LLAMA, LLAMA), tmp_path / "diff.safetensors")
    xc.reshard(LLAMA, tmp_path / "two", 2)
    adapter = cli("inspect", SAMPLES / "lora/paddleformers/lora").stdout
    assert "is an adapter" in adapter and "unknown" not in adapter
    assert "is a diff" in cli("inspect", tmp_path / "diff.safetensors").stdout
    assert "one rank's share" in cli("inspect", tmp_path / "two/rank0.safetensors").stdout


def test_compare_says_what_it_let_pass():
    report = xc.compare({"w": np.zeros(2), "epoch": 1}, {"w": np.full(2, 0.1), "epoch": 2}, tolerance=0.5)
    assert report.ok and "up to 0.5" in str(report) and "other values differ: 'epoch'" in str(report)
