"""`pytile.fuse`: from a function and a call's arguments to a compiled kernel, found again by one lookup."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from pytile import target as targets
from pytile.api import dependencies, pickling
from pytile.api.compiled import JITKernel
from pytile.api.dependencies import Dependencies
from pytile.errors import ArgumentError, CompileError, Error
from pytile.fusion import graph
from pytile.fusion.executable import Executable, layout_of
from pytile.fusion.params import TransposeParams, check
from pytile.fusion.sharing import Family
from pytile.runtime import arrays, autograd, dynamo, statics
from pytile.runtime.fastpath import MISS
from pytile.runtime.library import dtype_of
from pytile.runtime.traced import TRACED
from pytile.support import tracebacks
from pytile.support.tracebacks import entry_point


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

    `tma=True` uses TMA wherever it is legal, and `tma=False` never; the default is whichever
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


class Trace(NamedTuple):
    """A run of the function. `positions` says where the graph's arguments are among the call's, keywords last."""

    executable: Executable
    positions: list[int]
    reads: Dependencies

    def pick(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        values = (*args, *kwargs.values())
        return [values[at] for at in self.positions]


class Fusion(pickling.NeverCopied):
    """A fused function, with the kernels that it has been compiled to."""

    def __init__(self, function: Callable[..., Any], tma: bool | None, params: TransposeParams | None) -> None:
        self._function, self._tma, self._params = function, tma, params
        self._name = getattr(function, "__name__", "").strip("<>") or "fusion"
        self._lock = threading.RLock()
        self._traces: dict[Hashable, Trace] = {}
        self._was_redefined = False
        self._family = Family(self._name)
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
        values, key = (*args, *kwargs.values()), _call_key(args, kwargs)
        known = self._traces.get(key)
        if known is None and any(isinstance(value, graph.FusedArray) for value in values):  # inside another fusion
            return self._function(*args, **kwargs)
        executable, positions, reads = known if known and known.reads.untouched() else self._trace(args, kwargs)
        arguments = [values[at] for at in positions]
        if autograd.may_differentiate(arguments):
            from pytile.fusion import gradients

            return gradients.call(executable, arguments)
        if TRACED.among(arguments):
            from pytile.fusion import jax_rules

            return jax_rules.call(executable, arguments)
        kernel = executable.kernel(arguments, key)
        if not kwargs and all(map(arrays.library_of, args)):  # the kernel's entries then check all that the key holds
            self._latest = len(args), kernel._entries, reads
        return kernel(*arguments)

    @entry_point
    def plan(self, /, *args: object, arch: str | None = None, **kwargs: object) -> TransposeParams:
        """How a call with these arguments is scheduled, on `arch` or else where it would run."""
        target, trace = None if arch is None else targets.named(arch), self._trace(args, kwargs)
        plans = trace.executable.plans(trace.pick(args, kwargs), target)
        if not plans:  # every output is empty, and nothing is launched
            return TransposeParams(False, False, False, 1, 1, 1, 1)
        return max(plans, key=lambda plan: plan.domain.size).params

    @entry_point
    def compile(self, /, *args: object, arch: str | None = None, **kwargs: object) -> JITKernel:
        """The kernel that a call would use, without running it. It takes the arrays and NumPy scalars alone."""
        target, trace = None if arch is None else targets.named(arch), self._trace(args, kwargs)
        return trace.executable.kernel(trace.pick(args, kwargs), _call_key(args, kwargs), target)

    def _trace(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Trace:
        key = _call_key(args, kwargs)
        with self._lock:
            old = self._traces.get(key)
            change = old.reads.changed() if old else ""
            if change or not old:
                (new, positions), reads = dependencies.record(
                    lambda: self._run_function(args, kwargs), self._function, key
                )
                if old and old.executable.computes_as(new):
                    old.reads.renew(reads)
                else:
                    self._traces[key] = Trace(new, positions, reads)
                    self._was_redefined |= bool(old)
                    new.cause = change
            return self._traces[key]

    def _may_have_changed(self, latest: Trace) -> bool:
        """Whether a change to what the function reads may have made some earlier call compute something else."""
        with self._lock:
            others = (trace for trace in self._traces.values() if trace.executable is not latest.executable)
            return self._was_redefined or any(trace.reads.changed() for trace in others)

    def _run_function(self, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Executable, list[int]]:
        values, names = [*args, *kwargs.values()], [*self._positional_names(args, kwargs), *kwargs]
        positions = [at for at, value in enumerate(values) if _is_run_time(value)]
        if not any(map(arrays.library_of, values)):
            raise ArgumentError(f"{self._name} needs a NumPy array, or one of another library, among its arguments")
        for at in positions:
            values[at] = _argument(names[at], values[at])
        traced, returns = graph.trace(self._function, values[: len(args)], dict(zip(kwargs, values[len(args) :])))
        loc = graph.definition(self._function)
        return Executable(self._name, loc, traced, returns, self._tma, self._params, self._family), positions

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


def _is_run_time(value: object) -> bool:
    is_number = isinstance(value, np.generic) and not isinstance(value, (str, bytes))
    return is_number or arrays.library_of(value) is not None


def _argument(name: str, value: Any) -> graph.Argument:
    if arrays.library_of(value) and not autograd.is_transformed(value):  # which has no memory until it is unwrapped
        array = arrays.describe(value, name)
        return graph.Argument(name, array.shape, array.dtype)
    return graph.Argument(name, tuple(value.shape), dtype_of(value.dtype, name))


def _call_key(args: Sequence[object], kwargs: Mapping[str, object]) -> Hashable:
    return tuple(kwargs), *map(_key, args), *map(_key, kwargs.values())


def _key(value: Any) -> Hashable:
    """What of an argument the graph and its schedule depend on."""
    if isinstance(value, graph.FusedArray):
        return graph.FusedArray
    if arrays.TORCH.owns(value) or _is_run_time(value):  # torch is asked first, for speed
        return layout_of(value)
    if isinstance(value, (tuple, list)) and any(map(arrays.library_of, value)):
        raise ArgumentError("a fusion takes each array as an argument of its own; unpack the sequence with *")
    return statics.freeze(value, "an argument")
