"""What depends on what within a kernel, through values and through control flow; above all, on which thread runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pytile import ir, visit
from pytile.ir import Body, Expr, Stmt

Value = ir.Var | ir.Buffer
_ALWAYS = object()  # a cause of variation that needs no cause itself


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


def dependents(roots: Iterable[Value], body: Body, threads: int) -> set[Value]:
    """The roots, and the variables and locals that depend on them or on which of the `threads` runs."""
    return reached([_ALWAYS, *roots], _edges(body, threads))


def prerequisites(exprs: Iterable[Expr], body: Body, threads: int) -> set[Value]:
    """The variables and buffers that some expressions depend on."""
    return reached(sources(*exprs), [(effect, cause) for cause, effect in _edges(body, threads)])


def reached(starts: Iterable[object], edges: Iterable[tuple[object, object]]) -> set[Value]:
    """The values among `starts` and all that the edges lead to from there."""
    found, onward = list(starts), dict[object, list[object]]()
    for start, end in edges:
        onward.setdefault(start, []).append(end)
    for item in found:
        found += onward.pop(item, ())
    return {item for item in found if isinstance(item, (ir.Var, ir.Buffer))}


def _edges(body: Body, threads: int) -> list[tuple[object, object]]:
    return [(cause, effect) for causes, effect in _influences(body, threads, apart=object()) for cause in causes]


def _influences(body: Body, threads: int, apart: object) -> Iterator[tuple[list[object], object]]:
    """Pairs of causes and what varies if one of them does. `apart` varies if only some threads run `body`."""
    for stmt in body:
        if isinstance(stmt, ir.Let):
            yield sources(stmt.value) + ([] if visit.is_pure(stmt.value) else [apart]), stmt.var
        elif isinstance(stmt, ir.Store):
            if stmt.buffer.scope == "local":
                yield [*sources(*visit.operands(stmt)), apart], stmt.buffer
        else:
            always = isinstance(stmt, (ir.Parallel, ir.Call)) or (isinstance(stmt, ir.Atomic) and threads > 1)
            parting, inside = [_ALWAYS] if always else sources(*deciders(stmt)), object()
            yield from ((parting, var) for var in visit.defined(stmt))
            if isinstance(stmt, ir.Extern):
                yield from ((parting, local) for local in visit.written([stmt]) if local.scope == "local")
            yield [*parting, apart], inside
            for inner in visit.bodies(stmt):
                yield from _influences(inner, threads, inside)
