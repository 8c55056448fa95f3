"""Make the accesses of vector loops up to 16 bytes wide, one statement at a time.

    for v in vector(4):                  load<4>(x_v, &x[i])
        y[i + v] = x[i + v] + 1    ->    for v in unrolled(4): y_v[v] = x_v[v] + 1
                                         store<4>(&y[i], y_v)

A condition costs one test per vector if it is the same for all lanes, and becomes a count if it
holds for the first few. Any other access or statement stays a loop over the lanes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.errors import Loc
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import Linear, conjuncts, fits, negate
from pytile.lower import build
from pytile.lower.analysis.address import in_bounds, step_along, vector_width
from pytile.lower.analysis.coalesce import atomic_width
from pytile.lower.context import Context
from pytile.lower.instructions.cp_async import MIN_ASYNC_BYTES, copied_element
from pytile.lower.passes import lowering_pass
from pytile.lower.threads import lane_groups, nibbles
from pytile.lower.threads.flatten import address, element_checks


class Mask(NamedTuple):
    """The active lanes: none unless `enabled`, and otherwise only the `first` few (None: all)."""

    enabled: Expr = ir.TRUE
    first: Expr | None = None


@lowering_pass(requires="role_branches packed_bytes", provides="vectors")
def vectorize_loops(body: Body, ctx: Context) -> Body:
    def vectorize(loop: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(loop, ir.For) or loop.kind not in ("vector", "async"):
            return None
        scalar = replace(loop, kind="unrolled", body=visit.rewrite(loop.body, vectorize))
        if any(isinstance(stmt, (ir.Atomic, ir.Call)) and stmt.result for stmt in visit.walk(scalar.body)):
            return (scalar,)
        vectorizer = _Vectorizer(loop, ctx)
        stmts = tuple(vectorizer.block(scalar.body, None))
        return stmts if vectorizer.improved else (scalar,)

    return nibbles.make_atomic(visit.rewrite(body, vectorize), ctx)


def _with_bound_limits(stmt: Stmt) -> Body:
    """A loop's bounds hold no `Load`: where a binding that became an array left one, read it first."""
    stmt = visit.map_bodies(stmt, visit.rewrite, _with_bound_limits)
    if not isinstance(stmt, ir.For):
        return (stmt,)
    held = {bound: Var("limit", bound.dtype) for bound in visit.operands(stmt) if not visit.is_pure(bound)}
    lets = [ir.Let(var, bound, loc=stmt.loc) for bound, var in held.items()]
    return (*lets, visit.map_operands(stmt, lambda bound: held.get(bound, bound)))


