"""Turn early exits into structure, since the IR has no `return`.

    if c: exit              if not c:
    rest           ->           rest

Where both sides of an `if` may fall through, or the exit is in a loop, a flag records it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytile import ir
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend.limits import MAX_NESTING
from pytile.irtools import visit

_AFTER_A_ROLE = (
    "a thread that returns from a T.ws would miss what follows it; "
    "put all the later work in T.ws blocks, with its loops inside them"
)


@dataclass(frozen=True, eq=False, slots=True)
class Exit(ir.Stmt):
    """Skip the rest of a function, a kernel or one iteration of a `Parallel`. It never leaves the front end."""

    block: int  # the number of the block that it leaves


def reachable(body: Sequence[ir.Stmt]) -> ir.Body:
    """Without what follows a jump. Python runs on after one that is a call, as `T.thread_return()` is."""
    for at, stmt in enumerate(body):
        if _always_ends_in((stmt,), (Exit, ir.Break, ir.Continue)):
            return tuple(body[: at + 1])
    return tuple(body)


def remove_exits(body: Sequence[ir.Stmt], depth: int, block: int) -> ir.Body:
    """`body`, which is that of `block` and `depth` blocks deep, with each `Exit` from it skipping to its end."""
    remover = _Remover(block)
    result = remover.straight(body, depth, flagged=False)
    if not remover.uses_flag:
        return result
    loc = body[0].loc
    return ir.Allocate(remover.flag, loc=loc), ir.Store(remover.flag, (), ir.FALSE, loc=loc), *result


def _always_ends_in(body: ir.Body, jumps: type | tuple[type, ...]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ir.If):
        return _always_ends_in(last.otherwise, jumps) and _always_ends_in(last.then, jumps)
    return isinstance(last, jumps)


def _branch(condition: ir.Expr, then: ir.Body, otherwise: ir.Body, like: ir.Stmt) -> ir.Body:
    if then:
        return (ir.If(condition, then, otherwise, loc=like.loc),)
    return (ir.If(ir.op("not", condition), otherwise, loc=like.loc),) if otherwise else ()


class _Remover:
    def __init__(self, block: int) -> None:
        self.block = block
        self.flag = ir.on_chip("returned", dtypes.bool_, (), "local")
        self.uses_flag = False

    def exits(self, stmt: ir.Stmt) -> bool:
        return any(isinstance(inner, Exit) and inner.block == self.block for inner in visit.walk([stmt]))

    def raise_flag(self, like: ir.Stmt) -> ir.Stmt:
        self.uses_flag = True
        return ir.Store(self.flag, (), ir.TRUE, loc=like.loc)

    def straight(self, body: Sequence[ir.Stmt], depth: int, flagged: bool) -> ir.Body:
        """Code outside any loop. `flagged`: something after it asks whether it has exited."""
        at = next((at for at, stmt in enumerate(body) if self.exits(stmt)), None)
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
        if isinstance(stmt, ir.WarpRole):
            return before + self.in_roles(body[at:], depth, flagged)
        if isinstance(stmt, ir.If):
            then, otherwise = stmt.then, stmt.otherwise
            if _always_ends_in(then, Exit):
                otherwise, rest = otherwise + rest, ()
            elif _always_ends_in(otherwise, Exit):
                then, rest = then + rest, ()
            arms = [self.straight(arm, depth + 1, flagged or bool(rest)) for arm in (then, otherwise)]
            head = _branch(stmt.condition, arms[0], arms[1], stmt)
        else:
            head = (visit.map_bodies(stmt, self.looping),)
        return before + head + _branch(ir.Load(self.flag, ()), (), self.straight(rest, depth + 1, flagged), stmt)

    def in_roles(self, roles: Sequence[ir.Stmt], depth: int, flagged: bool) -> ir.Body:
        """The blocks of one warp role are joined, so that the later ones follow an exit from the first."""
        joined: dict[int, ir.WarpRole] = {}
        for role in roles:
            if flagged or not isinstance(role, ir.WarpRole):
                raise CompileError(_AFTER_A_ROLE, role.loc)
            earlier = joined.get(role.first)
            joined[role.first] = replace(earlier, body=earlier.body + role.body) if earlier else role
        return tuple(visit.map_bodies(role, self.straight, depth + 1, False) for role in joined.values())

    def looping(self, body: ir.Body) -> ir.Body:
        """The body of a loop, where an exit breaks out of one loop after another."""

        def rule(stmt: ir.Stmt) -> ir.Body | None:
            leave = ir.Break(loc=stmt.loc)
            if not self.exits(stmt):
                return (stmt,)
            if isinstance(stmt, Exit):
                return self.raise_flag(stmt), leave
            if isinstance(stmt, ir.WarpRole):
                raise CompileError(_AFTER_A_ROLE, stmt.loc)
            if isinstance(stmt, (ir.For, ir.Loop)):
                return visit.map_bodies(stmt, self.looping), ir.If(ir.Load(self.flag, ()), (leave,), loc=stmt.loc)
            return None

        return visit.rewrite(body, rule)
