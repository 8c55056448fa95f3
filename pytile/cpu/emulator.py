"""The emulator: generated CUDA, run on the CPU by a machine that checks every access.

The text is the one that NVRTC gets, with its `Check` statements. The headers with inline PTX have twins, which
with the machine are in `device_headers/host`. The structures below mirror those at the top of its `state.h`.
"""

from __future__ import annotations

import _ctypes
import ctypes
import linecache
import mmap
import os
import struct
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from ctypes import POINTER, c_char, c_char_p, c_int, c_int64, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from pytile import ir
from pytile.cpu import toolchain
from pytile.errors import BackendError, InternalError, KernelFault, Loc
from pytile.irtools import visit
from pytile.target import Target


class Allocation(NamedTuple):
    """Host memory that kernels may touch. Reading a byte of an uninitialised one before writing it is a fault."""

    name: str
    address: int
    nbytes: int
    initialised: bool


class _Allocation(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("address", c_void_p), ("bytes", c_int64), ("written", c_void_p))


class _TileName(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("offset", c_int), ("line", c_int))


class _Request(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("parameters", c_void_p),
        ("grid", c_uint * 3),
        ("threads", c_int),
        ("cluster", c_int),
        ("min_blocks_per_sm", c_int),
        ("shared_bytes", c_int),
        ("allocation_count", c_int),
        ("tile_count", c_int),
        ("allocations", POINTER(_Allocation)),
        ("tiles", POINTER(_TileName)),
        ("seed", c_uint64),
        ("cluster_dims", c_int * 3),
        ("is_cooperative", ctypes.c_bool),
    )


class _Site(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("line", c_int))


class _Report(ctypes.Structure):
    _fields_ = (
        ("site", _Site),
        ("other_site", _Site),
        ("output", c_void_p),
        ("output_bytes", c_int64),
        ("message", c_char * 2048),
    )


_machine_lock = threading.Lock()  # the machine runs one launch at a time


def _free_machine() -> None:
    global _machine_lock
    _machine_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_machine)


def encode_tensor_map(
    address: int, itemsize: int, dims: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int
) -> bytes:
    """The emulator's cuTensorMapEncodeTiled: 128 bytes that `TensorMapFields` of `tma.h` reads.

    Sequences begin with the fastest axis. `strides` are in bytes and leave that axis out; `swizzle` is in bytes.
    """
    rank = len(dims)
    row = box[0] * itemsize if box else 0
    rules = {
        "a rank of 1 to 5": 1 <= rank <= 5,
        "a box of that rank, and one stride fewer": len(box) == len(strides) + 1 == rank,
        "elements of 1, 2, 4 or 8 bytes": itemsize in (1, 2, 4, 8),
        "an address that is a multiple of 16": 0 < address < 2**64 and address % 16 == 0,
        "extents of 1 to 2^32": all(1 <= extent <= 2**32 for extent in dims),
        "strides that are multiples of 16 below 2^40": all(0 <= step < 2**40 and step % 16 == 0 for step in strides),
        "a box of 1 to 256 elements along each axis": all(1 <= extent <= 256 for extent in box),
        "box rows of a multiple of 16 bytes": row % 16 == 0,
        "a swizzle of 0, 32, 64 or 128 bytes": swizzle in (0, 32, 64, 128),
        "box rows no longer than the swizzle": not swizzle or row <= swizzle,
    }
    for rule, holds in rules.items():
        if not holds:
            raise InternalError(
                f"a tensor map needs {rule}: address {address:#x}, {itemsize}-byte elements, extents {tuple(dims)}, "
                f"strides {tuple(strides)}, box {tuple(box)}, swizzle {swizzle}"
            )
    ones = (1,) * (5 - rank)
    fields = (address, *dims, *ones, itemsize, *strides, *ones, *box, *ones, rank, swizzle)
    return struct.pack("=8sQ5q5q5iii4x", b"pt.tiled", *fields)


def load(source: str, functions: Sequence[ir.Function], target: Target, standard: str = "c++17") -> Module:
    """Compile `source`, which defines `functions`."""
    toolchain.compiler()
    with _machine_lock:
        toolchain.machine()
    entries = "".join(
        f'extern "C" __attribute__((visibility("default"))) void pt_enter_{function.name}(void** pt_slots) '
        f"{{ pt::host::enter({function.name}, pt_slots); }}\n"
        for function in functions
    )
    return Module(toolchain.kernels(f"{source}\n{entries}", target.capability, standard), functions)


class Module:
    """Compiled kernels. Their code is unloaded with the last reference to this."""

    def __init__(self, library: ctypes.CDLL, functions: Sequence[ir.Function]) -> None:
        self.entries = {f.name: ctypes.cast(library[f"pt_enter_{f.name}"], c_void_p).value for f in functions}
        self.tiles = {function.name: _tile_names(function) for function in functions}
        # Not at exit, when another thread may still be running the code.
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False

    def run(self, allocations: Iterable[Allocation]) -> closing[Run]:
        """One call of a program: what its launches have initialised carries over from each to the next."""
        return closing(Run(self, allocations))


