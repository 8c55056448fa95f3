"""Run a function on symbolic arrays, and keep the graph of what it does to them.

A node is an argument, a constant, a permutation, or one row of the operator table. A function of scalars that takes
several rows, as `T.sigmoid` does, is run on stand-ins for the elements, and its expression is taken apart.
"""

from __future__ import annotations

import inspect
import itertools
import linecache
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import CompileError, Error, Loc
from pytile.frontend import branches, helpers, values
from pytile.frontend.elementwise import WholeArray
from pytile.frontend.trace import Returns
from pytile.frontend.values import Value, as_dtype, as_value, cast, describe
from pytile.fusion import promotion
from pytile.language import reinterpret
from pytile.runtime import arrays

MAX_OPERATIONS = 5_000  # on arrays, in one run of a function
MAX_ARRAYS = 1_000  # that one operation takes, or that a function returns
TOO_LARGE = "split it into several fusions, or write a kernel with a run-time loop"

_CHOICE, _REINTERPRET = inspect.unwrap(branches.if_then_else), inspect.unwrap(reinterpret)
_serials = itertools.count()
_operations: ContextVar[Iterator[int] | None] = ContextVar("operations of a fusion", default=None)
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
    """What the function under `pytile.fuse` has in place of an array. Its `serial` is above those of its `operands`.

    A choice between Python numbers is promoted as they are, and `numbers` holds them.
    """

    __array_ufunc__ = None  # NumPy numbers then defer to the reflected operators

    numbers: frozenset[tuple[type, promotion.Number]] = frozenset()

    def __init__(self, shape: tuple[int, ...], dtype: DType, operands: Sequence[FusedArray] = ()) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.operands, self.serial = operands, next(_serials)

    def __repr__(self) -> str:
        return f"<fused array {self.shape} {self.dtype}>"

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError("an array with no axes has no length")
        return self.shape[0]

    def lift(self, function: Callable[..., Any], *args: Any, **options: Any) -> FusedArray:
        _count_operation()
        if len(args) > MAX_ARRAYS:
            raise CompileError(f"an operation of a fusion takes {MAX_ARRAYS:,} operands at most; {TOO_LARGE}")
        return _lifted(inspect.unwrap(function), args, options)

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
    __matmul__ = __rmatmul__ = _refused("a matmul")
    __array__ = _refused("a NumPy function")
    __float__ = __int__ = __index__ = _refused("making a Python number of an array")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refused(f"`{name}`")()


