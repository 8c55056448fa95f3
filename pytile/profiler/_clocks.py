"""Time single runs of a function: between CUDA events with L2 flushed, or by the wall clock."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from ctypes import c_float, c_void_p
from functools import partial
from typing import Any, NamedTuple

from pytile import backends
from pytile.errors import BackendError
from pytile.runtime import arrays, driver
from pytile.runtime.driver import Device

FLUSH_MIB = 256  # several times any GPU's L2
_BATCH = 256  # runs between waits, which bounds the number of events

Work = Callable[[], object]


class Job(NamedTuple):
    """What is timed, what comes before each run untimed, and its GPU and stream if they are known."""

    work: Work
    reset: Work = lambda: None
    ordinal: int | None = None
    stream: int | None = None


Clock = Callable[[Job, int], list[float]]  # the milliseconds of each of that many runs


def cuda_torch() -> Any:
    """torch, if the program has imported it and it can use a GPU."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_available() else None


def current_stream(device: Device) -> int:
    """The stream on which the program's array library would now work."""
    if (torch := cuda_torch()) and torch.cuda.is_initialized():
        if stream := arrays.TORCH.stream(device.ordinal):
            return stream
    return arrays.CUPY.stream(device.ordinal) if sys.modules.get("cupy") else 0


def refuse_capture(device: Device | None, stream: int | None = None) -> None:
    with device.current() if device else nullcontext():
        if device and device.is_capturing(current_stream(device) if stream is None else stream):
            raise BackendError("nothing can be timed or tuned while a CUDA graph is captured; make one call beforehand")


@contextmanager
def clock(kind: str, ordinal: int | None, stream: int | None = None, flush_mib: float = FLUSH_MIB) -> Iterator[Clock]:
    """The clock that `do_bench` calls `kind`, or the nearest that this process has. None means the current one."""
    device = backends.choose(ordinal).device
    if device is None:
        with suppress(BackendError):  # kernels are kept off the GPU, but other work may not be
            device = driver.get().device(ordinal)
        kind = "wall"
    if device is None:
        yield partial(_wall, lambda: None)
        return
    with device.current(), ExitStack() as resources:
        stream = current_stream(device) if stream is None else stream
        refuse_capture(device, stream)
        flush_bytes = int(flush_mib * 2**20)
        if kind == "wall":
            yield partial(_wall, partial(device.driver.call, "cuCtxSynchronize"))
        elif kind == "cupti" and cuda_torch():
            yield _Cupti(device, flush_bytes)
        else:
            events = _Events(device, c_void_p(stream), flush_bytes, resources)
            yield _Graphs(events) if kind == "cudagraph" and cuda_torch() else events


def _wall(wait: Work, job: Job, runs: int) -> list[float]:
    """The host's time, with a wait for the GPU at each end if there is one."""
    times = []
    for _ in range(runs):
        job.reset()
        wait()
        start = time.perf_counter()
        job.work()
        wait()
        times.append((time.perf_counter() - start) * 1e3)
    return times


class _Events:
    """The GPU's time. The flush keeps the GPU busy while the host launches, so a quick launch is not counted."""

    def __init__(self, device: Device, stream: c_void_p, flush_bytes: int, resources: ExitStack) -> None:
        self.driver, self.stream, self.resources = device.driver, stream, resources
        self.device, self.flush_bytes = device, flush_bytes
        self.scratch = resources.enter_context(device.memory(flush_bytes)) if flush_bytes else 0
        self.pairs: list[tuple[c_void_p, c_void_p]] = []

    def _event(self) -> c_void_p:
        event = self.driver.query("cuEventCreate", c_void_p, 0)
        self.resources.callback(self.driver.library.cuEventDestroy_v2, event)
        return event

    def __call__(self, job: Job, runs: int) -> list[float]:
        call, times = self.driver.call, list[float]()
        self.pairs += [(self._event(), self._event()) for _ in range(min(runs, _BATCH) - len(self.pairs))]
        while pairs := self.pairs[: runs - len(times)]:
            for start, end in pairs:
                job.reset()
                if self.flush_bytes:
                    self.device.clear(self.scratch, self.flush_bytes, self.stream.value or 0)
                call("cuEventRecord", start, self.stream)
                job.work()
                call("cuEventRecord", end, self.stream)
            call("cuEventSynchronize", pairs[-1][1])
            times += [self.driver.query("cuEventElapsedTime", c_float, *pair).value for pair in pairs]
        return times


class _Graphs:
    """Events around the replay of a CUDA graph, which leaves out the host's gaps between launches."""

    def __init__(self, events: _Events) -> None:
        self.events, self.graphs = events, dict[Work, Any]()

    def __call__(self, job: Job, runs: int) -> list[float]:
        if job.work not in self.graphs:
            torch = cuda_torch()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                job.work()
            self.graphs[job.work] = graph
        return self.events(job._replace(work=self.graphs[job.work].replay), runs)


class _Cupti:
    """The sum of the times that CUPTI records for a run's kernels and copies, through torch's profiler."""

    def __init__(self, device: Device, flush_bytes: int) -> None:
        self.torch = torch = cuda_torch()
        self.scratch = torch.empty(max(flush_bytes // 2, 1), dtype=torch.int16, device=f"cuda:{device.ordinal}")

    def __call__(self, job: Job, runs: int) -> list[float]:
        torch = self.torch
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            for _ in range(runs):
                job.reset()
                self.scratch.bitwise_not_()  # the flush, which also marks the start of a run
                job.work()
                self.scratch[:1].sign_()  # and this marks its end
            torch.cuda.synchronize()
        events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        times, total = [], None
        for event in sorted(events, key=lambda event: event.time_range.start):
            if "bitwise_not" in event.name and "short" in event.name:
                total = 0.0
            elif total is not None and "sign_kernel" in event.name and "short" in event.name:
                times.append(total)
                total = None
            elif total is not None:
                total += event.time_range.elapsed_us() / 1e3
        if not times:
            raise BackendError('CUPTI recorded nothing, as when another profiler is attached; use backend="event"')
        return times
