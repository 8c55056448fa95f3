"""pytile: a tile-level GPU kernel language in pure Python.

Write kernels with `pytile.language`, and decorate them with `pytile.kernel`. `pytile.ops` has some ready made.
"""

from __future__ import annotations

import importlib as _importlib
import sys as _sys
import types as _types
import typing as _typing

from pytile.errors import ArgumentError, BackendError, CompileError, Error, InternalError, KernelFault
from pytile.version import VERSION as __version__

if _typing.TYPE_CHECKING:
    from pytile import autotuner, language, ops, profiler, testing
    from pytile import torch as torch  # not in __all__, where it would hide torch itself
    from pytile.autotuner import autotune
    from pytile.backends import device_properties
    from pytile.compiled import JITKernel
    from pytile.fusion import TransposeParams, fuse
    from pytile.jit import compile, jit, kernel
    from pytile.pass_configs import PassConfigKey
    from pytile.profiler import TensorSupplyType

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
    "device_properties",
    "fuse",
    "jit",
    "kernel",
    "language",
    "ops",
    "profiler",
    "testing",
]

# Each of these names is imported from its module when it is first used, and so is each module.
_HOMES = {
    "JITKernel": "compiled",
    "PassConfigKey": "pass_configs",
    "TensorSupplyType": "profiler",
    "autotune": "autotuner",
    "device_properties": "backends",
    **dict.fromkeys(["TransposeParams", "fuse"], "fusion"),
    **dict.fromkeys(["compile", "jit", "kernel"], "jit"),
}


class _Package(_types.ModuleType):
    def __getattr__(self, name: str) -> object:
        home = f"pytile.{_HOMES.get(name, name)}"
        try:
            module = _importlib.import_module(home) if name.isidentifier() and name[0] != "_" else None
        except ModuleNotFoundError as error:
            if error.name != home:
                raise
            module = None
        if module is None:
            raise AttributeError(f"module 'pytile' has no attribute {name!r}")
        return vars(self).setdefault(name, getattr(module, name) if name in _HOMES else module)

    def __setattr__(self, name: str, value: object) -> None:
        """Importing a module binds its name here, and the module `jit` must not take the decorator's place."""
        if not (name in _HOMES and isinstance(value, _types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


_sys.modules[__name__].__class__ = _Package
