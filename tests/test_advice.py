"""A refusal's way on is one that the refused call has, and it works."""

import inspect
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import save_file

import xframe_ckpt as xc
from kit import ROOT, Framework, assert_same, cli, listing, values

LLAMA = ROOT / "examples" / "tiny-llama"
SQUARE = values((4, 4))


def offered_flags(*arguments):
    """The flags of each fix that the refused command offers, if they are complete."""
    refused = cli(*arguments, "--json")
    assert refused.exit_code == 2
    return [fix["flags"] for fix in json.loads(refused.stdout)["error"]["fixes"] if not fix["needs_value"]]


@pytest.fixture
def unknown(tmp_path, monkeypatch):
    """A torch file whose one matrix could be anything."""
    monkeypatch.chdir(tmp_path)
    xc.convert({"mixer.weight": SQUARE}, "a.pt", layout="torch")
    xc.convert({"mixer.weight": SQUARE * 0}, "zero.safetensors", layout="torch")
    (tmp_path / "plan.toml").write_text('version = 1\n[cuts]\n"*" = "column"')


@pytest.mark.parametrize(
    "command",
    [
        "convert a.pt b.pdparams",
        "apply a.pt zero.safetensors b.pdparams",
        "reshard a.pt b --tp 2 --to paddle --plan plan.toml",
    ],
)
def test_each_flag_offered_for_unsettled_matrices_works(unknown, command):
    ways = offered_flags(*command.split())
    assert len(ways) == 2
    for way in ways:
        assert cli(*command.split(), *way, "--overwrite").exit_code == 0
        assert_same(xc.open("b" if "reshard" in command else "b.pdparams"), {"mixer.weight": SQUARE.T})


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
    assert refusal.value.fixes
    for fix in refusal.value.fixes:
        assert fix.options.keys() <= inspect.signature(function).parameters.keys()
        if ... in fix.options.values() or fix.options.get("select") == {"network": ...}:
            continue
        model = custom("paddle", SQUARE * 0)
        function(*arguments(model), **fix.options)
        assert_same(model.mixer.weight, SQUARE.T)


def test_a_diff_between_layouts_says_to_convert_first(unknown):
    assert cli("convert", "a.pt", "b.pdparams", "--guess").exit_code == 0
    assert (
        "paddle layout first, run xframe-ckpt convert" in cli("diff", "a.pt", "b.pdparams", "diff.safetensors").stderr
    )


def test_ranks_that_no_family_knows_name_the_command_that_takes_a_plan(tmp_path):
    for rank in range(2):
        save_file({"w": SQUARE}, tmp_path / f"rank{rank}.safetensors")
    assert "xframe-ckpt reshard --tp 1 ... --plan" in cli("inspect", tmp_path).stderr
    with pytest.raises(xc.MismatchError, match=re.escape("xc.open(..., plan=...)")):
        xc.compare(tmp_path, tmp_path)


def test_a_count_of_ranks_that_cuts_a_head_lists_those_that_do_not(tmp_path):
    assert "only by 1, 2, 4." in cli("reshard", LLAMA, tmp_path, "--tp", 3).stderr


def test_verify_wants_factories_and_a_sensible_tolerance():
    assert "package.module:factory" in cli("verify", LLAMA, LLAMA, LLAMA).stderr
    with pytest.raises(xc.CheckpointError, match="zero or more"):
        xc.verify(None, None, tolerance=-1)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("convert L out.pdparams --layout paddle", "--layout torch"),
        ("convert L out.pdparams --like L", "--to torch"),
        ("convert L out.pdparams --format torch", "contradicts the suffix"),
        ("convert L out --to torch --format npz", "'npz', but must be one of safetensors, pdparams, torch"),
        ("convert L out.pt --to pytorch", "Did you mean 'torch'"),
        ("convert L out.pt --dtype half16", "must be one of float8"),
        ("convert L out.pt --drop *", "drop every tensor"),
        ("convert L out.pt --drop head", "A pattern matches whole keys"),
        ("convert L out.pt --like package.models.resnet", "write package.models:resnet"),
        ("convert absent.pdparams L", "absent.pdparams does not exist"),
        ("convert ranks L --to paddle", "delete 'model.safetensors', pass --overwrite"),
        ("reshard ranks/rank0.safetensors out --tp 2", "Give the folder of all the ranks"),
        ("reshard L out.safetensors --tp 2", "Leave out its suffix"),
        ("inspect https://huggingface.co/owner/name", "hf://owner/name"),
        ("inspect .", "Name one of its folders: 'ranks', 'L'"),
    ],
)
def test_an_ordinary_slip_is_refused_and_changes_nothing(tmp_path, monkeypatch, command, words):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(LLAMA, "L")
    xc.reshard("L", "ranks", 2)
    before, result = listing(tmp_path), cli(*command.split())
    assert result.exit_code == 2 and words in result.stderr and listing(tmp_path) == before


