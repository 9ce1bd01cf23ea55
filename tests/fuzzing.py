"""Feeds damaged files to the parsers. The only outcomes allowed are a result and a CheckpointError.

The tests run a few seeded mutations. For coverage-guided fuzzing, install atheris and run:

    python tests/fuzzing.py SECONDS [SEED...]

Without seeds it takes them all. A seed may be given by any part of its name.
"""

import contextlib
import functools
import io
import json
import pickle
import pickletools
import random
import shutil
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import xxhash

SAMPLES = Path(__file__).parent / "samples"
STORED = Path(__file__).parent / "stored"

SCHEMES = ("awq", "bnb-int8", "bnb-nf4", "fp8-block", "fp8-channel", "gpt-oss", "gptq-3", "nvfp4", "packed-4-zeros")

# A seed is a file, or a file of a folder (FOLDER:NAME). After "!" comes the only part of it that is damaged: a member
# of a zip, or a safetensors file's "header", or the first frame of one tensor of a compact diff.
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
    "../stored/v1/run:step-00000003/xframe_step.json",
    "../stored/v1/run:step-00000003/state.safetensors!header",
    *(f"../stored/v2/compact.safetensors{part}" for part in ("", "!header", "!dense::compact", "!sparse::compact")),
    "safetensors/dtypes.safetensors!header",
    "numpy/big_endian.npy",
    "numpy/dict.npy",
    *(f"quantized/{name}:{part}" for name in SCHEMES for part in ("config.json", "model.safetensors!header")),
    "lora/paddlenlp/lora:lora_config.json",
    "lora/peft/lora:adapter_config.json",
    "lora/peft/lora:adapter_model.safetensors!header",
    "trainers/trainer/run:checkpoint-10/trainer_state.json",
    "trainers/fsdp1/run:model_rank0.pt!data.pkl",
    "trainers/zero2/run:global_step10/mp_rank_00_model_states.pt!data.pkl",
    "trainers/zero2/run:global_step10/zero_pp_rank_0_mp_rank_00_optim_states.pt!data.pkl",
    "trainers/zero3/run:global_step10/zero_pp_rank_0_mp_rank_00_optim_states.pt!data.pkl",
    "trainers/pipeline/run:global_step0/mp_rank_00_model_states.pt!data.pkl",
    "trainers/megatron-stages/run:iter_0000003/mp_rank_00_000/model_optim_rng.pt!data.pkl",
    "trainers/megatron-stages/torch_dist:.metadata",
    "trainers/megatron-stages/torch_dist:common.pt!data.pkl",
]


class _Zip:
    def __init__(self, data, member):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            self.members = {name: archive.read(name) for name in archive.namelist()}
        self.name = next(name for name in self.members if name.split("/", 1)[1] == member)
        self.original = self.members[self.name]

    def around(self, data):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, contents in {**self.members, self.name: data}.items():
                archive.writestr(name, contents)
        return buffer.getvalue()


class _Header:
    def __init__(self, data):
        end = 8 + int.from_bytes(data[:8], "little")
        self.original, self.tensors = data[8:end].rstrip(), data[end:]

    def around(self, data):
        return len(data).to_bytes(8, "little") + data + self.tensors


class _Frame:
    """Its length and its checksum are made right again, or the damage would never reach the decoder."""

    def __init__(self, data, key):
        self.file, self.key = _Header(data), key
        header, _, index = self._parsed()
        start, self.end = header[key]["data_offsets"]
        self.span = start, start + index[3][0]
        self.original = self.file.tensors[slice(*self.span)]

    def _parsed(self):
        header = json.loads(self.file.original)
        record = json.loads(header["__metadata__"]["xframe_ckpt"])
        return header, record, record["sections"]["diff"]["compact"]["tensors"][self.key.partition(":")[0]]

    def around(self, data):
        (header, record, index), (start, stop) = self._parsed(), self.span
        growth, tensors = len(data) - len(self.original), self.file.tensors
        index[3][0], index[4] = len(data), xxhash.xxh3_128_hexdigest(data + tensors[stop : self.end])
        header[self.key]["shape"][0] += growth
        for entry in (entry for key, entry in header.items() if key != "__metadata__"):
            entry["data_offsets"] = [at + growth * (at > start) for at in entry["data_offsets"]]
        header["__metadata__"]["xframe_ckpt"] = json.dumps(record)
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + tensors[:start] + data + tensors[stop:]


