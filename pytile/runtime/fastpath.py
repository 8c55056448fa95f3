"""Generate an *entry*: one function that checks, packs and launches calls on the GPU arrays of torch or CuPy.

An entry is made after a call has been checked thoroughly, for calls like it: the same types,
device and variant. It explains nothing. At the first surprise it returns MISS, having done nothing,
and the thorough path takes over. A call that autograd would record is such a surprise.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any

from pytile import dtypes, ir
from pytile.ir import Buffer, Var
from pytile.options import Variant
from pytile.runtime import autograd, binding, environment, tracers
from pytile.runtime.arrays import CUPY, TORCH
from pytile.runtime.binding import Call, Signature
from pytile.runtime.hostcode import HostPrinter, Launcher
from pytile.runtime.matcher import Matcher
from pytile.runtime.pysource import tuple_text
from pytile.target import VECTOR_BYTES, WIDE_ELEMENTS

MISS = object()
_ADDRESS = {TORCH: "data_ptr()", CUPY: "data.ptr"}


def applies(signature: Signature, call: Call) -> bool:
    """Whether calls like this one can have an entry."""
    present = [buffer for buffer in signature.inputs if buffer in call.arrays]
    readable = {*signature.program.params, *(size for buffer in present for size in buffer.shape + buffer.strides)}
    return (
        call.device is not None
        and all(array.library is call.library for array in call.arrays.values())
        and (call.library is TORCH or (call.library is CUPY and all(map(binding.is_dense, present))))
        and readable.issuperset(signature.program.sizes)
        and not (signature.wider_views and signature.variant(call).unaligned)  # whose entry takes any address
    )


def entry(
    signature: Signature,
    lowered: ir.Program,
    variant: Variant,
    call: Call,
    launcher: Launcher,
    pack_results: Callable[[list[Any]], Any],
) -> Callable[..., Any]:
    """The entry for calls like `call`. It takes the program's parameters by position."""
    assert call.device is not None
    printer = HostPrinter(lowered)
    source = printer.source
    objects = {param: source.fresh("a") for param in (*lowered.params, *lowered.tensors)}
    with source.block("try"):
        guards = _Guards(printer, signature, objects)
        probe, allowed = environment.gpu_probe()
        guards.require(f"{source.constant(probe)}() in {source.constant(allowed)}")
        if call.library is TORCH:
            guards.expect(False, *(f"{source.constant(is_watched)}()" for is_watched in tracers.probes()))
            guards.require(f"{source.constant(TORCH.module.autograd.forward_ad)}._current_level < 0")
        shapes = guards.arguments(call, variant)
    with source.block("except Exception"):
        source.line(f"return {source.constant(MISS)}")
    for stmt in signature.allocations:
        buffer = stmt.buffer
        allocate = source.constant(_allocator(signature, call, stmt))
        source.line(f"{objects[buffer]} = {allocate}({tuple_text(shapes[buffer])})")
        source.line(f"{printer.name(buffer)} = {objects[buffer]}.{_ADDRESS[call.library]}")
    if call.library is TORCH and signature.outputs:
        written = [objects[buffer] for buffer in signature.outputs]
        source.line(f"{source.constant(autograd.version_counter())}({tuple_text(written)})")
    stream = TORCH.stream_getter() if call.library is TORCH else call.library.stream
    source.line(f"stream = {source.constant(stream)}({call.device})")
    is_native = hasattr(launcher.launch, "argtypes")
    handles = [source.constant(c_void_p.from_param(each.value) if is_native else each) for each in launcher.handles]
    launch, recover, encode = map(source.constant, (launcher.launch, launcher.recover, launcher.encode))
    printer.run(handles, launch, recover, encode, is_native)
    results = ", ".join(objects[buffer] for buffer in lowered.results)
    source.line(f"return {source.constant(pack_results)}([{results}])" if results else "return None")
    return source.define("entry", *(objects[param] for param in lowered.params))


def _allocator(signature: Signature, call: Call, stmt: ir.Allocate) -> Callable[[tuple[int, ...]], Any]:
    options = stmt.buffer.dtype, call.device, stmt.zeroed
    if call.library is TORCH:
        return TORCH.allocator(*options)
    allocate = CUPY.allocate if stmt.buffer in signature.program.results else CUPY.scratch
    return lambda shape: allocate(shape, *options).value


