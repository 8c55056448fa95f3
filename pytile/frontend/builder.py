"""The state of one trace: where statements go, and the limits on how many there may be."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

from pytile import ir
from pytile.core.hints import Hints
from pytile.core.options import Options
from pytile.errors import CompileError, Error, Loc
from pytile.frontend import limits
from pytile.frontend.blocks import Block, Deferred, Kind
from pytile.frontend.exits import Exit
from pytile.frontend.guesses import Guesses
from pytile.frontend.launches import Launch
from pytile.frontend.watch import Watcher
from pytile.irtools import visit
from pytile.support.collector import collections_paused

# Why the statements that follow are not traced: a jump that Python takes now, or one in the IR ("gone").
Skip = Literal["break", "continue", "return", "gone"]
_WRITE_NOTHING = (ir.Let, ir.Allocate, ir.Print, ir.Assert)


class Mark(NamedTuple):
    """A place between two statements. While `epoch` is the builder's, memory is as it was there."""

    block: Block
    position: int
    epoch: int
    loc: Loc


class Declarations(Protocol):
    """What a function's body may ask of `parameters.Parameters`."""

    declared: dict[str, ir.Var | ir.Buffer]
    measured: set[ir.Buffer]

    def tensor(self, name: str, annotation: Any) -> Any: ...

    def declare(self, name: str, held: object, annotation: object) -> object: ...

    def const(self, name: str) -> int: ...

    def require_consts(self) -> None: ...


class Builder:
    """The state of one trace. `loc` is the user's statement that is running."""

    def __init__(self, name: str, loc: Loc, parameters: Declarations, watcher: Watcher | None = None) -> None:
        self.name, self.loc, self.parameters = name, loc, parameters
        self.root = self.block = Block(None, "call", False, 0)
        self.launch: Launch | None = None
        self.has_launched = False
        self.skip: Skip | None = None
        self.watcher = watcher or Watcher()
        self.guesses: Guesses | None = None  # without them nobody would trace again, so loops carry no names
        self.options = Options()  # what the function says of its own compilation
        self.hints = Hints()  # with which each later kernel starts
        self.allowance = itertools.chain(itertools.repeat(True, limits.MAX_ITEMS), iter(_too_many_items, None))
        self.sources: list[ir.Source] = []
        self.unnamed: set[ir.Var | ir.Buffer] = set()
        self.sealed: set[ir.Buffer] = set()  # those of tile values that the program has passed to a tile operation
        self.sizes: dict[ir.Var, Loc] = {}  # the T.dynamic variables that are used, and where first
        self.epoch = self.emitted = self.statements = self.steps = self.operations = self.call_depth = self._blocks = 0
        self._definitions: dict[ir.Var, tuple[int, ir.Expr]] = {}

    # ------------------------------------------------------------------ statements

    def emit(self, node: Callable[..., ir.Stmt], *args: Any, **fields: Any) -> None:
        """Append `node(*args, **fields)`, at the current location."""
        self.append(stmt := node(*args, **fields, loc=self.loc))
        if self.sealed:
            for access in stmt.effects():
                if access.writes and access.buffer in self.sealed:
                    raise immutable(access.buffer)
        if self.launch and _tells_threads_apart(stmt, self.block):
            self.launch.has_thread_state = True
        if node not in _WRITE_NOTHING:
            self.epoch += 1

    def append(self, entry: ir.Stmt | Deferred) -> None:
        self.block.entries.append(entry)
        self.emitted += 1
        if type(entry) is not ir.Let:  # which may be the name of a part of a long expression
            self.operations = 0
        self.count(1)

    def mark(self, block: Block | None = None) -> Mark:
        """The present end of a block that is open."""
        block = block or self.block
        return Mark(block, len(block.entries), self.epoch, self.loc)

    def insert(self, mark: Mark, node: Callable[..., ir.Stmt], *args: Any) -> None:
        """Put a statement at an earlier place, after those that have been put there already."""
        mark.block.inserted.setdefault(mark.position, []).append(node(*args, loc=mark.loc))
        self.count(1)

    def let(self, name: str, value: ir.Expr, pure: bool) -> ir.Var:
        var = ir.Var(name, value.dtype)
        self.emit(ir.Let, var, value)
        if pure and value.dtype.is_integer:
            self._definitions[var] = len(self._definitions), value
        return var

    def exit(self, block: Block) -> None:
        """Skip, at run time, to the end of a block around this one."""
        block.has_exits = True
        if block.kind == "call" and self.launch:
            self.watcher.may_skip_rest(list(self.block.outwards()).index(block))
        self.emit(Exit, block.number)
        self.skip = "gone"

    def expansions(self, expr: ir.Expr) -> Iterator[ir.Expr]:
        """`expr`, then the same value with ever more of its names replaced by their definitions, newest first."""
        for _ in range(limits.MAX_EXPR_DEPTH):
            yield expr
            nodes = visit.nodes(expr)
            known = [node for node in nodes if type(node) is ir.Var and node in self._definitions]
            if not known or len(nodes) > limits.MAX_EXPR_NODES:
                return
            newest = max(known, key=lambda var: self._definitions[var][0])
            expr = visit.substitute(expr, {newest: self._definitions[newest][1]})

    def name_once(self, node: ir.Var | ir.Buffer, name: str) -> None:
        """Give a node the first Python name that it is bound to. Nodes hash by identity, so this is safe."""
        if node in self.unnamed:
            self.unnamed.remove(node)
            object.__setattr__(node, "name", name)

    # ------------------------------------------------------------------ blocks

    def open(self, kind: Kind, runtime: bool = True) -> Block:
        self._blocks += 1
        self.block = block = Block(self.block, kind, runtime, self._blocks)
        if block.depth > limits.MAX_NESTING:
            raise CompileError(f"blocks nest past the limit of {limits.MAX_NESTING}; an `elif` counts as one level")
        self.watcher.open(runtime or kind == "loop")  # a `while` is known to be one only at its end
        return block

    def close(self) -> None:
        """End the innermost block. The caller appends whatever holds it."""
        block = self.block
        assert block.parent is not None
        if block.kind == "call" and block.has_exits:
            self.watcher.judge()
        self.watcher.close(block.runtime)
        block.closed = True
        self.block = block.parent

    def close_inline(self) -> None:
        """End the innermost block, and splice its statements into the one around it."""
        block = self.block
        self.close()
        block.inlined = not block.has_exits
        self.block.entries.append(block.freeze)

    # ------------------------------------------------------------------ checks

    def count(self, statements: int) -> None:
        self.statements += statements
        if self.statements > limits.MAX_STATEMENTS:
            self.require_room(0)

    def require_room(self, statements: int) -> None:
        if self.statements + statements > limits.MAX_STATEMENTS:
            raise CompileError(
                f"the program is past the limit of {limits.MAX_STATEMENTS} statements after unrolling; "
                "use a run-time loop (range or T.serial)"
            )

    def step(self) -> None:
        self.steps, self.operations = self.steps + 1, 0
        if self.steps > limits.MAX_STEPS:
            raise CompileError(
                f"the program is past the limit of {limits.MAX_STEPS} unrolled iterations and macro calls; "
                "use a run-time loop (range or T.serial)"
            )

    def operate(self) -> None:
        self.operations += 1
        if self.operations > limits.MAX_OPERATIONS:
            raise CompileError(
                f"this statement is past the limit of {limits.MAX_OPERATIONS} operations on run-time values, since "
                "Python unrolls a comprehension or a helper's loop; use a `for` statement over range or T.serial"
            )

    def on_device(self, what: str) -> Launch:
        if self.launch is None:
            raise CompileError(f"{what} runs on the device; move it inside `with T.Kernel(...)`")
        return self.launch

    def block_wide(self, what: str) -> Launch:
        launch = self.on_device(what)
        if self.block.in_parallel:
            raise CompileError(f"{what} is done by the whole block together; move it out of the T.Parallel loop")
        return launch

    def by_threads(self, what: str) -> Launch:
        launch = self.on_device(what)
        if self.block.in_parallel:
            raise CompileError(
                f"{what} is done by threads, not by iterations, and nothing says which thread runs what; "
                "move it out of the T.Parallel loop"
            )
        return launch

    def at_top_level(self, what: str) -> None:
        if any(block.kind != "call" or block.has_exits for block in self.block.outwards()):
            raise CompileError(
                f"{what} belongs at the top level of the function: "
                "outside T.Kernel and run-time control flow, and before any early return"
            )


