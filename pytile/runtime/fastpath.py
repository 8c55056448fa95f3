"""Generate an *entry*: one function that checks, packs and launches calls on the GPU arrays of torch, CuPy or Numba.

An entry is made after a call has been checked thoroughly, for calls like it: the same types,
device and variant. It explains nothing. At the first surprise it returns MISS, having done nothing,
and the thorough path takes over. A call that autograd would record is such a surprise.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_void_p
from types import SimpleNamespace
from typing import Any, cast

from pytile import ir
from pytile.core import dtypes
from pytile.core.options import Variant
from pytile.ir import Buffer, Var
from pytile.irtools import visit
from pytile.irtools.grids import SM_COUNT
from pytile.irtools.proofs import Proof
from pytile.runtime import autograd, binding, checks, environment, tracers
from pytile.runtime.arrays import CUPY, NUMBA, TORCH
from pytile.runtime.binding import Call, NeedsWide, Signature
from pytile.runtime.foreign import Numba
from pytile.runtime.hostcode import HostPrinter, Launcher
from pytile.runtime.library import Array, Library, dense_strides
from pytile.runtime.matcher import Matcher
from pytile.runtime.pysource import tuple_text
from pytile.runtime.terms import Term, divides, negated
from pytile.target import VECTOR_BYTES

MISS = object()
_ADDRESS = {TORCH: "data_ptr()", CUPY: "data.ptr", NUMBA: "device_ctypes_pointer.value or 0"}


def applies(signature: Signature, call: Call) -> bool:
    """Whether calls like this one can have an entry."""
    present = [buffer for buffer in signature.inputs if buffer in call.arrays]
    readable = {*signature.program.params, *(size for buffer in present for size in buffer.shape + buffer.strides)}
    library = _kind(call.library)
    return (
        call.device is not None
        and all(_kind(array.library) is library for array in call.arrays.values())
        and (library is TORCH or (library in _ADDRESS and signature.dense.issuperset(present)))
        and (library is not NUMBA or bool(present))
        and readable.issuperset(signature.program.sizes)
    )


def _kind(library: Library) -> Library:
    """Each of Numba's streams has a library of its own."""
    return NUMBA if type(library) is Numba else library


def entry(
    signature: Signature,
    call: Call,
    lowered: ir.Program,
    variant: Variant,
    launcher: Launcher,
    pack_results: Callable[[list[Any]], Any],
    always_wide: bool,
) -> Callable[..., Any]:
    """The entry for calls like `call`. It takes the program's parameters by position."""
    assert call.device is not None
    printer = _Printer(lowered, {size: call.scalars[size] for size in lowered.sizes if size.name in lowered.inferred})
    source = printer.source
    objects = {param: source.fresh("a") for param in (*lowered.params, *lowered.tensors)}
    source.line(f"{printer.name(SM_COUNT)} = {launcher.sm_count}")
    with source.block("try"):
        future = _FutureCall(printer, signature, call, objects)
        shapes = future.check(variant, always_wide)
    with source.block("except Exception"):
        source.line(f"return {source.constant(MISS)}")
    for stmt in signature.allocations:
        buffer = stmt.buffer
        allocate = source.constant(_allocator(signature, call, stmt))
        source.line(f"{objects[buffer]} = {allocate}({tuple_text(shapes[buffer])}, {future.own_stream})")
        source.line(f"{printer.name(buffer)} = {objects[buffer]}.{_ADDRESS[future.library]}")
    if call.library is TORCH and signature.outputs:
        written = [objects[buffer] for buffer in signature.outputs]
        source.line(f"{source.constant(autograd.version_counter())}({tuple_text(written)})")
    stream = TORCH.stream_getter() if call.library is TORCH else call.library.stream
    handle = f"int({future.own_stream})" if future.own_stream else f"{source.constant(stream)}({call.device})"
    source.line(f"stream = {handle}")
    is_native = hasattr(launcher.launch, "argtypes")
    handles = [source.constant(c_void_p.from_param(each.value) if is_native else each) for each in launcher.handles]
    launch, recover, encode = map(source.constant, (launcher.launch, launcher.recover, launcher.encode))
    printer.run(handles, launch, recover, encode, is_native)
    results = ", ".join(objects[buffer] for buffer in lowered.results)
    source.line(f"return {source.constant(pack_results)}([{results}])" if results else "return None")
    function = source.define("entry", *(objects[param] for param in lowered.params))
    vars(function)["source"] = source  # for a caller that would save the call
    return function


