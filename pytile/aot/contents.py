"""What an export holds, and how a call's GPU and arguments choose among its cubins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytile import ir
from pytile.aot.intervals import Intervals
from pytile.core.options import Variant
from pytile.errors import ArgumentError, BackendError
from pytile.irtools.proofs import Widened
from pytile.runtime import hostcode
from pytile.target import VECTOR_BYTES, Target

VARIANTS = ("unaligned", "aliased", "wide")


class Code(NamedTuple):
    """One variant for one architecture: its lowered program, and the file that has its functions."""

    target: Target
    variant: Variant
    program: ir.Program
    cubin: str

    def takes(self, call: Variant) -> bool:
        """Whether it assumes nothing that is false of the call."""
        own = self.variant
        are_pointers_aligned = own.odd_rows.isdisjoint(call.unaligned - call.odd_rows)
        return call.unaligned <= own.unaligned and are_pointers_aligned and call.aliased <= own.aliased


class Width(NamedTuple):
    """The program with 32-bit or with 64-bit indices. Each architecture's `codes` go from the quickest on."""

    wide: bool
    program: Widened
    intervals: Intervals | None
    codes: Sequence[Code]

    def codes_for(self, target: Target) -> list[Code]:
        return [code for code in self.codes if code.target == target]


class Contents(NamedTuple):
    """`cuda` is the major version that made the cubins. `declined` says why a kind of variant did not compile."""

    returns: str
    cuda: int
    widths: Sequence[Width]
    declined: Mapping[str, str]

    @property
    def targets(self) -> list[Target]:
        return list(dict.fromkeys(code.target for code in self.widths[0].codes))

    def target_for(self, gpu: Target) -> Target | None:
        """The latest architecture whose code this GPU can run."""
        codes = [code for width in self.widths for code in width.codes]
        too_large = {
            code.target
            for code in codes
            if any(function.shared_bytes > gpu.shared_bytes for function in hostcode.functions(code.program))
        }
        possible = [each for each in self.targets if gpu.runs_cubins_of(each) and each not in too_large]
        return max(possible, key=lambda each: (each.capability, not each.is_portable), default=None)

    def for_another_gpu(self, ordinal: object, arch: object) -> BackendError:
        have = ", ".join(each.arch for each in self.targets)
        return BackendError(
            f"this export has code for {have}, which GPU {ordinal} ({arch}) cannot run; "
            "export the kernel again, with that GPU's architecture in `arch`"
        )

    def too_large(self) -> ArgumentError:
        return self._lacks("wide", "these arguments need 64-bit indices")

    def overlapping(self) -> ArgumentError:
        return self._lacks("aliased", "a tensor that the kernel writes overlaps another argument")

    def unaligned(self, tensor: ir.Buffer) -> ArgumentError:
        what = f"`{tensor.name}` is empty, or its address or a stride is not a multiple of {VECTOR_BYTES} bytes"
        return self._lacks("unaligned", what)

    def _lacks(self, kind: str, need: str) -> ArgumentError:
        why = f"it did not compile: {self.declined[kind]}" if kind in self.declined else "`variants` left it out"
        return ArgumentError(f"{need}, and this export has no {kind} variant; {why}")
