"""Operations on symbolic scalars: the dtype of each, and what stays a Python number through it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import is_

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.core.operators import OPERATORS
from pytile.frontend.builder import active
from pytile.frontend.elementwise import elementwise
from pytile.frontend.promotion import BY_VALUE, Number, common_dtype, operation_dtype
from pytile.frontend.values import (
    Choice,
    Narrow,
    Operand,
    Power,
    Real,
    Scalar,
    Spelt,
    Unwrapped,
    Value,
    as_index,
    as_value,
    build,
    cast,
    convert,
    operand,
    weakly,
)
from pytile.irtools.arith import is_index

# A last bit can move the results of these far.
_STEPPED = frozenset({"floor", "ceil", "trunc", "rint", "floordiv", "mod", "fmod"})
_OVERFLOWING = frozenset({"add", "sub", "mul", "neg", "shl"})
_EXACT_IN_AN_INDEX = _OVERFLOWING | {"floordiv", "truncdiv", "bitor", "min", "max", "min_first", "max_first", "select"}
_BITWISE = frozenset({"bitand", "bitor", "bitxor", "shl", "shr", "invert"})
_PROMOTED_BY_C = (_EXACT_IN_AN_INDEX - {"select"}) | _BITWISE | BY_VALUE | {"mod", "truncmod", "abs"}


def _split(operands: Sequence[Operand]) -> tuple[list[DType], list[Number]]:
    """The dtypes of the typed operands, and the Python numbers that the others may be."""
    typed: list[DType] = []
    numbers: list[Number] = []
    for each in operands:
        if not isinstance(each, Value):
            numbers += (each,)
        elif type(each.weak) is Choice:
            numbers += each.weak.numbers
        else:
            typed += (each.expr.dtype,)
    return typed, numbers


def _is_real(operands: Sequence[Operand]) -> bool:
    """Whether no float among them has a dtype."""
    for each in operands:
        if isinstance(each, Value) and each.expr.dtype.is_float and type(each.weak) is not Real:
            return False
    return True


def _powers(operands: Sequence[Operand]) -> list[Power | None]:
    return [each.weak if isinstance(each, Value) and isinstance(each.weak, Power) else None for each in operands]


def _as_reals(operands: Sequence[Operand]) -> list[Operand]:
    return [weak.real if weak else each for each, weak in zip(operands, _powers(operands), strict=True)]


def _as_integers(operands: Sequence[Operand]) -> list[Operand]:
    pairs = zip(operands, _powers(operands), strict=True)
    return [weakly(each, None) if weak and isinstance(each, Value) else each for each, weak in pairs]


@elementwise
def apply(name: str, *things: object) -> Value:
    """An entry of the operator table, on operands promoted to one dtype."""
    operands = [operand(thing) for thing in things]
    for each in operands:
        if type(each) is Value and type(each.weak) is Power:
            return _apply_to_powers(name, operands)
    typed, numbers = _split(operands)
    if name in BY_VALUE and dtypes.uint64 in typed and (ordered := _compare_signs(name, operands)) is not None:
        return ordered
    dtype = operation_dtype(name, typed, numbers)
    if dtype.kind == "uint" and name[:3] in ("min", "max") and any(each.kind == "int" for each in typed):
        return _extremum_of_signs(name[:3], dtype, operands)
    if dtype is dtypes.int64 and max(numbers, default=0) > dtype.max:  # it wraps, so the result is no Python int
        operands = [each if isinstance(each, Value) else convert(each, dtype) for each in operands]
    if dtype.is_integer and dtype.bits < 32 and name in _PROMOTED_BY_C and _follows_c():
        return _as_in_c(dtype, name, operands, has_numbers=bool(numbers))
    if dtype.is_integer and not is_index(dtype):
        indices = (as_index(each, "an operand") if isinstance(each, Value) else each for each in operands)
        return _with_exact(_apply_in(dtype, name, operands), name, operands, lambda: apply(name, *indices))
    is_short = len(operands) == 1 and bool(typed) and typed[0].bits < 32  # NumPy's math on these is no finer either
    if dtype is not dtypes.float32 or is_short or not _is_real(operands):
        return _apply_in(dtype, name, operands)
    double = _apply_in(dtypes.float64, name, operands)
    if double.dtype is dtypes.bool_:
        return double
    return weakly(cast(double, dtype) if name in _STEPPED else _apply_in(dtype, name, operands), Real(lambda: double))


def _follows_c() -> bool:
    builder = active.builder
    return builder is not None and builder.launch is not None and builder.launch.promotes_as_c


def _as_in_c(dtype: DType, name: str, operands: Sequence[Operand], has_numbers: bool) -> Value:
    """An operation on 8- or 16-bit integers, done in int32. Arithmetic with a Python int also has that dtype."""
    stays_short = name in _BITWISE or not has_numbers
    if stays_short:
        operands = [each if isinstance(each, Value) and each.dtype is dtype else cast(each, dtype) for each in operands]
    wide = _apply_in(dtypes.int32, name, operands)
    return weakly(cast(wide, dtype), Unwrapped(wide)) if stays_short and wide.dtype is dtypes.int32 else wide


def _exact(each: Operand) -> Operand:
    """What an operand is as an index."""
    if isinstance(each, Value) and type(each.weak) is Narrow and each.weak.exact is not None:
        return each.weak.exact
    return each


def _with_exact(value: Value, name: str, operands: Sequence[Operand], wider: Callable[[], Value]) -> Value:
    """The unsigned or short result of an operation, which knows the `wider` one wherever the two may differ."""
    marks = [each.weak for each in operands if isinstance(each, Value) and type(each.weak) is Narrow]
    if name not in _EXACT_IN_AN_INDEX or not (marks or (name in _OVERFLOWING and value.dtype.bits < 64)):
        return value
    return weakly(value, Narrow(None if any(mark.exact is None for mark in marks) else wider()))


def _promoted(wrapped: Value, exact: Value) -> Value:
    """An int32 or int64 that comes of narrow arithmetic. `widen` chooses between its two values at each use."""
    return build(ir.op("promoted", wrapped.use(), exact.use()), wrapped, exact)


def _operand_in(dtype: DType, each: Operand) -> Value:
    if type(each) is Value and each.expr.dtype is dtype and each.weak is None:
        return each
    if is_index(dtype) and (exact := _exact(each)) is not each:
        return _promoted(cast(each, dtype), cast(exact, dtype))
    return cast(each, dtype)


def _apply_in(dtype: DType, name: str, operands: Sequence[Operand]) -> Value:
    values = [_operand_in(dtype, each) for each in operands]
    exprs = [value.use() for value in values]
    if name[:3] in ("min", "max") and not dtype.is_float:
        name = name[:3]  # the kinds differ only in NaN and the sign of zero
    if dtype is dtypes.float8_e5m2 and name == "neg":  # rounding the result would saturate an infinity
        flipped = ir.op("bitxor", ir.op("reinterpret", *exprs, dtype=dtypes.uint8), ir.const(0x80, dtypes.uint8))
        return build(ir.op("reinterpret", flipped, dtype=dtype), *values)
    if dtype.is_integer and Spelt in [type(each.weak) for each in operands if type(each) is Value] and is_index(dtype):
        if all(type(expr) is ir.Const for expr in exprs):
            return weakly(Value(ir.op(name, *exprs)), Spelt())
        exprs = [ir.Op("typed", (expr,), dtype) if type(expr) is ir.Const else expr for expr in exprs]
    return build(ir.op(name, *exprs), *values)


def _apply_to_powers(name: str, operands: Sequence[Operand]) -> Value:
    if not OPERATORS[name].c_float:
        return apply(name, *_as_integers(operands))  # Python would refuse a fraction
    real = apply(name, *_as_reals(operands))
    if not OPERATORS[name].c_int or any(as_value(each).dtype.is_float for each in operands):
        return real
    whole = apply(name, *_as_integers(operands))
    is_fraction = reduce(partial(apply, "or"), [weak.is_fraction for weak in _powers(operands) if weak])
    either = select(is_fraction, real, whole)
    return either if whole.dtype is dtypes.bool_ else weakly(whole, Power(is_fraction, either))


def _compare_signs(name: str, operands: Sequence[Operand]) -> Value | None:
    """A comparison of a uint64 with an integer that may be negative, which no one type can make."""
    for at, each in enumerate(operands):
        if each.dtype.kind == "int" if isinstance(each, Value) else type(each) is int and each < 0:
            if_negative = name == "ne" or (name != "eq" and at == 0)
            if not isinstance(each, Value):
                return as_value(if_negative)
            return select(apply("lt", each, 0), if_negative, _apply_in(dtypes.uint64, name, operands))
    return None


def _extremum_of_signs(name: str, unsigned: DType, operands: Sequence[Operand]) -> Value:
    """The lesser or the greater of an unsigned value and one that may be negative."""
    if unsigned is not dtypes.uint64:
        return _apply_in(dtypes.int64 if unsigned.bits == 32 else dtypes.int32, name, operands)
    a, b = sorted(map(as_value, operands), key=lambda value: value.dtype is unsigned)
    if name == "max":  # no type holds both, but the result is like one of them
        return _apply_in(unsigned, name, [apply("max", a, 0), b])
    return _apply_in(dtypes.int64, name, [a, apply("min", b, dtypes.int64.max)])


@elementwise
def power(base: object, exponent: object) -> Value:
    """`base ** exponent`. Of integers it is an integer, unless the exponent is negative."""
    base, exponent = operand(base), operand(exponent)
    if type(exponent) is int and exponent == 2:
        return apply("mul", base, base)
    if as_value(base).dtype.is_float or as_value(exponent).dtype.is_float:
        return apply("pow", base, exponent)
    is_fraction = exponent.dtype.kind == "int" and truth(exponent < 0) if isinstance(exponent, Value) else exponent < 0
    if is_fraction is False:
        return apply("pow", base, exponent)
    if type(base) is int and base > 0 and base.bit_count() == 1:  # a GPU's `pow` need not be exact
        real = apply("exp2", apply("mul", exponent, float(base.bit_length() - 1)))
    else:
        real = apply("pow", base * 1.0, exponent)
    if not isinstance(is_fraction, Value) or any(_powers([exponent])):
        return real
    whole = apply("pow", base, exponent)
    if isinstance(whole.weak, Power):
        is_fraction = apply("or", is_fraction, whole.weak.is_fraction)
    return weakly(whole, Power(is_fraction, select(is_fraction, real, weakly(whole, None))))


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


def one_of(pick: Callable[[DType, Sequence[Operand]], Value], arms: Sequence[Operand], lazy: bool = False) -> Value:
    """What a run-time choice among scalars gives. `pick` makes that choice in a dtype; if `lazy`, also later."""
    if any(powers := _powers(arms)):
        real = one_of(pick, _as_reals(arms), lazy)
        if any(as_value(arm).dtype.is_float for arm in arms):
            return real
        is_fraction = pick(dtypes.bool_, [weak.is_fraction if weak else False for weak in powers])
        return weakly(one_of(pick, _as_integers(arms), lazy), Power(is_fraction, real))
    typed, numbers = _split(arms)
    dtype = common_dtype(typed, numbers)
    value = pick(dtype, arms)
    if value.dtype is dtypes.float32 and _is_real(arms):
        double = cache(partial(pick, dtypes.float64, arms))
        if not lazy:
            double()
        return weakly(value, Real(double))
    if not typed and value.dtype.is_integer:
        return weakly(value, Choice(tuple(dict.fromkeys(map(int, numbers)))))
    exact = [_exact(arm) for arm in arms]
    if is_index(dtype):
        return value if all(map(is_, arms, exact)) else _promoted(value, pick(dtype, exact))
    wider = dtypes.int32 if dtype.bits < 32 else dtypes.int64
    return _with_exact(value, "select", arms, partial(pick, wider, exact)) if dtype.is_integer else value


def select(condition: Value, if_true: object, if_false: object) -> Value:
    """One of two scalars; the other is not evaluated."""

    def pick(dtype: DType, arms: Sequence[Operand]) -> Value:
        a, b = (cast(arm, dtype) for arm in arms)
        if b.expr == ir.FALSE:
            return apply("and", condition, a)
        if a.expr == ir.TRUE:
            return apply("or", condition, b)
        return build(ir.op("select", condition.use(), a.use(), b.use()), condition, a, b)

    return one_of(pick, [operand(arm, "each side of a run-time choice") for arm in (if_true, if_false)])


Scalar.apply, Scalar.power = apply, power
