"""Scalar expressions and the arrays that they index, for both levels of the IR. Other modules find them in `ir`.

Expressions have no side effects, and never change once made. All but `Var` compare by value. They are made by the
thousand, so they are not frozen dataclasses, whose constructors take several times as long.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from pytile.core import dtypes
from pytile.core.conversions import python_value, scalar
from pytile.core.dtypes import DType
from pytile.core.layout import Panels
from pytile.core.operators import OPERATORS, evaluate
from pytile.core.thread_map import ThreadMap

Mode = Literal["read", "write", "update"]
_NONE: frozenset[Any] = frozenset()


class Expr:
    """A scalar value. The arithmetic operators are for indices: they build integer expressions.

    Each node knows the `variables` in it and the buffers `loaded` in it, so that a pass need not look inside one
    that cannot concern it.
    """

    __slots__ = ("dtype", "variables", "loaded", "_hash")
    dtype: DType
    variables: frozenset[Var]
    loaded: frozenset[Buffer]
    _hash: int

    def _summarise(self, head: object, children: tuple[Expr, ...], loaded: frozenset[Buffer]) -> None:
        variables, digest = _NONE, hash(head)
        for child in children:
            digest = hash((digest, child._hash))
            if more := child.variables:
                variables = variables | more if variables else more
            if child.loaded:
                loaded = loaded | child.loaded if loaded else child.loaded
        self.variables, self.loaded, self._hash = variables, loaded, digest

    def __reduce__(self) -> tuple[object, ...]:
        """Made anew in another process, where hashes differ."""
        return type(self), tuple(getattr(self, each.name) for each in fields(self))  # type: ignore[arg-type]

    def __add__(self, other: Expr | int) -> Expr:
        return index_op("add", self, other)

    def __radd__(self, other: int) -> Expr:
        return index_op("add", self, other)

    def __sub__(self, other: Expr | int) -> Expr:
        return index_op("sub", self, other)

    def __rsub__(self, other: int) -> Expr:
        return index_op("sub", other, self)

    def __mul__(self, other: Expr | int) -> Expr:
        return index_op("mul", self, other)

    def __rmul__(self, other: int) -> Expr:
        return index_op("mul", self, other)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return index_op("floordiv", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return index_op("mod", self, other)


@dataclass(eq=False, init=False)
class Var(Expr):
    """An immutable scalar, defined once. `name` is a hint for the printer and need not be unique."""

    __slots__ = ("name",)
    name: str
    dtype: DType

    def __init__(self, name: str, dtype: DType = dtypes.int32) -> None:
        self.name, self.dtype = name, dtype
        self.variables, self.loaded, self._hash = frozenset((self,)), _NONE, id(self)


@dataclass(eq=False, init=False)
class Const(Expr):
    """A value that `dtype` holds exactly. Make one with `const`."""

    __slots__ = ("value",)
    value: int | float
    dtype: DType

    def __init__(self, value: int | float, dtype: DType) -> None:
        self.value, self.dtype = value, dtype
        self.variables, self.loaded, self._hash = _NONE, _NONE, hash(value) if value == value else 0

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if type(other) is not Const or self.dtype is not other.dtype:
            return False
        a, b = self.value, other.value
        if not self.dtype.is_float:
            return a == b
        return (a == b or (a != a and b != b)) and math.copysign(1, a) == math.copysign(1, b)


@dataclass(eq=False, init=False)
class Op(Expr):
    """An entry of the operator table, or `cast`, `reinterpret` or `select`. Make one with `op`.

    `exact` is set in thread IR where ranges prove that C's own integer operator gives the value.
    """

    __slots__ = ("name", "args", "exact")
    name: str
    args: tuple[Expr, ...]
    dtype: DType
    exact: bool

    def __init__(self, name: str, args: tuple[Expr, ...], dtype: DType, exact: bool = False) -> None:
        self.name, self.args = name, args
        self.dtype, self.exact = dtype, exact
        if type(last := args[-1]) is Const and len(args) == 2:  # as in most steps of an index
            first = args[0]
            self.variables, self.loaded = first.variables, first.loaded
            self._hash = hash((name, first._hash, last._hash))
        else:
            self._summarise(name, args, _NONE)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is Op
            and self._hash == other._hash
            and self.name == other.name
            and self.dtype is other.dtype
            and self.exact == other.exact
            and self.args == other.args
        )


@dataclass(init=False)
class Load(Expr):
    """One element. Past a global tensor's edge, on any axis, it is 0."""

    __slots__ = ("buffer", "indices")
    buffer: Buffer
    indices: tuple[Expr, ...]

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...]) -> None:
        self.buffer, self.indices, self.dtype = buffer, indices, buffer.dtype
        self._summarise(buffer, indices, frozenset((buffer,)))

    def __hash__(self) -> int:
        return self._hash


