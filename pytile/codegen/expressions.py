"""Print expressions, from the operator table, with only the parentheses that a reader wants."""

from __future__ import annotations

import math
import re
from typing import TypeGuard

import numpy as np

from pytile import ir
from pytile.codegen.names import Names
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.core.operators import OPERATORS
from pytile.ir import Expr

_ATOM, _PREFIX, _CHOICE = 0, 1, 9  # how loosely a form binds; the infix operators lie between
_INFIX = {"*": 2, "/": 2, "%": 2, "+": 3, "-": 3, "<": 5, "<=": 5, "==": 5, "!=": 5, "&&": 7, "||": 8}
_BITWISE = 6  # these and their operands always get parentheses, since few readers know their ranks
_INFIX_FORM = re.compile(r"\{0\} (\S+) \{1\}$")
_ON_16_BITS = frozenset("add sub mul neg abs min max min_nan max_nan".split())  # these need no float
_SUFFIXES = {dtypes.int32: "", dtypes.int64: "ll", dtypes.uint32: "u", dtypes.uint64: "ull"}


def expression(expr: Expr, names: Names) -> str:
    return _print(expr, names)[0]


def _operand(expr: Expr, names: Names, loosest: int) -> str:
    text, binding = _print(expr, names)
    return text if binding <= loosest else f"({text})"


def _print(expr: Expr, names: Names) -> tuple[str, int]:
    match expr:
        case ir.Var() | ir.TensorMap():
            return names[expr], _ATOM
        case ir.Const():
            text = literal(expr.value, expr.dtype)
            return text, _PREFIX if text[0] in "-(" else _ATOM
        case ir.Load() | ir.Address() if expr.buffer.is_indirect:
            address, offset = expr.indices
            start = f"pt::at<{expr.dtype.c_name}, {expr.buffer.alignment}>({expression(address, names)})"
            if isinstance(expr, ir.Load):
                return f"{start}[{expression(offset, names)}]", _ATOM
            return f"{start} + {_operand(offset, names, _INFIX['*'])}", _INFIX["+"]
        case ir.Load():
            return names[expr.buffer] + "".join(f"[{expression(index, names)}]" for index in expr.indices), _ATOM
        case ir.Address():
            (offset,) = expr.indices
            steps = offset.args if isinstance(offset, ir.Op) and offset.name == "add" and offset.exact else (offset,)
            return " + ".join([names[expr.buffer], *(_operand(s, names, _INFIX["*"]) for s in steps)]), _INFIX["+"]
        case ir.Combiner():
            a, b, inner, c_type = ir.Var("a", expr.dtype), ir.Var("b", expr.dtype), Names(), expr.dtype.c_name
            head = f"[]({c_type} {inner.declare(a)}, {c_type} {inner.declare(b)}) -> {c_type}"
            return f"{head} {{ return {expression(ir.op(expr.name, a, b), inner)}; }}", _ATOM
    assert isinstance(expr, ir.Op)
    source, c_type = expr.args[0].dtype, expr.dtype.c_name
    if expr.name == "select":
        test, then, otherwise = (_operand(arg, names, _CHOICE - 1) for arg in expr.args)
        return f"{test} ? {then} : {otherwise}", _CHOICE
    if expr.name == "cast" and expr.dtype.is_packed and expr.dtype.is_integer:
        return f"pt::cast4<{c_type}, {source.c_name}>({expression(expr.args[0], names)})", _ATOM
    if expr.name == "cast" and expr.dtype is dtypes.float32 and _changes_only_a_sign(signed := expr.args[0]):
        return _print(ir.op(signed.name, ir.cast(signed.args[0], expr.dtype)), names)  # which costs a float nothing
    is_plain_cast = not source.is_float or expr.dtype.numpy == np.float32
    if expr.name == "cast" and is_plain_cast and not expr.dtype.is_narrow_float:
        return f"({c_type}){_operand(expr.args[0], names, _PREFIX)}", _PREFIX
    if expr.name == "cast" and expr.dtype.is_narrow_float and source is dtypes.float32:
        return f"{c_type}({expression(expr.args[0], names)})", _ATOM
    if expr.name in ("cast", "reinterpret"):
        function = "cast" if expr.name == "cast" else "bit_cast"
        return f"pt::{function}<{c_type}, {source.c_name}>({expression(expr.args[0], names)})", _ATOM
    if expr.name in _ON_16_BITS and expr.dtype in (dtypes.float16, dtypes.bfloat16):
        return f"pt::{expr.name}16<{c_type}>({', '.join(expression(arg, names) for arg in expr.args)})", _ATOM
    text, binding = _operator(expr, names)
    if expr.dtype.is_narrow_float:
        return f"{c_type}({text})", _ATOM
    is_logical = OPERATORS[expr.name].compares or expr.name in ("and", "or", "not")
    if expr.dtype.bits < 32 and binding != _ATOM and not is_logical:
        return f"({c_type})({text})", _PREFIX  # C has widened the operands to int
    return text, binding


def _changes_only_a_sign(expr: Expr) -> TypeGuard[ir.Op]:
    return isinstance(expr, ir.Op) and expr.name in ("abs", "neg") and expr.dtype in (dtypes.float16, dtypes.bfloat16)


def _operator(expr: ir.Op, names: Names) -> tuple[str, int]:
    operator, dtype = OPERATORS[expr.name], expr.args[0].dtype
    form = operator.c_exact if expr.exact else operator.spelling(dtype)
    if infix := _INFIX_FORM.match(form):
        binding = _INFIX.get(infix[1], _BITWISE)
        loosest = {_BITWISE: (_PREFIX, _PREFIX), _INFIX["<"]: (4, 4), _INFIX["||"]: (5, 5), _INFIX["&&"]: (7, 5)}
        limits = loosest.get(binding, (binding, binding - 1))
    elif form[0] in "-~!" or form == "{0}":
        binding, limits = _PREFIX, (_ATOM, _ATOM)
    else:
        binding, limits = _ATOM, (_CHOICE, _CHOICE)
    operands = [_operand(arg, names, limits[min(n, 1)]) for n, arg in enumerate(expr.args)]
    c_type = "float" if dtype.is_narrow_float else dtype.c_name
    return form.format(*operands, T=c_type, f="" if dtype is dtypes.float64 else "f"), binding


def literal(value: int | float, dtype: DType) -> str:
    if dtype is dtypes.bool_:
        return "true" if value else "false"
    if dtype.is_integer:
        if dtype not in _SUFFIXES:
            return f"({dtype.c_name}){value}"
        return f"({value + 1}{_SUFFIXES[dtype]} - 1)" if value == dtype.min < 0 else f"{value}{_SUFFIXES[dtype]}"
    if dtype.is_narrow_float:
        return f"{dtype.c_name}({literal(value, dtypes.float32)})"
    if not math.isfinite(value):
        sign = "-" if math.copysign(1, value) < 0 else ""
        return f"{sign}pt::{'nan' if math.isnan(value) else 'infinity'}<{dtype.c_name}>()"
    return repr(float(value)) if dtype is dtypes.float64 else f"{np.float32(value)}f"


def string(text: str) -> str:
    """A C string literal. Anything that is not plainly text is escaped, so it can never be code."""
    data = text.encode("utf-8", "backslashreplace").replace(b"\0", b"\\0")
    escapes = {ord("\n"): "\\n", ord('"'): '\\"', ord("\\"): "\\\\"}
    inside = "".join(escapes.get(b) or (chr(b) if 32 <= b < 127 and b != ord("?") else f"\\{b:03o}") for b in data)
    return f'"{inside}"'
