"""`pytile.fuse`: from a function and a call's arguments to a compiled kernel, found again by one lookup."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

import pytile.language as T
from pytile import backends, dependencies, dtypes, ir, pickling, tracebacks
from pytile import target as targets
from pytile.compiled import JITKernel
from pytile.dependencies import Dependencies
from pytile.errors import ArgumentError, CompileError, Error
from pytile.frontend import TensorSpec
from pytile.frontend.bindings import bind
from pytile.frontend.builder import Builder, building
from pytile.frontend.parameters import Parameters
from pytile.frontend.trace import Returns
from pytile.fusion import graph, planning
from pytile.fusion.domain import Parameter, domains
from pytile.fusion.params import TransposeParams, check
from pytile.fusion.schedules import SCHEDULES
from pytile.fusion.tensors import Tensors
from pytile.options import Options
from pytile.runtime import arrays, dynamo, statics
from pytile.runtime.fastpath import MISS
from pytile.target import VECTOR_BYTES, Target
from pytile.tracebacks import entry_point

_ADVICE = (
    "Each new shape or Python number compiles it again: pass numbers that vary as NumPy scalars, such as np.float32(x)"
)


@overload
def fuse(
    function: Callable[..., Any], /, *, tma: bool | None = None, params: TransposeParams | None = None
) -> Fusion: ...
@overload
def fuse(
    *, tma: bool | None = None, params: TransposeParams | None = None
) -> Callable[[Callable[..., Any]], Fusion]: ...
@entry_point
def fuse(
    function: Callable[..., Any] | None = None, /, *, tma: bool | None = None, params: TransposeParams | None = None
) -> Any:
    """Make one kernel of a function that does pointwise operations and permutations on whole arrays.

    `tma=True` uses the copy engine wherever it is legal, and `tma=False` never; the default is whichever
    is faster. `params` replaces the schedule that `plan` would give.
    """
    if tma is not None and type(tma) is not bool:
        raise CompileError(f"tma must be True, False or None, not {tma!r}")
    if params is not None:
        check(params, tma)

    @entry_point
    def decorate(function: Callable[..., Any]) -> Fusion:
        if not callable(function):
            raise CompileError(f"pytile.fuse takes a function, not {function!r}; give its options by keyword")
        return Fusion(function, tma, params)

    return decorate if function is None else decorate(function)


class _Scheduled(NamedTuple):
    """A traced call. `positions` says where the parameters are among its arguments, keywords last."""

    parameters: list[Parameter]
    positions: list[int]
    outputs: list[graph.FusedArray]
    returns: Returns
    plans: list[planning.Plan]
    device: int | None


class Fusion(pickling.NeverCopied):
    """A fused function, with the kernels that it has been compiled to."""

    def __init__(self, function: Callable[..., Any], tma: bool | None, params: TransposeParams | None) -> None:
        self._function, self._tma, self._params = function, tma, params
        self._name = getattr(function, "__name__", "").strip("<>") or "fusion"
        self._lock = threading.RLock()
        self._kernels: dict[Hashable, tuple[JITKernel, list[int], Dependencies]] = {}
        self._compilations = dependencies.Tally(self._name, _ADVICE)
        self._latest: tuple[int, Sequence[Callable[..., Any]], Dependencies] = 0, (), Dependencies(())
        dynamo.tell_torch()
        functools.update_wrapper(self, function, updated=())

    def __reduce__(self) -> tuple[object, ...]:
        return pickling.reduce(self, Fusion, self._function, self._tma, self._params)

    def __repr__(self) -> str:
        return f"<pytile fusion {self._name}>"

    @dynamo.opaque
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        arity, entries, reads = self._latest
        for entry in entries if len(args) == arity and not kwargs and reads.untouched() else ():
            if (result := entry(*args)) is not MISS:
                return result
        try:
            return self._call(args, kwargs)
        except Error as error:
            tracebacks.trim(error)
            raise

    def _call(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Any:
        values = (*args, *kwargs.values())
        key = (None, *kwargs, *map(_key, values))
        known = self._kernels.get(key)
        if known is None and any(isinstance(value, graph.FusedArray) for value in values):  # inside another fusion
            return self._function(*args, **kwargs)
        kernel, positions, reads = known if known and known[2].untouched() else self._compile(key, args, kwargs, None)
        if not kwargs and all(map(arrays.library_of, args)):  # the kernel's entries then check all that the key holds
            self._latest = len(args), kernel._entries, reads
        return kernel(*[values[at] for at in positions])

    @entry_point
    def plan(self, /, *args: object, arch: str | None = None, **kwargs: object) -> TransposeParams:
        """How a call with these arguments is scheduled, on `arch` or else where it would run."""
        target = None if arch is None else targets.named(arch)
        plans = self._schedule(args, kwargs, target).plans
        if not plans:  # every output is empty, and nothing is launched
            return TransposeParams(False, False, False, 1, 1, 1, 1)
        return max(plans, key=lambda plan: plan.domain.size).params

    @entry_point
    def compile(self, /, *args: object, arch: str | None = None, **kwargs: object) -> JITKernel:
        """The kernel that a call would use, without running it. It takes the arrays and NumPy scalars alone."""
        target = None if arch is None else targets.named(arch)
        key = (target, *kwargs, *map(_key, (*args, *kwargs.values())))
        return self._compile(key, args, kwargs, target)[0]

    def _compile(
        self, key: Hashable, args: Sequence[object], kwargs: Mapping[str, object], target: Target | None
    ) -> tuple[JITKernel, list[int], Dependencies]:
        with self._lock:
            change = self._kernels[key][2].changed() if key in self._kernels else ""
            if change or key not in self._kernels:
                scheduled, reads = dependencies.record(
                    lambda: self._schedule(args, kwargs, target), self._function, key
                )
                try:
                    kernel = JITKernel(
                        self._program(scheduled), scheduled.returns, target, Options(), device=scheduled.device
                    )
                except CompileError as error:  # past a limit; a line of the schedule would mean nothing to the user
                    error.loc = graph.definition(self._function)
                    raise
                self._kernels[key] = kernel, scheduled.positions, reads
                self._compilations.add(change)
            return self._kernels[key]

    def _schedule(self, args: Sequence[object], kwargs: Mapping[str, object], target: Target | None) -> _Scheduled:
        values, names = [*args, *kwargs.values()], [*self._positional_names(args, kwargs), *kwargs]
        positions = [at for at, value in enumerate(values) if _is_run_time(value)]
        given = {at: arrays.describe(values[at], names[at]) for at in positions if arrays.library_of(values[at])}
        if not given:
            raise ArgumentError(f"{self._name} needs a NumPy array, or one of another library, among its arguments")
        parameters: list[Parameter] = []
        for at in positions:
            parameter = _array(names[at], given[at]) if at in given else _scalar(names[at], values[at])
            values[at] = graph.Argument(given[at].shape if at in given else (), parameter.dtype, len(parameters))
            parameters.append(parameter)
        outputs, returns = graph.trace(self._function, values[: len(args)], dict(zip(kwargs, values[len(args) :])))
        device = next(iter(given.values())).device
        target = target or backends.choose(device).target
        plans = [planning.plan(domain, target, self._tma, self._params) for domain in domains(outputs, parameters)]
        return _Scheduled(parameters, positions, outputs, returns, plans, device)

    def _positional_names(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[str]:
        try:
            signature = inspect.signature(self._function)
        except ValueError:  # a built-in function
            signature = inspect.signature(lambda *x, **_: None)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self._name}{signature}: {error}") from None
        names: list[str] = []
        for name, parameter in signature.parameters.items():
            is_many = parameter.kind is parameter.VAR_POSITIONAL
            names += [f"{name}[{at}]" for at in range(len(args))] if is_many else [name]
        return names[: len(args)]

    def _program(self, scheduled: _Scheduled) -> ir.Program:
        """Trace the schedules. No `def` could spell the parameters, so they are declared as the front end would."""
        specs = {each.name: each.spec for each in scheduled.parameters}
        declared, loc = Parameters(list(specs), specs, {}, {}), graph.definition(self._function)
        builder = Builder(self._name, loc, declared)
        with building(builder):
            parameters = [
                declared.tensor(name, None) if spec else declared.scalar(name, ir.Var(name, dtype))
                for name, dtype, spec, _ in scheduled.parameters
            ]
            outputs = [
                bind(f"out[{at}]" if scheduled.returns != "one" else "out", None, T.empty(output.shape, output.dtype))
                for at, output in enumerate(scheduled.outputs)
            ]
            for plan in scheduled.plans:
                SCHEDULES[plan.schedule](plan, Tensors(plan.domain, parameters, outputs))
            results = tuple(output.buffer for output in outputs)
            return ir.Program(self._name, *declared.signature(), builder.root.freeze(), results, loc)


def _is_run_time(value: object) -> bool:
    is_number = isinstance(value, np.generic) and not isinstance(value, (str, bytes))
    return is_number or arrays.library_of(value) is not None


def _array(name: str, array: arrays.Array) -> Parameter:
    spec = TensorSpec(array.shape, array.dtype, array.strides)
    return Parameter(name, array.dtype, spec, array.address % VECTOR_BYTES == 0)


def _scalar(name: str, value: Any) -> Parameter:
    dtype = dtypes.lookup(value.dtype)
    if dtype is None:
        raise ArgumentError(f"`{name}` has dtype {value.dtype}, which kernels do not support")
    return Parameter(name, dtype)


def _key(value: Any) -> Hashable:
    """What of an argument the schedule depends on."""
    if arrays.TORCH.owns(value):  # which is asked directly, for speed
        try:
            return arrays.TORCH.fingerprint(value), value.data_ptr() % VECTOR_BYTES > 0
        except RuntimeError:  # it has no plain memory, which `describe` will say
            return None
    if isinstance(value, graph.FusedArray):
        return graph.FusedArray
    if arrays.library_of(value):
        try:
            array = arrays.describe(value, "")
        except ArgumentError:  # which will be raised again, with the parameter's name
            return None
        return array.dtype, array.shape, array.strides, array.address % VECTOR_BYTES > 0, array.device
    if _is_run_time(value):
        return value.dtype
    if isinstance(value, (tuple, list)) and any(map(arrays.library_of, value)):
        raise ArgumentError("a fusion takes each array as an argument of its own; unpack the sequence with *")
    return statics.freeze(value, "an argument")
