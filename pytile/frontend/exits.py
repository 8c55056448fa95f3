"""Turn early exits into structure, since the IR has no `return`.

    if c: exit              if not c:
    rest           ->           rest

Where both sides of an `if` may fall through, or the exit is in a loop, a flag records it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytile import ir
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend.limits import MAX_NESTING
from pytile.irtools import visit


@dataclass(frozen=True, eq=False, slots=True)
class Exit(ir.Stmt):
    """Skip the rest of a function, a kernel or one iteration of a `Parallel`. It never leaves the front end."""


def remove_exits(body: Sequence[ir.Stmt], depth: int) -> ir.Body:
    """`body`, which is `depth` blocks deep, with each `Exit` skipping to its end."""
    remover = _Remover()
    result = remover.straight(body, depth, flagged=False)
    if not remover.uses_flag:
        return result
    loc = body[0].loc
    return ir.Allocate(remover.flag, loc=loc), ir.Store(remover.flag, (), ir.FALSE, loc=loc), *result


def _always_exits(body: ir.Body) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ir.If):
        return _always_exits(last.then) and _always_exits(last.otherwise)
    return isinstance(last, Exit)


def _branch(condition: ir.Expr, then: ir.Body, otherwise: ir.Body, like: ir.Stmt) -> ir.Body:
    if then:
        return (ir.If(condition, then, otherwise, loc=like.loc),)
    return (ir.If(ir.op("not", condition), otherwise, loc=like.loc),) if otherwise else ()


class _Remover:
    def __init__(self) -> None:
        self.flag = ir.on_chip("returned", dtypes.bool_, (), "local")
        self.uses_flag = False

    def raise_flag(self, like: ir.Stmt) -> ir.Stmt:
        self.uses_flag = True
        return ir.Store(self.flag, (), ir.TRUE, loc=like.loc)

    def straight(self, body: Sequence[ir.Stmt], depth: int, flagged: bool) -> ir.Body:
        """Code outside any loop. `flagged`: something after it asks whether it has exited."""
        at = next((at for at, stmt in enumerate(body) if visit.contains((stmt,), Exit)), None)
        if at is None:
            return tuple(body)
        before, stmt, rest = tuple(body[:at]), body[at], tuple(body[at + 1 :])
        if isinstance(stmt, Exit):
            return (*before, self.raise_flag(stmt)) if flagged else before
        if depth >= MAX_NESTING:
            raise CompileError(
                f"blocks nest past the limit of {MAX_NESTING}: "
                "each early exit nests what follows it, so join some with `or`",
                stmt.loc,
            )
        if isinstance(stmt, ir.If):
            then, otherwise = stmt.then, stmt.otherwise
            if _always_exits(then):
                otherwise, rest = otherwise + rest, ()
            elif _always_exits(otherwise):
                then, rest = then + rest, ()
            arms = [self.straight(arm, depth + 1, flagged or bool(rest)) for arm in (then, otherwise)]
            head = _branch(stmt.condition, arms[0], arms[1], stmt)
        else:
            head = (visit.map_bodies(stmt, self.looping),)
        return before + head + _branch(ir.Load(self.flag, ()), (), self.straight(rest, depth + 1, flagged), stmt)

    def looping(self, body: ir.Body) -> ir.Body:
        """The body of a loop, where an exit breaks out of one loop after another."""

        def rule(stmt: ir.Stmt) -> ir.Body | None:
            leave = ir.Break(loc=stmt.loc)
            if isinstance(stmt, Exit):
                return self.raise_flag(stmt), leave
            if isinstance(stmt, (ir.For, ir.Loop)) and visit.contains(stmt.body, Exit):
                return visit.map_bodies(stmt, self.looping), ir.If(ir.Load(self.flag, ()), (leave,), loc=stmt.loc)
            return None

        return visit.rewrite(body, rule)