class Argument(FusedArray):
    """An array or a run-time scalar of the call."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.label = name


class Constant(FusedArray):
    def __init__(self, value: ir.Const, shape: tuple[int, ...] = ()) -> None:
        super().__init__(shape, value.dtype)
        self.value = value


class Permuted(FusedArray):
    def __init__(self, source: FusedArray, order: Sequence[int]) -> None:
        _count_operation()
        super().__init__(tuple(source.shape[axis] for axis in order), source.dtype, [source])
        self.order = order


class Pointwise(FusedArray):
    """The operator `name` at every element. The operands, and `shape` if it is given, broadcast together."""

    __match_args__ = ("name", "operands")

    def __init__(self, name: str, operands: Sequence[FusedArray], dtype: DType, shape: tuple[int, ...] = ()) -> None:
        super().__init__(_broadcast([shape, *(each.shape for each in operands)]), dtype, operands)
        self.name = name


class Graph(NamedTuple):
    """What is computed, for arguments of certain shapes and dtypes."""

    arguments: Sequence[Argument]
    outputs: Sequence[FusedArray]

    def structure(self, with_shapes: bool = True) -> object:
        """A value that is equal for two graphs only if they compute the same."""
        nodes = in_order([*self.arguments, *self.outputs])
        places = {node.serial: at for at, node in enumerate(nodes)}

        def numbered(arrays: Sequence[FusedArray]) -> list[int]:
            return [places[each.serial] for each in arrays]

        fields = "shape" if with_shapes else "ndim", "dtype", "name", "order", "value"
        details = [[vars(node).get(field) for field in fields] for node in nodes]
        return details, [numbered(node.operands) for node in nodes], numbered(self.arguments), numbered(self.outputs)


def in_order(outputs: Sequence[FusedArray]) -> list[FusedArray]:
    """The outputs and all that they are computed from, each after its operands."""
    found, pending = dict[int, FusedArray](), list(outputs)
    while pending:
        if (array := pending.pop()).serial not in found:
            found[array.serial] = array
            pending += array.operands
    return [found[serial] for serial in sorted(found)]


def converted(array: FusedArray, dtype: DType) -> FusedArray:
    """A cast, which constants and choices between them take now."""
    match array:
        case _ if array.dtype is dtype:
            return array
        case Constant():
            return Constant(ir.const(array.value.value, dtype), array.shape)
        case Pointwise("select", [test, Constant() as a, Constant() as b]):
            return Pointwise("select", [test, converted(a, dtype), converted(b, dtype)], dtype)
    return Pointwise("cast", [array], dtype)


def expanded(array: FusedArray, shape: tuple[int, ...]) -> FusedArray:
    return array if array.shape == shape else Pointwise("cast", [array], array.dtype, shape)


def _lifted(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> FusedArray:
    """A function of scalars at every element."""
    given: list[Any] = [_typed_if_numpy(each) for each in (*args, *options.values())]
    if any(arrays.library_of(each) for each in given if not isinstance(each, (FusedArray, int, float, str))):
        raise CompileError("an array from outside the function cannot be fused; pass it as an argument")
    shape = _broadcast([each.shape for each in given if isinstance(each, FusedArray)])
    places = [at for at, each in enumerate(given) if isinstance(each, FusedArray) or values.is_scalar(each)]
    if function is _REINTERPRET or any(isinstance(each, DType) for each in given):  # a conversion names its dtype
        places = []
    elif function is _CHOICE:  # whose condition is not promoted
        places = [at for at in places if at != (0 if args else [*options].index("condition"))]
    numbers = frozenset().union(*(_numbers_in(given[at]) for at in places))
    typed = [given[at].dtype for at in places if not _numbers_in(given[at])]
    dtype, nodes = promotion.result_type(typed, [number for _, number in numbers]), dict[int, FusedArray]()
    for at, each in enumerate(given):
        if isinstance(each, FusedArray):
            array = converted(each, dtype) if each.numbers and at in places else each
            given[at] = Value(ir.Var("element", array.dtype))
            nodes[id(given[at].expr)] = array

    def call(*promoted: object) -> Value:
        filled = list((dict(enumerate(given)) | dict(zip(places, promoted))).values())
        return as_value(function(*filled[: len(args)], **dict(zip(options, filled[len(args) :]))))

    operands = [values.operand(given[at]) for at in places]
    value = promotion.evaluate(function, call, operands, dtype) if places else call()
    result = expanded(_node(value.expr, nodes), shape)
    if function is _CHOICE and not typed:
        result.numbers = numbers
    return result


def _typed_if_numpy(thing: object) -> object:
    """A NumPy scalar counts as an array of its dtype."""
    dtype = dtypes.lookup(thing.dtype) if isinstance(thing, np.generic) else None
    return cast(thing.item(), dtype) if dtype and isinstance(thing, np.generic) else thing


def _numbers_in(operand: Any) -> frozenset[tuple[type, promotion.Number]]:
    """The Python numbers that an operand may be, each with its type, as 1 and 1.0 are equal."""
    if isinstance(operand, FusedArray):
        return operand.numbers
    number = values.operand(operand)
    return frozenset(() if isinstance(number, Value) else [(type(number), number)])


def _node(root: ir.Expr, nodes: dict[int, FusedArray]) -> FusedArray:
    """The array of an expression's values, given the array of each variable under its `id`. It may be deep."""
    pending = [root]
    while pending:
        expr = pending.pop()
        if id(expr) in nodes:
            continue
        if isinstance(expr, ir.Const):
            nodes[id(expr)] = Constant(expr)
        elif not isinstance(expr, ir.Op):
            raise CompileError("a run-time value from outside the function cannot be fused; pass it as an argument")
        elif missing := [each for each in expr.args if id(each) not in nodes]:
            pending += [expr, *missing]
        elif expr.name == "cast":
            nodes[id(expr)] = converted(nodes[id(expr.args[0])], expr.dtype)
        else:
            if expr is not root:  # which has been counted
                _count_operation()
            nodes[id(expr)] = Pointwise(expr.name, [nodes[id(each)] for each in expr.args], expr.dtype)
    return nodes[id(root)]


def _count_operation() -> None:
    if (counter := _operations.get()) and next(counter) >= MAX_OPERATIONS:
        raise CompileError(f"a fusion may do {MAX_OPERATIONS:,} operations on arrays at most; {TOO_LARGE}")


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if len(distinct := set(shapes) - {()}) < 2:
        return distinct.pop() if distinct else ()
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = {shape[axis] for shape in shapes if -axis <= len(shape)} - {1}
        if len(extents) > 1:
            raise CompileError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(extents.pop() if extents else 1)
    return tuple(result)


def trace(function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Graph, Returns]:
    """What `function` computes from the `Argument`s among these, and the form in which it returns that."""
    arguments = [each for each in (*args, *kwargs.values()) if isinstance(each, Argument)]
    outer = _operations.set(itertools.count())
    try:
        with helpers.replacing_is():
            helpers.reach((function, args, kwargs), definition(function).file)
            returned = function(*args, **kwargs)
    except Error as error:
        error.loc = error.loc or _blame(error, function)
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}", _blame(error, function)) from error
    finally:
        _operations.reset(outer)
    form: Returns = "tuple" if isinstance(returned, tuple) else "list" if isinstance(returned, list) else "one"
    outputs = [returned] if form == "one" else list(returned)
    if len(outputs) > MAX_ARRAYS:
        raise CompileError(f"a fusion returns {MAX_ARRAYS:,} arrays at most; {TOO_LARGE}", definition(function))
    for output in outputs or [returned]:
        if not isinstance(output, FusedArray):
            raise CompileError(
                f"a fusion returns arrays computed from its arguments, alone or in a tuple; not {describe(output)}",
                definition(function),
            )
        if output.dtype.is_packed:
            message = f"a fusion cannot return {output.dtype}, which has two elements in a byte; cast it to 8 bits"
            raise CompileError(message, definition(function))
    own = {each.serial for each in arguments}
    if any(isinstance(each, Argument) and each.serial not in own for each in in_order(outputs)):
        message = "this fusion uses an array that was kept from another call; pass it as an argument"
        raise CompileError(message, definition(function))
    return Graph(arguments, outputs), form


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
