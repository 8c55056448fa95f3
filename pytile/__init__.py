"""pytile: a tile-level GPU kernel language in pure Python.

Write kernels with `pytile.language`, and decorate them with `pytile.kernel`. `pytile.ops` has some ready made.
"""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from pytile.errors import ArgumentError, BackendError, CompileError, Error, InternalError, KernelFault
from pytile.pass_configs import PassConfigKey
from pytile.version import VERSION as __version__

if _typing.TYPE_CHECKING:
    from pytile import language, ops
    from pytile.compiled import JITKernel
    from pytile.jit import compile, jit, kernel

__all__ = [
    "ArgumentError",
    "BackendError",
    "CompileError",
    "Error",
    "InternalError",
    "JITKernel",
    "KernelFault",
    "PassConfigKey",
    "__version__",
    "compile",
    "jit",
    "kernel",
    "language",
    "ops",
]


def __getattr__(name: str) -> object:
    if name in ("language", "ops"):
        return _importlib.import_module(f"pytile.{name}")
    if name in ("JITKernel", "compile", "jit", "kernel"):
        module = _importlib.import_module("pytile.jit")
        globals().update({name: getattr(module, name) for name in ("JITKernel", "compile", "jit", "kernel")})
        return globals()[name]
    raise AttributeError(f"module 'pytile' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
