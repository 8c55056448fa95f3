"""`for` and `while` statements: run-time loops, parallel loops, and loops that Python unrolls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal, NoReturn

from pytile import ir
from pytile.core import dtypes
from pytile.core.thread_map import ThreadMap
from pytile.errors import CompileError
from pytile.frontend import tracked
from pytile.frontend.bindings import Carried, Unusable
from pytile.frontend.blocks import Block, ForKind, nest
from pytile.frontend.branches import condition_expr, negate
from pytile.frontend.builder import Mark, current
from pytile.frontend.carries import Carry, Trip
from pytile.frontend.limits import MAX_WHILE_TRIPS
from pytile.frontend.loop_reductions import Reduced, no_order
from pytile.frontend.values import LoneIndex, Value, as_index, fresh
from pytile.irtools import visit

Jump = Literal["break", "continue"]


class Iterations:
    """What a run-time `for` runs over."""

    def __iter__(self) -> NoReturn:
        raise CompileError(
            "a run-time loop must be the whole of what a `for` statement runs over, in a kernel or a @T.macro; "
            "it cannot feed a comprehension, zip, enumerate or a plain helper function"
        )

    __reversed__ = __iter__


@dataclass(frozen=True, eq=False)
class Range(Iterations):
    bounds: tuple[Value, ...]  # start, stop, step
    kind: ForKind = "serial"
    stages: int = 0
    item: Callable[[Value], Any] | None = None  # what the loop yields, if not its index

    @staticmethod
    def of(start: object, stop: object = None, step: object = None, kind: ForKind = "serial", stages: int = 0) -> Range:
        """From the arguments of `range`."""
        given = (0, start) if stop is None else (start, stop)
        bounds = tuple(as_index(bound, "a loop's bound") for bound in (*given, 1 if step is None else step))
        if ir.static(bounds[2].expr) == 0:
            raise CompileError("a loop's step cannot be 0")
        is_constant = all(isinstance(bound.expr, ir.Const) for bound in bounds)
        return Range(bounds, kind if is_constant else "serial", stages)


@dataclass(frozen=True, eq=False)
class Grid(Iterations):
    extents: tuple[Value, ...]
    width: int | None
    unawaited: bool = False  # it is a copy that the program itself commits and waits for
    layout: ThreadMap | None = None
    eviction: ir.Eviction | None = None


def indices(variables: Sequence[ir.Var], block: Block) -> Any:
    """What a grid or a parallel loop yields."""
    return LoneIndex(variables[0], block) if len(variables) == 1 else tuple(Value(var, block) for var in variables)


class Loop:
    """A loop statement. Iterating gives the items to trace; `enter` and `leave` surround each one; `finish` is last.

    `names` are those that the body may assign; those methods take and give what they hold.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.builder = current()
        self.names, self.loc, self.block = names, self.builder.loc, self.builder.block
        self.carried: list[Carried] = []
        self.held: Callable[[], Sequence[Any]] = tuple
        self.trip: Trip | None = None
        self.ends: list[tuple[Mark, Sequence[Any]]] = []  # the ways out of a trip, and what the names hold there

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def enter(self, held: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """`held` gives what the names hold at any time, since a helper's call may be a jump."""
        builder = self.builder
        is_hiding = builder.launch is not None and builder.launch.loops_hide_names
        self.held, self.ends = held, []
        self.trip = Trip(self.block, builder.guesses) if builder.guesses and self.names and not is_hiding else None
        self.carried = [self._at_top(*each) for each in zip(self.names, held(), strict=True)]
        return self.carried

    def leave(self, *held: Any) -> Sequence[Any]:
        if self.builder.skip != "gone":
            self.end_trip()
        if self.trip:
            self.trip.has_ended = True
        if not self.block.runtime:
            return [carried.before if each is carried else each for carried, each in zip(self.carried, held)]
        return [self._after(at, each) for at, each in enumerate(held)]

    def finish(self, *held: Any) -> Sequence[Any]:
        return held

    def end_trip(self) -> None:
        self.ends.append((self.builder.mark(), self.held()))

    def jump(self, kind: Jump) -> None:
        if any(block.kind == "kernel" for block in self.crossed()):
            raise CompileError(f"`{kind}` cannot leave a T.Kernel for a run-time loop of the host; use `return`")
        self.stay_in_role(kind)
        self.end_trip()
        self.builder.emit(ir.Break if kind == "break" else ir.Continue)
        self.builder.skip = "gone"

    def stay_in_role(self, kind: Jump) -> None:
        if any(block.kind == "role" for block in self.crossed()):
            raise CompileError(f"`{kind}` cannot leave a T.ws; move it after the warp role, or move the loop into it")

    def crossed(self) -> Iterator[Block]:
        """The blocks that a jump from here would leave."""
        for block in self.builder.block.outwards():
            if block is self.block:
                return
            yield block

    def open(self, kind: Literal["loop", "parallel"], runtime: bool = True) -> Block:
        self.block = self.builder.open(kind, runtime)
        self.block.loop = self
        self.builder.epoch += 1
        return self.block

    def close(self) -> None:
        self.builder.loc, self.builder.skip = self.loc, None
        self.builder.close()
        self.builder.epoch += 1

    def goes_on(self) -> bool:
        """End an iteration that Python unrolls, and say whether another may follow."""
        builder = self.builder
        builder.loc, skip = self.loc, builder.skip
        if skip in ("break", "continue"):
            builder.skip = None
        return skip in (None, "continue")

    def _at_top(self, name: str, before: object) -> Carried:
        if self.trip is None or _is_reduced(before) or isinstance(before, Unusable):
            return Carried(before)
        return Carry(name, before, self.trip)

    def _after(self, at: int, held: object) -> Any:
        name, carried = self.names[at], self.carried[at]
        ends = [(mark, each[at]) for mark, each in self.ends]
        only_hides = carried.is_tensor and name not in self.block.non_scalars  # no scalar could stand in for a tensor
        if isinstance(carried, Carry) and not only_hides:
            return carried.after(ends)
        if all(each is carried for _, each in ends) and carried.rebound_at is None:
            return carried.before
        advice = f"declare it before the loop with `{name} = T.alloc_var(dtype, init)`"
        if self.builder.launch and self.builder.launch.loops_hide_names:
            if isinstance(held, (int, float, str)) and not carried.was_read:
                return held
            only_hides = not isinstance(carried.first, (int, float))  # a Python number that changes is meant as a sum
        elif isinstance(carried, Reduced) or _is_reduced(carried):
            advice = "the iterations of T.Parallel have no order, so store the value in a buffer, or reduce it"
        elif self.trip:
            advice = "give it a scalar or a tile value before the loop"
        if not carried.was_read or only_hides:
            return Unusable(
                f"`{name}` is assigned in the run-time loop on line {self.loc.line} and used after it; {advice}"
            )
        if isinstance(carried, Reduced):
            return carried.learn(ends)
        if _is_reduced(carried):
            raise no_order(name, carried.rebound_at)
        raise CompileError(
            f"`{name}` would carry a value from one iteration of a run-time loop to the next; {advice}",
            carried.rebound_at or self.loc,
        )


def _is_reduced(held: object) -> bool:
    """Whether a name stands for a reduction over the T.Parallel loop that this is in."""
    return held.running is not None if isinstance(held, Reduced) else type(held) is Carried and _is_reduced(held.before)


class Unrolled(Loop):
    """A loop over a Python collection."""

    def __init__(self, items: Iterable[Any], names: Sequence[str]) -> None:
        super().__init__(names)
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        for item in self.items:
            self.builder.step()
            yield item
            if not self.goes_on():
                return

    def enter(self, held: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        return held()

    def leave(self, *held: Any) -> Sequence[Any]:
        return held

    def jump(self, kind: Jump) -> None:
        if any(block.runtime for block in self.crossed()):
            raise CompileError(
                f"`{kind}` under a run-time condition needs a run-time loop (range or T.serial), "
                f"but Python unrolls the loop on line {self.loc.line}"
            )
        self.stay_in_role(kind)
        self.builder.skip = kind


class Serial(Loop):
    def __init__(self, over: Range, names: Sequence[str]) -> None:
        super().__init__(names)
        self.over = over

    def __iter__(self) -> Iterator[Any]:
        builder, over = self.builder, self.over
        dtype = reduce(dtypes.promote, [bound.dtype for bound in over.bounds])
        start, stop, step = (ir.cast(bound.pure(), dtype) for bound in over.bounds)
        var, statements = fresh("i", dtype), builder.statements
        block = self.open("loop")
        yield Value(var, block) if over.item is None else over.item(Value(var, block))
        self.close()
        if over.kind == "unrolled":
            trips = len(range(*over.bounds))
            builder.count(max(trips - 1, 0) * (builder.statements - statements))
        builder.append(lambda: (ir.For(var, start, stop, step, block.freeze(), over.kind, over.stages, loc=self.loc),))


class Parallel(Loop):
    def __init__(self, over: Grid, names: Sequence[str]) -> None:
        super().__init__(names)
        self.over, self.is_outermost = over, not self.block.in_parallel

    @property
    def reductions(self) -> list[Reduced]:
        return [carried for carried in self.carried if isinstance(carried, Reduced) and carried.op]

    def __iter__(self) -> Iterator[Any]:
        builder, is_outermost = self.builder, self.is_outermost
        builder.on_device("T.Parallel")
        if self.over.layout:
            if not is_outermost:
                raise CompileError("a layout is for a whole nest of T.Parallel loops; give it to the outermost")
            builder.on_device("T.Parallel").pins.has_loops = True
        extents = tuple(extent.pure() for extent in self.over.extents)
        variables = tuple(fresh("i", extent.dtype) for extent in extents)
        block = self.open("parallel")
        yield indices(variables, block)
        self.close()

        def finished() -> ir.Body:
            loop = _absorb(
                ir.Parallel(variables, extents, block.freeze(), self.over.width, self.over.layout, loc=self.loc)
            )
            for reduction in self.reductions:
                reduction.check(loop.body)
            loop = replace(loop, unawaited=self.over.unawaited, eviction=self.over.eviction)
            return (replace(loop, body=visit.rewrite(loop.body, _serialise)) if is_outermost else loop,)

        builder.append(finished)

    def jump(self, kind: Jump) -> None:
        if kind == "break":
            raise CompileError("the iterations of T.Parallel have no order, so `break` has no meaning; use `continue`")
        self.end_trip()
        self.builder.exit(self.block)

    def finish(self, *held: Any) -> Sequence[Any]:
        results = {each.name: each.result() for each in self.reductions}
        return [results.get(name, each) for name, each in zip(self.names, held, strict=True)]

    def _at_top(self, name: str, before: object) -> Carried:
        return Reduced(name, before, self.trip) if self.trip and self.is_outermost else super()._at_top(name, before)


def _absorb(outer: ir.Parallel) -> ir.Parallel:
    """Merge with a parallel loop that is the whole body, apart from index arithmetic before it."""
    if not outer.body or not isinstance(nested := outer.body[-1], ir.Parallel):
        return outer
    lets = [stmt for stmt in outer.body[:-1] if isinstance(stmt, ir.Let) and visit.is_pure(stmt.value)]
    varying = {*outer.vars, *(let.var for let in lets)}
    if len(lets) < len(outer.body) - 1 or varying & visit.variables(*nested.extents):
        return outer
    return ir.Parallel(
        outer.vars + nested.vars,
        outer.extents + nested.extents,
        (*lets, *nested.body),
        nested.width or outer.width,
        outer.layout,
        loc=outer.loc,
    )


def _serialise(stmt: ir.Stmt) -> ir.Body | None:
    if not isinstance(stmt, ir.Parallel):
        return None
    return nest(stmt.vars, stmt.extents, visit.rewrite(stmt.body, _serialise), stmt.loc)


class While(Loop):
    """Python unrolls it until an iteration has a jump that depends on run-time values; that one becomes the loop."""

    def __init__(self, names: Sequence[str], is_endless: bool) -> None:
        super().__init__(names)
        self.is_endless = is_endless  # the condition is a literal
        self.breaks = self.returns = False

    def __iter__(self) -> Iterator[None]:
        builder = self.builder
        for _ in range(MAX_WHILE_TRIPS + 1):
            builder.step()
            block = self.open("loop", runtime=False)
            yield None
            if block.runtime:
                self._close_as_loop(block)
                return
            builder.close_inline()
            if not self.goes_on():
                return
        raise CompileError(f"this `while` is unrolled, and has not ended within the limit of {MAX_WHILE_TRIPS} trips")

    def test(self, condition: object) -> bool:
        """Whether to trace the body."""
        ends = negate(condition)
        if isinstance(ends, Value):
            self.builder.emit(ir.If, condition_expr(self.builder, ends), (ir.Break(loc=self.loc),))
            self.block.runtime = self.breaks = True
        elif ends:
            self.builder.skip = "break"
        return ends is not True

    def leave(self, *held: Any) -> Sequence[Any]:
        if self.is_endless and self.returns and self.builder.skip in (None, "continue"):
            self.block.runtime = True
        return super().leave(*held)

    def jump(self, kind: Jump) -> None:
        if self.block.runtime or any(block.runtime for block in self.crossed()):
            self.block.runtime = True
            self.breaks |= kind == "break"
            super().jump(kind)
        else:
            self.stay_in_role(kind)
            self.builder.skip = kind

    def _close_as_loop(self, block: Block) -> None:
        self.close()
        if not (self.breaks or self.returns):
            raise CompileError("this `while` never ends: its condition is always true, and nothing leaves it")
        self.builder.append(lambda: (ir.Loop(block.freeze(), loc=self.loc),))
        if not self.breaks:
            self.builder.skip = "gone"


def for_loop(over: Any, names: Sequence[str]) -> Loop:
    if isinstance(over, range):
        over = Range.of(*tracked.bounds_of(over))
    if isinstance(over, Range):
        return Serial(over, names)
    if isinstance(over, Grid):
        return Parallel(over, names)
    return Unrolled(over, names)