class _Vectorizer:
    def __init__(self, loop: ir.For, ctx: Context) -> None:
        self.ctx, self.facts = ctx, ctx.facts
        self.lane, self.lanes = loop.var, ir.static(loop.stop) or 1
        self.asynchronous = loop.kind == "async"
        self.per_lane: dict[Var, Expr] = {}  # bindings that became arrays
        self.improved = False

    def moves(self, *exprs: Expr) -> bool:
        return self.lane in visit.variables(*exprs)

    def at(self, exprs: Sequence[Expr], lane: Expr | int) -> tuple[Expr, ...]:
        return tuple(visit.substitute(expr, {self.lane: ir.as_index(lane)}) for expr in exprs)

    def each(self, stmt: Stmt, count: Expr | None) -> Stmt:
        active = build.when(ir.TRUE if count is None else ir.less(self.lane, count), _with_bound_limits(stmt))
        return ir.For(self.lane, ir.ZERO, ir.const(self.lanes), ir.ONE, active, "unrolled", loc=stmt.loc)

    def array(self, name: str, dtype: dtypes.DType) -> Buffer:
        return ir.on_chip(name, dtype, [self.lanes], "local")

    def mask(self, conditions: Iterable[Expr], count: Expr | None) -> Mask | None:
        """The lanes, among the first `count`, where all the conditions hold; None if they are not a prefix."""
        enabled = []
        for part in (part for condition in conditions for part in conjuncts(condition)):
            if not self.moves(part):
                enabled.append(part)
                continue
            gap = self.facts.gap(part)
            step = None if gap is None else step_along(gap, self.lane)
            if gap is None or step is None or not isinstance(part, ir.Op) or part.name not in ("lt", "le"):
                return None
            # The condition is now: step x lane < room.
            room = gap.without(self.lane).times(-1)
            room = Linear(room.terms, room.constant + (part.name == "le"))
            if step == 0 or (
                abs(step) == 1 and Linear(room.terms, room.constant - (step < 0)).content % self.lanes == 0
            ):
                enabled += self.at([part], 0)
            elif step == 1:
                reach = self.facts.assuming(ir.all_of(*enabled)).span(room)  # the count matters only where they hold
                if reach[0] >= self.lanes:
                    continue
                exact = room.build(dtypes.int32 if fits(reach, dtypes.int32) else dtypes.int64)
                first = ir.cast(ir.index_op("max", ir.index_op("min", exact, self.lanes), 0), dtypes.int32)
                count = self.facts.simplify(first if count is None else ir.op("min", count, first))
            else:
                return None
        return Mask(ir.all_of(*enabled), count)

    def block(self, body: Body, count: Expr | None) -> Iterator[Stmt]:
        for position, stmt in enumerate(body):
            if isinstance(stmt, ir.Allocate):
                yield from self.block_with_private(stmt, body[position + 1 :], count)
                return
            yield from self.statement(visit.substitute_in([stmt], self.per_lane)[0], count)

    def block_with_private(self, allocate: ir.Allocate, rest: Body, count: Expr | None) -> Iterator[Stmt]:
        """A local inside the loop gets a copy for each lane."""
        old = allocate.buffer
        new = replace(old, shape=(ir.const(self.lanes), *old.shape))
        yield replace(allocate, buffer=new)
        yield from self.block(
            visit.redirect(rest, lambda b, at: (new, (self.lane, *at)) if b is old else (b, at)), count
        )

    def statement(self, stmt: Stmt, count: Expr | None) -> Iterator[Stmt]:
        if isinstance(stmt, ir.Let) and not self.moves(stmt.value):
            yield stmt
        elif isinstance(stmt, ir.Let):
            values = self.array(stmt.var.name, stmt.var.dtype)
            self.per_lane[stmt.var] = ir.Load(values, (self.lane,))
            yield ir.Allocate(values, loc=stmt.loc)
            yield from self.store(ir.Store(values, (self.lane,), stmt.value, loc=stmt.loc), count)
        elif isinstance(stmt, ir.Store) and (half := nibbles.stored_half(stmt)):
            yield from self.store_halves(stmt, *half, count)
        elif isinstance(stmt, ir.Store):
            fold = lane_groups.as_extremum(stmt, self.lane, self.lanes, self.ctx) if count is None else None
            yield from self.extremum(stmt, *fold) if fold else self.cp_async(stmt, count) or self.store(stmt, count)
        elif isinstance(stmt, ir.Atomic) and stmt.order == "relaxed":
            yield from self.store(stmt, count)
        elif isinstance(stmt, ir.For) and not self.moves(*visit.operands(stmt)) and not visit.jumps_out(stmt.body):
            yield replace(stmt, body=tuple(self.block(stmt.body, count)))
        elif isinstance(stmt, ir.If):
            yield from self.branch(stmt, count)
        else:
            yield self.each(stmt, count)

    def branch(self, stmt: ir.If, count: Expr | None) -> Iterator[Stmt]:
        analysable = visit.is_pure(stmt.condition) or not self.moves(stmt.condition)
        mask = self.mask([stmt.condition], None) if analysable else None
        if mask and mask.first is None:
            self.improved |= self.moves(stmt.condition)
            then, otherwise = (tuple(self.block(side, count)) for side in (stmt.then, stmt.otherwise))
            yield ir.If(mask.enabled, then, otherwise, loc=stmt.loc)
        elif mask and mask.first is not None and not stmt.otherwise:
            active = Var("active")
            value = mask.first if count is None else ir.op("min", count, mask.first)
            self.facts.declare(active, 0, self.lanes)
            yield ir.Let(active, value, loc=stmt.loc)
            yield ir.If(ir.all_of(mask.enabled, ir.less(0, active)), tuple(self.block(stmt.then, active)), loc=stmt.loc)
        elif store := build.as_one_store((stmt,)):
            yield from self.statement(store, count)
        else:
            yield self.each(stmt, count)

    def plan(
        self, buffer: Buffer, indices: Sequence[Expr], when: Sequence[Expr], count: Expr | None
    ) -> tuple[int, Mask]:
        """The width and the lanes of a vector access; width 0 if the lanes must go one by one."""
        most = min(self.lanes, swizzle.unit) if (swizzle := self.ctx.swizzles.get(buffer)) else self.lanes
        if buffer.in_memory and (width := min(most, vector_width(buffer, indices, self.lane, self.ctx))):
            if mask := self.mask([*when, *in_bounds(buffer, indices, self.ctx)], count):
                return width, mask
        return 0, Mask()

    def transfer(self, name: str, element: visit.Element, registers: Buffer, width: int, mask: Mask) -> Body:
        self.improved = True

        def piece(number: Expr) -> Body:
            start = number * width
            place = address(element[0], self.at(element[1], start), self.ctx)
            if name == "load":
                pointers = ir.Address(registers, (start,), "write"), ir.Address(*place)
            else:
                pointers = ir.Address(*place, "write" if name == "store" else "update"), ir.Address(registers, (start,))
            if mask.first is None:
                return (ir.Call(name, pointers, template=(width,)),)
            return (ir.Call(f"{name}_first", (*pointers, mask.first - start), template=(width,)),)

        pieces = build.repeat(self.ctx, "piece", self.lanes // width, piece)
        return build.when(mask.enabled, (*self.checks(element, mask.first), *pieces))

    def checks(self, element: visit.Element, count: Expr | None) -> Iterator[Stmt]:
        """Those of a vector access's first lane and its last."""
        buffer, indices = element
        some, last = (ir.TRUE, self.lanes - 1) if count is None else (ir.less(0, count), count - 1)
        if next(element_checks(buffer, indices, some, self.ctx), None):
            for lane in (0, last):
                yield from element_checks(buffer, self.at(indices, lane), some, self.ctx)

    def gathered(self, name: str, value: Expr, count: Expr | None, loc: Loc | None, ahead: list[Stmt]) -> Buffer:
        """An array of each lane's value, and 0 beyond `count`, which statements added to `ahead` fill."""
        values = self.array(name, value.dtype)
        ahead.append(ir.Allocate(values, zeroed=count is not None, loc=loc))
        ahead.append(self.each(ir.Store(values, (self.lane,), value, loc=loc), count))
        return values

    def together(self, group: lane_groups.Group, count: Expr | None, loc: Loc | None, ahead: list[Stmt]) -> Expr:
        """A lane's result of an operation on all of them."""
        self.improved = True
        results = operands = self.gathered("operands", group.operand, count, loc, ahead)
        arguments = [ir.Address(operands, (ir.ZERO,), "read" if group.result else "update"), *group.shared]
        if group.result:
            ahead.append(ir.Allocate(results := self.array("results", group.result), loc=loc))
            arguments.insert(0, ir.Address(results, (ir.ZERO,), "write"))
        ahead.append(ir.Call(group.name, tuple(arguments), template=(self.lanes,), loc=loc))
        return ir.Load(results, (self.lane,))

    def extremum(self, store: ir.Store, name: str, operand: Expr) -> Iterator[Stmt]:
        """Fold the lanes in their own dtype, and combine the total with that alone."""
        self.improved = True
        values, folded, loc = self.array("operands", operand.dtype), Var("folded", operand.dtype), store.loc
        yield ir.Allocate(values, loc=loc)
        yield from self.store(ir.Store(values, (self.lane,), operand, loc=loc), None)
        arguments = ir.Address(values, (ir.ZERO,)), ir.Combiner(name, operand.dtype)
        yield ir.Call("extremum", arguments, folded, (self.lanes,), loc=loc)
        total = ir.Load(store.buffer, self.at(store.indices, 0))
        yield ir.Store(store.buffer, total.indices, ir.op(name, total, ir.cast(folded, total.dtype)), loc=loc)

    def store(self, store: ir.Store | ir.Atomic, count: Expr | None) -> Iterator[Stmt]:
        loads: list[Stmt] = []
        loaded: dict[tuple[Expr, tuple[Expr, ...]], Expr] = {}

        def fetch(expr: Expr, when: tuple[Expr, ...]) -> Expr:
            if self.lane not in expr.variables:
                return expr
            if isinstance(expr, ir.Load):
                width, mask = self.plan(expr.buffer, expr.indices, when, count)
                if width > 1 and (expr, when) not in loaded:
                    values = self.array(f"{expr.buffer.name}_v", expr.dtype)
                    loads.append(ir.Allocate(values, zeroed=mask.enabled != ir.TRUE, loc=store.loc))
                    loads.extend(self.transfer("load", (expr.buffer, expr.indices), values, width, mask))
                    loaded[expr, when] = ir.Load(values, (self.lane,))
                if width > 1:
                    return loaded[expr, when]
            below = visit.children(expr)
            if (
                isinstance(expr, ir.Op)
                and expr.name == "nibble"
                and (values := self.load_halves(expr, when, loads, count))
            ):
                return ir.op("nibble", ir.Load(values, (self.lane // 2,)), ir.cast(self.lane % 2, dtypes.uint8))
            if isinstance(expr, ir.Op) and expr.name in ("select", "and", "or"):
                test = below[0]
                sides = [negate(test)] if expr.name == "or" else [test, negate(test)]
                lazy = [
                    fetch(b, (*when, side)) if visit.is_pure(test) else b
                    for b, side in zip(below[1:], sides, strict=False)
                ]
                return visit.with_children(expr, [fetch(test, when), *lazy])
            expr = visit.with_children(expr, [fetch(child, when) for child in below])
            group = lane_groups.as_group(expr, self.lane, self.ctx) if self.lanes > 1 else None
            if group and lane_groups.may_run_ahead(expr, store, self.lane):
                is_safe = not when or (not group.shared and group.operand in loaded.values())
                if is_safe and (count is None or not group.shared):  # a zero would send a division the slow way
                    return ir.cast(self.together(group, count, store.loc, loads), expr.dtype)
            return expr

        fetched = visit.map_operands(store, lambda expr: fetch(expr, ()))
        yield from loads
        width, mask = self.plan(store.buffer, store.indices, (), count)
        name = "store"
        if isinstance(store, ir.Atomic):
            name, width = "accumulate", min(width, atomic_width(store, self.ctx))
        if width > 1 and isinstance(fetched.value, ir.Load) and fetched.value in loaded.values():
            yield from self.transfer(name, (store.buffer, store.indices), fetched.value.buffer, width, mask)
        elif width > 1 and fetched.value is not None:
            values = self.array(f"{store.buffer.name}_v", store.buffer.dtype)
            yield ir.Allocate(values, loc=store.loc)
            yield self.each(ir.Store(values, (self.lane,), fetched.value, loc=store.loc), count)
            yield from self.transfer(name, (store.buffer, store.indices), values, width, mask)
        else:
            yield self.each(fetched, count)

    def by_bytes(self, indices: Sequence[Expr], which: Expr) -> tuple[_Vectorizer, tuple[Expr, ...]] | None:
        """If each pair of lanes has the two halves of one byte: a loop over those bytes, and their indices in it."""
        pair = self.facts.counter("pair", max(self.lanes // 2, 2))
        low, high = ([*map(self.facts.simplify, self.at([*indices, which], pair * 2 + half))] for half in (0, 1))
        if self.lanes % 2 or low[:-1] != high[:-1] or (ir.static(low[-1]), ir.static(high[-1])) != (0, 1):
            return None
        if not self.moves(*indices) or not visit.is_pure(*indices):
            return None
        loop = ir.For(pair, ir.ZERO, ir.const(self.lanes // 2), ir.ONE, (), "vector")
        return _Vectorizer(loop, self.ctx), tuple(low[:-1])

    def load_halves(self, nibble: ir.Op, when: Sequence[Expr], loads: list[Stmt], count: Expr | None) -> Buffer | None:
        """Add to `loads` a wide one of the bytes that hold the lanes' 4-bit elements, and give its registers."""
        byte, which = nibble.args
        if not isinstance(byte, ir.Load) or self.moves(*when) or not (found := self.by_bytes(byte.indices, which)):
            return None
        pairs, indices = found
        width, mask = pairs.plan(byte.buffer, indices, when, None if count is None else (count + 1) // 2)
        if (width := min(width, pairs.lanes)) < 2:
            return None
        values, self.improved = pairs.array(f"{byte.buffer.name}_v", byte.dtype), True
        loads.append(ir.Allocate(values, zeroed=mask.enabled != ir.TRUE))
        loads.extend(pairs.transfer("load", (byte.buffer, indices), values, width, mask))
        return values

    def store_halves(self, store: ir.Store, which: Expr, value: Expr, count: Expr | None) -> Iterator[Stmt]:
        """A store of 4-bit elements: of whole bytes, where the lanes have both halves."""
        if not (found := self.by_bytes(store.indices, which)):
            yield self.each(store, count)
            return
        (pairs, indices), values, loc = found, self.array(f"{store.buffer.name}_half", dtypes.uint8), store.loc
        self.improved = True
        yield ir.Allocate(values, loc=loc)
        yield from self.store(ir.Store(values, (self.lane,), value, loc=loc), count)
        low, high = (ir.Load(values, (pairs.lane * 2 + half,)) for half in (0, 1))
        whole = ir.Store(
            store.buffer, indices, ir.op("bitor", low, ir.op("shl", high, ir.const(4, low.dtype))), loc=loc
        )
        yield from pairs.store(whole, None if count is None else count // 2)
        if count is not None:  # an odd count ends within a byte
            merged = ir.op("with_nibble", ir.Load(store.buffer, store.indices), which, ir.Load(values, (self.lane,)))
            is_left = ir.op("and", ir.equal(self.lane % 2, 0), ir.equal(self.lane + 1, count))
            yield self.each(ir.If(is_left, (replace(store, value=merged),), loc=loc), None)

    def ends_memory(self, source: ir.Load, start: Expr, width: int) -> Expr:
        """Whether the tensor's memory may end inside the vector of `width` lanes from `start`."""
        tensor = source.buffer
        existing = self.plan(tensor, source.indices, (), None)[1].first
        if existing is None:
            return ir.FALSE
        last_rows = [
            ir.equal(index, extent - 1)
            for index, extent, stride in zip(source.indices, tensor.shape, tensor.strides)
            if not self.moves(index) and self.facts.bounds(stride)[0] > 0
        ]
        return ir.all_of(ir.less(start, existing), ir.less(existing, start + width), *last_rows)

    def cp_async(self, store: ir.Store, count: Expr | None) -> Body:
        """The statement as cp.async; nothing, if it is not a copy that can be."""
        copied = copied_element(store.value) if self.asynchronous else None
        if copied is None:  # also where the guard is known to fail in this iteration, and only the zero is left
            return ()
        source, guard = copied
        width, mask = self.plan(source.buffer, source.indices, [guard], None)
        width = min(width, self.plan(store.buffer, store.indices, (), None)[0])
        if not width and store.buffer.dtype.bytes >= MIN_ASYNC_BYTES:  # each element can have a guard of its own
            self.improved = True
            pointers = ir.Address(store.buffer, store.indices, "write"), ir.Address(source.buffer, source.indices)
            exists = ir.all_of(guard, *in_bounds(source.buffer, source.indices, self.ctx))
            return (self.each(ir.Call("cp_async", (*pointers, exists), template=(1,), loc=store.loc), count),)
        if width * store.buffer.dtype.bytes < MIN_ASYNC_BYTES:
            self.ctx.remark(
                "copy-synchronous",
                store.loc,
                "the copy stays synchronous: its guard does not keep a prefix of each vector",
                True,
            )
            return ()
        self.improved = True

        def piece(number: Expr) -> Body:
            start = number * width
            to = ir.Address(*address(store.buffer, self.at(store.indices, start), self.ctx), "write")
            source_at = ir.Address(*address(source.buffer, self.at(source.indices, start), self.ctx))
            valid = mask.enabled  # all of it or none; or else a count
            if mask.first is not None:
                some = ir.index_op("max", ir.index_op("min", mask.first - start, width), 0)
                valid = ir.op("select", mask.enabled, some, ir.ZERO)
            copy = ir.Call("cp_async", (to, source_at, valid), template=(width,), loc=store.loc)
            is_last = ir.FALSE if mask.first is None else self.ends_memory(source, start, width)
            return (
                (copy,) if is_last == ir.FALSE else (ir.If(is_last, (replace(copy, name="cp_async_last"),), (copy,)),)
            )

        pieces = build.repeat(self.ctx, "piece", self.lanes // width, piece)
        pieces = (*self.checks((store.buffer, store.indices), None), *pieces)
        if count is None:
            return pieces
        return (ir.If(ir.less(count, self.lanes), tuple(self.store(store, count)), pieces),)
