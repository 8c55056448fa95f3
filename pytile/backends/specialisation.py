"""One program, for one target and one variant: each stage of its compilation, made when first needed."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any

from pytile import codegen, ir, lower
from pytile.core.options import Options, Variant
from pytile.cpu import emulator, polls
from pytile.irtools import extern
from pytile.runtime import hostcode, nvrtc, print_buffer
from pytile.runtime.driver import Device
from pytile.runtime.hostcode import Launcher
from pytile.target import Target

_FEW_BYTES = 64  # of spills. Fewer are most often an outer loop's counters, and cost less than overlap gains
_FP8_MMA = re.compile(r"\bmma\.\S*\.e[45]m")


class Specialisation:
    """Making one lowers the program, which raises whatever CompileError there is to raise."""

    def __init__(self, program: ir.Program, target: Target, variant: Variant, options: Options) -> None:
        self.target, self.variant, self.options = target, variant, options
        self._given = program
        self._take(lower.lower(program, target, variant, options))
        self._binary: nvrtc.Binary | None = None
        self._emulated: emulator.Module | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The tuner lowers in other processes. Generated functions are made again where they arrive."""
        return {**vars(self), "plan": None, "run": None, "_emulated": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take(lower.Lowered(self.program, self.remarks, self.placements))

    def _take(self, lowered: lower.Lowered) -> None:
        self.program, self.remarks, self.placements = lowered.program, lowered.remarks, lowered.placements
        self.functions = hostcode.functions(self.program)
        self.plan = hostcode.planner(self.program, self.variant.wide)
        self.run = hostcode.runner(self.program)

    @functools.cached_property
    def source(self) -> str:
        return codegen.emit(self.program)

    # Before Python 3.12 a cached_property has one lock for all instances, and would make threads compile in turn.

    def binary(self) -> nvrtc.Binary:
        if self._binary is None:
            binary = self._compiled(self.source)
            is_overlapped = any(remark.id == "overlap" for remark in self.remarks)
            self._binary = self._without_overlap(binary) if is_overlapped and any(_flaws(binary)) else binary
        return self._binary

    def _compiled(self, source: str) -> nvrtc.Binary:
        with extern.blaming_user(self.program, "NVRTC refuses the program's own CUDA C, or a call of it:"):
            return nvrtc.compile(source, self.target, self.options)

    def _without_overlap(self, flawed: nvrtc.Binary) -> nvrtc.Binary:
        """Lowering only estimates registers. If ptxas does better with the loops as written, they are taken instead."""
        lowered = lower.lower(self._given, self.target, self.variant, replace(self.options, overlap_gemms=False))
        source = codegen.emit(lowered.program)
        if _flaws(binary := self._compiled(source)) >= _flaws(flawed):
            return flawed
        text = "no work runs beside the loop's GEMMs: ptxas then serialised them, or spilled registers"
        declined = [ir.Remark("overlap-declined", each.loc, text) for each in self.remarks if each.id == "overlap"]
        self._take(lowered._replace(remarks=(*lowered.remarks, *declined)))
        self.source = source
        return binary

    def emulated(self) -> emulator.Module:
        if self._emulated is None:
            source = codegen.emit(polls.with_endless_loops_checked(self.program))
            complaint = "the emulator's C++ compiler refuses the program's own CUDA C:"
            with extern.blaming_user(self.program, complaint):
                self._emulated = emulator.load(source, self.functions, self.target, self.options.standard)
        return self._emulated

    def _image(self, hardware: Target) -> bytes:
        """The cubin; or for a later GPU the PTX, which must then avoid the faults of ptxas for that GPU."""
        binary = self.binary()
        if hardware.runs_cubins_of(self.target):
            return binary.cubin
        if _FP8_MMA.search(binary.ptx):
            binary = self._compiled(f"#define PT_HARDWARE {10 * hardware.capability}\n{self.source}")
        return binary.ptx.encode()

    def launcher(self, device: Device) -> Launcher:
        image = self._image(device.hardware) if self.functions else b""  # which settles the functions
        device.require(self.target, self.functions)
        handles = device.load(image, self.functions) if self.functions else ()
        launch = print_buffer.watching(device, self.program, handles)
        return Launcher(handles, launch, device.recover, device.encode_tensor_map, device.sm_count)


def _flaws(binary: nvrtc.Binary) -> tuple[int, int]:
    launches = binary.resources().values()
    return sum(len(each.warnings) for each in launches), sum(each.spill_store_bytes // _FEW_BYTES for each in launches)