@dataclass(init=False)
class Address(Expr):
    """A pointer to an element: an operand of `Call`, which reads, writes or updates from there on."""

    __slots__ = ("buffer", "indices", "mode")
    buffer: Buffer
    indices: tuple[Expr, ...]
    mode: Mode

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...], mode: Mode = "read") -> None:
        self.buffer, self.indices = buffer, indices
        self.mode, self.dtype = mode, buffer.dtype
        self._summarise(buffer, indices, _NONE)

    def __hash__(self) -> int:
        return self._hash


@dataclass(unsafe_hash=True)
class Combiner(Expr):
    """A binary operator as a function: an operand of `Call`."""

    name: str
    dtype: DType

    def __post_init__(self) -> None:
        self._summarise(self.name, (), _NONE)


@dataclass(unsafe_hash=True)
class TensorMap(Expr):
    """TMA's description of a global tensor: an operand of `Call`, and a kernel parameter.

    `box` has an extent for each axis of the tensor, in the same order. `swizzle` is 0, 32, 64 or 128 bytes.
    """

    tensor: Buffer
    box: tuple[int, ...]
    swizzle: int

    def __post_init__(self) -> None:
        self.dtype = self.tensor.dtype
        self._summarise(self.tensor, (), _NONE)


_COMMON = {n: Const(n, dtypes.int32) for n in (*range(-1, 257), *(2**k for k in range(9, 31)))}  # in nearly every index


def const(value: int | float, dtype: DType | None = None) -> Const:
    """A number converted to `dtype`. An int without one is an int32 if it fits, else an int64."""
    if type(value) is int and (dtype is None or dtype is dtypes.int32) and value in _COMMON:
        return _COMMON[value]
    if dtype is None:
        dtype = dtypes.int32 if dtypes.int32.min <= value <= dtypes.int32.max else dtypes.int64
    if dtype.is_integer and isinstance(value, int):
        return Const(dtype.wrap(value), dtype)
    return Const(python_value(scalar(value, dtype), dtype), dtype)


TRUE, FALSE = Const(True, dtypes.bool_), Const(False, dtypes.bool_)
ZERO, ONE = const(0), const(1)
UNBOUNDED = const(dtypes.int64.max)  # the extent of an indirect tensor's axis that has no edge, on either side
_INDEX_ARITHMETIC = frozenset(("add", "sub", "mul", "floordiv", "mod"))
_INTEGER_FOLDS = {
    name: eval(f"lambda a, b=0: {operator.python.format('a', 'b')}")
    for name, operator in OPERATORS.items()
    if operator.python
}


