"""Output appears whole or not at all, and nothing that was there is lost."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import ENVIRONMENT, SAMPLES, assert_same, cli, listing, noise, posix_only, run_python
from xframe_ckpt.tensors import threads

OLD = {"a": noise((64,)), "b": noise((64,), seed=1), "c": noise((64,), seed=2)}
NEW = {"a": noise((1 << 20,), seed=3), "b": noise((1 << 20,), seed=4)}
every_output = pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.pdparams", "folder"])


def save(state, path, **options):
    return xc.save(state, path, max_shard_size=None if path.suffix else 256, **options)


@contextmanager
def midway(action):
    """Call `action` once some bytes have been written."""
    token = threads.progress.set(lambda done, added: done and action())
    try:
        yield
    finally:
        threads.progress.reset(token)


@every_output
def test_nothing_is_replaced_without_overwrite(tmp_path, name):
    save(OLD, tmp_path / name)
    before = listing(tmp_path)
    with pytest.raises(xc.OutputError, match="overwrite=True"):
        save(NEW, tmp_path / name)
    assert listing(tmp_path) == before
    save(NEW, tmp_path / name, overwrite=True)
    assert_same(xc.open(tmp_path / name), NEW)


@every_output
@pytest.mark.parametrize("exists", [True, False])
def test_ctrl_c(tmp_path, name, exists):
    if exists:
        save(OLD, tmp_path / "deep" / name)
    before = listing(tmp_path)
    with midway(lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        save(NEW, tmp_path / "deep" / name, overwrite=True)
    assert listing(tmp_path) == before


def test_ctrl_c_while_the_threads_start_leaves_none_running(monkeypatch):
    start, before, ran = threading.Thread.start, threading.active_count(), []
    monkeypatch.setattr(threads.TUNING, "threads", lambda: 3)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (start(thread), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        threads.run([(lambda: ran.append(time.sleep(0.05)), 1)] * 100, 1 << 30)
    assert threading.active_count() == before and len(ran) < 100


@posix_only
def test_ctrl_c_on_the_command_line(tmp_path):
    save(NEW, tmp_path / "a.pt")
    script = """
import os, signal
from xframe_ckpt.cli import main
from xframe_ckpt.base.sink import Sink
Sink.reserve = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
main()"""
    result = run_python("-c", script, "convert", tmp_path / "a.pt", tmp_path / "b.pdparams")
    assert (result.returncode, len(result.stderr.splitlines()), list(listing(tmp_path))) == (130, 1, ["a.pt"])


@posix_only
@pytest.mark.parametrize(("event", "nth", "kept"), [("open", 1, 0), ("os.rename", 1, 1), ("os.rename", 7, 1)])
def test_sigterm_in_a_program_without_a_handler(tmp_path, event, nth, kept):
    def state(value):
        return {f"l{index}": np.full(128, value, "float32") for index in range(4)}

    xc.save(state(0), tmp_path / "model", max_shard_size=600)
    before = sorted(tmp_path.rglob("*"))
    script = f"""
import os, signal, sys, numpy as np, xframe_ckpt as xc
xc.save({{"a": np.ones(2)}}, sys.argv[1] + ".npz")
os.remove(sys.argv[1] + ".npz")
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
seen = []
def hook(event, arguments):
    if event == {event!r} and "safetensors" in str(arguments[0]):
        seen.append(event)
        if len(seen) == {nth}:
            os.kill(os.getpid(), signal.SIGTERM)
sys.addaudithook(hook)
xc.save({{f"l{{i}}": np.ones(128, "float32") for i in range(4)}}, sys.argv[1], max_shard_size=600, overwrite=True)"""
    assert run_python("-c", script, tmp_path / "model").returncode == -signal.SIGTERM
    assert sorted(tmp_path.rglob("*")) == before
    assert_same(xc.open(tmp_path / "model"), state(kept))


@every_output
def test_a_kill_in_mid_write(tmp_path, name):
    save(OLD, tmp_path / name)
    save(NEW, tmp_path / "new.pt")
    script = f"""
