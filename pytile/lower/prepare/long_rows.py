"""Spread a row that is too long for one block's registers over a cluster of blocks.

    Kernel(m) as row:                      Kernel(4, m, cluster=4) as (rank, row):
        f = fragment(65536)                    f = fragment(16384)
        copy(x[row, :], f)           ->        copy(x[row, rank * 16384 : (rank + 1) * 16384], f)
        reduce_sum(f, total)                   reduce_sum(f, own); send own to every block; total = the sum of those
        y[row] = total[0]                      if rank == 0: y[row] = total[0]

Each block takes a stretch of every tile that has the long axis. It repeats all the other work, and so has the same
values as the rest; only the first writes those to tensors. This comes before the passes, since it changes the grid.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Access, Body, Buffer, Expr, Region, Remark, Stmt, Var
from pytile.irtools import points, visit
from pytile.target import MAX_REGISTERS, WARP, Target

_SM_REGISTERS = 1 << 16
_LEAST_ROW = 4096  # elements
_WANTED_WORDS, _WANTED_SLOTS = 1 << 14, 64  # of a block's stretch, so that an SM holds several such blocks
MOST_BLOCKS = 8  # that every GPU with clusters allows
_CUT = 128  # elements. Stretches begin at cache lines
_PLAIN = ir.Let, ir.Allocate, ir.Store, ir.Atomic, ir.If, ir.For, ir.Loop, ir.Break, ir.Continue, ir.Barrier
_TILES = ir.Parallel, ir.Copy, ir.Fill, ir.Reduce, ir.Scan, ir.BlockScan


class _Declined(Exception):
    """Its arguments are the reason and its statement."""


def register_room(kernel: ir.Kernel) -> int:
    """The words of the largest fragment that leaves a block's registers room for the rest."""
    threads = -(-math.prod(kernel.threads) // WARP) * WARP  # the spare lanes hold their share
    return min(MAX_REGISTERS, _SM_REGISTERS // threads) * threads * 3 // 4


def split_long_rows(kernel: ir.Kernel, target: Target, aliased: bool) -> tuple[ir.Kernel, list[Remark]]:
    """`aliased`: any two tensors may overlap."""
    threads, stmts = math.prod(kernel.threads), visit.walk(kernel.body)
    room = register_room(kernel)
    reductions = [s for s in stmts if isinstance(s, ir.Reduce) and s.src.buffer.scope == "fragment"]
    longest = max(reductions, key=lambda stmt: _words(stmt.src.buffer), default=None)
    if not longest or _words(longest.src.buffer) <= room or kernel.cluster > 1 or not target.has_tma:
        return kernel, []
    tile = longest.src.buffer
    if (length := tile.extents[longest.src.spans[longest.axis].axis]) < _LEAST_ROW:
        return kernel, []
    wanted = -(-_words(tile) // min(_WANTED_WORDS, _WANTED_SLOTS * threads))
    splitter = _Splitter(kernel, length, min(1 << (wanted - 1).bit_length(), MOST_BLOCKS), aliased)
    try:
        split = splitter.split()
    except _Declined as declined:
        reason, stmt = declined.args
        text = f"the rows of `{tile.name}` crowd one block's registers, and a cluster cannot share them: {reason}"
        return kernel, [Remark("cluster-declined", stmt.loc, text, True)]
    text = f"a cluster of {split.cluster} blocks shares the rows of `{tile.name}`, {splitter.stretch} elements to each"
    return split, [Remark("row-cluster", longest.loc, text)]


def _words(tile: Buffer) -> int:
    return tile.size * tile.dtype.bytes // 4


class _Splitter:
    def __init__(self, kernel: ir.Kernel, length: int, blocks: int, aliased: bool) -> None:
        self.kernel, self.length, self.blocks, self.aliased = kernel, length, blocks, aliased
        self.rank, self.stretch = Var("rank"), -(-length // (blocks * _CUT)) * _CUT
        self.stmts = visit.walk(kernel.body)
        self.axes: dict[Buffer, int] = {}  # of the tiles that are split
        self.setup: list[Stmt] = []
        self.before: list[Access] = []  # to tensors, since the last barrier of the cluster

    def split(self) -> ir.Kernel:
        kernel, tiles = self.kernel, {}
        if len(kernel.grid) > 2 or kernel.cooperative or kernel.has_returns:
            raise _Declined("the grid has three axes, or its blocks wait for each other or return early", kernel)
        updated = {stmt.buffer.storage for stmt in self.stmts if isinstance(stmt, ir.Atomic)}
        for stmt in self.stmts:
            if not isinstance(stmt, _PLAIN + _TILES) or (isinstance(stmt, ir.Atomic) and (stmt.result or stmt.orders)):
                raise _Declined("every block would repeat this", stmt)
            read = (access.buffer for access in visit.own_accesses(stmt) if access.reads and not access.atomic)
            if any(buffer.scope == "global" and buffer.storage in updated for buffer in read):
                raise _Declined("other rows may update this tensor between one block's read and another's", stmt)
            keeps_parts = isinstance(stmt, ir.Parallel) and any(each.scope == "local" for each in _outer_writes(stmt))
            names_thread = not visit.variables(*visit.operands(stmt)).isdisjoint(kernel.thread_ids)
            if keeps_parts or names_thread or getattr(stmt, "layout", None):
                raise _Declined("this depends on which thread runs it", stmt)
            if isinstance(stmt, ir.Allocate) and stmt.buffer.scope in ("fragment", "shared"):
                if self.length in (extents := stmt.buffer.extents):
                    if extents.count(self.length) > 1 or stmt.buffer.layout:
                        raise _Declined("this tile has a layout of its own, or two such axes", stmt)
                    self.axes[stmt.buffer] = extents.index(self.length)
                    shape = tuple(ir.const(self.stretch if n == self.length else n) for n in extents)
                    tiles[stmt.buffer] = replace(stmt.buffer, shape=shape)
        body = visit.rename(self.block(kernel.body, in_loop=False), tiles)
        return replace(
            kernel,
            grid=(ir.const(self.blocks), *kernel.grid),
            blocks=(self.rank, *kernel.blocks),
            body=(*self.setup, *body),
            cluster=self.blocks,
        )

    def block(self, body: Body, in_loop: bool) -> Iterator[Stmt]:
        for stmt in body:
            is_control = isinstance(stmt, (ir.If, ir.For, ir.Loop))
            accesses = visit.own_accesses(stmt) if is_control else visit.accesses([stmt])
            yield from self.ordering(stmt, [access for access in accesses if access.buffer.scope == "global"], in_loop)
            if is_control and self.axes.keys().isdisjoint(access.buffer for access in accesses):
                yield visit.map_bodies(stmt, self.block, in_loop or not isinstance(stmt, ir.If))
            elif isinstance(stmt, ir.Parallel) and (var := self.long_variable(stmt)):
                yield self.loop(stmt, var)
            elif self.axes.keys().isdisjoint(access.buffer for access in accesses):
                yield self.repeated(stmt)
            elif isinstance(stmt, (ir.Copy, ir.Fill, ir.Reduce)):
                yield from self.operation(stmt, in_loop)
            else:
                raise _Declined("this reaches from one place in a row to another", stmt)

    def ordering(self, stmt: Stmt, accesses: list[Access], in_loop: bool) -> Iterator[Stmt]:
        """Other blocks may now make what came before. A barrier in a branch covers nothing after that."""
        earlier = (
            [a for a in visit.accesses(self.kernel.body) if a.buffer.scope == "global"] if in_loop else self.before
        )
        if any(self.clash(a, b) for a in earlier for b in accesses):
            yield ir.ClusterBarrier(loc=stmt.loc)
            self.before = [] if stmt in self.kernel.body else self.before
        self.before = self.before + accesses

    def clash(self, a: Access, b: Access) -> bool:
        may_be_anywhere = self.aliased or a.buffer.may_be_anywhere or b.buffer.may_be_anywhere
        return (a.writes or b.writes) and (may_be_anywhere or a.buffer.storage is b.buffer.storage)

    def repeated(self, stmt: Stmt) -> Stmt:
        """Work that every block has the same operands for."""
        written = _outer_writes(stmt)
        if not any(buffer.scope == "global" for buffer in written):
            if any(_depends_on_order(inner, stmt) for inner in visit.walk([stmt]) if _outer_writes(inner) & written):
                raise _Declined("the result depends on the order of the threads, so the blocks could disagree", stmt)
            return stmt
        if any(buffer.scope != "global" for buffer in written):
            raise _Declined("this writes both a tensor and a tile; give each a loop of its own", stmt)
        return ir.If(ir.equal(self.rank, 0), (stmt,), loc=stmt.loc)

    def own(self, extent: Expr) -> Expr:
        """How much of a row of this extent lies in the block's stretch, written to show what divides it."""
        if (known := ir.static(extent)) is None:
            return ir.index_op("min", extent - self.rank * self.stretch, self.stretch)
        if known >= self.blocks * self.stretch:
            return ir.const(self.stretch)
        unit = math.gcd(known, _CUT)
        return ir.index_op("min", known // unit - self.rank * (self.stretch // unit), self.stretch // unit) * unit

    def long_variable(self, loop: ir.Parallel) -> Var | None:
        """The variable along which a loop is split, if it is."""
        used = [access for access in visit.accesses(loop.body) if access.buffer in self.axes]
        along = {access.indices and access.indices[self.axes[access.buffer]] for access in used}
        is_free = all(buffer.scope == "global" or buffer in self.axes for buffer in _outer_writes(loop))
        if not used:
            along = {var for var, extent in zip(loop.vars, loop.extents) if ir.static(extent) == self.length}
        elif not is_free:
            raise _Declined("this loop gathers from the whole row; use T.reduce_sum or its kin", loop)
        return next((var for var in loop.vars if along == {var}), None) if is_free else None

    def loop(self, loop: ir.Parallel, var: Var) -> Stmt:
        axis, own = loop.vars.index(var), Var(var.name, var.dtype)
        extent = ir.static(loop.extents[axis])
        is_bounded = any(access.buffer in self.axes for _, access in visit.certain_accesses(loop.body))
        if not (is_bounded if extent is None else extent <= self.length):
            raise _Declined("this loop may be longer than the row", loop)

        def in_stretch(buffer: Buffer, indices: tuple[Expr, ...]) -> visit.Element:
            long = self.axes.get(buffer)
            return buffer, indices if long is None else (*indices[:long], own, *indices[long + 1 :])

        body = visit.substitute_in(visit.redirect(loop.body, in_stretch), {var: own + self.rank * self.stretch})
        names, extents = list(loop.vars), list(loop.extents)
        names[axis], extents[axis] = own, ir.cast(self.own(extents[axis]), var.dtype)
        return replace(loop, vars=tuple(names), extents=tuple(extents), body=body)

    def operation(self, stmt: ir.Copy | ir.Fill | ir.Reduce, in_loop: bool) -> Iterator[Stmt]:
        if isinstance(stmt, ir.Fill):
            yield replace(stmt, dst=self.narrowed(stmt.dst, self.long_span(stmt.dst, stmt), stmt))
            return
        tile = stmt.src if stmt.src.buffer in self.axes or isinstance(stmt, ir.Reduce) else stmt.dst
        span = self.long_span(tile, stmt)
        src = self.narrowed(stmt.src, span, stmt)
        if isinstance(stmt, ir.Reduce) and stmt.axis == span:
            if in_loop or stmt.dst.buffer in self.axes:
                raise _Declined("this reduction is in a loop, or its result lies in a row", stmt)
            yield from self.reduction(replace(stmt, src=src))
        elif stmt.dst.buffer.scope == "global" or stmt.dst.buffer in self.axes:
            span -= isinstance(stmt, ir.Reduce) and stmt.axis < span
            yield replace(stmt, src=src, dst=self.narrowed(stmt.dst, span, stmt))
        else:
            raise _Declined(f"every block would need all of `{stmt.dst.buffer.name}`", stmt)

    def long_span(self, region: Region, stmt: Stmt) -> int:
        axis = self.axes.get(region.buffer)
        for position, span in enumerate(region.spans):
            if span.axis == axis and span.step == 1 and ir.static(region.origin[span.axis]) == 0:
                return position
        raise _Declined("this does not walk the row from its start", stmt)

    def narrowed(self, region: Region, position: int, stmt: Stmt) -> Region:
        spans, origin, span = list(region.spans), list(region.origin), region.spans[position]
        spans[position] = span._replace(extent=self.own(span.extent))
        if region.buffer not in self.axes:
            origin[span.axis] += self.rank * (self.stretch * span.step)
        elif self.long_span(region, stmt) != position:
            raise _Declined("this turns a row", stmt)
        return Region(region.buffer, tuple(origin), tuple(spans))

    def reduction(self, stmt: ir.Reduce) -> Iterator[Stmt]:
        """Each block sends its result to all, and all combine those in one order."""
        dst, loc, dtype = stmt.dst, stmt.loc, dtypes.accumulator(stmt.src.buffer.dtype, stmt.dst.buffer.dtype)
        shape = [extent for extent in map(ir.static, dst.shape) if extent and extent > 0]
        if len(shape) < len(dst.shape):
            raise _Declined("the number of rows is known only at run time", stmt)
        sent, name = dtype if dtype.bytes >= 4 else dtypes.int32, dst.buffer.name
        own = ir.on_chip(f"{name}_own", dtype, shape, "fragment")
        results = ir.on_chip(f"{name}_blocks", sent, [*shape, self.blocks], "shared")
        landed = ir.on_chip(f"{name}_landed", dtypes.uint64, [1], "shared")
        self.setup += [ir.MBarrierInit(landed, (1,), loc=loc), ir.Allocate(results, loc=loc)]
        yield ir.Allocate(own, loc=loc)
        yield replace(stmt, dst=Region.whole(own), clear=True)

        point, peer = tuple(Var("i") for _ in shape), Var("peer")
        to, barrier = ir.Address(results, (*point, self.rank), "write"), ir.Address(landed, (ir.ZERO,), "update")
        operands = to, ir.cast(ir.Load(own, point), sent), barrier, peer
        send = ir.Call("send_to_block", operands, template=(sent,), loc=loc)
        sends = ir.For(peer, ir.ZERO, ir.const(self.blocks), ir.ONE, (send,), "unrolled", loc=loc)
        yield _over(point, own, sends)
        expect = ir.MBarrierArrive(landed, ir.ZERO, bytes=ir.const(results.size * sent.bytes), loc=loc)
        yield ir.If(ir.all_of(*(ir.equal(thread, 0) for thread in self.kernel.thread_ids)), (expect,), loc=loc)
        yield ir.MBarrierWait(landed, ir.ZERO, ir.ZERO, loc=loc)

        point = tuple(Var("i") for _ in shape)
        values = [] if stmt.clear else [ir.Load(dst.buffer, dst.at(point))]
        values += [ir.Load(results, (*point, ir.const(block))) for block in range(self.blocks)]
        total = reduce(lambda a, b: ir.op(stmt.op, a, b), (ir.cast(value, dtype) for value in values))
        store = ir.Store(dst.buffer, dst.at(point), ir.cast(total, dst.buffer.dtype), loc=loc)
        yield self.repeated(_over(point, own, store))


def _depends_on_order(write: Stmt, unit: Stmt) -> bool:
    """Whether it is a sum of floats, which rounds, or a store at which two points of a parallel loop may meet."""
    if isinstance(write, ir.Atomic) and write.kind != "store":
        return write.kind == "add" and write.buffer.dtype.is_float
    if not isinstance(write, (ir.Store, ir.Atomic)) or not isinstance(unit, ir.Parallel):
        return False
    extents = {var: ir.static(extent) for var, extent in zip(unit.vars, unit.extents) if extent != ir.ONE}
    if extents.keys() <= set(write.indices):
        return False
    values = points.every_value({var: range(extent) for var, extent in extents.items() if extent})
    known = [points.index_values(at, values) for at in write.indices if values and points.follows_from(values, at)]
    if not known or not all(extents.values()):
        return True
    places = np.reshape(np.broadcast_arrays(*known), (len(known), -1))
    return np.unique(places, axis=1).shape[1] < math.prod(filter(None, extents.values()))


def _over(point: tuple[Var, ...], tile: Buffer, stmt: Stmt) -> Stmt:
    return ir.Parallel(point or (Var("i"),), tile.shape or (ir.ONE,), (stmt,), loc=stmt.loc)


def _outer_writes(stmt: Stmt) -> set[Buffer]:
    """What a statement writes, but for what it allocates itself."""
    return visit.written([stmt]) - {inner.buffer for inner in visit.walk([stmt]) if isinstance(inner, ir.Allocate)}
