"""TileLang's other ways to call: a whole kernel in CUDA C, and TVM's intrinsics by name."""

from __future__ import annotations

import importlib
import os
import re
from pathlib import Path
from typing import Any

import pytile.language as T
from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.buffers import Array
from pytile.frontend.builder import current
from pytile.frontend.values import Value, describe, is_scalar

__all__ = ["CUDASourceCodeKernel", "call_intrin"]

_OF_A_KERNEL = re.compile(r"\b__(?:launch_bounds|cluster_dims|maxnreg)__\s*\((?:[^()]|\([^()]*\))*\)|__grid_constant__")
_ENTRY = re.compile(r"\b__global__\b[^(]*?(\w+)\s*\(([^)]*)\)")
# The intrinsics that take just what the function of the same name does.
_INTRINSICS = """
    exp exp2 exp10 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh atan2 erf
    sigmoid floor ceil trunc round nearbyint fabs pow fmod copysign hypot ldexp nextafter isnan isinf isfinite popcount
    clz shift_left shift_right bitwise_and bitwise_or bitwise_xor bitwise_not if_then_else likely isnullptr address_of
    handle_add_byte_offset tvm_access_ptr tvm_storage_sync sync_grid sync_warp fence_proxy_async pdl_sync pdl_trigger
    __exp __exp10 __log __log2 __log10 __sin __cos __tan __ldg __ffs __fns warp_reduce_sum warp_reduce_max
    warp_reduce_min warp_reduce_bitand warp_reduce_bitor
""".split()


def CUDASourceCodeKernel(
    *blocks: object,
    threads: object = None,
    source_code_or_path: str | os.PathLike[str],
    entry_name: str = "main_kernel",
    cluster_dims: object = None,
    prelude: str | None = None,
) -> None:
    """Launch a `__global__` function on the tensor parameters, in the order of their names, and then their sizes.

    It becomes a device function that every thread of a `T.Kernel` calls.
    """
    builder = current("T.CUDASourceCodeKernel")
    text = _OF_A_KERNEL.sub(lambda found: "\n" * found[0].count("\n"), _text_of(source_code_or_path))
    entries = {name: parameters.split(",") for name, parameters in _ENTRY.findall(text)}
    if entry_name not in entries:
        raise CompileError(f"the source has no kernel {entry_name!r}. Available entries: {', '.join(entries)}")
    tensors = [each for each in builder.parameters.declared.values() if isinstance(each, ir.Buffer)]
    sizes = {size for tensor in tensors for size in tensor.shape + tensor.strides if isinstance(size, ir.Var)}
    given: list[Any] = [*sorted(tensors, key=lambda each: each.name), *sorted(sizes, key=lambda each: each.name)]
    declared = [parameter for parameter in entries[entry_name] if parameter.strip() not in ("", "void")]
    if len(declared) > len(given):
        names = ", ".join(each.name for each in given)
        raise CompileError(f"`{entry_name}` has {len(declared)} parameters, but is launched with ({names})")
    with T.Kernel(*(blocks or (1,)), threads=threads, cluster_dims=cluster_dims, prelude=prelude):
        T.import_source(re.sub(r"\b__global__\b", "__device__", text))
        operands = [
            Value(each, builder.root)
            if isinstance(each, ir.Var)
            else T.access_ptr(Array(each, builder.root), "r" if re.search(r"\bconst\b[^*]*\*[^*]*$", kind) else "rw")
            for each, kind in zip(given, declared)
        ]
        T.call_extern("handle", f"pt::launched<{entry_name}>", *operands)


def _text_of(source: object) -> str:
    if not isinstance(source, (str, os.PathLike)):
        raise CompileError(f"source_code_or_path is CUDA C, or the path of a file of it; not {describe(source)}")
    if isinstance(source, str) and "__global__" in source:
        return source
    try:
        return Path(source).expanduser().read_text(encoding="utf-8")
    except OSError as error:
        raise CompileError(f"source_code_or_path has no `__global__` function, and is no file: {error}") from None


def call_intrin(
    dtype: object, func_name: object, *args: object, annotations: object = None, span: object = None
) -> Any:
    name = str(func_name).rpartition(".")[2]
    if name == "reinterpret":
        args = (*args, dtype)
    elif name not in _INTRINSICS or annotations:
        raise CompileError(f"T.call_intrin does not know {func_name!r}; call the function of T that stands for it")
    result = getattr(importlib.import_module("tilelang.language"), name)(*args)
    return T.cast(result, dtype) if is_scalar(result) and dtype not in ("handle", "void", "") else result


class Op:
    """TVM's handle on an intrinsic, which here is its name."""

    get = str
