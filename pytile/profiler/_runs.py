"""Run a kernel again and again on the same arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from pytile import ir
from pytile.errors import KernelFault
from pytile.irtools import visit
from pytile.profiler._clocks import Job, current_stream
from pytile.profiler._kernel import Kernel
from pytile.runtime import arrays, autograd, staging


class Effects(NamedTuple):
    """Positions among a kernel's arguments: of the tensors that it writes, and of those that it also reads."""

    written: tuple[int, ...]
    updated: tuple[int, ...]

    @staticmethod
    def of(program: ir.Program, args: Sequence[object]) -> Effects:
        writes = visit.written(program.body)
        reads = {access.buffer.storage for access in visit.accesses(program.body) if access.reads or access.atomic}
        written = tuple(at for at, param in enumerate(program.params) if param in writes and args[at] is not None)
        return Effects(written, tuple(at for at in written if program.params[at] in reads))

    @staticmethod
    def joined(several: Iterable[Effects]) -> Effects:
        """Those of kernels that stand for each other: what one writes is an output of all."""
        return Effects(*(tuple(sorted(set().union(*positions))) for positions in zip(*several)))


class Snapshot:
    """Copies of some of the arguments, which can be put back. As a context, it puts them back at the end."""

    def __init__(self, args: Sequence[Any], positions: Iterable[int]) -> None:
        self.args, self.copies = args, {at: copy_of(args[at]) for at in positions}

    def restore(self, positions: Iterable[int] | None = None) -> None:
        for at in self.copies if positions is None else positions:
            array = arrays.describe(self.args[at], "input")
            if array.library.has_views:
                array.library.copy(array.value, self.copies[at])
            else:
                array.library.write(array, self.copies[at])

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # After a fault, a GPU copies nothing.
        with suppress(Exception) if isinstance(error, KernelFault) else nullcontext():
            self.restore()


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
    with autograd.suspended(), Snapshot(args, effects.written) as snapshot:
        signature, call, backend, code = kernel._prepare(args)
        device = backend.device
        if device is None or call.device is not None:
            ordinal, stream = call.device, None if call.device is None else call.library.stream(call.device)
            del call  # and the outputs that it holds
            yield Job(lambda: kernel(*args), lambda: snapshot.restore(effects.updated), ordinal, stream)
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
    with Snapshot(args, effects.written) as snapshot:
        yield Job(lambda: function(*taken), lambda: snapshot.restore(effects.updated), ordinal)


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
