"""What the passes over one kernel share."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from pytile import ir
from pytile.arith import Facts
from pytile.dtypes import DType
from pytile.errors import Loc
from pytile.ir import Buffer, Expr, Remark, Var
from pytile.layout import Layout, Swizzle
from pytile.options import Options
from pytile.target import Target


@dataclass
class Context:
    """The setting of one `T.Kernel`, and what the passes have decided about its buffers so far."""

    kernel: ir.Kernel
    target: Target
    options: Options
    facts: Facts
    unaligned: frozenset[Buffer]
    aliased: bool
    index_dtype: DType  # of offsets into global tensors
    threads: int  # as launched: whole warps, if any statement is block-wide
    thread: Var
    stage_limit: int

    pitches: dict[Expr, Expr] = field(default_factory=dict)  # run-time strides, written to show what divides them
    varying: set[Var | Buffer] = field(default_factory=set)  # variables and locals that differ between threads
    layouts: dict[Buffer, Layout] = field(default_factory=dict)
    warp_grids: dict[Buffer, tuple[int, int]] = field(default_factory=dict)  # of tensor-core accumulators
    swizzles: dict[Buffer, Swizzle] = field(default_factory=dict)
    offsets: dict[Buffer, int] = field(default_factory=dict)  # of shared buffers, in bytes
    shared_bytes: int = 0
    remarks: list[Remark] = field(default_factory=list)
    _flat: dict[Buffer, Buffer] = field(default_factory=dict)
    origins: dict[Buffer, Buffer] = field(default_factory=dict)  # of flat buffers

    @property
    def user_threads(self) -> int:
        return math.prod(self.kernel.threads)

    @property
    def is_user_thread(self) -> Expr:
        """False on the spare lanes that fill the last warp."""
        return ir.TRUE if self.threads == self.user_threads else ir.less(self.thread, self.user_threads)

    def remark(self, loc: Loc | None, text: str, fallback: bool = False) -> None:
        self.remarks.append(Remark(loc, text, fallback))

    def may_alias(self, a: Buffer, b: Buffer) -> bool:
        """Whether the program's own meaning lets two buffers share memory."""
        return a.storage is b.storage or (self.aliased and a.scope == b.scope == "global")

    def flat(self, buffer: Buffer) -> Buffer:
        """A buffer as thread IR sees it: one axis, or none for a scalar. For a fragment, a thread's registers."""
        if buffer in self.origins:
            return buffer
        if (flat := self._flat.get(buffer)) is None:
            if buffer.scope == "fragment":
                flat = ir.on_chip(buffer.name, buffer.dtype, [self.layouts[buffer].slot_count], "local")
            elif buffer.scope == "global":
                flat = Buffer(buffer.name, buffer.dtype, (ir.ZERO,), "global", (ir.ONE,))
            else:
                is_scalar, swizzle = buffer.scope == "local" and not buffer.shape, self.swizzles.get(buffer)
                size = buffer.size + -buffer.size % (swizzle.unit * swizzle.count if swizzle else 1)
                flat = ir.on_chip(buffer.name, buffer.dtype, [] if is_scalar else [size], buffer.scope)
            self._flat[buffer], self.origins[flat] = flat, buffer
        return flat
