"""Give each shared buffer an offset, letting large buffers whose lives do not meet share bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from pytile import ir
from pytile.errors import CompileError, Unexported
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit
from pytile.irtools.dataflow import Flow
from pytile.lower.analysis.uniformity import outermost_divergent
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.target import BANK_ROW_BYTES, MAX_REGISTERS, VECTOR_BYTES

_MIN_REUSED_BYTES = 1024  # reuse costs barriers, which a small buffer does not repay
_PATTERN_BYTES = 1024  # the hardware's swizzles repeat after this many
_ASYNCHRONOUS = ir.TmaLoad, ir.WgmmaWait
_MAX_LOCAL_BYTES = 32 * 1024  # the driver reserves this much for every thread that the GPU can hold


class OutOfSharedMemory(CompileError, metaclass=Unexported):
    """Fewer pipeline stages may still fit."""


def footprint(buffer: Buffer) -> int:
    """A shared buffer's bytes: whole bank rows, which a swizzle permutes, unless it is smaller than one."""
    size = buffer.size * buffer.dtype.bytes
    unit = BANK_ROW_BYTES if size > BANK_ROW_BYTES else VECTOR_BYTES
    return -(-size // unit) * unit


def share_bytes(a: Buffer, b: Buffer, ctx: Context) -> bool:
    """Whether two buffers overlap, as placed."""
    if a.scope == b.scope == "shared":
        start, other = ctx.offsets[a], ctx.offsets[b]
        return start < other + footprint(b) and other < start + footprint(a)
    return ctx.may_alias(a, b)


@lowering_pass(requires="lockstep mbarriers", analyses="uniformity", provides="offsets shared_bytes")
def allocate_shared(body: Body, ctx: Context) -> Body:
    allocations = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Allocate)]
    _check_registers(allocations, ctx)
    lives = _Lives(body, ctx)
    shared = sorted((stmt for stmt in allocations if stmt.buffer in lives.users), key=lambda s: -footprint(s.buffer))
    for min_reused in (_MIN_REUSED_BYTES, 0):
        _pack([stmt.buffer for stmt in shared], lives.are_rivals, min_reused, ctx)
        ctx.provide(shared_bytes=max((start + footprint(buffer) for buffer, start in ctx.offsets.items()), default=0))
        if ctx.shared_bytes <= ctx.target.shared_bytes:
            return body
    largest = ", ".join(f"`{stmt.buffer.name}` {footprint(stmt.buffer):,}" for stmt in shared[:4])
    raise OutOfSharedMemory(
        f"the block needs {ctx.shared_bytes:,} bytes of shared memory ({largest}), and {ctx.target.arch} has "
        f"{ctx.target.shared_bytes:,}; use smaller tiles",
        shared[0].loc,
    )


def _check_registers(allocations: list[ir.Allocate], ctx: Context) -> None:
    for stmt in allocations:
        if stmt.buffer.scope in ("fragment", "local"):
            size = ctx.flat(stmt.buffer).size * stmt.buffer.dtype.bytes
            if size > _MAX_LOCAL_BYTES:
                raise CompileError(
                    f"`{stmt.buffer.name}` takes {size:,} bytes of registers and local memory in each thread, and "
                    f"the limit is {_MAX_LOCAL_BYTES:,}; use a smaller tile or more threads",
                    stmt.loc,
                )
            if size > 4 * MAX_REGISTERS:
                ctx.remark(
                    "local-memory",
                    stmt.loc,
                    f"`{stmt.buffer.name}` is too large for registers, and lies in local memory",
                    True,
                )


