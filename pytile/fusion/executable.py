"""Compile a graph: one kernel for each way in which its arguments lie in memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytile.language as T
from pytile import backends, ir
from pytile.api.compiled import JITKernel
from pytile.core.options import Options
from pytile.errors import ArgumentError, CompileError, Loc
from pytile.frontend import TensorSpec
from pytile.frontend.bindings import bind
from pytile.frontend.builder import Builder, building
from pytile.frontend.parameters import Parameters
from pytile.frontend.trace import Returns
from pytile.fusion import derivatives, planning
from pytile.fusion.derivatives import Derived
from pytile.fusion.domain import Parameter, domains
from pytile.fusion.graph import Argument, Graph
from pytile.fusion.params import TransposeParams
from pytile.fusion.schedules import SCHEDULES
from pytile.fusion.sharing import Family
from pytile.fusion.tensors import Tensors
from pytile.runtime import arrays, dynamo
from pytile.target import VECTOR_BYTES, Target


class Executable:
    """A graph, with its kernels, and those derived from it. Its methods take the graph's arguments."""

    def __init__(
        self,
        name: str,
        loc: Loc,
        graph: Graph,
        returns: Returns,
        tma: bool | None,
        params: TransposeParams | None,
        family: Family,
    ) -> None:
        self.cause: str | None = None  # what the function reads, if a change made it; None where no count is kept
        self._family = family
        self.name, self.loc, self.graph, self.returns = name, loc, graph, returns
        self._derived: dict[Hashable, Any] = {}
        self._tma, self._params = tma, params
        self._lock = threading.RLock()
        self._kernels: dict[Hashable, JITKernel] = {}

    @dynamo.opaque
    def __call__(self, *values: Any) -> Any:
        return self.kernel(values, tuple(map(layout_of, values)))(*values)

    def computes_as(self, other: Executable) -> bool:
        return self.returns == other.returns and self.graph.structure() == other.graph.structure()

    def __repr__(self) -> str:
        return self.name

    def packed(self, results: Sequence[Any]) -> Any:
        """One array for each output, in the form in which the function returns them."""
        return results[0] if self.returns == "one" else list(results) if self.returns == "list" else tuple(results)

    def derivative(self, derive: Callable[..., Derived], *how: Hashable) -> tuple[Executable, Derived]:
        """`derive` is `derivatives.forward` or `derivatives.reverse`, and `how` has its other arguments."""
        if (derive, how) not in self._derived:
            with self.located():
                derived = derive(self.graph, *how)
            self._derived[derive, how] = self._relative(derive.__name__, derived.graph), derived
        return self._derived[derive, how]

    def batched(self, positions: tuple[int, ...], size: int) -> tuple[Executable, tuple[int | None, ...]]:
        """As `derivatives.batched` has it; and for each output 0, if it has the batch's axis, or else None."""
        if (positions, size) not in self._derived:
            graph = derivatives.batched(self.graph, positions, size)
            axes = tuple(None if new is old else 0 for new, old in zip(graph.outputs, self.graph.outputs))
            self._derived[positions, size] = self._relative("batched", graph), axes
        return self._derived[positions, size]

    def _relative(self, suffix: str, graph: Graph) -> Executable:
        """The executable of a graph that was made from this one. A schedule that was chosen by hand is not its."""
        return Executable(f"{self.name}_{suffix}", self.loc, graph, "tuple", self._tma, None, self._family)

    def kernel(self, values: Sequence[Any], key: Hashable, target: Target | None = None) -> JITKernel:
        """`key` must hold the `layout_of` each value."""
        if kernel := self._kernels.get((key, target)):
            return kernel
        with self._lock, self.located():
            if (key, target) not in self._kernels:
                parameters, device = self._parameters(values), _device(values)
                schedule = partial(self._program, target=(actual := target or backends.choose(device).target))
                program = schedule(self.graph, parameters)
                kernel = JITKernel(program, self.returns, target, Options(), device=device, lazy=True)
                if self._family.serve(kernel, self.graph, parameters, actual, schedule) and self.cause is not None:
                    self._family.compilations.add(self.cause)
                self._kernels[key, target] = kernel
            return self._kernels[key, target]

    def plans(self, values: Sequence[Any], target: Target | None) -> list[planning.FusionPlan]:
        with self.located():
            return self._plans(self.graph, self._parameters(values), target or backends.choose(_device(values)).target)

    def _plans(self, graph: Graph, parameters: list[Parameter], target: Target) -> list[planning.FusionPlan]:
        return [planning.plan(domain, target, self._tma, self._params) for domain in domains(graph, parameters)]

    @contextmanager
    def located(self) -> Iterator[None]:
        """Blame the function for an error, as a line of the schedule would mean nothing to the user."""
        try:
            yield
        except CompileError as error:
            error.loc = self.loc
            raise

    def _parameters(self, values: Sequence[Any]) -> list[Parameter]:
        return [_parameter(argument, value) for argument, value in zip(self.graph.arguments, values, strict=True)]

    def _program(self, graph: Graph, parameters: list[Parameter], target: Target) -> ir.Program:
        """Trace the schedules. No `def` could spell the parameters, so they are declared as the front end would."""
        specs, plans = {each.name: each.spec for each in parameters}, self._plans(graph, parameters, target)
        declared = Parameters(list(specs), specs, {}, {})
        builder = Builder(self.name, self.loc, declared)
        with building(builder):
            inputs = [
                declared.tensor(name, None) if spec else declared.scalar(name, ir.Var(name, dtype))
                for name, dtype, spec, _ in parameters
            ]
            outputs = [
                bind(f"out[{at}]" if self.returns != "one" else "out", None, T.empty(output.shape, output.dtype))
                for at, output in enumerate(graph.outputs)
            ]
            for plan in plans:
                SCHEDULES[plan.schedule](plan, Tensors(plan.domain, inputs, outputs, self.loc))
            results = tuple(output.buffer for output in outputs)
            return ir.Program(self.name, *declared.signature(), builder.root.freeze(), results, self.loc)


def where(flags: Iterable[object]) -> tuple[int, ...]:
    """The positions of those that are true."""
    return tuple(at for at, flag in enumerate(flags) if flag)


def layout_of(value: Any) -> Hashable:
    """What of an array or a NumPy scalar a kernel depends on."""
    if arrays.TORCH.owns(value):  # which is asked directly, for speed
        try:
            return arrays.TORCH.fingerprint(value), value.data_ptr() % VECTOR_BYTES > 0
        except RuntimeError:  # it has no plain memory: torch.func will unwrap it, or else `describe` will say so
            return arrays.TORCH.fingerprint(value)
    if not arrays.library_of(value):
        return value.dtype
    try:
        array = arrays.describe(value, "")
    except ArgumentError:  # which will be raised again, with the parameter's name
        return None
    return array.dtype, array.shape, array.strides, array.address % VECTOR_BYTES > 0, array.device


def _parameter(argument: Argument, value: Any) -> Parameter:
    if not arrays.library_of(value):
        return Parameter(argument.label, argument.dtype)
    array = arrays.describe(value, argument.label)
    spec = TensorSpec(argument.shape, argument.dtype, array.strides)
    return Parameter(argument.label, argument.dtype, spec, array.address % VECTOR_BYTES == 0)


def _device(values: Sequence[Any]) -> int | None:
    return next(arrays.describe(value, "").device for value in values if arrays.library_of(value))
