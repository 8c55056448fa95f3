"""Choose the back end and the architecture, and run a checked call on each back end."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_void_p
from typing import Any, NamedTuple

from pytile import ir
from pytile.backends.specialisation import Specialisation
from pytile.core.conversions import python_value
from pytile.cpu import emulator, interpreter
from pytile.cpu.memory import poison
from pytile.errors import ArgumentError, BackendError, CompileError
from pytile.irtools import extern
from pytile.irtools.addresses import outside
from pytile.runtime import arrays, driver, environment, hostcode, staging, streams
from pytile.runtime.binding import Call, Signature
from pytile.runtime.driver import Device
from pytile.runtime.replays import Recorder
from pytile.runtime.traced import ANY_DEVICE
from pytile.support.tracebacks import entry_point
from pytile.target import Target

_CPU_SM_COUNT = 4  # few, so that persistent kernels loop even on small inputs


class Backend(NamedTuple):
    """Where a call runs. `excuse` says why it is not the GPU, if nobody asked for that."""

    name: str
    device: Device | None = None
    excuse: str = ""

    @property
    def runs_cuda(self) -> bool:
        """Whether it runs the generated code, as the GPU and the emulator do. The interpreter runs the tile IR."""
        return self.name != "interpret"

    @property
    def target(self) -> Target:
        """The architecture to compile for, unless the user has named one."""
        return environment.target_without_gpu() if self.device is None else self.device.target

    @property
    def sm_count(self) -> int:
        """How many blocks a persistent kernel should launch, at one for each SM."""
        return _CPU_SM_COUNT if self.device is None else self.device.sm_count


def choose(ordinal: int | None = None) -> Backend:
    """The back end for arrays on that GPU; or for those on the host, and those that JAX is tracing."""
    forced, ordinal = environment.forced_backend(), None if ordinal == ANY_DEVICE else ordinal
    if forced in ("interpret", "emulate"):
        return Backend(forced)
    try:
        return Backend("cuda", driver.with_nvrtc().device(ordinal))
    except BackendError as error:
        if forced or ordinal is not None or isinstance(error, (driver.ForkError, environment.SettingError)):
            raise
        return Backend("interpret", excuse=error.message)


class DeviceProperties(NamedTuple):
    """What a kernel's tiles and grid may have to suit. `shared_bytes` is the most that one block can have."""

    arch: str
    sm_count: int
    shared_bytes: int


@entry_point
def device_properties(like: object = None) -> DeviceProperties:
    """Those of the GPU that holds the array `like`, or of the current one. A CPU back end stands for `PYTILE_ARCH`."""
    backend = choose(None if like is None else arrays.describe(like, "like").device)
    return DeviceProperties(backend.target.arch, backend.sm_count, backend.target.shared_bytes)


def lower_for(ordinal: int | None, lower: Callable[[Target], Specialisation]) -> Specialisation:
    """A program lowered for that GPU, ahead of its calls.

    With no GPU named, its arrays may yet come from any. So what the current one refuses is an error only if all do.
    """
    backend = choose(ordinal)
    try:
        return lower(backend.target)
    except CompileError:
        others = backend.device.driver.devices() if backend.device and ordinal is None else ()
        for target in dict.fromkeys(device.target for device in others if device.target != backend.target):
            with suppress(CompileError):
                return lower(target)
        raise


def able_to_run(program: ir.Program, backend: Backend) -> Backend:
    """The interpreter cannot call the user's own C. Where nobody asked for it, the emulator takes over."""
    if backend.runs_cuda or not (calls := extern.calls(program)):
        return backend
    if not backend.excuse:
        raise BackendError(
            f"the interpreter cannot call the C function `{calls[0].function}`; use a GPU, or PYTILE_BACKEND=emulate",
            calls[0].loc,
        )
    _announce("kernels that call C on the emulator", backend.excuse, "emulate")
    return Backend("emulate")


@functools.cache
def _announce(what: str, excuse: str, name: str) -> None:
    note = "pytile: running %s, because %s. PYTILE_BACKEND=%s hides this note."
    logging.getLogger("pytile").warning(note, what, excuse, name)


def build(code: Specialisation, backend: Backend) -> None:
    """Do now what the first run would have to: NVRTC's work, or the C++ compiler's."""
    if backend.device:
        code.binary()
    elif backend.runs_cuda:
        code.emulated()


def run(signature: Signature, call: Call, backend: Backend, code: Specialisation) -> None:
    if (call.pointed or signature.address_use) and (call.device is None) != (backend.device is None):
        _refuse_copies(signature, call, backend)
    if (device := backend.device) is None:
        return _emulate(signature, call, code) if backend.runs_cuda else _interpret(signature, call, backend.excuse)
    launcher = code.launcher(device)
    if call.device is None:
        with staging.on_device(signature, call, device) as addresses:
            code.run(call.scalars, addresses, 0, launcher)
    else:
        addresses = {buffer: array.address for buffer, array in call.arrays.items()}
        with device.current(), streams.joined(call, device) as stream:
            code.run(call.scalars, addresses, stream, launcher)
        if isinstance(call.library, Recorder):
            call.library.note(call.arrays, functools.partial(code.run, call.scalars), launcher)


def _refuse_copies(signature: Signature, call: Call, backend: Backend) -> None:
    use = outside(signature.program).first
    if call.pointed or (use and call.arrays):
        where, cure = ("host", "arrays on the GPU") if backend.device else ("GPU", "arrays on the host")
        raise ArgumentError(
            f"the arrays are on the {where}, and this back end works on copies of them, to which their addresses do "
            f"not lead; pass {cure}, or choose another PYTILE_BACKEND",
            use.loc if use else None,
        )


@contextmanager
def _on_host(signature: Signature, call: Call) -> Iterator[dict[ir.Buffer, arrays.Array]]:
    """Fresh memory is often zeros, or the last call's right answer, which would hide an element that nothing writes."""
    with staging.on_host(signature, call) as touched:
        for buffer, array in (call.arrays if call.device is None else touched).items():
            if buffer in signature.unset:
                array.as_numpy()[...] = poison(buffer.dtype)
        yield touched


def _interpret(signature: Signature, call: Call, excuse: str) -> None:
    if excuse:
        _announce("kernels on the NumPy interpreter", excuse, "interpret")
    values: dict[ir.Var | ir.Buffer, Any] = dict.fromkeys(signature.program.tensors)
    values.update((var, python_value(value, var.dtype)) for var, value in call.scalars.items())
    with _on_host(signature, call) as arrays:
        values.update((buffer, array.as_numpy().view(buffer.dtype.numpy)) for buffer, array in arrays.items())
        interpreter.run(signature.program, values, signature.unset)


def _emulate(signature: Signature, call: Call, code: Specialisation) -> None:
    with _on_host(signature, call) as arrays:
        bounds = {buffer: array.bounds for buffer, array in arrays.items()}
        allocations = [
            emulator.Allocation(buffer.name, start, stop - start, buffer not in signature.unset)
            for buffer, (start, stop) in bounds.items()
        ]
        with code.emulated().run(allocations) as run:

            def launch(config: c_void_p, function: ir.Function, params: c_void_p, extra: None) -> int:
                run.launch(function, hostcode.grid_of(config), params.value or 0)
                return 0

            addresses = {buffer: array.address for buffer, array in arrays.items()}
            launcher = hostcode.Launcher(code.functions, launch, None, emulator.encode_tensor_map, _CPU_SM_COUNT)
            code.run(call.scalars, addresses, 0, launcher)
