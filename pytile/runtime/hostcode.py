"""Print a lowered program's host code as Python: its scalar code, and the packing of each launch.

    p = n * 3                   v1 = v0 * 3
    Launch(main, (p, 1, 1),     if not -2147483648 <= v1 <= 2147483647: v1 = wrap(v1)
           x, p)                if v1 > 0:
                                    buffer, config, params = frame.parts
                                    pack(buffer, 0, v1, 1, 1, 128, 1, 1, 0, stream, address, v1)
                                    if status := launch(config, function, params, None): ...

The code is printed twice. The *plan* has no effects: it finds the shapes to allocate, and checks the grids and what
`widen` assumed, so that a call is refused before its first launch or not at all. The *run* does the work.
Integers and bools are Python's; floats are NumPy scalars, which round as the interpreter's do.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from pytile import ir
from pytile.core import dtypes
from pytile.core.conversions import python_value, scalar
from pytile.core.dtypes import DType
from pytile.core.operators import OPERATORS, evaluate
from pytile.core.primitives import Trait
from pytile.errors import ArgumentError, CompileError, InternalError, KernelFault
from pytile.ir import Body, Buffer, Expr, Var
from pytile.irtools import proofs, visit
from pytile.irtools.grids import SM_COUNT
from pytile.irtools.proofs import Proof, Widened
from pytile.runtime import tensormaps
from pytile.runtime.binding import NeedsWide
from pytile.runtime.pysource import PySource, tuple_text
from pytile.target import MAX_GRID_X, MAX_GRID_YZ, TENSOR_MAP_BYTES

MAX_NESTING = 16  # of host loops and branches; Python's compiler stops at 20 loops

# CUlaunchConfig: grid, block, shared bytes, stream, and no attributes. Each argument has a slot after it.
_CONFIG = "<7I4xQ16x"
_CONFIG_WITH_ATTRIBUTES = "<7I4xQQI4x"  # their address and their number
_ATTRIBUTE = struct.Struct("<i4xi60x")  # CUlaunchAttribute: its id, and a union whose int switches it on
_COOPERATIVE, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6
_SLOT_BYTES = 8


class Launcher(NamedTuple):
    """Where launches go. `launch` is called as cuLaunchKernelEx is, and `recover` if it returns a failure.

    `handles` stand for the program's `functions`, in order.
    """

    handles: Sequence[Any]
    launch: Callable[[ctypes.c_void_p, Any, ctypes.c_void_p, None], int]
    recover: Callable[[int, ctypes.c_void_p, Any, ctypes.c_void_p], None] | None = None
    encode: tensormaps.Encoder | None = None
    sm_count: int = 1


def launches(program: ir.Program) -> list[ir.Launch]:
    return [stmt for stmt in visit.walk(program.body) if isinstance(stmt, ir.Launch)]


def functions(program: ir.Program) -> list[ir.Function]:
    return list(dict.fromkeys(launch.function for launch in launches(program)))


def grid_of(config: ctypes.c_void_p) -> tuple[int, int, int]:
    """The grid in a packed launch configuration."""
    return struct.unpack("<3I", ctypes.string_at(config, 12))


def stream_of(config: ctypes.c_void_p) -> int:
    """The stream in a packed launch configuration."""
    return struct.unpack(_CONFIG, ctypes.string_at(config, struct.calcsize(_CONFIG)))[-1]


def planner(program: ir.Program, wide: bool) -> Callable[[dict[Var, Any]], tuple[tuple[int, ...], ...]]:
    """A function from a call's scalars to the shapes of the buffers that the program allocates."""
    printer = HostPrinter(program)
    _load_scalars(printer)
    printer.source.line(f"{printer.name(SM_COUNT)} = 1")  # no shape or refusal depends on it
    shapes = printer.plan(wide)
    printer.source.line(f"return {tuple_text([tuple_text(shape) for shape in shapes.values()])}")
    return printer.source.define("plan", "scalars")


def runner(program: ir.Program) -> Callable[[dict[Var, Any], dict[Buffer, int], int, Launcher], None]:
    """A function that runs the host code, given the scalars, the tensors' addresses, a stream and a launcher."""
    printer = HostPrinter(program)
    source = printer.source
    _load_scalars(printer)
    for buffer in program.tensors:
        source.line(f"{printer.name(buffer)} = addresses.get({source.constant(buffer)}, 0)")
    handles = [source.fresh() for _ in functions(program)]
    source.line(f"{tuple_text(handles)}, launch, recover, encode, {printer.name(SM_COUNT)} = launcher")
    printer.run(handles, "launch", "recover", "encode")
    return source.define("run", "scalars", "addresses", "stream", "launcher")


