"""Make the accesses of vector loops up to 16 bytes wide, one statement at a time.

    for v in vector(4):                  load<4>(x_v, &x[i])
        y[i + v] = x[i + v] + 1    ->    for v in unrolled(4): y_v[v] = x_v[v] + 1
                                         store<4>(&y[i], y_v)

A condition costs one test per vector if it is the same for all lanes, and becomes a count if it
holds for the first few. Any other access or statement stays a loop over the lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.errors import Loc
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import conjuncts, negate
from pytile.lower import build
from pytile.lower.analysis import unaligned
from pytile.lower.analysis.address import in_bounds, step_along, vector_width
from pytile.lower.analysis.coalesce import arithmetic, atomic_width
from pytile.lower.analysis.lanes import Mask, prefix_mask
from pytile.lower.analysis.tensors import is_readable
from pytile.lower.context import Context
from pytile.lower.instructions.cp_async import MIN_ASYNC_BYTES, copied_element
from pytile.lower.passes import lowering_pass
from pytile.lower.threads import lane_groups, nibbles, requests
from pytile.lower.threads.flatten import address, element_checks

_WORTH_A_BRANCH = 8  # instructions for each lane, which a vector past the tensor's edge then skips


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
        return requests.go_first(stmts, ctx) if vectorizer.improved else (scalar,)

    return nibbles.make_atomic(requests.batch(visit.rewrite(body, vectorize), ctx), ctx)


def _with_bound_limits(stmt: Stmt) -> Body:
    """A loop's bounds hold no `Load`: where a binding that became an array left one, read it first."""
    stmt = visit.map_bodies(stmt, visit.rewrite, _with_bound_limits)
    if not isinstance(stmt, ir.For):
        return (stmt,)
    held = {bound: Var("limit", bound.dtype) for bound in visit.operands(stmt) if not visit.is_pure(bound)}
    lets = [ir.Let(var, bound, loc=stmt.loc) for bound, var in held.items()]
    return (*lets, visit.map_operands(stmt, lambda bound: held.get(bound, bound)))


def _only_store(body: Body) -> ir.Store | ir.Atomic | None:
    """The one access to memory that the statements come to."""
    is_atomic = len(body) == 1 and isinstance(body[0], ir.Atomic) and body[0].order == "relaxed"
    store = body[0] if is_atomic else build.as_one_store(body)
    is_whole = isinstance(store, (ir.Store, ir.Atomic)) and not nibbles.stored_half(store)
    return store if is_whole and isinstance(store, (ir.Store, ir.Atomic)) else None


_Piece = Callable[[Expr, visit.Element, Mask], Body]


class _Read(NamedTuple):
    """A wide load. It `peeks` if it loads lanes that the program may not; it is `shifted` if it is not aligned."""

    width: int
    mask: Mask
    peeks: bool = False
    shifted: bool = False
    fill: Expr | None = None  # for the lanes outside the mask, if not zero


class _Ahead(NamedTuple):
    """What goes before a store in the first `count` lanes: statements, and the registers that they load."""

    store: ir.Store | ir.Atomic
    count: Expr | None
    stmts: list[Stmt]
    loaded: dict[tuple[Expr, tuple[Expr, ...]], Buffer]  # by the element and its conditions
    peeked: set[Buffer]  # some of whose lanes the program may not read


