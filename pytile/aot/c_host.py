"""Print a lowered program's host code as C, as `hostcode` prints it as Python: once for the plan, once for the run.

    p = n * 3                        int64_t const v4 = pt_mul(PT_INT(32), v1_n, 3, NULL);
    Launch(main, (p, 1, 1), x, p)    if (v4 > 0) { ...; PT_TRY(pt_start(call, pt_functions, 0, v4, 1, 1, arguments)); }

The functions that it calls are in the folder c/.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from pytile import ir
from pytile.aot.c_text import CSource, Shown, formatted, integer
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.core.operators import OPERATORS
from pytile.errors import CompileError, InternalError, KernelFault, Loc
from pytile.ir import Body, Buffer, Expr, Var
from pytile.irtools import proofs, visit
from pytile.irtools.grids import SM_COUNT
from pytile.runtime import hostcode
from pytile.runtime.binding import NeedsWide

_EXTREMA = {f"{name}{kind}": name for name in ("min", "max") for kind in ("", "_nan", "_first")}
# {t} is the operands' type, and {o} where to note an overflow.
_ON_INTEGERS = {
    **{name: f"pt_{name}({{t}}, {{0}}, {{1}}, {{o}})" for name in "add sub mul floordiv truncdiv shl pow".split()},
    **{name: f"pt_{name}({{t}}, {{0}}, {{o}})" for name in "neg abs invert".split()},
    **{name: f"pt_{name}({{t}}, {{0}}, {{1}})" for name in "mod truncmod shr mulhi lt le".split()},
    **{name: f"pt_{name}({{t}}, {{0}})" for name in "popcount clz".split()},
    **{name: f"pt_{plain}({{t}}, {{0}}, {{1}})" for name, plain in _EXTREMA.items()},
    **{name: OPERATORS[name].c_int for name in "typed untyped promoted bitand bitor bitxor".split()},
    "eq": "pt_eq({0}, {1})",
    "ne": "!pt_eq({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "!{0}",
    "nibble": "pt_shr({t}, {0}, 4 * {1} & 255) & 15",
    "with_nibble": "({0} & pt_shr({t}, 0xF0, 4 * {1} & 255)) | pt_shl({t}, {2}, 4 * {1} & 255, NULL)",
    "and_xor": "({0} & {1}) ^ {2}",
    "mul_wide": "pt_mul({t}, {0} & 0xFFFFFFFF, {1} & 0xFFFFFFFF, NULL)",
}
_ON_INTEGERS |= {form.format(name): _ON_INTEGERS[name] for name in ("floordiv", "mod") for form in ("{}_by", "long_{}")}
_ON_BOOLS = _ON_INTEGERS | {"add": "{0} | {1}", "mul": "{0} & {1}"}
_LIBM = "exp exp2 expm1 log log2 log10 log1p sqrt floor ceil trunc rint sin cos tan sinh cosh tanh erf".split()
_LIBM += "asin acos atan asinh acosh atanh".split()
# On doubles. {t} is the format in which the operation is carried out.
_ON_FLOATS = {
    **{name: OPERATORS[name].c_float for name in "add sub mul div lt le eq ne".split()},
    **{name: f"{name}({{0}})" for name in _LIBM},
    **{name: f"{name}({{0}}, {{1}})" for name in "pow atan2 fmod copysign".split()},
    "neg": "-({0})",
    "abs": "fabs({0})",
    "exp10": "pow(10.0, {0})",
    "rsqrt": "1 / sqrt({0})",
    "floordiv": "pt_float_floordiv({t}, {0}, {1})",
    "mod": "pt_float_mod({0}, {1})",
    "min": "fmin({0}, {1})",
    "max": "fmax({0}, {1})",
    "min_nan": "isnan({0}) || {0} < {1} ? {0} : {1}",
    "max_nan": "isnan({0}) || {0} > {1} ? {0} : {1}",
    "min_first": "{1} < {0} ? {1} : {0}",
    "max_first": "{1} > {0} ? {1} : {0}",
    "isnan": "isnan({0}) != 0",
    "isinf": "isinf({0}) != 0",
    "fast_rcp": "1 / {0}",
}
_ON_FLOATS |= {f"fast_{name}": text for name, text in _ON_FLOATS.items() if f"fast_{name}" in OPERATORS}
_ON_FLOATS |= {f"{name}_rn": text for name, text in _ON_FLOATS.items() if f"{name}_rn" in OPERATORS}


def c_type(dtype: DType) -> str:
    """The type that holds a host value."""
    return "double" if dtype.is_float else "int64_t"


class CHostPrinter:
    """Prints host code into `source`. The caller gives `names` to the scalars, and to the tensors' addresses."""

    def __init__(self, source: CSource) -> None:
        self.source = source
        self.names: dict[Var | Buffer, str] = {SM_COUNT: "call->kernel->sm_count"}
        self._loc: Loc | None = None
        self._watches = self._has_watched = False
        self._on_launch: Callable[[ir.Launch], None] = self._check_grid
        self._shapes: Mapping[Buffer, str] = {}

    def plan(self, program: ir.Program, wide: bool, shapes: Mapping[Buffer, str]) -> None:
        """Fill the arrays that `shapes` names, and check the grids. Unless `wide`, an overflow ends the function."""
        self._shapes, self._watches, self._on_launch = shapes, not wide, self._check_grid
        self._body(hostcode.needed_to_plan(program.body))
        self._shapes, self._watches = {}, False

    def run(self, program: ir.Program, numbers: Mapping[ir.Function, int], before: Sequence[str]) -> None:
        """`numbers` are the functions' rows in their table. The lines `before` wait for the checks that lead."""
        self._on_launch = lambda stmt: self._launch(stmt, numbers[stmt.function])
        first = next((at for at, stmt in enumerate(program.body) if visit.contains([stmt], ir.Launch)), None)
        self._body(program.body[:first])
        for line in before:
            self.source.line(line)
        self._body(() if first is None else program.body[first:])

    def values(self, exprs: Sequence[Expr]) -> list[str]:
        """Print what computes the expressions, and give a name or a literal for each."""
        loaded: dict[object, str] = {}

        def value(expr: Expr) -> str:
            if isinstance(expr, Var):
                return self.names[expr]
            if isinstance(expr, (ir.Load, ir.Address)):
                return self.names[expr.buffer.storage]
            if isinstance(expr, ir.Const):
                return _literal(expr.value)
            assert isinstance(expr, ir.Op)
            done = loaded if expr.loaded else self.source.known
            if (key := (expr, self._watches)) not in done:
                done[key] = self.source.constant(c_type(expr.dtype), self._operation(expr, [*map(value, expr.args)]))
            return done[key]

        found = [value(expr) for expr in exprs]
        if self._has_watched:
            self.source.refuse("overflow", NeedsWide())
        self._has_watched = False
        return found

    def format_of(self, dtype: DType) -> str:
        """How the C functions are told of a type."""
        if not dtype.is_float:
            return f"PT_{'INT' if dtype.kind == 'int' else 'UINT'}({dtype.bits})"
        if dtype in dtypes.STORAGE_ONLY:
            raise CompileError(f"an export's host code has no {dtype}; convert to it inside T.Kernel", self._loc)
        return f"pt_{dtype.computed_as}"

    def rounded(self, value: str, dtype: DType) -> str:
        return value if dtype.bits == 64 else f"pt_round({self.format_of(dtype)}, {value})"

    def _operation(self, op: ir.Op, args: list[str]) -> str:
        operand, is_watched = op.args[0].dtype, self._watches and hostcode.is_watched(op)
        self._has_watched |= is_watched
        overflow = "&overflow" if is_watched else "NULL"
        if op.name == "select":
            return "{} ? {} : {}".format(*args)
        if op.name in ("cast", "reinterpret"):
            return self._conversion(op, args[0], overflow)
        carried = dtypes.float32 if operand.is_narrow_float else operand
        table = _ON_FLOATS if operand.is_float else _ON_INTEGERS if operand.is_integer else _ON_BOOLS
        if op.name in ("fma", "fma_rn"):
            text = ("fma({}, {}, {})" if operand.bits == 64 else "fmaf((float){}, (float){}, (float){})").format(*args)
        elif op.name in table:
            text = table[op.name].format(*args, t=self.format_of(carried), o=overflow)
        else:
            raise CompileError(f"an export's host code has no `{op.name}`; compute it inside T.Kernel", self._loc)
        for dtype in dict.fromkeys((carried, op.dtype)) if op.dtype.is_float else ():
            text = self.rounded(text, dtype)
        return text

    def _conversion(self, op: ir.Op, value: str, overflow: str) -> str:
        old, new = op.args[0].dtype, op.dtype
        source, result = self.format_of(old), self.format_of(new)
        if new is dtypes.bool_:
            return f"{value} != 0"
        if not old.is_float and not new.is_float:
            return f"pt_cast({result}, {source}, {value}, {overflow})"
        if op.name == "reinterpret":
            bits = f"pt_to_bits({source}, {value})" if old.is_float else value
            bits = f"(int64_t){bits}" if new.is_float else bits
            return f"pt_from_bits({result}, {bits})" if new.is_float else f"pt_wrap({result}, {bits}, NULL)"
        if not old.is_float:
            return f"pt_from_integer({result}, {source}, {value})"
        return self.rounded(value, new) if new.is_float else f"pt_to_integer({result}, {value})"

    def _body(self, body: Body) -> None:
        for stmt in body:
            self._loc = stmt.loc or self._loc
            self._statement(stmt)

    def _statement(self, stmt: ir.Stmt) -> None:
        source, names = self.source, self.names
        if isinstance(stmt, ir.Launch):
            return self._on_launch(stmt)
        operands = self.values(visit.operands(stmt))
        match stmt:
            case ir.Let(var=var) | ir.Call(result=Var() as var):
                names[var] = source.constant(c_type(var.dtype), operands[0], var.name)
            case ir.Store():
                source.line(f"{names[stmt.buffer]} = {operands[-1]};")
            case ir.Allocate() if stmt.buffer.scope == "local":
                names[stmt.buffer] = cell = source.fresh(stmt.buffer.name)
                source.line(f"{c_type(stmt.buffer.dtype)} {cell} = 0;")
                source.line(f"(void){cell};")
            case ir.Allocate():
                for axis, extent in enumerate(self.values(stmt.buffer.shape) if self._shapes else ()):
                    source.line(f"{self._shapes[stmt.buffer]}[{axis}] = {extent};")
            case ir.If():
                with source.block(f"if ({operands[0]})"):
                    self._body(stmt.then)
                if stmt.otherwise:
                    with source.block("else"):
                        self._body(stmt.otherwise)
            case ir.For():
                names[stmt.var] = at = source.fresh(stmt.var.name)
                start, stop, step = operands
                header = f"int64_t {at} = {start}; pt_goes_on({at}, {stop}, {step}); {at} = pt_plus({at}, {step})"
                with source.block(f"for ({header})"):
                    self._body(stmt.body)
            case ir.Loop():
                with source.block("for (;;)"):
                    self._body(stmt.body)
            case ir.Break() | ir.Continue():
                source.line(f"{type(stmt).__name__.lower()};")
            case ir.Assert(assumed=True):
                shown = [Shown.of(names[var], var.dtype) for var in proofs.subjects(stmt)]
                source.refuse(f"!{operands[0]}", proofs.refusal(stmt, shown))
            case ir.Assert():
                source.refuse(f"!{operands[0]}", KernelFault(stmt.failure, stmt.loc))
            case ir.Print():
                rest = iter(operands)
                parts = [
                    each if isinstance(each, str) else str(Shown.of(next(rest), each.dtype)) for each in stmt.parts
                ]
                source.line(f"printf({formatted(''.join(parts) + chr(10))});")
            case _:
                raise InternalError(f"{type(stmt).__name__} cannot be host code", stmt.loc)

    def _has_blocks(self, stmt: ir.Launch, grid: Sequence[str]) -> list[str]:
        return [f"{text} > 0" for text, extent in zip(grid, stmt.grid) if (ir.static(extent) or 0) < 1]

    def _check_grid(self, stmt: ir.Launch) -> None:
        grid = self.values(stmt.grid)
        for condition, refusal, count in hostcode.bad_grids(stmt, grid):
            is_bad = " && ".join([f"({condition}) != 0", *self._has_blocks(stmt, grid)])
            self.source.refuse(is_bad, refusal(Shown.of(count, dtypes.int64)))

    def _launch(self, stmt: ir.Launch, number: int) -> None:
        source, grid = self.source, self.values(stmt.grid)
        conditions = " && ".join(self._has_blocks(stmt, grid))
        with source.block(conditions and f"if ({conditions})"):
            places = [f"&{self._argument(*argument)}" for argument in stmt.arguments]
            source.line(f"void *arguments[] = {{{', '.join(places) or 'NULL'}}};")
            source.line(f"PT_TRY(pt_start(call, pt_functions, {number}, {', '.join(grid)}, arguments));")

    def _argument(self, parameter: object, value: Expr | Buffer) -> str:
        """A variable with the argument's bytes. Memory is little-endian, so a narrow one may be in full width."""
        source = self.source
        if not isinstance(value, Buffer):
            (text,), dtype = self.values([value]), value.dtype
            bits = f"pt_to_bits({self.format_of(dtype)}, {text})" if dtype.is_float else f"(uint64_t){text}"
            source.line(f"uint64_t {(name := source.fresh())} = {bits};")
            return name
        name, address = source.fresh(value.name), self.names[value.storage]
        if not isinstance(parameter, ir.TensorMap):
            source.line(f"int64_t {name} = {address};")
            return name
        shape, steps = (listed(self.values(each[::-1])) for each in (value.shape, value.strides))
        geometry = source.constant("int64_t[]", shape, "shape"), source.constant("int64_t[]", steps, "strides")
        box = source.constant("cuuint32_t[]", listed([*map(str, parameter.box[::-1])]), "box")
        fields = address, value.dtype.bytes, len(value.shape), *geometry, box, parameter.swizzle
        source.line(f"CUtensorMap {name};")
        source.line(f"PT_TRY(pt_encode(call, &{name}, {', '.join(map(str, fields))}));")
        return name


def listed(items: Sequence[str]) -> str:
    return f"{{{', '.join(items) or 0}}}"


def _literal(value: int | float) -> str:
    if not isinstance(value, float):
        return integer(int(value))
    size = repr(abs(value)) if math.isfinite(value) else "(double)NAN" if math.isnan(value) else "(double)INFINITY"
    return f"(-{size})" if math.copysign(1, value) < 0 else size
