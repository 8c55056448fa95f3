"""A call site: one checked call of a kernel in an XLA program, which lacks only the addresses of its buffers."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from pytile import backends, ir
from pytile.backends.specialisation import Specialisation
from pytile.core.options import Variant
from pytile.errors import BackendError
from pytile.irtools import printer, visit
from pytile.runtime import checks, driver
from pytile.runtime.arrays import NUMPY
from pytile.runtime.binding import Call, Signature
from pytile.runtime.driver import Device
from pytile.runtime.foreign import Protocols
from pytile.runtime.hostcode import Launcher
from pytile.runtime.library import Array
from pytile.target import VECTOR_BYTES, Target
from pytile.version import VERSION

# For each `vmap`, from the outermost: its size, and which operands have its axis. All the results have it.
Batch = tuple[tuple[int, tuple[bool, ...]], ...]


class Slot(NamedTuple):
    """One of XLA's buffers."""

    shape: tuple[int, ...]
    dtype: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Kernel(Protocol):
    """What a site needs of its `JITKernel`, which lies above it."""

    _target: Target | None

    def _adapt(self, change: Callable[[ir.Program, Any], ir.Program], given: Hashable) -> Callable[..., Any]: ...


class Site:
    """The slots are the operands, the results and the scratch, in that order.

    Each tensor is a view of a slot: its array has the slot's number as its `value`, and an offset as its `address`.
    One that the kernel does not touch has no slot.
    `aliases` pairs each operand that is written with the result that has its memory.
    """

    def __init__(
        self,
        kernel: Kernel,
        signature: Signature,
        code: Specialisation,
        scalars: dict[ir.Var, Any],
        views: dict[ir.Buffer, Array],
        slots: tuple[tuple[Slot, ...], ...],
        aliases: dict[int, int],
    ) -> None:
        self.kernel = kernel
        self.signature, self.code, self.scalars, self.views, self.aliases = signature, code, scalars, views, aliases
        self.operands, self.results, self.scratch = slots
        self.zeroed = [stmt.buffer for stmt in signature.allocations if stmt.zeroed and views[stmt.buffer].size]
        layouts = [(buffer.name, each.value, each.address, each.shape, each.strides) for buffer, each in views.items()]
        numbers = [(var.name, x if isinstance(x, int) else x.tobytes()) for var, x in scalars.items()]
        self.arguments = repr((layouts, numbers, slots, aliases))

    def __repr__(self) -> str:
        return self.signature.program.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Site) and (self.code, self.arguments) == (other.code, other.arguments)

    def __hash__(self) -> int:
        return hash((self.code, self.arguments))

    @functools.cached_property
    def reports(self) -> bool:
        """Whether it prints or asserts. Python must then see each launch, and the launch waits."""
        is_on_host = any(isinstance(stmt, ir.Print) for stmt in visit.walk(self.code.program.body))
        return is_on_host or any(function.print_buffer for function in self.code.functions)


