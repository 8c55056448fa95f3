"""An export as a kernel. It has the checks and the launcher of any other, and only finds its code elsewhere."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from pytile import backends, lower
from pytile.aot import manifest
from pytile.aot.contents import Code, Width
from pytile.aot.manifest import Document
from pytile.api.compiled import JITKernel
from pytile.backends.specialisation import Specialisation
from pytile.core.options import Options, Variant
from pytile.errors import ArgumentError, BackendError, ExportError
from pytile.runtime import driver, environment, nvrtc, print_buffer
from pytile.runtime.binding import Call, Signature
from pytile.runtime.driver import Device
from pytile.runtime.hostcode import Launcher
from pytile.runtime.traced import ANY_DEVICE
from pytile.target import Target
from pytile.version import VERSION


class ExportedKernel(JITKernel):
    def __init__(self, document: Document, cubins: Mapping[str, bytes]) -> None:
        self._parts = document, cubins
        try:
            self._contents = contents = manifest.decode(document)
            self._cubins = {code.cubin: cubins[code.cubin] for width in contents.widths for code in width.codes}
            self._widths = {width.wide: width for width in contents.widths}
            first = contents.widths[0]
            super().__init__(first.program, contents.returns, None, Options(wide=first.wide), lazy=True)
            self._signatures.update({wide: Signature(width.program, wide) for wide, width in self._widths.items()})
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            origin = f"It is from pytile {document.get('pytile')}, and this is {VERSION}"
            raise ExportError(f"the export's manifest cannot be understood: {error!r}. {origin}") from None
        self._targets: dict[Target, Target | None] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ExportedKernel, self._parts

    def _repr_html_(self) -> Any:
        return None

    def _usual(self) -> NoReturn:
        raise ExportError("an export has no source, remarks or costs to show; ask the kernel that it was made from")

    def _signature(self, wide: bool) -> Signature:
        if wide not in self._signatures:
            raise self._contents.too_large()
        return self._signatures[wide]

    def _place(self, signature: Signature, call: Call) -> tuple[backends.Backend, Target]:
        if call.device == ANY_DEVICE:
            raise ArgumentError("an export cannot be called on JAX's tracers; call it outside jax.jit")
        if (forced := environment.forced_backend()) not in ("", "cuda"):
            raise BackendError(f"an export runs only on a GPU, and PYTILE_BACKEND is {forced}")
        try:
            device = driver.get().device(call.device)
        except BackendError as error:
            raise BackendError(f"an export runs only on a GPU: {error.message}") from None
        return backends.Backend("cuda", device), self._target_on(device)

    def _target_on(self, device: Device) -> Target:
        contents, gpu = self._contents, device.hardware
        device.driver.require(contents.cuda, f"this export, from CUDA {contents.cuda}")
        if gpu not in self._targets:
            self._targets[gpu] = contents.target_for(gpu)
        if (target := self._targets[gpu]) is None:
            raise contents.for_another_gpu(device.ordinal, gpu.arch)
        return target

    def _specialise(self, target: Target, variant: Variant) -> Specialisation:
        with self._lock:
            if (target, variant) not in self._specialisations:
                code = self._taker(self._widths[variant.wide], target, variant)
                self._specialisations[target, variant] = _Ready(code, variant, self._cubins[code.cubin])
            return self._specialisations[target, variant]

    def _taker(self, width: Width, target: Target, variant: Variant) -> Code:
        codes = width.codes_for(target)
        if taker := next((code for code in codes if code.takes(variant)), None):
            return taker
        if variant.aliased and not any(code.variant.aliased for code in codes):
            raise self._contents.overlapping()
        raise self._contents.unaligned(width.program.tensors[min(variant.unaligned)])


class _Ready(Specialisation):
    """Exported code, for the calls of one `variant`, which may be more special than the code's own."""

    def __init__(self, code: Code, variant: Variant, cubin: bytes) -> None:
        self.target, self.variant, self._cubin = code.target, variant, cubin
        self._take(lower.Lowered(code.program, (), ()))

    def binary(self) -> nvrtc.Binary:
        return nvrtc.Binary(self._cubin, "", "")

    def launcher(self, device: Device) -> Launcher:
        handles = device.load(self._cubin, self.functions) if self.functions else ()
        launch = print_buffer.watching(device, self.program, handles)
        return Launcher(handles, launch, device.recover, device.encode_tensor_map, device.sm_count)
