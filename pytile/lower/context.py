"""What the passes over one kernel share."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from pytile import ir
from pytile.arith import Facts
from pytile.dtypes import DType
from pytile.errors import Loc
from pytile.ir import Buffer, Expr, Remark, Var
from pytile.layout import Layout, Panels, Swizzle
from pytile.options import Options
from pytile.target import Target


@dataclass
class Context:
    """The setting of one `T.Kernel`, and what the passes have decided about its buffers so far.

    Each role has a context of its own, which differs in its threads and shares all the tables.
    """

    kernel: ir.Kernel
    target: Target
    options: Options
    facts: Facts
    unaligned: frozenset[Buffer]
    aliased: bool
    index_dtype: DType  # of offsets into global tensors
    threads: int  # as launched: whole warps, if any statement is block-wide
    user_threads: int
    thread: Var
    stage_limit: int
    first: int = 0  # a role's first thread
    foreign: frozenset[Buffer] = frozenset()  # what threads outside a role access too
    teams: dict[int, Context] = field(default_factory=dict)  # of the roles, by first thread
    min_blocks: int = 0

    pitches: dict[Expr, Expr] = field(default_factory=dict)  # run-time strides, written to show what divides them
    varying: set[Var | Buffer] = field(default_factory=set)  # variables and locals that differ between threads
    layouts: dict[Buffer, Layout] = field(default_factory=dict)
    accumulators: dict[Buffer, ir.GemmPlan] = field(default_factory=dict)
    allowed: dict[Buffer, list[Panels]] = field(default_factory=dict)  # for tiles of TMA and wgmma, best first
    rings: set[Buffer] = field(default_factory=set)  # tiles that a producer of the compiler's own loads ahead
    maps: set[Hashable] = field(default_factory=set)  # an entry for each tensor map that the kernel may need
    swizzles: dict[Buffer, Swizzle | Panels] = field(default_factory=dict)
    offsets: dict[Buffer, int] = field(default_factory=dict)  # of shared buffers, in bytes
    shared_bytes: int = 0
    remarks: list[Remark] = field(default_factory=list)
    _flat: dict[Buffer, Buffer] = field(default_factory=dict)
    origins: dict[Buffer, Buffer] = field(default_factory=dict)  # of flat buffers

    def team(self, first: int, count: int, thread: Var | None = None) -> Context:
        """Make the context of a role."""
        thread = thread or self.facts.counter("role_tid", count)
        self.teams[first] = replace(self, threads=count, user_threads=count, thread=thread, first=first, teams={})
        self.varying.add(thread)
        return self.teams[first]

    @property
    def is_user_thread(self) -> Expr:
        """False on the spare lanes that fill the last warp."""
        return ir.TRUE if self.threads == self.user_threads else ir.less(self.thread, self.user_threads)

    def remark(self, loc: Loc | None, text: str, fallback: bool = False) -> None:
        self.remarks.append(Remark(loc, text, fallback))

    def may_alias(self, a: Buffer, b: Buffer) -> bool:
        """Whether the program's own meaning lets two buffers share memory."""
        return a.storage is b.storage or (self.aliased and a.scope == b.scope == "global")

    def may_change(self, buffer: Buffer, written: set[Buffer]) -> bool:
        """Whether a buffer may alias any of the storage that `visit.written` gave."""
        overlaps = self.aliased and buffer.scope == "global"
        return buffer.storage in written or (overlaps and any(other.scope == "global" for other in written))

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
                size = buffer.size + -buffer.size % (swizzle.line if swizzle else 1)
                flat = ir.on_chip(buffer.name, buffer.dtype, [] if is_scalar else [size], buffer.scope)
            self._flat[buffer], self.origins[flat] = flat, buffer
        return flat
