"""pytile: a tile-level GPU kernel language in pure Python.

Write kernels with `pytile.language`, and decorate them with `pytile.kernel`. `pytile.ops` has some ready made.
"""

from __future__ import annotations

import importlib as _importlib
import importlib.util as _util
import typing as _typing

from pytile.errors import ArgumentError, BackendError, CompileError, Error, ExportError, InternalError, KernelFault
from pytile.version import VERSION as __version__

if _typing.TYPE_CHECKING:
    from pytile import autotuner, language, ops, profiler, testing
    from pytile import torch as torch  # not in __all__, where it would hide torch itself
    from pytile.aot import export, load_export
    from pytile.api.compiled import JITKernel
    from pytile.api.jit import compile, jit, kernel
    from pytile.api.pass_configs import PassConfigKey
    from pytile.api.strings import from_source
    from pytile.autotuner import autotune
    from pytile.backends import device_properties
    from pytile.fusion import TransposeParams, fuse
    from pytile.profiler import TensorSupplyType

__all__ = [
    "ArgumentError",
    "BackendError",
    "CompileError",
    "Error",
    "ExportError",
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
    "export",
    "from_source",
    "fuse",
    "jit",
    "kernel",
    "language",
    "load_export",
    "ops",
    "profiler",
    "testing",
]

# Each of these names is imported from its module when it is first used, and so is each module.
_HOMES = {
    "JITKernel": "api.compiled",
    "PassConfigKey": "api.pass_configs",
    "TensorSupplyType": "profiler",
    "autotune": "autotuner",
    "device_properties": "backends",
    "from_source": "api.strings",
    **dict.fromkeys(["export", "load_export"], "aot"),
    **dict.fromkeys(["TransposeParams", "fuse"], "fusion"),
    **dict.fromkeys(["compile", "jit", "kernel"], "api.jit"),
}


def __getattr__(name: str) -> object:
    home = f"pytile.{_HOMES.get(name, name)}"
    if not name.isidentifier() or name[0] == "_" or _util.find_spec(home) is None:
        raise AttributeError(f"module 'pytile' has no attribute {name!r}")
    module = _importlib.import_module(home)
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return __all__
