"""The typed operator table, which serves the constant folder, the interpreter and the printer.

An operator's operands all have one dtype. Every operator is total: integers wrap, division by
zero gives 0 and long shifts run out, all as in NumPy. `cast`, `reinterpret` and `select` mix
dtypes; `select`, `and` and `or` evaluate no operand that they do not need.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pytile.core import dtypes, rounding
from pytile.core.conversions import convert
from pytile.core.dtypes import DType


@dataclass(frozen=True)
class Operator:
    """One operator. The C spellings are format strings over the operands.

    In them `{T}` is the operands' C type and `{f}` the suffix of its math functions. An empty
    spelling means that the operator does not take that kind of operand.
    """

    arity: int
    numpy: Callable[..., Any]
    c_float: str = ""
    c_int: str = ""
    c_bool: str = ""
    c_exact: str = ""  # for integers, where the operands' ranges show that C's own operator is right
    python: str = ""  # for Python ints, before wrapping
    compares: bool = False  # the result is bool

    def spelling(self, dtype: DType) -> str:
        return self.c_float if dtype.is_float else self.c_int if dtype.is_integer else self.c_bool

    def accepts(self, dtype: DType) -> bool:
        return bool(self.spelling(dtype))


def _helper(name: str, arity: int) -> str:
    return f"pt::{name}<{{T}}>({', '.join('{' + str(i) + '}' for i in range(arity))})"


def _ring(name: str, symbol: str, function: Callable[..., Any], c_bool: str = "") -> Operator:
    infix = f"{{0}} {symbol} {{1}}"
    return Operator(2, function, infix, _helper(name, 2), c_bool, infix, infix)


def _bitwise(symbol: str, function: Callable[..., Any]) -> Operator:
    infix = f"{{0}} {symbol} {{1}}"
    return Operator(2, function, "", infix, infix, python=infix)


def _comparison(symbol: str, function: Callable[..., Any]) -> Operator:
    infix = f"{{0}} {symbol} {{1}}"
    return Operator(2, function, infix, infix, infix, python=infix, compares=True)


def _extremum(name: str, function: Callable[..., Any]) -> Operator:
    plain = _helper(name[:3], 2)
    return Operator(2, function, _helper(name, 2), plain, plain, python=name[:3] + "({0}, {1})")


def _by_inverse(name: str, function: Callable[..., Any]) -> Operator:
    general = _helper(name, 4)
    return Operator(4, lambda a, b, *_: function(a, b), c_int=general, c_exact=general.replace("{T}", "{T}, true"))


def _libm(name: str, function: Callable[..., Any], arity: int = 1) -> Operator:
    return Operator(arity, function, name + ("{f}({0})" if arity == 1 else "{f}({0}, {1})"))


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: np.asarray(function(*(x.astype(np.float64) for x in xs))).astype(xs[0].dtype)[()]


def _chosen(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)[()]


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    reciprocal = np.where((base == 1) | (base == -1), np.power(base, exponent & 1), 0).astype(base.dtype)
    return _chosen(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


def _truncated(a: Any, b: Any) -> Any:
    return np.floor_divide(a, b) + ((np.mod(a, b) != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


def _left_over(a: Any, b: Any) -> Any:
    return _chosen(b == 0, b, a - _truncated(a, b) * b)


_TRUNCATED = "(-(-{0} // {1}) if ({0} < 0) != ({1} < 0) else {0} // {1}) if {1} else 0"
_LEFT_OVER = "(-(-{0} % abs({1})) if {0} < 0 else {0} % abs({1})) if {1} else 0"


def _popcount(x: Any) -> Any:
    octets = np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8)
    return np.unpackbits(octets, axis=1).sum(1).astype(x.dtype).reshape(np.shape(x))[()]


def _leading_zeros(x: Any) -> Any:
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | (x >> x.dtype.type(shift))
    return _popcount(~x)


def _high_product(a: Any, b: Any) -> Any:
    wide = object if a.dtype.itemsize == 8 else f"{a.dtype.kind}8"
    product = np.asarray(a).astype(wide) * np.asarray(b).astype(wide)
    return np.asarray(product >> 8 * a.dtype.itemsize, wide).astype(a.dtype)[()]


def _wide_product(a: Any, b: Any) -> Any:
    """On uint64: the product of their low halves."""
    return np.multiply(np.asarray(a).astype(np.uint32), np.asarray(b).astype(np.uint32), dtype=np.uint64)


def _with_nibble(byte: Any, which: Any, value: Any) -> Any:
    return byte & np.uint8(0xF0) >> 4 * which | value << 4 * which


_LIBM_UNARY = {
    **{name: getattr(np, name) for name in "exp exp2 expm1 log log2 log10 log1p sqrt floor ceil trunc rint".split()},
    **{name: getattr(np, name) for name in "sin cos tan sinh cosh tanh".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh".split()},
    "exp10": _in_float64(lambda x: 10.0**x),
    "rsqrt": _in_float64(lambda x: 1 / np.sqrt(x)),
    "erf": _in_float64(np.vectorize(math.erf, otypes=[np.float64])),
}

OPERATORS: dict[str, Operator] = {
    "add": _ring("add", "+", np.add, "{0} || {1}"),
    "sub": _ring("sub", "-", np.subtract),
    "mul": _ring("mul", "*", np.multiply, "{0} && {1}"),
    "div": Operator(2, np.true_divide, "{0} / {1}"),
    "floordiv": Operator(
        2, np.floor_divide, _helper("floordiv", 2), _helper("floordiv", 2), "", "{0} / {1}", "{0} // {1} if {1} else 0"
    ),
    "mod": Operator(2, np.mod, _helper("mod", 2), _helper("mod", 2), "", "{0} % {1}", "{0} % {1} if {1} else 0"),
    # The same on int32 and int64, given the high and the low word of the divisor's inverse.
    "floordiv_by": _by_inverse("floordiv_by", np.floor_divide),
    "mod_by": _by_inverse("mod_by", np.mod),
    # And on int64, with no branch.
    "long_floordiv": Operator(2, np.floor_divide, c_int=_helper("long_floordiv", 2)),
    "long_mod": Operator(2, np.mod, c_int=_helper("long_mod", 2)),
    "truncdiv": Operator(2, _truncated, c_int=_helper("truncdiv", 2), c_exact="{0} / {1}", python=_TRUNCATED),
    "truncmod": Operator(2, _left_over, c_int=_helper("truncmod", 2), c_exact="{0} % {1}", python=_LEFT_OVER),
    "pow": Operator(2, _power, "pow{f}({0}, {1})", _helper("power", 2)),
    "neg": Operator(1, np.negative, "-{0}", _helper("neg", 1), python="-{0}"),
    "abs": Operator(1, np.abs, "fabs{f}({0})", _helper("abs", 1), "{0}", python="abs({0})"),
    "min": _extremum("min", np.fmin),
    "max": _extremum("max", np.fmax),
    "min_nan": _extremum("min_nan", np.minimum),
    "max_nan": _extremum("max_nan", np.maximum),
    "min_first": _extremum("min_first", lambda a, b: _chosen(b < a, b, a)),
    "max_first": _extremum("max_first", lambda a, b: _chosen(b > a, b, a)),
    # These change no bits, and last until `widen`. They say that a value wraps from here on, or is exact.
    **dict.fromkeys(("typed", "untyped"), Operator(1, np.positive, c_int="{0}", python="{0}")),
    # So does this. It is a narrow result that has wrapped, and the exact one, which an index takes instead.
    "promoted": Operator(2, lambda wrapped, _: wrapped, c_int="{0}", python="{0}"),
    "bitand": _bitwise("&", np.bitwise_and),
    "bitor": _bitwise("|", np.bitwise_or),
    "bitxor": _bitwise("^", np.bitwise_xor),
    "invert": Operator(1, np.invert, c_int="~{0}", python="~{0}"),
    "shl": Operator(2, np.left_shift, c_int=_helper("shl", 2), c_exact="{0} << {1}"),
    "shr": Operator(2, np.right_shift, c_int=_helper("shr", 2), c_exact="{0} >> {1}"),
    "popcount": Operator(1, _popcount, c_int=_helper("popcount", 1)),
    "clz": Operator(1, _leading_zeros, c_int=_helper("clz", 1)),
    "mulhi": Operator(2, _high_product, c_int=_helper("mulhi", 2)),
    # On uint8: the low (0) or high (1) half of a byte, and the byte with that half replaced.
    "nibble": Operator(2, lambda byte, which: byte >> 4 * which & 15, c_int="pt::nibble({0}, {1})"),
    "with_nibble": Operator(3, _with_nibble, c_int="pt::with_nibble({0}, {1}, {2})"),
    "and_xor": Operator(3, lambda a, b, c: a & b ^ c, c_int="pt::and_xor({0}, {1}, {2})"),  # on uint32
    "lt": _comparison("<", np.less),
    "le": _comparison("<=", np.less_equal),
    "eq": _comparison("==", np.equal),
    "ne": _comparison("!=", np.not_equal),
    "and": Operator(2, np.logical_and, c_bool="{0} && {1}", python="{0} and {1}"),
    "or": Operator(2, np.logical_or, c_bool="{0} || {1}", python="{0} or {1}"),
    "not": Operator(1, np.logical_not, c_bool="!{0}", python="not {0}"),
    "isnan": Operator(1, np.isnan, _helper("is_nan", 1), compares=True),
    "isinf": Operator(1, np.isinf, _helper("is_inf", 1), compares=True),
    "fma": Operator(3, partial(rounding.operate, "fma", "rn"), "fma{f}({0}, {1}, {2})"),
    "atan2": _libm("atan2", np.arctan2, 2),
    "fmod": _libm("fmod", np.fmod, 2),
    "copysign": _libm("copysign", np.copysign, 2),
    **{name: _libm(name, function) for name, function in _LIBM_UNARY.items()},
}


def _instruction(name: str, arity: int, function: Callable[..., Any], on_words: bool = False) -> None:
    """Add a function of arithmetic.cuh: on float32 or float64, or else on uint32s that hold the bits of floats."""
    form = f"{PTX}{name}({', '.join('{' + str(i) + '}' for i in range(arity))})"
    OPERATORS[name] = Operator(arity, function, c_int=form) if on_words else Operator(arity, function, form)


def _narrowing(dtype: DType, mode: str, word: Any) -> Any:
    return rounding.narrowed(np.asarray(word).view(np.float32), dtype.numpy, mode).view(np.uint16)


def _paired(dtype: DType, function: Callable[..., Any], *words: Any) -> Any:
    def lane(shift: int) -> Any:
        operands = (np.asarray(word >> shift).astype(np.uint16).view(dtype.numpy).astype(np.float32) for word in words)
        return np.asarray(convert(function(*operands), dtype)).view(np.uint16).astype(np.uint32) << shift

    return lane(0) | lane(16)


PTX = "pt::ptx::"
for _name, _arity in rounding.ARITIES.items():
    for _mode in rounding.MODES:
        _instruction(f"{_name}_{_mode}", _arity, partial(rounding.operate, _name, _mode))
for _name in "exp exp10 log log2 log10 sin cos tan".split():
    _instruction(f"fast_{_name}", 1, _LIBM_UNARY[_name])
OPERATORS["mul_wide"] = Operator(2, _wide_product, c_int=f"({{T}}){PTX}mul_wide({{0}}, {{1}})")
_instruction("flushed_exp2", 1, lambda x: _chosen(x < -126, np.zeros_like(x), np.exp2(x)))
_instruction("squared_exp2", 1, lambda half: np.square(np.exp2(half)))
_instruction("fast_rcp", 1, np.reciprocal)
_instruction("rsqrt_rn", 1, _LIBM_UNARY["rsqrt"])
for _dtype, _modes in (dtypes.float16, rounding.MODES[1:]), (dtypes.bfloat16, ("rz",)):  # all that sm_80 has
    for _mode in _modes:
        _instruction(f"to_{_dtype}_{_mode}", 1, partial(_narrowing, _dtype, _mode), on_words=True)
    _instruction(f"fma_{_dtype}x2", 3, partial(_paired, _dtype, partial(rounding.to_odd, "fma")), on_words=True)
    _instruction(f"max_{_dtype}x2", 2, partial(_paired, _dtype, np.fmax), on_words=True)
    _instruction(f"min_{_dtype}x2", 2, partial(_paired, _dtype, np.fmin), on_words=True)


def _lowest(dtype: DType) -> float:
    return -math.inf if dtype.is_float else dtype.min


def _highest(dtype: DType) -> float:
    return math.inf if dtype.is_float else dtype.max


# The operators that reduce and scan, with their identities. Where NaN is skipped, NaN is the identity.
IDENTITIES: dict[str, Callable[[DType], int | float]] = {
    "add": lambda dtype: -0.0 if dtype.is_float else 0,
    "mul": lambda dtype: 1,
    "bitand": lambda dtype: dtype.wrap(-1),
    "bitor": lambda dtype: 0,
    "bitxor": lambda dtype: 0,
    "max": lambda dtype: math.nan if dtype.is_float else dtype.min,
    "min": lambda dtype: math.nan if dtype.is_float else dtype.max,
    "max_nan": _lowest,
    "min_nan": _highest,
}


def evaluate(name: str, operands: Sequence[Any], result: DType) -> Any:
    """Apply an operator to NumPy arrays or scalars, giving a value of dtype `result`."""
    if name == "cast":
        return convert(operands[0], result)
    if name == "reinterpret":
        return np.asarray(operands[0]).view(result.numpy)[()]
    if name == "select":
        return _chosen(*operands)
    source = operands[0].dtype
    if source.itemsize < 4 and source.kind not in "biu":
        operands = [convert(operand, dtypes.float32) for operand in operands]
    with np.errstate(all="ignore"):
        return convert(OPERATORS[name].numpy(*operands), result)