class _Whole:
    def __init__(self, data):
        self.original = data

    def around(self, data):
        return data


@functools.cache
def _part(seed):
    """Its `original` is the undamaged part, and its `around` gives the whole file with other bytes in that place."""
    path, _, name = seed.partition("!")
    data = (SAMPLES / path.replace(":", "/")).read_bytes()
    if not name:
        return _Whole(data)
    if name == "header":
        return _Header(data)
    return _Frame(data, name) if name.endswith("::compact") else _Zip(data, name)


SEEDS = {name: lambda name=name: _part(name).original for name in NAMES}


def _placed(seed, data, folder):
    source, _, name = seed.partition("!")[0].partition(":")
    if not name:
        (folder / "file").write_bytes(_part(seed).around(data))
        return folder / "file"
    target = folder / f"seed{NAMES.index(seed)}"
    if not target.exists():
        shutil.copytree(SAMPLES / source, target)
    (target / name).write_bytes(_part(seed).around(data))
    return target


def _open(seed, data, folder):
    """Also does whatever else it takes for the damaged part to be parsed."""
    import xframe_ckpt as xc
    from xframe_ckpt.transforms.trainers import state, transformers

    path = _placed(seed, data, folder)
    if seed.endswith(".toml"):
        return xc.Rules.read(path)
    opened = xc.open(path)
    if "diff" in opened.sections:
        result = xc.apply_diff(STORED / "v2" / "compact-base.safetensors", opened)
        xc.save(result, _free(folder / "applied.pt"))
        return result
    if seed.startswith("lora/"):
        with contextlib.suppress(xc.CheckpointError):  # the other library lacks some features
            xc.convert(opened, folder / "adapter", to="paddle" if "peft" in seed else "torch", dry_run=True)
        return xc.apply_diff(SAMPLES / "lora" / ("paddlenlp" if "nlp" in seed else "paddleformers") / "base", opened)
    if seed.startswith("trainers/"):
        state.for_restore(transformers.add_state(opened), with_optimizer=True)
    if "/run:step" in seed:
        xc.CheckpointManager(path).best()
        xc.CheckpointManager(path).restore({"logs": _Stateful()}, strict=False)
    return opened


def _free(path):
    """Quicker than `overwrite`, which waits for the disk."""
    path.unlink(missing_ok=True)
    return path


class _Stateful:
    def state_dict(self):
        return {"loss": 0.0}

    def load_state_dict(self, state):
        pass


def _use(seed, opened, folder, dry_run):
    import xframe_ckpt as xc
    from xframe_ckpt.api.inspection import inspect

    if isinstance(opened, xc.Rules):
        opened.inverse(like=STORED / "v1" / "model.pt")
        return
    is_small = opened.nbytes < 1 << 20
    str(inspect(opened, check=is_small))
    if seed.startswith("quantized/"):
        xc.convert(opened, _free(folder / "real.pt"), dtype="float32", dry_run=not is_small)
        if "packed-4" in seed:  # the others' groups are too large to cut in two
            xc.reshard(opened, folder / "ranks", 2, dry_run=True)
        return
    fits_safetensors = all(tensor.dtype != "complex128" for tensor in opened.values())
    fits_paddle = all(tensor.dtype not in ("uint16", "uint32", "uint64") for tensor in opened.values())
    for name in ["out.pt"] + ["out.pdparams"] * fits_paddle + ["out.safetensors"] * fits_safetensors:
        xc.convert(opened, folder / name, guess=True, dry_run=dry_run)