def _load_scalars(printer: HostPrinter) -> None:
    for var in dict.fromkeys((*printer.program.params, *printer.program.sizes)):
        if isinstance(var, Var):
            printer.source.line(f"{printer.name(var)} = scalars[{printer.source.constant(var)}]")


class HostPrinter:
    """Prints host code into `source`. The caller defines `stream`, and names each scalar, tensor and `SM_COUNT`."""

    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.source = PySource()
        self._names: dict[Var | Buffer, str] = {}
        self._on_launch: Callable[[ir.Launch], None] = self._check_grid
        self._overflow_needs_wide = False
        self._shapes: dict[Buffer, list[str]] | None = None  # only while planning
        self._settled: dict[Expr, str] = {}  # computed outside any loop or branch, so the run can use the plan's
        self._depth = 0
        self._frame_parts = "parts"

    def name(self, node: Var | Buffer) -> str:
        """The variable that holds a scalar's value or a tensor's address."""
        if node not in self._names:
            self._names[node] = self.source.fresh()
        return self._names[node]

    def plan(self, wide: bool) -> dict[Buffer, list[str]]:
        """Print the plan, and give each allocated buffer's extents. Unless `wide`, an overflow raises NeedsWide."""
        shapes: dict[Buffer, list[str]] = {}
        self._shapes, self._overflow_needs_wide, self._on_launch = shapes, not wide, self._check_grid
        if isinstance(self.program, Widened) and (proof := self.program.proof):
            arguments, constant = ", ".join(map(self.name, proof.arguments)), self.source.constant
            error = f"{constant(proof.refusal)}({arguments})" if wide else constant(NeedsWide)
            self.source.line(f"if not {self._holds(proof)}: raise {error}")
        self._body(needed_to_plan(self.program.body))
        self._shapes, self._overflow_needs_wide = None, False
        return shapes

    def reasons_to_be_wide(self) -> list[str]:
        """Conditions on a call's scalars, besides their sizes, under which the usual variant cannot take it."""
        usual = self.program.usual if isinstance(self.program, Widened) else None
        return [f"not {self._holds(usual)}"] if usual else []

    def _holds(self, proof: Proof) -> str:
        return f"{self.source.constant(proof.holds)}({', '.join(map(self.name, proof.arguments))})"

    def run(self, handles: Sequence[str], launch: str, recover: str, encode: str, is_native: bool = False) -> None:
        """Print the run, given names for the fields of a `Launcher`. `is_native`: `launch` is a C function."""
        self._frame_parts = "converted" if is_native else "parts"
        handle = dict(zip(functions(self.program), handles, strict=True))
        self._on_launch = lambda stmt: self._launch(stmt, handle[stmt.function], launch, recover, encode)
        self._body(self.program.body)

    def values(self, exprs: Sequence[Expr]) -> list[str]:
        """Print what computes the expressions, and give a name or a literal for each.

        Every operator is total, so even the side of a `select` that is not taken may be computed.
        """
        done: dict[Expr, str] = self._settled if self._depth == 0 and visit.is_pure(*exprs) else {}

        def value(expr: Expr) -> str:
            if isinstance(expr, Var):
                return self.name(expr)
            if isinstance(expr, ir.Load):
                return self.name(expr.buffer)  # host code loads only mutable scalars
            if isinstance(expr, ir.Address):
                return self.name(expr.buffer.storage)  # and takes only the address of a first element
            if isinstance(expr, ir.Const):
                return self._literal(expr.value, expr.dtype)
            assert isinstance(expr, ir.Op)
            if expr not in done:
                done[expr] = self._operation(expr, [value(arg) for arg in expr.args])
            return done[expr]

        return [value(expr) for expr in exprs]

    def _literal(self, value: int | float, dtype: DType) -> str:
        return self.source.constant(scalar(value, dtype)) if dtype.is_float else repr(value)

    def _operation(self, op: ir.Op, args: list[str]) -> str:
        source, operand = self.source, op.args[0].dtype
        if op.name == "select":
            return source.assign(f"{args[1]} if {args[0]} else {args[2]}")
        template = _spelling(op)
        if not template:
            function = functools.partial(_evaluate, op.name, operand, op.dtype)
            return source.assign(f"{source.constant(function)}({', '.join(args)})")
        result = source.assign(template.format(*args))
        if _may_overflow(op):
            wrap = source.constant(_needs_wide if self._overflow_needs_wide else op.dtype.wrap)
            source.line(f"if not {op.dtype.min} <= {result} <= {op.dtype.max}: {result} = {wrap}({result})")
        return result

    def _body(self, body: Body) -> None:
        for stmt in body:
            if self._depth > MAX_NESTING:
                raise CompileError(f"host code may be nested {MAX_NESTING} deep at most", stmt.loc)
            self._statement(stmt)

    @contextmanager
    def _nested(self, header: str) -> Iterator[None]:
        self._depth += 1
        with self.source.block(header):
            yield
        self._depth -= 1

    def _statement(self, stmt: ir.Stmt) -> None:
        source = self.source
        if isinstance(stmt, ir.Launch):
            return self._on_launch(stmt)
        operands = self.values(visit.operands(stmt))
        match stmt:
            case ir.Let():
                source.line(f"{self.name(stmt.var)} = {operands[0]}")
            case ir.Call(result=Var() as address):
                source.line(f"{self.name(address)} = {operands[0]}")
            case ir.Store():
                source.line(f"{self.name(stmt.buffer)} = {operands[-1]}")
            case ir.Allocate() if stmt.buffer.scope == "local":
                source.line(f"{self.name(stmt.buffer)} = {self._literal(0, stmt.buffer.dtype)}")
            case ir.Allocate() if stmt.buffer in self.program.tensors:
                if self._shapes is not None:
                    self._shapes[stmt.buffer] = self.values(stmt.buffer.shape)
            case ir.If():
                with self._nested(f"if {operands[0]}"):
                    self._body(stmt.then)
                if stmt.otherwise:
                    with self._nested("else"):
                        self._body(stmt.otherwise)
            case ir.For():
                steps = f"range({', '.join(operands)}) if {operands[2]} else ()"
                with self._nested(f"for {self.name(stmt.var)} in {steps}"):
                    self._body(stmt.body)
            case ir.Loop():
                with self._nested("while True"):
                    self._body(stmt.body)
            case ir.Break():
                source.line("break")
            case ir.Continue():
                source.line("continue")
            case ir.Assert(assumed=True):
                values = tuple_text(self.values(proofs.subjects(stmt)))
                refusal = source.constant(functools.partial(proofs.refusal, stmt))
                source.line(f"if not {operands[0]}: raise {refusal}({values})")
            case ir.Assert():
                fault = functools.partial(KernelFault, stmt.failure, stmt.loc)
                source.line(f"if not {operands[0]}: raise {source.constant(fault)}()")
            case ir.Print():
                source.line(f"print({source.constant(printed)}({source.constant(stmt)}, {tuple_text(operands)}))")
            case _:
                raise InternalError(f"{type(stmt).__name__} cannot be host code", stmt.loc)

    def _check_grid(self, stmt: ir.Launch) -> None:
        x, y, z = self.values(stmt.grid)
        for condition, refusal, count in bad_grids(stmt, (x, y, z)):
            error = self.source.constant(refusal)
            self.source.line(f"if {condition} and {x} > 0 and {y} > 0 and {z} > 0: raise {error}({count})")

    def _launch(self, stmt: ir.Launch, handle: str, launch: str, recover: str, encode: str) -> None:
        source, function = self.source, stmt.function
        grid = self.values(stmt.grid)
        may_be_empty = [f"{text} > 0" for text, extent in zip(grid, stmt.grid) if (ir.static(extent) or 0) < 1]
        with self._nested(f"if {' and '.join(may_be_empty) or True}"):
            fields = [*grid, str(function.threads), "1", "1", str(function.shared_bytes), "stream"]
            if attributes := launch_attributes(function):
                fields += [str(ctypes.addressof(_packed(attributes))), str(len(attributes))]
            for parameter, value in stmt.arguments:
                if isinstance(parameter, ir.TensorMap):
                    assert isinstance(value, Buffer)
                    key = [encode, self.name(value.storage), *self.values(tensormaps.unknowns(value))]
                    fields.append(f"{source.constant(tensormaps.maker(parameter, value))}({', '.join(key)})")
                elif isinstance(value, Buffer):
                    fields.append(self.name(value.storage))
                else:
                    fields.append(self.values([value])[0] + (".tobytes()" if value.dtype.is_float else ""))
            layout, offsets = _layout([parameter for parameter, _ in stmt.arguments], bool(attributes))
            source.line(f"buffer, config, params = {source.constant(_Frame(layout.size, offsets))}.{self._frame_parts}")
            source.line(f"{source.constant(layout.pack_into)}(buffer, 0, {', '.join(fields)})")
            with self._nested(f"if status := {launch}(config, {handle}, params, None)"):
                source.line(f"{recover}(status, config, {handle}, params)")


