"""Report what pytile finds on this machine, and what to do about anything missing; then run a small kernel."""

from __future__ import annotations

import argparse
import importlib.metadata
import io
import logging
import os
import platform
import shlex
import sys
from collections.abc import Callable
from ctypes import c_int
from pathlib import Path
from typing import Any

import numpy as np

import pytile
import pytile.language as T
from pytile import backends
from pytile.autotuner import _store
from pytile.cpu import toolchain
from pytile.runtime import driver, nvrtc
from pytile.support import cache

_PACKAGES = ("numpy", "ml_dtypes", "cuda-bindings", "torch")


def _packages() -> str:
    found = []
    for name in _PACKAGES:
        try:
            found.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            found.append(f"no {name}")
    return ", ".join(found)


def _driver() -> str:
    version = driver.with_nvrtc().version
    return f"supports CUDA {version // 1000}.{version % 1000 // 10}"


def _gpus() -> str:
    def describe(ordinal: int) -> str:
        gpu = driver.get().device(ordinal)
        guise = f", treated as an {gpu.target.arch}" * (gpu.target.arch != gpu.hardware.arch)
        return f"{ordinal}: {gpu.name}, {gpu.hardware.arch}, {gpu.sm_count} SMs{guise}"

    try:
        count = driver.with_nvrtc().query("cuDeviceGetCount", c_int).value
    except pytile.BackendError:  # which the line above has given
        return "none that pytile can use"
    return "\n".join(_attempt(describe, ordinal)[0] for ordinal in range(count))


def _backend() -> str:
    backend = backends.choose()
    return f"{backend.name}, for {backend.target.arch}" + ", because there is no GPU to use" * bool(backend.excuse)


def _folder(path: Path | None, pattern: str, variable: str, limit: int | None = None) -> str:
    if path is None:
        return f"nowhere, as there is no home folder; set {variable}"
    if limit == 0:
        return "off, because PYTILE_CACHE_MAX_BYTES is 0"
    nearest = next(folder for folder in (path, *path.absolute().parents) if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return f"{path} cannot be written, so nothing is kept; set {variable} to a folder that can"
    sizes = [file.stat().st_size for file in path.glob(pattern)]
    used = f", {sum(sizes) / 2**20:.1f} of {limit / 2**20:.0f} MiB" if limit else ""
    return f"{path}: {len(sizes)} entries{used}"


def _settings() -> str:
    return " ".join(f"{k}={shlex.quote(v)}" for k, v in sorted(os.environ.items()) if k.startswith("PYTILE_")) or "none"


def _scan(x: Any) -> Any:
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(1, threads=96):
        tile = T.alloc_shared(x.shape, x.dtype)
        T.copy(x, tile)
        T.cumsum(tile)
        T.copy(tile, y)
    return y


def _check() -> str:
    x = np.arange(1000, dtype="int32")
    if not np.array_equal(pytile.kernel(_scan)(x), x.cumsum()):
        raise pytile.InternalError("a small scan gave a wrong result, which is a bug in pytile")
    return f"a small scan gave the right result on the {backends.choose().name} back end"


def _attempt(report: Callable[..., str], *args: object) -> tuple[str, bool]:
    """The errors of pytile say what to do."""
    try:
        return report(*args), True
    except (pytile.Error, OSError) as error:
        return str(error), False


def main() -> int:
    """The exit status is 0 if kernels run, on whichever back end."""
    logging.getLogger("pytile").setLevel(logging.ERROR)  # the report says which back end runs
    reports: dict[str, Callable[[], str]] = {
        "pytile": lambda: f"{pytile.__version__} in {Path(__file__).parent}",
        "Python": lambda: f"{platform.python_version()} on {sys.platform} {platform.machine()}; {_packages()}",
        "NVRTC": lambda: "{}.{}".format(*nvrtc.version()),
        "Driver": _driver,
        "GPUs": _gpus,
        "Emulator": lambda: f"builds with {shlex.join(toolchain.compiler())}",
        "Back end": _backend,
        "Cache": lambda: _folder(cache.directory(), f"v{cache.FORMAT}/*/*", "PYTILE_CACHE_DIR", cache.max_bytes()),
        "Tuning": lambda: _folder(_store.directory(), "v*/*.json", "PYTILE_TUNING_DIR"),
        "Settings": _settings,
        "Check": _check,
    }
    for title, report in reports.items():
        text, succeeded = _attempt(report)
        print(f"{title:10}" + text.replace("\n", "\n" + " " * 10), flush=True)
    return 0 if succeeded else 1


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m pytile", description=__doc__).parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has a code page, which may lack a path's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())
