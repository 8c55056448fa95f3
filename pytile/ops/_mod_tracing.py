"""Run a `score_mod` or a `mask_mod` on symbols, and write down what it does, as the text that `_mods` reads.

It is run at every call, so the text is never stale, and is all that a kernel or a graph needs of the function.
torch.compile traces this too, and so takes the captured tensors as inputs of its graph.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn

import numpy as np

from pytile.errors import ArgumentError, CompileError
from pytile.frontend.elementwise import WholeArray
from pytile.ops._mods import FUNCTIONS
from pytile.runtime import arrays

# The other names that torch, NumPy and the language have for the functions.
_SPELLINGS = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "truediv true_divide divide",
    "floordiv": "floor_divide",
    "mod": "remainder floormod",
    "pow": "power",
    "neg": "negative",
    "abs": "absolute",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "left_shift shift_left bitwise_left_shift",
    "rshift": "right_shift shift_right bitwise_right_shift",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "min": "fmin",
    "max": "fmax",
    "min_nan": "minimum clamp_max",
    "max_nan": "maximum clamp_min",
    "rint": "round",
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
}
_NAMES = {other: name for name in FUNCTIONS for other in (name, *_SPELLINGS.get(name, "").split())}
_DTYPES = {"float": "float32", "double": "float64", "int": "int32", "long": "int64", "bool": "bool"}


def _clamp(x: Symbol, min: Any = None, max: Any = None) -> Symbol:
    x = x if min is None else x.trace.apply("max_nan", x, min)
    return x if max is None else x.trace.apply("min_nan", x, max)


def _cast(x: Symbol, dtype: Any, *rest: object) -> Symbol:
    if isinstance(dtype, Symbol):
        return x.trace.apply("type_as", x, dtype)
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    return x.trace.step("cast", x.word, name.removeprefix("torch."))


def _select(test: Symbol, a: Any, b: Any) -> Symbol:
    return test.trace.apply("select", test != 0, a, b)


# Those that take several steps, or more than scalars. The first argument is a symbol.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("cast", "astype", "to"), _cast),
    **dict.fromkeys(("where", "if_then_else", "Select"), _select),
    **{method: partial(_cast, dtype=dtype) for method, dtype in _DTYPES.items()},
    "where_method": lambda x, test, other: x.trace.apply("where", test, x, other),
    "masked_fill": lambda x, mask, value: x.trace.apply("where", mask, value, x),
    "relu": lambda x, inplace=False: x.trace.apply("where", x <= 0, 0, x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "new_ones": lambda x, size, dtype: _cast(x.trace.symbol(1), dtype),  # for torch's `and_masks`
    "new_zeros": lambda x, size, dtype: _cast(x.trace.symbol(0), dtype),
}


def trace(function: Any, name: str, count: int, captured: list[Any]) -> str:
    """The text of a function of `count` scalars. The arrays that it reads join `captured`."""
    return Trace(name, count, captured).text(_with_stand_ins(function, ()))


class Trace:
    def __init__(self, name: str, count: int, captured: list[Any]) -> None:
        self.name, self.count, self.captured = name, count, captured
        self.steps: list[str] = []

    def text(self, function: Any) -> str:
        if not callable(function):
            raise ArgumentError(
                f"`{self.name}` must be a function of {'score, ' * (self.count - 4)}b, h, q_idx, kv_idx"
            )
        result = self.symbol(function(*[Symbol(self, f"%{at}") for at in range(self.count)]))
        if not self.steps or result.word != f"%{self.count + len(self.steps) - 1}":
            self.apply("select", True, result, result)
        return ";".join(self.steps)

    def constant(self, number: Any) -> Any:
        return number

    def step(self, *words: str) -> Symbol:
        self.steps.append(" ".join(words))
        return Symbol(self, f"%{self.count + len(self.steps) - 1}")

    def symbol(self, operand: Any) -> Symbol:
        if isinstance(operand, Symbol):
            return operand
        if isinstance(operand, np.generic):
            operand = operand.item()
        if isinstance(operand, numbers.Real):
            return Symbol(self, f"{self.constant(operand)}")
        if getattr(operand, "shape", None) == ():
            return self.load(operand, ())
        what = "an array that lacks indices" if hasattr(operand, "shape") else type(operand).__name__
        raise CompileError(f"`{self.name}` takes and gives scalars, not {what}")

    def load(self, array: Any, indices: tuple[Any, ...]) -> Symbol:
        words = [self.symbol(index).word for index in indices]
        places = [at for at, known in enumerate(self.captured) if known is array]
        if not places:
            self.captured.append(array)
        return self.step("load", f"{places[0] if places else len(self.captured) - 1}", *words)

    def apply(self, name: str, *args: Any, **options: Any) -> Any:
        if name == "getitem":
            return _Indexed(args[0], ())[args[1]]
        if name in _COMPOSITES:
            return _COMPOSITES[name](self.symbol(args[0]), *args[1:], **options)
        if name not in _NAMES and name[0] == "r" and name[1:] in _NAMES:
            name, args = name[1:], args[::-1]
        if name not in _NAMES or options:
            raise CompileError(
                f"`{self.name}` cannot use `{name}`{' with keywords' * bool(options)}; it may use operators, `where`, "
                "`clamp`, casts, and the elementwise math of torch, NumPy or pytile.language"
            )
        return self.step(_NAMES[name], *[self.symbol(each).word for each in args])


def _operator(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda x, *rest: x.trace.apply(name, x, *rest), lambda x, other: x.trace.apply(name, other, x)


def trace_of(*args: Any) -> Any:
    flat = [each for arg in args for each in (arg if isinstance(arg, tuple) else (arg,))]
    traces = [each.trace for each in flat if isinstance(each, Symbol)]
    return traces[0] if traces else None


class Symbol(WholeArray):
    """The score, an index, or what is made of them."""

    def __init__(self, run: Trace, word: str) -> None:
        self.trace, self.word = run, word

    @property
    def dtype(self) -> Symbol:  # type: ignore[override]
        """It is not known yet, but a cast can name it."""
        return self

    def lift(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if function.__name__ == "clamp":  # the language's skips NaN, and torch's and NumPy's do not
            return function(*args, **options)
        is_named = isinstance(args[0], str)  # the language's math goes through one function, which takes the name
        return self.trace.apply(*args) if is_named else self.trace.apply(function.__name__, *args, **options)

    @classmethod
    def __torch_function__(cls, *call: object, **options: object) -> NoReturn:
        """Its presence lets a symbol through torch's checks of arguments, to the mode that traces."""
        raise CompileError("`score_mod` and `mask_mod` can use torch only if `q` is a torch tensor")

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        return self.trace.apply(ufunc.__name__ if method == "__call__" else method, *args, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return self.trace.apply(function.__name__, *args, **options)

    def where(self, condition: Any, other: Any) -> Any:
        return self.trace.apply("where_method", self, condition, other)

    def __getattr__(self, name: str) -> Any:
        if name not in _NAMES and name not in _COMPOSITES:
            raise AttributeError(f"the arguments of `{self.trace.name}` are scalars, with no `{name}`")
        return partial(self.trace.apply, name, self)

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("div")
    __floordiv__, __rfloordiv__ = _operator("floordiv")
    __mod__, __rmod__ = _operator("mod")
    __pow__, __rpow__ = _operator("pow")
    __and__, __rand__ = _operator("and")
    __or__, __ror__ = _operator("or")
    __xor__, __rxor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("lshift")
    __rshift__, __rrshift__ = _operator("rshift")
    __lt__, __gt__ = _operator("lt")
    __le__, __ge__ = _operator("le")
    __eq__: Callable[..., Any] = _operator("eq")[0]
    __ne__: Callable[..., Any] = _operator("ne")[0]
    __neg__, __abs__, __invert__ = (_operator(name)[0] for name in ("neg", "abs", "invert"))

    def __bool__(self) -> NoReturn:
        raise CompileError(
            f"`{self.trace.name}` runs once for all the elements, so it cannot branch on one; "
            "choose with `where`, `minimum` or `maximum`, and combine with &, | and ~"
        )

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise CompileError(
            f"`{self.trace.name}` can index only arrays of the library of `q`; "
            "and unless that is torch, only one that it names as a variable or a default"
        )


class _Indexed:
    """A captured array, with the indices that it has been given so far."""

    def __init__(self, array: Any, indices: tuple[Any, ...]) -> None:
        self.array, self.indices, self.shape = array, indices, tuple(array.shape)[len(indices) :]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        indices = (*self.indices, *(key if isinstance(key, tuple) else (key,)))
        if len(indices) < len(self.array.shape):
            return _Indexed(self.array, indices)
        if len(indices) > len(self.array.shape):
            raise CompileError(f"a captured array of shape {tuple(self.array.shape)} has {len(indices)} indices")
        run = trace_of(indices)
        return self.array[indices] if run is None else run.load(self.array, indices)


def _with_stand_ins(value: Any, callers: tuple[Any, ...]) -> Any:
    """A copy in which each array that a function names, or that a function which it names does, can take symbols."""

    def each(item: Any) -> Any:
        return _with_stand_ins(item, (*callers, value))

    def cell(old: CellType) -> CellType:
        return old if old == CellType() else CellType(each(old.cell_contents))

    if type(value) is tuple:
        return tuple(map(each, value))
    if isinstance(value, partial):
        return partial(each(value.func), *each(value.args), **{key: each(item) for key, item in value.keywords.items()})
    if not isinstance(value, FunctionType):
        return _Indexed(value, ()) if arrays.library_of(value) and len(getattr(value, "shape", ())) else value
    if any(value is caller for caller in callers) or (value.__module__ or "").partition(".")[0] in ("pytile", "numpy"):
        return value
    named = {name: each(value.__globals__[name]) for name in _names(value.__code__) & value.__globals__.keys()}
    cells = tuple(map(cell, value.__closure__ or ()))
    copy = FunctionType(value.__code__, value.__globals__ | named, None, each(value.__defaults__), cells)
    copy.__kwdefaults__ = {key: each(item) for key, item in (value.__kwdefaults__ or {}).items()}
    return copy


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))
