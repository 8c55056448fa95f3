"""Time from definition to first result, with empty caches in a warm process; and the cost of one call."""

from __future__ import annotations

import functools
import gc
import importlib
import os
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import pytile
import pytile.language as T
from benchmarks import peers, tiles, workloads
from benchmarks.measure import check, seconds
from benchmarks.tables import Table

CALLS = 2000
_ROWS, _SQUARE, _HEADS = (4096, 8192), (4096, 4096), (2, 32, 4096, 128)
_OPERANDS = [(4096, 2048), (2048, 4096), _SQUARE]
# A workload, the shapes of its tensors, its sizes and its tile.
KERNELS = [
    ("vector_add", [1 << 24] * 3, (1 << 24,), {"threads": 256}),
    ("row_scan", [_ROWS] * 2, _ROWS, {}),
    ("softmax", [_ROWS] * 2, _ROWS, {}),
    ("transpose", [_SQUARE] * 2, _SQUARE, {}),
    ("matmul", _OPERANDS, (*_SQUARE, 2048), tiles.HOPPER_MATMUL),
    ("attention", [_HEADS] * 4, (*_HEADS, True), tiles.HOPPER_ATTENTION),
    ("matmul", _OPERANDS, (*_SQUARE, 2048), tiles.MATMUL),
    ("attention", [_HEADS] * 4, (*_HEADS, False), tiles.ATTENTION),
]


def _is_portable(tile: dict[str, int]) -> bool:
    return tile in (tiles.MATMUL, tiles.ATTENTION)


@functools.cache
def warm_up() -> bool:
    """Have each compiler load its libraries. Tells whether TileLang is among them."""
    a, b, c = (torch.randn(77, device="cuda") for _ in range(3))
    peers.pytile_kernel("vector_add", 77)(a, b, c)
    if triton := peers.triton_kernels():
        triton.vector_add[(1,)](a, b, c, 7, 8)
    return peers.tilelang_kernel("vector_add", 77) is not None


def _triton_scan(triton: Any) -> float:
    x, y = torch.randn(2, *_ROWS, device="cuda")
    taken = seconds(partial(triton.row_scan[(len(x),)], x, y, _ROWS[1], num_warps=8))
    check(y, x.double().cumsum(1), 1e-5)
    return taken


def _compile_times(workload: str, shapes: list[Any], sizes: tuple[Any, ...], tile: dict[str, int]) -> list[object]:
    has_tilelang, triton = warm_up(), peers.triton_kernels()
    dtype = torch.float16 if workload in ("softmax", "matmul", "attention") else torch.float32
    tensors = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
    configs = tiles.PORTABLE if _is_portable(tile) else None
    ours = seconds(lambda: peers.pytile_kernel(workload, *sizes, pass_configs=configs, **tile)(*tensors))
    theirs = seconds(lambda: peers.tilelang_kernel(workload, *sizes, **tile)(*tensors)) if has_tilelang else None
    programs = [getattr(workloads, workload)(*sizes, **tile) for _ in range(5)]
    gc.collect()
    lowerings = timeit.repeat(lambda: pytile.compile(programs.pop(), pass_configs=configs), gc.enable, number=1)
    in_triton = _triton_scan(triton) if triton and workload == "row_scan" else None
    return [f"{ours:.3f}", f"{statistics.median(lowerings):.3f}", theirs, in_triton]


@pytile.kernel
def _add(a, b, c, block: int = 1024):
    with T.Kernel(T.ceildiv(a.shape[0], block), threads=128) as bx:
        for i in T.Parallel(block):
            c[bx * block + i] = a[bx * block + i] + b[bx * block + i]


_CALLERS = (
    "pytile, through the decorator",
    "pytile, a compiled kernel",
    "pytile, through the decorator, on CuPy's arrays",
    "pytile, through the decorator, on Numba's arrays",
    "Triton, through the decorator",
    "TileLang, a compiled kernel",
    "`torch.add(out=)`",
)


def _microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS * 1e6


@functools.cache
def _operands() -> list[torch.Tensor]:
    return [torch.randn(1024, device="cuda") for _ in range(3)]


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def _on_views(module: str, view: str) -> Callable[[], object] | None:
    """A call on another library's views of the operands, of a function that has met no other arrays."""
    if not (library := _optional(module)):
        return None
    add, (a, b, c) = pytile.kernel(_add.__wrapped__), map(getattr(library, view), _operands())
    return lambda: add(a, b, c)


@functools.cache
def _callers() -> dict[str, Callable[[], object]]:
    a, b, c = _operands()
    compiled, theirs = (build("vector_add", 1024) for build in (peers.pytile_kernel, peers.tilelang_kernel))
    triton = peers.triton_kernels()
    calls = [
        lambda: _add(a, b, c),
        lambda: compiled(a, b, c),
        _on_views("cupy", "asarray"),
        _on_views("numba.cuda", "as_cuda_array"),
        triton and (lambda: triton.vector_add[(1,)](a, b, c, 1024, 1024)),
        theirs and (lambda: theirs(a, b, c)),
        lambda: torch.add(a, b, out=c),
    ]
    return {name: call for name, call in zip(_CALLERS, calls, strict=True) if call}


@functools.cache
def _call_costs() -> dict[str, str]:
    """All the callers take turns, so that they meet the same host."""
    (a, b, c), present = _operands(), _callers()
    rounds: dict[str, list[float]] = {name: [] for name in present}
    for name, call in list(present.items()) * 9:
        c.zero_()
        call()
        check(c, a + b, 0)
        rounds[name].append(_microseconds(call))
    return {name: f"{statistics.median(times):.1f}" for name, times in rounds.items()}


@pytile.fuse
def _reversed_sum(a, b):
    return (a + b).T


def _inside_jit(count: int, is_ours: bool) -> str | None:
    """A function of `count` dependent kernels. The barrier keeps XLA from making one of its own."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not (jax := _optional("jax")) or jax.default_backend() != "gpu":
        return None

    @jax.jit
    def chain(a: Any, b: Any) -> Any:
        for _ in range(count):
            a = _reversed_sum(a, b) if is_ours else jax.lax.optimization_barrier((a + b).T)
        return a

    ones, times = jax.numpy.ones((32, 32)), []
    assert (chain(ones, ones) == 1 + count).all()
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(CALLS // 4):
            result = chain(ones, ones)
        result.block_until_ready()
        times.append((time.perf_counter() - start) / (CALLS // 4) * 1e6)
    return f"{statistics.median(times):.1f}"


def call_tables() -> Iterator[Table]:
    rows = {name: [lambda name=name: _call_costs().get(name)] for name in _CALLERS}
    yield Table("One call, in microseconds", ["Call", "Time"], rows, cold=_callers)
    rows = {str(count): [partial(_inside_jit, count, is_ours) for is_ours in (True, False)] for count in (1, 20)}
    yield Table("One call of a `jax.jit` function, in microseconds", ["Kernels", "pytile's", "XLA's own"], rows)


def report() -> Iterator[Table]:
    rows = {
        f"`{kernel[0]}`" + ", with cp.async and mma.sync" * _is_portable(kernel[3]): [partial(_compile_times, *kernel)]
        for kernel in KERNELS
    }
    columns = ["Kernel", "pytile", "Its lowering alone", "TileLang", "Triton"]
    yield Table("Definition to first result, in seconds", columns, rows, cold=warm_up)
    yield from call_tables()
