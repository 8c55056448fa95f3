"""Loads of vectors that may not be whole or aligned: a request for words, which are unpacked later.

    for j in unrolled(2):                         for j in unrolled(2):
        request<8>(words, &x[..], count)              request<8>(&words[j, 0], &x[..], count)
        unpack<8>(x_v, words)              ->     for j in unrolled(2):
        ...                                           unpack<8>(x_v, &words[j, 0])

A request that counts its lanes is a branch, as an exact division is, and ptxas moves no later load above it. So a
thread's requests go first, and are all in flight together.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.errors import Loc
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import negate
from pytile.lower import build
from pytile.lower.analysis.lanes import Mask
from pytile.lower.analysis.tensors import is_readable
from pytile.lower.analysis.unaligned import Shift
from pytile.lower.context import Context

_REQUESTS = "request", "request_shifted"
_DIVISIONS = "divide_all", "divide_each"
_MAX_BYTES = 64  # that a thread asks for ahead, unless they are all bound for its registers anyway
_MAX_KEPT_BYTES = 256


def load(
    to: ir.Address,
    source: ir.Address,
    width: int,
    mask: Mask,
    loc: Loc | None,
    peeks: bool = False,
    fill: Expr | None = None,
    shift: Shift | None = None,
    streams: tuple[bool, ...] = (),
) -> Body:
    """The active lanes of a vector, and `fill` or zero in the others. If it `peeks`, not all of those are used."""
    size = width * to.dtype.bytes
    word = dtypes.uint32 if size >= 4 else dtypes.uint16 if size == 2 else dtypes.uint8
    count = size // word.bytes
    words = ir.on_chip("words", word, [(2 * count + 1 if shift else count) + peeks], "local")
    valid, is_pure = mask.enabled, visit.is_pure(*source.indices)
    if shift or mask.first is not None:
        valid = ir.op("select", mask.enabled, ir.const(width) if mask.first is None else mask.first, ir.ZERO)
    limits = (shift.skip, valid, shift.inside, shift.skew) if shift else (valid,)
    operands = ir.Address(words, (ir.ZERO,), "write"), source, *limits, fill or ir.const(0, to.dtype)
    request = ir.Call(_REQUESTS[bool(shift)], operands, template=(width, peeks, *streams), loc=loc)
    return (
        ir.Allocate(words, zeroed=not is_pure, loc=loc),
        *build.when(ir.TRUE if is_pure else mask.enabled, [request]),  # the guard may be what keeps an index legal
        ir.Call("unpack", (to, ir.Address(words, (ir.ZERO,))), template=(width, peeks, bool(shift)), loc=loc),
    )


def batch(body: Body, ctx: Context) -> Body:
    """Put the requests first in each loop, and in the code of each parallel loop."""

    def within(stmt: Stmt) -> Body | None:
        if isinstance(stmt, ir.ThreadCode) and (stmts := go_first(stmt.body, ctx)) is not stmt.body:
            return (replace(stmt, body=stmts),)
        if isinstance(stmt, ir.For) and (stmts := go_first(stmt.body, ctx)) is not stmt.body:
            return (replace(stmt, body=stmts),)
        return None

    return visit.rewrite(body, within) if any(map(_branches, visit.walk(body))) else body


def _branches(stmt: Stmt) -> bool:
    """Whether it is a request or a division that may have to go element by element."""
    if not isinstance(stmt, ir.Call):
        return False
    return stmt.name in _DIVISIONS or (stmt.name in _REQUESTS and stmt.args[2].dtype is not dtypes.bool_)


class _Found(NamedTuple):
    """A request, written in terms of the unrolled `loops` around it, and the condition under which it is made."""

    original: ir.Call
    call: ir.Call
    loops: tuple[ir.For, ...]
    condition: Expr

    @property
    def extents(self) -> list[int]:
        return [ir.static(loop.stop) or 0 for loop in self.loops]


def go_first(body: Body, ctx: Context) -> Body:
    """The same object, where that gains nothing or takes too many registers."""
    found = [*_movable(body, (), ir.TRUE, {}, visit.definitions(body), ctx)]
    divisions = (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Call) and stmt.name in _DIVISIONS)
    if sum(math.prod(each.extents) for each in found) < 2:
        return body
    if not any(_branches(each.call) for each in found) and not any(divisions):
        return body
    size = sum(math.prod(each.extents) * _bytes(each.call) for each in found)
    keeps = not any(access.writes and access.buffer.in_memory for access in visit.accesses(body))
    if size > (_MAX_KEPT_BYTES if keeps else _MAX_BYTES):
        return body
    first: list[Stmt] = []
    homes: dict[Buffer, tuple[Buffer, tuple[Expr, ...]]] = {}
    for each in found:
        pointer, *operands = each.call.args
        assert isinstance(pointer, ir.Address)
        words = ir.on_chip("words", pointer.dtype, [*each.extents, *pointer.buffer.extents], "local")
        homes[pointer.buffer] = words, (trip := tuple(loop.var for loop in each.loops))
        request = replace(each.call, args=(ir.Address(words, (*trip, *pointer.indices), "write"), *operands))
        stmts = build.when(each.condition, [request])
        for loop in reversed(each.loops):
            own = ctx.facts.counter(loop.var.name, max(ir.static(loop.stop) or 0, 2))
            stmts = (replace(loop, var=own, body=visit.substitute_in(stmts, {loop.var: own})),)
        first += ir.Allocate(words, loc=each.call.loc), *stmts
    moved = {each.original for each in found}

    def without(stmt: Stmt) -> Body | None:
        return () if stmt in moved or (isinstance(stmt, ir.Allocate) and stmt.buffer in homes) else None

    def at_home(buffer: Buffer, indices: tuple[Expr, ...]) -> visit.Element:
        return (homes[buffer][0], (*homes[buffer][1], *indices)) if buffer in homes else (buffer, indices)

    return (*first, *visit.redirect(visit.rewrite(body, without), at_home))


def _bytes(request: ir.Call) -> int:
    assert isinstance(width := request.template[0], int)
    return width * request.args[1].dtype.bytes


def _movable(
    body: Sequence[Stmt],
    loops: tuple[ir.For, ...],
    condition: Expr,
    values: dict[Var, Expr],
    inner: set[Var],
    ctx: Context,
) -> Iterator[_Found]:
    """The requests of read-only tensors that can be made before the statements, which define `inner`."""

    def is_known(expr: Expr) -> bool:
        return visit.is_pure(expr) and (expr.variables & inner) <= {loop.var for loop in loops}

    allocated = {stmt.buffer for stmt in body if isinstance(stmt, ir.Allocate) and not stmt.zeroed}
    for stmt in body:
        if visit.jumps_out((stmt,)):
            return
        if isinstance(stmt, ir.Let) and stmt.var.dtype.is_integer and len(visit.nodes(stmt.value)) < 64:
            if is_known(value := visit.substitute(stmt.value, values)) and len(visit.nodes(value)) < 64:
                values = {**values, stmt.var: value}
        elif isinstance(stmt, ir.If) and is_known(test := visit.substitute(stmt.condition, values)):
            yield from _movable(stmt.then, loops, ir.all_of(condition, test), values, inner, ctx)
            yield from _movable(stmt.otherwise, loops, ir.all_of(condition, negate(test)), values, inner, ctx)
        elif isinstance(stmt, ir.For) and (stmt.kind, stmt.start, stmt.step) == ("unrolled", ir.ZERO, ir.ONE):
            if (ir.static(stmt.stop) or 0) > 0 and not visit.jumps_out(stmt.body):
                yield from _movable(stmt.body, (*loops, stmt), condition, values, inner, ctx)
        elif isinstance(stmt, ir.Call) and stmt.name in _REQUESTS:
            call = replace(stmt, args=tuple(visit.substitute(arg, values) for arg in stmt.args))
            words, source = call.args[:2]
            assert isinstance(words, ir.Address) and isinstance(source, ir.Address)
            if words.buffer in allocated and all(map(is_known, call.args)):
                if is_readable(ctx.origins.get(source.buffer, source.buffer), ctx):
                    yield _Found(stmt, call, loops, condition)