class _Lives(Flow[frozenset[Buffer]]):
    """A shared buffer is live between two of its uses: where a walk forwards and a walk backwards have both met it."""

    def __init__(self, body: Body, ctx: Context) -> None:
        super().__init__()
        self.ctx, stmts = ctx, visit.walk(body)
        self.users = {buffer: set[int]() for buffer in _shared(visit.accesses(body))}  # the roles, by first thread
        for role in ctx.roles:
            for buffer in _shared(visit.accesses(role.body)) - (ctx.stage_buffers if role.first else set()):
                self.users[buffer].add(role.first)
        # A load may land as late as its wait; a multicast, as early as another block gets to it.
        self.loads = [stmt for stmt in stmts if isinstance(stmt, ir.TmaLoad)]
        awaited = {stmt.mbarriers for stmt in stmts if isinstance(stmt, ir.MBarrierWait)}
        self.forever = {load.dst.buffer for load in self.loads if load.multicast or load.mbarriers not in awaited}
        self.forever |= {stmt.buffer for stmt in body if isinstance(stmt, ir.MBarrierInit)}
        self.users = dict.fromkeys(self.forever, set[int]()) | self.users
        self.lingering = set(ctx.stage_buffers)  # which outlive an allocation: a stage buffer is filled from the start
        if visit.contains(ctx.kernel.body, (ir.MBarrierWait, ir.WgmmaWait)):  # these may stand in a later iteration
            self.lingering |= _shared(visit.accesses(stmt for stmt in stmts if isinstance(stmt, _ASYNCHRONOUS)))
        self.beside: dict[Buffer, set[Buffer]] = {buffer: set() for buffer in self.users}  # live at one of its uses
        self.met: dict[Stmt, frozenset[Buffer]] = {}
        self.is_backwards = False
        if len(self.users) > 1:
            self.divergent = set(outermost_divergent(body, ctx))
            self.forward(body, frozenset(ctx.stage_buffers))
            self._heads, self.is_backwards = {}, True
            self.backward(body, frozenset())

    def enters(self, stmt: Stmt) -> bool:
        """Where threads go different ways, all that they use is in use at once."""
        return not isinstance(stmt, ir.BLOCK_WIDE) and stmt not in self.divergent

    def transfer(self, stmt: Stmt, met: frozenset[Buffer]) -> frozenset[Buffer]:
        if isinstance(stmt, ir.Allocate):
            return met if stmt.buffer in self.lingering else met - {stmt.buffer}
        parts = [stmt] if self.enters(stmt) else visit.walk([stmt]) if self.loads else []
        used = _shared(visit.own_accesses(stmt) if self.enters(stmt) else visit.accesses([stmt]))
        if any(isinstance(part, ir.TmaLoad) for part in parts):
            used -= self.ctx.stage_buffers  # which are done with when their consumers are
        if not self.is_backwards:
            self.met[stmt] = self.met.get(stmt, met) | met | used
            return met | used
        waits = {part.mbarriers for part in parts if isinstance(part, ir.MBarrierWait)}
        met |= used | {load.dst.buffer for load in self.loads if load.mbarriers in waits}
        for buffer in used:
            self.beside[buffer] |= met & self.met.get(stmt, met)
        return met

    def are_rivals(self, a: Buffer, b: Buffer) -> bool:
        """Whether two buffers may be in use at once. Roles run side by side, whatever their order."""
        side_by_side = self.users[a] and self.users[b] and len(self.users[a] | self.users[b]) > 1
        return bool(side_by_side) or not self.forever.isdisjoint((a, b)) or a in self.beside[b] or b in self.beside[a]


def _shared(accesses: Iterable[ir.Access]) -> set[Buffer]:
    return {access.buffer for access in accesses if access.buffer.scope == "shared"}


def _pack(buffers: list[Buffer], rivals: Callable[[Buffer, Buffer], bool], min_reused: int, ctx: Context) -> None:
    """First fit, for buffers given largest first."""
    ctx.offsets.clear()
    taken: list[tuple[int, int, Buffer]] = []
    for buffer in buffers:
        size, offset = footprint(buffer), 0
        alignment = _PATTERN_BYTES if buffer in ctx.async_tiles else min(BANK_ROW_BYTES, size & -size)
        for start, end, other in taken:
            if size < min_reused or rivals(buffer, other):
                if offset + size <= start:
                    break
                offset = max(offset, end + -end % alignment)
        ctx.offsets[buffer] = offset
        taken = sorted([*taken, (offset, offset + size, buffer)], key=lambda place: place[0])
