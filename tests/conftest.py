"""What every test runs under: a private cache, a verified IR, and the choice of back end."""

import os
import re

import pytest

import pytest_pytile
from pytile import BackendError, CompileError, backends
from pytile.cpu import toolchain

pytest_plugins = ["pytest_pytile"]  # for a checkout that is not installed
backend = pytest_pytile.pytile_backend  # the same fixture, under a shorter name


def pytest_configure(config):
    if config.getoption("dist", None) == "load":  # which leaves one worker with all the fuzzers, and the others idle
        config.option.dist = "worksteal"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except BackendError as error:
        if os.name == "nt" and error.message.startswith("the emulator runs on"):
            pytest.skip(error.message)
        raise
    except CompileError as error:
        if _names_what_the_gpu_lacks(item, error):
            pytest.skip(error.message)
        raise


def _names_what_the_gpu_lacks(item, error):
    """Whether a GPU's test has a program of its own with an instruction of later GPUs. pytile's kernels never may."""
    lacks = re.match(r".* needs? sm_\d+(?: or later)?, and this is (?:compiled for )?(sm_\d+)", error.message)
    is_own = error.loc and error.loc.file == str(item.path) and item.path.parent.name not in ("ops", "fusion")
    return lacks and is_own and item.get_closest_marker("gpu") and lacks[1] == backends.choose().target.arch


@pytest.fixture
def posix():
    """For a test of file modes, forks, signals, the emulator's compiler, or names that only POSIX allows a file."""
    if os.name != "posix":
        pytest.skip("needs a POSIX system")


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """Keep the user's settings and cache out of the suite. Subprocesses inherit all of this."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTILE_BACKEND", "PYTILE_ARCH", "PYTILE_CACHE_MAX_BYTES", "PYTILE_TUNING_DIR", "PYTILE_RETUNE"):
            patch.delenv(name, raising=False)
        patch.setenv("PYTILE_CACHE_DIR", str(shared_by_workers / "pytile-cache"))
        patch.setenv("PYTILE_VERIFY", "1")
        patch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU from the other tests
        yield


@pytest.fixture
def cxx():
    """Skip the test where the emulator cannot be built."""
    try:
        toolchain.compiler()
    except BackendError as error:
        pytest.skip(error.message)


@pytest.fixture
def interpret(monkeypatch):
    """Run the test on the interpreter alone."""
    monkeypatch.setenv("PYTILE_BACKEND", "interpret")


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="torch is optional, and is not installed")


@pytest.fixture
def cold_cache(monkeypatch, tmp_path):
    """An empty disk cache of the test's own."""
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fake_gpu(cxx, monkeypatch):
    """A mock of the driver, in place of any real one."""
    from fake_gpu import FakeGpu

    return FakeGpu(monkeypatch)


@pytest.fixture
def cuda_torch():
    """torch, where it can use a real GPU."""
    torch = pytest.importorskip("torch", reason="torch is optional, and is not installed")
    if not torch.cuda.is_available():
        pytest.skip("this build of torch cannot use the GPU")
    return torch


@pytest.fixture
def hopper(backend):
    """Each back end, where it runs code for sm_90a."""
    if not backends.choose().target.has_wgmma:
        pytest.skip("the GPU is not an sm_90")
