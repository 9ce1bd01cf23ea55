"""Sources behind HTTP URLs, and on the Hub."""

import contextvars
import re
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import ROOT, SAMPLES, SMOLLM, assert_same, cli, listing, noise, values
from web_server import serving

pytest.importorskip("aiohttp")
pytest.importorskip("fsspec")

LLAMA = ROOT / "examples" / "tiny-llama"
STATE = {f"layers.{n}.weight": values((256, 256), seed=n) for n in range(32)}


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as own:
        yield own


@pytest.mark.parametrize(
    "name",
    [
        *(f"torch/{name}" for name in ("views.pt", "views_legacy.pt", "script.pt", "dcp")),
        *(f"paddle331/{name}" for name in ("nested_p4.pdparams", "dtypes_p2.pdparams", "distcp_2rank", "jit/net")),
        *(f"trainers/{name}/run" for name in ("zero3", "elastic")),
        "safetensors/sharded",
        "safetensors/sharded/model.safetensors.index.json",
        "quantized/gptq-4",
        "../stored/v1/model.npz",
        "../stored/v1/ranks",
        "../stored/v1/run",
    ],
)
def test_each_format_reads_as_it_does_from_a_disk(name):
    path = (SAMPLES / name).resolve()
    with serving(ROOT / "tests") as server:
        remote, local = xc.open(f"{server.url}/{path.relative_to(ROOT / 'tests').as_posix()}"), xc.open(path)
        assert xc.compare(remote, local).ok and len(remote) and list(remote) == list(local)
        assert (remote.layout, remote.config, remote.extras.keys()) == (local.layout, local.config, local.extras.keys())


@pytest.mark.parametrize("has_listings", [True, False])
def test_a_folder_converts_with_its_config(server, tmp_path, has_listings):
    xc.save(LLAMA, tmp_path / "my model", max_shard_size="20KB")
    server.has_listings, server.token = has_listings, None if has_listings else "secret"
    address = f"{server.url}/my%20model" + "?token=secret" * (not has_listings)
    report = xc.convert(address, tmp_path / "a", to="paddle", recipe="paddlenlp")
    xc.convert(LLAMA, tmp_path / "b", to="paddle", recipe="paddlenlp")
    assert listing(tmp_path / "a") == listing(tmp_path / "b") and "secret" not in repr(vars(report))


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".pdparams", ".npz"])
def test_only_the_bytes_that_are_needed_are_fetched(server, tmp_path, suffix):
    xc.save(STATE, path := tmp_path / f"a{suffix}")
    url, size = f"{server.url}/a{suffix}", path.stat().st_size
    assert_same(xc.open(url)["layers.7.weight"], STATE["layers.7.weight"])
    assert server.sent < size / 10
    for job in (lambda: cli("inspect", url), lambda: xc.save(url, tmp_path / "b.pt", dry_run=True)):
        server.sent = 0
        assert "layers" in str(getattr(result := job(), "output", result)) and server.sent < size / 12


def test_opening_a_pickle_of_repeated_layers_seldom_waits_for_the_server(server, tmp_path, monkeypatch):
    from xframe_ckpt.base.remote.jumps import Jumps

    rows = {"q": 256, "k": 128, "v": 128, "norm": 1, "up": 400, "down": 400}
    state = {f"layers.{n}.{name}": values((size, 256), seed=n) for n in range(20) for name, size in rows.items()}
    xc.save(state, path := tmp_path / "a.pdparams")
    waits, predicted = [], Jumps.predicted  # it is asked once for each read that is not in the cache
    monkeypatch.setattr(Jumps, "predicted", lambda self: waits.append(1) or predicted(self))
    opened = xc.open(f"{server.url}/a.pdparams")
    assert 0 < len(waits) < len(state) / 4 and server.sent < path.stat().st_size / 12
    assert_same(opened, state)


