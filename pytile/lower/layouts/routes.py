"""Reach a fragment's elements without shared memory: by selects among a thread's registers, and by shuffles.

    y[i] = f[k, i]         ->     y[i] = f[0, i] if k % 2 == 0 else f[1, i]

    for i in Parallel(32):        f_moved[0] = shuffle(f[0], 31 - tid)
        y[i] = f[31 - i]   ->     for i in Parallel(32): y[i] = f_moved[i]

A store that threads make alike, of an element that only some hold, takes effect in those.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.layout import Digit, Layout, joined, split
from pytile.ir import Access, Body, Expr, Stmt, Var
from pytile.irtools import points, visit
from pytile.lower import build
from pytile.lower.analysis.axis_checks import statement_checks
from pytile.lower.analysis.uniformity import varies
from pytile.lower.context import Context
from pytile.lower.layouts.conflicts import is_same_for_all
from pytile.lower.layouts.ownership import Route
from pytile.target import WARP


class Routing:
    """One unit's accesses, rewritten. `before` must precede it, and the loops over `picking` must be unrolled."""

    def __init__(self, unit: Stmt, routes: Mapping[Access, Route], ctx: Context) -> None:
        self.unit, self.ctx = unit, ctx
        self.routes = {access: route for access, route in routes.items() if not route.is_direct}
        self.picking = {name for route in routes.values() for name in route.picking}
        self.before: list[Stmt] = []
        self.moved: dict[Expr, Expr] = {}
        self.stmts = visit.rewrite([unit], self.statement) if self.routes else (unit,)

    def statement(self, stmt: Stmt) -> Body:
        new = visit.map_bodies(visit.map_operands(stmt, self.expression), visit.rewrite, self.statement)
        routed = {access.buffer for access in self.routes} if self.ctx.emulated else ()
        needed = statement_checks(stmt, routed.__contains__, self.ctx.facts)
        checks = [replace(visit.map_operands(check, self.expression), loc=stmt.loc) for check in needed]
        if isinstance(stmt, ir.Store) and (route := self.routes.get(next(stmt.effects()))):
            assert isinstance(new, ir.Store)
            return *checks, *self.store(new, route)
        return *checks, new

    def expression(self, expr: Expr) -> Expr:
        new = visit.map_children(expr, self.expression) if expr.loaded or isinstance(expr, ir.Address) else expr
        if not isinstance(expr, ir.Load) or not (
            route := self.routes.get(Access(expr.buffer, expr.indices, True, False))
        ):
            return new
        if route.own:
            held = self.ctx.layouts[expr.buffer]
            choices = [
                ir.Load(expr.buffer, self.element(held, digits)) for digits in _choices(held, route, route.steady)
            ]
            return build.selected(choices, _choice(held, route, visit.children(new)))
        if expr not in self.moved:
            self.moved[expr] = self.shuffled(expr, route)
        return self.moved[expr]

    def element(self, held: Layout, digits: Sequence[Expr]) -> tuple[Expr, ...]:
        """The one in a slot. In a parallel loop only the slot counts, so thread 0's element stands for all."""
        thread = 0 if isinstance(self.unit, ir.Parallel) else self.ctx.thread
        return tuple(self.ctx.facts.simplify(ir.as_index(index)) for index in held.coordinates(thread, digits))

    def store(self, store: ir.Store, route: Route) -> Iterator[Stmt]:
        held, loc = self.ctx.layouts[store.buffer], store.loc
        value, at = Var("value", store.value.dtype), [Var("index", index.dtype) for index in store.indices]
        lets = [
            ir.Let(name, each, loc=loc) for name, each in zip((value, *at), (store.value, *store.indices), strict=True)
        ]
        is_here = ir.TRUE if route.own else ir.equal(ir.as_index(held.nearest(self.ctx.thread, at)), self.ctx.thread)
        stores: list[Stmt] = []
        for number, digits in enumerate(_choices(held, route, route.steady)):
            element, is_chosen = self.element(held, digits), ir.equal(_choice(held, route, at), number)
            kept = ir.op("select", ir.all_of(is_here, is_chosen), value, ir.Load(store.buffer, element))
            stores.append(ir.Store(store.buffer, element, kept, loc=loc))
        yield from lets
        # The spare lanes hold elements too.
        yield from [ir.ThreadCode(tuple(stores), loc=loc)] if is_same_for_all(self.unit, self.ctx) else stores

    def shuffled(self, load: ir.Load, route: Route) -> Expr:
        """Fetch into a new fragment, which has an axis for each of the unit's own variables in the indices."""
        ctx, loc, source, names = self.ctx, self.unit.loc, load.buffer, visit.variables(*load.indices)
        held, run, own = ctx.layouts[source], Layout.replicated((), ctx.threads), list[Var]()
        if isinstance(self.unit, ir.Parallel) and isinstance(self.unit.layout, Layout):
            axes = [axis for axis, var in enumerate(self.unit.vars) if var in names]
            run = self.unit.layout.project(
                [self.unit.layout.shape[a] for a in axes], {a: n for n, a in enumerate(axes)}
            )
            own = [self.unit.vars[axis] for axis in axes]
        inner = (stmt for stmt in visit.walk([self.unit]) if isinstance(stmt, ir.For) and stmt.var in names)
        serial = {loop.var: points.constant_range(loop) or range(1) for loop in inner}
        self.picking.update(serial)
        more = [Digit(len(trips), axis, 1) for axis, trips in enumerate(serial.values(), len(own))]
        laid = Layout.of([*run.shape, *map(len, serial.values())], run.threads, [*run.slots, *more])
        moved = ir.on_chip(f"{source.name}_moved", source.dtype, laid.shape, "fragment")
        ctx.layouts[moved] = laid

        def at(exprs: Sequence[Expr], thread: Expr | int, slot: Expr) -> list[Expr]:
            place = laid.coordinates(thread, split(slot, [digit.extent for digit in laid.slots]))
            trips = [number * each.step + each.start for number, each in zip(place[len(own) :], serial.values())]
            values = {
                var: ir.cast(ir.as_index(c), var.dtype) for var, c in zip((*own, *serial), place[: len(own)] + trips)
            }
            return [visit.substitute(expr, values) for expr in exprs]

        def fetch(slot: Expr) -> Iterator[Stmt]:
            element, values = at(load.indices, ctx.thread, slot), []
            lane = ir.cast(ir.as_index(held.nearest(ctx.thread, element)) % WARP, dtypes.int32)
            for digits in _choices(held, route, at(route.steady, 0, slot)):
                number = ir.as_index(joined(digits[::-1], [digit.extent for digit in held.slots[::-1]]))
                operands = ir.const(-1, dtypes.uint32), ir.Load(ctx.flat(source), (number,)), lane, ir.const(WARP)
                values.append(Var("moved", source.dtype))
                yield ir.Call("shuffle", operands, values[-1], loc=loc)
            yield ir.Store(ctx.flat(moved), (slot,), build.selected(values, _choice(held, route, element)), loc=loc)

        fetches = build.repeat(ctx, "slot", laid.slot_count, fetch, "unrolled")
        self.before += ir.Allocate(moved, loc=loc), ir.ThreadCode(fetches, loc=loc)
        count = laid.slot_count * route.choices
        ctx.remark("fragment-shuffled", loc, f"`{source.name}` moves between lanes, by {count} shuffles a thread")
        place = (*own, *((var - each.start) // each.step for var, each in serial.items()))
        if not isinstance(self.unit, ir.Parallel) and varies(ctx, *load.indices):  # a fragment would look uniform
            return ir.Load(ctx.flat(moved), (ir.as_index(laid.slot(place)),))
        return ir.Load(moved, place)


def _choices(held: Layout, route: Route, steady: Sequence[Expr]) -> Iterator[list[Expr]]:
    """The digits of each slot in which the element may lie."""
    digits = [ir.cast(digit, dtypes.int32) for digit in held.slot_digits(steady)]
    for values in itertools.product(*(range(held.slots[position].extent) for position in route.chosen)):
        chosen = dict(zip(route.chosen, map(ir.const, values), strict=True))
        yield [chosen.get(position, digit) for position, digit in enumerate(digits)]


def _choice(held: Layout, route: Route, indices: Sequence[Expr]) -> Expr:
    """The number of the one in which it does."""
    digits = held.slot_digits(indices)
    return ir.as_index(joined([digits[p] for p in route.chosen], [held.slots[p].extent for p in route.chosen]))
