"""Make the accesses of vector loops up to 16 bytes wide, one statement at a time.

    for v in vector(4):                  load<4>(x_v, &x[i])
        y[i + v] = x[i + v] + 1    ->    for v in unrolled(4): y_v[v] = x_v[v] + 1
                                         store<4>(&y[i], y_v)

A condition costs one test per vector if it is the same for all lanes, and becomes a count if it
holds for the first few. Any other access or statement stays a loop over the lanes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import conjuncts
from pytile.lower import build
from pytile.lower.analysis.address import in_bounds
from pytile.lower.analysis.coalesce import arithmetic, atomic_width
from pytile.lower.context import Context
from pytile.lower.instructions.cp_async import MIN_ASYNC_BYTES, copied_element
from pytile.lower.passes import lowering_pass
from pytile.lower.threads import lane_groups, nibbles, requests
from pytile.lower.threads.flatten import address
from pytile.lower.threads.vector_accesses import Lanes, with_bound_limits
from pytile.lower.threads.vector_operands import Operands

_WORTH_A_BRANCH = 8  # instructions for each lane, which a vector past the tensor's edge then skips


@lowering_pass(requires="role_branches packed_bytes common_tensors", provides="vectors")
def vectorize_loops(body: Body, ctx: Context) -> Body:
    def vectorize(loop: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(loop, ir.For) or loop.kind not in ("vector", "async"):
            return None
        scalar = replace(loop, kind="unrolled", body=visit.rewrite(loop.body, vectorize))
        if any(isinstance(stmt, (ir.Atomic, ir.Call)) and stmt.result for stmt in visit.walk(scalar.body)):
            return (scalar,)
        vectorizer = _Vectorizer(loop, ctx)
        stmts = tuple(vectorizer.block(scalar.body, None))
        return requests.go_first(stmts, ctx) if vectorizer.improved else (scalar,)

    return nibbles.make_atomic(requests.batch(visit.rewrite(body, vectorize), ctx), ctx)


def _only_store(body: Body) -> ir.Store | ir.Atomic | None:
    """The one access to memory that the statements come to."""
    is_atomic = len(body) == 1 and isinstance(body[0], ir.Atomic) and body[0].order == "relaxed"
    store = body[0] if is_atomic else build.as_one_store(body)
    return store if isinstance(store, (ir.Store, ir.Atomic)) and not nibbles.stored_half(store) else None


class _Vectorizer(Lanes):
    def __init__(self, loop: ir.For, ctx: Context) -> None:
        super().__init__(loop, ctx)
        self.asynchronous = loop.kind == "async"
        self.policy = (ir.EVICTIONS[loop.eviction],) if loop.eviction else ()
        self.per_lane: dict[Var, Expr] = {}  # bindings that became arrays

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
        mask, is_first = self.mask([stmt.condition], None) if analysable else None, ir.equal(self.lane, 0)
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
        elif count is None and not stmt.otherwise and is_first in conjuncts(self.facts.simplify(stmt.condition)):
            yield from visit.substitute_in(with_bound_limits(stmt), {self.lane: ir.ZERO})
        elif store := build.as_one_store((stmt,)):
            yield from self.statement(store, count)
        elif not stmt.otherwise and (only := _only_store(stmt.then)) and self.ctx.options.vectorize:
            yield from self.store(only, count, stmt.condition)
        else:
            yield self.each(stmt, count)

    def store(self, store: ir.Store | ir.Atomic, count: Expr | None, test: Expr = ir.TRUE) -> Iterator[Stmt]:
        """A store in the lanes that pass a `test`: wide, if that is all of them."""
        operands = Operands(store, count, self)
        passed, when = operands.fetch(test), operands.under((), test)
        fetched = visit.map_operands(store, lambda expr: operands.fetch(expr, when))
        yield from operands.ahead
        element, value = (store.buffer, store.indices), fetched.value
        name, (width, mask) = "store", self.plan(*element, (), count)
        if isinstance(store, ir.Atomic):
            name, width = "accumulate", min(width, atomic_width(store, self.ctx))
        may_branch = store.buffer.scope == "global" and visit.is_pure(*store.indices)
        if width < 2 or value is None or (when and not may_branch):
            if name == "store" and width < 2:
                self.report_narrow(*element, store.loc)
            yield self.each(build.when(passed, [fetched])[0], count)
            return
        if not when and isinstance(value, ir.Load) and value.buffer in operands.whole and value.indices == (self.lane,):
            yield from self.write(name, element, value.buffer, width, mask)
            return
        values = self.array(f"{store.buffer.name}_v", store.buffer.dtype)
        yield ir.Allocate(values, loc=store.loc)
        compute, wide = (
            ir.Store(values, (self.lane,), value, loc=store.loc),
            self.write(name, element, values, width, mask),
        )
        if when:
            tests: list[Stmt] = []
            passes = ir.Load(self.gathered("passes", passed, count, store.loc, tests), (self.lane,))
            narrow = ir.If(passes, (replace(store, value=ir.Load(values, (self.lane,))),))
            every = ir.all_of(*(self.at([passes], lane)[0] for lane in range(self.lanes)))
            yield from (*tests, self.each(ir.If(passes, (compute,)), None))
            yield ir.If(every, wide, (self.each(narrow, None),), loc=store.loc)
            return
        # The lanes beyond the count may compute too, if what they read is defined there.
        is_defined = all(each.scope == "local" and not each.shape for each in value.loaded - operands.whole)
        some = ir.all_of(mask.enabled, ir.TRUE if mask.first is None else ir.less(0, mask.first))
        stmts = self.each(compute, None if is_defined else count), *wide
        yield from build.when(some if arithmetic((compute,)) > _WORTH_A_BRANCH else ir.TRUE, stmts)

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
            return (
                self.each(ir.Call("cp_async", (*pointers, exists), template=(1, *self.policy), loc=store.loc), count),
            )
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
            copy = ir.Call("cp_async", (to, source_at, valid), template=(width, *self.policy), loc=store.loc)
            is_last = ir.FALSE if mask.first is None else self.ends_memory(source, start, width)
            last = replace(copy, name="cp_async_last", template=(width,))
            return (copy,) if is_last == ir.FALSE else (ir.If(is_last, (last,), (copy,)),)

        pieces = build.repeat(self.ctx, "piece", self.lanes // width, piece)
        pieces = (*self.checks((store.buffer, store.indices), None), *pieces)
        if count is None:
            return pieces
        return (ir.If(ir.less(count, self.lanes), tuple(self.store(store, count)), pieces),)
