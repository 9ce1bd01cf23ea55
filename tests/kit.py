"""Test helpers: one way to say the same thing in torch and in Paddle. None of it goes through xframe_ckpt."""

import contextlib
import hashlib
import importlib.util
import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "tests" / "samples"
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(str(ROOT / part) for part in ("", "adapters", "tests", "examples")),
}

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = [[504, 3575, 282, 4649, 314, 7042, 28, 284, 357, 314, 253, 2240]]

FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
INTEGERS = [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]

_seeds = itertools.count()


def reseed():
    """So that a test's numbers do not depend on which tests ran before it."""
    global _seeds
    _seeds = itertools.count()
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
    if "paddle" in sys.modules:
        sys.modules["paddle"].seed(0)


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def values(shape, dtype="float32", seed=0):
    """Ordinary finite numbers."""
    rng = np.random.default_rng(seed)
    if dtype == "bool" or dtype in INTEGERS:
        return np.asarray(rng.integers(0, 2 if dtype == "bool" else 100, shape)).astype(dtype)
    real = np.asarray(rng.standard_normal(shape))
    return np.asarray(real + 1j * rng.standard_normal(shape) if "complex" in dtype else real).astype(numpy_dtype(dtype))


def noise(shape, dtype="float32", seed=0):
    """Any bits at all: NaNs with payloads, infinities, denormals."""
    if dtype == "bool":
        return values(shape, dtype, seed)
    size = int(np.prod(shape)) * numpy_dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), numpy_dtype(dtype)).reshape(shape).copy()