@contextlib.contextmanager
def _without_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@_without_warnings()
def convert_undamaged(seed, folder):
    _use(seed, _open(seed, SEEDS[seed](), folder), folder, dry_run=False)


@_without_warnings()
def exercise(seed, data, folder):
    """What becomes of `data` in the seed's place: "converted", "opened", or the name of what stopped it opening."""
    import xframe_ckpt as xc

    try:
        opened = _open(seed, data, folder)
    except xc.CheckpointError as error:
        return type(error.__cause__ or error).__name__
    try:
        _use(seed, opened, folder, dry_run=True)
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


_ODD_VALUES = (
    None,
    True,
    0,
    -1,
    1,
    3,
    1 << 31,
    1 << 70,
    10**400,
    0.5,
    float("nan"),
    "",
    "(",
    [],
    [0],
    [[]],
    {},
    {"": 1},
)


def _with_odd_json(node, rng):
    if isinstance(node, str) and node.startswith("{"):  # our record, inside a header
        return json.dumps(_with_odd_json(json.loads(node), rng))
    if not (node and isinstance(node, dict | list)) or rng.random() < 0.1:
        return rng.choice(_ODD_VALUES)
    names = list(node) if isinstance(node, dict) else range(len(node))
    (name,) = rng.choices(names, [len(str(node[name])) + 10 for name in names])
    if rng.random() < 0.05:
        del node[name]
    else:
        node[name] = _with_odd_json(node[name], rng)
    return node


def with_odd_value(data, rng):
    """JSON or a pickle that is still well formed, with one value of another type or size. None for other data."""
    with contextlib.suppress(ValueError, RecursionError):
        if not data.startswith(pickle.PROTO):
            return json.dumps(_with_odd_json(json.loads(data), rng)).encode()
        steps = list(pickletools.genops(data))
        spans = [
            (start, stop)
            for (opcode, _, start), (_, _, stop) in zip(steps, steps[1:])  # noqa: RUF007
            if not opcode.stack_before and len(opcode.stack_after) == 1 and opcode.name not in ("MARK", "GLOBAL")
        ]
        start, stop = rng.choice(spans or [(0, 0)])
        value = pickletools.optimize(pickle.dumps(rng.choice(_ODD_VALUES), 2))[2:-1]
        return data[:start] + value + data[stop:]
    return None


def odd_values(seed, count):
    rng = random.Random(seed)
    return filter(None, (with_odd_value(SEEDS[seed](), rng) for _ in range(count)))


def main(seconds, *wanted):
    import atheris

    with atheris.instrument_imports(include=["xframe_ckpt"]):
        for module in ("convert", "diffs", "inspection", "manager", "reshard"):
            __import__(f"xframe_ckpt.api.{module}")

    seeds = [seed for seed in SEEDS if not wanted or any(part in seed for part in wanted)]
    folder = Path(tempfile.mkdtemp())
    (folder / "corpus").mkdir()
    for index, seed in enumerate(seeds):
        (folder / "corpus" / str(index)).write_bytes(bytes([index]) + SEEDS[seed]())
        exercise(seed, SEEDS[seed](), folder)  # some seeds import torch, which the fuzzer would take for a hang

    def mutate(data, most_bytes, number):
        """An input's first byte says which seed it stands for."""
        rng = random.Random(number)
        odd = rng.random() < 0.5 and with_odd_value(data[1:], rng)
        return (data[:1] + (odd or atheris.Mutate(data[1:] or b" ", most_bytes - 1)))[:most_bytes]

    limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=1024", f"-artifact_prefix={folder}/"]
    atheris.Setup(
        [sys.argv[0], str(folder / "corpus"), *limits],
        lambda data: data and exercise(seeds[data[0] % len(seeds)], data[1:], folder),
        custom_mutator=mutate,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
