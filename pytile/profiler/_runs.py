"""Run a kernel again and again on the same arguments."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, Protocol

from pytile import ir
from pytile.backends import Backend
from pytile.backends.specialisation import Specialisation
from pytile.errors import ArgumentError, KernelFault
from pytile.irtools import visit
from pytile.irtools.addresses import outside
from pytile.profiler._clocks import Job, Work, current_stream
from pytile.runtime import arrays, autograd, staging
from pytile.runtime.binding import Call, Signature


class Kernel(Protocol):
    """What the profiler needs of a `JITKernel`, which lies above it."""

    _program: ir.Program

    def __call__(self, /, *args: object, **kwargs: object) -> Any: ...

    def _arrange(self, args: Sequence[object], /, **kwargs: object) -> list[object]: ...

    def _prepare(self, args: Sequence[object]) -> tuple[Signature, Call, Backend, Specialisation]: ...

    def _run(self, signature: Signature, call: Call, backend: Backend, code: Specialisation) -> Any: ...


class Effects(NamedTuple):
    """Positions among a kernel's arguments: of the tensors that it writes, and of those that it also reads."""

    written: tuple[int, ...]
    updated: tuple[int, ...]

    @staticmethod
    def of(program: ir.Program, args: Sequence[object]) -> Effects:
        if update := outside(program).update:
            raise ArgumentError(
                "the kernel updates memory through an address, which cannot be put back between runs; "
                "to time it on scratch tensors, give pytile.profiler.do_bench a function that calls it",
                update.loc,
            )
        writes = visit.written(program.body)
        reads = {access.buffer.storage for access in visit.accesses(program.body) if access.reads or access.atomic}
        written = tuple(at for at, param in enumerate(program.params) if param in writes and args[at] is not None)
        return Effects(written, tuple(at for at in written if program.params[at] in reads))

    @staticmethod
    def joined(several: Iterable[Effects]) -> Effects:
        """Those of kernels that stand for each other: what one writes is an output of all."""
        return Effects(*(tuple(sorted(set().union(*positions))) for positions in zip(*several)))


@contextmanager
def preserved(args: Sequence[Any], effects: Effects) -> Iterator[Work]:
    """Put back the written arguments at the end. Gives a function that puts back those that are also read."""
    copies = {at: copy_of(args[at]) for at in effects.written}

    def restore(positions: Iterable[int]) -> None:
        for at in positions:
            array = arrays.describe(args[at], "input")
            if array.library.has_views:
                array.library.copy(array.value, copies[at])
            else:
                array.library.write(array, copies[at])

    try:
        yield lambda: restore(effects.updated)
    finally:  # after a fault, a GPU copies nothing
        with suppress(Exception) if isinstance(sys.exc_info()[1], KernelFault) else nullcontext():
            restore(copies)


def copy_of(value: Any) -> Any:
    """A dense copy of an array, on its device if its library can make one there. Anything else is itself."""
    if arrays.library_of(value) is None:
        return value
    array = arrays.describe(value, "input")
    if not array.library.has_views:
        return array.library.read(array).copy()
    twin = array.library.allocate(array.shape, array.dtype, array.device).value
    array.library.copy(twin, value)
    return twin


@contextmanager
def repeatable(kernel: Kernel, args: Sequence[Any]) -> Iterator[Job]:
    """Each run sees the arguments as they are now, and so does the caller afterwards."""
    effects = Effects.of(kernel._program, args)
    with autograd.suspended(), preserved(args, effects) as reset:
        signature, call, backend, code = kernel._prepare(args)
        device = backend.device
        if device is None or call.device is not None:
            ordinal, stream = call.device, None if call.device is None else call.library.stream(call.device)
            del call  # and the outputs that it holds
            yield Job(lambda: kernel(*args), reset, ordinal, stream)
            return
        # Host arrays go to the GPU once, so that the kernel is timed and the copies are not.
        stale = [signature.program.params[at] for at in effects.updated]
        stale += [stmt.buffer for stmt in signature.allocations if stmt.zeroed]
        launcher = code.launcher(device)
        with staging.on_device(signature, call, device) as addresses:

            def upload() -> None:
                for buffer, array in call.arrays.items():
                    if buffer in stale and buffer in addresses:
                        low, high = array.bounds
                        device.upload(addresses[buffer] + low - array.address, low, high - low)

            yield Job(
                lambda: code.run(call.scalars, addresses, current_stream(device), launcher), upload, device.ordinal
            )


@contextmanager
def repeatable_function(function: Callable[..., Any], effects: Effects, args: Sequence[Any]) -> Iterator[Job]:
    """The same for a function that stands in for a kernel with these effects."""
    taken = accepted_by(function, effects, args)
    ordinal = next((arrays.describe(arg, "input").device for arg in args if arrays.library_of(arg)), None)
    with preserved(args, effects) as reset:
        yield Job(lambda: function(*taken), reset, ordinal)


def accepted_by(function: Callable[..., Any], effects: Effects, args: Sequence[Any]) -> list[Any]:
    """All the arguments; or, for a reference that takes fewer, those that are not the kernel's outputs."""
    pure = [arg for at, arg in enumerate(args) if at not in effects.written or at in effects.updated]
    unwritten = [arg for at, arg in enumerate(args) if at not in effects.written]
    for choice in args, pure, unwritten:
        try:
            inspect.signature(function).bind(*choice)
        except TypeError:
            continue
        except ValueError:  # a builtin without a signature, such as torch.matmul
            return pure
        return list(choice)
    return list(args)
