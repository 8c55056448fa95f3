"""Launch a kernel that prints or asserts, wait for it, and tell Python what it recorded.

CUDA's printf goes to the C library's stdout at some later synchronisation, which a notebook may never show, and
drops the oldest output without a word. Its assert ends the context. device_headers/print_buffer.cuh is the other side.
"""

from __future__ import annotations

import ctypes
import struct
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.errors import KernelFault
from pytile.runtime import hostcode
from pytile.runtime.driver import Device

CAPACITY = 1 << 21  # words for each launch: a line takes two, and one for each value
_OVERFLOW_WORD, _FIRST_PRINT_WORD = 7, 8
_PORTABLE_AND_MAPPED = 3
_idle: weakref.WeakKeyDictionary[Device, list[_PrintBuffer]] = weakref.WeakKeyDictionary()  # one serves one launch


def watching(device: Device, program: ir.Program, handles: Sequence[c_void_p]) -> Callable[..., int]:
    """What to call in place of `device.launch`. `handles` stand for the lowered program's functions."""
    named = dict(zip(hostcode.functions(program), handles, strict=True))
    watched = {
        named[stmt.function].value: (stmt.function.print_buffer, len(stmt.arguments) - 1)
        for stmt in hostcode.launches(program)
        if stmt.function.print_buffer
    }
    if not watched:
        return device.launch

    def launch(config: c_void_p, handle: c_void_p, params: c_void_p, extra: None) -> int:
        if handle.value not in watched:
            return device.launch(config, handle, params, extra)
        contents, position = watched[handle.value]
        stream = hostcode.stream_of(config)
        with device.current():
            # Nobody waits for a graph, so with no print buffer the kernel uses printf and traps.
            if device.is_capturing(stream):
                return device.launch(config, handle, params, extra)
            idle = _idle.setdefault(device, [])
            try:
                print_buffer = idle.pop()
            except IndexError:
                print_buffer = _PrintBuffer(device)
            slots = ctypes.cast(params, ctypes.POINTER(ctypes.POINTER(c_uint64)))
            slots[position][0] = print_buffer.address
            try:
                if status := device.launch(config, handle, params, extra):
                    return status
                print_buffer.report(contents, stream)
                return 0
            finally:
                if print_buffer.is_clean:
                    idle.append(print_buffer)

    return launch


class _PrintBuffer:
    """Counters on the GPU and records on the host, for one launch at a time. The device must be current."""

    def __init__(self, device: Device) -> None:
        self._device, self._capacity, self.is_clean = weakref.proxy(device), CAPACITY, True
        size = c_size_t(8 * self._capacity)
        self._host = device.driver.query("cuMemHostAlloc", c_void_p, size, _PORTABLE_AND_MAPPED).value
        self._words = memoryview((c_uint64 * self._capacity).from_address(self._host)).cast("B").cast("Q")
        self.address = device.allocate(32)
        self._reset()

    def _reset(self) -> None:
        ctypes.memset(self._host, 0, 8 * self._capacity)
        counters = (c_uint64 * 4)(0, 0, self._capacity, self._host)
        self._device.upload(self.address, ctypes.addressof(counters), ctypes.sizeof(counters))
        self._device.synchronize()

    def report(self, contents: ir.PrintBuffer, stream: int) -> None:
        """Wait for the launch, print what it printed, and raise its fault."""
        self.is_clean, words, crash = False, self._words, None
        try:
            self._device.synchronize(stream)
        except KernelFault as fault:
            crash = fault
        failure = self._failure(contents, crash) if words[0] else crash
        lines = sorted(self._lines(contents), key=lambda line: line[0])  # by block, and within one as they came
        is_used = words[0] or words[_OVERFLOW_WORD] or lines
        if words[_OVERFLOW_WORD]:
            lines.append((0, f"pytile: the launch printed more than these {len(lines):,} lines; the rest are dropped"))
        if is_used and crash is None:
            self._reset()
        self.is_clean = crash is None
        if lines:
            sys.stdout.write("".join(f"{text}\n" for _, text in lines))
        if failure is not None:
            raise failure

    def _lines(self, contents: ir.PrintBuffer) -> Iterator[tuple[int, str]]:
        """Each printed line, after the number of its block."""
        formats = {}
        for number, stmt in enumerate(contents.entries, 1):
            if isinstance(stmt, ir.Print):
                codes = [_code(part.dtype) for part in stmt.parts if not isinstance(part, str)]
                formats[number] = stmt, struct.Struct(f"<8xQ{''.join(codes)}")
        at = _FIRST_PRINT_WORD
        while at < self._capacity and self._words[at] in formats:
            stmt, record = formats[self._words[at]]
            block, *values = record.unpack_from(self._words, 8 * at)
            yield block, hostcode.printed(stmt, values)
            at += record.size // 8

    def _failure(self, contents: ir.PrintBuffer, crash: KernelFault | None) -> KernelFault:
        stmt: Any = contents.entries[self._words[0] - 1]
        thread, *block = self._words[1 : 1 + len(stmt.place)]
        message = f"{stmt.failure} (thread {thread} of block {', '.join(map(str, block))})"
        lost = ". The launch could not end cleanly, and CUDA is unusable until this process restarts" if crash else ""
        return KernelFault(message + lost, stmt.loc)


def _code(dtype: dtypes.DType) -> str:
    return {"float": "d", "uint": "Q"}.get(dtype.kind, "q")
