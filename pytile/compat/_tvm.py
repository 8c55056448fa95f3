"""The few names of TVM's that kernels use for scalars."""

from __future__ import annotations

import functools
from typing import Any

import pytile.language as T
from pytile import ir
from pytile.compat._facades import Facade
from pytile.core.dtypes import DType
from pytile.frontend.arithmetic import apply, as_condition
from pytile.frontend.values import Value, as_value


class DataType(metaclass=Facade):
    make = staticmethod(T.dtype)
    holds = staticmethod(lambda thing: isinstance(thing, DType))


class Var(metaclass=Facade):
    """Calling it gives a dynamic size; its instances are the run-time values that are just a name."""

    holds = staticmethod(lambda thing: isinstance(thing, Value) and isinstance(thing.expr, ir.Var))

    @staticmethod
    def make(name: str, dtype: object = T.int32) -> Any:
        size = T.dynamic(name, dtype)
        return Value(size.expr) if isinstance(size, Value) else size  # a copy, which `T.let` may change


def _is_constant(thing: object) -> bool:
    return isinstance(thing, Value) and isinstance(thing.expr, ir.Const)


class IntImm(metaclass=Facade):
    make = staticmethod(lambda dtype, value, span=None: T.cast(value, dtype))
    holds = staticmethod(lambda thing: _is_constant(thing) and not thing.dtype.is_float)


class FloatImm(IntImm):
    holds = staticmethod(lambda thing: _is_constant(thing) and thing.dtype.is_float)


def const(value: object, dtype: object = None) -> Any:
    return as_value(value) if dtype is None else T.cast(value, dtype)


def convert(value: object) -> Any:
    return [convert(each) for each in value] if isinstance(value, (list, tuple)) else as_value(value)


def all(*conditions: object) -> Any:
    return functools.reduce(functools.partial(apply, "and"), map(as_condition, conditions))


def any(*conditions: object) -> Any:
    return functools.reduce(functools.partial(apply, "or"), map(as_condition, conditions))
