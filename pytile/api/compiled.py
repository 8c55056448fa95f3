"""A compiled kernel: calling it, and looking at what it compiled to."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pytile import backends, codegen, ir, lower
from pytile.api import by_address, tile_sizes, traced_scalars
from pytile.backends.specialisation import Specialisation
from pytile.core.options import Options, Variant
from pytile.display import explain
from pytile.errors import ArgumentError, CompileError, Error
from pytile.frontend import externs
from pytile.profiler import Profiler, TensorSupplyType
from pytile.runtime import autograd, binding, checks, dynamo, fastpath
from pytile.runtime.binding import Call, NeedsWide, Signature
from pytile.runtime.driver import Device
from pytile.runtime.fastpath import MISS
from pytile.runtime.nvrtc import Resources
from pytile.runtime.traced import TRACED
from pytile.support import tracebacks
from pytile.support.tracebacks import entry_point
from pytile.target import Target

# How the list of a program's results is returned.
_RESULT_FORMS: dict[str, Callable[[list[Any]], Any]] = {
    "none": lambda results: None,
    "one": operator.itemgetter(0),
    "tuple": tuple,
    "list": list,
}
_Prepared = tuple[Signature, Call, backends.Backend, Specialisation]


class JITKernel:
    """A kernel ready to call. `pytile.compile` and the decorators make these.

    Unaligned, overlapping and very large arguments each get code of their own, compiled when first
    needed. The methods that show code show it for aligned arguments that do not overlap.
    """

    __module__ = "pytile"

    # What `pytile.autotune` found, on a kernel that it chose. Times are in milliseconds.
    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None
    trials: tuple[Any, ...] = ()

    def __init__(
        self,
        program: ir.Program,
        returns: str,
        target: Target | None,
        options: Options,
        *,
        device: int | None = None,
        lazy: bool = False,
    ) -> None:
        """The program is lowered at once, unless `lazy`: for `target`, or else for `device`, the GPU of its arrays."""
        self._program, self._target, self._device = program, target, device
        self._options = options.over(program.options)
        self._complete = externs.with_flags(program, self._options)  # files are read once, for all the variants
        self._returns, self._pack_results = returns, _RESULT_FORMS[returns]
        self._arity = len(program.params)
        self._always_wide = self._options.wide or binding.is_always_wide(program)
        self._lock = threading.RLock()
        self._signatures: dict[bool, Signature] = {}
        self._specialisations: dict[tuple[Target, Variant], Specialisation] = {}
        self._adapted: dict[object, JITKernel] = {}
        self._sized_tiles = tile_sizes.sized_tiles(program)
        self._by_shapes: dict[tile_sizes.Shapes, JITKernel | None] = {}
        self._entries: list[Callable[..., Any]] = []
        self._entry_keys: set[object] = set()
        self._shared: JITKernel | None = None  # reads some sizes at launch, and runs the calls that this one accepts
        self._notes: tuple[ir.Remark, ...] = ()  # on those sizes
        dynamo.tell_torch()
        if not lazy:
            self._lower()

    @dynamo.opaque
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        try:
            if kwargs or len(args) != self._arity:
                args = tuple(self._arrange(args, **kwargs))
            for entry in self._entries:
                result = entry(*args)
                if result is not MISS:
                    return result
            if (other := self._taking(args)) is not self:
                return other(*args)
            if TRACED.among(args):
                return self._stage(args)
            if autograd.in_forward_mode():
                autograd.refuse_tangents(self._program.name, {each.name: arg for each, arg in self._used(args).items()})
            return self._run_recorded(args) if autograd.is_recording(args) else self._run(*self._prepare(args))
        except Error as error:  # as `entry_point` does, without the cost of its call
            tracebacks.trim(error)
            raise

    def __reduce__(self) -> tuple[object, ...]:
        findings = {name: getattr(self, name) for name in ("config", "latency", "ref_latency", "trials")}
        return JITKernel, (self._program, self._returns, self._target, self._options), findings

    def __repr__(self) -> str:
        return f"<pytile.JITKernel {self._program.name}({', '.join(param.name for param in self._program.params)})>"

    def _repr_html_(self) -> str:
        """In a notebook: the signature, each launch's cost, the remarks, the layouts and the CUDA."""
        from pytile.display import sections

        return sections.page(self._usual(), (self._shared or self)._program, self.config, self.latency, self._notes)

    def get_kernel_source(self) -> str:
        """The generated CUDA, with a `#line` wherever the Python line changes."""
        return codegen.without_repeated_lines(self._usual().source)

    @entry_point
    def get_ptx(self) -> str:
        """What NVRTC makes of the generated CUDA."""
        return self._usual().binary().ptx

    @entry_point
    def explain(self) -> str:
        """Print and return each launch's size and cost, and the compiler's choices line by line."""
        text = explain.explain(self._usual(), (self._shared or self)._program, self._notes)
        print(text)
        return text

    @property
    def remarks(self) -> tuple[ir.Remark, ...]:
        """The choices that `explain` prints, each with a `loc`, a `text`, and whether it is a `fallback`."""
        return *self._notes, *self._usual().remarks

    @entry_point
    def resources(self) -> dict[str, Resources]:
        """The registers, stack, spills and ptxas warnings of each launch, by the name of its function."""
        return self._usual().binary().resources()

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        """An object that times this kernel, and checks it against a reference, on random inputs."""
        return Profiler(self, tensor_supply_type)

    def _lower(self) -> None:
        code = self._usual()
        if self._target is not None:
            code.binary()

    def _survey(self, target: Target, checks: bool = True) -> tuple[lower.Sized, ...]:
        return lower.survey(self._signature(self._always_wide).program, target, self._options, checks)

    def _accepts(self, args: Sequence[object]) -> bool:
        """Whether the tensors have the declared types, shapes and strides. A bad scalar is an error even here."""
        if (other := self._taking(args)) is not self:
            return other._accepts(args)
        for param, value in zip(self._program.params, args):
            if isinstance(param, ir.Var) and param.name not in self._program.pointers:
                binding.to_scalar(value, param)
        try:
            self._wide_enough(_bind, args)
        except ArgumentError:
            return False
        return True

    def _taking(self, args: Sequence[object]) -> JITKernel:
        """This kernel, or the one for a call that gives an address for an array, or a tracer for a scalar."""
        if self._program.pointers and (addresses := by_address.given_addresses(self._program, args)):
            return self._adapt(by_address.taking_addresses, addresses)
        if TRACED.among(args) and (tracers := traced_scalars.given_tracers(self._program, args)):
            return self._adapt(traced_scalars.loading, tracers)
        return self

    def _adapt(self, change: Callable[[ir.Program, Any], ir.Program], given: Hashable) -> JITKernel:
        with self._lock:
            if given not in self._adapted:
                program = change(self._program, given)
                self._adapted[given] = JITKernel(program, self._returns, self._target, self._options, lazy=True)
            return self._adapted[given]

    def _with_room(self, scalars: Mapping[ir.Var, object]) -> JITKernel:
        """The kernel whose shared tiles hold what these sizes ask for."""

        def made(shapes: tile_sizes.Shapes) -> JITKernel:
            program = tile_sizes.with_shapes(self._program, self._sized_tiles, shapes)
            return JITKernel(program, self._returns, self._target, self._options, device=self._device)

        rounded, exact = tile_sizes.shapes_for(self._sized_tiles, scalars)
        with self._lock:
            if rounded not in self._by_shapes:
                self._by_shapes[rounded] = None
                with suppress(CompileError):  # which the exact shapes give again, unless it was for want of room
                    self._by_shapes[rounded] = made(rounded)
            if (kernel := self._by_shapes[rounded] or self._by_shapes.get(exact)) is None:
                kernel = self._by_shapes[exact] = made(exact)
            return kernel

    def _arrange(self, args: Sequence[object], /, **kwargs: object) -> list[object]:
        return self._signature(self._always_wide).arrange(args, kwargs)

    def _prepare(self, args: Sequence[object]) -> _Prepared:
        """The thorough path: check a call, allocate its outputs, and choose its back end and its code."""
        return self._wide_enough(self._prepare_as, args)

    def _wide_enough(self, step: Callable[[Signature, Sequence[object]], Any], args: Sequence[object]) -> Any:
        with suppress(NeedsWide):  # which comes before anything is allocated
            return step(self._signature(self._always_wide), args)
        return step(self._signature(wide=True), args)

    def _prepare_as(self, signature: Signature, args: Sequence[object]) -> _Prepared:
        call = _bind(signature, args)
        if self._shared:
            return self._shared._prepare(args)
        if self._sized_tiles:
            return self._with_room(call.scalars)._prepare(args)
        checks.enforce(signature, checks.of_memory(signature, call))
        backend, target = self._place(signature, call)
        code = self._specialise(target, Variant(wide=signature.wide))
        shapes = code.plan(call.scalars)
        checks.enforce(signature, checks.of_allocations(signature, shapes))
        signature.allocate(call, shapes)
        if backend.runs_cuda:
            code = self._specialise(target, checks.variant(signature, call, emulated=backend.device is None))
        return signature, call, backend, code

    def _place(self, signature: Signature, call: Call) -> tuple[backends.Backend, Target]:
        backend = backends.able_to_run(signature.program, backends.choose(call.device))
        return backend, self._target or backend.target

    def _run(self, signature: Signature, call: Call, backend: backends.Backend, code: Specialisation) -> Any:
        backends.run(signature, call, backend, code)
        if backend.device and not self._sized_tiles:
            self._add_entry(signature, call, code, backend.device)
        results = [call.arrays.get(buffer) for buffer in signature.program.results]
        return self._pack_results([None if array is None else array.value for array in results])

    def _stage(self, args: Sequence[object]) -> Any:
        """Serve a call on JAX's tracers or refs, by adding it to JAX's program."""
        from pytile import xla

        signature, call, _, code = self._prepare(xla.arguments(self._signature(self._always_wide), args))
        return self._pack_results(xla.stage(signature, call, code, self))

    def _run_recorded(self, args: Sequence[object]) -> Any:
        """Serve a call on tensors that require grad, and leave autograd a node that refuses a backward pass."""
        used, signature = self._used(args), self._signature(self._always_wide)
        signature.require_torch_outputs(args)
        with autograd.suspended():
            returned = self(*args)
        results = zip(signature.program.results, binding.listed(returned))
        made = [array for buffer, array in results if buffer not in signature.inputs]
        autograd.record_call(self._program.name, used.values(), map(used.get, signature.outputs), made)
        return returned

    def _used(self, args: Sequence[object]) -> dict[ir.Buffer, object]:
        """The arrays whose elements the program reads or writes."""
        signature = self._signature(self._always_wide)
        given = dict(zip(signature.program.params, args))
        return {buffer: given[buffer] for buffer in signature.inputs if buffer in signature.touched}

    def _add_entry(self, signature: Signature, call: Call, code: Specialisation, device: Device) -> None:
        """Let later calls like this one skip the thorough path."""
        kinds = tuple((buffer, type(array.value)) for buffer, array in call.arrays.items())
        key = code, device, kinds
        with self._lock:
            if key not in self._entry_keys and fastpath.applies(signature, call):
                self._entry_keys.add(key)
                parts = code.program, code.variant, code.launcher(device), self._pack_results
                self._entries.append(fastpath.entry(signature, call, *parts, always_wide=self._always_wide))

    def _usual(self) -> Specialisation:
        if self._shared:
            return self._shared._usual()
        if self._sized_tiles:
            return self._with_room({})._usual()
        lowered = functools.partial(self._specialise, variant=Variant(wide=self._always_wide))
        return lowered(self._target) if self._target else backends.lower_for(self._device, lowered)

    def _signature(self, wide: bool) -> Signature:
        with self._lock:
            if wide not in self._signatures:
                self._signatures[wide] = Signature(lower.widen(self._complete, wide), wide)
            return self._signatures[wide]

    def _specialise(self, target: Target, variant: Variant) -> Specialisation:
        with self._lock:
            if (target, variant) not in self._specialisations:
                program = self._signature(variant.wide).program
                self._specialisations[target, variant] = Specialisation(program, target, variant, self._options)
            return self._specialisations[target, variant]


def _bind(signature: Signature, args: Sequence[object]) -> Call:
    call = signature.bind(args)
    checks.enforce(signature, checks.of_declarations(signature, call))
    return call