def test_a_rank_fetches_little_more_than_its_share(server, tmp_path):
    save_file(
        state := {key: noise((1024, 256), "float32", n) for n, key in enumerate("abcd")}, tmp_path / "a.safetensors"
    )
    opened = xc.open(f"{server.url}/a.safetensors")
    for key, whole in state.items():
        assert_same(xc.split(opened[key], 8, 3), whole[384:512])
    assert server.sent < 1.05 * opened.nbytes / 8
    server.requests = 0
    assert_same(xc.split(opened["a"], 8, 3, dim=1), state["a"][:, 96:128])
    assert server.requests < 5


def test_a_wide_transposed_weight_and_tiny_tensors_take_few_requests(server, tmp_path, monkeypatch):
    from xframe_ckpt.tensors.tuning import TUNING

    state = {"w": values((1024, 2048)), **{f"norm{n}": values((16,), seed=n) for n in range(2000)}}
    save_file(state, tmp_path / "a.safetensors")
    monkeypatch.setattr(TUNING, "block_bytes", 1 << 20)
    xc.save(f"{server.url}/a.safetensors", tmp_path / "b.safetensors", rules=xc.Transpose("w"))
    result = load_file(tmp_path / "b.safetensors")
    assert_same({key: result[key] for key in state}, state | {"w": state["w"].T})
    assert server.sent < 1.05 * (tmp_path / "a.safetensors").stat().st_size and server.requests < 50


def test_a_load_and_a_restore(fw, other, server, tmp_path):
    from training import Run

    run, resumed = Run(other, "cosine").train(2), Run(fw, "cosine")
    xc.CheckpointManager(tmp_path / "run").save(2, run.parts)
    assert xc.restore(f"{server.url}/run", resumed.parts).step == 2
    assert_same(fw.out_in(resumed.model[0].weight), other.out_in(run.model[0].weight))


@pytest.mark.parametrize("quirk", [{"has_ranges": False}, {"most": 50_000}])
def test_a_server_that_ignores_or_shortens_ranges(server, tmp_path, quirk):
    xc.save(STATE, tmp_path / "a.pt")
    vars(server).update(quirk)
    assert_same(xc.open(f"{server.url}/a.pt"), STATE)


@pytest.mark.parametrize(
    "fault", [{"breaks_after": 99_999}, {"breaks_after": 99_999, "has_ranges": False}, {"status": 500}]
)
def test_a_server_that_fails_gives_an_error_that_hides_the_token(server, tmp_path, fault):
    xc.save(STATE, tmp_path / "a.pt")
    vars(server).update(fault, token="secret")
    address = server.url.replace("//", "//user:secret@") + "/a.pt?token=secret"
    with pytest.raises(xc.SourceError, match="Cannot read http://127.0.0.1") as caught:
        xc.save(address, tmp_path / "b.pt")
    assert (
        not re.search(r"\bsecret", "".join(traceback.format_exception(caught.value)))
        and not (tmp_path / "b.pt").exists()
    )


@pytest.mark.parametrize("after", [2, 3, 6, 20])
def test_a_file_that_changes_midway_is_never_mixed(server, tmp_path, after):
    xc.save(STATE, tmp_path / "a.safetensors")
    xc.save({key: -value for key, value in STATE.items()}, new := tmp_path / "new.safetensors")
    turns = iter(range(1, 1000))
    server.before = lambda request: next(turns) == after and new.replace(tmp_path / "a.safetensors")
    with pytest.raises(xc.SourceError, match="changed while it was open"):
        xc.save(f"{server.url}/a.safetensors", tmp_path / "b.pt")
    assert not (tmp_path / "b.pt").exists()


def test_what_cannot_be_reached_is_named(server, tmp_path, monkeypatch):
    (tmp_path / "empty.pt").touch()
    for address, words in {
        f"{server.url}/absent.pt?token=secret": "absent.pt does not exist, or you may not read it",
        f"{server.url}/empty.pt": "is empty",
        "nothing://a/b.pt": "'nothing', which fsspec does not know",
        "gcs://a/b.pt": "gcsfs",
    }.items():
        monkeypatch.setitem(sys.modules, "gcsfs", None)
        with pytest.raises(xc.SourceError, match=words):
            xc.open(address)
    with pytest.raises(xc.OutputError, match="Cannot write to a http:// URL"):
        xc.save(STATE, f"{server.url}/a.pt")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(xc.SourceError, match=r"xframe-ckpt\[remote\]"):
        xc.open(f"{server.url}/empty.pt")


