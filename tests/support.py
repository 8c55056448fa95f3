"""Inputs, references and ways to call a kernel, for tests that are written once for every back end."""

import ctypes
import functools
import os
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import ml_dtypes  # noqa: F401 (gives NumPy the names of bfloat16 and the 8-bit floats)
import numpy as np

import pytile
from pytile import backends

ROOT = Path(__file__).resolve().parent.parent

# Below, at and above a warp; primes; whole warps that are no power of two; the limit.
THREAD_COUNTS = [1, 7, 32, 33, 48, 96, 100, 128, 384, 1000, 1024]
POISON = 77

_draws = {}


def rng():
    """The running test's generator: its numbers do not depend on which tests ran before it."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    if test not in _draws:
        _draws.clear()
        _draws[test] = np.random.default_rng(zlib.crc32(test.encode()))
    return _draws[test]


def ints(*shape, dtype="float32", low=-4, high=5):
    """Whole numbers from `low` up to `high`, small enough for sums and products to be exact."""
    return rng().integers(low, high, size=shape).astype(str(dtype))


def normal(*shape, dtype="float32"):
    return rng().normal(size=shape).astype(str(dtype))


def poison(*shape, dtype="float32"):
    """An array that shows which of its elements a kernel left alone."""
    return np.full(shape, POISON).astype(str(dtype))


def call(kernel, *args):
    """Call `kernel` on copies of the arrays, and return the last of them."""
    copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    kernel(*copies)
    return next(arg for arg in reversed(copies) if isinstance(arg, np.ndarray))


def run(program, *args, **options):
    """Compile a `@T.prim_func` with `options`, then `call` it."""
    return call(pytile.compile(program, **options), *args)


def target_at_hand():
    """The architecture of the test's back end. A GPU may be an older one, or be treated as one."""
    return backends.choose().target


def scan_reference(x, op, axis=0, reverse=False):
    """NumPy's "cumsum" or "cummax"."""
    accumulate = {"cumsum": np.add, "cummax": np.maximum}[op].accumulate
    if reverse:
        return np.flip(accumulate(np.flip(x, axis), axis, dtype=x.dtype), axis)
    return accumulate(x, axis, dtype=x.dtype)


def start_python(folder, source, *args, name="script.py", **environment):
    """Start a script in a process of its own, which can import pytile and the tests' modules."""
    script = Path(folder, name)
    if not script.exists():
        script.write_text(textwrap.dedent(source), encoding="utf-8")
    search_path = os.pathsep.join([str(Path(pytile.__file__).parent.parent), str(ROOT / "tests")])
    return subprocess.Popen(
        [sys.executable, str(script), *map(str, args)],
        env={**os.environ, "PYTHONPATH": search_path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_python(folder, source, *args, **options):
    """Run a script to a successful end, and return what it printed."""
    process = start_python(folder, source, *args, **options)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


@functools.cache
def why_no_gpu():
    """Why GPU tests cannot run here, or None. It asks the driver itself, so that no bug in pytile can skip them."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    major, minor = ctypes.c_int(), ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetAttribute(ctypes.byref(major), 75, 0):
        return f"the NVIDIA driver finds no GPU (status {status})"
    driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, 0)
    return "the GPU is older than sm_75" if (major.value, minor.value) < (7, 5) else None
