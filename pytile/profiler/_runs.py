"""Run a kernel again and again on the same arguments, and hold what it gives against a reference."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from pytile import ir, testing, visit
from pytile.errors import ArgumentError, KernelFault
from pytile.profiler._clocks import Job, current_stream
from pytile.runtime import arrays, binding, driver, staging

if TYPE_CHECKING:
    from pytile.compiled import JITKernel

_POISON = 0xFF  # in every byte of a float, it makes a NaN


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
def repeatable(kernel: JITKernel, args: Sequence[Any]) -> Iterator[Job]:
    """Each run sees the arguments as they are now, and so does the caller afterwards."""
    signature, call, backend, code = kernel._prepare(args)
    effects, device = Effects.of(kernel._program, args), backend.device
    with Snapshot(args, effects.written) as snapshot:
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
def repeatable_function(function: Callable[..., Any], kernel: JITKernel, args: Sequence[Any]) -> Iterator[Job]:
    """The same for a function that stands in for the kernel."""
    effects, taken = Effects.of(kernel._program, args), _accepted_by(function, kernel._program, args)
    ordinal = next((arrays.describe(arg, "input").device for arg in args if arrays.library_of(arg)), None)
    with Snapshot(args, effects.written) as snapshot:
        yield Job(lambda: function(*taken), lambda: snapshot.restore(effects.updated), ordinal)


def _accepted_by(function: Callable[..., Any], program: ir.Program, args: Sequence[Any]) -> list[Any]:
    """All the arguments; or, for a reference that takes fewer, those that are not the kernel's outputs."""
    effects = Effects.of(program, args)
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


class Outcome(NamedTuple):
    """What a call returned, and copies of the written arguments as it left them."""

    results: list[Any]
    written: dict[str, Any]


def outcome(function: Callable[..., Any], kernel: JITKernel, args: Sequence[Any]) -> Outcome:
    """Call the kernel or what stands in for it, and leave the arguments as they were."""
    program = kernel._program
    written = Effects.of(program, args).written
    with Snapshot(args, written):
        results = binding.listed(function(*_accepted_by(function, program, args)))
        if written:  # a result may be an argument, or a view of one
            results = [copy_of(result) for result in results]
        return Outcome(results, {program.params[at].name: copy_of(args[at]) for at in written})


def call_on_poison(kernel: JITKernel, *args: Any) -> Any:
    """Call the kernel. An allocator reuses memory, which may hold the right results already: spoil it first."""
    signature, call, backend, code = kernel._prepare(args)
    for buffer in signature.unset.intersection(signature.program.results):
        array = call.arrays[buffer]
        if array.device is None:
            array.as_numpy().reshape(-1).view("uint8")[...] = _POISON
        elif array.size:
            with (device := driver.get().device(array.device)).current():
                device.clear(array.address, array.size * array.dtype.bytes, array.library.stream(array.device), _POISON)
    if backend.device and call.device is None:
        signature = copy.copy(signature)
        signature.unset = set()  # or the poison would stay on the host
    results = kernel._run(signature, call, backend, code)
    if backend.device:
        with backend.device.current():  # so that a fault is this kernel's, and not the error of whoever comes next
            backend.device.synchronize(call.library.stream(backend.device.ordinal))
    return results


def matched(got: Outcome, want: Outcome) -> list[tuple[str, Any, Any]]:
    """The kernel's outputs, each with its name and its reference."""
    results = [(f"result {at}" if len(got.results) > 1 else "the result", x) for at, x in enumerate(got.results)]
    written = [(f"`{name}`", array) for name, array in got.written.items()]
    if written and not want.results and not results:
        return [(*each, other) for each, other in zip(written, want.written.values())]
    for outputs in results or written, results + written:
        if outputs and len(outputs) == len(want.results):
            return [(*each, other) for each, other in zip(outputs, want.results) if other is not None]
    raise ArgumentError(
        f"the reference returns {len(want.results)} values, but the kernel returns {len(results)} "
        f"and writes {len(written)} of its arguments"
    )


def check_by_hand(got: Outcome, want: Outcome, check: Callable[..., Any]) -> None:
    pairs = matched(got, want)
    check([ours for _, ours, _ in pairs], [theirs for _, _, theirs in pairs])


def require_match(got: Outcome, want: Outcome, rtol: float | None, atol: float | None, allowed_share: float) -> str:
    """Raise AssertionError if they differ. Gives a note of the mismatches that the allowance let through, or ""."""
    __tracebackhide__ = True
    notes = []
    for name, ours, theirs in matched(got, want):
        if count := testing._require_close(ours, theirs, rtol, atol, allowed_share=allowed_share, label=name):
            notes.append(f"{count} elements of {name} differ from the reference, which max_mismatched_ratio allows")
    return "; ".join(notes)
