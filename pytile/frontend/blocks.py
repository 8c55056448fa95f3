"""The statements of a program under construction: a tree of blocks that stay open to insertions until tracing ends."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from pytile import ir
from pytile.errors import Loc
from pytile.frontend.exits import reachable, remove_exits

Kind = Literal["call", "kernel", "role", "parallel", "loop", "branch"]
ForKind = Literal["serial", "unrolled", "vector"]
Deferred = Callable[[], Iterable[ir.Stmt]]


class Block:
    """A list of statements. If `runtime`, the running program decides how often they execute."""

    def __init__(self, parent: Block | None, kind: Kind, runtime: bool, number: int) -> None:
        self.parent, self.kind, self.runtime, self.number = parent, kind, runtime, number
        self.depth: int = 0 if parent is None else parent.depth + (kind != "call")
        self.in_parallel: bool = kind == "parallel" or (parent is not None and parent.in_parallel)
        self.in_role: bool = kind == "role" or (parent is not None and parent.in_role)
        self.entries: list[ir.Stmt | Deferred] = []
        self.inserted: dict[int, list[ir.Stmt]] = {}
        self.prologue: list[ir.Stmt] = []  # what its entries ask to have before them all, as they are frozen
        self.closed = False
        self.inlined = False  # its statements, and the names that they define, are its parent's
        self.has_exits = False
        self.loop: object = None  # the `Loop` whose body it is
        self.non_scalars: set[str] = set()  # the names that it, or a block within it, binds to anything but a scalar

    @property
    def home(self) -> Block:
        block = self
        while block.inlined and block.parent:
            block = block.parent
        return block

    def outwards(self) -> Iterator[Block]:
        """This block, then those around it."""
        block: Block | None = self
        while block:
            yield block
            block = block.parent

    def freeze(self) -> ir.Body:
        body: list[ir.Stmt] = []
        for position, entry in enumerate(self.entries):
            body += self.inserted.get(position, ())
            body += (entry,) if isinstance(entry, ir.Stmt) else entry()
        body += self.inserted.get(len(self.entries), ())
        live = reachable(self.prologue + body)
        return remove_exits(live, self.depth, self.number) if self.has_exits else live


def nest(
    variables: Sequence[ir.Var], extents: Sequence[ir.Expr], body: ir.Body, loc: Loc | None, last: ForKind = "serial"
) -> ir.Body:
    """Serial loops from 0, the first outermost. The innermost is of kind `last` if its extent is constant."""
    for var, extent in reversed(list(zip(variables, extents, strict=True))):
        kind = last if isinstance(extent, ir.Const) else "serial"
        body = (ir.For(var, ir.const(0, var.dtype), extent, ir.const(1, var.dtype), body, kind, loc=loc),)
        last = "serial"
    return body
