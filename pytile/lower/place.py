"""Give each shared buffer an offset, letting large buffers whose lives do not meet share bytes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

from pytile import ir, visit
from pytile.errors import CompileError, Unexported
from pytile.ir import Body, Buffer
from pytile.lower.context import Context
from pytile.target import BANK_ROW_BYTES, MAX_REGISTERS, VECTOR_BYTES

_MIN_REUSED_BYTES = 1024  # reuse costs barriers, which a small buffer does not repay
_PATTERN_BYTES = 1024  # the hardware's swizzles repeat after this many
_ASYNCHRONOUS = ir.BulkLoad, ir.WaitGemms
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


def place_buffers(body: Body, ctx: Context) -> Body:
    allocations = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Allocate)]
    _check_registers(allocations, ctx)
    lives = _lives(body, ctx)
    shared = [stmt for stmt in allocations if stmt.buffer in lives]
    shared.sort(key=lambda stmt: -footprint(stmt.buffer))
    for min_reused in (_MIN_REUSED_BYTES, 0):
        _pack([stmt.buffer for stmt in shared], _rivals(body, lives, ctx), min_reused, ctx)
        ctx.shared_bytes = max((offset + footprint(buffer) for buffer, offset in ctx.offsets.items()), default=0)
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
                ctx.remark(stmt.loc, f"`{stmt.buffer.name}` is too large for registers, and lies in local memory", True)


def _lives(body: Body, ctx: Context) -> dict[Buffer, tuple[int, int]]:
    """The first and last moment of each shared buffer in use. A use in a loop lasts for the whole loop."""
    lives: dict[Buffer, tuple[int, int]] = {}
    last_wait: dict[Buffer, int] = {}  # of each mbarrier
    clock, has_signals = count(), visit.contains(body, ir.Await)
    lingering: set[Buffer] = set()  # a program that places its own waits may put them in a later iteration
    if visit.contains(ctx.kernel.body, (ir.Await, ir.WaitGemms)):
        lingering = {a.buffer for a in visit.accesses(s for s in visit.walk(body) if isinstance(s, _ASYNCHRONOUS))}

    def visit_block(stmts: Body) -> set[Buffer]:
        outer: set[Buffer] = set()
        for stmt in stmts:
            start = next(clock)
            is_unit = isinstance(stmt, ir.BLOCK_WIDE)
            accesses = visit.accesses([stmt]) if is_unit else visit.own_accesses(stmt)
            used = {access.buffer for access in accesses if access.buffer.scope == "shared"}
            used -= ctx.rings if isinstance(stmt, ir.BulkLoad) else set()
            inner = {buffer for block in ([] if is_unit else visit.bodies(stmt)) for buffer in visit_block(block)}
            end = next(clock)
            for buffer in used if isinstance(stmt, (ir.If, ir.Role)) else used | inner:
                first, last = lives.get(buffer, (start, end))
                lives[buffer] = min(first, start), max(last, end)
            outer |= used | inner
            if has_signals and not isinstance(stmt, (ir.If, ir.Role)):
                last_wait.update({wait.signals: end for wait in visit.walk([stmt]) if isinstance(wait, ir.Await)})
        return outer - {stmt.buffer for stmt in stmts if isinstance(stmt, ir.Allocate)}.difference(lingering)

    visit_block(body)
    forever = 0, next(clock)
    lives |= {stmt.buffer: forever for stmt in body if isinstance(stmt, ir.Signals)}
    for load in visit.walk(body):
        if isinstance(load, ir.BulkLoad):
            # It may land as late as its wait; a multicast, as early as another block gets to it.
            first, last = forever if load.multicast else lives.get(load.dst.buffer, forever)
            lives[load.dst.buffer] = first, max(last, last_wait.get(load.signals, forever[1]))
    # A ring is filled from the start, and is done with when its consumers are.
    return lives | {ring: (0, lives.get(ring, forever)[1]) for ring in ctx.rings}


def _rivals(body: Body, lives: dict[Buffer, tuple[int, int]], ctx: Context) -> Callable[[Buffer, Buffer], bool]:
    """The test of whether two buffers may be in use at once. Roles run side by side, whatever their order."""
    users: dict[Buffer, set[int]] = {buffer: set() for buffer in lives}
    for role in (stmt for stmt in body if isinstance(stmt, ir.Role)):
        for access in visit.accesses(role.body):
            if access.buffer in users and not (access.buffer in ctx.rings and role.first):
                users[access.buffer].add(role.first)

    def rivals(a: Buffer, b: Buffer) -> bool:
        side_by_side = users[a] and users[b] and len(users[a] | users[b]) > 1
        return bool(side_by_side) or (lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1])

    return rivals


def _pack(buffers: list[Buffer], rivals: Callable[[Buffer, Buffer], bool], min_reused: int, ctx: Context) -> None:
    """First fit, for buffers given largest first."""
    ctx.offsets.clear()
    taken: list[tuple[int, int, Buffer]] = []
    for buffer in buffers:
        size, offset = footprint(buffer), 0
        alignment = _PATTERN_BYTES if buffer in ctx.allowed else min(BANK_ROW_BYTES, size & -size)
        for start, end, other in taken:
            if size < min_reused or rivals(buffer, other):
                if offset + size <= start:
                    break
                offset = max(offset, end + -end % alignment)
        ctx.offsets[buffer] = offset
        taken = sorted([*taken, (offset, offset + size, buffer)], key=lambda place: place[0])