class Runner:
    """Makes a site's call, or one for each element of a batch. Those share the scratch, since they run in turn."""

    def __init__(self, site: Site, batch: Batch) -> None:
        self._site, self._sizes = site, [size for size, _ in batch]
        everywhere = [True] * len(batch)
        axes = [[flags[at] for _, flags in batch] for at in range(len(site.operands))]
        axes += [everywhere] * len(site.results) + [[False] * len(batch)] * len(site.scratch)
        slots = *site.operands, *site.results, *site.scratch
        self._steps = [_steps(slot.nbytes, self._sizes, has) for slot, has in zip(slots, axes, strict=True)]
        used = ((buffer, view) for buffer, view in site.views.items() if view.size and view.value is not None)
        self._places = [(buffer, view.value, view.address) for buffer, view in used]
        self._launchers: dict[Hashable, tuple[Specialisation, Launcher]] = {}

    def run_on_host(self, starts: Sequence[int]) -> None:
        backend = backends.choose()
        for addresses in self._addresses(starts):
            self._run_thoroughly(self._call(addresses, None, 0), backend)

    def run_on_gpu(self, starts: Sequence[int], stream: int) -> None:
        ordinal = next((driver.get().device_of(start) for start in starts if start), None)
        backend = backends.choose(ordinal := driver.get().device(ordinal).ordinal)
        for addresses in self._addresses(starts):
            if backend.device:
                self._launch(addresses, backend.device, stream)
            else:
                self._run_thoroughly(self._call(addresses, ordinal, stream), backend)

    def _addresses(self, starts: Sequence[int]) -> Iterator[dict[ir.Buffer, int]]:
        for point in itertools.product(*map(range, self._sizes)):
            moved = starts
            if point:
                moved = [start + sum(map(operator.mul, point, steps)) for start, steps in zip(starts, self._steps)]
            yield {buffer: moved[slot] + offset for buffer, slot, offset in self._places}

    def _launch(self, addresses: dict[ir.Buffer, int], device: Device, stream: int) -> None:
        site, key = self._site, (device, *[address % VECTOR_BYTES for address in addresses.values()])
        if key not in self._launchers:  # which tensors overlap is as it was while tracing
            code = self._code(self._call(addresses, device.ordinal, stream), backends.Backend("cuda", device))
            self._launchers[key] = code, code.launcher(device)
        code, launcher = self._launchers[key]
        for buffer in site.zeroed:
            with device.current():
                device.clear(addresses[buffer], site.views[buffer].size * buffer.dtype.bytes, stream)
        code.run(site.scalars, addresses, stream, launcher)

    def _run_thoroughly(self, call: Call, backend: backends.Backend) -> None:
        signature = self._site.signature
        for buffer in self._site.zeroed:
            array = call.arrays[buffer]
            call.library.write(array, NUMPY.allocate(array.shape, array.dtype, None, zeroed=True).value)
        backend = backends.able_to_run(signature.program, backend)
        backends.run(signature, call, backend, self._code(call, backend))

    def _call(self, addresses: dict[ir.Buffer, int], device: int | None, stream: int) -> Call:
        library = Protocols(ordering="stream", own_stream=stream)
        arrays = {
            buffer: view._replace(library=library, address=addresses.get(buffer, 0), device=device)
            for buffer, view in self._site.views.items()
        }
        return Call(self._site.scalars, arrays, library, device, {})

    def _code(self, call: Call, backend: backends.Backend) -> Specialisation:
        """The code that tracing chose, unless an element of a batch is unaligned, or the GPU is of another kind."""
        signature, code = self._site.signature, self._site.code
        if not backend.runs_cuda:
            return code
        checks.enforce(signature, checks.of_memory(signature, call))
        variant = checks.variant(signature, call, emulated=backend.device is None)
        target = backend.target if backend.device and not self._site.kernel._target else code.target
        return code if (target, variant) == (code.target, code.variant) else _other(code, signature, target, variant)


@functools.cache
def _other(code: Specialisation, signature: Signature, target: Target, variant: Variant) -> Specialisation:
    return Specialisation(signature.program, target, variant, code.options)


def _steps(nbytes: int, sizes: Sequence[int], has_axes: Sequence[bool]) -> list[int]:
    """The bytes between a slot's elements along each axis of a batch."""
    extents = [size if has else 1 for size, has in zip(sizes, has_axes, strict=True)]
    return [nbytes * math.prod(extents[axis + 1 :]) * has for axis, has in enumerate(has_axes)]


# ---------------------------------------------------------------------------------- keys

_RUNNERS: dict[bytes, Runner] = {}  # for good, since nothing tells when the last executable with a key has gone


@functools.cache
def key_of(site: Site, batch: Batch) -> str:
    """The name by which an executable finds its runner.

    It is made of what the call does. So it is the same in every process, as JAX's persistent cache and its processes
    of one program need, and an executable from elsewhere cannot run another kernel by mistake.
    """
    program, runner = site.signature.program, Runner(site, batch)
    facts = VERSION, printer.show(program.body), program.sources, site.arguments, batch, _switches(site.code)
    key = f"{program.name}#{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}"
    while _RUNNERS.setdefault(key.encode(), runner) is not runner:
        key += "+"
    return key


def _switches(code: Specialisation) -> list[tuple[str, object]]:
    """A set's order differs between processes."""
    fields = ((name, getattr(code.options, name)) for name in code.options.__dataclass_fields__)
    return [(name, sorted(value) if isinstance(value, frozenset) else value) for name, value in fields]


def runner_of(key: bytes) -> Runner:
    try:
        return _RUNNERS[key]
    except KeyError:
        raise BackendError(
            f"this executable calls the kernel {key.decode().partition('#')[0]}, which this process has not lowered "
            "for these arguments; first call jax.jit(function).lower(...) on the function that it was made of"
        ) from None
