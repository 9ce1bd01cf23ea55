"""A refusal's way on is one that the refused call has, and it works."""

import ast
import inspect
import re
import shlex

import pytest
from safetensors.numpy import save_file

import xframe_ckpt as xc
from kit import ROOT, Framework, assert_same, cli, values

LLAMA = ROOT / "examples" / "tiny-llama"
SQUARE = values((4, 4))


def offers(message):
    return [line.strip().partition("  (")[0] for line in message.partition("go on with one of:\n")[2].splitlines()]


@pytest.fixture
def unknown(tmp_path, monkeypatch):
    """A torch file whose one matrix could be anything."""
    monkeypatch.chdir(tmp_path)
    xc.convert({"mixer.weight": SQUARE}, "a.pt", layout="torch")
    xc.save({"mixer.weight": SQUARE * 0}, "zero.safetensors")
    (tmp_path / "plan.toml").write_text('version = 1\n[cuts]\n"*" = "column"')


@pytest.mark.parametrize(
    "command",
    [
        "convert a.pt b.pdparams",
        "apply a.pt zero.safetensors b.pdparams",
        "reshard a.pt b.pdparams --tp 2 --to paddle --plan plan.toml",
    ],
)
def test_each_flag_offered_for_unsettled_matrices_works(unknown, command):
    refused = cli(*command.split())
    ways = [way for way in offers(refused.stderr) if "factory" not in way]
    assert refused.exit_code == 2 and len(ways) == 2
    for way in ways:
        assert cli(*command.split(), *shlex.split(way), "--overwrite").exit_code == 0
        assert_same(xc.open("b.pdparams"), {"mixer.weight": SQUARE.T})


@pytest.mark.parametrize("name", ["load", "restore", "load_diff_checkpoint", "CheckpointManager"])
def test_each_argument_offered_for_unsettled_matrices_works(torch, paddle, tmp_path, name):
    def custom(framework, weight):
        fw = Framework(framework)
        return fw.holder(mixer=fw.holder(weight=fw.parameter(weight)))

    source, manager = custom("torch", SQUARE), xc.CheckpointManager(tmp_path)
    manager.save(1, {"network": source})
    function, arguments = {
        "load": (xc.load, lambda model: (model, source)),
        "restore": (xc.restore, lambda model: (source, {"network": model})),
        "load_diff_checkpoint": (xc.load_diff_checkpoint, lambda model: (model, source.state_dict(), ())),
        "CheckpointManager": (manager.restore, lambda model: ({"network": model},)),
    }[name]
    with pytest.raises(xc.LayoutError) as refusal:
        function(*arguments(custom("paddle", SQUARE * 0)))
    assert offers(str(refusal.value))
    for option, _, value in (way.partition("=") for way in offers(str(refusal.value))):
        assert option in inspect.signature(function).parameters
        model = custom("paddle", SQUARE * 0)
        function(*arguments(model), **{option: ast.literal_eval(value)})
        assert_same(model.mixer.weight, SQUARE.T)


def test_a_diff_between_layouts_says_to_convert_first(unknown):
    assert cli("convert", "a.pt", "b.pdparams", "--guess").exit_code == 0
    assert "`xframe-ckpt convert ... --to paddle`" in cli("diff", "a.pt", "b.pdparams", "diff.safetensors").stderr


def test_ranks_that_no_family_knows_name_the_command_that_takes_a_plan(tmp_path):
    for rank in range(2):
        save_file({"w": SQUARE}, tmp_path / f"rank{rank}.safetensors")
    assert "`xframe-ckpt reshard --tp 1 ... --plan`" in cli("inspect", tmp_path).stderr
    with pytest.raises(xc.MismatchError, match=re.escape("xc.open(..., plan=...)")):
        xc.compare(tmp_path, tmp_path)


def test_a_count_of_ranks_that_cuts_a_head_lists_those_that_do_not(tmp_path):
    assert "only by 1, 2, 4." in cli("reshard", LLAMA, tmp_path, "--tp", 3).stderr


def test_verify_wants_factories_and_a_sensible_tolerance():
    assert "package.module:factory" in cli("verify", LLAMA, LLAMA, LLAMA).stderr
    with pytest.raises(xc.CheckpointError, match="zero or more"):
        xc.verify(None, None, tolerance=-1)
