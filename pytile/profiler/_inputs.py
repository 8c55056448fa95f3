"""Make random arguments for a program's parameters."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from pytile import backends, ir
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError, Unexported
from pytile.irtools import visit
from pytile.profiler._clocks import cuda_torch
from pytile.runtime import arrays
from pytile.runtime.library import span
from pytile.runtime.traced import TRACED


class TensorSupplyType(Enum):
    """What made-up inputs hold. Integer tensors get small integers from all but `Zero` and `One`."""

    Integer = 1  # -2 to 2
    Uniform = 2  # -1 to 1
    Normal = 3  # mean -1 and deviation 1, as in TileLang
    Randn = 4  # mean 0 and deviation 1
    Zero = 5
    One = 6
    Auto = 7  # Uniform


class Param(NamedTuple):
    """A run-time parameter. An extent or stride that is read at launch is a name, and a scalar's shape is None."""

    name: str
    dtype: DType
    shape: Any
    strides: Any

    def torch_dtype(self) -> Any:
        return self.dtype.as_torch()


class CannotSupply(ArgumentError, ValueError, metaclass=Unexported):
    """No argument can be made up for a parameter."""


def parameters(program: ir.Program, sizes: Mapping[str, int] | None = None) -> list[Param]:
    """The parameters, given the values of some T.dynamic sizes."""
    sizes = sizes or {}
    if unknown := sizes.keys() - {size.name for size in program.sizes}:
        known = ", ".join(size.name for size in program.sizes) or "none"
        raise CannotSupply(f"{program.name} has no dynamic size `{min(unknown)}`; it has {known}")
    values = {size: ir.const(sizes[size.name], size.dtype) for size in program.sizes if size.name in sizes}

    def settle(exprs: Sequence[ir.Expr]) -> tuple[int | str, ...]:
        settled = [visit.substitute(expr, values) for expr in exprs]
        names = [" and ".join(sorted(var.name for var in visit.variables(expr))) for expr in settled]
        return tuple(name or ir.static(expr) or 0 for expr, name in zip(settled, names))

    return [
        Param(param.name, param.dtype, settle(param.shape), settle(param.strides))
        if isinstance(param, ir.Buffer)
        else Param(param.name, param.dtype, None, None)
        for param in program.params
    ]


def make(
    params: Sequence[Param],
    kind: TensorSupplyType,
    advice: str,
    reader: Callable[..., Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    ordinal: int | None = None,
) -> list[Any]:
    """Arguments that are the same at every call, in the array library that `reader` is likely to expect."""
    if not isinstance(kind, TensorSupplyType):
        raise TypeError(f"the supply type must be a TensorSupplyType, not {kind!r}")
    for param in params:
        if param.shape is None and param.name not in (sizes or {}):
            raise CannotSupply(f"no value can be made up for the scalar `{param.name}`; {advice}")
        for size in param.shape or ():
            if isinstance(size, str):
                raise CannotSupply(f"the shape of `{param.name}` depends on {size}, which is dynamic; {advice}")
    maker = _Torch(ordinal) if _prefers_torch(reader) else _NumPy()
    return [(sizes or {})[param.name] if param.shape is None else _tensor(maker, param, kind) for param in params]


@contextmanager
def untraced(values: Sequence[Any], are_scalars: Sequence[bool], kind: object) -> Iterator[Sequence[Any]]:
    """Arguments to run on while JAX is tracing these: made-up arrays for its tracers, and 1 for a traced scalar."""
    if not TRACED.among(values):
        yield values
        return
    maker, supply = _NumPy(), kind if isinstance(kind, TensorSupplyType) else TensorSupplyType.Auto

    def stand_in(value: Any, is_scalar: bool) -> Any:
        if not TRACED.owns(value):
            return np.asarray(value) if arrays.JAX.owns(value) and not is_scalar else value
        array = TRACED.describe(value, "an argument")
        param = Param("an argument", array.dtype, array.shape, array.strides)
        return array.dtype.numpy.type(1) if is_scalar else _tensor(maker, param, supply)

    with sys.modules["jax"].ensure_compile_time_eval():  # for a reference that is written in JAX
        yield list(map(stand_in, values, are_scalars))


def _prefers_torch(reader: object) -> bool:
    """torch where the program has imported it, unless the reader's own module has imported NumPy alone."""
    torch = sys.modules.get("torch")
    imported = list(getattr(getattr(reader, "func", reader), "__globals__", {}).values())
    return torch is not None and (any(each is torch for each in imported) or not any(each is np for each in imported))


def _tensor(maker: _NumPy | _Torch, param: Param, kind: TensorSupplyType) -> Any:
    strides, reach = list(param.strides), 1
    for axis in reversed(range(len(strides))):  # a stride that is read at launch is made as small as it can be
        strides[axis] = reach if isinstance(strides[axis], str) else strides[axis]
        reach = max(reach, abs(strides[axis]) * param.shape[axis])
    if any(stride < 0 for stride in strides):
        raise CannotSupply(f"no value can be made up for `{param.name}`, which has a negative stride")
    count = 0 if 0 in param.shape else span(param.shape, strides)
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        values = maker.uniform(count) * 0 + (kind is TensorSupplyType.One)
    elif kind is TensorSupplyType.Integer or not param.dtype.is_float:
        low, high = {"bool": (0, 2), "uint": (0, 3)}.get(param.dtype.kind, (-2, 3))
        values = maker.integers(count, low, high)
    elif kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        values = maker.normal(count) - float(kind is TensorSupplyType.Normal)
    else:
        values = maker.uniform(count) * 2 - 1
    return maker.arrange(values, param.dtype, param.shape, strides)


class _NumPy:
    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)

    def uniform(self, count: int) -> Any:
        return self.generator.random(count, np.float32)

    def normal(self, count: int) -> Any:
        return self.generator.standard_normal(count, np.float32)

    def integers(self, count: int, low: int, high: int) -> Any:
        return self.generator.integers(low, high, count, np.int8)

    def arrange(self, values: Any, dtype: DType, shape: tuple[int, ...], strides: list[int]) -> Any:
        memory = values.astype(dtype.numpy).view(np.uint8)
        return np.ndarray(shape, dtype.numpy, memory, strides=[stride * dtype.bytes for stride in strides])


class _Torch:
    def __init__(self, ordinal: int | None) -> None:
        self.torch, gpu = sys.modules["torch"], backends.choose(ordinal).device
        device = f"cuda:{gpu.ordinal}" if gpu and cuda_torch() else "cpu"
        self.how = {"device": device, "generator": self.torch.Generator(device).manual_seed(0)}

    def uniform(self, count: int) -> Any:
        return self.torch.rand(count, dtype=self.torch.float32, **self.how)

    def normal(self, count: int) -> Any:
        return self.torch.randn(count, dtype=self.torch.float32, **self.how)

    def integers(self, count: int, low: int, high: int) -> Any:
        return self.torch.randint(low, high, (count,), dtype=self.torch.int8, **self.how)

    def arrange(self, values: Any, dtype: DType, shape: tuple[int, ...], strides: list[int]) -> Any:
        values = values.to(self.torch.int8) & 63 if dtype.bits == 6 else values  # which torch holds as their bits
        held = values.to(self.torch.int8).view if dtype.carries else values.to  # torch converts nothing to a pair
        return held(dtype.as_torch()).as_strided(shape, strides)
