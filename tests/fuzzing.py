"""Feeds damaged files to the parsers. The only outcomes allowed are a result and a CheckpointError.

The tests run a few seeded mutations. For coverage-guided fuzzing, install atheris and run:

    python tests/fuzzing.py SECONDS SEED [SEED...]
"""

import functools
import io
import random
import shutil
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

SAMPLES = Path(__file__).parent / "samples"
STORED = Path(__file__).parent / "stored"

# A seed is a file, a file of a folder (FOLDER:NAME), or a member of a zip (ZIP!MEMBER).
NAMES = [
    "torch/views.pt",
    "torch/views_legacy.pt",
    *(
        f"torch/{name}!data.pkl"
        for name in ("views.pt", "lightning_like.ckpt", "script.pt", "omegaconf.pt", "parameters.pt")
    ),
    *(f"paddle331/{name}" for name in ("dtypes_p2.pdparams", "nested_p4.pdparams", "dense_tensor_nested.pdparams")),
    "paddle331/model.safetensors",
    "paddle331/jit:net.pdiparams",
    "paddle331/jit:net.json",
    "paddle262/jit:net.pdiparams.info",
    "paddle262/export:net.pdmodel",
    "paddle331/distcp_2rank:0.metadata",
    "torch/dcp:.metadata",
    "safetensors/sharded:model.safetensors.index.json",
    "../stored/v1/model.npz",
    "../stored/v1/model.pdparams",
    "../stored/v1/nested.safetensors",
    "../stored/v1/model.pt!xframe_ckpt.json",
    "../stored/v1/rules.toml",
    "../stored/v2/compact.safetensors",
]


@functools.cache
def _members(path):
    with zipfile.ZipFile(SAMPLES / path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _original(seed):
    path, _, member = seed.partition("!")
    if member:
        return next(data for name, data in _members(path).items() if name.split("/", 1)[1] == member)
    return (SAMPLES / seed.replace(":", "/")).read_bytes()


SEEDS = {name: functools.partial(_original, name) for name in NAMES}


def _placed(seed, data, folder):
    if ":" in seed:
        source, _, name = seed.partition(":")
        target = folder / source.replace("/", "_")
        if not target.exists():
            shutil.copytree(SAMPLES / source, target)
        (target / name).write_bytes(data)
        return target
    path, _, member = seed.partition("!")
    if member:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, contents in _members(path).items():
                archive.writestr(name, data if name.split("/", 1)[1] == member else contents)
        data = buffer.getvalue()
    (folder / "file").write_bytes(data)
    return folder / "file"


def _open(seed, data, folder):
    import xframe_ckpt as xc

    return (xc.Rules.read if seed.endswith(".toml") else xc.open)(_placed(seed, data, folder))


def _use(opened, folder, dry_run):
    import xframe_ckpt as xc
    from xframe_ckpt.api.inspection import inspect

    if isinstance(opened, xc.Rules):
        opened.inverse(like=STORED / "v1" / "model.pt")
        return
    str(inspect(opened, check=opened.nbytes < 1 << 20))
    if "diff" in opened.sections:
        opened, dry_run = xc.apply_diff(STORED / "v2" / "compact-base.safetensors", opened), False
    fits_safetensors = all(tensor.dtype != "complex128" for tensor in opened.values())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in ["out.pt", "out.pdparams"] + ["out.safetensors"] * fits_safetensors:
            xc.convert(opened, folder / name, guess=True, dry_run=dry_run)


def convert_undamaged(seed, folder):
    _use(_open(seed, SEEDS[seed](), folder), folder, dry_run=False)


def exercise(seed, data, folder):
    """What becomes of `data` in the seed's place: "converted", "opened", or the name of what stopped it opening."""
    import xframe_ckpt as xc

    try:
        opened = _open(seed, data, folder)
    except xc.CheckpointError as error:
        return type(error.__cause__ or error).__name__
    try:
        _use(opened, folder, dry_run=True)
    except xc.CheckpointError:
        return "opened"
    return "converted"


def mutations(seed, count):
    rng, original = random.Random(seed), SEEDS[seed]()
    for _ in range(count):
        data = bytearray(original)
        for _ in range(rng.choice([1, 1, 2, 5])):
            at, elsewhere, size = rng.randrange(len(data)), rng.randrange(len(data)), rng.randint(1, 8)
            data[at : at + rng.choice([1, size])] = rng.choice(
                [rng.randbytes(1), b"\xff" * size, data[elsewhere : elsewhere + size]]
            )
        yield bytes(data)


def typos(seed, count):
    """Each has one wrong letter or digit. Many leave the syntax whole, and so reach the code behind the parser."""
    rng, original = random.Random(seed), SEEDS[seed]()
    places = [at for at in range(len(original)) if original[at : at + 1].isalnum()]
    for at in rng.choices(places, k=count):
        yield original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :]


def main(seconds, *seeds):
    import atheris

    with atheris.instrument_imports(include=["xframe_ckpt"]):
        import xframe_ckpt.api.inspection  # noqa: F401

    folder = Path(tempfile.mkdtemp())
    (folder / "corpus").mkdir()
    for index, seed in enumerate(seeds):
        (folder / "corpus" / str(index)).write_bytes(bytes([index]) + SEEDS[seed]())
    limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=1024", f"-artifact_prefix={folder}/"]
    atheris.Setup(
        [sys.argv[0], str(folder / "corpus"), *limits],
        lambda data: data and exercise(seeds[data[0] % len(seeds)], data[1:], folder),
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
