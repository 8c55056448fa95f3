"""The order and the vector width in which a parallel loop would best walk memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.operators import OPERATORS
from pytile.ir import Access, Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.points import constant_range
from pytile.lower.analysis import interleaved, unaligned
from pytile.lower.analysis.address import dense_offset, step_along, vector_width
from pytile.lower.context import Context
from pytile.target import VECTOR_BYTES

MAX_LANES = 16  # of a vector loop
_UNKNOWN_TRIPS = 16
_LONG_OPERATION = 8  # instructions of a division, or of a function such as exp
_LONG = {"div", *(name for name, each in OPERATORS.items() if "{f}(" in each.c_float)} - {"abs", "fma", "copysign"}


class Preference(NamedTuple):
    """Lanes run along `order[0]` and vectors along `axis`. `urgency` says how much it matters.

    The width may go down to `least`, to give more threads a share.
    """

    order: tuple[int, ...]
    axis: int
    width: int
    urgency: int
    least: int = 1


def floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def expected_trips(stmt: Stmt) -> int:
    """How often a statement runs its body, or a guess."""
    if isinstance(stmt, ir.For) and (trips := constant_range(stmt)) is not None:
        return max(len(trips), 1)
    return _UNKNOWN_TRIPS if isinstance(stmt, (ir.For, ir.Loop)) else 1


def arithmetic(body: Body) -> int:
    """About how many instructions some per-thread statements take, without their accesses and addresses."""

    def of(expr: Expr) -> int:
        if not isinstance(expr, ir.Op):
            return 0
        return (_LONG_OPERATION if expr.name in _LONG else 1) + sum(map(of, expr.args))

    total = 0
    for stmt in body:
        values = visit.operands(stmt)[len(stmt.indices) if isinstance(stmt, (ir.Store, ir.Atomic)) else 0 :]
        inner = visit.bodies(stmt)
        total += expected_trips(stmt) * sum(map(arithmetic, inner)) if inner else sum(map(of, values))
    return total


def widest(access: Access, var: Var, ctx: Context) -> int:
    """The widest vector that an access allows along `var`; 0 if `var` does not walk neighbouring elements."""
    if access.indices is None or var not in visit.variables(*access.indices):
        return 0
    most = width = VECTOR_BYTES // access.buffer.dtype.bytes
    high = ctx.facts.bounds(var)[1]
    if high > 0 and (high + 1) % most == 0:  # whole vectors: at a constant step, `var` itself can stand for the lane
        if step_along(ctx.facts.linear(dense_offset(access.buffer, access.indices, ctx)), var) is not None:
            return vector_width(access.buffer, access.indices, var, ctx)
    while width:
        lane, vector = ctx.facts.counter("lane", max(width, 2)), Var("vector", var.dtype)
        ctx.facts.declare(vector, 0, high // width)
        indices = [visit.substitute(index, {var: vector * width + lane}) for index in access.indices]
        if allowed := vector_width(access.buffer, indices, lane, ctx):
            return min(allowed, width)
        # Only a periodic index, such as j % 4, can do better in shorter runs.
        if width == most and var in ctx.facts.linear(access.indices[-1]).terms:
            break
        width //= 2
    return 0


def widest_in(loop: ir.Parallel, access: Access, var: Var, ctx: Context) -> int:
    """The same in points of a loop, where accesses may be joined, and unaligned loads shifted."""
    if not (run := widest(access, var, ctx)):
        return interleaved.loop_width(access, loop, var, ctx)
    return (unaligned.loop_width(access, loop, var, ctx) or run) if run * access.buffer.dtype.bytes < 4 else run


def _widest_in_halves(access: Access, var: Var, ctx: Context) -> int:
    """The same for a buffer of bytes, counted in 4-bit elements, of which neighbouring points share one byte."""
    if access.indices is None:
        return 0
    pair = Var("pair", var.dtype)
    ctx.facts.declare(pair, 0, ctx.facts.bounds(var)[1] // 2)
    low, high = (
        tuple(ctx.facts.simplify(visit.substitute(index, {var: pair * 2 + half})) for index in access.indices)
        for half in (0, 1)
    )
    return min(2 * widest(access._replace(indices=low), pair, ctx), MAX_LANES) if low == high else 0


def _packed_buffers(loop: ir.Parallel) -> set[ir.Buffer]:
    """Those in which the loop reads or writes halves of bytes."""
    nodes = visit.nodes(*visit.expressions(loop.body))
    halves = (node for node in nodes if isinstance(node, ir.Op) and node.name in ("nibble", "with_nibble"))
    return {node.args[0].buffer for node in halves if isinstance(node.args[0], ir.Load)}


def atomic_width(stmt: Stmt, ctx: Context) -> int:
    """How many neighbouring elements one instruction can update as an atomic statement does."""
    if not isinstance(stmt, ir.Atomic) or stmt.buffer.scope != "global":
        return 1
    if (stmt.kind, stmt.order, stmt.result) != ("add", "relaxed", None):
        return 1
    newer = {dtypes.float16: 8, dtypes.bfloat16: 8, dtypes.float32: 4} if ctx.target.has_vector_atomics else {}
    return {dtypes.float16: 2, **newer}.get(stmt.buffer.dtype, 1)


def _unscattered(accesses: Sequence[Access], packed: Collection[ir.Buffer]) -> int:
    """The most elements that a thread should take where their sizes differ.

    Beyond one vector, its accesses lie apart from its neighbours'. L1 hides that for a load of one sector, but each
    store goes on to L2 as it is. The narrowest access still gets a word.
    """
    sizes = [(access.buffer.dtype.bytes, access.writes) for access in accesses]
    most = min((VECTOR_BYTES * (1 if writes else 2) // size for size, writes in sizes), default=MAX_LANES)
    return max([most, *(4 * (1 + (access.buffer in packed)) // access.buffer.dtype.bytes for access in accesses)])


def prefer(loop: ir.Parallel, ctx: Context) -> Preference:
    if not loop.vars:
        return Preference((), 0, 1, 0)
    bounds = [max(1, ctx.facts.bounds(extent)[1]) for extent in loop.extents]
    axes = [axis for axis in reversed(range(len(bounds))) if bounds[axis] > 1] or [len(bounds) - 1]
    runs = []  # (access, axis, width) wherever an axis walks neighbouring elements
    limits = {
        access: atomic_width(stmt, ctx) if access.atomic else VECTOR_BYTES
        for stmt in visit.walk(loop.body)
        for access in visit.own_accesses(stmt)
        if access.buffer.in_memory
    }
    packed = _packed_buffers(loop) if any(access.buffer.dtype is dtypes.uint8 for access in limits) else ()
    for access, limit in limits.items():
        for axis in axes:
            var = loop.vars[axis]
            run = _widest_in_halves(access, var, ctx) if access.buffer in packed else widest_in(loop, access, var, ctx)
            runs += [(access, axis, min(run, limit))] * bool(run)
    in_global = [run for run in runs if run[0].buffer.scope == "global"]
    deciding = in_global or runs

    def weight(axis: int) -> tuple[int, bool]:
        along = [access for access, run_axis, _ in deciding if run_axis == axis]
        return sum(len(visit.variables(*a.indices or ()) & {*loop.vars}) for a in along), any(a.writes for a in along)

    lanes = axis = max(axes, key=weight)
    if not in_global and not any(run[1] == axis and run[0].reads for run in runs):
        # A transpose in shared memory: the lanes read along the source's rows, and each writes a vector.
        lanes = next((run_axis for access, run_axis, _ in runs if access.reads), axis)
    widths = [width for _, run_axis, width in deciding if run_axis == axis]
    width = min(max(widths, default=1), floor_power_of_two(bounds[axis]))
    along = [access for access, run_axis, _ in in_global if run_axis == axis]
    if loop.width or ctx.options.dense_stores:
        width = min(width, floor_power_of_two(loop.width) if loop.width else _unscattered(along, packed))
    if not loop.width and visit.contains(loop.body, (ir.For, ir.Loop)) and not loop.reductions:
        width = min(width, floor_power_of_two(math.prod(bounds) // ctx.threads))  # long work: keep every thread busy
    least = width if loop.width or loop.asynchronous or not ctx.options.small_tiles else 1
    if any(access.writes and access.buffer in packed and run_axis == axis for access, run_axis, _ in runs):
        width, least = max(width, 2), max(least, 2)  # or each store would be an atomic
    order = (lanes, *(other for other in reversed(range(len(bounds))) if other != lanes))
    return Preference(order, axis, width, 3 if loop.width else 2 if in_global else 1 if runs else 0, least)
