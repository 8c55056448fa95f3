"""TVM's control flow as context managers and calls, which also works in a helper that is no macro."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend import loops
from pytile.frontend.arithmetic import as_condition
from pytile.frontend.branches import Branch
from pytile.frontend.builder import Builder, current
from pytile.irtools import visit
from pytile.irtools.arith import negate
from pytile.language._jumps import jump

__all__ = ["Else", "If", "Then", "While", "break_loop", "continue_loop"]

# For each trace, the open `If`s, each with the arms that it has had.
_open: WeakKeyDictionary[Builder, list[tuple[Branch, list[str]]]] = WeakKeyDictionary()


@contextmanager
def If(condition: object) -> Iterator[None]:
    stack, branch = _open.setdefault(current("T.If"), []), Branch(condition, (), ())
    stack.append((branch, arms := list[str]()))
    yield
    stack.pop()
    if not arms:
        raise CompileError("T.If needs a `with T.Then():` inside it")
    branch.finish()


@contextmanager
def _arm(name: str, earlier: list[str]) -> Iterator[None]:
    builder = current(name)
    stack = _open.get(builder)
    if not stack or stack[-1][1] != earlier:
        raise CompileError(f"{name} is misplaced: a `with T.If(...)` holds one T.Then, and then at most one T.Else")
    branch, arms = stack[-1]
    arms.append(name)
    if is_dead := not (branch.otherwise if earlier else branch.then):
        builder.open("branch")  # Python runs it all the same, and nothing will hold this block
    yield
    if is_dead:
        builder.close()
        builder.skip = None
    if not earlier:
        branch.switch()


def Then() -> Any:
    return _arm("T.Then", [])


def Else() -> Any:
    return _arm("T.Else", ["T.Then"])


@contextmanager
def While(condition: object) -> Iterator[None]:
    """The condition is an expression, which is evaluated anew for each trip."""
    builder, test = current("T.While"), as_condition(condition, "the condition").expr
    head = _taken_back(test, builder)
    loop = loops.While((), is_endless=False)
    trips = iter(loop)
    next(trips)
    loop.block.runtime = loop.breaks = True
    builder.block.entries += head
    builder.emit(ir.If, builder.let("ends", negate(test), pure=False), (ir.Break(loc=builder.loc),))
    yield
    next(trips, None)


def _taken_back(test: ir.Expr, builder: Builder) -> list[ir.Stmt]:
    """Remove from the end of the trace the statements that Python made as it evaluated a condition."""
    block, taken, has_others = builder.block, list[ir.Stmt](), False
    needed = {*test.variables}
    for at in reversed(range(len(block.entries) + 1)):
        snapshots = block.inserted.get(at, [])
        for stmt in reversed([*snapshots, *block.entries[at : at + 1]]):
            if not (isinstance(stmt, ir.Stmt) and stmt.loc is builder.loc and needed & {*visit.defined(stmt)}):
                has_others = True
                continue
            is_snapshot = stmt in snapshots and not any(b.joins for b in visit.loaded(*visit.operands(stmt)))
            if has_others or not (is_snapshot or isinstance(stmt, (ir.Atomic, ir.Call))):
                raise CompileError("T.While cannot evaluate this condition again; write `while ...:`, in a @T.macro")
            needed |= visit.variables(*visit.operands(stmt))
            taken.insert(0, stmt)
            if is_snapshot:
                snapshots.remove(stmt)
            else:
                block.entries[at] = tuple  # which gives nothing, and leaves the places of the rest as they are
    return taken


def break_loop(span: object = None) -> None:
    jump("T.break_loop", "break")


def continue_loop(span: object = None) -> None:
    jump("T.continue_loop", "continue")
