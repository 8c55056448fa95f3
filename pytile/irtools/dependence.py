"""What depends on what in a kernel, through values and control flow; and so, which threads agree on a value."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from enum import IntEnum

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.dataflow import Flow, Jumps
from pytile.target import WARP


class Level(IntEnum):
    """The largest groups of threads that agree on a value. Of two levels, the greater is the more divergent."""

    BLOCK, ROLE, WARP, THREAD = range(4)


LANE = object()  # the cause of values that differ within a warp, but not from one warp to the next


def sources(*exprs: Expr) -> list[object]:
    """The variables and buffers that some expressions name."""
    return [*visit.variables(*exprs), *visit.loaded(*exprs)]


def deciders(stmt: Stmt) -> list[Expr]:
    """The values that decide a thread's way through a branch or a loop."""
    if isinstance(stmt, (ir.For, ir.Loop)):
        return [*visit.operands(stmt), *_exit_conditions(stmt.body)]
    return [stmt.condition] if isinstance(stmt, ir.If) else []


def _exit_conditions(body: Body) -> Iterator[Expr]:
    for stmt in body:
        if isinstance(stmt, ir.If) and visit.jumps_out([stmt]):
            yield stmt.condition
            yield from _exit_conditions(stmt.then + stmt.otherwise)


def inputs(loop: ir.Parallel) -> set[object]:
    """The variables and buffers from outside it that a parallel loop uses."""
    own: set[object] = {*visit.definitions([loop])}
    own |= {stmt.buffer for stmt in visit.walk(loop.body) if isinstance(stmt, ir.Allocate)}
    used: set[object] = {*visit.variables(*visit.expressions([loop]))}
    used |= {access.buffer for access in visit.accesses(loop.body)}
    return used - own


def reached(starts: Iterable[object], edges: Iterable[tuple[object, object]]) -> set[object]:
    """The `starts`, and all that the edges lead to from there."""
    found, onward = list(starts), dict[object, list[object]]()
    for start, end in edges:
        onward.setdefault(start, []).append(end)
    for item in found:
        found += onward.pop(item, ())
    return set(found)


def is_private(item: object) -> bool:
    """Whether each thread has a copy of its own."""
    return isinstance(item, Var) or (isinstance(item, ir.Buffer) and item.scope == "local")