def array(tensor):
    """Any backend's tensor as a numpy array of its true dtype."""
    module = type(tensor).__module__.partition(".")[0]
    if module == "torch":
        torch = sys.modules["torch"]
        host = tensor.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        raw = host.reshape(-1).view(torch.uint8).numpy() if host.numel() else np.empty(0, np.uint8)
        return raw.view(numpy_dtype(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)
    if module == "paddle":
        return tensor.numpy().view(numpy_dtype(tensor.dtype.name.lower())).reshape(tensor.shape)
    return tensor.numpy() if module == "xframe_ckpt" else np.asarray(tensor)


def assert_same(actual, expected):
    """The same dtype, shape and bits; for mappings, the same keys too."""
    if hasattr(expected, "keys"):
        assert sorted(actual.keys()) == sorted(expected.keys())
        for key in expected:
            assert_same(actual[key], expected[key])
        return
    actual, expected = array(actual), array(expected)
    assert (actual.dtype.name, actual.shape) == (expected.dtype.name, expected.shape)
    assert digest(actual) == digest(expected), f"{actual}\nis not\n{expected}"


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = array(actual), array(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def digest(values):
    return hashlib.sha256(np.ascontiguousarray(values).tobytes()).hexdigest()


def snapshot(model):
    return {key: array(tensor).copy() for key, tensor in model.state_dict().items()}


def listing(folder):
    """Every file under `folder`, hidden ones too, with its bytes."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, **{"env": ENVIRONMENT, "capture_output": True, "text": True, "timeout": 600, **options}
    )


def cli(*arguments):
    """Run the command in this process."""
    from click.testing import CliRunner

    from xframe_ckpt.cli.commands import app

    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, prog_name="xframe-ckpt")


class NumpyMaker:
    name, device = "numpy", "cpu"

    def tensor(self, values):
        return np.array(values)


class LazyMaker:
    name, device = "lazy", "cpu"

    def __init__(self, folder):
        self.folder = folder

    def tensor(self, values):
        from xframe_ckpt.base.storage import LocalFile
        from xframe_ckpt.tensors.leaves import FileTensor

        path = self.folder / f"raw{next(_seeds)}"
        path.write_bytes(b"odd" + values.tobytes())
        return FileTensor.dense(values.shape, values.dtype.name, LocalFile(path), 3)


class Framework:
    def __init__(self, name, device="cpu"):
        self.name, self.device = name, device
        self.module = importlib.import_module(name)
        self.nn = self.module.nn
        self.is_torch = name == "torch"
        self.Module = self.nn.Module if self.is_torch else self.nn.Layer
        self.suffix = ".pt" if self.is_torch else ".pdparams"

    def skip_unless_it_pickles(self):
        try:
            pickle.dumps(self.linear(1, 1))
        except (TypeError, AttributeError):
            pytest.skip("this Paddle cannot pickle any layer")

    def has_device(self):
        cuda = self.module.cuda if self.is_torch else self.module.device.cuda
        return self.device == "cpu" or cuda.device_count() > 0

    @contextlib.contextmanager
    def on_device(self):
        if self.is_torch:
            with contextlib.nullcontext() if self.device == "cpu" else self.module.device(self.device):
                yield
            return
        self.module.set_device(self.device.replace("cuda", "gpu"))
        yield
        self.module.set_device("cpu")

    def tensor(self, values):
        values = np.array(values, order="C")
        name = values.dtype.name
        exotic = name == "bfloat16" or name.startswith("float8")
        bits = values.view(f"int{8 * values.itemsize}") if exotic else values
        by_dlpack = self.is_torch or name in ("uint16", "uint32", "uint64")
        tensor = self.module.from_dlpack(bits) if by_dlpack else self.module.to_tensor(bits, place="cpu")
        tensor = tensor.view(getattr(self.module, name)) if exotic else tensor
        return tensor if self.device == "cpu" else tensor.cuda()

    def linear(self, inputs, outputs, bias=True):
        return self.nn.Linear(
            inputs, outputs, **({"bias": bias} if self.is_torch else {"bias_attr": None if bias else False})
        )

    def batch_norm(self, size):
        return (self.nn.BatchNorm1d if self.is_torch else self.nn.BatchNorm1D)(size)

    def parameter(self, values):
        if self.is_torch:
            return self.nn.Parameter(self.tensor(values))
        parameter = self.module.create_parameter(list(values.shape), values.dtype.name)
        parameter.set_value(values)
        return parameter

    def holder(self, **children):
        """A stock layer with these children or parameters."""
        holder = self.Module()
        for name, child in children.items():
            setattr(holder, name, child)
        return holder

    def randomized(self, model):
        """The model in eval mode, with new values in every floating tensor."""
        for key, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if "dropout_state" in key:  # Paddle's RNNs have a buffer with no memory
                continue
            old = array(tensor)
            if old.dtype.name in FLOATS:
                new = values(old.shape, seed=next(_seeds)) * 0.5
                self.assign(tensor, (np.abs(new) + 0.5 if "var" in key else np.asarray(new)).astype(old.dtype))
        model.eval()
        return model

    def assign(self, tensor, values):
        with self.module.no_grad():
            (tensor.copy_ if self.is_torch else tensor.set_value)(self.tensor(values))

    def net(self):
        """A square Linear beside an Embedding of the same shape, and a BatchNorm."""
        nn = self.nn
        layers = [
            nn.Embedding(4, 4),
            self.linear(4, 4),
            self.batch_norm(4),
            self.linear(4, 6),
            self.linear(6, 6, bias=False),
        ]
        return self.randomized(nn.Sequential(*layers))

    def run(self, model, *inputs):
        output = model(*(self.tensor(np.asarray(each)) for each in inputs or [np.arange(4)]))
        return array(output[0] if isinstance(output, tuple) else output)

    def save(self, state, path):
        self.module.save(state, str(path))
        return path

    def load(self, path):
        return self.module.load(str(path))

    def stock_load(self, model, state):
        """The framework's own loader, not strictly."""
        return model.load_state_dict(state, strict=False) if self.is_torch else model.set_state_dict(state)

    def stock_load_all(self, model, state):
        assert tuple(self.stock_load(model, state)) == ([], [])
        return model

    def out_in(self, weight):
        """A Linear's weight as [out, in]."""
        return array(weight) if self.is_torch else array(weight).T


@contextlib.contextmanager
def bytes_read():
    """Gives a list that holds, after the block, how many bytes this process asked the system to read in it."""

    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    if not os.path.exists("/proc/self/io"):
        pytest.skip("needs Linux's I/O counters")
    counted, before = [], so_far()
    yield counted
    counted.append(so_far() - before)


needs_transformers = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals, links or renaming over open files")
