"""Symbolic scalars: Python objects whose operators build IR expressions.

A value that reads memory stays an expression, so that `y[i] = a[i] + b[i]` is one statement. It
remembers where Python evaluated it; if it is used after memory may have changed, a `Let` goes there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pytile import dtypes, ir, visit
from pytile.dtypes import DType
from pytile.errors import CompileError, FailedCheck
from pytile.frontend.builder import Block, Mark, active, current
from pytile.frontend.elementwise import elementwise
from pytile.frontend.limits import MAX_EXPR_DEPTH, MAX_EXPR_NODES
from pytile.frontend.promotion import Number, common_dtype, operation_dtype


def _binary(name: str) -> tuple[Callable[[Any, Any], Value], Callable[[Any, Any], Value]]:
    return (lambda a, b: apply(name, a, b)), (lambda a, b: apply(name, b, a))


class Scalar:
    """A number that the running program holds."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy numbers then defer to the reflected operators

    def value(self) -> Value:
        """What it holds at this point of the program."""
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        return self.value().expr.dtype

    def astype(self, dtype: object) -> Value:
        """The value converted to `dtype`."""
        return cast(self, as_dtype(dtype))

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div")
    __floordiv__, __rfloordiv__ = _binary("floordiv")
    __mod__, __rmod__ = _binary("mod")
    __and__, __rand__ = _binary("bitand")
    __or__, __ror__ = _binary("bitor")
    __xor__, __rxor__ = _binary("bitxor")
    __lshift__, __rlshift__ = _binary("shl")
    __rshift__, __rrshift__ = _binary("shr")
    __lt__, __gt__ = _binary("lt")
    __le__, __ge__ = _binary("le")

    def __eq__(self, other: object) -> Any:
        return apply("eq", self, other) if is_scalar(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return apply("ne", self, other) if is_scalar(other) else NotImplemented

    def __pow__(self, other: object) -> Value:
        return power(self, other)

    def __rpow__(self, other: object) -> Value:
        return power(other, self)

    def __divmod__(self, other: object) -> tuple[Value, Value]:
        return apply("floordiv", self, other), apply("mod", self, other)

    def __rdivmod__(self, other: object) -> tuple[Value, Value]:
        return apply("floordiv", other, self), apply("mod", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __pos__(self) -> Value:
        return self.value()

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not" if self.dtype is dtypes.bool_ else "invert", self)

    def __bool__(self) -> bool:
        expr = self.value().expr
        if isinstance(expr, ir.Op) and expr.name == "eq" and expr.args[0].dtype.is_integer:
            if expr.args[0] == expr.args[1]:
                return True  # Python is comparing shapes, or cache keys, that hold the same T.dynamic size
        return bool(self._constant("a truth value; to branch on it in a helper function, make that a @T.macro"))

    def __index__(self) -> int:
        number = self._constant("an int; to index a Python list in a loop, unroll it: `for i in tuple(range(n))`")
        if isinstance(number, float):
            raise CompileError(f"expected an integer, not the {self.dtype} {number}")
        return int(number)

    def __float__(self) -> float:
        return float(self._constant("a float; use pytile.language's math functions and casts"))

    def __hash__(self) -> int:
        value = self.value()
        if value.scope is not None and not isinstance(value.expr, ir.Const):
            self._constant("a key of a dict or set")
        return hash(value.expr)

    def __getitem__(self, key: object) -> Any:
        raise CompileError(
            "a scalar cannot be indexed or unpacked; a T.alloc_var is read and assigned by its bare name"
        )

    def __setitem__(self, key: object, value: object) -> None:
        self.__getitem__(key)

    def _constant(self, need: str) -> Number:
        expr = self.value().expr
        if not isinstance(expr, ir.Const):
            raise CompileError(f"this value is known only at run time, but Python needs it now as {need}")
        return expr.value


class Value(Scalar):
    """An immutable scalar.

    `scope` is the innermost block that defines something in `expr`; constants and T.dynamic sizes
    have none. `mark` is set while `expr` reads memory, and is where it has the right value.
    """

    __slots__ = ("depth", "expr", "mark", "nodes", "scope")

    def __init__(self, expr: ir.Expr, scope: Block | None = None) -> None:
        self.expr, self.scope = expr, scope
        self.mark: Mark | None = None
        self.nodes = self.depth = 1

    def value(self) -> Value:
        return self

    def __repr__(self) -> str:
        if isinstance(self.expr, ir.Const):
            return f"{self.dtype}({self.expr.value})"
        return f"<run-time {self.dtype}{' ' + self.expr.name if isinstance(self.expr, ir.Var) else ''}>"

    def use(self) -> ir.Expr:
        """An expression for the value, valid in the statement that is emitted next."""
        if self.mark is not None and self.mark.epoch != current().epoch:
            self.settle()
        scope = self.scope
        if scope is None:
            if type(self.expr) is not ir.Const and (builder := active.builder):
                for node in visit.nodes(self.expr):
                    if type(node) is ir.Var:
                        builder.sizes.setdefault(node, builder.loc)
        elif scope.closed and scope.home.closed:
            raise out_of_scope(f"`{self.expr.name}`" if isinstance(self.expr, ir.Var) else "a value")
        return self.expr

    def settle(self) -> None:
        """Stop reading memory: name the value at the place where it was evaluated."""
        if self.mark is not None:
            var = ir.Var("value", self.expr.dtype)
            current().insert(self.mark, ir.Let, var, self.expr)
            self.expr, self.scope, self.mark, self.nodes, self.depth = var, self.mark.block, None, 1, 1

    def pure(self) -> ir.Expr:
        """As `use`, and free of loads."""
        self.settle()
        return self.use()

    def derive(self, operands: Sequence[Value], reads: bool = False) -> None:
        """Take on the scope, the size and the reads of the values that `expr` was just built from."""
        for operand in operands:
            self.scope = inner(self.scope, operand.scope)
            self.nodes += operand.nodes
            if operand.depth >= self.depth:
                self.depth = operand.depth + 1
            reads = reads or operand.mark is not None
        if reads:
            self.mark = current().mark()
        if (self.depth > MAX_EXPR_DEPTH or self.nodes > MAX_EXPR_NODES) and (builder := active.builder):
            self.expr = builder.let("value", self.expr, not reads)
            self.scope, self.mark, self.nodes, self.depth = builder.block, None, 1, 1


class LoneIndex(Value):
    """The index of a one-dimensional grid or parallel loop, which also unpacks as a 1-tuple."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Value]:
        yield Value(self.expr, self.scope)


Operand = Value | int | float


def out_of_scope(what: str) -> CompileError:
    return CompileError(
        f"{what} is used outside the block that defined it; "
        "allocate before the block (T.alloc_var for a scalar) and assign inside it"
    )


def inner(a: Block | None, b: Block | None) -> Block | None:
    """The inner of two scopes that are both visible."""
    return a if b is None or (a is not None and a.number >= b.number) else b


def build(expr: ir.Expr, *operands: Value) -> Value:
    """The value of `expr`, which was made from what the operands' `use` gave."""
    value = Value(expr)
    if type(expr) is not ir.Const:
        value.derive(operands)
    return value


def fresh(name: str, dtype: DType) -> ir.Var:
    """A variable that takes the name which the user binds it to."""
    var = ir.Var(name, dtype)
    current().unnamed.add(var)
    return var


def named(value: Value, name: str) -> Value:
    """A snapshot of the value."""
    builder, expr = current(), value.use()
    if type(expr) is ir.Var:
        builder.name_once(expr, name)
    elif type(expr) is not ir.Const:
        return Value(builder.let(name, expr, value.mark is None), builder.block)
    return value if type(value) in (Value, LoneIndex) else Value(expr, value.scope)


# ---------------------------------------------------------------------------------- arguments


def describe(thing: object) -> str:
    text = repr(thing)
    return text if len(text) <= 60 and "\n" not in text and " at 0x" not in text else f"a {type(thing).__name__}"


def is_scalar(thing: object) -> bool:
    return isinstance(thing, (Scalar, int, float, np.integer, np.floating, np.bool_))


def operand(thing: object, what: str = "an operand") -> Operand:
    """A symbolic value, or a plain bool, int or float."""
    if isinstance(thing, Scalar):
        return thing.value()
    if type(thing) is int:
        return thing
    if isinstance(thing, (bool, np.bool_)):
        return bool(thing)
    if isinstance(thing, (int, np.integer)):
        return int(thing)
    if isinstance(thing, (float, np.floating)):
        return float(thing)
    raise CompileError(f"{what} must be a scalar, not {describe(thing)}")


def as_tuple(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)


def spread(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The `*args` of a function that also takes them as one tuple or list."""
    return as_tuple(args[0]) if len(args) == 1 else args


def as_dtype(spec: object) -> DType:
    dtype = dtypes.lookup(spec)
    if dtype is None:
        raise CompileError(f"{describe(spec)} is not a dtype; choose one of {', '.join(dtypes.ALL)}")
    return dtype


def as_value(thing: object, what: str = "an operand") -> Value:
    """A symbolic value. A Python number becomes a bool, an int32 (wider if it must) or a float32."""
    scalar = operand(thing, what)
    return scalar if isinstance(scalar, Value) else cast(scalar, common_dtype((), (scalar,)))


def as_index(thing: object, what: str) -> Value:
    """An int32 or int64 value."""
    if type(thing) is int and dtypes.int32.min <= thing <= dtypes.int32.max:  # most of an unrolled loop's operands
        return Value(ir.Const(thing, dtypes.int32))
    value = as_value(thing, what)
    dtype = value.expr.dtype
    if dtype is dtypes.int32 or dtype is dtypes.int64:
        return value
    if dtype.is_float:
        raise CompileError(f"{what} must be an integer, not {describe(thing)}; divide with // or T.ceildiv, or cast it")
    return cast(value, dtypes.int32 if dtype.bits < 32 else dtypes.int64)


def static_int(thing: object, what: str, least: int | None = None) -> int:
    """An integer that is known while tracing."""
    number = ir.static(thing.expr) if isinstance(thing, Value) else thing
    if isinstance(number, bool) or not isinstance(number, (int, np.integer)):
        raise CompileError(f"{what} must be a constant integer, not {describe(thing)}")
    if least is not None and number < least:
        raise FailedCheck(f"{what} must be at least {least}, not {number}")
    return int(number)


# ---------------------------------------------------------------------------------- operations


@elementwise
def cast(thing: object, dtype: DType, what: str = "the value to convert") -> Value:
    scalar = operand(thing, what)
    if not isinstance(scalar, Value):
        return Value(ir.const(scalar, dtype))
    return scalar if scalar.expr.dtype is dtype else build(ir.cast(scalar.use(), dtype), scalar)


def split(operands: Sequence[Operand]) -> tuple[list[DType], list[Number]]:
    """The dtypes of the symbolic operands, and the plain numbers."""
    return (
        [each.expr.dtype for each in operands if isinstance(each, Value)],
        [each for each in operands if not isinstance(each, Value)],
    )


@elementwise
def apply(name: str, *things: object) -> Value:
    """An entry of the operator table, on operands promoted to one dtype."""
    operands = [operand(thing) for thing in things]
    dtype = operation_dtype(name, *split(operands))
    values = [cast(each, dtype) for each in operands]
    return build(ir.op(name, *[value.use() for value in values]), *values)


@elementwise
def power(base: object, exponent: object) -> Value:
    exponent = operand(exponent)
    if type(exponent) is int and exponent == 2:
        return apply("mul", base, base)
    if type(exponent) is int and exponent < 0 and not as_value(base).dtype.is_float:
        exponent = float(exponent)
    return apply("pow", base, exponent)


def truth(thing: object) -> Value | bool:
    """A condition: a Python bool if it is known while tracing."""
    if not isinstance(thing, Scalar):
        return bool(thing)
    value = thing.value()
    if value.dtype is not dtypes.bool_:
        value = apply("ne", value, 0)
    return bool(value.expr.value) if isinstance(value.expr, ir.Const) else value


def as_condition(thing: object, what: str = "a condition") -> Value:
    """A bool value: whether a scalar is not 0."""
    return as_value(truth(as_value(thing, what)))


def select(condition: Value, if_true: object, if_false: object) -> Value:
    """One of two scalars; the other is not evaluated."""
    arms = [operand(arm, "each side of a run-time choice") for arm in (if_true, if_false)]
    dtype = common_dtype(*split(arms))
    a, b = (cast(arm, dtype) for arm in arms)
    if b.expr == ir.FALSE:
        return apply("and", condition, a)
    if a.expr == ir.TRUE:
        return apply("or", condition, b)
    return build(ir.op("select", condition.use(), a.use(), b.use()), condition, a, b)