import os, xframe_ckpt as xc
from xframe_ckpt.tensors import threads
threads.progress.set(lambda done, added: done and os._exit(9))
xc.save({str(tmp_path / "new.pt")!r}, {str(tmp_path / name)!r}, overwrite=True)"""
    assert run_python("-c", script).returncode == 9
    assert_same(xc.open(tmp_path / name), OLD)


def in_own_mounts(script):
    """Run a shell script where it may mount file systems that no one else sees."""
    if sys.platform != "linux" or subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return subprocess.run(["unshare", "-rm", "sh", "-c", script], env=ENVIRONMENT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(("option", "words"), [("size=1m", "No space left"), ("ro", "Read-only")])
@pytest.mark.parametrize("name", ["a.pdparams", "folder"])
def test_a_full_or_read_only_disk(tmp_path, name, option, words):
    save(NEW, tmp_path / "new.pt")
    (tmp_path / "disk").mkdir()
    convert, old = f"{sys.executable} -m xframe_ckpt convert --to paddle --overwrite", SAMPLES / "torch/model.pt"
    result = in_own_mounts(
        f"cd {tmp_path} && mount -t tmpfs none disk && {convert} {old} disk/{name} >&- && cp -r disk before && "
        f"mount -o remount,{option} disk && {{ {convert} new.pt disk/{name}; echo $?; diff -r disk before; }}".replace(
            ">&-", "> log"
        )
    )
    assert result.stdout == "2\n" and words in result.stderr and len(result.stderr.splitlines()) == 1


@every_output
def test_a_source_is_never_its_own_output(tmp_path, name):
    save(OLD, tmp_path / name)
    if os.name == "posix":
        (tmp_path / "link").symlink_to(tmp_path)
    before = listing(tmp_path / name if name == "folder" else tmp_path)
    spellings = [tmp_path / name, tmp_path / "link" / name, tmp_path / name.upper()]
    for source in (spellings[0], *map(xc.open, filter(os.path.exists, spellings))):
        with pytest.raises(xc.OutputError, match="also an input"):
            xc.save(source, tmp_path / name, overwrite=True)
    assert listing(tmp_path / name if name == "folder" else tmp_path) == before


def test_a_source_that_changes_while_it_is_read(tmp_path):
    save(NEW, tmp_path / "a.safetensors")
    os.utime(tmp_path / "a.safetensors", (0, 0))

    def scribble():
        with open(tmp_path / "a.safetensors", "r+b") as file:
            file.seek(-4, 2)
            file.write(b"oops")

    with midway(scribble), pytest.raises(xc.SourceError, match="changed while it was open"):
        xc.save(tmp_path / "a.safetensors", tmp_path / "b.pt")
    assert list(listing(tmp_path)) == ["a.safetensors"]


@posix_only
def test_a_source_that_is_renamed_over_is_read_as_it_was(tmp_path):
    save(OLD, tmp_path / "a.pt")
    opened = xc.open(tmp_path / "a.pt")
    save(NEW, tmp_path / "a.pt", overwrite=True)
    assert_same(opened, OLD)


@every_output
@pytest.mark.parametrize("overwrite", [True, False])
def test_two_writers_leave_one_whole_output(tmp_path, name, overwrite):
    states = [{key: noise((1 << 16,), seed=10 * n + i) for i, key in enumerate("abcd"[: 2 + n % 3])} for n in range(6)]
    with ThreadPoolExecutor(len(states)) as pool:
        jobs = [pool.submit(save, state, tmp_path / name, overwrite=overwrite) for state in states]
    winners = [state for state, job in zip(states, jobs) if not job.exception()]
    assert all(isinstance(job.exception(), xc.OutputError | None) for job in jobs)
    if os.name == "posix" or not overwrite:  # Windows refuses to replace what another writer has just opened
        assert len(winners) == (len(states) if overwrite else 1)
    assert any(xc.compare(tmp_path / name, state).ok for state in winners)
    assert not [path for path in listing(tmp_path) if "/." in f"/{path}"]


def test_replacing_a_folder_removes_old_shards_and_nothing_else(tmp_path):
    save(OLD, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "optimizer.pt").write_text("mine too")
    xc.save(NEW, tmp_path, overwrite=True)
    assert sorted(listing(tmp_path)) == ["model.safetensors", "notes.txt", "optimizer.pt"]


def test_a_dry_run_writes_nothing_and_gives_each_fate(tmp_path):
    result = cli("convert", SAMPLES / "torch/model.pt", tmp_path / "out" / "a.pdparams", "--dry-run")
    rows = {line.split()[0]: line for line in result.stdout.splitlines() if line}
    assert result.exit_code == 0 and not listing(tmp_path)
    assert "transposed (by its bias's length)" in rows["zfc.weight"] and "from bn.running_mean" in rows["bn._mean"]
    assert "dropped" in rows["bn.num_batches_tracked"] and "implied by .pdparams" in rows["layout"]


@pytest.mark.parametrize("as_path", [str, Path])
def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch, as_path):
    monkeypatch.chdir(tmp_path)
    state, url = {"w": noise((2, 2))}, as_path("nostore://bucket/out")
    for write in (
        lambda: xc.save(state, url),
        lambda: xc.convert(state, url, layout="same"),
        lambda: xc.reshard(state, url, 1),
        lambda: xc.CheckpointManager(url).save(1, state),
        lambda: xc.Rules().write(url),
    ):
        with pytest.raises(xc.OutputError, match="URL"):
            write()
    assert not listing(tmp_path)


def test_no_file_that_a_command_read_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "like.pt"):
        xc.convert(SAMPLES / "torch/model.pt", name, to="torch")
    Path("a/config.json").write_text("{}")
    xc.Rules([xc.Drop("x", optional=True)]).write("rules.toml")
    before = listing(tmp_path)
    for command in (
        "match a b a/model.safetensors",
        "match a b b/model.safetensors",
        "match a b a/config.json",
        "convert a like.pt --like like.pt",
        "convert a rules.toml --rules rules.toml --format torch",
    ):
        assert "also an input" in cli(*command.split(), "--overwrite").stderr
    with pytest.raises(xc.OutputError):
        xc.match("a", "b").write("a/model.safetensors")
    assert listing(tmp_path) == before


@posix_only
def test_more_shards_than_the_usual_limit_on_open_files(tmp_path):
    xc.save({f"l{number}": noise((8,)) for number in range(300)}, tmp_path, max_shard_size=32)
    code = "import resource as r, sys, xframe_ckpt as xc; r.setrlimit(r.RLIMIT_NOFILE, (128, {}))\n"
    code += "print(len(xc.open(sys.argv[1])))"
    assert run_python("-c", code.format(1024), tmp_path).stdout == "300\n"
    failure = run_python("-c", code.format(128), tmp_path).stderr.splitlines()[-1]
    assert "many" in failure and "damaged" not in failure