class Dependences(Flow[object]):
    """A graph over variables, buffers, levels, and the branches and loops, the innermost of which is the walk's state.

    Given a `role`, it leaves the other roles out. What a tile operation defines for its own use is not in it.
    """

    def __init__(
        self,
        body: Body,
        thread_ids: Collection[Var],
        threads: int,
        role: ir.WarpRole | None = None,
        is_ragged: bool = False,
    ) -> None:
        super().__init__()
        self.thread_ids, self.threads, self.role = set(thread_ids), threads, role
        self.is_ragged = is_ragged  # the last warp has spare lanes, which take no part in a shuffle
        self.defined: set[object] = set()
        self.edges: list[tuple[object, object]] = [(Level.THREAD, LANE)]  # from a cause to its effect
        self.votes: set[tuple[object, object]] = set()  # the edges along which a warp's lanes come to agree
        for thread in thread_ids:
            self._add([Level.THREAD] * (threads > 1), thread)
        self.forward(body, Level.BLOCK)

    def dependents(self, *roots: object) -> set[object]:
        """The roots, and all that depends on them or on which thread runs."""
        return reached((*roots, Level.ROLE, Level.WARP, Level.THREAD), self.edges)

    def prerequisites(self, *exprs: Expr) -> set[object]:
        return reached(sources(*exprs), [(effect, cause) for cause, effect in self.edges])

    def levels(self, uniform: Iterable[Var]) -> dict[object, Level]:
        """Each value's level. One that the body does not define, and that is not given as `uniform`, is divergent."""
        levels = dict.fromkeys((*uniform, *self.defined), Level.BLOCK)
        unknown = [item for item, _ in self.edges if item not in levels and is_private(item)]
        across_warps, within_warps = self.edges[1:], [edge for edge in self.edges if edge not in self.votes]
        for level, more in ((Level.ROLE, []), (Level.WARP, [Level.THREAD, *unknown] if self.votes else [])):
            levels |= dict.fromkeys(reached((level, *more), across_warps), level)
        return levels | dict.fromkeys(reached((Level.THREAD, *unknown), within_warps), Level.THREAD)

    def enters(self, stmt: Stmt) -> bool:
        is_elsewhere = isinstance(stmt, ir.WarpRole) and self.role is not None and stmt.first != self.role.first
        return not is_elsewhere and not isinstance(stmt, (*ir.BLOCK_WIDE, ir.Call))

    def join(self, *controls: object) -> object:
        return controls[0]

    def through(self, stmt: Stmt, before: object, entering: object, jumps: Jumps[object]) -> object:
        for body in visit.bodies(stmt):
            self.forward(body, entering)
        return before

    def transfer(self, stmt: Stmt, control: object) -> object:
        """A load or a store under a branch that only some threads take is made by each at a time of its own."""
        if isinstance(stmt, ir.Let):
            self._add(self.causes(stmt.value) + [control] * bool(stmt.value.loaded), stmt.var)
        elif isinstance(stmt, (ir.Allocate, ir.Store)) and stmt.buffer.scope == "local":
            self._add(self.causes(*visit.operands(stmt)) + [control] * isinstance(stmt, ir.Store), stmt.buffer)
        elif isinstance(stmt, ir.Call) and Trait.WARP_UNIFORM in stmt.traits and stmt.args[3:] in ((), _WHOLE_WARP):
            choosers, polled = self.causes(stmt.args[0], *stmt.args[2:]), [control, *self.causes(stmt.args[1])]
            self._add([Level.WARP] * self.is_ragged + choosers + polled, stmt.result)
            self.votes |= {(cause, stmt.result) for cause in polled if cause not in choosers}
        elif isinstance(stmt, (*ir.BLOCK_WIDE, ir.Call, ir.Atomic)):
            for item in filter(is_private, (getattr(stmt, "result", None), *visit.written([stmt]))):
                self._add([Level.THREAD] * (self.threads > 1 or not isinstance(stmt, ir.Atomic)), item)
        elif visit.bodies(stmt) and self.enters(stmt):
            parting = [Level.ROLE] if isinstance(stmt, ir.WarpRole) else self.causes(*deciders(stmt))
            for var in visit.defined(stmt):
                self._add([Level.THREAD] if isinstance(stmt, ir.WarpRole) else [*parting], var)
            self._add([*parting, control], stmt)
            return stmt
        return control

    def _add(self, causes: Iterable[object], effect: object) -> None:
        self.defined.add(effect)
        self.edges += [(cause, effect) for cause in causes]

    def causes(self, *exprs: Expr) -> list[object]:
        found: list[object] = []
        for expr in exprs:
            if self.thread_ids.isdisjoint(expr.variables) or type(expr) is Var:
                found += sources(expr)
            elif self._tells_only_the_warp(expr):
                found.append(Level.WARP)
            elif self._tells_only_the_lane(expr):
                found.append(LANE)
            else:
                found += (*self.causes(*visit.children(expr)), *expr.loaded)
        return found

    def _tells_only_the_lane(self, expr: Expr) -> bool:
        if not isinstance(expr, ir.Op) or expr.name != "mod" or len(self.thread_ids) > 1 or self.threads == 1:
            return False
        return expr.args[0] in self.thread_ids and WARP % (ir.static(expr.args[1]) or WARP + 1) == 0

    def _tells_only_the_warp(self, expr: Expr) -> bool:
        """As `tid // 128` and `tid < 64` do."""
        if not isinstance(expr, ir.Op) or expr.name not in ("floordiv", "lt", "le") or len(self.thread_ids) > 1:
            return False
        is_turned = expr.name != "floordiv" and isinstance(expr.args[0], ir.Const)
        thread, bound = expr.args[::-1] if is_turned else expr.args
        if isinstance(thread, ir.Op) and thread.name == "add" and (ir.static(thread.args[1]) or 1) % WARP == 0:
            thread = thread.args[0]
        is_inclusive = expr.name == ("lt" if is_turned else "le")
        return thread in self.thread_ids and isinstance(bound, ir.Const) and (bound.value + is_inclusive) % WARP == 0


_WHOLE_WARP = (ir.const(WARP),)  # as the width of a shuffle
