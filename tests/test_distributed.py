"""Real gloo jobs on two and three processes, compared with what one process does."""

import pickle
import re
import shutil
import sys

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import ROOT, SAMPLES, Framework, array, assert_same, cli, listing, snapshot
from on_ranks import Loader, block
from tiny_models import llama_state
from training import Run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's namespaces")]


def run_on_ranks(framework, ranks, folder, job):
    from launching import launch

    for path in (*folder.glob("done*"), *folder.glob("saved.*")):
        path.unlink()
    status, printed = launch(framework, ranks, folder, ROOT / "tests" / "on_ranks.py", job)
    assert status == 0 and len(list(folder.glob("done*"))) == ranks, printed


@pytest.fixture
def whole(torch, tmp_path):
    """The model whose files the ranks load, plus one as the diff makes it."""
    fw = Framework("torch")
    model = fw.randomized(block(fw))
    xc.save(model, tmp_path / "block.pt")
    xc.convert(model, tmp_path / "block.pdparams")
    plus_one = {key: value + 1 for key, value in model.state_dict().items()}
    xc.save(xc.make_diff(model, plus_one), tmp_path / "diff.safetensors")
    xc.save(xc.make_diff(model, plus_one, mode="compact"), tmp_path / "compact.safetensors")
    model.load_state_dict(plus_one)
    return model


def check_saved(folder, whole, *paths):
    for path in (*paths, *folder.glob("saved.*")):
        model = block(Framework("torch"))
        xc.load(model, path, roles={"words.weight": "keep"})
        assert_same(snapshot(model), snapshot(whole))


def test_torch_tensor_parallel_and_fsdp(torch, whole, tmp_path):
    """Training passes from one process to two, to three, and back to one."""
    reference = Run(Framework("torch"), "adamw").train(5)
    xc.CheckpointManager(tmp_path / "run").save(5, reference.parts)
    for ranks in (2, 3):
        run_on_ranks("torch", ranks, tmp_path, "torch_job")
        check_saved(tmp_path, whole)
        trained = xc.open(tmp_path / f"dcp{ranks}")
        assert trained.extras == {"step": 5 * ranks}
        assert xc.compare(trained.select("model"), reference.train(5).model, tolerance=1e-6).ok
        assert "network/module.w" in xc.open(tmp_path / f"ddp{ranks}" / "step-00000001")
    assert_same(torch.load(tmp_path / "run.pt")["network"], trained.select("model"))
    reference.train(5)
    for name in ("torch", "paddle"):
        pytest.importorskip(name)
        run = Run(Framework(name), "adamw")
        run.steps = xc.CheckpointManager(tmp_path / "run").restore(run.parts).step
        np.testing.assert_allclose(
            run.fw.out_in(run.train(5).model[0].weight), array(reference.model[0].weight), atol=1e-5
        )