def bad_grids(stmt: ir.Launch, grid: Sequence[str]) -> Iterator[tuple[str, Callable[[object], ArgumentError], str]]:
    """Each condition, in Python and C alike, that rules out a grid with blocks, its error, and the count to name."""

    def refusal(message: str) -> Callable[[object], ArgumentError]:
        return lambda blocks: ArgumentError(message.format(blocks), stmt.loc)

    if stmt.grid[0].dtype.max > MAX_GRID_X:
        too_many = f"these arguments need at least {{}} blocks, and a grid holds {MAX_GRID_X}"
        yield f"{grid[0]} > {MAX_GRID_X}", refusal(too_many), grid[0]
    for axis, count, size in zip("xyz", grid, stmt.function.cluster_dims, strict=True):
        along = f"these arguments give the grid {{}} blocks along {axis}"
        if size > 1:
            uneven = f"which is not a multiple of cluster_dims={size}; round the grid up"
            yield f"{count} % {size}", refusal(f"{along}, {uneven}"), count
        if axis != "x" and stmt.function.cluster_yz != (1, 1):
            limit = f"where clusters along y or z allow {MAX_GRID_YZ}; put the long extent first"
            yield f"{count} > {MAX_GRID_YZ}", refusal(f"{along}, {limit}"), count