class _Guards:
    """Prints the checks of `binding.Signature`, specialised to one variant."""

    def __init__(self, printer: HostPrinter, signature: Signature, objects: dict[Var | Buffer, str]) -> None:
        self.printer, self.source, self.signature, self.objects = printer, printer.source, signature, objects
        self.miss = f"return {self.source.constant(MISS)}"
        self.bound: set[Var] = set()

    def require(self, *conditions: str) -> None:
        if conditions:
            self.source.line(f"if not ({' and '.join(conditions)}): {self.miss}")

    def expect(self, truth: bool, *alternatives: str) -> None:
        """Require that some alternative holds, or that none does."""
        if alternatives or truth:
            self.source.line(f"if {'not ' * truth}({' or '.join(alternatives) or False}): {self.miss}")

    def arguments(self, call: Call, variant: Variant) -> dict[Buffer, list[str]]:
        """Check the arguments, and give the extents of each buffer that is to be allocated."""
        signature, program = self.signature, self.signature.program
        for param in program.params:
            if isinstance(param, Var):
                self._scalar(param)
            elif param not in call.arrays:
                self.require(f"{self.objects[param]} is None")
                self.source.line(f"{self.printer.name(param)} = 0")
        present = [buffer for buffer in signature.inputs if buffer in call.arrays]
        geometry = self._read_fixed(present, call)
        others = [buffer for buffer in present if buffer not in geometry]
        geometry |= {buffer: self._read(buffer, call) for buffer in others}
        if call.library is TORCH:
            self._not_recording(others)
        for buffer in present:
            self.source.line(f"{self.printer.name(buffer)} = {self.objects[buffer]}.{_ADDRESS[call.library]}")
        sizes = [self.printer.name(size) for size in program.sizes]
        for size, name in zip(program.sizes, sizes):
            if size in program.params or size.dtype is not (dtypes.int64 if variant.wide else dtypes.int32):
                self.require(f"0 <= {name} <= {size.dtype.max}")
        spans = {buffer: self._span(buffer, *geometry[buffer]) for buffer in present}
        self.require(*(self._has_memory(buffer, span) for buffer, span in spans.items() if span != "0"))
        shapes = self.printer.plan(variant.wide)
        for buffer, shape in shapes.items():
            self.require(*(f"{extent} >= 0" for extent in shape if not extent.isdecimal() and extent not in sizes))
            spans[buffer] = self._product(shape)
        if not binding.is_always_wide(program):
            extents = [e for shape in shapes.values() for e in shape]
            limits = dict.fromkeys([*sizes, *spans.values(), *extents], WIDE_ELEMENTS)
            for buffer, span in spans.items():
                limits[span] = min(limits[span], signature.wide_from[buffer])
            huge = [f"{n} >= {limit}" for n, limit in limits.items() if not n.isdecimal()]
            self.expect(variant.wide, *huge, *self.printer.reasons_to_be_wide())
        self._alignment(variant, shapes)
        self.expect(variant.aliased, *(self._overlap(a, b, spans) for a, b in signature.hazards()))
        return shapes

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
        self.bound.add(param)

    def _read_fixed(self, present: list[Buffer], call: Call) -> dict[Buffer, tuple[list[str], list[str] | None]]:
        """Check the dense torch tensors of constant shape: all at once, and one by one only if that fails."""
        fixed = [buffer for buffer in present if binding.is_dense(buffer) and not binding.run_time_axes(buffer)]
        if call.library is not TORCH or not fixed:
            return {}
        matcher = self.source.constant(Matcher([call.arrays[buffer].value for buffer in fixed]))
        tensors = ", ".join(self.objects[buffer] for buffer in fixed)
        with self.source.block(f"if not {matcher}.matches({tensors})"):
            geometry = {buffer: self._read(buffer, call) for buffer in fixed}
            self._not_recording(fixed)
            self.source.line(f"{matcher}.learn({tensors})")
        with self.source.block(f"elif {matcher}.has_met_gradients and {self._grad_mode()}"):
            self._not_recording(fixed)
        return geometry

    def _not_recording(self, buffers: list[Buffer]) -> None:
        flags = [f"{self.objects[buffer]}.requires_grad" for buffer in buffers if buffer.dtype.is_float]
        if flags:
            self.expect(False, f"({' or '.join(flags)}) and {self._grad_mode()}")

    def _grad_mode(self) -> str:
        return f"{self.source.constant(TORCH.module.is_grad_enabled)}()"

    def _read(self, buffer: Buffer, call: Call) -> tuple[list[str], list[str] | None]:
        """Check a tensor's kind, and take sizes from it. Give its extents and, unless it is dense, its strides."""
        tensor, example, constant = self.objects[buffer], call.arrays[buffer].value, self.source.constant
        dense = binding.is_dense(buffer)
        self.require(f"type({tensor}) is {constant(type(example))}")
        if call.library is CUPY:
            self.require(f"{tensor}.dtype == {constant(example.dtype)}", f"{tensor}.data.device_id == {call.device}")
            self.require(f"{tensor}.flags.c_contiguous")
        else:
            self.require(f"{tensor}.dtype is {constant(example.dtype)}", f"{tensor}.get_device() == {call.device}")
            if dense:
                self.require(f"{tensor}.is_contiguous()")
        if all(isinstance(extent, ir.Const) for extent in buffer.shape):
            self.require(f"{tensor}.shape == {constant(example.shape)}")
            shape = self.printer.values(buffer.shape)
        else:
            shape = self._unpack(buffer.shape, f"{tensor}.shape")
        if call.library is TORCH and (not dense or math.prod(ir.static(e) or 1 for e in buffer.shape) == 1):
            # `z.conj().imag` is negated lazily, and is contiguous only if z has one element.
            is_single = [f"{extent} == 1" for extent in shape] if dense else []
            self.expect(False, " and ".join([*is_single, f"{tensor}.is_neg()"]))
        return shape, None if dense else self._unpack(buffer.strides, f"{tensor}.stride()")

    def _unpack(self, declared: Sequence[ir.Expr], actual: str) -> list[str]:
        names = []
        for expr in declared:
            if isinstance(expr, Var) and expr not in self.bound:
                self.bound.add(expr)
                names.append(self.printer.name(expr))
            else:
                names.append(self.source.fresh())
        self.source.line(f"{tuple_text(names)} = {actual}")
        return names

    def _span(self, buffer: Buffer, shape: list[str], strides: list[str] | None) -> str:
        """Check a tensor's extents and strides against its declaration, and give the elements that it spans."""
        declared = self.printer.values(buffer.shape)
        self.require(*(f"{actual} == {wanted}" for actual, wanted in zip(shape, declared) if actual != wanted))
        if strides is None:
            return self._product(declared)
        for extent, actual, wanted in zip(shape, strides, self.printer.values(buffer.strides)):
            distinct = f" > {0 if buffer in self.signature.written else -1}"
            self.require(f"({extent} == 1 or {extent} > 1 and {actual} == {wanted}{distinct})")
        return self.source.assign(" + ".join(["1", *(f"({e} - 1) * {s}" for e, s in zip(shape, strides))]))

    def _has_memory(self, buffer: Buffer, span: str) -> str:
        """A tensor keeps its shape when its storage is freed, as FSDP's parameters do."""
        address = self.printer.name(buffer)
        return address if span.isdecimal() else f"({address} or not {span})"

    def _product(self, factors: list[str]) -> str:
        if all(factor.isdecimal() for factor in factors):
            return str(math.prod(map(int, factors)))
        return factors[0] if len(factors) == 1 else self.source.assign(" * ".join(factors))

    def _alignment(self, variant: Variant, shapes: dict[Buffer, list[str]]) -> None:
        aligned: list[str] = []
        positive: list[str] = []
        for position, buffer in enumerate(self.signature.program.tensors):
            if buffer not in self.signature.touched:
                continue
            axes = binding.pitch_axes(buffer)
            if buffer in shapes:  # both libraries align what they allocate
                addresses, pitches = [], [self._product(shapes[buffer][axis + 1 :]) for axis in axes]
                extents = shapes[buffer]
            else:
                addresses, pitches = [self.printer.name(buffer)], self.printer.values([buffer.strides[a] for a in axes])
                extents = self.printer.values(buffer.shape)
            offsets = addresses + [f"{pitch} * {buffer.dtype.bytes}" for pitch in pitches]
            sizes = pitches + [extents[axis] for axis in binding.run_time_axes(buffer)]
            if position in variant.unaligned:
                self.expect(True, *(f"{o} % {VECTOR_BYTES}" for o in offsets), *(f"{size} <= 0" for size in sizes))
                self.require(*(f"not {address} % {buffer.dtype.bytes}" for address in addresses))
            else:
                aligned += offsets
                positive += sizes
        self.require(*(f"{size} > 0" for size in dict.fromkeys(positive)))
        if aligned:
            self.require(f"not ({' | '.join(aligned)}) % {VECTOR_BYTES}")

    def _overlap(self, a: Buffer, b: Buffer, spans: dict[Buffer, str]) -> str:
        distance = f"{self.printer.name(a)} - {self.printer.name(b)}"
        return f"{spans[a]} * {-a.dtype.bytes} < {distance} < {spans[b]} * {b.dtype.bytes}"