@pytest.mark.parametrize("ranks", [2, 3])
def test_paddle_fleet_and_auto_parallel(torch, paddle, whole, tmp_path, ranks):
    trained = block(Framework("torch"))
    optimizer = torch.optim.AdamW(trained.parameters())
    sum(parameter.square().sum() for parameter in trained.parameters()).backward()
    optimizer.step()
    torch.save({"model": trained.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "trained.pt")
    run_on_ranks("paddle", ranks, tmp_path, "paddle_job")
    check_saved(tmp_path, whole, tmp_path / f"distcp{ranks}")
    model = block(Framework("torch"))
    resumed = torch.optim.AdamW(model.parameters())
    xc.CheckpointManager(tmp_path / f"fleet{ranks}").restore({"network": model, "optimizer": resumed})
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def test_the_command_divides_its_output_among_ranks(other, tmp_path):
    from launching import launch

    xc.save(llama_state(), tmp_path / "llama.safetensors")
    (tmp_path / "command.py").write_text("from xframe_ckpt.cli import main\nmain()\n")
    for name, command in (
        ("c", ["convert", "--to", "paddle", "--max-shard-size", "20KB"]),
        ("r", ["reshard", "--tp", "2"]),
    ):
        arguments = [command[0], tmp_path / "llama.safetensors"]
        status, printed = launch(other.name, 3, tmp_path, "command.py", *arguments, name, *command[1:], "--distributed")
        assert status == 0, printed
        assert cli(*arguments, tmp_path / f"{name}-alone", *command[1:]).exit_code == 0
        assert listing(tmp_path / name) == listing(tmp_path / f"{name}-alone")


def test_a_killed_rank_leaves_no_half_checkpoint(torch, whole, tmp_path):
    from launching import launch

    (tmp_path / "old.pdparams").write_text("the older output")
    status, printed = launch("torch", 2, tmp_path, ROOT / "tests" / "on_ranks.py", "killed_job")
    assert status and (tmp_path / "killed").exists(), printed
    assert re.search(r"\(local_rank: 1\)\s+exitcode\s*: 9\b", printed), printed
    assert (tmp_path / "old.pdparams").read_text() == "the older output"


def test_a_job_may_exit_straight_after_a_save(torch, tmp_path):
    run_on_ranks("torch", 2, tmp_path, "hasty_job")


def edited(folder, tmp_path, change):
    """A copy of a sample of Paddle's, with its metadata changed."""
    pytest.importorskip("paddle.distributed.flex_checkpoint")
    copy = shutil.copytree(SAMPLES / folder, tmp_path / "copy")
    metadata = pickle.loads((copy / "0.metadata").read_bytes())
    change(metadata)
    (copy / "0.metadata").write_bytes(pickle.dumps(metadata))
    return copy


def overlap(metadata):
    index = next(index for index in metadata.storage_metadata if index.global_offset == (2, 0))
    object.__setattr__(index, "global_offset", (1, 0))
    object.__setattr__(metadata.state_dict_metadata["row"][1], "global_offset", (1, 0))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda metadata: metadata.state_dict_metadata["col"].pop(), "'col'.*leave part of it out"),
        (overlap, "'row'.*overlap"),
        (lambda metadata: object.__setattr__(metadata.state_dict_metadata["rep"][0], "local_shape", (4,)), "two saves"),
        (lambda metadata: metadata.state_dict_metadata.pop("rep"), "two saves"),
    ],
)
def test_missing_overlapping_and_stale_shards(tmp_path, change, words):
    with pytest.raises(xc.SourceError, match=words):
        xc.open(edited("paddle331/distcp_2rank", tmp_path, change))


def test_a_torch_distributed_folder_converts_with_no_framework(tmp_path):
    assert xc.open(SAMPLES / "torch/dcp").extras == {"step": 3}
    xc.convert(SAMPLES / "torch/dcp", tmp_path / "a.pdparams")
    assert xc.compare(tmp_path / "a.pdparams", SAMPLES / "paddle331/model_p4.pdparams").ok
    copy = shutil.copytree(SAMPLES / "torch/dcp", tmp_path / "copy")
    for name, words in (("__0_0.distcp", "lacks the shard"), (".metadata", "holds no checkpoint")):
        (copy / name).unlink()
        with pytest.raises(xc.SourceError, match=words):
            xc.open(copy)


def test_the_manager_keeps_what_each_rank_has(torch, tmp_path):
    run_on_ranks("torch", 2, tmp_path, "stages_job")
    assert [path.name for path in (tmp_path / "experts-False").iterdir()] == ["step-00000002"]
    fw = Framework("torch")
    whole = fw.holder(**{name: fw.linear(4, 4) for name in ("shared", "stage0", "stage1")}, norm=fw.batch_norm(4))
    parts, manager = (
        {"model": whole, "optimizer": torch.optim.Adam(whole.parameters())},
        xc.CheckpointManager(tmp_path / "experts-False"),
    )
    assert manager.restore(parts).ok and len(parts["optimizer"].state) == 8
    assert_same(whole.state_dict(), torch.load(tmp_path / "stage1.pt") | torch.load(tmp_path / "stage0.pt"))
    with pytest.raises(xc.MismatchError, match="Each of 2 ranks saved its own 'loader'"):
        manager.restore({**parts, "loader": Loader()})
    with pytest.raises(xc.SourceError, match="different on each rank"):
        xc.convert(tmp_path / "experts-True", tmp_path / "a.pt", select="model")
    resumed = Run(fw, "adam")
    resumed.steps = xc.CheckpointManager(tmp_path / "zero").restore(resumed.parts).step
    assert_same(snapshot(resumed.train(3).model), snapshot(Run(fw, "adam").train(6).model))
