"""Run a function on symbolic arrays, and keep the graph of what it does to them."""

from __future__ import annotations

import linecache
import operator
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from pytile import ir
from pytile.dtypes import DType
from pytile.errors import CompileError, Error, Loc
from pytile.frontend.elementwise import WholeArray
from pytile.frontend.trace import Returns
from pytile.frontend.values import Value, as_dtype, as_value, cast, describe
from pytile.runtime import arrays

_FUSIBLE = "pytile.fuse takes operators, the scalar functions of pytile.language, astype, transpose, permute and .T"


def _binary(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., FusedArray], Callable[..., FusedArray]]:
    return (lambda a, b: a.lift(function, a, b)), (lambda a, b: a.lift(function, b, a))


def _unary(function: Callable[[Any], Any]) -> Callable[..., FusedArray]:
    return lambda a: a.lift(function, a)


def _refused(what: str, advice: str = _FUSIBLE) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise CompileError(f"{what} cannot be fused; {advice}")

    return refuse


class FusedArray(WholeArray):
    """What the function under `pytile.fuse` has in place of an array."""

    __array_ufunc__ = None  # NumPy numbers then defer to the reflected operators

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)

    def __repr__(self) -> str:
        return f"<fused array {self.shape} {self.dtype}>"

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError("an array with no axes has no length")
        return self.shape[0]

    def lift(self, function: Callable[..., Any], *args: Any, **options: Any) -> FusedArray:
        given = (*args, *options.values())
        if any(map(arrays.library_of, given)):
            raise CompileError("an array from outside the function cannot be fused; pass it as an argument")

        def of_elements(*elements: Value) -> Value:
            supply = iter(elements)
            filled = [next(supply) if isinstance(each, FusedArray) else each for each in given]
            return as_value(function(*filled[: len(args)], **dict(zip(options, filled[len(args) :], strict=True))))

        return Pointwise(of_elements, [each for each in given if isinstance(each, FusedArray)])

    def astype(self, dtype: object) -> FusedArray:
        """The elements converted to `dtype`."""
        return self.lift(cast, self, as_dtype(dtype))

    def permute(self, *order: Any) -> FusedArray:
        """The array whose axis `i` is this one's axis `order[i]`."""
        listed = order[0] if len(order) == 1 and isinstance(order[0], (tuple, list)) else order
        axes = [self._axis(axis) for axis in listed]
        if sorted(axes) != list(range(self.ndim)):
            raise CompileError(f"permute takes each of the array's {self.ndim} axes once, not {tuple(listed)}")
        return Permuted(self, axes)

    def transpose(self, *pair: Any) -> FusedArray:
        """The array with two axes swapped, as in torch."""
        if len(pair) != 2:
            raise CompileError("transpose swaps two axes, as in x.transpose(0, 1); use permute for any other order")
        a, b = map(self._axis, pair)
        return Permuted(self, [{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> FusedArray:
        """The array with its axes reversed."""
        return Permuted(self, range(self.ndim)[::-1])

    def _axis(self, axis: Any) -> int:
        if not isinstance(axis, (int, np.integer)) or not -self.ndim <= axis < self.ndim:
            raise CompileError(f"an array of shape {self.shape} has no axis {describe(axis)}")
        return int(axis) % self.ndim

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __lt__, __gt__ = _binary(operator.lt)
    __le__, __ge__ = _binary(operator.le)
    __eq__: Callable[..., Any] = _binary(operator.eq)[0]
    __ne__: Callable[..., Any] = _binary(operator.ne)[0]
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)

    __bool__ = _refused("the truth of an array", "choose with T.if_then_else, T.max or T.min, and combine with & and |")
    __getitem__ = __setitem__ = _refused("indexing", "slice the array before the call, which copies nothing")
    __iter__ = _refused("iterating over an array")
    __matmul__ = __rmatmul__ = _refused("a matrix product")
    __array__ = _refused("a NumPy function")
    __float__ = __int__ = __index__ = _refused("making a Python number of an array")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refused(f"`{name}`")()


class Argument(FusedArray):
    """The array or run-time scalar at `position` among those of the call."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, position: int) -> None:
        super().__init__(shape, dtype)
        self.position = position


class Permuted(FusedArray):
    def __init__(self, source: FusedArray, order: Sequence[int]) -> None:
        super().__init__(tuple(source.shape[axis] for axis in order), source.dtype)
        self.source, self.order = source, order


class Pointwise(FusedArray):
    """A function of one element of each operand. Trying it on stand-ins gives the dtype, and any error now."""

    def __init__(self, function: Callable[..., Value], operands: Sequence[FusedArray]) -> None:
        dtype = function(*(Value(ir.Var("element", operand.dtype)) for operand in operands)).dtype
        super().__init__(_broadcast([operand.shape for operand in operands]), dtype)
        self.function, self.operands = function, operands


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = {shape[axis] for shape in shapes if -axis <= len(shape)} - {1}
        if len(extents) > 1:
            raise CompileError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(extents.pop() if extents else 1)
    return tuple(result)


def trace(
    function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[FusedArray], Returns]:
    """The arrays that `function` returns, and the form in which it does."""
    try:
        returned = function(*args, **kwargs)
    except Error as error:
        error.loc = error.loc or _blame(error, function)
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}", _blame(error, function)) from error
    form: Returns = "tuple" if isinstance(returned, tuple) else "list" if isinstance(returned, list) else "one"
    outputs = [returned] if form == "one" else list(returned)
    for output in outputs or [returned]:
        if not isinstance(output, FusedArray):
            raise CompileError(
                f"a fusion returns arrays computed from its arguments, alone or in a tuple; not {describe(output)}",
                definition(function),
            )
    return outputs, form


def definition(function: Callable[..., Any]) -> Loc:
    """The first line of a function."""
    code = getattr(function, "__code__", None)
    return Loc(repr(function), 0) if code is None else _loc(code.co_filename, code.co_firstlineno)


def _blame(error: Exception, function: Callable[..., Any]) -> Loc:
    """The user's innermost line in a traceback."""
    steps = traceback.walk_tb(error.__traceback__)
    for (frame, line), summary in reversed(list(zip(steps, traceback.extract_tb(error.__traceback__), strict=False))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("pytile", "numpy", "torch"):
            on_one_line = getattr(summary, "end_lineno", None) == line  # Python 3.10 keeps no columns
            columns = [getattr(summary, name) or 0 for name in ("colno", "end_colno")] if on_one_line else []
            return _loc(summary.filename, line, *columns)
    return definition(function)


def _loc(file: str, line: int, *columns: int) -> Loc:
    text = linecache.getline(file, line).rstrip("\r\n")
    return Loc(file, line, text, *(len(text.encode()[:column].decode(errors="ignore")) for column in columns))