def _allocator(signature: Signature, call: Call, stmt: ir.Allocate) -> Callable[..., Any]:
    """It takes a shape; and, for Numba, a stream."""
    options = stmt.buffer.dtype, call.device, stmt.zeroed
    if call.library is TORCH:
        return TORCH.allocator(*options)
    kind = type(call.library)
    allocate = kind.allocate if stmt.buffer in signature.program.results else kind.scratch
    return lambda shape, *stream: allocate(Numba(*stream) if stream else CUPY, shape, *options).value


class _Printer(HostPrinter):
    """For calls whose inferred sizes have the `known` values, as the trace that vouches for them had."""

    def __init__(self, program: ir.Program, known: dict[Var, int]) -> None:
        super().__init__(program)
        self.known = known
        self._names.update({size: str(value) for size, value in known.items()})
        self._constants: dict[Var, ir.Expr] = {size: ir.const(value, size.dtype) for size, value in known.items()}

    def folded(self, expr: ir.Expr) -> ir.Expr:
        return visit.substitute(expr, self._constants) if self._constants else expr

    def values(self, exprs: Sequence[ir.Expr]) -> list[str]:
        return super().values([self.folded(expr) for expr in exprs])

    def _statement(self, stmt: ir.Stmt) -> None:
        if self.known and isinstance(stmt, ir.Let) and isinstance(value := self.folded(stmt.value), ir.Const):
            self._constants[stmt.var] = value
        else:
            super()._statement(stmt)

    def _holds(self, proof: Proof) -> str:
        if self.known and self.known.keys() >= set(proof.arguments):
            return str(proof.holds(*map(self.known.get, proof.arguments)))
        return super()._holds(proof)


