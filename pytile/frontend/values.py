"""Symbolic scalars: Python objects that stand for IR expressions, and their conversions. `arithmetic` combines them.

A value that reads memory stays an expression, so that `y[i] = a[i] + b[i]` is one statement. It
remembers where Python evaluated it; if it is used after memory may have changed, a `Let` goes there.

A Python number has no dtype until it meets one. A value that is made from such numbers keeps that freedom in `weak`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import CompileError, FailedCheck
from pytile.frontend import tracked
from pytile.frontend.blocks import Block
from pytile.frontend.builder import Mark, active, current
from pytile.frontend.elementwise import elementwise
from pytile.frontend.keys import key_of
from pytile.frontend.limits import MAX_EXPR_DEPTH, MAX_EXPR_NODES
from pytile.frontend.promotion import Number, common_dtype
from pytile.irtools import visit
from pytile.irtools.arith import is_index


def _binary(name: str) -> tuple[Callable[[Any, Any], Value], Callable[[Any, Any], Value]]:
    return (lambda a, b: Scalar.apply(name, a, b)), (lambda a, b: Scalar.apply(name, b, a))


class Scalar:
    """A number that the running program holds."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy numbers then defer to the reflected operators

    # `arithmetic` installs its functions here, so that this module need not know the rules of operations.
    apply: ClassVar[Callable[..., Value]]
    power: ClassVar[Callable[[object, object], Value]]

    def value(self) -> Value:
        """What it holds at this point of the program."""
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        return self.value().expr.dtype

    def astype(self, dtype: object) -> Any:
        """The value converted to `dtype`."""
        return DType.cast(self, any_dtype(dtype))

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
        return Scalar.apply("eq", self, other) if is_scalar(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return Scalar.apply("ne", self, other) if is_scalar(other) else NotImplemented

    def __pow__(self, other: object, modulus: None = None) -> Value:
        if modulus is not None:
            raise CompileError("`pow` takes no modulus for a run-time value; multiply in a loop, with `%` at each step")
        return Scalar.power(self, other)

    def __rpow__(self, other: object) -> Value:
        return Scalar.power(other, self)

    def __divmod__(self, other: object) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple[Value, Value]:
        return other // self, other % self

    def __neg__(self) -> Value:
        return Scalar.apply("neg", self)

    def __pos__(self) -> Value:
        return self.value()

    def __abs__(self) -> Value:
        return Scalar.apply("abs", self)

    def __invert__(self) -> Value:
        return Scalar.apply("not" if self.dtype is dtypes.bool_ else "invert", self)

    def __round__(self, digits: None = None) -> Value:
        if digits is not None:
            raise CompileError("`round` takes no digits for a run-time value; write `T.round(x * 100) / 100`")
        return _whole("rint", self)

    def __floor__(self) -> Value:
        return _whole("floor", self)

    def __ceil__(self) -> Value:
        return _whole("ceil", self)

    def __trunc__(self) -> Value:
        return to_int(self)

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
        return key_of(value.expr, is_size=value.scope is None)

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


class Choice(NamedTuple):
    """One of these Python ints, which is promoted as they would be."""

    numbers: tuple[int, ...]


class Real(NamedTuple):
    """A Python float. It is a float32, but `double` gives it as a float64 wherever that would show."""

    double: Callable[[], Value]


class Power(NamedTuple):
    """An integer that a negative exponent makes a fraction, as in Python. `real` is the number in either case."""

    is_fraction: Value
    real: Value


class Spelt(NamedTuple):
    """A constant that was cast, and so is no Python int."""


class Narrow(NamedTuple):
    """An unsigned or short integer that may have wrapped. `exact` is what it is as an index, unless a cast says not."""

    exact: Value | None


class Unwrapped(NamedTuple):
    """A short integer under C's promotion. It is the int32 `wide` until it is named, or converted to its own dtype."""

    wide: Value


Weak = Choice | Real | Power | Spelt | Narrow | Unwrapped | None


class Value(Scalar):
    """An immutable scalar.

    `scope` is the innermost block that defines something in `expr`; constants and T.dynamic sizes
    have none. `mark` is set while `expr` reads memory, and is where it has the right value.
    """

    __slots__ = ("depth", "expr", "mark", "nodes", "scope", "weak")

    def __init__(self, expr: ir.Expr, scope: Block | None = None) -> None:
        self.expr, self.scope = expr, scope
        self.mark: Mark | None = None
        self.weak: Weak = None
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
        if builder := active.builder:
            builder.operate()
        for operand in operands:
            self.scope = inner(self.scope, operand.scope)
            self.nodes += operand.nodes
            if operand.depth >= self.depth:
                self.depth = operand.depth + 1
            reads = reads or operand.mark is not None
        if reads:
            self.mark = current().mark()
        if (self.depth > MAX_EXPR_DEPTH or self.nodes > MAX_EXPR_NODES) and builder:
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


def weakly(value: Value, weak: Weak) -> Value:
    """The same expression, with another standing among Python's numbers."""
    copy = Value(value.expr, value.scope)
    copy.mark, copy.nodes, copy.depth, copy.weak = value.mark, value.nodes, value.depth, weak
    return copy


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
        weak = None if type(value.weak) is Unwrapped else value.weak
        return weakly(Value(builder.let(name, expr, value.mark is None), builder.block), weak)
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
        return thing if tracked.is_tracked(thing) else int(thing)  # type: ignore[return-value]
    if isinstance(thing, (float, np.floating)):
        return float(thing)
    raise CompileError(f"{what} must be a scalar, not {describe(thing)}")


def as_tuple(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)


def spread(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The `*args` of a function that also takes them as one tuple or list."""
    return as_tuple(args[0]) if len(args) == 1 else args


def any_dtype(spec: object) -> DType:
    """A scalar or a vector dtype."""
    dtype = dtypes.lookup(spec)
    if dtype is None:
        names = ", ".join(dtypes.ALL + dtypes.STORAGE_ONLY)
        raise CompileError(f"{describe(spec)} is not a dtype; choose one of {names}, or a vector such as float16x2")
    return dtype.carries.with_lanes(2) if dtype.carries else dtype


def as_dtype(spec: object) -> DType:
    """A scalar dtype."""
    dtype = any_dtype(spec)
    if dtype.lanes > 1:
        raise CompileError(f"this takes a scalar dtype, not the vector {dtype}; work on its lanes, as {dtype.element}")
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
    exact = value.weak.exact if type(value.weak) is Narrow else None
    return cast(value, dtypes.int32 if dtype.bits < 32 else dtypes.int64) if exact is None else exact


def static_int(thing: object, what: str, least: int | None = None) -> int:
    """An integer that is known while tracing."""
    number = ir.static(thing.expr) if isinstance(thing, Value) else thing
    if isinstance(number, bool) or not isinstance(number, (int, np.integer)):
        raise CompileError(f"{what} must be a constant integer, not {describe(thing)}")
    tracked.needed(f"takes it as {what}", number)
    if least is not None and number < least:
        raise FailedCheck(f"{what} must be at least {least}, not {number}")
    return int(number)


# --------------------------------------------------------------------------------- conversions


@elementwise
def cast(thing: object, dtype: DType, what: str = "the value to convert") -> Value:
    """A conversion, such as a store makes."""
    scalar = operand(thing, what)
    if not isinstance(scalar, Value):
        if type(scalar) is tracked.Size and not is_index(dtype):
            tracked.needed(f"converts it to {dtype}", scalar)
        return Value(ir.const(scalar, dtype))
    if (weak := scalar.weak) is not None:
        scalar = weakly(scalar, None)
        if isinstance(weak, Real) and (dtype is dtypes.float64 or not dtype.is_float):
            scalar = weak.double()
        elif isinstance(weak, Power) and dtype.is_integer:
            parts = weak.is_fraction, cast(weak.real, dtype), cast(scalar, dtype)
            return build(ir.op("select", *(part.use() for part in parts)), *parts)
        elif isinstance(weak, Power):
            return cast(weak.real, dtype)
        elif isinstance(weak, Unwrapped) and dtype is not scalar.dtype:
            scalar = weak.wide
        elif isinstance(weak, Spelt) and dtype is scalar.dtype:
            scalar.weak = weak
    return scalar if scalar.expr.dtype is dtype else build(ir.cast(scalar.use(), dtype), scalar)


@elementwise
def convert(thing: object, dtype: DType) -> Value:
    """A cast that the program spells out. An integer wraps at that width from here on, even if it was an index."""
    scalar = operand(thing, "the value to convert")
    value = cast(scalar, dtype)
    if not dtype.is_integer:
        return value
    if type(value.expr) is ir.Const:
        return weakly(value, Spelt() if is_index(dtype) else Narrow(None))
    assert isinstance(scalar, Value)
    if (isinstance(scalar.expr, ir.Load) and not scalar.expr.buffer.carries) or not is_index(scalar.dtype):
        return value  # it is data
    return build(ir.op("typed", value.use()), value) if is_index(dtype) else weakly(value, Narrow(None))


def to_int(scalar: Scalar) -> Value:
    """`int(x)`: an exact integer, which no longer wraps at the width of `x`."""
    value = scalar.value()
    source = value.dtype
    if source is dtypes.uint64:
        return value
    is_short = source is dtypes.int32 or (source.bits < 32 and not source.is_float)
    value = cast(value, dtypes.int32 if is_short else dtypes.int64)
    return build(ir.op("untyped", value.use()), value)


def _whole(rounding: str, scalar: Scalar) -> Value:
    value = scalar.value()
    return to_int(Scalar.apply(rounding, value) if value.dtype.is_float or isinstance(value.weak, Power) else value)
