"""Loads of vectors that may not be whole or aligned: a request for words, which are unpacked later.

    for j in unrolled(2):                         for j in unrolled(2):
        request<8>(words, &x[..], count)              request<8>(&words[j, 0], &x[..], count)
        unpack<8>(x_v, words)              ->     for j in unrolled(2):
        ...                                           unpack<8>(x_v, &words[j, 0])

A request that counts its lanes is a branch, as an exact division and an assertion are, and ptxas moves no later load
above it. So a thread's requests go first, and are all in flight together. Beside such branches, plain loads go too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.primitives import Trait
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
_MAX_BYTES = 80  # that a thread asks for ahead, unless they are all bound for its registers anyway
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

    return visit.rewrite(body, within) if any(_branches(stmt, ctx) for stmt in visit.walk(body)) else body


def _branches(stmt: Stmt, ctx: Context) -> bool:
    """Whether it is an assertion, or a request or a division that may have to go element by element."""
    if isinstance(stmt, ir.Call):
        return stmt.name in _DIVISIONS or (stmt.name in _REQUESTS and stmt.args[2].dtype is not dtypes.bool_)
    if isinstance(stmt, (ir.Let, ir.Store)) and stmt.value.dtype.is_float and not ctx.options.fast_math:
        return any(type(node) is ir.Op and node.name == "div" for node in visit.nodes(stmt.value))
    return isinstance(stmt, ir.Assert)


class _Found(NamedTuple):
    """A request, or a scalar's load into a register; written in terms of the unrolled `loops` that it depends on."""

    original: Stmt
    load: Stmt
    home: Buffer  # which it fills
    loops: tuple[ir.For, ...]
    condition: Expr

    @property
    def extents(self) -> list[int]:
        return [ir.static(loop.stop) or 0 for loop in self.loops]

    @property
    def bytes(self) -> int:
        if not isinstance(self.load, ir.Call):
            return max(self.home.dtype.bytes, 4)
        assert isinstance(width := self.load.template[0], int)
        return width * self.load.args[1].dtype.bytes


def go_first(body: Body, ctx: Context) -> Body:
    """The same object, where that gains nothing or takes too many registers."""
    if not any(_branches(stmt, ctx) for stmt in visit.walk(body)):
        return body
    multiplies = any(visit.calls(body, trait) for trait in (Trait.MMA, Trait.WGMMA))  # and has no registers to spare
    return (not multiplies and _first(*_loads_apart(body), ctx)) or _first(body, set(), ctx) or body


def _loads_apart(body: Body) -> tuple[Body, set[Buffer]]:
    """With each plain load of a tensor in a statement of its own; and the registers that those of scalars fill."""
    scalars: set[Buffer] = set()

    def apart(stmt: Stmt) -> Body | None:
        if isinstance(stmt, ir.Call) and stmt.name == "load":
            (to, source), (width, *hints) = stmt.args, stmt.template
            assert isinstance(to, ir.Address) and isinstance(source, ir.Address) and isinstance(width, int)
            streams = tuple(map(bool, hints))
            return (
                load(to, source, width, Mask(), stmt.loc, streams=streams) if source.buffer.scope == "global" else None
            )
        if not isinstance(stmt, (ir.Let, ir.Store)) or not any(each.scope == "global" for each in stmt.value.loaded):
            return None
        alone = (ir.Let(Var("value", stmt.value.dtype), stmt.value),)
        certain = (ir.Load(access.buffer, access.indices or ()) for _, access in visit.certain_accesses(alone))
        homes = {
            each: ir.on_chip("loaded", each.dtype, [1], "local")
            for each in certain
            if each.buffer.scope == "global" and visit.is_pure(*each.indices) and not each.dtype.is_packed
        }
        loads = ((ir.Allocate(home), ir.Store(home, (ir.ZERO,), each, loc=stmt.loc)) for each, home in homes.items())
        scalars.update(homes.values())
        held: dict[Expr, Expr] = {each: ir.Load(home, (ir.ZERO,)) for each, home in homes.items()}
        value = visit.map_elements(stmt.value, lambda each: held.get(each, each))
        return *chain.from_iterable(loads), replace(stmt, value=value)

    return visit.rewrite(body, apart), scalars


def _first(body: Body, scalars: set[Buffer], ctx: Context) -> Body | None:
    found = [*_movable(body, (), ir.TRUE, {}, visit.definitions(body), ctx)]
    found = [each for each in found if isinstance(each.load, ir.Call) or each.home in scalars]
    keeps = not any(access.writes and access.buffer.in_memory for access in visit.accesses(body))
    size = sum(math.prod(each.extents) * each.bytes for each in found)
    if sum(math.prod(each.extents) for each in found) < 2 or size > (_MAX_KEPT_BYTES if keeps else _MAX_BYTES):
        return None
    first: list[Stmt] = []
    homes: dict[Buffer, tuple[Buffer, tuple[Expr, ...]]] = {}

    def at_home(buffer: Buffer, indices: tuple[Expr, ...]) -> visit.Element:
        return (homes[buffer][0], (*homes[buffer][1], *indices)) if buffer in homes else (buffer, indices)

    for each in found:
        words = ir.on_chip(each.home.name, each.home.dtype, [*each.extents, *each.home.extents], "local")
        homes[each.home] = words, tuple(loop.var for loop in each.loops)
        stmts = build.when(each.condition, visit.redirect([each.load], at_home))
        for loop in reversed(each.loops):
            own = ctx.facts.counter(loop.var.name, max(ir.static(loop.stop) or 0, 2))
            stmts = (replace(loop, var=own, body=visit.substitute_in(stmts, {loop.var: own})),)
        first += ir.Allocate(words, loc=each.load.loc), *stmts
    moved = {each.original for each in found}

    def without(stmt: Stmt) -> Body | None:
        return () if stmt in moved or (isinstance(stmt, ir.Allocate) and stmt.buffer in homes) else None

    return (*first, *visit.redirect(visit.rewrite(body, without), at_home))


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
        elif (ends := _ends(stmt)) and ends[0] in allocated and is_readable(ctx.origins.get(ends[1], ends[1]), ctx):
            (moved,) = visit.substitute_in([stmt], values)
            needs = visit.children(moved.value) if isinstance(moved, ir.Store) else visit.operands(moved)
            if all(map(is_known, needs)):
                used = visit.variables(condition, *needs)
                yield _Found(stmt, moved, ends[0], tuple(loop for loop in loops if loop.var in used), condition)


def _ends(stmt: Stmt) -> tuple[Buffer, Buffer] | None:
    """The registers and the tensor of a request, or of a store of a bare load."""
    if isinstance(stmt, ir.Call) and stmt.name in _REQUESTS:
        words, source = stmt.args[:2]
        assert isinstance(words, ir.Address) and isinstance(source, ir.Address)
        return words.buffer, source.buffer
    if isinstance(stmt, ir.Store) and isinstance(stmt.value, ir.Load):
        return stmt.buffer, stmt.value.buffer
    return None