class _FutureCall(Call):
    """A call like `example`, described by `Term`s. Making one prints what reads the arguments and pins their kinds."""

    def __init__(self, printer: _Printer, signature: Signature, example: Call, objects: dict[Any, str]) -> None:
        super().__init__(dict(printer.known), {}, _kind(example.library), example.device, example.origins)
        self.printer, self.source, self.signature, self.objects = printer, printer.source, signature, objects
        self.miss, self.required = f"return {self.source.constant(MISS)}", {"True"}
        self.terms: dict[str, Term] = {}
        self.own_stream = ""  # the name of the stream that all the arrays have, if they are Numba's
        self.addresses = {buffer: f"{objects[buffer]}.{_ADDRESS[self.library]}" for buffer in signature.inputs}
        probe, allowed = map(self.source.constant, environment.gpu_probe())
        self.require(f"{probe}() in {allowed}")
        if self.library is TORCH:
            self.require(*(f"not {self.source.constant(is_watched)}()" for is_watched in tracers.probes()))
            self.require(f"{self.source.constant(TORCH.module.autograd.forward_ad)}._current_level < 0")
        for param in signature.program.params:
            if isinstance(param, Var):
                self._scalar(param)
            elif param not in example.arrays:
                self.require(f"{objects[param]} is None")
                self.source.line(f"{printer.name(param)} = 0")
        tensors = {buffer: example.arrays[buffer].value for buffer in signature.inputs if buffer in example.arrays}
        geometry = self._read_fixed(tensors)
        read = self._read_descriptions if self.library is NUMBA else self._read
        geometry |= read({buffer: tensor for buffer, tensor in tensors.items() if buffer not in geometry})
        for buffer in tensors:
            self._describe(buffer, *geometry[buffer])

    def evaluate(self, exprs: Sequence[ir.Expr]) -> tuple[Any, ...]:
        return tuple(map(self._term, self.printer.values(exprs)))

    def require(self, *conditions: object) -> None:
        for condition in conditions:
            if str(condition) not in self.required:
                self.required.add(str(condition))
                self.source.line(f"if not ({condition}): {self.miss}")
            if isinstance(condition, Term):
                condition.learn()

    def expect(self, truth: bool, conditions: Iterable[Any]) -> None:
        """Require that all the conditions hold, or that not all do."""
        self.require(*(conditions if truth else [functools.reduce(operator.or_, map(negated, conditions), False)]))

    def check(self, variant: Variant, always_wide: bool) -> dict[Buffer, list[str]]:
        """Print the checks and the variant's conditions, and give the extents of each buffer to allocate."""
        signature, given, narrow = self.signature, dict(self.arrays), list[Any]()

        def enforce(found: Iterable[checks.Check]) -> None:
            for holds, refusal in found:
                (narrow.append if variant.wide and refusal is NeedsWide else self.require)(holds)

        enforce(checks.of_declarations(signature, self))
        planned = self.printer.plan(variant.wide)
        shapes = {stmt.buffer: list(map(self._term, planned[stmt.buffer])) for stmt in signature.allocations}
        enforce(checks.of_allocations(signature, list(shapes.values())))
        if variant.wide and not always_wide:
            self.expect(False, [*narrow, *(negated(Term(reason)) for reason in self.printer.reasons_to_be_wide())])
        for buffer, shape in shapes.items():  # the libraries align what they allocate
            address = Term(self.printer.name(buffer), step=VECTOR_BYTES)
            self.arrays[buffer] = cast(Any, SimpleNamespace(shape=shape, strides=dense_strides(shape), address=address))
        for position, conditions in checks.alignments(signature, self):
            self.expect(position not in variant.unaligned, conditions)
            if position in variant.unaligned:
                self.expect(position in variant.odd_rows, conditions[:1])
        self.expect(not variant.aliased, checks.separations(signature, self))
        self.arrays = given
        enforce(checks.of_memory(signature, self))  # last, since alignment settles some of it
        self.require(*(divides(buffer.dtype.bytes, array.address) for buffer, array in given.items()))
        return planned

    def _scalar(self, param: Var) -> None:
        value, dtype, constant = self.objects[param], param.dtype, self.source.constant
        thorough = f"{constant(functools.partial(binding.to_scalar, param=param))}({value})"
        if dtype.is_integer:
            quick = f"{value} if type({value}) is int and {dtype.min} <= {value} <= {dtype.max} else "
        elif dtype is dtypes.bool_:
            quick = f"{value} if type({value}) is bool else "
        elif dtype.bits >= 32:  # NumPy warns of an overflow, so large values go the long way
            quick = f"{constant(dtype.numpy.type)}({value}) if type({value}) is float and abs({value}) < 3e38 else "
        else:
            quick = ""
        self.source.line(f"{self.printer.name(param)} = {quick}{thorough}")
        if dtype.is_integer:
            self.scalars[param] = self._term(self.printer.name(param), dtype.min, dtype.max)

    def _read_fixed(self, tensors: dict[Buffer, Any]) -> dict[Buffer, Any]:
        """Read the dense torch tensors of constant shape: all at once, and one by one only if that fails."""
        fixed = {b: tensor for b, tensor in tensors.items() if b in self.signature.dense and self._is_fixed(b)}
        if self.library is not TORCH or not fixed:
            return {}
        matcher = self.source.constant(Matcher(list(fixed.values())))
        names = ", ".join(self.objects[buffer] for buffer in fixed)
        with self.source.block(f"if not {matcher}.matches({names})"):
            geometry = self._read(fixed)
            self.source.line(f"{matcher}.learn({names})")
        is_grad_enabled = self.source.constant(TORCH.module.is_grad_enabled)
        with self.source.block(f"elif {matcher}.has_met_gradients and {is_grad_enabled}()"):
            self._not_recording(fixed)
        return geometry

    def _read(self, tensors: dict[Buffer, Any]) -> dict[Buffer, Any]:
        """Pin each tensor's kind to its example's. Give its extents and, unless it is dense, its strides."""
        geometry, constant = {}, self.source.constant
        for buffer, example in tensors.items():
            name, dense = self.objects[buffer], buffer in self.signature.dense
            self.require(f"type({name}) is {constant(type(example))}")
            if self.library is CUPY:
                self.require(f"{name}.dtype == {constant(example.dtype)}", f"{name}.data.device_id == {self.device}")
                self.require(f"{name}.flags.c_contiguous")
            else:
                self.require(f"{name}.dtype is {constant(example.dtype)}", f"{name}.get_device() == {self.device}")
                self.require(not dense or f"{name}.is_contiguous()")
            if is_fixed := self._is_fixed(buffer):  # under torch.jit.trace, the example's own sizes are tensors
                self.require(f"{name}.shape == {constant(example.shape)}")
            shape = self.evaluate(buffer.shape) if is_fixed else self._unpack(buffer.shape, f"{name}.shape")
            if self.library is TORCH and (
                not dense or all(extent <= 1 for extent in (shape if is_fixed else buffer.extents))
            ):
                # `z.conj().imag` is negated lazily, and is contiguous only if z has one element.
                self.expect(False, [*(extent == 1 for extent in shape if dense), Term(f"{name}.is_neg()")])
            geometry[buffer] = shape, None if dense else self._unpack(buffer.strides, f"{name}.stride()")
        self._not_recording(tensors)
        return geometry

    def _read_descriptions(self, tensors: dict[Buffer, Any]) -> dict[Buffer, Any]:
        """As `_read`, for Numba's arrays. It has no cheap views, so `pytile.ops` passes an `Array` for one."""
        geometry, source, constant = {}, self.source, self.source.constant
        for buffer, example in tensors.items():
            name, array, like = self.objects[buffer], source.fresh(), NUMBA.learn(example)
            with source.block(f"if type({name}) is {constant(type(example))}"):
                source.line(f"{array} = {constant(NUMBA.known.get)}(id({name}))")
                is_new = f"{array} is None or {array}.owner is not {name}.gpu_data"
                source.line(f"if {is_new}: {array} = {constant(NUMBA.learn)}({name})")
            with source.block(f"elif type({name}) is {constant(Array)} and type({name}.library) is {constant(Numba)}"):
                source.line(f"{array}, {name} = {name}, {name}.value")
            source.line(f"else: {self.miss}")
            self.own_stream = self.own_stream or source.assign(f"{name}.stream")
            self.require(f"{array}.dtype is {constant(like.dtype)}", f"{array}.device == {self.device}")
            self.require(f"{name}.stream is {self.own_stream}")
            if self._is_fixed(buffer):
                shape = self.evaluate(buffer.shape)
                self.require(f"{array}.shape == {shape}")
            else:
                shape = tuple(self._unpack(buffer.shape, f"{array}.shape"))
            self.require(f"{array}.strides == {tuple_text(list(map(str, dense_strides(shape))))}")
            geometry[buffer], self.addresses[buffer] = (shape, None), f"{array}.address"
        return geometry

    def _is_fixed(self, buffer: Buffer) -> bool:
        return all(isinstance(self.printer.folded(extent), ir.Const) for extent in buffer.shape)

    def _not_recording(self, buffers: Iterable[Buffer]) -> None:
        flags = " or ".join(f"{self.objects[buffer]}.requires_grad" for buffer in buffers if buffer.dtype.is_float)
        if flags and self.library is TORCH:
            self.source.line(f"if ({flags}) and {self.source.constant(TORCH.module.is_grad_enabled)}(): {self.miss}")

    def _unpack(self, declared: Sequence[ir.Expr], actual: str) -> list[Term]:
        terms = []
        for expr in declared:
            size = expr if isinstance(expr, Var) and expr not in self.scalars else None
            terms.append(self._term(self.printer.name(size) if size else self.source.fresh(), 0, dtypes.int64.max))
            if size:
                self.scalars[size] = terms[-1]
        self.source.line(f"{tuple_text(list(map(str, terms)))} = {actual}")
        return terms

    def _describe(self, buffer: Buffer, shape: Sequence[Any], strides: Sequence[Any] | None) -> None:
        address = Term(self.printer.name(buffer))
        # The checks repeat this. Here it leaves one term for each size, so that they bound it only once.
        self.require(*(got == self.scalars[size] for got, size in zip(shape, buffer.shape) if size in self.scalars))
        self.source.line(f"{address} = {self.addresses[buffer]}")
        if strides is None:
            size = span = self._term(str(math.prod(shape)), 0)
            strides = self.evaluate(buffer.strides)
        else:  # the span of an empty one would be wrong
            self.require(*(extent > 0 for extent in shape))
            size = Term(str(math.prod(shape)), low=1)
            span = self._term(" + ".join(["1", *(f"{(extent - 1) * step}" for extent, step in zip(shape, strides))]))
        self.require(address | (size == 0))  # a tensor keeps its shape when its storage is freed, as FSDP's do
        layout = dict(shape=shape, strides=strides, address=address, size=size, reach=span, footprint=(address, span))
        self.arrays[buffer] = cast(Any, SimpleNamespace(device=self.device, writable=True, **layout))

    def _term(self, text: str, low: float = -math.inf, high: float = math.inf) -> Any:
        """The value of a literal, or else the one term for this text, which is computed once."""
        if text.removeprefix("-").isdecimal():
            return int(text)
        if text not in self.terms:
            self.terms[text] = Term(text if text.isidentifier() else self.source.assign(text), low, high)
        return self.terms[text]
