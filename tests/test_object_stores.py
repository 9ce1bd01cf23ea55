"""Sources, outputs and training steps in a real S3-compatible server, MinIO, and in fsspec's other file systems."""

import os
import secrets
import shutil
import socket
import subprocess
import time

import numpy as np
import pytest
from safetensors.numpy import load

import xframe_ckpt as xc
from kit import ROOT, assert_same, cli, values

fsspec = pytest.importorskip("fsspec")

LLAMA = ROOT / "examples" / "tiny-llama"


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not shutil.which("minio"):
        pytest.skip("needs MinIO's server on the PATH (conda-forge's minio-server)")
    with socket.create_server(("127.0.0.1", 0)) as free, socket.create_server(("127.0.0.1", 0)) as other:
        port, console = free.getsockname()[1], other.getsockname()[1]
    folder, key = tmp_path_factory.mktemp("minio"), secrets.token_hex(8)
    settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": key, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [
        "minio",
        "server",
        "--quiet",
        "--address",
        f"127.0.0.1:{port}",
        "--console-address",
        f"127.0.0.1:{console}",
    ]
    command += ["--certs-dir", folder / "certs", folder / "data"]
    with subprocess.Popen(command, env=os.environ | settings) as server, pytest.MonkeyPatch.context() as patch:
        options = {"key": key, "secret": key, "endpoint_url": f"http://127.0.0.1:{port}"}
        patch.setitem(fsspec.config.conf, "s3", options | {"config_kwargs": {"proxies": {}}})
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        try:
            while not _has_made_a_bucket():
                assert server.poll() is None
                time.sleep(0.2)
            yield "s3://bucket"
        finally:
            server.kill()


def _has_made_a_bucket():
    try:
        fsspec.filesystem("s3").makedirs("bucket", exist_ok=True)
    except Exception:  # it is still starting
        return False
    return True


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.slow), "memory", "local"])
def root(request, tmp_path):
    if request.param == "local":  # fsspec's own name for the disk, which stands in for SFTP and the like
        return f"local://{tmp_path.as_posix()}"
    return f"{request.getfixturevalue('minio') if request.param == 's3' else 'memory://top'}/{secrets.token_hex(4)}"


def stored(url):
    """Every file under it, by fsspec alone."""
    files, path = fsspec.core.url_to_fs(url)
    files.invalidate_cache()
    return {name[len(path) + 1 :]: files.cat_file(name) for name in files.find(path)}


def state(value, count=4):
    return {f"l{n}.weight": np.full((8, 16), value + n, "float32") for n in range(count)}


@pytest.mark.slow
def test_a_file_is_written_read_and_replaced(root):
    report = xc.save(state(1), url := f"{root}/a.safetensors")
    assert report.path == url and url in cli("convert", LLAMA, url, "--json").output
    assert_same(dict(sorted(load(stored(root)["a.safetensors"]).items())), state(1))
    opened = xc.open(url)
    with pytest.raises(xc.OutputError, match="also an input"):
        xc.save(url, url, overwrite=True)
    time.sleep(0.01)
    xc.save({key: values((200, 200)) for key in state(1)}, url, overwrite=True)
    assert list(stored(root)) == ["a.safetensors"] and xc.open(url)["l0.weight"].shape == (200, 200)
    with pytest.raises(xc.SourceError, match="changed while it was open"):
        time.sleep(1)
        opened["l3.weight"].numpy()


def test_folders_hold_what_local_ones_do(root, tmp_path_factory):
    local = tmp_path_factory.mktemp("local")
    for top in (root, local):
        xc.convert(LLAMA, f"{top}/paddle", to="paddle", max_shard_size="20KB")
        xc.reshard(f"{top}/paddle", f"{top}/ranks", 2, to="torch")
    assert stored(root) == stored(local.as_uri())
    assert xc.compare(f"{root}/ranks", LLAMA).ok
    with pytest.raises(xc.OutputError, match="already exists"):
        xc.save(state(1), f"{root}/paddle")
    xc.save(state(1), f"{root}/paddle", overwrite=True)
    assert [name for name in stored(f"{root}/paddle") if not name.endswith(".json")] == ["model.safetensors"]


@pytest.mark.parametrize("is_replacing", [False, True])
def test_at_no_moment_does_a_reader_get_a_part_or_a_mixture(root, monkeypatch, is_replacing):
    from xframe_ckpt.base.remote import uploading

    def look(path):
        try:
            seen.append([float(tensor.numpy()[0, 0]) for tensor in xc.open(root).values()])
        except xc.SourceError:
            seen.append(None)
        make_parent(path)

    if is_replacing:
        xc.save(state(1), root, max_shard_size=600)
    seen, make_parent = [], uploading._make_parent  # which comes before each upload and each move
    monkeypatch.setattr(uploading, "_make_parent", look)
    xc.save(state(10), root, max_shard_size=600, overwrite=True)
    assert len(seen) >= 5 and all(each in (None, [1, 2, 3, 4], [10, 11, 12, 13]) for each in seen)
    assert_same(xc.open(root), state(10))


def test_a_failed_upload_leaves_the_old_checkpoint(root, monkeypatch):
    from xframe_ckpt.base.remote import uploading

    xc.save(state(1), root, max_shard_size=600)
    before, put = stored(root), uploading._put
    monkeypatch.setattr(
        uploading, "_put", lambda local, path: put(local / "absent" if "00003" in path.name else local, path)
    )
    with pytest.raises(xc.OutputError, match="Cannot write"):
        xc.save(state(10), root, max_shard_size=600, overwrite=True)
    assert stored(root) == before


def test_a_manager_saves_prunes_and_resumes(root, torch):
    from kit import Framework
    from training import Run

    run, manager = Run(Framework("torch"), "cosine"), xc.CheckpointManager(root, keep=2, keep_best=1)
    assert manager.latest() is None
    for step, metric in enumerate([0.1, 3, 2, 1, 4], 1):
        assert manager.save(step, run.train(1).parts, wait=step % 2 == 0, metric=metric) == f"{root}/step-{step:08}"
    assert (manager.best(), manager.steps(), len(stored(root))) == (1, [1, 4, 5], 6)
    fsspec.core.url_to_fs(root)[0].rm_file(f"{root}/step-00000005/xframe_step.json")  # as if that save was killed
    resumed = Run(Framework("torch"), "cosine")
    resumed.steps = xc.CheckpointManager(root).restore(resumed.parts).step
    assert_same(resumed.train(1).model.state_dict(), run.model.state_dict())
    manager.save(5, resumed.parts)
    assert manager.latest() == 5


def test_a_source_is_not_replaced_under_another_spelling(root, tmp_path):
    xc.save(state(1), url := f"{root}/m[1].safetensors")
    xc.save(state(1), path := tmp_path / "a b.safetensors")
    pairs = [(url, f"{root}//m[1].safetensors"), (path, path.as_uri()), (f"local://{path.as_posix()}", path)]
    for source, output in pairs:
        with pytest.raises(xc.OutputError, match="also an input"):
            xc.save(source, output, overwrite=True)
    with pytest.raises(xc.OutputError, match="cannot have a query"):
        xc.save(state(1), f"{root}/b?token=secret")
