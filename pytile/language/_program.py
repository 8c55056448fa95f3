"""What a program is declared with: the decorators, parameter types and sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend import KernelFunction, PrimFunc
from pytile.frontend.buffers import Memory
from pytile.frontend.builder import current
from pytile.frontend.macros import Macro
from pytile.frontend.parameters import AnyTensor, TensorType, dynamic_size
from pytile.frontend.source import is_rewritten
from pytile.frontend.trace import plain_function
from pytile.frontend.values import any_dtype, as_dtype, as_tuple, describe
from pytile.language._addresses import make_tensor
from pytile.language._views import alias
from pytile.support.tracebacks import entry_point

F = TypeVar("F", bound=Callable[..., Any])


@entry_point
def prim_func(function: Callable[..., Any]) -> PrimFunc:
    """Trace a function whose parameters are all annotated, giving a program for `pytile.compile`."""
    return KernelFunction(function).prim_func()


@entry_point
def macro(function: F) -> F:
    """Let a function use run-time control flow. It is inlined, with its own scope, wherever a kernel calls it."""
    if isinstance(function, Macro) or is_rewritten(plain := plain_function(function, "@T.macro")):
        return function
    return Macro(plain)  # type: ignore[return-value]


class Ref:
    """`x: T.Ref`: the macro's parameter is the caller's own `T.alloc_var` or element, and assigning it stores there."""


class _Annotation:
    """It takes its arguments in parentheses or in brackets."""

    __call__: Callable[..., Any]

    @entry_point
    def __getitem__(self, key: object) -> Any:
        return self(*as_tuple(key))


def _tensor(shape: object, dtype: object, strides: object, data: object, scope: object) -> Any:
    """A parameter's type; or, given `data`, a tensor in that memory, whose own scope counts."""
    if data is None:
        if scope not in (None, "global"):
            return _OnChip()(shape, dtype)
        return TensorType.of(shape, any_dtype(dtype), strides)
    if isinstance(data, Memory) and data.buffer.scope == "global" and strides is None:
        return alias(TensorType.of(shape, any_dtype(dtype)), data)
    return make_tensor(data, shape, dtype, strides)


class _Tensor(_Annotation, AnyTensor):
    """`T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`: the type of a dense tensor parameter.

    With `data=other.data` it gives a tensor that views the memory of `other`, and with an address, `T.make_tensor`.
    """

    @entry_point
    def __call__(self, shape: object, dtype: object = dtypes.float32, data: object = None, scope: object = None) -> Any:
        return _tensor(shape, dtype, None, data, scope)


class _StridedTensor(_Annotation, AnyTensor):
    """`T.StridedTensor(shape, strides, dtype)`: the type of a tensor parameter with strides, in elements."""

    @entry_point
    def __call__(
        self,
        shape: object,
        strides: object,
        dtype: object = dtypes.float32,
        scope: object = None,
        *,
        data: object = None,
    ) -> Any:
        return _tensor(shape, dtype, strides, data, scope)


class _Buffer(_Annotation, AnyTensor):
    """`T.Buffer(shape, dtype, data=None, strides=None)`: `T.Tensor`, or with `strides`, `T.StridedTensor`."""

    @entry_point
    def __call__(
        self,
        shape: object,
        dtype: object = dtypes.float32,
        data: object = None,
        strides: object = None,
        *,
        scope: object = None,
    ) -> Any:
        return _tensor(shape, dtype, strides, data, scope)


class _OnChip(_Annotation):
    """`T.SharedBuffer(shape, dtype)` and its like: the annotation of a macro's parameter. It is for readers alone."""

    @entry_point
    def __call__(self, shape: object, dtype: object = dtypes.float32, data: object = None) -> Any:
        any_dtype(dtype)
        return self if data is None else make_tensor(data, shape, dtype)


Tensor = _Tensor()
"""`T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`: the type of a dense tensor parameter."""
StridedTensor = _StridedTensor()
"""`T.StridedTensor(shape, strides, dtype)`: the type of a tensor parameter with strides, in elements."""
Buffer = _Buffer()
"""`T.Buffer(shape, dtype)`: `T.Tensor`, or with `strides`, `T.StridedTensor`."""
SharedBuffer = _OnChip()
"""`T.SharedBuffer(shape, dtype)`: tells readers that a macro's parameter is a shared tile."""
FragmentBuffer = _OnChip()
"""`T.FragmentBuffer(shape, dtype)`: tells readers that a macro's parameter is a fragment."""
LocalBuffer = _OnChip()
"""`T.LocalBuffer(shape, dtype)`: tells readers that a macro's parameter is a local buffer."""


def _sizes(names: object, make: Callable[[str], Any]) -> Any:
    parts = names.replace(",", " ").split() if isinstance(names, str) else []
    if not parts:
        raise CompileError(f'sizes are named by a string such as "n" or "m, n", not by {describe(names)}')
    return make(parts[0]) if len(parts) == 1 else tuple(map(make, parts))


def const(names: str) -> Any:
    """Sizes that the arrays of a call decide: plain ints, with one compilation for each value."""
    return _sizes(names, current("T.const").parameters.const)


@entry_point
def dynamic(names: str, dtype: object = dtypes.int32) -> Any:
    """Sizes that are read from the arrays at each launch: one compilation serves every value."""
    kind = as_dtype(dtype)
    if kind not in (dtypes.int32, dtypes.int64):
        raise CompileError(f"a dynamic size is an int32 or an int64, not {kind}")
    return _sizes(names, lambda name: dynamic_size(name, kind))