@pytest.mark.parametrize("is_ranks", [False, True])
def test_a_local_folder_that_is_replaced_while_it_is_opened(tmp_path, monkeypatch, is_ranks):
    from xframe_ckpt.base.storage import LocalFile

    def write(value):
        state = {f"l{n}.weight": np.full((8, 16), value, "float32") for n in range(4)}
        if is_ranks:
            return xc.reshard(state, tmp_path, 4, plan={"*.weight": {"cut": "column", "dim": 0}}, overwrite=True)
        return xc.save(state, tmp_path, max_shard_size=600, overwrite=True)

    def interrupted(file, path):
        if path.name.startswith(("rank1", "model-00002")):
            monkeypatch.undo()
            contextvars.Context().run(write, 2)  # as another process would
        initialise(file, path)

    write(1)
    initialise = LocalFile.__init__
    monkeypatch.setattr(LocalFile, "__init__", interrupted)
    with pytest.raises(xc.SourceError, match="was replaced while"):
        xc.open(tmp_path)


@pytest.mark.hub
@pytest.mark.slow
def test_the_hub_is_inspected_without_a_download(pretrained, tmp_path, monkeypatch):
    import huggingface_hub

    local = xc.open(pretrained(SMOLLM))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("it downloads"))
    assert "model.layers" in cli("inspect", f"hf://{SMOLLM}@main").output
    report = xc.convert(f"hf://{SMOLLM}", tmp_path / "a", to="paddle", dry_run=True)
    assert report.actions == xc.convert(local, tmp_path / "a", to="paddle", dry_run=True).actions


def test_which_of_the_hubs_files_an_address_needs():
    from xframe_ckpt.formats import hub

    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    index, configs = "model.safetensors.index.json", ["config.json", "adapter_config.json"]
    names = [*shards, index, *configs, "adapter_model.safetensors", "old/params.json", "old/a.pth", "run/step-1/a.pt"]
    for inside, expected in {
        "": [*shards, index, *configs],
        index: [*shards, index, *configs],
        "adapter_model.safetensors": ["adapter_model.safetensors", *configs],
        "old/a.pth": ["old/a.pth", "old/params.json"],
        "old": ["old/a.pth", "old/params.json"],
        "run": [],
    }.items():
        assert hub._wanted(names, inside, "", lambda name: False) == expected
    assert hub._ADDRESS.fullmatch("a/b@refs/pr/1/old").groups() == ("a/b", "refs/pr/1", "old")


def test_no_error_quotes_a_login_or_a_query(server, tmp_path):
    server.status, url = 500, server.url.replace("//", "//bob:secret@") + "/a.pt?a=b'c&token=secret"
    for source in (url, f" {url}", url.replace("http", "HTTP"), Path(url), url.replace("bob:", "bob:secret/")):
        with pytest.raises(xc.SourceError) as caught:
            xc.open(source)
        assert "secret" not in str(caught.value)
    result = cli("convert", LLAMA, tmp_path / "a.pt", "--rules", url, "--json")
    assert result.exit_code == 2 and "secret" not in result.output


def test_a_listing_behind_a_token_and_a_config_that_is_refused(server, tmp_path):
    xc.reshard(LLAMA, tmp_path / "ranks", 2)
    xc.save(LLAMA, tmp_path / "whole")
    server.token = "secret"
    assert xc.compare(f"{server.url}/ranks?token=secret", LLAMA).ok
    server.has_listings = False
    server.before = lambda request: "/config.json" in request.path and setattr(request, "path", "/config.json")
    assert "refused" in str(xc.save(f"{server.url}/whole?token=secret", tmp_path / "copy"))