def op(name: str, *args: Expr, dtype: DType | None = None) -> Expr:
    """An operation on operands of one dtype, folded if constant. `dtype` is for `cast` and `reinterpret`."""
    first = args[0]
    if name == "select":
        if isinstance(first, Const):
            return args[1] if first.value else args[2]
        return Op(name, args, args[1].dtype)
    if dtype is None:
        dtype = dtypes.bool_ if OPERATORS[name].compares else first.dtype
    elif dtype is first.dtype and name in ("cast", "reinterpret"):
        return first
    if type(first) is not Const and name not in ("and", "or"):
        return Op(name, args, dtype)
    values = [arg.value for arg in args if type(arg) is Const]
    if len(values) < len(args):
        if values and name in ("and", "or"):
            unknown = args[1] if isinstance(first, Const) else first
            return unknown if values[0] == (name == "and") else Const(name == "or", dtype)
        return Op(name, args, dtype)
    if first.dtype.is_integer and name in _INTEGER_FOLDS:
        folded = _INTEGER_FOLDS[name](*values)
        return Const(dtype.wrap(folded) if dtype.is_integer else folded, dtype)
    value = python_value(evaluate(name, [scalar(value, first.dtype) for value in values], dtype), dtype)
    if name == "reinterpret" and (value != value or (math.isinf(value) and dtype.bits == 8)):
        return Op(name, args, dtype)  # a Python float would not keep the NaN's bits, nor convert to that infinity
    return Const(value, dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else op("cast", value, dtype=dtype)


def as_index(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else const(value)


def index_op(name: str, left: Expr | int, right: Expr | int) -> Expr:
    """A binary operation on indices, in the wider of their types, without the identities x + 0 and x * 1."""
    a = left if isinstance(left, Expr) else const(left)
    b = right if isinstance(right, Expr) else const(right)
    if a.dtype is not b.dtype:
        common = dtypes.promote(a.dtype, b.dtype)
        a, b = cast(a, common), cast(b, common)
    if type(a) is Const and name in ("add", "mul"):
        a, b = b, a
    if type(b) is Const:
        if (b.value == 0 and name in ("add", "sub")) or (b.value == 1 and name in ("mul", "floordiv")):
            return a
        if (b.value == 0 and name == "mul") or (b.value == 1 and name == "mod"):
            return const(0, a.dtype)
    return Op(name, (a, b), a.dtype) if type(a) is not Const and name in _INDEX_ARITHMETIC else op(name, a, b)


def product(factors: Iterable[Expr]) -> Expr:
    result: Expr = ONE
    for factor in factors:
        result = result * factor
    return result


def less(a: Expr | int, b: Expr | int) -> Expr:
    return index_op("lt", a, b)


def equal(a: Expr | int, b: Expr | int) -> Expr:
    return index_op("eq", a, b)


def all_of(*conditions: Expr) -> Expr:
    result: Expr = TRUE
    for condition in dict.fromkeys(conditions):
        result = op("and", result, condition)
    return result


def static(value: Expr) -> int | None:
    """The value of an integer constant; None for anything else. Unlike `int`, `+` leaves a tracked size its formula."""
    return +value.value if type(value) is Const and not value.dtype.is_float else None  # type: ignore[return-value]


# ---------------------------------------------------------------------------------- memory

Scope = Literal["global", "shared", "fragment", "local"]


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """An array. Only a global one has `strides` (in elements) and may have a run-time shape.

    A fragment is one tile spread over the block's registers; a local is per thread, and a mutable
    scalar is a local of shape (). `base` is the global tensor whose memory this one views.
    An `addressed` one is pointed into by the program, and so must lie as its `layout` says, or in row-major order.
    A fragment's `layout` is the one that the program has pinned.
    A `scratch` one is the front end's own, so the program cannot place its barriers.
    One that `joins` is a scalar that each side of a branch writes, and that is read once, after them.

    A tensor with an `alignment` is *indirect*: it is no parameter, and its first index is its address, a multiple of
    that many bytes, on an `UNBOUNDED` axis of stride 0. It may overlap any other tensor, unless it is `restrict`.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    scope: Scope
    strides: tuple[Expr, ...] = ()
    base: Buffer | None = None
    addressed: bool = False
    scratch: bool = False
    joins: bool = False
    layout: Panels | ThreadMap | None = None
    alignment: int = 0
    restrict: bool = False
    lanes: int = 1  # the program indexes vectors of this many elements. Only the front end cares
    needs: tuple[Expr, ...] = ()  # a shared tile's extents in T.dynamic sizes, until a call has chosen its shape
    is_value: bool = False  # it holds a tile value, and so is written once
    extents: tuple[int, ...] = field(init=False, repr=False)  # the shape of an on-chip buffer
    carries: bool = False  # it holds a carried name or a tile value, and `widen` says if its integers are exact

    def __post_init__(self) -> None:
        if (lanes := self.dtype.lanes) > 1:  # a vector dtype stands for its elements, along a longer last axis
            shape = (*self.shape[:-1], self.shape[-1] * lanes if self.shape else const(lanes))
            strides = (*(stride * lanes for stride in self.strides[:-1]), *self.strides[-1:])
            if self.scope == "global" and self.strides == dense_strides(self.shape):
                strides = dense_strides(shape)
            for name, value in dict(dtype=self.dtype.element, shape=shape, strides=strides, lanes=lanes).items():
                object.__setattr__(self, name, value)
        object.__setattr__(self, "extents", tuple(int(n.value) for n in self.shape if isinstance(n, Const)))

    @property
    def storage(self) -> Buffer:
        return self.base or self

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def in_memory(self) -> bool:
        """Whether other threads can see it."""
        return self.scope in ("global", "shared")

    @property
    def is_indirect(self) -> bool:
        return self.alignment > 0

    @property
    def may_be_anywhere(self) -> bool:
        return self.alignment > 0 and not self.restrict


def on_chip(name: str, dtype: DType, extents: Sequence[int], scope: Scope) -> Buffer:
    return Buffer(name, dtype, tuple(map(const, extents)), scope)


def dense_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    strides: list[Expr] = [ONE]
    for extent in reversed(shape[1:]):
        a, b = static(extent), static(strides[0])
        strides.insert(0, extent * strides[0] if a is None or b is None else const(a * b))
    return tuple(strides[: len(shape)])


class Span(NamedTuple):
    """One axis of a region: it walks the buffer's `axis` in `extent` steps of `step`, which may be negative."""

    axis: int
    extent: Expr
    step: int = 1


@dataclass(frozen=True, slots=True)
class Region:
    """A box of a buffer, seen as a tile with one axis per span. A transposed view has its spans swapped.

    Origins and extents hold no `Load`. An extent below zero counts as zero.
    """

    buffer: Buffer
    origin: tuple[Expr, ...]
    spans: tuple[Span, ...]

    @staticmethod
    def whole(buffer: Buffer) -> Region:
        return Region(buffer, (ZERO,) * len(buffer.shape), tuple(Span(*span) for span in enumerate(buffer.shape)))

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(span.extent for span in self.spans)

    def at(self, coordinates: Sequence[Expr]) -> tuple[Expr, ...]:
        """The buffer's indices for a position in the tile. Every operation addresses its regions through this."""
        indices = list(self.origin)
        for span, coordinate in zip(self.spans, coordinates, strict=True):
            indices[span.axis] = indices[span.axis] + coordinate * span.step
        return tuple(indices)
