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
from pytile.version import VERSION as __version__

if _typing.TYPE_CHECKING:
    from pytile import language, ops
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
    "TransposeParams",
    "__version__",
    "compile",
    "fuse",
    "jit",
    "kernel",
    "language",
    "ops",
]


def __getattr__(name: str) -> object:
    if name in ("language", "ops"):
        return _importlib.import_module(f"pytile.{name}")
    if name in ("fuse", "TransposeParams"):
        return getattr(_importlib.import_module("pytile.fusion"), name)
    raise AttributeError(f"module 'pytile' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
