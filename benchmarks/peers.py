"""The compilers and libraries that are compared. Each that is not part of torch is None where it is not installed."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import pytile
from benchmarks import measure, workers, workloads

_HERE = Path(__file__).parent


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@functools.cache
def on_tilelang(source: Path) -> Any:
    """A module of kernels, with TileLang in pytile's place in its imports; None if that is missing."""
    if importlib.util.find_spec("tilelang") is None:
        return None
    path = Path(_scratch().name, f"tilelang_{source.name}")
    text = source.read_text().replace("import pytile\n", "import tilelang as pytile\n")
    path.write_text(text.replace("import pytile.language", "import tilelang.language"))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    logging.getLogger("tilelang").setLevel(logging.CRITICAL)
    return module


def pytile_kernel(workload: str, *args: object, pass_configs: Any = None, **kwargs: object) -> Any:
    return pytile.compile(getattr(workloads, workload)(*args, **kwargs), pass_configs=pass_configs)


def tilelang_kernel(workload: str, *args: object, **kwargs: object) -> Any:
    """A workload compiled by TileLang; None if that is missing."""
    if (ported := on_tilelang(_HERE / "workloads.py")) is None:
        return None
    import tilelang

    return tilelang.compile(getattr(ported, workload)(*args, **kwargs))


def _inductor(graph: Any, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """torch.compile's default back end, except that a rehearsal runs nothing.

    Inductor times its candidate kernels in the first run, and would choose badly on a GPU that others are using.
    Its own timer runs each at least seven times, and some of its scans take a second.
    """
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmarker.benchmark_gpu = lambda work, **options: measure.fastest(work)
    compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)
    return lambda *arguments: [None] if workers.rehearsing else compiled(*arguments)


@functools.cache
def torch_compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A function of one result, compiled afresh for each shape and dtype."""
    compiled = torch.compile(function, backend=_inductor, dynamic=False, fullgraph=True)
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    return compiled


@functools.cache
def triton_kernels() -> Any:
    if importlib.util.find_spec("triton") is None:
        return None
    from benchmarks import triton_kernels

    return triton_kernels


@functools.cache
def _cub() -> ctypes.CDLL | None:
    if shutil.which("nvcc") is None:
        return None
    library = Path(_scratch().name, "cub_scan.so")
    command = ["nvcc", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC", "-o", library, _HERE / "cub_scan.cu"]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(library))


def cub_scan(op: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """CUB's inclusive scan of a float32 vector. Building it needs nvcc."""
    if (library := _cub()) is None:
        return None
    scratch = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")

    def scan(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, y, scratch)]
        if library.scan(op == "cummax", *pointers, ctypes.c_size_t(scratch.numel()), x.numel()):
            raise RuntimeError("CUB's scan failed")
        return y

    return scan
