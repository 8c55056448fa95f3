"""`tilelang.tools.Analyzer`, over pytile's count of a program's work."""

from __future__ import annotations

from dataclasses import dataclass

from pytile.compat._targets import CUDA
from pytile.errors import CompileError
from pytile.frontend import PrimFunc
from pytile.frontend.values import describe
from pytile.irtools.work import count_work
from pytile.support.tracebacks import entry_point


@dataclass(frozen=True)
class AnalysisResult:
    """The time, in seconds, is that of the bytes at the memory's peak; None without a GPU.

    The driver does not tell the peak of the tensor cores, so `expected_tflops` is None.
    """

    total_flops: int
    total_global_bytes: int
    estimated_time: float | None
    expected_tflops: float | None
    expected_bandwidth_GBps: float | None


class Analyzer:
    @classmethod
    @entry_point
    def analysis(cls, fn: PrimFunc, device: CUDA) -> AnalysisResult:
        if not isinstance(fn, PrimFunc):
            raise CompileError(f"the Analyzer takes a @T.prim_func, or what `get_tir` gives; not {describe(fn)}")
        (flops, size), rate = count_work(fn.program), device.bytes_per_second
        return AnalysisResult(flops, size, rate and size / rate, None, rate and rate / 1e9)
