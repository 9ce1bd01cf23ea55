"""Runs tests over every backend, framework and device that is installed."""

import importlib.util
import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

import kit

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored

_FRAMEWORKS = [
    pytest.param((name, device), id=f"{name}-{device}".removesuffix("-cpu").removesuffix(":0"), marks=marks)
    for name in ("torch", "paddle")
    for device, marks in (("cpu", []), ("cuda:0", [pytest.mark.gpu]))
]


def _framework(request):
    name, device = request.param
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed")
    framework = kit.Framework(name, device)
    if not framework.has_device():
        pytest.skip(f"{name} has no CUDA device here")
    return framework


@pytest.fixture(params=_FRAMEWORKS)
def fw(request):
    """torch or Paddle, with its device as the default one."""
    framework = _framework(request)
    with framework.on_device():
        yield framework


@pytest.fixture(params=[each for each in _FRAMEWORKS if not each.marks])
def other(request):
    """A second framework, for the side that a checkpoint comes from."""
    return _framework(request)


@pytest.fixture(params=["numpy", "lazy", *_FRAMEWORKS])
def maker(request, tmp_path):
    """Makes one backend's tensors from numpy arrays."""
    if request.param == "numpy":
        return kit.NumpyMaker()
    return kit.LazyMaker(tmp_path) if request.param == "lazy" else _framework(request)


@pytest.fixture(autouse=True)
def _seeded():
    kit.reseed()


@pytest.fixture(autouse=True)
def _needs_the_dtype(request):
    given = getattr(getattr(request.node, "callspec", None), "params", {})
    is_paddle = ("paddle", "cpu") in given.values()
    if is_paddle and isinstance(given.get("dtype"), str) and not hasattr(pytest.importorskip("paddle"), given["dtype"]):
        pytest.skip("this Paddle lacks the dtype")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


@pytest.fixture(scope="session")
def pretrained():
    """Gives the local folder of a model on Hugging Face, or skips."""
    pytest.importorskip("huggingface_hub")
    from xframe_ckpt import SourceError
    from xframe_ckpt.formats import hub

    def download(name):
        try:
            return hub.fetch(f"hf://{name}")
        except SourceError as error:
            pytest.skip(f"no network: {error}")

    return download


@pytest.fixture
def big_tmp(tmp_path):
    """A folder that goes as soon as the test ends."""
    yield tmp_path
    shutil.rmtree(tmp_path)
