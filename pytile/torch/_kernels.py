"""Each kind of kernel behind one interface: its parameters, its program for given arguments, and a way to run it."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytile import ir
from pytile.api.compiled import JITKernel
from pytile.api.jit import JITFunction, compile
from pytile.autotuner._space import samples
from pytile.autotuner._tuned import TunedFunction
from pytile.core.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend import PrimFunc, TensorSpec
from pytile.frontend.parameters import TensorType
from pytile.fusion import graph
from pytile.fusion.fused import Fusion, Trace

Arguments = Mapping[str, Any]


class Kernel(ABC):
    function: Any
    name: str
    signature: inspect.Signature
    scalars: Mapping[str, DType] = {}  # the run-time scalars
    tensors: frozenset[str] = frozenset()  # the parameters that are declared to be tensors
    typed: frozenset[str] = frozenset()  # those of them whose declarations give a shape and a dtype

    @abstractmethod
    def trace(self, arguments: Arguments, size: int | None = None) -> ir.Program:
        """The program for arguments whose arrays are `TensorSpec`s. With a `size` for all T.const, `typed` may lack."""

    def prepare(self, arguments: Arguments) -> tuple[JITKernel, Callable[[], Any]]:
        """The compiled kernel for a call, and a function that makes the call."""
        return self._spread(self.function.compile, arguments)(), self._spread(self.function, arguments)

    def _spread(self, function: Callable[..., Any], arguments: Arguments) -> Callable[[], Any]:
        parameters = self.signature.parameters.values()
        values = {each.name: arguments.get(each.name, each.default) for each in parameters}
        named = {each.name: values.pop(each.name) for each in parameters if each.kind is each.KEYWORD_ONLY}
        return functools.partial(function, *values.values(), **named)


def adapt(kernel: object, example: Sequence[object] | None = None) -> Kernel | None:
    if isinstance(kernel, PrimFunc):
        kernel = compile(kernel)
    if isinstance(kernel, JITKernel):
        return _Compiled(kernel)
    if isinstance(kernel, Fusion):
        return Fused(kernel)
    if isinstance(kernel, TunedFunction):
        return _Tuned(kernel, example)
    return _Decorated(kernel) if isinstance(kernel, JITFunction) else None


class _Compiled(Kernel):
    def __init__(self, kernel: JITKernel) -> None:
        self.function, self.name, params = kernel, kernel._program.name, kernel._program.params
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.signature = inspect.Signature([inspect.Parameter(param.name, kind) for param in params])
        self.scalars = {param.name: param.dtype for param in params if isinstance(param, ir.Var)}
        self.tensors = self.typed = frozenset(self.signature.parameters).difference(self.scalars)

    def trace(self, arguments: Arguments, size: int | None = None) -> ir.Program:
        return self.function._program

    def prepare(self, arguments: Arguments) -> tuple[JITKernel, Callable[[], Any]]:
        return self.function, functools.partial(self.function, *arguments.values())


class _Decorated(Kernel):
    def __init__(self, function: JITFunction | TunedFunction) -> None:
        self.function, front = function, function._front
        if front.is_factory:
            raise CompileError(f"{front.name} makes kernels; call it, and register the kernel that it returns")
        self.name, self.signature, self.tensors = front.name, front.signature, front.tensor_parameters
        self.scalars, self.typed = front.scalar_types, front.typed_parameters

    def trace(self, arguments: Arguments, size: int | None = None) -> ir.Program:
        front = self.function._front
        return (front.trace(arguments) if size is None else front.sketch(arguments, size)).program


class _Tuned(_Decorated):
    """Its tunable parameters are not the operator's. It is traced in its first configuration."""

    def __init__(self, function: TunedFunction, example: Sequence[object] | None) -> None:
        super().__init__(function)
        parameters = self.signature.parameters
        given = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        try:
            choices = function._configs_for(example or (), {}, {**given, **dict(zip(parameters, example or ()))})
        except TypeError as error:
            raise CompileError(f"the configs of {self.name} depend on its arguments; give them as `example`") from error
        configs = samples(choices)
        tunable = {name for config in configs for name in config}
        first = given | configs[0]
        self._first = {name: first[name] for name in tunable.intersection(parameters, first)}
        self.signature = inspect.Signature([each for name, each in parameters.items() if name not in tunable])

    def trace(self, arguments: Arguments, size: int | None = None) -> ir.Program:
        return super().trace({**self._first, **arguments}, size)

    def _spread(self, function: Callable[..., Any], arguments: Arguments) -> Callable[[], Any]:
        return functools.partial(function, **arguments)


class Fused(Kernel):
    def __init__(self, fusion: Fusion) -> None:
        self.function, self.name, self.signature = fusion, fusion._name, inspect.signature(fusion._function)

    def trace(self, arguments: Arguments, size: int | None = None) -> ir.Program:
        """A program with the right parameters and results, and no body."""
        specs = {name: value for name, value in arguments.items() if isinstance(value, TensorSpec)}
        symbols = {name: graph.Argument(name, spec.shape, spec.dtype) for name, spec in specs.items()}
        call = self._spread(
            lambda *args, **kwargs: graph.trace(self.function._function, args, kwargs), {**arguments, **symbols}
        )
        params = tuple(TensorType.of(spec.shape, spec.dtype).buffer(name) for name, spec in specs.items())
        results = tuple(TensorType.of(output.shape, output.dtype).buffer("out") for output in call()[0].outputs)
        return ir.Program(self.name, params, (), (), results)

    def traced(self, arguments: Arguments) -> Trace:
        return self._spread(lambda *args, **kwargs: self.function._trace(args, kwargs), arguments)()
