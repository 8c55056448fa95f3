"""pytile: a tile-level GPU kernel language in pure Python.

Write kernels with `pytile.language`, and decorate them with `pytile.kernel`. `pytile.ops` has some ready made.
"""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from pytile.compiled import JITKernel
from pytile.errors import ArgumentError, BackendError, CompileError, Error, InternalError, KernelFault
from pytile.jit import compile, jit, kernel
from pytile.pass_configs import PassConfigKey
from pytile.profiler import TensorSupplyType
from pytile.version import VERSION as __version__

if _typing.TYPE_CHECKING:
    from pytile import autotuner, language, ops, profiler, testing
    from pytile.autotuner import autotune
    from pytile.fusion import TransposeParams, fuse

__all__ = [
    "ArgumentError",
    "BackendError",
    "CompileError",
    "Error",
    "InternalError",
    "JITKernel",
    "KernelFault",
    "PassConfigKey",
    "TensorSupplyType",
    "TransposeParams",
    "__version__",
    "autotune",
    "autotuner",
    "compile",
    "fuse",
    "jit",
    "kernel",
    "language",
    "ops",
    "profiler",
    "testing",
]


def __getattr__(name: str) -> object:
    if name in ("autotuner", "language", "ops", "profiler", "testing"):
        return _importlib.import_module(f"pytile.{name}")
    if name == "torch":  # not in __all__, where it would hide torch itself
        return _importlib.import_module("pytile.torch")
    if name in ("fuse", "TransposeParams"):
        return getattr(_importlib.import_module("pytile.fusion"), name)
    if name == "autotune":
        return _importlib.import_module("pytile.autotuner").autotune
    raise AttributeError(f"module 'pytile' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
