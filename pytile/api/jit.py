"""`pytile.compile` and the decorators: from a Python function and a call's arguments to a compiled kernel."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

from pytile import backends, ir
from pytile import target as targets
from pytile.api import dependencies, pickling, shortcuts
from pytile.api.compiled import JITKernel
from pytile.api.launch_sizes import Geometry, History
from pytile.api.pass_configs import options_from
from pytile.api.shortcuts import ARRAY, Match
from pytile.core.options import Options
from pytile.errors import ArgumentError, CompileError
from pytile.frontend import KernelFunction, PrimFunc, TensorSpec
from pytile.runtime import arrays, binding, statics
from pytile.runtime.pysource import PySource
from pytile.runtime.traced import TRACED
from pytile.support.tracebacks import entry_point
from pytile.target import Target

_ADVICE = (
    "Each new static argument compiles it again, and so does each new size that it needs constant, which explain() "
    "shows: declare sizes with T.dynamic, and annotate scalars with a dtype such as T.int32"
)
_REMEMBERED_CALLS = 4096  # distinct shapes per function; one that reads sizes at launch may meet any number
_RETURNS_TO_SWITCH = 4  # which costs every later call a little

OutIdx = int | Sequence[int] | None
PassConfigs = Mapping[str, object] | None
_Traced = tuple[ir.Program, str, tuple[int, ...]]  # with the form of its results, and the positions of its arguments


@entry_point
def compile(
    program: PrimFunc,
    out_idx: OutIdx = None,
    target: str | None = None,
    arch: str | None = None,
    pass_configs: PassConfigs = None,
    **others: object,
) -> JITKernel:
    """Compile a `@T.prim_func`.

    `out_idx` lists the parameters that the kernel allocates and returns instead of taking them.
    `arch`, such as "sm_90a", compiles for that architecture at once, with or without a GPU.
    `target` may be "cuda" or "cuda -arch=sm_90a". The keys of `pass_configs` are in `PassConfigKey`.
    TileLang's other keywords are accepted where they are harmless; docs/running.md lists them.
    """
    if not isinstance(program, PrimFunc):
        hint = "; call its own compile method" if isinstance(program, JITFunction) else ""
        raise CompileError(f"pytile.compile takes a function decorated with @T.prim_func, not {program!r}{hint}")
    return JITKernel(*_finished(program, out_idx), _target(target, arch), options_from(pass_configs, **others))


@overload
def kernel(function: Callable[..., Any], /) -> JITFunction: ...
@overload
def kernel(
    *,
    out_idx: OutIdx = None,
    target: str | None = None,
    arch: str | None = None,
    pass_configs: PassConfigs = None,
    **others: object,
) -> Callable[[Callable[..., Any]], JITFunction]: ...
@entry_point
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    out_idx: OutIdx = None,
    target: str | None = None,
    arch: str | None = None,
    pass_configs: PassConfigs = None,
    **others: object,
) -> Any:
    """Make a function a kernel. The keywords are those of `pytile.compile`.

    If the function holds `T.Kernel`, a call compiles it once for those static arguments and shapes,
    and runs it. If it returns a `@T.prim_func`, a call returns that program compiled.
    """
    named, options = _target(target, arch), options_from(pass_configs, **others)

    @entry_point
    def decorate(function: Callable[..., Any]) -> JITFunction | JITKernel:
        if isinstance(function, PrimFunc):
            return JITKernel(*_finished(function, out_idx), named, options)
        if not callable(function):
            raise CompileError(f"pytile.kernel decorates a function, not {function!r}; give its options by keyword")
        return JITFunction(KernelFunction(function), out_idx, named, options)

    return decorate if function is None else decorate(function)


jit = kernel


class JITFunction(pickling.NeverCopied):
    """A decorated function, with the kernels that it has been compiled to."""

    # Calls go straight to a generated function that has the decorated one's signature.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(self, front: KernelFunction, out_idx: OutIdx, target: Target | None, options: Options) -> None:
        self._front, self._function = front, front.function
        self._out_idx, self._target, self._options = out_idx, target, options
        if out_idx is not None and not self._front.is_factory:
            raise CompileError(
                f"out_idx is for a function that returns a @T.prim_func; in {self._front.name}, "
                "make outputs with T.empty and return them"
            )
        self._names = tuple(self._front.signature.parameters)
        self._keyed = [(at, name) for at, name in enumerate(self._names) if name not in self._front.scalar_parameters]
        self._lock = threading.RLock()
        self._by_statics: dict[Hashable, list[Match]] = {}
        self._by_call: dict[Hashable, Match] = {}
        self._histories: dict[Hashable, History] = {}
        self._compilations = dependencies.Tally(front.name, _ADVICE)
        self._latest: Match | None = None
        self._switch: shortcuts.Switch | None = None
        self._returns = 0  # to a kernel other than the last
        self._is_revised = False
        self._is_lazy = False  # whether new kernels are only traced, for the tuner to lower elsewhere or not at all
        self._forget_shortcut()
        functools.update_wrapper(self, self._function, updated=())

    def _forget_shortcut(self) -> None:
        self.__call__ = self._dispatcher()

    def __reduce__(self) -> tuple[object, ...]:
        return pickling.reduce(self, _decorated, self._function, self._out_idx, self._target, self._options)

    def __repr__(self) -> str:
        return f"<pytile kernel {self._front.name}>"

    def _repr_html_(self) -> str | None:
        """In a notebook: the kernel that was compiled last, while a call could still use it."""
        latest = self._latest
        return latest.kernel._repr_html_() if latest and not latest.reads.broken() else None

    @entry_point
    def compile(self, /, *args: object, **kwargs: object) -> JITKernel:
        """The kernel that a call would use, without running it.

        Annotated tensors and run-time scalars may be left out. Keywords that name no parameter give `T.const` sizes.
        """
        if self._front.is_factory:
            return self(*args, **kwargs)
        sizes: dict[str, Any] = {name: kwargs.pop(name) for name in list(kwargs) if name not in self._names}
        try:
            bound = self._front.signature.bind_partial(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self._front.name}.compile: {error}") from None
        bound.apply_defaults()
        for name in self._names:
            if name not in {*bound.arguments, *self._front.scalar_parameters, *self._front.tensor_parameters}:
                raise ArgumentError(f"{self._front.name}.compile is missing `{name}`")
        key = tuple(_call_key(bound.arguments.get(name, ARRAY), name) for _, name in self._keyed)
        return self._match((key, statics.freeze(sizes, "a size")), dict(bound.arguments), sizes).kernel

    def _stands(self, /, *args: object, **kwargs: object) -> bool:
        """Trace this call if need be, and say whether no change to what the function reads has altered a program."""
        try:
            self.compile(*args, **kwargs)
        except CompileError:
            return False
        return not self._is_revised

    def _dispatcher(
        self, shortcut: Callable[[PySource], None] = lambda source: None, otherwise: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """A function that leaves the binding of arguments to Python, and first tries what `shortcut` prints."""
        return shortcuts.dispatcher(self._front, shortcut, otherwise or self._resolve)

    def _resolve(self, *values: object) -> Any:
        """Serve a call that is unlike the last one."""
        key = tuple([_call_key(values[at], name) for at, name in self._keyed])
        match = known = self._by_call.get(key)
        if match is None or not match.reads.untouched():
            match = self._match(key, dict(zip(self._names, values)), {})
        kernel = match.kernel
        result = kernel if self._front.is_factory else kernel(*[values[at] for at in match.positions])
        if match.dispatch is None or match.has_entry != bool(kernel._entries):
            match.has_entry, match.dispatch = bool(kernel._entries), self._dispatcher(match.print_shortcut)
        elif match is known and match.has_entry and match.dispatch is not self.__call__ and not self._switch:
            self._returns += 1
            if self._returns >= _RETURNS_TO_SWITCH:
                given = [name for name in match.keys if name not in match.examples]
                self._switch = shortcuts.Switch(self._front, given, self._resolve)
        is_listed = self._switch and self._switch.learn(values, match.dispatch)
        self.__call__ = self._switch.dispatch if self._switch and is_listed else match.dispatch
        return result

    def _match(self, key: Hashable, arguments: dict[str, object], sizes: dict[str, int]) -> Match:
        with self._lock:
            match = self._by_call.get(key)
            if match is None or match.reads.changed():
                match = self._find_or_compile(arguments, sizes)
            if len(self._by_call) >= _REMEMBERED_CALLS:
                self._by_call.clear()
                self._switch = None
                slots = self._by_statics.items()
                self._by_statics = {slot: some for slot, some in slots if not all(m.kernel._shared for m in some)}
            self._by_call[key] = match
            return match

    def _static_key(self, name: str, value: Any) -> Hashable:
        if TRACED.owns(value) and not value.shape and _is_for_python(self._front.signature.parameters[name]):
            raise ArgumentError(
                f"`{name}` is a static argument, but JAX is tracing it; name it in jax.jit's static_argnames, "
                "or annotate it with a dtype such as T.int32"
            )
        is_tensor = arrays.library_of(value) or (name in self._front.tensor_parameters and value is not None)
        return ARRAY if is_tensor and not self._front.is_factory else statics.freeze(value, name)

    def _find_or_compile(self, arguments: dict[str, object], sizes: dict[str, int]) -> Match:
        static = {name: self._static_key(name, arguments.get(name, ARRAY)) for _, name in self._keyed}
        device = None if self._front.is_factory else arrays.device_among(arguments)
        target = self._target or backends.choose(device).target
        geometry = Geometry.of({name: _spec(arguments[name], name) for name in self._untyped(arguments, static)})
        slot = tuple(static.values()), target, geometry
        stand_ins = {**dict.fromkeys(self._front.scalar_parameters, 0), **arguments}
        is_call = not sizes and len(stand_ins) == len(self._names)
        any_fits = self._front.is_factory or not is_call
        matches = self._by_statics.setdefault(slot, [])
        fitting = [
            (match, match.reads.changed())
            for match in matches
            if any_fits or match.kernel._accepts([stand_ins[self._names[at]] for at in match.positions])
        ]
        for match, change in fitting:
            if is_call and not change:
                return match

        examples = {name: arguments.get(name) for name in static if static[name] is not ARRAY}  # no array is kept
        own = {name: value for name, value in examples.items() if statics.has_identity(value)}
        (program, returns, positions), reads = dependencies.record(
            lambda: self._call_factory(arguments) if self._front.is_factory else self._trace(arguments, sizes, static),
            self._function,
            tuple(key for name, key in static.items() if name not in own),
            {**self._front.surroundings, **own},
            is_captured=not self._front.is_factory,
        )
        for match, _ in fitting:
            if match.kernel._returns == returns and dependencies.same_program(match.kernel._program, program):
                match.reads.renew(reads)
                return match

        kernel, is_compiled = JITKernel(program, returns, self._target, self._options, device=device, lazy=True), True
        if geometry.numbers and kernel._options.launch_sizes:
            family = *slot[:2], geometry.kinds, kernel._options
            history = self._histories.setdefault(family, History(geometry, target))
            is_compiled = history.serve(
                kernel, geometry, reads, lambda specs: self._trace(arguments, sizes, static, specs)[0], self._is_lazy
            )
        elif not self._is_lazy:
            kernel._lower()
        self._latest = match = Match(self._front, kernel, positions, reads, examples, static)
        outdated = [old for old, change in fitting if change and is_call]
        matches[:] = [*(old for old in matches if old not in outdated), match]
        if is_compiled:
            self._compilations.add(next((change for _, change in fitting if change), ""))
        self._is_revised |= any(change for _, change in fitting)
        return match

    def _untyped(self, arguments: dict[str, object], static: dict[str, Any]) -> list[str]:
        """The parameters that take the shapes of their arrays."""
        front = self._front
        names = (name for name, key in static.items() if key is ARRAY and name in arguments)
        return [name for name in names if name not in front.typed_parameters and name not in front.pointer_parameters]

    def _call_factory(self, arguments: dict[str, Any]) -> _Traced:
        bound = self._front.signature.bind_partial()
        bound.arguments.update(arguments)
        with self._front.surroundings.lent():
            program = self._function(*bound.args, **bound.kwargs)
        if not isinstance(program, PrimFunc):
            raise CompileError(f"{self._front.name} must return a @T.prim_func, not {type(program).__name__}")
        return *_finished(program, self._out_idx), ()

    def _trace(
        self,
        arguments: dict[str, object],
        sizes: dict[str, int],
        static: dict[str, Any],
        specs: Mapping[str, TensorSpec] | None = None,
    ) -> _Traced:
        """`specs` stand in for some of the arrays."""
        traced = dict(arguments)
        for name, value in arguments.items():
            if name in self._front.pointer_parameters and isinstance(value, numbers.Integral):
                traced[name] = None  # an address says nothing of the type
            elif static.get(name) is ARRAY:
                traced[name] = specs[name] if specs and name in specs else _spec(value, name)
        program, returns = self._front.trace(traced, sizes)
        return program, returns, tuple(self._names.index(param.name) for param in program.params)


def _decorated(function: object, out_idx: OutIdx, target: Target | None, options: Options) -> JITFunction:
    return JITFunction(KernelFunction(function), out_idx, target, options)


def _spec(value: object, name: str) -> TensorSpec:
    array = arrays.describe(value, name)
    return TensorSpec(array.shape, array.dtype, array.strides)


def _is_for_python(parameter: inspect.Parameter) -> bool:
    names = {getattr(parameter.annotation, "__name__", str(parameter.annotation)), type(parameter.default).__name__}
    return not names.isdisjoint(("int", "float", "bool"))


def _call_key(value: object, name: str) -> Hashable:
    library = None if type(value) in statics.PLAIN else arrays.library_of(value)
    return library.fingerprint(value) if library else statics.freeze(value, name)


def _target(target: object, arch: object) -> Target | None:
    if target is not None and target not in ("auto", "cuda"):
        if not isinstance(target, str) or not target.startswith("cuda -arch="):
            raise CompileError(f'target must be "cuda" or like "cuda -arch=sm_90a", not {target!r}')
        in_target = target.removeprefix("cuda -arch=")
        if arch not in (None, in_target):
            raise CompileError(f"target={target!r} and arch={arch!r} name different architectures")
        arch = in_target
    return None if arch is None else targets.named(arch)


def _finished(function: PrimFunc, out_idx: OutIdx) -> tuple[ir.Program, str]:
    """The program to compile, and the form of its results."""
    program = _with_outputs(function.program, out_idx)
    return program, function.returns if program is function.program else "one" if len(program.results) == 1 else "list"


def _with_outputs(program: ir.Program, out_idx: Any) -> ir.Program:
    """The program that allocates and returns the parameters at `out_idx`."""
    indices = [] if out_idx is None else out_idx if isinstance(out_idx, (list, tuple, range)) else [out_idx]
    if not indices:
        return program

    def refuse(problem: str) -> CompileError:
        return CompileError(f"out_idx={out_idx!r}: {problem}", program.loc)

    if program.results:
        raise refuse(f"{program.name} returns results of its own")
    outputs: list[ir.Buffer] = []
    for index in indices:
        if isinstance(index, bool) or not isinstance(index, numbers.Integral):
            raise refuse("give an int or a list of ints")
        if not -len(program.params) <= int(index) < len(program.params):
            raise refuse(f"{program.name} has {len(program.params)} parameters")
        param = program.params[int(index)]
        if not isinstance(param, ir.Buffer) or not binding.is_dense(param):
            raise refuse(f"`{param.name}` is not a contiguous tensor, so it cannot be allocated")
        if param in outputs:
            raise refuse(f"`{param.name}` is listed twice")
        outputs.append(param)
    params = tuple(param for param in program.params if param not in outputs)
    supplied = {size for p in params for size in (p.shape + p.strides if isinstance(p, ir.Buffer) else (p,))}
    for size in program.sizes:
        if size not in supplied:
            raise refuse(f"no remaining parameter gives the size {size.name}")
    allocations = tuple(ir.Allocate(buffer, loc=program.loc) for buffer in outputs)
    return dataclasses.replace(program, params=params, body=allocations + program.body, results=tuple(outputs))