def _tells_threads_apart(stmt: ir.Stmt, block: Block) -> bool:
    if type(stmt) is ir.Store:
        return block.in_parallel and stmt.buffer.scope == "local" and not stmt.buffer.is_value
    return isinstance(stmt, (ir.Atomic, ir.Call)) and stmt.result is not None and not block.in_parallel


def immutable(buffer: ir.Buffer) -> CompileError:
    return CompileError(
        f"`{buffer.name}` is a tile value, which never changes; make a new one, as in `v = T.where(mask, new, v)` or "
        "`v += a @ b`, or store it in a buffer from T.alloc_fragment and write to that"
    )


def _too_many_items() -> NoReturn:
    raise CompileError(
        f"comprehensions and built-in functions are past the limit of {limits.MAX_ITEMS} items; "
        "use a `for` statement over range or T.serial, or work the value out before the kernel"
    )


class _Active(threading.local):
    builder: Builder | None = None


active = _Active()


def current(what: str = "this operation") -> Builder:
    """The builder of the trace that this thread is running."""
    builder = active.builder
    if builder is None:
        raise CompileError(only_in_kernels(what))
    return builder


def block_wide(what: str) -> Builder:
    """The builder, for an operation that the whole block does together."""
    builder = current(what)
    builder.block_wide(what)
    return builder


def only_in_kernels(what: str) -> str:
    return f"{what} works only inside a function under @pytile.kernel or @T.prim_func"


@contextmanager
def building(builder: Builder) -> Iterator[None]:
    """Make `builder` current, and turn whatever goes wrong into an error at the user's line."""
    outer, active.builder = active.builder, builder
    try:
        with collections_paused():
            yield
    except Error as error:
        error.loc = error.loc or builder.loc
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}", builder.loc) from error
    finally:
        active.builder = outer
        for block in builder.block.outwards():
            block.closed = True
