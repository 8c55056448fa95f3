"""TileLang's small host-side helpers."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

import pytile
import pytile.language as T
from pytile import ir
from pytile.api.jit import JITFunction
from pytile.compat._facades import Facade
from pytile.compat._keywords import with_barriers
from pytile.compat._targets import target_text
from pytile.core.dtypes import DType
from pytile.frontend import PrimFunc
from pytile.frontend.values import is_scalar
from pytile.irtools import visit
from pytile.profiler import TensorSupplyType, _inputs
from pytile.runtime import arrays
from pytile.support.tracebacks import entry_point
from pytile.testing import _tolerances, assert_close
from pytile.testing._compare import Expected, dtype_name

__version__ = "0.1.15"  # the release whose language this follows
TILELANG_CACHE_DIR = os.environ.get("TILELANG_CACHE_DIR", os.path.expanduser("~/.tilelang/cache"))
_JIT_OPTIONS = "out_idx execution_backend target_host verbose pass_configs debug_root_path compile_flags".split()
logger = logging.getLogger("pytile")


@entry_point
def jit(*function: Any, func: object = None, target: object = None, **options: Any) -> Any:
    """Where the target is not supported, that is an error when the function is used, as it is in TileLang."""
    function += () if func is None else (func,)
    try:
        pytile.jit(target=target_text(target))
    except pytile.CompileError as error:
        refused = _Refused(error.message)
        return refused if function else lambda _: refused
    decorate = pytile.jit(target=target_text(target), **with_barriers(options))

    @entry_point
    def described(function: Any) -> Any:
        if isinstance(decorated := decorate(function), JITFunction):
            vars(decorated).update(dict.fromkeys(_JIT_OPTIONS), target=target, **options)
        return decorated

    return described(*function) if function else described


class _Refused:
    def __init__(self, message: str) -> None:
        self._message = message

    @entry_point
    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise pytile.CompileError(self._message)

    compile = get_kernel_source = get_tir = __call__


@entry_point
def compile(
    func: Any = None, out_idx: Any = None, execution_backend: object = None, target: object = None, **options: Any
) -> pytile.JITKernel:
    options["execution_backend"] = execution_backend
    return pytile.compile(func, out_idx, target_text(target), **with_barriers(options))


class JITKernel(metaclass=Facade):
    """`pytile.JITKernel`, whose constructor is `compile`."""

    make = staticmethod(compile)
    holds = staticmethod(lambda thing: isinstance(thing, pytile.JITKernel))


def cdiv(a: Any, b: Any) -> Any:
    """`T.ceildiv`, of arrays too."""
    return T.ceildiv(a, b) if is_scalar(a) and is_scalar(b) else (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    return 1 << (int(x) - 1).bit_length()


def disable_cache() -> None:
    """Nothing: pytile's cache is keyed by the generated text, so it cannot serve a stale kernel."""


enable_cache = clear_cache = disable_cache


def is_cache_enabled() -> bool:
    return True


def set_log_level(level: str | int) -> None:
    logger.setLevel(level.upper() if isinstance(level, str) else level)


def apply_simplify(function: PrimFunc, inline_let: bool = False) -> PrimFunc:
    """The program without the tensor parameters that it makes no use of, as in TileLang."""
    program = function.program
    used = {*program.results, *(access.buffer.storage for access in visit.accesses(program.body))}
    params = tuple(
        param
        for param in program.params
        if not isinstance(param, ir.Buffer) or param in used or visit.variables(*param.shape, *param.strides)
    )
    return replace(function, program=replace(program, params=params))


def simplify_prim_func(prim_func: Callable[..., PrimFunc]) -> Callable[..., PrimFunc]:
    """Decorate a function that makes a program, so that `apply_simplify` is applied to that."""

    @functools.wraps(prim_func)
    def factory(*args: Any, **kwargs: Any) -> PrimFunc:
        return apply_simplify(prim_func(*args, **kwargs))  # by this name, `jit` knows a factory

    return factory


@entry_point
def par_compile(
    funcs: Iterable[PrimFunc], *args: Any, num_workers: int | None = None, ignore_error: bool = False, **options: Any
) -> list[pytile.JITKernel | None]:
    """`compile` for each program, in threads. With `ignore_error`, one that does not compile gives None."""
    builds = (functools.partial(compile, program, *args, **options) for program in funcs)
    return in_threads(builds, num_workers, (pytile.CompileError,) if ignore_error else ())


def in_threads(builds: Iterable[Callable[[], Any]], workers: int | None, ignored: Any = ()) -> list[Any]:
    """The kernel that each function gives, taken through NVRTC; None where that raises one of `ignored`."""

    def finish(build: Callable[[], Any]) -> Any:
        with suppress(*ignored):
            (kernel := build()).get_ptx()
            return kernel

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(finish, builds))


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[Any], Any]:
    """A function that makes a random tensor for one of a kernel's `params`."""
    return lambda param: _inputs.make([param], supply_type, "make that tensor yourself")[0]


def determine_fp8_type(fp8_format: str = "e4m3", device: object = None) -> DType:
    if fp8_format not in ("e4m3", "e5m2"):
        raise ValueError(f'fp8_format must be "e4m3" or "e5m2", not {fp8_format!r}')
    return T.float8_e4m3fn if fp8_format == "e4m3" else T.float8_e5m2


def determine_torch_fp8_type(fp8_format: str = "e4m3", device: object = None) -> Any:
    return determine_fp8_type(fp8_format).as_torch()


def map_torch_type(intype: object) -> Any:
    return T.dtype(intype).as_torch()


def is_float8_dtype(dtype: object) -> bool:
    return str(dtype).removeprefix("torch.").startswith("float8")


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float | None = None,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> bool:
    """`pytile.testing.assert_close` with TileLang's defaults, which let one element in a thousand differ.

    Its `atol` of 0.001 shrinks with the expected values, if all of them are under 1.
    """
    __tracebackhide__ = True
    if check_device or check_stride:
        a, b = (_place_and_strides(each) for each in (tensor_a, tensor_b))
        for what, is_checked, ours, theirs in zip(("device", "strides"), (check_device, check_stride), a, b):
            if is_checked and ours != theirs:
                raise AssertionError(f"{base_name} has the {what} {ours}, but {ref_name} has {theirs}")
    if atol is None:
        atol = _tolerances.shrunk(1e-3, dtype_name(tensor_a, base_name), Expected(tensor_b))
    options = {"equal_nan": equal_nan, "max_mismatched_ratio": max_mismatched_ratio, "check_dtype": check_dtype}
    assert_close(tensor_a, tensor_b, rtol, atol, **options)  # type: ignore[arg-type]
    return True


def _place_and_strides(value: Any) -> tuple[str, tuple[int, ...]]:
    """A sparse tensor is refused, so layouts are always equal."""
    array = arrays.describe(value if arrays.library_of(value) else np.asarray(value), "tensor")
    return "cpu" if array.device is None else f"cuda:{array.device}", array.strides