class Run:
    """The global memory of one call."""

    def __init__(self, module: Module, allocations: Iterable[Allocation]) -> None:
        self._module = module
        self._flags: list[mmap.mmap] = []
        merged = _merge(allocations)
        self._allocations = (_Allocation * len(merged))()
        for slot, allocation in zip(self._allocations, merged, strict=True):
            slot.name, slot.address, slot.bytes = allocation.name.encode(), allocation.address, allocation.nbytes
            if not allocation.initialised:
                self._flags.append(mmap.mmap(-1, allocation.nbytes, flags=mmap.MAP_PRIVATE))
                slot.written = ctypes.addressof(c_char.from_buffer(self._flags[-1]))

    def close(self) -> None:
        self._allocations = (_Allocation * 0)()
        self._flags.clear()

    def launch(self, function: ir.Function, grid: tuple[int, int, int], params: int) -> None:
        """Run a grid to its end. `params` is the address of what cuLaunchKernel takes as `kernelParams`."""
        if min(grid) < 1:
            return
        allocations, tiles = self._allocations, self._module.tiles[function.name]
        request = _Request(
            self._module.entries[function.name], params, tuple(grid), function.threads, function.cluster,
            function.min_blocks_per_sm, function.shared_bytes, len(allocations), len(tiles), allocations, tiles,
            _seed(), function.cluster_dims, function.cooperative,
        )  # fmt: skip
        report = _Report()
        with _machine_lock:
            try:
                _launch_interruptibly(request, report)
            finally:
                if report.output_bytes:
                    sys.stdout.write(ctypes.string_at(report.output, report.output_bytes).decode(errors="replace"))
        if report.message:
            raise _fault(report, function)


def _launch_interruptibly(request: _Request, report: _Report) -> None:
    """Python runs signal handlers only between bytecodes, so the launch gets a thread and this one waits."""
    machine, done = toolchain.machine(), threading.Event()

    def work() -> None:
        machine.pt_launch(ctypes.byref(request), ctypes.byref(report))
        done.set()

    worker = threading.Thread(target=work, name="pytile emulator", daemon=True)
    try:
        worker.start()
        while not done.wait(0.1):  # a signal that lands on the worker does not wake this thread
            pass
    finally:
        # The kernel writes to the caller's arrays, so it must have ended before any exception leaves.
        while not done.is_set() and worker in threading.enumerate():
            with suppress(KeyboardInterrupt):
                machine.pt_stop()
                done.wait(0.005)


def _seed() -> int:
    text = os.environ.get("PYTILE_EMULATE_SEED") or "0"
    try:
        return int(text) % 2**64
    except ValueError:
        raise BackendError(f"PYTILE_EMULATE_SEED must be an integer, not {text!r}") from None


def _merge(allocations: Iterable[Allocation]) -> list[Allocation]:
    """Overlapping allocations as one, so that accesses through different parameters can be seen to race."""
    merged: list[Allocation] = []
    for name, address, nbytes, initialised in sorted(allocations, key=lambda allocation: allocation.address):
        if not nbytes:
            continue
        if merged and address < merged[-1].address + merged[-1].nbytes:
            last = merged.pop()
            nbytes = max(last.nbytes, address + nbytes - last.address)
            merged.append(Allocation(f"{last.name} or '{name}'", last.address, nbytes, initialised or last.initialised))
        else:
            merged.append(Allocation(f"'{name}'", address, nbytes, initialised))
    return merged


def _tile_names(function: ir.Function) -> Any:
    names = [
        _TileName(f"'{stmt.buffer.name}'".encode(), stmt.offset, stmt.loc.line)
        for stmt in visit.walk(function.body)
        if isinstance(stmt, ir.Allocate) and stmt.offset is not None and stmt.loc is not None
    ]
    return (_TileName * len(names))(*names)


def _locate(site: _Site, function: ir.Function) -> Loc | None:
    if site.file is None:
        return None
    file = os.fsdecode(site.file)
    # The IR has the text as it was at decoration; the file may have changed since, or never have existed.
    known = (stmt.loc for stmt in visit.walk(function.body) if stmt.loc is not None)
    text = next((loc.text for loc in known if (loc.file, loc.line) == (file, site.line)), "")
    return Loc(file, site.line, text or linecache.getline(file, site.line).rstrip("\r\n"))


def _fault(report: _Report, function: ir.Function) -> KernelFault:
    message = report.message.decode(errors="replace")
    if other := _locate(report.other_site, function):
        message += f"\nThe other thread:\n{other.render()}\nThis thread:"
    return KernelFault(message, _locate(report.site, function))
