"""The NumPy interpreter of tile IR, which defines what a program means.

Blocks run one after another, x fastest. Within a block, per-thread code runs in lockstep: a
statement reads in every lane before it writes in any. A `Parallel` runs the same way over its
points, and the other block-wide statements are operations on whole arrays.

Roles, and the blocks of a cluster, take turns instead: each runs until it has to wait. Bulk loads
and asynchronous GEMMs are complete at once.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np

from pytile import ir, visit
from pytile.conversions import convert, python_value, scalar
from pytile.cpu import collectives, roles
from pytile.cpu.lanes import Lanes, Space, Varying, union
from pytile.cpu.memory import Local, Memory, Window, poison, view_of
from pytile.cpu.turns import Turns
from pytile.errors import InternalError, KernelFault
from pytile.ir import Buffer, Const, Expr, Load, Op, Var
from pytile.operators import evaluate

_MOST_POINTS = 1 << 22  # of a Parallel at once, to bound the memory that its values take


def run(program: ir.Program, values: Mapping[Any, Any]) -> None:
    """Run `program`, given a number for each scalar parameter and size, and an array for each of its tensors."""
    with np.errstate(all="ignore"):
        _Interpreter(values).body(program.body, Space((1,), 1).everyone)


class _Interpreter:
    """The state of one run. A statement's method returns the lanes that go on to the next statement."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self.variables: dict[Var, Any] = {}
        self.buffers: dict[Buffer, Any] = {}
        for key, value in values.items():
            if isinstance(key, Var):
                self.variables[key] = scalar(value, key.dtype)
            elif value is not None:
                self.buffers[key] = Memory(key, value)
        self.continued: list[Lanes] = []  # who has hit `Continue` in this iteration of the innermost loop
        self.parted = 0  # how many branches around the present statement some lanes have not taken
        self.can_fault: dict[Expr, bool] = {}
        self.needs_turns: dict[ir.Parallel, bool] = {}
        self.block: roles.Block | None = None  # only in a kernel with roles or mbarriers
        self.team: list[int] = []  # only while roles are apart: the threads that this interpreter runs

    # ------------------------------------------------------------------ expressions

    def value(self, expr: Expr, lanes: Lanes) -> Any:
        if type(expr) is Var:
            bound = self.variables[expr]
            return bound.seen_by(lanes) if type(bound) is Varying else bound
        if type(expr) is Const:
            return expr.dtype.numpy.type(expr.value)
        if type(expr) is Load:
            return self.storage(expr.buffer, lanes).load(self.indices(expr.indices, lanes), lanes)
        assert isinstance(expr, Op)
        if expr.name == "select":
            return self.select(expr, lanes, *expr.args)
        if expr.name == "and":
            return self.select(expr, lanes, *expr.args, ir.FALSE)
        if expr.name == "or":
            return self.select(expr, lanes, expr.args[0], ir.TRUE, expr.args[1])
        return evaluate(expr.name, self.values(expr.args, lanes), expr.dtype)

    def values(self, exprs: Iterable[Expr], lanes: Lanes) -> list[Any]:
        return [self.value(expr, lanes) for expr in exprs]

    def indices(self, exprs: Iterable[Expr], lanes: Lanes) -> list[Any]:
        # NumPy would take bools for a mask.
        return [index.astype(np.int32) if index.dtype.kind == "b" else index for index in self.values(exprs, lanes)]

    def select(self, expr: Op, lanes: Lanes, *operands: Expr) -> Any:
        test, sides = self.value(operands[0], lanes), operands[1:]
        if not test.shape:
            return self.value(sides[0] if test else sides[1], lanes)
        if expr not in self.can_fault:
            self.can_fault[expr] = any(type(n) is Load and n.buffer.scope != "global" for n in visit.nodes(*sides))
        if not self.can_fault[expr]:
            return evaluate("select", (test, *self.values(sides, lanes)), expr.dtype)
        result = np.empty(lanes.shape, expr.dtype.numpy)
        for side, taken in zip(sides, (test, ~test), strict=True):
            if (part := lanes.where(taken)) is not None:
                result.reshape(-1)[lanes.flat(taken)] = part.flat(self.value(side, part))
        return result

    def uniform(self, expr: Expr, lanes: Lanes) -> Any:
        """An operand of a block-wide statement, or of host code."""
        value = self.value(expr, lanes)
        if not value.shape:
            return value
        if value.tobytes() != value.flat[0].tobytes() * value.size:
            raise KernelFault("an operand of this tile operation differs between the threads of the block")
        return value.flat[0]

    def integers(self, exprs: Iterable[Expr], lanes: Lanes) -> list[int]:
        return [int(expr.value if type(expr) is Const else self.uniform(expr, lanes)) for expr in exprs]

    def bind(self, var: Var, value: Any, lanes: Lanes) -> None:
        if value.shape:
            value = value.flat[0] if value.size == 1 else Varying(value, lanes)
        self.variables[var] = value

    # ------------------------------------------------------------------ memory

    def storage(self, buffer: Buffer, lanes: Lanes) -> Any:
        if buffer.base is None:
            return self.buffers[buffer]
        shape = [max(extent, 0) for extent in self.integers(buffer.shape, lanes)]
        strides = self.integers(buffer.strides or ir.dense_strides(buffer.shape), lanes)
        return Memory(buffer, view_of(self.buffers[buffer.base].array, buffer, shape, strides))

    def window(self, region: ir.Region, lanes: Lanes) -> Window:
        extents = self.integers(region.shape, lanes)
        spans = [(span.axis, extent, span.step) for span, extent in zip(region.spans, extents, strict=True)]
        memory: Memory = self.storage(region.buffer, lanes)
        return memory.window(self.integers(region.origin, lanes), spans)

    def allocate(self, stmt: ir.Allocate, lanes: Lanes) -> Lanes:
        buffer = stmt.buffer
        if buffer.scope == "global" and buffer in self.buffers:
            if stmt.zeroed:
                self.buffers[buffer].array[...] = 0
            return lanes
        initial = 0 if stmt.zeroed else poison(buffer.dtype)
        array = np.full(self.integers(buffer.shape, lanes), initial, buffer.dtype.numpy)
        self.buffers[buffer] = Local(buffer, array, lanes.space) if buffer.scope == "local" else Memory(buffer, array)
        return lanes

    def store(self, stmt: ir.Store, lanes: Lanes) -> Lanes:
        value = self.value(stmt.value, lanes)
        self.storage(stmt.buffer, lanes).store(self.indices(stmt.indices, lanes), value, lanes)
        return lanes

    def atomic(self, stmt: ir.Atomic, lanes: Lanes) -> Lanes:
        memory, indices = self.storage(stmt.buffer, lanes), self.indices(stmt.indices, lanes)
        if stmt.value is None:
            old = memory.load(indices, lanes)
        else:
            old = memory.update(stmt.kind, indices, self.value(stmt.value, lanes), lanes, stmt.result is not None)
        if stmt.result is not None:
            self.bind(stmt.result, old, lanes)
        return lanes

    # ------------------------------------------------------------------ per-thread statements

    def body(self, body: ir.Body, lanes: Lanes | None) -> Lanes | None:
        for stmt in body:
            if lanes is None:
                break
            try:
                if lanes.active is not None and isinstance(stmt, ir.BLOCK_WIDE):
                    if not (isinstance(stmt, ir.BulkLoad) and lanes.threads.tolist() == [self.leader]):
                        self.require_all(lanes, "tile operation")
                lanes = _STATEMENTS.get(type(stmt), _Interpreter.unknown)(self, stmt, lanes)
            except KernelFault as fault:
                fault.loc = fault.loc or stmt.loc
                raise
        return lanes

    def require_all(self, lanes: Lanes, what: str) -> None:
        whose, count = ("role", len(self.team)) if self.team else ("block", lanes.space.size)
        if lanes.shape[0] < count:
            raise KernelFault(f"divergent {what}: only {lanes.shape[0]} of the {whose}'s {count} threads reach it")

    def barrier(self, stmt: ir.Barrier, lanes: Lanes) -> Lanes:
        if stmt.joins or self.parted:  # in a loop, those who have left are not waited for
            self.require_all(lanes, "barrier")
        if stmt.joins:
            self.signals.meet(len(self.team), stmt.loc, stmt.joins)
        return lanes

    def unknown(self, stmt: ir.Stmt, lanes: Lanes) -> Lanes:
        raise InternalError(f"{type(stmt).__name__} is not a statement of tile IR", stmt.loc)

    def let(self, stmt: ir.Let, lanes: Lanes) -> Lanes:
        self.bind(stmt.var, self.value(stmt.value, lanes), lanes)
        return lanes

    def call(self, stmt: ir.Call, lanes: Lanes) -> Lanes:
        if stmt.result is not None:
            operands = self.values(stmt.args, lanes)
            self.bind(stmt.result, collectives.warp_call(stmt.name, operands, stmt.result.dtype, lanes), lanes)
        return lanes

    def print(self, stmt: ir.Print, lanes: Lanes) -> Lanes:
        columns = []
        for part in stmt.parts:
            if isinstance(part, str):
                columns.append([part] * math.prod(lanes.shape))
            else:
                numbers = (python_value(number, part.dtype) for number in lanes.flat(self.value(part, lanes)))
                columns.append([format(number, "g" if part.dtype.is_float else "") for number in numbers])
        columns.append(["\n"] * math.prod(lanes.shape))
        sys.stdout.write("".join(itertools.chain.from_iterable(zip(*columns, strict=True))))
        return lanes

    def check(self, stmt: ir.Assert, lanes: Lanes) -> Lanes:
        if not self.value(stmt.condition, lanes).all():
            raise KernelFault(stmt.failure)
        return lanes

    # ------------------------------------------------------------------ control flow

    def branch(self, stmt: ir.If, lanes: Lanes) -> Lanes | None:
        test = self.value(stmt.condition, lanes)
        taken = lanes.where(test)
        if taken is None or taken is lanes:
            return self.body(stmt.otherwise if taken is None else stmt.then, lanes)
        skipped = lanes.where(~test)
        self.parted += 1
        after = self.body(stmt.then, taken), self.body(stmt.otherwise, skipped)
        self.parted -= 1
        return lanes if after == (taken, skipped) else union(after)

    def iterate(self, body: ir.Body, lanes: Lanes) -> Lanes | None:
        """Run a loop's body once; the result is everyone who has not hit `Break`."""
        if self.block is not None:
            self.block.turns.check()
        outer, self.continued = self.continued, []
        running = union([self.body(body, lanes), *self.continued])
        self.continued = outer
        return running

    def loop(self, stmt: ir.Loop, lanes: Lanes) -> Lanes:
        running: Lanes | None = lanes
        while running is not None:
            running = self.iterate(stmt.body, running)
        return lanes

    def counted_loop(self, stmt: ir.For, lanes: Lanes) -> Lanes:
        bounds = self.values((stmt.start, stmt.stop, stmt.step), lanes)
        number, running = stmt.var.dtype.numpy.type, lanes
        if not any(bound.shape for bound in bounds):
            for index in range(*map(int, bounds)) if bounds[2] else ():
                self.variables[stmt.var] = number(index)
                if (rest := self.iterate(stmt.body, running)) is None:
                    break
                running = rest
            return lanes
        ranges = zip(*(lanes.flat(bound).tolist() for bound in bounds), strict=True)
        counts = [min(max(-((start - stop) // step), 0), sys.maxsize) if step else 0 for start, stop, step in ranges]
        trips = Varying(np.array(counts, np.int64).reshape(lanes.shape), lanes)
        for trip in itertools.count():
            if (entering := running.where(trips.seen_by(running) > trip)) is None:
                break
            start, step = self.values((stmt.start, stmt.step), entering)
            self.bind(stmt.var, start + scalar(trip, stmt.var.dtype) * step, entering)
            if (rest := self.iterate(stmt.body, entering)) is None:
                break
            running = rest
        return lanes

    def next_iteration(self, stmt: ir.Continue, lanes: Lanes) -> None:
        self.continued.append(lanes)

    def kernel(self, stmt: ir.Kernel, host: Lanes) -> Lanes:
        grid = self.integers(stmt.grid, host)
        if min(grid) < 1:
            return host
        threads = Space((math.prod(stmt.threads),), math.prod(stmt.threads)).everyone
        for var, ids in zip(stmt.thread_ids, _coordinates(threads.positions, stmt.threads), strict=False):
            self.bind(var, convert(ids if ids.any() else ids[0], var.dtype), threads)
        places = (tuple(_coordinates(block, grid)) for block in range(math.prod(grid)))
        if roles.are_needed(stmt):
            plan = roles.plan(stmt)
            while cluster := list(itertools.islice(places, stmt.cluster)):
                self.run_cluster(stmt, plan, cluster, threads)
        else:
            for where in places:
                with self.at(stmt, where):
                    self.body(stmt.body, threads)
        return host

    @contextmanager
    def at(self, kernel: ir.Kernel, where: tuple[int, ...]) -> Iterator[None]:
        """Be one block of the grid."""
        self.variables.update((v, v.dtype.numpy.type(index)) for v, index in zip(kernel.blocks, where, strict=False))
        try:
            yield
        except KernelFault as fault:
            raise KernelFault(f"{fault.message} ({_block_name(where)})", fault.loc) from None

    # ------------------------------------------------------------------ roles and mbarriers

    @property
    def leader(self) -> int:
        """The first thread of the present role, or of the block."""
        return self.team[0] if self.team else 0

    def fork(self) -> _Interpreter:
        """An interpreter with the same buffers, and variables of its own."""
        other = copy(self)
        other.variables, other.continued = dict(self.variables), []
        return other

    def run_cluster(self, kernel: ir.Kernel, plan: roles.Plan, places: list[tuple[int, ...]], threads: Lanes) -> None:
        turns, blocks = Turns(), list[roles.Block]()
        blocks += [roles.Block(kernel, _block_name(where), blocks, turns) for where in places]

        def run_block(block: roles.Block, where: tuple[int, ...]) -> None:
            own = self.fork()
            own.block, own.buffers = block, dict(self.buffers)
            with own.at(kernel, where):
                own.body(plan.before, threads)
                own.run_teams(plan, threads, turns)
                own.body(plan.after, threads)

        turns.run(functools.partial(run_block, *each) for each in zip(blocks, places, strict=True))

    def run_teams(self, plan: roles.Plan, threads: Lanes, turns: Turns) -> None:
        parts = [(self.fork(), Lanes(threads.space, np.array(team.threads)), team) for team in plan.teams]

        def run_team(own: _Interpreter, lanes: Lanes, team: roles.Team) -> None:
            own.team = team.threads
            try:
                own.body(team.body, lanes)
            except KernelFault as fault:  # it goes to the owner of `turns`, and not through this block's job
                raise KernelFault(f"{fault.message} ({self.signals.name})", fault.loc) from None

        turns.together(functools.partial(run_team, *part) for part in parts)
        for var in plan.defined:
            joined = np.empty(threads.shape, var.dtype.numpy)
            for own, lanes, _ in parts:
                joined[lanes.active] = own.value(var, lanes)
            self.bind(var, joined, threads)

    @property
    def signals(self) -> roles.Block:
        assert self.block is not None
        return self.block

    def tally(self, stmt: ir.Stmt, lanes: Lanes) -> list[tuple[list[int], int]]:
        """The different values of a statement's operands, and how many threads have each."""
        return roles.tally([lanes.flat(value) for value in self.values(visit.operands(stmt), lanes)])

    def arrive(self, stmt: ir.Arrive, lanes: Lanes) -> Lanes:
        for operands, threads in self.tally(stmt, lanes):
            self.signals.arrive(stmt.signals, threads, *operands)
        return lanes

    def wait(self, stmt: ir.Await, lanes: Lanes) -> Lanes:
        for operands, _ in self.tally(stmt, lanes):
            self.signals.wait(stmt.signals, stmt.loc, *operands)
        return lanes

    def meet(self, stmt: roles.Meet, lanes: Lanes) -> Lanes:
        self.require_all(lanes, "barrier")
        self.signals.meet(len(self.team), stmt.loc)
        return lanes

    def bulk_load(self, stmt: ir.BulkLoad, lanes: Lanes) -> Lanes:
        self.signals.mbarrier(stmt.signals, int(self.uniform(stmt.index, lanes)))
        return self.copy(stmt, lanes)

    # ------------------------------------------------------------------ block-wide statements

    def parallel(self, stmt: ir.Parallel, lanes: Lanes) -> Lanes:
        shape = tuple(max(extent, 0) for extent in self.integers(stmt.extents, lanes))
        count, threads, leader = math.prod(shape), lanes.shape[0], self.leader
        if stmt not in self.needs_turns:
            self.needs_turns[stmt] = _needs_turns(stmt.body)
        most = threads if self.needs_turns[stmt] else _MOST_POINTS // threads * threads
        for first in range(0, count, most):
            if count <= most:
                space = Space(shape or (1,), threads, leader)
                coordinates = space.axes
            else:
                space = Space((min(most, count - first),), threads, leader)
                coordinates = np.unravel_index(first + space.everyone.positions, shape)
            for var, coordinate in zip(stmt.vars, coordinates, strict=False):
                self.bind(var, convert(coordinate, var.dtype), space.everyone)
            self.body(stmt.body, space.everyone)
        return lanes

    def copy(self, stmt: ir.Copy | ir.BulkLoad, lanes: Lanes) -> Lanes:
        src, dst = self.window(stmt.src, lanes), self.window(stmt.dst, lanes)
        dst.write(convert(src.read(), dst.dtype))
        return lanes

    def fill(self, stmt: ir.Fill, lanes: Lanes) -> Lanes:
        self.window(stmt.dst, lanes).write(self.uniform(stmt.value, lanes))
        return lanes

    def reduce(self, stmt: ir.Reduce, lanes: Lanes) -> Lanes:
        collectives.reduce(stmt, self.window(stmt.src, lanes), self.window(stmt.dst, lanes))
        return lanes

    def scan(self, stmt: ir.Scan, lanes: Lanes) -> Lanes:
        collectives.scan(stmt, self.window(stmt.src, lanes), self.window(stmt.dst, lanes))
        return lanes

    def gemm(self, stmt: ir.Gemm, lanes: Lanes) -> Lanes:
        a, b, c = (self.window(region, lanes) for region in (stmt.a, stmt.b, stmt.c))
        collectives.gemm(a, b, c, bool(self.uniform(stmt.clear, lanes)), stmt.tf32)
        return lanes


def _coordinates(position: Any, extents: Iterable[int]) -> Iterator[Any]:
    """A linear position as coordinates, the first of which runs fastest."""
    for extent in extents:
        position, coordinate = divmod(position, extent)
        yield coordinate


def _block_name(where: tuple[int, ...]) -> str:
    return f"block {', '.join(map(str, where))}"


def _needs_turns(body: ir.Body) -> bool:
    """Whether a thread must run its points one at a time: they update its state, or talk to its warp."""
    own = {stmt.buffer for stmt in visit.walk(body) if isinstance(stmt, ir.Allocate)}
    return visit.contains(body, ir.Call) or any(buffer.scope == "local" for buffer in visit.written(body) - own)


_STATEMENTS: dict[type, Callable[[_Interpreter, Any, Lanes], Lanes | None]] = {
    ir.Let: _Interpreter.let,
    ir.Allocate: _Interpreter.allocate,
    ir.Store: _Interpreter.store,
    ir.Atomic: _Interpreter.atomic,
    ir.Call: _Interpreter.call,
    ir.Print: _Interpreter.print,
    ir.Assert: _Interpreter.check,
    ir.If: _Interpreter.branch,
    ir.For: _Interpreter.counted_loop,
    ir.Loop: _Interpreter.loop,
    ir.Break: lambda self, stmt, lanes: None,
    ir.Continue: _Interpreter.next_iteration,
    ir.Kernel: _Interpreter.kernel,
    ir.Parallel: _Interpreter.parallel,
    ir.Copy: _Interpreter.copy,
    ir.Fill: _Interpreter.fill,
    ir.Reduce: _Interpreter.reduce,
    ir.Scan: _Interpreter.scan,
    ir.Gemm: _Interpreter.gemm,
    ir.Barrier: _Interpreter.barrier,
    ir.Arrive: _Interpreter.arrive,
    ir.Await: _Interpreter.wait,
    ir.BulkLoad: _Interpreter.bulk_load,
    roles.Meet: _Interpreter.meet,
    **dict.fromkeys((ir.Signals, ir.WaitGemms, ir.SetRegisters), lambda self, stmt, lanes: lanes),
}