def launch_attributes(function: ir.Function) -> tuple[int, ...]:
    """The ids of the launch attributes that are on. A cooperative launch needs the whole GPU, and overlaps none."""
    if function.cooperative:
        return (_COOPERATIVE,)
    return (_PROGRAMMATIC_STREAM_SERIALIZATION,) if visit.calls(function.body, Trait.GRID_WAIT) else ()


@functools.cache  # which keeps the memory for good
def _packed(attributes: tuple[int, ...]) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(b"".join(_ATTRIBUTE.pack(each, 1) for each in attributes))


class _Frame(threading.local):
    """Each thread's memory for one launch: the configuration, the arguments, then kernelParams, pointing at them."""

    def __init__(self, size: int, offsets: Sequence[int]) -> None:
        memory = ctypes.create_string_buffer(tensormaps.ALIGNMENT + size + _SLOT_BYTES * len(offsets))
        skip = -ctypes.addressof(memory) % tensormaps.ALIGNMENT
        buffer, start = memoryview(memory)[skip:], ctypes.addressof(memory) + skip
        struct.pack_into(f"<{len(offsets)}Q", buffer, size, *(start + offset for offset in offsets))
        self.parts = buffer, ctypes.c_void_p(start), ctypes.c_void_p(start + size)
        self.converted = buffer, *map(ctypes.c_void_p.from_param, (start, start + size))  # as each call would do anew


def _layout(parameters: Sequence[Var | Buffer | ir.TensorMap], has_attributes: bool) -> tuple[struct.Struct, list[int]]:
    """The format of the configuration and the arguments, and where each argument starts."""
    text, size, offsets = _CONFIG_WITH_ATTRIBUTES if has_attributes else _CONFIG, struct.calcsize(_CONFIG), []
    for parameter in parameters:
        padding = -size % tensormaps.ALIGNMENT if isinstance(parameter, ir.TensorMap) else 0
        offsets.append(size + padding)
        text += f"{padding}x{_slot(parameter)}"
        size += padding + struct.calcsize(_slot(parameter))
    return struct.Struct(text), offsets


