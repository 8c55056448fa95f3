"""How the ready-made kernels are compiled: each for the GPU of its arrays, when it first meets them."""

from __future__ import annotations

from typing import Any

from pytile.api.compiled import JITKernel
from pytile.core.options import Options
from pytile.frontend import PrimFunc


def compile_lazily(function: PrimFunc, **options: Any) -> JITKernel:
    """`pytile.compile` would lower it at once for the current GPU, which may be another."""
    return JITKernel(function.program, function.returns, None, Options(**options), lazy=True)