def test_a_layout_that_only_the_format_contradicts_is_the_users_to_state(unknown):
    xc.save({"mixer.weight": SQUARE}, "b.pdparams")
    rewritten = pickle.dumps(pickle.loads(Path("b.pdparams").read_bytes()))  # without our record
    Path("b.pdparams").write_bytes(rewritten)
    assert "though it says paddle" in xc.convert("b.pdparams", "c.pt", layout="torch").notes[0]
    assert_same(xc.open("c.pt"), {"mixer.weight": SQUARE})


def test_a_report_names_the_checkpoint_that_it_deleted(tmp_path):
    xc.save(LLAMA, tmp_path)
    assert xc.convert(LLAMA, tmp_path, to="paddle", overwrite=True).notes[-1] == (
        "Deleted the older checkpoint: 'model.safetensors'."
    )


def test_an_output_that_its_usual_reader_would_misread_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="despite its suffix"):
        xc.convert(LLAMA, tmp_path / "a.pdparams", to="torch")
    with pytest.warns(UserWarning, match="that library reads paddle's"):
        xc.convert(LLAMA, tmp_path / "a.safetensors", recipe="paddlenlp")


def test_set_state_dict_does_not_take_the_other_frameworks_square_weights_in_silence(torch, paddle, tmp_path):
    state, model = torch.nn.Linear(4, 4).state_dict(), paddle.nn.Linear(4, 4)
    torch.save(state, tmp_path / "a.pt")
    with pytest.raises(xc.LayoutError, match="Use xc.load"):
        xc.set_state_dict(model, xc.open(tmp_path / "a.pt"))
    with pytest.warns(UserWarning, match="Use xc.load"):
        xc.set_state_dict(model, state)
    with pytest.raises(xc.MismatchError, match="use xc.load"):
        xc.set_state_dict(paddle.nn.Linear(4, 2), torch.nn.Linear(4, 2).state_dict())


def test_a_refused_load_names_the_recipe_or_the_folder_that_would_fit(paddle, tmp_path):
    from paddle_llama import Llama

    model = Llama({**json.loads((LLAMA / "config.json").read_text()), "rope_theta": 1e4})
    xc.convert(LLAMA, tmp_path / "meta", to="torch", recipe="meta")
    with pytest.raises(xc.MismatchError, match="recipe='meta'"):
        xc.load(model, tmp_path / "meta")
    xc.reshard(LLAMA, tmp_path / "ranks", 2)
    with pytest.raises(xc.MismatchError, match="Its folder is the whole model"):
        xc.load(model, tmp_path / "ranks" / "rank0.safetensors")


def test_rules_may_name_the_keys_under_a_wrapper_though_a_longer_prefix_fits_too(fw):
    source = fw.randomized(fw.nn.Sequential(fw.linear(4, 4), fw.linear(4, 2)))
    state, rules = {"model": source.state_dict(), "epoch": 1}, [xc.Rename("0.*", "*"), xc.Drop("1.*")]
    loaded, restored = fw.linear(4, 4), fw.linear(4, 4)
    xc.load(loaded, state, rules=rules)
    xc.restore(state, {"network": restored}, rules={"network": rules})
    for model in (loaded, restored):
        assert_same(model.state_dict(), source[0].state_dict())