def _slot(parameter: Var | Buffer | ir.TensorMap) -> str:
    """The struct format of an argument. Memory is little-endian, so a narrow integer may be written in full width."""
    if isinstance(parameter, ir.TensorMap):
        return f"{TENSOR_MAP_BYTES}s"
    if isinstance(parameter, Buffer) or parameter.dtype is dtypes.uint64:
        return "Q"
    return f"{_SLOT_BYTES}s" if parameter.dtype.is_float else "q"


def _spelling(op: ir.Op) -> str:
    """A format string for the operation on Python's ints and bools, before wrapping; "" if it needs NumPy."""
    operand = op.args[0].dtype
    if operand.is_float or op.dtype.is_float:
        return ""
    if op.name in ("cast", "reinterpret"):
        return "+{0}" if op.dtype.is_integer else "{0} != 0"
    if op.name in ("shl", "shr") and (op.exact or ir.static(op.args[1]) in range(operand.bits)):
        return OPERATORS[op.name].c_exact
    return OPERATORS[op.name].python if operand.is_integer or op.name not in ("add", "mul", "abs") else ""


def is_watched(op: ir.Op) -> bool:
    """Whether the plan looks for an overflow of this operation."""
    return op.name != "select" and bool(_spelling(op)) and _may_overflow(op)


def _may_overflow(op: ir.Op) -> bool:
    operand, result = op.args[0].dtype, op.dtype
    if op.name in ("cast", "reinterpret"):
        return result.is_integer and not result.min <= operand.min <= operand.max <= result.max
    if op.name in ("floordiv", "truncdiv"):
        return ir.static(op.args[1]) in (None, -1)
    return op.name in ("add", "sub", "mul", "neg", "abs", "invert", "shl")


def needed_to_plan(body: Body) -> Body:
    """The host code on which shapes and grids depend."""
    needed: set[Var | Buffer] = set()

    def prune(body: Body, in_while: bool) -> Body:
        kept = []
        for stmt in reversed(body):
            exprs = visit.operands(stmt)
            if isinstance(stmt, ir.Launch):
                exprs = list(stmt.grid)
                keep = any(ir.static(extent) is None for extent in exprs) or exprs[0].dtype.max > MAX_GRID_X
                keep = keep or stmt.function.cluster > 1
            elif isinstance(stmt, ir.Allocate):
                exprs = list(stmt.buffer.shape)
                keep = stmt.buffer.scope == "global" or stmt.buffer in needed
            elif isinstance(stmt, (ir.Let, ir.Store)):
                keep = (stmt.var if isinstance(stmt, ir.Let) else stmt.buffer) in needed
            elif isinstance(stmt, ir.Call) and stmt.result in needed:
                raise CompileError(
                    "a grid, a shape or a branch of the host is settled before any tensor is allocated, so it cannot "
                    "depend on a tensor's address; test the address inside T.Kernel",
                    stmt.loc,
                )
            elif isinstance(stmt, (ir.For, ir.Loop, ir.If)):
                inside = in_while or isinstance(stmt, ir.Loop)
                stmt = visit.map_bodies(stmt, functools.partial(prune, in_while=inside))
                matters = (ir.Stmt,) if isinstance(stmt, ir.If) else (ir.Launch, ir.Store)
                keep = any(visit.contains(inner, matters) for inner in visit.bodies(stmt))
            else:  # an assertion may be what ends a `while`
                keep = isinstance(stmt, (ir.Break, ir.Continue)) or (in_while and isinstance(stmt, ir.Assert))
            if keep:
                kept.append(stmt)
                needed.update(visit.variables(*exprs))
                needed.update(node.buffer for node in visit.nodes(*exprs) if isinstance(node, ir.Load))
        return tuple(reversed(kept))

    while True:  # a loop's later statements feed its earlier ones
        known = len(needed)
        pruned = prune(body, False)
        if len(needed) == known:
            return pruned


def _evaluate(name: str, operand: DType, result: DType, *values: Any) -> Any:
    answer = evaluate(name, [value if operand.is_float else scalar(value, operand) for value in values], result)
    return answer if result.is_float else python_value(answer, result)


def _needs_wide(value: int) -> NoReturn:
    raise NeedsWide


def printed(stmt: ir.Print, values: Iterable[Any]) -> str:
    """The line that a statement prints, given the values of its expressions."""
    rest = iter(values)
    return "".join(
        part if isinstance(part, str) else format(python_value(next(rest), part.dtype), "g" * part.dtype.is_float)
        for part in stmt.parts
    )