class _Vectorizer:
    def __init__(self, loop: ir.For, ctx: Context) -> None:
        self.ctx, self.facts = ctx, ctx.facts
        self.lane, self.lanes = loop.var, ir.static(loop.stop) or 1
        self.asynchronous = loop.kind == "async"
        self.per_lane: dict[Var, Expr] = {}  # bindings that became arrays
        self.improved = False
        self.unknown = ir.op("ne", ir.op("popcount", self.lane), ir.ZERO)  # stands for a test that gives no mask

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
        return prefix_mask(conditions, self.lane, self.lanes, count, self.facts)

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
        elif (first := ir.equal(self.lane, 0)) in (parts := conjuncts(self.facts.simplify(stmt.condition))) and not (
            stmt.otherwise or count
        ):
            rest = replace(stmt, condition=ir.all_of(*(part for part in parts if part != first)))
            yield from visit.substitute_in(_with_bound_limits(rest), {self.lane: ir.ZERO})
        elif store := build.as_one_store((stmt,)):
            yield from self.statement(store, count)
        elif not stmt.otherwise and (only := _only_store(stmt.then)) and self.ctx.options.vectorize:
            yield from self.store(only, count, stmt.condition)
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

    def in_pieces(self, element: visit.Element, width: int, mask: Mask, piece: _Piece) -> Body:
        """`piece` for the first lane and the address of each run of `width` lanes, and its own mask."""
        self.improved = True

        def numbered(number: Expr) -> Body:
            start = number * width
            place = address(element[0], self.at(element[1], start), self.ctx)
            return piece(start, place, mask._replace(first=None if mask.first is None else mask.first - start))

        return build.repeat(self.ctx, "piece", self.lanes // width, numbered)

    def write(self, name: str, element: visit.Element, registers: Buffer, width: int, mask: Mask) -> Body:
        def piece(start: Expr, place: visit.Element, own: Mask) -> Body:
            pointers = ir.Address(*place, "write" if name == "store" else "update"), ir.Address(registers, (start,))
            if own.first is None:
                return (ir.Call(name, pointers, template=(width,)),)
            return (ir.Call(f"{name}_first", (*pointers, own.first), template=(width,)),)

        return build.when(
            mask.enabled, (*self.checks(element, mask.first), *self.in_pieces(element, width, mask, piece))
        )

    def read(self, element: ir.Load, plan: _Read, loc: Loc | None, stmts: list[Stmt]) -> Buffer:
        """Add a wide load to the statements, and give its registers."""
        width, mask, peeks, shifted, fill = plan
        at, values = (element.buffer, element.indices), self.array(f"{element.buffer.name}_v", element.dtype)
        is_plain = not (peeks or shifted or fill) and mask.first is None
        is_plain = is_plain and (mask.enabled == ir.TRUE or element.dtype.bytes >= 4)

        def piece(start: Expr, place: visit.Element, own: Mask) -> Body:
            pointers = ir.Address(values, (start,), "write"), ir.Address(*place)
            if is_plain:
                return (ir.Call("load", pointers, template=(width,)),)
            shift = (
                unaligned.shift(element.buffer, self.at(element.indices, start), width, self.ctx) if shifted else None
            )
            return requests.load(*pointers, width, own, loc, peeks, fill, shift)

        checks, pieces = [*self.checks(at, mask.first)], self.in_pieces(at, width, mask, piece)
        stmts.append(ir.Allocate(values, zeroed=is_plain and mask.enabled != ir.TRUE, loc=loc))
        if is_plain:
            stmts += build.when(mask.enabled, (*checks, *pieces))
        else:
            stmts += (*(build.when(mask.enabled, checks) if checks else ()), *pieces)
        return values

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
        results, *others = (self.gathered("operands", operand, count, loc, ahead) for operand in group.operands)
        arguments: list[Expr] = [ir.Address(results, (ir.ZERO,), "read" if group.result else "update")]
        arguments += (*(ir.Address(other, (ir.ZERO,)) for other in others), *group.shared)
        if group.result:
            ahead.append(ir.Allocate(results := self.array("results", group.result), loc=loc))
            arguments.insert(0, ir.Address(results, (ir.ZERO,), "write"))
        ahead.append(ir.Call(group.name, tuple(arguments), template=(self.lanes, *group.template), loc=loc))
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

    def fetch(self, expr: Expr, when: tuple[Expr, ...], ahead: _Ahead) -> Expr:
        """An operand that is evaluated `when` some conditions hold, without what all its lanes can do `ahead`."""
        if self.lane not in expr.variables:
            return expr
        if isinstance(expr, ir.Load) and expr.buffer.in_memory and (values := self.load(expr, when, ahead)):
            return ir.Load(values, (self.lane,))
        below = visit.children(expr)
        name = expr.name if isinstance(expr, ir.Op) else ""
        if name == "nibble" and (values := self.load_halves(expr, when, ahead.stmts, ahead.count)):
            return ir.op("nibble", ir.Load(values, (self.lane // 2,)), ir.cast(self.lane % 2, dtypes.uint8))
        if name == "select" and not when and (loaded := self.filled(expr, ahead)):
            return loaded
        if name in ("select", "and", "or"):
            common = self.mask(below[:1], None) if visit.is_pure(below[0]) else None
            test = common.enabled if common and common.first is None else self.fetch(below[0], when, ahead)
            sides = [negate(below[0])] if name == "or" else [below[0], negate(below[0])]
            lazy = [self.fetch(b, self.under(when, side, ahead), ahead) for b, side in zip(below[1:], sides)]
            return visit.with_children(expr, [test, *lazy])
        expr = visit.with_children(expr, [self.fetch(child, when, ahead) for child in below])
        group = lane_groups.as_group(expr, self.lane, self.lanes, self.ctx)
        if group and lane_groups.may_run_ahead(expr, ahead.store, self.lane):
            operand, whole = group.operands[0], set(ahead.loaded.values()) - ahead.peeked
            is_loaded = isinstance(operand, ir.Load) and operand.buffer in whole
            if (not when and ahead.count is None) if group.divides else (not when or is_loaded):
                return ir.cast(self.together(group, ahead.count, ahead.store.loc, ahead.stmts), expr.dtype)
        return expr

    def under(self, when: tuple[Expr, ...], test: Expr, ahead: _Ahead) -> tuple[Expr, ...]:
        """The conditions with one more. A test that reads memory counts only if it can be made ahead, and once."""
        for part in conjuncts(test):
            changes = any(self.ctx.may_alias(each, ahead.store.buffer) for each in part.loaded)
            is_early = not changes and not self.moves(*when, part)
            when = (*when, part if visit.is_pure(part) or is_early else self.unknown)
        return when

    def load(self, element: ir.Load, when: tuple[Expr, ...], ahead: _Ahead) -> Buffer | None:
        """The registers of a wide load, if the lanes can have one."""
        for known in range(len(when) + 1):
            if values := ahead.loaded.get((element, when[:known])):
                return values
        plan = self.plan_read(element, when, ahead.count)
        if not plan and self.moves(*when) and visit.is_pure(*element.indices):
            plan = self.plan_read(element, self.for_some_lane(when), ahead.count)
            plan = plan._replace(peeks=True) if plan and is_readable(element.buffer, self.ctx) else None
        if not plan:
            return None
        values = ahead.loaded[element, when] = self.read(element, plan, ahead.store.loc, ahead.stmts)
        ahead.peeked.update([values] * plan.peeks)
        return values

    def plan_read(self, element: ir.Load, when: Sequence[Expr], count: Expr | None) -> _Read | None:
        buffer, indices = element.buffer, element.indices
        width, mask = self.plan(buffer, indices, when, count)
        is_narrow = width * buffer.dtype.bytes < 4
        if is_narrow and (wider := unaligned.width(buffer, indices, self.lane, self.lanes, self.ctx)):
            if some := self.mask_within_row(element, when, count):
                return _Read(wider, some, shifted=True)
        return _Read(width, mask) if width > 1 else None

    def mask_within_row(self, element: ir.Load, when: Sequence[Expr], count: Expr | None) -> Mask | None:
        """That of a shifted load, which itself skips the lanes before the row's start."""
        start = self.facts.simplify(ir.index_op("le", 0, element.indices[-1]))
        bounds = [each for each in in_bounds(element.buffer, element.indices, self.ctx) if each != start]
        if mask := self.mask([*when, *bounds], count):
            return mask
        (first,) = self.at(element.indices[-1:], 0)  # which may be so large that a later lane's index wraps
        room = element.buffer.shape[-1] - ir.index_op("max", first, -self.lanes)
        room = ir.cast(
            ir.index_op("max", ir.index_op("min", room, self.lanes if count is None else count), 0), dtypes.int32
        )
        return self.mask([*when, *(each for each in bounds if not self.moves(each))], room)

    def filled(self, choice: Expr, ahead: _Ahead) -> Expr | None:
        """`x[i] if i < n else c`, where a load can leave that constant in the lanes that it skips."""
        test, then, otherwise = visit.children(choice)
        element = then.args[0] if isinstance(then, ir.Op) and then.name == "cast" else then
        if not (isinstance(element, ir.Load) and element.buffer.in_memory and isinstance(otherwise, ir.Const)):
            return None
        fill, inside = ir.cast(otherwise, element.dtype), self.facts.assuming(test)
        if ir.cast(fill, choice.dtype) != otherwise or not visit.is_pure(test, *element.indices):
            return None
        is_zero = fill == ir.const(0, fill.dtype)
        if not is_zero and any(
            inside.simplify(b) != ir.TRUE for b in in_bounds(element.buffer, element.indices, self.ctx)
        ):
            return None
        if (element, ()) in ahead.loaded or not (plan := self.plan_read(element, [test], ahead.count)):
            return None
        values = self.read(element, plan._replace(fill=None if is_zero else fill), ahead.store.loc, ahead.stmts)
        return ir.cast(ir.Load(values, (self.lane,)), choice.dtype)

    def for_some_lane(self, conditions: Iterable[Expr]) -> list[Expr]:
        """Conditions that make a mask, and hold in every lane in which these do."""
        wider = []
        for part in conditions:
            if self.mask([part], None):
                wider.append(part)
            elif self.is_monotonic(part):
                wider.append(ir.op("or", *self.at_ends(part)))
        return wider

    def is_monotonic(self, test: Expr) -> bool:
        gap = self.facts.gap(test) if isinstance(test, ir.Op) and test.name in ("lt", "le") else None
        return gap is not None and step_along(gap, self.lane) is not None and visit.is_pure(test)

    def at_ends(self, expr: Expr) -> tuple[Expr, ...]:
        return *self.at([expr], 0), *self.at([expr], self.lanes - 1)

    def store(self, store: ir.Store | ir.Atomic, count: Expr | None, test: Expr = ir.TRUE) -> Iterator[Stmt]:
        """A store in the lanes that pass a `test`: wide, if that is all of them."""
        ahead = _Ahead(store, count, [], {}, set())
        passed = self.fetch(test, (), ahead)
        when = self.under((), test, ahead)
        fetched = visit.map_operands(store, lambda expr: self.fetch(expr, when, ahead))
        yield from ahead.stmts
        width, mask = self.plan(store.buffer, store.indices, (), count)
        name, may_branch = "store", store.buffer.scope == "global" and visit.is_pure(*store.indices)
        if isinstance(store, ir.Atomic):
            name, width = "accumulate", min(width, atomic_width(store, self.ctx))
        if width < 2 or fetched.value is None or (when and not may_branch):
            yield self.each(build.when(passed, [fetched])[0], count)
            return
        if not when and isinstance(fetched.value, ir.Load) and fetched.value.buffer in ahead.loaded.values():
            if fetched.value.indices == (self.lane,):
                yield from self.write(name, (store.buffer, store.indices), fetched.value.buffer, width, mask)
                return
        values = self.array(f"{store.buffer.name}_v", store.buffer.dtype)
        yield ir.Allocate(values, loc=store.loc)
        compute = ir.Store(values, (self.lane,), fetched.value, loc=store.loc)
        # The lanes beyond the count may compute too, if what they read is defined there.
        defined = {stmt.buffer for stmt in ahead.stmts if isinstance(stmt, ir.Allocate)} - ahead.peeked
        wide = self.write(name, (store.buffer, store.indices), values, width, mask)
        if not when:
            some = ir.all_of(mask.enabled, ir.TRUE if mask.first is None else ir.less(0, mask.first))
            stmts = self.each(compute, None if fetched.value.loaded <= defined else count), *wide
            yield from build.when(some if arithmetic((compute,)) > _WORTH_A_BRANCH else ir.TRUE, stmts)
            return
        prologue: list[Stmt] = []
        passes = ir.Load(self.gathered("passes", passed, count, store.loc, prologue), (self.lane,))
        narrow = ir.If(passes, (replace(store, value=ir.Load(values, (self.lane,))),))
        every = ir.all_of(*(self.at([passes], lane)[0] for lane in range(self.lanes)))
        yield from (*prologue, self.each(ir.If(passes, (compute,)), None))
        yield ir.If(every, wide, (self.each(narrow, None),), loc=store.loc)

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

    def load_halves(self, nibble: Expr, when: Sequence[Expr], loads: list[Stmt], count: Expr | None) -> Buffer | None:
        """Add to `loads` a wide one of the bytes that hold the lanes' 4-bit elements, and give its registers."""
        byte, which = visit.children(nibble)
        if not isinstance(byte, ir.Load) or self.moves(*when) or not (found := self.by_bytes(byte.indices, which)):
            return None
        pairs, indices = found
        width, mask = pairs.plan(byte.buffer, indices, when, None if count is None else (count + 1) // 2)
        if (width := min(width, pairs.lanes)) < 2:
            return None
        self.improved = True
        return pairs.read(ir.Load(byte.buffer, indices), _Read(width, mask), None, loads)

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
